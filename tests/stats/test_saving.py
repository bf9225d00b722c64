import numpy as np
import pytest

from tierwise.stats.saving import compute_net_saving


@pytest.mark.parametrize("scale", [1.0, np.array([1.0, 2.0])])
def test_net_saving_subtracts_serving_and_expected_audit_cost(scale):
    saving = compute_net_saving(
        baseline_cost=10 * scale, serving_cost=3 * scale, audit_cost=8 * scale, audit_rate=0.25
    )
    assert saving == pytest.approx(5 * scale)
