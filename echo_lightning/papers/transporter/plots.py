"""The report's charts, which compare the Transporter with its baselines and controls."""

from collections.abc import Sequence

import pandas as pd

from echo_lightning.evaluation.classification import Classes
from echo_lightning.evaluation.pictures import (
    ACCENT_COLOR,
    BASELINE_COLOR,
    MODEL_COLOR,
    TEXT_COLOR,
    Picture,
    create_chart,
)
from echo_lightning.evaluation.reporting import classification_plots
from echo_lightning.evaluation.task import Metric

Bars = dict[str, tuple[float, str]]  # the value and color of each bar, by label


def create_plots(
    rows: pd.DataFrame, metrics: Sequence[Metric], classes: Classes | None
) -> list[Picture]:
    """Compare the keypoints with random points, and the classifier with its controls."""
    keypoint_bars: Bars = {}
    accuracy_bars: Bars = {}
    for metric in metrics:
        metric_rows = metric.select_rows(rows)
        if metric_rows.empty:
            continue
        if metric.name.startswith("balanced_accuracy"):
            variant = metric.name.removeprefix("balanced_accuracy").replace("_", " ").strip()
            color = MODEL_COLOR if variant in ("", "mixed source") else BASELINE_COLOR
            accuracy_bars[variant or "model"] = (metric.evaluate_rows(metric_rows), color)
        elif metric.name.endswith("_detection") or metric.name.startswith("keypoint"):
            keypoint_bars[metric.name.replace("_", " ")] = (
                metric.evaluate_rows(metric_rows),
                MODEL_COLOR,
            )
            baseline_label = f"random {metric.name.partition('_')[2]}"
            keypoint_bars[baseline_label] = (
                metric.evaluate_rows(metric_rows, baseline=True),
                BASELINE_COLOR,
            )

    pictures = []
    if keypoint_bars:
        title = "Keypoints against random points"
        caption = "Blue is the model, and gray is the expectation for random points."
        pictures.append(_plot_bars(keypoint_bars, "Fraction", title, caption))
    if classes and accuracy_bars:
        title = "Classification against controls"
        caption = (
            "If an untrained network, or the source alone, scores as well as the model, there is "
            "no evidence that the model detects the disease. Mixed source includes only the "
            "sources that contain both classes. By frame allows neighbors from the same video, "
            "as the paper did."
        )
        picture = _plot_bars(accuracy_bars, "Balanced accuracy", title, caption)
        picture.axes.axvline(1 / len(classes.names), color=ACCENT_COLOR, linestyle=":")
        pictures.append(picture)
    if classes:
        pictures += classification_plots.create_plots(rows, classes)
    return pictures


def _plot_bars(bars: Bars, xlabel: str, title: str, caption: str) -> Picture:
    """Plot values in [0, 1] as labeled horizontal bars, from top to bottom."""
    figure, axes = create_chart(xlabel, "")
    values, colors = zip(*bars.values(), strict=True)
    container = axes.barh(list(bars), values, height=0.6, color=colors)
    axes.bar_label(container, fmt="%.2f", color=TEXT_COLOR)
    axes.set(xlim=(0, 1.1), ylim=(len(bars) - 0.5, -0.5))
    return Picture(title, caption, figure)
