"""The metrics of the infarct model: diagnosis, segment localization and wall segmentation."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from echo_lightning.cardiac.masks import Mask, compute_dice
from echo_lightning.cardiac.motion import FEATURE_GROUPS, Motion
from echo_lightning.cardiac.wall import SEGMENT_NAMES, SEGMENTS
from echo_lightning.data.study import DIAGNOSES, WALL, Study
from echo_lightning.evaluation import segmentation, structures
from echo_lightning.evaluation.classification import Classes
from echo_lightning.evaluation.pictures import Picture, create_chart, get_scatter_style
from echo_lightning.evaluation.reporting import classification_plots
from echo_lightning.evaluation.task import Task, create_mean_metric
from echo_lightning.papers.mi.classifiers import KINDS, Array, Kind
from echo_lightning.papers.mi.estimator import VARIANTS, DiagnosisModel
from echo_lightning.papers.mi.inference import WallMotionInference

CLASSES = Classes("diagnosis", DIAGNOSES)
SCORE_COLUMN = CLASSES.score_columns[0]
FEATURE_COLUMNS = [f"{group}_{segment}" for group in FEATURE_GROUPS for segment in SEGMENTS]
DICE = segmentation.create_image_metric("dice_myo", "Dice (pixelwise F1) of the wall")
PIXEL_METRICS = tuple(
    segmentation.create_image_metric(f"pixel_{name}", f"Pixelwise {name} of the wall")
    for name in ("sensitivity", "specificity", "precision", "accuracy")
)
DETAIL_METRICS = tuple(
    metric for metric in structures.list_structure_metrics() if metric.name != DICE.name
)


def create_diagnosis_columns(
    study: Study,
    diagnosis: DiagnosisModel,
    selected_variant: tuple[Kind, int],
    features: Array | None,
    least_mobile_segment: int | None,
    infarct_frequencies: list[float],
) -> dict[str, Any]:
    """Create the columns of a prediction row that depend on the fitted classifiers.

    Args:
        study: The study.
        diagnosis: The fitted classifiers and segment thresholds.
        selected_variant: The classifier type and segment count of the score without a suffix.
        features: The wall motion features, or None if unmeasured, which makes every score NaN.
        least_mobile_segment: The segment with the least motion, or None if unmeasured.
        infarct_frequencies: The fraction of training studies in which each segment is infarcted.
    """
    scores = {
        variant: np.nan if features is None else diagnosis.predict_score(features, *variant)
        for variant in VARIANTS
    }
    row: dict[str, Any] = {SCORE_COLUMN: scores[selected_variant]}
    if study.category in DIAGNOSES:
        row[CLASSES.target_column] = DIAGNOSES.index(study.category)
    if diagnosis.thresholds:
        predicted_segments = (
            None if features is None else diagnosis.find_hypokinetic_segments(features)
        )
        row["weak_segments"] = format_segments(predicted_segments or ())
        if study.infarcted is not None:
            row |= compute_segment_metrics(
                study.infarcted, least_mobile_segment, predicted_segments, infarct_frequencies
            )
    return row | {f"{SCORE_COLUMN}_{VARIANTS[variant]}": score for variant, score in scores.items()}


def create_motion_columns(
    study: Study,
    inferences: Sequence[WallMotionInference],
    motion: Motion | None,
    features: Array | None,
    reason: str,
) -> dict[str, Any]:
    """Create the columns of a prediction row that do not depend on a classifier.

    Args:
        study: The study.
        inferences: The inference result of each view, whose predicted masks go into `files`.
        motion: The wall motion, or None if it could not be measured.
        features: The values of `FEATURE_COLUMNS`, or None if unmeasured.
        reason: A warning or the cause of a failed measurement; otherwise an empty string.
    """
    row: dict[str, Any] = {
        "least_mobile": SEGMENT_NAMES[motion.least_mobile] if motion else "",
        "reason": reason,
        "measured": float(bool(motion)),
        "walls": "reference" if inferences[0].logits is None else "predicted",
        "wall_motion": motion.peak_displacement_percent if motion else np.nan,
    }
    if study.has_label("ef"):
        row["ef_true"] = study.ef
    feature_values = np.full(len(FEATURE_COLUMNS), np.nan) if features is None else features.ravel()
    row.update(zip(FEATURE_COLUMNS, feature_values, strict=True))
    row["files"] = {}
    for inference in inferences:
        row["files"] |= _encode_masks(study, inference)
    return row


def compute_segmentation_columns(
    inferences: Iterable[WallMotionInference], mean_masks: dict[str, Any]
) -> dict[str, float]:
    """Average the pixel metrics over the segmented frames that have an annotated wall.

    Args:
        inferences: The inference result of each view. Repeated views are skipped.
        mean_masks: The baseline's masks, from `segmentation.compute_mean_masks`.

    Returns:
        Each metric of the model and of the baseline, and the frame count `images`; or an empty
        dictionary if there is no such frame.
    """
    image_rows = []
    for inference in inferences:
        if inference.is_repeated:
            continue
        recording = inference.recording
        for frame in recording.masks.keys() & (inference.logits or {}).keys():
            target = recording.read_mask(frame) == WALL
            if not target.any():
                continue
            row = _compute_pixel_metrics(inference.get_mask(frame, target.shape), target)
            mean_mask = segmentation.predict_mean_mask(mean_masks, recording, frame, target.shape)
            for name, value in _compute_pixel_metrics(mean_mask, target).items():
                row[f"{name}_baseline"] = value
            image_rows.append(row)
    if not image_rows:
        return {}
    means = dict(pd.DataFrame(image_rows).mean())
    return means | {segmentation.IMAGE_COUNT_COLUMN: len(image_rows)}


def compute_detail_columns(
    inferences: Iterable[WallMotionInference], labels: Collection[int], baseline: dict[str, Any]
) -> dict[str, float]:
    """Compute the columns of `DETAIL_METRICS`.

    They cover the same frames as `compute_segmentation_columns`, because its `images` column
    weights both.

    Args:
        inferences: The inference result of each view's full video. Repeated views are skipped.
        labels: The label values that the segmenter predicts.
        baseline: The fitted baseline of `INFARCT_TASK`.
    """
    images = [
        structures.SegmentedImage(inference.recording, frame, label_map)
        for inference in inferences
        if not inference.is_repeated
        for frame, label_map in inference.label_maps.items()
        if (inference.recording.read_mask(frame) == WALL).any()
    ]
    return structures.compute_structure_columns(images, labels, baseline)


def compute_segment_metrics(
    infarcted_segments: tuple[int, ...],
    least_mobile_segment: int | None,
    predicted_segments: tuple[int, ...] | None,
    infarct_frequencies: list[float],
) -> dict[str, Any]:
    """Compare the predicted segments of one study with its labels.

    Args:
        infarcted_segments: The segments that are labeled as infarcted.
        least_mobile_segment: The segment with the least motion, or None if unmeasured.
        predicted_segments: The segments predicted as infarcted. None counts every segment as wrong.
        infarct_frequencies: The fraction of training studies in which each segment is infarcted,
            which defines the baseline.

    Returns:
        The segment accuracy and, for a study with an infarct, whether it includes the least mobile
        segment; each for the model and for the baseline.
    """
    row: dict[str, Any] = {"weak_segments_true": format_segments(infarcted_segments)}
    baseline_segments = [
        segment
        for segment, frequency in zip(SEGMENTS, infarct_frequencies, strict=True)
        if frequency > 0.5
    ]
    for suffix, segments in (("", predicted_segments), ("_baseline", baseline_segments)):
        if segments is None:
            error_count = len(SEGMENTS)
        else:
            error_count = len(set(segments) ^ set(infarcted_segments))
        row[f"segment_accuracy{suffix}"] = 1 - error_count / len(SEGMENTS)
    if infarcted_segments:
        most_frequent_segment = SEGMENTS[np.argmax(infarct_frequencies)]
        row["least_mobile_right"] = float(least_mobile_segment in infarcted_segments)
        row["least_mobile_right_baseline"] = float(most_frequent_segment in infarcted_segments)
    return row


def format_segments(segments: Iterable[int]) -> str:
    """Join the anatomical names of `segments` with commas."""
    return ", ".join(SEGMENT_NAMES[segment] for segment in segments)


def _encode_masks(study: Study, inference: WallMotionInference) -> dict[str, bytes]:
    """Encode the walls of the beat, and the walls and label maps of the annotated frames."""
    if not inference.logits:
        return {}
    recording = inference.recording
    files: dict[str, bytes] = {}
    for frame, label_map in inference.label_maps.items():
        files |= segmentation.encode_mask_file(study, recording, frame, label_map == WALL)
        files |= segmentation.encode_label_file(study, recording, frame, label_map)
    for frame in inference.beat:
        if frame not in inference.label_maps:
            files |= segmentation.encode_mask_file(
                study, recording, frame, inference.get_mask(frame)
            )
    return files


def _compute_pixel_metrics(prediction: Mask, target: Mask) -> dict[str, float]:
    """Compute the Dice and the `PIXEL_METRICS` of one image. `target` must not be empty."""
    true_positives = int(np.count_nonzero(prediction & target))
    predicted_count = int(np.count_nonzero(prediction))
    positive_count = int(np.count_nonzero(target))
    true_negatives = target.size - predicted_count - positive_count + true_positives
    return {
        "dice_myo": compute_dice(prediction, target),
        "pixel_sensitivity": true_positives / positive_count,
        "pixel_specificity": true_negatives / max(target.size - positive_count, 1),
        "pixel_precision": true_positives / max(predicted_count, 1),
        "pixel_accuracy": (true_positives + true_negatives) / target.size,
    }


def _compute_baseline(studies: Sequence[Study]) -> dict[str, Any]:
    """Return the mean masks, each segment's infarct frequency, and a constant positive score."""
    segment_labels = [
        np.isin(SEGMENTS, study.infarcted) for study in studies if study.infarcted is not None
    ]
    frequencies = np.mean(segment_labels, 0) if segment_labels else np.zeros(len(SEGMENTS))
    return {
        **WALL_SEGMENTATION.compute_baseline(studies),
        "segments": frequencies.tolist(),
        SCORE_COLUMN: 1.0,
        "measured": 1.0,
    }


