"""Temporal regularization of per-frame segmentations: outlier repair and jitter reduction."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse

from echo_lightning.cardiac.ejection import MAX_INVALID_MASK_FRACTION, compute_area_curve
from echo_lightning.cardiac.masks import Mask

MIN_FRAME_COUNT = 5  # fewer frames may be stills, such as an ED and ES pair
MIN_MAIN_REGION_FRACTION = 0.6  # of the sum of the positive logits of a class
BACKGROUND_LOGIT = -8
DEFAULT_FPS = 30.0
SMOOTHING_SIGMA_SECONDS = 0.03
MAX_GAP_SECONDS = 0.06  # the longest run of outliers that is repaired
MIN_GAP_LIMIT = 2  # frames; a run of this length is repaired at any frame rate
# An outlier's area deviates from the curve through the other frames by more than both limits.
MIN_OUTLIER_AREA_FRACTION = 0.06  # of the median area
MIN_OUTLIER_STEP_RATIO = 2.5  # times the median area difference between adjacent frames
# The first and last frames are often ED and ES. They are extrapolated if they are outliers, which
# errs more than a network's jitter does, so only a gross deviation counts there.
MIN_END_OUTLIER_FRACTION = 0.2
SLOPE_WEIGHT = 0.5  # in the roughness; without it, two outliers at an end resemble a steep slope
MIN_OVERLAP = 0.7  # with the majority mask of nearby frames, relative to the smaller mask
FIT_FRAME_COUNT = 4  # in the quadratic fit that predicts an outlier's area
MIN_INLIER_COUNT = 3  # which that fit requires
MAX_OFFSET_FRACTION = 0.75  # of the saturated logit; beyond it, logits do not rank pixels


def regularize_logits(logits: NDArray[np.float32], fps: float | None) -> NDArray[np.float32]:
    """Replace outlier frames and reduce jitter, preserving the extrema of the cavity area.

    An outlier's cavity is empty, fragmented, displaced, or far too large or small. Its logits are
    interpolated from the adjacent frames. All logits are then smoothed over time. Finally, each
    frame's cavity logits are offset so that its area follows the smoothed area curve, because
    averaging saturated logits would flatten ED and ES.

    Failures that are too long to interpolate are left unchanged, so that they are reported: runs
    of invalid masks above `MAX_GAP_SECONDS`, and videos in which over a quarter are invalid.

    Args:
        logits: (T, C, S, S) sigmoid logits of consecutive frames. Class 0 is the cavity.
        fps: Frames per second, or None for `DEFAULT_FPS`.

    Returns:
        (T, C, S, S) logits. `logits` is not modified, and is returned if nothing can be done.
    """
    frame_count = len(logits)
    if frame_count < MIN_FRAME_COUNT:
        return logits
    logits = _suppress_distractors(logits)
    masks = logits[:, 0] > 0
    areas = compute_area_curve(masks)
    max_outlier_count = max(MIN_GAP_LIMIT, int(MAX_INVALID_MASK_FRACTION * frame_count))
    if np.isnan(areas).sum() > max_outlier_count:
        return logits
    max_gap = max(MIN_GAP_LIMIT, round(MAX_GAP_SECONDS * (fps or DEFAULT_FPS)))
    is_long_gap = ndimage.binary_opening(np.isnan(areas), np.ones(max_gap + 1))

    weights = np.eye(frame_count, dtype=np.float32)
    target_areas = np.full(frame_count, np.nan)
    for (segment,) in ndimage.find_objects(ndimage.label(~is_long_gap)[0]):
        inliers = np.flatnonzero(~np.isnan(areas[segment]))
        segment_length = segment.stop - segment.start
        if segment_length < MIN_FRAME_COUNT:
            continue
        inliers = _remove_displaced_frames(masks[segment], inliers, max_gap)
        inliers = _remove_area_outliers(areas[segment], inliers, max_gap, max_outlier_count)
        if len(inliers) < MIN_INLIER_COUNT:
            continue
        smoothing = build_smoothing_matrix(np.arange(segment_length), fps)
        weights[segment, segment] = smoothing @ _build_interpolation_matrix(inliers, segment_length)
        target_areas[segment] = smoothing @ _predict_outlier_areas(areas[segment], inliers)

    result = (sparse.csr_array(weights) @ logits.reshape(frame_count, -1)).reshape(logits.shape)
    for frame_index in np.flatnonzero(~np.isnan(target_areas)):
        result[frame_index, 0] -= _find_threshold(result[frame_index, 0], target_areas[frame_index])
    return result


def _suppress_distractors(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Erase the regions of each class that are apart from its main region in every frame.

    `logits` is copied only if there is such a region.
    """
    result = logits
    for class_index, peak_logits in enumerate(logits.max(axis=0)):
        regions, region_count = ndimage.label(peak_logits > 0, np.ones((3, 3)))
        if region_count < 2:
            continue
        confidence = logits[:, class_index].clip(min=0).sum(axis=0)
        region_confidences = np.bincount(regions.ravel(), confidence.ravel())
        if region_confidences.max() >= MIN_MAIN_REGION_FRACTION * region_confidences.sum():
            is_distractor = (regions > 0) & (regions != region_confidences.argmax())
            result = logits.copy() if result is logits else result
            result[:, class_index, is_distractor] = BACKGROUND_LOGIT
    return result


