"""Metric values, baselines and bootstrap intervals, computed from study rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from echo_lightning.evaluation.bootstrap import RESAMPLE_COUNT, bootstrap_metric, compute_scores
from echo_lightning.evaluation.ef import EF, EF_MAE, EF_PREDICTION_RATE, compute_mae_by_range
from echo_lightning.evaluation.segmentation import create_image_metric


def create_ef_rows(predictions, targets, baseline=50.0) -> pd.DataFrame:
    """Create study rows with one study per patient."""
    ids = [f"p{index}" for index in range(len(targets))]
    return pd.DataFrame(
        {"id": ids, "patient": ids, "ef": predictions, "ef_true": targets, "ef_baseline": baseline}
    )


@pytest.fixture
def noisy_rows():
    rng = np.random.default_rng(0)
    targets = rng.uniform(20, 70, 400)
    return create_ef_rows(targets + rng.normal(1, 5, 400), targets)


def test_ef_metrics_and_baselines_match_scikit_learn(noisy_rows):
    scores = compute_scores(EF, noisy_rows)
    for name, reference_metric in {
        "ef_mae": metrics.mean_absolute_error,
        "ef_rmse": metrics.root_mean_squared_error,
        "ef_r2": metrics.r2_score,
    }.items():
        expected_value = reference_metric(noisy_rows.ef_true, noisy_rows.ef)
        expected_baseline = reference_metric(noisy_rows.ef_true, noisy_rows.ef_baseline)
        assert scores[name].value == pytest.approx(expected_value)
        assert scores[name].baseline == pytest.approx(expected_baseline)


def test_interval_matches_standard_error(noisy_rows):
    mae = compute_scores(EF, noisy_rows)["ef_mae"]
    expected_half_width = 1.96 * abs(noisy_rows.ef - noisy_rows.ef_true).sem()
    assert mae.value - mae.low == pytest.approx(expected_half_width, rel=0.1)
    assert mae.high - mae.value == pytest.approx(expected_half_width, rel=0.1)


def test_repeated_studies_of_same_patients_do_not_narrow_interval(noisy_rows):
    expected = compute_scores(EF, noisy_rows)["ef_mae"]
    actual = compute_scores(EF, pd.concat([noisy_rows] * 5))["ef_mae"]
    assert (actual.low, actual.high) == pytest.approx((expected.low, expected.high))


def test_batched_bootstrap_matches_loop_with_unequal_study_counts(noisy_rows):
    """The order of the resamples also matters: `compare` pairs them with those of stored runs."""
    patient_count = 20
    patients = np.sqrt(np.arange(len(noisy_rows))).astype(int)  # 1, 3, 5, ... studies each
    errors = abs(noisy_rows.ef - noisy_rows.ef_true).to_numpy()
    errors_by_patient = [errors[patients == index] for index in range(patient_count)]
    rng = np.random.default_rng(0)
    expected = []
    for _ in range(RESAMPLE_COUNT):
        sample = rng.integers(patient_count, size=patient_count)
        expected.append(np.concatenate([errors_by_patient[index] for index in sample]).mean())
    actual = bootstrap_metric(EF_MAE, noisy_rows.assign(patient=patients))
    np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_bootstrap_rejects_metric_that_reduces_batch_axis(noisy_rows):
    metric = replace(EF_MAE, compute=lambda predictions, *_: predictions.mean())
    with pytest.raises(ValueError, match="'ef_mae' must reduce only the row axis"):
        bootstrap_metric(metric, noisy_rows)


def test_single_study_has_no_interval_and_no_r2():
    scores = compute_scores(EF, create_ef_rows([40.0], [43.0]))
    assert list(scores["ef_mae"].statistics.values()) == [3, None, None, 7]
    assert set(scores["ef_r2"].statistics.values()) == {None}


def test_r2_of_two_studies_has_no_interval():
    r2 = compute_scores(EF, create_ef_rows([42.0, 58.0], [40.0, 60.0]))["ef_r2"]
    assert (r2.value, r2.low, r2.high) == (pytest.approx(1 - 8 / 200), None, None)


def test_missing_prediction_uses_baseline_and_missing_label_is_excluded():
    mae = compute_scores(EF, create_ef_rows([41.0, np.nan, 70.0], [40.0, 20.0, np.nan]))["ef_mae"]
    assert (mae.value, mae.baseline) == ((1 + 30) / 2, (10 + 30) / 2)


def test_dice_is_averaged_over_images():
    rows = pd.DataFrame(
        {
            "id": list("abc"),
            "patient": list("abc"),
            "dice": [0.9, 0.6, np.nan],
            "images": [4, 2, np.nan],
            "dice_baseline": 0.5,
        }
    )
    task = replace(EF, metrics=(create_image_metric("dice", ""),))
    dice = compute_scores(task, rows)["dice"]
    assert (dice.value, dice.baseline) == pytest.approx((0.8, 0.5))


def test_ef_ranges_include_lower_edge_and_100():
    ranges = compute_mae_by_range(create_ef_rows([29.9, 41, 53, 56, 97], [29.9, 40, 55, 55, 100]))
    assert ranges["n"].to_dict() == {"below 30": 1, "40 to 55": 1, "55 and up": 3}
    assert ranges["model"].tolist() == [0, 1, 2]


def test_missing_prediction_lowers_prediction_rate_but_not_coverage():
    rows = create_ef_rows([50, 52, 58, 55, np.nan], [50] * 5).assign(ef_margin=5)
    scores = compute_scores(replace(EF, metrics=(*EF.metrics, EF_PREDICTION_RATE)), rows)
    assert (scores["ef_coverage"].value, scores["ef_answered"].value) == (3 / 4, 4 / 5)
