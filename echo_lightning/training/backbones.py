"""The documented import path of `Encoder`, which is defined in `echo_lightning.nn.backbones`."""

from echo_lightning.nn.backbones import Encoder

__all__ = ["Encoder"]
