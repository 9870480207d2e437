import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import crckit

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot fine-tune")


@parametrize_with_checks(
    [
        crckit.HierGATClassifier(head_dim=8),
        crckit.LinearHeadClassifier(),
        crckit.CRCClassifier(),
        crckit.CRCClassifier(kernel="rbf"),
        crckit.ProCRCClassifier(),
        crckit.ProCRCClassifier(robust=True),
        crckit.PCRCClassifier(),
        crckit.DMLCRCClassifier(),
        crckit.DMLProCRCClassifier(),
    ],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": (
            "Weights are relative, while repeated rows also change the batches and the held-out "
            "rows. test_weights.py checks what weights do promise."
        )
    },
)
def test_the_estimator_contract_holds(estimator, check):
    check(estimator)
