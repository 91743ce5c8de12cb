"""Phantoms of a reflective surface under soft tissue: the pleura, or the cortex of the radius.

Coordinates are normalized: `lateral` runs across the beams from −1 to 1, and depth runs along them
from 0 to 1. The probe oscillates in both directions, so the entire image moves.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from echo_lightning.phantom.probe import NOISE_AMPLITUDE, FloatArray, apply_speckle

# Label values in annotation files.
PLEURA = 1
A_LINE = 2
B_LINE = 3
BONE = 4

IMAGE_SIZE = 160
FPS = 20
FRAME_COUNT = 41
LINE_HALF_WIDTH = 0.012  # of the surface, in normalized depth
LABEL_THRESHOLD = 0.4  # a pixel is labeled where a structure's amplitude exceeds this
STRUCTURE_INTENSITIES = {A_LINE: 0.35, B_LINE: 0.45}
SURFACE_INTENSITY = 0.9
B_LINE_COUNTS = (0, 1, 2, 4)  # indexed by severity


class SurfaceScan:
    """Base class of the lung and wrist phantoms.

    Args:
        rng: Source of the random geometry, motion and speckle.
        is_convex: Whether the probe is convex rather than linear.

    Attributes:
        depth: Mean normalized depth of the surface.
    """

    def __init__(self, rng: np.random.Generator, is_convex: bool) -> None:
        y, x = (np.indices((IMAGE_SIZE, IMAGE_SIZE), np.float32) + 0.5) / IMAGE_SIZE
        if is_convex:
            self._lateral = np.arctan2(x - 0.5, y + 0.35) / 0.5
            self._pixel_depth = np.hypot(x - 0.5, y + 0.35) - 0.37
        else:
            self._lateral = 2 * x - 1
            self._pixel_depth = y
        self._sector_mask = (
            (abs(self._lateral) < 0.95) & (self._pixel_depth > 0) & (self._pixel_depth < 0.97)
        )
        self.depth = rng.uniform(0.2, 0.45)
        self._slope = rng.uniform(-0.06, 0.06)
        self._curvature = rng.uniform(0, 0.06)
        # Three layers of muscle and fat, each with a fraction of `depth`, a slope and an intensity.
        self._layers = rng.uniform([0.15, -0.05, 0.1], [0.8, 0.05, 0.3], (3, 3)).tolist()
        self._axial_amplitude = rng.uniform(0.015, 0.04)
        self._lateral_amplitude = rng.uniform(0.05, 0.2)
        self._period = rng.uniform(30, 50)  # frames
        self._initial_phase = rng.uniform(0, 2 * np.pi)
        self._gain = rng.uniform(0.7, 1.2)
        self._gamma = rng.uniform(0.7, 1)
        self._speckle = apply_speckle(np.ones((IMAGE_SIZE, IMAGE_SIZE), np.float32), rng)
        self._seed = int(rng.integers(2**32))

    def render_frames(self) -> NDArray[np.uint8]:
        """Render the (T, H, W) grayscale video."""
        video = np.stack([self._render_tissue(index) for index in range(FRAME_COUNT)])
        noise = np.random.default_rng(self._seed).random(video.shape, np.float32)
        video = self._gain * (video + NOISE_AMPLITUDE * noise) * self._sector_mask
        return (255 * video.clip(0, 1) ** self._gamma).astype(np.uint8)

    def render_labels(self, frame_index: int) -> NDArray[np.uint8]:
        """Render the (H, W) label map of the surface and of any artifacts below it."""
        lateral, relative_depth = self._compute_tissue_coordinates(frame_index)
        label_map = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
        for label, amplitude in self._render_structures(lateral, relative_depth, frame_index):
            label_map[(amplitude > LABEL_THRESHOLD) & self._sector_mask] = label
        return label_map

    def _render_structures(
        self, lateral: FloatArray, relative_depth: FloatArray, frame_index: int
    ) -> list[tuple[int, FloatArray]]:
        """Return each structure's label and (H, W) amplitude from 0 to 1, with the surface last."""
        raise NotImplementedError

    def _compute_tissue_coordinates(self, frame_index: int) -> tuple[FloatArray, FloatArray]:
        """Compute each pixel's lateral position in the tissue and its depth below the surface."""
        lateral_shift = self._lateral_amplitude * self._compute_oscillation(frame_index, lag=1)
        lateral = self._lateral + lateral_shift
        surface_depth = self.depth + self._axial_amplitude * self._compute_oscillation(frame_index)
        surface_profile = lateral * (self._slope + self._curvature * lateral)
        return lateral, self._pixel_depth - surface_depth - surface_profile

    def _compute_oscillation(self, frame_index: int, lag: float = 0) -> float:
        """Compute the probe's sinusoidal motion from −1 to 1, delayed by `lag` radians."""
        return float(np.sin(2 * np.pi * frame_index / self._period + self._initial_phase - lag))

    def _render_tissue(self, frame_index: int) -> FloatArray:
        """Render one (H, W) frame with speckle, before noise, gain and gamma are applied."""
        lateral, relative_depth = self._compute_tissue_coordinates(frame_index)
        echogenicity = np.where(relative_depth < 0, np.float32(0.16), np.float32(0.04))
        for depth_fraction, slope, intensity in self._layers:
            distance = relative_depth + self.depth * (1 - depth_fraction) + slope * lateral
            echogenicity += intensity * _compute_line_profile(distance, 0.008)
        for label, amplitude in self._render_structures(lateral, relative_depth, frame_index):
            echogenicity += STRUCTURE_INTENSITIES.get(label, SURFACE_INTENSITY) * amplitude
        map_x = ((lateral + 1) * IMAGE_SIZE / 2).astype(np.float32)
        map_y = ((relative_depth + 0.4) * IMAGE_SIZE).astype(np.float32)
        speckle = cv2.remap(self._speckle, map_x, map_y, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)
        return echogenicity * (0.4 + 0.6 * speckle)


