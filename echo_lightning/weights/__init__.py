"""The bundled models. Each directory holds the weights, their model card and their license."""

from pathlib import Path

from echo_lightning.errors import require

APICAL_LV = "apical-lv"
APICAL_LV_DIRECTORY = Path(__file__).parent / APICAL_LV
CHECKPOINT_PATHS = {APICAL_LV: APICAL_LV_DIRECTORY / "segmenter.ckpt"}
VIEW_CLASSIFIER_PATH = APICAL_LV_DIRECTORY / "views.safetensors"
APICAL_LV_LICENSE = (
    "CC BY-NC-SA 4.0, for non-commercial research only. Cite the CAMUS dataset: S. Leclerc et al., "
    '"Deep Learning for Segmentation using an Open Large-Scale Dataset in 2D Echocardiography", '
    "IEEE Transactions on Medical Imaging 38(9), 2019."
)


def resolve_checkpoint_path(checkpoint: str | Path) -> Path:
    """Return the file of a bundled model's name, or else `checkpoint` with `~` expanded."""
    return CHECKPOINT_PATHS.get(str(checkpoint), Path(checkpoint).expanduser())


def find_weights_file(checkpoint: str | Path) -> Path:
    """Return `resolve_checkpoint_path(checkpoint)`. Raise a `UserError` if it is not a file."""
    path = resolve_checkpoint_path(checkpoint)
    require(path.is_file(), f"{path}: there is no such file of weights")
    return path
