"""Optimizers and learning-rate schedules."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from lightning.pytorch import Trainer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from echo_lightning.errors import require
from echo_lightning.evaluation.task import Metric

Optimizer = Literal["adam", "adamw", "rmsprop", "sgd"]
Schedule = Literal["constant", "plateau", "cosine"]
StepSchedule = Literal["step", "plateau", "cosine"]  # for a model that defines milestones
WARMUP_FRACTION = 0.1  # of the cosine schedule's steps
SGD_MOMENTUM = 0.9
OPTIMIZER_SETTINGS = ("optimizer", "lr", "weight_decay", "schedule", "patience")


@dataclass(frozen=True)
class Optimisation:
    """A model's optimizer, learning-rate schedule and monitored metric.

    Attributes:
        optimizer: `adamw` decouples weight decay; the others add it to the gradient. `sgd` has
            a momentum of `SGD_MOMENTUM`.
        lr: The initial learning rate, or the peak of the cosine schedule.
        weight_decay: See `optimizer`.
        schedule: `constant`; `step`, which reduces `lr` at the `milestones`; `plateau`, which
            reduces it when `monitor` stops improving; or `cosine`, with a linear warmup.
        patience: The number of validations without improvement that `plateau` tolerates.
        monitor: The validation metric for `plateau` and for selecting the best checkpoint.
        factor: The multiplier of each reduction by `step` or `plateau`.
        threshold: The smallest relative change of `monitor` that counts as an improvement.
        min_lr: The lower bound for `plateau`.
        milestones: The epochs at which `step` reduces the learning rate.
    """

    optimizer: Optimizer
    lr: float
    weight_decay: float
    schedule: Schedule | StepSchedule
    patience: int
    monitor: Metric
    factor: float = 0.5
    threshold: float = 0.01
    min_lr: float = 1e-7
    milestones: Sequence[int] = ()

    def __post_init__(self) -> None:
        require(0 < self.lr < math.inf, f"--model.lr must be greater than 0, got {self.lr}")
        require(
            self.weight_decay >= 0,
            f"--model.weight_decay must not be negative, got {self.weight_decay}",
        )

    @property
    def monitor_key(self) -> str:
        """The name under which `monitor` is logged."""
        return f"val/{self.monitor.name}"

    @property
    def mode(self) -> Literal["min", "max"]:
        """The direction in which `monitor` improves."""
        return "max" if self.monitor.higher_is_better else "min"

    def apply_changes(self, initial: Mapping[str, Any], current: Mapping[str, Any]) -> Self:
        """Return a copy with the `current` hyperparameters that differ from the `initial` ones."""
        changes = {
            name: current[name]
            for name in OPTIMIZER_SETTINGS
            if name in initial and current[name] != initial[name]
        }
        return replace(self, **changes)

    def create_optimizer_config(
        self, parameters: Iterable[torch.nn.Parameter], trainer: Trainer
    ) -> Any:
        """Return the result of `configure_optimizers` for the trainable ones of `parameters`."""
        # Lightning cannot clip a fused optimizer's gradients under mixed precision.
        is_fused = not (trainer.gradient_clip_val and "mixed" in trainer.precision)
        optimizers: dict[Optimizer, tuple[Any, dict[str, Any]]] = {
            "adam": (torch.optim.Adam, {"fused": is_fused}),
            "adamw": (torch.optim.AdamW, {"fused": is_fused}),
            "rmsprop": (torch.optim.RMSprop, {"alpha": 0.9}),
            "sgd": (torch.optim.SGD, {"momentum": SGD_MOMENTUM}),
        }
        optimizer_class, options = optimizers[self.optimizer]
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        optimizer = optimizer_class(trainable, self.lr, weight_decay=self.weight_decay, **options)
        return {"optimizer": optimizer, "lr_scheduler": self._create_scheduler(optimizer, trainer)}

    def step_plateau_scheduler(self, trainer: Trainer) -> None:
        """Step the plateau scheduler after a validation within `fit`.

        Lightning would step it after the epoch's checkpoint is written, so a resumed run would
        lose that step.
        """
        score = trainer.callback_metrics.get(self.monitor_key)
        if trainer.state.fn == "fit" and not trainer.sanity_checking and score is not None:
            for config in trainer.lr_scheduler_configs:
                if isinstance(config.scheduler, ReduceLROnPlateau):
                    config.scheduler.step(float(score))

    def _create_scheduler(self, optimizer: Any, trainer: Trainer) -> dict[str, Any]:
        """Return Lightning's scheduler config for `schedule`."""
        # LambdaLR would save a bound method's attributes in the checkpoint, but not a lambda's.
        if self.schedule in ("constant", "step"):
            return {"scheduler": LambdaLR(optimizer, lambda epoch: self._compute_decay(epoch))}
        if self.schedule == "cosine":
            total = trainer.estimated_stepping_batches
            require(0 <= total < math.inf, "--model.schedule cosine needs --trainer.max_epochs")
            scheduler = LambdaLR(optimizer, lambda step: compute_cosine_factor(step, int(total)))
            return {"scheduler": scheduler, "interval": "step"}
        plateau = ReduceLROnPlateau(
            optimizer, self.mode, self.factor, self.patience, self.threshold, min_lr=self.min_lr
        )
        # `step_plateau_scheduler` steps it. Lightning only saves it, but requires a logged name.
        return {"scheduler": plateau, "monitor": "train/loss", "strict": False}

    def _compute_decay(self, epoch: int) -> float:
        """Return the learning-rate multiplier after the milestones up to `epoch`."""
        return self.factor ** sum(epoch >= milestone for milestone in self.milestones)


def compute_cosine_factor(step: int, total_steps: int) -> float:
    """Return the learning-rate multiplier of a linear warmup followed by cosine decay to zero."""
    warmup_steps = max(round(WARMUP_FRACTION * total_steps), 1)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    progress = min((step - warmup_steps) / max(total_steps - warmup_steps, 1), 1)
    return (1 + math.cos(math.pi * progress)) / 2
