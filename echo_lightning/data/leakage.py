"""Detection of studies that belong in one split: those with identical files or DICOM patient."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from scipy.cluster.hierarchy import DisjointSet

from echo_lightning.data.fingerprints import Fingerprint, get_fingerprint
from echo_lightning.data.study import Study

# A PatientID that exceeds either limit is taken as a placeholder that an anonymizer wrote.
MAX_PATIENT_ID_FRACTION = 0.8  # of the studies that have a PatientID
MAX_NAMES_PER_PATIENT_ID = 10  # distinct patient names in the dataset's table

FingerprintKey = int | bytes  # a content hash, or a PatientID digest


def list_fingerprints(study: Study) -> list[Fingerprint]:
    """List the fingerprints of the study's files.

    A missing file raises no error here, because `validation.inspect_files` reports it.
    """
    fingerprints: list[Fingerprint] = []
    for recording in study.recordings:
        with suppress(FileNotFoundError, IsADirectoryError):
            fingerprints += map(get_fingerprint, recording.source_paths)
    return fingerprints


def index_studies(studies: Sequence[Study]) -> dict[FingerprintKey, list[Study]]:
    """Group studies by content hash and PatientID, ignoring empty files and placeholder ids."""
    studies_by_content: dict[FingerprintKey, list[Study]] = defaultdict(list)
    studies_by_patient: dict[FingerprintKey, list[Study]] = defaultdict(list)
    for study in studies:
        fingerprints = list_fingerprints(study)
        for content in {fingerprint.content for fingerprint in fingerprints} - {0}:
            studies_by_content[content].append(study)
        for patient in {fingerprint.patient for fingerprint in fingerprints if fingerprint.patient}:
            studies_by_patient[patient].append(study)

    identified_count = sum(map(len, studies_by_patient.values()))
    return studies_by_content | {
        patient: patient_studies
        for patient, patient_studies in studies_by_patient.items()
        if not _is_placeholder(patient_studies, identified_count)
    }


def merge_patients(studies: Sequence[Study]) -> list[Study]:
    """Merge patients that have a file or a PatientID in common, so that no split separates them.

    Returns:
        The studies in their original order. Each group of linked patients takes the group's
        lexicographically smallest name.
    """
    groups = DisjointSet()
    for first_study, *linked_studies in index_studies(studies).values():
        for study in linked_studies:
            if study.patient != first_study.patient:
                groups.add(first_study.patient)
                groups.add(study.patient)
                groups.merge(first_study.patient, study.patient)
    merged_names: dict[str, str] = {}
    for group in groups.subsets():
        merged_names |= dict.fromkeys(group, min(group))
    return [
        replace(study, patient=merged_names[study.patient])
        if study.patient in merged_names
        else study
        for study in studies
    ]


def find_leaks(studies: Sequence[Study]) -> Iterator[str]:
    """Yield a problem for each pair of studies that a file or a PatientID links across splits."""
    reported_pairs = set()
    studies_by_key = index_studies([study for study in studies if study.split])
    for key, (first_study, *linked_studies) in studies_by_key.items():
        cause = "the same DICOM PatientID" if isinstance(key, bytes) else "identical files"
        for study in linked_studies:
            if study.split != first_study.split and (first_study, study) not in reported_pairs:
                reported_pairs.add((first_study, study))
                yield (
                    f"study {first_study.id} ({first_study.split}) and study {study.id} "
                    f"({study.split}) have {cause}; keep both in one split, or list one in "
                    "--data.exclude"
                )


def _is_placeholder(studies: Sequence[Study], identified_count: int) -> bool:
    """Return whether the PatientID common to `studies` is too frequent to be one real patient.

    Args:
        studies: All studies with this PatientID.
        identified_count: The number of studies in the dataset that have any PatientID.
    """
    if len({study.patient for study in studies}) == 1:
        return False
    # A study without a patient in the table uses its id as the patient name.
    patient_names = {study.patient for study in studies if study.patient != study.id}
    is_too_frequent = len(studies) > max(MAX_PATIENT_ID_FRACTION * identified_count, 2)
    return is_too_frequent or len(patient_names) > MAX_NAMES_PER_PATIENT_ID
