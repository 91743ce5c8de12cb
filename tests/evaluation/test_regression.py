"""Regression metrics, including the cases in which torchmetrics warns, raises or returns 0."""

import numpy as np
import pytest

from echo_lightning.evaluation.regression import (
    compute_mae,
    compute_pearson_correlation,
    compute_r2,
    compute_rmse,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (compute_mae, 2 / 3),
        (compute_rmse, np.sqrt(2 / 3)),
        (compute_r2, 0),
        (compute_pearson_correlation, 0.5),
    ],
)
def test_metric_matches_hand_computed_value_in_float64(compute, expected):
    actual = compute(np.array([1.0, 3, 2]), np.array([1.0, 2, 3]))
    assert float(actual) == pytest.approx(expected, abs=1e-14)


@pytest.mark.parametrize("compute", [compute_r2, compute_pearson_correlation])
def test_metric_is_nan_for_constant_targets(compute):
    predictions = np.array([[1.0, 2], [1, 2]])
    targets = np.array([[5.0, 5], [1, 2]])
    assert compute(predictions, targets).tolist() == pytest.approx([np.nan, 1], nan_ok=True)
    assert np.isnan(compute(np.array([1.0]), np.array([2.0])))


def test_correlation_is_nan_for_constant_predictions():
    assert np.isnan(compute_pearson_correlation(np.array([5.0, 5]), np.array([1.0, 2])))


def test_r2_is_accurate_for_nearly_equal_targets():
    targets = 55 + np.array([0, 0.002])
    assert float(compute_r2(targets + 0.002, targets)) == pytest.approx(-3)
