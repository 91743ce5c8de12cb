import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echo_lightning.cardiac.masks import MeasurementError, compute_dice
from echo_lightning.cardiac.volumes import Cavity, Volumes, compute_disc_volume, compute_volumes

TILTS = st.floats(-np.pi, np.pi)
SPACINGS = st.tuples(st.floats(0.2, 0.8), st.floats(0.2, 0.8))


def create_cavity(semi_major, semi_minor, tilt=0.0, spacing=(0.5, 0.5), base_position=1.0):
    """Create an ellipse (in mm), truncated `base_position` × `semi_major` beyond its center."""
    y, x = np.ogrid[-60 : 60 : spacing[1], -60 : 60 : spacing[0]]
    transverse = x * np.cos(tilt) + y * np.sin(tilt)
    longitudinal = y * np.cos(tilt) - x * np.sin(tilt)
    ellipse = (longitudinal / semi_major) ** 2 + (transverse / semi_minor) ** 2 <= 1
    return Cavity.from_mask(ellipse & (longitudinal <= base_position * semi_major), spacing)


@given(st.floats(20, 55), st.floats(15, 30), TILTS, SPACINGS)
def test_disc_volume_matches_ellipsoid_at_any_tilt_and_spacing(
    semi_major, semi_minor, tilt, spacing
):
    semi_major = max(semi_major, semi_minor)
    actual = compute_disc_volume([create_cavity(semi_major, semi_minor, tilt, spacing)])
    expected = 4 / 3 * np.pi * semi_major * semi_minor**2 / 1000
    assert actual == pytest.approx(expected, rel=0.02)


@given(st.floats(0.3, 0.8), TILTS, TILTS, SPACINGS, SPACINGS)
def test_biplane_volume_and_length_match_truncated_ellipsoid(
    base_position, first_tilt, second_tilt, first_spacing, second_spacing
):
    cavities = [
        create_cavity(50, 25, first_tilt, first_spacing, base_position),
        create_cavity(50, 19, second_tilt, second_spacing, base_position),
    ]
    expected = np.pi * 50 * 25 * 19 * (2 / 3 + base_position - base_position**3 / 3) / 1000
    assert compute_disc_volume(cavities) == pytest.approx(expected, rel=0.02)
    assert cavities[0].length == pytest.approx(50 * (1 + base_position), rel=0.02)


def test_only_textbook_method_includes_long_axis_shortening():
    ed_cavities = [create_cavity(50, 25, base_position=0.6)]
    es_cavities = [create_cavity(40, 20, base_position=0.6)]
    textbook = compute_volumes(ed_cavities, es_cavities, "textbook")
    shared_height = compute_volumes(ed_cavities, es_cavities, "shared-height")
    assert textbook.ef == pytest.approx(100 * (1 - 0.8**3), abs=0.5)
    assert shared_height.ef == pytest.approx(100 * (1 - 0.8**2), abs=0.5)


def test_area_length_volume_is_five_sixths_of_cylinder():
    ed_cavities, es_cavities = (
        [create_cavity(50 * scale, 25, base_position=0.6), create_cavity(20 * scale, 20 * scale)]
        for scale in (1, 0.8)
    )
    actual = compute_volumes(ed_cavities, es_cavities, "area-length")
    assert actual.edv == pytest.approx(5 / 6 * np.pi * 20**2 * 80 / 1000, rel=0.01)
    assert actual.ef == pytest.approx(100 * (1 - 0.8**3), abs=0.7)


def test_volume_ignores_small_components_and_holes():
    mask = np.zeros((80, 80), bool)
    mask[10:70, 30:55] = True
    expected = compute_disc_volume([Cavity.from_mask(mask)])
    mask[2:5, 2:5] = True
    mask[30:33, 40:43] = False
    assert compute_disc_volume([Cavity.from_mask(mask)]) == expected


@pytest.mark.parametrize(
    ("rows", "expected_reason"), [([], "empty"), ([3], "nearly"), ([3, 9], "fragmented")]
)
def test_cavity_rejects_invalid_mask_with_reason(rows, expected_reason):
    mask = np.zeros((20, 20), bool)
    mask[rows] = True
    with pytest.raises(MeasurementError, match=expected_reason):
        Cavity.from_mask(mask)


@given(st.integers(0, 2**32 - 1))
def test_random_mask_has_finite_volume_or_raises_measurement_error(seed):
    rng = np.random.default_rng(seed)
    noise = rng.random(rng.integers(1, 12, 2))
    mask = noise.repeat(3, axis=0).repeat(rng.integers(1, 4), axis=1) < 0.9
    try:
        volume = compute_disc_volume([Cavity.from_mask(mask)])
    except MeasurementError:
        return
    assert 0 < volume < np.inf


def test_dice_matches_formula_and_is_zero_for_empty_prediction():
    predicted = np.array([1, 1, 1, 0, 0], bool)
    target = np.array([0, 1, 1, 1, 1], bool)
    assert compute_dice(predicted, target) == 2 * 2 / (2 * 2 + 1 + 2)
    assert compute_dice(np.zeros_like(predicted), target) == 0


def test_ef_is_ejected_fraction_in_percent():
    assert Volumes(edv=120, esv=30).ef == 75
