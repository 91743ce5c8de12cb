"""Simulated ultrasound videos with exact ground truth, as NumPy arrays."""

from echo_lightning.phantom.heart import Heart
from echo_lightning.phantom.scan import Scan

__all__ = ["Heart", "Scan"]
