"""The Transporter's figures: keypoints, preprocessing, reconstruction and nearest neighbors."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor

from echo_lightning.data.study import Study
from echo_lightning.data.transforms import resize_frames
from echo_lightning.evaluation.pictures import (
    TEXT_COLOR,
    Picture,
    create_image_grid,
    draw_heatmap_overlay,
    encode_animation,
    escape_mathtext,
)
from echo_lightning.media import Frames
from echo_lightning.papers.transporter.inference import VideoInference
from echo_lightning.papers.transporter.neighbors import NeighborIndex

ANIMATION_SIZE = 320  # pixels
MAX_ANIMATION_FRAMES = 40
DEFAULT_FPS = 10  # for a recording without a frame rate
SUBPIXEL_BITS = 4  # fractional bits of the fixed-point coordinates that OpenCV draws with
MAX_LEGEND_ENTRIES = 12
# The key in `PhysicsFilters.compute_stages` and the channel of each panel, by title.
PREPROCESSING_PANELS = {
    "Attenuated": ("attenuated", 0),
    "Horizontal": ("oriented", 0),
    "Vertical": ("oriented", 1),
    "Local phase": ("phase", 0),
    "Feature symmetry": ("symmetry", 0),
    "Backscatter": ("backscatter", 0),
    **{f"Map {channel}": ("maps", channel) for channel in (0, 2, 4, 5, 9)},
}


def create_video_pictures(inference: VideoInference, gap: int) -> list[Picture]:
    """Plot the keypoints, the preprocessing and the reconstruction of frames `gap` apart."""
    frames, fps = read_animation_frames(inference, gap)
    maps = inference.feature_cache.get_maps(inference.subtract_background(frames), store=False)
    points = inference.network.locate_keypoints(maps).cpu().numpy()
    sigma = inference.network.sigma.cpu().numpy()
    return [
        create_keypoint_animation(frames.cpu().numpy(), points, sigma, fps),
        plot_preprocessing(inference),
        plot_reconstruction(inference),
    ]


def read_animation_frames(inference: VideoInference, gap: int) -> tuple[Tensor, float]:
    """Read evenly spaced frames from the start of a video, with screen text masked.

    Args:
        inference: The video to read.
        gap: The interval between scored frames. The animation's is at most a third of it, or 1.

    Returns:
        At most `MAX_ANIMATION_FRAMES` uint8 (S, S) frames, and their frame rate.
    """
    header = inference.recording.header
    step = max(min(gap // 3, header.frame_count // MAX_ANIMATION_FRAMES), 1)
    frame_indices = range(0, header.frame_count, step)[:MAX_ANIMATION_FRAMES]
    fps = (header.fps or DEFAULT_FPS) / step
    return inference.read_frames(frame_indices, for_display=True), fps


def create_keypoint_animation(
    frames: Frames, points: np.ndarray, sigma: np.ndarray, fps: float
) -> Picture:
    """Draw each keypoint as a colored circle on the video.

    Args:
        frames: (T, S, S) uint8 gray levels.
        points: (T, K, 2) keypoints, as (x, y) in [-1, 1].
        sigma: (K,) heatmap widths, in the same units. A circle's radius is a third of its width.
        fps: The playback frame rate.
    """
    colors = 255 * colormaps["hsv"](np.arange(len(sigma)) / len(sigma))[:, :3]
    gray_frames = resize_frames(frames, (ANIMATION_SIZE, ANIMATION_SIZE))
    rgb_frames = np.repeat(gray_frames[..., None], 3, axis=3)
    centers = _convert_to_fixed_point((points + 1) / 2 * (ANIMATION_SIZE - 1))
    radii = _convert_to_fixed_point(sigma * ANIMATION_SIZE / 6)
    for image, frame_centers in zip(rgb_frames, centers.tolist(), strict=True):
        circles = zip(frame_centers, radii.tolist(), colors.tolist(), strict=True)
        for center, radius, color in circles:
            cv2.circle(image, center, radius, color, 2, cv2.LINE_AA, SUBPIXEL_BITS)
    caption = "Each keypoint has a fixed color, and a radius proportional to its learned width σ."
    return Picture("Keypoints on the video", caption, encode_animation(rgb_frames, fps))


def plot_preprocessing(inference: VideoInference) -> Picture:
    """Plot the stages of the physics-based filters for the video's first frame."""
    frames = inference.subtract_background(inference.frames[:1])
    stages = inference.feature_cache.physics.compute_stages(frames / 255)
    images = {"Frame": frames[0].cpu().numpy()}
    for title, (stage, channel) in PREPROCESSING_PANELS.items():
        if stage in stages:
            images[title] = stages[stage][0, channel].cpu().numpy()
    caption = (
        "The stages from a frame to five of the ten input maps, each scaled to its maximum. Maps 0 "
        "to 4 preserve horizontal lines, such as the pleura; 5 to 9 preserve vertical lines, such "
        "as B-lines."
    )
    return Picture("Preprocessing", caption, _plot_images(images, column_count=6), wide=True)


