"""Timing, calibration and imaging mode from the tags of an ultrasound DICOM dataset."""

import hashlib
import math
import re
import unicodedata
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, uid
from pydicom.tag import Tag

from echo_lightning.errors import require
from echo_lightning.media.header import (
    COLOR_DOPPLER_MESSAGE,
    MULTIPLE_PANES_MESSAGE,
    SPATIAL_VOLUME_MESSAGE,
    Box,
    Header,
    validate_size,
)

# Values of Modality: ultrasound, other, secondary capture, or not stated
ACCEPTED_MODALITIES = ("US", "OT", "SC", "", None)
# Values of RegionSpatialFormat
SPATIAL_FORMAT_2D = 1
SPATIAL_FORMATS_TRACE = (2, 3)  # M-mode and spectral Doppler
# Values of RegionDataType
DATA_TYPE_COLOR_FLOW = 2
DATA_TYPES_LEGEND = (13, 14)  # gray bar and color bar
# Value of PhysicalUnitsXDirection and PhysicalUnitsYDirection
UNIT_CENTIMETERS = 3
# Bits of the fourth value of ImageType
COLOR_MODE_BITS = 0x0010 | 0x0100  # color Doppler and power Doppler
VOLUME_MODE_BITS = 0x0040 | 0x0400  # 3D rendering and spatially related frames
# Values of FrameIncrementPointer for frames that differ in position instead of time
SPATIAL_INCREMENT_TAGS = {Tag("SliceLocationVector"), Tag("GridFrameOffsetVector")}

PLACEHOLDER_ID_PATTERN = re.compile(
    r"0*|x+|na|none|null|noid|unknown|removed|redacted|test|patient(id)?|deidentified"
    r"|anon(ym(ous|i[sz]ed)?)?"
)
MAX_REGION_EXTENT_RATIO = 1.02  # of the image size; scanners exceed it by one or two pixels
MIN_PANE_AREA_RATIO = 0.25  # of the largest 2D region; a smaller region is a thumbnail


def parse_header(dataset: Dataset, path: Path) -> Header:
    """Build a `Header` from the tags of a dataset.

    Args:
        dataset: The tags. Pixel data is not needed.
        path: The dataset's file, for error messages.

    Raises:
        UserError: If the dataset is not a single 2D ultrasound image or cine.
    """
    require("Rows" in dataset, f"{path}: the file has no image; it may be a report or an index")
    is_ultrasound = dataset.get("Modality") in ACCEPTED_MODALITIES
    require(is_ultrasound, f"{path}: the modality is not ultrasound")
    frame_count = max(int(dataset.get("NumberOfFrames") or 1), 1)
    validate_size(path, frame_count, dataset.Rows, dataset.Columns)
    require(not _is_volume(dataset), f"{path}: {SPATIAL_VOLUME_MESSAGE}")

    regions = list(dataset.get("SequenceOfUltrasoundRegions") or ())
    image_regions = [
        region
        for region in regions
        if region.get("RegionSpatialFormat", SPATIAL_FORMAT_2D) == SPATIAL_FORMAT_2D
        and region.get("RegionDataType") not in DATA_TYPES_LEGEND
    ]
    trace_regions = [
        region for region in regions if region.get("RegionSpatialFormat") in SPATIAL_FORMATS_TRACE
    ]
    trace_area = _compute_largest_area(trace_regions)
    image_area = _compute_largest_area(image_regions)
    require(
        trace_area <= image_area or (image_regions and frame_count > 1),
        f"{path}: the file is a Doppler or M-mode trace, not a B-mode image",
    )
    require(not _has_multiple_panes(image_regions), f"{path}: {MULTIPLE_PANES_MESSAGE}")

    warning = ""
    has_color_region = any(
        region.get("RegionDataType") == DATA_TYPE_COLOR_FLOW for region in image_regions
    )
    if has_color_region or _get_mode_bits(dataset) & COLOR_MODE_BITS:
        warning = COLOR_DOPPLER_MESSAGE
    elif trace_area > MIN_PANE_AREA_RATIO * image_area:
        warning = "the screen also shows a Doppler or M-mode trace"

    box, spacing = _get_calibration(dataset, image_regions)
    if not regions:
        spacing = _parse_row_column_pair(dataset.get("PixelSpacing"))
    pixel_width, pixel_height = _parse_row_column_pair(dataset.get("PixelAspectRatio")) or (1, 1)
    trim = _get_trim_range(dataset, frame_count)
    return Header(
        frame_count,
        dataset.Rows,
        dataset.Columns,
        fps=_get_frame_rate(dataset, trim),
        spacing=spacing,
        region=box,
        warning=warning,
        pixel_aspect=pixel_width / pixel_height,
        trim=trim if len(trim) < frame_count else None,
    )


def hash_patient_id(dataset: Dataset) -> bytes | None:
    """Hash PatientID together with its issuer and the birth date, which disambiguate it.

    Returns:
        A SHA-256 digest, or None if PatientID is missing or a placeholder such as "anonymous".
    """
    patient_id, *qualifiers = (
        unicodedata.normalize("NFKC", str(dataset.get(keyword) or "")).strip().casefold()
        for keyword in ("PatientID", "IssuerOfPatientID", "PatientBirthDate")
    )
    if PLACEHOLDER_ID_PATTERN.fullmatch(re.sub(r"[\W_]", "", patient_id)):
        return None
    return hashlib.sha256(repr((patient_id, *qualifiers)).encode()).digest()


def _is_volume(dataset: Dataset) -> bool:
    """Return whether any tag marks the frames as a spatial volume instead of a time series."""
    return bool(
        dataset.get("SOPClassUID") == uid.EnhancedUSVolumeStorage
        or str(dataset.get("DimensionOrganizationType")).startswith("3D")
        or _get_mode_bits(dataset) & VOLUME_MODE_BITS
        or _get_increment_tags(dataset) & SPATIAL_INCREMENT_TAGS
    )


