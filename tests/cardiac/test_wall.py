from contextlib import suppress

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import distance_transform_edt
from sklearn.metrics import roc_auc_score

from echo_lightning.cardiac.masks import MeasurementError
from echo_lightning.cardiac.motion import Motion
from echo_lightning.cardiac.wall import SEGMENTS, Wall, clean_mask
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording
from echo_lightning.phantom.infarct import Infarct, InfarctScan, steady_heart
from echo_lightning.phantom.scan import CAVITY, WALL


def draw_wall(radius=30, straight_length=80, thickness=12, degrees=0, shift=(0, 0)):
    """Draw an inverted U: a half annulus centered at (112, 80) + `shift`, with straight ends."""
    rows, columns = np.indices((224, 224))
    dx = columns - (112 + shift[0])
    dy = rows - (80 + shift[1])
    cos = np.cos(np.radians(degrees))
    sin = np.sin(np.radians(degrees))
    x = cos * dx + sin * dy
    y = cos * dy - sin * dx
    distance = np.hypot(x, np.minimum(y, 0))
    is_in_wall = (distance > radius + 0.5) & (distance < radius + thickness + 0.5)
    return is_in_wall & (y < straight_length + 0.5)


def clear_region(mask, rows, columns):
    mask = mask.copy()
    mask[rows, columns] = False
    return mask


def render_ed_es_masks(seed, infarct, label=WALL):
    """Render the masks of `label` at ED and at the following ES of an infarct phantom."""
    rng = np.random.default_rng(seed)
    scan = InfarctScan(steady_heart(rng), infarct, "A4C", rng, (224, 224))
    return [scan.labels(index) == label for index in (scan.ed, scan.ed + scan.systole_frame_count)]


@given(st.integers(20, 40), st.integers(50, 90), st.integers(6, 20), st.integers(-30, 30))
def test_boundary_follows_inner_edge_from_left_base_to_right_base(
    radius, straight_length, thickness, degrees
):
    wall = Wall.from_mask(draw_wall(radius, straight_length, thickness, degrees))
    cos = np.cos(np.radians(degrees))
    sin = np.sin(np.radians(degrees))
    # The left base, the apex and the right base, with the rotation removed.
    actual = (wall.boundary[[0, 70, -1]] - (112, 80)) @ [[cos, -sin], [sin, cos]]
    expected = np.array([[-radius, straight_length], [0, -radius], [radius, straight_length]])
    assert actual == pytest.approx(expected, abs=3)
    assert wall.length == pytest.approx(2 * straight_length + np.pi * radius, rel=0.03)


@pytest.mark.parametrize("ratios", [(2, 2, 1, 2), (2, 2, 2, 1)])
def test_segment_lengths_follow_ratios(ratios):
    wall = Wall.from_mask(draw_wall(radius=20, straight_length=130, thickness=10))
    labels = wall.compute_segment_labels(ratios)
    side_length = 130 + np.pi * 10
    assert np.array_equal(labels > 0, wall.mask)
    for column, basal_and_mid_segments in ((86, (1, 2)), (138, (7, 6))):
        lengths = [(labels[:, column] == segment).sum() for segment in basal_and_mid_segments]
        assert lengths == pytest.approx([side_length * 2 / 7] * 2, abs=2)
    assert (labels[:, 86] == 3).sum() == pytest.approx(side_length * ratios[2] / 7, abs=3)
    assert labels[55, 112] == 4
    points = wall.sample_segment_points(5, ratios)
    assert points[[0, 5], :, 1].mean(1) == pytest.approx([210 - side_length / 7] * 2, abs=1.5)
    assert (points[:3, :, 0] < 112).all()
    assert (points[3:, :, 0] > 112).all()


def test_segment_points_in_mm_do_not_depend_on_pixel_aspect():
    isotropic = Wall.from_mask(draw_wall(), (0.5, 0.5))
    anisotropic = Wall.from_mask(draw_wall().repeat(2, axis=0), (0.5, 0.25))
    assert anisotropic.sample_segment_points(5) == pytest.approx(
        isotropic.sample_segment_points(5), abs=0.6
    )


