"""Start and end a short command sooner: most of one prediction's time goes on modules."""

import atexit
import gc
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_SHORT_COMMANDS = ("predict", "info")  # in training, a plug-in may have left a file to be closed
_LAZY_IMPORTS = {  # what each library imports on first use, as crckit then does everything
    "sklearn": ("narwhals", "pandas", "scipy"),
    "timm": ("huggingface_hub", "torchvision"),
    "torchvision": ("torch", "torchvision"),
}
# timm takes these if it finds them, for packed sequences alone.
_UNUSED_MODULES = ("torch.nn.attention.flex_attention", "torch.nn.attention.varlen")


@contextmanager
def quick_start_and_exit() -> Iterator[None]:
    """Load few modules and unload none, unless the command is running inside another program."""
    program, *arguments = sys.orig_argv[-len(sys.argv) :] or [""]
    is_ours = Path(program).stem == "crckit" and arguments == sys.argv[1:]
    is_short = is_ours and arguments and arguments[0] in _SHORT_COMMANDS
    if is_short and len(arguments) > 1 and not {"-h", "--help"} & set(arguments):
        _import_less()
    try:
        yield
    except SystemExit as stop:
        if is_short and isinstance(stop.code, int):
            atexit.register(_leave, stop.code)
        raise


def _import_less() -> None:
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    sys.set_lazy_imports_filter(_is_lazy)
    sys.set_lazy_imports("all")
    _import_timm_without_the_compiler()


def _import_timm_without_the_compiler() -> None:
    """It would take a quarter of the time, for parts of timm that prediction never uses."""
    torch: Any = importlib.import_module("torch")
    hidden: dict[str, Any] = {name: None for name in _UNUSED_MODULES if name not in sys.modules}
    sys.modules.update(hidden)
    disable, torch.compiler.disable = torch.compiler.disable, None  # timm does without it
    importlib.import_module("timm")
    torch.compiler.disable = disable
    for name in hidden:
        del sys.modules[name]


def _is_lazy(importer: str | None, imported: str, names: Any) -> bool:
    package = str(importer).partition(".")[0]
    is_ours = package in ("crckit", "extractors")
    return is_ours or imported.partition(".")[0] in _LAZY_IMPORTS.get(package, ())


def _leave(status: int) -> None:
    atexit.unregister(_leave)
    atexit._run_exitfuncs()  # the other libraries' handlers
    with suppress(OSError):  # the ordinary exit then reports the failed write
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
