"""Beat-by-beat ejection fraction of a study, with warnings about unreliable measurements."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from echo_lightning.cardiac.beats import Beat, find_beats, find_loop_beat, is_flat_or_noisy
from echo_lightning.cardiac.masks import Mask, MeasurementError, get_dominant_component
from echo_lightning.cardiac.volumes import Cavity, VolumeMethod, Volumes, compute_volumes

SHORT_AXIS_VIEW = "PSAX"
APICAL_VIEWS = ("A4C", "A2C", "A3C", "A5C")
# A user-defined view name is treated as apical unless it matches this pattern.
NON_APICAL_PATTERN = re.compile(r"LAX|SAX|PARASTERNAL|SUBCOSTAL|SUPRASTERNAL|IVC|LUNG|WRIST", re.I)
MIN_AXIS_COSINE = np.cos(np.radians(45))  # between the long axes at ED and ES
MAX_INVALID_MASK_FRACTION = 0.25  # above this, the area curve of a video is unreliable
MAX_EF_SPREAD = 15  # EF points between the highest and lowest beat of a study
# Foreshortening limits. Each flags under 1% of the CAMUS training and validation tracings.
MAX_LENGTH_DIFFERENCE = 0.28  # between two views' long axes at ED, relative to the longer
MAX_APEX_DESCENT = 0.2  # from ED to ES, relative to the long axis; a true apex is almost static
MIN_LOOP_ED_RATIO = 1.03  # a loop's ED area, relative to an interior peak that it replaces


class MeasurableView(Protocol):
    """What `measure` requires of a video. The members are described in `View`."""

    @property
    def name(self) -> str: ...

    @property
    def beats(self) -> Sequence[Beat]: ...

    @property
    def spacing(self) -> tuple[float, float] | None: ...

    @property
    def warning(self) -> str: ...

    def get_cavities(self, beat: Beat) -> tuple[Cavity, Cavity]: ...


@dataclass(frozen=True)
class View:
    """The cavity masks and beats of one video.

    Attributes:
        name: View name, such as `A4C`.
        masks: (H, W) masks by frame index. Only the ED and ES frames of `beats` are required.
        beats: The beats to measure.
        spacing: Pixel spacing (x, y) in mm.
        warning: Why `beats` is unreliable or empty.
        pixel_aspect: Pixel width divided by pixel height, used if `spacing` is None.
    """

    name: str
    masks: Mapping[int, Mask]
    beats: Sequence[Beat]
    spacing: tuple[float, float] | None = None
    warning: str = ""
    pixel_aspect: float = 1.0

    @classmethod
    def of_video(
        cls,
        name: str,
        masks: Mask,
        spacing: tuple[float, float] | None = None,
        fps: float | None = None,
    ) -> Self:
        """Create a view by detecting the beats in a segmented video.

        Args:
            name: View name, such as `A4C`.
            masks: (T, H, W) cavity masks.
            spacing: Pixel spacing (x, y) in mm.
            fps: Frames per second.
        """
        beats, warning = select_beats(compute_area_curve(masks), fps)
        return cls(name, dict(enumerate(masks)), beats, spacing, warning)

    def get_cavity(self, frame_index: int) -> Cavity:
        """Return the cavity in one frame, or raise a `MeasurementError` that names the frame."""
        spacing = self.spacing or (self.pixel_aspect, 1.0)
        try:
            return Cavity.from_mask(self.masks[frame_index], spacing)
        except MeasurementError as error:
            raise MeasurementError(f"{self.name} frame {frame_index}: {error}") from error

    def get_cavities(self, beat: Beat) -> tuple[Cavity, Cavity]:
        """Return the cavities at ED and ES, with consistent long axes.

        In a round cavity, a flat wall can be misidentified as the base. If the two axes differ by
        45 degrees or more, the less vertical one is aligned with the other.
        """
        ed_cavity = self.get_cavity(beat.ed)
        es_cavity = self.get_cavity(beat.es)
        if (
            self.name == SHORT_AXIS_VIEW
            or ed_cavity.direction @ es_cavity.direction > MIN_AXIS_COSINE
        ):
            return ed_cavity, es_cavity
        if ed_cavity.direction[1] > es_cavity.direction[1]:
            return ed_cavity, es_cavity.align_long_axis(ed_cavity.direction)
        return ed_cavity.align_long_axis(es_cavity.direction), es_cavity


@dataclass(frozen=True)
class EjectionResult:
    """The EF and volumes of a study. Each is a mean over `beats`, and NaN if there are none.

    Attributes:
        method: Full method name, such as `biplane textbook`.
        beats: Volumes of each measured beat, keyed by its index in `View.beats`.
        reason: Why the EF is missing or unreliable; empty if there is no warning.
        is_calibrated: Whether every measured view has a pixel spacing.
        view_names: Names of the measured views.
    """

    method: str = ""
    beats: dict[int, Volumes] = field(default_factory=dict)
    reason: str = ""
    is_calibrated: bool = False
    view_names: tuple[str, ...] = ()

    @property
    def ef(self) -> float:
        """The ejection fraction in percent."""
        return self._compute_mean("ef")

    @property
    def edv(self) -> float:
        """The end-diastolic volume in mL, or NaN without a pixel spacing."""
        return self._compute_mean("edv") if self.is_calibrated else np.nan

    @property
    def esv(self) -> float:
        """The end-systolic volume in mL, or NaN without a pixel spacing."""
        return self._compute_mean("esv") if self.is_calibrated else np.nan

    def _compute_mean(self, attribute_name: str) -> float:
        values = [getattr(volumes, attribute_name) for volumes in self.beats.values()]
        return float(np.mean(values)) if values else np.nan


def select_method(
    view_names: Sequence[str], method: VolumeMethod
) -> tuple[str, VolumeMethod, list[int]]:
    """Select the views to measure, and the volume method that they support.

    Args:
        view_names: The available views. Only the first occurrence of each name is used.
        method: The requested method. `area-length` falls back to `textbook` without a short-axis
            view.

    Returns:
        The full method name, such as `biplane textbook`; the supported method; and the indices of
        the selected views, which are empty if no view is apical.
    """
    unique_indices = [view_names.index(name) for name in dict.fromkeys(view_names)]
    apical_indices = [
        index for index in unique_indices if not NON_APICAL_PATTERN.search(view_names[index])
    ][:2]
    if not apical_indices:
        return "", method, []
    if method == "area-length":
        if SHORT_AXIS_VIEW in view_names:
            return method, method, [apical_indices[-1], view_names.index(SHORT_AXIS_VIEW)]
        method = "textbook"
    prefix = "biplane" if len(apical_indices) == 2 else "single-plane"
    return f"{prefix} {method}", method, apical_indices


def measure(views: Sequence[MeasurableView], method: VolumeMethod = "textbook") -> EjectionResult:
    """Measure the volumes and EF of a study in each beat.

    Beats of two views are paired in order, and those of the view with fewer beats are repeated.

    Args:
        views: The study's views, from which `select_method` selects.
        method: `textbook`, `shared-height` or `area-length`.

    Returns:
        The measurements. A beat that cannot be measured is omitted, and `reason` gives the cause.
    """
    method_name, method, indices = select_method([view.name for view in views], method)
    selected_views = [views[index] for index in indices]
    if not selected_views:
        return EjectionResult(reason="EF needs an apical view")

    reasons = [f"{view.name}: {view.warning}" for view in selected_views if view.warning]
    beat_counts = [len(view.beats) for view in selected_views]
    beat_count = max(beat_counts) if all(beat_counts) else 0
    beat_volumes: dict[int, Volumes] = {}
    long_axes = []  # (beats, views, 2): length and apex descent
    for beat_index in range(beat_count):
        try:
            ed_cavities, es_cavities = _get_beat_cavities(selected_views, beat_index)
            volumes = compute_volumes(ed_cavities, es_cavities, method)
            if volumes.ef <= 0:
                raise MeasurementError("the cavity is no smaller at ES than at ED")
            beat_volumes[beat_index] = volumes
            long_axes.append(list(map(_measure_long_axis, ed_cavities, es_cavities)))
        except MeasurementError as error:
            reasons.append(str(error))

    if beat_volumes:
        ef_spread = np.ptp([volumes.ef for volumes in beat_volumes.values()])
        if ef_spread > MAX_EF_SPREAD:
            reasons.append(f"EF differs by {ef_spread:.0f} points between beats")
        lengths, apex_descents = np.median(long_axes, axis=0).T
        reasons += _check_foreshortening(selected_views, lengths, apex_descents)
    reason = "; ".join(dict.fromkeys(reasons))
    is_calibrated = all(view.spacing for view in selected_views)
    view_names = tuple(view.name for view in selected_views)
    return EjectionResult(method_name, beat_volumes, reason, is_calibrated, view_names)


def _get_beat_cavities(
    views: Sequence[MeasurableView], beat_index: int
) -> tuple[list[Cavity], list[Cavity]]:
    """Return the ED cavities and the ES cavities of `views`. `beat_index` wraps in each view."""
    pairs = [view.get_cavities(view.beats[beat_index % len(view.beats)]) for view in views]
    return [ed for ed, _ in pairs], [es for _, es in pairs]


def _measure_long_axis(ed_cavity: Cavity, es_cavity: Cavity) -> tuple[float, float]:
    """Return the long-axis length at ED, and the apex's descent as a fraction of that length."""
    apex_descent = float((es_cavity.apex - ed_cavity.apex) @ ed_cavity.direction)
    return ed_cavity.length, apex_descent / ed_cavity.length


