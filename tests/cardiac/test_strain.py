import cv2
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from echo_lightning.cardiac.beats import Beat
from echo_lightning.cardiac.cine import measure_cine
from echo_lightning.cardiac.ejection import View
from echo_lightning.cardiac.strain import Endocardium, compute_strain_curve
from echo_lightning.phantom import Heart, Scan

FIELD_OF_VIEW = 220  # mm; it contains a phantom at any tilt


def compute_true_length(heart, contraction):
    """Integrate the arc length of the four-chamber endocardium in mm."""
    radial_scale, longitudinal_scale = heart.compute_scales(contraction)
    v = -np.cos(np.linspace(0, np.arccos(-heart.valve_position), 2000))
    x = heart.radii[0] * radial_scale * heart.compute_half_widths(v)
    y = heart.half_length * longitudinal_scale * v
    return 2 * np.hypot(np.diff(x), np.diff(y)).sum()


def render_phases(heart, seed, tilt, spacing):
    """Render the label maps at ED and ES, rotated by `tilt` degrees and sampled at `spacing`."""
    scan = Scan(heart, "A4C", np.random.default_rng(seed), shape=(600, 600))
    affine = cv2.getRotationMatrix2D((300, 280), tilt, scan.spacing[0])
    affine[:, 2] += FIELD_OF_VIEW / 2 - np.array([300, 280])
    affine /= np.array(spacing)[:, None]
    size = [round(FIELD_OF_VIEW / value) for value in spacing]
    return [
        cv2.warpAffine(scan.labels(frame), affine, size, flags=cv2.INTER_NEAREST)
        for frame in (scan.ed, scan.es)
    ]


def degrade_labels(label_map):
    """Imitate a 128-pixel network: round the corners, and leave gaps between the structures."""
    result = np.zeros_like(label_map)
    for label in (1, 2, 3):
        mask = (label_map == label).astype(np.float32)
        small = cv2.GaussianBlur(
            cv2.resize(mask, (128, 128), None, 0, 0, cv2.INTER_AREA), (0, 0), 1
        )
        result[cv2.resize(small, label_map.shape[::-1]) > (0.5 if label == 1 else 0.7)] = label
    return result


def measure_labels(label_maps, spacing, beat, fps=None):
    masks = {frame: label_maps[frame] == 1 for frame in beat}
    view = View("A4C", masks, [beat], spacing)
    return measure_cine(view, dict(enumerate(label_maps)), np.ones_like(label_maps[0]), fps)


@given(
    seed=st.integers(0, 10_000),
    tilt=st.floats(-180, 180),
    spacing=st.tuples(st.floats(0.25, 0.8), st.floats(0.25, 0.8)),
    labels=st.sampled_from([(1, 2, 3), (1, 2), (1, 3), (1,)]),
)
def test_phantom_strain_is_within_one_point(seed, tilt, spacing, labels):
    heart = Heart.random(np.random.default_rng(seed))
    label_maps = [
        label_map * np.isin(label_map, labels)
        for label_map in render_phases(heart, seed, tilt, spacing)
    ]
    expected = 100 * (compute_true_length(heart, 1) / compute_true_length(heart, 0) - 1)
    assert measure_labels(label_maps, spacing, Beat(0, 1)).strain == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("seed", range(4))
def test_rounded_corners_do_not_shorten_endocardium(seed):
    heart = Heart.random(np.random.default_rng(seed))
    scan = Scan(heart, "A4C", np.random.default_rng(seed), shape=(450, 500))
    label_map = degrade_labels(scan.labels(scan.ed))
    endocardium = Endocardium.from_labels(label_map, scan.spacing, np.array([0.0, 1.0]))
    assert endocardium.length == pytest.approx(compute_true_length(heart, 0), rel=0.01)
    expected_hinges = scan.compute_chords(scan.ed)[-1]
    actual_hinges = sorted((endocardium.path[[0, -1]] / scan.spacing).tolist())
    assert actual_hinges == pytest.approx(expected_hinges, abs=3)


def test_atrium_overrides_wrong_valve_normal():
    heart = Heart.random(np.random.default_rng(0))
    label_map, _ = render_phases(heart, 0, 180, (0.5, 0.5))
    endocardium = Endocardium.from_labels(label_map, (0.5, 0.5), np.array([0.0, 1.0]))
    assert endocardium.length == pytest.approx(compute_true_length(heart, 0), rel=0.01)


def test_strain_curve_is_smoothed_and_relative_to_each_ed():
    expected = -10 + 10 * np.cos(2 * np.pi * np.arange(120) / 60)
    lengths = 200 + 2 * expected + (-1) ** np.arange(120)  # jitter of 0.5 points
    lengths[45] = expected[45] = np.nan
    actual = compute_strain_curve(lengths, [Beat(60, 90)], 60)
    assert actual[5:-5] == pytest.approx(expected[5:-5], abs=0.4, nan_ok=True)
    assert actual[[60, 90]] == pytest.approx([0, -20], abs=0.1)


def test_camus_sequences_have_stable_strain_and_no_warning(real_data_directory):
    paths = sorted((real_data_directory / "camus_sequences").glob("*/*_gt.nii.gz"))
    assert len(paths) == 15
    for path in paths:
        image = sitk.ReadImage(path)
        label_maps = sitk.GetArrayFromImage(image).astype(np.uint8)
        spacing = image.GetSpacing()[:2]
        view = View.of_video("A4C", label_maps == 1, spacing)
        (beat,) = view.beats
        assert (sorted(beat), view.warning) == ([0, len(label_maps) - 1], "")
        cine = measure_labels(label_maps, spacing, beat, 55)
        assert -30 < cine.strain < -5
        assert np.abs(np.diff(cine.strain_curve, 2)).max() < 0.2
        degraded = [degrade_labels(label_maps[frame]) for frame in beat]
        actual = measure_labels(degraded, spacing, Beat(0, 1)).strain
        assert actual == pytest.approx(cine.strain, abs=0.5)
