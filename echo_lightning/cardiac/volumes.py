"""Left-ventricular volumes and ejection fraction from cavity masks.

Geometry is computed in mm, so pixels need not be square. Without a pixel spacing it is computed in
pixels: EF is still valid, but the volumes have no physical unit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from echo_lightning.cardiac import contours
from echo_lightning.cardiac.contours import Points
from echo_lightning.cardiac.masks import Mask, get_dominant_component

VolumeMethod = Literal["textbook", "shared-height", "area-length"]
VOLUME_METHODS: dict[VolumeMethod, str] = {
    "textbook": "Simpson's 20 discs, each phase with its own long axis",
    "shared-height": "CAMUS's 20 discs, with one disc height for both phases",
    "area-length": "5/6 × short-axis area × long-axis length",
}
DISC_COUNT = 20
OUTLINE_POINT_COUNT = 128
CUBIC_MM_PER_ML = 1000
MAX_BASE_DEVIATION = 0.025  # from a straight line, as a fraction of the ventricle's length
BASE_POSITION_QUANTILE = 0.6  # along a known long-axis direction, the base lies beyond this


@dataclass(frozen=True, eq=False)
class Cavity:
    """The ventricular cavity in one frame. Points are (x, y) in mm, or in pixels if uncalibrated.

    Attributes:
        outline: (OUTLINE_POINT_COUNT, 2) evenly spaced contour points.
        base: (2,) center of the mitral valve.
        apex: (2,) outline point that is farthest from `base`.
        spacing: Pixel spacing (x, y) by which the points were scaled.
    """

    outline: Points
    base: Points
    apex: Points
    spacing: tuple[float, float]

    @classmethod
    def from_mask(cls, mask: Mask, spacing: tuple[float, float] | None = None) -> "Cavity":
        """Find the outline and the long axis of a cavity in any orientation.

        Args:
            mask: (H, W) mask of the cavity.
            spacing: Pixel spacing (x, y) in mm.

        Raises:
            MeasurementError: If the mask is empty or fragmented.
        """
        spacing = spacing or (1.0, 1.0)
        contour = contours.trace_outline(get_dominant_component(mask)) * spacing
        fractions = np.arange(OUTLINE_POINT_COUNT) / OUTLINE_POINT_COUNT
        outline = contours.interpolate_path(contour, fractions)
        return cls.from_outline(outline, _find_base(outline), spacing)

    @classmethod
    def from_outline(cls, outline: Points, base: Points, spacing: tuple[float, float]) -> "Cavity":
        """Create a cavity whose `base` is known, which avoids the slow search for it."""
        return cls(outline, base, _find_apex(outline, base), spacing)

    def align_long_axis(self, direction: Points) -> "Cavity":
        """Return a copy whose long axis is estimated near the unit apex-to-base `direction`."""
        base = _find_base(self.outline, direction)
        return Cavity.from_outline(self.outline, base, self.spacing)

    @property
    def direction(self) -> Points:
        """The unit vector from the apex to the base."""
        return (self.base - self.apex) / self.length

    @property
    def length(self) -> float:
        """The length of the long axis."""
        return float(np.linalg.norm(self.apex - self.base))

    @property
    def area(self) -> float:
        return contours.compute_area(self.outline)

    def compute_chords(self) -> NDArray[np.float64]:
        """Compute the (DISC_COUNT, 2, 2) endpoints of each disc's diameter, from base to apex."""
        # Measure at the middle of each disc: a width in the valve plane is dominated by noise.
        disc_heights = (np.arange(DISC_COUNT)[:, None] + 0.5) * self.length / DISC_COUNT
        axis = (self.apex - self.base) / self.length
        normal = np.array([-axis[1], axis[0]])
        heights = (self.outline - self.base) @ axis
        offsets = (self.outline - self.base) @ normal
        next_heights = np.roll(heights, -1)
        next_offsets = np.roll(offsets, -1)

        # (DISC_COUNT, OUTLINE_POINT_COUNT): intersect each disc with each edge of the outline.
        is_crossing = (heights <= disc_heights) != (next_heights <= disc_heights)
        fractions = (disc_heights - heights) / np.where(is_crossing, next_heights - heights, np.nan)
        intersections = offsets + fractions * (next_offsets - offsets)
        endpoint_offsets = np.stack(
            [np.nanmin(intersections, axis=1), np.nanmax(intersections, axis=1)], axis=1
        )
        return self.base + disc_heights[..., None] * axis + endpoint_offsets[..., None] * normal

    def compute_diameters(self) -> NDArray[np.float64]:
        """Compute the (DISC_COUNT,) disc diameters, from base to apex."""
        return np.linalg.norm(np.diff(self.compute_chords(), axis=1)[:, 0], axis=1)


