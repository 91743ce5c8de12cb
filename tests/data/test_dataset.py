"""The datasets and `EpochSampler` with a user's own DataLoader and Trainer."""

from dataclasses import replace

import lightning
import numpy as np
import pytest
import torch
from torch import distributed
from torch.utils.data import DataLoader, default_collate

from echo_lightning.data import batch as batch_module
from echo_lightning.data.batch import Batch, Sample, collate_samples
from echo_lightning.data.dataset import EpochSampler, EvaluationDataset, TrainingDataset
from echo_lightning.data.sample_reader import SampleReader
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording, Study
from echo_lightning.data.transforms import Augment
from echo_lightning.errors import UserError
from echo_lightning.media import Header

INPUTS = Inputs(("A4C",), 8, 4)
VIDEO_SHAPE = (40, 8, 8)


def create_studies(count, prefix="study", **labels):
    """Return studies with one in-memory A4C video of noise each."""
    rng = np.random.default_rng(0)
    studies = []
    for index in range(count):
        frames = rng.integers(256, size=VIDEO_SHAPE, dtype=np.uint8)
        recording = Recording("A4C", (), header=Header(*VIDEO_SHAPE), decoded_frames=frames)
        study_id = f"{prefix}{index}"
        studies.append(Study(study_id, study_id, "train", (recording,), **labels))
    return studies


def create_dataset(studies, inputs=INPUTS, unlabeled_studies=()):
    reader = SampleReader([*studies, *unlabeled_studies], inputs, "pyav", 0, False)
    return TrainingDataset(studies, reader, Augment(crop=0.5), 7, unlabeled_studies)


def read_epoch(loader):
    """Return the frames of one pass over `loader` as bytes, by study id."""
    return {
        study.id: frames.numpy().tobytes()
        for batch in loader
        for study, frames in zip(batch["study"], batch["frames"], strict=True)
    }


class BatchRecorder(lightning.LightningModule):
    """A plain LightningModule that records the training batches of each epoch."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.batches_by_epoch = {}

    def training_step(self, batch):
        self.batches_by_epoch.setdefault(self.current_epoch, []).append(batch)
        return self.weight * batch["frames"].float().mean()

    def validation_step(self, batch):
        self.log("val/ef", batch["ef"].mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.fixture
def dataset():
    return create_dataset(create_studies(8, ef=55.0))


def test_integer_index_behaves_like_list_index(dataset):
    for index in (0, 7, -1, -8, np.int64(3), torch.tensor(2)):
        assert dataset[index]["study"] is dataset.studies[index]
    for index in (8, -9):
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            dataset[index]
    with pytest.raises(TypeError):
        dataset[1.0]
    assert [sample["study"] for sample in dataset] == dataset.studies


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]
)
def test_shuffling_loader_draws_new_clips_each_epoch_reproducibly(dataset, options):
    def read_two_epochs():
        torch.manual_seed(0)
        loader = DataLoader(dataset, batch_size=4, shuffle=True, **options)
        return read_epoch(loader), read_epoch(loader)

    first_epoch, second_epoch = read_two_epochs()
    assert first_epoch.keys() == second_epoch.keys() == {study.id for study in dataset.studies}
    assert set(first_epoch.values()).isdisjoint(second_epoch.values())
    assert read_two_epochs() == (first_epoch, second_epoch)


def test_epoch_key_is_deterministic_and_leaves_global_generator_unchanged(dataset):
    rng_state = torch.get_rng_state()
    assert np.array_equal(dataset[2, 5]["frames"], dataset[2, 5]["frames"])
    assert not np.array_equal(dataset[2, 5]["frames"], dataset[3, 5]["frames"])
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("is_balanced", [True, False])
def test_integer_indices_cover_studies_that_exceed_one_epoch(is_balanced):
    minority = create_studies(1, "minority", category="severe")
    majority = create_studies(7, "majority", category="mild")
    if is_balanced:
        dataset = create_dataset(minority + majority, Inputs(("A4C",), 8, 4, balance_classes=True))
    else:
        dataset = create_dataset(minority, Inputs(("A4C",), 8, 4, uses_unlabeled=True), majority)
    torch.manual_seed(0)
    sampled_studies = [sample["study"] for _ in range(20) for sample in dataset]
    assert set(sampled_studies) == {*minority, *majority}
    assert sampled_studies.count(minority[0]) / len(sampled_studies) == pytest.approx(0.5, abs=0.1)


def test_default_collate_equals_collate_with_missing_view():
    dataset = create_dataset(create_studies(3, ef=55.0), replace(INPUTS, views=("A2C", "A4C")))
    samples = list(dataset)
    actual = default_collate(samples)
    expected = collate_samples(samples)
    assert actual.keys() == expected.keys()
    assert actual["recordings"].shape == (3, 2)
    for key in expected:
        assert type(actual[key]) is type(expected[key])
        np.testing.assert_array_equal(actual[key], expected[key], strict=True)


def test_samples_and_batches_have_declared_keys(dataset):
    evaluation_sample = EvaluationDataset(dataset.studies, dataset.reader)[0]
    assert dataset[0].keys() == Sample.__required_keys__ == Batch.__required_keys__
    assert evaluation_sample.keys() == Sample.__annotations__.keys()
    assert collate_samples([evaluation_sample]).keys() == Batch.__annotations__.keys() - {
        "model_frames"
    }


def test_collate_reports_exhausted_shared_memory(dataset, monkeypatch):
    def fail_allocation(values):
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device (28)")

    monkeypatch.setattr(batch_module, "default_collate", fail_allocation)
    with pytest.raises(UserError, match="enlarge /dev/shm"):
        collate_samples([dataset[0]])


def test_epoch_sampler_uses_process_group_started_after_construction(dataset, monkeypatch):
    sampler = EpochSampler(dataset)
    assert len(sampler) == 8
    monkeypatch.setattr(distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 3)
    monkeypatch.setattr(distributed, "get_rank", lambda: 1)
    assert len(sampler) == 3
    assert list(sampler) == list(EpochSampler(dataset, 3, 1, seed=dataset.seed))
    assert len(EpochSampler(dataset, 1, 0)) == 8


@pytest.mark.parametrize("worker_count", [0, 1])
def test_stock_trainer_gets_same_epochs_as_plain_loop(dataset, worker_count, tmp_path):
    def create_train_loader(num_workers):
        return DataLoader(dataset, 4, sampler=EpochSampler(dataset), num_workers=num_workers)

    model = BatchRecorder()
    val_loader = DataLoader(EvaluationDataset(dataset.studies[:1], dataset.reader), 4)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        default_root_dir=tmp_path,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, create_train_loader(worker_count), val_loader)

    reference_loader = create_train_loader(0)
    expected = [read_epoch(reference_loader) for _ in range(3)]
    assert [read_epoch(batches) for batches in model.batches_by_epoch.values()] == expected
    assert expected[0] != expected[1] != expected[2]
    assert trainer.callback_metrics["val/ef"] == 55