def _check_foreshortening(
    views: Sequence[MeasurableView],
    lengths: NDArray[np.float64],
    apex_descents: NDArray[np.float64],
) -> Iterator[str]:
    """Yield a warning for each view whose imaging plane probably misses the true apex.

    Such a view has a shortened long axis, and its apparent apex moves toward the base in systole.
    `lengths` and `apex_descents` hold the results of `_measure_long_axis` for each view.
    """
    for view, descent in zip(views, apex_descents, strict=True):
        if view.name != SHORT_AXIS_VIEW and descent > MAX_APEX_DESCENT:
            yield (
                f"{view.name} is probably foreshortened: its apex moves {descent:.0%} of the "
                "distance to the base"
            )
    if not all(view.spacing and view.name != SHORT_AXIS_VIEW for view in views):
        return
    length_difference = 1 - lengths.min() / lengths.max()
    if length_difference > MAX_LENGTH_DIFFERENCE:
        shortest_view = views[int(lengths.argmin())]
        longest_view = views[int(lengths.argmax())]
        yield (
            f"{shortest_view.name} is probably foreshortened: its long axis is "
            f"{length_difference:.0%} shorter than in {longest_view.name}"
        )


def compute_area_curve(masks: Mask) -> NDArray[np.float64]:
    """Compute the (T,) areas of (T, H, W) masks in pixels; NaN for an empty or fragmented mask."""
    areas = np.full(len(masks), np.nan)
    for frame_index, mask in enumerate(masks):
        with suppress(MeasurementError):
            areas[frame_index] = np.count_nonzero(get_dominant_component(mask))
    return areas


