"""An analytic left ventricle whose volume is known at every phase. Lengths are in mm.

The cavity is a tapered ellipsoid, truncated at the mitral valve. It contracts by scaling toward its
long axis and its apex, so its volume is proportional to radial scale² × longitudinal scale and the
ejection fraction is exact.

The coordinate `v` runs along the long axis in units of `half_length`. It is −1 at the apex and 0 at
the ellipsoid's center.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Heart:
    """Shape and timing of a ventricle.

    Sizes are defined at mid-beat, so that neither the ED nor the ES frame alone predicts EF well.

    Attributes:
        ef: Ejection fraction in percent.
        half_length: Distance from the apex to the ellipsoid's center.
        radii: Cavity radii in the four-chamber and the two-chamber view.
        valve_position: The `v` coordinate of the mitral valve.
        taper: Relative increase in width per unit of `v`.
        wall_thickness: Thickness of the myocardium.
        longitudinal_fraction: Fraction of the change in log volume due to long-axis shortening.
        heart_rate: Beats per minute.
        systole_fraction: Duration of systole as a fraction of the beat.
    """

    ef: float
    half_length: float
    radii: tuple[float, float]
    valve_position: float
    taper: float
    wall_thickness: float
    longitudinal_fraction: float
    heart_rate: float
    systole_fraction: float

    @classmethod
    def random(cls, rng: np.random.Generator) -> Self:
        """Sample a heart whose shape and timing are independent of its EF (18% to 78%)."""
        scale = np.exp(rng.uniform(-0.17, 0.17))
        radius = 20 * scale * np.exp(rng.uniform(-0.17, 0.17))
        return cls(
            ef=round(rng.uniform(18, 78), 1),
            half_length=44 * scale,
            radii=(radius * rng.uniform(0.92, 1.08), radius * rng.uniform(0.92, 1.08)),
            valve_position=rng.uniform(0.5, 0.7),
            taper=rng.uniform(0, 0.2),
            wall_thickness=rng.uniform(7, 14),
            longitudinal_fraction=rng.uniform(0.15, 0.25),
            heart_rate=rng.uniform(60, 110),
            systole_fraction=rng.uniform(0.33, 0.45),
        )

    @property
    def shared_height_ef(self) -> float:
        """The EF in percent by the CAMUS method, which ignores long-axis shortening."""
        return round(100 * (1 - (1 - self.ef / 100) ** (1 - self.longitudinal_fraction)), 1)

    def compute_scales(self, contraction: float) -> tuple[float, float]:
        """Compute the radial and longitudinal scales at a `contraction` from 0 (ED) to 1 (ES)."""
        es_volume_fraction = 1 - self.ef / 100
        # Relative to the mid-beat volume, which is the geometric mean of EDV and ESV.
        relative_volume = (1 - contraction * self.ef / 100) / np.sqrt(es_volume_fraction)
        radial_scale = relative_volume ** ((1 - self.longitudinal_fraction) / 2)
        longitudinal_scale = relative_volume**self.longitudinal_fraction
        return radial_scale, longitudinal_scale

    def compute_taper_factors(self, v: NDArray[np.floating]) -> NDArray[np.floating]:
        """Compute the factor by which the taper scales the width at long-axis coordinates `v`."""
        return 1 + self.taper * np.clip(v, -1, 1)

    def compute_half_widths(self, v: NDArray[np.floating]) -> NDArray[np.floating]:
        """Compute the cavity's half-width at long-axis coordinates `v`, in units of its radius."""
        return np.sqrt(1 - v**2) * self.compute_taper_factors(v)

    def compute_volume(self, contraction: float) -> float:
        """Compute the cavity volume in mL at a `contraction` from 0 (ED) to 1 (ES)."""
        radial_scale, longitudinal_scale = self.compute_scales(contraction)
        v = np.linspace(-1, self.valve_position, 500)
        half_widths = radial_scale * self.compute_half_widths(v)
        disc_areas = np.pi * self.radii[0] * self.radii[1] * half_widths**2
        return float(np.trapezoid(disc_areas, v * self.half_length * longitudinal_scale)) / 1000
