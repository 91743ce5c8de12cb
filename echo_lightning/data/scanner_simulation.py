"""Augmentation that imitates other scanners: their framing, gray map, speckle and overlays.

The input is a sector that fills the image, with the probe at the top center. Positions are
fractions of the image size unless a name says otherwise.
"""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from echo_lightning.cardiac import contours
from echo_lightning.cardiac.contours import Points
from echo_lightning.cardiac.masks import CAVITY
from echo_lightning.media import Frames

Images = NDArray[np.float32]  # (T, H, W) gray levels in 0-1

# The probability of each effect
NARROW_SECTOR_PROBABILITY = 0.3
ZOOM_PROBABILITY = 0.45
DEPTH_PROBABILITY = 0.2
COMPRESSION_PROBABILITY = 0.3
OVERLAY_PROBABILITY = 0.3

MAX_TILT = 14  # degrees
# The points that stay in view if the clip has no cavity mask
DEFAULT_TARGET = np.array([[0.45, 0.15], [0.55, 0.15], [0.35, 0.7], [0.7, 0.7]])


def simulate_scanner(
    frames: Frames, masks: Frames, points: Points, rng: Generator
) -> tuple[Frames, Frames, Points]:
    """Redraw a clip as another scanner might show it, with its labels transformed alike.

    Args:
        frames: (T, H, W) uint8 frames.
        masks: (M, H, W) uint8 label maps; M may be 0. The cavity stays in view.
        points: (N, 2) coordinates as (x, y) in pixels.
        rng: The source of all parameters, which are the same for every frame.

    Returns:
        Frames, masks and points of the same shapes.
    """
    size = frames.shape[:0:-1]
    cavity_pixels = np.argwhere((masks == CAVITY).any(0))[:, ::-1]
    target = (cavity_pixels + 0.5) / size if len(cavity_pixels) else DEFAULT_TARGET
    if rng.random() < NARROW_SECTOR_PROBABILITY:
        frames = frames * _sample_wedge(frames.shape[1:], target, rng)
    affine = _sample_framing(target, size, rng)
    frames = np.stack([cv2.warpAffine(frame, affine, size) for frame in frames])
    if len(masks):
        masks = np.stack(
            [cv2.warpAffine(mask, affine, size, flags=cv2.INTER_NEAREST) for mask in masks]
        )
    return vary_appearance(frames, rng), masks, contours.apply_affine(points, affine)


def vary_appearance(frames: Frames, rng: Generator) -> Frames:
    """Vary the gain, gray map, speckle, overlays and compression of (T, H, W) frames."""
    is_inside = frames.max(0) > 0
    if not is_inside.any():
        return frames
    images = frames.astype(np.float32) / np.float32(255)
    shape = is_inside.shape
    # Time-gain compensation and shadows multiply the echoes; clutter adds to them.
    images *= np.exp(rng.uniform(0, 0.35) * _sample_smooth_field(shape, rng))
    images += rng.uniform(0, 0.06) * np.maximum(_sample_smooth_field(shape, rng), 0)
    images = _vary_gray_map(_vary_speckle(images, rng), is_inside, rng)
    frames = (255 * np.clip(images, 0, 1) * is_inside).astype(np.uint8)
    if rng.random() < OVERLAY_PROBABILITY:
        frames = np.maximum(frames, _sample_overlay(shape, rng))
    if rng.random() < COMPRESSION_PROBABILITY:
        options = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(40, 90))]
        encoded_frames = (cv2.imencode(".jpg", frame, options)[1] for frame in frames)
        frames = np.array([cv2.imdecode(data, cv2.IMREAD_GRAYSCALE) for data in encoded_frames])
    return frames


def _sample_wedge(shape: tuple[int, ...], target: Points, rng: Generator) -> NDArray[np.bool_]:
    """Return the (H, W) mask of a narrower sector that still contains the (N, 2) `target`."""
    target_angles = np.arctan2(target[:, 0] - 0.5, target[:, 1])
    first, last = np.quantile(target_angles, [0.01, 0.99]) + rng.uniform(0.03, 0.3, 2) * (-1, 1)
    rows, columns = np.indices(shape) + 0.5
    angles = np.arctan2(columns / shape[1] - 0.5, rows / shape[0])
    return (first < angles) & (angles < last)


