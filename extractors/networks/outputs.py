"""Find the feature map and the whole-image vector in whatever a network returns."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

type Outputs = dict[str, Tensor]  # by their places in the output, such as "/hidden_states/0"

_HEAD, _INTERMEDIATE = "head", "intermediate"  # the outputs that timm's own methods add
_MAX_EXTRA_TOKENS = 32  # class, distillation and register tokens
_MIN_AGREEMENT = 0.4  # between where cells are placed and where they react, from -1 to 1
_SQUARE_BONUS = 0.05  # or one noisy row of a large grid could pass for extra tokens


@dataclass(frozen=True)
class Reading:
    """Where the features lie in a network's outputs. Model files hold these fields."""

    vector: str | None = None  # the output that is the whole-image vector
    cells: str | None = None  # the output that holds the feature map
    channels_first: bool = False
    height: int = 1
    width: int = 1
    by_columns: bool = False
    start: int = 0  # how many tokens come before the map
    token: int | None = None  # the class token's position
    follows_picture: bool = True

    def read(self, outputs: Outputs) -> tuple[Tensor, Tensor | None]:
        """Give the whole-image vectors, and the maps as (n, height, width, channels)."""
        if self.cells is None:
            return outputs[self.vector or ""].flatten(1), None
        tokens = _as_tokens(outputs[self.cells], self.channels_first)
        feature_map = self.arrange(tokens)
        if self.vector is not None:
            whole = outputs[self.vector].flatten(1)
        else:
            whole = feature_map.mean((1, 2)) if self.token is None else tokens[:, self.token]
        return whole, feature_map if self.follows_picture else None

    def arrange(self, tokens: Tensor) -> Tensor:
        cells = tokens[:, self.start : self.start + self.height * self.width]
        if self.by_columns:
            return cells.unflatten(1, (self.width, self.height)).transpose(1, 2)
        return cells.unflatten(1, (self.height, self.width))

    @property
    def whole_source(self) -> tuple:
        """The values that decide the whole-image vector."""
        if self.vector is not None or self.start + self.height * self.width == 1:
            return (self.cells if self.vector is None else self.vector,)
        averaged = (self.start, self.height * self.width) if self.token is None else ()
        return self.cells, self.channels_first, self.token, *averaged

    @property
    def map_source(self) -> tuple:
        """The values that decide the regions."""
        place = self.cells, self.channels_first, self.start
        return *place, self.height, self.width, self.by_columns, self.token is not None


def run(network: Any, images: Tensor, reading: Reading | None = None) -> Outputs:
    """Give every tensor that the network makes of ``images``, without its classifier."""
    if not _has_methods(network, "forward_features", "forward_head"):
        return dict(_tensors(network(images)))
    extra = {}
    if reading and reading.cells == _INTERMEDIATE:
        output, (extra[_INTERMEDIATE],) = network.forward_intermediates(images, indices=1)
    else:
        output = network.forward_features(images)
    with suppress(NotImplementedError, TypeError):  # timm's bare encoders have no such head
        whole = network.forward_head(output, pre_logits=True)
        if isinstance(whole, Tensor) and whole.ndim == 2:
            extra[_HEAD] = whole
    return dict(_tensors(output)) | extra


def _has_methods(network: nn.Module, *names: str) -> bool:
    return all(hasattr(network, name) for name in names)


