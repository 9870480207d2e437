"""scikit-learn estimators for telling apart look-alike classes in photographs."""

import lazy_loader

import extractors

if getattr(extractors, "BELONGS_TO", None) != "crckit":
    raise ImportError(
        f"{extractors.__file__ or extractors.__path__} hides the `extractors` package that is "
        "part of crckit. Rename or uninstall it."
    )

__version__ = "0.1.0.dev0"

# The names in __init__.pyi load on first use, so that `crckit --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
