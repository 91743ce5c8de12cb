"""The task of segmenting the left ventricle and measuring it, and its prediction columns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from echo_lightning.cardiac import ejection
from echo_lightning.cardiac.masks import compute_dice
from echo_lightning.cardiac.volumes import VolumeMethod
from echo_lightning.data.study import CAVITY, Study
from echo_lightning.data.transforms import resize_masks
from echo_lightning.evaluation import segmentation, structures, volumes
from echo_lightning.evaluation.ef import EF, EF_PREDICTION_RATE
from echo_lightning.evaluation.task import Metric, Task
from echo_lightning.training.ventricle.inference import VentricleInference

DICE, *STRUCTURE_METRICS = structures.list_structure_metrics(
    headline_names=("dice_lv", "dice_lv_ed", "dice_lv_es", "hd_lv")
)


def create_ventricle_task(
    mask_metrics: Sequence[Metric] = (), ef_metrics: Sequence[Metric] = ()
) -> Task:
    """Create the task, with the metrics of every structure, EF and volumes.

    Args:
        mask_metrics: Further metrics from `segmentation.create_image_metric`.
        ef_metrics: Further metrics of the studies.
    """
    mask_task = segmentation.create_segmentation_task(
        "left ventricle segmentation", CAVITY, DICE, [*mask_metrics, *STRUCTURE_METRICS]
    )

    def compute_baseline(studies: Sequence[Study]) -> dict[str, Any]:
        baseline = mask_task.compute_baseline(studies) | EF.compute_baseline(studies)
        return baseline | volumes.compute_volume_baseline(studies)

    def describe_prediction(row: pd.Series) -> str:
        prediction = "no EF" if np.isnan(row["ef"]) else f"EF {row['ef']:.1f}%"
        label = "" if np.isnan(row["ef_true"]) else f", true {row['ef_true']:.1f}%"
        warning = f" ({row['reason']})" if row["reason"] else ""
        return f"{mask_task.describe_prediction(row)}; {prediction}{label}{warning}"

    return Task(
        title=f"{mask_task.title} and EF",
        metrics=(
            *mask_task.metrics,
            *EF.metrics,
            *ef_metrics,
            EF_PREDICTION_RATE,
            *volumes.VOLUME_METRICS,
        ),
        labels=EF.labels,
        baseline_title="always predicts the training studies' mean masks, EF and volumes",
        compute_baseline=compute_baseline,
        create_plots=lambda rows: mask_task.create_plots(rows) + EF.create_plots(rows),
        compute_errors=mask_task.compute_errors,
        describe_prediction=describe_prediction,
        summary_columns=EF.summary_columns,
        aggregation=mask_task.aggregation,
    )


def compute_dice_columns(
    inferences: Iterable[VentricleInference], baseline: Mapping[str, Any]
) -> dict[str, float]:
    """Return `dice_lv`, `dice_lv_baseline` and `images`; all NaN without an annotated frame."""
    model_scores = []
    baseline_scores = []
    for inference, frame in _list_annotated_frames(inferences):
        recording = inference.recording
        shape = recording.header.shape
        target = resize_masks(recording.read_mask(frame)[None], shape)[0] == CAVITY
        mean_mask = segmentation.predict_mean_mask(baseline["masks"], recording, frame, shape)
        model_scores.append(compute_dice(inference.predict_mask(frame), target))
        baseline_scores.append(compute_dice(mean_mask, target))
    return {
        "dice_lv": float(np.mean(model_scores or np.nan)),
        "dice_lv_baseline": float(np.mean(baseline_scores or np.nan)),
        segmentation.IMAGE_COUNT_COLUMN: len(model_scores) or np.nan,
    }


def create_prediction_row(
    study: Study,
    inferences: Sequence[VentricleInference],
    method: VolumeMethod,
    baseline: Mapping[str, Any],
) -> dict[str, Any]:
    """Measure one study's full videos, and evaluate their masks where they are annotated.

    Args:
        study: The study.
        inferences: The inference result of each view.
        method: The volume formula, for both the predicted and the reference masks.
        baseline: The task's fitted baseline.

    Returns:
        The columns of every metric. `files` holds the masks of the annotated frames and of each
        beat's ED and ES, and their label maps if there are several structures.
    """
    files: dict[str, bytes] = {}
    images = []
    for inference in inferences:
        recording = inference.recording
        beat_frames = [frame for beat in inference.beats[0] for frame in beat]
        for frame in sorted({*recording.masks, *beat_frames}):
            label_map = inference.predict_label_map(frame)
            files |= segmentation.encode_mask_file(study, recording, frame, label_map == CAVITY)
            if len(inference.class_indices) > 1:
                files |= segmentation.encode_label_file(study, recording, frame, label_map)
            if frame in recording.masks and not inference.is_repeated:
                images.append(structures.SegmentedImage(recording, frame, label_map))

    result = ejection.measure([inference.create_view() for inference in inferences], method)
    measured_recordings = [
        inference.recording
        for inference in inferences
        if inference.recording.view in result.view_names
    ]
    dice_columns = compute_dice_columns(inferences, baseline)
    row = {
        **dice_columns,
        "ef": result.ef,
        "ef_beats": " ".join(f"{beat.ef:.1f}" for beat in result.beats.values()),
        "edv_ml": result.edv,
        "esv_ml": result.esv,
        "ef_method": result.method,
        "ef_views": " ".join(result.view_names),
        "reason": result.reason,
        "files": files,
        **volumes.create_volume_columns(measured_recordings, method),
    }
    labels = inferences[0].class_indices
    return row | structures.compute_structure_columns(images, labels, baseline) | dice_columns


def _list_annotated_frames(
    inferences: Iterable[VentricleInference],
) -> list[tuple[VentricleInference, int]]:
    """List the annotated frames that were segmented, except those of repeated views."""
    return [
        (inference, frame)
        for inference in inferences
        if not inference.is_repeated
        for frame in inference.annotated_frames
    ]
