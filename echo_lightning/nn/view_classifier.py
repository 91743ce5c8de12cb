"""The network that recognizes apical views."""

from torch import Tensor, nn

from echo_lightning.nn.backbones import Encoder

BACKBONE = "resnet18.a1_in1k"
ENCODER_DEPTH = 4
IMAGE_SIZE = 96
# An upside-down image is `other`.
CLASSES = ("A4C", "A2C", "mirrored A4C", "mirrored A2C", "other")


class ViewClassifier(nn.Module):
    """Maps (N, 1, `IMAGE_SIZE`, `IMAGE_SIZE`) sectors in 0-1 to (N, `CLASSES`) logits."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = Encoder(BACKBONE, ENCODER_DEPTH)
        self.head = nn.Linear(self.encoder.feature_channels[-1], len(CLASSES))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.encoder(images)[-1].mean((2, 3)))
