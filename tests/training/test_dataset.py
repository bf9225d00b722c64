"""Certification and sweeps compute the same net saving, at each response's audit rate."""

import numpy as np
import pytest

from tierwise.core.audit_records import DraftExample, FeatureVector, TrainingExample
from tierwise.lab.sweeping.table import OutcomeTable
from tierwise.routing.route import Route
from tierwise.training.dataset import score_examples
from tierwise.training.logistic import FeatureBlock, RegressionConfig, RegressionTrainer

SCORES = (0.95, 0.7, 0.2)


@pytest.mark.parametrize(
    ("strata", "audit_cost"), [([], 0.1 + 0.1), ([{"below": 0.8, "rate": 0.5}], 0.1 + 0.5)]
)
def test_certifier_and_sweep_compute_same_net_saving(strata, audit_cost):
    route = Route.model_validate(
        {"tiers": ["small", "large"], "audit": {"rate": 0.1, "strata": strata}}
    )
    examples = [
        TrainingExample(FeatureVector(), (DraftExample("agree", score, (), 0.2),), last_usd=1)
        for score in SCORES
    ]
    cost = np.array([[0.2] * 3, [1.0] * 3])
    table = OutcomeTable(
        ("small", "large"), np.array([SCORES] * 2), np.ones((2, 3), bool), cost, cost, route.audit
    )
    for dataset in (score_examples(route, examples, {}), table.examples):
        result = dataset.apply_thresholds({"small": 0.5})
        assert (result.served, result.saving) == (2, pytest.approx(2 - 3 * 0.2 - audit_cost))


@pytest.mark.parametrize(("good_count", "bad_count"), [(2, 0), (2, 1), (4, 4), (30, 1), (0, 9)])
def test_folds_predict_every_example_with_small_classes(good_count, bad_count):
    good = [True] * good_count + [False] * bad_count
    block = FeatureBlock(["x"], [FeatureVector((float(index),)) for index in range(len(good))])
    trainer = RegressionTrainer([block], good, RegressionConfig(("x",)))
    assert np.isfinite(trainer.predict_out_of_fold()).all()
