"""Classification metrics, computed by torchmetrics in float64.

Each metric takes two arrays and returns shape (...), with NaN where it is undefined. The leading
dimensions batch bootstrap resamples.

- `scores`: (..., N, C), one per class. With two classes it may be (..., N) or (..., N, 1): the
  probability of class 1, which is predicted above 0.5. NaN marks a study without a prediction,
  which counts as misclassified, so that abstaining cannot improve a metric.
- `targets`: (..., N) class indices.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torchmetrics.functional import classification

from echo_lightning.evaluation.task import FloatArray

BoolArray = NDArray[np.bool_]
IntArray = NDArray[np.int64]

DECISION_THRESHOLD = 0.5
NO_PREDICTION = -1
MIN_PROBABILITY = 1e-7  # bounds the cross-entropy


class BinaryCounts(NamedTuple):
    """The confusion counts of one class against the rest, each of shape (...).

    The ratios are computed here because `binary_recall` and its siblings divide in float32. Their
    rounding would break ties between equally good epochs.
    """

    true_positives: IntArray
    false_positives: IntArray
    true_negatives: IntArray
    false_negatives: IntArray

    @property
    def recall(self) -> FloatArray:
        return _divide_or_nan(self.true_positives, self.true_positives + self.false_negatives)

    @property
    def precision(self) -> FloatArray:
        return _divide_or_nan(self.true_positives, self.true_positives + self.false_positives)

    @property
    def f1(self) -> FloatArray:
        error_count = self.false_positives + self.false_negatives
        return _divide_or_nan(2 * self.true_positives, 2 * self.true_positives + error_count)

    @property
    def accuracy(self) -> FloatArray:
        correct_count = self.true_positives + self.true_negatives
        error_count = self.false_positives + self.false_negatives
        return _divide_or_nan(correct_count, correct_count + error_count)


def count_binary_outcomes(is_predicted: BoolArray, is_positive: BoolArray) -> BinaryCounts:
    """Count the outcomes of (..., N) binary predictions along the last axis."""
    row_count = is_positive.shape[-1]
    # Each resample is passed as a label. The samplewise binary form fails for a single resample.
    counts = classification.multilabel_stat_scores(
        torch.tensor(is_predicted.reshape(-1, row_count)).T,
        torch.tensor(is_positive.reshape(-1, row_count)).T,
        num_labels=is_positive.size // row_count,
        average=None,
        validate_args=False,
    )
    # The last axis holds the four counts, then the support.
    counts = counts.reshape(*is_positive.shape[:-1], 5)[..., :4]
    return BinaryCounts(*counts.movedim(-1, 0).numpy())


def predict_classes(scores: FloatArray) -> IntArray:
    """Convert (..., N, C) scores to (..., N) class indices, or `NO_PREDICTION` for NaN."""
    if scores.shape[-1] == 1:
        probabilities = scores[..., 0]
        return np.where(np.isnan(probabilities), NO_PREDICTION, probabilities > DECISION_THRESHOLD)
    return np.where(np.isnan(scores).any(axis=-1), NO_PREDICTION, scores.argmax(axis=-1))


def expand_binary_scores(scores: FloatArray) -> FloatArray:
    """Convert (..., N, 1) scores of class 1 to (..., N, 2). Other shapes are returned as is."""
    return np.concatenate([1 - scores, scores], axis=-1) if scores.shape[-1] == 1 else scores


def compute_recall(scores: FloatArray, targets: FloatArray, class_index: int) -> FloatArray:
    """Compute the recall of one class; NaN if it has no study."""
    return _count_class_outcomes(scores, targets, class_index).recall


def compute_precision(scores: FloatArray, targets: FloatArray, class_index: int) -> FloatArray:
    """Compute the precision of one class; NaN if it is never predicted."""
    return _count_class_outcomes(scores, targets, class_index).precision


def compute_f1(scores: FloatArray, targets: FloatArray, class_index: int) -> FloatArray:
    """Compute the F1 score of one class; NaN if it is neither present nor predicted."""
    return _count_class_outcomes(scores, targets, class_index).f1


def compute_accuracy(scores: FloatArray, targets: FloatArray) -> FloatArray:
    """Compute the fraction of studies whose class is predicted correctly."""
    return compute_label_accuracy(predict_classes(_add_class_axis(scores, targets)), targets)


def compute_label_accuracy(labels: NDArray, targets: NDArray) -> FloatArray:
    """Compute the accuracy of (..., N) predicted labels, which may be any numbers or NaN."""
    is_correct = labels == targets
    return count_binary_outcomes(is_correct, np.ones_like(is_correct)).accuracy


def compute_detection_accuracy(scores: FloatArray, targets: FloatArray) -> FloatArray:
    """Compute the accuracy of class 0 (healthy) against all other classes combined."""
    labels = predict_classes(_add_class_axis(scores, targets))
    return compute_label_accuracy(np.minimum(labels, 1), np.minimum(targets, 1))


def compute_balanced_accuracy(scores: FloatArray, targets: FloatArray) -> FloatArray:
    """Compute the mean recall over the classes; NaN if a class has no study."""
    scores = _add_class_axis(scores, targets)
    labels = predict_classes(scores)
    recalls = [
        count_binary_outcomes(labels == index, targets == index).recall
        for index in range(max(scores.shape[-1], 2))
    ]
    return np.mean(recalls, axis=0)


def compute_balanced_log_loss(scores: FloatArray, targets: FloatArray) -> FloatArray:
    """Compute the cross-entropy in nats, with equal weight for each class that is present."""
    scores = expand_binary_scores(_add_class_axis(scores, targets))
    target_scores = np.take_along_axis(scores, targets.astype(int)[..., None], axis=-1)[..., 0]
    losses = -np.log(target_scores.clip(MIN_PROBABILITY))
    masks = [targets == index for index in range(scores.shape[-1])]
    totals = np.array([np.where(mask, losses, 0).sum(axis=-1) for mask in masks])
    counts = np.array([mask.sum(axis=-1) for mask in masks])
    return (totals / np.maximum(counts, 1)).sum(axis=0) / np.count_nonzero(counts, axis=0)


def compute_roc_auc(scores: FloatArray, targets: FloatArray) -> FloatArray:
    """Compute the AUROC of class 1, or the one-vs-rest macro average for over two classes.

    The result is NaN if a class has no study.
    """
    return _compute_curve_area(
        classification.multilabel_auroc, scores, targets, requires_negatives=True
    )


def compute_average_precision(scores: FloatArray, targets: FloatArray) -> FloatArray:
    """Compute the average precision of class 1, or the macro average for over two classes.

    The result is NaN if an averaged class has no study.
    """
    return _compute_curve_area(
        classification.multilabel_average_precision, scores, targets, requires_negatives=False
    )


def list_positive_classes(class_count: int) -> range:
    """Return the classes that get a one-vs-rest curve: class 1 of two, or otherwise all."""
    return range(1 if class_count == 2 else 0, class_count)


def fill_missing_scores(scores: FloatArray, is_positive: BoolArray) -> FloatArray:
    """Replace each NaN among one class's scores so that it is wrong at every threshold."""
    return np.where(np.isnan(scores), np.where(is_positive, -1.0, 2.0), scores)


