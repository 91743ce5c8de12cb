"""The summary files of a hyperparameter sweep: `trials.csv` and `report.html`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.ticker import MaxNLocator

from echo_lightning.evaluation.pictures import (
    ACCENT_COLOR,
    BASELINE_COLOR,
    MODEL_COLOR,
    Picture,
    create_chart,
    escape_mathtext,
)
from echo_lightning.evaluation.prediction_rows import write_csv
from echo_lightning.evaluation.reporting.report import render_template

LOG_SCALE_RATIO = 20  # a hyperparameter whose values span a larger ratio gets a logarithmic axis


@dataclass(frozen=True)
class Trial:
    """The result of one sweep trial.

    Attributes:
        state: "finished", "pruned" or "failed".
        value: The sweep metric; for a pruned trial, at its last validation.
        settings: The hyperparameter values, by flag name.
        curve: The sweep metric at each validation.
        run: The run directory, relative to the sweep directory.
        reason: Why the trial did not finish, or an empty string.
        baseline: The sweep metric of the task's baseline.
        synthetic: Whether the trial used phantoms.
    """

    state: str
    value: float | None
    settings: dict[str, str]
    curve: list[float]
    run: str
    reason: str
    baseline: float | None
    synthetic: bool


def write_sweep_report(
    directory: Path, metric: str, minimize: bool, trials: Sequence[Trial]
) -> Trial | None:
    """Write `trials.csv` and `report.html`.

    Args:
        directory: The sweep directory.
        metric: The logged name of the sweep metric, such as `val/ef_mae`.
        minimize: Whether a lower value is better.
        trials: At least one trial, in order of execution.

    Returns:
        The best finished trial, or None if no trial finished.
    """
    finished_trials = [trial for trial in trials if trial.state == "finished"]
    select_best = min if minimize else max
    best_trial = select_best(finished_trials, key=lambda trial: trial.value or 0, default=None)
    table = _create_table(trials, metric)
    write_csv(table, directory / "trials.csv")

    pictures = []
    if any(trial.curve for trial in trials):
        pictures.append(_plot_validation_curves(trials, metric, best_trial))
    if best_trial:
        finished_rows = table[table["state"] == "finished"]
        pictures += [
            _plot_hyperparameter(finished_rows, name, metric) for name in trials[0].settings
        ]
    page = render_template(
        "sweep.html",
        metric=metric,
        best=best_trial,
        synthetic=any(trial.synthetic for trial in trials),
        rows=table.to_dict("records"),
        columns=["trial", "state", metric, *trials[0].settings],
        pictures=pictures,
    )
    (directory / "report.html").write_text(page, encoding="utf-8")
    return best_trial


def _create_table(trials: Sequence[Trial], metric: str) -> pd.DataFrame:
    """Return the rows of `trials.csv`."""
    table = pd.DataFrame(
        {
            "trial": index,
            "state": trial.state,
            metric: trial.value,
            "baseline": trial.baseline,
            **trial.settings,
            "run": trial.run,
            "reason": trial.reason,
        }
        for index, trial in enumerate(trials)
    )
    # `write_csv` would round a float column, which loses small learning rates, and would escape a
    # string with a leading minus sign. It does neither to numbers in an object column.
    for name in trials[0].settings:
        values = pd.to_numeric(table[name], errors="coerce")
        if values.notna().all():
            table[name] = values.astype(object)
    return table


def _plot_validation_curves(
    trials: Sequence[Trial], metric: str, best_trial: Trial | None
) -> Picture:
    figure, axes = create_chart("Validation", metric)
    for trial in trials:
        color = MODEL_COLOR if trial.state == "finished" else BASELINE_COLOR
        if trial is best_trial:
            color = ACCENT_COLOR
        axes.plot(range(1, len(trial.curve) + 1), trial.curve, ".-", color=color, linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    caption = "The best trial is orange. Pruned and failed trials are gray."
    return Picture("Validation curves", caption, figure)


def _plot_hyperparameter(rows: pd.DataFrame, name: str, metric: str) -> Picture:
    """Plot the `metric` column of the finished trials against their hyperparameter `name`."""
    figure, axes = create_chart(escape_mathtext(name), metric)
    values: list[Any] = [
        escape_mathtext(value) if isinstance(value, str) else value for value in rows[name]
    ]
    axes.scatter(values, rows[metric], color=MODEL_COLOR)
    if not isinstance(values[0], str) and 0 < LOG_SCALE_RATIO * min(values) < max(values):
        axes.set_xscale("log")
    caption = "One point per finished trial. The other hyperparameters also vary."
    return Picture(name, caption, figure)
