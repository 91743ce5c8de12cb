"""Cropping of a dataset's recordings from the full scanner screen to the sector."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from echo_lightning.console import track_progress
from echo_lightning.data.cache_keys import get_measurement
from echo_lightning.data.disk_cache import DiskCache
from echo_lightning.data.findings import Findings
from echo_lightning.data.image_statistics import ImageStatistics
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording, Study
from echo_lightning.errors import UserError
from echo_lightning.media import dicom
from echo_lightning.media.sector import Sector, sample_frame_indices

THREAD_COUNT = 4


def should_crop_to_sectors(
    studies: list[Study], inputs: Inputs, image_statistics: ImageStatistics | None
) -> bool:
    """Return whether the dataset's recordings should go through `crop_to_sectors`.

    A new model trains either on sectors or on full screens, never on a mix. Spatial annotations
    refer to the full screen, so they disable cropping for the entire dataset. A fine-tuned
    segmentation model keeps the framing of its starting checkpoint instead.

    Args:
        studies: The studies of every split.
        inputs: The model's input specification.
        image_statistics: A trained model's image statistics, or None for a new model.
    """
    if image_statistics and image_statistics.is_inherited:
        return True
    dicom_recordings = [
        recording for study in studies for recording in study.recordings if _is_dicom(recording)
    ]
    if not dicom_recordings:
        return False
    if image_statistics:
        return True
    samples_annotated_frames = inputs.frame_sampler.trains_on_pixel_labels
    return not (samples_annotated_frames or any(map(_has_spatial_annotations, dicom_recordings)))


def crop_to_sectors(
    studies: list[Study],
    image_statistics: ImageStatistics | None,
    findings: Findings,
    keep_annotations: bool = False,
    disk_cache: DiskCache | None = None,
) -> list[Study]:
    """Detect the sector of each DICOM recording in parallel, and set the recording's crop.

    Args:
        studies: Studies with their headers read.
        image_statistics: A trained model's image statistics, whose framing is reproduced. With
            None, each recording is cropped to the bounding box of its sector. If they are
            inherited, recordings of every format are cropped, and keep their masks.
        findings: Receives a problem for each file that is unreadable or has no sector.
        keep_annotations: Leave recordings with masks, calipers or structures uncropped, so that
            these can be evaluated. Otherwise such annotations are removed.
        disk_cache: Stores the detected sectors for later runs.

    Returns:
        The studies in their original order.
    """

    def crop_recording(recording: Recording) -> Recording:
        if image_statistics and image_statistics.is_inherited and recording.files:
            masks = recording.masks
        elif _is_dicom(recording) and not (
            keep_annotations and _has_spatial_annotations(recording)
        ):
            masks = {}
        else:
            return recording
        recording = replace(recording, masks=masks, calipers={}, structure_labels_path=None)
        try:
            return recording.crop_to_sector(_compute_crop(recording, image_statistics, disk_cache))
        except UserError as error:
            findings.problems.append(str(error))
            return recording

    def crop_study(study: Study) -> Study:
        return replace(study, recordings=tuple(map(crop_recording, study.recordings)))

    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        return list(
            track_progress(executor.map(crop_study, studies), "Finding sectors", len(studies))
        )


def _compute_crop(
    recording: Recording, image_statistics: ImageStatistics | None, disk_cache: DiskCache | None
) -> Sector | None:
    """Return a recording's crop, or None if it needs none. Raise if it has no sector."""
    sector = Sector.from_vector(get_measurement(disk_cache, recording, _detect_sector))
    if image_statistics is None:
        return sector
    return image_statistics.compute_crop(sector, _is_dicom(recording))


def _detect_sector(recording: Recording) -> np.ndarray:
    """Return the `Sector.to_vector` of a recording's sector, or raise if it has none."""
    frames = recording.read_frames(sample_frame_indices(recording.header.frame_count))
    sector = Sector.from_frames(frames, recording.header.region)
    if sector is None:
        raise UserError(f"{recording.files[0]}: no ultrasound was found in the image; remove it")
    return sector.to_vector()


def _is_dicom(recording: Recording) -> bool:
    if not recording.files:
        return False
    path = recording.files[0]
    return path.is_file() and dicom.can_read(path)


def _has_spatial_annotations(recording: Recording) -> bool:
    """Return whether it has labels in pixel coordinates, which cropping would invalidate."""
    return bool(recording.masks or recording.calipers or recording.structure_labels_path)
