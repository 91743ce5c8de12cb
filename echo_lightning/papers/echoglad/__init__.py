"""EchoGLAD: wall thickness and cavity diameter, from a graph over nested grids.

Mokhtari et al., MICCAI 2023.
"""

from echo_lightning.papers.echoglad.module import EchoGLAD

__all__ = ["EchoGLAD"]
