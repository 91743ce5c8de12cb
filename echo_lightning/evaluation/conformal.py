"""Prediction intervals for EF, by split conformal prediction on the validation errors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from echo_lightning.evaluation.task import FloatArray, Metric

COVERAGE_PERCENT = 90
MARGIN_COLUMN = "ef_margin"  # the column of the interval's half-width, in EF points
REGRESSION_METHOD = "regression"  # the method name of a model that predicts EF without masks


class EfError(NamedTuple):
    """The error of one clip's EF."""

    protocol: str  # from `format_protocol`
    study: str
    video: int
    error: float  # predicted minus reference, in EF points


def compute_margin(errors: FloatArray) -> float | None:
    """Compute the conformal quantile of the absolute `errors`, ignoring NaN.

    Returns:
        A bound on the absolute error of an exchangeable new study, which holds with a probability
        of at least 90%; or None if there are fewer than the nine errors that this requires.
    """
    absolute_errors = np.sort(np.abs(errors[~np.isnan(errors)]))
    rank = math.ceil((len(absolute_errors) + 1) * COVERAGE_PERCENT / 100)
    return float(absolute_errors[rank - 1]) if rank <= len(absolute_errors) else None


def format_protocol(method: str, views: Iterable[str]) -> str:
    """Return the key under which a margin is stored, such as `biplane textbook, A2C A4C`."""
    return f"{method}, {' '.join(sorted(views))}"


def compute_margins(errors: Sequence[EfError]) -> dict[str, float]:
    """Return the margin of each protocol that has enough studies. Each study counts once."""
    table = pd.DataFrame(errors, columns=list(EfError._fields)).astype({"error": float})
    margins = {}
    for protocol, rows in table.groupby("protocol"):
        video_errors = rows.groupby(["study", "video"])["error"].mean()
        study_errors = video_errors.groupby("study").mean()
        protocol_margin = compute_margin(study_errors.to_numpy())
        if protocol_margin is not None:
            margins[str(protocol)] = protocol_margin
    return margins


def describe_margins(margins: Mapping[str, float]) -> str:
    """Describe the margin of each protocol, for a report."""
    if not margins:
        return "None: it requires best.ckpt with unchanged settings, and nine validation EFs."
    listing = "; ".join(f"± {value:.1f} for {protocol}" for protocol, value in margins.items())
    return (
        f"The {COVERAGE_PERCENT}% interval is calibrated on the validation studies, and is valid "
        f"for similar studies. In EF points: {listing}. Other methods and views have no interval."
    )


def compute_bounds(ef: Any, margin: Any) -> tuple[Any, Any]:
    """Return the lower and upper bounds in 0-100, for numbers or arrays."""
    return np.clip(ef - margin, 0, 100), np.clip(ef + margin, 0, 100)


def add_interval_bounds(rows: pd.DataFrame) -> pd.DataFrame:
    """Replace the margin column with `ef_low` and `ef_high`, which are NaN without a margin."""
    if "ef" not in rows:
        return rows
    margins = rows.get(MARGIN_COLUMN, np.nan)
    rows = rows.drop(columns=MARGIN_COLUMN, errors="ignore")
    position = list(rows).index("ef") + 1
    low, high = compute_bounds(rows["ef"], margins)
    rows.insert(position, "ef_low", low)
    rows.insert(position + 1, "ef_high", high)
    return rows


def _compute_coverage(
    predictions: FloatArray, targets: FloatArray, margins: FloatArray, _: FloatArray
) -> FloatArray:
    return (np.abs(predictions - targets) <= margins).mean(axis=-1)


COVERAGE = Metric(
    "ef_coverage",
    f"Fraction of true EFs within the {COVERAGE_PERCENT}% interval",
    output="ef",
    required_columns=(
        "ef_true",
        MARGIN_COLUMN,
        "ef",
    ),  # a study without a predicted EF has no interval
    compute=_compute_coverage,
    higher_is_better=True,
)
