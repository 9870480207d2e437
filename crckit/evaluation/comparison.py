"""Cross-validate several heads and extractors, on the same folds."""

import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.utils import _safe_indexing, check_consistent_length
from sklearn.utils.parallel import Parallel, delayed

from crckit.base.checks import check_count, check_option
from crckit.base.folds import corrected_p_value, find_copies, make_folds
from crckit.base.head import Head
from crckit.base.labels import as_labels
from crckit.base.pipelines import steps_of
from crckit.base.registry import OURS, create
from crckit.evaluation.baseline import whole_image_vectors
from crckit.evaluation.scores import Evaluation, can_rank, mean_over_classes, probabilities_of
from extractors.features.lazy_array import ImageFeatures
from extractors.networks.encoder import View
from extractors.reading.images import as_images
from extractors.runtime.progress import progress_bar
from extractors.transformers import Extractor

_SIGNIFICANCE = 0.05


def compare(
    heads: Any = None,
    images: Any = None,
    labels: Any = None,
    *,
    extractor: Any = "regions",
    cv: Any = 5,
    groups: Any = None,
    fine_tune: bool | None = None,
    top_k: int = 5,
    n_jobs: int | None = None,
    verbose: bool | str = "auto",
) -> pd.DataFrame:
    """Cross-validate heads behind one extractor or several, each on the same folds.

    Parameters
    ----------
    heads : list, dict or None, default=None
        Classifiers or their registered names; a dict names the rows. None takes all of crckit's
        and the probe. Other packages' classifiers get the whole-image vector.
    images, labels
    extractor : extractor, registered name, "passthrough", list or dict, default="regions"
        ``"passthrough"`` is for features, or for pipelines that bring their own extractors. With a
        list, or a dict that names them, the rows are indexed by extractor and head.
    cv : int, splitter or list of (train, test) rows, default=5
        A number gives stratified folds that keep each group together, and each sample with its
        near-copies, such as the frames of a burst. Other folds are used as they are, with a warning
        if they part copies.
    groups : array-like or None, default=None
        Such as the individual or the outing that each photo shows.
    fine_tune : bool or None, default=None
        Sets it on every head that can tune. None keeps each estimator's own setting, and freezes
        the heads that are given by name or by default.
    top_k : int, default=5
    n_jobs : int or None, default=None
        Give the extractor a ``cache`` folder too, or each worker extracts every image.
    verbose : "auto" or bool, default="auto"

    Returns
    -------
    DataFrame
        A row for each head, with the mean over folds of ``accuracy``, ``balanced_accuracy``,
        ``top_5_accuracy``, ``log_loss``, ``fit_time`` and ``predict_time`` (seconds, without cached
        extraction), and ``accuracy_std``, ``fine_tuned`` and ``p_value``. That is Nadeau and
        Bengio's corrected paired t-test against the most accurate head, two-sided; the best has 1.
        ``within_noise`` marks the rows that it cannot tell from the best, at the 5% level.
        ``near_copies``, also ``attrs["n_near_copies"]``, counts the samples that have a near-copy,
        and ``attrs["near_copies"]`` lists each set's rows. ``attrs["fold_accuracy"]`` holds each
        fold's accuracy.
    """
    if images is None or labels is None:
        raise TypeError(
            "compare needs images and labels: compare(heads, images, labels), or "
            "compare(None, images, labels) for every head."
        )
    check_count("top_k", top_k)
    check_option("fine_tune", fine_tune, None, True, False)
    named = _named_heads(heads, fine_tune)
    has_several = isinstance(extractor, Mapping | list | tuple)
    extractors = _named_extractors(extractor if has_several else [extractor])
    labels, models = as_labels(labels), [*extractors.values(), *named.values()]
    parts = [part for model in models for part in model.get_params().values()]
    if any(isinstance(part, Extractor) for part in parts):
        images = as_images(images)
    first_steps = [step for model in models for step in steps_of(model)[:1]]
    reader = next((step for step in first_steps if isinstance(step, Extractor)), None)
    check_consistent_length(images, labels, groups)
    for step in first_steps if has_several else []:
        if isinstance(step, Extractor):
            clone(step).fit()  # a bad backbone is reported before the others' work
    views = {getattr(steps_of(head)[0], "view", None) for head in named.values()}
    widest: View = "regions" if "regions" in views else "whole"
    copies = find_copies(images, labels, reader, n_jobs, widest)
    folds = make_folds(images, labels, groups, 5 if cv is None else cv, copies)
    jobs = [
        delayed(_score)(clone(pipeline), clone(head), images, labels, fold, top_k, widest)
        for pipeline in extractors.values()
        for head in named.values()
        for fold in folds
    ]
    records = []
    with progress_bar(verbose, len(jobs), "compare", "fit") as bar:
        for record in Parallel(n_jobs, return_as="generator")(jobs):
            records.append(record)
            bar.update()
    test_share = float(np.mean([len(test) / len(train) for train, test in folds]))
    index = pd.Index(list(named), name="head")
    if has_several:
        index = pd.MultiIndex.from_product([list(extractors), index], names=["extractor", "head"])
    table = _summary(pd.DataFrame(records), index, test_share)
    copied = np.flatnonzero(np.bincount(copies)[copies] > 1)
    table["near_copies"] = table.attrs["n_near_copies"] = len(copied)
    table.attrs["near_copies"] = pd.Series(copied).groupby(copies[copied]).agg(list).tolist()
    return table


