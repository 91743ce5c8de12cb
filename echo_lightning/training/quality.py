"""Per-recording reliability signals, and their upper limits from validation data."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from echo_lightning.cardiac.ejection import APICAL_VIEWS
from echo_lightning.data.study import Recording

MIN_CALIBRATION_COUNT = 9  # recordings of a view
MAX_ROBUST_Z_SCORE = 3.5  # the outlier limit of Iglewicz and Hoaglin
MIN_LOG_MARGIN = np.log(1.5)  # above the median, so that uniform validation data leave a margin
ORIENTATION_MARGIN = 0.1  # above the validation signals
MIN_ORIENTATION_LIMIT = 0.04  # at 0, both orientations are equally certain

# Every signal is a natural logarithm, and higher is worse.
INSTABILITY = "instability"  # the model's uncertainty and its disagreement with itself
DISAGREEMENT = "disagreement"  # 1 - Dice under rotation, which needs no calibration
MIRRORED = "mirrored"  # the uncertainty, over that for the left-right mirror image
INVERTED = "inverted"  # the same for the upside-down image
DEFAULT_LIMITS = {DISAGREEMENT: np.log(0.08), MIRRORED: 0.15, INVERTED: 0.15}


class QualitySignals(NamedTuple):
    """The signals of one recording, by name. Higher values mean a less reliable prediction."""

    recording: Recording
    values: dict[str, float]


def calibrate_limits(signals: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Return upper limits from one view's validation recordings; none if they are too few."""
    if len(signals) < MIN_CALIBRATION_COUNT:
        return {}
    limits = {}
    for name in sorted(signals[0].keys() - {DISAGREEMENT}):
        values = np.array([signal[name] for signal in signals])
        if name == INSTABILITY:  # robust, so that one bad validation image does not loosen it
            margin = max(MAX_ROBUST_Z_SCORE * estimate_deviation(values), MIN_LOG_MARGIN)
            limits[name] = float(np.median(values) + margin)
        else:
            limits[name] = float(
                max(np.quantile(values, 0.98) + ORIENTATION_MARGIN, MIN_ORIENTATION_LIMIT)
            )
    return limits


def estimate_deviation(values: np.ndarray) -> float:
    """Estimate the standard deviation from the median absolute deviation."""
    return float(1.4826 * np.median(np.abs(values - np.median(values))))


def check_signals(signals: QualitySignals, limits: Mapping[str, float]) -> Iterator[str]:
    """Yield the likely cause of the signals that exceed `limits`, or else the default limits."""
    limits = limits or DEFAULT_LIMITS
    values = signals.values
    exceeded = {name for name, value in values.items() if value > limits.get(name, np.inf)}
    if exceeded & {INSTABILITY, DISAGREEMENT}:
        view = signals.recording.view
        expected = "an apical view" if view in APICAL_VIEWS else f"the {view} view"
        yield (
            f"the model's result is unstable, so it is probably not {expected}, or the image "
            "quality is poor"
        )
    if flips := exceeded & {MIRRORED, INVERTED}:
        name = max(flips, key=values.__getitem__)
        direction = "mirrored left to right" if name == MIRRORED else "upside down"
        yield f"the model is more certain with the image {direction}; check its orientation"
