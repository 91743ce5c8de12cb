"""Patient-level splits, cross-validation folds and subsets."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from echo_lightning.data.study import Split, Study
from echo_lightning.data.tables import Table

# The 5:1:1 splits of a block of similar patients. A shorter final block takes the first entries.
BLOCK_SPLITS: tuple[Split, ...] = ("train", "val", "test", "train", "train", "train", "train")
SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


class _StratificationKey(NamedTuple):
    """A sort key that makes similar patients adjacent."""

    lacks_wall_mask: bool  # stratified first, because a run may keep only studies with wall masks
    lacks_a4c_view: bool
    category: str
    ef: float


def parse_split(table: Table, column: str, row: int) -> Split | None:
    """Parse the split name in one cell. Report an unknown name and return None for it."""
    cell = table.get_column(column)[row]
    split = SPLIT_NAMES.get(cell.casefold())
    if split is None:
        table.report_problem(row, f"{column} is {cell!r}; it must be TRAIN, VAL or TEST")
    return split


def get_fold_split(fold: int, test_fold: int, fold_count: int) -> Split:
    """Return the split of `fold`: test for `test_fold`, val for the next fold, else train."""
    if fold == test_fold:
        return "test"
    if fold == (test_fold + 1) % fold_count:
        return "val"
    return "train"


def sample_patients(studies: list[Study], fraction: float, seed: int) -> set[str]:
    """Return the ids of a random `fraction` of the patients, and at least one.

    For a fixed `seed`, the sample of a smaller fraction is a subset of that of a larger one.
    """
    patients = sorted({study.patient for study in studies})
    permutation = np.random.default_rng(seed).permutation(len(patients))
    sample_size = max(int(fraction * len(patients) + 0.5), 1)
    return {patients[index] for index in permutation[:sample_size]}


def split_patients(studies: list[Study], seed: int) -> dict[str, Split]:
    """Split the patients 5:1:1 into train, val and test, stratified by their labels.

    Returns:
        The split of each patient, by patient id.
    """
    sort_keys = _compute_stratification_keys(studies)
    rng = np.random.default_rng(seed)
    patients = sorted(sort_keys)
    # The sort is stable, so shuffling first breaks ties at random.
    shuffled_patients = [patients[index] for index in rng.permutation(len(patients))]
    sorted_patients = sorted(shuffled_patients, key=sort_keys.__getitem__)
    splits: dict[str, Split] = {}
    for start in range(0, len(sorted_patients), len(BLOCK_SPLITS)):
        block = sorted_patients[start : start + len(BLOCK_SPLITS)]
        for index, split in zip(rng.permutation(len(block)), BLOCK_SPLITS, strict=False):
            splits[block[index]] = split
    return splits


def assign_cross_validation_splits(
    studies: list[Study], test_fold: int, fold_count: int
) -> list[Study]:
    """Assign the patients to stratified folds, and set each study's split from its fold.

    The assignment is deterministic: it depends on neither the run's seed nor the model.

    Args:
        studies: The studies of the entire dataset.
        test_fold: The zero-based index of the test fold. The next fold is the validation fold.
        fold_count: The number of folds.

    Returns:
        Copies of `studies` in the same order, with `split` replaced.
    """
    sort_keys = _compute_stratification_keys(studies)
    sorted_patients = sorted(sort_keys, key=lambda patient: (sort_keys[patient], patient))
    rng = np.random.default_rng(0)
    splits: dict[str, Split] = {}
    for start in range(0, len(sorted_patients), fold_count):
        block = sorted_patients[start : start + fold_count]
        for patient, fold in zip(block, rng.permutation(fold_count), strict=False):
            splits[patient] = get_fold_split(fold, test_fold, fold_count)
    return [replace(study, split=splits[study.patient]) for study in studies]


def _compute_stratification_keys(studies: list[Study]) -> dict[str, _StratificationKey]:
    """Return each patient's sort key: the minimum over the keys of the patient's studies.

    The minimum prefers a study with wall masks, and then one with a four-chamber view.
    """
    keys_by_patient = defaultdict(list)
    for study in studies:
        key = _StratificationKey(
            lacks_wall_mask=not study.has_label("wall"),
            lacks_a4c_view=not study.get_recordings("A4C"),
            category=study.category or "",
            ef=study.ef or 0.0,
        )
        keys_by_patient[study.patient].append(key)
    return {patient: min(keys) for patient, keys in keys_by_patient.items()}
