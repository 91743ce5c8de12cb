"""CAMUS (Leclerc et al., IEEE TMI 2019): ED-to-ES sequences in two apical views."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from echo_lightning.cardiac.volumes import VolumeMethod
from echo_lightning.data import synthetic
from echo_lightning.data.findings import Findings
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import PHASES, MaskFile, Recording, Split, Study
from echo_lightning.data.tables import parse_numbers, read_text
from echo_lightning.errors import UserError, require
from echo_lightning.media import volume
from echo_lightning.phantom import Heart, Scan

VIEW_BY_CODE: dict[str, Literal["A2C", "A4C"]] = {"2CH": "A2C", "4CH": "A4C"}
SUBGROUP_BY_SPLIT: dict[Split, str] = {"train": "training", "val": "validation", "test": "testing"}
IMAGE_SUFFIXES = (".nii.gz", ".nii", ".mhd")
# The 2019 release has no validation split. Every ninth training patient gives 50 of its 450.
VALIDATION_INTERVAL = 9
METADATA_NAMES = {"imagequality": "image_quality", "sex": "sex", "age": "age"}  # by Info file key
IMAGE_QUALITIES = ("Poor", "Medium", "Good")  # from worst to best

PatientEntry = tuple[str, Path, Split | None]  # patient id, patient directory and split


class Camus(EchoDataModule):
    """The NIfTI release or the 2019 release of CAMUS, with one study per patient."""

    name = "camus"
    layout = "database_nifti/ and database_split/, or the 2019 release's training/ and testing/"

    @classmethod
    def holds(cls, directory: Path) -> bool:
        return any(
            _list_patient_directories(directory / name)
            for name in ("database_nifti", "training", "testing")
        )

    def list_studies(self, directory: Path, findings: Findings) -> list[Study]:
        ef_method: VolumeMethod
        if nifti_directories := _list_patient_directories(directory / "database_nifti"):
            splits = self._read_splits(directory, findings)
            entries = [(path.name, path, splits.get(path.name)) for path in nifti_directories]
            ef_method = "shared-height"
            if _list_patient_directories(directory / "training"):
                findings.notes.append("The 2019 release is also present but unused: its EFs differ")
        else:
            entries = _list_2019_patients(directory)
            # This release has higher EFs for the same patients, as Simpson's textbook method gives.
            ef_method = "textbook"

        studies = []
        empty_patients = []
        for patient, patient_directory, split in entries:
            if not any(patient_directory.iterdir()):
                empty_patients.append(patient)
                continue
            try:
                studies.append(_read_study(patient, patient_directory, split, ef_method))
            except UserError as error:
                findings.problems.append(str(error))
                findings.row_ids[str(error)] = {patient}  # lets `--data.exclude` drop the problem

        findings.add_note(empty_patients, "Empty patient directories, skipped")
        ids_without_sequence = [
            study.id
            for study in studies
            if any(len(recording.files) > 1 for recording in study.recordings)
        ]
        findings.add_note(
            ids_without_sequence,
            "Patients without sequences, whose video is two frames, ED then ES",
        )
        single_view_ids = [study.id for study in studies if len(study.recordings) < 2]
        findings.add_note(single_view_ids, "Patients with one view")
        return studies

    def _read_splits(self, directory: Path, findings: Findings) -> dict[str, Split]:
        """Read each patient's split from the NIfTI release's `subgroup_*.txt` files."""
        splits: dict[str, Split] = {}
        for split, subgroup in SUBGROUP_BY_SPLIT.items():
            path = _get_subgroup_path(directory, split)
            if not path.is_file():
                if self.folds is None:
                    findings.problems.append(f"{path} is missing; restore it, or use --data.folds")
                continue
            for entry in read_text(path).split():
                patient = entry.strip('",;').casefold()
                if not patient:
                    continue
                first_split = splits.setdefault(patient, split)
                if first_split != split:
                    findings.problems.append(
                        f"{path}: {patient} is in both {SUBGROUP_BY_SPLIT[first_split]} and "
                        f"{subgroup}; keep one"
                    )
                if not (directory / "database_nifti" / patient).is_dir():
                    findings.problems.append(
                        f"{path}: database_nifti/ has no directory for {entry!r}"
                    )
        return splits

    @classmethod
    def write_phantoms(cls, directory: Path, study_count: int, seed: int) -> None:
        """Write phantoms in the layout of the NIfTI release."""
        patients_by_split = defaultdict(list)
        for index, split, heart, rng in synthetic.simulate_patients(study_count, seed):
            patient = f"patient{index + 1:04}"
            patients_by_split[split].append(patient)
            _write_phantom_patient(directory / "database_nifti" / patient, index, heart, rng)
        (directory / "database_split").mkdir()
        for split, patients in patients_by_split.items():
            lines = [f"{patient}\n" for patient in patients]
            _get_subgroup_path(directory, split).write_text("".join(lines))


def _get_subgroup_path(directory: Path, split: Split) -> Path:
    return directory / "database_split" / f"subgroup_{SUBGROUP_BY_SPLIT[split]}.txt"


def _list_patient_directories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("patient*") if path.is_dir())


def _list_2019_patients(directory: Path) -> list[PatientEntry]:
    """List the patients of the 2019 release, with a validation split taken from `training/`."""
    entries: list[PatientEntry] = []
    for count, path in enumerate(_list_patient_directories(directory / "training"), start=1):
        entries.append((path.name, path, "val" if count % VALIDATION_INTERVAL == 0 else "train"))
    # Patient numbers restart in testing/, so a prefix keeps the ids unique.
    for path in _list_patient_directories(directory / "testing"):
        entries.append((f"testing-{path.name}", path, "test"))
    return entries


def _read_study(
    patient: str, directory: Path, split: Split | None, ef_method: VolumeMethod
) -> Study:
    """Read the views in a patient's `directory`. Raise a `UserError` if its files are invalid."""
    recordings = []
    ef_values = set()
    info_paths = []
    for view_code in VIEW_BY_CODE:
        if any(directory.glob(f"*_{view_code}*")):
            info_path = directory / f"Info_{view_code}.cfg"
            info_paths.append(info_path)
            info = _read_info_file(info_path)
            recordings.append(_read_recording(directory, view_code, info))
            ef_values |= {info[key] for key in ("ef", "lvef") if key in info}
    require(recordings, f"{directory} contains no 2CH or 4CH files")
    require(
        len(ef_values) < 2,
        f"{directory}: the Info files disagree about EF, got {sorted(ef_values)}; correct one",
    )
    ef = ef_values.pop() if ef_values else None
    metadata = _read_metadata(info_paths)
    return Study(
        patient, patient, split, tuple(recordings), ef, ef_method=ef_method, metadata=metadata
    )