def plot_reconstruction(inference: VideoInference) -> Picture:
    """Plot the reconstruction of the second frame's maps from the first's, and KeyNet's Grad-CAM.

    A still is its own target.
    """
    source = inference.maps[:1]
    target = inference.maps[1:2] if len(inference.maps) > 1 else source
    maps_by_title = {
        "Source": source,
        "Target": target,
        "Reconstruction": inference.network(source, target),
    }
    images = {title: maps[0].float().mean(0).cpu().numpy() for title, maps in maps_by_title.items()}
    max_value = max(image.max() for image in images.values())
    frame = inference.subtract_background(inference.frames[:1])[0].cpu().numpy()
    images["KeyNet's Grad-CAM"] = frame
    figure = _plot_images(images, column_count=4, max_value=max_value)
    draw_heatmap_overlay(figure.axes[-1], frame, inference.compute_keynet_grad_cam(source))
    caption = (
        "The mean of the maps. The target is reconstructed from the source, with target "
        "features only around the keypoints, so the keypoints learn to track regions that change."
    )
    return Picture("Reconstruction", caption, figure, wide=True)


def plot_neighbors(
    neighbors: NeighborIndex, study: Study, embeddings: Tensor, class_names: Sequence[str]
) -> Picture:
    """Plot the t-SNE of the indexed frames, colored by class, by severity and by source.

    Args:
        neighbors: The fitted index.
        study: The query video's study.
        embeddings: (2, T, C) embeddings of the query video, whose nearest neighbors are circled.
        class_names: The name of each class index; empty if the model does not classify.
    """
    has_classes = neighbors.class_indices.isfinite().any()
    known_labels = neighbors.class_indices if has_classes else neighbors.severity_grades
    candidate_mask = neighbors.get_candidate_mask(study, known_labels)
    _, neighbor_indices = neighbors.find_neighbors(embeddings, candidate_mask)
    points = neighbors.tsne_points.numpy()
    neighbor_points = points[neighbor_indices.unique()]
    frame_labels = _get_frame_labels(neighbors, class_names)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (title, labels) in zip(figure.subplots(1, 3), frame_labels.items(), strict=False):
        for label_index, label in enumerate(sorted(set(labels) - {""})):
            color = colormaps["tab10"](label_index % 10)
            axes.scatter(*points[labels == label].T, s=7, color=color, label=escape_mathtext(label))
        axes.scatter(*neighbor_points.T, s=30, facecolors="none", edgecolors=TEXT_COLOR, lw=0.6)
        axes.set_title(title, fontsize=10, color=TEXT_COLOR)
        if len(set(labels)) <= MAX_LEGEND_ENTRIES:
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=4, frameon=False)
    for axes in figure.axes:
        axes.set_axis_off()
    caption = (
        "A t-SNE of the labeled frames' embeddings. Circles mark the nearest neighbors of this "
        "video. Clusters that match the source better than the class indicate confounding."
    )
    return Picture("Nearest neighbors", caption, figure, wide=True)


def _get_frame_labels(
    neighbors: NeighborIndex, class_names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return (N,) legend labels by panel title, with "" for unknown. Empty panels are omitted."""
    names_by_index = dict(enumerate(class_names))
    grades = neighbors.severity_grades.tolist()
    video_labels = {
        "By class": [names_by_index.get(index, "") for index in neighbors.class_indices.tolist()],
        "By severity": [f"{grade:g}" if grade >= 0 else "" for grade in grades],
        "By source": neighbors.sources,
    }
    return {
        title: np.array(labels)[neighbors.video_indices.numpy()]
        for title, labels in video_labels.items()
        if any(labels)
    }


def _convert_to_fixed_point(pixels: np.ndarray) -> np.ndarray:
    return np.rint(pixels * 2**SUBPIXEL_BITS).astype(int)


def _plot_images(
    images: Mapping[str, np.ndarray], column_count: int, max_value: float | None = None
) -> Figure:
    """Plot `images` by title, in gray from 0 to `max_value`; if None, each is scaled separately."""
    figure, grid = create_image_grid(len(images), column_count)
    min_value = None if max_value is None else 0
    for axes, (title, image) in zip(grid, images.items(), strict=True):
        axes.imshow(image, cmap="gray", vmin=min_value, vmax=max_value)
        axes.set_title(title, fontsize=9, color=TEXT_COLOR)
    return figure
