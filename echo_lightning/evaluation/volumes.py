"""Errors of the end-diastolic and end-systolic volumes, against those of the reference masks."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from echo_lightning.cardiac import ejection
from echo_lightning.cardiac.beats import Beat
from echo_lightning.cardiac.volumes import VolumeMethod
from echo_lightning.data.study import CAVITY, Recording, Study
from echo_lightning.data.transforms import resize_masks
from echo_lightning.evaluation import regression
from echo_lightning.evaluation.task import Metric

QUANTITIES = ("edv", "esv")
MAX_BASELINE_STUDIES = 50  # measuring one takes about 40 ms
STATISTICS = {
    "mae": ("Mean absolute error of {}, in mL", regression.compute_mae),
    "bias": ("Bias of {}, in mL", regression.compute_bias),
    "r": ("Correlation of {}", regression.compute_pearson_correlation),
}


def create_reference_view(recording: Recording) -> ejection.View | None:
    """Return the annotated ED and ES cavity masks of `recording`, if it has both."""
    ed, es = recording.ed, recording.es
    if ed is None or es is None or not {ed, es} <= recording.masks.keys():
        return None
    header = recording.header
    masks = {
        index: resize_masks(recording.read_mask(index)[None], header.shape)[0] == CAVITY
        for index in (ed, es)
    }
    return ejection.View(
        recording.view, masks, [Beat(ed, es)], header.spacing, pixel_aspect=header.pixel_aspect
    )


def measure_reference_volumes(
    recordings: Iterable[Recording], method: VolumeMethod
) -> dict[str, float]:
    """Return `edv_ml` and `esv_ml` of the reference masks.

    They are NaN unless every recording has a pixel spacing and both masks, so that a prediction
    is never compared with the volume from other views.
    """
    views = [create_reference_view(item) if item.header.spacing else None for item in recordings]
    result = ejection.measure(list(filter(None, views)) if all(views) else [], method)
    return {"edv_ml": result.edv, "esv_ml": result.esv}


def compute_volume_baseline(studies: Sequence[Study]) -> dict[str, float]:
    """Return the mean reference volumes of evenly spaced training studies, where measurable."""
    stride = math.ceil(len(studies) / MAX_BASELINE_STUDIES)
    rows = [
        measure_reference_volumes(study.recordings, study.ef_method) for study in studies[::stride]
    ]
    rows = [row for row in rows if np.isfinite(row["edv_ml"])]
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]} if rows else {}


def create_volume_columns(
    recordings: Iterable[Recording], method: VolumeMethod
) -> dict[str, float]:
    """Return the `_true` columns of a row, and defaults for a baseline that has no volumes."""
    volumes = measure_reference_volumes(recordings, method)
    return {f"{name}_true": value for name, value in volumes.items()} | {
        f"{name}_baseline": np.nan for name in volumes
    }


def _create_metric(quantity: str, statistic: str) -> Metric:
    """Create a metric over the studies that have both a predicted and a reference volume."""
    title, compute = STATISTICS[statistic]
    column = f"{quantity}_ml"
    return Metric(
        f"{quantity}_{statistic}",
        title.format(quantity.upper()),
        output=column,
        required_columns=(f"{column}_true", column),
        compute=lambda predictions, targets, _: compute(predictions, targets),
        higher_is_better=statistic == "r",
        is_signed=statistic == "bias",
        is_detail=statistic != "mae",
    )


VOLUME_METRICS = tuple(
    _create_metric(quantity, statistic) for quantity in QUANTITIES for statistic in STATISTICS
)
