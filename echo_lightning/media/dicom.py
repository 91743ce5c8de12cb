"""Reader for ultrasound DICOM files, based on pydicom.

Headers contain patient identifiers, so no error quotes header text, and only `read_text_tags`
returns any.
"""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile
from pydicom import Dataset, encaps, uid
from pydicom.pixels import (
    apply_color_lut,
    apply_modality_lut,
    apply_voi_lut,
    as_pixel_options,
    convert_color_space,
    get_decoder,
)

from echo_lightning.errors import UserError
from echo_lightning.media import dicom_tags, video
from echo_lightning.media.header import Frame, Header
from echo_lightning.media.pixels import create_frame

# Pillow is several times faster than GDCM, which is installed for lossless JPEG.
DECODING_PLUGINS = {
    uid.JPEGBaseline8Bit: "pillow",
    uid.RLELossless: "pydicom",
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "pylibjpeg"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "pyjpegls"),
}
PREAMBLE_LENGTH = 128
SIGNATURE = b"DICM"
FIRST_TAG_GROUPS = (b"\x02\x00", b"\x08\x00")  # a file with no preamble starts with one of these
PIXEL_DATA_TAGS = (b"\xe0\x7f\x10\x00", b"\x7f\xe0\x00\x10")  # little and big endian
EXPLICIT_PIXEL_DATA_VRS = (b"OB\0\0", b"OW\0\0", b"UN\0\0")

# pydicom's warnings quote header values. The filter is global because files are read in threads,
# where `catch_warnings` is not safe.
warnings.filterwarnings("ignore", module=r"pydicom|echo_lightning\.media\.dicom")


def can_read(path: Path) -> bool:
    """Detect DICOM by content as well as by suffix, since scanners use arbitrary file names."""
    with path.open("rb") as file:
        prefix = file.read(PREAMBLE_LENGTH + len(SIGNATURE))
    has_signature = prefix[PREAMBLE_LENGTH:] == SIGNATURE
    starts_with_tag = prefix[:2] in FIRST_TAG_GROUPS  # old files have no preamble
    return has_signature or starts_with_tag or path.suffix.lower() == ".dcm"


def read_header(path: Path) -> Header:
    """Parse the tags, and verify that the pixel data is complete."""
    with _open_dataset(path) as (dataset, file):
        header = dicom_tags.parse_header(dataset, path)
        if dataset.file_meta.TransferSyntaxUID in uid.MPEGTransferSyntaxes:
            # The size of the embedded video stream overrides the tags.
            stream_header = video.read_header(path, _extract_video(file))
            dataset.NumberOfFrames = stream_header.frame_count
            dataset.Rows, dataset.Columns = stream_header.shape
            header = dicom_tags.parse_header(dataset, path)
            return replace(header, fps=header.fps or stream_header.fps)
    next(iter_frames(path, [header.frame_count - 1]))  # a truncated file has no last frame
    return header


def iter_frames(path: Path, indices: Sequence[int], color: bool = False) -> Iterator[Frame]:
    """Decode the frames at the increasing `indices`, reading only their bytes from the file."""
    with _open_dataset(path) as (dataset, file):
        syntax = dataset.file_meta.TransferSyntaxUID
        if syntax in uid.MPEGTransferSyntaxes:
            yield from video.iter_frames(path, indices, color, _extract_video(file))
        elif syntax == uid.JPEGBaseline8Bit and "YBR" in dataset.PhotometricInterpretation:
            yield from _decode_ybr_jpeg(dataset, _seek_pixel_data(file), indices, color)
        else:
            grayscale_lut = _build_grayscale_lut(dataset)
            for pixels, properties in _decode_arrays(dataset, file, indices, path):
                yield _convert_frame(pixels, properties, dataset, grayscale_lut, color)


def read_identity(path: Path) -> tuple[int, bytes | None]:
    """Read the values that identify a file's pixel data and patient, for the leakage check.

    Returns:
        The byte offset of the pixel data (0 in a deflated file), and a digest of the patient's
        identifiers (None if PatientID is missing or a placeholder).
    """
    with _open_dataset(path) as (dataset, file):
        is_deflated = dataset.file_meta.TransferSyntaxUID == uid.DeflatedExplicitVRLittleEndian
        pixel_data_offset = 0 if is_deflated else file.tell()
        return pixel_data_offset, dicom_tags.hash_patient_id(dataset)


