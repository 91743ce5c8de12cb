"""Training with labels for only a fraction of the patients (`--data.labelled_fraction`)."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from echo_lightning.data.sampling import Inputs
from echo_lightning.data.splits import sample_patients
from echo_lightning.data.study import Study

SEGMENTATION_INPUTS = Inputs(
    ("A2C", "A4C"), 32, 2, sampling="traced", labels=("cavity",), uses_unlabeled=True
)


def test_patient_sample_is_seeded_nested_and_independent_of_study_order():
    studies = [Study(str(index), f"p{index // 2}", "train", ()) for index in range(700)]
    small_sample = sample_patients(studies, 0.05, seed=0)
    large_sample = sample_patients(studies, 0.3, seed=0)
    assert len(small_sample) == 18
    assert len(large_sample) == 105
    assert len(sample_patients(studies, 1e-6, seed=0)) == 1
    assert small_sample < large_sample
    assert sample_patients(studies[::-1], 0.05, seed=0) == small_sample
    assert sample_patients(studies, 0.05, seed=1) != small_sample


def test_hidden_labels_are_removed_and_their_files_are_not_opened(
    prepare_datamodule, copy_phantoms
):
    root = copy_phantoms("camus")
    datamodule = prepare_datamodule("camus", root, SEGMENTATION_INPUTS, labelled_fraction=0.25)
    for study in datamodule.unlabeled_studies:
        for path in (root / "database_nifti" / study.id).glob("*_gt*"):
            path.write_bytes(b"")

    datamodule = prepare_datamodule("camus", root, SEGMENTATION_INPUTS, labelled_fraction=0.25)
    assert [len(datamodule.studies[split]) for split in ("train", "val", "test")] == [2, 2, 2]
    assert len(datamodule.unlabeled_studies) == 6
    for study in datamodule.unlabeled_studies:
        assert study.ef is None
        for recording in study.recordings:
            assert (recording.ed, recording.es, recording.masks) == (None, None, {})


@pytest.mark.parametrize(
    ("fraction", "expected_labeled_count"), [(0.125, 4), (0.375, 4), (0.75, 6), (1, 8)]
)
def test_epoch_has_constant_length_and_samples_studies_uniformly(
    prepare_datamodule, phantoms, fraction, expected_labeled_count
):
    datamodule = prepare_datamodule(
        "camus", phantoms["camus"], SEGMENTATION_INPUTS, labelled_fraction=fraction, batch_size=8
    )
    dataloader = datamodule.train_dataloader()
    sample_counts = Counter()
    for _ in range(15):
        (batch,) = dataloader
        assert len(batch["study"]) == 8
        assert batch["traced"].all(2).all(1).sum() == expected_labeled_count
        assert not batch["masks"][~batch["traced"]].any()
        sample_counts.update(batch["study"])
    for studies in (datamodule.studies["train"], datamodule.unlabeled_studies):
        if studies:
            assert np.ptp([sample_counts[study] for study in studies]) <= 1


def test_every_batch_has_labels_and_either_annotated_frame_is_sampled(prepare_datamodule, phantoms):
    inputs = replace(SEGMENTATION_INPUTS, training_frame_count=1)
    datamodule = prepare_datamodule(
        "camus", phantoms["camus"], inputs, labelled_fraction=0.25, batch_size=2
    )
    batches = list(datamodule.train_dataloader())
    assert [sorted(batch["traced"].sum((1, 2)).tolist()) for batch in batches] == [[0, 2]] * 4
    annotated_indices = [
        frame_index for batch in batches for frame_index in batch["index"][batch["traced"]].tolist()
    ]
    assert {frame_index == 0 for frame_index in annotated_indices} == {False, True}
    assert all(batch["valid"].sum() == 4 for batch in batches)


def test_supervised_model_trains_only_on_labeled_studies(prepare_datamodule, phantoms):
    datamodule = prepare_datamodule(
        "echonet-dynamic", phantoms["echonet-dynamic"], labelled_fraction=0.5
    )
    (batch,) = datamodule.train_dataloader()
    assert len(batch["ef"]) == 8
    assert len(set(batch["study"])) == 4
    assert batch["ef"].isfinite().all()


def test_training_uses_annotated_frames_and_evaluation_uses_all_frames(
    prepare_datamodule, phantoms
):
    datamodule = prepare_datamodule("camus", phantoms["camus"], SEGMENTATION_INPUTS, batch_size=1)
    batch = next(iter(datamodule.train_dataloader()))
    recording = batch["recordings"][0][1]
    phase_indices = [recording.ed, recording.es]
    assert batch["index"][0, 1].tolist() == phase_indices
    actual_areas = (batch["masks"][0, 1] == 1).float().mean((1, 2))
    expected_areas = [
        (recording.read_mask(frame_index) == 1).mean() for frame_index in phase_indices
    ]
    assert actual_areas == pytest.approx(expected_areas, abs=0.005)

    test_sample = datamodule.create_evaluation_dataset("test")[0]
    frame_count = test_sample["recordings"][1].header.frame_count
    assert np.array_equal(test_sample["index"][1], np.arange(frame_count))
