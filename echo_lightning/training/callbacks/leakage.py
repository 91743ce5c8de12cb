"""Rejection of evaluation data that a model has been trained or validated on."""

import hmac
import secrets
from typing import Any

from lightning.pytorch import Callback, Trainer

from echo_lightning.data import leakage
from echo_lightning.data.fingerprints import hash_file_format_1
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import Split, Study
from echo_lightning.errors import require
from echo_lightning.training.metadata import TrainingMetadata

EARLIER_SPLITS: dict[Split, tuple[Split, ...]] = {"val": ("train",), "test": ("train", "val")}


class DataLeakageCheck(Callback):
    """Record the files of each fit, and reject validating or testing on an earlier split's files.

    The hooks run after Lightning has restored `ckpt_path`, whose metadata lists its files.
    """

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        check_data_leakage(pl_module.metadata, pl_module.data, "val")
        record_training_files(pl_module.metadata, pl_module.data)

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "validate":
            check_data_leakage(pl_module.metadata, pl_module.data, "val")

    def on_test_start(self, trainer: Trainer, pl_module: Any) -> None:
        check_data_leakage(pl_module.metadata, pl_module.data, "test")


def check_data_leakage(metadata: TrainingMetadata, data: EchoDataModule, split: Split) -> None:
    """Reject studies of `split` whose file or DICOM patient was in one of the earlier splits.

    File content is compared, so renaming a file or editing a table does not hide it.

    Args:
        metadata: The model's record of its training and validation files.
        data: The prepared studies. Phantoms are not checked.
        split: The split that is about to be scored.
    """
    if data.synthetic or split not in EARLIER_SPLITS:
        return
    earlier_splits = EARLIER_SPLITS[split]
    hashes = {value for name in earlier_splits for value in metadata.fingerprints.get(name, ())}
    format_1_hashes = {value for name in earlier_splits for value in metadata.seen.get(name, ())}
    leaked_ids = sorted(
        study.id
        for study in data.studies.get(split, ())
        if _is_known_study(study, hashes, format_1_hashes, metadata.salt)
    )
    require(
        not leaked_ids,
        f"the model has already seen {len(leaked_ids):,} of these {split} studies or their "
        f"patients, such as {', '.join(leaked_ids[:3])}; keep the split of its own run, or "
        "leave them out with --data.exclude",
    )


def record_training_files(metadata: TrainingMetadata, data: EchoDataModule) -> None:
    """Add the hashes of the real training and validation files in `data` to `metadata`."""
    if data.synthetic:
        return
    metadata.salt = metadata.salt or secrets.token_hex(16)
    # Index the splits together: a small split alone cannot show that a PatientID is a placeholder.
    studies = [*data.studies["train"], *data.unlabeled_studies, *data.studies["val"]]
    validation_studies = set(data.studies["val"])  # a user's loader can override `study.split`
    hashes = {split: set(metadata.fingerprints.get(split, ())) for split in ("train", "val")}
    for key, matching_studies in leakage.index_studies(studies).items():
        for study in matching_studies:
            split = "val" if study in validation_studies else "train"
            hashes[split].add(_hash_key(key, metadata.salt))
    metadata.fingerprints = {split: sorted(values) for split, values in hashes.items()}


def _is_known_study(study: Study, hashes: set[int], format_1_hashes: set[int], salt: str) -> bool:
    keys = (key for fingerprint in leakage.list_fingerprints(study) for key in fingerprint if key)
    if any(_hash_key(key, salt) in hashes for key in keys):
        return True
    paths = (recording.source_paths[0] for recording in study.recordings if format_1_hashes)
    return any(hash_file_format_1(path) in format_1_hashes for path in paths)


def _hash_key(key: leakage.FingerprintKey, salt: str) -> int:
    """Return a content hash as it is, and a patient digest salted."""
    if isinstance(key, int):
        return key
    return int.from_bytes(hmac.digest(salt.encode(), key, "sha256")[:7])
