from collections import Counter

import pandas as pd
import pytest

from echo_lightning import media, workflows
from echo_lightning.errors import UserError

METADATA_FILE_NAME = "dataset_metadata.csv"


def test_videos_of_one_patient_are_in_one_fold(copy_phantoms, list_studies):
    directory = copy_phantoms("pocus")
    metadata = pd.read_csv(directory / METADATA_FILE_NAME, dtype=str)
    metadata["Patient ID / Name"] = ["P1", "p1", "n/A", *"234567899"]
    metadata["Filename"] = metadata["Filename"].str.upper()
    metadata.to_csv(directory / METADATA_FILE_NAME, sep=";", index=False)
    (directory / "pocus_videos" / "label_uncertain").mkdir()
    (directory / "pocus_videos" / "label_uncertain" / "Cov_1.avi").touch()

    studies = workflows.check("pocus", directory)
    assert len({study.patient for study in studies}) == 10
    assert len({(study.patient, study.split) for study in studies}) == 10
    assert {(study.category, study.severity > 0) for study in studies} == {
        ("normal", False),
        ("abnormal", True),
    }
    _, findings = list_studies("pocus", directory)
    assert len(findings.notes) == 2


def test_missing_metadata_file_is_rejected(copy_phantoms):
    """Without patient ids, one patient's videos could be in different folds."""
    directory = copy_phantoms("pocus")
    (directory / METADATA_FILE_NAME).unlink()
    with pytest.raises(UserError, match=f"{METADATA_FILE_NAME}: the file is missing"):
        workflows.check("pocus", directory)


def test_real_dataset_has_expected_counts_and_decodable_formats(real_data_directory, list_studies):
    studies, findings = list_studies("pocus", real_data_directory / "pocus")
    assert len(studies) == 106
    assert len({study.patient for study in studies}) == 64
    assert findings.problems == []
    category_counts = Counter(study.category for study in studies if study.source == "18")
    assert category_counts == {"normal": 15, "abnormal": 25}
    assert sum(study.has_label("severity") for study in studies) == 64

    video_paths = [study.recordings[0].files[0] for study in studies]
    path_by_suffix = {path.suffix: path for path in video_paths}
    for path in path_by_suffix.values():
        header = media.read_header(path)
        assert media.read_frames(path, [header.frame_count - 1]).shape[1:] == header.shape
