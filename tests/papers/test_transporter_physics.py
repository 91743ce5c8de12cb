"""The Transporter's physics-based filters, against NumPy and scikit-image references."""

import numpy as np
import pytest
import torch
from skimage.transform import iradon, radon

from echo_lightning.papers.transporter import physics
from echo_lightning.papers.transporter.feature_cache import FeatureMapCache
from echo_lightning.papers.transporter.physics import PhysicsFilters
from echo_lightning.phantom.surface import B_LINE, PLEURA, LungScan

LUNG_SCAN = LungScan(2, np.random.default_rng(0))
FRAME = LUNG_SCAN.render_frames()[0] / 255
FRAME_BATCH = torch.tensor(FRAME[None], dtype=torch.float32)


def normalize_range(image):
    return (image - image.min()) / (image.max() - image.min() + 0.001)


def compute_reference_map(image, wavelength):
    """Multiply `image` by its feature probability map, computed directly from the formulas."""
    frequencies = np.fft.fftfreq(len(image))
    fy, fx = np.meshgrid(frequencies, frequencies, indexing="ij")
    radius = np.hypot(fx, fy)
    radius[0, 0] = 1
    spectrum = np.fft.fft2(normalize_range(image) ** 4)
    even = np.empty((5, *image.shape))
    odd = np.empty((5, *image.shape))
    for scale in range(5):
        log_frequency = np.log(radius * wavelength * 2.1**scale)
        log_gabor = np.exp(-(log_frequency**2) / (2 * np.log(0.55) ** 2))
        band = spectrum * log_gabor / (1 + (radius / 0.4) ** 20)
        band[0, 0] = 0
        even[scale] = np.fft.ifft2(band).real
        odd[scale] = abs(np.fft.ifft2(band * (1j * fx - fy) / radius))
    amplitude = np.hypot(even, odd)
    tau = np.median(amplitude[0]) / np.sqrt(np.log(4)) * sum(2.1**-scale for scale in range(5))
    noise_floor = max(tau * (np.sqrt(np.pi / 2) + 2 * np.sqrt((4 - np.pi) / 2)), 1e-4)
    symmetry = np.maximum((abs(even) - odd).sum(0) - noise_floor, 0) / (amplitude.sum(0) + 1e-4)
    phase = 1 - np.arctan2(odd[4], even[4])
    backscatter = normalize_range((image**2).cumsum(0))
    probability = normalize_range(
        normalize_range(phase) * normalize_range(symmetry) * (1 - backscatter)
    )
    return np.where(probability > 1.5 * probability.mean(), probability, 0) * image


@pytest.mark.parametrize(("anatomy", "shortest_wavelength"), [("lung", 3), ("wrist", 15)])
def test_maps_match_numpy_reference(anatomy, shortest_wavelength):
    actual = PhysicsFilters(anatomy).compute_stages(FRAME_BATCH)["maps"][0].numpy()
    attenuated = FRAME * (1 - np.exp(-5 * np.arange(160) / 160))[:, None]
    back_projections = physics.compute_back_projections(torch.tensor(attenuated[None]).float())
    horizontal, vertical = back_projections[0].numpy()
    oriented = [
        normalize_range(normalize_range(weights) * attenuated)
        for weights in (horizontal**2, vertical)
    ]
    expected = [
        compute_reference_map(oriented[index // 5], (shortest_wavelength + 3 * index) * 160 / 256)
        for index in range(10)
    ]
    # Rounding errors can move a few pixels across the probability threshold.
    assert (abs(actual - expected) > 1e-3).mean() < 1e-4


def test_wedge_filters_match_limited_angle_back_projection():
    back_projections = physics.compute_back_projections(FRAME_BATCH)[0].numpy()
    angle_ranges = (np.r_[65:116], np.r_[0:31, 150:180])
    for actual, angles in zip(back_projections, angle_ranges, strict=True):
        sinogram = radon(FRAME, angles, circle=False)
        expected = iradon(sinogram, angles, 160, "hann", circle=False)
        assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] >= 0.99


def test_horizontal_maps_preserve_pleura_and_vertical_maps_preserve_b_lines():
    maps = PhysicsFilters()(FRAME_BATCH)[0].numpy()
    labels = LUNG_SCAN.render_labels(0)
    horizontal = maps[:5].mean(0)
    vertical = maps[5:].mean(0)
    assert horizontal[labels == PLEURA].sum() > 0.7 * horizontal.sum()
    assert vertical[labels == B_LINE].mean() > 10 * horizontal[labels == B_LINE].mean()


@pytest.mark.parametrize(
    ("attenuation", "expected_gains"),
    [("lung", [1, 1, 0.7667]), ("wrist", [0.11, 0.69, 0.75]), ("none", [1, 1, 1])],
)
def test_depth_gain_matches_reference_implementation(attenuation, expected_gains):
    stages = PhysicsFilters(attenuation=attenuation).compute_stages(torch.ones(1, 20, 20))
    actual_gains = stages["attenuated"][0, 0, [2, 6, 10], 0].tolist()
    assert actual_gains == pytest.approx(expected_gains, abs=1e-3)


def test_plain_maps_are_intensity_bands():
    maps = PhysicsFilters(attenuation="none", plain=True)(torch.full((1, 8, 8), 0.6))
    assert maps[0, [0, 9], 0, 0].tolist() == pytest.approx([0.6, 0])


def test_phase_tensor_responds_to_bright_line_but_not_dark_line():
    image = torch.full((64, 64), 0.5)
    image[15:18] = 1
    image[47:50] = 0
    row_means = physics.compute_phase_tensor(image).mean(1)
    assert row_means.argmax() == 16
    assert row_means[48] == 0


@pytest.mark.parametrize("options", [{}, {"phase_tensor": True}, {"radon": "none"}])
def test_maps_of_constant_frames_are_finite_and_unaffected_by_autocast(options):
    frames = torch.stack([torch.zeros(32, 32), torch.ones(32, 32), torch.eye(32)])
    with torch.autocast("cpu", torch.bfloat16):
        maps = PhysicsFilters(**options)(frames)
    assert maps.isfinite().all()
    assert not maps[0].any()
    assert torch.equal(maps, PhysicsFilters(**options)(frames))


def test_cache_computes_each_frame_once(monkeypatch):
    batch_sizes = []
    compute_maps = PhysicsFilters.__call__

    def record_call(self, frames):
        batch_sizes.append(len(frames))
        return compute_maps(self, frames)

    monkeypatch.setattr(PhysicsFilters, "__call__", record_call)
    cache = FeatureMapCache(PhysicsFilters(), downsample_factor=2)
    frames = torch.from_numpy(LUNG_SCAN.render_frames()[:3])
    first_maps = cache.get_maps(frames[[0, 1, 0]], store=True)
    second_maps = cache.get_maps(frames, store=True)
    assert sum(batch_sizes) == 3
    assert torch.equal(first_maps[:2], second_maps[:2])
