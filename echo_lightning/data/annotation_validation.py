"""Validation of a recording's annotations against the size and frame count of its video."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from echo_lightning import media
from echo_lightning.cardiac.masks import ATRIUM, CAVITY
from echo_lightning.data.masks import MaskFile, Outline, load_mask_file
from echo_lightning.data.study import Recording
from echo_lightning.errors import UserError, require
from echo_lightning.phantom.surface import BONE

MAX_MASK_LABEL = ATRIUM


def find_annotation_problems(recording: Recording) -> Iterator[str]:
    """Yield a problem for each invalid frame index, mask, tracing or structure annotation.

    Args:
        recording: A recording whose header is set.
    """
    header = recording.header
    path = recording.source_paths[0]
    if recording.annotation_shape is not None and recording.annotation_shape != header.shape:
        height, width = recording.annotation_shape
        yield (
            f"{path} is {header.width}×{header.height}, but its labels are for {width}×{height}; "
            "use the original file"
        )
    for frame_index in recording.labeled_frames:
        if not 0 <= frame_index < header.frame_count:
            yield (
                f"{path}: frame {frame_index} is labelled, but its frames run from 0 to "
                f"{header.frame_count - 1}; correct the label"
            )
    if recording.structure_labels_path:
        try:
            _validate_structure_file(recording)
        except UserError as error:
            yield str(error)
    if recording.ed is not None and recording.ed == recording.es:
        yield f"{path}: ED and ES are the same frame ({recording.ed}); correct the label"
    for frame_index, mask in recording.masks.items():
        if isinstance(mask, MaskFile):
            try:
                _validate_mask_file(mask, recording, frame_index)
            except UserError as error:
                yield str(error)
        elif not _has_point_in_image(mask, header):
            yield (
                f"{path}: the tracing of frame {frame_index} lies outside the {header.width}×"
                f"{header.height} image; use the video's pixel coordinates"
            )


def _has_point_in_image(outline: Outline, header: media.Header) -> bool:
    is_in_range = (outline.points > -1) & (outline.points < (header.width, header.height))
    return bool(is_in_range.all(axis=1).any())


def _validate_structure_file(recording: Recording) -> None:
    """Raise `UserError` if the lung or bone annotation has the wrong size or an unknown label."""
    path = Path(str(recording.structure_labels_path))
    video_header = recording.header
    label_header = media.read_header(path)
    require(
        (label_header.frame_count, label_header.shape)
        == (video_header.frame_count, video_header.shape),
        f"{path} must be the size of its video: {video_header.frame_count} frames of "
        f"{video_header.width}×{video_header.height}, blank where they are not annotated; got "
        f"{label_header.frame_count} frames of {label_header.width}×{label_header.height}",
    )
    max_label = max(
        (int(labels.max()) for labels in recording.read_structure_labels().values()), default=0
    )
    require(
        max_label <= BONE,
        f"{path} must hold 1 for pleura, 2 for A-lines, 3 for B-lines, 4 for bone and 0 "
        f"elsewhere, got {max_label}",
    )


def _validate_mask_file(mask: MaskFile, recording: Recording, frame_index: int) -> None:
    """Raise `UserError` if the mask of a frame has the wrong frame count, size or labels."""
    frame_count = load_mask_file(mask.path, recording.get_image_path(frame_index)).frame_count
    require(
        mask.expected_frame_count in (None, frame_count),
        f"{mask.path} holds {frame_count} masks, but its cycle has {mask.expected_frame_count} "
        "frames, counting the first and the last; correct the cycle or the masks",
    )
    if mask.is_stretched:
        return  # any size is valid, and the model flags an empty mask
    require(
        mask.index < frame_count,
        f"{mask.path} has {frame_count} frames, but the mask of frame {mask.index} is needed",
    )
    labels = recording.read_mask(frame_index)
    header = recording.header
    require(
        labels.shape == header.shape,
        f"{mask.path}: the mask's size ({labels.shape[1]}×{labels.shape[0]}) is not its image's "
        f"({header.width}×{header.height}), and no header geometry aligns them; save the mask at "
        "the image's size",
    )
    location = f"{mask.path}, frame {mask.index}" if frame_count > 1 else mask.path
    require(
        mask.label or (labels.max() <= MAX_MASK_LABEL and np.any(labels == CAVITY)),
        f"{location}: a mask must hold a cavity ({CAVITY}), and no label above {MAX_MASK_LABEL}; "
        "for a binary mask of 0 and 255, name its structure in the manifest's mask_of column",
    )
