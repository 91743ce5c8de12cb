import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import find_contours

from echo_lightning.cardiac import contours
from echo_lightning.cardiac.masks import get_largest_component


@given(x_radius=st.floats(10, 40), y_radius=st.floats(10, 40), tilt=st.floats(0, np.pi))
def test_ellipse_outline_and_mask_have_analytic_area(x_radius, y_radius, tilt):
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    ellipse = x_radius * np.cos(angles) + 1j * y_radius * np.sin(angles)
    points = ellipse * np.exp(1j * tilt) + 50 + 45j
    outline = np.column_stack([points.real, points.imag])
    assert contours.compute_area(outline) == pytest.approx(np.pi * x_radius * y_radius, rel=1e-3)

    rows, columns = contours.fill_outline(outline, (90, 100)).nonzero()
    expected_area = np.pi * (x_radius + 0.5) * (y_radius + 0.5)  # edge pixels are included
    assert len(rows) == pytest.approx(expected_area, rel=0.06)
    assert (columns.mean(), rows.mean()) == pytest.approx((50, 45), abs=0.3)


def test_fill_outline_clips_chords_to_image():
    chords = np.array([[[-5, 1], [2, 1]], [[-5, 20], [2, 20]]], float)
    expected = np.zeros((6, 6))
    expected[1:, :3] = 1
    assert np.array_equal(
        contours.fill_outline(contours.convert_chords_to_outline(chords), (6, 6)), expected
    )


@given(st.integers(0, 10_000))
def test_trace_outline_matches_marching_squares_with_8_connectivity(seed):
    mask = get_largest_component(np.random.default_rng(seed).random((9, 12)) < 0.5)
    padded_contour = max(find_contours(np.pad(mask, 1), 0.5, "high"), key=contours.compute_area)
    expected = padded_contour[:, ::-1] - 1
    assert np.array_equal(contours.trace_outline(mask), expected)