def _tensors(output: Any, place: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(output, Tensor):
        yield place, output
    elif isinstance(output, list | tuple):
        for name, part in zip(getattr(output, "_fields", range(len(output))), output, strict=True):
            yield from _tensors(part, f"{place}/{name}")
    elif isinstance(output, Mapping) or hasattr(output, "__dict__"):
        for name, part in (output if isinstance(output, Mapping) else vars(output)).items():
            yield from _tensors(part, f"{place}/{name}")


def _as_tokens(values: Tensor, channels_first: bool) -> Tensor:
    return values.flatten(2).mT if channels_first else values.flatten(1, -2)


def plain_reading(network: nn.Module, outputs: Outputs) -> Reading:
    """Take the last output for vectors, maps, or a square of tokens after any class token.

    Model files without a reading mean this one, and fingerprints name only departures from it.
    """
    place = [place for place in outputs if place != _HEAD][-1]
    shape, vector = outputs[place].shape, _HEAD if _HEAD in outputs else None
    if len(shape) == 3:
        side = math.isqrt(shape[1])
        return _after_extra_tokens(Reading(vector, place), shape[1], side, side)
    if len(shape) != 4:
        return Reading(place)
    if getattr(network, "output_fmt", None) == "NHWC":
        return Reading(vector, place, False, shape[1], shape[2])
    return Reading(vector, place, True, shape[2], shape[3])


def _after_extra_tokens(reading: Reading, n_tokens: int, height: int, width: int) -> Reading:
    start = n_tokens - height * width
    return replace(reading, height=height, width=width, start=start, token=0 if start else None)


def find_reading(network: nn.Module, images: Tensor, outputs: Outputs) -> Reading:
    """Locate the features in the ``outputs`` of one image: as timm says, or by measurement."""
    usable = {
        place: values
        for place, values in outputs.items()
        if values.ndim in (2, 3, 4) and len(values) == 1 and values.is_floating_point()
    }
    if not usable:
        raise ValueError(
            "backbone must return maps (n, channels, height, width), tokens (n, tokens, channels) "
            "or vectors (n, features), alone or in a tuple or dict. For one image it gave tensors "
            f"of shapes {[tuple(values.shape) for values in outputs.values()][:5]}."
        )
    return _declared(network, images, outputs) or _measured(network, images, usable)


def _declared(network: Any, images: Tensor, outputs: Outputs) -> Reading | None:
    """Go by what a timm network says of itself."""
    if not _has_methods(network, "forward_features", "forward_head", "forward_intermediates"):
        return None
    plain = plain_reading(network, outputs)
    if plain.cells is None or outputs[plain.cells].ndim == 4:
        return plain
    _, n_tokens, n_channels = outputs[plain.cells].shape
    patches = getattr(getattr(network, "patch_embed", None), "grid_size", None)
    stated = patches, getattr(network, "num_prefix_tokens", None)
    if stated == ((plain.height, plain.width), plain.start):  # spares a pass
        return plain
    with suppress(AssertionError, RuntimeError, TypeError):  # not every variant can give maps
        last = network.forward_intermediates(images, indices=1, intermediates_only=True)[-1]
        depth, height, width = last.shape[1:]
        if n_channels == depth and n_tokens >= height * width:
            return _after_extra_tokens(plain, n_tokens, height, width)
        if (n_tokens, n_channels) == (depth, height * width):
            return Reading(plain.vector, plain.cells, True, height, width)
        if n_channels == depth and n_tokens <= 2 and plain.vector:  # class tokens alone
            return Reading(_HEAD, _INTERMEDIATE, True, height, width, token=0)
    return None


def _measured(network: nn.Module, images: Tensor, outputs: Outputs) -> Reading:
    """Take the likeliest output that can be arranged so that it follows the picture."""
    # The last comes first, unless it is nested in a list of extras or another is named as the one.
    places = sorted(outputs, key=lambda place: (_is_main(place), -place.count("/")))[::-1]
    vectors = [place for place in places if sum(n > 1 for n in outputs[place].shape) <= 1]
    spatial = [place for place in places if place not in vectors]
    if not spatial:
        return Reading(_only_vector(vectors, outputs))
    probes: list[Outputs] = []
    for place in spatial:
        shape = outputs[place].shape
        reading = plain_reading(network, {place: outputs[place]})
        if all(outputs[it].ndim == 4 for it in spatial) and (
            reading.height == reading.width and len(set(shape[1:])) == 2
        ):
            break  # nothing else fits this shape
        probes = probes or [run(network, probe) for probe in _probes(images)]
        agreement = _agreement([probe[place] for probe in probes])
        reading = max([reading, *_arrangements(place, shape)], key=agreement)
        if agreement(reading) > _MIN_AGREEMENT:
            break
    else:
        reading = plain_reading(network, {spatial[0]: outputs[spatial[0]]})
        is_square_map = outputs[spatial[0]].ndim == 4 and reading.height == reading.width
        reading = replace(reading, follows_picture=is_square_map and len(spatial) == 1)
    return _with_vector(reading, vectors, outputs)


def _is_main(place: str) -> bool:
    names = r"^head$|last_hidden_state|patch_?tokens|pool(er|ed)|(cls|class)_?token|/cls$|embed"
    return bool(re.search(names, place))


def _only_vector(places: list[str], outputs: Outputs) -> str:
    places = [place for place in places if "logit" not in place] or places
    widths = {place: outputs[place].numel() for place in reversed(places)}
    if not _is_main(places[0]) and widths[places[0]] < max(widths.values()):
        raise ValueError(
            f"backbone returns several vectors, of widths {list(widths.values())}, and any could "
            "be class scores. Make it return the features alone."
        )
    return places[0]


def _with_vector(reading: Reading, places: list[str], outputs: Outputs) -> Reading:
    """Add the network's own pooled vector. One of another width is taken for class scores."""
    values = outputs[reading.cells or ""]
    mean = reading.arrange(_as_tokens(values, reading.channels_first)).mean((1, 2))
    for place in places:
        vector = outputs[place].flatten(1)
        is_pooled = vector.shape == mean.shape or outputs[place].ndim == 4
        if _is_main(place) or (is_pooled and "logit" not in place):
            is_mean = vector.shape == mean.shape and torch.allclose(vector, mean, atol=1e-5)
            is_token = values.ndim == 3 and not is_mean and place != _HEAD
            return replace(reading, vector=place, token=0 if is_token else reading.token)
    return reading


def _arrangements(place: str, shape: torch.Size) -> Iterator[Reading]:
    """Every way in which an output of ``shape`` could hold a map."""
    for channels_first, sides in (False, shape[1:-1]), (True, shape[2:]):
        n_tokens = math.prod(sides)
        n_extras = range(min(n_tokens, _MAX_EXTRA_TOKENS + 1) if len(sides) == 1 else 1)
        for n_extra in n_extras:
            n_cells = n_tokens - n_extra
            ends = [(n_extra, 0), (0, n_cells)] if n_extra else [(0, None)]
            for outer in range(1, n_cells + 1) if len(sides) == 1 else sides[:1]:
                inner, remainder = divmod(n_cells, outer)
                for start, token in [] if remainder else ends:
                    yield Reading(None, place, channels_first, outer, inner, False, start, token)
                    yield Reading(None, place, channels_first, inner, outer, True, start, token)


def _probes(images: Tensor) -> list[Tensor]:
    """A picture of blotches, then the same with a new top, bottom, left and right half."""
    blotches = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    base, other = F.interpolate(blotches, images.shape[2:], mode="bilinear").split(1)
    left = torch.arange(images.shape[3]) < images.shape[3] / 2
    halves = left[:, None], ~left[:, None], left, ~left
    return [base, *(torch.where(half, other, base) for half in halves)]


def _agreement(probed: list[Tensor]) -> Callable[[Reading], float]:
    """Score a reading by whether each cell reacts most to the half of the picture it is put in."""
    base, *others = probed
    leanings = {}  # (2, n_tokens): to the bottom and to the right, from -1 to 1
    for channels_first in False, True:
        moved = _as_tokens(torch.cat(others).float() - base, channels_first).norm(dim=2)
        leaning = (moved[1::2] - moved[::2]) / (moved[1::2] + moved[::2] + 1e-12)
        leanings[channels_first] = F.normalize(leaning)

    def score(reading: Reading) -> float:
        found = reading.arrange(leanings[reading.channels_first])
        axes = (torch.arange(n) * 2.0 / n + 1 / n - 1 for n in (reading.height, reading.width))
        expected = torch.stack(torch.meshgrid(*axes, indexing="ij")).mul(3).tanh()
        cosines = (found.flatten(1) * F.normalize(expected.flatten(1))).sum(1)
        bonus = _SQUARE_BONUS * (reading.height == reading.width)
        return round((cosines.mean() + cosines.min()).item() / 2 + bonus, 4)

    return score
