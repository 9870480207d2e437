"""Find each query's best class without scoring the classes that cannot win.

Half the cost of a score is the match y·ŷₖ, which is at most ‖y‖‖ŷₖ‖. Every rule's score falls as
the match grows, so that bound rules a class out. On deep features it leaves one or two.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from crckit.collaborative.dictionary import Dictionary
from crckit.collaborative.products import CACHED_VALUES
from crckit.collaborative.rules import chunk_size, class_scores, rule_scores
from crckit.collaborative.solvers import ClassSums, FeatureSolver, Solver

_SLACK = 1 + 1e-4  # covers float32's rounding
_MOST_CONTENDERS = 0.05  # of the classes: past it, one dense product is quicker
_MIN_CLASSES, _MIN_PRODUCTS = 20, 2**26


def best_classes(solver: Solver, queries: Tensor, rule: str) -> Tensor:
    """Give the class of least score for each query."""
    dictionary = solver.dictionary
    is_large = len(queries) * dictionary.atoms.numel() >= _MIN_PRODUCTS
    pays = is_large and dictionary.n_classes >= _MIN_CLASSES and queries.is_cpu
    if not (pays and isinstance(solver, FeatureSolver) and solver.dtype == torch.float32):
        return class_scores(solver, queries, (rule,))[0].argmin(1)
    chunks = queries.float().split(chunk_size(solver))
    return torch.cat([_screen(solver, chunk, rule) for chunk in chunks])


def _screen(solver: FeatureSolver, queries: Tensor, rule: str) -> Tensor:
    codes = solver.codes(queries)
    energy, code_norm = (part.double() for part in solver.code_sums(codes))
    lengths = solver.dictionary.self_similarities(queries.double())
    match = (energy * lengths).clamp(min=0).sqrt() * _SLACK  # the bound, until it is measured

    def scores() -> Tensor:
        return rule_scores(rule, ClassSums(match, energy, code_norm), lengths, solver)

    def measure(classes: Tensor, rows: Tensor) -> None:
        size = max(1, CACHED_VALUES // (4 * queries.shape[1]))
        for pairs in zip(classes.split(size), rows.split(size), strict=True):
            match[pairs] = _matches(solver.dictionary, codes, queries, *pairs).double()

    favourites = scores().min(0).indices, torch.arange(len(queries))
    measure(*favourites)
    hopes = scores()
    contend = hopes <= hopes[favourites]
    contend[favourites] = False
    if contend.sum() > _MOST_CONTENDERS * contend.numel():
        match = solver.matches(codes, solver.dictionary.similarities(queries)).double()
    else:
        measure(*contend.nonzero(as_tuple=True))
    return scores().min(0).indices


def _matches(
    dictionary: Dictionary, codes: Tensor, queries: Tensor, classes: Tensor, rows: Tensor
) -> Tensor:
    """Give y·ŷₖ for each pair of a class and a query's row."""
    places = dictionary.places[classes]
    sizes = dictionary.sizes[places]
    offsets, pair = sizes.cumsum(0) - sizes, torch.repeat_interleave(sizes)
    atoms = torch.arange(len(pair)) + (dictionary.starts[places] - offsets)[pair]
    weights = codes[atoms, rows[pair]]
    rebuilt = F.embedding_bag(
        atoms, dictionary.atoms, offsets, mode="sum", per_sample_weights=weights
    )
    return rebuilt.mul_(queries.index_select(0, rows)).sum(1)