def _create_plots(rows: pd.DataFrame) -> list[Picture]:
    """Create the classification and Dice plots, and plot wall motion against the labeled EF."""
    pictures = classification_plots.create_plots(rows, CLASSES)
    pictures += WALL_SEGMENTATION.create_plots(rows)
    pairs = rows.reindex(columns=["ef_true", "wall_motion"]).dropna()
    if len(pairs) > 2:
        figure, axes = create_chart("True EF (%)", "Wall motion (% of the boundary length)")
        axes.scatter(pairs["ef_true"], pairs["wall_motion"], **get_scatter_style(len(pairs)))
        caption = (
            "The mean peak displacement of the segments, which should increase with EF. "
            f"The correlation is {pairs.corr().iloc[0, 1]:.2f}."
        )
        pictures.append(Picture("Wall motion against EF", caption, figure))
    return pictures


def _compute_errors(rows: pd.DataFrame) -> pd.Series:
    """Rank studies by the first available of: diagnosis error, Dice, measurement success."""
    if {SCORE_COLUMN, CLASSES.target_column} <= set(rows):
        return CLASSES.compute_errors(rows)
    if DICE.name in rows:
        return WALL_SEGMENTATION.compute_errors(rows)
    return -rows["measured"]


def _describe_prediction(row: pd.Series) -> str:
    diagnosis_text = CLASSES.describe_prediction(row) if SCORE_COLUMN in row else ""
    if row.get("weak_segments_true"):
        diagnosis_text += f" ({row['weak_segments_true']})"
    parts = [diagnosis_text] if diagnosis_text else []
    parts.append(row["reason"] or f"least mobile: {row['least_mobile']}")
    if pd.notna(row.get(DICE.name)):
        parts.append(WALL_SEGMENTATION.describe_prediction(row))
    return "; ".join(parts)


