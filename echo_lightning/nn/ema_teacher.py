"""Semi-supervised segmentation: an EMA teacher for pseudo-labels, strong augmentation and CutMix.

Throughout, `frames` is (N, 1, S, S) in [0, 1] and `targets` is (N, classes, S, S).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel

EMA_DECAY = 0.99  # per training step

# Standard deviations of the displacement, in `grid_sample` units (the frame spans -1 to 1).
COARSE_DISPLACEMENT_STD = 0.06
FINE_DISPLACEMENT_STD = 0.025
HAZE_INTENSITY = 0.08
HAZE_SPECKLE_STD = 0.5  # relative to the local haze intensity
LOG_GAIN_STD = 0.35
ARTIFACT_PROBABILITY = 0.5  # per frame: of gain jitter with haze, and independently of a shadow


class EMATeacher:
    """Exponential moving average (EMA) of a segmentation network, which predicts pseudo-labels.

    The average predicts more accurate masks than the student does.

    Args:
        student: The network in training, which maps frames to (N, classes, S, S) logits.
        state_dict: State of `averaged_model` to resume from. By default the teacher starts as a
            copy of `student`.
    """

    def __init__(self, student: nn.Module, state_dict: dict[str, Tensor] | None = None) -> None:
        self.student = student
        self.averaged_model = AveragedModel(student).eval()
        if state_dict:
            self.averaged_model.load_state_dict(state_dict)

    @torch.no_grad()
    def update_and_predict(self, frames: Tensor) -> Tensor:
        """Update the average from the student, then return binary float targets for `frames`."""
        # `AveragedModel.update_parameters` would copy its step count to the device, which blocks.
        torch._foreach_lerp_(
            _list_float_tensors(self.averaged_model),
            _list_float_tensors(self.student),
            1 - EMA_DECAY,
        )
        return (self.averaged_model(frames) > 0).float()


def _list_float_tensors(module: nn.Module) -> list[Tensor]:
    """Return the floating-point parameters and buffers of `module`."""
    tensors = (*module.parameters(), *module.buffers())
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def apply_strong_augmentation(frames: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Apply elastic deformation, then ultrasound artifacts: gain jitter, haze and a shadow.

    Returns:
        The augmented frames, and the targets under the same deformation.
    """
    batch_size, _, image_size, _ = frames.shape
    device = frames.device

    def sample_smooth_noise(channels: int, grid_size: int) -> Tensor:
        """Upsample `grid_size` × `grid_size` Gaussian noise to (N, channels, S, S)."""
        noise = torch.randn(batch_size, channels, grid_size, grid_size, device=device)
        return functional.interpolate(noise, image_size, mode="bicubic", align_corners=True)

    def sample_frame_mask() -> Tensor:
        """Select the frames that receive an artifact, as (N, 1, 1, 1) bool."""
        return torch.rand(batch_size, 1, 1, 1, device=device) < ARTIFACT_PROBABILITY

    pixel_centers = (2 * torch.arange(image_size, device=device) + 1) / image_size - 1
    grid = torch.stack(torch.meshgrid(pixel_centers, pixel_centers, indexing="xy"))
    grid = grid + COARSE_DISPLACEMENT_STD * sample_smooth_noise(channels=2, grid_size=2)
    grid = grid + FINE_DISPLACEMENT_STD * sample_smooth_noise(channels=2, grid_size=5)
    deformed = functional.grid_sample(
        torch.cat([frames, targets], 1), grid.permute(0, 2, 3, 1), align_corners=False
    )
    frames = deformed[:, :1]
    targets = deformed[:, 1:]

    haze = HAZE_INTENSITY * sample_smooth_noise(channels=1, grid_size=6).relu()
    speckle = 1 + HAZE_SPECKLE_STD * torch.randn_like(frames)
    haze = haze * speckle * (frames > 0)  # The background outside the sector stays black.
    gain = (LOG_GAIN_STD * sample_smooth_noise(channels=1, grid_size=6)).exp()
    degraded = (frames * gain + haze).clamp(0, 1)
    frames = torch.where(sample_frame_mask(), degraded, frames)

    shadow_masks = _sample_box_masks(frames) & sample_frame_mask()
    return frames * ~shadow_masks, targets


def apply_cutmix(frames: Tensor, targets: Tensor, labeled_count: int) -> tuple[Tensor, Tensor]:
    """Apply CutMix: paste a random box from a labeled frame into each unlabeled frame.

    Args:
        frames: The labeled frames, followed by the unlabeled ones.
        targets: Their masks or pseudo-labels, which are mixed with the same boxes.
        labeled_count: Number of labeled frames. If 0, the inputs are returned unchanged.

    Returns:
        The mixed frames and targets.
    """
    if not labeled_count:
        return frames, targets
    # A labeled frame is its own source, so it does not change.
    source_indices = torch.arange(len(frames), device=frames.device) % labeled_count
    box_masks = _sample_box_masks(frames)
    mixed_frames = frames[source_indices].where(box_masks, frames)
    mixed_targets = targets[source_indices].where(box_masks, targets)
    return mixed_frames, mixed_targets


def _sample_box_masks(frames: Tensor) -> Tensor:
    """Sample one box per frame, as (N, 1, S, S) bool.

    On each axis, the center is uniform in [0.15, 0.75] and the length in [0.14, 0.54], as
    fractions of the image size.
    """
    batch_size, _, image_size, _ = frames.shape
    center_samples, size_samples = torch.rand(2, batch_size, 2, 1, device=frames.device)
    centers = 0.15 + 0.6 * center_samples
    half_lengths = 0.07 + 0.2 * size_samples
    coordinates = torch.arange(image_size, device=frames.device) / image_size
    is_inside = (coordinates - centers).abs() < half_lengths  # (N, 2, S): rows, then columns
    return (is_inside[:, 0, :, None] & is_inside[:, 1, None, :])[:, None]
