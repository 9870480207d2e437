"""Find the parts of a model, which may be a head, a pipeline or a fitted search."""

from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted


def best_of(model: Any) -> Any:
    """Give a search's refitted best estimator, or any other model as it is."""
    if not hasattr(model, "refit") or not hasattr(model, "estimator"):
        return model
    check_is_fitted(model)
    if not hasattr(model, "best_estimator_"):
        raise ValueError("The search has refit=False, so it holds no model. Use refit=True.")
    return model.best_estimator_


def steps_of(model: Any) -> list[Any]:
    """List the estimators that an input passes through, in order."""
    model = best_of(model) if hasattr(model, "cv_results_") else model
    if isinstance(model, FrozenEstimator):
        return steps_of(model.estimator)
    if not isinstance(model, Pipeline):
        return [] if model in (None, "passthrough") else [model]
    return [estimator for _, step in model.steps for estimator in steps_of(step)]


def find_step[T](model: Any, kind: type[T] | tuple[type[T], ...]) -> T:
    """Give the last step of ``kind``."""
    steps = steps_of(best_of(model))
    if found := [step for step in steps if isinstance(step, kind)]:
        return found[-1]
    wanted = " or ".join(k.__name__ for k in (kind if isinstance(kind, tuple) else (kind,)))
    held = ", ".join(type(step).__name__ for step in steps)
    raise TypeError(f"This needs a model that holds a {wanted}; got {held}.")


def input_of(step: Any, model: Any, X: Any) -> Any:
    """Pass ``X`` through the steps of ``model`` that come before ``step``."""
    steps = steps_of(model)
    for earlier in steps[: steps.index(step)]:
        X = earlier.transform(X)
    return X
