"""The output directory of a run, and descriptions of its software and hardware."""

import itertools
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Self

import filelock
import pandas as pd
import torch

from echo_lightning import __version__
from echo_lightning.errors import UserError
from echo_lightning.evaluation.migrations import migrate_metric_name
from echo_lightning.training import checkpoint, distributed

LOCK_TIMEOUT_SECONDS = 15  # a killed run's loader workers hold its lock for a few seconds


@dataclass(frozen=True)
class RunDirectory:
    """A run's output directory. Every rank has the path, and only rank 0 writes to it."""

    path: Path

    @classmethod
    def create_unique(cls, parent: Path, name: str) -> Self:
        """Create `parent/<timestamp>-<name>`, with a numeric suffix if that directory exists."""
        stem = f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
        path = parent / stem
        if distributed.is_global_zero():
            parent.mkdir(parents=True, exist_ok=True)
            for suffix in itertools.count(2):
                with suppress(FileExistsError):
                    path.mkdir()
                    break
                path = parent / f"{stem}-{suffix}"
        return cls(distributed.broadcast_object(path))

    @property
    def checkpoint_directory(self) -> Path:
        return self.path / "checkpoints"

    @property
    def best_checkpoint_path(self) -> Path:
        return self.checkpoint_directory / "best.ckpt"

    @property
    def last_checkpoint_path(self) -> Path:
        return self.checkpoint_directory / "last.ckpt"

    def get_fold_directory(self, fold: int | None) -> Self:
        """Return the subdirectory of `fold`, or this directory if `fold` is None."""
        return self if fold is None else type(self)(self.path / f"fold-{fold}")

    def write_text(self, name: str, text: str) -> None:
        """Write the file `name` atomically, on rank 0."""
        if distributed.is_global_zero():
            with checkpoint.open_atomically(self.path / name) as file:
                file.write(text.encode())

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Hold the directory's file lock, so that an active run cannot also be resumed."""
        with ExitStack() as stack:
            try:
                if distributed.is_global_zero():
                    stack.enter_context(
                        filelock.FileLock(self.path / ".lock", LOCK_TIMEOUT_SECONDS)
                    )
            except filelock.Timeout as error:
                raise UserError(f"{self.path} is still running; stop it first") from error
            except NotImplementedError:  # some cluster file systems do not support locks
                pass
            yield

    def read_logged_metrics(self) -> pd.DataFrame:
        """Read `metrics.csv`, which may be missing or end in a truncated line."""
        with suppress(FileNotFoundError, ValueError):
            rows = pd.read_csv(self.path / "metrics.csv", on_bad_lines="skip", dtype=float)
            if {"epoch", "step"} <= set(rows):
                return rows.dropna(subset=["epoch", "step"]).rename(columns=migrate_metric_name)
        return pd.DataFrame(columns=["epoch", "step"])

    def read_epoch_metrics(self) -> pd.DataFrame:
        """Return the last logged value of each metric, indexed by epoch from 1."""
        logged_metrics = self.read_logged_metrics()
        return logged_metrics.groupby(logged_metrics["epoch"] + 1).last()


def describe_software() -> str:
    """Return the versions of this package, Python and the main libraries."""
    libraries = [f"{name} {version(name)}" for name in ("torch", "lightning", "timm", "av")]
    return ", ".join(
        [f"echo_lightning {__version__}", f"Python {platform.python_version()}", *libraries]
    )


def describe_hardware(device: torch.device, count: int) -> str:
    """Describe `count` devices of the type of `device`, such as "2 × NVIDIA H100"."""
    name = device.type.upper()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        name = f"CPU ({torch.get_num_threads()} threads)"
    return name if count == 1 else f"{count} × {name}"
