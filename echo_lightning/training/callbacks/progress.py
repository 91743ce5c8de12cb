"""Callbacks that report progress and schedule validation."""

import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from echo_lightning.console import print_rank_zero
from echo_lightning.lightning_compat import OneBasedProgressBar


class ProgressBar(OneBasedProgressBar):
    """A progress bar without metrics, which `EpochSummary` prints."""

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        return {}


class ValidateLastEpoch(Callback):
    """Run validation on the last epoch, so that it can be selected as the best checkpoint."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.current_epoch + 1 == trainer.max_epochs and trainer.check_val_every_n_epoch:
            trainer.check_val_every_n_epoch = 1


class EpochSummary(Callback):
    """Print each epoch's loss, headline metric, throughput and time spent waiting for data."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epoch_start_time = time.perf_counter()
        self._last_batch_end_time = self._epoch_start_time
        self._wait_seconds = 0.0
        self._sample_count = 0
        self._has_validated = False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_validated = True

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._wait_seconds += time.perf_counter() - self._last_batch_end_time
        self._sample_count += len(batch["study"]) * trainer.world_size

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.is_last_batch and pl_module.device.type == "cuda":
            torch.cuda.synchronize(pl_module.device)  # the epoch's time includes the queued work
        self._last_batch_end_time = time.perf_counter()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seconds = max(self._last_batch_end_time - self._epoch_start_time, 1e-9)  # training only
        rate = self._sample_count / seconds
        wait_fraction = self._wait_seconds / seconds
        speed = {"speed/studies_per_second": rate, "speed/waiting_for_data": wait_fraction}
        pl_module.log_dict(speed, sync_dist=True)

        metrics = trainer.callback_metrics
        names = ["train/loss"]
        if self._has_validated:  # only the headline metric has a logged baseline
            names += [name.replace("baseline/", "val/") for name in metrics if "baseline/" in name]
        values = "".join(f"{name} {metrics[name]:<8.4g} " for name in names if name in metrics)
        print_rank_zero(
            f"Epoch {trainer.current_epoch + 1:>3}/{trainer.max_epochs}  {values}"
            f"{rate:.3g} studies/s, {wait_fraction:.0%} waiting for data"
        )
