"""MoViNet A0 and A1 (Kondratyuk et al., CVPR 2021), without streaming.

Submodules are named so that the checkpoints of Lorenzo Atzeni's MoViNet-pytorch load strictly.
"""

import math
from collections import OrderedDict
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.errors import UserError
from echo_lightning.nn.weights import load_strict_state_dict, read_state_dict

Variant = Literal["a0", "a1"]

WEIGHTS_URL_TEMPLATE = (
    "https://github.com/Atze00/MoViNet-pytorch/blob/main/weights/model{}_statedict_v3?raw=true"
)
FEATURE_COUNT = 2048  # the input size of the last layer
KINETICS_CLASS_COUNT = 600
UNSTRIDED_STAGE_INDEX = 3  # the first block of every other stage has a spatial stride of 2


class Architecture(NamedTuple):
    """The layer sizes of one MoViNet variant.

    Attributes:
        stem_channels: Output channels of the first convolution.
        stages: Each stage's output channels and its space-separated blocks. The block `184:533`
            expands to 184 channels and has a 5 × 3 × 3 kernel; the default kernel is 3 × 3 × 3.
        final_channels: Output channels of the last convolution before global pooling.
    """

    stem_channels: int
    stages: list[tuple[int, str]]
    final_channels: int


ARCHITECTURES: dict[Variant, Architecture] = {
    "a0": Architecture(
        stem_channels=8,
        stages=[
            (8, "24:155"),
            (32, "80 80 80"),
            (56, "184:533 112 184"),
            (56, "184:533 184 184 184"),
            (104, "384:533 280:155 280:155 344:155"),
        ],
        final_channels=480,
    ),
    "a1": Architecture(
        stem_channels=16,
        stages=[
            (16, "40:155 40"),
            (40, "96 120 96 96"),
            (64, "216:533 128 216 168 216"),
            (64, "216:533 216 216 128 128:155 216"),
            (136, "456:533 360:155 360:155 360:155 456:155 456 544:133"),
        ],
        final_channels=600,
    ),
}


class MoViNet(nn.Module):
    """A video classifier for Kinetics-600."""

    def __init__(self, variant: Variant) -> None:
        super().__init__()
        self.variant = variant
        architecture = ARCHITECTURES[variant]
        in_channels = architecture.stem_channels
        self.conv1 = ConvNormActivation(3, in_channels, (1, 3, 3), stride=2)
        blocks: OrderedDict[str, nn.Module] = OrderedDict()
        for stage_index, (out_channels, block_specs) in enumerate(architecture.stages):
            for block_index, block_spec in enumerate(block_specs.split()):
                expanded_channels, _, kernel_digits = block_spec.partition(":")
                kernel_size = tuple(map(int, kernel_digits or "333"))
                stride = 2 if block_index == 0 and stage_index != UNSTRIDED_STAGE_INDEX else 1
                blocks[f"b{stage_index}_l{block_index}"] = InvertedBottleneck(
                    in_channels, int(expanded_channels), out_channels, kernel_size, stride
                )
                in_channels = out_channels
        self.blocks = nn.Sequential(blocks)
        self.conv7 = ConvNormActivation(in_channels, architecture.final_channels)
        self.classifier = nn.Sequential(
            ConvNormActivation(
                architecture.final_channels, FEATURE_COUNT, use_norm=False, use_silu=False
            ),
            nn.SiLU(),
            nn.Dropout(0.2),
            ConvNormActivation(FEATURE_COUNT, KINETICS_CLASS_COUNT, use_norm=False, use_silu=False),
        )
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, clips: Tensor) -> Tensor:
        """Return the (N, 600) logits of (N, 3, T, H, W) `clips`."""
        pooled_features = self.compute_feature_maps(clips).mean((2, 3, 4), keepdim=True)
        return self.classifier(pooled_features).flatten(1)

    def compute_feature_maps(self, clips: Tensor) -> Tensor:
        """Convert (N, 3, T, H, W) `clips` to (N, C, T, H / 32, W / 32) feature maps."""
        clips = clips.contiguous(memory_format=torch.channels_last_3d)
        return self.conv7(self.blocks(self.conv1(clips)))

    def load_pretrained(self, weights_path: str | None) -> None:
        """Load a MoViNet-pytorch checkpoint from `weights_path`, or download it if that is None.

        Raises:
            UserError: If the download fails, or a key or shape does not match this variant.
        """
        name = f"MoViNet {self.variant.upper()}"
        if weights_path:
            state_dict = read_state_dict(weights_path)
            source = f"--model.weights {weights_path}"
        else:
            state_dict = self._download_state_dict()
            source = f"the pretrained {name}"
        # MoViNet-pytorch nests each convolution and its BatchNorm in a `conv_1` submodule.
        state_dict = {key.replace(".conv_1.", "."): tensor for key, tensor in state_dict.items()}
        hint = f"it must be {name} from {self._weights_url}"
        load_strict_state_dict(self, state_dict, source, hint)

    @property
    def _weights_url(self) -> str:
        return WEIGHTS_URL_TEMPLATE.format(self.variant.upper())

    def _download_state_dict(self) -> dict[str, Tensor]:
        try:
            return torch.hub.load_state_dict_from_url(
                self._weights_url, map_location="cpu", weights_only=True
            )
        except Exception as error:  # a connection error, or an HTML page instead of a checkpoint
            cause = str(error).strip().partition("\n")[0]
            raise UserError(
                f"could not download the pretrained MoViNet ({cause}). Download "
                f"{self._weights_url} on another machine and pass it as --model.weights FILE"
            ) from error


