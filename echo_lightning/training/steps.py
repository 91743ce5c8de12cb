"""Helpers of `EchoModule`: Trainer validation, prediction rows and passes over studies."""

import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import Tensor

from echo_lightning import lightning_compat
from echo_lightning.console import track_progress
from echo_lightning.data.batch import Batch
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import Study
from echo_lightning.errors import require
from echo_lightning.evaluation import conformal
from echo_lightning.training.callbacks import TrainingStages

if TYPE_CHECKING:
    from echo_lightning.training.module import EchoModule


def validate_trainer(model: "EchoModule", stage: str) -> None:
    """Reject a Trainer configuration under which `model` would give wrong results in `stage`."""
    trainer = model.trainer
    name = type(model).__name__
    require(
        not model.requires_float32_inputs
        or trainer.precision == "32-true"
        or "mixed" in trainer.precision,
        f"{name} does not run in --trainer.precision {trainer.precision}; use 32 or bf16-mixed",
    )
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    require(
        any(isinstance(callback, TrainingStages) for callback in callbacks),
        f"{name}.configure_callbacks must include super().configure_callbacks(), which runs the "
        "stages, the metrics and the leakage check",
    )
    require(
        stage != "fit" or not lightning_compat.is_spawning_processes(trainer),
        "a strategy that spawns or forks would lose the training metadata; use ddp",
    )


def ignore_transfer_hook_warning() -> None:
    """Silence Lightning's notice that it uses the model's transfer hook, which is as intended."""
    message = "You have overridden `transfer_batch_to_device` in `LightningModule` but"
    warnings.filterwarnings("ignore", message)


def iter_batches(
    model: "EchoModule", data: EchoDataModule, studies: Sequence[Study], description: str
) -> Iterator[Batch]:
    """Yield the evaluation batches of `studies` on the model's device, with a progress bar.

    The Trainer's batch limit for the studies' split applies, but at least one batch is yielded.
    """
    if not studies:
        return
    loader = data.create_evaluation_dataloader(studies)
    limit = getattr(model.trainer, f"limit_{studies[0].split}_batches")  # a count or a fraction
    batch_count = limit if isinstance(limit, int) else math.ceil(limit * len(loader))
    batch_count = min(max(batch_count, 1), len(loader))
    yield from map(
        model.move_batch_to_device,
        track_progress(islice(loader, batch_count), description, batch_count),
    )


def list_ef_protocols(batch: Batch, table: pd.DataFrame) -> list[str]:
    """Return the method and views behind the EF in each row of `table`, as margin keys."""
    if "ef_views" in table:
        views = table["ef_views"].str.split()
        return list(map(conformal.format_protocol, table["ef_method"], views))
    return [
        conformal.format_protocol(
            conformal.REGRESSION_METHOD, (item.view for item in recordings if item)
        )
        for recordings in batch["recordings"]
    ]


def require_finite(output: Tensor, name: str) -> Tensor:
    """Return `output`, or raise a `UserError` that names it if any value is NaN or infinite."""
    message = f"the model's {name} is not finite: training has diverged. Lower --model.lr"
    require(output.isfinite().all(), message)
    return output


def convert_output(output: Tensor | list[Any], name: str) -> list[Any]:
    """Return one of `predict`'s outputs as a list with a value for each sample."""
    return require_finite(output, name).tolist() if isinstance(output, Tensor) else output
