"""Filters for `--data.only` and `--data.exclude`.

They run after the splits are assigned, so that dropping a study changes no other study's split.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from echo_lightning.data.findings import Findings
from echo_lightning.data.study import STRUCTURES, Split, Study
from echo_lightning.data.tables import normalize_id, read_text
from echo_lightning.media import Header

# A study id in a problem message: the word after "study", or the last directory of a path.
STUDY_ID_PATTERN = re.compile(r"(?<=study )[^\s:]+|(?<=/)[^/]+(?=/[^/]*$)")


@dataclass(frozen=True)
class RecordingFilter:
    """Conditions that a recording must meet to be used.

    Args:
        traced: Require its study to have segmentation masks.
        size: Required height and width, in pixels.
        fps: Required frame rate, rounded to the nearest integer.
        min_frames: Minimum frame count, inclusive.
        max_frames: Maximum frame count, inclusive.
    """

    traced: bool = False
    size: int | None = None
    fps: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None

    def filter_by_labels(
        self, studies: list[Study], findings: Findings, exempt_split: Split | None = None
    ) -> list[Study]:
        """Apply the `traced` condition, which opens no file.

        Args:
            studies: The studies to filter.
            findings: Receives a note on the dropped studies, and a problem for each emptied split.
            exempt_split: A split whose studies are kept even if they have no masks.

        Returns:
            The remaining studies.
        """
        selected_studies = [
            study
            for study in studies
            if not self.traced
            or study.split == exempt_split
            or any(map(study.has_label, STRUCTURES))
        ]
        self._report_dropped_studies(studies, selected_studies, findings)
        return selected_studies

    def filter_by_headers(self, studies: list[Study], findings: Findings) -> list[Study]:
        """Apply the conditions on size, frame rate and frame count.

        Args:
            studies: The studies to filter, with their headers read.
            findings: Receives a note on the dropped studies, and a problem for each emptied split.

        Returns:
            The studies that have a matching recording, without their other recordings.
        """
        has_header_conditions = replace(self, traced=False) != RecordingFilter()
        if not has_header_conditions:
            return studies
        selected_studies = []
        for study in studies:
            recordings = tuple(
                recording
                for recording in study.recordings
                if self._matches_header(recording.header)
            )
            if recordings:
                selected_studies.append(replace(study, recordings=recordings))
        self._report_dropped_studies(studies, selected_studies, findings)
        return selected_studies

    def _matches_header(self, header: Header) -> bool:
        return (
            (not self.size or header.shape == (self.size, self.size))
            and (not self.fps or round(header.fps or 0) == self.fps)
            and (not self.min_frames or header.frame_count >= self.min_frames)
            and (not self.max_frames or header.frame_count <= self.max_frames)
        )

    def _report_dropped_studies(
        self, studies: list[Study], selected_studies: list[Study], findings: Findings
    ) -> None:
        """Add a note on the studies that were not selected, and a problem per emptied split."""
        conditions = ", ".join(f"{name} {value}" for name, value in vars(self).items() if value)
        option = f"--data.only ({conditions})"
        selected_ids = {study.id for study in selected_studies}
        dropped_ids = [study.id for study in studies if study.id not in selected_ids]
        findings.add_note(dropped_ids, f"Left out by {option}")

        original_splits = {str(study.split) for study in studies}
        remaining_splits = {str(study.split) for study in selected_studies}
        for split in sorted(original_splits - remaining_splits):
            findings.problems.append(f"{option} leaves the {split} split empty; relax the filter")


def exclude_studies(studies: list[Study], path: Path, findings: Findings) -> list[Study]:
    """Drop the studies that an exclusion file lists.

    Args:
        studies: The studies to filter.
        path: A text or CSV file. The first cell of each line is a study id or a video's file
            name, in any letter case. The first line may be a header.
        findings: The problems of the excluded studies are removed from it. It receives a problem
            for each id that matches no study.

    Returns:
        The remaining studies.
    """
    cells = [re.split(r"[,;\t]", line)[0].strip(' "') for line in read_text(path).splitlines()]
    entries_by_key = {_normalize_key(cell): cell for cell in cells if cell}
    known_keys = {_normalize_key(study.id) for study in studies}
    # A study whose table row is invalid may be absent from `studies`, and named only in a problem.
    known_keys |= _remove_problems(findings, set(entries_by_key))

    entries = list(entries_by_key.values())
    unknown_entries = [entry for key, entry in entries_by_key.items() if key not in known_keys]
    if len(entries) > 2 and len(unknown_entries) == len(entries):
        findings.problems.append(
            f"{path}: none of its {len(entries):,} ids is in this dataset; if it belongs to "
            "another one, pass --data.exclude null"
        )
    else:
        possible_header = entries[0] if len(entries) > 1 else None
        findings.problems += [
            f"{path}: no study is called {entry!r}; correct or remove it"
            for entry in unknown_entries
            if entry != possible_header
        ]
    excluded_ids = [study.id for study in studies if _normalize_key(study.id) in entries_by_key]
    findings.add_note(excluded_ids, "Left out by --data.exclude")
    return [study for study in studies if _normalize_key(study.id) not in entries_by_key]


def _remove_problems(findings: Findings, excluded_keys: set[str]) -> set[str]:
    """Remove the problems that concern an excluded study, and return the keys that matched."""
    matched_keys: set[str] = set()
    remaining_problems = []
    for problem in findings.problems:
        study_ids = findings.row_ids.get(problem) or STUDY_ID_PATTERN.findall(problem)
        if keys := excluded_keys.intersection(map(_normalize_key, study_ids)):
            matched_keys |= keys
        else:
            remaining_problems.append(problem)
    findings.problems = remaining_problems
    return matched_keys


def _normalize_key(study_id: str) -> str:
    """Return a lookup key that ignores letter case, the path separator and an `.avi` suffix."""
    return normalize_id(study_id).replace("\\", "/").casefold().removesuffix(".avi")
