"""The figure that explains a PulseHeart prediction."""

import math
from collections.abc import Sequence

import numpy as np

from echo_lightning.evaluation.pictures import (
    TEXT_COLOR,
    Picture,
    create_image_grid,
    draw_heatmap_overlay,
)

MAX_PANELS_PER_VIEW = 6


def plot_input_frames(
    frames: np.ndarray,
    frame_indices: np.ndarray,
    views: Sequence[str],
    heatmaps: np.ndarray | None,
    predicted_class: str,
) -> Picture:
    """Plot evenly spaced input frames of each view, overlaid with their Grad-CAM heatmaps.

    Args:
        frames: (K, T, S, S) frames of K views.
        frame_indices: (K, T) index of each frame in its recording; -1 for a missing view.
        views: The K view names.
        heatmaps: (K, T, G, G) in [0, 1], or None if the backbone has no spatial feature maps.
        predicted_class: The class name for the title.

    Returns:
        A grid of at most `MAX_PANELS_PER_VIEW` distinct frames per view.
    """
    panels = [
        (view_index, time_index)
        for view_index, view_frame_indices in enumerate(frame_indices)
        for time_index in _select_time_indices(view_frame_indices)
    ]
    figure, grid = create_image_grid(len(panels), MAX_PANELS_PER_VIEW)
    for axes, (view_index, time_index) in zip(grid, panels, strict=True):
        heatmap = np.zeros((1, 1)) if heatmaps is None else heatmaps[view_index, time_index]
        draw_heatmap_overlay(axes, frames[view_index, time_index], heatmap)
        title = f"{views[view_index]} frame {frame_indices[view_index, time_index]}"
        axes.set_title(title, fontsize=9, color=TEXT_COLOR)
    caption = "The model's input frames."
    if heatmaps is not None:
        caption += " Brighter regions contributed more to the predicted class (Grad-CAM)."
    return Picture(f"Evidence for “{predicted_class}”", caption, figure, wide=len(panels) > 2)


def _select_time_indices(frame_indices: np.ndarray) -> list[int]:
    """Return evenly spaced positions in (T,) `frame_indices`, without repeats or padding."""
    _, first_occurrences = np.unique(frame_indices, return_index=True)
    step = math.ceil(len(first_occurrences) / MAX_PANELS_PER_VIEW)
    return [index for index in np.sort(first_occurrences)[::step] if frame_indices[index] >= 0]
