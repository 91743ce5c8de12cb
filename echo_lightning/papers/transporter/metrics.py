"""The metrics of the Transporter: keypoints, reconstruction and classification."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import mode
from typing import Any

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from echo_lightning.cardiac.contours import Points
from echo_lightning.cardiac.masks import compute_dice
from echo_lightning.data.study import Study
from echo_lightning.evaluation.classification import Classes
from echo_lightning.evaluation.classification_metrics import (
    BoolArray,
    compute_balanced_log_loss,
    compute_label_accuracy,
    count_binary_outcomes,
)
from echo_lightning.evaluation.task import FloatArray, Metric, Task, create_mean_metric
from echo_lightning.media import Frames
from echo_lightning.papers.transporter.neighbors import NeighborIndex
from echo_lightning.papers.transporter.plots import create_plots
from echo_lightning.phantom.surface import BONE, PLEURA

SURFACE_LABELS = {"pleura": PLEURA, "bone": BONE}
CONTROL_TITLES = {
    "neighbors": "nearest neighbors instead of the head",
    "untrained": "an untrained network",
    "source": "the majority class of each source",
    "by_frame": "the paper's split by frame",
}
MIXED_SOURCE_COLUMN = "mixed_source"
MIXED_SOURCE_TITLE = "within the sources that contain both classes"
RECONSTRUCTION = create_mean_metric(
    "reconstruction_error",
    "Mean squared error of the reconstructed maps, × 1,000",
    higher_is_better=False,
)


def compute_frame_metrics(
    frame: Frames, labels: Frames, points: Points, grad_cam: NDArray[np.floating], radius: float
) -> dict[str, float]:
    """Compute the keypoint and Grad-CAM metrics of one annotated frame.

    Args:
        frame: The (H, W) image.
        labels: The (H, W) label mask, with 0 for the background.
        points: The (K, 2) keypoints, as (x, y) in pixels.
        grad_cam: The 2D Grad-CAM map, at any resolution.
        radius: The distance in pixels within which a keypoint detects a structure.

    Returns:
        Each metric and its `_baseline`. For keypoints, the baseline is the exact expectation for K
        uniformly random points on the nonzero or labeled pixels. For Grad-CAM, it uses the frame's
        intensity as the map.
    """
    is_foreground = (frame > 0) | (labels > 0)
    x, y = np.rint(points).astype(int).T
    x = x.clip(0, frame.shape[1] - 1)
    y = y.clip(0, frame.shape[0] - 1)

    def compute_neighborhood(mask: BoolArray) -> BoolArray:
        return cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, 0) <= radius

    def detect_structure(mask: BoolArray) -> tuple[float, float]:
        """Return whether a keypoint is near `mask`, and that probability for random points."""
        neighborhood = compute_neighborhood(mask)
        miss_probability = (1 - neighborhood[is_foreground].mean()) ** len(points)
        return float(neighborhood[y, x].any()), 1 - miss_probability

    detections = [detect_structure(component) for component in _iter_components(labels)]
    is_near_structure = compute_neighborhood(labels > 0)
    # Each entry is (model, baseline).
    pairs = {
        "keypoint_sensitivity": tuple(np.mean(detections, 0)),
        "keypoint_precision": (
            is_near_structure[y, x].mean(),
            is_near_structure[is_foreground].mean(),
        ),
    }
    for name, label in SURFACE_LABELS.items():
        surface = labels == label
        if surface.any():
            pairs[f"{name}_detection"] = detect_structure(surface)
            heatmaps = (cv2.resize(grad_cam, frame.shape[::-1]), frame)
            pairs["grad_cam_dice"] = tuple(
                compute_dice(heatmap > heatmap.max() / 2, surface) for heatmap in heatmaps
            )

    row = {}
    for name, (value, baseline) in pairs.items():
        row[name] = float(value)
        row[f"{name}_baseline"] = float(baseline)
    return row


def predict_from_neighbors(
    study: Study,
    embeddings: Tensor,
    neighbors: NeighborIndex,
    classes: Classes | None,
    suffix: str = "",
) -> dict[str, Any]:
    """Predict the category and severity of one video from its nearest neighbors.

    Args:
        study: The study that contains the video.
        embeddings: (2, T, C) frame embeddings, from the trained and from the untrained encoder.
        neighbors: The fitted nearest-neighbor estimator.
        classes: The categories, or None if the model does not classify.
        suffix: Appended to the score columns of the trained encoder's neighbors.

    Returns:
        The class scores of the model and of each control, and the severity grade. A prediction is
        omitted if no eligible neighbor has its label.
    """
    row: dict[str, Any] = {}
    if classes and neighbors.get_candidate_mask(study, neighbors.class_indices).any():
        votes_by_suffix = {
            name: neighbors.collect_votes(study, embeddings, neighbors.class_indices, encoder_index)
            for encoder_index, name in enumerate((suffix, "_untrained"))
        }
        class_index = classes.get_index(study.category)
        if not np.isnan(class_index):
            row[classes.target_column] = class_index
            votes_by_suffix["_by_frame"] = neighbors.collect_frame_split_votes(
                study, embeddings, class_index
            )
        if study.source:
            votes_by_suffix["_source"], is_mixed_source = neighbors.collect_source_votes(study)
            row["source"] = study.source
            row[MIXED_SOURCE_COLUMN] = 1.0 if is_mixed_source else np.nan
        for name, class_votes in votes_by_suffix.items():
            frequencies = classes.compute_frequencies(class_votes.flatten().tolist())
            row |= {column + name: frequency for column, frequency in frequencies.items()}
    if neighbors.get_candidate_mask(study, neighbors.severity_grades).any():
        grades = neighbors.collect_votes(study, embeddings, neighbors.severity_grades)
        row["severity"] = float(grades.flatten().mode().values)
    return row


def create_head_row(study: Study, probabilities: list[float], classes: Classes) -> dict[str, float]:
    """Return the true class of `study`, if known, and the head's `probabilities` by column."""
    columns = classes.score_columns
    row = dict(zip(columns, probabilities[-len(columns) :], strict=True))
    class_index = classes.get_index(study.category)
    return row if np.isnan(class_index) else {classes.target_column: class_index} | row


