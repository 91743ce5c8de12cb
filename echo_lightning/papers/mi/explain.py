"""Figures for reviewing a diagnosis: the wall segments and their motion over the beat."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from echo_lightning.cardiac.motion import Motion, Normalization
from echo_lightning.cardiac.wall import SEGMENT_NAMES, SEGMENTS
from echo_lightning.evaluation.pictures import (
    TEXT_COLOR,
    Picture,
    apply_axes_style,
    create_chart,
    create_image_grid,
)
from echo_lightning.papers.mi.inference import GRID, WallMotionInference

# The paper's cyan, red, green, yellow, blue and magenta, darkened for contrast on white.
SEGMENT_COLORS = dict(
    zip(SEGMENTS, ("#00b8d9", "#e5322d", "#2db84d", "#f0c000", "#2f6df6", "#d92bd0"), strict=True)
)
IMAGE_EXTENT = (-0.5, GRID[1] - 0.5, GRID[0] - 0.5, -0.5)
DISPLACEMENT_UNITS = {
    "echo": "fraction of the video's maximum",
    "length": "fraction of the boundary length",
    "none": "pixels",
}
OVERLAY_ALPHA = 0.45
ZOOM_MARGIN = 30  # horizontal, in pixels of `GRID`; the vertical margin is a third of it
CURVE_POINT_COUNT = 30  # per segment, for drawing its boundary
GRID_COLUMN_COUNT = 4
MAX_PLOTTED_FRAMES = 3 * GRID_COLUMN_COUNT


def create_pictures(
    inference: WallMotionInference, normalization: Normalization, thresholds: list[float] | None
) -> list[Picture]:
    """Plot the wall motion of one recording, or its masks if the measurement failed.

    Args:
        inference: The recording's wall masks and motion.
        normalization: The normalization of the displacement features.
        thresholds: Each segment's fitted hypokinesia threshold, or None if there are none.
    """
    motion, reason = inference.result
    if not motion:
        return [_plot_unmeasured_walls(inference, reason)] if inference.frames else []
    pictures = [
        _plot_segments(inference, motion),
        _plot_peak_displacement(inference, motion),
        _plot_segment_motion(motion, normalization, thresholds),
    ]
    if len(inference.beat) > 2:
        pictures.append(_plot_motion_curves(inference, motion))
    return pictures


def _draw_frame(axes: Axes, inference: WallMotionInference, frame: int) -> None:
    """Draw a frame at its physical aspect ratio, in the coordinates of `GRID`."""
    header = inference.recording.header
    pixel_width, pixel_height = header.pixel_size
    aspect = header.height * pixel_height / (header.width * pixel_width)
    image = inference.recording.read_for_display([frame])[0]
    axes.imshow(
        image, cmap="gray", vmin=0, vmax=max(image.max(), 1), extent=IMAGE_EXTENT, aspect=aspect
    )
    axes.autoscale(False)
    file_index = inference.recording.first_frame + frame
    axes.set_title(f"{inference.recording.view} frame {file_index}", fontsize=9, color=TEXT_COLOR)


def _zoom_to_wall(axes: Axes, motion: Motion) -> None:
    """Limit `axes` to the bounding box of the segments over the beat, plus a margin."""
    _, rows, columns = motion.segment_labels.nonzero()
    height, width = GRID
    x_margin = ZOOM_MARGIN
    y_margin = ZOOM_MARGIN // 3
    axes.set_xlim(max(columns.min() - x_margin, 0), min(columns.max() + x_margin, width - 1))
    axes.set_ylim(min(rows.max() + y_margin, height - 1), max(rows.min() - y_margin, 0))


def _plot_segments(inference: WallMotionInference, motion: Motion) -> Picture:
    """Overlay the segments on up to four frames: before, at and after the peak displacement."""
    peak_index = int(motion.boundary_displacement.mean(1).argmax())
    beat_indices = sorted({0, peak_index // 2, peak_index, (peak_index + len(inference.beat)) // 2})
    colors = [SEGMENT_COLORS.get(label, "none") for label in range(max(SEGMENTS) + 1)]
    palette = np.array([to_rgba(color, OVERLAY_ALPHA) for color in colors])
    figure, axes_grid = create_image_grid(len(beat_indices))
    for axes, beat_index in zip(axes_grid, beat_indices, strict=True):
        _draw_frame(axes, inference, inference.beat[beat_index])
        overlay = palette[motion.segment_labels[beat_index]]
        axes.imshow(overlay, extent=IMAGE_EXTENT, aspect=axes.get_aspect())
        axes.plot(*motion.walls[beat_index].boundary.T, color="white", linewidth=0.7)
        _zoom_to_wall(axes, motion)
    caption = (
        "The wall is divided into segments independently in each frame. The white line is the "
        "endocardial boundary. The apical cap is not colored, and is not used."
    )
    return Picture("Segments", caption, figure, wide=len(beat_indices) > 2)


def _plot_peak_displacement(inference: WallMotionInference, motion: Motion) -> Picture:
    """Draw each segment's boundary at its peak displacement, over the beat's first frame."""
    figure, axes = create_chart("", "")
    axes.set_axis_off()
    _draw_frame(axes, inference, inference.beat[0])
    axes.plot(*motion.walls[0].boundary.T, color="white", linewidth=1)
    start_points = motion.walls[0].sample_segment_points(inference.points, inference.ratios)
    peak_indices = motion.boundary_displacement.argmax(0)
    for index, color in enumerate(SEGMENT_COLORS.values()):
        peak_wall = motion.walls[peak_indices[index]]
        curve = peak_wall.sample_segment_points(CURVE_POINT_COUNT, inference.ratios)[index]
        axes.plot(*curve.T, color=color, linewidth=2.5)
        peak_points = peak_wall.sample_segment_points(inference.points, inference.ratios)
        lines = np.stack([start_points[index], peak_points[index]])
        axes.plot(lines[..., 0], lines[..., 1], color=color, linewidth=0.8)
    _zoom_to_wall(axes, motion)
    caption = (
        "The white line is the boundary at the start of the beat. Each segment is drawn at its "
        "peak displacement, with a line from the initial position of each measured point."
    )
    return Picture("Boundary at peak displacement", caption, figure)


def _plot_segment_motion(
    motion: Motion, normalization: Normalization, thresholds: list[float] | None
) -> Picture:
    """Plot each segment's peak boundary displacement as a bar, with its threshold as a marker."""
    figure, axes = create_chart(f"Peak displacement ({DISPLACEMENT_UNITS[normalization]})", "")
    names = [f"{segment} {SEGMENT_NAMES[segment]}" for segment in SEGMENTS]
    displacements = motion.features(normalization)[0]
    axes.barh(names, displacements, height=0.6, color=list(SEGMENT_COLORS.values()))
    axes.invert_yaxis()
    caption = "The peak displacement of each segment's boundary."
    if thresholds:
        markers = [threshold or np.nan for threshold in thresholds]  # 0 means no threshold
        axes.plot(markers, names, "|", color=TEXT_COLOR, markersize=24, markeredgewidth=2)
        caption += (
            " A segment is hypokinetic if its bar ends before the marker, a threshold fitted to "
            "the training studies."
        )
    return Picture("Displacement by segment", caption, figure)


