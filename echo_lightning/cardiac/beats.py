"""Heartbeat detection from the cavity area in each frame."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.signal import find_peaks, savgol_filter

MIN_FRAME_COUNT = 4
# Thresholds as fractions of the area curve's range (5th to 95th percentile).
MIN_PEAK_HEIGHT = 0.1  # distance of a peak or trough from the middle of the range
MIN_PEAK_PROMINENCE = 0.1
MIN_BEAT_AMPLITUDE = 0.5  # area difference between ED and ES
MAX_NOISE = 0.13  # mean distance of the areas from a local quadratic fit
MIN_RELATIVE_RANGE = 0.03  # of the area; a curve with a smaller range is flat

# A loop is a video of at most one beat. Its "limb" is the part of the curve between ED and ES.
MIN_LOOP_FRAME_COUNT = 5
ASSUMED_FPS = 50.0  # converts the durations below to frames if the frame rate is unknown
MIN_LIMB_AREA_CHANGE = 0.1  # relative to ED; an EF of about 16%
MIN_LIMB_AMPLITUDE = 0.85  # of the range of the loop
MAX_LIMB_VARIATION = 1.5  # total variation of the unsmoothed limb, divided by its amplitude
LIMB_SECONDS_RANGE = (0.1, 1.2)  # with a turning point at both ends
OPEN_LIMB_SECONDS_RANGE = (0.2, 0.7)  # otherwise, only its duration identifies a systole
# The slope in a limb's first or last quarter, divided by its mean slope. For a half cosine it is
# 0.6 at the extrema, and 1.5 where the video is cut in mid-systole.
MAX_TURNING_SLOPE = 0.85
MAX_END_SLOPE = 1.35
MIN_TURNING_MARGIN = 2  # frames beyond an extremum, which show that it is a turning point
MAX_CLOSURE_ERROR = 0.15  # between the ends of a complete cycle, as a fraction of the range
MIN_LOOP_PEAK_INTERVAL = 0.9  # of a loop of exactly one cycle, whose ends are near its peaks


class Beat(NamedTuple):
    """Frame indices of one beat's end-diastole (ED) and end-systole (ES)."""

    ed: int
    es: int


def find_beats(areas: NDArray[np.float64]) -> list[Beat]:
    """Detect beats as decreases of the smoothed area curve from a peak to a trough.

    If the curve has no complete decrease, its increases are used, so that ES precedes ED. The
    first and last frames are never selected, because the true extremum may lie outside the video.

    Args:
        areas: (T,) cavity area in each frame, in any unit. Frames with NaN are ignored.

    Returns:
        The beats in temporal order, or an empty list if there is no complete beat.
    """
    if np.isfinite(areas).sum() < MIN_FRAME_COUNT:
        return []
    valid_frames, curve, low, high = _smooth_areas(areas)
    curve_range = high - low
    forward_pairs = list(pairwise(_find_extrema(curve, (low + high) / 2, curve_range)))
    reversed_pairs = [(second, first) for first, second in forward_pairs]
    for pairs in (forward_pairs, reversed_pairs):
        beats = [
            Beat(int(valid_frames[ed]), int(valid_frames[es]))
            for ed, es in pairs
            if curve[ed] - curve[es] > MIN_BEAT_AMPLITUDE * curve_range
        ]
        if beats:
            return beats
    return []


def find_loop_beat(areas: NDArray[np.float64], fps: float | None = None) -> Beat | None:
    """Detect the beat of a loop, whose ED or ES may be its first or last frame.

    The loop is a single beat, or half of one in either direction. The curve between ED and ES must
    be nearly monotonic, have a physiological amplitude and duration, and not be at its steepest
    where the video starts or ends.

    Args:
        areas: (T,) cavity area in each frame, in any unit. Frames with NaN are ignored.
        fps: Frames per second, or None for `ASSUMED_FPS`.

    Returns:
        The beat, or None if the curve is a fragment of a systole, noise or a drift.
    """
    valid_frames = np.flatnonzero(~np.isnan(areas))
    if len(valid_frames) < MIN_LOOP_FRAME_COUNT:
        return None
    first_frame = int(valid_frames[0])
    frames = np.arange(first_frame, valid_frames[-1] + 1)
    samples = np.interp(frames, valid_frames, areas[valid_frames])
    curve = savgol_filter(samples, MIN_LOOP_FRAME_COUNT, 3)
    candidates = np.where(np.isnan(areas[frames]), np.nan, curve)
    es = int(np.nanargmin(candidates))
    for ed in (int(np.nanargmax(candidates[: es + 1])), es + int(np.nanargmax(candidates[es:]))):
        if _is_complete_limb(samples, curve, Beat(ed, es), fps or ASSUMED_FPS):
            return Beat(first_frame + ed, first_frame + es)
    return None


