"""Near-copies, such as burst photos: held out apart, they would make any model look perfect.

A row's near-copies are its nearest rows up to a gap: the farthest of them is much closer than the
next row, and much closer than classmates usually are. A class that is merely tight has no such gap.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional as F

from crckit.base.labels import hold_out
from extractors.runtime.repeatable import single_threaded, workers

MAX_GROUP = 64
# These two are ratios of squared distances: to the next row, and to classmates.
GAP, _SHARE = 0.5, 0.25
_CHANCE = 1e-4  # of a gap between unrelated rows
TABLE_WIDTH, _TABLE_GAP, _TABLE_WINDOW = 64, 0.1, 80
_SHORT_BURST = 10  # more rows than this must be tighter still, or they are a cluster
_LEAST_SPREAD = 0.2  # of the typical one: a small class far tighter than this is one burst
_MOST_OF_CLASS = 0.9
_ROUNDING = 16  # the error of a squared distance, in epsilons of the squared length
_LEAST_RANGE = 1e-5  # of the largest value: a column that varies less may be rounding alone
_SAMPLE = 256
_QUERIES_AT_ONCE, _CPU_VALUES, _GPU_VALUES = 256, 2**21, 2**26
_CELL_ROWS, _WHOLE_ROWS, _THOROUGH_PAIRS = 512, 2048, 2**30


def hold_out_with_copies(
    vectors: Tensor, targets: np.ndarray, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Split as :func:`hold_out` does, taking a row and its near-copies as one."""
    groups = copy_groups(vectors, targets)
    firsts = np.unique(groups, return_index=True)[1]
    is_held = np.isin(groups, hold_out(targets[firsts], fraction, seed)[1])
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def copy_groups(
    vectors: Tensor, targets: np.ndarray, across_classes: bool = False, gap: float = GAP
) -> np.ndarray:
    """Number the rows from 0, in order, giving near-copies one number."""
    n_rows = len(targets)
    scopes = np.zeros_like(targets) if across_classes else targets
    is_thorough = across_classes and vectors.shape[1] > TABLE_WIDTH
    most = max(_CELL_ROWS, is_thorough * _THOROUGH_PAIRS // n_rows)
    with single_threaded():
        rows = vectors.detach().to(torch.promote_types(vectors.dtype, torch.float32))
        rows = rows - _sample(rows).median(0).values  # an offset would cost precision
        rows = in_like_units(rows / _sample(rows).abs().max().clamp(min=1e-30))
        measures = measure(rows, torch.as_tensor(targets, device=rows.device))
        partitions = list(_partitions(rows, scopes, most))
    links = []
    for cells in partitions:
        order = np.argsort(cells, kind="stable")
        copies, _ = near_copies(rows[order], cells[order], np.arange(n_rows), measures[order], gap)
        own, place = np.nonzero(copies != copies[:, :1])
        links.append(order[np.stack([own, copies[own, place]])])
    return _joined(n_rows, links)


def merge_groups(*numberings: np.ndarray) -> np.ndarray:
    """Group the rows that share a number in any of ``numberings``, directly or through others."""
    found = [np.unique(numbers, return_index=True, return_inverse=True) for numbers in numberings]
    rows = np.arange(len(numberings[0]))
    return _joined(len(rows), [np.stack([rows, firsts[own]]) for _, firsts, own in found])


def in_like_units(rows: Tensor) -> Tensor:
    """Scale a table's columns by their ranges, so that one cannot hide the others."""
    if rows.shape[1] > TABLE_WIDTH:
        return rows
    ranges = rows.amax(0) - rows.amin(0)
    return rows / ranges.maximum(_LEAST_RANGE * rows.abs().max()).clamp(min=1e-30)


def measure(rows: Tensor, targets: Tensor, scales: Tensor | None = None) -> Tensor:
    """Give each row's squared length, its class's squared width, and the most copies it can have.

    The width is at most a typical class's. Nearly all of a class is no burst, but a class with an
    outlier. ``scales`` are what each class's rows were multiplied by.
    """
    sizes, order = targets.bincount(), targets.argsort(stable=True)
    starts, squares = sizes.cumsum(0) - sizes, torch.linalg.vector_norm(rows, dim=1).square()
    means = F.embedding_bag(order, rows, starts, mode="mean")
    variances = F.embedding_bag(order, squares[:, None], starts, mode="mean")[:, 0]
    variances = variances - means.square().sum(1)
    units = torch.ones_like(variances) if scales is None else scales.square()
    some = _sample(targets)
    offsets = (_sample(rows) - means[some]).square().sum(1) / units[some]
    typical = offsets.where(sizes[some] > 1, torch.nan).nanmedian().nan_to_num() * units
    least = (sizes <= _SHORT_BURST) * _LEAST_SPREAD * typical
    longest = (_MOST_OF_CLASS * sizes - 1).clamp(min=_SHORT_BURST)
    return torch.stack([squares, 4 * variances.clamp(least, typical)[targets], longest[targets]], 1)


def near_copies(
    rows: Tensor, cells: np.ndarray, queries: np.ndarray, measures: Tensor, gap: float = GAP
) -> tuple[np.ndarray, np.ndarray]:
    """Find the near-copies of the sorted ``queries`` among the consecutive rows of their cells.

    Give (n_queries, MAX_GROUP) rows: the query, its copies from the nearest, and the query again as
    padding. And give how many of each are not padding.
    """
    rows, sample = rows.detach(), _sample(np.arange(len(rows)))
    squares, spreads, longest = measures.detach().T
    noise = _ROUNDING * torch.finfo(rows.dtype).eps * squares

    def is_close(own: Tensor, starts: Tensor, distances: Tensor) -> Tensor:
        return distances.amin(1) <= (_SHARE * spreads[own]).maximum(noise[own])

    def nearest(own: Tensor, starts: Tensor, distances: Tensor) -> Tensor:
        return starts + distances.argmin(1)

    copies = queries[:, None].repeat(MAX_GROUP, 1)
    if not len(queries) or not (suspects := _search(is_close, rows, squares, cells, queries)).any():
        return copies, np.ones_like(queries)
    # In few dimensions unrelated rows fall close together, so a copy has to be closer still.
    others = _search(nearest, rows, squares, cells, sample), np.roll(sample, 1)
    with single_threaded():
        dimensions = max(_dimensions(rows[sample] - rows[other]) for other in others)
    # Tables have more close rows and tight clusters of their own than a backbone's features have.
    leeway = max(1, rows.shape[1] / TABLE_WIDTH)
    window = max(MAX_GROUP, min(int(leeway * _TABLE_WINDOW), int(longest.max()) + 1))
    counts = torch.arange(1, window, device=rows.device)  # of the rows before a gap
    gaps = _CHANCE ** (2 / dimensions / counts.clamp(max=3))
    gaps = gaps.clamp(max=min(gap, leeway * _TABLE_GAP))
    shares = gaps.clamp(max=_SHARE) * (leeway * _SHORT_BURST / counts).clamp(max=1) ** 2

    def up_to_the_gap(own: Tensor, starts: Tensor, distances: Tensor) -> Tensor:
        if distances.shape[1] < window:
            distances = F.pad(distances, (0, window), value=torch.inf)
        distances, places = distances.topk(window, largest=False)
        near, beyond = distances[:, :-1], distances[:, 1:]
        widest = shares * spreads[own, None] * (counts <= longest[own, None])
        reach = (gaps * beyond).minimum(widest)
        count = (counts * (near <= reach.maximum(noise[own, None]))).amax(1, keepdim=True)
        first = slice(MAX_GROUP - 1)
        return (starts[:, None] + places[:, first]).where(counts[first] <= count, own[:, None])

    copies[suspects, 1:] = _search(up_to_the_gap, rows, squares, cells, queries[suspects])
    return copies, 1 + (copies != queries[:, None]).sum(1)


def _search(
    summarise: Callable[[Tensor, Tensor, Tensor], Tensor],
    rows: Tensor,
    squares: Tensor,
    cells: np.ndarray,
    queries: np.ndarray,
) -> np.ndarray:
    """Give ``summarise(queries, their cells' first rows, squared distances within the cells)``.

    Cells of like size are padded into one batch, and nothing is read back until the end.
    """
    bounds = np.flatnonzero(np.r_[True, cells[1:] != cells[:-1], True])
    cell = bounds.searchsorted(queries, side="right") - 1
    ranks = np.arange(len(cell)) - cell.searchsorted(cell)
    firsts = np.flatnonzero(ranks % _QUERIES_AT_ONCE == 0)
    # A piece is some queries of one cell: their first and number, and the cell's first and size.
    pieces = np.c_[firsts, np.diff(firsts, append=len(cell)), bounds[cell[firsts]]]
    pieces = np.c_[pieces, np.diff(bounds)[cell[firsts]]]
    kinds, batches = np.ceil(2 * np.log2(pieces[:, 3])), []
    for alike in (pieces[kinds == kind] for kind in np.unique(kinds)):
        values = alike[:, 3].max() * (alike[:, 1].max() + rows.shape[1])
        step = max(1, (_CPU_VALUES if rows.is_cpu else _GPU_VALUES) // values)
        batches += np.split(alike, range(step, len(alike), step))

    def run(batch: np.ndarray) -> tuple[np.ndarray, Tensor]:
        first, count, start, size = batch.T[:, :, None]
        places = first + np.arange(count.max()).clip(max=count - 1)
        own, start, size = (
            torch.as_tensor(a).to(rows.device) for a in (queries[places], start, size)
        )
        steps = torch.arange(batch[:, 3].max(), device=rows.device)
        members = start + steps.minimum(size - 1)
        block = rows[members] if len(batch) > 1 else rows.narrow(0, *batch[0, 2:])[None]
        lengths = squares[members].where(steps < size, torch.inf)[:, None]
        distances = torch.baddbmm(lengths + squares[own, None], rows[own], block.mT, alpha=-2)
        distances.scatter_(2, (own - start)[:, :, None], torch.inf)
        starts = start.expand_as(own).flatten()
        return places.ravel(), summarise(own.flatten(), starts, distances.flatten(0, 1))

    with workers(min(len(batches), torch.get_num_threads()) if rows.is_cpu else 1) as pool:
        places, results = zip(*pool.map(run, batches), strict=True)
    return torch.cat(results).cpu().numpy()[np.unique(np.hstack(places), return_index=True)[1]]


def _partitions(rows: Tensor, scopes: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """Cut large scopes into cells of similar rows: twice, since a border may part some copies."""
    sizes = np.bincount(scopes)[scopes]
    n_cells = np.where(sizes > max(most, _WHOLE_ROWS), -(-sizes // most), 1)
    if (widest := n_cells.max()) == 1:
        yield scopes
        return
    counts, steps = (torch.as_tensor(a).to(rows.device) for a in (n_cells, np.arange(widest)))
    for chosen in np.random.default_rng(0).choice(len(rows), (2, 2, widest)):
        directions = F.normalize(rows[chosen[0]] - rows[chosen[1]]).T
        best = [
            (some @ directions).where(steps < count[:, None], -torch.inf).argmax(1)
            for some, count in zip(rows.split(_CELL_ROWS), counts.split(_CELL_ROWS), strict=True)
        ]
        yield scopes * widest + torch.cat(best).cpu().numpy()


def _joined(n_rows: int, links: list[np.ndarray]) -> np.ndarray:
    """Number the groups that (2, n) pairs of rows make."""
    pairs = np.hstack(links)
    graph = sparse.coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), shape=(n_rows, n_rows))
    return connected_components(graph, directed=False)[1].astype(int)


def _dimensions(steps: Tensor) -> float:
    """How many directions ``steps`` spread over: in d, a squared cosine's median is 0.45 / d."""
    units = steps / torch.linalg.vector_norm(steps, dim=1, keepdim=True)
    return 0.45 / float((units @ units.T).square().nanmedian().nan_to_num(1).clamp(min=1e-9))


def _sample[T: (Tensor, np.ndarray)](rows: T) -> T:
    return rows[:: -(-len(rows) // _SAMPLE)]
