"""The standard CAMUS evaluation of masks: Dice and contour distances by structure and phase.

The columns are `<metric>_<structure>`, over all annotated images, and
`<metric>_<structure>_<phase>`. Each holds a mean over the row's images.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from echo_lightning.cardiac.distances import compute_surface_distances
from echo_lightning.cardiac.masks import ATRIUM, CAVITY, WALL, LabelMap, Mask, compute_dice
from echo_lightning.data.study import Recording
from echo_lightning.data.transforms import resize_masks
from echo_lightning.evaluation import segmentation
from echo_lightning.evaluation.segmentation import IMAGE_COUNT_COLUMN
from echo_lightning.evaluation.task import BASELINE_SUFFIX, Metric

STRUCTURE_LABELS = {"lv": {CAVITY}, "epi": {CAVITY, WALL}, "myo": {WALL}, "la": {ATRIUM}}
STRUCTURE_TITLES = {
    "lv": "the cavity",
    "epi": "the epicardium",
    "myo": "the myocardium",
    "la": "the left atrium",
}
METRIC_TITLES = {
    "dice": "Dice of {}",
    "hd": "Hausdorff distance of {}, in mm",
    "assd": "Mean surface distance of {}, in mm",
}
PHASE_SUFFIXES = ("", "_ed", "_es")
INVALID_COLUMN = "invalid_mask_fraction"
# Smaller islands and holes are artifacts of rasterization; CAMUS's own masks have them.
MAX_DEFECT_FRACTION = 0.01  # of the structure's area


class SegmentedImage(NamedTuple):
    """The predicted label map of one frame, at any resolution that spans the whole frame."""

    recording: Recording
    frame_index: int
    label_map: LabelMap


def list_structure_metrics(headline_names: Collection[str] = ()) -> list[Metric]:
    """List the metrics of every structure. Only `headline_names` are shown in summaries."""
    metrics = []
    for structure, kind, suffix in product(STRUCTURE_LABELS, METRIC_TITLES, PHASE_SUFFIXES):
        title = METRIC_TITLES[kind].format(STRUCTURE_TITLES[structure] + _describe_phase(suffix))
        is_dice = kind == "dice"
        metrics.append(
            segmentation.create_image_metric(
                f"{kind}_{structure}{suffix}",
                title,
                higher_is_better=is_dice,
                digits=3 if is_dice else 2,
                weight_column=IMAGE_COUNT_COLUMN + suffix,
            )
        )
    title = "Fraction of anatomically invalid masks"
    metrics.append(segmentation.create_image_metric(INVALID_COLUMN, title, higher_is_better=False))
    return [replace(metric, is_detail=metric.name not in headline_names) for metric in metrics]


def compute_structure_columns(
    images: Iterable[SegmentedImage], labels: Collection[int], baseline: Mapping[str, Any]
) -> dict[str, float]:
    """Compute one row's columns for `list_structure_metrics`, and those of the baseline.

    Args:
        images: The predictions for the row's annotated frames.
        labels: The label values that the model predicts.
        baseline: The model's baseline, which includes `segmentation.compute_mask_baseline`.

    Returns:
        The means over the images, and the image counts that weight them. A value is NaN if no
        image has that structure, phase or pixel spacing. Empty if there are no images.
    """
    structures = [name for name, values in STRUCTURE_LABELS.items() if values <= set(labels)]
    values: dict[str, list[float]] = defaultdict(list)
    for image in images:
        phase = image.recording.get_phase(image.frame_index).lower()
        suffixes = ("", f"_{phase}") if phase else ("",)
        for suffix in suffixes:
            values[IMAGE_COUNT_COLUMN + suffix].append(1)
        for name, predictor, value in _evaluate_image(image, structures, labels, baseline):
            for suffix in suffixes:
                values[name + suffix + predictor].append(value)
    if not values:
        return {}

    names = [f"{kind}_{structure}" for structure in structures for kind in METRIC_TITLES]
    columns = [name + suffix for name in names for suffix in PHASE_SUFFIXES] + [INVALID_COLUMN]
    row = {
        column + predictor: float(np.mean(values[column + predictor] or np.nan))
        for column, predictor in product(columns, ("", BASELINE_SUFFIX))
    }
    count_columns = (IMAGE_COUNT_COLUMN + suffix for suffix in PHASE_SUFFIXES)
    return row | {column: len(values[column]) or np.nan for column in count_columns}


def is_anatomically_valid(label_map: LabelMap, labels: Collection[int]) -> bool:
    """Return whether each of `labels`, and their union, is one region without holes.

    A gap between two structures is a hole in their union. A myocardium may enclose the cavity,
    as it does in a short-axis view.
    """
    masks = {label: label_map == label for label in labels}
    if not all(map(_is_connected, masks.values())):
        return False
    filled_masks = [mask for label, mask in masks.items() if label != WALL]
    if CAVITY in labels:
        filled_masks.append(np.isin(label_map, list(labels)))
    return all(_is_connected(mask) and not _has_holes(mask) for mask in filled_masks)


def _evaluate_image(
    image: SegmentedImage,
    structures: Iterable[str],
    labels: Collection[int],
    baseline: Mapping[str, Any],
) -> Iterator[tuple[str, str, float]]:
    """Yield the metric name, the predictor's column suffix and the value of each result."""
    recording, frame_index, label_map = image
    height, width = shape = label_map.shape
    target = resize_masks(recording.read_mask(frame_index)[None], (height, width))[0]
    annotated_labels = {label for label in labels if (target == label).any()}
    spacing = None
    if header_spacing := recording.header.spacing:
        x_scale, y_scale = recording.header.width / width, recording.header.height / height
        spacing = (header_spacing[0] * x_scale, header_spacing[1] * y_scale)

    predictions = {"": label_map}
    if "structure_masks" in baseline:  # formats 1 and 2 have only the primary structure's
        predictions[BASELINE_SUFFIX] = np.zeros(shape, np.uint8)
        for label, mean_masks in baseline["structure_masks"].items():
            mask = segmentation.predict_mean_mask(mean_masks, recording, frame_index, shape)
            predictions[BASELINE_SUFFIX][mask] = label

    for predictor, prediction in predictions.items():
        yield INVALID_COLUMN, predictor, not is_anatomically_valid(prediction, annotated_labels)
        for structure in structures:
            values = STRUCTURE_LABELS[structure]
            if not values <= annotated_labels:
                continue
            masks = [_select_labels(array, values) for array in (prediction, target)]
            yield f"dice_{structure}", predictor, compute_dice(*masks)
            if spacing:
                distances = compute_surface_distances(masks[0], masks[1], spacing)
                yield f"hd_{structure}", predictor, distances.hausdorff
                yield f"assd_{structure}", predictor, distances.mean


def _select_labels(label_map: LabelMap, labels: Iterable[int]) -> Mask:
    return np.logical_or.reduce([label_map == label for label in labels])


def _is_connected(mask: Mask) -> bool:
    """Return whether `mask` is one 8-connected region, apart from negligible islands."""
    areas = _list_component_areas(mask, connectivity=8)
    return bool(len(areas) and areas.max() >= (1 - MAX_DEFECT_FRACTION) * areas.sum())


def _has_holes(mask: Mask) -> bool:
    """Return whether `mask` encloses more than a negligible area of background."""
    # The padding joins all of the outer background into the first component.
    _, *hole_areas = _list_component_areas(~np.pad(mask, 1), connectivity=4)
    return bool(sum(hole_areas) > MAX_DEFECT_FRACTION * np.count_nonzero(mask))


def _list_component_areas(mask: Mask, connectivity: int) -> NDArray:
    """Return the pixel count of each connected component, in raster order."""
    _, _, stats, _ = cv2.connectedComponentsWithStats(
        mask.astype(np.uint8), connectivity=connectivity
    )
    return stats[1:, cv2.CC_STAT_AREA]


def _describe_phase(suffix: str) -> str:
    return suffix.upper().replace("_", " at ")
