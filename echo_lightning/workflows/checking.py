"""The `check` workflow: decode a dataset, then print its statistics and problems."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from echo_lightning.console import print_rank_zero
from echo_lightning.data import datasets, leakage, sector_crop, validation
from echo_lightning.data.findings import Findings
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import SPLITS, Study

LABELS = ("ef", "category", "severity", "infarcted", "cavity", "wall", "landmarks")
# A model that trains on one of these labels requires it for every study.
REQUIRED_LABELS = ("ef", "category")


def check(dataset: str, directory: str | Path) -> list[Study]:
    """Validate every table and frame of a dataset, and print its counts and value ranges.

    Args:
        dataset: The dataset's name, as for `--data`.
        directory: The dataset's root, as for `--data.root`.

    Returns:
        The studies, with their file headers attached.

    Raises:
        UserError: With every problem found.
    """
    dataset_class = datasets.get_dataset_class(dataset)
    findings = Findings()
    data = dataset_class(root=str(directory), fold=0 if dataset_class.folds else None)
    studies = data.load_studies(findings)
    if studies:
        studies = _validate_studies(studies, findings)
    elif not findings.problems:
        findings.problems.append("the dataset lists no study")

    synthetic_suffix = " phantoms (synthetic)" if data.synthetic else ""
    print_rank_zero(f"{data.name}{synthetic_suffix} in {data.directory}")
    if studies:
        for heading, text in _summarize_studies(studies):
            print_rank_zero(f"  {heading:<14}{text}")
    for note in findings.notes:
        print_rank_zero(f"  {note}")
    findings.raise_problems(f"{data.name} in {data.directory}")
    print_rank_zero("No problems.")
    return studies


def _validate_studies(studies: list[Study], findings: Findings) -> list[Study]:
    """Add label, file and leakage problems to `findings`, and return the inspected studies."""
    views = dict.fromkeys(recording.view for study in studies for recording in study.recordings)
    labels = tuple(
        label for label in REQUIRED_LABELS if any(study.has_label(label) for study in studies)
    )
    inputs = Inputs(tuple(views), 1, 1, labels=labels, accepts_mask_only=True)
    validation.select_usable_studies(studies, inputs, SPLITS, True, findings)
    studies = validation.inspect_files(studies, findings, decode=True)
    findings.problems += leakage.find_leaks(studies)
    if not findings.problems:
        sector_crop.crop_to_sectors(studies, None, findings)
    return studies


def _summarize_studies(studies: Sequence[Study]) -> Iterator[tuple[str, str]]:
    """Yield the heading and the text of each line of the summary."""
    recordings = [recording for study in studies for recording in study.recordings]
    headers = [recording.header for recording in recordings]
    split_counts = Counter(study.split or "in no split" for study in studies)
    yield "Studies", f"{len(studies):,}: {_format_counts(split_counts)}"
    yield "Patients", f"{len({study.patient for study in studies}):,}"
    yield "Recordings", _format_counts(Counter(recording.view for recording in recordings))

    values_by_heading = {
        "Frames": [header.frame_count for header in headers],
        "Width": [header.width for header in headers],
        "Height": [header.height for header in headers],
        "Frame rate": [header.fps for header in headers if header.fps],
        "mm per pixel": [value for header in headers for value in header.spacing or ()],
        "EF": [study.ef for study in studies if study.ef is not None],
    }
    for heading, values in values_by_heading.items():
        if values:
            minimum, median, maximum = np.quantile(np.array(values, float), [0, 0.5, 1])
            yield heading, f"{minimum:.4g} to {maximum:.4g}, median {median:.4g}"

    for label in ("category", "severity", "source"):
        counts = Counter(getattr(study, label) for study in studies if study.has_label(label))
        if counts:
            text = ", ".join(f"{value}: {counts[value]:,}" for value in sorted(counts))
            yield label.title(), text
    label_counts = Counter(label for label in LABELS for study in studies if study.has_label(label))
    yield "Labels", _format_counts(label_counts) or "none"


def _format_counts(counts: Counter) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())
