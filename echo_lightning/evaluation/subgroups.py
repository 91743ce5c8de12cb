"""Metrics for each subgroup of the studies, as defined by their metadata columns."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from echo_lightning.data.tables import parse_numbers
from echo_lightning.evaluation.bootstrap import compute_scores
from echo_lightning.evaluation.prediction_rows import SUBGROUP_PREFIX, list_subgroup_columns
from echo_lightning.evaluation.scores import Score, Subgroup, get_resamples_prefix
from echo_lightning.evaluation.task import FloatArray, Task

MAX_SUBGROUP_COUNT = 12  # distinct values per column, not counting missing values
MISSING_LABEL = "(missing)"
QUARTILES = (0.25, 0.5, 0.75)


def compute_subgroups(
    task: Task, studies: pd.DataFrame
) -> tuple[dict[str, list[Subgroup]], list[str]]:
    """Compute the metrics of `task` for every subgroup of each metadata column of `studies`.

    Returns:
        The subgroups by metadata name, and a note for each column that was skipped.
    """
    subgroups = {}
    notes = []
    for column in list_subgroup_columns(studies):
        name = column.removeprefix(SUBGROUP_PREFIX)
        labels = assign_subgroup_labels(studies[column])
        value_count = len(labels.categories.drop(MISSING_LABEL, errors="ignore"))
        if value_count > MAX_SUBGROUP_COUNT:
            notes.append(
                f"Metrics by {name} are omitted: it has {value_count:,} distinct values, and the "
                f"limit is {MAX_SUBGROUP_COUNT}"
            )
            continue
        subgroups[name] = [
            Subgroup(str(label), len(rows), compute_scores(task, rows, bootstrap_details=False))
            for label, rows in studies.groupby(labels, observed=True)
        ]
    return subgroups, notes


def assign_subgroup_labels(values: pd.Series) -> pd.Categorical:
    """Return the subgroup label of each text in `values`, with the categories in display order.

    Numbers with more than `MAX_SUBGROUP_COUNT` distinct values are binned at their quartiles.
    Empty and missing values get `MISSING_LABEL`, which is the last category.
    """
    labels = values.fillna("").replace("", MISSING_LABEL).to_numpy(object, copy=True)
    is_present = labels != MISSING_LABEL
    texts = labels[is_present].tolist()
    categories = sorted(set(texts))
    numbers = parse_numbers(texts)
    if not np.isnan(numbers).any():
        categories = list(dict.fromkeys(texts[index] for index in np.argsort(numbers)))
        has_codes = any(re.match(r"0\d", text) for text in categories)  # such as the site 007
        if len(np.unique(numbers)) > MAX_SUBGROUP_COUNT and not has_codes:
            bin_indices, categories = _bin_by_quartile(numbers)
            labels[is_present] = [categories[index] for index in bin_indices]
    return pd.Categorical(labels, [*categories, MISSING_LABEL]).remove_unused_categories()


def flatten_scores(subgroups: Mapping[str, Sequence[Subgroup]]) -> dict[str, Score]:
    """Return every score of `subgroups` by its key in `resamples.npz`."""
    return {
        get_resamples_prefix(column_index, subgroup_index) + name: score
        for column_index, column_subgroups in enumerate(subgroups.values())
        for subgroup_index, subgroup in enumerate(column_subgroups)
        for name, score in subgroup.scores.items()
    }


def _bin_by_quartile(numbers: FloatArray) -> tuple[list[int], list[str]]:
    """Return each number's bin index, and each bin's label. A bin includes its lower edge."""
    # Edges are observed values above the minimum, so that no bin is empty.
    second_smallest = np.unique(numbers)[1]
    edges = np.unique(np.quantile(numbers, QUARTILES, method="higher").clip(min=second_smallest))
    texts = [np.format_float_positional(edge, trim="-") for edge in edges]
    inner_labels = [f"{lower} to below {upper}" for lower, upper in pairwise(texts)]
    labels = [f"below {texts[0]}", *inner_labels, f"{texts[-1]} and above"]
    return np.digitize(numbers, edges).tolist(), labels