class LungScan(SurfaceScan):
    """The pleural line between two ribs.

    Args:
        severity: 0 has only A-lines. 1, 2 and 3 have one, two and four B-lines, and progressively
            weaker A-lines.
        rng: Source of the random geometry, motion and speckle.
        is_convex: Whether the probe is convex rather than linear.
    """

    def __init__(self, severity: int, rng: np.random.Generator, is_convex: bool = True) -> None:
        super().__init__(rng, is_convex)
        self.severity = severity
        self._rib_position = rng.uniform(0.55, 0.85)
        b_line_count = B_LINE_COUNTS[severity]
        mean_positions = np.linspace(-0.4, 0.4, b_line_count + 2)[1:-1]
        self._b_line_positions = (mean_positions + rng.normal(0, 0.03, b_line_count)).tolist()
        self._sliding_amplitude = rng.uniform(0.08, 0.2)

    def _render_structures(
        self, lateral: FloatArray, relative_depth: FloatArray, frame_index: int
    ) -> list[tuple[int, FloatArray]]:
        # 1 between the ribs and 0 in their acoustic shadows.
        transmission = ((self._rib_position - abs(lateral)) / 0.08).clip(0, 1)
        structures = []
        # An A-line is a reverberation of the pleura at a multiple of its depth.
        for order in (1, 2):
            distance = relative_depth - order * self.depth
            a_line = 0.7 ** (order - 1) * _compute_line_profile(distance, 1.5 * LINE_HALF_WIDTH)
            structures.append((A_LINE, transmission * a_line / (1 + 2 * self.severity)))

        lung_lateral = lateral + self._sliding_amplitude * self._compute_oscillation(frame_index)
        attenuation = (relative_depth > 0) * np.exp(-np.maximum(relative_depth, 0))
        for position in self._b_line_positions:
            b_line = _compute_line_profile(lung_lateral - position, 0.04)
            structures.append((B_LINE, transmission * attenuation * b_line))

        pleura = _compute_line_profile(relative_depth, LINE_HALF_WIDTH)
        structures.append((PLEURA, transmission * pleura))
        return structures


class WristScan(SurfaceScan):
    """A longitudinal view of the radius. A fracture is a gap in the cortex with a step in depth.

    Attributes:
        fracture_position: Lateral coordinate of the fracture, or None if the bone is intact.
    """

    def __init__(self, is_fractured: bool, rng: np.random.Generator) -> None:
        super().__init__(rng, is_convex=False)
        self.fracture_position = rng.uniform(-0.4, 0.4) if is_fractured else None
        self._step_height = float(rng.choice([-1, 1]) * rng.uniform(0.04, 0.09))

    def _render_structures(
        self, lateral: FloatArray, relative_depth: FloatArray, frame_index: int
    ) -> list[tuple[int, FloatArray]]:
        if self.fracture_position is None:
            return [(BONE, _compute_line_profile(relative_depth, LINE_HALF_WIDTH))]
        displacement = self._step_height * (lateral > self.fracture_position)
        cortex = _compute_line_profile(relative_depth - displacement, LINE_HALF_WIDTH)
        is_outside_gap = abs(lateral - self.fracture_position) > 0.05
        return [(BONE, cortex * is_outside_gap)]


def _compute_line_profile(distance: FloatArray, half_width: float) -> FloatArray:
    """Compute a Gaussian profile that is 1 at `distance` 0 and 1/e at `half_width`."""
    return np.exp(-np.minimum(np.square(distance / half_width), 30))
