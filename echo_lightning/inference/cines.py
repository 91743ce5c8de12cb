"""The outputs of a cine whose ventricle a model segments: curves, masks, figures and a video."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from echo_lightning.cardiac.cine import CineMeasurement, measure_cine
from echo_lightning.cardiac.volumes import VolumeMethod
from echo_lightning.data.study import PHASES
from echo_lightning.evaluation import pictures
from echo_lightning.evaluation.reporting import contour_video, curve_chart
from echo_lightning.evaluation.structures import LabelMap
from echo_lightning.inference import mask_files
from echo_lightning.inference.clips import Clip
from echo_lightning.inference.results import AnalysisResult, CineFigures, ClipRecord
from echo_lightning.media import Frames
from echo_lightning.training.ventricle.inference import VentricleInference

VIDEO_DIRECTORY_NAME = "videos"
STILL_SIZE = 400  # pixels along the longer edge
THUMBNAIL_SIZE = 168
MIN_CURVE_FRAME_COUNT = 3
MAX_EXPORTED_PIXELS = 2**30  # the frames, label maps and volumes are all held in memory


def apply_mask_file(inference: VentricleInference, clip: Clip, path: Path) -> None:
    """Make `inference` measure the mask volume at `path`, unless it equals the prediction."""
    label_maps = mask_files.read_corrections(path, clip)
    predicted = inference.predict_label_maps()
    # A mask volume lacks the parts of a prediction that lie outside the file's frame.
    is_stored = np.ones(clip.header.shape, np.uint8)
    if clip.sector:
        is_stored = clip.sector.crop_to_box(np.ones_like(clip.sector.mask)[None])[0]
    if label_maps.keys() != {frame for frame, labels in predicted.items() if labels.any()} or any(
        not np.array_equal(labels, predicted[frame] * is_stored)
        for frame, labels in label_maps.items()
    ):
        inference.apply_corrections(label_maps)


def add_cine_outputs(
    result: AnalysisResult,
    inference: VentricleInference,
    clip: Clip,
    method: VolumeMethod,
    output_directory: Path,
    explain: bool,
) -> None:
    """Measure a cine, write its mask and image volumes, and add the rest to `result`.

    Args:
        result: Receives the clip's record, figures and video, and its columns if it is the only
            clip.
        inference: The segmentation of `clip`.
        clip: The cropped clip.
        method: The volume formula of its study.
        output_directory: The directory of the analysis.
        explain: Whether to draw the figures and the video.
    """
    screen_size = clip.sector.mask.size if clip.sector else np.prod(clip.header.shape)
    is_exported = clip.header.frame_count * screen_size <= MAX_EXPORTED_PIXELS
    with ThreadPoolExecutor(1) as executor:  # compression releases the GIL
        writes = []
        if is_exported:
            directory = output_directory / mask_files.MASK_DIRECTORY_NAME
            directory.mkdir(parents=True, exist_ok=True)
            frames = clip.read_for_display(range(clip.header.frame_count))
            writes.append(executor.submit(mask_files.write_image_volume, directory, clip, frames))
            label_maps = inference.predict_label_maps()
            arguments = (directory, clip, label_maps, inference.class_indices)
            writes.append(executor.submit(mask_files.write_mask_volume, *arguments))
        else:
            indices = [frame for beat in inference.beats[0] for frame in beat] or [0]
            label_maps = {frame: inference.predict_label_map(frame) for frame in indices}
        cine = measure_cine(inference.create_view(), label_maps, clip.display_mask, clip.header.fps)
        if explain:
            _add_figures(result, clip, cine, label_maps, frames if is_exported else None)
        for write in writes:
            write.result()

    is_corrected = bool(inference.corrections)
    result.records[clip.id] |= ClipRecord(
        measurement=cine.to_dict(),
        volume_method=method,
        is_corrected=is_corrected,
        has_corrected_ef=inference.has_corrected_ef,
    )
    result.outputs["corrected"] = result.outputs.get("corrected") or is_corrected
    if result.id != clip.id:  # a manifest's study
        result.outputs["clip_ids"] = f"{result.outputs.get('clip_ids', '')} {clip.id}".strip()
    if len(result.clips) == 1:
        result.outputs |= {"strain": cine.strain, "heart_rate": cine.heart_rate}
        if cine.beats:
            result.set_phase_frames(clip, *cine.beats[0])


def draw_still(frame: LabelMap, label_map: LabelMap | None, clip: Clip, size: int) -> str:
    """Return the data URI of an (H, W) frame that is masked to its sector, with its contours."""
    return pictures.encode_image(contour_video.draw_contours(frame, label_map, clip.header, size))


def _add_figures(
    result: AnalysisResult,
    clip: Clip,
    cine: CineMeasurement,
    label_maps: Mapping[int, LabelMap],
    frames: Frames | None,
) -> None:
    """Add the contours of the first beat, and with `frames`, the curves and the video."""
    phases = zip(cine.beats[0], PHASES, strict=True) if cine.beats else [(0, "No beat")]
    stills: dict[str, str] = {}
    for frame, phase in phases:
        arguments = (clip.read_for_display([frame])[0], label_maps[frame], clip)
        if not stills:
            result.records[clip.id]["thumbnail"] = draw_still(*arguments, THUMBNAIL_SIZE)
        stills[f"{phase}, frame {clip.get_file_index(frame)}"] = draw_still(*arguments, STILL_SIZE)
    figures = CineFigures(clip.view, stills, {})
    result.cine_figures.append(figures)
    volumes = cine.volume_curve
    if frames is None or np.isfinite(volumes).sum() < MIN_CURVE_FRAME_COUNT:
        return
    volume_title = "Single-plane volume (mL)"
    if not cine.is_calibrated:
        volume_title = "Volume (% of maximum)"
        volumes = 100 * volumes / np.nanmax(volumes)
    for title, curve in ((volume_title, volumes), ("Longitudinal strain (%)", cine.strain_curve)):
        if np.isfinite(curve).sum() >= MIN_CURVE_FRAME_COUNT:
            figures.charts[title] = curve_chart.render_curve(curve, cine.beats, clip.first_frame)
    figures.video_path = f"{VIDEO_DIRECTORY_NAME}/{clip.id}.mp4"
    result.files[figures.video_path] = contour_video.encode_contour_video(
        frames, label_maps, volumes, volume_title, cine.beats, clip.header
    )
