"""The objective of masked pretraining: its targets, losses and held-out errors.

Shapes are for B studies of K views and T frames. Targets are frames averaged over square cells, to
R × R values, because speckle cannot be predicted and would dominate a loss on pixels.
"""

import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.data.batch import Batch
from echo_lightning.data.dataset import EvaluationDataset
from echo_lightning.data.display import get_model_frames
from echo_lightning.data.module import EchoDataModule
from echo_lightning.nn.auxiliary_losses import select_frames
from echo_lightning.papers.gemtrans.decoder import Decoding, MaskedDecoder
from echo_lightning.papers.gemtrans.masking import Masking, Visibility, encode_visible
from echo_lightning.papers.gemtrans.network import BLACK_THRESHOLD, GEMTransEncoder

MAX_MEAN_IMAGE_STUDIES = 200
MIN_TARGET_VARIANCE = 1e-3  # bounds a loss whose target is constant, such as a still's motion
MIN_ACTIVITY = 0.03  # keeps the logarithm of a static patch's activity finite


class Reconstruction(NamedTuple):
    """Images in gray levels, and bool masks of their cells, all (B, K, T, R, R)."""

    target: Tensor
    model: Tensor  # equal to `target` where that is visible, as are the two baselines
    mean_image: Tensor
    copy: Tensor  # the nearest visible frame, and the mean image where no frame shows a cell
    is_visible: Tensor
    is_scored: Tensor  # masked, inside the sector, and not padding


