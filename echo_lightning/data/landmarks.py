"""Preparation of caliper labels for landmark models."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from echo_lightning.cardiac import calipers
from echo_lightning.cardiac.masks import MeasurementError
from echo_lightning.console import track_progress
from echo_lightning.data.findings import Findings
from echo_lightning.data.study import CAVITY, WALL, Recording, Study

CalipersByFrame = dict[int, calipers.Calipers]  # each (3 calipers, 2 endpoints, x and y)

DERIVED_LANDMARKS_NOTE = (
    "Studies whose landmarks are derived from masks, a third of the way from the base; this is "
    "not the clinical measurement"
)


def prepare_calipers(studies: list[Study], findings: Findings) -> list[Study]:
    """Derive missing calipers from masks, and set endpoints outside the image to NaN.

    Args:
        studies: Studies with their headers read.
        findings: Receives notes on the derived and the out-of-bounds landmarks.

    Returns:
        The updated studies. A study with any calipers keeps only the recordings that have them.
    """
    completed_studies = []
    derived_ids = []
    out_of_bounds_ids = []  # one entry per landmark
    for study in track_progress(studies, "Preparing landmarks", len(studies)):
        recordings = []
        for recording in study.recordings:
            calipers_by_frame = dict(recording.calipers) or _derive_calipers(recording)
            if calipers_by_frame and not recording.calipers:
                derived_ids.append(study.id)
            masked_calipers, masked_count = _mask_out_of_bounds(
                calipers_by_frame, recording.header.shape
            )
            out_of_bounds_ids += [study.id] * masked_count
            recordings.append(replace(recording, calipers=masked_calipers))
        # A study's prediction is the mean over its recordings, so its label must cover them all.
        annotated_recordings = [recording for recording in recordings if recording.calipers]
        completed_studies.append(
            replace(study, recordings=tuple(annotated_recordings or recordings))
        )
    findings.add_note(list(dict.fromkeys(derived_ids)), DERIVED_LANDMARKS_NOTE)
    findings.add_note(out_of_bounds_ids, "Landmarks outside their image, masked")
    return completed_studies


def _derive_calipers(recording: Recording) -> CalipersByFrame:
    """Measure calipers on each mask that has cavity and wall; NaN if the mask is unmeasurable."""
    calipers_by_frame = {}
    for frame_index in recording.multiclass_mask_frames:
        labels = recording.read_mask(frame_index)
        calipers_by_frame[frame_index] = np.full((3, 2, 2), np.nan)
        with suppress(MeasurementError):
            calipers_by_frame[frame_index] = calipers.from_masks(
                labels == CAVITY, labels == WALL, recording.header.spacing
            )
    return calipers_by_frame


def _mask_out_of_bounds(
    calipers_by_frame: CalipersByFrame, image_shape: tuple[int, int]
) -> tuple[CalipersByFrame, int]:
    """Set endpoints outside an (H, W) image to NaN, and count the landmarks that this affects."""
    height, width = image_shape
    max_coordinates = np.array([width, height]) - 0.5  # pixel centers have integer coordinates
    masked_calipers = {}
    masked_count = 0
    for frame_index, endpoints in calipers_by_frame.items():
        is_outside = ((endpoints < -0.5) | (endpoints > max_coordinates)).any(axis=2)
        is_outside &= np.isfinite(endpoints).all(axis=2)
        # Adjacent calipers meet at one landmark, which counts once.
        masked_count += len(set(calipers.ENDPOINT_LANDMARKS[is_outside.ravel()]))
        masked_calipers[frame_index] = np.where(is_outside[..., None], np.nan, endpoints)
    return masked_calipers, masked_count
