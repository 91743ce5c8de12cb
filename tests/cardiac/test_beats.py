import numpy as np
import pytest

from echo_lightning.cardiac.beats import Beat, compute_cycle_length
from echo_lightning.cardiac.ejection import select_beats


def create_areas(start, stop, fps, noise=0.0, seed=0):
    """Sample from `start` to `stop` seconds a 0.9 s cycle with ED at 0 s and ES at 0.36 s."""
    times = np.arange(round(start * fps), round(stop * fps) + 1) / fps
    phases = np.interp(times % 0.9, [0, 0.36, 0.9], [0, 1, 2])
    return (
        80 + 20 * np.cos(np.pi * phases) + np.random.default_rng(seed).normal(0, noise, len(times))
    )


@pytest.mark.parametrize("fps", [15, 25, 50, 100])
@pytest.mark.parametrize("is_fps_known", [True, False])
@pytest.mark.parametrize(
    "interval", [(0, 0.36), (0.36, 0.9), (0, 0.88), (0, 0.6), (-0.04, 0.4), (0.36, 1.26)], ids=str
)
def test_loop_has_one_beat_and_no_warning(interval, is_fps_known, fps):
    for seed in range(10):
        areas = create_areas(*interval, fps, noise=0.5, seed=seed)
        (beat,), warning = select_beats(areas, fps if is_fps_known else None)
        assert warning == ""
        assert areas[list(beat)] == pytest.approx([100, 60], abs=2.5)


def test_single_beat_loop_starts_at_ed_despite_pause_in_filling():
    areas = np.interp(np.arange(50), [0, 18, 28, 38, 50], [10, 6, 9.3, 8.5, 10])
    assert select_beats(areas, 50) == ([Beat(0, 18)], "")


@pytest.mark.parametrize("frame_count", [10, 20])
def test_linear_systole_is_accepted_in_both_directions(frame_count):
    areas = np.linspace(100, 70, frame_count)
    assert select_beats(areas, 50) == ([Beat(0, frame_count - 1)], "")
    assert select_beats(areas[::-1], 50) == ([Beat(frame_count - 1, 0)], "")


def test_loop_beat_avoids_invalid_frames():
    areas = create_areas(0, 0.36, 50)
    areas[[0, 7]] = np.nan
    assert select_beats(areas, 50) == ([Beat(1, 18)], "")


@pytest.mark.parametrize("fps", [50, None])
@pytest.mark.parametrize(
    "areas",
    [
        pytest.param(create_areas(0, 0.2, 50), id="early systole"),
        pytest.param(create_areas(0.16, 0.36, 50), id="late systole"),
        pytest.param(create_areas(0.1, 0.26, 50), id="mid-systole"),
        pytest.param(create_areas(0.18, 0.62, 50), id="mid-systole to mid-diastole"),
        pytest.param(np.linspace(100, 70, 100), id="slow drift"),
        pytest.param(np.linspace(100, 95, 20), id="small drift"),
        pytest.param(np.full(20, 100.0), id="constant"),
        pytest.param(np.array([100.0, 60.0]), id="stills"),
    ],
)
def test_incomplete_beat_has_warning(areas, fps):
    beats, warning = select_beats(areas, fps)
    assert beats == [Beat(areas.argmax(), areas.argmin())]
    assert "no complete beat" in warning


@pytest.mark.parametrize("noise", [0.5, 10])
@pytest.mark.parametrize("frame_count", [20, 100])
def test_noise_has_warning(frame_count, noise):
    for seed in range(20):
        assert select_beats(np.random.default_rng(seed).normal(100, noise, frame_count), 50)[1]


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ((-0.2, 2.6), 45),
        ((0, 1.78), 45),
        ((0, 0.88), 45),
        ((0, 0.36), np.nan),
        ((0, 0.7), np.nan),
        ((-0.3, 0.5), np.nan),
    ],
    ids=str,
)
def test_cycle_length_requires_complete_cycle(interval, expected):
    areas = create_areas(*interval, 50)
    beats, _ = select_beats(areas, 50)
    assert compute_cycle_length(areas, beats) == pytest.approx(expected, nan_ok=True)
