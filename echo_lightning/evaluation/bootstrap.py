"""Metric values with baselines and 95% confidence intervals from a patient-level bootstrap."""

import hashlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from echo_lightning.evaluation.scores import RESAMPLES_FILE, Score, compute_percentile_interval
from echo_lightning.evaluation.task import FloatArray, Metric, Task

RESAMPLE_COUNT = 2000
MAX_BATCH_ROWS = 2**16  # total rows of the resamples in one `Metric.compute` call; bounds memory


def compute_scores(
    task: Task, rows: pd.DataFrame, bootstrap_details: bool = True
) -> dict[str, Score]:
    """Compute every metric of `task` for which `rows` have the outputs and labels, by name.

    Without `bootstrap_details`, metrics with `is_detail` get NaN resamples and no interval.
    """
    scores = {}
    for metric, metric_rows in task.iter_computable_metrics(rows):
        if bootstrap_details or not metric.is_detail:
            resamples = bootstrap_metric(metric, metric_rows)
        else:
            resamples = np.full(RESAMPLE_COUNT, np.nan)
        low, high = compute_percentile_interval(resamples)
        scores[metric.name] = Score(
            value=_to_optional_float(metric.evaluate_rows(metric_rows)),
            low=_to_optional_float(low),
            high=_to_optional_float(high),
            baseline=_to_optional_float(metric.evaluate_rows(metric_rows, baseline=True)),
            resamples=resamples,
            studies_digest=_hash_studies(metric, metric_rows),
        )
    return scores


def bootstrap_metric(metric: Metric, rows: pd.DataFrame) -> FloatArray:
    """Compute `metric` on resamples of the patients, since a patient's studies are correlated.

    Args:
        metric: The metric to compute.
        rows: Rows from `metric.select_rows`, with a `patient` column.

    Returns:
        The metric of each resample, of shape (RESAMPLE_COUNT,). All are NaN if fewer than two
        distinct resamples have a defined value, as for one patient or for the R² of two: the
        interval would have zero width.

    Raises:
        ValueError: If `metric.compute` does not return one value per resample.
    """
    patient_indices, patients = pd.factorize(rows["patient"], sort=True)
    patient_counts, resample_indices = _sample_patient_counts(len(patients))
    arguments = metric.get_arguments(rows)
    values = np.empty(len(patient_counts))
    for batch_indices, row_indices in _iter_resample_batches(patient_counts, patient_indices):
        batch_values = metric.compute(*(array.take(row_indices, axis=0) for array in arguments))
        if np.shape(batch_values) != batch_indices.shape:
            raise ValueError(
                f"compute of metric {metric.name!r} must reduce only the row axis: expected shape "
                f"{batch_indices.shape}, got {np.shape(batch_values)}"
            )
        values[batch_indices] = batch_values
    if np.isfinite(values).sum() < 2:
        return np.full(RESAMPLE_COUNT, np.nan)
    return values[resample_indices]


def save_resamples(scores: dict[str, Score], directory: Path) -> None:
    """Write each metric's resamples and studies digest, for paired comparisons between runs."""
    arrays: dict[str, Any] = {name: result.resamples for name, result in scores.items()}
    arrays |= {f"{name}:studies": result.studies_digest for name, result in scores.items()}
    np.savez_compressed(directory / RESAMPLES_FILE, **arrays)


@lru_cache(maxsize=4)
def _sample_patient_counts(patient_count: int) -> tuple[NDArray[np.uint8], NDArray[np.intp]]:
    """Draw the resamples with a fixed seed, and deduplicate them.

    Returns:
        How often each patient occurs in each distinct resample, of shape (R, patient_count); and
        the index among those R of every resample, of shape (RESAMPLE_COUNT,).
    """
    rng = np.random.default_rng(0)
    counts = np.empty((RESAMPLE_COUNT, patient_count), np.uint8)
    for index in range(RESAMPLE_COUNT):
        sampled_patients = rng.integers(patient_count, size=patient_count)
        counts[index] = np.bincount(sampled_patients, minlength=patient_count)
    _, first_indices, resample_indices = np.unique(
        [row.tobytes() for row in counts], return_index=True, return_inverse=True
    )
    return counts[first_indices], resample_indices


def _iter_resample_batches(
    patient_counts: NDArray[np.uint8], patient_indices: NDArray[np.intp]
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Group the resamples into batches of equal row count, so that no padding is needed.

    Args:
        patient_counts: How often each of P patients occurs in each resample, of shape (R, P).
        patient_indices: The patient of each row, of shape (N,).

    Yields:
        The indices of B resamples, of shape (B,), and their row indices, of shape (B, length).
    """
    row_count = len(patient_indices)
    rows_per_patient = np.bincount(patient_indices)
    lengths = np.einsum("rp,p->r", patient_counts, rows_per_patient)
    for length in np.unique(lengths):
        indices = np.flatnonzero(lengths == length)
        batch_size = max(MAX_BATCH_ROWS // length, 1)
        for start in range(0, len(indices), batch_size):
            batch_indices = indices[start : start + batch_size]
            repeats = patient_counts[batch_indices].take(patient_indices, axis=1)
            row_indices = np.tile(np.arange(row_count), len(batch_indices)).repeat(repeats.ravel())
            yield batch_indices, row_indices.reshape(-1, length)


def _hash_studies(metric: Metric, rows: pd.DataFrame) -> str:
    """Hash the study IDs, the patients and the labels that `metric` uses."""
    label_columns = [column for column in metric.required_columns if column.endswith("_true")]
    table = rows[["id", "patient", *label_columns]].sort_values("id")
    return hashlib.sha256(table.to_csv(index=False).encode()).hexdigest()


def _to_optional_float(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
