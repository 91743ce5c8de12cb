import cv2
import numpy as np
import pytest

from echo_lightning.cardiac import plausibility
from echo_lightning.cardiac.beats import Beat
from echo_lightning.cardiac.ejection import View, measure

SECTOR_MASK = cv2.fillConvexPoly(
    np.zeros((200, 200), np.uint8),
    np.array([[100, 0], [0, 150], [0, 199], [199, 199], [199, 150]]),
    1,
)


def draw_cavity(apex_row, base_row, half_width, column=100):
    """Draw a half ellipse with a flat base."""
    mask = np.zeros((200, 200), np.uint8)
    axes = (half_width, base_row - apex_row)
    return cv2.ellipse(mask, (column, base_row), axes, 0, 180, 360, 1, -1) > 0


def create_view(name, ed=(30, 130, 30), es=(33, 115, 20), spacing=(0.8, 0.8), **options) -> View:
    return View(name, {0: draw_cavity(*ed), 1: draw_cavity(*es)}, [Beat(0, 1)], spacing, **options)


@pytest.mark.parametrize(
    ("view_names", "expected_method", "expected_views"),
    [
        (["PLAX"], "", ()),
        (["PLAX", "A4C"], "single-plane textbook", ("A4C",)),
        (["A4C", "A4C"], "single-plane textbook", ("A4C",)),
        (["A4C", "A4C", "A2C"], "biplane textbook", ("A4C", "A2C")),
    ],
)
def test_measure_uses_only_distinct_apical_views(view_names, expected_method, expected_views):
    result = measure([create_view(name) for name in view_names])
    assert (result.method, result.view_names) == (expected_method, expected_views)
    assert np.isnan(result.ef) == (not expected_views)


def test_measure_flags_foreshortening():
    normal = create_view("A4C")
    foreshortened = create_view("A2C", ed=(65, 130, 24), es=(67, 120, 16))
    false_apex = create_view("A4C", es=(57, 125, 20))
    assert measure([normal, create_view("A2C")]).reason == ""
    reason = measure([normal, foreshortened]).reason
    assert "A2C is probably foreshortened: its long axis is 35%" in reason
    assert "A4C is probably foreshortened: its apex moves" in measure([false_apex]).reason


def test_flat_wall_is_not_misidentified_as_base():
    round_cavity = np.zeros((200, 200), bool)
    round_cavity[60:100, 72:128] = True  # wider than it is long
    view = View("A4C", {0: draw_cavity(50, 130, 34), 1: round_cavity}, [Beat(0, 1)])
    assert abs(view.get_cavity(1).direction[0]) > 0.8
    assert view.get_cavities(Beat(0, 1))[1].base == pytest.approx((100, 99.5), abs=4)


def test_pixel_aspect_replaces_unknown_spacing():
    cavity = create_view("A4C", spacing=None, pixel_aspect=1.25).get_cavity(0)
    assert cavity.compute_diameters().max() == pytest.approx(1.25 * 61, rel=0.03)


@pytest.mark.parametrize(
    ("cavity_arguments", "expected_cause"),
    [
        ((40, 130, 25), ""),
        ((3, 130, 25), "apex"),
        ((100, 170, 25), "far from the probe"),
        ((60, 199, 25), "base"),
        ((70, 160, 25, 45), "edge"),
    ],
)
def test_sector_check_reports_cavity_position(cavity_arguments, expected_cause):
    outline = View("A4C", {0: draw_cavity(*cavity_arguments)}, []).get_cavity(0).outline
    reason = " ".join(plausibility.check_inside_sector(outline, SECTOR_MASK))
    assert expected_cause in reason if expected_cause else not reason


@pytest.mark.parametrize(
    ("points", "is_calibrated", "expected_cause"),
    [
        ([(100, 60), (100, 70), (100, 120), (100, 130)], True, ""),
        ([(100, 60), (100, 70), (100, 70.004), (100, 80)], True, "LVID 0.004 mm"),
        ([(100, 60), (100, 70), (100, 70.004), (100, 80)], False, "out of proportion"),
        ([(100, 80), (100, 70), (100, 120), (100, 130)], True, "not collinear"),
        ([(30, 60), (30, 70), (30, 120), (30, 130)], True, "outside the sector"),
    ],
)
def test_caliper_check_reports_implausible_landmarks(points, is_calibrated, expected_cause):
    reasons = plausibility.check_calipers(
        np.array(points, float), (1, 1), is_calibrated, SECTOR_MASK
    )
    reason = " ".join(reasons)
    assert expected_cause in reason if expected_cause else not reason


def test_ef_and_heart_rate_checks_flag_nonphysiological_values():
    assert [any(plausibility.check_ef(ef)) for ef in (3, 15, 80, 92)] == [True, False, False, True]
    beats = [Beat(0, 3), Beat(8, 11)]
    assert [any(plausibility.check_heart_rate(beats, fps)) for fps in (12, 50)] == [False, True]


def test_apex_just_below_cropped_top_edge_is_flagged():
    outline = View("A4C", {0: draw_cavity(18, 130, 20)}, []).get_cavity(0).outline
    reasons = [
        " ".join(plausibility.check_inside_sector(outline, mask))
        for mask in (SECTOR_MASK, np.ones_like(SECTOR_MASK))
    ]
    assert ["cuts off the apex" in reason for reason in reasons] == [False, True]
