"""The fit of one model in a run directory, new or resumed."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback

from echo_lightning.console import print_rank_zero
from echo_lightning.data.module import EchoDataModule
from echo_lightning.training import checkpoint, distributed
from echo_lightning.training.metadata import TrainingMetadata
from echo_lightning.training.module import EchoModule
from echo_lightning.workflows import artifacts
from echo_lightning.workflows.config import Config
from echo_lightning.workflows.run_directory import RunDirectory, describe_hardware
from echo_lightning.workflows.trainer import create_run_trainer


def fit_model(
    config: Config, run: RunDirectory, model: EchoModule, data: EchoDataModule
) -> Trainer:
    """Fit `model`, leaving its best weights in it and in `best.ckpt`, and return the Trainer."""
    trainer = create_run_trainer(config, run, saves_checkpoints=True)
    device = describe_hardware(trainer.strategy.root_device, trainer.world_size)
    print_rank_zero(f"Model: {artifacts.describe_model(model)}, on {device} in {trainer.precision}")

    def write_tables(*_: Any) -> None:
        for name, table in model.tables.items():
            artifacts.write_table(run, name, table)

    # A resumed run does not repeat `before_fit`, so its tables must not wait for the end.
    trainer.callbacks.append(LambdaCallback(on_train_start=write_tables))  # type: ignore[attr-defined]
    trainer.fit(model, datamodule=data, ckpt_path=config.values.ckpt_path, weights_only=True)
    write_tables()
    return trainer


def copy_resume_checkpoints(config: Config, run: RunDirectory, model: EchoModule) -> Config:
    """Copy `--ckpt_path` into the new `run` as `last.ckpt`, with its `best.ckpt` if compatible.

    Returns:
        `config` with `ckpt_path` set to the copy, or unchanged if it has no checkpoint.
    """
    last = config.checkpoint
    if last and distributed.is_global_zero():
        last.get("resume", {}).update(stopped=False)  # more epochs were requested
        checkpoint.write_checkpoint(last, run.last_checkpoint_path)
        last_path = Path(config.values.ckpt_path).expanduser()
        best_path = last_path.with_name(run.best_checkpoint_path.name)
        best = checkpoint.read_checkpoint(best_path) if best_path.exists() else {}
        has_same_settings = best.get("hyper_parameters") == last["hyper_parameters"]
        if has_same_settings and _has_same_files(best, last, model):
            checkpoint.write_checkpoint(best, run.best_checkpoint_path)
    distributed.barrier()
    return config.attach_checkpoint(run.last_checkpoint_path) if last else config


def _has_same_files(best: dict[str, Any], last: dict[str, Any], model: EchoModule) -> bool:
    """Return whether checkpoint `best` was trained and validated on the same files as `model`."""
    best_metadata = TrainingMetadata.from_state_dict(best[checkpoint.METADATA_KEY])
    last_metadata = TrainingMetadata.from_state_dict(last[checkpoint.METADATA_KEY])
    # Format 1 has no fingerprints.
    expected = model.metadata.fingerprints if last_metadata.fingerprints else {}
    return best_metadata.fingerprints == expected and best_metadata.seen == model.metadata.seen
