"""EchoNet-Pediatric (Reddy et al., JASE 2023): A4C and PSAX videos with EF and tracings."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from echo_lightning.cardiac import contours
from echo_lightning.data import echonet, synthetic
from echo_lightning.data.echonet import FILE_LIST_NAME, TRACINGS_FILE_NAME
from echo_lightning.data.findings import Findings
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.splits import get_fold_split
from echo_lightning.data.study import Recording, Study
from echo_lightning.data.tables import Table
from echo_lightning.media import video
from echo_lightning.phantom import Scan

View = Literal["A4C", "PSAX"]

VIEWS: tuple[View, ...] = ("A4C", "PSAX")
FOLD_COUNT = 10
TRACING_COLUMNS = ["FileName", "X", "Y", "Frame"]
# Case-folded values of the `Frame` column that mark a phase as not traced.
MISSING_ES_MARKER = "no systolic"
MISSING_ED_MARKER = "no diastolic"
# The views of consecutive phantom visits. As in the real data, some lack a view or repeat one.
PHANTOM_VIEW_CYCLE: tuple[tuple[View, ...], ...] = (
    ("A4C", "PSAX"),
    ("A4C", "PSAX"),
    ("A4C", "A4C", "PSAX"),
    ("A4C",),
    ("A4C", "PSAX"),
    ("A4C", "PSAX"),
    ("PSAX",),
)


class EchoNetPediatric(EchoDataModule):
    """EchoNet-Pediatric, with one study per visit, which may have several videos of each view."""

    name = "echonet-pediatric"
    layout = f"A4C/ and PSAX/, each with {FILE_LIST_NAME}, {TRACINGS_FILE_NAME} and Videos/"
    published_folds = FOLD_COUNT

    @classmethod
    def holds(cls, directory: Path) -> bool:
        return any((directory / view / FILE_LIST_NAME).is_file() for view in VIEWS)

    def list_studies(self, directory: Path, findings: Findings) -> list[Study]:
        study_by_visit: dict[str, Study] = {}
        fold_by_patient: dict[str, int] = {}
        listed_paths = set()
        for view in VIEWS:
            view_directory = directory / view
            if not view_directory.exists():
                continue
            table = Table(view_directory / FILE_LIST_NAME, ["FileName", "EF", "Split"], findings)
            video_index = echonet.VideoIndex(view_directory / "Videos")
            outlines, markers = _read_tracings(view_directory / TRACINGS_FILE_NAME, findings)
            ef_values = table.parse_floats("EF")
            fold_values = table.parse_integers("Split")
            for row, name in enumerate(table.get_column("FileName")):
                path = video_index[name]
                name_parts = path.stem.split("-")
                if len(name_parts) != 3:
                    table.report_problem(row, f"FileName is {name!r}, not PATIENT-VISIT-NUMBER.avi")
                    continue
                if not 0 <= fold_values[row] < FOLD_COUNT:
                    cell = table.get_column("Split")[row]
                    table.report_problem(
                        row, f"Split must be a fold from 0 to {FOLD_COUNT - 1}, got {cell!r}"
                    )
                    continue
                patient = name_parts[0]
                visit = "-".join(name_parts[:2])
                fold = int(fold_values[row])
                ef = None if np.isnan(ef_values[row]) else float(ef_values[row])
                split = get_fold_split(fold, self.fold or 0, FOLD_COUNT)
                study = study_by_visit.setdefault(
                    visit, Study(visit, patient, split, (), ef, ef_method="area-length")
                )

                if path in listed_paths:
                    table.report_problem(row, f"{name} is listed twice; keep one row")
                listed_paths.add(path)
                first_fold = fold_by_patient.setdefault(patient, fold)
                if first_fold != fold:
                    table.report_problem(
                        row, f"patient {patient} is in two folds, {first_fold} and {fold}; keep one"
                    )
                if study.ef != ef:
                    table.report_problem(
                        row, f"EF is {ef}, but {study.ef} for another video of the visit"
                    )

                video_key = echonet.normalize_video_name(name)
                recording = _create_recording(
                    view, path, outlines.get(video_key, {}), markers.get(video_key)
                )
                study_by_visit[visit] = replace(study, recordings=(*study.recordings, recording))
        return list(study_by_visit.values())

    @classmethod
    def write_phantoms(cls, directory: Path, study_count: int, seed: int) -> None:
        """Write one visit per patient, with the views of `PHANTOM_VIEW_CYCLE`."""
        file_rows: dict[str, list[tuple]] = defaultdict(list)
        tracing_rows: dict[str, list[tuple]] = defaultdict(list)
        for view in VIEWS:
            (directory / view / "Videos").mkdir(parents=True)
        for index, _, heart, rng in synthetic.simulate_patients(study_count, seed):
            sex = "M" if index % 2 else "F"
            age = 12
            fold = index % FOLD_COUNT
            views = PHANTOM_VIEW_CYCLE[index % len(PHANTOM_VIEW_CYCLE)]
            for video_number, view in enumerate(views):
                name = f"P{seed}x{index:05}-V1-{video_number:06}.avi"
                scan = Scan(heart, view, rng)
                video.write_video(
                    directory / view / "Videos" / name, scan.render_frames(), scan.fps
                )
                file_rows[view].append((name, heart.ef, sex, age, "", "", fold))
                for frame in (scan.es, scan.ed):
                    outline = (
                        contours.convert_chords_to_outline(scan.compute_chords(frame))
                        .round()
                        .astype(int)
                    )
                    tracing_rows[view] += [(name, x, y, frame) for x, y in outline]
        file_columns = ["FileName", "EF", "Sex", "Age", "Weight", "Height", "Split"]
        for view in VIEWS:
            file_list = pd.DataFrame(file_rows[view], columns=file_columns)
            file_list.to_csv(directory / view / FILE_LIST_NAME, index=False)
            tracings = pd.DataFrame(tracing_rows[view], columns=TRACING_COLUMNS)
            tracings.to_csv(directory / view / TRACINGS_FILE_NAME, index=False)


def _read_tracings(
    path: Path, findings: Findings
) -> tuple[dict[str, echonet.Outlines], dict[str, str]]:
    """Read one view's optional tracings file.

    Returns:
        The cavity outlines of each video, and the missing-phase marker of each video that has
        one. Both are keyed by normalized video name.
    """
    if not path.exists():
        findings.notes.append(
            f"{path.parent.name}/{path.name} is missing, so that view has no masks"
        )
        return {}, {}
    table = Table(path, TRACING_COLUMNS, findings)
    names = table.get_column("FileName")
    frame_cells = [cell.casefold() for cell in table.get_column("Frame")]
    is_marker = np.array(
        [cell in (MISSING_ES_MARKER, MISSING_ED_MARKER) for cell in frame_cells], bool
    )
    markers = {
        echonet.normalize_video_name(names[row]): frame_cells[row]
        for row in np.flatnonzero(is_marker)
    }
    points = np.column_stack(
        [table.parse_floats("X", is_marker), table.parse_floats("Y", is_marker)]
    )
    outlines = {
        video_key: {frame: points[rows] for frame, rows in rows_by_frame.items() if len(rows) > 2}
        for video_key, rows_by_frame in echonet.group_tracing_rows(table, points, is_marker).items()
    }
    return outlines, markers


def _create_recording(
    view: str, path: Path, outlines: echonet.Outlines, missing_phase_marker: str | None
) -> Recording:
    """Create a recording. A single outline gets the phase that is not marked as missing."""
    recording = echonet.create_recording(view, path, outlines)
    if len(outlines) != 1 or not missing_phase_marker:
        return recording
    (frame,) = outlines
    if missing_phase_marker == MISSING_ES_MARKER:
        return replace(recording, ed=frame)
    return replace(recording, es=frame)
