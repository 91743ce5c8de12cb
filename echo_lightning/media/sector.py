"""Detection of the ultrasound sector on a scanner's screen, excluding text, scales and the ECG."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from echo_lightning.media.header import Box, Frames

SAMPLED_FRAME_COUNT = 12
MAX_CACHED_MASKS = 8  # per process: enough for the recordings that its threads read at once

# Thresholds in gray levels. The first three exceed the compression noise of a blank area.
MIN_BRIGHTNESS = 5
MIN_TEMPORAL_CHANGE = 2
MIN_TEXTURE = 0.4
MIN_OVERLAY_BRIGHTNESS = 64
SATURATION_THRESHOLD = 240

MAX_LINE_WIDTH_RATIO = 1 / 70  # of the screen's shorter edge; lines and text are thinner
MIN_COMPONENT_AREA_RATIO = 0.1  # of the largest component; a shadow can split the sector
MIN_THICKNESS_RATIO = 0.25  # of the largest component; an ECG or a line of text is thinner
MIN_SECTOR_AREA_FRACTION = 0.02  # of the screen
MIN_OVERLAY_AREA_FRACTION = 0.0005  # of the screen
MIN_CINE_DYNAMIC_FRACTION = 0.8  # of the candidate pixels; above it, static areas may be overlays
CENTRAL_COLUMN_QUANTILES = (0.15, 0.85)  # of the x coordinates of the dynamic pixels


@dataclass(frozen=True, eq=False)
class Sector:
    """The area of a screen that contains the ultrasound image.

    It stores a polygon instead of a mask, because a dataset holds one sector per recording.

    Attributes:
        hull: (N, 2) vertices of the convex hull of the tissue, as (x, y) pixels of the screen.
        screen_shape: The (H, W) of the screen.
        crop_box: The box that `crop_frames` extracts. It may extend beyond the screen.
        has_overlays: Whether there are bright pixels, such as text, outside the sector.
    """

    hull: NDArray[np.int32]
    screen_shape: tuple[int, int]
    crop_box: Box
    has_overlays: bool

    @classmethod
    def from_frames(cls, frames: Frames, region: Box | None = None) -> Self | None:
        """Detect the sector in evenly spaced frames of a recording.

        Args:
            frames: (T, H, W) uncropped frames.
            region: The box to search, usually `Header.region`. None searches the full screen.

        Returns:
            The sector, or None if the frames contain no ultrasound image.
        """
        frames = frames[sample_frame_indices(len(frames))]
        return cls.from_tissue_mask(segment_tissue(frames, region), frames)

    @classmethod
    def from_tissue_mask(cls, tissue_mask: NDArray[np.uint8], frames: Frames) -> Self | None:
        """Build the sector from the convex hull of a tissue mask.

        Args:
            tissue_mask: (H, W) result of `segment_tissue`.
            frames: The (T, H, W) frames that were segmented.

        Returns:
            The sector, or None if the mask is empty.
        """
        if not tissue_mask.any():
            return None
        contours, _ = cv2.findContours(tissue_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        hull = np.asarray(cv2.convexHull(np.concatenate(contours)), np.int32).reshape(-1, 2)
        screen_shape = tissue_mask.shape[0], tissue_mask.shape[1]
        mask = _render_mask(hull.tobytes(), screen_shape)
        x, y, width, height = cv2.boundingRect(hull)

        line_width = _get_line_width(screen_shape)
        is_outside = cv2.dilate(mask, _create_square_kernel(3 * line_width)) == 0
        overlay_area = int(np.count_nonzero((frames.max(0) > MIN_OVERLAY_BRIGHTNESS) & is_outside))
        has_overlays = overlay_area > MIN_OVERLAY_AREA_FRACTION * mask.size
        return cls(hull, screen_shape, (x, y, x + width, y + height), has_overlays)

    @classmethod
    def from_vector(cls, vector: np.ndarray) -> Self:
        """Invert `to_vector`."""
        height, width, left, top, right, bottom, has_overlays, *coordinates = map(int, vector)
        hull = np.array(coordinates, np.int32).reshape(-1, 2)
        return cls(hull, (height, width), (left, top, right, bottom), bool(has_overlays))

    def to_vector(self) -> NDArray[np.float64]:
        """Return all fields as one array, for a cache."""
        values = [*self.screen_shape, *self.crop_box, self.has_overlays, *self.hull.flat]
        return np.array(values, np.float64)

    @property
    def mask(self) -> NDArray[np.uint8]:
        """A read-only (H, W) mask of the screen, with 1 inside the sector."""
        return _render_mask(self.hull.tobytes(), self.screen_shape)

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of the crop box."""
        left, top, right, bottom = self.crop_box
        return bottom - top, right - left

    @property
    def margins(self) -> NDArray[np.float64]:
        """The (left, top, right, bottom) margins of the crop box, as fractions of the screen."""
        height, width = self.screen_shape
        normalized_box = np.divide(self.crop_box, (width, height, width, height))
        return np.abs(normalized_box - (0, 0, 1, 1))

    def add_margins(self, margins: NDArray[np.float64]) -> Self:
        """Return a copy whose crop box is expanded to include blank margins.

        Args:
            margins: The (left, top, right, bottom) margins, as fractions of the expanded box.
        """
        expanded_size = self.shape[::-1] / (1 - margins[:2] - margins[2:])  # width and height
        offsets = np.rint(np.tile(expanded_size, 2) * margins * (-1, -1, 1, 1))
        left, top, right, bottom = self.crop_box + offsets
        return replace(self, crop_box=(int(left), int(top), int(right), int(bottom)))

    def crop_frames(self, frames: Frames) -> Frames:
        """Crop (T, H, W) frames to the crop box, and set the pixels outside the sector to 0."""
        cropped_frames = self.crop_to_box(frames)
        screen_slices, crop_slices = self._get_overlap_slices()
        cropped_frames[:, *crop_slices] *= self.mask[screen_slices]
        return cropped_frames

    def crop_to_box(self, images: Frames) -> Frames:
        """Crop (T, H, W) images to the crop box, and keep the pixels outside the sector."""
        cropped_images = np.zeros((len(images), *self.shape), np.uint8)
        screen_slices, crop_slices = self._get_overlap_slices()
        cropped_images[:, *crop_slices] = images[:, *screen_slices]
        return cropped_images

    def restore_screen(self, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Invert the crop: resize an image to the crop box, and paste it into a blank screen.

        Args:
            image: A 2D image or label map of the crop box, at any resolution.

        Returns:
            An (H, W) array of the screen's size, with 0 outside the crop box.
        """
        screen_slices, crop_slices = self._get_overlap_slices()
        resized_image = cv2.resize(image, self.shape[::-1], interpolation=cv2.INTER_NEAREST)
        screen = np.zeros(self.screen_shape, np.uint8)
        screen[screen_slices] = resized_image[crop_slices]
        return screen

    def _get_overlap_slices(self) -> tuple[tuple[slice, slice], tuple[slice, slice]]:
        """Return the intersection of screen and crop box, as (row, column) slices of each."""
        left, top, right, bottom = self.crop_box
        screen_height, screen_width = self.screen_shape
        x_start = max(left, 0)
        y_start = max(top, 0)
        x_stop = min(right, screen_width)
        y_stop = min(bottom, screen_height)
        screen_slices = np.s_[y_start:y_stop, x_start:x_stop]
        crop_slices = np.s_[y_start - top : y_stop - top, x_start - left : x_stop - left]
        return screen_slices, crop_slices


def sample_frame_indices(frame_count: int) -> list[int]:
    """Return the evenly spaced frame indices that are used to detect the sector."""
    sample_count = min(frame_count, SAMPLED_FRAME_COUNT)
    return np.linspace(0, frame_count - 1, sample_count).round().astype(int).tolist()


def segment_tissue(frames: Frames, region: Box | None = None) -> NDArray[np.uint8]:
    """Segment the large, thick foreground areas that change over time or contain speckle.

    Args:
        frames: (T, H, W) uncropped frames.
        region: The box to search. None searches the full screen.

    Returns:
        An (H, W) mask, with 1 for tissue.
    """
    max_image = frames.max(0)
    is_foreground = cv2.blur(max_image, (3, 3)) > MIN_BRIGHTNESS
    border_histogram = np.bincount(np.concatenate([*max_image[[0, -1]], *max_image.T[[0, -1]]]))
    background_level = 0
    if border_histogram.max() > border_histogram.sum() / 2:  # uniform, but not necessarily black
        background_level = int(border_histogram.argmax())
        contrast = np.abs(max_image - np.float32(background_level))
        is_foreground &= cv2.blur(contrast, (3, 3)) > MIN_BRIGHTNESS
    if region:
        left, top, right, bottom = region
        is_in_region = np.zeros_like(is_foreground)
        is_in_region[top:bottom, left:right] = True
        is_foreground &= is_in_region

    texture = cv2.absdiff(max_image, cv2.medianBlur(max_image, 5)).astype(np.float32)
    is_speckled = cv2.blur(texture, (5, 5)) > MIN_TEXTURE
    is_dynamic = cv2.blur(max_image - frames.min(0), (3, 3)) >= MIN_TEMPORAL_CHANGE
    is_line = _find_lines(frames, background_level)
    is_candidate = is_foreground & (is_dynamic | is_speckled) & ~is_line
    if np.mean(is_dynamic & is_candidate) > MIN_CINE_DYNAMIC_FRACTION * is_candidate.mean():
        is_static = is_candidate & ~is_dynamic & (max_image <= SATURATION_THRESHOLD)
        is_candidate &= ~_find_static_overlays(is_static, is_candidate & is_dynamic)

    diameter = _get_line_width(max_image.shape) + 2
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))
    opened_mask = cv2.morphologyEx(is_candidate.astype(np.uint8), cv2.MORPH_OPEN, kernel)
    return _select_components(opened_mask, is_dynamic)


@lru_cache(MAX_CACHED_MASKS)
def _render_mask(hull_bytes: bytes, screen_shape: tuple[int, int]) -> NDArray[np.uint8]:
    """Render `Sector.mask` from the bytes of `Sector.hull`, which unlike an array are hashable."""
    hull = np.frombuffer(hull_bytes, np.int32).reshape(-1, 2)
    polygon_mask = cv2.fillConvexPoly(np.zeros(screen_shape, np.uint8), hull, (1,))
    # The dilation restores the sector's apex, which the opening in `segment_tissue` removes.
    kernel = _create_square_kernel(_get_line_width(screen_shape))
    mask = np.asarray(cv2.dilate(polygon_mask, kernel), np.uint8)
    mask.flags.writeable = False
    return mask


def _get_line_width(shape: tuple[int, ...]) -> int:
    """Return an odd upper bound in pixels for the width of lines on an (H, W) screen."""
    return 2 * round(MAX_LINE_WIDTH_RATIO * min(shape) / 2) + 1


def _create_square_kernel(size: int) -> NDArray[np.uint8]:
    return np.ones((size, size), np.uint8)


def _find_lines(frames: Frames, background_level: int) -> NDArray[np.bool_]:
    """Return the (H, W) mask of background pixels that a thin bright line crosses in any frame.

    Each frame is opened separately, because a moving ECG fills a thick band in the temporal
    maximum.
    """
    kernel = _create_square_kernel(_get_line_width(frames.shape[1:]))
    blank_counts = np.zeros(frames.shape[1:], np.uint8)
    for frame in frames:
        opened_frame = cv2.morphologyEx(frame, cv2.MORPH_OPEN, kernel).astype(np.int16)
        contrast = np.minimum(opened_frame, np.abs(opened_frame - background_level))
        blank_counts += contrast <= MIN_BRIGHTNESS
    is_background = blank_counts > len(frames) / 2
    return is_background & (frames.max(0) > background_level + MIN_OVERLAY_BRIGHTNESS)


def _find_static_overlays(is_static: np.ndarray, is_dynamic: np.ndarray) -> NDArray[np.bool_]:
    """Return the (H, W) mask of static overlays in a cine, such as a gray bar.

    A static component within the central columns of `is_dynamic` is the near field, not an overlay.
    """
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(is_static.astype(np.uint8))
    left = statistics[:, cv2.CC_STAT_LEFT]
    right = left + statistics[:, cv2.CC_STAT_WIDTH]
    first_column, last_column = np.quantile(is_dynamic.nonzero()[1], CENTRAL_COLUMN_QUANTILES)
    is_peripheral = (left < first_column) | (right > last_column)
    return is_static & is_peripheral[labels]


def _select_components(mask: np.ndarray, is_dynamic: np.ndarray) -> NDArray[np.uint8]:
    """Keep the large, thick connected components of an (H, W) mask.

    If a large component changes over time, the static components are overlays and are removed.
    """
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask)
    areas = np.append(0, statistics[1:, cv2.CC_STAT_AREA])  # label 0 is the background
    min_sector_area = MIN_SECTOR_AREA_FRACTION * mask.size
    dynamic_pixel_counts = np.bincount(labels[is_dynamic], minlength=len(areas))
    dynamic_component_areas = np.where(dynamic_pixel_counts > areas / 4, areas, 0)
    if dynamic_component_areas.max() >= min_sector_area:
        areas = dynamic_component_areas
    if areas.max() < min_sector_area:
        return np.zeros(mask.shape, np.uint8)

    edge_distance = cv2.distanceTransform(mask, cv2.DIST_L1, 3)
    min_edge_distance = MIN_THICKNESS_RATIO * edge_distance[labels == areas.argmax()].max()
    is_thick = np.bincount(labels[edge_distance >= min_edge_distance], minlength=len(areas)) > 0
    is_large = areas >= MIN_COMPONENT_AREA_RATIO * areas.max()
    return (is_thick & is_large).astype(np.uint8)[labels]
