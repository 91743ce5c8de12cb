"""Metric results as a run stores them.

`compare` imports this module, so it must not import torch, SciPy, Matplotlib or the data layer.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from echo_lightning.evaluation.prediction_rows import SUBGROUP_PREFIX

RESAMPLES_FILE = "resamples.npz"


@dataclass(frozen=True)
class Score:
    """The result of one metric. A statistic is None if undefined, such as the R² of one study.

    Attributes:
        value: The metric of the model.
        low: The lower bound of its 95% confidence interval.
        high: The upper bound.
        baseline: The metric of the task's baseline.
        resamples: The metric of each bootstrap resample, of shape (bootstrap.RESAMPLE_COUNT,).
        studies_digest: A hash of the study IDs, patients and labels. Runs with equal digests draw
            the same patients, so their `resamples` are paired.
    """

    value: float | None
    low: float | None
    high: float | None
    baseline: float | None
    resamples: NDArray[np.float64] = field(compare=False, repr=False)
    studies_digest: str = field(compare=False, repr=False)

    @property
    def statistics(self) -> dict[str, float | None]:
        """The entry of this metric in `metrics.json`."""
        return {"value": self.value, "low": self.low, "high": self.high, "baseline": self.baseline}


@dataclass(frozen=True)
class Subgroup:
    """The results of the studies that have one value, or range of values, in a metadata column.

    Attributes:
        label: The value, the range, or `subgroups.MISSING_LABEL`.
        study_count: The number of studies.
        scores: The results by metric name. Metrics with `is_detail` have no interval.
    """

    label: str
    study_count: int
    scores: dict[str, Score]


def compute_percentile_interval(resamples: NDArray[np.float64]) -> tuple[float, float]:
    """Return the 2.5th and 97.5th percentiles of the finite values; NaN if there are none."""
    finite_values = resamples[np.isfinite(resamples)]
    if not len(finite_values):
        return np.nan, np.nan
    low, high = np.percentile(finite_values, [2.5, 97.5])
    return low, high


def get_resamples_prefix(column_index: int, subgroup_index: int) -> str:
    """Return a subgroup's key prefix in `resamples.npz`, from its indices in `metrics.json`."""
    return f"{SUBGROUP_PREFIX}{column_index}.{subgroup_index}."


def format_number(value: float | None, digits: int = 2) -> str:
    """Format `value` with `digits` decimals and no negative zero, or as "n/a" for None."""
    return "n/a" if value is None else f"{value:z.{digits}f}"
