"""Contour distances, anatomical validity and the per-structure metrics, against known answers."""

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from hypothesis import given, strategies
from scipy import ndimage

from echo_lightning.cardiac.distances import compute_surface_distances
from echo_lightning.cardiac.masks import ATRIUM, CAVITY, WALL
from echo_lightning.evaluation import segmentation, structures
from echo_lightning.evaluation.bootstrap import compute_scores

ALL_LABELS = (CAVITY, WALL, ATRIUM)


def draw_disc(radius_mm, spacing, field_mm=100):
    x, y = (np.arange(0, field_mm, step) - field_mm / 2 for step in spacing)
    return np.hypot(x, y[:, None]) <= radius_mm


def draw_heart():
    label_map = np.zeros((60, 40), np.uint8)
    label_map[5:40, 5:35] = WALL
    label_map[10:40, 10:30] = CAVITY
    label_map[40:55, 10:30] = ATRIUM
    return label_map


@pytest.mark.parametrize("spacing", [(0.2, 0.2), (0.1, 0.25)])
def test_concentric_circles_differ_by_their_radii(spacing):
    distances = compute_surface_distances(draw_disc(20, spacing), draw_disc(25, spacing), spacing)
    assert distances == pytest.approx((5, 5), abs=max(spacing))


def test_spacing_is_applied_as_x_then_y():
    mask = draw_heart() == CAVITY
    assert compute_surface_distances(np.roll(mask, 3, 1), mask, (0.5, 2)).hausdorff == 1.5
    assert compute_surface_distances(np.roll(mask, 3, 0), mask, (0.5, 2)).hausdorff == 6


@given(strategies.integers(0, 2**32 - 1))
def test_distances_match_simpleitk_with_unequal_spacing(seed):
    rng = np.random.default_rng(seed)
    spacing = tuple(rng.uniform(0.2, 1.5, 2).tolist())
    noise = ndimage.gaussian_filter(rng.normal(size=(2, 20, 28)), (0, 2, 2))
    masks = np.pad(noise > np.median(noise, (1, 2), keepdims=True), ((0, 0), (1, 1), (1, 1)))
    actual = compute_surface_distances(*masks, spacing)

    images = [sitk.GetImageFromArray(mask.astype(np.uint8)) for mask in masks]
    for image in images:
        image.SetSpacing(spacing)
    contours = [sitk.BinaryContour(image) for image in images]
    distances = []
    for source, target in (contours, contours[::-1]):
        field = sitk.SignedMaurerDistanceMap(target, squaredDistance=False, useImageSpacing=True)
        distances += [*sitk.GetArrayFromImage(field)[sitk.GetArrayFromImage(source) > 0].clip(0)]
    assert actual == pytest.approx((max(distances), np.mean(distances)), rel=1e-4)


def test_empty_prediction_scores_the_image_diagonal():
    target = np.ones((30, 20), bool)
    assert compute_surface_distances(~target, target, (2, 1)) == (50, 50)


@pytest.mark.parametrize(
    ("region", "label", "expected"),
    [
        (np.s_[20, 20], 0, True),  # one pixel is a rasterization artifact
        (np.s_[20:25, 15:20], 0, False),  # a hole in the cavity
        (np.s_[0:3, 0:4], CAVITY, False),  # a second cavity
        (np.s_[20:25, 5:10], 0, False),  # an interrupted myocardium
        (np.s_[12:38, 8:10], 0, False),  # a gap between cavity and myocardium
        (np.s_[40:42], 0, False),  # a detached atrium
        (np.s_[40:], 0, False),  # no atrium
    ],
)
def test_anatomical_validity(region, label, expected):
    label_map = draw_heart()
    assert structures.is_anatomically_valid(label_map, ALL_LABELS)
    label_map[region] = label
    assert structures.is_anatomically_valid(label_map, ALL_LABELS) == expected


def test_structure_metrics_are_means_over_the_images_of_each_phase():
    rows = pd.DataFrame(
        {
            "id": ["a", "b", "c"],
            "patient": ["a", "b", "c"],
            "images_ed": [2, 1, 2],
            "hd_lv_ed": [3.0, 6.0, np.nan],  # the third study has no pixel spacing
            "hd_lv_ed_baseline": 9.0,
        }
    )
    primary_metric, *other_metrics = structures.list_structure_metrics()
    task = segmentation.create_segmentation_task("test", CAVITY, primary_metric, other_metrics)
    scores = compute_scores(task, rows)
    assert list(scores) == ["hd_lv_ed"]
    assert (scores["hd_lv_ed"].value, scores["hd_lv_ed"].baseline) == (4, 9)
