"""The generalized gamma distribution, fitted by the method of log-cumulants.

    p(x) = |φ| κ^κ / (θ Γ(κ)) · (x/θ)^(κφ−1) · exp(−κ (x/θ)^φ)

With ζ1, ζ2, ζ3 the mean, variance and third central moment of ln x, and ψ the digamma function:

    ζ1 = ln θ + (ψ(κ) − ln κ)/φ,   ζ2 = ψ1(κ)/φ²,   ζ3 = ψ2(κ)/φ³
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline
from scipy.special import digamma, polygamma

Values = NDArray[np.floating]
RATIO_RANGE = (0.26, 1000.0)  # of r = ζ2³/ζ3², which tends to ¼ as κ falls to 0


def estimate_parameters(zeta1: Values, zeta2: Values, zeta3: Values, exact: bool = True) -> Values:
    """Estimate the distribution's parameters for N regions.

    Args:
        zeta1: (N,) means of ln x.
        zeta2: (N,) variances of ln x.
        zeta3: (N,) third central moments of ln x.
        exact: Whether to solve for κ numerically, instead of by the paper's cubic approximation.

    Returns:
        (N, 3) values of ln θ, ln κ and φ; zeros for a constant region.
    """
    has_variance = zeta2 > 1e-12
    zeta2 = np.where(has_variance, zeta2, 1)
    ratio = np.clip(zeta2**3 / np.maximum(zeta3**2, 1e-300), *RATIO_RANGE)
    kappa = np.exp(_create_kappa_spline()(np.log(ratio))) if exact else _approximate_kappa(ratio)
    phi = np.where(zeta3 > 0, -1, 1) * np.sqrt(polygamma(1, kappa) / zeta2)
    log_theta = zeta1 - (digamma(kappa) - np.log(kappa)) / phi
    return np.column_stack([log_theta, np.log(kappa), phi]) * has_variance[:, None]


@cache
def _create_kappa_spline() -> CubicSpline:
    """Interpolate ln κ from ln r, where r = ψ1(κ)³/ψ2(κ)² increases with κ, to avoid bisection."""
    kappa = np.geomspace(0.05, 2000, 1000)
    return CubicSpline(np.log(polygamma(1, kappa) ** 3 / polygamma(2, kappa) ** 2), np.log(kappa))


def _approximate_kappa(ratio: Values) -> Values:
    """Solve the paper's approximation (κ + ½)³ = r(κ + 1)², which underestimates κ by up to 9%."""
    # Cardano's formula for κ³ + aκ² + bκ + c = 0, through the depressed cubic t³ + pt + q = 0.
    a = 3 / 2 - ratio
    b = 3 / 4 - 2 * ratio
    c = 1 / 8 - ratio
    p = b - a**2 / 3
    q = 2 * a**3 / 27 - a * b / 3 + c
    root = np.sqrt(q**2 / 4 + p**3 / 27)
    return -a / 3 + np.cbrt(-q / 2 + root) + np.cbrt(-q / 2 - root)
