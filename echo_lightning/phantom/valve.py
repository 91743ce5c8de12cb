"""An aortic valve phantom. With stenosis it opens less, and its leaflets thicken and brighten."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from echo_lightning.phantom.probe import NOISE_AMPLITUDE, FloatArray, apply_speckle, sample_gain_map

GRADES = ("normal", "mild", "moderate", "severe")
FIELD_OF_VIEW = 100.0  # image width and depth in mm
FPS = 25
FRAMES_PER_BEAT = 20
GAMMA = 0.8


@dataclass(frozen=True)
class Valve:
    """Geometry of an aortic valve.

    Attributes:
        opening: Maximum opening as a fraction of `radius`.
        calcification: From 0 to 1. It determines the thickness and intensity of the leaflets.
        radius: Radius of the aortic root in mm.
    """

    opening: float
    calcification: float
    radius: float

    @classmethod
    def create_random(cls, grade: int, rng: np.random.Generator) -> Self:
        """Sample a valve for an index into `GRADES`. Adjacent grades' distributions overlap."""
        opening = rng.normal(0.9 - 0.23 * grade, 0.06)
        calcification = rng.normal(0.08 + 0.28 * grade, 0.07)
        return cls(
            opening=float(np.clip(opening, 0.05, 1)),
            calcification=float(np.clip(calcification, 0, 1)),
            radius=rng.uniform(13, 17),
        )


class ValveScan:
    """A video of at least one beat of a valve, with a random pose and initial phase.

    Args:
        valve: The valve to image.
        view: Parasternal long-axis or short-axis.
        rng: Source of the random parameters.
        image_size: Frame height and width in pixels.

    Attributes:
        spacing: Pixel spacing in mm.
        frame_count: Number of frames in the video.
        max_opening_frame: Index of a frame in which the valve is fully open.
        center: (2,) center of the valve as (x, y) in pixels.
    """

    def __init__(
        self,
        valve: Valve,
        view: Literal["PLAX", "PSAX"],
        rng: np.random.Generator,
        image_size: int = 96,
    ) -> None:
        self.valve = valve
        self.view = view
        self.spacing = FIELD_OF_VIEW / image_size
        self.frame_count = int(rng.integers(FRAMES_PER_BEAT, FRAMES_PER_BEAT + 6))
        self._frame_offset = int(rng.integers(FRAMES_PER_BEAT))
        self.max_opening_frame = (FRAMES_PER_BEAT // 4 - self._frame_offset) % FRAMES_PER_BEAT
        position = rng.uniform([-8, 48], [8, 64])  # mm from the probe
        tilt = rng.uniform(-0.3, 0.3)  # radians
        self.center = (position + np.array([FIELD_OF_VIEW / 2, 0])) / self.spacing - 0.5

        y, x = (np.indices((image_size, image_size), np.float32) + 0.5) * self.spacing
        x -= FIELD_OF_VIEW / 2
        offsets = (x - position[0]) + 1j * (y - position[1])
        # Each pixel as longitudinal + i × transverse, in root radii from the valve's center.
        self._coordinates = (offsets * np.exp(1j * tilt) / valve.radius).astype(np.complex64)
        self._gain_map = sample_gain_map(x, y, FIELD_OF_VIEW - 2, rng)
        self._speckle = apply_speckle(np.ones_like(x), rng)
        self._intensities = rng.uniform([0.01, 0.12, 0.3], [0.05, 0.2, 0.4])  # blood, tissue, wall
        self._seed = int(rng.integers(2**32))

    def render_frames(self, indices: range | list[int] | None = None) -> NDArray[np.uint8]:
        """Render the frames at `indices`, by default all, as a (T, H, W) grayscale video."""
        frame_indices = np.array(range(self.frame_count) if indices is None else indices)
        phases = 2 * np.pi * (frame_indices + self._frame_offset) / FRAMES_PER_BEAT
        opening_fractions = np.clip(2 * np.sin(phases), 0, 1).astype(np.float32)
        openings = self.valve.opening * opening_fractions[:, None, None]
        if self.view == "PLAX":
            background, leaflet_distance = self._render_long_axis(openings)
        else:
            background, leaflet_distance = self._render_short_axis(openings)

        leaflet_width = 0.07 + 0.13 * self.valve.calcification
        leaflet_intensity = 0.25 + 0.75 * self.valve.calcification
        leaflets = leaflet_intensity * np.exp(-np.square(leaflet_distance / leaflet_width))
        video = (background + leaflets) * self._speckle
        noise = np.random.default_rng(self._seed).random(video.shape, np.float32)
        video = (video + NOISE_AMPLITUDE * noise) * self._gain_map
        return (255 * np.clip(video, 0, 1) ** GAMMA).astype(np.uint8)

    def _render_long_axis(self, openings: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Model two hinged leaflets in a tube, for (T, 1, 1) `openings`.

        Returns:
            The (H, W) image without leaflets, and the (T, H, W) distance to the nearest leaflet.
        """
        longitudinal = self._coordinates.real
        transverse = self._coordinates.imag
        is_atrium = np.hypot((longitudinal - 0.6) / 1.8, (transverse - 2) / 0.8) < 1
        is_right_heart = np.hypot((longitudinal + 0.3) / 2, (transverse + 1.8) / 0.55) < 1
        is_blood = (abs(transverse) < 1) | is_atrium | is_right_heart
        background = self._render_background(is_blood, is_wall=abs(transverse) < 1.2)
        hinge = -0.4 + 1j
        tips = 0.2 + 0.35 * openings + 1j * openings
        mirrored_points = longitudinal + 1j * abs(transverse)
        return background, _compute_segment_distance(mirrored_points, hinge, tips)

    def _render_short_axis(self, openings: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Model three cusps in a ring that open into a triangle, for (T, 1, 1) `openings`.

        Returns:
            The (H, W) image without cusps, and the (T, H, W) distance to the nearest cusp edge.
        """
        radius = abs(self._coordinates)
        angle = np.angle(self._coordinates * 1j)
        is_outside_septa = abs(abs(self._coordinates.imag) - 0.5) > 0.15
        is_adjacent_chamber = (radius > 1.35) & (radius < 2.3) & is_outside_septa
        is_blood = (radius < 1) | is_adjacent_chamber
        background = self._render_background(is_blood, is_wall=radius < 1.2)
        # By threefold and mirror symmetry, map each pixel to within 60 degrees of one commissure.
        reduced_angle = abs((angle + np.pi / 3) % (2 * np.pi / 3) - np.pi / 3)
        points = radius * np.exp(1j * reduced_angle)
        edge_midpoints = 0.7 * openings * np.exp(1j * np.pi / 3)
        edge_distance = _compute_segment_distance(points, openings + 1e-3, edge_midpoints)
        commissure_distance = _compute_segment_distance(points, openings, 1.001)
        return background, np.minimum(edge_distance, commissure_distance)

    def _render_background(
        self, is_blood: NDArray[np.bool_], is_wall: NDArray[np.bool_]
    ) -> FloatArray:
        """Return the blood, wall or tissue intensity at each pixel. Blood takes precedence."""
        return self._intensities[np.where(is_blood, 0, 1 + is_wall)].astype(np.float32)


def _compute_segment_distance(
    points: np.ndarray, start: np.ndarray | complex, end: np.ndarray | complex
) -> FloatArray:
    """Compute the distance from complex `points` to the line segment from `start` to `end`."""
    fraction = np.clip(((points - start) / (end - start)).real, 0, 1)
    return abs(points - start - fraction * (end - start))
