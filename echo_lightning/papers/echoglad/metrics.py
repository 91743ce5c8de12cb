"""The metrics, baseline and plots of EchoGLAD.

Lengths are in millimeters. For a recording without pixel spacing they are in pixels, in columns
with the suffix `_px`.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from echo_lightning.cardiac import calipers
from echo_lightning.cardiac.calipers import CALIPER_NAMES, LANDMARK_NAMES
from echo_lightning.cardiac.contours import Points
from echo_lightning.data.study import Recording, Study
from echo_lightning.evaluation.pictures import (
    BASELINE_COLOR,
    TEXT_COLOR,
    Picture,
    create_chart,
    get_scatter_style,
)
from echo_lightning.evaluation.regression import compute_mae, compute_pearson_correlation
from echo_lightning.evaluation.task import FloatArray, Metric, Task, create_mean_metric

MEASUREMENT_TITLES = {
    "lvid": "cavity diameter",
    "ivs": "septal thickness",
    "lvpw": "posterior wall thickness",
}
UNITS_BY_SUFFIX = {"": "mm", "_px": "pixels"}
TOLERANCES_MM = (1, 2, 3, 6)
HALF_CONFIDENCE_SPREAD = 0.02  # the heatmap spread, relative to the image size, at confidence 0.5
BASELINE_CONFIDENCE = 0.5
MISSING_CALIPERS = np.full((3, 2, 2), np.nan)


def create_prediction_row(
    recording: Recording, frame: int, points: Points, spread: float, baseline: dict[str, Any]
) -> dict[str, Any]:
    """Create the prediction row of one frame.

    Args:
        recording: The recording that contains the frame.
        frame: The frame index in `recording`.
        points: The (4, 2) predicted landmarks, as (x, y) in the recording's pixels.
        spread: The mean spread of the heatmaps, as a fraction of the image size.
        baseline: The result of the task's `compute_baseline`.

    Returns:
        The lengths, the confidence, the errors (NaN without labels) and the landmark coordinates
        in the source file, by column name.
    """
    header = recording.header
    pixel_size = header.pixel_size
    unit_suffix = _get_unit_suffix(recording)
    image_size = np.array(header.shape[::-1])
    true_calipers = recording.calipers.get(frame, MISSING_CALIPERS)
    true_lengths = calipers.compute_lengths(true_calipers, pixel_size)
    predicted_lengths = calipers.compute_lengths(calipers.from_landmarks(points), pixel_size)

    baseline_points = np.array(baseline["landmarks"]) * image_size - 0.5
    mean_lengths = np.array(baseline["lengths"][unit_suffix])
    # The mean landmarks are the fallback if the training set had no lengths in this unit.
    fallback_lengths = calipers.compute_lengths(
        calipers.from_landmarks(baseline_points), pixel_size
    )
    baseline_lengths = np.where(np.isnan(mean_lengths), fallback_lengths, mean_lengths)

    row: dict[str, Any] = {}
    for suffix, lengths in (
        ("", predicted_lengths),
        ("_true", true_lengths),
        ("_baseline", baseline_lengths),
    ):
        for name, length in zip(CALIPER_NAMES, lengths, strict=True):
            row[f"{name}{unit_suffix}{suffix}"] = length
    if header.spacing and recording.view == "PLAX" and frame == recording.ed:
        row["lv_mass_g"] = calipers.compute_lv_mass(*predicted_lengths)
        row["relative_wall_thickness"] = calipers.compute_relative_wall_thickness(
            *predicted_lengths[1:]
        )
    row["confidence"] = 1 / (1 + spread / HALF_CONFIDENCE_SPREAD)
    row["confidence_baseline"] = BASELINE_CONFIDENCE

    positive_true_lengths = np.where(true_lengths > 0, true_lengths, np.nan)
    for suffix, lengths, landmarks in (
        ("", predicted_lengths, points),
        ("_baseline", baseline_lengths, baseline_points),
    ):
        percent_errors = 100 * np.abs(lengths - true_lengths) / positive_true_lengths
        for name, error in zip(CALIPER_NAMES, percent_errors, strict=True):
            row[f"{name}_mpe{suffix}"] = error
        row[f"mpe{suffix}"] = _compute_nanmean(percent_errors)
        offsets = landmarks - calipers.to_landmarks(true_calipers)
        distances = np.linalg.norm(offsets * pixel_size, axis=1)
        relative_distances = np.linalg.norm(offsets / image_size, axis=1)
        row[f"landmark_error{unit_suffix}{suffix}"] = _compute_nanmean(distances)
        row[f"landmark_error_percent{suffix}"] = 100 * _compute_nanmean(relative_distances)

    row["frame"] = recording.first_frame + frame
    coordinate_columns = [f"{landmark}_{axis}" for landmark in LANDMARK_NAMES for axis in "xy"]
    coordinates = recording.get_file_points(points).ravel()
    return row | dict(zip(coordinate_columns, coordinates, strict=True))


def _get_unit_suffix(recording: Recording) -> str:
    return "" if recording.header.spacing else "_px"


def _compute_nanmean(values: FloatArray) -> float:
    """Average the values that are not NaN. Unlike `np.nanmean`, do not warn if there are none."""
    valid_values = values[~np.isnan(values)]
    return float(valid_values.mean()) if len(valid_values) else np.nan


def _compute_baseline(studies: Sequence[Study]) -> dict[str, Any]:
    """Average the labels of each recording's ED frame, or of all its frames if ED has none.

    Returns:
        `landmarks`, four (x, y) points as fractions of the image size; and `lengths`, three lengths
        for each unit suffix, which are NaN if no label has that unit.
    """
    landmarks = []
    lengths = {suffix: [np.full(3, np.nan)] for suffix in UNITS_BY_SUFFIX}
    for study in studies:
        for recording in study.recordings:
            header = recording.header
            frames = list(recording.calipers)
            if recording.ed is not None and recording.ed in frames:
                frames = [recording.ed]
            for frame in frames:
                endpoints = recording.calipers[frame]
                landmarks.append((calipers.to_landmarks(endpoints) + 0.5) / header.shape[::-1])
                frame_lengths = calipers.compute_lengths(endpoints, header.pixel_size)
                lengths[_get_unit_suffix(recording)].append(frame_lengths)
    mean_landmarks = np.apply_along_axis(_compute_nanmean, 0, landmarks)
    return {
        "landmarks": np.nan_to_num(mean_landmarks, nan=0.5).tolist(),
        "lengths": {
            suffix: np.apply_along_axis(_compute_nanmean, 0, values).tolist()
            for suffix, values in lengths.items()
        },
    }


def _compute_detection_rate(
    predictions: FloatArray, targets: FloatArray, tolerance: float
) -> FloatArray:
    """Compute the success detection rate (SDR): the percentage of errors below `tolerance`."""
    return 100 * (np.abs(predictions - targets) < tolerance).mean(axis=-1)


def _compute_confidence_correlation(confidences: FloatArray, errors: FloatArray) -> FloatArray:
    """Compute Spearman's correlation of confidence and negated error; 0 if either is constant."""
    # The `spearman_corrcoef` of torchmetrics ranks in float32 and adds an epsilon to the divisor.
    correlation = compute_pearson_correlation(
        rankdata(confidences, axis=-1), rankdata(-errors, axis=-1)
    )
    is_constant = (np.ptp(confidences, axis=-1) == 0) | (np.ptp(errors, axis=-1) == 0)
    return np.where(is_constant, 0.0, correlation)


