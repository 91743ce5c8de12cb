import cv2
import numpy as np
import pytest
from scipy import special, stats
from skimage.feature import local_binary_pattern

from echo_lightning.data.study import Recording
from echo_lightning.papers.graphecv import features, gamma, proposals
from echo_lightning.papers.graphecv.inference import SegmentationInference


def compute_cumulants(theta, kappa, phi):
    zeta1 = np.log(theta) + (special.digamma(kappa) - np.log(kappa)) / phi
    zeta2 = special.polygamma(1, kappa) / phi**2
    zeta3 = special.polygamma(2, kappa) / phi**3
    return np.array([zeta1, zeta2, zeta3])


def estimate_gamma(zetas, exact=True):
    log_theta, log_kappa, phi = gamma.estimate_parameters(*np.array(zetas)[:, None], exact)[0]
    return np.exp(log_theta), np.exp(log_kappa), phi


def test_gamma_matches_worked_example():
    assert estimate_gamma([3.731781, 0.286637, -0.119737]) == pytest.approx((50, 2, 1.5), rel=1e-4)


@pytest.mark.parametrize("phi", [-2, 0.7, 1.5])
@pytest.mark.parametrize(
    ("kappa", "approximate_kappa"),
    [(0.5, 0.4727), (1, 0.9120), (2, 1.8988), (5, 4.9314), (20, 19.9773)],
)
def test_gamma_recovers_parameters_from_exact_cumulants(kappa, approximate_kappa, phi):
    zetas = compute_cumulants(80, kappa, phi)
    assert estimate_gamma(zetas) == pytest.approx((80, kappa, phi), rel=1e-6)
    assert estimate_gamma(zetas, exact=False)[1] == pytest.approx(approximate_kappa, abs=1e-4)


def test_gamma_recovers_parameters_from_samples():
    log_samples = np.log(50 * (np.random.default_rng(0).gamma(2, size=400_000) / 2) ** (1 / 1.5))
    zetas = [log_samples.mean(), log_samples.var(), stats.moment(log_samples, 3)]
    assert estimate_gamma(zetas) == pytest.approx((50, 2, 1.5), rel=0.05)


def test_gamma_is_finite_for_constant_and_symmetric_regions():
    actual = gamma.estimate_parameters(np.array([3.0, 3]), np.array([0.0, 0.2]), np.zeros(2))
    assert not actual[0].any()
    assert np.isfinite(actual).all()


@pytest.fixture
def speckle():
    noise = cv2.GaussianBlur(np.random.default_rng(0).normal(size=(64, 64)), (0, 0), 2)
    return cv2.normalize(noise, None, 0, 255, cv2.NORM_MINMAX).astype(np.uint8)


def test_optical_flow_matches_translation(speckle):
    dx, dy = features.compute_optical_flow(speckle, np.roll(speckle, (-1, 1), (0, 1)))
    assert (np.median(dx), np.median(dy)) == pytest.approx((1, -1), abs=0.15)


def compute_reference_features(mask, frame, previous, median):
    """Compute the 148 features of the node `mask` from their definitions."""
    dx, dy = (flow[mask].astype(float) for flow in features.compute_optical_flow(previous, frame))
    magnitude = np.hypot(dx, dy)
    angle = np.arctan2(dy, dx)
    gray = frame[mask].astype(float)
    row = []
    for x in (magnitude, angle):
        row += [x.max(), x.mean(), np.ptp(x), x.std(), abs(x - x.mean()).mean()]
    row += [angle.min(), *np.histogram(angle, 16, (-np.pi, np.pi))[0] / len(gray)]
    row += [*np.histogram(magnitude.clip(0, 8), 16, (0, 8))[0] / len(gray)]
    for x in (abs(gray - previous[mask]), abs(gray - median[mask])):
        row += [x.mean(), x.std(), x.max()]
    patterns = local_binary_pattern(frame, 8, 1, "nri_uniform")[mask.any(1)][:, mask.any(0)]
    gray_histogram = np.histogram(gray, 32, (0, 256))[0] / len(gray)
    row += [*np.histogram(patterns, 59, (0, 59))[0] / patterns.size, *gray_histogram]
    row += [stats.entropy(gray_histogram, base=2), gray.mean(), gray.std()]
    row += [stats.skew(gray), stats.kurtosis(gray, fisher=False)]
    log_gray = np.log(gray + 1)
    theta, kappa, phi = estimate_gamma([log_gray.mean(), log_gray.var(), stats.moment(log_gray, 3)])
    return [*row, np.log(theta), np.log(kappa), phi]


