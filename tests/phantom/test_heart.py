from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import cross_val_predict

from echo_lightning.cardiac import contours
from echo_lightning.phantom import Heart, Scan
from echo_lightning.phantom.infarct import InfarctScan, steady_heart
from echo_lightning.phantom.scan import CAVITY, WALL

SEEDS = st.integers(0, 10_000)


def create_scan(seed, view="A4C", **scan_options) -> Scan:
    rng = np.random.default_rng(seed)
    return Scan(Heart.random(rng), view, rng, **scan_options)


def test_half_ellipsoid_volume_matches_formula():
    heart: Heart = replace(
        create_scan(0).heart, ef=0, half_length=60, radii=(20, 25), valve_position=0, taper=0
    )
    assert heart.compute_volume(0) == pytest.approx(2 / 3 * np.pi * 6 * 2 * 2.5, rel=1e-4)


@given(SEEDS)
def test_ed_and_es_frames_have_extreme_volumes_that_match_ef(seed):
    scan = create_scan(seed)
    contractions = [scan.compute_contraction(index) for index in range(scan.frame_count)]
    volumes = np.array([scan.heart.compute_volume(contraction) for contraction in contractions])
    assert (volumes[scan.ed], volumes[scan.es]) == (volumes.max(), volumes.min())
    assert 100 * (1 - volumes.min() / volumes.max()) == pytest.approx(scan.heart.ef)


@given(SEEDS)
def test_area_length_ef_of_masks_matches_ef(seed):
    scan = create_scan(seed, shape=(400, 300))

    def estimate_relative_volume(frame_index):
        apex, base = scan.compute_chords(frame_index)[[0, -1]].mean(axis=1) * scan.spacing
        area = float((scan.labels(frame_index) == CAVITY).sum())
        return area**2 / np.linalg.norm(base - apex)

    actual_ef = 100 * (1 - estimate_relative_volume(scan.es) / estimate_relative_volume(scan.ed))
    assert actual_ef == pytest.approx(scan.heart.ef, abs=0.7)


@given(SEEDS, st.sampled_from(["A4C", "A2C", "PSAX"]))
def test_outline_labels_and_image_are_consistent(seed, view):
    scan = create_scan(seed, view, shape=(260, 200))
    labels = scan.labels(scan.ed)
    cavity_mask = labels == CAVITY
    image = scan.render_frames([scan.ed])[0]
    outline_mask = contours.fill_outline(
        contours.convert_chords_to_outline(scan.compute_chords(scan.ed)), scan.shape
    )
    assert 2 * (outline_mask & cavity_mask).sum() / (outline_mask.sum() + cavity_mask.sum()) > 0.96
    assert image[labels == WALL].mean() > 2 * image[cavity_mask].mean()
    assert image[0, 0] == image[0, -1] == 0  # outside the sector


def test_speckle_moves_with_wall():
    scan = create_scan(1, shape=(300, 300))
    images = scan.render_frames([scan.ed, scan.es, scan.ed + scan.period]).astype(np.float32)
    ed_image, es_image, next_ed_image = images

    def sample_wall_profile(image, frame_index):
        """Sample `image` 5 pixels outside the cavity outline of frame `frame_index`."""
        chords = scan.compute_chords(frame_index, count=300)[60:-20]
        outward = chords[:, 1] - chords[:, 0]
        path = chords[:, 1] + 5 * outward / np.linalg.norm(outward, axis=1, keepdims=True)
        return cv2.remap(image, path[None].astype(np.float32), None, cv2.INTER_LINEAR)[0]

    ed_profile = sample_wall_profile(ed_image, scan.ed)
    assert np.corrcoef(ed_profile, sample_wall_profile(next_ed_image, scan.ed))[0, 1] > 0.95
    assert np.corrcoef(ed_profile, sample_wall_profile(es_image, scan.es))[0, 1] > 0.7
    assert np.corrcoef(ed_profile, sample_wall_profile(es_image, scan.ed))[0, 1] < 0.4


def test_ef_is_not_predictable_from_timing_or_one_frame():
    scans = [create_scan(seed) for seed in range(400)]
    ef = np.array([scan.heart.ef for scan in scans])

    def compute_relative_error(features):
        """Return a random forest's cross-validated MAE, divided by that of predicting the mean."""
        predicted = cross_val_predict(RandomForestRegressor(40, random_state=0), features, ef, cv=3)
        return np.abs(predicted - ef).mean() / np.abs(ef - ef.mean()).mean()

    def measure_anatomy(scan, frame_index):
        labels = scan.labels(frame_index)
        cavity = labels == CAVITY
        return [cavity.sum(), (labels == WALL).sum(), cavity.any(0).sum(), cavity.any(1).sum()]

    timing_features = [[scan.frame_count, scan.period, scan.ed, scan.es] for scan in scans]
    first_frame_features = [measure_anatomy(scan, 0) for scan in scans]
    ed_features = [measure_anatomy(scan, scan.ed) for scan in scans]
    es_features = [measure_anatomy(scan, scan.es) for scan in scans]
    assert compute_relative_error(timing_features) > 0.95
    assert compute_relative_error(first_frame_features) > 0.9
    assert compute_relative_error(es_features) > 0.6  # ES is the most informative frame
    assert compute_relative_error(np.divide(es_features, ed_features)) < 0.15


def test_infarct_scan_ends_after_first_complete_beat():
    rng = np.random.default_rng(0)
    scan = InfarctScan(steady_heart(rng), None, "A4C", rng, (32, 32))
    assert len(scan.render_frames()) == scan.ed + scan.period + 2
