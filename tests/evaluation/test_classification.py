"""Classification metrics, checked against scikit-learn and hand-computed values."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from echo_lightning.evaluation.classification import Classes
from echo_lightning.evaluation.classification_metrics import compute_balanced_log_loss

TWO_CLASSES = Classes("c", ("well", "ill"))
THREE_CLASSES = Classes("c", ("a", "b", "c"))


def compute_metrics(classes: Classes, scores, targets) -> dict[str, float]:
    rows = pd.DataFrame(scores, columns=classes.score_columns).assign(
        **{classes.target_column: targets}
    )
    return {name: metric.evaluate_rows(rows) for name, metric in classes.create_metrics().items()}


@given(st.integers(0, 10_000))
def test_binary_metrics_match_scikit_learn_with_tied_scores(seed):
    rng = np.random.default_rng(seed)
    targets = rng.permutation(40) < 12
    scores = rng.integers(0, 11, 40) / 10
    predictions = scores > 0.5
    expected = {
        "balanced_accuracy": metrics.balanced_accuracy_score(targets, predictions),
        "roc_auc": metrics.roc_auc_score(targets, scores),
        "average_precision": metrics.average_precision_score(targets, scores),
        "accuracy": metrics.accuracy_score(targets, predictions),
        "sensitivity": metrics.recall_score(targets, predictions),
        "specificity": metrics.recall_score(~targets, ~predictions),
        "precision": metrics.precision_score(targets, predictions),
        "f1": metrics.f1_score(targets, predictions),
    }
    # The tolerance is below float32 resolution.
    assert compute_metrics(TWO_CLASSES, scores, targets) == pytest.approx(expected, abs=1e-12)
    assert torch.get_default_dtype() == torch.float32


def test_multiclass_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    targets = rng.choice(3, 90, p=[0.6, 0.3, 0.1])
    scores = rng.dirichlet([1, 1, 1], 90)
    predictions = scores.argmax(1)
    actual = compute_metrics(THREE_CLASSES, scores, targets)
    assert actual["roc_auc"] == pytest.approx(
        metrics.roc_auc_score(targets, scores, multi_class="ovr")
    )
    assert actual["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(targets, predictions)
    )
    per_class_values = [
        [actual[f"{prefix}_{class_name}"] for class_name in THREE_CLASSES.names]
        for prefix in ("precision", "recall", "f1")
    ]
    assert np.array(per_class_values) == pytest.approx(
        np.array(metrics.precision_recall_fscore_support(targets, predictions)[:3])
    )
    weights = 1 / np.bincount(targets)[targets]
    assert compute_balanced_log_loss(scores, targets) == pytest.approx(
        metrics.log_loss(targets, scores, sample_weight=weights)
    )


def test_missing_prediction_counts_as_wrong_and_is_never_positive():
    scores = [0.1, np.nan, 0.9, np.nan]
    targets = [0, 0, 1, 1]
    actual = compute_metrics(TWO_CLASSES, scores, targets)
    expected = {"sensitivity": 0.5, "specificity": 0.5, "precision": 1, "roc_auc": 0.25}
    assert {name: actual[name] for name in expected} == expected
    table = TWO_CLASSES.format_rows(pd.DataFrame({"c_score": scores, "c_true": targets}))
    assert table.c.fillna("").tolist() == ["well", "", "ill", ""]


def test_missing_prediction_does_not_merge_tiny_scores():
    actual = compute_metrics(TWO_CLASSES, [1e-30, 1e-20, np.nan], [0, 1, 1])
    assert actual["roc_auc"] == 0.5


def test_detection_accuracy_compares_healthy_class_with_rest():
    actual = compute_metrics(THREE_CLASSES, np.eye(3)[[0, 2, 1, 0]], [0, 1, 1, 2])
    assert (actual["detection_accuracy"], actual["accuracy"]) == (3 / 4, 2 / 4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scores", "targets", "defined_metrics"),
    [
        ([0.1, 0.2], [0, 0], {"accuracy", "specificity"}),
        ([0.8, 0.9], [1, 1], {"accuracy", "sensitivity", "precision", "f1", "average_precision"}),
    ],
)
def test_undefined_metrics_are_nan_without_warning(scores, targets, defined_metrics):
    actual = compute_metrics(TWO_CLASSES, scores, targets)
    expected = {name: 1 if name in defined_metrics else np.nan for name in actual}
    assert actual == pytest.approx(expected, nan_ok=True)


def test_macro_averages_are_nan_if_a_class_is_absent():
    actual = compute_metrics(THREE_CLASSES, np.eye(3)[[0, 1]], [0, 1])
    undefined_metrics = {name for name, value in actual.items() if np.isnan(value)}
    macro_averages = {"balanced_accuracy", "roc_auc", "average_precision"}
    assert undefined_metrics == macro_averages | {"recall_c", "precision_c", "f1_c"}
