from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from echo_lightning.data import validation
from echo_lightning.data.batch import collate_samples
from echo_lightning.data.cache import FrameCache
from echo_lightning.data.sample_reader import Clip, SampleReader
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.splits import assign_cross_validation_splits
from echo_lightning.data.study import Study
from echo_lightning.data.transforms import Augment
from echo_lightning.errors import UserError

DATASET_NAME = "echonet-dynamic"
AUGMENT = Augment(flip=0.5, rotate=20, gain=0.2)


def read_two_epochs(loader):
    return torch.cat([batch["frames"] for _ in range(2) for batch in loader])


def get_ef_by_split(datamodule):
    return {split: [study.ef for study in studies] for split, studies in datamodule.studies.items()}


def test_training_frames_depend_on_seed_but_not_on_workers_or_cache(phantoms, prepare_datamodule):
    def read_training_frames(seed=0, **options):
        torch.manual_seed(seed)
        root = phantoms[DATASET_NAME]
        datamodule = prepare_datamodule(
            DATASET_NAME, root, batch_size=4, augment=AUGMENT, **options
        )
        return read_two_epochs(datamodule.train_dataloader())

    expected = read_training_frames()
    assert torch.equal(expected, read_training_frames(num_workers=2))
    assert torch.equal(expected, read_training_frames(cache_gb=0))
    assert not torch.equal(expected, read_training_frames(seed=1))


def test_augmentation_differs_between_samples_workers_and_epochs(phantoms, prepare_datamodule):
    inputs = Inputs(("A4C",), 32, 2, sampling="phases")
    datamodule = prepare_datamodule(
        DATASET_NAME, phantoms[DATASET_NAME], inputs, batch_size=2, num_workers=2, augment=AUGMENT
    )
    datamodule.studies["train"] = datamodule.studies["train"][:1] * 8
    clips = read_two_epochs(datamodule.train_dataloader())
    assert len(clips.unique(dim=0)) == 16


def test_flip_applies_to_masks_and_landmarks_of_every_view(phantoms, prepare_datamodule):
    inputs = Inputs(("A2C", "A4C"), 64, 2, sampling="phases")
    study = prepare_datamodule("camus", phantoms["camus"], inputs).studies["train"][0]
    calipers = {0: np.tile([-0.5, 127.5], (3, 2, 1))}  # at a corner of the 128 × 144 image
    recordings = tuple(replace(recording, calipers=calipers) for recording in study.recordings)
    study = replace(study, recordings=recordings)
    reader = SampleReader([study], inputs, "pyav", cache_bytes=10**6, use_shared_memory=False)
    clips = [Clip(recording, 0) for recording in study.recordings]
    original = reader.read_sample(study, clips)
    flipped = reader.read_sample(study, clips, Augment(flip=1), [1, 2])
    for key in ("frames", "masks"):
        assert np.array_equal(flipped[key], original[key][..., ::-1])
    assert np.allclose(original["landmarks"], [-0.5, 63.5])
    assert np.allclose(flipped["landmarks"], [63.5, 63.5])


def test_short_video_is_zero_padded_and_padding_is_invalid(phantoms, prepare_datamodule):
    datamodule = prepare_datamodule(
        "camus", phantoms["camus"], Inputs(("A4C",), 32, frames=32, stride=1)
    )
    length = datamodule.studies["test"][0].get_recordings("A4C")[0].header.frame_count
    sample = datamodule.create_evaluation_dataset("test")[0]
    assert sample["valid"][0].tolist() == [True] * length + [False] * (32 - length)
    assert sample["phases"].tolist() == [[0, length - 1]]
    assert sample["frames"][0, length - 1].any()
    assert not sample["frames"][0, length:].any()