def read_text_tags(path: Path, keywords: Sequence[str]) -> dict[str, str]:
    """Read tags as text, which is empty for a missing tag. The values may identify a patient."""
    with _open_dataset(path) as (dataset, _):
        values = {keyword: dataset.get(keyword) for keyword in keywords}
        return {key: "" if value is None else str(value).strip() for key, value in values.items()}


def _decode_ybr_jpeg(
    dataset: Dataset, pixel_data: BinaryIO, indices: Sequence[int], color: bool
) -> Iterator[Frame]:
    """Decode YBR JPEG frames, the most common encoding, directly with Pillow.

    Decoding only the luma channel is several times faster than decoding color.
    """

    def decode_jpeg(encoded_frame: bytes, mode: str) -> NDArray[np.uint8]:
        image = JpegImageFile(io.BytesIO(encoded_frame))
        if image.size != (dataset.Columns, dataset.Rows):
            raise ValueError(f"the JPEG size {image.size} differs from Columns and Rows")
        image.draft(mode, None)
        return np.asarray(image.convert(mode))

    for encoded_frame in _iter_encoded_frames(dataset, pixel_data, indices):
        gray = decode_jpeg(encoded_frame, "L")
        rgb = decode_jpeg(encoded_frame, "RGB") if color else None
        yield Frame(gray, rgb)


def _iter_encoded_frames(
    dataset: Dataset, pixel_data: BinaryIO, indices: Sequence[int]
) -> Iterator[bytes]:
    """Yield the compressed bytes of the frames at the increasing `indices`.

    Other frames are skipped without reading them, unless the file has both several fragments per
    frame and no offset table.
    """
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    table_position = pixel_data.tell()
    has_offset_table = bool(encaps.parse_basic_offsets(pixel_data))
    fragment_count, fragment_positions = encaps.parse_fragments(pixel_data)
    pixel_data.seek(table_position)
    if fragment_count == frame_count:  # the offset table is not needed, and may be incorrect
        for index in indices:
            pixel_data.seek(fragment_positions[index])
            yield next(encaps.generate_fragments(pixel_data))
    elif has_offset_table:
        yield from (encaps.get_frame(pixel_data, index) for index in indices)
    else:
        frames = encaps.generate_frames(pixel_data, number_of_frames=frame_count)
        for previous_index, index in pairwise([-1, *indices]):
            frame = next(islice(frames, index - previous_index - 1, None), None)
            if frame is None:
                raise ValueError(f"frame {index} is missing")
            yield frame


def _decode_arrays(
    dataset: Dataset, file: BinaryIO, indices: Sequence[int], path: Path
) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    """Yield each frame's stored values and pydicom's image pixel properties for them."""
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError as error:
        # The name of an unregistered UID is the UID itself, which is header text.
        syntax_name = syntax.name if syntax.name != syntax else "a private transfer syntax"
        raise UserError(
            f"{path}: the compression ({syntax_name}) is not supported; export the file with "
            "JPEG compression"
        ) from error

    options = as_pixel_options(dataset, pixel_keyword="PixelData", raw=True)
    options["decoding_plugin"] = DECODING_PLUGINS.get(syntax, "")
    if decoder.is_encapsulated:
        # The codec defines the channel layout, regardless of PlanarConfiguration.
        options["planar_configuration"] = 0
        options |= {"number_of_frames": 1, "extended_offsets": None}
        for encoded_frame in _iter_encoded_frames(dataset, _seek_pixel_data(file), indices):
            yield decoder.as_array(encaps.encapsulate([encoded_frame]), index=0, **options)
        return

    source: Any
    if syntax == uid.DeflatedExplicitVRLittleEndian:  # a deflated file has no random access
        source = pydicom.dcmread(path).PixelData
    else:
        source = _seek_pixel_data(file)
    if not syntax.is_little_endian:
        deferred_dataset = pydicom.dcmread(path, defer_size=1024)
        options["pixel_vr"] = deferred_dataset.get_item("PixelData", keep_deferred=True).VR
    for index in indices:  # pydicom 3.0's iter_array decodes uncompressed YBR_FULL_422 incorrectly
        yield decoder.as_array(source, index=index, **options)


