"""A trial training step, which tells whether a batch size fits in a CUDA device's memory."""

import gc
from copy import copy, deepcopy
from dataclasses import replace

import torch
from lightning.pytorch import Trainer

from echo_lightning.data.module import EchoDataModule
from echo_lightning.training.module import EchoModule

MAX_MEMORY_FRACTION = 0.85  # of the free memory; the rest is for fragmentation and workspaces


def fits_in_memory(
    model: EchoModule, data: EchoDataModule, trainer: Trainer, batch_size: int
) -> bool:
    """Return whether training on `batch_size` samples fits on the CUDA device of `trainer`."""
    device = trainer.strategy.root_device
    free_bytes, _ = torch.cuda.mem_get_info(device)
    initial_bytes = torch.cuda.memory_reserved(device)
    torch.cuda.reset_peak_memory_stats(device)
    try:
        run_trial_steps(model, data, trainer, batch_size)
        required_bytes = torch.cuda.max_memory_reserved(device) - initial_bytes
    except RuntimeError as error:  # cuBLAS and cuDNN do not raise `OutOfMemoryError`
        if not (isinstance(error, torch.OutOfMemoryError) or "ALLOC_FAILED" in str(error)):
            raise
        required_bytes = free_bytes
    gc.collect()
    torch.cuda.empty_cache()
    if trainer.world_size > 1:  # DDP's buckets are a second copy of the gradients
        required_bytes += sum(parameter.nbytes for parameter in model.parameters())
    return required_bytes <= MAX_MEMORY_FRACTION * free_bytes


def run_trial_steps(
    model: EchoModule, data: EchoDataModule, trainer: Trainer, batch_size: int
) -> None:
    """Train a copy of `model` for two steps, on the device and in the precision of `trainer`.

    The second step runs with the optimizer's state and accumulated gradients in memory. The
    arguments and the random number generators are not changed.
    """
    device = trainer.strategy.root_device
    precision = trainer.precision_plugin
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        trial_data = copy(data)
        trial_data.batch_size = batch_size
        trial_data.num_workers = 0
        trial_model = deepcopy(model).to(device)
        precision.convert_module(trial_model)
        batch = next(iter(trial_data.train_dataloader()))
        batch = trial_model.move_batch_to_device(precision.convert_input(batch))
        optimisation = replace(model.optimisation, schedule="constant")
        config = optimisation.create_optimizer_config(trial_model.parameters(), trainer)
        for _ in range(2):
            with precision.forward_context():
                loss = torch.stack(list(trial_model.losses(batch).values())).sum()
            loss.backward()
            config["optimizer"].step()
