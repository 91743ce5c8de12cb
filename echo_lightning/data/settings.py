"""Validation of a DataModule's constructor arguments and of its directory's layout."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from echo_lightning.errors import UserError, require

if TYPE_CHECKING:
    from echo_lightning.data.module import EchoDataModule
    from echo_lightning.data.source import StudySource


def validate_settings(data: "EchoDataModule") -> None:
    """Reject constructor arguments of `data` that are missing or out of range."""
    require(data.root, f"--data.root is missing: give the directory that holds {data.layout}")
    minimums = {
        "batch_size": 1,
        "num_workers": 0,
        "cache_gb": 0,
        "disk_cache_gb": 0,
        "folds": 3,
        "label_seed": 0,
    }
    for name, minimum in minimums.items():
        value = getattr(data, name)
        require(
            value is None or value >= minimum,
            f"--data.{name} must be at least {minimum}, got {value}",
        )
    require(
        0 < data.labelled_fraction <= 1,
        "--data.labelled_fraction must be above 0 and at most 1, such as 0.05 for 5%, got "
        f"{data.labelled_fraction}",
    )
    if data.fold is not None:
        fold_count = data.folds or data.published_folds or 0
        require(fold_count, "--data.fold needs --data.folds")
        require(
            0 <= data.fold < fold_count,
            f"--data.fold must lie between 0 and {fold_count - 1}, got {data.fold}",
        )


def validate_directory(data: "StudySource", dataset_classes: Iterable[type["StudySource"]]) -> Path:
    """Return the directory of `data`, or raise with a hint if its layout is wrong.

    The hint names one of `dataset_classes` that can read it, or else a nearby directory.
    """
    directory = data.directory
    hint = f"--data.root (DATA for make) must be the directory that holds {data.layout}"
    require(directory.is_dir(), f"{directory} is not a directory; {hint}")
    if data.holds(directory):
        return directory
    nearby_paths = (directory.parent, *sorted(directory.iterdir()))
    matching_paths = [path for path in nearby_paths if data.holds(path)]
    names = [other.name for other in dataset_classes if other.holds(directory)]
    if names:
        hint += f". It looks like {names[0]}: use that experiment, or --data {names[0]}"
    elif matching_paths:
        hint += f". Did you mean {matching_paths[0]}?"
    raise UserError(f"{directory} is not laid out as {data.name}; {hint}")
