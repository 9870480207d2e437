"""The scikit-learn transformers that turn images into :class:`ImageFeatures`."""

from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, check_random_state
from torch import nn

from extractors.features.cache import CacheOption, resolve_cache
from extractors.features.inference import AUTO_BATCH_SIZES, Runtime
from extractors.features.lazy_array import ImageFeatures
from extractors.networks.backbone import Backbone
from extractors.networks.encoder import Encoder
from extractors.networks.regions import Layout, make_layout
from extractors.networks.weights import Weights, load_backbone, restore_backbone
from extractors.reading.images import as_images
from extractors.runtime.devices import (
    DEVICE_NAMES,
    PRECISION_NAMES,
    Device,
    device_after_loading,
    resolve_device,
    resolve_precision,
)
from extractors.runtime.parameters import documented, estimator, parameter, same_as
from extractors.runtime.settings import standard_torch

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
_SAVED = "saved"  # what a model file says in place of the path of its weights


@estimator
class Extractor(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """The base of all extractors. A subclass has a ``backbone``, and may override ``layout``.

    Attributes
    ----------
    backbone_ : torch.nn.Module
        The frozen network and its preprocessing. Fine-tuning never changes it.
    layout_ : Layout or None
        The regions' boxes and layers.
    precision_ : str
    """

    weights: Weights = parameter(
        '"pretrained", path or None',
        "timm's published weights, a weights file, or random weights. A module that is given as "
        "the backbone keeps its own unless this is a file.",
        default="pretrained",
    )
    image_size: int = parameter(
        "int",
        "The side that the backbone sees: the central 87.5% of the picture, squashed to a square.",
        default=224,
    )
    device: Device = parameter(
        DEVICE_NAMES,
        'Where frozen features are computed. Heads on "auto" follow it.',
        default="auto",
    )
    precision: str = parameter(
        PRECISION_NAMES,
        '"auto" is 16 bits on hardware that computes in them natively, unless the extractor was '
        "fitted in float32.",
        default="auto",
    )
    batch_size: int | str = parameter(
        'int or "auto"',
        f"Images in each pass of frozen extraction: {AUTO_BATCH_SIZES['cpu']} for each CPU thread, "
        f"{AUTO_BATCH_SIZES['cuda']} on CUDA and {AUTO_BATCH_SIZES['mps']} on MPS.",
        default="auto",
    )
    cache: CacheOption = parameter(
        '"memory", folder or None',
        "Keeps decoded images and frozen features for every extractor in this process, or in a "
        "folder for other processes and later runs too.",
        default="memory",
    )
    random_state: Any = parameter(
        "int, RandomState or None", "Seeds the weights when weights=None.", default=0
    )
    verbose: bool | int | str = parameter(
        '"auto" or bool',
        '"auto" shows the progress of extraction in a terminal or notebook.',
        default="auto",
    )

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # scikit-learn would wrap `transform` in a DataFrame, which ends fine-tuning.
        super().__init_subclass__(auto_wrap_output_keys=None, **kwargs)

    def layout(self) -> Layout | None:
        """The regions that the parameters describe; None for the whole image alone."""
        return None

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Load the backbone. Nothing is learned from the images."""
        self._runtime()
        encoder = self._new_encoder()
        self.precision_ = self._precision_here()
        self.backbone_: Backbone = encoder.backbone
        self.layout_: Layout | None = encoder.layout
        return self

    def fit_transform(self, X: Any, y: Any = None) -> ImageFeatures:
        images = as_images(X)  # a mistake here is reported before any download
        return ImageFeatures(images, self.fit()._encoder(), self._runtime())

    def transform(self, X: Any) -> ImageFeatures:
        """Give the lazy features of ``X``: paths, PIL images or arrays of pixels."""
        return ImageFeatures(as_images(X), self._encoder(), self._runtime())

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        n_regions, n_channels = self._encoder().shape("regions")
        prefix = type(self).__name__.lower()
        return np.array([f"{prefix}{i}" for i in range(n_regions * n_channels)], dtype=object)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Accept the request and stay lazy, so that the next step can still fine-tune."""
        return self

    def parameters_to_save(self) -> dict[str, Any]:
        """Give the parameters, without the paths that the weights came from."""
        parameters = self.get_params(deep=False)
        name = str(parameters.get("backbone"))
        if self.weights in (None, "pretrained") and not name.startswith("local-dir:"):
            return parameters
        if ":" in name and (architecture := self._encoder().backbone.architecture):
            parameters["backbone"] = architecture
        return parameters | {"weights": _SAVED}

    def get_state(self) -> dict[str, Any]:
        """Give what a model file holds: the network, its preprocessing and the regions."""
        encoder = self._encoder()
        return {
            "backbone": encoder.backbone.state(),
            "layout": encoder.layout and asdict(encoder.layout),
            "precision": getattr(self, "precision_", None) or self._precision_here(),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Become the fitted extractor whose :meth:`get_state` gave ``state``."""
        self.backbone_ = restore_backbone(state["backbone"])
        self.layout_ = state["layout"] and Layout.restore(**state["layout"])
        self.precision_ = state["precision"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if hasattr(self, "backbone_"):
            self.device = device_after_loading(self.device)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.two_d_array = False
        tags.input_tags.one_d_array = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    @standard_torch()
    def _encoder(self) -> Encoder:
        fitted = hasattr(self, "backbone_")
        return Encoder(self.backbone_, self.layout_) if fitted else self._new_encoder()

    @standard_torch()
    def _new_encoder(self) -> Encoder:
        layout = self.layout()
        if self.weights == _SAVED:
            return Encoder(self._saved_backbone(), layout)
        seed = draw_seed(self.random_state) if self.weights is None else 0
        return Encoder(load_backbone(self.backbone, self.weights, self.image_size, seed), layout)

    def _saved_backbone(self) -> Backbone:
        saved = getattr(self, "backbone_", None)
        family = str(self.backbone).partition(".")[0]
        if (
            saved is None
            or saved.architecture.partition(".")[0] != family
            or saved.preprocessing.image_size != self.image_size
        ):
            raise ValueError(
                "A model file holds its weights but not their path, so a loaded extractor that is "
                "cloned, or given another backbone or size, needs weights='path/to/file' again."
            )
        return saved

    def _precision_here(self) -> str:
        precision = resolve_precision(self.precision, resolve_device(self.device))
        return str(precision).removeprefix("torch.")

    def _runtime(self) -> Runtime:
        device = resolve_device(self.device)
        size = AUTO_BATCH_SIZES[device.type] if self.batch_size == "auto" else self.batch_size
        if not isinstance(size, Integral) or size < 1:
            raise ValueError(f"batch_size must be 'auto' or a positive integer, got {size!r}.")
        precision = resolve_precision(self.precision, device)
        if self.precision == "auto" and getattr(self, "precision_", None) == "float32":
            precision = torch.float32
        return Runtime(device, precision, int(size), resolve_cache(self.cache), self.verbose)


def draw_seed(random_state: Any) -> int:
    """Turn a ``random_state`` parameter into a seed, without touching the global state."""
    if isinstance(random_state, Integral):
        return int(random_state)
    source = np.random.RandomState() if random_state is None else check_random_state(random_state)
    return int(source.randint(2**31 - 1))


@documented
@dataclass(eq=False, repr=False)  # the backbone may be given by position
class GlobalFeatures(Extractor):
    """One vector for each image."""

    backbone: str | nn.Module = parameter(
        "str or torch.nn.Module",
        "A timm name, or a module that turns normalised images into maps or tokens; for "
        "GlobalFeatures, vectors will do.",
        default=DEFAULT_BACKBONE,
    )


@estimator
class _RegionExtractor(Extractor):
    n_layers: int = parameter(
        "int",
        "Layers of regions, from small to large. Your own boxes bring their own layers.",
        default=3,
    )
    regions: Any = parameter(
        "int or list",
        "How many regions to lay out; 52 in 3 layers are the graph paper's own. Or your own "
        "(left, top, right, bottom) boxes, from 0 to 1: one list, or a list for each layer.",
        default=52,
    )
    pooling: str = parameter(
        '"auto", "salient" or "mean"',
        'How a box pools its cells. "salient" weighs each by how much it stands out: by the class '
        'token\'s attention, or else by its activation. "auto" is that, but for your own boxes.',
        default="auto",
    )
    zoom: bool | str = parameter(
        '"auto" or bool',
        "Take a second, closer look at what stands out, for all layers but the last. It doubles "
        'the time of a pass. "auto" does so, but for your own boxes or a single layer.',
        default="auto",
    )

    def layout(self) -> Layout:
        return make_layout(self.regions, self.n_layers, self.pooling, self.zoom)


@documented
@dataclass(eq=False, repr=False)
class RegionFeatures(_RegionExtractor):
    """A vector for each region of an image: the feature map, pooled over a box."""

    backbone: str | nn.Module = same_as(GlobalFeatures, "backbone")


@estimator
class XceptionRegions(_RegionExtractor):
    """The graph paper's set-up: plain means of one look by Xception."""

    backbone: ClassVar[str] = "legacy_xception"

    pooling: str = same_as(_RegionExtractor, "pooling", default="mean")
    zoom: bool | str = same_as(_RegionExtractor, "zoom", default=False)


@documented
class VGG19Features(Extractor):
    """The metric paper's set-up: :class:`GlobalFeatures` on VGG-19's last 4,096-d layer."""

    backbone: ClassVar[str] = "vgg19"
