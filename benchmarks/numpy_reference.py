"""Direct NumPy implementations of two papers' formulas: baselines where no code was released."""

import numpy as np
from scipy import ndimage, optimize, special, stats
from scipy.spatial.distance import cdist
from skimage import feature, measure, morphology

from echo_lightning.papers.graphecv.features import compute_optical_flow

MEASURED_SEGMENTS = (1, 2, 3, 5, 6, 7)  # segment 4, the apical cap, is excluded
SEGMENT_EDGES = (0, 2, 4, 5)  # in sevenths of the length from the base to the apex
POINTS_PER_SEGMENT = 5


def compute_node_features(
    nodes: np.ndarray, frame: np.ndarray, previous_frame: np.ndarray, median_frame: np.ndarray
) -> np.ndarray:
    """Compute GraphECV's (N, 148) features, one node at a time.

    All arguments are (H, W). `nodes` labels the pixels of each node from 1 to N. The optical flow
    and the local binary patterns are computed once for the frame.
    """
    dx, dy = compute_optical_flow(previous_frame, frame)
    patterns = feature.local_binary_pattern(frame, 8, 1, "nri_uniform")
    rows = []
    for label, box in enumerate(ndimage.find_objects(nodes), start=1):
        mask = nodes == label
        speed = np.hypot(dx[mask], dy[mask])
        angle = np.arctan2(dy[mask], dx[mask])
        gray = frame[mask].astype(float)
        row = []
        for x in (speed, angle):
            row += [x.max(), x.mean(), np.ptp(x), x.std(), np.abs(x - x.mean()).mean()]
        row.append(angle.min())
        row.extend(_compute_histogram(angle, 16, -np.pi, np.pi))
        row.extend(_compute_histogram(speed, 16, 0, 8))
        for reference_frame in (previous_frame, median_frame):
            difference = np.abs(gray - reference_frame[mask])
            row += [difference.mean(), difference.std(), difference.max()]
        row.extend(_compute_histogram(patterns[box], 59, 0, 59))
        gray_histogram = _compute_histogram(gray, 32, 0, 256)
        row += [*gray_histogram, stats.entropy(gray_histogram, base=2)]
        row += [gray.mean(), gray.std(), stats.skew(gray), stats.kurtosis(gray, fisher=False)]
        rows.append(row + _fit_generalized_gamma(np.log1p(gray)))
    return np.array(rows)


def compute_graph_signal(
    features: np.ndarray, labels: np.ndarray, k: int, epsilon: float
) -> np.ndarray:
    """Compute Z = A⁻¹Sᵀ(SA⁻¹Sᵀ)⁻¹Y with dense matrices, where A = Laplacian + `epsilon` I.

    Args:
        features: (N, F) node features.
        labels: (N,) Y as +1 or -1, and 0 for the unlabeled nodes, which S omits.
        k: Number of nearest neighbors of each node.
        epsilon: The Sobolev regularization term.
    """
    nodes = (features - features.mean(0)) / features.std(0)
    distances = cdist(nodes, nodes)
    is_neighbor = np.zeros(distances.shape, bool)
    np.put_along_axis(is_neighbor, distances.argsort(1)[:, 1 : k + 1], True, axis=1)
    sigma = distances[is_neighbor].sum() / (len(nodes) * (k + 1))
    weights = np.exp(-((distances / sigma) ** 2)) * (is_neighbor | is_neighbor.T)
    inverse = np.linalg.inv(np.diag(weights.sum(1) + epsilon) - weights)
    is_labeled = labels != 0
    coefficients = np.linalg.solve(inverse[is_labeled][:, is_labeled], labels[is_labeled])
    return inverse[:, is_labeled] @ coefficients


def compute_wall_features(masks: list[np.ndarray]) -> np.ndarray:
    """Compute the infarct paper's features from each frame's (H, W) wall mask.

    Returns:
        (3, 6): the boundary displacement, center displacement and area overlap of each segment.
        Each displacement row is divided by its maximum.
    """
    frame_points, label_maps = zip(*map(compute_segments, masks), strict=True)
    columns = []
    for segment in MEASURED_SEGMENTS:
        initial_points = frame_points[0][segment]
        displacement = max(
            np.abs(points[segment] - initial_points).sum(1).mean() for points in frame_points
        )
        centers = np.array([ndimage.center_of_mass(labels == segment) for labels in label_maps])
        center_displacement = np.abs(centers - centers[0]).sum(1).max()
        areas = [((labels == segment) & (label_maps[0] == segment)).sum() for labels in label_maps]
        columns.append([displacement, center_displacement, min(areas) / areas[0]])
    features = np.transpose(columns)
    return features / np.append(features[:2].max(1), 1)[:, None]


