"""The supervised losses, for B studies of K views, T frames and G × G patches."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from echo_lightning.data.batch import Batch
from echo_lightning.data.study import CAVITY
from echo_lightning.evaluation.ef import RANGE_EDGES
from echo_lightning.nn import auxiliary_losses
from echo_lightning.nn.auxiliary_losses import compute_masked_mean, select_frames
from echo_lightning.nn.transfer import copy_to_device
from echo_lightning.papers.gemtrans import metrics
from echo_lightning.papers.gemtrans.network import EncoderOutput

if TYPE_CHECKING:
    from echo_lightning.papers.gemtrans.module import GEMTrans


def compute_supervised_losses(model: "GEMTrans", batch: Batch) -> dict[str, Tensor]:
    """Return the weighted terms of `model`, each averaged over the studies that have its label."""
    prediction, output = model(batch["frames"], batch["valid"])
    weights = model.target_weights
    terms = {}
    if "ef" in weights:
        errors = prediction - batch["ef"].nan_to_num() / 100
        errors = errors.square() if model.hparams["ef_loss"] == "mse" else errors.abs()
        terms["ef"] = weights["ef"] * compute_masked_mean(errors, batch["ef"].isfinite())
        terms |= _compute_auxiliary_losses(model, batch, output)
    if "category" in weights:
        name = "category" if "ef" in weights else "class"  # `class` is then that of the EF ranges
        logits = model.compute_category_logits(prediction, output)
        terms[name] = weights["category"] * _compute_category_loss(model, batch, logits)
    if weight := weights.get("segmentation") or model.hparams["mask_weight"]:
        logits = model.mask_head(select_frames(output.patch_tokens, batch["phases"]))
        loss = auxiliary_losses.compute_mask_loss(logits, batch["masks"], _has_cavity(batch))
        terms["mask"] = weight * loss
    if model.targets == ("segmentation",):  # DDP requires a gradient for every parameter
        terms["mask"] = terms["mask"] + 0 * output.study_embedding.sum()
    return terms


def _compute_category_loss(model: "GEMTrans", batch: Batch, logits: Tensor) -> Tensor:
    """Return the cross-entropy, weighted by class unless the dataset balances the classes."""
    labels = metrics.get_class_targets(batch, model.classes)
    class_indices = labels.nan_to_num().long()
    losses = functional.cross_entropy(logits, class_indices, reduction="none")
    if not model.inputs.balance_classes:
        frequencies = [model.metadata.baseline[name] for name in model.classes.score_columns]
        if len(frequencies) == 1:
            frequencies.insert(0, 1 - frequencies[0])
        class_weights = [1 / (len(frequencies) * (frequency or 1)) for frequency in frequencies]
        losses = losses * copy_to_device(class_weights, losses.device)[class_indices]
    return compute_masked_mean(losses, labels.isfinite())


def _compute_auxiliary_losses(
    model: "GEMTrans", batch: Batch, output: EncoderOutput
) -> dict[str, Tensor]:
    """Return the weighted terms that support EF regression, omitting those with zero weight."""
    hparams = model.hparams
    terms = {}
    if weight := hparams["spatial_weight"]:
        losses = [
            compute_spatial_loss(attention, batch["masks"], batch["traced"], batch["valid"])
            for attention in (output.patch_attention, output.coarse_attention)
            if attention is not None
        ]
        terms["spatial"] = weight * torch.stack(losses).sum()
    if weight := hparams["temporal_weight"]:
        terms["temporal"] = weight * compute_temporal_loss(output.frame_attention, batch["phases"])
    if weight := hparams["class_weight"]:
        labels = torch.stack([batch["ef"] >= edge for edge in RANGE_EDGES]).sum(0)
        logits = model.class_head(output.study_embedding)
        class_losses = functional.cross_entropy(logits, labels, reduction="none")
        terms["class"] = weight * compute_masked_mean(class_losses, batch["ef"].isfinite())
    if weight := hparams["area_weight"]:
        areas = model.area_head(select_frames(output.frame_embeddings, batch["phases"]))
        loss = auxiliary_losses.compute_area_loss(areas[..., 0], batch["masks"], _has_cavity(batch))
        terms["area"] = weight * loss
    return terms


def _has_cavity(batch: Batch) -> Tensor:
    """Return (B, K, 2): whether ED and ES are within the clip, and have a traced cavity."""
    is_traced = batch["traced"] & (batch["masks"] == CAVITY).flatten(3).any(3)
    return is_traced & (batch["phases"] >= 0)


def compute_spatial_loss(
    attention: Tensor, masks: Tensor, has_mask: Tensor, valid: Tensor
) -> Tensor:
    """Sum the squared attention over the patches outside both the ED and the ES cavity.

    A view is supervised only if it has both masks, because the ES cavity alone would exclude the
    region that the wall moves through.

    Args:
        attention: (B, K, T, G, G) attention of each frame's class token.
        masks: (B, K, 2, S, S) label maps at ED and ES.
        has_mask: (B, K, 2), whether each of `masks` is annotated.
        valid: (B, K, T), False for padded frames and missing views.

    Returns:
        A scalar: the mean over frames, summed over views, and averaged over supervised studies.
    """
    cavity = (masks == CAVITY).any(2).float()
    outside = 1 - functional.adaptive_max_pool2d(cavity, attention.shape[-2:])
    frame_losses = (attention.square() * outside[:, :, None]).sum((-2, -1))
    view_losses = (frame_losses * valid).sum(2) / valid.sum(2).clamp(min=1)
    is_supervised = has_mask.all(2)
    return (view_losses * is_supervised).sum() / is_supervised.any(1).sum().clamp(min=1)


def compute_temporal_loss(attention: Tensor, phases: Tensor) -> Tensor:
    """Compute (1 − attention)² at the ED and ES frames.

    Args:
        attention: (B, K, T) attention of each video's class token.
        phases: (B, K, 2) indices of ED and ES along T; -1 if outside the clip.

    Returns:
        A scalar: the mean of the ED and ES terms, each averaged over the clips with that phase.
    """
    has_phase = phases >= 0
    squared_errors = (1 - attention.gather(2, phases.clamp(min=0))).square()
    return ((squared_errors * has_phase).sum((0, 1)) / has_phase.sum((0, 1)).clamp(min=1)).mean()