def _named_heads(heads: Any, fine_tune: bool | None) -> dict[Any, Any]:
    if heads is None:
        heads = list(OURS["heads"])
    if isinstance(heads, str) or hasattr(heads, "fit"):
        heads = [heads]
    estimators = []
    for head in heads.values() if isinstance(heads, Mapping) else heads:
        is_name = isinstance(head, str)
        estimator = create("heads", head) if is_name else clone(head)
        if is_name or fine_tune is not None:
            names = [name for name in estimator.get_params() if name.endswith("fine_tune")]
            estimator.set_params(**dict.fromkeys(names, bool(fine_tune)))
        estimators.append(estimator)
    if not estimators:
        raise ValueError("heads is empty. Give some, or None for all of crckit's.")
    names = list(heads) if isinstance(heads, Mapping) else _row_names(estimators)
    return dict(zip(names, estimators, strict=True))


def _named_extractors(given: Any) -> dict[Any, Any]:
    pipelines = []
    for extractor in given.values() if isinstance(given, Mapping) else given:
        is_name = extractor is None or (isinstance(extractor, str) and extractor != "passthrough")
        own = create("extractors", extractor or "regions") if is_name else extractor
        pipelines.append(make_pipeline(own))
    if not pipelines:
        raise ValueError("extractor is empty. Give one or more.")
    names = list(given) if isinstance(given, Mapping) else _row_names([p[0] for p in pipelines])
    return dict(zip(names, pipelines, strict=True))


def _row_names(estimators: list[Any]) -> list[str]:
    """Use the classes' names, then parameters and numbers where those repeat."""
    short = [" + ".join(type(step).__name__ for step in steps_of(e)) for e in estimators]
    short = [name or "passthrough" for name in short]
    names, seen = [], Counter[str]()
    for name, estimator in zip(short, estimators, strict=True):
        full = name if short.count(name) == 1 else " ".join(repr(estimator).split())
        seen[full] += 1
        names.append(full if seen[full] == 1 else f"{full} #{seen[full]}")
    return names


def _score(
    extractor: Any, head: Any, images: Any, labels: np.ndarray, fold: Any, top_k: int, view: View
) -> dict[str, Any]:
    train, test = fold
    training = extractor.fit_transform(_safe_indexing(images, train), labels[train])
    testing = _safe_indexing(images, test)
    for step in steps_of(extractor):
        testing = step.transform(testing)
    if not _reads_image_features(head):
        training, testing = whole_image_vectors(training), whole_image_vectors(testing)
    for features in (training, testing):
        if isinstance(features, ImageFeatures):
            features.prefetch(view)  # so that the first head's times hold no extraction

    start = time.perf_counter()
    head.fit(training, labels[train])
    fitted = time.perf_counter()
    evaluation = Evaluation(labels[test], head.classes_, probabilities_of(head, testing))
    predicted = time.perf_counter()
    # Another package's probabilities may disagree with its predictions, as SVC's do.
    is_ours = isinstance(steps_of(head)[-1], Head)
    is_right = evaluation.is_right if is_ours else head.predict(testing) == labels[test]
    has_probabilities = hasattr(head, "predict_proba")
    return {
        "accuracy": is_right.mean(),
        "balanced_accuracy": mean_over_classes(is_right, labels[test]),
        f"top_{top_k}_accuracy": evaluation.top_k_accuracy(top_k) if can_rank(head) else np.nan,
        "log_loss": evaluation.log_loss if has_probabilities else np.nan,
        "fit_time": fitted - start,
        "predict_time": predicted - fitted,
        "fine_tuned": _has_tuned(head),
    }


def _reads_image_features(model: Any) -> bool:
    """Whether a crckit head, alone or inside a wrapper, is the first to see the input."""
    first = steps_of(model)[0]
    members = [member for _, member in getattr(first, "estimators", [])]
    inner = [getattr(first, "estimator", None), *members]
    return isinstance(first, Head) or any(
        _reads_image_features(m) for m in inner if hasattr(m, "fit")
    )


def _has_tuned(value: Any) -> bool:
    if isinstance(value, Head):
        return getattr(value, "fine_tuned_", False)
    if isinstance(value, list | tuple):
        return any(map(_has_tuned, value))
    is_wrapper = hasattr(value, "predict_proba") or hasattr(value, "get_params")
    return is_wrapper and _has_tuned(list(getattr(value, "__dict__", {}).values()))


def _summary(records: pd.DataFrame, names: pd.Index, test_share: float) -> pd.DataFrame:
    accuracy = records["accuracy"].to_numpy().reshape(len(names), -1)
    by_head = records.groupby(np.arange(len(records)) // accuracy.shape[1])
    table = by_head.mean()
    table.insert(1, "accuracy_std", by_head["accuracy"].std())
    table["fine_tuned"] = by_head["fine_tuned"].any()
    best = accuracy[accuracy.mean(1).argmax()]
    table["p_value"] = [corrected_p_value(best - own, test_share) for own in accuracy]
    table["within_noise"] = ~(table["p_value"] < _SIGNIFICANCE)
    table.index = names
    table.attrs["fold_accuracy"] = dict(zip(names, accuracy.tolist(), strict=True))
    return table