class MaskedReconstruction(nn.Module):
    """The masks and the decoder that pretrain an encoder. The encoder is not a submodule.

    Args:
        encoder: The encoder, which is read for its dimensions only.
        hparams: The hyperparameters of its `GEMTrans`.

    Attributes:
        mean_images: (K, R, R) the mean training frame of each view, in gray levels.
        mean_activity: (K, G, G) the mean result of `compute_activity` on the training clips.
    """

    mean_images: Tensor
    mean_activity: Tensor

    def __init__(self, encoder: GEMTransEncoder, hparams: Mapping[str, Any]) -> None:
        super().__init__()
        self.mean: float = 255 * hparams["mean"]
        self.std: float = 255 * hparams["std"]
        self.cell_size: int = hparams["cell_size"]
        self.activity_weight: float = hparams["activity_weight"]
        self.masking = Masking(
            encoder.spatial.grid_sizes,
            hparams["patch_masking"],
            hparams["frame_masking"],
            hparams["view_masking"],
        )
        view_count = len(hparams["views"])
        resolution = hparams["size"] // self.cell_size
        self.decoder = MaskedDecoder(encoder, view_count, hparams["decoder_width"], resolution)
        self.register_buffer("mean_images", torch.zeros(view_count, resolution, resolution))
        grid_size = encoder.spatial.grid_size
        self.register_buffer("mean_activity", torch.zeros(view_count, grid_size, grid_size))

    def fit_means(self, data: EchoDataModule) -> None:
        """Average the first clips of evenly spaced training studies, each inside its sector."""
        studies = [*data.studies["train"], *data.unlabeled_studies]
        stride = math.ceil(len(studies) / MAX_MEAN_IMAGE_STUDIES)
        sums = [torch.zeros(x.shape) for x in (self.mean_images, self.mean_activity)]
        counts = [torch.zeros(x.shape) for x in sums]
        for study in studies[::stride]:
            sample = EvaluationDataset([study], data.reader)[0]
            frames, valid = (torch.as_tensor(x)[None] for x in (sample["frames"], sample["valid"]))
            cells, is_inside = self._create_targets(frames.float(), valid)
            activity, has_activity = compute_activity(frames.float(), valid, self.decoder.grid_size)
            sums[0] += (cells * is_inside).sum((0, 2))
            counts[0] += is_inside.sum((0, 2))
            sums[1] += (activity * has_activity)[0]
            counts[1] += has_activity[0]
        self.mean_images.copy_(sums[0] / counts[0].clamp(min=1))
        self.mean_activity.copy_(sums[1] / counts[1].clamp(min=1))

    def compute_losses(self, encoder: GEMTransEncoder, batch: Batch) -> dict[str, Tensor]:
        """Mask `batch` at random, and return the loss of each level.

        Each is a squared error over masked cells in the sector, relative to that of predicting
        zero. So each starts near 1, although motion has much less variance than anatomy.
        """
        valid = batch["valid"]
        visibility = self.masking.sample_visibility(valid)
        frames = batch["frames"].float()
        decoding = self(encoder, frames, visibility)
        cells, is_inside = self._create_targets(frames, valid)
        cells = (cells - self.mean_images[:, None]) / self.std
        is_scored = is_inside & ~self._find_visible_cells(visibility)
        clip_mean = _average_frames(cells, valid)
        motion = cells - clip_mean[:, :, None]
        activity, has_activity = compute_activity(frames, valid, self.decoder.grid_size)
        is_patch_visible = visibility.patches & visibility.frames.any(2)[..., None, None]
        activity_error = _compute_relative_error(
            decoding.activity, activity - self.mean_activity, has_activity & ~is_patch_visible
        )

        encoded_cells, is_masked_patch = (
            select_frames(x, visibility.frame_indices)
            for x in (cells, is_scored & visibility.frames[..., None, None])
        )
        is_never_visible = is_inside.any(2) & ~(is_inside & ~is_scored).any(2)
        return {
            "patches": _compute_relative_error(decoding.frames, encoded_cells, is_masked_patch),
            "frames": _compute_relative_error(decoding.motion, motion, is_scored),
            "views": _compute_relative_error(decoding.clip_mean, clip_mean, is_never_visible),
            "activity": self.activity_weight * activity_error,
        }

    def reconstruct_clips(self, encoder: GEMTransEncoder, batch: Batch) -> Reconstruction:
        """Mask and reconstruct an evaluation `batch`.

        A sample's mask depends only on its study's id and its clip number.
        """
        valid = batch["valid"]
        frames = get_model_frames(batch).float()
        samples = []
        for study, clip, sample_valid in zip(
            batch["study"], batch["clip"].tolist(), valid.cpu(), strict=True
        ):
            generator = torch.Generator().manual_seed(zlib.crc32(f"{study.id} {clip}".encode()))
            samples.append(self.masking.sample_visibility(sample_valid[None], generator))
        visibility = Visibility(
            *(torch.cat(x).to(valid.device) for x in zip(*samples, strict=True))
        )
        decoding = self(encoder, frames, visibility)
        target, is_inside = self._create_targets(frames, valid)
        is_visible = self._find_visible_cells(visibility)
        mean_image = self.mean_images[:, None].float().expand_as(target)

        indices = visibility.frame_indices[..., None, None].expand_as(decoding.frames)
        patches = torch.zeros_like(target).scatter(2, indices, decoding.frames.float())
        completed = target.where(is_visible, mean_image + self.std * patches)
        # A masked frame is its nearest visible frame, plus the motion between the two.
        nearest = _find_nearest_frames(visibility.frames)
        motion = decoding.motion - select_frames(decoding.motion, nearest)
        model = select_frames(completed, nearest) + self.std * motion
        masked_view = mean_image + self.std * decoding.clip_mean[:, :, None]
        model = model.where(visibility.frames.any(2)[..., None, None, None], masked_view)
        mean_image = target.where(is_visible, mean_image)
        copy = select_frames(mean_image, nearest)
        return Reconstruction(
            target, model.clamp(0, 255), mean_image, copy, is_visible, is_inside & ~is_visible
        )

    def forward(self, encoder: GEMTransEncoder, frames: Tensor, visibility: Visibility) -> Decoding:
        """Encode the visible part of float `frames` (B, K, T, S, S), and decode the rest."""
        standardized = ((frames - self.mean) / self.std).to(self.mean_images.dtype)
        return self.decoder(encode_visible(encoder, standardized, visibility))

    def _create_targets(self, frames: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cells of float `frames`, and whether each is in a valid frame's sector."""
        cells = functional.avg_pool2d(frames.flatten(0, 1), self.cell_size)
        cells = cells.unflatten(0, valid.shape[:2])
        return cells, (cells.amax(2, keepdim=True) > BLACK_THRESHOLD) & valid[..., None, None]

    def _find_visible_cells(self, visibility: Visibility) -> Tensor:
        patches = functional.interpolate(visibility.patches.float(), self.decoder.resolution)
        return patches.bool()[:, :, None] & visibility.frames[..., None, None]


def compute_activity(frames: Tensor, valid: Tensor, grid_size: int) -> tuple[Tensor, Tensor]:
    """Measure how much each patch of a clip varies over time.

    This describes a view's motion whatever its phase, which another view cannot reveal. It is
    relative to the clip's contrast, so it does not depend on the gain either.

    Args:
        frames: (B, K, T, S, S) gray levels as floats.
        valid: (B, K, T), False for padded frames and missing views.
        grid_size: The number of patches along an axis, G.

    Returns:
        (B, K, G, G) the logarithm of the pixels' standard deviation over time, averaged per patch
        and divided by the standard deviation of the clip's mean image; and whether the patch is in
        the sector of a clip with several frames.
    """
    mean = _average_frames(frames, valid)
    deviation = _average_frames((frames - mean[:, :, None]).square(), valid).sqrt()
    contrast = mean.std((2, 3), keepdim=True).clamp(min=1)
    activity = functional.adaptive_avg_pool2d(deviation, grid_size) / contrast
    is_inside = functional.adaptive_avg_pool2d(mean, grid_size) > BLACK_THRESHOLD
    return (activity + MIN_ACTIVITY).log(), is_inside & (valid.sum(2) > 1)[..., None, None]


def compute_errors(reconstruction: Reconstruction) -> dict[str, list[float]]:
    """Return the columns of `metrics.RECONSTRUCTION`: RMS errors per sample, NaN if undefined."""
    is_frame_visible = reconstruction.is_visible.any((3, 4), keepdim=True)
    is_view_visible = is_frame_visible.any(2, keepdim=True)
    is_scored = reconstruction.is_scored
    regions = {
        "reconstruction_error": is_scored,
        "patch_error": is_scored & is_frame_visible,
        "frame_error": is_scored & is_view_visible & ~is_frame_visible,
        "view_error": is_scored & ~is_view_visible,
    }
    predictions = {
        "": reconstruction.model,
        "_baseline": reconstruction.mean_image,
        "_copy": reconstruction.copy,
    }
    columns = {}
    for suffix, prediction in predictions.items():
        squared_errors = (prediction - reconstruction.target).square()
        for name, region in regions.items():
            mean = (squared_errors * region).flatten(1).sum(1) / region.flatten(1).sum(1)
            columns[name + suffix] = mean.sqrt().tolist()
    del columns["patch_error_copy"], columns["view_error_copy"]  # there is nothing to copy
    return columns


def _average_frames(images: Tensor, valid: Tensor) -> Tensor:
    """Average `images` (B, K, T, H, W) over the `valid` frames; zero for a missing view."""
    weights = valid / valid.sum(2, keepdim=True).clamp(min=1)
    return (images * weights[..., None, None]).sum(2)


def _compute_relative_error(prediction: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Return the mean squared error within `mask`, divided by the mean square of `target`."""
    squared_error = ((prediction - target).square() * mask).sum()
    return squared_error / ((target.square() + MIN_TARGET_VARIANCE) * mask).sum().clamp(min=1e-6)


def _find_nearest_frames(is_visible: Tensor) -> Tensor:
    """Return the index of the nearest visible frame (B, K, T); its own if the clip has none."""
    positions = torch.arange(is_visible.shape[2], device=is_visible.device)
    distances = (positions[:, None] - positions).abs()
    return (distances + len(positions) * ~is_visible[:, :, None]).argmin(3)
