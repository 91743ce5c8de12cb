"""torchvision's 18-layer video ResNets, with a configurable width and one output."""

from typing import Literal

import torch
from torch import Tensor, nn
from torchvision.models import get_model_weights
from torchvision.models.video.resnet import BasicBlock, Conv2Plus1D, Conv3DNoTemporal, Conv3DSimple

from echo_lightning.errors import UserError
from echo_lightning.nn.cpu_convolution import optimize_convolutions
from echo_lightning.nn.weights import load_strict_state_dict, read_state_dict

Backbone = Literal["r2plus1d_18", "r3d_18", "mc3_18"]

# The convolution class of each of the four stages.
STAGE_CONVOLUTIONS = {
    "r2plus1d_18": (Conv2Plus1D,) * 4,
    "r3d_18": (Conv3DSimple,) * 4,
    "mc3_18": (Conv3DSimple, Conv3DNoTemporal, Conv3DNoTemporal, Conv3DNoTemporal),
}
TORCHVISION_WIDTH = 64  # channels of the stem and of the first stage
TORCHVISION_STEM_HIDDEN_WIDTH = 45  # channels between the two convolutions of the (2+1)D stem
RGB_CHANNEL_COUNT = 3
MIN_CHANNELS_LAST_WIDTH = 32  # on a CPU, that memory format slows a narrow network down


class VideoResNet(nn.Module):
    """A video ResNet-18 that regresses one value from each clip.

    torchvision's `VideoResNet` has fixed channel counts, so this class assembles its blocks. At
    `TORCHVISION_WIDTH`, the state dict and, up to rounding, the outputs are torchvision's.

    Args:
        backbone: The name of the torchvision model.
        width: Channels of the first stage. Each further stage doubles them.
    """

    def __init__(self, backbone: Backbone, width: int) -> None:
        super().__init__()
        self.backbone = backbone
        convolutions = STAGE_CONVOLUTIONS[backbone]
        # The attribute names are the keys of torchvision's state dict.
        self.stem = create_stem(backbone, width)
        self.layer1 = create_stage(convolutions[0], width, width, stride=1)
        self.layer2 = create_stage(convolutions[1], width, 2 * width, stride=2)
        self.layer3 = create_stage(convolutions[2], 2 * width, 4 * width, stride=2)
        self.layer4 = create_stage(convolutions[3], 4 * width, 8 * width, stride=2)
        self.fc = nn.Linear(8 * width, 1)
        for module in self.modules():
            if isinstance(module, nn.Conv3d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        self.is_channels_last = width >= MIN_CHANNELS_LAST_WIDTH
        if self.is_channels_last:
            self.to(memory_format=torch.channels_last_3d)
            optimize_convolutions(self)

    def forward(self, clips: Tensor) -> Tensor:
        """Return the (N,) float32 outputs for (N, 3, T, S, S) standardized clips."""
        return self.regress_from_features(self.extract_features(clips))

    def extract_features(self, clips: Tensor) -> Tensor:
        """Return the third stage's (N, C, T', S/8, S/8) feature maps of (N, 3, T, S, S) clips."""
        if self.is_channels_last:
            clips = clips.contiguous(memory_format=torch.channels_last_3d)
        return self.layer3(self.layer2(self.layer1(self.stem(clips))))

    def regress_from_features(self, feature_maps: Tensor) -> Tensor:
        """Return the (N,) float32 outputs for the result of `extract_features`."""
        embeddings = self.layer4(feature_maps).mean((2, 3, 4))
        # Autocast would run `fc` in bfloat16, which rounds an EF of 65 to a multiple of 0.5.
        return (embeddings.float() * self.fc.weight).sum(1) + self.fc.bias

    def load_pretrained(self, weights_path: str | None) -> None:
        """Load every layer except `fc` from `weights_path`, or download it if that is None.

        Raises:
            UserError: If the weights cannot be read or do not match the network.
        """
        if weights_path:
            state_dict = read_state_dict(weights_path)
            source = f"--model.weights {weights_path}"
        else:
            state_dict = download_kinetics_state_dict(self.backbone)
            source = f"the pretrained {self.backbone}"
        state_dict |= self.fc.state_dict(prefix="fc.")
        hint = f"it must be torchvision's {self.backbone}, at the same --model.width"
        load_strict_state_dict(self, state_dict, source, hint)


def create_stem(backbone: Backbone, width: int) -> nn.Sequential:
    """Create the stem of `backbone`, with `width` output channels and a spatial stride of 2."""
    if backbone == "r2plus1d_18":
        hidden_width = round(width * TORCHVISION_STEM_HIDDEN_WIDTH / TORCHVISION_WIDTH)
        convolutions = [
            nn.Conv3d(RGB_CHANNEL_COUNT, hidden_width, (1, 7, 7), (1, 2, 2), (0, 3, 3), bias=False),
            nn.Conv3d(hidden_width, width, (3, 1, 1), padding=(1, 0, 0), bias=False),
        ]
    else:
        convolutions = [
            nn.Conv3d(RGB_CHANNEL_COUNT, width, (3, 7, 7), (1, 2, 2), (1, 3, 3), bias=False)
        ]
    stem = nn.Sequential()
    for convolution in convolutions:
        stem.extend([convolution, nn.BatchNorm3d(convolution.out_channels), nn.ReLU(inplace=True)])
    return stem


def create_stage(
    convolution_class: type[Conv3DSimple], in_channels: int, out_channels: int, stride: int
) -> nn.Sequential:
    """Create two residual blocks. If `stride` is not 1, the first has a projection shortcut."""
    shortcut = None
    if stride != 1:
        shortcut_stride = convolution_class.get_downsample_stride(stride)
        shortcut = nn.Sequential(
            nn.Conv3d(in_channels, out_channels, 1, shortcut_stride, bias=False),
            nn.BatchNorm3d(out_channels),
        )
    return nn.Sequential(
        BasicBlock(in_channels, out_channels, convolution_class, stride, shortcut),
        BasicBlock(out_channels, out_channels, convolution_class),
    )


def download_kinetics_state_dict(backbone: Backbone) -> dict[str, Tensor]:
    """Download, or read from torch's cache, the Kinetics-400 state dict of `backbone`.

    Raises:
        UserError: If the download fails or its hash does not match.
    """
    weights = get_model_weights(backbone)["KINETICS400_V1"]
    try:
        return dict(weights.get_state_dict(check_hash=True, weights_only=True))
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"could not download the pretrained {backbone} ({error}). Download {weights.url} on "
            "another machine and pass it as --model.weights FILE, or set --model.pretrained false"
        ) from error
