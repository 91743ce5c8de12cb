"""Loading of pseudo-labels: masks that a model predicted and a reviewer accepted for training."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from echo_lightning import media
from echo_lightning.data.findings import Findings
from echo_lightning.data.study import STRUCTURES, MaskFile, Recording, Study
from echo_lightning.data.tables import Table
from echo_lightning.errors import require

REVIEW_TABLE_NAME = "review.csv"  # one row per study, with an `accept` column for the reviewer
REVIEW_METADATA_NAME = "review.json"  # the masks' structure, and their model's training data
ACCEPT_VALUES = ("yes", "y", "x", "1", "true", "ok", "accept", "accepted", "✓", "✔")
MAX_ESCAPED_ID_LENGTH = 230  # a longer id is hashed, since a file name has at most 255 bytes
REJECT_VALUES = ("no", "n", "0", "false", "reject", "rejected", "")


def get_file_stem(study: Study, recording: Recording) -> str:
    """Return the prefix of a recording's output file names: `<escaped study id>_<view>`.

    If the study has several recordings of the view, `-1`, `-2` and so on are appended.
    """
    escaped_id = quote(study.id, safe=" ")
    if len(escaped_id) > MAX_ESCAPED_ID_LENGTH:
        escaped_id = hashlib.sha256(escaped_id.encode()).hexdigest()
    file_stem = f"{escaped_id}_{recording.view}"
    view_files = [candidate.files for candidate in study.get_recordings(recording.view)]
    if len(view_files) > 1:
        file_stem += f"-{view_files.index(recording.files) + 1}"
    return file_stem


def get_relative_mask_path(study: Study, recording: Recording, frame_index: int) -> str:
    """Return the path of a frame's predicted mask, relative to the run directory."""
    suffix = recording.get_phase(frame_index) or f"frame{recording.first_frame + frame_index}"
    return f"masks/{get_file_stem(study, recording)}_{suffix}.png"


def attach_accepted_masks(
    review_path: Path, studies: list[Study], data_identity: dict[str, Any], findings: Findings
) -> list[Study]:
    """Attach accepted pseudo-label masks to the training studies that have no masks.

    A pseudo-label is never used for evaluation, and never replaces an existing mask.

    Args:
        review_path: A completed `review.csv`, in the run directory that `predict` wrote.
        studies: The studies of every split, with their headers read.
        data_identity: The current DataModule's dataset and cross-validation settings.
        findings: Receives a problem for each invalid row and each study whose masks are missing.

    Returns:
        The studies in their original order.

    Raises:
        UserError: If a review file is missing, a mask is corrupt, or the masks' model was trained
            on a different fold of this dataset.
    """
    review_path = review_path.expanduser()
    run_directory = review_path.parent
    metadata = _read_metadata(review_path)
    _require_same_fold(review_path, metadata["trained_on"], data_identity)
    structure = metadata["structure"]

    training_studies = {}
    for study in studies:
        if study.split == "train":
            training_studies[study.id] = study
            # The CSV writer prefixes an apostrophe to an id that resembles a spreadsheet formula.
            training_studies[f"'{study.id}"] = study

    updated_studies = {}
    for study_id in _read_accepted_ids(review_path, findings):
        if study_id not in training_studies:
            findings.problems.append(
                f"{review_path}: {study_id} is not a training study of this run; use the --data "
                "settings that its masks were proposed with"
            )
            continue
        study = training_studies[study_id]
        if study.has_label(structure):
            continue
        recordings = tuple(
            _attach_masks(run_directory, study, recording, structure)
            for recording in study.recordings
        )
        updated_studies[study.id] = replace(study, recordings=recordings)
        if not updated_studies[study.id].has_label(structure):
            findings.problems.append(f"{run_directory / 'masks'} has no mask of {study_id}")
    findings.add_note(
        list(updated_studies), "Training studies with model-labelled masks, accepted on review"
    )
    return [updated_studies.get(study.id, study) for study in studies]


def _read_metadata(review_path: Path) -> dict[str, Any]:
    """Read the `review.json` next to `review_path`, after checking that both files exist."""
    require(review_path.is_file(), f"--data.accepted {review_path}: the file is missing")
    metadata_path = review_path.with_name(REVIEW_METADATA_NAME)
    require(
        metadata_path.is_file(),
        f"{review_path} must stay in the directory that `predict` wrote it to: "
        f"{metadata_path.name} is missing",
    )
    return json.loads(metadata_path.read_text(encoding="utf-8"))


def _require_same_fold(
    review_path: Path, model_identity: dict[str, Any], data_identity: dict[str, Any]
) -> None:
    """Reject masks from a model trained on another fold, which could leak this run's test set."""
    if all(model_identity[key] == data_identity[key] for key in ("dataset", "synthetic")):
        require(
            all(model_identity[key] == data_identity[key] for key in ("folds", "fold")),
            f"{review_path}: the model that proposed these masks may have learned from this run's "
            f"test patients; keep its --data.folds {model_identity['folds']} and "
            f"--data.fold {model_identity['fold']}",
        )


def _read_accepted_ids(review_path: Path, findings: Findings) -> list[str]:
    """Return the accepted study ids, and report invalid or conflicting rows to `findings`."""
    table = Table(review_path, ["id", "accept"], findings)
    decisions: dict[str, bool] = {}
    rows = zip(table.get_column("id"), table.get_column("accept"), strict=True)
    for row_index, (study_id, text) in enumerate(rows):
        is_accepted = text.casefold() in ACCEPT_VALUES
        if not is_accepted and text.casefold() not in REJECT_VALUES:
            table.report_problem(row_index, f"accept is {text!r}; it must be yes, no or empty")
        elif decisions.setdefault(study_id, is_accepted) != is_accepted:
            table.report_problem(
                row_index, f"{study_id} is both accepted and rejected; keep one row"
            )
    accepted_ids = [study_id for study_id, is_accepted in decisions.items() if is_accepted]
    if not accepted_ids:
        findings.problems.append(f"{review_path} accepts no study; write yes in its accept column")
    return accepted_ids


def _attach_masks(
    run_directory: Path, study: Study, recording: Recording, structure: str
) -> Recording:
    """Return the recording with the predicted masks of `structure` that `run_directory` has."""
    masks = {}
    for frame_index in range(recording.header.frame_count):
        path = run_directory / get_relative_mask_path(study, recording, frame_index)
        if path.exists():
            media.read_header(path)  # rejects a corrupt file before training starts
            masks[frame_index] = MaskFile(path, label=STRUCTURES[structure], is_stretched=True)
    return replace(recording, masks=masks)