def build_smoothing_matrix(frames: NDArray[np.intp], fps: float | None) -> NDArray[np.float64]:
    """Build a local quadratic regression with Gaussian weights, as a matrix.

    Unlike a moving average, it preserves extrema and the slope at the first and last frame.

    Args:
        frames: (N,) ascending frame indices of the samples, which may have gaps.
        fps: Frames per second, or None for `DEFAULT_FPS`.

    Returns:
        (N, N) matrix that maps the samples to their smoothed values.
    """
    offsets = (frames - frames[:, None]) / (SMOOTHING_SIGMA_SECONDS * (fps or DEFAULT_FPS))
    kernel = np.exp(-(offsets**2) / 2) * (np.abs(offsets) <= 3)
    moments = np.stack([(kernel * offsets**power).sum(1) for power in range(5)], axis=1)
    # The pseudoinverse reproduces a sample that has fewer than two neighbors.
    inverses = np.linalg.pinv(moments[:, [[0, 1, 2], [1, 2, 3], [2, 3, 4]]], 1e-12)
    constant, linear, quadratic = inverses[:, 0].T[..., None]
    return kernel * (constant + linear * offsets + quadratic * offsets**2)


def _remove_displaced_frames(
    masks: Mask, inliers: NDArray[np.intp], max_gap: int
) -> NDArray[np.intp]:
    """Return those `inliers` whose mask overlaps the majority mask of the nearest inliers."""
    subsampled = masks[inliers, ::2, ::2]
    window_size = 2 * max_gap + 1
    is_overlapping = np.ones(len(inliers), bool)
    for position, mask in enumerate(subsampled):
        start = max(min(position - max_gap, len(inliers) - window_size), 0)
        window = subsampled[start : start + window_size]
        majority = window.sum(0, dtype=np.uint8) > len(window) // 2
        smaller_area = min(np.count_nonzero(mask), np.count_nonzero(majority))
        is_overlapping[position] = np.count_nonzero(mask & majority) >= MIN_OVERLAP * smaller_area
    return inliers[is_overlapping]