def create_log_loss(classes: Classes) -> Metric:
    """Create the metric that selects the checkpoint of a model with a classification head."""
    title = "Class-balanced cross-entropy"
    return classes.create_metric("balanced_log_loss", title, compute_balanced_log_loss, False)


def create_task(classes: Classes | None, has_head: bool = False) -> Task:
    """Create the task, with classification metrics unless `classes` is None."""
    metrics = tuple(_iter_metrics(classes, has_head))
    return Task(
        title="keypoints and classification" if has_head else "unsupervised keypoints",
        metrics=metrics,
        labels=("severity",),
        baseline_title="predicts random keypoints, the majority class and all-zero maps",
        compute_baseline=partial(_compute_baseline, classes=classes),
        create_plots=partial(create_plots, metrics=metrics, classes=classes),
        compute_errors=partial(_compute_errors, classes=classes),
        describe_prediction=partial(_describe_prediction, classes=classes),
        summary_columns=(classes.column, *classes.score_columns, "severity")
        if classes
        else ("severity",),
        format_rows=classes.format_rows if classes else lambda rows: rows,
    )


def _iter_components(labels: Frames) -> Iterator[BoolArray]:
    """Yield the mask of each 8-connected component of each nonzero label."""
    for label in np.unique(labels[labels > 0]):
        components, component_count = ndimage.label(labels == label, np.ones((3, 3)))
        for index in range(1, component_count + 1):
            yield components == index


def _compute_baseline(studies: Sequence[Study], classes: Classes | None) -> dict[str, float]:
    """Return the most frequent severity grade and the class frequencies, where labels exist."""
    baseline = {}
    grades = [study.severity for study in studies if study.severity is not None]
    if grades:
        baseline["severity"] = float(mode(sorted(grades)))
    category_names = [study.category for study in studies if study.category]
    if classes and category_names:
        baseline |= classes.compute_frequencies(
            [classes.get_index(name) for name in category_names]
        )
    return baseline


def _compute_errors(rows: pd.DataFrame, classes: Classes | None) -> pd.Series:
    """Rank studies by the first available of: keypoints, classification, reconstruction."""
    if "keypoint_sensitivity" in rows:
        return -rows["keypoint_sensitivity"]
    if classes and classes.target_column in rows:
        return classes.compute_errors(rows)
    return rows[RECONSTRUCTION.name].fillna(0)


def _describe_prediction(row: pd.Series, classes: Classes | None) -> str:
    parts = []
    if classes and classes.score_columns[0] in row:
        parts.append(classes.describe_prediction(row))
    sensitivity = row.get("keypoint_sensitivity")
    if pd.notna(sensitivity):
        parts.append(f"{sensitivity:.0%} of the structures have a keypoint")
    return "; ".join(parts) or "keypoints"


def _iter_metrics(classes: Classes | None, has_head: bool) -> Iterator[Metric]:
    """Yield the metrics in report order."""
    for name in SURFACE_LABELS:
        title = f"Fraction of frames with a keypoint on the {name}"
        yield create_mean_metric(f"{name}_detection", title)
    for name, title in (
        ("keypoint_sensitivity", "Fraction of annotated structures that have a keypoint"),
        ("keypoint_precision", "Fraction of keypoints that lie on a structure"),
        ("grad_cam_dice", "Dice of KeyNet's Grad-CAM with the pleura or the bone"),
    ):
        yield create_mean_metric(name, title)
    if classes:
        primary_metric, *other_metrics = classes.create_metrics().values()
        controls = {
            name: primary_metric.create_variant(name, title)
            for name, title in CONTROL_TITLES.items()
            if has_head or name != "neighbors"
        }
        yield primary_metric
        yield from controls.values()
        for metric in (primary_metric, controls.get("neighbors"), controls["untrained"]):
            if metric:
                yield metric.create_subset_metric(MIXED_SOURCE_COLUMN, MIXED_SOURCE_TITLE)
        yield from other_metrics
        if has_head:
            yield create_log_loss(classes)
    for name, title, compute in (
        ("severity_accuracy", "Accuracy of the severity grade", _compute_grade_accuracy),
        ("severity_f1", "Macro-averaged F1 of the severity grade", _compute_grade_f1),
    ):
        yield Metric(
            name, title, "severity", ("severity_true",), compute, higher_is_better=True, digits=3
        )
    yield RECONSTRUCTION
    yield RECONSTRUCTION.create_variant("copy", "copying the source")


def _compute_grade_accuracy(predictions: FloatArray, targets: FloatArray) -> FloatArray:
    """Compute the accuracy after rounding, since a study's grade is a mean over its videos."""
    return compute_label_accuracy(predictions.round(), targets)


def _compute_grade_f1(predictions: FloatArray, targets: FloatArray) -> FloatArray:
    """Compute the mean F1 of the rounded predictions over the grades that occur in `targets`."""
    predicted_grades = predictions.round()
    f1_scores = []
    for grade in np.unique(targets):
        is_grade = targets == grade
        f1 = count_binary_outcomes(predicted_grades == grade, is_grade).f1
        f1_scores.append(np.where(is_grade.any(axis=-1), f1, np.nan))
    return np.nanmean(f1_scores, axis=0)
