import numpy as np
import pytest
from torch import nn

from tests import tiny


@pytest.mark.parametrize("make", [tiny.whole, tiny.regions])
def test_a_picture_that_overflows_float16_is_run_again_in_float32(make):
    network = nn.Sequential(nn.Conv2d(3, 4, 8, 8, bias=False), nn.ReLU())
    nn.init.constant_(network[0].weight, 400)
    pictures = [np.full((64, 64, 3), level, np.uint8) for level in (150, 255)]

    def features(precision, pictures):
        extractor = make(backbone=network, weights="pretrained", precision=precision, cache=None)
        return np.asarray(extractor.transform(pictures))

    exact, found = features("float32", pictures), features("float16", pictures)

    assert exact[0].max() < 65504 < exact[1].max()
    np.testing.assert_allclose(found, exact, rtol=0.002)
    np.testing.assert_array_equal(found[:1], features("float16", pictures[:1]))
