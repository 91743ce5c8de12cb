"""A phantom of one heartbeat in which one wall segment may be hypokinetic."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
from scipy.special import expit

from echo_lightning.cardiac import contours, wall
from echo_lightning.phantom.heart import Heart
from echo_lightning.phantom.probe import FloatArray
from echo_lightning.phantom.scan import Scan

# Positions and distances along one side of the wall, from 0 at the base to 1 at the apex.
TRANSITION_WIDTH = 0.02  # of the sigmoid between infarcted and healthy tissue
TETHERING_MARGIN = 0.05  # infarcted tissue restricts adjacent tissue within this distance
ANNULUS_POSITION = -0.4  # a basal infarct extends to here, so it restricts the mitral annulus too


@dataclass(frozen=True)
class Infarct:
    """A wall segment with reduced motion.

    Attributes:
        segment: A segment number in `wall.SEGMENTS`.
        motion: Fraction of normal motion that remains; 0 is akinetic.
    """

    segment: int
    motion: float

    @classmethod
    def create_random(cls, rng: np.random.Generator) -> Self:
        """Sample a segment that retains 0% to 40% of its motion."""
        return cls(int(rng.choice(wall.SEGMENTS)), rng.uniform(0, 0.4))


def steady_heart(rng: np.random.Generator) -> Heart:
    """Sample a heart with an EF of 35% to 70% whose healthy segments have similar displacements.

    Its long axis shortens less than a real one, because shortening displaces every segment along
    the wall.
    """
    ef = round(rng.uniform(35, 70), 1)
    longitudinal_fraction = rng.uniform(0.03, 0.08)
    return replace(Heart.random(rng), ef=ef, longitudinal_fraction=longitudinal_fraction)


class InfarctScan(Scan):
    """An apical view at 25 frames per second, with a global drift that simulates breathing.

    The video contains one complete beat, which starts at `ed`.

    Args:
        heart: The ventricle to image.
        infarct: The hypokinetic segment, or None for normal motion.
        view: Apical four-chamber or two-chamber.
        rng: Source of the random parameters.
        shape: Frame shape (H, W).
    """

    def __init__(
        self,
        heart: Heart,
        infarct: Infarct | None,
        view: Literal["A4C", "A2C"],
        rng: np.random.Generator,
        shape: tuple[int, int],
    ) -> None:
        super().__init__(heart, view, rng, shape, fps=25)
        self.infarct = infarct
        self.frame_count = self.ed + self.period + 2
        # Transverse and longitudinal, in mm per frame.
        self._drift_velocity = rng.uniform(-1, 1, 2) / self.period

    def _compute_material_coordinates(self, frame_index: int) -> tuple[FloatArray, FloatArray]:
        """Apply the drift, and interpolate infarcted tissue toward its position at ED."""
        drift = ((frame_index - self.ed) * self._drift_velocity).tolist()
        transverse = self._transverse - drift[0]
        longitudinal = self._longitudinal - drift[1]
        u, v = self._invert_contraction(transverse, longitudinal, frame_index)
        if self.infarct is None:
            return u, v
        ed_u, ed_v = self._invert_contraction(transverse, longitudinal, self.ed)
        return u + self._motion_loss * (ed_u - u), v + self._motion_loss * (ed_v - v)

    @cached_property
    def _motion_loss(self) -> FloatArray:
        """The (H, W) fraction of normal motion that the tissue at each pixel has lost."""
        assert self.infarct
        segment = self.infarct.segment
        is_left = segment < wall.APICAL_CAP
        left_segment = segment if is_left else wall.SEGMENT_COUNT + 1 - segment
        start, end = wall.compute_segment_intervals()[left_segment - 1]
        if start == 0:
            start = ANNULUS_POSITION
        positions = self._compute_wall_positions(is_left)
        start_weight = expit((positions - start + TETHERING_MARGIN) / TRANSITION_WIDTH)
        end_weight = expit((end + TETHERING_MARGIN - positions) / TRANSITION_WIDTH)
        return ((1 - self.infarct.motion) * (start_weight * end_weight)).astype(np.float32)

    def _compute_wall_positions(self, is_left: bool) -> FloatArray:
        """Project each pixel radially onto the left or right side of the cavity at ED.

        Returns:
            (H, W) fractions of the side's arc length: 0 at the base and 1 at the apex. Pixels
            beyond the base, and pixels on the other side, are negative down to −1.
        """
        # Parameterize the side, from base to apex, by the polar angle around the cavity's center.
        angles = np.linspace(np.arccos(self.heart.valve_position), np.pi, 100)
        boundary_v = np.cos(angles)
        boundary_u = self.heart.compute_half_widths(boundary_v)
        radial_scale, longitudinal_scale = self._compute_scales(self.ed)
        boundary = np.column_stack([boundary_u * radial_scale, boundary_v * longitudinal_scale])
        arc_lengths = contours.compute_arc_lengths(boundary * self._semi_axes)

        u, v = self._invert_contraction(self._transverse, self._longitudinal, self.ed)
        pixel_angles = np.arctan2(-u if is_left else u, v)
        return np.interp(pixel_angles, [0, *angles], [-1, *arc_lengths / arc_lengths[-1]])