def _remove_area_outliers(
    areas: NDArray[np.float64], inliers: NDArray[np.intp], max_gap: int, max_outlier_count: int
) -> NDArray[np.intp]:
    """Greedily remove from `inliers` the runs of frames that make the area curve roughest.

    Roughness is a sum of squared first and second differences, with the removed frames interpolated
    so as to minimize it. A plain residual would also reject an outlier's neighbors.

    Args:
        areas: (T,) cavity areas.
        inliers: Indices of the frames that are not yet known to be outliers.
        max_gap: Maximum length of a run.
        max_outlier_count: Maximum number of frames that are not in the result.
    """
    min_inlier_count = max(len(areas) - max_outlier_count, MIN_INLIER_COUNT)
    if len(inliers) <= min_inlier_count:
        return inliers
    threshold = max(
        MIN_OUTLIER_AREA_FRACTION * np.median(areas[inliers]),
        MIN_OUTLIER_STEP_RATIO * np.median(np.abs(np.diff(areas[inliers]) / np.diff(inliers))),
    )
    end_threshold = max(threshold, MIN_END_OUTLIER_FRACTION * np.median(areas[inliers]))
    first, second = (sparse.csr_array(np.diff(np.eye(len(areas)), n, axis=0)) for n in (1, 2))
    roughness = (SLOPE_WEIGHT * first.T @ first + second.T @ second).toarray()
    roughness = _eliminate_variables(roughness, inliers)
    while len(inliers) > min_inlier_count:
        gradient = roughness @ areas[inliers]
        candidates = []  # the best run of each length: its score and its positions in `inliers`
        for run_length in range(1, min(max_gap, len(inliers) - min_inlier_count) + 1):
            runs = np.lib.stride_tricks.sliding_window_view(np.arange(len(inliers)), run_length)
            blocks = roughness[runs[:, :, None], runs[:, None]]
            deviations = np.linalg.solve(blocks, gradient[runs, None])[..., 0]
            limits = np.full((len(runs), 1), threshold)
            limits[[0, -1]] = end_threshold
            scores = (deviations * gradient[runs]).sum(1) * (np.abs(deviations) > limits).all(1)
            # Extrapolation over a long run deviates even from a clean curve, with little roughness.
            scores -= run_length * threshold**2 / 2
            candidates.append((scores.max(), runs[scores.argmax()]))
        score, run = max(candidates, key=lambda candidate: candidate[0])
        if score <= 0:
            break
        positions = np.delete(np.arange(len(inliers)), run)
        roughness = _eliminate_variables(roughness, positions)
        inliers = inliers[positions]
    return inliers


def _eliminate_variables(form: NDArray[np.float64], kept: NDArray[np.intp]) -> NDArray[np.float64]:
    """Minimize a quadratic form over the variables not in `kept`, giving its Schur complement."""
    removed = np.delete(np.arange(len(form)), kept)
    coupling = form[np.ix_(removed, kept)]
    correction = coupling.T @ np.linalg.solve(form[np.ix_(removed, removed)], coupling)
    return form[np.ix_(kept, kept)] - correction


def _build_interpolation_matrix(inliers: NDArray[np.intp], frame_count: int) -> NDArray[np.float64]:
    """Build the (T, T) linear interpolation between `inliers`, which is constant beyond them."""
    matrix = np.zeros((frame_count, frame_count))
    matrix[: inliers[0], inliers[0]] = 1
    matrix[inliers[-1] :, inliers[-1]] = 1
    for start, stop in pairwise(inliers):
        fractions = np.arange(stop - start) / (stop - start)
        matrix[start:stop, start] = 1 - fractions
        matrix[start:stop, stop] = fractions
    return matrix


def _predict_outlier_areas(
    areas: NDArray[np.float64], inliers: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Return a copy of the (T,) `areas` with each outlier predicted from the nearest `inliers`."""
    result = areas.copy()
    for frame in np.delete(np.arange(len(areas)), inliers):
        nearest = inliers[np.abs(inliers - frame).argsort(kind="stable")[:FIT_FRAME_COUNT]]
        result[frame] = np.polyfit(nearest - frame, areas[nearest], 2)[-1]
        if not inliers[0] < frame < inliers[-1]:
            # Quadratic extrapolation amplifies noise. Bound it by the constant and linear ones.
            linear = np.polyfit(nearest[:2] - frame, areas[nearest[:2]], 1)[-1]
            result[frame] = np.median([result[frame], areas[nearest[0]], linear])
    return result


def _find_threshold(logits: NDArray[np.float32], area: float) -> float:
    """Return the unsaturated threshold that most nearly `area` of the (S, S) `logits` exceed."""
    limit = MAX_OFFSET_FRACTION * max(min(logits.max(), -logits.min()), 0)
    candidates = np.sort(logits[np.abs(logits) < limit])
    edges = np.concatenate([[-limit], candidates, [limit]])
    excess_area = int(np.count_nonzero(logits > -limit)) - round(area)
    index = min(max(excess_area, 0), len(candidates))
    return float(edges[index] + edges[index + 1]) / 2
