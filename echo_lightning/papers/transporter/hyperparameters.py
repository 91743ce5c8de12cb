"""Validation of the Transporter's constructor arguments and training data."""

from lightning.pytorch import LightningModule

from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import Split
from echo_lightning.errors import require
from echo_lightning.papers.transporter.network import ENCODER_STRIDE
from echo_lightning.training.settings import reject_unused_hyperparameters, require_ranges

POSITIVE_HYPERPARAMETERS = (
    "shrink",
    "gap",
    "pairs",
    "keypoints",
    "neighbours",
    "tolerance",
    "attenuation_rate",
)
MIN_CATEGORY_COUNTS: dict[Split, int] = {"train": 2, "val": 1}  # for a classification head


def validate_hyperparameters(model: LightningModule) -> None:
    """Raise a `UserError` if a value in `model.hparams` is out of range or would have no effect."""
    hparams = model.hparams
    views = hparams["views"] or ()
    require(
        len(views) < 2, f"--model.views takes one view, such as [LUNG], got [{','.join(views)}]"
    )
    require_ranges(hparams, POSITIVE_HYPERPARAMETERS, not_negative=("noise", "map_augmentation"))
    require(
        hparams["frames"] >= 2,
        f"--model.frames must be at least 2, to form a pair, got {hparams['frames']}",
    )
    size = hparams["size"]
    total_stride = ENCODER_STRIDE * hparams["shrink"]
    require(
        size % total_stride == 0 and size >= 2 * total_stride,
        f"--model.size must be a multiple of {total_stride} and at least {2 * total_stride} "
        f"with --model.shrink {hparams['shrink']}, got {size}",
    )

    if not hparams["perceptual_weight"]:
        reject_unused_hyperparameters(model, ("backbone", "weights"), "a --model.perceptual_weight")
    if hparams["plain"]:
        reject_unused_hyperparameters(model, ("radon", "phase_tensor"), "--model.plain false")
    if hparams["attenuation"] != "exponential":
        reject_unused_hyperparameters(
            model, ("attenuation_rate",), "--model.attenuation exponential"
        )


def validate_training_data(model: LightningModule, data: EchoDataModule) -> None:
    """Require a video in both splits of a fit, and the labels that a classification head needs."""
    for split in ("train", "val"):
        has_video = any(
            recording.header.frame_count > 1
            for study in data.studies[split]
            for recording in study.recordings
        )
        require(
            has_video,
            f"the {split} split has only stills; the Transporter trains on pairs of frames, "
            "so it requires at least one video",
        )
    if weight := model.hparams["classification_weight"]:
        for split, minimum in MIN_CATEGORY_COUNTS.items():
            count = len({study.category for study in data.studies[split] if study.category})
            require(
                count >= minimum,
                f"--model.classification_weight {weight:g} requires at least {minimum} categories "
                f"among the {split} studies, got {count}; label more studies, or set it to 0",
            )