def test_translation_displaces_every_segment_by_l1_distance():
    masks = [draw_wall(), draw_wall(shift=(3, -4)), draw_wall(shift=(1, 0)), draw_wall(29)]
    motion = Motion.of(masks, spacing=(2, 2))
    expected = np.repeat([[0], [14], [2]], 6, axis=1)
    assert motion.boundary_displacement[:3] == pytest.approx(expected, abs=1e-6)
    assert motion.centroid_displacement[:3] == pytest.approx(expected, abs=0.3)
    assert motion.features("none")[0] == pytest.approx(14)
    assert motion.features("length")[0] == pytest.approx(14 / motion.walls[0].length)
    assert motion.features("echo")[0] == pytest.approx(1)
    # The wall is 12 pixels thick, and the length of a mid segment is 2/7 of a side.
    segment_length = (80 + 15 * np.pi) * 2 / 7
    expected_overlap = 9 / 12 * (segment_length - 4) / segment_length
    assert motion.features()[2, 1] == pytest.approx(expected_overlap, abs=0.01)


def test_features_match_paper_formulas():
    motion = Motion.of(render_ed_es_masks(0, Infarct(2, 0.2)))
    ed_labels, es_labels = motion.segment_labels
    ed_points = motion.walls[0].sample_segment_points(5)
    es_points = motion.walls[1].sample_segment_points(5)
    expected = np.empty((3, len(SEGMENTS)))
    for index, segment in enumerate(SEGMENTS):
        ed_mask = ed_labels == segment
        es_mask = es_labels == segment
        expected[0, index] = abs(es_points[index] - ed_points[index]).sum() / 5
        expected[1, index] = abs(np.argwhere(es_mask).mean(0) - np.argwhere(ed_mask).mean(0)).sum()
        expected[2, index] = (ed_mask & es_mask).sum() / ed_mask.sum()
    expected[:2] /= expected[:2].max(1, keepdims=True)
    assert motion.features() == pytest.approx(expected)


def draw_wall_with_edge_noise():
    """Draw the default wall with a random 20% of its innermost pixels removed."""
    inner_edge = draw_wall() & ~draw_wall(31)
    return draw_wall() ^ (inner_edge & (np.random.default_rng(0).random((224, 224)) < 0.2))


@pytest.mark.parametrize(
    ("second_mask", "expected_reason"),
    [
        (draw_wall(), "does not move"),
        (draw_wall(shift=(1, 1)), "does not move"),
        (draw_wall_with_edge_noise(), "not move"),
        (clear_region(draw_wall(28), slice(143, 146), slice(112, None)), "has a gap"),
        (clear_region(draw_wall(28), slice(124, None), slice(112, None)), "as long as in frame 0"),
        (np.zeros((224, 224), bool), "frame 1: the mask is empty"),
        (clear_region(draw_wall(), slice(None), slice(108, 116)), "fragmented"),
        (clear_region(draw_wall(), slice(70, None), slice(112, None)), "one side|not a U"),
        (cv2.circle(np.zeros((224, 224), np.uint8), (99, 99), 50, 1, 12) > 0, "not a U"),
        (draw_wall(radius=-1), "not a U"),
        (draw_wall(radius=15, straight_length=20), "as long as in frame 0"),
    ],
)
def test_motion_rejects_invalid_wall_with_reason(second_mask, expected_reason):
    with pytest.raises(MeasurementError, match=expected_reason):
        Motion.of([clean_mask(draw_wall()), clean_mask(second_mask)])


def test_motion_rejects_single_frame_with_both_bases_truncated():
    masks = [draw_wall(30 - displacement) for displacement in (0, 1, 2, 3, 4, 3, 2, 1)]
    assert Motion.of(masks).boundary_displacement.argmax(0).tolist() == [4] * 6
    masks[2] = draw_wall(28, straight_length=60)
    with pytest.raises(MeasurementError, match="frame 2"):
        Motion.of(masks)


