"""Inference on one video: keypoints, embeddings and per-video metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from echo_lightning.data import pseudo_labels
from echo_lightning.data.study import Recording, Study
from echo_lightning.data.transforms import resize_frames, resize_points
from echo_lightning.nn.grad_cam import compute_grad_cam
from echo_lightning.papers.transporter import metrics
from echo_lightning.papers.transporter.feature_cache import FeatureMapCache
from echo_lightning.papers.transporter.network import (
    EncoderOutput,
    TransporterNetwork,
    transport_features,
)
from echo_lightning.papers.transporter.physics import REFERENCE_IMAGE_SIZE
from echo_lightning.training.steps import require_finite

BackgroundMode = Literal["none", "mean", "median"]

RECONSTRUCTION_ERROR_SCALE = 1000


@dataclass(eq=False)
class VideoInference:
    """The lazily computed outputs of the network for T frames of one video.

    Attributes:
        study: The study that contains the video.
        recording: The video, from which further frames can be read.
        frames: (T, S, S) uint8; the frames that are scored.
        frame_indices: The index of each of `frames` in the recording.
        network: The trained network.
        feature_cache: Computes and caches the network's input maps.
        background_mode: The temporal statistic of `frames` that is subtracted from every frame,
            to suppress static content such as text.
    """

    study: Study
    recording: Recording
    frames: Tensor
    frame_indices: list[int]
    network: TransporterNetwork
    feature_cache: FeatureMapCache
    background_mode: BackgroundMode

    @cached_property
    def maps(self) -> Tensor:
        """The (T, 10, M, M) input maps of `frames`."""
        # A video outside a dataset's splits is scored only once, so its maps are not stored.
        store = self.study.split is not None
        return self.feature_cache.get_maps(self.subtract_background(self.frames), store=store)

    @cached_property
    def encoder_output(self) -> EncoderOutput:
        """The features, keypoints and heatmaps of `frames`."""
        return self.network.encode_maps(self.maps)

    def read_frames(self, frame_indices: Sequence[int], for_display: bool = False) -> Tensor:
        """Read any frames of the recording, as (N, S, S) uint8 on the device of `frames`.

        With `for_display`, they are read by `Recording.read_for_display`, which masks screen text.
        """
        read = self.recording.read_for_display if for_display else self.recording.read_frames
        image_size = self.frames.shape[1]
        frames = resize_frames(read(frame_indices), (image_size, image_size))
        return torch.from_numpy(frames).to(self.frames.device)

    def subtract_background(self, frames: Tensor) -> Tensor:
        """Subtract the video's mean or median frame from uint8 `frames`, unless it is a still."""
        if self.background_mode == "none" or len(self.frames) < 2:
            return frames
        video = self.frames.float()
        background = video.mean(0) if self.background_mode == "mean" else video.quantile(0.5, 0)
        return (frames - background).clamp(min=0).round().byte()

    def compute_embeddings(self, untrained_encoder: nn.Module) -> Tensor:
        """Return (2, T, C) mean features on the CPU, from the trained and the untrained encoder."""
        feature_maps = (self.encoder_output.features, untrained_encoder(self.maps))
        embeddings = torch.stack([features.float().mean((2, 3)) for features in feature_maps])
        return require_finite(embeddings, "embedding").cpu()

    def compute_class_probabilities(self, head: nn.Module) -> list[float]:
        """Return the softmax of the mean of `head`'s logits over the frames."""
        logits = require_finite(head(self.encoder_output), "class score")
        return logits.mean(0).softmax(0).tolist()

    def compute_keynet_grad_cam(self, maps: Tensor) -> np.ndarray:
        """Return the (G, G) Grad-CAM of KeyNet's last block, for the first frame in `maps`.

        The differentiated score is the sum of the keypoints' peak logits.
        """
        # The head is linear, so the spatially pooled gradient is the sum of its weights.
        gradients = self.network.key_head.weight.sum(0, keepdim=True)
        return compute_grad_cam(self.network.keynet(maps[:1]), gradients)[0]

    def compute_reconstruction_errors(self) -> dict[str, float]:
        """Reconstruct each frame's maps from the previous frame's, and score the result.

        Returns:
            The mean squared error × 1,000, by column name, of the model, of all zeros
            (`_baseline`) and of a copy of the previous frame (`_copy`). All are NaN for a still.
        """
        name = metrics.RECONSTRUCTION.name
        columns = (name, f"{name}_baseline", f"{name}_copy")
        if len(self.maps) < 2:
            return dict.fromkeys(columns, np.nan)
        source = EncoderOutput(*(values[:-1] for values in self.encoder_output))
        target = EncoderOutput(*(values[1:] for values in self.encoder_output))
        reconstruction = self.network.refine(transport_features(source, target))
        target_maps = self.maps[1:]
        predictions = (
            require_finite(reconstruction, "reconstruction"),
            torch.zeros_like(target_maps),
            self.maps[:-1],
        )
        return {
            column: RECONSTRUCTION_ERROR_SCALE * (prediction - target_maps).square().mean().item()
            for column, prediction in zip(columns, predictions, strict=True)
        }

    def compute_structure_metrics(self, tolerance: float) -> dict[str, float]:
        """Score the keypoints and Grad-CAM against the recording's structure labels.

        Args:
            tolerance: The detection radius, in pixels of a 256-pixel frame.

        Returns:
            The mean of each metric over the annotated frames; empty if there are none.
        """
        labels_by_frame = self.recording.read_structure_labels()
        if not labels_by_frame:
            return {}
        shape = self.recording.header.shape
        radius = tolerance * max(shape) / REFERENCE_IMAGE_SIZE
        frames = self.read_frames(list(labels_by_frame))
        rows = []
        for frame, labels in zip(frames.split(1), labels_by_frame.values(), strict=True):
            maps = self.feature_cache.get_maps(self.subtract_background(frame), store=False)
            points = self._convert_to_pixels(self.network.encode_maps(maps).points)[0]
            image = resize_frames(frame.cpu().numpy(), shape)[0]
            grad_cam = self.compute_keynet_grad_cam(maps)
            rows.append(metrics.compute_frame_metrics(image, labels, points, grad_cam, radius))
        return dict(pd.DataFrame(rows).mean())

    def create_keypoint_file(self) -> dict[str, bytes]:
        """Return `{path: CSV content}`, with frame indices and pixels of the original file."""
        points = self._convert_to_pixels(self.encoder_output.points)
        file_points = self.recording.get_file_points(points)
        file_frame_indices = np.add(self.frame_indices, self.recording.first_frame)
        index = pd.MultiIndex.from_product(
            [file_frame_indices, range(file_points.shape[1])], names=["frame", "point"]
        )
        table = pd.DataFrame(file_points.reshape(-1, 2), index=index, columns=["x", "y"])
        table["sigma"] = self.network.sigma.tolist() * len(self.frame_indices)
        path = f"keypoints/{pseudo_labels.get_file_stem(self.study, self.recording)}.csv"
        return {path: table.to_csv(float_format="%.3f").encode()}

    def _convert_to_pixels(self, points: Tensor) -> np.ndarray:
        """Convert (..., 2) `points` from [-1, 1] to (x, y) pixels of the recording."""
        map_size = self.frames.shape[1] // self.feature_cache.downsample_factor
        coordinates = require_finite(points, "keypoint").double().cpu().numpy()
        map_pixels = (coordinates + 1) / 2 * (map_size - 1)
        return resize_points(map_pixels, (map_size, map_size), self.recording.header.shape)
