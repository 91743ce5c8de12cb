"""A run's record of its studies, so that `resume` can reject data that has changed."""

import hashlib
import io
import json
import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from echo_lightning.data import leakage
from echo_lightning.data.findings import Findings
from echo_lightning.data.fingerprints import get_fingerprint
from echo_lightning.data.masks import MaskFile
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import Study
from echo_lightning.errors import require
from echo_lightning.evaluation import prediction_rows
from echo_lightning.training import checkpoint, distributed
from echo_lightning.training.module import EchoModule
from echo_lightning.workflows.run_directory import RunDirectory

SPLIT_FILE = "split.csv"
HASH_FILE = "study_hashes.json"


def record_or_verify_studies(
    run: RunDirectory,
    data: EchoDataModule,
    model: EchoModule,
    resume_checkpoint: dict[str, Any] | None,
) -> None:
    """Write the run's split and study hashes, or compare `data` with the stored ones.

    Args:
        run: The directory of the run, or of one fold.
        data: The prepared studies.
        model: The model, after `prepare_fit` on `data`.
        resume_checkpoint: The checkpoint that the run resumes from, if any.
    """
    groups = [*data.studies.items(), ("unlabelled", data.unlabeled_studies)]
    splits = [(study.id, study.patient, split) for split, studies in groups for study in studies]
    buffer = io.StringIO()
    prediction_rows.write_csv(pd.DataFrame(splits, columns=["id", "patient", "split"]), buffer)
    hashes = {study.id: _hash_study(study) for _, studies in groups for study in studies}

    if not distributed.broadcast_object((run.path / SPLIT_FILE).exists()):
        run.write_text(HASH_FILE, json.dumps(hashes))
        run.write_text(SPLIT_FILE, buffer.getvalue())
        return
    findings = Findings()
    _compare_splits((run.path / SPLIT_FILE).read_text("utf-8"), buffer.getvalue(), findings)
    if (run.path / HASH_FILE).exists():
        stored_hashes = json.loads((run.path / HASH_FILE).read_text())
        for part in ("labels", "files"):
            changed_ids = [
                study_id
                for study_id, study_hashes in hashes.items()
                if study_hashes[part] != stored_hashes.get(study_id, study_hashes)[part]
            ]
            findings.add_note(changed_ids, f"studies with other {part}")
    elif resume_checkpoint:  # format 1 recorded only the means of the training labels
        stored_baseline = resume_checkpoint[checkpoint.METADATA_KEY]["baseline"]
        changed_labels = list(_find_changed_means(stored_baseline, model.metadata.baseline))
        findings.add_note(changed_labels, "labels with another mean")
    require(
        not findings.notes,
        f"the data has changed since the run began: {'; '.join(findings.notes)}. Restore it, or "
        "start a new run with --init-from",
    )


def _compare_splits(stored_csv: str, current_csv: str, findings: Findings) -> None:
    """Add notes on the studies that differ between two versions of `split.csv`."""
    stored, current = (
        pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False).set_index("id")["split"]
        for text in (stored_csv, current_csv)
    )
    findings.add_note(stored.index.difference(current.index).tolist(), "removed studies")
    findings.add_note(current.index.difference(stored.index).tolist(), "added studies")
    common_ids = stored.index.intersection(current.index)
    moved_ids = common_ids[stored[common_ids] != current[common_ids]]
    findings.add_note(moved_ids.tolist(), "studies in another split")


def _find_changed_means(stored: dict[str, Any], current: dict[str, Any]) -> Iterator[str]:
    """Yield the names of the scalar entries that differ between two baselines."""
    for name, value in stored.items():
        is_mean = isinstance(value, float) and math.isfinite(value)
        if is_mean and not math.isclose(value, current.get(name, value)):
            yield name


def _hash_study(study: Study) -> dict[str, str]:
    """Hash the study's labels and file contents, but no path, so that the dataset may move."""
    labels: list[Any] = [study.ef, study.ef_method, study.category, study.infarcted, study.severity]
    for recording in study.recordings:
        labels += [recording.view, recording.ed, recording.es, recording.cycle, recording.spacing]
        for frame, endpoints in recording.calipers.items():
            labels.append((frame, endpoints.round(3).tolist()))
        for frame, mask in recording.masks.items():
            if isinstance(mask, MaskFile):
                labels.append((frame, mask.index, mask.label, get_fingerprint(mask.path).content))
            else:
                labels.append((frame, mask.points.round(3).tolist()))
    files = [fingerprint.content for fingerprint in leakage.list_fingerprints(study)]
    return {
        name: hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:14]
        for name, values in (("labels", labels), ("files", files))
    }
