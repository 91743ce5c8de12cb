"""The experiment and sweep files that ship with the package."""

import zipfile
from pathlib import Path

from echo_lightning.errors import require
from echo_lightning.weights import resolve_checkpoint_path

# The directory is inside the package in a wheel, and next to it in a source checkout.
EXPERIMENT_DIRECTORY = Path(__file__).parents[1] / "experiments"
if not EXPERIMENT_DIRECTORY.is_dir():
    EXPERIMENT_DIRECTORY = Path(__file__).parents[2] / "experiments"
SWEEP_DIRECTORY = EXPERIMENT_DIRECTORY.with_name("sweeps")


def list_experiments() -> dict[str, Path]:
    """Return the paths of the bundled experiment files, by `PAPER/NAME`."""
    return {
        f"{path.parent.name}/{path.stem}": path
        for path in sorted(EXPERIMENT_DIRECTORY.glob("*/*.yaml"))
    }


def find_experiment(experiment: str | Path) -> Path:
    """Return the YAML file for `experiment`, which is a bundled `PAPER/NAME` or a path."""
    bundled_files = list_experiments()
    path = bundled_files.get(str(experiment), Path(experiment).expanduser())
    require(
        path.is_file(),
        f"{experiment} is neither a file nor an experiment; choose from {', '.join(bundled_files)}",
    )
    return path


def is_checkpoint(experiment: str | Path) -> bool:
    """Return whether the `experiment` argument of `train` names a checkpoint to fine-tune."""
    path = resolve_checkpoint_path(experiment)
    return path.suffix == ".ckpt" or zipfile.is_zipfile(path)


def find_sweep(sweep_file: str | Path) -> Path:
    """Return `sweep_file` if it exists, or else the bundled file that `sweeps/NAME.yaml` names."""
    path = Path(sweep_file).expanduser()
    if path.exists():
        return path
    bundled_files = {f"sweeps/{file.name}": file for file in sorted(SWEEP_DIRECTORY.glob("*.yaml"))}
    require(
        path.as_posix() in bundled_files,
        f"{sweep_file} does not exist; the bundled sweep files are {', '.join(bundled_files)}",
    )
    return bundled_files[path.as_posix()]
