"""TMED-2 (Huang et al., 2022): still images, with an aortic stenosis grade for each study."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from echo_lightning.data import synthetic
from echo_lightning.data.findings import Findings
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.splits import SPLIT_NAMES
from echo_lightning.data.study import Recording, Split, Study
from echo_lightning.data.tables import Table
from echo_lightning.media import still
from echo_lightning.phantom.valve import Valve, ValveScan

REQUIRED_COLUMNS = [
    "query_key",
    "view_label",
    "diagnosis_label",
    "SourceFolder",
    "diagnosis_classifier_split",
]
CATEGORY_BY_DIAGNOSIS = {
    "no_as": "no_AS",
    "mild_as": "early_AS",
    "mildtomod_as": "early_AS",
    "moderate_as": "significant_AS",
    "severe_as": "significant_AS",
}
MISSING_DIAGNOSES = ("not_provided", "")
# The image `9999s1_4.png` belongs to study `9999s1` of patient `9999`.
IMAGE_NAME_PATTERN = re.compile(r"(?P<study>(?P<patient>\d+)s\d+)_")
DEFAULT_SPLIT_FILE = "DEV479/TMED2_fold0_labeledpart.csv"
IMAGE_DIRECTORY_NAME = "view_and_diagnosis_labeled_set/labeled"
OPTIONAL_PARENT_NAME = "approved_users_only"
PHANTOM_DIAGNOSES = ("no_AS", "mild_AS", "moderate_AS", "severe_AS")  # by grade
PHANTOM_IMAGE_SIZE = 112


@dataclass(kw_only=True, eq=False)
class Tmed2(EchoDataModule):
    """TMED-2, with one study per examination and one recording per image.

    Args:
        split_file: The CSV file of a published split, relative to the dataset's directory.
    """

    split_file: str = DEFAULT_SPLIT_FILE

    name = "tmed2"
    layout = f"DEV479/ and {IMAGE_DIRECTORY_NAME}/, which may be in {OPTIONAL_PARENT_NAME}/"

    @classmethod
    def holds(cls, directory: Path) -> bool:
        return _resolve_path(directory, IMAGE_DIRECTORY_NAME).is_dir()

    def list_studies(self, directory: Path, findings: Findings) -> list[Study]:
        table = Table(_resolve_path(directory, self.split_file), REQUIRED_COLUMNS, findings)
        recordings_by_study = defaultdict(list)
        metadata_by_study: dict[str, tuple[str, Split, str]] = {}  # patient, split and category
        skipped_images = []
        rows = zip(*map(table.get_column, REQUIRED_COLUMNS), strict=True)
        for row, (image_name, view, diagnosis, image_directory, split_name) in enumerate(rows):
            match = IMAGE_NAME_PATTERN.match(image_name)
            if not match:
                table.report_problem(
                    row, f"query_key is {image_name!r}; it must be like 9999s1_4.png"
                )
                continue
            split = SPLIT_NAMES.get(split_name.casefold())
            if split is None or diagnosis.casefold() in MISSING_DIAGNOSES:
                skipped_images.append(image_name)
                continue
            category = CATEGORY_BY_DIAGNOSIS.get(diagnosis.casefold())
            if category is None:
                table.report_problem(
                    row, f"diagnosis_label is {diagnosis!r}, which is not a TMED-2 label"
                )
                continue

            study_id = match["study"]
            metadata = (match["patient"], split, category)
            if metadata_by_study.setdefault(study_id, metadata) != metadata:
                table.report_problem(
                    row, f"study {study_id} has another diagnosis or split in an earlier row"
                )
            image_path = _resolve_path(directory, image_directory) / image_name
            recordings_by_study[study_id].append(Recording(view.upper(), (image_path,)))
        findings.add_note(skipped_images, "Images with no diagnosis or in no split, skipped")
        return [
            Study(study_id, patient, split, tuple(recordings_by_study[study_id]), category=category)
            for study_id, (patient, split, category) in metadata_by_study.items()
        ]

    @classmethod
    def write_phantoms(cls, directory: Path, study_count: int, seed: int) -> None:
        """Write aortic valves of each grade, with two to four PLAX and PSAX images per study."""
        image_directory = directory / IMAGE_DIRECTORY_NAME
        image_directory.mkdir(parents=True)
        split_path = directory / DEFAULT_SPLIT_FILE
        split_path.parent.mkdir(parents=True)
        rows = []
        for index, split, _, rng in synthetic.simulate_patients(study_count, seed):
            grade = index % len(PHANTOM_DIAGNOSES)
            diagnosis = PHANTOM_DIAGNOSES[grade]
            valve = Valve.create_random(grade, rng)
            for image_index in range(2 + index % 3):
                scan = ValveScan(
                    valve, "PSAX" if image_index % 2 else "PLAX", rng, PHANTOM_IMAGE_SIZE
                )
                image = scan.render_frames([scan.max_opening_frame])[0]
                image_name = f"{index + 1}s1_{image_index}.png"
                (image_directory / image_name).write_bytes(still.encode_png(image))
                rows.append((image_name, scan.view, diagnosis, IMAGE_DIRECTORY_NAME, split))
        pd.DataFrame(rows, columns=REQUIRED_COLUMNS).to_csv(split_path, index=False)


def _resolve_path(directory: Path, relative_path: str) -> Path:
    """Resolve a path under `OPTIONAL_PARENT_NAME` if it exists there, else under `directory`."""
    nested_path = directory / OPTIONAL_PARENT_NAME / relative_path
    return nested_path if nested_path.exists() else directory / relative_path
