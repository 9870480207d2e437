"""Decoded images as tensors: streamed through the cache, or held for training."""

import math
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from extractors.features.cache import Store
from extractors.networks.backbone import Preprocessing
from extractors.reading.decoding import decode_all
from extractors.reading.images import ImageSource
from extractors.runtime.memory import free_memory

MEMORY_SHARE = 0.25  # of what is free: the most that one array of images or features may take


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Make an empty CPU tensor, mapped to a temporary file when it is too large for memory."""
    n_bytes = math.prod(shape) * dtype.itemsize
    if n_bytes < 2**20 or n_bytes <= MEMORY_SHARE * free_memory(torch.device("cpu")):
        return torch.empty(shape, dtype=dtype)
    with tempfile.TemporaryFile() as file:  # the map keeps the nameless file alive
        return (
            torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=n_bytes)).view(dtype).view(shape)
        )


def to_device_if_it_fits(values: Tensor, device: torch.device) -> Tensor:
    fits = device.type == "cuda" and values.nbytes <= MEMORY_SHARE * free_memory(device)
    return values.to(device) if fits else values


def decoding_options(preprocessing: Preprocessing) -> tuple[int, str, bool]:
    """All that decides an image's decoded pixels, as the decoder takes it."""
    return preprocessing.decoded_size, preprocessing.interpolation, preprocessing.managed_colours


def read_pixels(
    images: Sequence[ImageSource],
    digests: Sequence[str],
    preprocessing: Preprocessing,
    store: Store,
) -> Iterator[tuple[int, Tensor]]:
    """Yield each image's position and its (side, side, 3) uint8 pixels, the cached ones first."""
    name = "-".join(map(str, decoding_options(preprocessing)))
    keys = [f"{content}-{name}" for content in digests]
    missing = []
    for position, key in enumerate(keys):
        if (pixels := store.get(key)) is None:
            missing.append(position)
        else:
            yield position, pixels
    decoded = decode_all(
        [images[position] for position in missing], *decoding_options(preprocessing)
    )
    for position, array in zip(missing, decoded, strict=True):
        pixels = torch.from_numpy(array)
        store.put(keys[position], pixels)
        yield position, pixels
