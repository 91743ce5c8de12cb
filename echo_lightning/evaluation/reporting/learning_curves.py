"""Learning curves, from the metrics that were logged at each epoch."""

import pandas as pd
from matplotlib.ticker import MaxNLocator

from echo_lightning.evaluation.pictures import (
    ACCENT_COLOR,
    BASELINE_COLOR,
    MODEL_COLOR,
    TEXT_COLOR,
    Picture,
    create_chart,
)
from echo_lightning.evaluation.task import Metric, Task

LOSS_PREFIX = "train/loss"


def plot_learning_curves(history: pd.DataFrame, task: Task, best_epoch: int) -> list[Picture]:
    """Plot the primary validation metric and the training losses.

    Args:
        history: One row per epoch, indexed from 1, with the logged names as columns.
        task: The model's task. Each metric with a logged baseline is plotted.
        best_epoch: The epoch of the best checkpoint, counted from 1.
    """
    history = history.dropna(axis=1, how="all")
    pictures = [
        _plot_validation_metric(history, metric, best_epoch)
        for metric in task.metrics
        if f"baseline/{metric.name}" in history
    ]
    loss_columns = [column for column in history if column.startswith(LOSS_PREFIX)]
    if loss_columns:
        pictures.append(_plot_training_losses(history[loss_columns]))
    for picture in pictures:
        picture.axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        picture.axes.legend(edgecolor="none", fontsize=9)
    return pictures


def _plot_validation_metric(history: pd.DataFrame, metric: Metric, best_epoch: int) -> Picture:
    figure, axes = create_chart("Epoch", f"Validation {metric.name}")
    curve = history[f"val/{metric.name}"].dropna()
    axes.plot(curve, color=MODEL_COLOR, marker=".", label="Model")
    baseline = history[f"baseline/{metric.name}"].dropna().iloc[-1]
    axes.axhline(baseline, color=BASELINE_COLOR, linestyle="--", label="Baseline")
    if best_epoch in curve.index:
        axes.plot(best_epoch, curve[best_epoch], "o", color=ACCENT_COLOR, label="Best checkpoint")
    if not metric.higher_is_better:
        axes.set_ylim(bottom=0)
    caption = "The validation studies select the checkpoint. The model is not trained on them."
    return Picture("Validation while training", caption, figure)


def _plot_training_losses(losses: pd.DataFrame) -> Picture:
    """Plot the `train/loss` column and each `train/loss_<term>` column."""
    figure, axes = create_chart("Epoch", "Training loss")
    for column in losses:
        term = column.removeprefix(LOSS_PREFIX).lstrip("_")
        style = {"linewidth": 1} if term else {"color": TEXT_COLOR, "linewidth": 2}
        axes.plot(losses[column].dropna(), marker=".", label=term or "total", **style)
    axes.set_yscale("log")
    caption = "The total loss and its weighted terms, on a logarithmic scale."
    return Picture("Training loss", caption, figure)
