import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echo_lightning.cardiac.beats import Beat, find_beats
from echo_lightning.cardiac.ejection import View, measure
from echo_lightning.data import validation
from echo_lightning.data.datasets.camus import Camus
from echo_lightning.data.findings import Findings
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording, Study
from echo_lightning.phantom import Heart, Scan
from echo_lightning.phantom.scan import CAVITY


def create_scan(seed, view="A4C") -> Scan:
    heart = Heart.random(np.random.default_rng(seed))
    return Scan(heart, view, np.random.default_rng(seed + 1), shape=(160, 200))


def render_cavity_masks(scan: Scan, frame_count):
    return np.array([scan.labels(index) == CAVITY for index in range(frame_count)])


def create_reference_view(recording: Recording) -> View:
    masks = {index: recording.read_mask(index) == CAVITY for index in recording.masks}
    return View(recording.view, masks, [Beat(recording.ed, recording.es)], recording.header.spacing)


def measure_reference_efs(study: Study):
    """Return the EF of the study's reference masks by each disc method."""
    views = [create_reference_view(recording) for recording in study.recordings]
    return {method: measure(views, method).ef for method in ("textbook", "shared-height")}


@given(st.integers(15, 70), st.floats(0, 1), st.integers(0, 1000))
def test_find_beats_tolerates_noise_and_nan(period, initial_phase, seed):
    phase = np.arange(5 * period) / period + initial_phase
    noise = np.random.default_rng(seed).normal(0, 0.03, len(phase))
    areas = 5 + np.cos(2 * np.pi * phase) + noise
    areas[seed % len(areas)] = np.nan
    beats = find_beats(areas)
    assert len(beats) in (4, 5)
    for ed, es in beats:
        assert (areas[ed], areas[es]) == pytest.approx((6, 4), abs=0.2)
        assert 0 < es - ed < period


def test_find_beats_ignores_pause_in_filling():
    beat_areas = np.interp(np.arange(50), [0, 18, 28, 36, 50], [10, 4, 9, 8, 10])
    beats = find_beats(np.tile(beat_areas, 3))
    assert np.allclose(beats, [(50, 68), (100, 118)], atol=1)


@pytest.mark.parametrize("seed", range(4))
def test_measure_recovers_phantom_ef_in_every_beat(seed):
    scan = create_scan(seed)
    result = measure([View.of_video("A4C", render_cavity_masks(scan, 150), scan.spacing)])
    assert len(result.beats) >= 150 // scan.period - 1
    actual = [volumes.ef for volumes in result.beats.values()]
    assert actual == pytest.approx([scan.heart.ef] * len(actual), abs=1.5)
    assert (result.method, result.reason) == ("single-plane textbook", "")


@pytest.mark.parametrize(
    ("second_view", "method", "expected_method_name"),
    [("A2C", "textbook", "biplane textbook"), ("PSAX", "area-length", "area-length")],
)
def test_measure_combines_two_views(second_view, method, expected_method_name):
    scans = [create_scan(7, view) for view in ("A4C", second_view)]
    views = [
        View.of_video(scan.view, render_cavity_masks(scan, 100), scan.spacing) for scan in scans
    ]
    result = measure(views, method)
    heart = scans[0].heart
    assert result.method == expected_method_name
    assert result.ef == pytest.approx(heart.ef, abs=1.5)
    if second_view != "PSAX":
        assert result.edv == pytest.approx(heart.compute_volume(0), rel=0.02)


def test_uncalibrated_half_beat_has_ef_but_no_volume():
    scan = create_scan(3)
    systole_masks = render_cavity_masks(scan, 150)[scan.ed : scan.ed + scan.systole_frame_count + 1]
    result = measure([View.of_video("A4C", systole_masks)])
    assert result.ef == pytest.approx(scan.heart.ef, abs=2)
    assert result.reason == ""
    assert np.isnan(result.edv)


def test_unmeasurable_view_has_nan_ef_and_reason():
    scan = create_scan(3)
    masks = render_cavity_masks(scan, scan.frame_count)
    valid = masks[scan.ed]
    empty = np.zeros_like(valid)
    fragmented = masks[scan.es].copy()
    middle_row = int(fragmented.nonzero()[0].mean())
    fragmented[middle_row] = False
    beats = [Beat(0, 1)]
    views_by_reason = {
        "A4C frame 1: the mask is fragmented": View("A4C", {0: valid, 1: fragmented}, beats),
        "frame 0: the mask is empty": View("A4C", {0: empty, 1: valid}, beats),
        "no smaller at ES": View("A4C", {0: valid}, [Beat(0, 0)]),
        "masks are empty or fragmented": View.of_video("A4C", np.zeros_like(masks)),
        "one frame": View.of_video("A4C", masks[:1]),
        "needs an apical view": View.of_video("PSAX", masks),
    }
    for expected_reason, view in views_by_reason.items():
        result = measure([view])
        assert np.isnan(result.ef)
        assert expected_reason in result.reason


def test_camus_masks_reproduce_ef_labels(real_data_directory):
    datamodule = Camus(root=str(real_data_directory / "camus"))
    datamodule.prepare_studies(Inputs(("A2C", "A4C"), 32, 2, sampling="phases"))
    studies = [study for split in datamodule.studies.values() for study in split]
    expected = np.array([study.ef for study in studies])
    measurements = [measure_reference_efs(study) for study in studies]
    shared_height_efs = np.array([efs["shared-height"] for efs in measurements])
    textbook_efs = np.array([efs["textbook"] for efs in measurements])
    assert abs(shared_height_efs - expected).mean() <= 1.0
    assert (textbook_efs - expected).mean() == pytest.approx(8, abs=0.5)


@pytest.mark.parametrize("release", ["nifti", "mhd"])
def test_ef_method_of_each_camus_release_reproduces_label(real_data_directory, release):
    directory = real_data_directory / "camus_originals" / release
    studies = Camus(root=str(directory)).list_studies(directory, Findings())
    (study,) = validation.inspect_files(studies, Findings())
    assert measure_reference_efs(study)[study.ef_method] == pytest.approx(study.ef, abs=2)
