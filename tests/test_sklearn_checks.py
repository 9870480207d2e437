import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import crckit

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot fine-tune")


def expected_failures(estimator):
    if not isinstance(estimator, crckit.HierGATClassifier | crckit.LinearHeadClassifier):
        return {}
    return {"check_sample_weight_equivalence_on_dense_data": "Repeated rows change the batches."}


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
    expected_failed_checks=expected_failures,
)
def test_the_estimator_contract_holds(estimator, check):
    check(estimator)