def _plot_motion_curves(inference: WallMotionInference, motion: Motion) -> Picture:
    """Plot the three motion signals of each segment against the frame index."""
    figure = Figure(figsize=(10, 3), layout="constrained")
    signals = {
        "Boundary displacement (pixels)": motion.boundary_displacement,
        "Centroid displacement (pixels)": motion.centroid_displacement,
        "Overlap with the first frame (fraction)": motion.overlap_area / motion.overlap_area[0],
    }
    for axes, (title, signal) in zip(figure.subplots(1, 3), signals.items(), strict=True):
        apply_axes_style(axes, "Frame of the beat", title)
        for segment, curve in zip(SEGMENTS, signal.T, strict=True):
            axes.plot(
                inference.beat, curve, color=SEGMENT_COLORS[segment], label=SEGMENT_NAMES[segment]
            )
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.set_ylim(bottom=0)
    handles = figure.axes[0].lines
    figure.legend(handles=handles, frameon=False, fontsize=9, ncols=6, loc="outside upper center")
    caption = (
        "Relative to the first frame, in a 224-pixel image. An infarcted segment has low "
        "displacements and a high overlap. Each curve's extremum is one of the 18 features."
    )
    return Picture("Motion signals", caption, figure, wide=True)


def _plot_unmeasured_walls(inference: WallMotionInference, reason: str) -> Picture:
    """Outline the wall masks on evenly spaced frames, with the failure `reason` as the caption."""
    stride = math.ceil(len(inference.beat) / MAX_PLOTTED_FRAMES)
    frames = inference.beat[::stride]
    figure, axes_grid = create_image_grid(len(frames), GRID_COLUMN_COUNT)
    for axes, frame in zip(axes_grid, frames, strict=True):
        _draw_frame(axes, inference, frame)
        mask = inference.get_mask(frame)
        if mask.any():
            axes.contour(mask, [0.5], colors="#ffd23f", linewidths=1)
    caption = f"No motion was measured in these walls: {reason}"
    return Picture("Walls that could not be measured", caption, figure, wide=len(frames) > 2)