def _compute_curve_area(
    multilabel_metric: Callable[..., torch.Tensor | None],
    scores: FloatArray,
    targets: FloatArray,
    requires_negatives: bool,
) -> FloatArray:
    """Average a torchmetrics curve metric over the positive classes.

    Args:
        multilabel_metric: The multilabel form of the metric. Each resample is passed as a label.
        scores: See the module docstring.
        targets: See the module docstring.
        requires_negatives: Whether the metric is undefined when every study is positive.
    """
    scores = expand_binary_scores(_add_class_axis(scores, targets))
    class_indices = list_positive_classes(scores.shape[-1])
    is_defined = np.all([(targets == index).any(axis=-1) for index in class_indices], axis=0)
    if requires_negatives:
        is_defined &= np.ptp(targets, axis=-1) > 0
    mean_area = np.full(is_defined.shape, np.nan)
    if not is_defined.any():
        return mean_area

    areas = []
    for index in class_indices:
        is_positive = targets[is_defined] == index
        class_scores = fill_missing_scores(scores[..., index][is_defined], is_positive)
        with torch.inference_mode(), _set_default_float64():
            area = multilabel_metric(
                torch.tensor(_map_to_unit_interval(class_scores)).T,
                torch.tensor(is_positive).T,
                num_labels=len(is_positive),
                average=None,
                validate_args=False,
            )
        areas.append(np.asarray(area))
    mean_area[is_defined] = np.mean(areas, axis=0)
    return mean_area


def _map_to_unit_interval(scores: FloatArray) -> FloatArray:
    """Replace `scores` with their normalized ranks if any is outside [0, 1].

    torchmetrics would apply a sigmoid instead, which rounds distinct tiny scores to one value.
    """
    if scores.min() >= 0 and scores.max() <= 1:
        return scores
    distinct_scores = np.unique(scores)
    return np.searchsorted(distinct_scores, scores) / len(distinct_scores)


@contextmanager
def _set_default_float64() -> Iterator[None]:
    """Make float64 the default dtype, in which torchmetrics accumulates its curves."""
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous_dtype)


def _count_class_outcomes(
    scores: FloatArray, targets: FloatArray, class_index: int
) -> BinaryCounts:
    labels = predict_classes(_add_class_axis(scores, targets))
    return count_binary_outcomes(labels == class_index, targets == class_index)


def _add_class_axis(scores: FloatArray, targets: FloatArray) -> FloatArray:
    """Convert (..., N) scores to (..., N, 1). Scores with a class axis are returned as is."""
    return scores[..., None] if scores.ndim == targets.ndim else scores


def _divide_or_nan(numerator: IntArray, denominator: IntArray) -> FloatArray:
    return numerator / np.where(denominator > 0, denominator, np.nan)
