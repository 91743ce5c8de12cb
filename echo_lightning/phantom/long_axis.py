"""A parasternal long-axis phantom with known wall and cavity dimensions. Lengths are in mm.

In heart coordinates, `longitudinal` runs along the long axis toward the aorta, and `transverse`
runs from the septum to the posterior wall. The calipers lie on the line `longitudinal` = 0, at the
tips of the mitral leaflets.
"""

import numpy as np
from numpy.typing import NDArray

from echo_lightning.cardiac.calipers import Calipers, from_landmarks
from echo_lightning.phantom.probe import NOISE_AMPLITUDE, FloatArray, apply_speckle, sample_gain_map

ANNULUS_POSITION = 22  # longitudinal coordinate of the mitral annulus


class LongAxisScan:
    """A long-axis view whose dimensions, depth, tilt and image shape are sampled independently.

    The `contraction` argument of each method ranges from 0 at ED to 1 at ES.

    Attributes:
        shape: Image shape (H, W).
        spacing: Pixel spacing (x, y) in mm.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._ed_lengths = np.array([rng.uniform(6, 18), rng.uniform(36, 64), rng.uniform(6, 16)])
        self._fractional_shortening = rng.uniform(0.12, 0.4)
        self._half_length = rng.uniform(55, 75)
        self._depth = rng.uniform(135, 175)
        self._tilt = rng.uniform(-0.3, 0.2)  # radians
        self._center = np.array([rng.uniform(-12, 4), rng.uniform(68, 84)])
        self.shape = (2 * int(rng.integers(70, 90)), 2 * int(rng.integers(90, 120)))
        y_spacing = self._depth / self.shape[0]
        x_spacing = y_spacing * rng.uniform(0.85, 1.1)
        self.spacing = (round(x_spacing, 4), round(y_spacing, 4))
        self._seed = int(rng.integers(2**32))

    def compute_caliper_lengths(self, contraction: float = 0) -> NDArray[np.float64]:
        """Compute IVS, LVID and LVPW in mm. The walls thicken as the cavity narrows."""
        relative_change = contraction * self._fractional_shortening
        return self._ed_lengths * (1 + relative_change * np.array([1, -1, 1]))

    def compute_calipers(self, contraction: float = 0) -> Calipers:
        """Compute the (3, 2, 2) caliper endpoints in pixels."""
        ivs, lvid, lvpw = self.compute_caliper_lengths(contraction)
        transverse = np.array([-lvid / 2 - ivs, -lvid / 2, lvid / 2, lvid / 2 + lvpw])
        points = self._center + np.outer(transverse, [-np.sin(self._tilt), np.cos(self._tilt)])
        probe_position = (self.shape[1] / 2 - 0.5, -0.5)  # in pixels
        return from_landmarks(points / self.spacing + probe_position)

    def render_frame(self, contraction: float = 0) -> NDArray[np.uint8]:
        """Render one (H, W) grayscale image."""
        rng = np.random.default_rng(self._seed)
        rows, columns = np.indices(self.shape) + 0.5
        x = (columns - self.shape[1] / 2) * self.spacing[0]
        y = rows * self.spacing[1]
        dx = x - self._center[0]
        dy = y - self._center[1]
        cos = np.cos(self._tilt)
        sin = np.sin(self._tilt)
        longitudinal = cos * dx + sin * dy
        transverse = cos * dy - sin * dx

        echogenicity = self._render_echogenicity(longitudinal, transverse, contraction, rng)
        texture = apply_speckle(echogenicity, rng)
        noise = NOISE_AMPLITUDE * rng.random(self.shape)
        gain_map = sample_gain_map(x, y, self._depth - 2, rng)
        gamma = rng.uniform(0.65, 0.95)
        return (255 * np.clip(((texture + noise) * gain_map) ** gamma, 0, 1)).astype(np.uint8)

    def _render_echogenicity(
        self,
        longitudinal: FloatArray,
        transverse: FloatArray,
        contraction: float,
        rng: np.random.Generator,
    ) -> FloatArray:
        """Render the anatomy without speckle at (H, W) heart coordinates."""
        ivs, lvid, lvpw = self.compute_caliper_lengths(contraction)
        blood_intensity = rng.uniform(0.01, 0.05)
        muscle_intensity = rng.uniform(0.35, 0.6)
        specular_intensity = rng.uniform(0.6, 0.9)
        background_intensity = rng.uniform(0.1, 0.2)

        def create_ellipse_mask(
            center: tuple[float, float], radii: tuple[FloatArray | float, FloatArray | float]
        ) -> NDArray[np.bool_]:
            u = (longitudinal - center[0]) / radii[0]
            v = (transverse - center[1]) / radii[1]
            return np.hypot(u, v) < 1

        def create_cavity_mask(margin: FloatArray | float) -> NDArray[np.bool_]:
            """Return the ventricular ellipse with both radii increased by `margin`."""
            return create_ellipse_mask((0, 0), (self._half_length + margin, lvid / 2 + margin))

        wall_thickness = np.where(transverse < 0, ivs, lvpw)
        is_ventricular = longitudinal < ANNULUS_POSITION + 4
        is_beyond_annulus = longitudinal > ANNULUS_POSITION
        aortic_axis_distance = abs(transverse + lvid / 4)
        right_ventricle = create_ellipse_mask((8, -lvid / 2 - ivs - 6), (48, 17))
        pericardium = create_cavity_mask(wall_thickness + 2.5)
        pericardium &= (transverse > 0) & (longitudinal < ANNULUS_POSITION)
        aorta = is_beyond_annulus & (longitudinal < 75) & (aortic_axis_distance < lvid / 4 + 2)
        aortic_lumen = is_beyond_annulus & (aortic_axis_distance < lvid / 4 - 1)
        left_atrium = create_ellipse_mask((ANNULUS_POSITION + 20, lvid / 4 + 5), (22, lvid / 4 + 2))

        # Later structures overwrite earlier ones.
        echogenicity = np.full(longitudinal.shape, background_intensity, np.float32)
        echogenicity[right_ventricle] = blood_intensity
        echogenicity[pericardium] = specular_intensity
        echogenicity[create_cavity_mask(wall_thickness) & is_ventricular] = muscle_intensity
        echogenicity[aorta] = specular_intensity
        echogenicity[aortic_lumen | left_atrium] = blood_intensity
        echogenicity[create_cavity_mask(0) & is_ventricular] = blood_intensity
        tip_offset = 0.22 * lvid  # transverse coordinate at which the mitral leaflets meet
        for hinge_offset in (0, 0.45 * lvid):
            centerline = tip_offset + (hinge_offset - tip_offset) * longitudinal / ANNULUS_POSITION
            leaflet = (longitudinal > 0) & is_ventricular & (abs(transverse - centerline) < 1.2)
            echogenicity[leaflet] = muscle_intensity
        return echogenicity
