"""Figures that explain an EchoGNN prediction: its edge weights and its frame scores."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from echo_lightning.data.study import PHASES, Recording
from echo_lightning.evaluation.pictures import (
    ACCENT_COLOR,
    MODEL_COLOR,
    TEXT_COLOR,
    Picture,
    apply_axes_style,
    create_chart,
    create_image_grid,
)
from echo_lightning.papers.echognn.phases import FrameIndices, VideoScores

PHASE_COLORS = (MODEL_COLOR, ACCENT_COLOR)  # for ED and ES
PHASE_MARKERS = ("^", "v")
MAX_TICK_COUNT = 8
FRAMES_PER_ROW = 6


def plot_edge_weights(
    adjacency: np.ndarray, frame_indices: FrameIndices, views: Sequence[str]
) -> Picture:
    """Plot one clip's adjacency matrix, without its diagonal and its padded frames.

    Args:
        adjacency: (K·T, K·T) edge weights in [0, 1].
        frame_indices: (K, T) indices in the videos; -1 where padded.
        views: The names of the K views.
    """
    figure, axes = create_chart("Frame j", "Frame i", height=4)
    valid_nodes = np.flatnonzero(frame_indices >= 0)
    node_names = [
        f"{view} {index}" if len(views) > 1 else str(index)
        for view, view_indices in zip(views, frame_indices, strict=True)
        for index in view_indices
    ]
    weights = np.where(np.eye(len(adjacency)), np.nan, adjacency)[np.ix_(valid_nodes, valid_nodes)]
    figure.colorbar(axes.imshow(weights, cmap="viridis", vmin=0, vmax=1), shrink=0.85)
    ticks = np.arange(0, len(valid_nodes), math.ceil(len(valid_nodes) / MAX_TICK_COUNT))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ticks, [node_names[node] for node in valid_nodes[ticks]])
    caption = (
        "The weight of the edge from frame j to frame i in the first clip's graph, as a fraction "
        "of the maximum weight. A row's mean is that frame's score."
    )
    return Picture("Weights of frame pairs", caption, figure)


def plot_frame_scores(
    scores: VideoScores,
    recording: Recording,
    detections: Sequence[FrameIndices],
    thresholds: Sequence[float],
) -> Picture:
    """Plot the frame scores over time, with the detected and the labeled ED and ES frames.

    Args:
        scores: The frame scores of `recording`.
        recording: The video, with its labels if it has them.
        detections: The detected frame indices for ED, then for ES.
        thresholds: The score thresholds for ED and ES.
    """
    figure = Figure(figsize=(5, 4), layout="constrained")
    axes = apply_axes_style(figure.subplots(), f"Frame of the {recording.view} video", "Score")
    frame_indices, values = scores.merge_clips()
    axes.plot(frame_indices, values, color=TEXT_COLOR, linewidth=1.2)
    for phase, label in enumerate((recording.ed, recording.es)):
        name = PHASES[phase]
        color = PHASE_COLORS[phase]
        axes.axhline(thresholds[phase], color=color, linewidth=0.7, linestyle=":")
        heights = np.interp(detections[phase], frame_indices, values)
        axes.plot(
            detections[phase], heights, PHASE_MARKERS[phase], color=color, label=f"{name} detected"
        )
        if label is not None:
            axes.axvline(label, color=color, alpha=0.35, linewidth=3, label=f"{name} labeled")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(frameon=False, fontsize=9, ncols=2, loc="outside upper center")
    caption = (
        "A run of frames above the threshold (dotted) counts as a contraction: it begins at "
        "end-diastole (ED) and ends at end-systole (ES). Only one beat of a video has labels."
    )
    return Picture("Frame scores along the video", caption, figure)


def plot_input_frames(
    frames: np.ndarray, frame_indices: FrameIndices, scores: np.ndarray, views: Sequence[str]
) -> Picture:
    """Show evenly spaced frames of one clip, each titled with its index and score.

    Args:
        frames: (K, T, S, S) gray levels.
        frame_indices: (K, T) indices in the videos; -1 where padded.
        scores: (K, T) frame scores.
        views: The names of the K views.
    """
    positions = np.argwhere(frame_indices >= 0)
    step = math.ceil(len(positions) / (FRAMES_PER_ROW * len(views)))
    positions = positions[::step]
    figure, panels = create_image_grid(len(positions), FRAMES_PER_ROW)
    for axes, (view, time) in zip(panels, positions, strict=True):
        axes.imshow(frames[view, time], cmap="gray", vmin=0)
        title = f"{views[view]} {frame_indices[view, time]}: {scores[view, time]:.2f}"
        axes.set_title(title, fontsize=9, color=TEXT_COLOR)
    caption = "The model's input frames from the first clip, each with its index and its score."
    return Picture("Frames", caption, figure, wide=len(positions) > 2)
