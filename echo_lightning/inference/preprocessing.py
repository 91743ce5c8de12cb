"""Decode a user's recordings, crop them like the training files, and check their pixels."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from echo_lightning import media
from echo_lightning.data.batch import Batch, collate_samples
from echo_lightning.data.dataset import EvaluationDataset
from echo_lightning.data.frame_store import resize_for_model
from echo_lightning.data.image_statistics import ImageStatistics
from echo_lightning.data.sample_reader import SampleReader
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording, Study
from echo_lightning.errors import require
from echo_lightning.inference import motion, view_recognition
from echo_lightning.inference.clips import OTHER_VIEW, UNKNOWN_VIEW, Clip, Screen, get_clips
from echo_lightning.media import dicom, imaging_mode
from echo_lightning.media.header import COLOR_DOPPLER_MESSAGE, MULTIPLE_PANES_MESSAGE
from echo_lightning.media.orientation import Orientation
from echo_lightning.media.sector import Sector, sample_frame_indices, segment_tissue

CLIP_BATCH_SIZE = 4
MAX_DECODED_BYTES = 2**27  # figures of a larger recording read their frames from the file again


def read_header(clip: Clip) -> Clip:
    """Attach the header of its one file, or of its ED and ES stills together, if it has none."""
    if clip.header.frame_count:
        return clip
    require(not clip.files[0].is_dir(), "the directory cannot be read; check its permissions")
    headers = [media.read_header(path) for path in clip.files]
    require(len({header.shape for header in headers}) == 1, "its ED and ES stills differ in size")
    frame_count = sum(header.frame_count for header in headers)
    return clip.attach_header(replace(headers[0], frame_count=frame_count))


def inspect_clip(clip: Clip) -> Clip:
    """Return the clip with its header and screen, and recognized if it needs to be.

    Raises:
        UserError: If the clip is unreadable, or contains no ultrasound.
    """
    clip = read_header(clip)
    screen = _inspect_screen(clip)
    if clip.needs_recognition:
        view, confidence, flips, is_uncertain = view_recognition.recognize_view(
            screen.sector.crop_frames(screen.frames)
        )
        clip = replace(clip, needs_recognition=False, is_orientation_known=view != OTHER_VIEW)
        if clip.view == UNKNOWN_VIEW:
            clip = replace(clip, view=view, is_view_uncertain=is_uncertain)
        if clip.view == view:
            clip = replace(clip, view_confidence=confidence)
        if flips != Orientation():
            return inspect_clip(clip.apply_flips(flips))
    return replace(clip, screen=screen)


def load_study(
    study: Study, inputs: Inputs, statistics: ImageStatistics | None
) -> tuple[Study, list[str]]:
    """Decode the recordings of a study, and check their imaging mode and motion.

    Args:
        study: A study whose recordings are results of `inspect_clip`.
        inputs: The model's input specification.
        statistics: The statistics of the training images, which determine the crop. With None,
            frames are cropped to the sector.

    Returns:
        The study with its frames in memory, and warnings about its files.

    Raises:
        UserError: If a recording is unreadable, or is not a valid input of the model.
    """
    recordings = []
    warnings = []
    for clip in get_clips(study):
        assert clip.screen
        recording = _validate_frames(clip, inputs)
        recording, motion_warning = _decode_frames(
            recording, clip.screen.sector, inputs, statistics
        )
        recordings.append(recording)
        warnings += [*clip.screen.warnings, motion_warning]
        if (
            inputs.frame_sampler.selects_single_frame
            and recording.header.frame_count > 1
            and recording.ed is None
        ):
            warnings.append("its first frame was measured, which may not be end-diastole")
    if inputs.combines_views:
        warnings += [
            f"it lacks the {view} view" for view in inputs.views if not study.get_recordings(view)
        ]
    return replace(study, recordings=tuple(recordings)), list(filter(None, warnings))


def iter_batches(study: Study, inputs: Inputs) -> Iterator[Batch]:
    """Yield the evaluation samples of a result of `load_study`. The first batch has one sample."""
    reader = SampleReader([study], inputs, "pyav", cache_bytes=0, use_shared_memory=False)
    samples = EvaluationDataset([study], reader, inputs.uses_full_video)
    batch_size = 1 if inputs.uses_full_video else CLIP_BATCH_SIZE
    for start, stop in pairwise([0, *range(1, len(samples), batch_size), len(samples)]):
        yield collate_samples([samples[index] for index in range(start, stop)])


def _validate_frames(recording: Recording, inputs: Inputs) -> Recording:
    """Require the frames that the model needs, and return the recording.

    If the model requires ED and ES, a recording of two unlabeled frames is labeled in that order.
    """
    frame_count = recording.header.frame_count
    require(
        frame_count > 1 or not inputs.frame_sampler.requires_motion,
        "it is a still, and this model needs a video",
    )
    for frame in recording.labeled_frames:
        require(0 <= frame < frame_count, f"it has no frame {frame}; frame indices start at 0")
    if inputs.frame_sampler.requires_phases and frame_count == 2 and not recording.labeled_frames:
        recording = replace(recording, ed=0, es=1)
    require(
        inputs.is_valid_recording(recording),
        "this model takes the end-diastolic and end-systolic frames; set ed and es in a manifest",
    )
    return recording


def _inspect_screen(recording: Recording) -> Screen:
    """Find the sector in a sample of frames, and check the imaging mode."""
    header = recording.header
    frame_indices = sample_frame_indices(header.frame_count)
    frames = dict(recording.iter_uncropped_frames(frame_indices, color=True)).values()
    gray_frames = np.array([frame.gray for frame in frames])
    tissue = segment_tissue(gray_frames, header.region)
    sector = Sector.from_tissue_mask(tissue, gray_frames)
    require(sector, "no ultrasound was found in the image")
    assert sector

    warnings = [header.warning]
    rgb_frames = [frame.rgb for frame in frames if frame.rgb is not None]
    if rgb_frames and imaging_mode.has_doppler_color(rgb_frames, sector):
        warnings.append(COLOR_DOPPLER_MESSAGE)
    if imaging_mode.has_multiple_panes(tissue):
        warnings.append(MULTIPLE_PANES_MESSAGE)
    return Screen(gray_frames, sector, list(filter(None, warnings)))


def _decode_frames(
    recording: Recording, sector: Sector, inputs: Inputs, statistics: ImageStatistics | None
) -> tuple[Recording, str]:
    """Crop and resize each frame as it is decoded, so that memory use stays bounded.

    Returns:
        The recording with its frames, and a warning about its motion or an empty string.
    """
    frame_count = recording.header.frame_count
    crop: Sector | None = sector
    if statistics:
        crop = statistics.compute_crop(sector, dicom.can_read(recording.files[0]))
    recording = recording.crop_to_sector(crop)
    keeps_decoded_frames = frame_count * np.prod(recording.header.shape) <= MAX_DECODED_BYTES
    thumbnails = []
    resized_frames = []
    decoded_frames = []
    for _, screen in recording.iter_uncropped_frames(range(frame_count)):
        thumbnails.append(motion.create_thumbnail(screen.gray, sector))
        frame = crop.crop_frames(screen.gray[None])[0] if crop else screen.gray
        resized_frames.append(resize_for_model(frame, recording, inputs))
        if keeps_decoded_frames:
            decoded_frames.append(frame)

    pixels = motion.select_sector_pixels(np.array(thumbnails), sector)
    requires_motion = inputs.frame_sampler.requires_motion
    is_frozen = not np.ptp(pixels, axis=0).any()
    require(
        not (is_frozen and requires_motion), "the image is frozen, and this model needs a video"
    )
    warning = ""
    if frame_count > 1 and inputs.frames > 1:
        warning = motion.check_motion(pixels, recording.header.fps, requires_motion)
    recording = replace(
        recording,
        decoded_frames=np.array(decoded_frames) if keeps_decoded_frames else None,
        resized_frames=np.array(resized_frames),
    )
    return recording, warning
