"""A simulated ultrasound video of a `Heart`, with its masks and tracings.

The tissue texture, including speckle, is generated once in material coordinates (u, v), in which
the cavity is the unit disc: u is transverse and v is longitudinal. Each frame samples the texture
through the heart's deformation, so the speckle moves with the tissue.
"""

from functools import cached_property
from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from echo_lightning.cardiac.masks import ATRIUM, CAVITY, WALL
from echo_lightning.phantom.heart import Heart
from echo_lightning.phantom.probe import NOISE_AMPLITUDE, FloatArray, apply_speckle, sample_gain_map

FIELD_OF_VIEW = 150.0  # image width and depth in mm
TEXTURE_MAX_U = 7.0  # the texture covers ±TEXTURE_MAX_U by ±TEXTURE_MAX_V
TEXTURE_MAX_V = 3.5


class Scan:
    """One view of a heart, with a random pose, gain, initial phase and duration.

    Args:
        heart: The ventricle to image.
        view: Apical four-chamber, apical two-chamber or parasternal short-axis.
        rng: Source of the random parameters. Only the constructor draws from it.
        shape: Frame shape (H, W).
        fps: Frames per second.

    Attributes:
        spacing: Pixel spacing (x, y) in mm.
        period: Number of frames per beat.
        systole_frame_count: Number of frames from ED to ES.
        frame_count: Number of frames in the video.
        ed: Index of the first frame of maximum volume.
        es: Index of the first frame of minimum volume, which may precede `ed`.
    """

    def __init__(
        self,
        heart: Heart,
        view: Literal["A4C", "A2C", "PSAX"],
        rng: np.random.Generator,
        shape: tuple[int, int] = (112, 112),
        fps: int = 50,
    ) -> None:
        self.heart = heart
        self.view = view
        self.shape = shape
        self.fps = fps
        self.spacing = (FIELD_OF_VIEW / shape[1], FIELD_OF_VIEW / shape[0])
        self._seed = int(rng.integers(2**32))

        # Durations are integers, so that ED and ES coincide with frames.
        self.period = round(fps * 60 / heart.heart_rate)
        self.systole_frame_count = round(self.period * heart.systole_fraction)
        self.frame_count = int(self.period * rng.uniform(1.3, 2.4))
        self._frame_offset = int(rng.integers(self.period))
        self.ed = -self._frame_offset % self.period
        self.es = (self.systole_frame_count - self._frame_offset) % self.period

        self._is_apical = view != "PSAX"
        self._semi_axes = heart.radii  # in mm, along u and v
        if self._is_apical:
            radius = heart.radii[1] if view == "A2C" else heart.radii[0]
            self._semi_axes = (radius, heart.half_length)
        self._tilt = rng.uniform(-0.2, 0.2)  # radians
        depth = rng.uniform(20, 30) if self._is_apical else rng.uniform(70, 90)
        self._origin = (rng.uniform(-5, 5), depth)  # the apex, or the center in a short-axis view

        # Pixel coordinates in mm: relative to the probe, then along the heart's axes.
        rows, columns = np.indices(shape, dtype=np.float32) + 0.5
        self._x = columns * self.spacing[0] - FIELD_OF_VIEW / 2
        self._y = rows * self.spacing[1]
        dx = self._x - self._origin[0]
        dy = self._y - self._origin[1]
        cos = float(np.cos(self._tilt))
        sin = float(np.sin(self._tilt))
        self._transverse = cos * dx + sin * dy
        self._longitudinal = cos * dy - sin * dx

    def compute_contraction(self, frame_index: int) -> float:
        """Compute the contraction, from 0 at ED to 1 at ES, with a half cosine in each phase."""
        frames_since_ed = (frame_index + self._frame_offset) % self.period
        phase = np.interp(frames_since_ed, [0, self.systole_frame_count, self.period], [0, 1, 2])
        return float(1 - np.cos(np.pi * phase)) / 2

    def render_frames(self, indices: range | list[int] | None = None) -> NDArray[np.uint8]:
        """Render the frames at `indices`, by default all, as a (T, H, W) grayscale video."""
        if indices is None:
            indices = range(self.frame_count)
        texture, gain_map, gamma = self._appearance
        height, width = texture.shape
        images = []
        for frame_index in indices:
            u, v = self._compute_material_coordinates(frame_index)
            map_x = ((u / TEXTURE_MAX_U + 1) * (width - 1) / 2).astype(np.float32)
            map_y = ((v / TEXTURE_MAX_V + 1) * (height - 1) / 2).astype(np.float32)
            echo = cv2.remap(texture, map_x, map_y, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)
            noise = np.random.default_rng([self._seed, frame_index]).random(self.shape, np.float32)
            images.append(((echo + NOISE_AMPLITUDE * noise) * gain_map) ** gamma)
        return (255 * np.clip(images, 0, 1)).astype(np.uint8)

    def labels(self, frame: int) -> NDArray[np.uint8]:
        """Render the (H, W) label map at index `frame`: 1 is cavity, 2 is wall and 3 is atrium."""
        return self._compute_anatomy_labels(*self._compute_material_coordinates(frame))

    def compute_chords(self, frame_index: int, count: int = 20) -> NDArray[np.float64]:
        """Compute evenly spaced chords across the cavity, as in an EchoNet tracing.

        Args:
            frame_index: The frame to trace.
            count: Number of chords.

        Returns:
            (count, 2, 2) endpoints as (x, y) in pixels, ordered from apex to base.
        """
        radial_scale, longitudinal_scale = self._compute_scales(frame_index)
        if self._is_apical:
            v = np.linspace(-0.99, self.heart.valve_position, count)
            half_widths = self.heart.compute_half_widths(v)
            origin_offsets = v + 1
        else:
            v = np.linspace(-0.99, 0.99, count)
            half_widths = np.sqrt(1 - v**2)
            origin_offsets = v
        transverse = np.outer(half_widths, [-1, 1]) * self._semi_axes[0] * radial_scale
        longitudinal = origin_offsets[:, None] * self._semi_axes[1] * longitudinal_scale
        cos = np.cos(self._tilt)
        sin = np.sin(self._tilt)
        x = cos * transverse - sin * longitudinal + self._origin[0] + FIELD_OF_VIEW / 2
        y = sin * transverse + cos * longitudinal + self._origin[1]
        return np.stack([x, y], axis=-1) / self.spacing - 0.5

    def _compute_scales(self, frame_index: int) -> tuple[float, float]:
        """Compute the scales along u and v. In a short-axis view, both are the radial scale."""
        radial, longitudinal = self.heart.compute_scales(self.compute_contraction(frame_index))
        return float(radial), float(longitudinal if self._is_apical else radial)

    def _compute_material_coordinates(self, frame_index: int) -> tuple[FloatArray, FloatArray]:
        """Compute the (H, W) material coordinates u and v of the tissue at each pixel."""
        return self._invert_contraction(self._transverse, self._longitudinal, frame_index)

    def _invert_contraction(
        self, transverse: FloatArray, longitudinal: FloatArray, frame_index: int
    ) -> tuple[FloatArray, FloatArray]:
        """Map positions in mm along the heart's axes to material coordinates u and v."""
        radial_scale, longitudinal_scale = self._compute_scales(frame_index)
        u = transverse / float(self._semi_axes[0] * radial_scale)
        v = longitudinal / float(self._semi_axes[1] * longitudinal_scale)
        if self._is_apical:
            v = v - 1
            u = u / self.heart.compute_taper_factors(v)
        # Outside the cavity the map preserves area, so the wall thickens as the cavity shrinks.
        squared_radius = np.maximum(u * u + v * v, 1)
        material_squared_radius = 1 + (squared_radius - 1) * radial_scale * longitudinal_scale
        correction = np.sqrt(material_squared_radius / squared_radius)
        return u * correction, v * correction

    def _compute_anatomy_labels(self, u: FloatArray, v: FloatArray) -> NDArray[np.uint8]:
        """Return `CAVITY`, `WALL`, `ATRIUM` or 0 at each material coordinate."""
        outer_u, outer_v = (1 + self.heart.wall_thickness / axis for axis in self._semi_axes)
        is_above_valve = v <= (self.heart.valve_position if self._is_apical else np.inf)
        labels = np.zeros(u.shape, np.uint8)
        if self._is_apical:
            is_atrium = (u / 0.95) ** 2 + ((v - self.heart.valve_position - 0.42) / 0.5) ** 2 <= 1
            labels[is_atrium & ~is_above_valve] = ATRIUM
        labels[((u / outer_u) ** 2 + (v / outer_v) ** 2 <= 1) & is_above_valve] = WALL
        labels[(u * u + v * v <= 1) & is_above_valve] = CAVITY
        return labels

    @cached_property
    def _appearance(self) -> tuple[FloatArray, FloatArray, float]:
        """The tissue texture at 1 mm per pixel, the (H, W) gain map, and the display gamma."""
        rng = np.random.default_rng(self._seed)
        width = round(2 * TEXTURE_MAX_U * self._semi_axes[0])
        height = round(2 * TEXTURE_MAX_V * self._semi_axes[1])
        u, v = np.meshgrid(
            np.linspace(-TEXTURE_MAX_U, TEXTURE_MAX_U, width, dtype=np.float32),
            np.linspace(-TEXTURE_MAX_V, TEXTURE_MAX_V, height, dtype=np.float32),
        )
        labels = self._compute_anatomy_labels(u, v)
        blood_intensity = rng.uniform(0.01, 0.05)
        background_intensity = rng.uniform(0.12, 0.25)
        wall_intensity = rng.uniform(0.4, 0.65)
        label_intensities = [background_intensity, blood_intensity, wall_intensity, blood_intensity]
        echogenicity = np.array(label_intensities, np.float32)[labels]
        if self.view != "A2C":
            right_heart_u = (u + 1.75 + self.heart.wall_thickness / self._semi_axes[0]) / 0.8
            is_right_heart = (right_heart_u**2 + (v - 0.4) ** 2 <= 1) & (labels == 0)
            echogenicity[is_right_heart] = blood_intensity
        if self._is_apical:
            is_mitral_valve = (abs(v - self.heart.valve_position - 0.03) < 0.03) & (abs(u) < 1)
            echogenicity[is_mitral_valve] = rng.uniform(0.25, 0.6)
        texture = apply_speckle(echogenicity, rng)
        gain_map = sample_gain_map(self._x, self._y, FIELD_OF_VIEW - 2, rng)
        gamma = rng.uniform(0.65, 0.95)
        return texture, gain_map, gamma
