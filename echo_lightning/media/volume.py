"""Reader and writer for NIfTI, MetaImage and NRRD files, based on SimpleITK.

A file may have one non-singleton axis besides x and y, which is interpreted as time.
"""

import gzip
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from echo_lightning.errors import UserError, require
from echo_lightning.media.header import SPATIAL_VOLUME_MESSAGE, Frame, Frames, Header, validate_size
from echo_lightning.media.orientation import Orientation
from echo_lightning.media.pixels import convert_to_uint8, create_frame

SUFFIXES = (".nii", ".nii.gz", ".mhd", ".mha", ".nrrd", ".nhdr")
DETACHABLE_SUFFIXES = (".mhd", ".mha", ".nrrd", ".nhdr")  # the pixels may be in a second file
CHUNK_PIXELS = 2**27  # the most pixels to read at once, if the layout supports partial reads
MAX_COLOR_CHANNELS = 4  # with more components, each is a frame of a 3D Slicer sequence
MAX_VOXEL_ANISOTROPY = 3  # a third-axis spacing within this factor of the x spacing is a distance

# NRRD key-value pairs for the calibration that the standard fields cannot express
FRAME_RATE_KEY = "Cine_FrameRate"
PIXEL_ASPECT_KEY = "Cine_PixelAspect"
SPACING_UNIT_KEY = "Cine_SpacingUnit"  # "mm", or "pixel" if the spacing is unknown

Affine = NDArray[np.float64]  # (4, 4), from voxel indices (x, y, frame) to LPS coordinates
Geometry = sitk.Image | sitk.ImageFileReader  # both have a size, spacing, direction and origin


