"""The specification of a model's inputs."""

from dataclasses import dataclass
from functools import cached_property

from echo_lightning.data.frame_samplers import FRAME_SAMPLERS, FrameSampler, Sampling
from echo_lightning.data.study import Recording, Study
from echo_lightning.errors import require


@dataclass(frozen=True)
class Inputs:
    """Views, frame size, sampling mode and labels that a model requires from the DataModule.

    The model defines its `Inputs`, so a checkpoint restores them with the model.

    Attributes:
        views: Names of the views, such as `("A2C", "A4C")`, in the order of a batch's view axis.
        size: Frames are resized to `size` × `size` pixels.
        frames: Number of frames in a clip.
        stride: Distance between consecutive frames of a clip, in frames of the recording.
        sampling: The sampling mode, implemented by a class in `frame_samplers.py`:
            `clips` (every `stride`-th frame of a window), `whole` (evenly spaced frames of the
            entire recording), `phases` (the ED and ES frames), `traced` (frames with masks),
            `marked` (one frame with calipers) or `pairs` (two frames, `stride` apart).
        max_clips: Maximum number of evaluation clips per recording.
        labels: Labels that training and evaluation require, as named for `Study.has_label`.
        training_frame_count: Frames per training sample with `traced` sampling, if fewer than
            `frames`.
        uses_unlabeled: Whether training also uses the studies that lack `labels`.
        accepts_mask_only: Whether a recording that has masks but no images is a valid input.
        crop_size: If set, frames are center-cropped or padded to a square of this many pixels
            before they are resized.
        balance_classes: Whether training samples each `Study.category` equally often.
        max_pairings: If set, evaluation uses up to this many combinations of one video per view.
        clips_per_view: Number of clips of each view in a training sample. They are concatenated
            along the view axis.
        clip_contains_phase: Whether a training clip must contain ED or ES, with equal probability.
        min_epoch_length: Minimum number of training samples per epoch. An epoch has at least one
            sample per study.
        evaluate_full_video: Whether final evaluation provides full videos, which the model splits
            into clips.
        partial_labels: Whether studies may lack some or all of `labels`. A study then counts as
            labeled if it has any of them.
    """

    views: tuple[str, ...]
    size: int
    frames: int
    stride: int = 1
    sampling: Sampling = "clips"
    max_clips: int = 16
    labels: tuple[str, ...] = ()
    training_frame_count: int | None = None
    uses_unlabeled: bool = False
    accepts_mask_only: bool = False
    crop_size: int | None = None
    balance_classes: bool = False
    max_pairings: int | None = None
    clips_per_view: int = 1
    clip_contains_phase: bool = False
    min_epoch_length: int = 0
    evaluate_full_video: bool = False
    partial_labels: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "views", tuple(view.upper() for view in self.views))
        require(
            self.views and len(set(self.views)) == len(self.views),
            "--model.views must name each view once, such as [A2C,A4C], got "
            f"[{','.join(self.views)}]",
        )
        values_by_flag = {
            "size": self.size,
            "frames": self.frames,
            "stride": self.stride,
            "max_clips": self.max_clips,
            "clips": self.clips_per_view,
        }
        for flag, value in values_by_flag.items():
            require(value >= 1, f"--model.{flag} must be at least 1, got {value}")
        require(
            self.sampling in FRAME_SAMPLERS,
            f"--model.sampling must be one of {', '.join(FRAME_SAMPLERS)}, got {self.sampling!r}",
        )
        _ = self.frame_sampler  # Its constructor validates `frames` and `stride` for the mode.

    @cached_property
    def frame_sampler(self) -> FrameSampler:
        """The sampler that implements `sampling`."""
        return FRAME_SAMPLERS[self.sampling](
            frame_count=self.frames,
            stride=self.stride,
            max_clips=self.max_clips,
            training_frame_count=self.training_frame_count,
            clip_contains_phase=self.clip_contains_phase,
        )

    @property
    def uses_full_video(self) -> bool:
        """Whether the samples of the final evaluation contain every frame of a video."""
        return self.evaluate_full_video or self.frame_sampler.is_segmentation

    @property
    def combines_views(self) -> bool:
        """Whether one prediction combines several views. Segmentation treats each separately."""
        return len(self.views) > 1 and not self.frame_sampler.is_segmentation

    def is_labeled(self, study: Study) -> bool:
        """Return whether `study` has the labels that supervised training on it requires."""
        combine = any if self.partial_labels and self.labels else all
        return combine(map(study.has_label, self.labels))

    def is_valid_recording(self, recording: Recording) -> bool:
        """Return whether `recording` has a required view, pixel data and any required phases."""
        if self.frame_sampler.requires_phases and (recording.ed is None or recording.es is None):
            return False
        has_pixel_data = bool(recording.files or (self.accepts_mask_only and recording.masks))
        return recording.view in self.views and has_pixel_data

    def describe_protocol(self) -> str:
        """Return a phrase for reports that states the evaluated views, size and frames."""
        frame_description = self.frame_sampler.describe_protocol()
        if self.crop_size:
            frame_description += f", cut or padded to {self.crop_size} pixels first"
        return f"{' and '.join(self.views)} at {self.size} pixels; {frame_description}"
