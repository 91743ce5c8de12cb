"""Conversion of clips to samples, shared by training, evaluation and report figures."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple, Self, cast

import numpy as np

from echo_lightning.cardiac import calipers, contours
from echo_lightning.data.batch import RecordingList, Sample
from echo_lightning.data.cache import FrameCache
from echo_lightning.data.device_transforms import DeferredSample, compute_parameters
from echo_lightning.data.disk_cache import DiskCache
from echo_lightning.data.frame_samplers import FrameIndices
from echo_lightning.data.frame_store import FrameStore
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import PHASES, Recording, Study
from echo_lightning.data.transforms import (
    Augment,
    ClipTransform,
    get_crop_origin,
    resize_frames,
    resize_masks,
    resize_points,
)
from echo_lightning.media import Decoder

NO_AUGMENTATION = Augment()


class Clip(NamedTuple):
    """A recording and a start offset for the frame sampler; None selects the full video."""

    recording: Recording
    start: int | None


class SampleReader:
    """Loads, augments, resizes and pads the clips of a study.

    Args:
        studies: All studies that will be read. Earlier ones have priority in the cache.
        inputs: The input specification of the model.
        decoder: The library that decodes videos.
        cache_bytes: Maximum size of the memory cache.
        use_shared_memory: Whether DataLoader workers share the memory cache.
        disk_cache: The cache of the frames that are not in memory. By default nothing is written.

    Attributes:
        decode_frames: If False, no file is opened, and frames and masks have 0 × 0 pixels.
        defers_transforms: If True, each sample is a `DeferredSample`, whose frames are not yet
            augmented or enlarged.
    """

    def __init__(
        self,
        studies: Sequence[Study],
        inputs: Inputs,
        decoder: Decoder,
        cache_bytes: int,
        use_shared_memory: bool,
        disk_cache: DiskCache | None = None,
    ) -> None:
        self.inputs = inputs
        self.decode_frames = True
        self.defers_transforms = False
        recordings = [recording for study in studies for recording in study.recordings]
        self.store = FrameStore(
            recordings, inputs, decoder, cache_bytes, use_shared_memory, disk_cache
        )

    @property
    def cache(self) -> FrameCache:
        """The memory cache."""
        return self.store.memory_cache

    def copy_with_options(self, inputs: Inputs | None = None, decode_frames: bool = True) -> Self:
        """Return a reader with other options that shares the cache of this one.

        Args:
            inputs: Replaces `self.inputs`. It must have the same size and sampling mode.
            decode_frames: Whether the new reader loads pixels.
        """
        reader = copy(self)
        reader.inputs = inputs or self.inputs
        reader.decode_frames = decode_frames
        return reader

    def read_sample(
        self,
        study: Study,
        clips: Sequence[Clip | None],
        augment: Augment = NO_AUGMENTATION,
        seeds: Sequence[int] = (),
    ) -> Sample:
        """Build one sample.

        Args:
            study: The study that the clips belong to.
            clips: One clip per entry of the view axis; None for a missing view.
            augment: The augmentation of a training sample.
            seeds: One augmentation seed per clip for a training sample; empty for evaluation.

        Returns:
            The sample, with the shapes and units that `Batch` documents.
        """
        sampler = self.inputs.frame_sampler
        training = bool(seeds)
        sample = self._create_empty_sample(study, clips, training)
        for view_index, clip in enumerate(clips):
            if clip is None:
                continue
            recording = clip.recording
            if clip.start is None:
                indices = np.arange(recording.header.frame_count)
            else:
                indices = sampler.select_frames(recording, clip.start, training)
            sample["index"][view_index, : len(indices)] = indices
            sample["valid"][view_index, : len(indices)] = True
            sample["phases"][view_index] = [
                sampler.locate_frame(indices, phase_frame)
                for phase_frame in (recording.ed, recording.es)
            ]
            if self.decode_frames:
                seed = seeds[view_index] if training else None
                self._fill_view(sample, view_index, recording, indices, augment, seed)
        return sample

    def _create_empty_sample(
        self, study: Study, clips: Sequence[Clip | None], training: bool
    ) -> Sample:
        """Return a sample for `clips` in which every per-view array holds its padding value."""
        view_count = len(clips)
        image_size = self.inputs.size if self.decode_frames else 0
        frame_size = self.store.max_size if self.defers_transforms else image_size
        full_video_lengths = [
            clip.recording.header.frame_count for clip in clips if clip and clip.start is None
        ]
        if full_video_lengths:
            frame_count = max(full_video_lengths)
            mask_count = 0  # Full videos are evaluated against the original mask files.
        else:
            frame_count = self.inputs.frame_sampler.get_padded_length(training)
            mask_count = self.inputs.frame_sampler.mask_count
        landmark_count = len(calipers.LANDMARK_NAMES)
        sample: Sample = {
            "study": study,
            "whole": bool(full_video_lengths),
            "recordings": RecordingList(clip.recording if clip else None for clip in clips),
            "frames": np.zeros((view_count, frame_count, frame_size, frame_size), np.uint8),
            "index": np.full((view_count, frame_count), -1),
            "phases": np.full((view_count, len(PHASES)), -1),
            "masks": np.zeros((view_count, mask_count, image_size, image_size), np.uint8),
            "traced": np.zeros((view_count, mask_count), bool),
            "placement": np.zeros((view_count, 2, 3), np.float32),
            "landmarks": np.full((view_count, landmark_count, 2), np.nan, np.float32),
            "absent": np.zeros((view_count, landmark_count), bool),
            "ef": np.float32(np.nan if study.ef is None else study.ef),
            "valid": np.zeros((view_count, frame_count), bool),
        }
        if self.defers_transforms:
            cast(DeferredSample, sample)["frame_parameters"] = [{} for _ in clips]
        return sample

    def _fill_view(
        self,
        sample: Sample,
        view_index: int,
        recording: Recording,
        indices: FrameIndices,
        augment: Augment,
        seed: int | None,
    ) -> None:
        """Write the frames, masks, affine transform and landmarks of one view into `sample`.

        `indices` are the frames of the clip. They are augmented unless `seed` is None.
        """
        mask_frames = []
        if not sample["whole"]:
            mask_frames = self.inputs.frame_sampler.list_mask_frames(recording, indices)
        frames = self.store.load_frames(recording, indices)
        masks = self.store.load_masks(recording, mask_frames)

        # Three corners undergo the same transforms as the pixels, and so determine the affine map.
        header = recording.header
        corners = np.array([[0, 0], [header.width, 0], [0, header.height]], float)
        crop_shape = (
            (self.inputs.crop_size, self.inputs.crop_size)
            if self.inputs.crop_size
            else header.shape
        )
        points = corners - get_crop_origin(header.shape, crop_shape)
        points = resize_points(points, crop_shape, frames.shape[1:])
        transform = ClipTransform()
        if seed is not None:
            transform = augment.sample_transform(frames.shape[1:], seed)
        if self.defers_transforms and not transform.scanner_rng:  # which needs OpenCV
            _, masks, points = transform(frames[:0], masks, points)
        else:
            frames, masks, points = transform(frames, masks, points)
            transform = ClipTransform()
        output_shape = (self.inputs.size, self.inputs.size)
        points = resize_points(points, frames.shape[1:], output_shape)
        affine = contours.compute_affine(corners, points)

        if self.defers_transforms:
            cast(DeferredSample, sample)["frame_parameters"][view_index] = compute_parameters(
                transform, frames.shape[1], self.store.max_size, self.inputs.size
            )
        else:
            frames = resize_frames(frames, output_shape)
        frame_count, height, width = frames.shape
        has_mask = [frame_index in recording.masks for frame_index in mask_frames]
        sample["frames"][view_index, :frame_count, :height, :width] = frames
        sample["masks"][view_index, : len(masks)] = resize_masks(masks, output_shape)
        sample["traced"][view_index, : len(masks)] = has_mask
        sample["placement"][view_index] = affine
        endpoints = recording.calipers.get(int(indices[0]))
        if endpoints is not None:
            sample["landmarks"][view_index] = contours.apply_affine(
                calipers.to_landmarks(endpoints), affine
            )
            sample["absent"][view_index] = calipers.find_absent_landmarks(endpoints)
