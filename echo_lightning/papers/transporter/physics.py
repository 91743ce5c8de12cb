"""Physics-based filters that convert a frame to the ten feature maps that the networks receive.

The paper calls them Radon-transformed feature probability maps. Images are (..., S, S) in [0, 1].
ONNX export supports little on complex tensors but FFTs, slices and products, so every filter is a
cached constant.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor, fft

Anatomy = Literal["lung", "wrist"]
Attenuation = Literal["exponential", "lung", "wrist", "none"]
Radon = Literal["both", "horizontal", "vertical", "none"]

MAP_COUNT = 10  # two orientations, with five base wavelengths each
REFERENCE_IMAGE_SIZE = 256  # the paper's; lengths in its pixels are scaled to the actual size
SHORTEST_WAVELENGTHS = {"lung": 3, "wrist": 15}  # the base wavelength of map 0
WAVELENGTH_STEP = 3  # between the base wavelengths of consecutive maps
PHASE_TENSOR_WAVELENGTH = 25
SCALE_COUNT = 5  # log-Gabor filters per map
SCALE_RATIO = 2.1  # between the wavelengths of consecutive scales
LOG_GABOR_BANDWIDTH = 0.55  # the ratio of a filter's standard deviation to its center frequency
LOW_PASS_CUTOFF = 0.4  # in cycles per pixel
LOW_PASS_ORDER = 10
PROBABILITY_THRESHOLD_RATIO = 1.5  # probabilities up to this multiple of their mean are zeroed
INTENSITY_MAP_GAIN = 0.25  # gives the intensity map about the scale of the filtered maps
RANGE_EPSILON = 0.001
AMPLITUDE_EPSILON = 1e-4
# Converts the median amplitude at the finest scale to the mean plus two standard deviations of
# Rayleigh-distributed noise, summed over the scales.
NOISE_THRESHOLD_FACTOR = (
    sum(SCALE_RATIO**-scale for scale in range(SCALE_COUNT))
    / math.sqrt(math.log(4))
    * (math.sqrt(math.pi / 2) + 2 * math.sqrt((4 - math.pi) / 2))
)


@dataclass(frozen=True)
class PhysicsFilters:
    """The filter pipeline, which has no learned parameters.

    Attributes:
        anatomy: Selects the wavelengths of the log-Gabor filters.
        attenuation: The depth gain: the paper's `exponential`, the `lung` or `wrist` profile of
            the authors' code, or `none`.
        attenuation_rate: The rate `a` of the exponential gain `1 - exp(-a * depth)`.
        radon: The line orientations that the Radon filter preserves.
        phase_tensor: Filter the local phase tensor instead of the image's fourth power.
        plain: Replace the filtered maps with ten intensity bands.
        intensity_map: Append the frame's squared intensity as an eleventh map.
    """

    anatomy: Anatomy = "lung"
    attenuation: Attenuation = "exponential"
    attenuation_rate: float = 5.0
    radon: Radon = "both"
    phase_tensor: bool = False
    plain: bool = False
    intensity_map: bool = False

    @property
    def map_count(self) -> int:
        return MAP_COUNT + self.intensity_map

    def __call__(self, frames: Tensor) -> Tensor:
        """Convert (N, S, S) `frames` to (N, `map_count`, S, S) feature maps."""
        maps = self.compute_stages(frames)["maps"]
        if not self.intensity_map:
            return maps
        return torch.cat([maps, INTENSITY_MAP_GAIN * frames[:, None].square()], 1)

    @torch.no_grad()
    def compute_stages(self, frames: Tensor) -> dict[str, Tensor]:
        """Compute the feature maps and the intermediate images, with autocast disabled.

        Args:
            frames: (N, S, S) images in [0, 1].

        Returns:
            (N, C, S, S) tensors by name: `attenuated` (C = 1), `oriented` and `backscatter` (2),
            and `phase`, `symmetry` and `maps` (10). With `plain`, only `attenuated` and `maps`.
        """
        with torch.autocast(frames.device.type, enabled=False):
            attenuated = frames[:, None] * self._compute_depth_gain(frames)[:, None]
            if self.plain:
                band_starts = torch.linspace(0.3, 0.7, MAP_COUNT, device=frames.device)
                bands = ((attenuated - band_starts[:, None, None]) / 0.5).clamp(0, 1)
                return {"attenuated": attenuated, "maps": bands}
            oriented = self._apply_radon_filter(attenuated)
            if self.phase_tensor:
                sharpened = compute_phase_tensor(oriented)
            else:
                sharpened = normalize_range(oriented) ** 4
            phase, symmetry = compute_phase_features(sharpened, SHORTEST_WAVELENGTHS[self.anatomy])
            backscatter = normalize_range(oriented.square().cumsum(-2))
            probability = normalize_range(
                normalize_range(phase) * normalize_range(symmetry) * (1 - backscatter[:, :, None])
            )
            threshold = PROBABILITY_THRESHOLD_RATIO * probability.mean((-2, -1), keepdim=True)
            probability *= probability > threshold
        return {
            "attenuated": attenuated,
            "oriented": oriented,
            "phase": phase.flatten(1, 2),
            "symmetry": symmetry.flatten(1, 2),
            "backscatter": backscatter,
            "maps": (probability * oriented[:, :, None]).flatten(1, 2),
        }

    def _compute_depth_gain(self, frames: Tensor) -> Tensor:
        """Return the (S,) gain of each row of `frames`."""
        height = frames.shape[-2]
        depth = torch.arange(height, dtype=frames.dtype, device=frames.device) / height
        gains = {
            "exponential": 1 - torch.exp(-self.attenuation_rate * depth),
            "lung": torch.where(depth < 0.4, 1, 1.4333 - 1.3333 * depth),
            "wrist": torch.where(depth < 0.2, 0.1 + 0.1 * depth, 0.6 + 0.3 * depth),
            "none": torch.ones_like(depth),
        }
        return gains[self.attenuation]

    def _apply_radon_filter(self, images: Tensor) -> Tensor:
        """Convert (N, 1, S, S) `images` to (N, 2, S, S): the inputs of maps 0 to 4 and 5 to 9."""
        if self.radon == "none":
            return images.expand(-1, 2, -1, -1)
        horizontal, vertical = compute_back_projections(images[:, 0]).unbind(1)
        horizontal = horizontal.square()
        weights_by_mode = {
            "both": (horizontal, vertical),
            "horizontal": (horizontal, horizontal),
            "vertical": (vertical, vertical),
        }
        weights = normalize_range(torch.stack(weights_by_mode[self.radon], 1))
        return normalize_range(weights * images)


def normalize_range(images: Tensor) -> Tensor:
    """Min-max normalize each image to [0, 1). A constant image becomes all zeros."""
    minimum = images.amin((-2, -1), keepdim=True)
    maximum = images.amax((-2, -1), keepdim=True)
    return (images - minimum).div_(maximum - minimum + RANGE_EPSILON)


def compute_back_projections(frames: Tensor) -> Tensor:
    """Compute two limited-angle filtered back-projections in the frequency domain.

    By the Fourier slice theorem, each one preserves a wedge of the spectrum.

    Args:
        frames: (N, S, S) images.

    Returns:
        (N, 2, S, S). Channel 0 covers 65° to 115°, which preserves horizontal lines. Channel 1
        covers 0° to 30° and 150° to 180°, which preserves vertical lines.
    """
    image_size = frames.shape[-1]
    padded_size = 2 * image_size
    filters = _create_wedge_filters(padded_size, frames.device)
    spectrum = fft.rfft2(frames[:, None], (padded_size, padded_size)) * filters
    return fft.irfft2(spectrum)[..., :image_size, :image_size]


def compute_phase_features(images: Tensor, shortest_wavelength: float) -> tuple[Tensor, Tensor]:
    """Compute the local phase and the feature symmetry from the monogenic signal.

    Args:
        images: (N, 2, S, S), with one image per orientation.
        shortest_wavelength: The base wavelength of map 0, in pixels of a 256-pixel frame.

    Returns:
        The local phase at the coarsest scale, and the feature symmetry over all scales. Each is
        (N, 2, 5, S, S), for five base wavelengths per orientation.
    """
    image_size = images.shape[-1]
    even_filters, odd_filters = _create_filter_bank(image_size, shortest_wavelength, images.device)
    spectrum = fft.fft2(images[:, :, None])
    one_sided_spectrum = spectrum[..., : image_size // 2 + 1]
    output_shape = (images.shape[0], 2, MAP_COUNT // 2, image_size, image_size)
    symmetry_sum = images.new_zeros(output_shape)
    amplitude_sum = images.new_zeros(output_shape)
    # One scale at a time, and in place, so that the working set fits in the CPU cache.
    for scale in range(SCALE_COUNT):
        even = fft.irfft2(one_sided_spectrum * even_filters[scale], (image_size, image_size))
        riesz_squares = torch.view_as_real(fft.ifft2(spectrum * odd_filters[scale])).square_()
        odd_power = riesz_squares[..., 0] + riesz_squares[..., 1]
        amplitude = odd_power.addcmul(even, even).sqrt_()
        odd = odd_power.sqrt_()
        if scale == 0:
            median_amplitude = amplitude.flatten(-2).median(-1).values[..., None, None]
            noise_floor = (NOISE_THRESHOLD_FACTOR * median_amplitude).clamp(min=AMPLITUDE_EPSILON)
        symmetry_sum.add_(even.abs()).sub_(odd)
        amplitude_sum += amplitude
    phase = 1 - torch.atan2(odd, even)
    symmetry = (symmetry_sum - noise_floor).relu_() / (amplitude_sum + AMPLITUDE_EPSILON)
    return phase, symmetry


def compute_phase_tensor(images: Tensor) -> Tensor:
    """Compute the positive part of the local phase tensor, which responds to bright ridges.

    The result has the shape of `images`, and is normalized to [0, 1).
    """
    band_pass, operators = _create_phase_tensor_filters(images.shape[-1], images.device)
    spectrum = fft.fft2(images) * band_pass

    def apply_operator(name: str) -> Tensor:
        return torch.view_as_real(fft.ifft2(spectrum * operators[name]))[..., 0]

    hessian_xx = apply_operator("xx")
    hessian_yy = apply_operator("yy")
    hessian_xy = apply_operator("xy")
    even_trace = hessian_xx**2 + hessian_yy**2 + 2 * hessian_xy**2
    odd_trace = -(
        apply_operator("x") * apply_operator("x_laplacian")
        + apply_operator("y") * apply_operator("y_laplacian")
    )
    ridge_sign = -(hessian_xx + hessian_yy).sign()
    phase = torch.atan2(odd_trace.abs().sqrt(), ridge_sign * even_trace.sqrt())
    ridges = (torch.hypot(even_trace, odd_trace) * phase.cos()).relu()
    # Divide by the maximum first, because the values are far below `RANGE_EPSILON`.
    return normalize_range(ridges / ridges.amax((-2, -1), keepdim=True).clamp(min=1e-12))


def _create_frequency_grid(image_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the (S, 1) vertical and (1, S) horizontal frequencies, in cycles per pixel."""
    frequencies = fft.fftfreq(image_size, device=device)
    return frequencies[:, None], frequencies[None]


