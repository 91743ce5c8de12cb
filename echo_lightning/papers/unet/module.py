"""The U-Net baseline's hyperparameters and loss."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from echo_lightning import lightning_compat
from echo_lightning.cardiac.masks import ATRIUM, CAVITY, WALL
from echo_lightning.cardiac.volumes import VolumeMethod
from echo_lightning.data.batch import Batch
from echo_lightning.data.sampling import Inputs
from echo_lightning.errors import require
from echo_lightning.nn import cpu_convolution, segmentation_losses, unet
from echo_lightning.training.optimisation import Optimisation, Optimizer, Schedule
from echo_lightning.training.segmentation import RecordingFrames, normalize_frames
from echo_lightning.training.settings import require_ranges
from echo_lightning.training.ventricle import metrics
from echo_lightning.training.ventricle.inference import VentricleInference
from echo_lightning.training.ventricle.module import VentricleModule

MIN_SIZE = 32
SIZE_STEP = 16  # pixels by which progressive resizing grows the training images
RESIZING_FRACTION = 0.75  # of the fit; the rest trains at the full size


class UNet(VentricleModule[VentricleInference]):
    """Cavity, myocardium and left atrium masks of single frames, with EF and volumes from them.

    A structure that the training masks lack is not predicted.

    Args:
        views: The views to segment. Two apical ones give a biplane EF.
        size: Frames are resized to `size` × `size` pixels.
        start_size: Progressive resizing: train at this size first, and grow to `size`.
        frames: Annotated frames of each video in a training sample.
        backbone: The encoder: a convolutional timm model, with the tag of its weights.
        pretrained: Download the encoder's weights.
        weights: A file of the encoder's weights, instead of the download.
        encoder_depth: The number of the backbone's scales to use.
        decoder_widths: The channels of each decoder block, from coarse to fine.
        tta: Average the logits of each measured frame over five rotations and scales.
        temporal_smoothing: Regularize a video's masks over time, instead of using `tta` on it.
        ef_method: The volume formula; by default that of the dataset's EF labels.
        ef_frames: Measure at the `beats` detected in the area curve, or the `labelled` ED and ES.
        optimizer: `adam` adds weight decay to the gradient; `adamw` decouples it.
        lr: The learning rate.
        weight_decay: See `optimizer`.
        schedule: A warmup and `cosine` decay, `constant`, or halving on a `plateau` of Dice.
        patience: Validations without a better Dice that make a plateau.
    """

    paper = "unet"
    task = metrics.create_ventricle_task()
    structures = (CAVITY, WALL, ATRIUM)
    requires_float32_inputs = True

    def __init__(
        self,
        views: tuple[str, ...] = ("A4C",),
        size: int = 256,
        start_size: int | None = None,
        frames: int = 1,
        backbone: str = "resnet18.a1_in1k",
        pretrained: bool = True,
        weights: str | None = None,
        encoder_depth: int = 4,
        decoder_widths: tuple[int, ...] = (64, 32),
        tta: bool = True,
        temporal_smoothing: bool = False,
        ef_method: VolumeMethod | None = None,
        ef_frames: Literal["beats", "labelled"] = "beats",
        optimizer: Optimizer = "adamw",
        lr: float = 2e-3,
        weight_decay: float = 0.2,
        schedule: Schedule = "cosine",
        patience: int = 10,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        require_ranges(self.hparams, positive=("frames",))
        for name, value in (("size", size), ("start_size", start_size or size)):
            require(value >= MIN_SIZE, f"--model.{name} must be at least {MIN_SIZE}, got {value}")
        self.inputs = Inputs(
            views,
            size,
            frames=max(frames, 2),  # validation between epochs scores both ED and ES
            sampling="traced",
            labels=("cavity",),
            training_frame_count=frames,
        )
        self.optimisation = Optimisation(
            optimizer, lr, weight_decay, schedule, patience, metrics.DICE, threshold=1e-4
        )
        self.network = unet.UNet(backbone, encoder_depth, decoder_widths, len(self.structures))
        self.network.to(memory_format=torch.channels_last)
        cpu_convolution.optimize_convolutions(self.network)
        self.uses_tta = tta
        self.uses_temporal_smoothing = temporal_smoothing

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        frames, targets = self.select_annotated_frames(batch)
        images = normalize_frames(frames)
        size = self.get_training_size() if self.training else self.inputs.size
        if size != self.inputs.size:
            images, targets = (
                functional.interpolate(tensor, size, mode="bilinear", antialias=True)
                for tensor in (images, targets)
            )
        logits = segmentation_losses.ignore_unannotated_classes(self.network(images), targets)
        return {"mask": segmentation_losses.compute_dice_cross_entropy(logits, targets)}

    def infer_recording(self, video: RecordingFrames) -> VentricleInference:
        return VentricleInference(**self.get_inference_arguments(video))

    def get_training_size(self) -> int:
        """Return the image size of the current training step, from `start_size` up to `size`."""
        sizes = range(self.hparams["start_size"] or self.inputs.size, self.inputs.size, SIZE_STEP)
        if not sizes or not (trainer := lightning_compat.get_attached_trainer(self)):
            return self.inputs.size
        resizing_steps = RESIZING_FRACTION * trainer.estimated_stepping_batches
        if not self.global_step < resizing_steps < math.inf:  # an unlimited fit is not resized
            return self.inputs.size
        return sizes[int(len(sizes) * self.global_step / resizing_steps)]
