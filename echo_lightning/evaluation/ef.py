"""The ejection fraction task. EF is in percent, and its errors are in percentage points."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from echo_lightning.data.study import Study
from echo_lightning.evaluation import conformal
from echo_lightning.evaluation.pictures import (
    ACCENT_COLOR,
    BASELINE_COLOR,
    MODEL_COLOR,
    TEXT_COLOR,
    Picture,
    create_chart,
    get_scatter_style,
)
from echo_lightning.evaluation.regression import (
    compute_bias,
    compute_mae,
    compute_pearson_correlation,
    compute_r2,
    compute_rmse,
)
from echo_lightning.evaluation.task import FloatArray, Metric, Task

RANGE_EDGES = (30, 40, 55)  # each range includes its lower edge
RANGE_NAMES = ("below 30", "30 to 40", "40 to 55", "55 and up")
Z_95 = 1.96  # the half-width of the central 95% of a normal distribution, in standard deviations


def create_ef_metric(
    name: str,
    title: str,
    compute: Callable[[FloatArray, FloatArray], FloatArray],
    higher_is_better: bool = False,
) -> Metric:
    """Create a metric that calls `compute` with the predicted and the true EFs.

    A missing prediction is replaced with the baseline's, so that a model cannot improve the metric
    by abstaining on difficult studies.
    """

    def compute_with_fallback(
        predictions: FloatArray, targets: FloatArray, baseline: FloatArray
    ) -> FloatArray:
        return compute(np.where(np.isnan(predictions), baseline, predictions), targets)

    return Metric(
        name,
        title,
        output="ef",
        required_columns=("ef_true", "ef_baseline"),
        compute=compute_with_fallback,
        higher_is_better=higher_is_better,
        needs_any_output=True,
    )


def compute_mean_baseline(studies: Sequence[Study]) -> dict[str, float]:
    """Return the mean EF label under the key `ef`; NaN if no study has one."""
    labels = [study.ef for study in studies if study.ef is not None]
    return {"ef": float(np.mean(labels)) if labels else np.nan}


def compute_mae_by_range(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the `model` MAE, `baseline` MAE and study count `n` for each range of true EF."""
    targets = rows["ef_true"]
    errors = pd.DataFrame(
        {"model": abs(rows["ef"] - targets), "baseline": abs(rows["ef_baseline"] - targets)}
    )
    groups = errors.groupby(np.digitize(targets, RANGE_EDGES))
    return groups.mean().assign(n=groups.size()).rename(index=dict(enumerate(RANGE_NAMES)))


def create_ef_plots(rows: pd.DataFrame) -> list[Picture]:
    """Create the scatter, Bland–Altman and error-by-range plots of the labeled studies."""
    rows = EF_MAE.select_rows(rows)
    if rows.empty:
        return []
    predicted_rows = rows.dropna(subset="ef")
    pictures = [
        _plot_scatter(predicted_rows),
        _plot_bland_altman(predicted_rows),
        _plot_mae_by_range(predicted_rows),
    ]
    missing_count = len(rows) - len(predicted_rows)
    if not missing_count:
        return pictures
    note = f" Not shown: {missing_count:,} of {len(rows):,} studies, which have no predicted EF."
    return [replace(picture, caption=picture.caption + note) for picture in pictures]


def _plot_scatter(rows: pd.DataFrame) -> Picture:
    figure, axes = create_chart("True EF (%)", "Predicted EF (%)")
    values = rows[["ef", "ef_true"]].to_numpy()
    limits = (max(values.min() - 5, 0), min(values.max() + 5, 100))
    axes.plot(limits, limits, color=TEXT_COLOR, linewidth=1, label="Identity")
    axes.axhline(rows["ef_baseline"].mean(), color=BASELINE_COLOR, linestyle="--", label="Baseline")
    axes.scatter(rows["ef_true"], rows["ef"], **get_scatter_style(len(rows)))
    axes.set(xlim=limits, ylim=limits)
    axes.legend(frameon=False, fontsize=9, loc="upper left")
    caption = "One point per study. The dashed line is the baseline's constant prediction."
    return Picture("Predicted against true EF", caption, figure)


def _plot_bland_altman(rows: pd.DataFrame) -> Picture:
    figure, axes = create_chart("Mean of predicted and true EF (%)", "Predicted − true (points)")
    means = (rows["ef"] + rows["ef_true"]) / 2
    differences = rows["ef"] - rows["ef_true"]
    bias = differences.mean()
    axes.scatter(means, differences, **get_scatter_style(len(rows)))
    axes.axhline(bias, color=TEXT_COLOR, linewidth=1)
    caption = f"The mean difference (solid) is {bias:+.1f} points."
    if len(rows) > 1:
        half_width = Z_95 * differences.std()
        lower_limit = bias - half_width
        upper_limit = bias + half_width
        for limit in (lower_limit, upper_limit):
            axes.axhline(limit, color=ACCENT_COLOR, linestyle="--", linewidth=1)
        caption += f" The 95% limits of agreement are {lower_limit:+.1f} and {upper_limit:+.1f}."
    return Picture("Agreement (Bland–Altman)", caption, figure)


def _plot_mae_by_range(rows: pd.DataFrame) -> Picture:
    figure, axes = create_chart("True EF (%)", "Mean absolute error (points)")
    table = compute_mae_by_range(rows)
    positions = np.arange(len(table))
    for column, offset, color in (("model", -0.2, MODEL_COLOR), ("baseline", 0.2, BASELINE_COLOR)):
        bars = axes.bar(
            positions + offset, table[column], width=0.38, color=color, label=column.title()
        )
        axes.bar_label(bars, fmt="%.1f", fontsize=9, color=TEXT_COLOR)
    axes.set_xticks(positions, [f"{name}\nn = {count:,}" for name, count in table["n"].items()])
    axes.margins(y=0.12)
    axes.legend(frameon=False, fontsize=9)
    caption = (
        "Reduced EF is the most important range and usually the rarest, so an overall metric can "
        "hide its errors."
    )
    return Picture("Error by EF range", caption, figure)


EF_MAE = create_ef_metric("ef_mae", "Mean absolute error, in EF points", compute_mae)
EF_BIAS = create_ef_metric("ef_bias", "Bias, in EF points", compute_bias)
EF_CORRELATION = create_ef_metric("ef_r", "Correlation of EF", compute_pearson_correlation, True)
EF_PREDICTION_RATE = Metric(
    "ef_answered",
    "Fraction of studies with a predicted EF",
    output="ef",
    required_columns=(),
    compute=lambda predictions: np.isfinite(predictions).mean(axis=-1),
    higher_is_better=True,
)
EF = Task(
    title="ejection fraction",
    metrics=(
        EF_MAE,
        create_ef_metric("ef_rmse", "Root mean squared error, in EF points", compute_rmse),
        create_ef_metric(
            "ef_r2", "R², the fraction of EF variance explained", compute_r2, higher_is_better=True
        ),
        conformal.COVERAGE,
        replace(EF_BIAS, is_signed=True, is_detail=True),
        replace(EF_CORRELATION, is_detail=True),
    ),
    labels=("ef",),
    baseline_title="always predicts the mean EF of the training studies",
    compute_baseline=compute_mean_baseline,
    create_plots=create_ef_plots,
    compute_errors=lambda rows: abs(rows["ef"] - rows["ef_true"]),
    describe_prediction=lambda row: f"predicted EF {row['ef']:.1f}%, true {row['ef_true']:.1f}%",
    summary_columns=("ef", "ef_low", "ef_high", "ef_beats", "ef_method", "edv_ml", "esv_ml"),
)
