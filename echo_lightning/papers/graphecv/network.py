"""FgSegNet_S, the paper's segmenter, in plain torch."""

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.nn.backbones import InputNormalization, download_state_dict
from echo_lightning.nn.weights import load_strict_state_dict, read_state_dict

VGG = "vgg16.tv_in1k"
# VGG-16's first ten convolutions: each one's width, and its index in timm's `features`.
WIDTHS = (64, 64, 128, 128, 256, 256, 256, 512, 512, 512)
LAYER_INDICES = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21)
POOLED_LAYER_INDICES = (2, 7)  # VGG's third max pooling is omitted, so the stride is 4
LAST_BLOCK_WIDTH = WIDTHS[-1]  # only this block is fine-tuned, and only it has dropout
BRANCH_WIDTH = 64
BRANCH_DILATIONS = (1, 4, 8, 16)
POOLING_WIDTH = BRANCH_WIDTH * (1 + len(BRANCH_DILATIONS))
# The decoder's groups of transposed convolutions, as (kernel size, width). Size 5 has stride 2.
DECODER_GROUPS = (
    ((1, 64), (3, 64), (1, 512)),
    ((1, 64), (5, 64), (1, 256)),
    ((1, 64), (3, 64), (1, 128)),
    ((5, 64),),
)
L2_WEIGHT = 5e-4


class FgSegNet(nn.Module):
    """Map (N, 1, S, S) frames in 0-1 to (N, classes, S, S) logits. S is a multiple of 4.

    Args:
        class_count: The number of output channels.
        pretrained: Whether to freeze the first three VGG blocks, for use with `load_pretrained`.
    """

    def __init__(self, class_count: int = 1, pretrained: bool = True) -> None:
        super().__init__()
        self.standardise = InputNormalization(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        self.features = nn.ModuleDict()
        for index, in_channels, width in zip(LAYER_INDICES, (3, *WIDTHS), WIDTHS, strict=False):
            layer = nn.Conv2d(in_channels, width, 3, padding=1)
            is_trainable = width == LAST_BLOCK_WIDTH or not pretrained
            self.features[str(index)] = layer.requires_grad_(is_trainable)
        self.pooling = FeaturePooling(LAST_BLOCK_WIDTH)
        self.decoder = nn.ModuleList()
        in_channels = POOLING_WIDTH
        for group in DECODER_GROUPS:
            layers: list[nn.Module] = []
            for kernel_size, width in group:
                stride = 2 if kernel_size == 5 else 1
                convolution = nn.ConvTranspose2d(
                    in_channels,
                    width,
                    kernel_size,
                    stride,
                    padding=kernel_size // 2,
                    output_padding=stride - 1,
                )
                layers.append(convolution)
                layers.append(nn.ReLU(inplace=True))
                in_channels = width
            self.decoder.append(nn.Sequential(*layers))
        self.head = nn.ConvTranspose2d(in_channels, class_count, 1)
        # Keras's default initialization, with which the paper's recipe was tuned.
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.get_parameter("bias"))

    def forward(self, frames: Tensor) -> Tensor:
        x = self.standardise(frames)
        for index, layer in self.features.items():
            x = layer(x).relu_()
            if int(index) in POOLED_LAYER_INDICES:
                x = functional.max_pool2d(x, 2)
            if layer.out_channels == LAST_BLOCK_WIDTH:
                x = functional.dropout(x, 0.5, self.training)
        x = self.pooling(x)
        for group in self.decoder:
            x = group(x)
        return self.head(x).float()

    def compute_l2_penalty(self) -> Tensor:
        """Return the weighted L2 penalty on the first layer of each decoder group."""
        weights = (group.get_parameter("0.weight") for group in self.decoder)
        return L2_WEIGHT * torch.stack([weight.square().sum() for weight in weights]).sum()

    def load_pretrained(self, file: str | None) -> None:
        """Load the encoder from a `file` of timm's VGG-16 weights, or download them if None."""
        weights = read_state_dict(file) if file else download_state_dict(VGG)
        encoder_weights = {
            name: weights[f"features.{name}"]
            for name in self.features.state_dict()
            if f"features.{name}" in weights
        }
        source = f"--model.weights {file}"
        load_strict_state_dict(self.features, encoder_weights, source, f"it must be timm's {VGG}")


class FeaturePooling(nn.Module):
    """Five parallel branches: 2×2 max pooling, and convolutions with dilations up to 16."""

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        # Zero padding does not change the maximum, because the input follows a ReLU.
        pool = nn.Sequential(
            nn.ZeroPad2d((0, 1, 0, 1)), nn.MaxPool2d(2, 1), nn.Conv2d(in_channels, BRANCH_WIDTH, 1)
        )
        dilated = (
            nn.Conv2d(in_channels, BRANCH_WIDTH, 3, padding=dilation, dilation=dilation)
            for dilation in BRANCH_DILATIONS
        )
        self.branches = nn.ModuleList([pool, *dilated])
        # Post-processes the concatenated branches. The attribute name is a state-dict key.
        self.finish = nn.Sequential(nn.BatchNorm2d(POOLING_WIDTH), nn.ReLU(), nn.Dropout2d(0.25))

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(torch.cat([branch(x) for branch in self.branches], dim=1))
