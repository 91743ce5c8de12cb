"""The three EF classification tasks of PulseHeart.

EF is reduced (rEF) below 40%, preserved (pEF) from 50%, and mid-range (mEF) in between.
"""

import hashlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from echo_lightning.data.study import Study
from echo_lightning.evaluation.classification import Classes
from echo_lightning.evaluation.classification_metrics import compute_balanced_log_loss
from echo_lightning.evaluation.pictures import (
    ACCENT_COLOR,
    MODEL_COLOR,
    TEXT_COLOR,
    Picture,
    create_chart,
)
from echo_lightning.evaluation.reporting import classification_plots
from echo_lightning.evaluation.task import Task

Target = Literal["reduced", "not-preserved", "three-way"]

REDUCED_EF_THRESHOLD = 40
PRESERVED_EF_THRESHOLD = 50


class TargetDefinition(NamedTuple):
    """The classes of one task."""

    title: str
    class_names: tuple[str, ...]  # the healthy class is first
    class_indices: tuple[int, int, int]  # of a preserved, a mid-range and a reduced EF


TARGETS: dict[Target, TargetDefinition] = {
    "reduced": TargetDefinition(
        title="reduced EF (rEF, below 40) against the rest",
        class_names=("rest", "rEF"),
        class_indices=(0, 0, 1),
    ),
    "not-preserved": TargetDefinition(
        title="EF below 50 (npEF) against preserved EF (pEF)",
        class_names=("pEF", "npEF"),
        class_indices=(0, 1, 1),
    ),
    "three-way": TargetDefinition(
        title="reduced (rEF, below 40), mid-range (mEF) or preserved EF (pEF, 50 or more)",
        class_names=("pEF", "mEF", "rEF"),
        class_indices=(0, 1, 2),
    ),
}


def get_classes(target: Target) -> Classes:
    """Return the classes and column names of `target`."""
    return Classes("ef_class", TARGETS[target].class_names)


def get_class_index(ef: float | None, target: Target) -> float:
    """Return the class index of an EF in percent; NaN if `ef` is None."""
    if ef is None:
        return np.nan
    preserved_index, mid_range_index, reduced_index = TARGETS[target].class_indices
    if ef < REDUCED_EF_THRESHOLD:
        return reduced_index
    return mid_range_index if ef < PRESERVED_EF_THRESHOLD else preserved_index


def group_by_class(studies: Sequence[Study], target: Target) -> list[list[Study]]:
    """Return the studies of each class, by class index. Studies without an EF are omitted."""
    return [
        [study for study in studies if get_class_index(study.ef, target) == index]
        for index in range(len(TARGETS[target].class_names))
    ]


def select_balanced_subset(studies: Sequence[Study], target: Target) -> list[Study]:
    """Undersample every class to the size of the smallest, preserving the order of `studies`.

    Studies are selected by a hash of their ID, independently of the seed and the input order.
    """
    groups = group_by_class(studies, target)
    smallest_size = min(map(len, groups))
    selected_studies: set[Study] = set()
    for group in groups:
        selected_studies.update(sorted(group, key=_hash_study_id)[:smallest_size])
    return [study for study in studies if study in selected_studies]


def create_task(target: Target) -> Task:
    """Create the task of `target`. Each metric but the log loss has a class-balanced version."""
    ef_classes = get_classes(target)
    metrics_by_name = ef_classes.create_metrics()
    primary_metric = metrics_by_name.pop("roc_auc")
    class_metrics = (primary_metric, *metrics_by_name.values())
    log_loss = ef_classes.create_metric(
        "balanced_log_loss",
        "Class-balanced cross-entropy",
        compute_balanced_log_loss,
        higher_is_better=False,
    )

    def compute_class_frequencies(studies: Sequence[Study]) -> dict[str, float]:
        return ef_classes.compute_frequencies(
            [get_class_index(study.ef, target) for study in studies]
        )

    return Task(
        title=TARGETS[target].title,
        metrics=(
            *class_metrics,
            log_loss,
            *(metric.create_subset_metric("balanced", "balanced set") for metric in class_metrics),
        ),
        labels=("ef",),
        baseline_title="always predicts the majority class of the training studies",
        compute_baseline=compute_class_frequencies,
        create_plots=lambda rows: [
            *classification_plots.create_plots(rows, ef_classes),
            _plot_ef_histogram(rows, ef_classes),
        ],
        compute_errors=ef_classes.compute_errors,
        describe_prediction=lambda row: (
            f"{ef_classes.describe_prediction(row)} (EF {row['ef_true']:.1f}%)"
        ),
        summary_columns=(ef_classes.column, *ef_classes.score_columns),
        format_rows=ef_classes.format_rows,
    )


def _hash_study_id(study: Study) -> bytes:
    return hashlib.sha256(study.id.encode()).digest()


def _plot_ef_histogram(rows: pd.DataFrame, ef_classes: Classes) -> Picture:
    """Plot stacked histograms of the true EF of correctly and incorrectly classified studies."""
    figure, axes = create_chart("True EF (%)", "Studies")
    formatted_rows = ef_classes.format_rows(rows)
    is_correct = formatted_rows[ef_classes.column] == formatted_rows[ef_classes.target_column]
    axes.hist(
        [rows["ef_true"][is_correct], rows["ef_true"][~is_correct]],
        bins=range(0, 105, 5),
        stacked=True,
        color=[MODEL_COLOR, ACCENT_COLOR],
        label=["Correct", "Incorrect"],
        rwidth=0.9,
    )
    for threshold in (REDUCED_EF_THRESHOLD, PRESERVED_EF_THRESHOLD):
        axes.axvline(threshold, color=TEXT_COLOR, linewidth=0.8, linestyle=":")
    axes.legend(frameon=False, fontsize=9)
    caption = "Errors should cluster at the class boundaries, where clinicians also disagree."
    return Picture("Predictions by EF", caption, figure)
