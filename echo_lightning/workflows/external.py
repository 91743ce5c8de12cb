"""Detection and labeling of external validation: scoring on a dataset not used in training."""

from dataclasses import replace
from typing import Any

from echo_lightning.data import leakage
from echo_lightning.data.datasets.manifest import Manifest
from echo_lightning.data.findings import Findings
from echo_lightning.data.fingerprints import hash_file_format_1
from echo_lightning.data.module import EchoDataModule
from echo_lightning.training.metadata import TrainingMetadata
from echo_lightning.workflows.artifacts import EvaluationResult


def is_different_dataset(trained_on: dict[str, Any], data: EchoDataModule) -> bool:
    """Return whether `data` differs from the `trained_on` identity in name, or in being real."""
    return (trained_on["dataset"], trained_on["synthetic"]) != (data.name, data.synthetic)


def is_external(metadata: TrainingMetadata, data: EchoDataModule) -> bool:
    """Return whether `data` is a dataset that the model of `metadata` was not trained on.

    The name does not identify a manifest, and a fine-tuned model records only the name of its
    last dataset. In those cases, file hashes decide: no split of `data` may contain a file that
    the model was trained or validated on.
    """
    is_manifest = data.name == Manifest.name
    if not is_different_dataset(metadata.trained_on, data):
        has_hashes = bool(metadata.fingerprints or metadata.seen)  # phantoms have none
        return is_manifest and has_hashes and not _contains_training_file(metadata, data)
    if is_manifest or metadata.trained_on["dataset"] == Manifest.name or metadata.fine_tuned:
        return not _contains_training_file(metadata, data)
    return True


def add_training_provenance(
    result: EvaluationResult, metadata: TrainingMetadata, data: EchoDataModule
) -> EvaluationResult:
    """Return `result` with the model's training dataset, and whether `data` is external to it.

    Published metrics are for training and testing on one dataset, so they are otherwise removed.
    """
    training_dataset = _describe_dataset(metadata.trained_on)
    if metadata.fine_tuned:
        training_dataset += " (fine-tuned)"
    facts = result.facts | {"Trained on": training_dataset, "Validation": "internal"}
    if is_different_dataset(metadata.trained_on, data):
        result = replace(result, published={})
    if not is_external(metadata, data):
        return replace(result, facts=facts)

    scored_dataset = _describe_dataset(data.identity)
    if not is_different_dataset(metadata.trained_on, data):
        scored_dataset = "a manifest that contains none of its training or validation files"
    note = f"External validation: trained on {training_dataset}, scored on {scored_dataset}"
    return replace(result, facts=facts | {"Validation": "external"}, notes=[note, *result.notes])


def _describe_dataset(identity: dict[str, Any]) -> str:
    return f"{identity['dataset']} phantoms" if identity["synthetic"] else identity["dataset"]


def _contains_training_file(metadata: TrainingMetadata, data: EchoDataModule) -> bool:
    """Return whether any split of `data` has a training or validation file of the model."""
    hashes = set().union(*metadata.fingerprints.values())
    format_1_hashes = set().union(*metadata.seen.values())
    if data.synthetic or not (hashes or format_1_hashes):
        return False
    for study in data.load_studies(Findings()):
        if any(fingerprint.content in hashes for fingerprint in leakage.list_fingerprints(study)):
            return True
        paths = (recording.source_paths[0] for recording in study.recordings if format_1_hashes)
        if any(path.is_file() and hash_file_format_1(path) in format_1_hashes for path in paths):
            return True
    return False
