"""R(2+1)D: EF from a video ResNet, the baseline of EchoNet-Dynamic.

Ouyang et al., Nature 2020.
"""

from echo_lightning.papers.r2plus1d.module import R2Plus1D

__all__ = ["R2Plus1D"]
