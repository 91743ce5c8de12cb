"""The ultrasound Transporter: unsupervised keypoint detection in lung or wrist video.

Tripathi et al., arXiv 2109.06346.
"""

from echo_lightning.papers.transporter.module import Transporter

__all__ = ["Transporter"]
