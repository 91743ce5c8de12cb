"""Frame samplers: one class per sampling mode, which selects the frames of a recording."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from echo_lightning.data.study import PHASES, Recording
from echo_lightning.errors import require

Sampling = Literal["clips", "whole", "phases", "traced", "marked", "pairs"]
FrameIndices = NDArray[np.int64]


@dataclass(frozen=True)
class FrameSampler(ABC):
    """Base class of the strategies that select a clip from a recording.

    A clip is selected in two steps: `get_evaluation_start` or `sample_training_start` returns a
    start offset, and `select_frames` converts the offset to frame indices. The class variables
    declare what other code needs to know about a sampling mode.

    Attributes:
        frame_count: Maximum number of frames in a clip.
        stride: Distance between consecutive frames of a clip, in frames of the recording.
        max_clips: Maximum number of evaluation clips per recording.
        training_frame_count: Frames per training sample of `MaskFrameSampler`, if fewer than
            `frame_count`.
        clip_contains_phase: Whether a training clip must contain ED or ES, with equal probability.
    """

    frame_count: int
    stride: int = 1
    max_clips: int = 16
    training_frame_count: int | None = None
    clip_contains_phase: bool = False

    # The value of `Inputs.sampling` that selects this class.
    name: ClassVar[Sampling]
    # Whether `stride` may be greater than 1.
    supports_stride: ClassVar[bool] = False
    # Whether the motion within a clip depends on the frame rate of the recording.
    depends_on_frame_rate: ClassVar[bool] = False
    # Whether a recording must have both an ED and an ES label.
    requires_phases: ClassVar[bool] = False
    # Whether the model predicts a mask for each frame of each view independently.
    is_segmentation: ClassVar[bool] = False
    # Whether one frame represents the entire recording.
    selects_single_frame: ClassVar[bool] = False
    # Whether the training targets are in the pixel coordinates of the file: masks or calipers.
    trains_on_pixel_labels: ClassVar[bool] = False
    # Whether evaluation compares with masks, calipers or structure labels.
    evaluates_pixel_labels: ClassVar[bool] = False
    # Whether clips usually contain only labeled frames, which are then cached separately.
    selects_labeled_frames: ClassVar[bool] = False
    # Whether reading one clip decodes and caches all of `list_candidate_frames`.
    decodes_all_candidates: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require(
            self.supports_stride or self.stride == 1,
            f"--model.sampling {self.name} needs --model.stride 1, got {self.stride}",
        )

    @abstractmethod
    def select_frames(
        self, recording: Recording, start: int, training: bool = False
    ) -> FrameIndices:
        """Select the frames of one clip.

        Args:
            recording: The recording to select from.
            start: Offset from `get_evaluation_start` or `sample_training_start`.
            training: Whether the clip is for a training sample.

        Returns:
            (T,) frame indices. T is less than `frame_count` if the recording is too short.
        """

    @abstractmethod
    def describe_protocol(self) -> str:
        """Return a phrase for reports that states which frames are evaluated."""

    @property
    def window_length(self) -> int:
        """The number of frames of the recording that one clip spans."""
        return self.frame_count * self.stride

    @property
    def mask_count(self) -> int:
        """The number of masks per view in a sample."""
        return len(PHASES)

    @property
    def requires_motion(self) -> bool:
        """Whether a still image is an invalid input."""
        return self.frame_count > 1

    def get_padded_length(self, training: bool) -> int:
        """Return the length of the time axis of a training or an evaluation sample."""
        return self.frame_count

    def count_clips(self, recording: Recording) -> int:
        """Return the number of evaluation clips of `recording`."""
        return 1

    def get_evaluation_start(self, recording: Recording, clip_index: int) -> int:
        """Return the start offset of an evaluation clip.

        Clips are consecutive, and the last one ends with the recording. A larger `clip_index`
        repeats the last clip, so that views of different lengths can be evaluated together.
        """
        if clip_index >= self.count_clips(recording) - 1:
            return self._get_max_start(recording)
        return clip_index * self.window_length

    def sample_training_start(self, recording: Recording, rng: np.random.Generator) -> int:
        """Draw the start offset of a training clip uniformly from the valid offsets."""
        min_start = 0
        max_start = self._get_max_start(recording)
        if self.clip_contains_phase:
            phase_frame = (recording.ed, recording.es)[rng.integers(len(PHASES))]
            if phase_frame is not None:
                max_start = min(max_start, phase_frame)
                min_start = max(phase_frame - self.window_length + self.stride, 0)
                min_start = min(min_start, max_start)
        return int(rng.integers(min_start, max_start + 1))

    def list_candidate_frames(self, recording: Recording) -> FrameIndices:
        """Return the sorted indices of all frames that a clip may contain."""
        return np.arange(recording.header.frame_count)

    def list_fixed_frames(self, recording: Recording) -> FrameIndices:
        """Return the sorted indices of the few frames that most clips are limited to, if any."""
        return np.array(recording.labeled_frames if self.selects_labeled_frames else [], np.int64)

    def list_mask_frames(self, recording: Recording, indices: FrameIndices) -> list[int | None]:
        """Return the frame index of each mask in the sample of the clip `indices`.

        By default these are ED and ES, with None for a phase that is not labeled.
        """
        return [recording.ed, recording.es][: self.mask_count]

    def locate_frame(self, indices: FrameIndices, frame_index: int | None) -> int:
        """Return the position in the clip `indices` of the frame nearest to `frame_index`.

        The result is -1 if `frame_index` is None or outside the window of the clip.
        """
        if frame_index is None or not indices.min() <= frame_index < indices.max() + self.stride:
            return -1
        return int(np.abs(indices - frame_index).argmin())

    def _get_max_start(self, recording: Recording) -> int:
        """Return the start of the window that ends with `recording`, or 0 if it is too short."""
        return max(recording.header.frame_count - self.window_length, 0)

    def _select_window(self, recording: Recording, start: int) -> FrameIndices:
        """Return every `stride`-th frame index of the window that begins at `start`."""
        stop = min(start + self.window_length, recording.header.frame_count)
        return np.arange(start, stop, self.stride)


class ClipSampler(FrameSampler):
    """Selects every `stride`-th frame of a window: random in training, tiled in evaluation."""

    name = "clips"
    supports_stride = True
    depends_on_frame_rate = True

    def select_frames(
        self, recording: Recording, start: int, training: bool = False
    ) -> FrameIndices:
        return self._select_window(recording, start)

    def count_clips(self, recording: Recording) -> int:
        return min(math.ceil(recording.header.frame_count / self.window_length), self.max_clips)

    def describe_protocol(self) -> str:
        return (
            f"up to {self.max_clips} consecutive clips of {self.frame_count} frames at stride "
            f"{self.stride}, the last aligned to the video's end"
        )


class UniformFrameSampler(FrameSampler):
    """Selects evenly spaced frames from the first to the last. It ignores the start offset."""

    name = "whole"

    def select_frames(
        self, recording: Recording, start: int, training: bool = False
    ) -> FrameIndices:
        video_length = recording.header.frame_count
        positions = np.linspace(0, video_length - 1, min(video_length, self.frame_count))
        return positions.round().astype(np.int64)

    def list_fixed_frames(self, recording: Recording) -> FrameIndices:
        return self.select_frames(recording, 0)

    def describe_protocol(self) -> str:
        return f"up to {self.frame_count} frames spread over the whole video"


class PhaseFrameSampler(FrameSampler):
    """Selects the labeled ED frame, then the ES frame. It ignores the start offset."""

    name = "phases"
    requires_phases = True
    selects_labeled_frames = True

    def __post_init__(self) -> None:
        require(
            self.frame_count == len(PHASES),
            "--model.sampling phases selects the ED and ES frames: set --model.frames 2, got "
            f"{self.frame_count}",
        )
        super().__post_init__()

    def select_frames(
        self, recording: Recording, start: int, training: bool = False
    ) -> FrameIndices:
        return np.array([recording.ed, recording.es])

    def describe_protocol(self) -> str:
        return "the two frames labelled end-diastole and end-systole"


class MaskFrameSampler(FrameSampler):
    """Selects frames that have a mask, for segmentation models.

    A recording without masks provides any of its frames. The selection is evenly spaced among the
    eligible frames, and the start offset rotates it. Final evaluation uses the full video instead.
    """

    name = "traced"
    is_segmentation = True
    trains_on_pixel_labels = True
    evaluates_pixel_labels = True
    selects_labeled_frames = True

    @property
    def mask_count(self) -> int:
        return self.frame_count

    def select_frames(
        self, recording: Recording, start: int, training: bool = False
    ) -> FrameIndices:
        eligible_frames = np.array(sorted(recording.masks) or range(recording.header.frame_count))
        eligible_count = len(eligible_frames)
        max_count = self.frame_count
        if training and self.training_frame_count:
            max_count = self.training_frame_count
        selected_count = min(eligible_count, max_count)
        offsets = np.arange(selected_count) * eligible_count // selected_count
        return eligible_frames[np.sort((start + offsets) % eligible_count)]

    def sample_training_start(self, recording: Recording, rng: np.random.Generator) -> int:
        return int(rng.integers(len(recording.masks) or recording.header.frame_count))

    def list_mask_frames(self, recording: Recording, indices: FrameIndices) -> list[int | None]:
        return list(indices[: self.mask_count].tolist())

    def describe_protocol(self) -> str:
        return "every frame, one at a time"


class CaliperFrameSampler(FrameSampler):
    """Selects one frame that has calipers: a random one in training, preferably ED otherwise."""

    name = "marked"
    selects_single_frame = True
    trains_on_pixel_labels = True
    evaluates_pixel_labels = True
    selects_labeled_frames = True

    @property
    def mask_count(self) -> int:
        return 0

    def select_frames(
        self, recording: Recording, start: int, training: bool = False
    ) -> FrameIndices:
        return self._select_window(recording, start)

    def get_evaluation_start(self, recording: Recording, clip_index: int) -> int:
        if recording.calipers and recording.ed not in recording.calipers:
            return min(recording.calipers)
        return recording.ed or 0

    def sample_training_start(self, recording: Recording, rng: np.random.Generator) -> int:
        return int(rng.choice(list(recording.calipers) or [0]))

    def describe_protocol(self) -> str:
        return "one labelled frame, end-diastole if there is a choice"


class FramePairSampler(FrameSampler):
    """Selects every `stride`-th frame from frame 0; in training, two consecutive ones of these."""

    name = "pairs"
    supports_stride = True
    evaluates_pixel_labels = True
    # There are few candidates, and seeking to one of them decodes most of the video.
    decodes_all_candidates = True

    @property
    def mask_count(self) -> int:
        return 0

    @property
    def requires_motion(self) -> bool:
        return False

    def get_padded_length(self, training: bool) -> int:
        return 2 if training else self.frame_count

    def select_frames(
        self, recording: Recording, start: int, training: bool = False
    ) -> FrameIndices:
        offset = start // self.stride
        candidates = self.list_candidate_frames(recording)
        return candidates[offset : offset + self.get_padded_length(training)]

    def get_evaluation_start(self, recording: Recording, clip_index: int) -> int:
        return 0

    def sample_training_start(self, recording: Recording, rng: np.random.Generator) -> int:
        pair_count = max((recording.header.frame_count - 1) // self.stride, 1)
        return self.stride * int(rng.integers(pair_count))

    def list_candidate_frames(self, recording: Recording) -> FrameIndices:
        """Return every `stride`-th index, or the first and last if the video is too short."""
        video_length = recording.header.frame_count
        step = max(min(self.stride, video_length - 1), 1)
        return np.arange(0, video_length, step)

    def describe_protocol(self) -> str:
        return f"up to {self.frame_count} frames, {self.stride} apart, from the video's start"


FRAME_SAMPLERS: dict[Sampling, type[FrameSampler]] = {
    ClipSampler.name: ClipSampler,
    UniformFrameSampler.name: UniformFrameSampler,
    PhaseFrameSampler.name: PhaseFrameSampler,
    MaskFrameSampler.name: MaskFrameSampler,
    CaliperFrameSampler.name: CaliperFrameSampler,
    FramePairSampler.name: FramePairSampler,
}
