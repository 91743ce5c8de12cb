"""Analyze one input: preprocess it, predict, and run the quality checks."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import torch

from echo_lightning.data import layout, synthetic
from echo_lightning.data.batch import Batch
from echo_lightning.data.display import mask_batch_for_display
from echo_lightning.data.study import Study
from echo_lightning.errors import UserError, require
from echo_lightning.evaluation import conformal, pictures
from echo_lightning.inference import cines, phase_detection, preprocessing
from echo_lightning.inference.clips import OTHER_VIEW, UNKNOWN_VIEW, AnalysisInput, Clip
from echo_lightning.inference.results import AnalysisResult
from echo_lightning.training import quality
from echo_lightning.training.module import EchoModule
from echo_lightning.training.ventricle.module import VentricleModule

SYNTHETIC_MODEL_WARNING = "synthetic model: it was trained on phantoms only"
OTHER_VIEW_REASON = "it is not an apical two- or four-chamber view"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AnalysisOptions:
    """The settings that apply to every input.

    Attributes:
        output_directory: The directory of the analysis.
        explain: Whether to draw figures and videos.
        mask_paths: The user's mask volumes, by clip id.
    """

    output_directory: Path
    explain: bool = True
    mask_paths: Mapping[str, Path] = field(default_factory=dict)


def analyze_input(
    model: EchoModule, item: AnalysisInput, options: AnalysisOptions
) -> AnalysisResult:
    """Apply a trained model in eval mode to one input.

    Returns:
        The result. Its status is `skipped` after any exception, `review` if a check gave a
        warning, and otherwise `ok`.
    """
    result = AnalysisResult(item.name, item.id, item.study_name, list(item.clips))
    try:
        clips = _inspect_clips(model, result, options.explain)
        require(not item.skip_reason, item.skip_reason)
        warnings = []
        for index, clip in enumerate(clips):
            if phase_detection.needs_phases(clip, model.inputs):
                clips[index], warning = phase_detection.label_phases(clip)
                warnings.append(warning)
        if len(clips) == 1:
            result.set_phase_frames(clips[0], clips[0].ed, clips[0].es)
        study, load_warnings = preprocessing.load_study(
            item.create_study(clips), model.inputs, model.metadata.appearance
        )
        warnings += [*load_warnings, *_predict_study(model, study, result, options)]
    except Exception as error:  # one file must not end the batch
        reason = _describe_error(error, item, options.mask_paths)
        skipped = AnalysisResult(
            item.name, item.id, item.study_name, result.clips, reasons=[reason]
        )
        for clip_id, record in result.records.items():
            if "thumbnail" in record:
                skipped.records[clip_id] = {"thumbnail": record["thumbnail"]}
        for clip in item.clips:
            if clip.id in options.mask_paths and clip.view != OTHER_VIEW:
                skipped.records[clip.id]["has_unused_masks"] = True
        return skipped

    for clip in clips:
        result.records[clip.id]["is_used"] = True
    if not model.predicts_masks and any(clip.is_view_uncertain for clip in clips):
        warnings.append("it may not be an apical view")
    result.reasons = list(dict.fromkeys(filter(None, warnings)))
    result.status = "review" if result.reasons else "ok"
    if model.metadata.synthetic:
        result.reasons.append(SYNTHETIC_MODEL_WARNING)
        if not all(map(synthetic.is_phantom_file, item.paths)):
            result.status = "review"
    return result


def _inspect_clips(model: EchoModule, result: AnalysisResult, explain: bool) -> list[Clip]:
    """Inspect the clips of `result` in place, and return those of the model's views, in order."""
    views = model.inputs.views
    for index, clip in enumerate(result.clips):
        if clip.view not in (*views, UNKNOWN_VIEW) and len(result.clips) > 1:
            continue  # the study's other files need not be readable
        result.clips[index] = preprocessing.read_header(clip)  # a skipped row shows it too
        clip = result.clips[index] = preprocessing.inspect_clip(result.clips[index])
        assert clip.screen
        # A still of another view may be a page of patient data that passes for a sector.
        if explain and (clip.screen.has_motion or clip.view in views):
            frame = clip.screen.sector.crop_frames(clip.screen.frames[:1])[0]
            thumbnail = cines.draw_still(frame, None, clip, cines.THUMBNAIL_SIZE)
            result.records[clip.id] = {"thumbnail": thumbnail}

    clips = [clip for view in views for clip in result.clips if clip.view == view]
    require(clips or len(result.clips) == 1, f"it has no {' or '.join(views)} video")
    if not clips:
        (clip,) = result.clips
        reason = f"its view is {clip.view}, and this model takes {' or '.join(views)}"
        mode_warnings = clip.screen.warnings if clip.screen else []
        raise UserError(
            "; ".join([*mode_warnings, OTHER_VIEW_REASON if clip.view == OTHER_VIEW else reason])
        )
    return clips