def _get_mode_bits(dataset: Dataset) -> int:
    """Parse the imaging mode bit mask, four hex digits in ImageType. Return 0 if it is invalid."""
    try:
        hex_digits = dataset.ImageType[3]
        return int(hex_digits, 16) if len(hex_digits) == 4 else 0
    except (AttributeError, IndexError, TypeError, ValueError):
        return 0


def _get_increment_tags(dataset: Dataset) -> set[int]:
    """Return the tags that FrameIncrementPointer lists, which define the frame axis."""
    return set(np.ravel(dataset.get("FrameIncrementPointer") or []).tolist())


def _get_trim_range(dataset: Dataset, frame_count: int) -> range:
    """Convert the one-based, inclusive StartTrim and StopTrim to zero-based frame indices.

    A trim that leaves fewer than two frames is ignored.
    """
    start = max(int(_parse_positive_float(dataset.get("StartTrim"))) - 1, 0)
    stop = min(int(_parse_positive_float(dataset.get("StopTrim"))) or frame_count, frame_count)
    return range(start, stop) if stop - start >= 2 else range(frame_count)


def _get_frame_rate(dataset: Dataset, trim: range) -> float | None:
    """Return the frames per second within `trim`, or None if no tag gives a valid rate.

    The acquisition intervals take precedence over the playback rates. FrameIncrementPointer
    selects between FrameTime and FrameTimeVector.
    """
    frame_times_ms = np.ravel(dataset.get("FrameTimeVector") or 0).astype(float)
    frame_times_ms = frame_times_ms[trim.start + 1 : trim.stop]
    mean_frame_time_ms = frame_times_ms.mean() if len(frame_times_ms) else 0
    intervals_ms = [dataset.get("FrameTime"), mean_frame_time_ms]
    if Tag("FrameTimeVector") in _get_increment_tags(dataset):
        intervals_ms.reverse()
    rates = [1000 / interval for interval in map(_parse_positive_float, intervals_ms) if interval]
    for keyword in ("CineRate", "RecommendedDisplayFrameRate"):
        rates.append(_parse_positive_float(dataset.get(keyword)))
    return next((rate for rate in rates if rate), None)


def _get_calibration(
    dataset: Dataset, image_regions: list[Dataset]
) -> tuple[Box | None, tuple[float, float] | None]:
    """Return the box and the (x, y) spacing in mm of the largest 2D region.

    Regions calibrated in centimeters take precedence. Both values are None if the region does not
    fit inside the image, which means that the image was resized after acquisition.
    """
    if not image_regions:
        return None, None
    largest_region = max(
        image_regions,
        key=lambda region: (_is_in_centimeters(region), _compute_area(_get_box(region))),
    )
    box = _get_box(largest_region)
    _, _, right, bottom = box
    extent_ratio = max(right / dataset.Columns, bottom / dataset.Rows)
    if not _compute_area(box) or extent_ratio > MAX_REGION_EXTENT_RATIO:
        return None, None
    # The sign gives the direction of the physical axis, not of the pixels.
    x_spacing_cm = _parse_positive_float(abs(largest_region.get("PhysicalDeltaX") or 0))
    y_spacing_cm = _parse_positive_float(abs(largest_region.get("PhysicalDeltaY") or 0))
    if x_spacing_cm and y_spacing_cm and _is_in_centimeters(largest_region):
        return box, (10 * x_spacing_cm, 10 * y_spacing_cm)
    return box, None


def _has_multiple_panes(image_regions: list[Dataset]) -> bool:
    """Return whether two 2D regions have similar areas and are mostly disjoint.

    A color Doppler box lies inside its B-mode region, so it does not count as a pane.
    """
    for first_box, second_box in combinations(map(_get_box, image_regions), 2):
        smaller_area, larger_area = sorted(map(_compute_area, (first_box, second_box)))
        left, top = map(max, first_box[:2], second_box[:2])
        right, bottom = map(min, first_box[2:], second_box[2:])
        overlap_area = _compute_area((left, top, right, bottom))
        if smaller_area > MIN_PANE_AREA_RATIO * larger_area and overlap_area < smaller_area / 2:
            return True
    return False


def _is_in_centimeters(region: Dataset) -> bool:
    return all(region.get(f"PhysicalUnits{axis}Direction") == UNIT_CENTIMETERS for axis in "XY")


def _get_box(region: Dataset) -> Box:
    """Convert a region's inclusive pixel bounds to a `Box`."""
    left, top, right, bottom = (
        int(region.get(f"RegionLocation{bound}") or 0)
        for bound in ("MinX0", "MinY0", "MaxX1", "MaxY1")
    )
    return left, top, right + 1, bottom + 1


def _compute_area(box: Box) -> int:
    left, top, right, bottom = box
    return max(right - left, 0) * max(bottom - top, 0)


def _compute_largest_area(regions: list[Dataset]) -> int:
    """Return the area in pixels of the largest region, or 0 if there is none."""
    return max((_compute_area(_get_box(region)) for region in regions), default=0)


def _parse_row_column_pair(values: Any) -> tuple[float, float] | None:
    """Convert a tag's (vertical, horizontal) sizes to (x, y); None unless both are positive."""
    sizes = [_parse_positive_float(value) for value in np.ravel(values or [])]
    return (sizes[1], sizes[0]) if len(sizes) == 2 and all(sizes) else None


def _parse_positive_float(value: Any) -> float:
    """Convert `value` to a float, or to 0 if it is missing, invalid, not positive or infinite."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        return 0
    return number if 0 < number < math.inf else 0
