"""EchoGNN: EF, and its ED and ES frames, from a learned graph over a video.

Mokhtari et al., ASMUS 2022.
"""

from echo_lightning.papers.echognn.module import EchoGNN

__all__ = ["EchoGNN"]