WALL_SEGMENTATION = segmentation.create_segmentation_task(
    "wall segmentation", label=WALL, dice_metric=DICE, other_metrics=PIXEL_METRICS + DETAIL_METRICS
)
DIAGNOSIS_METRICS = CLASSES.create_metrics()
INFARCT_TASK = Task(
    title="infarct detection from wall motion",
    metrics=(
        *DIAGNOSIS_METRICS.values(),
        DICE,
        create_mean_metric(
            "least_mobile_right", "Fraction of infarcts that include the least mobile segment"
        ),
        create_mean_metric("segment_accuracy", "Fraction of segments classified correctly"),
        *PIXEL_METRICS,
        create_mean_metric("measured", "Fraction of studies whose wall motion was measured"),
        *(
            DIAGNOSIS_METRICS["balanced_accuracy"].create_variant(
                name, f"{KINDS[kind]}, {count} segments"
            )
            for (kind, count), name in VARIANTS.items()
        ),
        *DETAIL_METRICS,
    ),
    labels=(),
    baseline_title="always predicts an infarct, and the mean wall mask of the training studies",
    compute_baseline=_compute_baseline,
    create_plots=_create_plots,
    compute_errors=_compute_errors,
    describe_prediction=_describe_prediction,
    summary_columns=(CLASSES.column, SCORE_COLUMN, "least_mobile", "weak_segments"),
    format_rows=CLASSES.format_rows,
    aggregation=WALL_SEGMENTATION.aggregation,
)