@given(st.integers(0, 10_000))
def test_random_mask_has_bounded_features_or_raises_measurement_error(seed):
    grid_size = seed % 9 + 1
    noise = np.random.default_rng(seed).random((grid_size, grid_size))
    mask = cv2.resize(noise, (64, 64), interpolation=cv2.INTER_CUBIC) > 0.4
    try:
        features = Motion.of([clean_mask(mask), clean_mask(np.roll(mask, 2, 0))]).features()
    except MeasurementError:
        return
    assert ((features >= 0) & (features <= 1)).all()


def test_clean_mask_removes_noise_but_keeps_wall_fragments():
    noisy = draw_wall()
    noisy[120, 70:150] = True
    noisy[200:205, 10:15] = True
    assert np.array_equal(clean_mask(noisy), clean_mask(draw_wall()))
    fragmented = clear_region(draw_wall(), slice(None), slice(108, 116))
    assert clean_mask(fragmented).sum() > 0.99 * fragmented.sum()


@given(st.integers(0, 10_000), st.sampled_from(SEGMENTS))
def test_infarcted_segment_is_least_mobile_and_scales_with_motion_fraction(seed, segment):
    def measure_motion(motion_fraction) -> Motion:
        return Motion.of(render_ed_es_masks(seed, Infarct(segment, motion_fraction)))

    akinetic = measure_motion(0)
    hypokinetic = measure_motion(0.5)
    normal = measure_motion(1)
    index = (1, SEGMENTS.index(segment))  # the ES frame of the infarcted segment
    assert (
        akinetic.boundary_displacement[index]
        < hypokinetic.boundary_displacement[index]
        < normal.boundary_displacement[index]
    )
    assert akinetic.least_mobile == segment


def test_global_contraction_is_weak_predictor_of_phantom_infarct():
    has_infarct = []
    area_ratios = []
    for seed in range(120):
        infarct = Infarct.create_random(np.random.default_rng(seed)) if seed % 2 else None
        ed_mask, es_mask = render_ed_es_masks(seed, infarct, CAVITY)
        has_infarct.append(infarct is not None)
        area_ratios.append(es_mask.sum() / ed_mask.sum())
    assert 0.5 < roc_auc_score(has_infarct, area_ratios) < 0.75


def test_camus_wall_motion_correlates_with_ef(real_data_directory, prepare_datamodule):
    """Run with -s to print the figures in docs/mi.md."""
    datamodule = prepare_datamodule(
        "camus", real_data_directory / "camus", Inputs(("A4C",), 32, 2, sampling="phases")
    )
    studies = [study for split in datamodule.studies.values() for study in split]
    measurements = []  # (EF, peak displacement)
    boundary_errors = []  # mm
    for study in studies:
        recording: Recording
        (recording,) = study.recordings
        spacing = recording.header.spacing
        label_maps = [recording.read_mask(index) for index in (recording.ed, recording.es)]
        masks = [clean_mask(labels == WALL) for labels in label_maps]
        with suppress(MeasurementError):
            measurements.append((study.ef, Motion.of(masks, spacing).peak_displacement_percent))
        # The cavity label is an independent reference, because `Wall` uses only the wall mask.
        x, y = np.rint(Wall.from_mask(masks[0], spacing).boundary / spacing).astype(int).T
        cavity_distances = distance_transform_edt(label_maps[0] != CAVITY, spacing[::-1])
        boundary_errors.append(cavity_distances[y.clip(max=len(cavity_distances) - 1), x].max())
    correlation = np.corrcoef(np.transpose(measurements))[0, 1]
    print(
        f"{len(measurements)} measured; r = {correlation:.2f}; "
        f"boundaries within {max(boundary_errors):.1f} mm"
    )
    assert len(boundary_errors) == 450
    assert len(measurements) > 0.99 * 450
    assert correlation > 0.55
    assert np.percentile(boundary_errors, 99) < 2


def test_peak_displacement_is_percent_of_boundary_length():
    motion = Motion.of([draw_wall(), draw_wall(radius=27)])
    motion.boundary_displacement.fill(5.0)
    assert motion.peak_displacement_percent == pytest.approx(
        100 * 5 / (2 * 80 + np.pi * 30), rel=0.03
    )
