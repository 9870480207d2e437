"""CRC (Zhang, Yang and Feng, 2011)."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.multiclass import unique_labels

from crckit.base.checks import check_number, check_option
from crckit.collaborative.head import CollaborativeHead
from crckit.collaborative.selection import fit_coders
from extractors.runtime.parameters import documented, estimator, parameter

RULES = ("residual", "regularized")


@estimator
class RidgeCodedHead(CollaborativeHead):
    """CRC's parameters, which PCRC shares."""

    published = CollaborativeHead.published | {
        "alpha": 1e-3,
        "rule": "regularized",
        "kernel": "linear",
    }

    rule: str = parameter(
        '"auto", "residual" or "regularized"',
        'The score is ‖y − Xₖᵀaₖ‖², or that over ‖aₖ‖² as in the paper. "auto" chooses by '
        "leave-one-out.",
        default="auto",
    )
    kernel: str = parameter('"linear" or "rbf"', '"rbf" needs an N×N matrix.', default="linear")
    kernel_gamma: float | str = parameter(
        'float or "auto"',
        'The RBF is exp(−kernel_gamma ‖x − y‖²); "auto" is one over the mean squared distance '
        "between the unit rows.",
        default="auto",
    )

    def check_parameters(self) -> None:
        super().check_parameters()
        check_option("rule", self.rule, "auto", *RULES)
        check_option("kernel", self.kernel, "linear", "rbf")
        check_number("kernel_gamma", self.kernel_gamma, also=("auto",))

    def _method(self) -> dict[str, Any]:
        rbf_gamma = None if self.kernel_gamma == "auto" else float(self.kernel_gamma)
        return {
            "rules": RULES if self.rule == "auto" else (self.rule,),
            "kernel_gamma": rbf_gamma if self.kernel == "rbf" else 0.0,
        }


@documented
class CRCClassifier(RidgeCodedHead):
    """Collaborative representation: rebuild a query from all samples, and see which class did it.

    The code is ``a = (XXᵀ + λI)⁻¹Xy``. The class with the least score wins, and
    ``decision_function`` gives the scores negated. :class:`CollaborativeHead` lists the attributes.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> CRCClassifier(kernel="rbf").fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.97
    True
    """

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Add samples, of known classes or new ones.

        The first call is :meth:`fit`. Later calls keep its ``alpha_``, ``rule_`` and
        ``fit_intercept_``, and give what a fit to all the rows would at those values. ``classes``
        is only checked: ``classes_`` holds the classes seen so far.
        """
        if classes is not None and len(unknown := np.setdiff1d(unique_labels(y), classes)):
            raise ValueError(f"y holds {unknown.tolist()}, which classes does not list.")
        if not hasattr(self, "coders_"):
            return self.fit(X, y)
        return self._all_or_nothing(lambda head: head._add(X, y), start_afresh=False)

    def _add(self, X: Any, y: Any) -> None:
        new_rows = self._checked_features(X).view(self.view)
        y = self._checked_labels(y, len(new_rows))
        (coder,) = self.coders_
        rows = torch.cat([coder.training_rows()[self.atom_rows_.argsort()], new_rows])
        old_labels = self.training_labels()
        unique_labels(self.classes_, y)  # refuses text beside numbers
        self.classes_, targets = np.unique(np.concatenate([old_labels, y]), return_inverse=True)
        kept = {"alpha": self.alpha_, "rules": (self.rule_,), "fit_intercept": self.fit_intercept_}
        plan = replace(self.plan(targets), **kept)  # type: ignore[arg-type]
        self.keep(fit_coders(rows, targets, plan, self._device_for(X)))