@lru_cache(maxsize=2)
def _create_phase_tensor_filters(
    image_size: int, device: torch.device
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the band-pass filter and the differential operators of `compute_phase_tensor`."""
    fy, fx = _create_frequency_grid(image_size, device)
    wavelength = PHASE_TENSOR_WAVELENGTH * image_size / REFERENCE_IMAGE_SIZE
    band_pass = _create_log_gabor_filter(torch.hypot(fx, fy), wavelength)
    dx = 2j * math.pi * fx
    dy = 2j * math.pi * fy
    laplacian = dx * dx + dy * dy
    operators = {"x": dx, "y": dy, "xx": dx * dx, "yy": dy * dy, "xy": dx * dy}
    operators |= {"x_laplacian": dx * laplacian, "y_laplacian": dy * laplacian}
    return band_pass.to(dx.dtype), operators


@lru_cache(maxsize=4)
def _create_wedge_filters(image_size: int, device: torch.device) -> Tensor:
    """Return the (2, S, S / 2 + 1) Hann-windowed filters of `compute_back_projections`."""
    fy, fx = _create_frequency_grid(image_size, device)
    radius = torch.hypot(fx, fy)
    angle = torch.atan2(fy.abs(), fx.abs()).rad2deg()
    hann_window = (1 + torch.cos(2 * math.pi * radius)) / 2 * (radius <= 0.5)
    # Each gain is 180° divided by the wedge's angular range, 50° or 60°.
    filters = hann_window * torch.stack([3.6 * (angle >= 65), 3.0 * (angle <= 30)])
    filters[:, 0, 0] = 1  # preserves the mean intensity
    return filters[..., : image_size // 2 + 1].to(torch.complex64)


def _create_log_gabor_filter(radius: Tensor, wavelength: Tensor | float) -> Tensor:
    """Evaluate a log-Gabor filter, multiplied by a Butterworth low-pass filter.

    Args:
        radius: Radial frequencies in cycles per pixel. The response at 0 is 0.
        wavelength: The center wavelength in pixels, which is broadcast against `radius`.
    """
    log_variance = math.log(LOG_GABOR_BANDWIDTH) ** 2
    log_gabor = torch.exp(-torch.log(radius * wavelength).square() / (2 * log_variance))
    return log_gabor / (1 + (radius / LOW_PASS_CUTOFF) ** (2 * LOW_PASS_ORDER))


@lru_cache(maxsize=2)
def _create_filter_bank(
    image_size: int, shortest_wavelength: float, device: torch.device
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Create the frequency-domain filters of `compute_phase_features`.

    Returns:
        The one-sided log-Gabor filters of each scale, (2, 5, S, S / 2 + 1), and the two-sided
        filters multiplied by the Riesz kernel, (2, 5, S, S).
    """
    fy, fx = _create_frequency_grid(image_size, device)
    radius = torch.hypot(fx, fy)
    offsets = WAVELENGTH_STEP * torch.arange(MAP_COUNT, device=device)
    base_wavelengths = (shortest_wavelength + offsets) * image_size / REFERENCE_IMAGE_SIZE
    scale_factors = SCALE_RATIO ** torch.arange(SCALE_COUNT, device=device)[:, None]
    wavelengths = (scale_factors * base_wavelengths).view(SCALE_COUNT, 2, -1, 1, 1)
    filters = _create_log_gabor_filter(radius, wavelengths)
    riesz_kernel = (1j * fx - fy) / radius.clamp(min=1e-9)
    even_filters = filters[..., : image_size // 2 + 1].to(torch.complex64)
    return even_filters.unbind(), (filters * riesz_kernel).unbind()
