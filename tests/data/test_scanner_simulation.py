"""The augmentation that imitates other scanners."""

import cv2
import numpy as np
import pytest

from echo_lightning.data.transforms import Augment
from echo_lightning.phantom import Heart, Scan


@pytest.mark.parametrize("seed", range(20))
def test_frames_masks_and_points_move_together(seed):
    rng = np.random.default_rng(seed)
    scan = Scan(Heart.random(rng), "A4C", rng, (96, 128))
    masks = scan.labels(0)[None]
    frames = np.repeat(np.where(masks == 1, 200, 20).astype(np.uint8), 2, axis=0)
    centroid = np.argwhere(masks[0] == 1).mean(0)[None, ::-1]

    new_frames, new_masks, points = Augment(scanner=1)(frames, masks, centroid, seed)
    cavity = new_masks[0] == 1
    assert (new_frames.shape, new_frames.dtype) == (frames.shape, np.uint8)
    np.testing.assert_array_equal(new_frames[0], new_frames[1])
    np.testing.assert_allclose(np.argwhere(cavity).mean(0)[::-1], points[0], atol=1)
    is_bright = cv2.medianBlur(new_frames[0], 5) > np.quantile(new_frames[0][cavity], 0.05) / 2
    assert (is_bright & cavity).sum() > 0.6 * (is_bright | cavity).sum()


def test_blank_clip_without_masks_stays_blank():
    frames = np.zeros((2, 32, 32), np.uint8)
    new_frames, masks, _ = Augment(scanner=1)(frames, frames[:0], np.zeros((0, 2)), 0)
    assert not new_frames.any()
    assert masks.shape == (0, 32, 32)
