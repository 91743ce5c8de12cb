import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echo_lightning.data.transforms import Augment, resize_frames, resize_masks, resize_points


def compute_centroid(image):
    rows, columns = np.indices(image.shape)
    return np.array([(columns * image).sum(), (rows * image).sum()]) / image.sum()


@given(
    seed=st.integers(0, 2**32 - 1),
    source_shape=st.tuples(st.integers(70, 130), st.integers(70, 130)),
    target_shape=st.tuples(st.integers(60, 250), st.integers(60, 250)),
)
def test_transforms_keep_frames_masks_and_points_aligned(seed, source_shape, target_shape):
    points = np.array([[source_shape[1] * 0.4, source_shape[0] * 0.55]])
    rows, columns = np.indices(source_shape)
    distance = np.hypot(columns - points[0, 0], rows - points[0, 1])
    frames = np.stack([255 * np.exp(-((distance / 5) ** 2))] * 3).astype(np.uint8)
    masks = np.stack([2 * (distance < 12)] * 2).astype(np.uint8)

    augment = Augment(flip=0.5, rotate=30, scale=0.2, shift=0.1, gamma=0.3, gain=0.3)
    frames, masks, points = augment(frames, masks, points, seed)
    frames = resize_frames(frames, target_shape)
    masks = resize_masks(masks, target_shape)
    (point,) = resize_points(points, source_shape, target_shape)

    pixel_size = max(target_shape[0] / source_shape[0], target_shape[1] / source_shape[1], 1)
    assert (frames == frames[0]).all()
    assert set(np.unique(masks)) == {0, 2}
    assert compute_centroid(frames[0]) == pytest.approx(point, abs=0.1 * pixel_size)
    assert compute_centroid(masks[1]) == pytest.approx(point, abs=0.4 * pixel_size)


def test_augment_keeps_nan_and_out_of_bounds_points_in_order():
    images = np.zeros((2, 10, 10), np.uint8)
    points = np.array([[-3, 4], [np.nan, np.nan], [2, 5]])
    _, _, flipped_points = Augment(flip=1)(images, images, points, seed=0)
    np.testing.assert_equal(flipped_points, [[12, 4], [np.nan, np.nan], [7, 5]])


def test_zoom_crops_frames_masks_and_points_to_echognn_window():
    frames = np.random.default_rng(0).integers(255, size=(2, 112, 112), dtype=np.uint8)
    corners = np.array([[19.5, -0.5], [91.5, 89.5]])
    zoomed_frames, masks, points = Augment(zoom=1)(frames, frames, corners, seed=0)
    pixel_centers = np.arange(112) + 0.5
    rows = (pixel_centers * 90 / 112).astype(int)
    columns = (pixel_centers * 72 / 112).astype(int)
    expected_frames = frames[:, rows[:, None], 20 + columns]
    # Pixels differ only where two source pixels are equally near.
    assert (zoomed_frames == expected_frames).mean() > 0.85
    assert np.array_equal(zoomed_frames, masks)
    assert np.allclose(points, [[-0.5, -0.5], [111.5, 111.5]])
    is_zoomed = [
        Augment(zoom=0.5)(frames, frames, corners, seed)[0] is not frames for seed in range(200)
    ]
    assert 80 < sum(is_zoomed) < 120


@pytest.mark.parametrize(
    ("seed", "expected_levels", "expected_points"),
    [
        (0, [30, 126, 255], [[7.195, 26.073], [54.021, 38.379]]),
        (1, [51, 126, 200], [[60.499, 25.102], [-3.425, 59.462]]),
        (2, [28, 125, 255], [[3.145, 29.427], [55.347, 47.755]]),
    ],
)
def test_augment_reproduces_albumentations_results(seed, expected_levels, expected_points):
    frames = np.stack([np.full((64, 64), level, np.uint8) for level in (40, 128, 230)])
    augment = Augment(
        flip=0.5, rotate=20, scale=0.1, shift=0.1, gamma=0.3, gain=0.2, crop=0.3, zoom=0.5
    )
    frames, _, points = augment(frames, frames[:0], np.array([[10.0, 20], [50, 40]]), seed)
    assert frames[:, 32, 32].tolist() == expected_levels
    assert np.allclose(points, expected_points, rtol=0, atol=1e-3)
