"""GEMTrans: EF or a grade from video, by transformers over patches, frames and views.

Mokhtari et al., MICCAI MLMI 2023.
"""

from echo_lightning.papers.gemtrans.module import GEMTrans

__all__ = ["GEMTrans"]
