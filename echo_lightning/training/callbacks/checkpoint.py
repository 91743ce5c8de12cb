"""Checkpoint callbacks, from which an interrupted run resumes with identical results."""

import math
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from echo_lightning import lightning_compat
from echo_lightning.console import print_rank_zero
from echo_lightning.errors import require
from echo_lightning.training import checkpoint, distributed

RESUME_KEY = "resume"


class LastCheckpoint(ModelCheckpoint):
    """Save after every epoch, with the RNG states and the early-stop flag that Lightning omits.

    Args:
        dirpath: The checkpoint directory. By default, Lightning chooses it.
        filename: The file's name, without its extension.
    """

    def __init__(self, dirpath: str | Path | None = None, filename: str = "last") -> None:
        super().__init__(dirpath, filename, save_top_k=0)

    @property
    def directory(self) -> Path:
        return Path(str(self.dirpath))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.last_model_path = str(self.directory / f"{self.filename}.ckpt")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Do not save: a checkpoint from within an epoch cannot be resumed exactly."""

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.save_checkpoint(self.last_model_path)

    def state_dict(self) -> dict[str, Any]:
        return {}  # the base class stores absolute paths, and a run directory may be moved

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, content: dict[str, Any]
    ) -> None:
        rng_states = {"cpu": torch.get_rng_state()}
        device = trainer.strategy.root_device
        if device.type == "cuda":
            rng_states["cuda"] = torch.cuda.get_rng_state(device)
        content[RESUME_KEY] = {
            "random": distributed.all_gather_list([rng_states]),
            "stopped": trainer.should_stop,
        }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, content: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit" or RESUME_KEY not in content:
            return
        states_by_rank = content[RESUME_KEY]["random"]
        require(
            len(states_by_rank) == trainer.world_size,  # it sets the batch size and the schedule
            f"the run had {len(states_by_rank)} processes, and must resume with as many, got "
            f"{trainer.world_size}; set --trainer.devices, or use --init-from",
        )
        rng_states = states_by_rank[trainer.global_rank]
        torch.set_rng_state(rng_states["cpu"])
        device = trainer.strategy.root_device
        if device.type == "cuda" and "cuda" in rng_states:
            torch.cuda.set_rng_state(rng_states["cuda"], device)
        lightning_compat.restore_epoch_progress(trainer, content)
        trainer.should_stop = content[RESUME_KEY]["stopped"]


class BestAndLastCheckpoint(LastCheckpoint):
    """Save `last.ckpt` after every epoch, and `best.ckpt` by an `EchoModule`'s own monitor.

    While the monitored metric is undefined, the latest validated epoch counts as the best.

    Args:
        dirpath: The checkpoint directory. By default, Lightning chooses it.
        score_initial_weights: Count the sanity check as the first validation, so that fine-tuning
            keeps the initial weights unless an epoch improves on them.
        resume_stages: Save the stages that have their own epochs as `stage-<class>.ckpt`, and
            resume from those files. The directory must then belong to one run.
    """

    def __init__(
        self,
        dirpath: str | Path | None = None,
        score_initial_weights: bool = False,
        resume_stages: bool = False,
    ) -> None:
        super().__init__(dirpath)
        self.score_initial_weights = score_initial_weights
        self.resume_stages = resume_stages

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.monitor = pl_module.optimisation.monitor_key
        self.mode = pl_module.optimisation.mode
        self.best_model_path = ""
        self.best_model_score = None
        if trainer.ckpt_path and self._best_path.exists():
            self._record_best(
                checkpoint.read_checkpoint(self._best_path)[checkpoint.METADATA_KEY]["score"]
            )

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            return
        score = float(trainer.callback_metrics.get(str(self.monitor), math.nan))
        if trainer.sanity_checking:
            if not self.score_initial_weights or math.isnan(score):
                return
            pl_module.metadata.initial_score = score
            print_rank_zero(f"Starting weights  {self.monitor} {score:.4g}")
        best_score = math.nan if self.best_model_score is None else self.best_model_score.item()
        is_better = score > best_score if self.mode == "max" else score < best_score
        if distributed.broadcast_object(math.isnan(best_score) or is_better):
            trainer.save_checkpoint(self._best_path)
            self._record_best(score)

    def save_missing_checkpoints(self, trainer: Trainer) -> None:
        """Save the current weights if the fit ended before its first epoch or validation."""
        if not distributed.broadcast_object(Path(self.last_model_path).exists()):
            trainer.save_checkpoint(self.last_model_path)
        if not self.best_model_path:
            trainer.save_checkpoint(self._best_path)
            self._record_best(None)

    @property
    def _best_path(self) -> Path:
        return self.directory / "best.ckpt"

    def _record_best(self, score: float | None) -> None:
        self.best_model_path = str(self._best_path)
        self.best_model_score = None if score is None else torch.tensor(score, dtype=torch.float64)
