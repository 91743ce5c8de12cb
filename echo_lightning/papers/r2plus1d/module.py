"""The R2Plus1D LightningModule: hyperparameters, loss and predictions."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from echo_lightning.data.batch import Batch
from echo_lightning.data.display import get_model_frames
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Study
from echo_lightning.data.transforms import resize_frames
from echo_lightning.errors import require
from echo_lightning.evaluation.ef import EF
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.media.sector import sample_frame_indices
from echo_lightning.nn.grad_cam import compute_grad_cam
from echo_lightning.nn.transfer import get_host_mask, scatter_rows, select_rows
from echo_lightning.papers.r2plus1d.explain import plot_grad_cam
from echo_lightning.papers.r2plus1d.network import (
    RGB_CHANNEL_COUNT,
    TORCHVISION_WIDTH,
    Backbone,
    VideoResNet,
)
from echo_lightning.training.module import EchoModule
from echo_lightning.training.optimisation import Optimisation, Optimizer, StepSchedule
from echo_lightning.training.settings import reject_unused_hyperparameters, require_ranges

LR_DECAY_FACTOR = 0.1
MIN_SIZE = 32  # pixels; the last stage's batch normalization then has 2 × 2 positions
MAX_STATISTICS_RECORDINGS = 128  # the sample size of the authors' code
MIN_PIXEL_STD = 1.0  # gray levels; prevents division by zero for constant videos


class R2Plus1D(EchoModule):
    """Ejection fraction from a video ResNet. The defaults are EchoNet-Dynamic's.

    Args:
        views: The views of a study. One network predicts from each, and the results are averaged.
        size: The height and width, in pixels, that frames are resized to.
        frames: The number of frames in a clip.
        stride: The step between a clip's frames.
        sampling: `clips`, `whole` (spread over the video) or `phases` (the labeled ED and ES).
        max_clips: The maximum number of clips per video that evaluation averages.
        subtract_mean_frame: Not in the paper: whether to subtract each clip's mean frame, which
            removes static anatomy and speeds up training from scratch.
        backbone: The name of a torchvision video model.
        width: Channels of the first stage. The Kinetics weights require 64.
        pretrained: Whether to download the Kinetics-400 weights and start from them.
        weights: A file with the state dict of `backbone`, which replaces the download.
        optimizer: `sgd` has a momentum of 0.9.
        lr: The learning rate.
        weight_decay: The weight decay coefficient.
        schedule: `step` divides `lr` by 10 at each of `lr_milestones`; or `plateau`, or `cosine`.
        lr_milestones: The epochs at which `step` reduces `lr`. If empty, `lr` is constant.
        patience: The number of validations without a 1% improvement that count as a plateau.
        monitor: The validation metric that selects the best checkpoint.

    Attributes:
        pixel_mean: The mean gray level of the training videos, from 0 to 255.
        pixel_std: The standard deviation of their gray levels.
    """

    paper = "r2plus1d"
    task = EF
    trained_settings = ("subtract_mean_frame",)
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self,
        views: tuple[str, ...] = ("A4C",),
        size: int = 112,
        frames: int = 32,
        stride: int = 2,
        sampling: Literal["clips", "whole", "phases"] = "clips",
        max_clips: int = 16,
        subtract_mean_frame: bool = False,
        backbone: Backbone = "r2plus1d_18",
        width: int = TORCHVISION_WIDTH,
        pretrained: bool = True,
        weights: str | None = None,
        optimizer: Optimizer = "sgd",
        lr: float = 1e-4,
        weight_decay: float = 1e-4,
        schedule: StepSchedule = "step",
        lr_milestones: tuple[int, ...] = (15, 30),
        patience: int = 5,
        monitor: Literal["ef_rmse", "ef_mae", "ef_r2"] = "ef_rmse",
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self._validate_hyperparameters()
        self.inputs = Inputs(views, size, frames, stride, sampling, max_clips, labels=("ef",))
        self.optimisation = Optimisation(
            optimizer,
            lr,
            weight_decay,
            schedule,
            patience,
            self.task.monitor(monitor),
            factor=LR_DECAY_FACTOR,
            milestones=lr_milestones,
        )
        self.network = VideoResNet(backbone, width)
        self.register_buffer("pixel_mean", torch.tensor(0.0))
        self.register_buffer("pixel_std", torch.tensor(255.0))

    def forward(self, frames: Tensor, valid: Tensor) -> Tensor:
        """Predict EF from N samples, each with one clip of each of K views.

        Args:
            frames: (N, K, T, S, S) uint8 gray levels.
            valid: (N, K, T) mask; False for padded frames and missing views.

        Returns:
            The (N,) EF in percent, averaged over the views that are present.
        """
        has_view = valid.any(2)
        if torch.onnx.is_in_onnx_export():  # static shapes: missing views are computed, then masked
            clips = self.standardize_clips(frames.flatten(0, 1), valid.flatten(0, 1))
            view_ef = self.network(clips).view(has_view.shape).where(has_view, 0)
            return view_ef.sum(1) / has_view.sum(1)
        is_present = np.any(get_host_mask(valid), axis=2)
        clips = self.standardize_clips(
            select_rows(frames, is_present), select_rows(valid, is_present)
        )
        return scatter_rows(self.network(clips), is_present).sum(1) / has_view.sum(1)

    def standardize_clips(self, frames: Tensor, valid: Tensor) -> Tensor:
        """Convert (N, T, S, S) gray levels to the network's (N, 3, T, S, S) input.

        Frames where the (N, T) mask `valid` is False become 0, as in the authors' code.
        """
        mask = valid[..., None, None]
        clips = (frames - self.pixel_mean) / self.pixel_std * mask
        if self.hparams["subtract_mean_frame"]:
            mean_frames = clips.sum(1, keepdim=True) / mask.sum(1, keepdim=True)
            clips = (clips - mean_frames) * mask
        return clips[:, None].repeat(1, RGB_CHANNEL_COUNT, 1, 1, 1)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return {"ef": functional.mse_loss(self(batch["frames"], batch["valid"]), batch["ef"])}

    def predict(self, batch: Batch) -> dict[str, Tensor]:
        return {"ef": self(batch["frames"], batch["valid"])}

    def explain(self, batch: Batch) -> list[Picture]:
        pictures = []
        for view_index, view in enumerate(self.inputs.views):
            valid = batch["valid"][:1, view_index]
            if not valid.any():
                continue
            clip = self.standardize_clips(get_model_frames(batch)[:1, view_index], valid)
            heatmaps = self.compute_heatmaps(clip)
            frames = batch["frames"][0, view_index].cpu().numpy()
            frame_indices = batch["index"][0, view_index].cpu().numpy()
            pictures.append(plot_grad_cam(frames, frame_indices, heatmaps, view))
        return pictures

    @torch.enable_grad()
    def compute_heatmaps(self, clip: Tensor) -> np.ndarray:
        """Compute the (T', S/8, S/8) Grad-CAM of EF for one (1, 3, T, S, S) standardized clip."""
        with torch.no_grad():
            feature_maps = self.network.extract_features(clip)
        feature_maps.requires_grad_()
        ef = self.network.regress_from_features(feature_maps)[0]
        (gradients,) = torch.autograd.grad(ef, feature_maps)
        # All time steps use the same channel weights, since striding makes their gradients uneven.
        return compute_grad_cam(feature_maps[0].transpose(0, 1), gradients.mean(2))

    def prepare_fit(self, data: EchoDataModule) -> None:
        """Also set a new model's pixel statistics and output bias from the training split."""
        is_new_model = not self.has_initial_weights
        super().prepare_fit(data)
        if is_new_model:
            mean, std = compute_pixel_statistics(data.studies["train"], self.inputs)
            self.pixel_mean.fill_(mean)
            self.pixel_std.fill_(max(std, MIN_PIXEL_STD))
            torch.nn.init.constant_(self.network.fc.bias, self.metadata.baseline["ef"])

    def _validate_hyperparameters(self) -> None:
        hparams = self.hparams
        require_ranges(hparams)
        require(
            hparams["size"] >= MIN_SIZE,
            f"--model.size must be at least {MIN_SIZE}, got {hparams['size']}",
        )
        downloads_weights = hparams["pretrained"] and not hparams["weights"]
        require(
            hparams["width"] == TORCHVISION_WIDTH or not downloads_weights,
            f"the Kinetics weights require --model.width {TORCHVISION_WIDTH}, got "
            f"{hparams['width']}; set --model.pretrained false",
        )
        if hparams["schedule"] != "step":
            reject_unused_hyperparameters(self, ["lr_milestones"], "--model.schedule step")


def compute_pixel_statistics(studies: Sequence[Study], inputs: Inputs) -> tuple[float, float]:
    """Estimate the mean and standard deviation of the gray levels, from 0 to 255.

    The sample is deterministic, so every rank computes the same values: evenly spaced frames of
    evenly spaced recordings of `inputs.views`, resized to `inputs.size`.
    """
    recordings = [
        recording
        for study in studies
        for recording in study.recordings
        if inputs.is_valid_recording(recording)
    ]
    sample_count = min(len(recordings), MAX_STATISTICS_RECORDINGS)
    moments = []
    for index in np.linspace(0, len(recordings) - 1, sample_count).astype(int):
        recording = recordings[index]
        frames = recording.read_frames(sample_frame_indices(recording.header.frame_count))
        pixels = resize_frames(frames, (inputs.size, inputs.size)).astype(np.float64)
        moments.append((pixels.mean(), np.square(pixels).mean()))
    mean, mean_square = np.mean(moments, axis=0)
    return float(mean), float(np.sqrt(max(mean_square - mean**2, 0)))
