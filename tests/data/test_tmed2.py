import shutil

import pandas as pd
import pytest

from echo_lightning.data.datasets.tmed2 import DEFAULT_SPLIT_FILE
from echo_lightning.data.sampling import Inputs
from echo_lightning.errors import UserError

STILL_INPUTS = Inputs(
    ("PLAX", "PSAX"), 32, 1, labels=("category",), balance_classes=True, max_pairings=3
)


def test_diagnoses_map_to_three_categories_and_must_agree_within_study(
    prepare_datamodule, phantoms, tmp_path
):
    directory = shutil.copytree(phantoms["tmed2"], tmp_path / "approved_users_only")
    split_path = directory / DEFAULT_SPLIT_FILE
    table = pd.read_csv(split_path)
    for study_id, diagnosis in (("1s1", "mildtomod_AS"), ("5s1", "Not_Provided")):
        table.loc[table.query_key.str.startswith(study_id), "diagnosis_label"] = diagnosis
    table.to_csv(split_path)
    studies = prepare_datamodule("tmed2", tmp_path, STILL_INPUTS).studies["train"]
    actual = [(study.id, study.patient, study.category, len(study.recordings)) for study in studies]
    assert actual[:5] == [
        ("1s1", "1", "early_AS", 2),
        ("2s1", "2", "early_AS", 3),
        ("3s1", "3", "significant_AS", 4),
        ("4s1", "4", "significant_AS", 2),
        ("6s1", "6", "early_AS", 4),
    ]

    table.loc[1, "diagnosis_label"] = "severe_AS"
    table.to_csv(split_path)
    with pytest.raises(UserError, match="line 3: study 1s1 has another diagnosis"):
        prepare_datamodule("tmed2", tmp_path, STILL_INPUTS)


def test_sampling_balances_classes_and_pairs_every_image_before_repeating(
    prepare_datamodule, phantoms
):
    datamodule = prepare_datamodule("tmed2", phantoms["tmed2"], STILL_INPUTS)
    loader = datamodule.train_dataloader()
    sampled_studies = [study for _epoch in range(3) for batch in loader for study in batch["study"]]
    categories = pd.Series([study.category for study in sampled_studies])
    assert categories.value_counts().tolist() == [8, 8, 8]
    assert len({study.id for study in sampled_studies}) == 8

    image_index_pairs = [
        [clip.recording.files[0].stem[-1] for clip in clips]
        for study, _, _, clips in datamodule.create_evaluation_dataset("train").items
        if study.id == "3s1"
    ]
    assert image_index_pairs == [["0", "1"], ["2", "3"], ["0", "3"]]
