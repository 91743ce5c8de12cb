"""`Task` and `Metric`: the evaluation that models with the same prediction target share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from echo_lightning.data.study import Study
from echo_lightning.errors import require
from echo_lightning.evaluation.aggregation import Aggregation
from echo_lightning.evaluation.pictures import Picture

FloatArray = NDArray[np.float64]
BASELINE_SUFFIX = "_baseline"


@dataclass(frozen=True)
class Metric:
    """A scalar function of some columns of the prediction rows.

    Attributes:
        name: The key in logs and in `metrics.json`.
        title: The description in reports.
        output: The column of predictions, or several, such as one probability per class. The
            baseline's predictions are in `<output>_baseline`.
        required_columns: Further inputs, such as the label. Rows that lack one are excluded.
        compute: Takes the output, then each required column, as float64 arrays of shape (..., N)
            for N rows, or (..., N, C) for a tuple of C output columns. Returns shape (...), with
            NaN where the metric is undefined. The leading dimensions batch bootstrap resamples.
        higher_is_better: Whether a larger value is better.
        digits: The number of decimals to display.
        suffix: Appended to the output column names, for a variant.
        needs_any_output: Whether to omit the metric when every output is missing.
        is_signed: Whether the best value is 0, as for a bias.
        is_detail: Whether to omit the metric from the console, and collapse it in the report.
    """

    name: str
    title: str
    output: str | tuple[str, ...]
    required_columns: tuple[str, ...]
    compute: Callable[..., FloatArray]
    higher_is_better: bool = False
    digits: int = 2
    suffix: str = ""
    needs_any_output: bool = False
    is_signed: bool = False
    is_detail: bool = False

    def create_variant(self, name: str, description: str) -> "Metric":
        """Return this metric for another predictor, whose column is `<output>_<name>`."""
        title = f"{self.title}: {description}"
        return replace(self, name=f"{self.name}_{name}", title=title, suffix=f"_{name}")

    def create_subset_metric(self, column: str, description: str) -> "Metric":
        """Return this metric, restricted to the rows in which `column` is not missing."""
        return replace(
            self,
            name=f"{self.name}_{column}",
            title=f"{self.title}: {description}",
            required_columns=(*self.required_columns, column),
            compute=lambda *arguments: self.compute(*arguments[:-1]),
        )

    def select_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows that have every required value; none if a column is absent."""
        output_columns = self.get_output_columns()
        if not {*output_columns, *self.required_columns} <= set(rows):
            return rows.iloc[:0]
        rows = rows.dropna(subset=list(self.required_columns))
        if self.needs_any_output and rows[output_columns].isna().all(axis=None):
            return rows.iloc[:0]
        return rows

    def evaluate_rows(self, rows: pd.DataFrame, baseline: bool = False) -> float:
        """Compute the metric of the model, or of the baseline, on rows from `select_rows`."""
        return float(self.compute(*self.get_arguments(rows, baseline)))

    def get_arguments(self, rows: pd.DataFrame, baseline: bool = False) -> list[FloatArray]:
        """Return the arguments of `compute`, from rows that `select_rows` returned."""
        outputs = rows[self.get_output_columns(baseline)].to_numpy(float)
        if isinstance(self.output, str):
            outputs = outputs[:, 0]
        return [outputs, *(rows[column].to_numpy(float) for column in self.required_columns)]

    def get_output_columns(self, baseline: bool = False) -> list[str]:
        """Return the names of the model's prediction columns, or of the baseline's."""
        columns = (self.output,) if isinstance(self.output, str) else self.output
        suffix = BASELINE_SUFFIX if baseline else self.suffix
        return [column + suffix for column in columns]


def create_mean_metric(
    name: str, title: str, higher_is_better: bool = True, digits: int = 3
) -> Metric:
    """Create a metric that averages the per-study column `name`, skipping missing values."""
    return Metric(
        name,
        title,
        output=name,
        required_columns=(name,),
        compute=lambda values, _: values.mean(axis=-1),
        higher_is_better=higher_is_better,
        digits=digits,
    )


@dataclass(frozen=True)
class Task:
    """The metrics, baseline, plots and aggregation of one prediction target.

    Attributes:
        title: The prediction target, for report headings.
        metrics: In report order. The first that a run can compute is its primary metric.
        labels: `Study` fields that are added to the rows as `<label>_true`.
        baseline_title: Completes the phrase "a baseline that ...".
        compute_baseline: Fits the baseline to the training studies. Each float in the result
            becomes a constant `<name>_baseline` column; the model applies other values itself.
        create_plots: Creates the report's figures from the study rows.
        compute_errors: Returns a value per study row that sorts the studies from best to worst.
        describe_prediction: Summarizes one study row in a phrase.
        summary_columns: The columns that summarize an unlabeled study, where they are present.
        format_rows: Converts rows for `predictions.csv`, such as class indices to names.
        aggregation: How the columns are reduced over clips and videos; by default, averaged.
    """

    title: str
    metrics: tuple[Metric, ...]
    labels: tuple[str, ...]
    baseline_title: str
    compute_baseline: Callable[[Sequence[Study]], dict[str, Any]]
    create_plots: Callable[[pd.DataFrame], list[Picture]]
    compute_errors: Callable[[pd.DataFrame], pd.Series]
    describe_prediction: Callable[[pd.Series], str]
    summary_columns: tuple[str, ...]
    format_rows: Callable[[pd.DataFrame], pd.DataFrame] = lambda rows: rows
    aggregation: Aggregation = field(default_factory=Aggregation)

    def monitor(self, name: str) -> Metric:
        """Return the metric `name`, for selecting the best checkpoint.

        Raises:
            UserError: If the task has no metric with that name.
        """
        metrics = {metric.name: metric for metric in self.metrics if not metric.is_signed}
        require(
            name in metrics, f"--model.monitor must be one of {', '.join(metrics)}, got {name!r}"
        )
        return metrics[name]

    def iter_computable_metrics(self, rows: pd.DataFrame) -> Iterator[tuple[Metric, pd.DataFrame]]:
        """Yield each metric that can be computed from `rows`, with the rows that it uses."""
        for metric in self.metrics:
            metric_rows = metric.select_rows(rows)
            if not metric_rows.empty:
                yield metric, metric_rows

    def aggregate_videos(self, clips: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, bytes]]:
        """Aggregate clip rows into video rows.

        Args:
            clips: Rows with the columns `id`, `patient`, `video` and `clip`. Duplicates, which
                pad a distributed evaluation, are counted once. An optional `files` column maps
                paths in the run directory to file contents.

        Returns:
            One row per video, sorted by study and video; and the files of all clips.
        """
        return self.aggregation.reduce_clips(clips)

    def aggregate_studies(self, videos: pd.DataFrame) -> pd.DataFrame:
        """Aggregate the rows from `aggregate_videos` into one row per study, sorted by `id`."""
        return self.aggregation.reduce_videos(videos)
