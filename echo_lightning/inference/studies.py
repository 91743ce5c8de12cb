"""The rows of `studies.csv`: each study's measurements, from its best clip of each view."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import pandas as pd

from echo_lightning.cardiac.cine import CineMeasurement
from echo_lightning.cardiac.study_measurement import measure_study
from echo_lightning.cardiac.volumes import VolumeMethod
from echo_lightning.evaluation import conformal
from echo_lightning.inference.results import ClipRecord, Entry
from echo_lightning.inference.view_recognition import RECOGNIZED_VIEWS

COLUMNS = (
    *("study", "status", "reason", "a4c_file", "a2c_file", "ef", "ef_low", "ef_high", "ef_method"),
    *("edv_ml", "esv_ml", "sv_ml", "la_volume_ml", "gls", "ef_a4c", "ef_a2c", "heart_rate"),
    "corrected",
)


class Candidate(NamedTuple):
    """A clip with an EF, and the entry that it belongs to."""

    entry: Entry
    clip: ClipRecord

    @property
    def rank(self) -> tuple[bool, int, bool, float]:
        """A sort key that is highest for the clip to be measured."""
        row = self.entry["row"]
        # Both terms are logarithms. A doubtful A2C is often a three-chamber view.
        score = math.log(self.clip["view_confidence"] or 1) - self.clip.get("instability", 0)
        is_calibrated = row["mm_per_pixel_x"] is not None
        warning_count = 0 if row["status"] == "ok" else len(row["reason"].split("; "))
        return self.clip.get("has_corrected_ef", False), -warning_count, is_calibrated, score


class StudyResult(NamedTuple):
    """One study.

    Attributes:
        row: Its row of `studies.csv`.
        selected_entries: The entries of the clips that were measured.
    """

    row: dict[str, Any]
    selected_entries: list[Entry]


def summarize_studies(entries: Iterable[Entry], margins: Mapping[str, float]) -> list[StudyResult]:
    """Group journal entries by study, and measure each study.

    Args:
        entries: The results of a model that predicts EF.
        margins: The model's EF margins, by protocol.
    """
    entries_by_study = defaultdict(list)
    for entry in entries:
        entries_by_study[entry["row"]["study"]].append(entry)
    return [
        _summarize_study(name, study_entries, margins)
        for name, study_entries in sorted(entries_by_study.items())
    ]


def _summarize_study(name: str, entries: list[Entry], margins: Mapping[str, float]) -> StudyResult:
    candidates = [
        Candidate(entry, clip)
        for entry in entries
        if pd.notna(entry["row"].get("ef"))
        for clip in entry["clips"]
        if clip.get("is_used") and clip["view"] in RECOGNIZED_VIEWS
    ]
    candidates.sort(key=lambda candidate: candidate.rank, reverse=True)
    row: dict[str, Any] = dict.fromkeys(COLUMNS) | {"study": name}
    if not candidates:
        row |= {"status": "skipped", "reason": _describe_failure(entries)}
        return StudyResult(row, [])

    is_segmented = "measurement" in candidates[0].clip
    if not is_segmented:  # two predictions of EF cannot be combined
        candidates = [item for item in candidates if item.entry is candidates[0].entry]
    best = {candidate.clip["view"]: candidate for candidate in reversed(candidates)}
    selected = [best[view] for view in RECOGNIZED_VIEWS if view in best]
    selected_entries = list({item.entry["number"]: item.entry for item in selected}.values())
    rows = [entry["row"] for entry in selected_entries]
    row |= {f"{clip['view'].lower()}_file": clip["name"] for _, clip in selected}
    warnings = [
        f"{clip_row['view']}: {clip_row['reason']}" if len(rows) > 1 else clip_row["reason"]
        for clip_row in rows
        if clip_row["reason"]
    ]
    needs_review = any(clip_row["status"] != "ok" for clip_row in rows)
    if file_warnings := list(_check_study_files(entries)):
        warnings += file_warnings
        needs_review = True
    notes: list[str] = []
    if is_segmented:
        values, warning, notes = _measure_clips([clip for _, clip in selected], margins)
        row |= values
        # `warning` repeats those of the clips, and adds any disagreement between the views.
        new_warnings = [text for text in warning.split("; ") if text not in "; ".join(warnings)]
        warnings += new_warnings
        needs_review |= bool(new_warnings)
    else:
        row |= {column: rows[0][column] for column in ("ef", "ef_low", "ef_high")}
        row["ef_method"] = conformal.REGRESSION_METHOD
    row["status"] = "review" if needs_review else "ok"
    row["reason"] = " ".join([*(["; ".join(warnings) + "."] if warnings else []), *notes])
    return StudyResult(row, selected_entries)


def _check_study_files(entries: Sequence[Entry]) -> Iterator[str]:
    """Yield warnings about a study's files, including those that were not selected."""
    view_counts: Counter[str] = Counter()
    for entry in entries:
        clips = entry["clips"]
        view_counts.update(clip["view"] for clip in clips if clip.get("is_grouped_by_directory"))
        if any(clip.get("has_unused_masks") for clip in clips):
            file, reason = entry["row"]["file"], entry["row"]["reason"]
            yield f"the edited masks of {file} were not measured ({reason})"
    if any(view_counts[view] > 1 for view in RECOGNIZED_VIEWS):
        yield (
            "its directory has several clips of one view and no identifiers, so they may belong to "
            "different patients; set their study in a manifest"
        )


def _measure_clips(
    clips: Sequence[ClipRecord], margins: Mapping[str, float]
) -> tuple[dict[str, Any], str, list[str]]:
    """Return the columns of one clip per view, a warning or "", and notes on missing values."""
    cines = [CineMeasurement.from_dict(clip["measurement"]) for clip in clips]
    study = measure_study(cines, cast(VolumeMethod, clips[0]["volume_method"]))
    result = study.ejection
    has_corrected_ef = any(clip["has_corrected_ef"] for clip in clips)
    margin = margins.get(conformal.format_protocol(result.method, result.view_names), math.nan)
    low, high = conformal.compute_bounds(result.ef, math.nan if has_corrected_ef else margin)
    values = {
        "ef": result.ef,
        "ef_low": low,
        "ef_high": high,
        "ef_method": result.method,
        "edv_ml": result.edv,
        "esv_ml": result.esv,
        "sv_ml": study.stroke_volume,
        "la_volume_ml": study.atrial_volume,
        "gls": study.gls,
        **{f"ef_{view.lower()}": ef for view, ef in study.ef_by_view.items()},
        "heart_rate": study.heart_rate,
        "corrected": any(clip["is_corrected"] for clip in clips),
    }
    notes = [
        f"EF is single-plane, since no {view} cine was measured."
        for view in RECOGNIZED_VIEWS
        if view not in result.view_names
    ]
    warning = "; ".join(filter(None, [result.reason, *study.warnings]))
    return values, warning, notes + study.notes


def _describe_failure(entries: Sequence[Entry]) -> str:
    """Explain why a study has no EF, by its first apical file if it has one."""
    for entry in entries:
        if any(clip["view"] in RECOGNIZED_VIEWS for clip in entry["clips"]):
            return f"No apical cine has an EF. {entry['row']['file']}: {entry['row']['reason']}."
    return "None of its files is a readable apical two- or four-chamber view."
