"""Creation of Lightning Trainers from a run's configuration."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar as LightningProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from echo_lightning import lightning_compat
from echo_lightning.errors import UserError, require
from echo_lightning.training.callbacks import (
    BestAndLastCheckpoint,
    EpochSummary,
    FastCudaKernels,
    FigureLogger,
    ProgressBar,
    ValidateLastEpoch,
)
from echo_lightning.training.callbacks.cuda_flags import disable_convolution_tf32
from echo_lightning.training.checkpoint import AtomicCheckpointIO
from echo_lightning.workflows.config import Config
from echo_lightning.workflows.run_directory import RunDirectory


def create_trainer(config: Config, **overrides: Any) -> Trainer:
    """Create the Trainer of `config`, with no loggers or callbacks except those in `overrides`."""
    defaults = {"logger": False, "callbacks": None, "enable_checkpointing": False}
    settings = config.build_section("trainer").as_dict() | defaults | overrides
    settings["plugins"] = [AtomicCheckpointIO(), *to_list(settings["plugins"])]
    try:
        trainer = Trainer(**settings)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"the --trainer settings are invalid on this machine: {error}") from error
    if settings["precision"] is None and trainer.strategy.root_device.type == "cuda":
        supports_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return create_trainer(
            config, **overrides, precision="bf16-mixed" if supports_bf16 else "16-mixed"
        )
    require(
        not lightning_compat.is_spawning_processes(trainer),
        "a --trainer.strategy that spawns or forks cannot run the post-fit stages; use ddp",
    )
    expected_world_size = trainer.num_nodes * trainer.num_devices
    require(  # or Lightning would assign studies to processes that do not exist
        trainer.world_size == expected_world_size,
        f"--trainer.devices and --trainer.num_nodes request {expected_world_size} processes, "
        f"but the job has {trainer.world_size}; set SLURM's --ntasks-per-node, "
        "with one task for each device",
    )
    lightning_compat.disable_signal_handlers(trainer)
    return trainer


def create_run_trainer(
    config: Config, run: RunDirectory, saves_checkpoints: bool = False
) -> Trainer:
    """Create the Trainer that logs to `run`, with the user's loggers and callbacks appended.

    Args:
        config: The parsed command line.
        run: The directory for `metrics.csv` and the checkpoints.
        saves_checkpoints: Whether to write `best.ckpt` and `last.ckpt`.
    """
    trainer_config = config.build_section("trainer")
    callbacks = [
        EpochSummary(),
        ValidateLastEpoch(),
        FastCudaKernels(trainer_config.benchmark),
        *to_list(trainer_config.callbacks),
    ]
    if trainer_config.enable_progress_bar is not False and not any(
        isinstance(callback, LightningProgressBar) for callback in callbacks
    ):
        callbacks.append(ProgressBar())
    if config.values.log_figures:
        callbacks.append(FigureLogger())
    is_fine_tuning = bool(
        config.values.init_from and not config.checkpoint and trainer_config.max_epochs != 0
    )
    if saves_checkpoints:
        callbacks.append(
            BestAndLastCheckpoint(run.checkpoint_directory, is_fine_tuning, resume_stages=True)
        )
    loggers = []
    if trainer_config.logger is not False:
        loggers = [_create_csv_logger(config, run), *to_list(trainer_config.logger)]
    return create_trainer(
        config,
        logger=loggers or False,
        callbacks=callbacks,
        enable_checkpointing=saves_checkpoints,
        num_sanity_val_steps=-1 if is_fine_tuning else trainer_config.num_sanity_val_steps,
    )


@contextmanager
def use_scoring_precision(config: Config, trainer: Trainer) -> Iterator[None]:
    """Switch `trainer` to float32, as `analyze` uses, unless `--trainer.precision` is set."""
    training_plugin = trainer.strategy.precision_plugin
    if config.values.trainer.precision is None:
        trainer.strategy.precision_plugin = Precision()
    try:
        with disable_convolution_tf32():
            yield
    finally:
        trainer.strategy.precision_plugin = training_plugin


def to_list(value: Any) -> list[Any]:
    """Convert a Trainer argument to a list. None and True, which select defaults, give `[]`."""
    if value in (None, True):
        return []
    return list(value) if isinstance(value, list) else [value]


def _create_csv_logger(config: Config, run: RunDirectory) -> CSVLogger:
    """Create a CSVLogger, which overwrites its file, and relog a resumed run's finished epochs."""
    logged_metrics = run.read_logged_metrics()
    logger = CSVLogger(run.path, name="", version="", flush_logs_every_n_steps=1)
    last_epoch = config.checkpoint["epoch"] if config.checkpoint else -1
    for _, row in logged_metrics[logged_metrics["epoch"] <= last_epoch].iterrows():
        logger.experiment.log_metrics(
            {**row.dropna(), "epoch": int(row["epoch"])}, int(row["step"])
        )
    logger.save()
    return logger
