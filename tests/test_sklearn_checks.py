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
    ]
)
def test_the_estimator_contract_holds(estimator, check):
    check(estimator)
