"""The measurements of a study, combined from those of its apical cines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from echo_lightning.cardiac.cine import CineMeasurement
from echo_lightning.cardiac.ejection import EjectionResult, measure, select_method
from echo_lightning.cardiac.volumes import VolumeMethod, compute_disc_volume

MAX_VIEW_EF_DIFFERENCE = 25  # points
MAX_HEART_RATE_RATIO = 1.4


@dataclass(frozen=True)
class StudyMeasurement:
    """The measurements of a study. A missing value is NaN.

    Attributes:
        ejection: EF and ventricular volumes; biplane with two views.
        stroke_volume: EDV − ESV in mL.
        atrial_volume: Left atrial volume at ES in mL; biplane with two views.
        gls: End-systolic longitudinal strain in percent, averaged over the views that have one.
        heart_rate: Beats per minute, averaged over the views that have one.
        ef_by_view: Single-plane EF in percent, by view name.
        notes: Why each missing value is missing, and which are single-plane or approximate.
        warnings: The ways in which two views disagree.
    """

    ejection: EjectionResult
    stroke_volume: float
    atrial_volume: float
    gls: float
    heart_rate: float
    ef_by_view: dict[str, float]
    notes: list[str]
    warnings: Sequence[str] = ()


def measure_study(
    cines: Sequence[CineMeasurement], method: VolumeMethod = "textbook"
) -> StudyMeasurement:
    """Measure a study from one or two apical cines.

    Args:
        cines: The study's cines. The first cine of each of the first two apical views is used.
        method: The formula of the ventricular volumes. The atrial volume is always `textbook`.
    """
    result = measure([cine.geometry for cine in cines], method)
    _, _, indices = select_method([cine.view for cine in cines], "textbook")
    cines = [cines[index] for index in indices]
    if not cines:
        return StudyMeasurement(
            result, np.nan, np.nan, np.nan, np.nan, {}, ["No measurements: no apical view."]
        )

    notes = []
    results_by_view = {cine.view: measure([cine.geometry], method) for cine in cines}
    if not result.beats:
        notes.append(f"No EF, ventricular volumes or stroke volume: {result.reason or 'no beat'}.")
    elif not result.is_calibrated:
        notes.append(f"No ventricular volumes or stroke volume: {_join_reasons(cines, 'volume')}.")
    if result.beats and len(cines) > 1 and not result.is_calibrated:
        notes.append("Biplane EF is approximate: the two views may have different scales.")
    notes += [
        f"No {view} EF: {view_result.reason or 'no beat'}."
        for view, view_result in results_by_view.items()
        if len(cines) > 1 and not view_result.beats
    ]

    atrial_volume = _compute_atrial_volume(cines)
    if np.isnan(atrial_volume):
        notes.append(f"No left atrial volume: {_join_reasons(cines, 'atrial_volume')}.")
    elif len(cines) == 1:
        notes.append(f"Left atrial volume is single-plane, from {cines[0].view} only.")

    strains = {cine.view: cine.strain for cine in cines if not np.isnan(cine.strain)}
    if not strains:
        notes.append(f"No strain: {_join_reasons(cines, 'strain')}.")
    elif len(strains) == 1:
        cause = f": {_join_reasons(cines, 'strain')}" if len(cines) > 1 else ""
        notes.append(f"Strain is from {next(iter(strains))} only{cause}.")

    heart_rates = [cine.heart_rate for cine in cines if not np.isnan(cine.heart_rate)]
    if not heart_rates:
        notes.append(f"No heart rate: {_join_reasons(cines, 'heart_rate')}.")

    return StudyMeasurement(
        ejection=result,
        stroke_volume=result.edv - result.esv,
        atrial_volume=atrial_volume,
        gls=float(np.mean(list(strains.values()) or np.nan)),
        heart_rate=float(np.mean(heart_rates or np.nan)),
        ef_by_view={view: view_result.ef for view, view_result in results_by_view.items()},
        notes=notes,
        warnings=list(_compare_views([item.ef for item in results_by_view.values()], heart_rates)),
    )


def _compare_views(efs: Sequence[float], heart_rates: Sequence[float]) -> Iterator[str]:
    """Yield a warning if two views probably show different states of the heart. NaN passes."""
    if np.ptp(efs) > MAX_VIEW_EF_DIFFERENCE:
        yield f"EF differs by {np.ptp(efs):.0f} points between the views"
    if heart_rates and max(heart_rates) > MAX_HEART_RATE_RATIO * min(heart_rates):
        yield (
            f"the views have heart rates of {min(heart_rates):.0f} and {max(heart_rates):.0f} "
            "beats per minute"
        )


def _compute_atrial_volume(cines: Sequence[CineMeasurement]) -> float:
    """Compute the mean disc volume over beats, paired as for EF; NaN if a view has no atrium."""
    counts = [len(cine.atria) for cine in cines]
    if not all(counts):
        return np.nan
    volumes = [
        compute_disc_volume([cine.atria[index % len(cine.atria)] for cine in cines])
        for index in range(max(counts))
    ]
    return float(np.mean(volumes))


def _join_reasons(cines: Sequence[CineMeasurement], key: str) -> str:
    """Join the distinct entries `key` of the cines' `reasons`, each followed by its views."""
    views_by_reason: dict[str, list[str]] = {}
    for cine in cines:
        if key in cine.reasons:
            views_by_reason.setdefault(cine.reasons[key], []).append(cine.view)
    return "; ".join(f"{reason} ({', '.join(views)})" for reason, views in views_by_reason.items())
