"""Figures for reviewing an EF: outlines, discs and the area curve."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from echo_lightning.cardiac.ejection import SHORT_AXIS_VIEW, EjectionResult
from echo_lightning.cardiac.masks import MeasurementError
from echo_lightning.data.study import CAVITY, PHASES
from echo_lightning.evaluation.pictures import (
    ACCENT_COLOR,
    MODEL_COLOR,
    TEXT_COLOR,
    Picture,
    create_chart,
    create_image_grid,
)
from echo_lightning.training.ventricle.inference import VentricleInference

TARGET_COLOR = "#35e0f0"
PREDICTION_COLOR = "#ffd23f"
OTHER_STRUCTURE_COLOR = "#ff8c42"
Panel = tuple[VentricleInference, int, str]  # a frame, and its phase
DrawFunction = Callable[[Axes, Any, int], None]  # receives the axes, the inference and the frame


def create_pictures(
    inferences: Sequence[VentricleInference], result: EjectionResult
) -> list[Picture]:
    """Plot the masks of one study, whose EF measurement is `result`."""
    beat_panels = _list_beat_panels(inferences)

    caption = "Yellow is the model's cavity."
    if len(inferences[0].class_indices) > 1:
        caption += " Its other structures are orange."
    if any(inference.recording.masks for inference in inferences):
        caption += " Cyan is the tracing."
    figures = [plot_panels("Outlines", caption, select_panels(inferences), _draw_structures)]
    if beat_panels:
        caption = (
            f"The long axis and the 20 discs across it, at the first beat's end-diastole (ED) and "
            f"end-systole (ES). The method is {result.method}."
        )
        figures.append(plot_panels("Discs", caption, beat_panels, _draw_discs))
    if any(len(inference.frames) > 2 for inference in inferences):
        figures.append(_plot_area_curves(inferences, result))
    return figures


def select_panels(inferences: Sequence[VentricleInference]) -> list[Panel]:
    """Select up to two annotated frames of each view, or else its first beat or first frame."""
    annotated_panels = [
        (inference, frame, inference.recording.get_phase(frame))
        for inference in inferences
        for frame in sorted(inference.recording.masks, key=inference.recording.get_phase)[:2]
    ]
    first_frames = [(inference, 0, "") for inference in inferences]
    return annotated_panels or _list_beat_panels(inferences) or first_frames


def plot_panels(title: str, caption: str, panels: Sequence[Panel], draw: DrawFunction) -> Picture:
    """Show the frame of each panel, masked to its sector, with the overlay that `draw` adds."""
    figure, grid = create_image_grid(len(panels))
    for axes, (inference, frame, phase) in zip(grid, panels, strict=True):
        recording = inference.recording
        pixel_width, pixel_height = recording.header.pixel_size
        axes.imshow(
            recording.read_for_display([frame])[0],
            cmap="gray",
            vmin=0,
            aspect=pixel_height / pixel_width,
        )
        axes.autoscale(False)
        draw(axes, inference, frame)
        name = f"{recording.view} frame {recording.first_frame + frame}"
        if phase:
            name += f" ({phase})"
        axes.set_title(name, fontsize=9, color=TEXT_COLOR)
    return Picture(title, caption, figure, wide=len(panels) > 2)


def draw_tracing(axes: Axes, inference: VentricleInference, frame: int) -> None:
    """Draw the outline of the annotated cavity, if `frame` has one."""
    if frame in inference.recording.masks:
        _draw_outline(axes, inference.recording.read_mask(frame) == CAVITY, TARGET_COLOR)


def _list_beat_panels(inferences: Sequence[VentricleInference]) -> list[Panel]:
    """List the ED and ES frames of each view's first beat."""
    return [
        (inference, frame, phase)
        for inference in inferences
        for beat in inference.beats[0][:1]
        for frame, phase in zip(beat, PHASES, strict=True)
    ]


def _draw_structures(axes: Axes, inference: VentricleInference, frame: int) -> None:
    """Draw the annotated and the predicted outline of every structure that the model predicts."""
    label_map = inference.predict_label_map(frame)
    if frame in inference.recording.masks:
        target = inference.recording.read_mask(frame)
        for label in inference.class_indices:
            _draw_outline(axes, target == label, TARGET_COLOR)
    for label in reversed(inference.class_indices):
        color = PREDICTION_COLOR if label == CAVITY else OTHER_STRUCTURE_COLOR
        _draw_outline(axes, label_map == label, color)


def _draw_discs(axes: Axes, inference: VentricleInference, frame: int) -> None:
    """Draw the cavity's outline, long axis and disc diameters at one phase of the first beat."""
    _draw_outline(axes, inference.predict_mask(frame), PREDICTION_COLOR)
    if inference.recording.view == SHORT_AXIS_VIEW:
        return
    beat = inference.beats[0][0]
    with suppress(MeasurementError):  # the outline shows the cause
        cavity = inference.create_view([beat]).get_cavities(beat)[beat.index(frame)]
        for endpoints in (*cavity.compute_chords(), np.array([cavity.base, cavity.apex])):
            axes.plot(*(endpoints / cavity.spacing).T, color=PREDICTION_COLOR, linewidth=0.6)


def _draw_outline(axes: Axes, mask: np.ndarray, color: str) -> None:
    if mask.any() and not mask.all():
        axes.contour(mask, [0.5], colors=color, linewidths=1)


def _plot_area_curves(inferences: Sequence[VentricleInference], result: EjectionResult) -> Picture:
    """Plot each view's cavity area over time, with the beats and the EF of each."""
    figure, axes = create_chart("Frame of the video", "Cavity (% of the frame)", height=2.8)
    for inference, color in zip(
        inferences, (MODEL_COLOR, ACCENT_COLOR, TEXT_COLOR) * len(inferences), strict=False
    ):
        area_percent = 100 * inference.areas / inference.frames[0].size
        axes.plot(area_percent, color=color, label=inference.recording.view)
        for index, (ed, es) in enumerate(inference.beats[0]):
            axes.plot(ed, area_percent[ed], "^", es, area_percent[es], "v", color=color)
            if inference is inferences[0] and index in result.beats:
                text = f"EF {result.beats[index].ef:.0f}%"
                position = (ed, area_percent[ed])
                axes.annotate(
                    text, position, (0, 7), textcoords="offset points", ha="center", size=9
                )
    axes.margins(y=0.2)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(frameon=False, fontsize=9, loc="outside right upper")
    caption = "The cavity's area in each frame, with each beat's ED (▲), ES (▼) and EF."
    return Picture("Beats", caption, figure)
