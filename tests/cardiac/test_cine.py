import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from echo_lightning.cardiac.beats import Beat
from echo_lightning.cardiac.cine import CineMeasurement, measure_cine
from echo_lightning.cardiac.ejection import View, measure
from echo_lightning.cardiac.study_measurement import measure_study
from echo_lightning.phantom import Heart, Scan

HEART = Heart(
    ef=60,
    half_length=40,
    radii=(21, 19),
    valve_position=0.6,
    taper=0,
    wall_thickness=9,
    longitudinal_fraction=0.2,
    heart_rate=75,
    systole_fraction=0.4,
)
FPS = 25
PERIOD = 20
SYSTOLE = 8
SHAPE = (240, 200)
SECTOR_MASK = np.ones(SHAPE, np.uint8)


@cache
def render_labels(name, start=0, stop=PERIOD, shape=SHAPE):
    """Return the scan and its label maps from `start` to `stop` frames after ED."""
    scan = Scan(HEART, name, np.random.default_rng(3 + int(name[1])), shape, FPS)
    return scan, np.array([scan.labels(scan.ed + frame) for frame in range(start, stop)])


def create_view(name, is_calibrated=True, **options):
    scan, label_maps = render_labels(name, **options)
    view = View.of_video(name, label_maps == 1, scan.spacing, FPS)
    if not is_calibrated:
        view = replace(view, spacing=None, pixel_aspect=scan.spacing[0] / scan.spacing[1])
    return view, dict(enumerate(label_maps))


def create_cine(name, is_calibrated=True, **options):
    view, label_maps = create_view(name, is_calibrated, **options)
    return measure_cine(view, label_maps, np.ones_like(label_maps[0]), FPS)


def test_volume_curve_follows_phantom_and_matches_textbook_volumes():
    view, label_maps = create_view("A4C")
    scan, _ = render_labels("A4C")
    cine = measure_cine(view, label_maps, SECTOR_MASK, FPS)
    volumes = [HEART.compute_volume(scan.compute_contraction(scan.ed + i)) for i in range(PERIOD)]
    assert cine.volume_curve == pytest.approx(np.array(volumes) * 21 / 19, rel=0.025)
    result = measure([view])
    assert cine.volume_curve[list(cine.beats[0])] == pytest.approx([result.edv, result.esv])
    assert cine.strain_curve[list(cine.beats[0])] == pytest.approx([0, cine.strain])
    assert (cine.view, cine.is_calibrated, cine.reasons) == ("A4C", True, {})


@pytest.mark.parametrize(
    ("start", "stop", "expected"),
    [(-5, 55, 75), (-2, 23, 75), (0, 40, 75), (0, 20, 75), (0, 9, np.nan)],
)
def test_heart_rate_requires_complete_cycle(start, stop, expected):
    cine = create_cine("A4C", start=start, stop=stop)
    assert cine.heart_rate == pytest.approx(expected, nan_ok=True)
    assert ("heart_rate" in cine.reasons) == np.isnan(expected)


def test_sparse_and_invalid_frames_are_nan_in_curves():
    view, label_maps = create_view("A4C")
    expected = measure_cine(view, label_maps, SECTOR_MASK, FPS)
    fragmented = label_maps[3].copy()
    fragmented[85:88] = 0
    sparse_maps = {0: label_maps[0], 2: 0 * fragmented, 3: fragmented, SYSTOLE: label_maps[SYSTOLE]}
    actual = measure_cine(view, sparse_maps, SECTOR_MASK, FPS)
    for curve in (actual.volume_curve, actual.strain_curve):
        assert np.flatnonzero(~np.isnan(curve)).tolist() == [0, SYSTOLE]
    assert actual.strain == pytest.approx(expected.strain, abs=0.3)
    assert np.isnan(actual.heart_rate)


def test_study_matches_phantom_and_ejection_measure():
    cines = [create_cine("A4C"), create_cine("A2C")]
    study = measure_study(cines)
    assert study.ejection == measure([create_view("A4C")[0], create_view("A2C")[0]])
    assert study.stroke_volume == pytest.approx(0.6 * HEART.compute_volume(0), rel=0.03)
    assert study.ef_by_view == pytest.approx({"A4C": 60, "A2C": 60}, abs=1.5)
    assert study.gls == pytest.approx((cines[0].strain + cines[1].strain) / 2)
    assert (study.heart_rate, study.notes) == (75, [])


def test_atrial_volume_of_half_ellipsoid():
    cines = []
    for name, radius in (("A4C", 20), ("A2C", 16)):
        rows, columns = np.indices((300, 200)) * np.array([0.5, 0.6])[:, None, None]
        label_maps = {}
        for frame, length in enumerate((75, 60)):
            label_map = np.zeros((300, 200), np.uint8)
            heights = rows - 90.25
            widths = (columns - 60) / radius
            label_map[(np.hypot(widths, heights / length) < 1) & (heights < 0)] = 1
            label_map[(np.hypot(widths, heights / 45) < 1) & (heights > 0)] = 3
            label_maps[frame] = label_map
        view = View(name, {i: m == 1 for i, m in label_maps.items()}, [Beat(0, 1)], (0.6, 0.5))
        cines.append(measure_cine(view, label_maps, np.ones_like(label_map), None))
    factor = 2 / 3 * np.pi * 45 / 1000
    assert measure_study(cines).atrial_volume == pytest.approx(factor * 20 * 16, rel=0.02)
    single_plane = measure_study(cines[:1])
    assert single_plane.atrial_volume == pytest.approx(factor * 20 * 20, rel=0.02)
    assert single_plane.notes == [
        "Left atrial volume is single-plane, from A4C only.",
        "Strain is from A4C only.",
        "No heart rate: the frame rate is unknown (A4C).",
    ]


