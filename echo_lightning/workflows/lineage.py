"""Checks that another run's checkpoint is used with compatible data."""

from dataclasses import replace
from typing import Any

from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.selection import DataRequirements
from echo_lightning.errors import require
from echo_lightning.training import checkpoint
from echo_lightning.training.metadata import TrainingMetadata
from echo_lightning.training.module import EchoModule
from echo_lightning.training.restoration import initialize_from_checkpoint


def require_same_data(content: dict[str, Any], data: EchoDataModule, action: str) -> None:
    """Reject `data` unless its identity is the one in the checkpoint's `trained_on` entry."""
    for name, value in content[checkpoint.METADATA_KEY]["trained_on"].items():
        flag = {"dataset": "--data", "synthetic": "synthetic data"}.get(name, f"--data.{name}")
        require(
            data.identity[name] == value,
            f"{action} needs the data that the checkpoint was trained on ({flag}: {value}), got "
            f"{data.identity[name]}; use that run's config.yaml",
        )


def inherit_framing(requirements: DataRequirements, content: dict[str, Any]) -> DataRequirements:
    """Return requirements that crop a segmentation model's data like the checkpoint `content`."""
    is_segmentation = requirements.inputs.frame_sampler.is_segmentation
    if not is_segmentation or checkpoint.METADATA_KEY not in content:
        return requirements
    statistics = TrainingMetadata.from_state_dict(content[checkpoint.METADATA_KEY]).appearance
    if statistics is None:
        return requirements
    return replace(requirements, reference_statistics=replace(statistics, is_inherited=True))


def apply_init_from(
    model: EchoModule,
    data: EchoDataModule,
    content: dict[str, Any],
    source: str,
    max_epochs: int | None,
) -> None:
    """Load the weights of `--init-from`, and validate `data` against their training data.

    Args:
        model: A new model, which receives the weights.
        data: The prepared training data.
        content: A checkpoint, or a bare state dict.
        source: The file's path, for error messages.
        max_epochs: With 0, only the post-fit stages run, on the checkpoint's training data.
    """
    freeze_weights = max_epochs == 0 and checkpoint.METADATA_KEY in content
    if freeze_weights:
        require_same_data(content, data, "--init-from with no epochs")
    initialize_from_checkpoint(model, content, source, freeze_weights)
    require_same_split(content, data, source)
    if epoch_count := model.hparams.get("pretrain_epochs"):
        data.notes.append(f"--init-from replaces the {epoch_count} epochs of pretraining")


def require_same_split(content: dict[str, Any], data: EchoDataModule, source: str) -> None:
    """Reject a checkpoint from another fold of the same real dataset, which would leak."""
    if checkpoint.METADATA_KEY not in content:
        return
    stored = content[checkpoint.METADATA_KEY]["trained_on"]
    current = data.identity
    # Any two manifests have the same name. The leakage check compares their files instead.
    has_fingerprints = content[checkpoint.METADATA_KEY].get("fingerprints")
    if data.name == "manifest" and has_fingerprints and not stored["folds"]:
        return
    if stored["dataset"] == current["dataset"] and not (stored["synthetic"] or data.synthetic):
        require(
            (stored["folds"], stored["fold"]) == (current["folds"], current["fold"]),
            f"{source} was trained on another split of {data.name}, so it may have seen these "
            f"test patients; use --data.folds {stored['folds'] or 'null'} and --data.fold "
            f"{'null' if stored['fold'] is None else stored['fold']}",
        )