@pytest.mark.parametrize(
    ("decoder", "start_method"), [("pyav", "fork"), ("decord", "fork"), ("decord", "spawn")]
)
def test_workers_decode_after_main_process_has_decoded(
    phantoms, prepare_datamodule, decoder, start_method
):
    if decoder == "decord":
        pytest.importorskip("decord")
    datamodule = prepare_datamodule(
        DATASET_NAME, phantoms[DATASET_NAME], decoder=decoder, cache_gb=0
    )
    dataset = datamodule.create_evaluation_dataset("val")
    expected_frames = dataset[0]["frames"]
    loader = DataLoader(
        dataset,
        num_workers=2,
        collate_fn=collate_samples,
        multiprocessing_context=start_method,
        timeout=120,
    )
    batches = list(loader)
    assert len(batches) == len(dataset)
    assert np.array_equal(batches[0]["frames"][0], expected_frames)


def test_main_process_reads_frames_cached_by_workers(copy_phantoms, prepare_datamodule):
    root = copy_phantoms(DATASET_NAME)
    datamodule = prepare_datamodule(DATASET_NAME, root, num_workers=2, batch_size=2)
    expected = torch.cat([batch["frames"] for batch in datamodule.val_dataloader()])
    (root / "Videos").rename(root / "gone")
    assert np.array_equal(
        expected, [sample["frames"] for sample in datamodule.create_evaluation_dataset("val")]
    )


def test_cache_respects_size_limit_and_reloads_other_entries():
    cache = FrameCache([(1000, 4, 4)] * 5, max_bytes=40_000, use_shared_memory=False)
    load_counts = Counter()
    for entry_index in [*range(5)] * 3:

        def load_frames(indices, entry_index=entry_index):
            load_counts[entry_index] += len(indices)
            values = np.add(indices, entry_index)
            return np.broadcast_to(values[:, None, None], (len(indices), 4, 4))

        frames = cache.get_frames(entry_index, np.arange(16), load_frames)
        assert frames[:, 0, 0].tolist() == [*range(entry_index, entry_index + 16)]
    assert cache.nbytes == 32_000
    assert load_counts == {0: 16, 1: 16, 2: 48, 3: 48, 4: 48}


def test_user_error_from_worker_has_no_traceback_prefix(copy_phantoms, prepare_datamodule):
    datamodule = prepare_datamodule(DATASET_NAME, copy_phantoms(DATASET_NAME), num_workers=1)
    path = datamodule.studies["val"][0].recordings[0].files[0]
    path.write_bytes(b"")
    with pytest.raises(UserError) as error_info:
        list(datamodule.val_dataloader())
    assert str(error_info.value).startswith(f"{path}: the video is damaged")


def test_shuffle_labels_changes_only_training_split(phantoms, prepare_datamodule):
    root = phantoms[DATASET_NAME]
    original = get_ef_by_split(prepare_datamodule(DATASET_NAME, root, shuffle_labels=False))
    shuffled = get_ef_by_split(prepare_datamodule(DATASET_NAME, root, shuffle_labels=True))
    assert original["train"] != shuffled["train"]
    assert sorted(original.pop("train")) == sorted(shuffled.pop("train"))
    assert original == shuffled


def test_folds_are_grouped_by_patient_stratified_and_test_each_study_once():
    studies = [
        Study(f"s{index}", f"p{index // 2}", None, (), ef=20 + index / 2) for index in range(100)
    ]
    test_ids = []
    for fold in range(5):
        fold_studies = assign_cross_validation_splits(studies, fold, 5)
        test_studies = [study for study in fold_studies if study.split == "test"]
        split_sizes = Counter(study.split for study in fold_studies)
        assert len({(study.patient, study.split) for study in fold_studies}) == 50
        assert split_sizes == {"train": 60, "val": 20, "test": 20}
        assert np.mean([study.ef for study in test_studies]) == pytest.approx(44.75, abs=1.5)
        test_ids += [study.id for study in test_studies]
    assert sorted(test_ids) == sorted(study.id for study in studies)


def test_misspelled_split_is_reported():
    (problem,) = validation.find_split_problems(
        [Study("a", "a", "TRAIN", ()), Study("b", "b", None, ())]
    )
    assert "study a is in the split 'TRAIN'" in problem
