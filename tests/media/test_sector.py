"""Sector detection and cropping on synthetic scanner screens."""

import pickle

import cv2
import numpy as np
import pytest
import scanner
from hypothesis import given
from hypothesis import strategies as st

from echo_lightning.media.sector import Sector
from echo_lightning.phantom import Heart, Scan

RNG = np.random.default_rng(1)
FRAMES = Scan(Heart.random(RNG), "A4C", RNG, (200, 200)).render_frames(range(0, 24, 4))


@given(st.integers(40, 170), st.integers(24, 70), st.sampled_from([0, 30]), st.sampled_from([1, 6]))
def test_sector_is_detected_at_any_position(left, top, background, frame_count):
    reference_sector = Sector.from_frames(FRAMES[:frame_count])
    screens = scanner.create_screens(
        FRAMES[:frame_count], (300, 400), (left, top), background=background
    )
    sector = Sector.from_frames(screens)
    assert sector.crop_box == pytest.approx(
        np.add(reference_sector.crop_box, (left, top) * 2), abs=6
    )
    assert (sector.has_overlays, reference_sector.has_overlays) == (True, False)
    is_tissue = np.zeros((300, 400), bool)
    is_tissue[top : top + 200, left : left + 200] = FRAMES[0] > 0
    assert sector.mask[is_tissue].mean() > 0.995
    assert not sector.mask[:12].any()  # the rows that contain the patient's name


def test_crop_box_beyond_screen_round_trips():
    screens = scanner.create_screens(FRAMES, (300, 400), (100, 40))
    sector = Sector.from_frames(screens).add_margins(np.array([0.3, 0.2, 0.05, 0.1]))
    cropped_frames = sector.crop_frames(screens)
    assert min(sector.crop_box) < 0
    assert Sector.from_frames(cropped_frames).margins == pytest.approx(
        [0.3, 0.2, 0.05, 0.1], abs=0.02
    )
    assert np.array_equal(sector.restore_screen(cropped_frames[0]), screens[0] * sector.mask)


def test_sector_does_not_store_its_mask():
    sector = Sector.from_frames(scanner.create_screens(FRAMES, (600, 800), (100, 40), scale=2.5))
    mask = sector.mask.copy()
    content = pickle.dumps(sector)
    assert len(content) < 2000
    assert np.array_equal(pickle.loads(content).mask, mask)


def test_crop_to_box_keeps_pixels_outside_sector():
    sector = Sector.from_frames(FRAMES)
    ones = np.ones_like(FRAMES)
    assert sector.crop_to_box(ones).all()
    assert 0.4 < sector.crop_frames(ones).mean() < 0.8


def test_blank_screen_has_no_sector():
    assert Sector.from_frames(scanner.create_screens(0 * FRAMES, (300, 400))) is None


@given(st.integers(120, 250), st.integers(1, 3), st.booleans())
def test_crossing_ecg_and_touching_gray_bar_do_not_widen_sector(row, thickness, has_bar):
    screens = np.pad(FRAMES, ((0, 0), (50, 50), (100, 100)))
    expected = Sector.from_frames(screens).crop_box
    x = np.arange(5, 395)
    for index, screen in enumerate(screens):
        y = row - 25 * np.sin((x + 17 * index) / 13) ** 15
        cv2.polylines(screen, [np.column_stack([x, y]).astype(np.int32)], False, 220, thickness)
        if has_bar:
            screen[80:260, 298:316] = np.linspace(230, 30, 180)[:, None]
    assert Sector.from_frames(screens).crop_box == pytest.approx(expected, abs=5)


def test_static_near_field_stays_in_sector():
    frames = FRAMES.copy()
    frames[:, :20] = frames[0, :20]
    assert Sector.from_frames(frames).crop_box == pytest.approx(
        Sector.from_frames(FRAMES).crop_box, abs=2
    )
