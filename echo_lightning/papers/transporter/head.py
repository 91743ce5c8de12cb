"""The classification head that is trained jointly with the reconstruction."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from echo_lightning.papers.transporter.network import EncoderOutput

SHARED_BLOCK_COUNT = 2  # RefineNet's blocks before its first upsampling
MIN_HEATMAP_SUM = 1e-3  # a narrow heatmap can fall between the grid's points


class ClassificationHead(nn.Module):
    """A copy of RefineNet's first blocks, pooled over the frame and at the keypoints.

    Args:
        refine: The RefineNet whose architecture and initial weights are copied.
        width: The number of output channels of the copied blocks.
        class_count: The number of classes.
    """

    def __init__(self, refine: nn.Sequential, width: int, class_count: int) -> None:
        super().__init__()
        self.blocks = deepcopy(refine[:SHARED_BLOCK_COUNT])
        self.classifier = nn.Linear(2 * width, class_count)

    def forward(self, encoded: EncoderOutput) -> Tensor:
        """Return the (N, classes) float32 logits of N encoded frames.

        The gradient reaches KeyNet through the heatmaps, which weight the second pooling.
        """
        features = self.blocks(encoded.features).float()
        weights = encoded.heatmaps.abs().sum(1, keepdim=True)  # a learned strength may be negative
        weight_sums = weights.sum((2, 3)).clamp(min=MIN_HEATMAP_SUM)
        keypoint_features = (features * weights).sum((2, 3)) / weight_sums
        return self.classifier(torch.cat([features.mean((2, 3)), keypoint_features], 1)).float()

    def create_initial_state(self, state_dict: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the `head.*` entries for the `state_dict` of a Transporter that has no head.

        The blocks take its trained RefineNet's weights, and the classifier keeps its own.
        """
        return {
            f"head.{key}": state_dict.get(key.replace("blocks.", "network.refine."), value)
            for key, value in self.state_dict().items()
        }
