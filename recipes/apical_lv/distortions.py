"""Distortions that turn an apical image into an example of another view.

They keep the scanner's texture and the sector, so only the anatomy tells the classes apart.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt

from echo_lightning.cardiac.masks import CAVITY

Image = NDArray[np.uint8]  # (S, S)
MAX_APICAL_TILT = 18  # degrees
MIN_OTHER_TILT = 45


@dataclass(frozen=True)
class ApicalImage:
    """An apical frame that can be warped within its sector.

    Attributes:
        extended: The frame, with the sector's content reflected into the area outside it.
        sector: True inside the sector.
        mask: The label map.
    """

    extended: Image
    sector: NDArray[np.bool_]
    mask: Image

    @classmethod
    def from_frame(cls, frame: Image, mask: Image) -> Self:
        hull = cv2.convexHull(cv2.findNonZero(frame))
        sector = cv2.fillConvexPoly(np.zeros_like(frame), hull, (1,))
        interior = cv2.erode(sector, np.ones((3, 3), np.uint8))
        nearest = distance_transform_edt(interior == 0, return_distances=False, return_indices=True)
        rows, columns = (2 * nearest - np.indices(frame.shape)).clip(0, len(frame) - 1)
        return cls(frame[*nearest[:, rows, columns]], sector > 0, mask)

    @property
    def cavity_box(self) -> tuple[int, int, int, int]:
        """The cavity's left, top, width and height."""
        return cv2.boundingRect((self.mask == CAVITY).astype(np.uint8))

    @property
    def center(self) -> NDArray[np.float64]:
        """The (x, y) center of the cavity."""
        left, top, width, height = self.cavity_box
        return np.array([left + width / 2, top + height / 2])


def jitter_pose(image: ApicalImage, rng: Generator) -> tuple[Image, Image]:
    """Return the frame and mask with a pose that is still apical."""
    size = len(image.mask)
    destination = image.center + size * rng.uniform((-0.06, -0.04), (0.06, 0.08))
    tilt = rng.triangular(-MAX_APICAL_TILT, 0, MAX_APICAL_TILT)
    scale = rng.uniform(0.75, 1.1) * np.array([rng.uniform(0.8, 1.15), 1])
    affine = _create_affine(image.center, destination, tilt, scale)
    mask = cv2.warpAffine(image.mask, affine, (size, size), flags=cv2.INTER_NEAREST)
    frame = _warp_elastically(_warp_frame(image.extended, affine), 0.01, rng)
    return _restore_probe_effects(frame, image, 0.1, rng), mask


def rotate_heart(image: ApicalImage, rng: Generator) -> Image:
    """Lay the heart across the beam, as in parasternal long-axis and subcostal views."""
    degrees = rng.choice([-1, 1]) * rng.triangular(MIN_OTHER_TILT, 60, 180)
    destination = len(image.mask) * rng.uniform((0.35, 0.35), (0.6, 0.65))
    affine = _create_affine(image.center, destination, degrees, rng.uniform(0.8, 1.4, 2))
    return _restore_probe_effects(_warp_frame(image.extended, affine), image, 0.3, rng)


def reflect_into_ring(image: ApicalImage, rng: Generator) -> Image:
    """Reflect the apical half of the ventricle into a ring, as in a short-axis view."""
    size = len(image.mask)
    _, top, width, height = image.cavity_box
    axis_row = top + int(height * rng.uniform(0.35, 0.6))
    upper_half = image.extended[:axis_row]
    ring = np.vstack([upper_half, upper_half[::-1]])
    diameters = size * rng.uniform(0.15, 0.42) * rng.uniform(0.85, 1.2, 2)
    scale = np.clip(diameters / (width, 2 * (axis_row - top)), 0.55, 1.8)
    destination = size * rng.uniform((0.42, 0.35), (0.58, 0.65))
    origin = np.array([image.center[0], axis_row])
    affine = _create_affine(origin, destination, rng.uniform(0, 360), scale)
    # The elastic warp hides the symmetry.
    frame = _warp_elastically(_warp_frame(ring, affine, size), 0.02, rng)
    return _restore_probe_effects(frame, image, 0.25, rng)


def magnify_far_field(image: ApicalImage, rng: Generator) -> Image:
    """Show a magnified and deformed patch of the far field, without the ventricle."""
    size = len(image.mask)
    origin = size * rng.uniform((0.1, 0.7), (0.9, 1))
    affine = _create_affine(
        origin, np.full(2, size / 2), rng.uniform(0, 360), rng.uniform(1, 2.5, 2)
    )
    frame = _warp_elastically(_warp_frame(image.extended, affine), 0.05, rng)
    return _restore_probe_effects(frame, image, 0.3, rng)


def _restore_probe_effects(
    frame: Image, image: ApicalImage, max_near_field_depth: float, rng: Generator
) -> Image:
    """Give a warped `frame` the sector, near field and lateral blur of an unwarped `image`.

    Without them, a classifier could detect the warp instead of the anatomy.
    """
    depths = np.linspace(0, 1, len(frame), dtype=np.float32)[:, None]
    weights = np.clip(2 - 2 * depths / (max_near_field_depth * rng.uniform(0.4, 1)), 0, 1)
    blurred = cv2.GaussianBlur(frame, (0, 0), sigmaX=rng.uniform(0.4, 1.5), sigmaY=0.3)
    return (weights * image.extended + (1 - weights) * blurred).astype(np.uint8) * image.sector


def _create_affine(
    origin: np.ndarray, destination: np.ndarray, degrees: float, scale: np.ndarray
) -> NDArray[np.float64]:
    """Return the (2, 3) map that scales and rotates about `origin`, and moves it."""
    linear = cv2.getRotationMatrix2D((0, 0), degrees, 1)[:, :2] * scale
    return np.column_stack([linear, destination - linear @ origin])


def _warp_frame(frame: Image, affine: np.ndarray, size: int | None = None) -> Image:
    size = size or len(frame)
    return cv2.warpAffine(frame, affine, (size, size), borderMode=cv2.BORDER_REFLECT)


def _warp_elastically(frame: Image, amplitude: float, rng: Generator) -> Image:
    """Displace the pixels by a smooth field, whose deviation is `amplitude` of the size."""
    size = len(frame)
    grid = rng.standard_normal((6, 6, 2), np.float32) * amplitude * size
    displacements = cv2.resize(grid, (size, size), interpolation=cv2.INTER_CUBIC)
    coordinates = np.dstack(np.indices(frame.shape, np.float32)[::-1]) + displacements
    return cv2.remap(frame, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
