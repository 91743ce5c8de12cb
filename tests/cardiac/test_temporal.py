from functools import cache

import numpy as np
import pytest

from echo_lightning.cardiac.ejection import View, measure
from echo_lightning.cardiac.temporal import regularize_logits

ROWS, COLUMNS = np.indices((128, 128), np.float32)
CYCLE_SECONDS = 0.8
SYSTOLE_SECONDS = 0.3


def render_logits(contraction, scale=1.0, shift=0.0):
    """Render the (2, 128, 128) saturating logits of a tilted half ellipse and its complement."""
    half_width = scale * (24 - 8.3 * contraction)
    length = scale * (76 - 13 * contraction)
    x = COLUMNS - 64.3 - shift + 0.13 * (ROWS - 64)
    y = ROWS - 15.2 - 0.13 * (COLUMNS - 64)
    wall_distance = half_width * (1 - np.hypot(x / half_width, y / length - 1))
    logits = 10 * np.tanh(np.minimum(wall_distance, length - y) / 4)
    return np.stack([logits, -logits]).astype(np.float32)


def compute_contractions(fps):
    times = (np.arange(round(2.2 * CYCLE_SECONDS * fps)) / fps - 0.2) % CYCLE_SECONDS
    phases = np.interp(times, [0, SYSTOLE_SECONDS, CYCLE_SECONDS], [0, 1, 2])
    return (1 - np.cos(np.pi * phases)) / 2


render_cached_logits = cache(render_logits)


def render_video(contractions):
    return np.stack([render_cached_logits(contraction) for contraction in contractions])


def measure_ef(logits, fps):
    result = measure([View.of_video("A4C", logits[:, 0] > 0, fps=fps)])
    assert result.reason == ""
    return result.ef


def count_pixels(logits):
    return (logits[:, 0] > 0).sum((1, 2))


def render_outlier(kind, contraction):
    logits = render_logits(contraction)
    if kind == "empty":
        logits[0] = -10
    elif kind == "fragmented":
        logits[0, 55:62] = -10
    elif kind == "displaced":
        logits = render_logits(contraction, shift=35)
    else:
        logits = render_logits(contraction, scale={"large": 1.25, "small": 0.7}[kind])
    return logits


SYSTOLES = {
    "cosine": (1 - np.cos(np.linspace(0, np.pi, 10))) / 2,
    "linear": np.linspace(0, 1, 10),
}
OUTLIER_KINDS = ["empty", "fragmented", "displaced", "large", "small"]


@pytest.mark.parametrize("fps", [15, 25, 50, 100])
def test_clean_beats_keep_their_ef(fps):
    logits = render_video(compute_contractions(fps))
    result = regularize_logits(logits, fps)
    assert (result.shape, result.dtype) == (logits.shape, np.float32)
    assert measure_ef(result, fps) == pytest.approx(measure_ef(logits, fps), abs=0.5)


@pytest.mark.parametrize("fps", [None, 25, 50])
@pytest.mark.parametrize("profile", SYSTOLES)
def test_clean_systole_keeps_its_ef(profile, fps):
    logits = render_video(SYSTOLES[profile])
    actual = measure_ef(regularize_logits(logits, fps), fps)
    assert actual == pytest.approx(measure_ef(logits, fps), abs=0.5)


@pytest.mark.parametrize("kind", OUTLIER_KINDS)
@pytest.mark.parametrize("frames", [[0], [9], [1], [4], [4, 5], [0, 1], [8, 9]], ids=str)
@pytest.mark.parametrize("profile", SYSTOLES)
def test_outliers_do_not_set_ef_of_systole(profile, frames, kind):
    logits = render_video(SYSTOLES[profile])
    expected = measure_ef(logits, 30)
    for frame in frames:
        logits[frame] = render_outlier(kind, SYSTOLES[profile][frame])
    # Two frames at an end are a fifth of the systole, and their curvature is not observable.
    tolerance = 3 if frames in ([0, 1], [8, 9]) else 1.5
    assert measure_ef(regularize_logits(logits, 30), 30) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("kind", OUTLIER_KINDS)
@pytest.mark.parametrize(("fps", "run_length"), [(15, 1), (30, 2), (60, 1), (60, 3)])
def test_outliers_at_ed_and_es_do_not_set_ef(fps, run_length, kind):
    contractions = compute_contractions(fps)
    logits = render_video(contractions)
    expected = measure_ef(logits, fps)
    for start in (round(0.2 * fps), round(1.3 * fps)):  # the first ED and the second ES
        for frame in range(start, start + run_length):
            logits[frame] = render_outlier(kind, contractions[frame])
    original = logits.copy()
    assert measure_ef(regularize_logits(logits, fps), fps) == pytest.approx(expected, abs=1)
    assert np.array_equal(logits, original)


@pytest.mark.parametrize("step", [1, -1])
def test_jitter_at_an_end_is_not_extrapolated(step):
    relative_areas = [*np.linspace(1.28, 1.07, 17), 1.055, 1.08, 1.035, 0.99, 1.06, 1.02, 1]
    logits = np.stack([render_logits(0.5, scale) for scale in np.sqrt(relative_areas)[::step]])
    actual = count_pixels(regularize_logits(logits, 55))
    assert actual[[0, -1]] == pytest.approx(count_pixels(logits)[[0, -1]], rel=0.04)


def test_binary_logits_keep_their_ef():
    logits = 3 * np.sign(render_video(compute_contractions(50)))
    assert measure_ef(regularize_logits(logits, 50), 50) == pytest.approx(
        measure_ef(logits, 50), abs=0.5
    )


def test_jitter_is_reduced():
    contractions = compute_contractions(50)
    noise = np.random.default_rng(0).normal(0, 0.04, len(contractions))
    expected = count_pixels(render_video(contractions))
    logits = render_video(contractions + noise)
    error = np.std(count_pixels(regularize_logits(logits, 50)) - expected)
    assert error < 0.7 * np.std(count_pixels(logits) - expected)


def test_stills_and_empty_videos_are_unchanged():
    for logits in (render_video([0, 1]), np.full((20, 2, 16, 16), -5, np.float32)):
        assert np.array_equal(regularize_logits(logits, 50), logits)


def test_long_failure_is_not_interpolated():
    logits = render_video(compute_contractions(30))
    logits[20:28, 0] = -10
    expected = count_pixels(logits)
    assert count_pixels(regularize_logits(logits, 30)) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("distractor_logit", "is_removed"), [(2, True), (8, False)])
def test_separate_region_is_removed_unless_it_is_as_confident(distractor_logit, is_removed):
    logits = np.full((8, 1, 40, 40), -8, np.float32)
    logits[:, 0, 5:35, 5:15] = 8
    logits[:, 0, 5:35, 25:35] = distractor_logit
    masks = regularize_logits(logits, 20)[:, 0] > 0
    assert masks[:, 6:34, 6:14].all()
    assert masks[:, :, 20:].any() != is_removed
    assert logits[0, 0, 10, 30] == distractor_logit
