"""PulseHeart's two backbones: a video network, and an image network that is applied per frame."""

from abc import ABC, abstractmethod
from typing import Any

import timm
import torch
from torch import Tensor, nn

from echo_lightning.errors import require
from echo_lightning.nn.backbones import Encoder, InputNormalization, get_pretrained_state_dict
from echo_lightning.papers.pulseheart.movinet import FEATURE_COUNT, MoViNet, Variant

MOVINET_VARIANTS: dict[str, Variant] = {"movinet-a0": "a0", "movinet-a1": "a1"}
KINETICS_MEAN = (0.43216, 0.394666, 0.37645)
KINETICS_STD = (0.22803, 0.22145, 0.216989)
VARIANCE_EPSILON = 1e-8  # keeps the gradient of the square root finite at zero variance


class Backbone(nn.Module, ABC):
    """Encodes (N, T, S, S) grayscale clips in [0, 1].

    Attributes:
        channel_count: The number of channels of each frame's feature map.
        feature_count: The number of features of each clip.
    """

    channel_count: int
    feature_count: int

    def forward(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N, `feature_count`) clip features, and the maps of the N·T frames."""
        feature_maps = self.compute_feature_maps(clips)
        return self.pool_feature_maps(feature_maps, clips.shape[1]), feature_maps

    @abstractmethod
    def compute_feature_maps(self, clips: Tensor) -> Tensor:
        """Return one feature map for each of the N·T frames."""

    @abstractmethod
    def pool_feature_maps(self, feature_maps: Tensor, frame_count: int) -> Tensor:
        """Reduce the maps of each clip's `frame_count` frames to (N, `feature_count`)."""


class VideoBackbone(Backbone):
    """A MoViNet, up to the 2048 features before its last layer.

    Args:
        variant: The MoViNet architecture.
        normalize: Standardize the input with the Kinetics statistics; otherwise keep it in [0, 1].
    """

    def __init__(self, variant: Variant, normalize: bool) -> None:
        super().__init__()
        self.network = MoViNet(variant)
        mean = KINETICS_MEAN if normalize else (0.0, 0.0, 0.0)
        std = KINETICS_STD if normalize else (1.0, 1.0, 1.0)
        self.standardise = InputNormalization(mean, std)
        self.feature_count = FEATURE_COUNT
        self.channel_count = self.network.conv7.conv3d.out_channels

    def compute_feature_maps(self, clips: Tensor) -> Tensor:
        """Convert (N, T, S, S) `clips` to (N·T, `channel_count`, G, G) feature maps."""
        rgb_frames = self.standardise(clips.flatten(0, 1)[:, None])
        rgb_clips = rgb_frames.unflatten(0, clips.shape[:2]).transpose(1, 2)
        return self.network.compute_feature_maps(rgb_clips).transpose(1, 2).flatten(0, 1)

    def pool_feature_maps(self, feature_maps: Tensor, frame_count: int) -> Tensor:
        """Average over space and each clip's `frame_count` frames, and project to (N, 2048)."""
        clip_means = feature_maps.mean((2, 3)).unflatten(0, (-1, frame_count)).mean(1)
        return self.network.classifier[:2](clip_means[..., None, None, None]).flatten(1)

    def compute_kinetics_logits(self, features: Tensor) -> Tensor:
        """Apply the last layer to (N, 2048) `features`, giving (N, 600) Kinetics logits."""
        return self.network.classifier[3](features[..., None, None, None]).flatten(1)

    def load_pretrained(self, weights_path: str | None) -> None:
        """Load the weights in `weights_path`, or download them if it is None."""
        self.network.load_pretrained(weights_path)


class FrameBackbone(Backbone):
    """A timm image model that encodes each frame separately.

    EF depends on the differences between frames, which a temporal mean discards. The clip features
    therefore concatenate that mean with a measure of temporal change.

    Args:
        name: A timm model name, optionally with the tag of its weights.
        depth: The number of scales of a convolutional model to use; None for the complete model.
        image_size: The frame size in pixels, for a model with a fixed input size.
        is_phase_pair: Whether each clip is an ED and an ES frame. If so, the temporal change is
            the first frame's features minus the last's; otherwise it is the standard deviation.
    """

    def __init__(self, name: str, depth: int | None, image_size: int, is_phase_pair: bool) -> None:
        super().__init__()
        require(
            timm.is_model(name),
            f"--model.backbone {name} is not movinet-a0, movinet-a1 or a timm model",
        )
        self.name = name
        self.depth = depth
        self.is_phase_pair = is_phase_pair
        self.timm_options: dict[str, Any] = {"num_classes": 0}
        self.network: Any
        if depth:
            self.network = Encoder(name, depth)
            self.channel_count = self.network.feature_channels[-1]
            self.feature_count = 2 * self.channel_count
        else:
            pretrained_config: Any = timm.get_pretrained_cfg(name)
            if pretrained_config.fixed_input_size:
                self.timm_options["img_size"] = image_size
            self.network = timm.create_model(name, **self.timm_options)
            self.standardise = InputNormalization(pretrained_config.mean, pretrained_config.std)
            self.channel_count = self.network.num_features
            self.feature_count = 2 * self.network.head_hidden_size

    def compute_feature_maps(self, clips: Tensor) -> Tensor:
        """Convert (N, T, S, S) `clips` to (N·T, C, G, G) maps, or to a transformer's tokens."""
        frames = clips.flatten(0, 1)[:, None]
        if self.depth:
            return self.network(frames)[-1]
        return self.network.forward_features(self.standardise(frames))

    def pool_feature_maps(self, feature_maps: Tensor, frame_count: int) -> Tensor:
        """Reduce the maps of each clip's `frame_count` frames to (N, `feature_count`)."""
        if self.depth:
            frame_features = feature_maps.mean((2, 3))
        else:
            frame_features = self.network.forward_head(feature_maps, pre_logits=True)
        frame_features = frame_features.float().unflatten(0, (-1, frame_count))
        std = (frame_features.var(1, correction=0) + VARIANCE_EPSILON).sqrt()
        mean = frame_features.mean(1)
        change = frame_features[:, 0] - frame_features[:, -1] if self.is_phase_pair else std
        return torch.cat([mean, change], 1)

    def load_pretrained(self, weights_path: str | None) -> None:
        """Load the weights in `weights_path`, or download them if it is None."""
        if self.depth:
            self.network.load_pretrained(weights_path)
        else:
            state_dict = get_pretrained_state_dict(self.name, weights_path, **self.timm_options)
            self.network.load_state_dict(state_dict)
