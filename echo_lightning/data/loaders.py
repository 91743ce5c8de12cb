"""DataLoader construction, and the frame cache that distributed processes share."""

import os
import secrets
from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import Any

import cv2
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import suggested_max_num_workers
from torch.utils.data import DataLoader, Dataset, Sampler

from echo_lightning.data import cache, device_transforms
from echo_lightning.data.batch import Sample, collate_samples
from echo_lightning.data.dataset import EvaluationDataset, TrainingDataset

MAX_DEFAULT_WORKERS = 8


class DeviceDataLoader(DataLoader[Sample]):
    """Yields the documented `Batch`, with `frames` augmented and enlarged on `device`.

    Doing so here, instead of in a batch transfer hook, serves every LightningModule and Trainer.

    Args:
        dataset: A dataset whose reader has `defers_transforms` set.
        device: The device of the yielded frames. The other tensors stay on the CPU.
        options: The other arguments of `DataLoader`.
    """

    def __init__(self, dataset: Dataset[Sample], device: torch.device, **options: Any) -> None:
        super().__init__(dataset, **options)
        self.device = device

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        transform_frames = partial(device_transforms.transform_frames, device=self.device)
        return map(transform_frames, super().__iter__())


def get_default_worker_count(local_process_count: int) -> int:
    """Return one worker for each of this process's cores beyond two, up to eight.

    On two cores, a worker slows the model down by more than it saves.
    """
    if core_count := os.environ.get("SLURM_CPUS_PER_TASK"):  # already a count per process
        return min(max(int(core_count) - 2, 0), MAX_DEFAULT_WORKERS)
    return min(suggested_max_num_workers(local_process_count) - 1, MAX_DEFAULT_WORKERS)


def get_local_process_count(trainer: Trainer | None) -> int:
    """Return the number of processes on this machine that share its cores and one frame cache."""
    return trainer.num_devices if trainer and cache.SHARED_MEMORY_DIRECTORY.is_dir() else 1


def share_frame_cache(frame_cache: cache.FrameCache, max_bytes: int, trainer: Trainer) -> None:
    """Move `frame_cache` into one memory-mapped file per machine. Every rank must call this.

    The file is unlinked once it is mapped, so that a killed run cannot leave it behind.
    """
    strategy = trainer.strategy
    path = (
        cache.SHARED_MEMORY_DIRECTORY / f"echo_lightning-{strategy.broadcast(secrets.token_hex())}"
    )
    local_bytes = torch.tensor(cache.clip_to_shared_memory(max_bytes), device=strategy.root_device)
    frame_cache.map_to_file(path, int(strategy.all_gather(local_bytes).min()))
    strategy.barrier()
    path.unlink(missing_ok=True)


def build_dataloader(
    dataset: Dataset[Sample],
    batch_size: int,
    sampler: Sampler | None,
    worker_count: int,
    is_cache_mapped: bool,
    pin_memory: bool,
    transform_device: torch.device | None = None,
) -> DataLoader[Sample]:
    """Return a loader with persistent, single-threaded workers.

    Args:
        dataset: The samples.
        batch_size: Samples per batch.
        sampler: The sample order; sequential if None.
        worker_count: Worker processes; 0 loads in the calling process.
        is_cache_mapped: Whether `share_frame_cache` has moved the dataset's frame cache.
        pin_memory: Whether batches are copied to page-locked memory, for a CUDA device.
        transform_device: The device that augments and enlarges the frames. With None, the workers
            do so with OpenCV.
    """
    create_loader: Any = partial(DataLoader, dataset, collate_fn=collate_samples)
    if transform_device and (deferred_dataset := _defer_transforms(dataset)):
        create_loader = partial(
            DeviceDataLoader,
            deferred_dataset,
            device=transform_device,
            collate_fn=device_transforms.collate_deferred_samples,
        )
    return create_loader(
        batch_size=batch_size,
        sampler=sampler,
        num_workers=worker_count,
        persistent_workers=worker_count > 0,
        # A worker can reach an unlinked memory-mapped file only by inheriting it.
        multiprocessing_context="fork" if worker_count and is_cache_mapped else None,
        worker_init_fn=_disable_opencv_threads,
        pin_memory=pin_memory,
        # The default generator is the global one, so starting a loader would change the dropout.
        generator=torch.Generator(),
    )


def _defer_transforms(dataset: Any) -> Dataset[Sample] | None:
    """Return a copy of `dataset` for a `DeviceDataLoader`, or None if it is not suitable."""
    # A subclass may process the frames of its samples, so it needs the final ones.
    if (
        type(dataset) not in (TrainingDataset, EvaluationDataset)
        or not dataset.reader.decode_frames
    ):
        return None
    deferred_dataset = copy(dataset)
    deferred_dataset.reader = copy(dataset.reader)
    deferred_dataset.reader.defers_transforms = True
    return deferred_dataset


def _disable_opencv_threads(worker_id: int) -> None:
    cv2.setNumThreads(0)
