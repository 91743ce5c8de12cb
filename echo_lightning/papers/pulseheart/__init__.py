"""PulseHeart: ejection fraction classification with a pretrained video network.

Decoodt et al., Diagnostics 2024.
"""

from echo_lightning.papers.pulseheart.module import PulseHeart

__all__ = ["PulseHeart"]