@dataclass(frozen=True)
class Volumes:
    """End-diastolic and end-systolic volume, in mL if the pixel spacing is in mm."""

    edv: float
    esv: float

    @property
    def ef(self) -> float:
        """The ejection fraction in percent."""
        return 100 * (1 - self.esv / self.edv)


def compute_volumes(
    ed_cavities: Sequence[Cavity], es_cavities: Sequence[Cavity], method: VolumeMethod = "textbook"
) -> Volumes:
    """Compute the end-diastolic and end-systolic volumes of one beat.

    Args:
        ed_cavities: The cavity at ED in one or two apical views. For `area-length`, in one apical
            view followed by a short-axis view.
        es_cavities: The cavity at ES in the same views.
        method: A key of `VOLUME_METHODS`.

    Returns:
        The volumes, in mL if the cavities are in mm.
    """
    if method == "area-length":
        return Volumes(
            _compute_area_length_volume(*ed_cavities), _compute_area_length_volume(*es_cavities)
        )
    length = None
    if method == "shared-height":
        length = max(cavity.length for cavity in (*ed_cavities, *es_cavities))
    return Volumes(
        compute_disc_volume(ed_cavities, length), compute_disc_volume(es_cavities, length)
    )


def compute_disc_volume(cavities: Sequence[Cavity], length: float | None = None) -> float:
    """Compute a volume by Simpson's method of discs: π/4 × Σ aᵢbᵢ × L/20.

    Args:
        cavities: One phase in one or two apical views, whose disc diameters are a and b. With one
            view, b = a.
        length: The long-axis length L. Defaults to the longest in `cavities`.

    Returns:
        The volume, in mL if the cavities are in mm.
    """
    disc_height = (length or max(cavity.length for cavity in cavities)) / DISC_COUNT
    product_sum = cavities[0].compute_diameters() @ cavities[-1].compute_diameters()
    return float(np.pi / 4 * product_sum * disc_height / CUBIC_MM_PER_ML)


def _compute_area_length_volume(apical: Cavity, short_axis: Cavity) -> float:
    return 5 / 6 * short_axis.area * apical.length / CUBIC_MM_PER_ML


def _find_apex(outline: Points, base: Points) -> Points:
    """Return the outline point that is farthest from `base`."""
    return outline[np.linalg.norm(outline - base, axis=1).argmax()]


def _find_base(outline: Points, direction: Points | None = None) -> Points:
    """Return the midpoint of the longest flat arc of `outline` that is transverse to the long axis.

    Args:
        outline: (N, 2) evenly spaced contour points.
        direction: Unit apex-to-base vector, which restricts the search to that end. By default,
            the long axis is the principal axis of `outline` and both ends are searched.
    """
    point_count = len(outline)
    if direction is None:
        _, eigenvectors = np.linalg.eigh(np.cov(outline.T))
        long_axis = eigenvectors[:, -1]
    else:
        long_axis = direction

    # Candidate arcs are indexed by [start, step], and span less than a third of the outline.
    steps = np.arange(1, point_count // 3)
    end_indices = (np.arange(point_count)[:, None] + steps) % point_count
    chords = outline[end_indices] - outline[:, None]  # (N, steps, 2)
    chord_lengths = np.linalg.norm(chords, axis=2)
    unit_chords = chords / np.maximum(chord_lengths, 1e-9)[..., None]
    # (N, steps, steps): the distance of each arc's intermediate points from its chord.
    deviations = np.tril(np.abs(unit_chords @ (chords[..., ::-1] * (1, -1)).mT))
    is_candidate = deviations.max(axis=2) <= MAX_BASE_DEVIATION * np.ptp(outline @ long_axis)
    if direction is not None:
        positions = outline @ direction
        is_candidate &= (positions > np.quantile(positions, BASE_POSITION_QUANTILE))[:, None]

    # A rounded end has less curvature away from its tip, so oblique chords must be penalized.
    squared_sines = 1 - (unit_chords @ long_axis) ** 2
    scores = chord_lengths * is_candidate * squared_sines
    start_index, step_index = np.unravel_index(scores.argmax(), scores.shape)
    return outline[(start_index + steps[step_index] // 2) % point_count]
