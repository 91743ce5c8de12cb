"""Myocardial infarction detection from the motion of the ventricular wall's segments.

Degerli et al., IEEE Access 2021.
"""

from echo_lightning.papers.mi.module import WallMotion

__all__ = ["WallMotion"]
