"""ProCRC (Cai, Zhang, Zuo and Feng, 2016)."""

from typing import Any

from crckit.base.checks import check_number, check_option
from crckit.collaborative.head import CollaborativeHead
from extractors.runtime.parameters import estimator, parameter


@estimator
class ProCRCClassifier(CollaborativeHead):
    """Probabilistic CRC: a code that also pulls each class's share towards the whole.

    It minimises ``‖y − Xᵀa‖² + λ‖a‖² + γ Σₖ ‖Xᵀa − Xₖᵀaₖ‖²``, and the class with the least
    ``‖Xᵀa − Xₖᵀaₖ‖²`` wins. ``decision_function`` gives those scores negated.
    :class:`CollaborativeHead` lists the attributes.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> X, y = load_digits(return_X_y=True)
    >>> ProCRCClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    published = CollaborativeHead.published | {"alpha": 0.01}

    gamma: float = parameter(
        "float", "γ, as in the authors' code; the paper writes it as γ/K.", default=1e-3
    )
    robust: bool = parameter(
        "bool",
        "Use ‖y − Xᵀa‖₁, for features with gross errors. It takes λ and the temperature from the "
        "plain form, and costs eleven d×d solves for every query.",
        default=False,
    )

    def check_parameters(self) -> None:
        super().check_parameters()
        check_number("gamma", self.gamma, zero=True)
        check_option("robust", self.robust, True, False)

    def _method(self) -> dict[str, Any]:
        return {
            "rules": ("probabilistic",),
            "gamma": float(self.gamma),
            "robust": bool(self.robust),
        }
