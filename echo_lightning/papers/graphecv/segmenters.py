"""DeepLab and Mask R-CNN, the paper's alternatives to FgSegNet, built from torchvision."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import detection
from torchvision.models.segmentation.deeplabv3 import DeepLabHead
from torchvision.ops import MultiScaleRoIAlign, masks_to_boxes

from echo_lightning.nn.backbones import Encoder


class DeepLab(nn.Module):
    """DeepLabV3, from (N, 1, S, S) frames in 0-1 to (N, classes, S, S) logits.

    Args:
        backbone: The encoder's timm name.
        depth: The number of encoder scales. Atrous pooling is applied to the coarsest.
        class_count: The number of output channels.
    """

    def __init__(self, backbone: str, depth: int, class_count: int) -> None:
        super().__init__()
        self.encoder = Encoder(backbone, depth)
        self.head = DeepLabHead(
            self.encoder.feature_channels[-1], class_count, atrous_rates=(2, 4, 6)
        )
        # The global pooling branch has one value per frame, too few for batch normalization.
        self.head.set_submodule("0.convs.4.2", nn.GroupNorm(1, 256))

    def forward(self, frames: Tensor) -> Tensor:
        logits = self.head(self.encoder(frames)[-1]).float()
        return functional.interpolate(logits, frames.shape[-2:], mode="bilinear")


class MaskRCNN(nn.Module):
    """Mask R-CNN, whose (N, 1, S, S) logits are the pixelwise maximum over detected instances.

    Args:
        backbone: The encoder's timm name.
        depth: The number of encoder scales. The detector uses the coarsest.
        size: The input's height and width S, in pixels.
    """

    def __init__(self, backbone: str, depth: int, size: int) -> None:
        super().__init__()
        self.detector = detection.MaskRCNN(
            _CoarsestFeatures(Encoder(backbone, depth)),
            num_classes=2,
            min_size=size,
            max_size=size,
            image_mean=[0.0],  # the encoder normalizes
            image_std=[1.0],
            rpn_anchor_generator=detection.rpn.AnchorGenerator(
                ((size // 5, size // 3, size // 2),)
            ),
            box_roi_pool=MultiScaleRoIAlign(["0"], 7, 2),
            mask_roi_pool=MultiScaleRoIAlign(["0"], 14, 2),
            # A frame has one ventricle, so few candidates are needed.
            rpn_post_nms_top_n_train=64,
            rpn_post_nms_top_n_test=16,
            box_batch_size_per_image=16,
            box_score_thresh=0.5,
        )

    @property
    def encoder(self) -> Encoder:
        return self.detector.backbone.encoder

    def forward(self, frames: Tensor) -> Tensor:
        background = torch.zeros_like(frames[:1])  # the result for a frame without detections
        probabilities = [
            torch.cat([background, detections["masks"]]).amax(0)  # over (instances, 1, S, S)
            for detections in self.detector(list(frames))
        ]
        return torch.stack(probabilities).logit(eps=1e-4)

    def compute_losses(self, frames: Tensor, cavities: Tensor) -> dict[str, Tensor]:
        """Return the detector's five loss terms for (N, 1, S, S) boolean `cavities`."""
        targets = []
        for cavity in cavities:
            masks = cavity[cavity.flatten(1).any(1)].to(torch.uint8)  # no instance if empty
            # `masks_to_boxes` returns inclusive maxima; the detector expects exclusive ones.
            boxes = masks_to_boxes(masks) + frames.new_tensor([0, 0, 1, 1])
            labels = torch.ones(len(masks), dtype=torch.long, device=frames.device)
            targets.append({"masks": masks, "boxes": boxes, "labels": labels})
        terms = self.detector(list(frames), targets)
        return {name.removeprefix("loss_"): term for name, term in terms.items()}


class _CoarsestFeatures(nn.Module):
    """Adapt an `Encoder` to torchvision's interface for a backbone with one feature map."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.out_channels = encoder.feature_channels[-1]

    def forward(self, frames: Tensor) -> Tensor:
        return self.encoder(frames)[-1]
