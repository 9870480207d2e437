"""Find each query's best class without finishing the scores of classes that cannot win.

Half the cost of a score is the match y·ŷₖ, which is at most ‖y‖‖ŷₖ‖. Every rule's score falls as
the match grows, so that bound rules most classes out.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from crckit.collaborative.dictionary import Dictionary
from crckit.collaborative.rules import chunk_size, class_scores, rule_scores
from crckit.collaborative.solvers import ClassSums, FeatureSolver, Solver

_SLACK = 1 + 1e-4  # covers float32's rounding
_MOST_CONTENDERS = 0.05  # of the classes: past it, one dense product is quicker
_LEAST_PRODUCTS = 2**26


def best_classes(solver: Solver, queries: Tensor, rule: str) -> Tensor:
    """Give the class of least score for each query."""
    is_large = len(queries) * solver.dictionary.atoms.numel() >= _LEAST_PRODUCTS
    has_classes = _MOST_CONTENDERS * solver.dictionary.n_classes >= 1
    if is_large and has_classes and queries.is_cpu and isinstance(solver, FeatureSolver):
        chunks = queries.to(solver.dtype).split(chunk_size(solver))
        return torch.cat([_screen(solver, chunk, rule) for chunk in chunks])
    return class_scores(solver, queries, (rule,))[0].argmin(1)


def _screen(solver: FeatureSolver, queries: Tensor, rule: str) -> Tensor:
    dictionary, codes = solver.dictionary, solver.codes(queries)
    energy, code_norm = (part.double() for part in solver.code_sums(codes))
    lengths = dictionary.self_similarities(queries.double())
    match = (energy * lengths).clamp(min=0).sqrt() * _SLACK  # the bound, until it is measured

    def scores() -> Tensor:
        return rule_scores(rule, ClassSums(match, energy, code_norm), lengths, solver)

    favourites = scores().min(0).indices, torch.arange(len(queries))
    match[favourites] = _matches(dictionary, codes, queries, *favourites)
    hopes = scores()
    contenders = (hopes < hopes[favourites]).nonzero(as_tuple=True)
    if len(contenders[0]) > _MOST_CONTENDERS * hopes.numel():
        match = solver.matches(codes, dictionary.similarities(queries)).double()
    else:
        for pairs in zip(*(part.split(4 * len(queries)) for part in contenders), strict=True):
            match[pairs] = _matches(dictionary, codes, queries, *pairs)
    return scores().min(0).indices


def _matches(
    dictionary: Dictionary, codes: Tensor, queries: Tensor, classes: Tensor, rows: Tensor
) -> Tensor:
    """Give y·ŷₖ for each pair of a class and a query's row."""
    places = dictionary.places[classes]
    sizes = dictionary.sizes[places]
    offsets, pair = sizes.cumsum(0) - sizes, torch.repeat_interleave(sizes)
    atoms = torch.arange(len(pair)) + (dictionary.starts[places] - offsets)[pair]
    values, weights = dictionary.atoms_as(codes.dtype), codes[atoms, rows[pair]]
    rebuilt = F.embedding_bag(atoms, values, offsets, mode="sum", per_sample_weights=weights)
    return rebuilt.mul_(queries[rows]).sum(1).double()