def _convert_frame(
    pixels: np.ndarray,
    properties: dict[str, Any],
    dataset: Dataset,
    grayscale_lut: NDArray[np.uint8] | None,
    color: bool,
) -> Frame:
    """Convert stored values of any bit depth and color space to an 8-bit frame.

    Args:
        pixels: (H, W) or (H, W, 3) stored values, from `_decode_arrays`.
        properties: Their image pixel properties, from `_decode_arrays`.
        dataset: The dataset, for its color palette.
        grayscale_lut: The result of `_build_grayscale_lut`.
        color: Whether to also convert YBR pixels to RGB.
    """
    color_space = str(properties["photometric_interpretation"])
    max_value = 2 ** properties["bits_stored"] - 1
    if color_space == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, dataset)
        # Some scanners store 8-bit values in 16-bit palette entries.
        red_palette = dataset.get("RedPaletteColorLookupTableData")
        has_8_bit_values = red_palette and not any(red_palette[1::2])
        max_value = 255 if has_8_bit_values else np.iinfo(pixels.dtype).max
    if grayscale_lut is not None:
        pixels = grayscale_lut.take(pixels, mode="wrap")
    elif max_value != 255 or pixels.dtype != np.uint8:
        pixels = np.rint(pixels * np.float32(255 / max_value)).clip(0, 255).astype(np.uint8)

    if color_space.startswith("YBR"):
        rgb = convert_color_space(pixels, "YBR_FULL", "RGB") if color else None
        return Frame(pixels[..., 0].copy(), rgb)
    return create_frame(255 - pixels if color_space == "MONOCHROME1" else pixels)


def _build_grayscale_lut(dataset: Dataset) -> NDArray[np.uint8] | None:
    """Build the lookup table from stored values to 8-bit display levels.

    Returns:
        A (2**BitsStored,) table, which negative stored values index from its end. None if the
        dataset has no usable VOI window or VOI LUT.
    """
    window_widths = np.ravel(dataset.get("WindowWidth") or 0).astype(float)
    has_window = window_widths[0] > 1 and dataset.get("WindowCenter") is not None
    has_voi = has_window or dataset.get("VOILUTSequence")
    if not has_voi or "MONO" not in dataset.PhotometricInterpretation or dataset.BitsStored > 16:
        return None
    stored_values = np.arange(2**dataset.BitsStored)
    if dataset.PixelRepresentation:  # two's complement
        stored_values[len(stored_values) // 2 :] -= len(stored_values)
    levels = apply_voi_lut(apply_modality_lut(stored_values, dataset), dataset).astype(float)
    if not np.ptp(levels):
        return None
    return np.rint(255 * (levels - levels.min()) / np.ptp(levels)).astype(np.uint8)


def _extract_video(file: BinaryIO) -> bytes:
    """Concatenate the pixel data fragments of an MPEG-2, H.264 or HEVC stream."""
    encaps.parse_basic_offsets(_seek_pixel_data(file))  # advances past the offset table
    return b"".join(encaps.generate_fragments(file))


def _seek_pixel_data(file: BinaryIO) -> BinaryIO:
    """Advance `file` from the tag of PixelData, where `_open_dataset` leaves it, to its value."""
    element_header = file.read(8)
    if element_header[:4] not in PIXEL_DATA_TAGS:
        raise ValueError("PixelData is missing")
    if element_header[4:] in EXPLICIT_PIXEL_DATA_VRS:
        file.read(4)  # the length field, which follows an explicit VR
    return file


@contextmanager
def _open_dataset(path: Path) -> Iterator[tuple[Dataset, BinaryIO]]:
    """Yield the tags and the open file, positioned at PixelData.

    An exception inside the context is converted to a `UserError` that quotes no header text.
    """
    with path.open("rb") as file:
        try:
            dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True)
            if "TransferSyntaxUID" not in dataset.file_meta:
                is_implicit_vr = dataset.original_encoding[0]
                dataset.file_meta.TransferSyntaxUID = (
                    uid.ImplicitVRLittleEndian if is_implicit_vr else uid.ExplicitVRLittleEndian
                )
            yield dataset, file
        except (UserError, MemoryError):
            raise
        except Exception as error:  # a damaged file can raise almost any exception type
            raise UserError(
                f"{path}: the DICOM file is damaged or truncated; export it again, or remove it"
            ) from error
