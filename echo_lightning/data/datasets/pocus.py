"""The POCUS collection (Born et al., Applied Sciences 2021): lung videos from many sources."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from echo_lightning.data import synthetic
from echo_lightning.data.findings import Findings
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import Recording, Study
from echo_lightning.data.tables import Table
from echo_lightning.errors import require
from echo_lightning.media.video import VIDEO_SUFFIXES
from echo_lightning.phantom.surface import LungScan

METADATA_FILE_NAME = "dataset_metadata.csv"
VIDEO_DIRECTORY_NAME = "pocus_videos"
ANNOTATION_DIRECTORY_NAME = "structures"
PATIENT_COLUMN = "Patient ID / Name"
SOURCE_COLUMN = "Source ID"
SEVERITY_COLUMN = "Lung Severity Score"
PROBE_TYPES = ("convex", "linear")
# File names start with the diagnosis: regular, COVID-19, pneumonia or viral pneumonia.
CATEGORY_BY_PREFIX = {"reg": "normal", "cov": "abnormal", "pne": "abnormal", "vir": "abnormal"}
MISSING_VALUES = ("", "n/a", "na", "nan", "nd", "-", "?")


@dataclass(kw_only=True, eq=False)
class Pocus(EchoDataModule):
    """POCUS, with one study per video and optional labels in `structures/<video name>.nii.gz`.

    Args:
        folds: The number of patient-level cross-validation folds. The dataset has no split.
    """

    folds: int | None = 5

    name = "pocus"
    layout = f"{METADATA_FILE_NAME} and {VIDEO_DIRECTORY_NAME}/"

    @classmethod
    def holds(cls, directory: Path) -> bool:
        return (directory / VIDEO_DIRECTORY_NAME).is_dir()

    def list_studies(self, directory: Path, findings: Findings) -> list[Study]:
        require(self.folds, "pocus has no published split; set --data.folds 5")
        table = Table(directory / METADATA_FILE_NAME, ["Filename", PATIENT_COLUMN], findings)
        is_ungraded = np.array(
            [cell.casefold() in MISSING_VALUES for cell in table.get_column(SEVERITY_COLUMN)], bool
        )
        severities = table.parse_integers(SEVERITY_COLUMN, is_ungraded)
        require(table.get_column("Filename"), f"{table.path} has no rows, so no patient is known")
        rows_by_video = defaultdict(list)
        for row, name in enumerate(table.get_column("Filename")):
            rows_by_video[_normalize_video_name(name)].append(row)

        studies = []
        names_without_patient = []
        skipped_names = []
        for path in sorted((directory / VIDEO_DIRECTORY_NAME).glob("*/[!.]*")):
            category = CATEGORY_BY_PREFIX.get(path.name[:3].casefold())
            has_known_probe = path.parent.name.casefold() in PROBE_TYPES
            if not (category and has_known_probe and path.suffix.casefold() in VIDEO_SUFFIXES):
                skipped_names.append(path.name)
                continue
            rows = rows_by_video[_normalize_video_name(path.name)]
            patient, source, severity = _merge_metadata(table, rows, severities, path.stem)
            if not patient:
                names_without_patient.append(path.name)
            annotation_path = _get_annotation_path(directory, path.stem)
            recording = Recording(
                "LUNG",
                (path,),
                structure_labels_path=annotation_path if annotation_path.exists() else None,
            )
            studies.append(
                Study(
                    path.name,
                    patient or path.stem,
                    None,
                    (recording,),
                    category=category,
                    severity=severity,
                    source=source,
                )
            )
        findings.add_note(
            names_without_patient,
            f"Videos with no patient in {METADATA_FILE_NAME}, each treated as a separate patient",
        )
        findings.add_note(
            skipped_names, "Files that are not convex or linear videos of a known class, skipped"
        )
        return studies

    @classmethod
    def write_phantoms(cls, directory: Path, study_count: int, seed: int) -> None:
        """Write lung videos. Every second one has B-lines, and each probe type is one source."""
        rows = []
        for index, rng in synthetic.iter_study_rngs(study_count, seed):
            is_abnormal = index % 2 == 1
            severity = 1 + (index // 2) % 3 if is_abnormal else 0
            probe_type = "convex" if index % 10 < 8 else "linear"
            name = f"{'Cov' if is_abnormal else 'Reg'}_phantom_{index:05}"
            video_path = directory / VIDEO_DIRECTORY_NAME / probe_type / f"{name}.avi"
            scan = LungScan(severity, rng, is_convex=probe_type == "convex")
            synthetic.write_annotated_scan(scan, video_path, _get_annotation_path(directory, name))
            rows.append(
                {
                    "Filename": name,
                    "Label": "COVID-19" if is_abnormal else "regular",
                    SEVERITY_COLUMN: severity,
                    SOURCE_COLUMN: PROBE_TYPES.index(probe_type) + 1,
                    PATIENT_COLUMN: index + 1,
                }
            )
        pd.DataFrame(rows).to_csv(directory / METADATA_FILE_NAME, index=False)


def _merge_metadata(
    table: Table, rows: list[int], severities: NDArray[np.float64], video_name: str
) -> tuple[str | None, str | None, int | None]:
    """Merge the metadata rows of one video, and report conflicting patient ids.

    Args:
        table: The metadata table, of N rows.
        rows: The indices of the video's rows.
        severities: (N,) severity scores, NaN for ungraded rows.
        video_name: The video's name, for error messages.

    Returns:
        The first patient id, the first source and the last severity; None for any that is missing.
    """
    patient: str | None = None
    source: str | None = None
    severity: int | None = None
    for row in rows:
        row_patient = table.get_column(PATIENT_COLUMN)[row].casefold()
        if row_patient not in MISSING_VALUES:
            patient = patient or row_patient
            if row_patient != patient:
                table.report_problem(
                    row,
                    f"{video_name} has patient {row_patient!r} here, but {patient!r} in an "
                    "earlier row; keep one row",
                )
        source = source or table.get_column(SOURCE_COLUMN)[row] or None
        if not np.isnan(severities[row]):
            severity = int(severities[row])
    return patient, source, severity


def _get_annotation_path(directory: Path, video_name: str) -> Path:
    return directory / ANNOTATION_DIRECTORY_NAME / f"{video_name}.nii.gz"


def _normalize_video_name(name: str) -> str:
    """Return `name` case-folded and without a video suffix."""
    name = name.casefold()
    return Path(name).stem if name.endswith(VIDEO_SUFFIXES) else name
