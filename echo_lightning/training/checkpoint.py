"""Checkpoint files, which are written atomically and read without executing pickled code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from echo_lightning.errors import UserError, require
from echo_lightning.nn.weights import read_weights_file
from echo_lightning.training.migrations import migrate_settings

METADATA_KEY = "echo_lightning"  # the key of this package's entry in a Lightning checkpoint
FORMAT_VERSION = 3


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Return an `EchoModule` checkpoint's content on the CPU, with migrated hyperparameters."""
    checkpoint = read_weights_file(path)
    require(
        METADATA_KEY in checkpoint,
        f"{path} is not an echo_lightning checkpoint; use a run's best.ckpt",
    )
    version = checkpoint[METADATA_KEY]["format"]
    require(
        version <= FORMAT_VERSION, f"{path} has the newer format {version}; upgrade echo_lightning"
    )
    settings = checkpoint.get("hyper_parameters", {})
    checkpoint["hyper_parameters"] = migrate_settings(checkpoint[METADATA_KEY]["paper"], settings)
    return checkpoint


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Save `checkpoint` to `path` atomically."""
    with open_atomically(path) as file:
        torch.save(checkpoint, file)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success, so a failure keeps the old file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_suffix(".partial")
    try:
        with partial_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # a network file system may report a full disk only here
        partial_path.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps an OSError in a RuntimeError
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        hint = "any earlier version is intact, so free disk space and use `resume`"
        raise UserError(f"{path} could not be written ({cause.strerror}); {hint}") from error
    finally:
        partial_path.unlink(missing_ok=True)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Save atomically. Lightning's default moves the file from /tmp, which can be a slow copy."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        write_checkpoint(checkpoint, Path(path))
