"""Validation of GEMTrans's hyperparameters, and the values that are derived from them."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule

from echo_lightning.data.sampling import Inputs
from echo_lightning.errors import require
from echo_lightning.papers.gemtrans.decoder import HEAD_WIDTH
from echo_lightning.training.settings import reject_unused_hyperparameters, require_ranges

LABELS = {"ef": "ef", "category": "category", "segmentation": "cavity"}  # by target
DEFAULT_MONITORS = {
    "ef": "ef_r2",
    "category": "accuracy",
    "segmentation": "dice_lv",
    "reconstruction": "reconstruction_error",
}
# The default weight of a cross-entropy beside the EF loss, whose values are much smaller.
WEIGHT_BESIDE_EF = 0.3
CLIP_HYPERPARAMETERS = ("views", "size", "frames", "stride", "sampling", "max_clips")
EF_ONLY_HYPERPARAMETERS = (
    "ef_loss",
    "spatial_weight",
    "temporal_weight",
    "class_weight",
    "mask_weight",
    "area_weight",
)


def list_targets(hparams: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the hyperparameter `target` as a tuple."""
    target = hparams["target"]
    return (target,) if isinstance(target, str) else tuple(target)


def get_target_weights(hparams: Mapping[str, Any]) -> dict[str, float]:
    """Return the weight of each target's loss, in the order of `target`."""
    targets = list_targets(hparams)
    defaults = [WEIGHT_BESIDE_EF if "ef" in targets and name != "ef" else 1.0 for name in targets]
    return dict(zip(targets, hparams["target_weights"] or defaults, strict=True))


def create_inputs(hparams: Mapping[str, Any]) -> Inputs:
    """Return the clips and labels that the model requires."""
    targets = list_targets(hparams)
    is_classifier = targets == ("category",)
    return Inputs(
        **{name: hparams[name] for name in CLIP_HYPERPARAMETERS},
        labels=tuple(LABELS[target] for target in targets if target in LABELS),
        balance_classes=is_classifier,
        max_pairings=hparams["pairings"] if is_classifier else None,
        partial_labels=bool(
            hparams["partial_labels"] or hparams["pretrain_epochs"] or len(targets) > 1
        ),
    )


def validate_hyperparameters(model: LightningModule) -> None:
    """Raise a `UserError` for a value that is out of range, contradictory or without effect."""
    hparams = model.hparams
    require_ranges(hparams, positive=("pairings", "target_weights"))
    _validate_targets(model)
    _validate_pretraining(hparams)
    for name in ("temporal_width", "video_width"):
        require(
            hparams[name] % hparams["heads"] == 0,
            f"--model.{name} must be divisible by --model.heads, got "
            f"{hparams[name]} and {hparams['heads']}",
        )
    fraction = hparams["prototype_patches"]
    require(
        0 < fraction <= 1,
        f"--model.prototype_patches must be greater than 0 and at most 1, got {fraction}",
    )
    require(
        not (hparams["sector_only"] and hparams["prototype_epochs"]),
        "--model.sector_only requires --model.prototype_epochs 0, because prototypes use every "
        f"patch; got {hparams['prototype_epochs']}",
    )
    is_resized = hparams["spatial_width"] or hparams["spatial_heads"]
    require(
        not (is_resized and (hparams["pretrained"] or hparams["weights"])),
        "--model.spatial_width and --model.spatial_heads must be null with pretrained weights, "
        f"got {hparams['spatial_width']} and {hparams['spatial_heads']}",
    )


def _validate_targets(model: LightningModule) -> None:
    hparams = model.hparams
    targets = list_targets(hparams)
    listed_targets = f"[{','.join(targets)}]"
    is_reconstruction = targets == ("reconstruction",)
    require(
        is_reconstruction or 0 < len(targets) == len(LABELS.keys() & targets),
        f"--model.target must be reconstruction, or one or more of {', '.join(LABELS)}, each "
        f"once; got {listed_targets}",
    )
    weights = hparams["target_weights"]
    require(
        weights is None or len(weights) == len(targets),
        f"--model.target_weights needs a value for each of {listed_targets}, got {weights}",
    )
    require(
        not hparams["prototype_epochs"] or targets in (("ef",), ("category",)),
        f"--model.prototype_epochs needs the single target ef or category, got {listed_targets}",
    )
    if is_reconstruction:  # it accepts any head's settings, so one experiment serves both steps
        return
    if "ef" not in targets:
        reject_unused_hyperparameters(model, EF_ONLY_HYPERPARAMETERS, "--model.target ef")
    if "category" not in targets:
        reject_unused_hyperparameters(model, ("classes",), "--model.target category")
    if targets != ("category",):
        reject_unused_hyperparameters(model, ("pairings",), "--model.target category")
    require(
        not (hparams["mask_weight"] and "segmentation" in targets),
        "--model.target_weights sets the weight of segmentation; expected --model.mask_weight 0, "
        f"got {hparams['mask_weight']}",
    )


def _validate_pretraining(hparams: Mapping[str, Any]) -> None:
    for name in ("patch_masking", "frame_masking", "view_masking"):
        require(0 <= hparams[name] < 1, f"--model.{name} must be in [0, 1), got {hparams[name]}")
    require(
        hparams["decoder_width"] % HEAD_WIDTH == 0,
        f"--model.decoder_width must be a multiple of {HEAD_WIDTH}, got {hparams['decoder_width']}",
    )
    is_reconstruction = "reconstruction" in list_targets(hparams)
    require(
        not (is_reconstruction and hparams["pretrain_epochs"]),
        "--model.target reconstruction pretrains for --trainer.max_epochs; expected "
        f"--model.pretrain_epochs 0, got {hparams['pretrain_epochs']}",
    )
    if is_reconstruction or hparams["pretrain_epochs"]:
        require(
            hparams["sampling"] != "phases",
            "pretraining uses videos without ED and ES labels, which --model.sampling phases "
            "needs; use whole or clips",
        )
        require(hparams["patch_masking"], "pretraining needs --model.patch_masking above 0, got 0")
