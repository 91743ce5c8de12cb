"""The 148 features of a node, computed for all nodes of a frame at once.

| Columns | Content |
|---|---|
| 0-4     | Flow magnitude: max, mean, range, standard deviation, mean absolute deviation |
| 5-10    | Flow angle: the same, then min |
| 11-42   | Histograms of flow angle (−π to π) and magnitude (0 to 8 pixels), 16 bins each |
| 43-48   | Mean, std and max absolute difference from the previous frame, then from the median |
| 49-107  | Histogram of uniform local binary patterns, over the node's bounding box |
| 108-140 | Histogram of gray levels, and its entropy in bits |
| 141-144 | Gray level mean, standard deviation, skewness and kurtosis |
| 145-147 | Generalized gamma: ln θ, ln κ, φ |
"""

from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special
from skimage.feature import local_binary_pattern

from echo_lightning.media import Frames
from echo_lightning.papers.graphecv import gamma
from echo_lightning.papers.graphecv.proposals import NodeMap

Gamma = Literal["exact", "cubic", "none"]
Field = NDArray[np.floating]
PATTERN_COUNT = 59  # uniform local binary patterns of 8 neighbors
FLOW_BIN_COUNT = 16
MAX_FLOW_MAGNITUDE = 8  # pixels; larger values count in the last bin
GRAY_BIN_COUNT = 32
FLOW_WINDOW = 9  # pixels
FLOW_RADIUS = 5 + FLOW_WINDOW // 2  # includes the preceding blur and gradient
FLOW_REGULARIZATION = 0.1  # gives a constant window zero flow instead of a division by zero


def compute_node_features(
    nodes: NodeMap, frame: Frames, previous: Frames, median: Field, estimator: Gamma = "exact"
) -> NDArray[np.float64]:
    """Compute the features of a frame's N ≥ 1 nodes.

    Args:
        nodes: (H, W) node map.
        frame: (H, W) uint8 frame.
        previous: The previous frame.
        median: The pixelwise median of the video.
        estimator: The generalized gamma estimator.

    Returns:
        (N, 148) features, or (N, 145) if `estimator` is `none`.
    """
    crop = _compute_bounding_box(nodes, FLOW_RADIUS)  # pixels outside it affect no feature
    nodes = nodes[crop]
    frame = frame[crop]
    previous = previous[crop]
    median = median[crop]
    pixels = _NodePixels(nodes)
    gray = pixels.gather_values(frame)

    columns = _compute_flow_features(pixels, previous, frame)
    for reference in (previous, median):
        difference = np.abs(gray - pixels.gather_values(reference))
        columns += [
            pixels.compute_mean(difference),
            pixels.compute_std(difference),
            pixels.compute_max(difference),
        ]
    columns.append(_compute_pattern_histograms(nodes, frame))
    columns += _compute_intensity_features(pixels, gray)
    if estimator != "none":
        columns.append(_compute_gamma_features(pixels, gray, exact=estimator == "exact"))
    return np.column_stack(columns)


def compute_optical_flow(previous: Frames, frame: Frames) -> tuple[Field, Field]:
    """Compute dense single-scale Lucas-Kanade flow between (H, W) frames, as (dx, dy) in pixels."""
    before, after = (
        cv2.GaussianBlur(image.astype(np.float32), (0, 0), sigmaX=1) for image in (previous, frame)
    )
    grad_y, grad_x = np.gradient((before + after) / 2)
    grad_t = after - before

    def average_window(product: Field) -> NDArray:
        return cv2.blur(product, (FLOW_WINDOW, FLOW_WINDOW))

    # Solve [[xx, xy], [xy, yy]] (dx, dy) = −(xt, yt) at each pixel, by Cramer's rule.
    xx = average_window(grad_x * grad_x) + FLOW_REGULARIZATION
    yy = average_window(grad_y * grad_y) + FLOW_REGULARIZATION
    xy = average_window(grad_x * grad_y)
    xt = average_window(grad_x * grad_t)
    yt = average_window(grad_y * grad_t)
    determinant = xx * yy - xy * xy
    return (xy * yt - yy * xt) / determinant, (xy * xt - xx * yt) / determinant