def compute_segments(mask: np.ndarray) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """Divide an (H, W) wall mask into seven segments.

    Returns:
        The (POINTS_PER_SEGMENT, 2) endocardial points of each measured segment as (row, column),
        and the (H, W) map of segment labels.
    """
    wall = _get_largest_component(ndimage.binary_opening(mask, np.ones((3, 3))))
    boundary = _find_endocardial_boundary(wall)
    apex_index = np.linalg.norm(boundary - (boundary[0] + boundary[-1]) / 2, axis=1).argmax()
    left_path = boundary[: apex_index + 1]
    right_path = boundary[apex_index:][::-1]
    points = {}
    path_labels = []
    for path, segments in ((left_path, (1, 2, 3, 4)), (right_path, (7, 6, 5, 4))):
        arc_lengths = np.append(0, np.linalg.norm(np.diff(path, axis=0), axis=1).cumsum())
        sevenths = 7 * arc_lengths / arc_lengths[-1]
        for segment, low, high in zip(segments, SEGMENT_EDGES, SEGMENT_EDGES[1:], strict=False):
            offsets = (high - low) * (np.arange(POINTS_PER_SEGMENT) + 0.5) / POINTS_PER_SEGMENT
            coordinates = [np.interp(low + offsets, sevenths, axis) for axis in path.T]
            points[segment] = np.column_stack(coordinates)
        path_labels.append(np.array(segments)[np.digitize(sevenths, SEGMENT_EDGES[1:])])
    boundary_labels = np.concatenate([path_labels[0], path_labels[1][::-1][1:]])
    labels = np.zeros(wall.shape, int)
    labels[wall] = boundary_labels[cdist(np.argwhere(wall), boundary).argmin(1)]
    return points, labels


def _find_endocardial_boundary(wall: np.ndarray) -> np.ndarray:
    """Return the smoothed (row, column) contour of `wall` next to the cavity, left to right."""
    cavity = _get_largest_component(morphology.convex_hull_image(wall) & ~wall)
    contour = max(measure.find_contours(wall, 0.5), key=len)
    rows, columns = np.rint(contour).astype(int).T
    is_endocardial = ndimage.binary_dilation(cavity, np.ones((3, 3)))[rows, columns]
    start = is_endocardial.argmin()
    boundary = np.roll(contour, -start, 0)[np.roll(is_endocardial, -start)]
    boundary = ndimage.gaussian_filter1d(boundary, 2, 0)
    return boundary if boundary[0, 1] < boundary[-1, 1] else boundary[::-1]


def _get_largest_component(mask: np.ndarray) -> np.ndarray:
    components, _ = ndimage.label(mask)
    return components == np.bincount(components[mask]).argmax()


def _compute_histogram(values: np.ndarray, bin_count: int, low: float, high: float) -> np.ndarray:
    """Return the fraction of `values` in each bin, after clipping them to [low, high]."""
    return np.histogram(np.clip(values, low, high), bin_count, (low, high))[0] / values.size


def _fit_generalized_gamma(log_values: np.ndarray) -> list[float]:
    """Estimate [log scale, log κ, φ] by the method of log-cumulants; zeros for constant input."""
    variance = log_values.var()
    if not variance > 1e-12:
        return [0, 0, 0]
    third_moment = stats.moment(log_values, 3)
    ratio = np.clip(variance**3 / max(third_moment**2, 1e-300), 0.26, 1000)
    kappa = optimize.brentq(
        lambda k: special.polygamma(1, k) ** 3 / special.polygamma(2, k) ** 2 - ratio, 0.05, 2000
    )
    phi = (-1 if third_moment > 0 else 1) * np.sqrt(special.polygamma(1, kappa) / variance)
    log_scale = log_values.mean() - (special.digamma(kappa) - np.log(kappa)) / phi
    return [log_scale, np.log(kappa), phi]