def is_flat_or_noisy(areas: NDArray[np.float64]) -> bool:
    """Return whether the extrema of the (T,) `areas`, which may include NaN, are due to noise."""
    valid_frames, _, low, high = _smooth_areas(areas)
    samples = areas[valid_frames]
    noise = np.abs(samples - savgol_filter(samples, MIN_LOOP_FRAME_COUNT, 2, mode="nearest")).mean()
    return bool(high - low < MIN_RELATIVE_RANGE * high or noise > MAX_NOISE * (high - low))


def compute_cycle_length(areas: NDArray[np.float64], beats: Sequence[Beat]) -> float:
    """Compute the duration of the cardiac cycle in frames.

    It is the median interval between the EDs of `beats`. With one beat, it is the interval between
    two peaks or two troughs, or else the length of a loop that ends at the ED area it starts with.

    Args:
        areas: (T,) cavity area in each frame, with NaN for invalid or absent masks.
        beats: The detected beats.

    Returns:
        The duration, or NaN if the video does not contain a complete cycle.
    """
    if len(beats) > 1:
        return float(np.median(np.diff([beat.ed for beat in beats])))
    if not beats or np.isfinite(areas).sum() < max(MIN_LOOP_FRAME_COUNT, len(areas) / 2):
        return np.nan
    valid_frames, curve, low, high = _smooth_areas(areas)
    extrema = _find_extrema(curve, (low + high) / 2, high - low)
    if len(extrema) > 2:
        return float(valid_frames[extrema[2]] - valid_frames[extrema[0]])
    ends = areas[valid_frames[[0, -1]]]
    is_closed = ends.min() > curve.max() - MAX_CLOSURE_ERROR * np.ptp(curve)
    if not is_closed:
        return np.nan
    trough = int(curve.argmin())
    first_peak = valid_frames[curve[: trough + 1].argmax()]
    peak_interval = valid_frames[trough + curve[trough:].argmax()] - first_peak
    is_one_cycle = peak_interval + 1 >= MIN_LOOP_PEAK_INTERVAL * len(areas)
    return float(len(areas) if is_one_cycle else peak_interval)


def _smooth_areas(
    areas: NDArray[np.float64],
) -> tuple[NDArray[np.intp], NDArray[np.float64], float, float]:
    """Return the frames without NaN, their smoothed areas, and the 5th and 95th percentiles."""
    valid_frames = np.flatnonzero(~np.isnan(areas))
    curve = gaussian_filter1d(areas[valid_frames], 1, mode="nearest")
    low, high = np.percentile(curve, [5, 95])
    return valid_frames, curve, low, high


def _is_complete_limb(
    samples: NDArray[np.float64], curve: NDArray[np.float64], beat: Beat, fps: float
) -> bool:
    """Return whether `beat` spans a systole or diastole. `curve` is the smoothed `samples`."""
    amplitude = curve[beat.ed] - curve[beat.es]
    if amplitude <= max(MIN_LIMB_AREA_CHANGE * curve[beat.ed], MIN_LIMB_AMPLITUDE * np.ptp(curve)):
        return False
    start, end = sorted(beat)
    # At a high frame rate, jitter would dominate the variation between adjacent frames.
    stride = max((end - start) // 10, 1)
    variation = np.abs(np.diff(samples[[*range(start, end, stride), end]])).sum()
    if variation > MAX_LIMB_VARIATION * amplitude or is_flat_or_noisy(samples):
        return False
    quartiles = np.interp(np.linspace(start, end, 5), np.arange(len(curve)), curve)
    end_slopes = 4 * np.abs(np.diff(quartiles))[[0, -1]] / amplitude
    is_at_edge = np.array([start, len(curve) - 1 - end]) < MIN_TURNING_MARGIN
    steepest_slope = (end_slopes * is_at_edge).max()
    has_turning_points = min(steepest_slope, end_slopes.mean()) < MAX_TURNING_SLOPE
    minimum, maximum = LIMB_SECONDS_RANGE if has_turning_points else OPEN_LIMB_SECONDS_RANGE
    return bool(steepest_slope < MAX_END_SLOPE and minimum <= (end - start + 1) / fps <= maximum)


def _find_extrema(curve: NDArray[np.float64], midpoint: float, curve_range: float) -> list[int]:
    """Return the indices of alternating peaks above `midpoint` and troughs below it."""
    signs = {}  # by index: 1 for a peak, -1 for a trough
    for sign in (1, -1):
        indices, _ = find_peaks(
            sign * (curve - midpoint),
            height=MIN_PEAK_HEIGHT * curve_range,
            prominence=MIN_PEAK_PROMINENCE * curve_range,
        )
        signs.update(dict.fromkeys(indices.tolist(), sign))
    # Filling pauses before the atrium contracts, so one beat can have two peaks. Of consecutive
    # extrema with the same sign, keep the most extreme.
    return [
        max(group, key=lambda index: signs[index] * curve[index])
        for _, group in groupby(sorted(signs), key=signs.get)
    ]