def select_beats(areas: NDArray[np.float64], fps: float | None = None) -> tuple[list[Beat], str]:
    """Select the beats to measure, falling back to the frames of largest and smallest area.

    Args:
        areas: (T,) cavity areas, with NaN for invalid masks.
        fps: Frames per second, which distinguishes a systole from a fragment or a drift.

    Returns:
        The beats, and a warning that is empty for complete beats, and for a single-beat or
        systole-only loop.
    """
    invalid_count = np.isnan(areas).sum()
    if invalid_count > MAX_INVALID_MASK_FRACTION * len(areas):
        return [], f"{invalid_count} of {len(areas)} masks are empty or fragmented"
    if len(areas) == 1:
        return [], "a beat cannot be detected in one frame"
    beats = find_beats(areas)
    if len(beats) < 2 and (loop_beat := find_loop_beat(areas, fps)):
        # In a single-beat loop, the only interior peak may be the pause before atrial contraction.
        is_filling_only = bool(beats) and beats[0].es < beats[0].ed
        if not beats or (
            is_filling_only and areas[loop_beat.ed] > MIN_LOOP_ED_RATIO * areas[beats[0].ed]
        ):
            return [loop_beat], ""
    if beats:
        warning = "the cavity's area is flat or noisy, so the detected beats are unreliable"
        return beats, warning if is_flat_or_noisy(areas) else ""
    fallback_beat = Beat(int(np.nanargmax(areas)), int(np.nanargmin(areas)))
    warning = "no complete beat, so the frames with the largest and smallest area were used"
    return [fallback_beat], warning
