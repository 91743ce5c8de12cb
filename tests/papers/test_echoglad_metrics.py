"""EchoGLAD's metrics, checked against hand-computed examples."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

from echo_lightning.cardiac import calipers
from echo_lightning.data.study import Recording
from echo_lightning.media import Header
from echo_lightning.papers.echoglad.metrics import CALIPER_TASK, create_prediction_row


def compute_metrics(**columns) -> dict[str, float]:
    return {
        metric.name: metric.evaluate_rows(rows)
        for metric, rows in CALIPER_TASK.iter_computable_metrics(pd.DataFrame(columns))
    }


def test_errors_are_in_millimeters_and_percent():
    true_points = np.array([[9.0, 10], [9, 30], [9, 110], [9, 130]])  # 10, 40 and 10 mm apart
    header = Header(1, 200, 100, spacing=(2, 0.5))
    labels = {0: calipers.from_landmarks(true_points)}
    recording = Recording("PLAX", (), ed=0, calipers=labels, header=header)
    baseline = {"landmarks": np.full((4, 2), 0.5), "lengths": {"": [12, 40, 10]}}
    predicted_points = true_points + np.outer([0, 0, 0, 8], (0, 1))
    row = create_prediction_row(recording, 0, predicted_points, 0.02, baseline)
    expected = {
        "lvpw": 14,
        "lvpw_mpe": 40,
        "mpe": 40 / 3,
        "landmark_error": 1,
        "confidence": 0.5,
        "landmark_error_percent": 1,
        "ivs_mpe_baseline": 20,
        "relative_wall_thickness": 0.7,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_detection_rate_and_confidence_correlation():
    actual = compute_metrics(
        lvid=[40, 41.5, 47],
        lvid_true=40,
        confidence=[3, 2, 1],
        landmark_error_percent=[1, 2, 9],
    )
    assert [actual["lvid_sdr_1mm"], actual["lvid_sdr_2mm"]] == pytest.approx([100 / 3, 200 / 3])
    assert actual["confidence_correlation"] == pytest.approx(1)


def test_confidence_correlation_handles_ties_and_constant_input():
    errors = np.array([1, 1, 4, 2, 9])
    tied_confidences = [5, 3, 3, 4, 1]
    expected_tied = spearmanr(tied_confidences, -errors).statistic
    for confidences, expected in ((tied_confidences, expected_tied), (0.5, 0)):
        actual = compute_metrics(confidence=confidences, landmark_error_percent=errors)
        assert actual["confidence_correlation"] == pytest.approx(expected, abs=1e-12)
