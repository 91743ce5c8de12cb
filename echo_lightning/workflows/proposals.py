"""Files for reviewing predicted masks: an overlay per recording, and a table row per study."""

import json
import math

import cv2
import numpy as np
from lightning.pytorch.utilities import rank_zero_only
from numpy.typing import NDArray

from echo_lightning.console import print_rank_zero, track_progress
from echo_lightning.data import pseudo_labels
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import STRUCTURES, Recording, Study
from echo_lightning.data.transforms import resize_frames, resize_masks
from echo_lightning.evaluation import prediction_rows
from echo_lightning.media import Frames, still
from echo_lightning.media.labels import read_labels
from echo_lightning.training.module import EchoModule
from echo_lightning.workflows.run_directory import RunDirectory

TILE_HEIGHT = 224  # pixels per frame of an overlay
MAX_TILE_COLUMNS = 6
OUTLINE_COLOR = (255, 210, 63)
TEXT_ORIGIN = (6, 18)  # (x, y) of the frame index on a tile


@rank_zero_only
def write_review_files(run: RunDirectory, model: EchoModule, data: EchoDataModule) -> None:
    """Write `overlays/`, the review table and its metadata for the unlabeled studies of `data`.

    `run` must already contain the predicted masks. An overlay shows every mask that is trained on
    if its study is accepted.
    """
    overlay_directory = run.path / "overlays"
    overlay_directory.mkdir()
    studies = data.unlabeled_studies
    for study in track_progress(studies, "Drawing overlays", len(studies)):
        for recording in study.recordings:
            masks = _read_predicted_masks(run, model, study, recording)
            if masks:
                path = overlay_directory / f"{pseudo_labels.get_file_stem(study, recording)}.png"
                path.write_bytes(still.encode_png(_draw_overlay(recording, masks)))

    review_path = run.path / pseudo_labels.REVIEW_TABLE_NAME
    review_table = model.task.aggregate_studies(model.predictions).assign(accept="")
    review_table = review_table.reindex(columns=["id", "patient", "accept", "reason"])
    prediction_rows.write_csv(review_table, review_path)
    structure = next(label for label in model.inputs.labels if label in STRUCTURES)
    review_metadata = {"structure": structure, "trained_on": model.metadata.trained_on}
    run.write_text(pseudo_labels.REVIEW_METADATA_NAME, json.dumps(review_metadata))
    print_rank_zero(
        f"Review {overlay_directory}, write yes in the accept column of {review_path.name} for "
        f"each correct study, and train with --data.accepted '[{review_path}]'"
    )


def _read_predicted_masks(
    run: RunDirectory, model: EchoModule, study: Study, recording: Recording
) -> dict[int, Frames]:
    """Return the (1, H, W) masks that `model` wrote for `recording`, by frame index."""
    masks = {}
    for frame_index in range(recording.header.frame_count):
        relative_path = pseudo_labels.get_relative_mask_path(study, recording, frame_index)
        if relative_path in model.files:
            mask = read_labels(run.path / relative_path, [0], recording.files[0])
            masks[frame_index] = recording.sector.crop_frames(mask) if recording.sector else mask
    return masks


def _draw_overlay(recording: Recording, masks: dict[int, Frames]) -> NDArray[np.uint8]:
    """Return an RGB grid of the frames in `masks`, each with its mask's contour and its index."""
    header = recording.header
    pixel_width, pixel_height = header.pixel_size
    tile_width = round(TILE_HEIGHT * header.width * pixel_width / (header.height * pixel_height))
    shape = (TILE_HEIGHT, tile_width)
    frames = resize_frames(recording.read_for_display(list(masks)), shape)
    column_count = min(MAX_TILE_COLUMNS, len(frames))
    row_count = math.ceil(len(frames) / column_count)
    tiles = np.zeros((row_count * column_count, *shape, 3), np.uint8)
    for tile, frame, (frame_index, mask) in zip(tiles, frames, masks.items(), strict=False):
        tile[:] = frame[..., None]
        resized_mask = resize_masks(mask, shape)[0]
        contours, _ = cv2.findContours(resized_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        cv2.drawContours(tile, contours, -1, OUTLINE_COLOR)
        font = cv2.FONT_HERSHEY_SIMPLEX
        cv2.putText(tile, str(frame_index), TEXT_ORIGIN, font, 0.5, OUTLINE_COLOR)
    return np.vstack([np.hstack(row) for row in tiles.reshape(row_count, column_count, *shape, 3)])
