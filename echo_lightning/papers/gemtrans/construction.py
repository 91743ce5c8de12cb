"""Construction of the encoder and the heads from GEMTrans's hyperparameters."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from echo_lightning.errors import require
from echo_lightning.evaluation.classification import Classes
from echo_lightning.evaluation.ef import RANGE_NAMES
from echo_lightning.papers.gemtrans.hyperparameters import list_targets
from echo_lightning.papers.gemtrans.network import GEMTransEncoder, create_mlp_head
from echo_lightning.papers.gemtrans.reconstruction import MaskedReconstruction
from echo_lightning.papers.gemtrans.spatial import (
    SpatialEncoder,
    build_vit,
    initialize_sincos_positions,
)
from echo_lightning.papers.gemtrans.transformer import TransformerConfig

MASK_CELLS_PER_AXIS = 4  # resolution of the mask head within a patch


def create_encoder(hparams: Mapping[str, Any]) -> GEMTransEncoder:
    """Create the three transformers, with random weights."""
    vit = build_vit(
        hparams["backbone"],
        hparams["size"],
        patch_size=hparams["patch_size"],
        depth=hparams["spatial_depth"],
        embed_dim=hparams["spatial_width"],
        num_heads=hparams["spatial_heads"],
    )
    if hparams["sincos_positions"]:
        initialize_sincos_positions(vit)
    temporal, video = (
        TransformerConfig(
            hparams[f"{level}_width"],
            hparams[f"{level}_depth"],
            hparams["heads"],
            hparams[f"{level}_mlp_width"],
        )
        for level in ("temporal", "video")
    )
    return GEMTransEncoder(
        SpatialEncoder(vit, hparams["dropout"], hparams["recompute"], hparams["coarse_patch_size"]),
        temporal,
        video,
        len(hparams["views"]),
        hparams["frames"],
        hparams["dropout"],
        hparams["centre_frames"],
        hparams["normalise_frames"],
    )


def create_heads(
    encoder: GEMTransEncoder, hparams: Mapping[str, Any], classes: Classes
) -> dict[str, nn.Module]:
    """Create the modules that read `encoder`, by their names in the state dict.

    `head` predicts EF, or else the category, which beside EF has `category_head`.
    """
    targets = list_targets(hparams)
    if "reconstruction" in targets or hparams["pretrain_epochs"]:
        require(
            encoder.spatial.patch_size % hparams["cell_size"] == 0,
            f"--model.cell_size must divide the patch size, {encoder.spatial.patch_size}; got "
            f"{hparams['cell_size']}",
        )
    if "reconstruction" in targets:
        return {"reconstruction": MaskedReconstruction(encoder, hparams)}
    width = encoder.video.width
    dropout = hparams["dropout"]
    output_counts = {"ef": 1, "category": len(classes.names)}
    study_targets = [target for target in output_counts if target in targets]
    heads: dict[str, nn.Module] = {
        name: create_mlp_head(width, width // 2, width // 4, output_counts[target], dropout=dropout)
        for name, target in zip(("head", "category_head"), study_targets, strict=False)
    }
    if hparams["class_weight"]:
        heads["class_head"] = create_mlp_head(width, width // 2, len(RANGE_NAMES), dropout=dropout)
    spatial_width = encoder.spatial.width
    if hparams["mask_weight"] or "segmentation" in targets:
        heads["mask_head"] = nn.Sequential(
            nn.LayerNorm(spatial_width), nn.Linear(spatial_width, MASK_CELLS_PER_AXIS**2)
        )
    if hparams["area_weight"]:
        heads["area_head"] = nn.Linear(spatial_width, 1)
    return heads