@torch.no_grad()
def _predict_study(
    model: EchoModule, study: Study, result: AnalysisResult, options: AnalysisOptions
) -> list[str]:
    """Fill in the outputs, files and figures of `result`, and return warnings about them."""
    batches = map(model.move_batch_to_device, preprocessing.iter_batches(study, model.inputs))
    first_batch = next(batches)  # the figures show its one sample
    tables = []
    warnings: list[str] = []
    for batch in chain([first_batch], batches):
        table = model.predict_dataframe(batch)
        signal_warnings = _check_quality_signals(model, batch, result)
        _reject_uncertain_view(model, batch, table, result, signal_warnings)
        if isinstance(model, VentricleModule):
            table = _measure_cines(model, batch, table, result, options)
        tables.append(table)
        for clip_id, clip_warnings in signal_warnings.items():
            if not result.records[clip_id].get("has_corrected_ef"):
                warnings += clip_warnings
        warnings += model.check_measurements(batch, table)

    table = pd.concat(tables)
    if isinstance(model, VentricleModule):  # about 100 mask metrics are empty without tracings
        table = table.loc[:, table.notna().any() | (table.columns == "ef")]
    videos, files = model.task.aggregate_videos(table)
    result.files |= files
    table = model.task.format_rows(model.task.aggregate_studies(videos))
    result.outputs = _select_outputs(conformal.add_interval_bounds(table)) | result.outputs
    if options.explain and not isinstance(model, VentricleModule):
        display_batch = mask_batch_for_display(first_batch)
        result.pictures = [pictures.as_seen(display_batch), *model.explain(display_batch)]
    return [*warnings, result.outputs.pop("reason", ""), *_compare_with_training(model, study)]


def _measure_cines(
    model: VentricleModule,
    batch: Batch,
    table: pd.DataFrame,
    result: AnalysisResult,
    options: AnalysisOptions,
) -> pd.DataFrame:
    """Add the outputs of each cine in `batch` to `result`, after the user's corrections.

    Returns:
        The prediction `table` of `batch`, measured again if a correction changed its EF.
    """
    study = batch["study"][0]
    inferences = model.get_inferences(batch)
    for inference in inferences:
        clip = cast(Clip, inference.recording)
        if path := options.mask_paths.get(clip.id):
            cines.apply_mask_file(inference, clip, path)
        if not inference.is_repeated:
            method = model.get_volume_method(study)
            cines.add_cine_outputs(
                result, inference, clip, method, options.output_directory, options.explain
            )
    if not any(inference.has_corrected_ef for inference in inferences):
        return table
    # The interval describes the model's errors, not an annotator's.
    row = model.create_prediction_row(study, inferences) | {conformal.MARGIN_COLUMN: np.nan}
    return table.assign(**{name: [value] for name, value in row.items()})


def _check_quality_signals(
    model: EchoModule, batch: Batch, result: AnalysisResult
) -> dict[str, list[str]]:
    """Record the instability of each clip in `batch`, and return its warnings by clip id."""
    warnings = {}
    for signals in model.measure_quality(batch):
        clip = cast(Clip, signals.recording)
        record = result.records[clip.id]
        if quality.INSTABILITY in signals.values:
            record["instability"] = signals.values[quality.INSTABILITY]
        limits = model.metadata.quality_limits.get(clip.view, {})
        warnings[clip.id] = list(quality.check_signals(signals, limits))
    return warnings


def _reject_uncertain_view(
    model: EchoModule,
    batch: Batch,
    table: pd.DataFrame,
    result: AnalysisResult,
    signal_warnings: Mapping[str, list[str]],
) -> None:
    """Relabel a single clip as `other`, and raise, if its view is uncertain and its masks fail."""
    clip, *other_clips = result.clips
    if other_clips or not (clip.is_view_uncertain and model.predicts_masks):
        return
    if any(signal_warnings.values()) or any(model.check_measurements(batch, table)):
        result.clips[0] = replace(clip, view=OTHER_VIEW, view_confidence=None)
        raise UserError(f"{OTHER_VIEW_REASON}: no plausible ventricle was found")


def _compare_with_training(model: EchoModule, study: Study) -> Iterator[str]:
    """Yield warnings about recordings whose layout or statistics differ from the training data."""
    metadata = model.metadata
    for recording in study.recordings:
        classifiers = metadata.layout_classifiers.get(recording.view, {})
        yield from layout.check_layout(recording, classifiers)
        if metadata.appearance:
            # The brightness pattern also varies by scanner vendor, so calibrated mask checks
            # replace it.
            has_mask_limits = model.predicts_masks and recording.view in metadata.quality_limits
            yield from metadata.appearance.check_recording(
                recording,
                check_timing=model.inputs.frame_sampler.depends_on_frame_rate,
                check_pattern=not has_mask_limits,
            )


def _select_outputs(table: pd.DataFrame) -> dict[str, Any]:
    """Return the first row, without columns that need labels and missing values other than EF's."""
    row = table.drop(columns=["id", "patient"]).to_dict("records")[0]
    return {
        name: value
        for name, value in row.items()
        if not name.endswith(("_true", "_baseline"))
        and (pd.notna(value) or name in ("ef", "ef_low", "ef_high"))
    }


def _describe_error(error: Exception, item: AnalysisInput, mask_paths: Mapping[str, Path]) -> str:
    """Return the `reason` for a skipped input, without absolute paths."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return "not enough memory; shorten the recording, or free memory and use --resume"
    if isinstance(error, OSError):
        return str(error.strerror)
    if not isinstance(error, UserError):
        logger.error("Unexpected error for %s", item.name, exc_info=error)
        return f"an unexpected {type(error).__name__} occurred; its traceback was printed"
    reason = str(error)
    for path in item.paths:  # the row's `file` column already has the names
        reason = reason.replace(f"{path}: ", f"{path.name}: " if len(item.paths) > 1 else "")
        reason = reason.replace(str(path), path.name)
    for path in (mask_paths[clip.id] for clip in item.clips if clip.id in mask_paths):
        reason = reason.replace(str(path), path.name)
    return reason