@pytest.mark.parametrize("is_image_cropped", [False, True])
def test_cut_off_atrium_has_no_volume(is_image_cropped):
    view, label_maps = create_view("A2C")
    depth = int(np.quantile(np.nonzero(label_maps[SYSTOLE] == 3)[0], 0.9))
    sector_mask = SECTOR_MASK.copy()
    sector_mask[depth:] = 0
    if is_image_cropped:
        label_maps = {frame: label_map[:depth] for frame, label_map in label_maps.items()}
        sector_mask = sector_mask[:depth]
    study = measure_study([create_cine("A4C"), measure_cine(view, label_maps, sector_mask, FPS)])
    assert np.isnan(study.atrial_volume)
    assert study.notes == [
        "No left atrial volume: the left atrium is cut off by the sector or the image edge (A2C)."
    ]


def test_cut_off_apex_has_no_strain():
    view, label_maps = create_view("A2C")
    sector_mask = SECTOR_MASK.copy()
    sector_mask[: np.nonzero(label_maps[0] == 1)[0].min() + 10] = 0
    cines = [create_cine("A4C"), measure_cine(view, label_maps, sector_mask, FPS)]
    study = measure_study(cines)
    assert study.gls == cines[0].strain
    assert study.notes == [
        "Strain is from A4C only: the ventricle is cut off by the sector or the image edge (A2C)."
    ]


def test_cavity_masks_alone_give_strain_but_no_atrium():
    view, _ = create_view("A4C")
    cine = measure_cine(view, {}, SECTOR_MASK, FPS)
    assert cine.strain == pytest.approx(create_cine("A4C").strain, abs=0.3)
    assert cine.reasons["atrial_volume"] == "no left atrium was segmented at ES"


@pytest.mark.parametrize("is_a4c_calibrated", [True, False])
@pytest.mark.parametrize("a2c_shape", [(120, 130), (480, 400)])
def test_biplane_ef_does_not_require_equal_scales(is_a4c_calibrated, a2c_shape):
    a2c = create_cine("A2C", is_calibrated=False, shape=a2c_shape)
    study = measure_study([create_cine("A4C", is_a4c_calibrated), a2c])
    assert study.ejection.ef == pytest.approx(60, abs=1)
    assert study.ejection.reason == ""
    assert np.isnan([study.ejection.edv, study.stroke_volume, study.atrial_volume]).all()
    assert study.gls == pytest.approx(create_cine("A4C").strain, abs=1)
    views = "A2C" if is_a4c_calibrated else "A4C, A2C"
    assert study.notes == [
        f"No ventricular volumes or stroke volume: the pixel spacing is unknown ({views}).",
        "Biplane EF is approximate: the two views may have different scales.",
        f"No left atrial volume: the pixel spacing is unknown ({views}).",
    ]


@pytest.mark.parametrize("is_calibrated", [True, False])
def test_json_round_trip_preserves_study(is_calibrated):
    cines = [create_cine(name, is_calibrated, start=-5, stop=55) for name in ("A4C", "A2C")]
    restored = [CineMeasurement.from_dict(json.loads(json.dumps(cine.to_dict()))) for cine in cines]
    expected = measure_study(cines)
    actual = measure_study(restored)
    assert actual.ejection.ef == pytest.approx(expected.ejection.ef, abs=0.01)
    assert actual.atrial_volume == pytest.approx(expected.atrial_volume, abs=0.01, nan_ok=True)
    assert (actual.gls, actual.notes) == (expected.gls, expected.notes)
    assert restored[0].beats == cines[0].beats
    assert restored[0].volume_curve == pytest.approx(cines[0].volume_curve, abs=0.001)


@pytest.mark.parametrize("beats", [[], [Beat(0, 1)]])
def test_empty_masks_give_missing_values_with_notes(beats):
    label_maps = dict.fromkeys(range(6), np.zeros(SHAPE, np.uint8))
    view = View("A4C", dict.fromkeys(range(6), np.zeros(SHAPE, bool)), beats, (1, 1))
    cine = measure_cine(view, label_maps, SECTOR_MASK, FPS)
    study = measure_study([CineMeasurement.from_dict(json.loads(json.dumps(cine.to_dict())))])
    assert study.ejection == measure([view])
    assert np.isnan([study.stroke_volume, study.atrial_volume, study.gls, study.heart_rate]).all()
    assert len(study.notes) == 4


def test_study_without_apical_cine_has_note():
    assert measure_study([]).notes == ["No measurements: no apical view."]


def test_views_with_different_heart_rates_get_a_warning():
    a4c, a2c = create_cine("A4C"), create_cine("A2C")
    assert measure_study([a4c, a2c]).warnings == []
    (warning,) = measure_study([a4c, replace(a2c, heart_rate=140)]).warnings
    assert "75 and 140" in warning
