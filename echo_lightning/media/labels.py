"""Reader for label images, which preserves their values and aligns them with their image."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from PIL import Image

from echo_lightning import media
from echo_lightning.errors import require
from echo_lightning.media import segmentation_file, still, tiff, volume
from echo_lightning.media.header import Frames
from echo_lightning.media.pixels import convert_to_uint8
from echo_lightning.media.volume import Geometry


def read_masks(path: Path, image_path: Path | None = None) -> Frames:
    """Read all frames of a file of cardiac masks, aligned as `read_labels` describes.

    A 3D Slicer segmentation is first restored to its uncropped size, with one label per structure.
    """
    if not segmentation_file.can_read(path):
        return read_labels(path, range(media.read_header(path).frame_count), image_path)
    mask = segmentation_file.read_label_volume(path, media.read_header(image_path or path))
    labels = sitk.GetArrayViewFromImage(mask)
    orientation = volume.get_orientation(mask)
    if image_path and volume.can_read(image_path):
        with volume.open_reader(image_path) as image_reader:
            labels = labels[::-1] if _has_reversed_frames(mask, image_reader) else labels
            labels = _resample_frames(labels, mask, image_reader)
            orientation = volume.get_orientation(image_reader)
    return np.array([orientation.orient_image(frame) for frame in labels])


def read_labels(path: Path, indices: Sequence[int], image_path: Path | None = None) -> Frames:
    """Read frames of a label file, in the same orientation as the annotated image's frames.

    Args:
        path: The label file.
        indices: T frame indices in the label file.
        image_path: The annotated file. If both files have a physical geometry, the labels are
            resampled to its grid. Otherwise they keep their size, and refer to its stored pixels.

    Returns:
        (T, H, W) label values.
    """
    if image_path is None or not volume.can_read(image_path):  # the image has no geometry
        if volume.can_read(path):
            return media.read_frames(path, indices)
        return _read_stored_values(path, indices)

    with volume.open_reader(image_path) as image_reader:
        if volume.can_read(path):
            labels = _resample_labels(path, indices, image_reader)
        else:
            labels = _read_stored_values(path, indices)
        orientation = volume.get_orientation(image_reader)
        return np.array([orientation.orient_image(frame) for frame in labels])


def _read_stored_values(path: Path, indices: Sequence[int]) -> Frames:
    """Read labels without grayscale conversion, which alters 16-bit values and palette indices."""
    if not (still.can_read(path) or tiff.can_read(path)):
        return media.read_frames(path, indices)
    media.read_header(path)  # rejects a damaged or oversized file
    with Image.open(path) as image:
        if not (_has_color_palette(image) or image.mode.startswith("I")):
            return media.read_frames(path, indices)
        pages = []
        for index in indices:
            image.seek(index)
            pages.append(np.array(image))
    labels = np.array(pages)
    max_label = labels.max()
    if max_label > 255:
        is_binary = np.all((labels == 0) | (labels == max_label))
        require(is_binary, f"{path}: labels must be at most 255, got {max_label}")
        labels = 255 * (labels > 0)
    return convert_to_uint8(labels, path)


def _has_color_palette(image: Image.Image) -> bool:
    """Return whether the image is indexed, with at least one palette entry that is not gray."""
    if image.mode != "P":
        return False
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    return bool(np.ptp(palette, axis=1).any())


def _resample_labels(path: Path, indices: Sequence[int], image_reader: Geometry) -> Frames:
    """Read frames of a label volume on the image's stored grid."""
    with volume.open_reader(path) as mask_reader:
        orientation = volume.get_orientation(mask_reader)
    if _has_reversed_frames(mask_reader, image_reader):
        last_index = mask_reader.GetSize()[2] - 1
        indices = [last_index - index for index in indices]
    labels = map(orientation.restore_image, media.read_frames(path, indices))
    return _resample_frames(labels, mask_reader, image_reader)


def _resample_frames(
    labels: Iterable[np.ndarray], mask_reader: Geometry, image_reader: Geometry
) -> Frames:
    """Resample a mask's stored (H, W) frames to the image's stored grid.

    If the two headers define no valid transform, the frames are returned as stored.
    """
    image_to_mask = _compute_grid_transform(mask_reader, image_reader)
    if image_to_mask is None:
        return np.array(list(labels))
    flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    size = image_reader.GetSize()[:2]
    return np.array([cv2.warpAffine(frame, image_to_mask, size, flags=flags) for frame in labels])


def _compute_grid_transform(
    mask_reader: Geometry, image_reader: Geometry
) -> NDArray[np.float64] | None:
    """Return the (2, 3) affine transform from image pixels to mask pixels, or None if invalid.

    A mask written from a plain array has a default header, which does not describe its position.
    The transform is therefore valid only if the mask covers the same physical area as the image,
    or is a calibrated crop of it.
    """
    image_axes, image_origin = _get_geometry(image_reader)
    mask_axes, mask_origin = _get_geometry(mask_reader)
    mask_to_physical = np.column_stack([mask_axes, mask_origin - image_origin])
    mask_to_image = np.linalg.pinv(image_axes) @ mask_to_physical
    if abs(np.linalg.det(mask_to_image[:, :2])) < 1e-6:  # the grids lie in different planes
        return None

    image_size = image_reader.GetSize()[:2]
    mask_size = mask_reader.GetSize()[:2]
    mask_spacing = mask_reader.GetSpacing()[:2]
    width, height = mask_size
    corners = np.array([[-0.5, -0.5, 1], [width - 0.5, height - 0.5, 1]]) @ mask_to_image.T
    # Distances from the mask's edges to the image's edges, in image pixels
    margins = np.concatenate([corners.min(0) + 0.5, image_size - corners.max(0) - 0.5])
    tolerance = max(np.abs(mask_to_image[:, :2]).max(), 1)  # one pixel of the coarser grid
    is_crop = (
        margins.min() >= -tolerance
        and mask_size != image_size
        and np.allclose(mask_spacing, image_reader.GetSpacing()[:2], rtol=1e-3)
        and (mask_spacing != (1, 1) or any(mask_origin != image_origin))
    )
    covers_same_area = np.abs(margins).max() <= tolerance
    if is_crop or covers_same_area:
        return np.asarray(cv2.invertAffineTransform(mask_to_image), float)
    return None


def _has_reversed_frames(mask_reader: Geometry, image_reader: Geometry) -> bool:
    """Return whether the grids align, and their third axes are stored in opposite orders."""
    if mask_reader.GetDimension() != 3 or image_reader.GetDimension() != 3:
        return False
    is_opposite = np.dot(mask_reader.GetDirection()[2::3], image_reader.GetDirection()[2::3]) < 0
    return (
        bool(is_opposite)
        and mask_reader.GetOrigin() != image_reader.GetOrigin()
        and _compute_grid_transform(mask_reader, image_reader) is not None
    )


def _get_geometry(reader: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """Return the (3, 2) physical displacements per pixel in x and y, and the (3,) origin."""
    affine = volume.get_affine(reader)
    return affine[:3, :2], affine[:3, 3]
