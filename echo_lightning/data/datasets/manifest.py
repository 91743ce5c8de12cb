"""A user's table with one row per file. docs/own-data.md lists its columns."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import pandas as pd

from echo_lightning.data import leakage, manifest_rows, synthetic
from echo_lightning.data.findings import Findings
from echo_lightning.data.fingerprints import hash_file_format_1
from echo_lightning.data.manifest_recordings import (
    create_stills_recording,
    create_video_recording,
    get_consistent_value,
)
from echo_lightning.data.manifest_rows import METADATA_KEY, ManifestRow
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.splits import parse_split, split_patients
from echo_lightning.data.study import DIAGNOSES, Split, Study
from echo_lightning.data.tables import Table, normalize_id
from echo_lightning.errors import require
from echo_lightning.media import video
from echo_lightning.phantom import valve

TABLE_FILE_NAMES = ("manifest.csv", "manifest.xlsx")
STUDY_COLUMNS = ("patient", "ef", "category", "infarcted", "ef_method", "severity", "source")

PhantomViews = tuple[Literal["PLAX", "PSAX"], ...]
PHANTOM_VIEWS: PhantomViews = ("PLAX", "PSAX")
# The phantoms that lack or repeat a view, by study index modulo `PHANTOM_VIEW_PERIOD`.
IRREGULAR_PHANTOM_VIEWS: dict[int, PhantomViews] = {5: ("PLAX",), 6: ("PLAX", "PSAX", "PLAX")}
PHANTOM_VIEW_PERIOD = 21


@dataclass(kw_only=True, eq=False)
class Manifest(EchoDataModule):
    """Studies listed in a table. `root` is the table, or a directory that contains `manifest.csv`.

    Args:
        view: The view of rows with an empty `view` column.
        split_seed: The seed of the split that is generated if the table has none.
        split_from: An earlier run's `patients.csv`, whose patients keep their splits.
        subgroups: Columns, such as `[site,sex]`, to add to the predictions and report metrics by.
    """

    view: str = "A4C"
    split_seed: int = 0
    split_from: str | None = None
    subgroups: tuple[str, ...] = ()

    name = "manifest"
    layout = "manifest.csv or manifest.xlsx; or the path of the table"
    default_split = "the table's split column"

    @classmethod
    def holds(cls, directory: Path) -> bool:
        return any((directory / name).is_file() for name in TABLE_FILE_NAMES)

    @property
    def directory(self) -> Path:
        root = super().directory
        return root.parent if root.is_file() else root

    def list_studies(self, directory: Path, findings: Findings) -> list[Study]:
        table, rows = manifest_rows.read_rows(self._find_table(), findings, self.subgroups)
        for column in ("patient", "study"):
            _unify_spelling(table, rows, column)
        rows_by_study = _group_rows_by_study(table, rows)
        studies = [
            self._create_study(study_id, study_rows, table)
            for study_id, study_rows in rows_by_study.items()
        ]
        if not any("patient" in row.cells for row in rows):
            findings.notes.append("The table names no patients, so each study is one patient")
        else:
            for study_rows in rows_by_study.values():
                if not any("patient" in row.cells for row in study_rows):
                    table.report_problem(
                        study_rows[0].row_index,
                        "patient is empty, so one patient's studies could be in different splits",
                    )
        if self.folds is None and not any("split" in row.cells for row in rows):
            return self._generate_splits(studies, findings)
        require(
            not self.split_seed and not self.split_from,
            "with a split column or folds, --data.split_from must be null and --data.split_seed 0",
        )
        return studies if self.folds else _apply_split_column(studies, rows_by_study, table)

    @classmethod
    def write_phantoms(cls, directory: Path, study_count: int, seed: int) -> None:
        """Write aortic valves of each grade. A few studies lack a view or repeat one."""
        (directory / "videos").mkdir()
        rows = []
        for index, _, _, rng in synthetic.simulate_patients(study_count, seed):
            patient = f"{index:05}"
            grade = index % len(valve.GRADES)
            aortic_valve = valve.Valve.create_random(grade, rng)
            views = IRREGULAR_PHANTOM_VIEWS.get(index % PHANTOM_VIEW_PERIOD, PHANTOM_VIEWS)
            for video_index, view in enumerate(views):
                scan = valve.ValveScan(aortic_valve, view, rng)
                path = f"videos/{patient}_{video_index}.avi"
                video.write_video(directory / path, scan.render_frames(), valve.FPS)
                labels = (patient, patient, scan.view, valve.GRADES[grade])
                rows.append((path, *labels, *scan.center, aortic_valve.radius / scan.spacing))
        label_columns = ["patient", "study", "view", "category"]
        columns = ["path", *label_columns, "valve_x", "valve_y", "valve_radius"]
        pd.DataFrame(rows, columns=columns).round(1).to_csv(
            directory / TABLE_FILE_NAMES[0], index=False
        )

    def _validate_directory(self) -> Path:
        return self.directory if super().directory.is_file() else super()._validate_directory()

    def _find_table(self) -> Path:
        root = super().directory
        if root.is_file():
            return root
        table_paths = [root / name for name in TABLE_FILE_NAMES if (root / name).is_file()]
        require(
            len(table_paths) == 1,
            f"{root} contains both {' and '.join(TABLE_FILE_NAMES)}; pass one as --data.root",
        )
        return table_paths[0]

    def _create_study(self, study_id: str, rows: list[ManifestRow], table: Table) -> Study:
        """Create a study without a split from its `rows`, and report their conflicting labels."""
        labels = {
            column: get_consistent_value(table, rows, column, f"study {study_id}")
            for column in STUDY_COLUMNS
        }
        if labels["infarcted"] is not None:
            implied_category = DIAGNOSES[bool(labels["infarcted"])]
            labels["category"] = labels["category"] or implied_category
            if labels["category"] in DIAGNOSES and labels["category"] != implied_category:
                table.report_problem(
                    rows[0].row_index, f"study {study_id}: infarcted contradicts category"
                )
        recordings = []
        still_rows_by_view = defaultdict(list)
        for row in rows:
            view = row.cells.get("view", self.view.upper())
            if "phase" in row.cells:
                still_rows_by_view[view].append(row)
            else:
                recordings.append(create_video_recording(view, row, table))
        for view, still_rows in still_rows_by_view.items():
            recordings.append(create_stills_recording(view, still_rows, table))
        fields = {column: value for column, value in labels.items() if value is not None}
        patient = fields.pop("patient", study_id)
        metadata = {}
        for name in self.subgroups:
            key = METADATA_KEY.format(name)
            metadata[name] = get_consistent_value(table, rows, key, f"study {study_id}") or ""
        return Study(study_id, patient, None, tuple(recordings), metadata=metadata, **fields)

    def _generate_splits(self, studies: list[Study], findings: Findings) -> list[Study]:
        """Keep the splits of `split_from`, and split the rest. Linked patients stay together."""
        require(
            self.split_seed >= 0, f"--data.split_seed must not be negative, got {self.split_seed}"
        )
        self.patient_files = defaultdict(set)
        for study in studies:
            self.patient_files[study.patient] |= {
                fingerprint.content for fingerprint in leakage.list_fingerprints(study)
            }
        previous_splits = self._read_previous_splits(studies, findings)
        require(
            not (previous_splits and self.split_seed),
            "--data.split_seed needs --data.split_from null",
        )

        merged_studies = leakage.merge_patients(studies)
        patient_groups = {
            study.patient: merged_study.patient
            for study, merged_study in zip(studies, merged_studies, strict=True)
        }
        group_splits = {}
        for patient, group in patient_groups.items():
            if split := previous_splits.get(patient.casefold()):
                group_splits[group] = split
        new_studies = [study for study in merged_studies if study.patient not in group_splits]
        new_splits = split_patients(new_studies, self.split_seed)
        # The leakage check rejects any of these patients that the model was trained on.
        is_trained = self.requirements and self.requirements.is_trained
        is_external_test = is_trained and not self.has_training_split
        if is_external_test:
            new_splits = dict.fromkeys(new_splits, "test")
        group_splits |= new_splits
        self.generated_split = {
            patient: previous_splits.get(patient.casefold()) or group_splits[group]
            for patient, group in patient_groups.items()
        }
        if new_splits:
            outcome = "are all test patients" if is_external_test else "were split 5:1:1"
            findings.notes.append(
                f"The table has no split, so {len(new_splits):,} new patients {outcome}"
            )
        return [replace(study, split=self.generated_split[study.patient]) for study in studies]

    def _read_previous_splits(
        self, studies: list[Study], findings: Findings
    ) -> dict[str, Split | None]:
        """Return `split_from` by patient, unless it shares no file with this table.

        Another site may use the same ids for other patients.
        """
        if not self.split_from:
            return {}
        table = Table(Path(self.split_from).expanduser(), ["patient", "split"], findings)
        splits = {
            normalize_id(patient.removeprefix("'")).casefold(): parse_split(table, "split", row)
            for row, patient in enumerate(table.get_column("patient"))
        }
        if "files" in table:
            previous_hashes = set(" ".join(table.get_column("files")).split())
            hashes = (content for files in self.patient_files.values() for content in files)
            has_common_file = any(f"h{content:x}" in previous_hashes for content in hashes)
        else:  # format 1 has hashes only in the checkpoint
            paths = (
                recording.source_paths[0] for study in studies for recording in study.recordings
            )
            known_hashes = self.requirements.format_1_hashes if self.requirements else ()
            has_common_file = not known_hashes or any(
                hash_file_format_1(path) in known_hashes for path in paths
            )
        if has_common_file:
            return splits
        findings.add_note(
            [patient for patient in self.patient_files if patient.casefold() in splits],
            "The table shares no file with --data.split_from, so equal ids count as other patients",
        )
        return {}


def _group_rows_by_study(table: Table, rows: list[ManifestRow]) -> dict[str, list[ManifestRow]]:
    """Group `rows` by study ID, which defaults to the path. Report and omit invalid rows."""
    rows_by_study = defaultdict(list)
    row_indices_by_path: dict[Path, int] = {}
    for row in rows:
        first_index = row_indices_by_path.setdefault(row.cells["path"], row.row_index)
        if first_index != row.row_index:
            first_line = table.get_line_number(first_index)
            table.report_problem(row.row_index, f"line {first_line} lists the same file; keep one")
        elif "phase" in row.cells and "study" not in row.cells:
            table.report_problem(
                row.row_index, "phase needs a study, which joins its ED and ES stills"
            )
        else:
            path = table.get_column("path")[row.row_index].replace("\\", "/")
            rows_by_study[row.cells.get("study") or path].append(row)
    return rows_by_study


def _unify_spelling(table: Table, rows: list[ManifestRow], column: str) -> None:
    """Unify IDs in `column` that differ only in letter case.

    IDs that differ only in leading zeros are ambiguous, and are reported as problems.
    """
    first_rows: dict[str, ManifestRow] = {}
    for row in rows:
        if column not in row.cells:
            continue
        identifier = row.cells[column]
        first_row = first_rows.setdefault(identifier.casefold().lstrip("0"), row)
        first_identifier = first_row.cells[column]
        if first_identifier.casefold() != identifier.casefold():
            first_line = table.get_line_number(first_row.row_index)
            table.report_problem(
                row.row_index,
                f"is {column} {identifier} the same as {first_identifier} on line {first_line}? "
                "Use one spelling, or rename one",
            )
        row.cells[column] = first_identifier


def _apply_split_column(
    studies: list[Study], rows_by_study: dict[str, list[ManifestRow]], table: Table
) -> list[Study]:
    """Return `studies` with their patients' splits. Report missing and conflicting splits."""
    rows_by_patient: dict[str, list[ManifestRow]] = defaultdict(list)
    for study in studies:
        rows_by_patient[study.patient] += rows_by_study[study.id]
    splits = {
        patient: get_consistent_value(table, rows, "split", f"patient {patient}")
        for patient, rows in rows_by_patient.items()
    }
    for patient, split in splits.items():
        if split is None:
            table.report_problem(
                rows_by_patient[patient][0].row_index,
                "split is empty; set it for every patient, or for none",
            )
    return [replace(study, split=splits[study.patient]) for study in studies]