def _read_metadata(info_paths: list[Path]) -> dict[str, str]:
    """Read a patient's sex and age, and the worst image quality of the views, from Info files."""
    values: dict[str, list[str]] = {name: [] for name in METADATA_NAMES.values()}
    for path in info_paths:
        for key, text in _iter_info_entries(path):
            if key.casefold() in METADATA_NAMES:
                values[METADATA_NAMES[key.casefold()]].append(text.capitalize())
    metadata = {name: texts[0] if texts else "" for name, texts in values.items()}
    qualities = [quality for quality in IMAGE_QUALITIES if quality in values["image_quality"]]
    if qualities:
        metadata["image_quality"] = qualities[0]
    return metadata


def _iter_info_entries(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the key and the text of each `key: value` line that has a value."""
    for line in read_text(path).splitlines():
        key, _, text = (part.strip() for part in line.partition(":"))
        if text:
            yield key, text


def _read_info_file(path: Path) -> dict[str, float]:
    """Read `ed`, `es`, `ef` and `lvef`, where present, from a file of `key: value` lines."""
    info: dict[str, float] = {}
    for key, text in _iter_info_entries(path):
        if key.casefold() in ("ed", "es", "ef", "lvef"):
            value = float(parse_numbers([text])[0])
            require(not np.isnan(value), f"{path}: {key} is {text!r}, which is not a number")
            first_value = info.setdefault(key.casefold(), value)
            require(
                first_value == value,
                f"{path} defines {key} twice, as {first_value:g} and {value:g}; keep one",
            )
    return info


def _read_recording(directory: Path, view_code: str, info: dict[str, float]) -> Recording:
    """Create one view's recording from its sequence, or else from its ED and ES images.

    Args:
        directory: The patient's directory.
        view_code: `2CH` or `4CH`.
        info: The values of the view's Info file.
    """
    prefix = f"{directory.name}_{view_code}"

    def find_image(*names: str) -> Path | None:
        paths = (
            directory / f"{prefix}_{name}{suffix}" for name in names for suffix in IMAGE_SUFFIXES
        )
        return next((path for path in paths if path.exists()), None)

    masks = {}
    for phase in PHASES:
        if mask_path := find_image(f"{phase}_gt"):
            masks[phase] = MaskFile(mask_path)

    paths: tuple[Path, ...]
    if sequence_path := find_image("half_sequence", "sequence"):
        info_path = directory / f"Info_{view_code}.cfg"
        require(info.keys() >= {"ed", "es"}, f"{info_path} must define the ED and ES frames")
        paths = (sequence_path,)
        # Frame numbers in the Info file are one-based.
        frames = {phase: int(info[phase.lower()]) - 1 for phase in PHASES}
        if sequence_mask_path := find_image("half_sequence_gt"):
            # A phase's separate mask file takes precedence.
            masks = {phase: MaskFile(sequence_mask_path, frames[phase]) for phase in PHASES} | masks
        is_reversed = frames["ED"] > frames["ES"]
        if is_reversed:
            last_frame = volume.read_header(sequence_path).frame_count - 1
            frames = {phase: last_frame - frame for phase, frame in frames.items()}
    else:
        paths = tuple(
            find_image(phase) or directory / f"{prefix}_{phase}.nii.gz" for phase in PHASES
        )
        frames = {"ED": 0, "ES": 1}
        is_reversed = False
    masks_by_frame = {frames[phase]: mask for phase, mask in masks.items()}
    view = VIEW_BY_CODE[view_code]
    return Recording(view, paths, is_reversed, frames["ED"], frames["ES"], masks_by_frame)


def _write_phantom_patient(
    directory: Path, study_index: int, heart: Heart, rng: np.random.Generator
) -> None:
    """Create a patient's `directory`, with the images, masks and Info file of both views."""
    directory.mkdir(parents=True)
    is_reversed = study_index % 4 == 3  # some real sequences are stored from ES to ED
    for view_code, view in VIEW_BY_CODE.items():
        scan = Scan(heart, view, rng, shape=(128, 144))
        systolic_frames = list(range(scan.ed, scan.ed + scan.systole_frame_count + 1))
        labels = np.stack([scan.labels(frame) for frame in systolic_frames])
        for suffix, sequence in (("", scan.render_frames(systolic_frames)), ("_gt", labels)):
            images = {
                "ED": sequence[0],
                "ES": sequence[-1],
                "half_sequence": sequence[::-1] if is_reversed else sequence,
            }
            for name, image in images.items():
                path = directory / f"{directory.name}_{view_code}_{name}{suffix}.nii.gz"
                volume.write_volume(path, image.astype(np.float32), scan.spacing)
        frame_count = len(systolic_frames)
        info = {
            "ED": frame_count if is_reversed else 1,
            "ES": 1 if is_reversed else frame_count,
            "NbFrame": frame_count,
            "Sex": "M" if study_index % 2 else "F",
            "Age": 60,
            "ImageQuality": "Good",
            "FrameRate": scan.fps,
            "EF": heart.shared_height_ef,
        }
        lines = [f"{key}: {value}\n" for key, value in info.items()]
        (directory / f"Info_{view_code}.cfg").write_text("".join(lines))
