"""Validation of GraphECV's constructor arguments."""

from collections.abc import Mapping
from typing import Any

from echo_lightning.errors import require
from echo_lightning.training.settings import require_ranges

RESNET = "resnet18.a1_in1k"


def validate_settings(settings: Mapping[str, Any]) -> None:
    """Raise `UserError` if a value in `settings` is out of range or conflicts with another."""
    require_ranges(settings, positive=("frames", "k", "epsilon", "max_nodes"))
    threshold = settings["threshold"]
    require(0 < threshold < 1, f"--model.threshold must lie between 0 and 1, got {threshold}")
    size = settings["size"]
    require(
        size >= 32 and size % 4 == 0,
        f"--model.size must be a multiple of 4 and at least 32, got {size}",
    )
    require(
        settings["segmenter"] != "fgsegnet" or settings["backbone"] == RESNET,
        f"FgSegNet is built on VGG-16; --model.backbone {settings['backbone']} requires another "
        "segmenter, such as --model.segmenter unet",
    )
    if settings["segmenter"] == "maskrcnn":
        require(
            not settings["neighbours"] and not settings["unlabelled_weight"],
            "--model.segmenter maskrcnn needs --model.neighbours false --model.unlabelled_weight "
            f"0, got {settings['neighbours']} and {settings['unlabelled_weight']}",
        )
