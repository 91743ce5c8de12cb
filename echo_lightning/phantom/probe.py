"""Ultrasound image formation: speckle, sector geometry, attenuation and shadowing."""

import cv2
import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating]
SECTOR_HALF_ANGLE = np.radians(42)
NOISE_AMPLITUDE = 0.04  # of the additive uniform noise, relative to the maximum intensity


def apply_speckle(echogenicity: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Blur an (H, W) echogenicity map and multiply it by speckle with a mean of 1.

    Speckle is the magnitude of the summed complex echoes of many scatterers. Its correlation
    length is greater across the beam than along it.
    """
    scatterers = rng.standard_normal((*echogenicity.shape, 2), np.float32)
    summed_echoes = cv2.GaussianBlur(scatterers, (0, 0), sigmaX=1.3, sigmaY=0.8)
    speckle = np.linalg.norm(summed_echoes, axis=-1)
    return cv2.GaussianBlur(echogenicity, (0, 0), 1.0) * speckle / speckle.mean()


def sample_gain_map(
    x: FloatArray, y: FloatArray, max_depth: float, rng: np.random.Generator
) -> FloatArray:
    """Sample a sector-shaped gain map with depth attenuation and one acoustic shadow.

    Args:
        x: (H, W) lateral offset of each pixel from the probe, in mm.
        y: (H, W) depth of each pixel, in mm.
        max_depth: Radius of the sector in mm.
        rng: Source of the attenuation, the shadow and the overall gain.

    Returns:
        (H, W) float32 gain, which is 0 outside the sector.
    """
    distance = np.hypot(x, y)
    angle = np.arctan2(x, y)
    sector_mask = (abs(angle) < SECTOR_HALF_ANGLE) & (distance < max_depth)
    attenuation = np.exp(-distance * rng.uniform(0.002, 0.008))
    shadow_angle = rng.uniform(-0.6, 0.6)
    shadow_width = rng.uniform(0.04, 0.12)
    shadow_profile = np.exp(-(((angle - shadow_angle) / shadow_width) ** 2))
    transmission = 1 - rng.uniform(0, 0.8) * shadow_profile
    return (rng.uniform(0.7, 1.4) * sector_mask * attenuation * transmission).astype(np.float32)
