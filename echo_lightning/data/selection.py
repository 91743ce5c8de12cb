"""Selection of the studies that a model trains on, is evaluated on or predicts."""

from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from echo_lightning.data import (
    label_ablation,
    landmarks,
    leakage,
    pseudo_labels,
    sector_crop,
    validation,
)
from echo_lightning.data.disk_cache import DiskCache
from echo_lightning.data.filters import RecordingFilter
from echo_lightning.data.findings import Findings
from echo_lightning.data.image_statistics import ImageStatistics
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import STRUCTURES, Split, Study
from echo_lightning.errors import require


class Mode(Enum):
    """The purpose of a selection."""

    TRAIN = auto()  # train, and possibly evaluate afterwards
    EVALUATE = auto()  # score a trained model against labels
    PREDICT = auto()  # apply a trained model, without labels
    PROPOSE = auto()  # predict masks for the unlabelled training studies, for review

    @property
    def requires_labels(self) -> bool:
        return self in (Mode.TRAIN, Mode.EVALUATE)


@dataclass(frozen=True)
class DataRequirements:
    """Everything that a DataModule reads from a model.

    Attributes:
        inputs: The views, frame size, frame sampling and labels.
        is_trained: Whether the model has training metadata, and so can reject data leakage.
        reference_statistics: Statistics of its training files. Screen captures are cropped to
            match them.
        format_1_hashes: Hashes of the files that a format-1 checkpoint was trained on.
        caches_features: Whether it needs no pixels while fitting on unaugmented clips.
        filter_training_studies: Returns the subset of the training studies to train on.
    """

    inputs: Inputs
    is_trained: bool = False
    reference_statistics: ImageStatistics | None = None
    format_1_hashes: frozenset[int] = frozenset()
    caches_features: bool = False
    filter_training_studies: Callable[[list[Study]], list[Study]] | None = None


@dataclass(frozen=True)
class SelectionOptions:
    """The DataModule settings that `select_studies` applies; `EchoDataModule` describes them.

    Attributes:
        splits: The splits to select.
        source: The dataset's name and location, for error messages.
        identity: The `EchoDataModule.identity` that reviewed masks must have come from.
    """

    splits: Collection[Split]
    source: str
    identity: dict[str, Any]
    only: RecordingFilter = field(default_factory=RecordingFilter)
    labelled_fraction: float = 1.0
    label_seed: int = 0
    accepted: tuple[str, ...] = ()
    shuffle_labels: bool = False
    reference_statistics: ImageStatistics | None = None
    disk_cache: DiskCache | None = None


@dataclass(frozen=True)
class Selection:
    """Validated studies.

    Attributes:
        studies: The studies of each selected split.
        unlabeled_studies: Training studies that lack the model's labels. They are not in `studies`.
        notes: Messages for the user, such as the number of excluded studies.
    """

    studies: dict[Split, list[Study]]
    unlabeled_studies: list[Study]
    notes: list[str]


def select_studies(
    studies: list[Study],
    inputs: Inputs,
    options: SelectionOptions,
    mode: Mode,
    table_findings: Findings | None = None,
) -> Selection:
    """Filter, validate and group a dataset's studies, without modifying any argument.

    Args:
        studies: All studies of the dataset, with their splits.
        inputs: The model's views, frame sampling and labels.
        options: The splits to select, and the user's filters.
        mode: The purpose of the selection.
        table_findings: Problems and notes from reading the dataset's tables.

    Raises:
        UserError: With every problem found in the tables and the files.
    """
    findings = deepcopy(table_findings) or Findings()
    if studies or not findings.problems:
        studies = _filter_and_validate(studies, inputs, options, mode, findings)
    if "landmarks" in inputs.labels and not findings.problems:
        studies = landmarks.prepare_calipers(studies, findings)
    if "train" in options.splits and options.accepted and not findings.problems:
        for review_path in options.accepted:
            studies = pseudo_labels.attach_accepted_masks(
                Path(review_path), studies, options.identity, findings
            )
        if mode is not Mode.PROPOSE:
            studies = options.only.filter_by_labels(studies, findings)
    findings.raise_problems(options.source)

    by_split = {
        split: [study for study in studies if study.split == split] for split in options.splits
    }
    unlabeled = []
    if "train" in by_split and mode is not Mode.PREDICT:
        training = by_split["train"]
        unlabeled = [study for study in training if not inputs.is_labeled(study)]
        by_split["train"] = list(filter(inputs.is_labeled, training))
    if mode is Mode.PROPOSE:
        require(
            unlabeled and STRUCTURES.keys() & inputs.labels,
            "--data.predict_split unlabelled needs a model that learns from masks, and "
            "training studies that have none",
        )
    if options.shuffle_labels and "train" in by_split:
        spatial_labels = {*STRUCTURES, "landmarks"}.intersection(inputs.labels)
        require(not spatial_labels, "--data.shuffle_labels cannot shuffle masks or landmarks")
        by_split["train"] = label_ablation.permute_labels(by_split["train"])
        findings.notes.append("The training labels were shuffled, as a control")
    return Selection(by_split, unlabeled, findings.notes)


def _filter_and_validate(
    studies: list[Study], inputs: Inputs, options: SelectionOptions, mode: Mode, findings: Findings
) -> list[Study]:
    """Apply the filters, read the headers, check for leakage and crop screen captures."""
    reference = options.reference_statistics
    may_crop = mode is not Mode.PROPOSE or (reference is not None and reference.is_inherited)
    # Decided on all splits, so that the result does not depend on which ones are selected.
    crops_screens = may_crop and sector_crop.should_crop_to_sectors(studies, inputs, reference)
    studies = [study for study in studies if study.split in options.splits]
    may_gain_masks = mode is Mode.PROPOSE or bool(options.accepted)
    studies = options.only.filter_by_labels(studies, findings, "train" if may_gain_masks else None)
    studies = validation.select_usable_studies(
        studies, inputs, options.splits, mode.requires_labels, findings
    )
    if mode is not Mode.PREDICT:
        studies = label_ablation.hide_labels(
            studies, inputs, options.labelled_fraction, options.label_seed, findings
        )
    studies = options.only.filter_by_headers(validation.inspect_files(studies, findings), findings)
    findings.problems += leakage.find_leaks(studies)
    if crops_screens and not findings.problems:
        studies = sector_crop.crop_to_sectors(
            studies,
            reference,
            findings,
            inputs.frame_sampler.evaluates_pixel_labels,
            options.disk_cache,
        )
    return studies
