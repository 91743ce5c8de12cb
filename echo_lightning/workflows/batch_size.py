"""`--auto_batch_size`: dividing a recipe's effective batch among processes and accumulation steps.

The effective batch size is `data.batch_size` × `trainer.accumulate_grad_batches` in the recipe.
The chosen values replace both in the config, so a resumed run does not choose again.
"""

import math
from dataclasses import dataclass

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from torch import nn

from echo_lightning.console import print_rank_zero
from echo_lightning.data import workers
from echo_lightning.data.module import EchoDataModule
from echo_lightning.errors import require
from echo_lightning.training import distributed, memory_probe
from echo_lightning.training.module import EchoModule

BATCH_SETTINGS = (
    "auto_batch_size",
    "data.init_args.batch_size",
    "trainer.accumulate_grad_batches",
    "trainer.sync_batchnorm",
)


@dataclass(frozen=True)
class BatchPlan:
    """The micro-batches that give a recipe's effective batch size.

    Attributes:
        samples_per_process: The samples that each process contributes to an optimizer step.
        batch_sizes: The permitted divisors of `samples_per_process`, in descending order.
        sync_batchnorm: Whether BatchNorm must combine the batches of all processes.
    """

    samples_per_process: int
    batch_sizes: list[int]
    sync_batchnorm: bool = False


def plan_batches(values: Namespace, model: EchoModule, trainer: Trainer) -> BatchPlan:
    """List the micro-batches that are equivalent to the batch settings in `values`.

    If `model` trains a BatchNorm layer, its statistics must still be over `data.batch_size`
    samples, so there is one candidate. Without CUDA, none exceeds `data.batch_size`. If no division
    among the processes of `trainer` is equivalent, the effective size is rounded up to one that is.
    """
    batch_size = values.data.init_args.batch_size
    step_count = values.trainer.accumulate_grad_batches
    effective_size = batch_size * step_count
    world_size = trainer.world_size
    is_cuda = trainer.strategy.root_device.type == "cuda"
    require(
        step_count >= 1, f"--trainer.accumulate_grad_batches must be at least 1, got {step_count}"
    )
    if not _trains_batch_norm(model):
        sample_count = math.ceil(effective_size / world_size)
        max_size = sample_count if is_cuda else batch_size
        divisors = [size for size in range(max_size, 0, -1) if sample_count % size == 0]
        return BatchPlan(sample_count, divisors)
    must_synchronize = step_count % world_size or values.trainer.sync_batchnorm
    if must_synchronize and is_cuda and batch_size % world_size == 0:
        return BatchPlan(effective_size // world_size, [batch_size // world_size], True)
    return BatchPlan(batch_size * math.ceil(step_count / world_size), [batch_size])


def apply_batch_plan(
    plan: BatchPlan, values: Namespace, model: EchoModule, data: EchoDataModule, trainer: Trainer
) -> None:
    """Set the largest batch size of `plan` that fits on every rank, in `values` and in `data`.

    Every rank must call this. The smallest candidate is not probed, since there is no alternative.
    """
    *larger_sizes, smallest_size = plan.batch_sizes
    is_cuda = trainer.strategy.root_device.type == "cuda"
    fitting_sizes = (
        size
        for size in larger_sizes
        if not is_cuda or memory_probe.fits_in_memory(model, data, trainer, size)
    )
    batch_size = min(distributed.all_gather_list([next(fitting_sizes, smallest_size)]))
    workers.require_resources(data.worker_count, batch_size, model.inputs)
    step_count = plan.samples_per_process // batch_size
    recipe_size = values.data.init_args.batch_size * values.trainer.accumulate_grad_batches
    data.batch_size = batch_size
    values.auto_batch_size = False
    values.data.init_args.batch_size = batch_size
    values.trainer.accumulate_grad_batches = step_count
    values.trainer.sync_batchnorm |= plan.sync_batchnorm
    suffix = ", with synchronized BatchNorm" if plan.sync_batchnorm else ""
    if plan.samples_per_process * trainer.world_size != recipe_size:
        suffix += f". The recipe's {recipe_size} cannot be divided among these processes"
    print_rank_zero(
        f"Batch: {plan.samples_per_process * trainer.world_size} = batch size {batch_size} × "
        f"accumulation steps {step_count} × processes {trainer.world_size}{suffix}"
    )


def copy_batch_settings(source: Namespace, destination: Namespace) -> None:
    """Copy the settings that `apply_batch_plan` chose, so that every fold uses the first one's."""
    for name in BATCH_SETTINGS:
        destination[name] = source[name]


def _trains_batch_norm(model: EchoModule) -> bool:
    """Return whether a layer of `model` normalizes with the statistics of the batch."""
    return any(
        isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
        for module in model.modules()
    )
