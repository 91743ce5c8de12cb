"""The figure of a metric against the fraction of training patients who have labels."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from echo_lightning.evaluation.pictures import (
    ACCENT_COLOR,
    BASELINE_COLOR,
    MODEL_COLOR,
    TEXT_COLOR,
    create_chart,
    escape_mathtext,
)

SERIES_COLORS = (MODEL_COLOR, ACCENT_COLOR, TEXT_COLOR, "#2f9e6e", "#8a4fbf")


def plot_label_efficiency(points: pd.DataFrame, metric_name: str, title: str) -> Figure:
    """Plot a line for each series of `points`, with its 95% intervals, and the baseline.

    Args:
        points: Rows with the columns `series`, `fraction`, `value`, `low`, `high` and `baseline`.
        metric_name: The label of the vertical axis.
        title: A description of the scored studies.
    """
    figure, axes = create_chart("Training patients with labels", escape_mathtext(metric_name), 4)
    axes.set_prop_cycle(color=SERIES_COLORS)
    points = points.sort_values("fraction", kind="stable")
    for name, series in points.groupby("series", sort=False):
        label = escape_mathtext(str(name))
        (line,) = axes.plot(series["fraction"], series["value"], marker="o", label=label)
        axes.vlines(series["fraction"], series["low"], series["high"], line.get_color(), alpha=0.5)
    baseline = points.groupby("fraction")["baseline"].mean()
    axes.plot(baseline, "_--", color=BASELINE_COLOR, label="Baseline")
    axes.set_xscale("log")
    axes.set_xticks(baseline.index, [f"{100 * fraction:g}%" for fraction in baseline.index])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_title(f"{escape_mathtext(title)}, with 95% intervals", fontsize=9, color=TEXT_COLOR)
    figure.legend(frameon=False, fontsize=9, loc="outside lower left")
    return figure