class InvertedBottleneck(nn.Module):
    """A residual block, `shortcut(x) + alpha * branch(x)`, whose learned `alpha` starts at 0.

    Args:
        in_channels: Number of input channels.
        expanded_channels: Number of channels in the depthwise convolution.
        out_channels: Number of output channels.
        kernel_size: The (time, height, width) size of the depthwise kernel.
        stride: The spatial stride, 1 or 2.
    """

    def __init__(
        self,
        in_channels: int,
        expanded_channels: int,
        out_channels: int,
        kernel_size: tuple[int, ...],
        stride: int,
    ) -> None:
        super().__init__()
        self.expand = ConvNormActivation(in_channels, expanded_channels)
        self.deep = ConvNormActivation(  # the depthwise convolution
            expanded_channels, expanded_channels, kernel_size, stride, groups=expanded_channels
        )
        self.se = SqueezeExcitation(expanded_channels)
        self.project = ConvNormActivation(expanded_channels, out_channels, use_silu=False)
        self.res: nn.Module  # the shortcut
        if stride > 1:
            projection = ConvNormActivation(in_channels, out_channels, use_silu=False)
            self.res = nn.Sequential(SamePaddingAvgPool(), projection)
        else:
            self.res = nn.Identity()
        self.alpha = nn.Parameter(torch.tensor(0.0))

    def forward(self, x: Tensor) -> Tensor:
        return self.res(x) + self.alpha * self.project(self.se(self.deep(self.expand(x))))


class SqueezeExcitation(nn.Module):
    """Gate each channel of an (N, C, T, H, W) input, based on its mean over time and space."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        # A quarter of the channels, rounded to a multiple of 8, but reduced by at most 10%.
        reduced_channels = channel_count // 4
        hidden_channels = max((reduced_channels + 4) // 8 * 8, 8)
        if hidden_channels < 0.9 * reduced_channels:
            hidden_channels += 8
        self.fc1 = ConvNormActivation(channel_count, hidden_channels, use_norm=False)
        self.fc2 = ConvNormActivation(
            hidden_channels, channel_count, use_norm=False, use_silu=False
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.fc2(self.fc1(x.mean((2, 3, 4), keepdim=True))).sigmoid()


class ConvNormActivation(nn.Module):
    """A 3D convolution with TensorFlow's "same" padding, followed by BatchNorm and SiLU.

    Args:
        in_channels: Number of input channels.
        out_channels: Number of output channels.
        kernel_size: The (time, height, width) size of the kernel. Width must equal height.
        stride: The spatial stride. The temporal stride is always 1.
        groups: Number of convolution groups.
        use_norm: Apply BatchNorm; otherwise the convolution has a bias.
        use_silu: Apply SiLU.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: tuple[int, ...] = (1, 1, 1),
        stride: int = 1,
        groups: int = 1,
        use_norm: bool = True,
        use_silu: bool = True,
    ) -> None:
        super().__init__()
        temporal_size, spatial_size, _ = kernel_size
        self.use_silu = use_silu
        self.conv3d = nn.Conv3d(
            in_channels,
            out_channels,
            kernel_size=(temporal_size, spatial_size, spatial_size),
            stride=(1, stride, stride),
            groups=groups,
            bias=not use_norm,
        )
        self.norm = nn.BatchNorm3d(out_channels, eps=1e-3) if use_norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv3d
        row_padding = self._compute_total_padding(x.shape[3])
        column_padding = self._compute_total_padding(x.shape[4])
        if row_padding % 2 or column_padding % 2:  # the extra pixel is at the bottom and right
            x = functional.pad(x, (0, column_padding % 2, 0, row_padding % 2))
        time_padding = conv.kernel_size[0] // 2
        if x.shape[2] <= 2 * time_padding:
            # oneDNN computes incorrect bfloat16 gradients for a clip shorter than the kernel.
            x = functional.pad(x, (0, 0, 0, 0, time_padding, time_padding))
            time_padding = 0
        padding = (time_padding, row_padding // 2, column_padding // 2)
        x = functional.conv3d(x, conv.weight, conv.bias, conv.stride, padding, groups=conv.groups)
        x = self.norm(x)
        return functional.silu(x) if self.use_silu else x

    def _compute_total_padding(self, input_size: int) -> int:
        """Return the padding of one spatial axis, in pixels, summed over both of its ends."""
        stride = self.conv3d.stride[1]
        output_size = math.ceil(input_size / stride)
        return max((output_size - 1) * stride + self.conv3d.kernel_size[1] - input_size, 0)


class SamePaddingAvgPool(nn.Module):
    """Average 3 × 3 windows of each frame at stride 2, excluding the "same" padding."""

    def forward(self, x: Tensor) -> Tensor:
        frames = x.transpose(1, 2).flatten(0, 1)
        padding = (x.shape[3] % 2, x.shape[4] % 2)
        frames = functional.avg_pool2d(
            frames, 3, stride=2, padding=padding, ceil_mode=True, count_include_pad=False
        )
        return frames.unflatten(0, (x.shape[0], -1)).transpose(1, 2)
