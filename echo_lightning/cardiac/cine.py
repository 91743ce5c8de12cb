"""The measurements of one apical cine, from which a study is measured without its pixels."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from echo_lightning.cardiac import contours, ejection, plausibility, strain
from echo_lightning.cardiac.beats import Beat, compute_cycle_length
from echo_lightning.cardiac.contours import Points
from echo_lightning.cardiac.masks import ATRIUM, LabelMap, MeasurementError
from echo_lightning.cardiac.strain import Endocardium
from echo_lightning.cardiac.view_geometry import (
    ViewGeometry,
    decode_cavities,
    encode_array,
    encode_cavities,
)
from echo_lightning.cardiac.volumes import CUBIC_MM_PER_ML, Cavity, compute_disc_volume

# A structure is cut off if more than this fraction of its outline is at or beyond the sector's
# edge. The cavity has a higher limit, because tracings commonly extrapolate a lateral wall.
MAX_CUT_FRACTION = 0.06
MAX_CAVITY_CUT_FRACTION = plausibility.MAX_EDGE_FRACTION
UNKNOWN_SPACING = "the pixel spacing is unknown"
NO_BEAT = "no beat was detected"


@dataclass(frozen=True, eq=False)
class CineMeasurement:
    """The measurements of one apical cine. A missing value is NaN.

    Attributes:
        geometry: The beats and their cavities, from which EF is measured.
        volume_curve: (T,) single-plane volume, in mL if `is_calibrated`, and otherwise in an
            arbitrary unit. At ED and ES it equals the `textbook` volume.
        strain_curve: (T,) longitudinal strain in percent, relative to ED.
        strain: End-systolic strain in percent, averaged over beats; negative for shortening.
        heart_rate: Beats per minute.
        atria: The left atrium in mm at each ES at which it is complete. Its `base` is at the
            mitral valve, and its `apex` on the roof.
        reasons: Why a value is missing, by `volume` (in mL), `strain`, `heart_rate` and
            `atrial_volume`. A value that was measured has no entry.
    """

    geometry: ViewGeometry
    volume_curve: NDArray[np.float64]
    strain_curve: NDArray[np.float64]
    strain: float
    heart_rate: float
    atria: Sequence[Cavity]
    reasons: Mapping[str, str]

    @property
    def view(self) -> str:
        """The view name, such as `A4C`."""
        return self.geometry.name

    @property
    def beats(self) -> Sequence[Beat]:
        """The ED and ES frame of each beat."""
        return self.geometry.beats

    @property
    def is_calibrated(self) -> bool:
        """Whether the pixel spacing is known."""
        return self.geometry.spacing is not None

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON types, with NaN for missing values and arrays rounded to 0.001."""
        return {
            "geometry": self.geometry.to_dict(),
            "volume_curve": encode_array(self.volume_curve),
            "strain_curve": encode_array(self.strain_curve),
            "strain": self.strain,
            "heart_rate": self.heart_rate,
            "atria": encode_cavities(self.atria),
            "reasons": dict(self.reasons),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Restore the result of `to_dict`."""
        return cls(
            ViewGeometry.from_dict(data["geometry"]),
            np.array(data["volume_curve"], float),
            np.array(data["strain_curve"], float),
            data["strain"],
            data["heart_rate"],
            decode_cavities(data["atria"]),
            dict(data["reasons"]),
        )


def measure_cine(
    view: ejection.View,
    label_maps: Mapping[int, LabelMap],
    sector_mask: NDArray[np.uint8],
    fps: float | None,
) -> CineMeasurement:
    """Measure the volume curve, strain, heart rate and left atrium of an apical cine.

    Args:
        view: The beats, the pixel spacing, and the cavity masks at ED and ES.
        label_maps: (H, W) labels by frame index: 1 is cavity, 2 myocardium and 3 atrium. Frames
            may be absent or invalid. The curves end at the last frame of these or of the beats.
        sector_mask: (H, W), 1 inside the sector.
        fps: Frames per second, which the heart rate requires.
    """
    geometry = ViewGeometry.from_view(view)
    beat_frames = [frame for beat in geometry.beats for frame in beat]
    frame_count = max([*label_maps, *beat_frames], default=-1) + 1
    endocardia = _trace_endocardia(view, geometry, label_maps)
    areas, lengths, axis_lengths = np.full((3, frame_count), np.nan)
    for frame, endocardium in endocardia.items():
        areas[frame] = endocardium.cavity.area
        lengths[frame] = endocardium.length
        axis_lengths[frame] = endocardium.cavity.length

    reasons = {} if view.spacing else {"volume": UNKNOWN_SPACING}
    strain_curve = np.full(frame_count, np.nan)
    es_strain = heart_rate = np.nan
    atria = []
    try:
        beats = _select_strain_beats(geometry, endocardia, sector_mask)
        strain_curve = strain.compute_strain_curve(lengths, beats, fps)
        es_strain = float(np.mean([strain_curve[beat.es] for beat in beats]))
    except MeasurementError as error:
        reasons["strain"] = str(error)
    try:
        heart_rate = _measure_heart_rate(geometry, areas, fps)
    except MeasurementError as error:
        reasons["heart_rate"] = str(error)
    try:
        atria = _trace_atria(geometry, label_maps, endocardia, sector_mask)
    except MeasurementError as error:
        reasons["atrial_volume"] = str(error)
    volume_curve = _compute_volume_curve(areas, axis_lengths, geometry)
    return CineMeasurement(
        geometry, volume_curve, strain_curve, es_strain, heart_rate, atria, reasons
    )


def _trace_endocardia(
    view: ejection.View, geometry: ViewGeometry, label_maps: Mapping[int, LabelMap]
) -> dict[int, Endocardium]:
    """Trace every frame that has a valid cavity. ED and ES default to the masks of `view`."""
    valve_normal = np.array([0.0, 1.0])  # without a beat, assume that the apex is up
    for ed_cavity, _ in list(geometry.cavities.values())[:1]:
        valve_normal = strain.estimate_valve_normal(ed_cavity)
    spacing = view.spacing or (view.pixel_aspect, 1.0)
    endocardia = {}
    for frame in sorted({*label_maps, *(frame for beat in geometry.beats for frame in beat)}):
        label_map = label_maps[frame] if frame in label_maps else view.masks[frame].astype(np.uint8)
        with suppress(MeasurementError):
            endocardia[frame] = Endocardium.from_labels(label_map, spacing, valve_normal)
    return endocardia


def _compute_volume_curve(
    areas: NDArray[np.float64], axis_lengths: NDArray[np.float64], geometry: ViewGeometry
) -> NDArray[np.float64]:
    """Compute the (T,) ellipsoid volumes 8A² / 3πL, scaled to the disc volumes at ED and ES."""
    volumes = 8 * areas**2 / (3 * np.pi * axis_lengths) / CUBIC_MM_PER_ML
    textbook_volumes = {
        frame: compute_disc_volume([cavity])
        for beat, cavities in geometry.cavities.items()
        for frame, cavity in zip(beat, cavities, strict=True)
    }
    ratios = {frame: volume / volumes[frame] for frame, volume in textbook_volumes.items()}
    curve = volumes * np.nan_to_num(strain.interpolate_frames(ratios, len(volumes)), nan=1)
    curve[list(textbook_volumes)] = list(textbook_volumes.values())
    return curve


def _select_strain_beats(
    geometry: ViewGeometry, endocardia: Mapping[int, Endocardium], sector_mask: NDArray[np.uint8]
) -> list[Beat]:
    """Return the beats with a complete endocardium, or raise a `MeasurementError` if none has."""
    beats = []
    reason = geometry.warning or NO_BEAT
    for beat in geometry.beats:
        if beat.ed not in endocardia or beat.es not in endocardia or beat in geometry.errors:
            reason = "the cavity at ED or ES is empty or fragmented, or has no mitral valve"
        elif beat.ed == beat.es:
            reason = NO_BEAT
        elif any(
            _is_cut_off(endocardia[frame].cavity, sector_mask, MAX_CAVITY_CUT_FRACTION)
            for frame in beat
        ):
            reason = "the ventricle is cut off by the sector or the image edge"
        else:
            beats.append(beat)
    if not beats:
        raise MeasurementError(reason)
    return beats


def _measure_heart_rate(
    geometry: ViewGeometry, areas: NDArray[np.float64], fps: float | None
) -> float:
    """Return the heart rate in beats per minute, or raise a `MeasurementError`."""
    if not fps:
        raise MeasurementError("the frame rate is unknown")
    cycle_length = compute_cycle_length(areas, geometry.beats)
    if geometry.warning or np.isnan(cycle_length):
        raise MeasurementError("the cine has no complete cardiac cycle")
    heart_rate = float(60 * fps / cycle_length)
    minimum, maximum = plausibility.HEART_RATE_RANGE
    if not minimum <= heart_rate <= maximum:
        raise MeasurementError(
            f"{heart_rate:.0f} beats per minute is outside {minimum} to {maximum}, so the frame "
            "rate is probably wrong"
        )
    return heart_rate


def _trace_atria(
    geometry: ViewGeometry,
    label_maps: Mapping[int, LabelMap],
    endocardia: Mapping[int, Endocardium],
    sector_mask: NDArray[np.uint8],
) -> list[Cavity]:
    """Return the atrium at each ES at which it is complete, or raise a `MeasurementError`."""
    if not geometry.spacing:
        raise MeasurementError(UNKNOWN_SPACING)
    atria = []
    reason = geometry.warning or NO_BEAT
    for _, es in geometry.beats:
        try:
            if es not in label_maps or not (mask := label_maps[es] == ATRIUM).any():
                raise MeasurementError("no left atrium was segmented at ES")
            if es not in endocardia:
                raise MeasurementError("the mitral valve was not found at ES")
            atrium = _trace_atrium(mask, endocardia[es].cavity.base, geometry.spacing)
            if _is_cut_off(atrium, sector_mask, MAX_CUT_FRACTION):
                raise MeasurementError("the left atrium is cut off by the sector or the image edge")
            atria.append(atrium)
        except MeasurementError as error:
            reason = str(error)
    if not atria:
        raise MeasurementError(reason)
    return atria


def _trace_atrium(mask: NDArray[np.bool_], valve: Points, spacing: tuple[float, float]) -> Cavity:
    """Trace an atrium, whose long axis runs from the center of the `valve` through its centroid."""
    try:
        outline = strain.trace_smooth_outline(mask, spacing)
    except MeasurementError as error:
        raise MeasurementError(f"the left atrium at ES is invalid: {error}") from error
    direction = outline.mean(0) - valve
    direction /= np.linalg.norm(direction)
    offsets = contours.find_line_intersections(outline, valve, direction)
    return Cavity(outline, valve + offsets[0] * direction, valve + offsets[-1] * direction, spacing)


def _is_cut_off(structure: Cavity, sector_mask: NDArray[np.uint8], max_fraction: float) -> bool:
    """Return whether over `max_fraction` of an outline is at or beyond the sector's edge.

    At the sector's bounding box, where a zoom or the depth cuts it, the limit is
    `MAX_CUT_FRACTION`.
    """
    points = structure.outline / structure.spacing
    margin = max(plausibility.EDGE_WIDTH * min(sector_mask.shape), 1) + 1
    x, y, width, height = cv2.boundingRect(sector_mask)
    box_distances = np.minimum(points - (x - 1, y - 1), (x + width, y + height) - points).min(1)
    edge_distances = plausibility.measure_edge_distances(points, sector_mask)
    return bool(
        np.mean(box_distances < margin) > MAX_CUT_FRACTION
        or np.mean(edge_distances < margin) > max_fraction
    )
