"""Figures that explain an EchoGLAD prediction: the calipers, and the landmark heatmaps."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import to_rgb

from echo_lightning.cardiac import calipers
from echo_lightning.cardiac.contours import Points
from echo_lightning.data.study import Recording
from echo_lightning.evaluation.pictures import TEXT_COLOR, Picture, create_chart, create_image_grid

CALIPER_COLORS = ("#ffd23f", "#ff7a45", "#7cf07c")
LANDMARK_COLORS = np.array(list(map(to_rgb, ("#ffd23f", "#ff4d6d", "#35a0ff", "#5cf05c"))))
LABEL_COLOR = "#35e0f0"
PEAK_OPACITY = 0.8


def plot_calipers(recording: Recording, frame_index: int, landmarks: Points) -> Picture:
    """Draw the predicted calipers, and any labeled landmarks, on the original frame.

    Args:
        recording: The measured recording.
        frame_index: The index of the measured frame in `recording`.
        landmarks: (4, 2) predicted landmarks, as (x, y) pixels of `recording`.
    """
    figure, axes = create_chart("", "", height=4.2)
    pixel_width, pixel_height = recording.header.pixel_size
    frame = recording.read_for_display([frame_index])[0]
    axes.imshow(frame, cmap="gray", vmin=0, aspect=pixel_height / pixel_width)
    axes.autoscale(False)
    axes.set_axis_off()

    unit = "mm" if recording.header.spacing else "px"
    segments = calipers.from_landmarks(landmarks)
    lengths = calipers.compute_lengths(segments, (pixel_width, pixel_height))
    for name, endpoints, length, color in zip(
        calipers.CALIPER_NAMES, segments, lengths, CALIPER_COLORS, strict=True
    ):
        label = f"{name.upper()} {length:.1f} {unit}"
        axes.plot(*endpoints.T, color=color, linewidth=2, label=label)
    if frame_index in recording.calipers:
        true_landmarks = calipers.to_landmarks(recording.calipers[frame_index])
        axes.plot(*true_landmarks.T, "+", color=LABEL_COLOR, markersize=7)
    axes.legend(
        loc="upper left",
        fontsize=8,
        labelcolor="white",
        facecolor="black",
        edgecolor="none",
        handlelength=1,
    )
    caption = (
        "The septum (IVS), the cavity (LVID) and the posterior wall (LVPW), on the original image. "
        "Cyan crosses are the labeled landmarks."
    )
    return Picture("Calipers", caption, figure)


def plot_heatmaps(frame: np.ndarray, heatmaps: Sequence[np.ndarray]) -> Picture:
    """Overlay each grid's heatmaps on the input frame, with one color for each landmark.

    Args:
        frame: (S, S) gray levels of the model's input.
        heatmaps: (4, G, G) probabilities for each grid, from coarse to fine.
    """
    column_count = 3 if len(heatmaps) in (5, 6) else 4
    figure, panels = create_image_grid(len(heatmaps), column_count, width=5)
    extent = (-0.5, len(frame) - 0.5, len(frame) - 0.5, -0.5)
    for axes, heatmap in zip(panels, heatmaps, strict=True):
        intensities = np.moveaxis(heatmap / heatmap.max((1, 2), keepdims=True), 0, 2)  # (G, G, 4)
        colors = intensities @ LANDMARK_COLORS / np.maximum(intensities.sum(2, keepdims=True), 1e-9)
        overlay = np.dstack([colors.clip(0, 1), PEAK_OPACITY * intensities.max(2)])
        axes.imshow(frame, cmap="gray", vmin=0, extent=extent)
        axes.imshow(overlay, extent=extent, interpolation="nearest")
        axes.set_title(f"{len(overlay)} × {len(overlay)}", fontsize=9, color=TEXT_COLOR)
    caption = (
        "Each grid's heatmaps of the four landmarks, each scaled to its peak, on the model's input "
        "image. The finest grid gives the prediction; a wide peak means low confidence."
    )
    return Picture("Heatmaps, from coarse to fine", caption, figure)