def _iter_metrics() -> Iterator[Metric]:
    """Yield the metrics in report order."""
    create_error_metric = partial(create_mean_metric, higher_is_better=False)
    for suffix, unit in UNITS_BY_SUFFIX.items():
        for name, title in MEASUREMENT_TITLES.items():
            yield Metric(
                f"{name}_mae{suffix}",
                f"Mean absolute error of the {title}, in {unit}",
                output=name + suffix,
                required_columns=(f"{name}{suffix}_true",),
                compute=compute_mae,
            )
        yield create_error_metric(
            f"landmark_error{suffix}",
            f"Mean distance of a landmark from its label, in {unit}",
            digits=2,
        )
    yield create_error_metric("mpe", "Mean percentage error of the three lengths", digits=1)
    for name, title in MEASUREMENT_TITLES.items():
        yield create_error_metric(f"{name}_mpe", f"Mean percentage error of the {title}", digits=1)
    yield Metric(
        "confidence_correlation",
        "Rank correlation of confidence with negated landmark error",
        output="confidence",
        required_columns=("landmark_error_percent",),
        compute=_compute_confidence_correlation,
        higher_is_better=True,
    )
    for name, title in MEASUREMENT_TITLES.items():
        for tolerance in TOLERANCES_MM:
            yield Metric(
                f"{name}_sdr_{tolerance}mm",
                f"Percentage with the {title} within {tolerance} mm",
                output=name,
                required_columns=(f"{name}_true",),
                compute=partial(_compute_detection_rate, tolerance=tolerance),
                higher_is_better=True,
                digits=0,
            )