class _NodePixels:
    """The pixels sorted by node, for vectorized per-node statistics.

    Each `values` argument has one entry per pixel, in the order of `gather_values`. Each
    statistic has one entry per node.
    """

    def __init__(self, nodes: NodeMap) -> None:
        foreground_indices = np.flatnonzero(nodes)
        order = np.argsort(nodes.ravel()[foreground_indices], kind="stable")
        self._pixel_indices = foreground_indices[order]
        self.node_indices = nodes.ravel()[self._pixel_indices] - 1
        self._areas = np.bincount(self.node_indices)
        self._offsets = self._areas.cumsum() - self._areas

    def gather_values(self, image: NDArray) -> Field:
        """Return the values of an (H, W) `image` at the nodes' pixels, as float64."""
        return image.ravel()[self._pixel_indices].astype(np.float64)

    def compute_mean(self, values: Field) -> Field:
        return np.add.reduceat(values, self._offsets) / self._areas

    def compute_max(self, values: Field) -> Field:
        return np.maximum.reduceat(values, self._offsets)

    def compute_min(self, values: Field) -> Field:
        return np.minimum.reduceat(values, self._offsets)

    def compute_std(self, values: Field) -> Field:
        return np.sqrt(self.compute_mean(self.subtract_mean(values) ** 2))

    def subtract_mean(self, values: Field) -> Field:
        """Subtract from each pixel's value the mean of its node."""
        return values - self.compute_mean(values)[self.node_indices]

    def compute_histogram(self, values: Field, bins: int, low: float, high: float) -> Field:
        """Return (N, bins) fractions that sum to 1. Out-of-range values count in the end bins."""
        bin_indices = np.clip(((values - low) / (high - low) * bins).astype(int), 0, bins - 1)
        counts = np.bincount(
            self.node_indices * bins + bin_indices, minlength=len(self._areas) * bins
        )
        return counts.reshape(-1, bins) / self._areas[:, None]


def _compute_flow_features(pixels: _NodePixels, previous: Frames, frame: Frames) -> list[Field]:
    """Compute columns 0-42: the statistics and histograms of the optical flow."""
    dx, dy = map(pixels.gather_values, compute_optical_flow(previous, frame))
    magnitude = np.hypot(dx, dy)
    angle = np.arctan2(dy, dx)
    columns = []
    for values in (magnitude, angle):
        maximum = pixels.compute_max(values)
        columns += [
            maximum,
            pixels.compute_mean(values),
            maximum - pixels.compute_min(values),
            pixels.compute_std(values),
            pixels.compute_mean(np.abs(pixels.subtract_mean(values))),
        ]
    return [
        *columns,
        pixels.compute_min(angle),
        pixels.compute_histogram(angle, FLOW_BIN_COUNT, -np.pi, np.pi),
        pixels.compute_histogram(magnitude, FLOW_BIN_COUNT, 0, MAX_FLOW_MAGNITUDE),
    ]


def _compute_pattern_histograms(nodes: NodeMap, frame: Frames) -> Field:
    """Compute columns 49-107: the local binary pattern frequencies in each node's bounding box."""
    crop = _compute_bounding_box(nodes, margin=1)
    patterns = local_binary_pattern(frame[crop], P=8, R=1, method="nri_uniform").astype(np.uint8)
    boxes = (patterns[box].ravel() for box in ndimage.find_objects(nodes[crop]))
    return np.array([np.bincount(box, minlength=PATTERN_COUNT) / box.size for box in boxes])


def _compute_intensity_features(pixels: _NodePixels, gray: Field) -> list[Field]:
    """Compute columns 108-144: the histogram, entropy and moments of the `gray` levels."""
    histogram = pixels.compute_histogram(gray, GRAY_BIN_COUNT, 0, 256)
    entropy = special.entr(histogram).sum(1) / np.log(2)
    std = pixels.compute_std(gray)
    z = pixels.subtract_mean(gray) / np.maximum(std, 1e-6)[pixels.node_indices]
    skewness = pixels.compute_mean(z * z * z)
    kurtosis = pixels.compute_mean((z * z) ** 2)
    return [histogram, entropy, pixels.compute_mean(gray), std, skewness, kurtosis]


def _compute_gamma_features(pixels: _NodePixels, gray: Field, exact: bool) -> Field:
    """Compute columns 145-147: the generalized gamma parameters of 1 + the `gray` levels."""
    log_gray = np.log1p(gray)
    centered = pixels.subtract_mean(log_gray)
    variance = pixels.compute_mean(centered * centered)
    third_moment = pixels.compute_mean(centered * centered * centered)
    return gamma.estimate_parameters(pixels.compute_mean(log_gray), variance, third_moment, exact)


def _compute_bounding_box(nodes: NodeMap, margin: int) -> tuple[slice, slice]:
    """Return the row and column slices that contain all nodes, plus `margin` pixels."""
    x, y, width, height = cv2.boundingRect((nodes > 0).view(np.uint8))
    return np.s_[max(y - margin, 0) : y + height + margin, max(x - margin, 0) : x + width + margin]
