"""The task that segmentation models share, and helpers for their masks.

A segmentation metric is computed for each annotated image, at the resolution of its label. A
prediction row holds the mean over its images, and their number in the `images` column.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import cv2
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from echo_lightning.cardiac.masks import ATRIUM, CAVITY, WALL, Mask
from echo_lightning.data.pseudo_labels import get_relative_mask_path
from echo_lightning.data.study import Recording, Study
from echo_lightning.data.transforms import resize_masks
from echo_lightning.evaluation.aggregation import Aggregation
from echo_lightning.evaluation.pictures import BASELINE_COLOR, MODEL_COLOR, Picture, create_chart
from echo_lightning.evaluation.task import Metric, Task
from echo_lightning.media import still

IMAGE_COUNT_COLUMN = "images"
MEAN_MASK_SHAPE = (128, 128)
MAX_MEAN_MASK_STUDIES = 500  # more studies do not change the contour of the mean mask
FALLBACK_MASK_KEY = "any"  # the mean mask over all views and phases


def create_segmentation_task(
    title: str, label: int, dice_metric: Metric, other_metrics: Sequence[Metric] = ()
) -> Task:
    """Create the task of segmenting one structure.

    A model that also reports other quantities builds its task from the fields of this one.

    Args:
        title: The prediction target, for report headings.
        label: The structure's value in the label masks. The baseline stores its mean masks under
            the key `masks`, for `predict_mean_mask`.
        dice_metric: The primary metric, from `create_image_metric`. It is plotted, and it ranks
            the studies.
        other_metrics: Further metrics from `create_image_metric`, or variants of them.

    Returns:
        A task that aggregates the model and baseline columns of these metrics as means over images.
    """
    metrics = (dice_metric, *other_metrics)
    (dice_column,) = dice_metric.get_output_columns()
    weighted_means = {
        column: metric.required_columns[0]
        for metric in metrics
        for column in metric.get_output_columns() + metric.get_output_columns(baseline=True)
    }
    return Task(
        title=title,
        metrics=metrics,
        labels=(),
        baseline_title="always predicts the mean mask of the training studies",
        compute_baseline=lambda studies: compute_mask_baseline(studies, label),
        create_plots=lambda rows: _plot_sorted_dice(rows, dice_metric),
        compute_errors=lambda rows: -rows[dice_column],
        describe_prediction=lambda row: f"Dice {row[dice_column]:.3f}",
        summary_columns=(),
        aggregation=Aggregation(weighted_means=weighted_means),
    )


def create_image_metric(
    name: str,
    title: str,
    higher_is_better: bool = True,
    digits: int = 3,
    weight_column: str = IMAGE_COUNT_COLUMN,
) -> Metric:
    """Create a metric that averages the column `name`, where present, over images.

    `weight_column` holds the number of images behind each row's value.
    """
    return Metric(
        name,
        title,
        output=name,
        required_columns=(weight_column, name),
        compute=lambda values, weights, _: (values * weights).sum(-1) / weights.sum(-1),
        higher_is_better=higher_is_better,
        digits=digits,
    )


def convert_logits_to_mask(logits: NDArray[np.float32], shape: tuple[int, ...]) -> Mask:
    """Resize 2D `logits` to the (H, W) `shape`, then threshold them, for a smooth contour."""
    return cv2.resize(logits, shape[::-1]) > 0


def compute_mask_baseline(studies: Sequence[Study], primary_label: int) -> dict[str, Any]:
    """Fit the baseline segmenter: the pixels that have a label in most of its tracings.

    Returns:
        `structure_masks`, which maps each annotated label to boolean masks of shape
        `MEAN_MASK_SHAPE`: one for each view and phase, such as `A4C ED`, and one over all
        tracings. `masks` repeats those of `primary_label`.
    """
    masks: dict[int, dict[str, list[NDArray]]] = defaultdict(lambda: defaultdict(list))
    stride = math.ceil(len(studies) / MAX_MEAN_MASK_STUDIES)
    for recording in (item for study in studies[::stride] for item in study.recordings):
        for frame in recording.masks:
            label_map = resize_masks(recording.read_mask(frame)[None], MEAN_MASK_SHAPE)[0]
            for label in (CAVITY, WALL, ATRIUM):
                mask = label_map == label
                if label == primary_label or mask.any():
                    masks[label][_get_mask_key(recording, frame)].append(mask)
                    masks[label][FALLBACK_MASK_KEY].append(mask)
    mean_masks = {
        label: {key: torch.from_numpy(np.mean(items, 0) > 0.5) for key, items in by_key.items()}
        for label, by_key in masks.items()
    }
    return {"masks": mean_masks.get(primary_label, {}), "structure_masks": mean_masks}


def predict_mean_mask(
    mean_masks: dict[str, Tensor], recording: Recording, frame: int, shape: tuple[int, ...]
) -> Mask:
    """Return the mean mask for the view and phase of `frame`, resized to the (H, W) `shape`."""
    mask = mean_masks.get(_get_mask_key(recording, frame), mean_masks[FALLBACK_MASK_KEY])
    return convert_logits_to_mask(mask.cpu().numpy().astype(np.float32) - 0.5, shape)


def encode_mask_file(
    study: Study, recording: Recording, frame: int, mask: Mask
) -> dict[str, bytes]:
    """Encode `mask` as a PNG of 0 and 255, undoing the recording's crop and reorientation.

    Returns:
        One entry, from the file's path in the run directory to its content.
    """
    content = _encode_in_file_geometry(mask * np.uint8(255), recording)
    return {get_relative_mask_path(study, recording, frame): content}


def encode_label_file(
    study: Study, recording: Recording, frame: int, label_map: NDArray[np.uint8]
) -> dict[str, bytes]:
    """Like `encode_mask_file`, for all structures: a PNG of label values, under `labels/`."""
    name = PurePosixPath(get_relative_mask_path(study, recording, frame)).name
    return {f"labels/{name}": _encode_in_file_geometry(label_map, recording)}


def _encode_in_file_geometry(pixels: NDArray[np.uint8], recording: Recording) -> bytes:
    """Encode an image as PNG, after undoing the recording's crop and reorientation."""
    if recording.sector:
        pixels = recording.sector.restore_screen(pixels)
    return still.encode_png(recording.header.orientation.restore_image(pixels))


def _plot_sorted_dice(rows: pd.DataFrame, metric: Metric) -> list[Picture]:
    """Plot the per-study Dice of the model and the baseline; nothing if no study has a tracing."""
    rows = metric.select_rows(rows)
    if rows.empty:
        return []
    figure, axes = create_chart("Studies, from worst to best", "Dice")
    for is_baseline, color, label in (
        (False, MODEL_COLOR, "Model"),
        (True, BASELINE_COLOR, "Baseline"),
    ):
        dice_scores = np.sort(metric.get_arguments(rows, is_baseline)[0])
        axes.plot(np.arange(len(dice_scores)) + 1, dice_scores, ".", color=color, label=label)
    axes.set_ylim(top=1)
    axes.legend(frameon=False, fontsize=9, loc="lower right")
    caption = "The mean Dice of each study, sorted. 1 is a perfect overlap with the tracing."
    return [Picture("Overlap with the tracings", caption, figure)]


def _get_mask_key(recording: Recording, frame: int) -> str:
    return f"{recording.view} {recording.get_phase(frame)}".strip()