def _create_plots(rows: pd.DataFrame) -> list[Picture]:
    """Plot each labeled length against its prediction, and landmark error against confidence."""
    pictures = []
    style = get_scatter_style(len(rows))
    for (suffix, unit), name in product(UNITS_BY_SUFFIX.items(), MEASUREMENT_TITLES):
        column = name + suffix
        table = rows.reindex(columns=[f"{column}_true", column, f"{column}_baseline"]).dropna()
        if table.empty:
            continue
        targets, predictions, baseline = table.to_numpy().T
        title = f"{MEASUREMENT_TITLES[name]} ({unit})"
        figure, axes = create_chart(f"True {title}", "Predicted")
        axes.axline(
            (targets[0], targets[0]), slope=1, color=TEXT_COLOR, linewidth=1, label="Identity"
        )
        axes.axhline(baseline.mean(), color=BASELINE_COLOR, linestyle="--", label="Baseline")
        axes.scatter(targets, predictions, **style)
        axes.legend(frameon=False, fontsize=9, loc="upper left")
        bias = (predictions - targets).mean()
        caption = f"One point per study. The mean signed error is {bias:+.1f}."
        pictures.append(Picture(title.capitalize(), caption, figure))

    figure, axes = create_chart("Confidence", "Landmark error (% of the image size)")
    axes.scatter(rows["confidence"], rows["landmark_error_percent"], **style)
    axes.set_ylim(bottom=0)
    caption = (
        "Narrow heatmaps give high confidence. It is informative if the error decreases as the "
        "confidence increases."
    )
    return [*pictures, Picture("Landmark error against confidence", caption, figure)]


def _describe_prediction(row: pd.Series) -> str:
    suffix = "" if pd.notna(row.get("lvid")) else "_px"
    parts = []
    for name in CALIPER_NAMES:
        part = f"{name.upper()} {row[name + suffix]:.1f}"
        true_length = row[f"{name}{suffix}_true"]
        if pd.notna(true_length):
            part += f" (true {true_length:.1f})"
        parts.append(part)
    return f"{', '.join(parts)} {UNITS_BY_SUFFIX[suffix]}; confidence {row['confidence']:.2f}"


CALIPER_TASK = Task(
    title="wall thickness and cavity diameter",
    metrics=tuple(_iter_metrics()),
    labels=(),
    baseline_title="always predicts the mean lengths and landmarks of the training studies",
    compute_baseline=_compute_baseline,
    create_plots=_create_plots,
    compute_errors=lambda rows: rows["mpe"],
    describe_prediction=_describe_prediction,
    summary_columns=(
        *(name + suffix for suffix in UNITS_BY_SUFFIX for name in CALIPER_NAMES),
        "lv_mass_g",
        "confidence",
    ),
)
