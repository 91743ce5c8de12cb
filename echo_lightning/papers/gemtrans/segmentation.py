"""Predictions and figures of the segmentation head, which reads a frame's fine patch tokens."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from echo_lightning.cardiac.masks import CAVITY, compute_dice
from echo_lightning.data.batch import Batch
from echo_lightning.data.frame_store import resize_for_model
from echo_lightning.data.study import Recording, Study
from echo_lightning.data.transforms import resize_frames
from echo_lightning.evaluation import segmentation
from echo_lightning.nn.auxiliary_losses import assemble_patches
from echo_lightning.training.steps import require_finite

if TYPE_CHECKING:
    from echo_lightning.papers.gemtrans.module import GEMTrans


def has_traced_phase(study: Study) -> bool:
    """Return whether `study` has a cavity mask at ED or ES, the frames that train the head."""
    return any(
        recording.get_phase(frame_index)
        for recording in study.recordings
        for frame_index in _list_traced_frames(recording)
    )


def predict_mask_columns(model: "GEMTrans", batch: Batch) -> dict[str, list[Any]]:
    """Return the mask files and the Dice of each sample that is its videos' first clip.

    A clip may skip the traced frames, so they are read from the recording. A recording without
    tracings is segmented at ED and ES, or else at its first frame.
    """
    rows = []
    samples = zip(batch["study"], batch["recordings"], batch["clip"].tolist(), strict=True)
    for study, recordings, clip_index in samples:
        files: dict[str, bytes] = {}
        scores = []
        for recording in filter(None, recordings if clip_index == 0 else ()):
            traced_frames = _list_traced_frames(recording)
            frame_indices = sorted({*traced_frames, *recording.labeled_frames}) or [0]
            logits = _segment_frames(model, recording, frame_indices)
            for frame_index, frame_logits in zip(frame_indices, logits, strict=True):
                mask = segmentation.convert_logits_to_mask(frame_logits, recording.header.shape)
                files |= segmentation.encode_mask_file(study, recording, frame_index, mask)
                if frame_index in traced_frames:
                    scores.append(_score_frame(model, recording, frame_index, frame_logits))
        dice, baseline_dice = np.mean(scores, 0) if scores else (np.nan, np.nan)
        rows.append((dice, baseline_dice, len(scores) or np.nan, files))
    names = ("dice_lv", "dice_lv_baseline", segmentation.IMAGE_COUNT_COLUMN, "files")
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def _list_traced_frames(recording: Recording) -> list[int]:
    return [index for index, mask in recording.masks.items() if mask.label in (None, CAVITY)]


def _segment_frames(model: "GEMTrans", recording: Recording, indices: list[int]) -> np.ndarray:
    """Return the cavity's logits (N, H, W) in the frames at `indices`, at the head's resolution."""
    inputs = model.inputs
    frames = [
        resize_for_model(frame, recording, inputs) for frame in recording.read_frames(indices)
    ]
    resized = resize_frames(np.array(frames), (inputs.size, inputs.size))
    clip = torch.from_numpy(resized).to(model.device)[None, None]
    spatial = model.encoder.spatial
    patch_mask = model.find_sector_patches(clip)
    if patch_mask is not None:
        patch_mask = patch_mask[0].expand(len(indices), -1)
    tokens = spatial(model.standardize_frames(clip[0, 0]), patch_mask=patch_mask).tokens
    logits = assemble_patches(model.mask_head(tokens[:, : spatial.grid_size**2]))
    return require_finite(logits, "mask").float().cpu().numpy()


def _score_frame(
    model: "GEMTrans", recording: Recording, frame_index: int, logits: np.ndarray
) -> tuple[float, float]:
    """Return the Dice of `logits` and of the mean mask, at the resolution of the tracing."""
    target = recording.read_mask(frame_index) == CAVITY
    mask = segmentation.convert_logits_to_mask(logits, target.shape)
    mean_masks = model.metadata.baseline["masks"]
    mean_mask = segmentation.predict_mean_mask(mean_masks, recording, frame_index, target.shape)
    return compute_dice(mask, target), compute_dice(mean_mask, target)