def can_read(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def read_header(path: Path) -> Header:
    """Read the header, and verify the data length: ITK pads a truncated NIfTI file with zeros."""
    with open_reader(path) as reader:
        width, height = reader.GetSize()[:2]
        frame_count = _count_frames(reader, path)
        validate_size(path, frame_count, height, width)
        if reader.HasMetaDataKey("vox_offset"):  # NIfTI
            pixel_bytes = math.prod(reader.GetSize()) * int(reader.GetMetaData("bitpix")) // 8
            expected_bytes = float(reader.GetMetaData("vox_offset")) + pixel_bytes
            require(
                _get_uncompressed_size(path) >= expected_bytes,
                _format_damage_message(path, "truncated"),
            )
        else:
            _read_frames(reader, frame_count - 1, frame_count)  # fails for a truncated file

    orientation = get_orientation(reader)
    spacing = reader.GetSpacing()[:2]
    if orientation.transpose:
        width, height = height, width
        spacing = spacing[::-1]
    is_calibrated = spacing != (1, 1)  # writers default to 1 mm
    if reader.HasMetaDataKey(SPACING_UNIT_KEY):
        is_calibrated = reader.GetMetaData(SPACING_UNIT_KEY) == "mm"
    return Header(
        frame_count,
        height,
        width,
        fps=_read_positive_number(reader, FRAME_RATE_KEY, path),
        spacing=spacing if is_calibrated else None,
        warning=_check_third_axis(reader),
        pixel_aspect=_read_positive_number(reader, PIXEL_ASPECT_KEY, path) or 1.0,
        orientation=orientation,
    )


def iter_frames(path: Path, indices: Sequence[int], color: bool = False) -> Iterator[Frame]:
    """Read the frames at the increasing `indices` in chunks, in their displayed orientation."""
    with open_reader(path) as reader:
        orientation = get_orientation(reader)
        frame_count = _count_frames(reader, path)
        chunk_length = frame_count
        if _can_read_partially(reader):
            chunk_length = max(CHUNK_PIXELS // math.prod(reader.GetSize()[:2]), 1)
        for chunk_index, chunk_indices in groupby(indices, lambda index: index // chunk_length):
            start = chunk_index * chunk_length
            chunk = _read_frames(reader, start, min(start + chunk_length, frame_count))
            # The value range is that of the whole chunk, so it does not depend on `indices`.
            chunk = convert_to_uint8(chunk, path)
            for pixels in chunk[[index - start for index in chunk_indices]]:
                yield create_frame(orientation.orient_image(pixels))


def get_orientation(reader: Geometry) -> Orientation:
    """Convert the direction matrix to an in-plane orientation, or to the identity if it has none.

    A writer with no orientation information stores the identity matrix. That is LPS in ITK, but
    RAS in nibabel, which ITK reports as a 180° rotation. A 180° rotation is therefore applied only
    if the origin is nonzero and, in NIfTI, the file has a qform.
    """
    dimension = reader.GetDimension()
    in_plane_direction = np.reshape(reader.GetDirection(), (dimension, dimension))[:2, :2]
    if abs(np.linalg.det(in_plane_direction)) < 0.5:  # the image does not lie in the x-y plane
        return Orientation()
    orientation = Orientation.from_matrix(in_plane_direction)
    lacks_qform = reader.HasMetaDataKey("qform_code") and reader.GetMetaData("qform_code") == "0"
    is_default = lacks_qform or not any(reader.GetOrigin()[:2])
    if is_default and orientation == Orientation(flip_x=True, flip_y=True):
        return Orientation()
    return orientation


def get_affine(reader: Geometry) -> Affine:
    """Return the transform of the first three axes. A 2D image lies in the plane z = 0."""
    dimension = reader.GetDimension()
    axes = np.reshape(reader.GetDirection(), (dimension, dimension)) * reader.GetSpacing()
    axis_count = min(dimension, 3)
    affine = np.eye(4)
    affine[:axis_count, :axis_count] = axes[:3, :3]
    affine[:axis_count, 3] = reader.GetOrigin()[:3]
    return affine


def compute_cine_grid(header: Header) -> tuple[Affine, tuple[int, int, int]]:
    """Return the transform and the (x, y, frame) size with which `write_cine` stores a recording.

    The voxels keep the order of the source file, and the transform applies `header.orientation`.
    The displayed top left pixel of frame 0 is the origin, and frames are axial slices 1 mm apart.
    """
    # The displayed positions of the first stored pixel, and of its neighbors along x and y
    points = header.orientation.orient_points(np.array([[0, 0], [1, 0], [0, 1]]), header.shape)
    affine = np.eye(4)
    affine[:2, :2] = ((points[1:] - points[0]) * header.pixel_size).T
    affine[:2, 3] = points[0] * header.pixel_size
    width, height = header.shape if header.orientation.transpose else header.shape[::-1]
    return affine, (width, height, header.frame_count)


def write_cine(path: Path, frames: Frames, header: Header, metadata: Mapping[str, str]) -> None:
    """Write a compressed NRRD file atomically, on the grid of `compute_cine_grid`.

    ITK's writer cannot select zlib's run-length strategy, which is faster on speckle.

    Args:
        path: The output file. Its directory is created if necessary.
        frames: (T, H, W) pixels or labels in the displayed orientation.
        header: The size of `frames`, and the calibration that `read_header` will return.
        metadata: Further key-value pairs for the file's header.
    """
    expected_shape = (header.frame_count, *header.shape)
    if frames.shape != expected_shape or frames.dtype != np.uint8:
        raise ValueError(
            f"expected a uint8 array of shape {expected_shape}, got {frames.dtype} {frames.shape}"
        )
    compressor = zlib.compressobj(1, wbits=16 + zlib.MAX_WBITS, strategy=zlib.Z_RLE)  # gzip
    partial_path = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial_path.open("wb") as file:
                file.write(_format_nrrd_header(header, metadata).encode("ascii"))
                for frame in frames:
                    file.write(compressor.compress(header.orientation.restore_image(frame).data))
                file.write(compressor.flush())
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"{path} could not be written ({error.strerror})") from error


def write_volume(path: Path, pixels: np.ndarray, spacing: tuple[float, float]) -> None:
    """Write (H, W) or (T, H, W) pixels with their (x, y) spacing in mm."""
    image = sitk.GetImageFromArray(pixels)
    image.SetSpacing((*spacing, 1.0)[: pixels.ndim])
    sitk.WriteImage(image, path)


@contextmanager
def open_reader(path: Path) -> Iterator[sitk.ImageFileReader]:
    """Yield a reader with its header loaded. Convert I/O errors in the context to `UserError`."""
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    try:
        reader.ReadImageInformation()
        yield reader
    except (RuntimeError, OSError, EOFError, zlib.error) as error:
        raise UserError(_format_damage_message(path, "truncated, or not an image")) from error


def _format_nrrd_header(header: Header, metadata: Mapping[str, str]) -> str:
    """Return the text that precedes the voxels in a file of `write_cine`."""
    affine, size = compute_cine_grid(header)
    *directions, origin = ("({},{},{})".format(*column) for column in affine[:3].T.tolist())
    calibration = {
        SPACING_UNIT_KEY: "mm" if header.spacing else "pixel",
        PIXEL_ASPECT_KEY: str(header.pixel_aspect),
    }
    if header.fps:
        calibration[FRAME_RATE_KEY] = str(header.fps)
    lines = [
        "NRRD0004",
        "type: unsigned char",
        "dimension: 3",
        "space: left-posterior-superior",
        "sizes: {} {} {}".format(*size),
        f"space directions: {' '.join(directions)}",
        "kinds: domain domain domain",
        "encoding: gzip",
        f"space origin: {origin}",
        *(f"{key}:={value}" for key, value in {**calibration, **metadata}.items()),
    ]
    return "\n".join(lines) + "\n\n"


def _read_positive_number(reader: sitk.ImageFileReader, key: str, path: Path) -> float | None:
    """Return the header's value for `key`, or None if it has no such key."""
    if not reader.HasMetaDataKey(key):
        return None
    text = reader.GetMetaData(key)
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    require(0 < value < math.inf, f"{path}: {key} must be a positive number, got {text!r}")
    return value


def _count_frames(reader: sitk.ImageFileReader, path: Path) -> int:
    """Return the length of the time axis, or raise `UserError` for several non-singleton axes."""
    axis_lengths = list(reader.GetSize()[2:])
    if reader.GetNumberOfComponents() > MAX_COLOR_CHANNELS:
        axis_lengths.append(reader.GetNumberOfComponents())
    require(sum(length > 1 for length in axis_lengths) <= 1, f"{path}: {SPATIAL_VOLUME_MESSAGE}")
    return math.prod(axis_lengths)


def _read_frames(reader: sitk.ImageFileReader, start: int, stop: int) -> np.ndarray:
    """Return frames `start` to `stop` as stored: (T, H, W), or (T, H, W, C) with color."""
    width, height = reader.GetSize()[:2]
    component_count = reader.GetNumberOfComponents()
    if _can_read_partially(reader):
        reader.SetExtractIndex([0, 0, start])
        reader.SetExtractSize([width, height, stop - start])
        return sitk.GetArrayFromImage(reader.Execute())
    pixels = sitk.GetArrayFromImage(reader.Execute())
    if component_count > MAX_COLOR_CHANNELS:
        return np.moveaxis(pixels.reshape(height, width, -1), 2, 0)[start:stop]
    channel_shape = (component_count,) if component_count > 1 else ()
    return pixels.reshape(-1, height, width, *channel_shape)[start:stop]


def _can_read_partially(reader: sitk.ImageFileReader) -> bool:
    """Return whether ITK's region extraction is safe. It corrupts memory for some layouts."""
    return reader.GetDimension() == 3 and reader.GetNumberOfComponents() == 1


def _check_third_axis(reader: sitk.ImageFileReader) -> str:
    """Return a warning if the spacing of the third axis suggests depth instead of time."""
    if reader.GetDimension() < 3 or reader.GetSize()[2] == 1:
        return ""
    x_spacing, _, z_spacing = reader.GetSpacing()[:3]
    is_distance = 1 / MAX_VOXEL_ANISOTROPY <= z_spacing / x_spacing <= MAX_VOXEL_ANISOTROPY
    if z_spacing == 1 or not is_distance:
        return ""
    return f"the third axis has a spacing of {z_spacing:.3g} mm, which suggests a 3D volume"


def _get_uncompressed_size(path: Path) -> int:
    """Return the uncompressed size of the file in bytes."""
    if path.suffix.lower() != ".gz":
        return path.stat().st_size
    with gzip.open(path) as file:  # reading to the end verifies the checksum
        return sum(len(block) for block in iter(lambda: file.read(2**20), b""))


def _format_damage_message(path: Path, cause: str) -> str:
    return f"{path}: the image is damaged ({cause}); replace it or remove it from the dataset"