def test_features_match_per_node_definitions(speckle):
    nodes = np.zeros((64, 64), np.int32)
    nodes[5:30, 10:40] = 2
    nodes[np.hypot(*np.ogrid[-30:34, -35:29]) < 12] = 1
    previous = np.roll(speckle, 1, 0) // 2 + speckle.T // 2
    median = speckle[::-1].astype(float)
    actual = features.compute_node_features(nodes, speckle, previous, median)
    assert actual.shape == (2, 148)
    without_gamma = features.compute_node_features(nodes, speckle, previous, median, "none")
    assert np.array_equal(without_gamma, actual[:, :145])
    for node_id, row in enumerate(actual, start=1):
        expected = compute_reference_features(nodes == node_id, speckle, previous, median)
        assert row == pytest.approx(expected)


def test_features_are_finite_for_blank_frame():
    blank = np.zeros((8, 8), np.uint8)
    actual = features.compute_node_features(np.ones((8, 8), np.int32), blank, blank, blank)
    assert np.isfinite(actual).all()


def test_components_use_8_connectivity_and_minimum_size():
    logits = np.full((200, 200), -1, np.float32)
    logits[10:15, 10:15] = logits[15:20, 15:20] = 1  # one node
    logits[50:52, 20:80] = 1  # under three pixels high
    logits[70:74, 20:24] = 1  # under 0.05% of the frame
    logits[90:95, 20:24] = 1  # exactly 0.05%
    nodes = proposals.propose_nodes(logits, "components")
    assert np.bincount(nodes.ravel())[1:].tolist() == [50, 20]


@pytest.mark.parametrize(
    ("inside_area", "outside_area", "expected"),
    [
        (60, 120, True),
        (50, 150, False),
        (12, 12, True),
        (12, 16, False),
        (5, 0, True),
        (3, 0, False),
    ],
)
def test_component_labels_follow_paper_rule(inside_area, outside_area, expected):
    target = np.zeros((1, 400), bool)
    target[0, :170] = True
    target[0, 390:] = True  # another component, which the IoU must exclude
    nodes = np.zeros((1, 400), np.int32)
    nodes[0, 170 - inside_area : 170 + outside_area] = 1
    if inside_area == 60:
        nodes[0, 90:170] = 1  # IoU 80/290
    assert proposals.label_nodes(nodes, target, "components").tolist() == [expected]


def test_boundary_nodes_preserve_mask_and_oracle_improves_it():
    radius = np.hypot(*np.ogrid[-48:48, -48:48])
    logits = (30 - radius).astype(np.float32) / 2
    target = radius < 34
    nodes = proposals.propose_nodes(logits, "pieces")
    predicted_labels = proposals.compute_mean_logits(nodes, logits) > 0
    assert np.array_equal(proposals.apply_node_labels(logits, nodes, predicted_labels), logits)
    oracle_labels = proposals.label_nodes(nodes, target, "pieces")
    oracle_mask = proposals.apply_node_labels(logits, nodes, oracle_labels) > 0
    assert (oracle_mask != target).sum() < 0.2 * ((logits > 0) != target).sum()


@pytest.mark.parametrize("kind", ["components", "pieces"])
def test_empty_frame_has_no_nodes(kind):
    logits = np.full((16, 16), -9, np.float32)
    nodes = proposals.propose_nodes(logits, kind)
    labels = proposals.label_nodes(nodes, logits < 0, kind)
    assert nodes.max() == len(labels) == len(proposals.compute_mean_logits(nodes, logits)) == 0
    assert np.array_equal(proposals.apply_node_labels(logits, nodes, labels), logits)


def test_fragmented_masks_give_no_beats():
    logits = np.ones((10, 16, 16), np.float32)
    logits[:4, 8] = -1
    recording = Recording("A4C", ())
    frames = np.zeros(logits.shape, np.uint8)
    inference = SegmentationInference(
        recording, frames, list(range(10)), lambda indices, _: logits[indices, None], None
    )
    assert inference.beats == ([], "4 of 10 masks are empty or fragmented")