def _sample_framing(target: Points, size: tuple[int, ...], rng: Generator) -> NDArray[np.float64]:
    """Return the (2, 3) affine map of a random zoom, depth and tilt, in pixels.

    Args:
        target: (N, 2) points of the ventricle.
        size: The image's (W, H).
        rng: The source of the parameters.
    """
    apex, base = target[:, 1].min(), target[:, 1].max()
    center = target.mean(0)
    top, bottom, middle = 0.0, 1.0, 0.5 + rng.uniform(-0.08, 0.08)
    draw = rng.random()
    if draw < ZOOM_PROBABILITY:  # as in stress echo, where the ventricle often fills the image
        top = apex * rng.uniform(0, 0.9)
        bottom = base + (1 - base) * rng.random() ** 2
        middle = center[0] + rng.uniform(-0.08, 0.08)
    elif draw < ZOOM_PROBABILITY + DEPTH_PROBABILITY:
        bottom = rng.uniform(1, 1.35)
    height = max(bottom - top, 0.3)
    width = height * rng.uniform(0.75, 1.25)

    rotation = cv2.getRotationMatrix2D(tuple(center), rng.uniform(-MAX_TILT, MAX_TILT), 1)
    corners = np.array([[0.0, 0], [1, 0], [0, 1]])
    window_corners = corners * (width, height) + (middle - width / 2, top)
    source_corners = contours.apply_affine(window_corners, np.asarray(rotation, float))
    return contours.compute_affine(source_corners * size - 0.5, corners * size - 0.5)


def _sample_smooth_field(shape: tuple[int, ...], rng: Generator) -> NDArray[np.float32]:
    """Return an (H, W) standard normal field that varies over about a quarter of the image."""
    grid = rng.standard_normal((4, 4), np.float32)
    return np.asarray(cv2.resize(grid, shape[::-1], interpolation=cv2.INTER_CUBIC))


def _vary_speckle(images: Images, rng: Generator) -> Images:
    """Smooth or sharpen the images, as speckle filters do, and add speckle of another size."""
    sigma = rng.uniform(0.6, 1.4) * images.shape[1] / 128
    blurred_images = np.stack([cv2.GaussianBlur(image, (0, 0), sigma) for image in images])
    images = images + rng.uniform(-1, 0.7) * (images - blurred_images)
    grid_shape = np.ceil(np.divide(images.shape[1:], rng.uniform(1, (1.5, 2.5)))).astype(int)
    speckle = cv2.resize(rng.standard_normal(grid_shape, np.float32), images.shape[:0:-1])
    return images * (1 + 0.2 * rng.random() ** 2 * speckle)


def _vary_gray_map(images: Images, is_inside: NDArray[np.bool_], rng: Generator) -> Images:
    """Apply a random reject level, gamma and gain. In gray levels, a tint is such a map too."""
    black, white = np.quantile(images[0][is_inside], [rng.uniform(0, 0.45), 0.99])
    black *= rng.uniform(0.3, 1)
    normalized = np.maximum((images - black) / max(white - black, 1e-3), 0).astype(np.float32)
    return rng.uniform(0.35, 1.25) * normalized ** float(np.exp(rng.uniform(-0.35, 0.55)))


def _sample_overlay(shape: tuple[int, ...], rng: Generator) -> NDArray[np.uint8]:
    """Return an (H, W) image of a label, a dotted cursor line and an ECG trace."""
    canvas_size = 384  # drawn at a screen's resolution, so that the strokes are as thin
    canvas = np.zeros((canvas_size, canvas_size), np.uint8)
    color = (int(rng.integers(120, 256)),)
    origin = rng.integers(canvas_size, size=2).tolist()
    cv2.putText(canvas, f"{rng.integers(1000)} dB", origin, cv2.FONT_HERSHEY_PLAIN, 1.2, color)
    if rng.random() < 0.5:
        end = (int(rng.integers(canvas_size)), canvas_size)
        for dot in np.linspace((canvas_size / 2, 0), end, 25).astype(int).tolist():
            cv2.circle(canvas, dot, 1, color, cv2.FILLED)
    if rng.random() < 0.5:
        x = np.arange(0, canvas_size, 4)
        y = rng.uniform(0.8, 0.98) * canvas_size - 2 * rng.standard_normal(len(x)) ** 3
        cv2.polylines(canvas, [np.stack([x, y], axis=1).astype(np.int32)], False, color, 2)
    return np.asarray(cv2.resize(canvas, shape[::-1], interpolation=cv2.INTER_AREA))
