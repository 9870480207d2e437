"""CRC (Zhang, Yang and Feng, 2011)."""

from typing import Any

from crckit.base.checks import check_number, check_option
from crckit.collaborative.head import CollaborativeHead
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
