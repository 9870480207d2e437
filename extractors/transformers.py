"""The scikit-learn transformers that turn images into :class:`ImageFeatures`."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags, check_random_state
from torch import nn

from extractors.features.cache import CacheOption, resolve_cache
from extractors.features.inference import AUTO_BATCH_SIZES, Runtime
from extractors.features.lazy_array import ImageFeatures
from extractors.networks.backbone import Backbone
from extractors.networks.encoder import Encoder
from extractors.networks.regions import Layout, make_layout
from extractors.networks.weights import Weights, load_backbone
from extractors.reading.images import as_images
from extractors.runtime.devices import (
    Device,
    device_after_loading,
    resolve_device,
    resolve_precision,
)

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"


@dataclass(kw_only=True, eq=False, repr=False)
class Extractor(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """The base of all extractors. A subclass has a ``backbone``, and may override ``layout``.

    Parameters
    ----------
    weights : "pretrained", path or None, default="pretrained"
        timm's published weights, a weights file, or random weights. A module that is given as the
        backbone keeps its own unless this is a file.
    image_size : int, default=224
        The side that the backbone sees: the central 87.5% of the picture, squashed to a square.
    device : "auto", "cpu", "cuda" or "cuda:N", default="auto"
        Where frozen features are computed. Heads on ``"auto"`` follow it.
    precision : "auto", "float32" or "bfloat16", default="auto"
        ``"auto"`` is bfloat16 on hardware that computes in it natively.
    batch_size : int or "auto", default="auto"
        Images in each pass of frozen extraction: 4 for each CPU thread, 64 on a GPU.
    cache : "memory", folder or None, default="memory"
        Keeps decoded images and frozen features for every extractor in this process, or in a
        folder for other processes and later runs too.
    random_state : int, RandomState or None, default=0
        Seeds the weights when ``weights=None``.
    verbose : "auto" or bool, default="auto"
        ``"auto"`` shows the progress of extraction in a terminal or notebook.

    Attributes
    ----------
    backbone_ : torch.nn.Module
        The frozen network and its preprocessing. Fine-tuning never changes it.
    layout_ : Layout or None
        The regions' boxes and layers.
    """

    weights: Weights = "pretrained"
    image_size: int = 224
    device: Device = "auto"
    precision: str = "auto"
    batch_size: int | str = "auto"
    cache: CacheOption = "memory"
    random_state: Any = 0
    verbose: bool | int | str = "auto"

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

    def _encoder(self) -> Encoder:
        fitted = hasattr(self, "backbone_")
        return Encoder(self.backbone_, self.layout_) if fitted else self._new_encoder()

    def _new_encoder(self) -> Encoder:
        layout = self.layout()
        seed = draw_seed(self.random_state) if self.weights is None else 0
        return Encoder(load_backbone(self.backbone, self.weights, self.image_size, seed), layout)

    def _runtime(self) -> Runtime:
        device = resolve_device(self.device)
        size = AUTO_BATCH_SIZES[device.type] if self.batch_size == "auto" else self.batch_size
        if not isinstance(size, Integral) or size < 1:
            raise ValueError(f"batch_size must be 'auto' or a positive integer, got {size!r}.")
        precision = resolve_precision(self.precision, device)
        return Runtime(device, precision, int(size), resolve_cache(self.cache), self.verbose)


def draw_seed(random_state: Any) -> int:
    """Turn a ``random_state`` parameter into a seed, without touching the global state."""
    if isinstance(random_state, Integral):
        return int(random_state)
    source = np.random.RandomState() if random_state is None else check_random_state(random_state)
    return int(source.randint(2**31 - 1))


@dataclass(eq=False, repr=False)
class GlobalFeatures(Extractor):
    """One vector for each image.

    Parameters
    ----------
    backbone : str or torch.nn.Module, default="vit_small_patch14_dinov2.lvd142m"
        A timm name, or a module that turns normalised images into maps, tokens or vectors.
    weights, image_size, device, precision, batch_size, cache, random_state, verbose
        See :class:`Extractor`.
    """

    backbone: str | nn.Module = DEFAULT_BACKBONE


@dataclass(kw_only=True, eq=False, repr=False)
class _RegionExtractor(Extractor):
    n_layers: int = 3
    regions: Any = 52

    def layout(self) -> Layout:
        return make_layout(self.regions, self.n_layers)


@dataclass(eq=False, repr=False)
class RegionFeatures(_RegionExtractor):
    """A vector for each region of an image: the mean of the feature map over a box.

    Parameters
    ----------
    backbone : str or torch.nn.Module, default="vit_small_patch14_dinov2.lvd142m"
        A timm name, or a module that turns normalised images into maps or tokens.
    n_layers : int, default=3
        Layers of regions, from small to large. Your own boxes bring their own layers.
    regions : int or list, default=52
        How many regions to lay out; 52 in 3 layers are the graph paper's own. Or your own
        ``(left, top, right, bottom)`` boxes, from 0 to 1: one list, or a list for each layer.
    weights, image_size, device, precision, batch_size, cache, random_state, verbose
        See :class:`Extractor`.
    """

    backbone: str | nn.Module = DEFAULT_BACKBONE


class XceptionRegions(_RegionExtractor):
    """The graph paper's set-up: :class:`RegionFeatures` on Xception."""

    backbone: ClassVar[str] = "legacy_xception"


class VGG19Features(Extractor):
    """The metric paper's set-up: :class:`GlobalFeatures` on VGG-19's last 4,096-d layer."""

    backbone: ClassVar[str] = "vgg19"
