"""Validation of PulseHeart's constructor arguments."""

from collections.abc import Mapping
from typing import Any

from echo_lightning.errors import require
from echo_lightning.papers.pulseheart.network import MOVINET_VARIANTS
from echo_lightning.training.settings import require_ranges

MIN_IMAGE_SIZE = 32


def validate_hyperparameters(hparams: Mapping[str, Any]) -> None:
    """Raise a `UserError` if a value is out of range, or the backbone does not support it."""
    require_ranges(hparams)
    size = hparams["size"]
    require(size >= MIN_IMAGE_SIZE, f"--model.size must be at least {MIN_IMAGE_SIZE}, got {size}")

    backbone = hparams["backbone"]
    depth = hparams["encoder_depth"]
    is_movinet = backbone in MOVINET_VARIANTS
    if is_movinet:
        require(not depth, f"{backbone} requires --model.encoder_depth null, got {depth}")
    else:
        requirement = f"requires a MoViNet, got --model.backbone {backbone}"
        require(hparams["head"] == "modified", f"--model.head {hparams['head']} {requirement}")
        require(hparams["normalise"], f"--model.normalise false {requirement}")

    for name in ("mask_weight", "area_weight"):
        if hparams[name]:
            option = f"--model.{name} {hparams[name]}"
            hint = "otherwise set --model.mask_weight and --model.area_weight to 0"
            require(not hparams["frozen"], f"{option} requires --model.frozen false; {hint}")
            require(
                is_movinet or depth,
                f"{option} requires a MoViNet or --model.encoder_depth, got the complete "
                f"{backbone}; {hint}",
            )
