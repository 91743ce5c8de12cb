"""The confusion matrix and the threshold curves of a classifier."""

from itertools import cycle
from typing import NamedTuple

import numpy as np
import pandas as pd

from echo_lightning.evaluation.classification import Classes
from echo_lightning.evaluation.classification_metrics import (
    DECISION_THRESHOLD,
    NO_PREDICTION,
    BoolArray,
    IntArray,
    expand_binary_scores,
    fill_missing_scores,
    list_positive_classes,
    predict_classes,
)
from echo_lightning.evaluation.pictures import (
    ACCENT_COLOR,
    BASELINE_COLOR,
    MODEL_COLOR,
    TEXT_COLOR,
    Picture,
    create_chart,
    escape_mathtext,
)
from echo_lightning.evaluation.task import FloatArray

CLASS_COLORS = (MODEL_COLOR, ACCENT_COLOR, TEXT_COLOR, "#2f9e6e")
DARK_CELL_FRACTION = 0.55  # above this, a confusion matrix cell needs white text


class ThresholdCurve(NamedTuple):
    """One class against the rest at each distinct score, in descending order of threshold."""

    thresholds: FloatArray
    precision: FloatArray
    recall: FloatArray
    false_positive_rate: FloatArray


def create_plots(rows: pd.DataFrame, classes: Classes) -> list[Picture]:
    """Plot the confusion matrix, and the curves of each class with positives and negatives."""
    rows = classes.create_metrics()["accuracy"].select_rows(rows)
    if rows.empty:
        return []
    scores = classes.get_scores(rows)
    targets = rows[classes.target_column].to_numpy()
    names = tuple(map(escape_mathtext, classes.names))
    counts = _compute_confusion_matrix(scores, targets, len(names))
    confusion_picture = _plot_confusion_matrix(counts, names)

    curves = {}
    for index in list_positive_classes(len(names)):
        is_positive = targets == index
        if is_positive.any() and not is_positive.all():
            class_scores = expand_binary_scores(scores)[:, index]
            curves[names[index]] = _compute_threshold_curve(class_scores, is_positive)
    if not curves:
        return [confusion_picture]

    pictures = [_plot_roc(curves), _plot_precision_recall(curves), _plot_thresholds(curves)]
    for picture in pictures:
        picture.axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        picture.axes.legend(edgecolor="none", fontsize=9)
    return [confusion_picture, *pictures]


def _compute_confusion_matrix(
    scores: FloatArray, targets: FloatArray, class_count: int
) -> IntArray:
    """Return (C, C + 1) counts by true and predicted class. The last column is no prediction."""
    labels = predict_classes(scores)
    columns = np.where(labels == NO_PREDICTION, class_count, labels)
    counts = np.zeros((class_count, class_count + 1), np.int64)
    np.add.at(counts, (targets.astype(int), columns), 1)
    return counts


def _compute_threshold_curve(scores: FloatArray, is_positive: BoolArray) -> ThresholdCurve:
    """Compute the curve of one class from its (N,) scores."""
    negated_scores = -fill_missing_scores(scores, is_positive)
    negated_thresholds, ranks = np.unique(negated_scores, return_inverse=True)
    true_positives = np.bincount(ranks, is_positive).cumsum()
    false_positives = np.bincount(ranks, ~is_positive).cumsum()
    return ThresholdCurve(
        thresholds=-negated_thresholds,
        precision=true_positives / (true_positives + false_positives),
        recall=true_positives / true_positives[-1],
        false_positive_rate=false_positives / false_positives[-1],
    )


def _plot_confusion_matrix(counts: IntArray, names: tuple[str, ...]) -> Picture:
    """Plot (C, C + 1) `counts`, omitting the no-prediction column if it is empty."""
    figure, axes = create_chart("Predicted", "True")
    if not counts[:, -1].any():
        counts = counts[:, :-1]
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), fraction in np.ndenumerate(fractions):
        text = f"{counts[row, column]:,}\n{fraction:.0%}"
        color = "white" if fraction > DARK_CELL_FRACTION else TEXT_COLOR
        axes.text(column, row, text, ha="center", va="center", color=color)
    axes.set_xticks(range(counts.shape[1]), [*names, "no prediction"][: counts.shape[1]])
    axes.set_yticks(range(len(names)), names)
    caption = "Study counts, and percentages of each true class. Diagonal cells are correct."
    return Picture("Confusion matrix", caption, figure)


def _plot_roc(curves: dict[str, ThresholdCurve]) -> Picture:
    figure, axes = create_chart("1 − specificity", "Sensitivity")
    for (name, curve), color in zip(curves.items(), cycle(CLASS_COLORS)):
        axes.plot([0, *curve.false_positive_rate], [0, *curve.recall], color=color, label=name)
    axes.plot([0, 1], [0, 1], "--", color=BASELINE_COLOR, label="Baseline")
    caption = "Sensitivity and specificity at every score threshold. The top left is optimal."
    return Picture("ROC curve", caption, figure)


def _plot_precision_recall(curves: dict[str, ThresholdCurve]) -> Picture:
    figure, axes = create_chart("Recall (sensitivity)", "Precision")
    for (name, curve), color in zip(curves.items(), cycle(CLASS_COLORS)):
        precision = [curve.precision[0], *curve.precision]
        axes.step([0, *curve.recall], precision, color=color, label=name)
        axes.axhline(precision[-1], color=color, linestyle="--", alpha=0.4)
    caption = "A dashed line marks the class prevalence, the precision of a random classifier."
    return Picture("Precision and recall", caption, figure)


def _plot_thresholds(curves: dict[str, ThresholdCurve]) -> Picture:
    """Plot the precision and recall of the last class against the score threshold."""
    name, curve = list(curves.items())[-1]
    figure, axes = create_chart(f"Threshold on the score of {name}", "")
    edges = [*curve.thresholds, 0]
    for label, values, color in (
        ("Precision", curve.precision, MODEL_COLOR),
        ("Recall", curve.recall, ACCENT_COLOR),
    ):
        axes.step(edges, [*values, values[-1]], where="post", color=color, label=label)
    caption = "A lower threshold gives fewer false negatives and more false positives."
    if len(curves) == 1:
        axes.axvline(DECISION_THRESHOLD, color=BASELINE_COLOR, linestyle=":")
        caption += f" Predictions use a threshold of {DECISION_THRESHOLD}."
    return Picture("Precision and recall by threshold", caption, figure)
