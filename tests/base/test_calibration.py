import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from crckit.base.calibration import fit_sharpness


@given(st.floats(0.3, 4), st.integers(2, 12), st.sampled_from([(0.0, torch.inf), (1.0, 2.0)]))
def test_the_sharpness_has_the_least_log_loss_within_its_bounds(truth, n_classes, bounds):
    generator = torch.Generator().manual_seed(n_classes)
    logits = torch.randn(400, n_classes, generator=generator)
    targets = (truth * logits).softmax(1).multinomial(1, generator=generator)[:, 0]
    grid = torch.logspace(-1.5, 1, 300).clamp(*bounds)
    least = min(float(F.cross_entropy(factor * logits, targets)) for factor in grid)

    found, loss = fit_sharpness(logits[None], targets, torch.full((400,), 1 / 400), bounds=bounds)

    assert bounds[0] <= found <= bounds[1]
    assert float(F.cross_entropy(found * logits, targets)) == pytest.approx(least, abs=1e-3)
    assert float(loss) == pytest.approx(least, abs=1e-3)
