"""U-Net: the standard baseline for cavity, myocardium and atrium masks.

Leclerc et al., IEEE TMI 2019.
"""

from echo_lightning.papers.unet.module import UNet

__all__ = ["UNet"]
