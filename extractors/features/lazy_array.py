"""The lazy array that carries images, a backbone and a layout from an extractor to a head."""

import copy
import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor

from extractors.features.cache import open_store
from extractors.features.inference import Picture, Runtime, encode
from extractors.features.looks import LookCache, zoom_crops
from extractors.features.pixels import allocate, read_pixels
from extractors.networks.backbone import Backbone, Encoding
from extractors.networks.encoder import Encoder, View
from extractors.reading.images import ImageSource, digest
from extractors.runtime.progress import progress_bar
from extractors.runtime.repeatable import single_threaded
from extractors.runtime.settings import standard_torch


class ImageFeatures(NDArrayOperatorsMixin):
    """What an extractor's ``transform`` returns: features that are computed only when asked for.

    To scikit-learn it is a float32 array of shape ``(n_images, n_regions * n_channels)``, and
    selecting rows keeps it lazy. crckit's heads ask it for a :meth:`view`, or for its
    :meth:`pixels` and ``encoder`` when they fine-tune.

    Attributes
    ----------
    images : tuple
        Absolute paths, or private copies of images that were given in memory.
    encoder : torch.nn.Module
        The frozen backbone and the layout. It is shared: copy it before training it.
    runtime : Runtime
        The device, precision, batch size and cache of frozen extraction.
    """

    ndim = 2
    dtype = np.dtype(np.float32)

    def __init__(self, images: Sequence[ImageSource], encoder: Encoder, runtime: Runtime) -> None:
        self.images = tuple(images)
        self.encoder = encoder
        self.runtime = runtime
        self._caches_features = True
        self._decoded: tuple[Tensor, np.ndarray] | None = None  # pixels, and our rows in them
        self._array: np.ndarray | None = None
        self._saliency: dict[int, Tensor] = {}  # by row, kept from the last pass with a zoom

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), math.prod(self.view_shape("regions"))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def layer_sizes(self) -> tuple[int, ...]:
        """How many consecutive regions each layer has."""
        return self.encoder.layer_sizes

    def view_shape(self, view: View) -> tuple[int, ...]:
        """The shape of one image's ``view``."""
        return self.encoder.shape(view)

    @standard_torch()
    def view(self, view: View) -> Tensor:
        """Compute the frozen features, as a new float32 tensor on the CPU.

        ``"whole"`` gives ``(n_images, n_features)``, and ``"regions"`` gives
        ``(n_images, n_regions, n_channels)``.
        """
        encoder = self.encoder
        result = allocate((len(self), *encoder.shape(view)), torch.float32)
        with closing(self._looks(view)) as found:
            for row, looks in found:
                with single_threaded():  # one at a time, so that a hit and a miss are rounded alike
                    result[row] = encoder.pool(Encoding(*(part[None] for part in looks)), view)[0]
                if encoder.zoom(view):
                    self._saliency[row] = looks.saliency
        return result

    @standard_torch()
    def prefetch(self, view: View) -> None:
        """Put what ``view`` needs in the cache, if there is one. "regions" serves "whole" too."""
        if self.runtime.cache and self._caches_features:
            deque(self._looks(view), maxlen=0)

    @standard_torch()
    def decoded(self) -> ImageFeatures:
        """Decode every image now, and give features that never read the files again."""
        if self._decoded is not None:
            return self
        side = self.encoder.backbone.preprocessing.decoded_size
        pixels = allocate((len(self), side, side, 3), torch.uint8)
        bar = progress_bar(self.runtime.verbose, len(self), "Reading", "image")
        with single_threaded(), bar:
            for row, image in self._read(range(len(self)), self._digests()):
                pixels[row] = image
                bar.update()
        return self._changed(_decoded=(pixels, np.arange(len(self))))

    def pixels(self) -> tuple[Tensor, Tensor]:
        """Give uint8 pictures of shape ``(n, side, side, 3)``, and each image's row in them.

        Selections of :meth:`decoded` features share one set of pictures.
        """
        pixels, rows = self._decoded or self.decoded().pixels()
        return pixels, torch.as_tensor(rows)

    @standard_torch()
    def zoom_crops(self) -> Tensor | None:
        """Give the (n_images, 2, 3) affine map from each second look to its picture, if any."""
        if (zoom := self.encoder.zoom("regions")) is None:
            return None
        return zoom_crops(self.encoder.backbone, self.saliency()[:, 0], zoom)

    @standard_torch()
    def saliency(self) -> Tensor:
        """Give how much each cell stands out: (n_images, n_looks, n_cells), the glance first."""
        if len(self._saliency) < len(self):
            self._saliency = {row: looks.saliency for row, looks in self._looks("regions")}
        return torch.stack([self._saliency[row] for row in range(len(self))])

    def with_backbone(self, backbone: Backbone) -> ImageFeatures:
        """The same images and layout through a fine-tuned backbone, which is never cached."""
        encoder = Encoder(backbone, self.encoder.layout, self.encoder.textured)
        return self._changed(encoder=encoder, _caches_features=False, _array=None)

    def with_texture(self) -> ImageFeatures:
        """The same, with each picture's texture in further rows of the ``"regions"`` view.

        Nothing is added to the whole image alone, or to a user's own boxes.
        """
        encoder = Encoder(self.encoder.backbone, self.encoder.layout, textured=True)
        return self._changed(encoder=encoder, _array=None)

    def with_plain_means(self) -> ImageFeatures:
        """The same images and boxes, as the plain means of one look."""
        layout = self.encoder.layout and replace(self.encoder.layout, pooling="mean", zoom=None)
        return self._changed(encoder=Encoder(self.encoder.backbone, layout), _array=None)

    def __len__(self) -> int:
        return len(self.images)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(np.asarray(self))

    def __getitem__(self, key: Any) -> Any:
        rows, *columns = key if isinstance(key, tuple) and key else (key,)
        if rows is None or rows is ... or np.ndim(rows) > 1:
            return np.asarray(self)[key]
        chosen = np.arange(len(self))[rows]
        if chosen.ndim == 0:
            return np.asarray(self[[chosen]])[0, *columns]
        if not all(c is ... or (isinstance(c, slice) and c == slice(None)) for c in columns):
            return np.asarray(self)[key]
        return self._changed(
            images=tuple(self.images[row] for row in chosen),
            _decoded=self._decoded and (self._decoded[0], self._decoded[1][chosen]),
            _array=None if self._array is None else self._array[rows],
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if self._array is None:
            self._array = self.view("regions").flatten(1).numpy()
        self._array.flags.writeable = False  # an in-place scaler then copies it first
        return np.array(self._array.view(), dtype=dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(output, ImageFeatures) for output in kwargs.get("out", ())):
            del kwargs["out"]  # `features *= 2` makes a new array: the snapshot never changes
        arrays = [np.asarray(x) if isinstance(x, ImageFeatures) else x for x in inputs]
        return getattr(ufunc, method)(*arrays, **kwargs)

    def astype(self, dtype: Any, copy: bool = True) -> np.ndarray:
        return np.asarray(self).astype(dtype, copy=copy)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_decoded": None, "_saliency": {}}  # workers get paths, not pixels

    def __repr__(self) -> str:
        name = self.encoder.backbone.architecture or type(self.encoder.backbone.network).__name__
        n_regions, n_channels = self.view_shape("regions")
        return f"<ImageFeatures: {len(self)} images, {n_regions} × {n_channels} from {name}>"

    def _changed(self, **attributes: Any) -> ImageFeatures:
        other = copy.copy(self)
        vars(other).update(vars(self), _saliency={}, **attributes)
        return other

    def _looks(self, view: View) -> Generator[tuple[int, Encoding]]:
        """Yield each row's looks: the cached ones, and then the others as they are computed."""
        backbone, runtime, zoom = self.encoder.backbone, self.runtime, self.encoder.zoom(view)
        network = f"{backbone.cache_name[:32]}-{runtime.cache_name}"
        place = runtime.cache if self._caches_features else None
        cache, glances = LookCache(place, network, zoom), LookCache(place, network, None)
        digests, missing = self._digests(), []
        for row, content in enumerate(digests):
            if (looks := cache.get(content, self.encoder.needs_cells(view))) is None:
                missing.append(row)
            else:
                yield row, looks
        if not missing:
            return
        pictures = (
            Picture(row, pixels, glances.get(digests[row], with_maps=True) if zoom else None)
            for row, pixels in self._read(missing, digests)
        )
        with (
            closing(encode(backbone, pictures, runtime, zoom)) as encodings,
            progress_bar(runtime.verbose, len(missing), "Features", "image") as bar,
        ):
            for row, looks in encodings:
                if not looks.whole.isfinite().all():
                    raise ValueError(
                        f"The backbone gives NaN or infinity for {self.images[row]}. Check its "
                        "weights, or try precision='float32'."
                    )
                cache.put(digests[row], looks)
                yield row, looks
                bar.update()

    def _digests(self) -> list[str]:
        return [digest(image) if self.runtime.cache else "" for image in self.images]

    def _read(self, rows: Sequence[int], digests: list[str]) -> Iterator[tuple[int, Tensor]]:
        if self._decoded is not None:
            pixels, positions = self._decoded
            return ((row, pixels[positions[row]]) for row in rows)
        found = read_pixels(
            [self.images[row] for row in rows],
            [digests[row] for row in rows],
            self.encoder.backbone.preprocessing,
            open_store(self.runtime.cache, "pixels"),
        )
        return ((rows[position], pixels) for position, pixels in found)
