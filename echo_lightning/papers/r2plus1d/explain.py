"""The Grad-CAM figure of a clip."""

import numpy as np

from echo_lightning.evaluation.pictures import (
    TEXT_COLOR,
    Picture,
    create_image_grid,
    draw_heatmap_overlay,
)

MAX_PANEL_COUNT = 8


def plot_grad_cam(
    frames: np.ndarray, frame_indices: np.ndarray, heatmaps: np.ndarray, view: str
) -> Picture:
    """Draw evenly spaced frames of a clip, each under the heatmap that is nearest in time.

    Args:
        frames: (T, S, S) gray levels.
        frame_indices: (T,) frame indices in the recording; -1 for padding, which is skipped.
        heatmaps: (T', G, G) values in [0, 1], evenly spaced over the T frames.
        view: The name of the clip's view.
    """
    valid_count = int((frame_indices >= 0).sum())
    panel_count = min(valid_count, MAX_PANEL_COUNT)
    figure, grid = create_image_grid(panel_count, MAX_PANEL_COUNT)
    for panel_index, axes in enumerate(grid):
        time_index = panel_index * valid_count // panel_count
        heatmap_index = min(round(time_index * len(heatmaps) / len(frames)), len(heatmaps) - 1)
        draw_heatmap_overlay(axes, frames[time_index], heatmaps[heatmap_index])
        axes.set_title(f"Frame {frame_indices[time_index]}", fontsize=9, color=TEXT_COLOR)
    caption = (
        f"Regions of the first {view} clip that raise its predicted EF; yellow is the clip's "
        "maximum. The heatmap has one cell per 8 × 8 pixels, and is not a segmentation."
    )
    return Picture(f"Grad-CAM, {view}", caption, figure, wide=True)
