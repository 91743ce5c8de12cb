import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echo_lightning.cardiac import calipers
from echo_lightning.phantom.long_axis import LongAxisScan


@given(st.integers(-30, 30), st.sampled_from([(0.3, 0.3), (0.4, 0.2)]))
def test_calipers_from_masks_measure_at_one_third_of_long_axis(degrees, spacing):
    rows, columns = np.indices((int(130 / spacing[1]), int(150 / spacing[0])))
    dx = columns * spacing[0] - 75
    dy = rows * spacing[1] - 100
    cos = np.cos(np.radians(degrees))
    sin = np.sin(np.radians(degrees))
    x = cos * dx + sin * dy
    y = cos * dy - sin * dx
    # A half ellipse 75 mm long, with walls of 12 mm on the left and 7 mm on the right.
    cavity = (np.hypot(x / 22, y / 75) < 1) & (y < 0)
    half_width = 22 * np.sqrt(1 - 1 / 9)
    wall = ~cavity & (y < 0) & (y > -85) & (x > -half_width - 12) & (x < half_width + 7)

    actual = calipers.compute_lengths(calipers.from_masks(cavity, wall, spacing), spacing)
    assert actual == pytest.approx([12, 2 * half_width, 7], abs=0.5)
    without_right_wall = calipers.compute_lengths(
        calipers.from_masks(cavity, wall & (x < 0), spacing)
    )
    assert np.isnan(without_right_wall).tolist() == [False, False, True]


def test_adjacent_endpoints_are_averaged_for_landmarks_but_not_for_lengths():
    endpoints = np.array([[[0, 0], [0, 10]], [[0, 12], [30, 52]], [[np.nan] * 2, [np.inf] * 2]])
    expected_landmarks = [[0, 0], [0, 11], [30, 52], [np.nan] * 2]
    np.testing.assert_equal(calipers.to_landmarks(endpoints), expected_landmarks)
    np.testing.assert_equal(calipers.compute_lengths(endpoints, (2, 2)), [20, 100, np.nan])
    assert calipers.find_absent_landmarks(endpoints).tolist() == [False, False, False, True]


def test_lv_mass_and_relative_wall_thickness_match_formulas():
    assert calipers.compute_lv_mass(10, 50, 10) == pytest.approx(0.832 * (343 - 125) + 0.6)
    assert calipers.compute_relative_wall_thickness(50, 10) == 0.4


@given(st.integers(0, 10_000))
def test_phantom_calipers_match_dimensions_and_image(seed):
    scan = LongAxisScan(np.random.default_rng(seed))
    assert calipers.compute_lengths(scan.compute_calipers(1), scan.spacing) == pytest.approx(
        scan.compute_caliper_lengths(1)
    )
    image = scan.render_frame()
    intensities = []
    for start, end in scan.compute_calipers():
        x, y = np.linspace(start, end, 20)[3:-3].round().astype(int).T
        intensities.append(image[y[:, None], x[:, None] + np.arange(-3, 1)].mean())
    septum_intensity, cavity_intensity, posterior_wall_intensity = intensities
    assert min(septum_intensity, posterior_wall_intensity) > 1.5 * cavity_intensity
