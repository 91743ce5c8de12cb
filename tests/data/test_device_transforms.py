"""Frames that are augmented and enlarged with torch agree with those of OpenCV."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningModule, Trainer

from echo_lightning import media
from echo_lightning.data import device_transforms
from echo_lightning.data.batch import OBJECT_KEYS, collate_samples
from echo_lightning.data.dataset import TrainingDataset
from echo_lightning.data.datasets.camus import Camus
from echo_lightning.data.loaders import DeviceDataLoader
from echo_lightning.data.sample_reader import Clip, SampleReader
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording, Study
from echo_lightning.data.transforms import Augment

CPU = torch.device("cpu")
GEOMETRY = Augment(flip=0.5, rotate=20, scale=0.1, shift=0.1, crop=0.3, zoom=0.5)
FULL_AUGMENT = replace(GEOMETRY, gamma=0.3, gain=0.2, scanner=0.3)
CAMUS_INPUTS = Inputs(("A2C", "A4C"), 160, 4, labels=("ef", "cavity"))
REQUIRES_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def create_recording(size, frame_count):
    """Return a recording of smooth noise in memory, with calipers."""
    noise = np.random.default_rng(size).integers(256, size=(frame_count, 12, 12), dtype=np.uint8)
    return Recording(
        "A4C",
        (),
        header=media.Header(frame_count, size, size),
        calipers={0: np.arange(12.0).reshape(3, 2, 2)},
        decoded_frames=np.stack([cv2.resize(frame, (size, size)) for frame in noise]),
    )


def read_both_batches(sizes, image_size, augment, seed):
    """Return the final batch of the CPU path, and the collated batch of the device path.

    Each sample has a full clip, a missing view and a padded clip.
    """
    studies = [
        Study("a", "a", "train", (create_recording(size, 4), create_recording(size + 3, 3)))
        for size in sizes
    ]
    reader = SampleReader(studies, Inputs(("A4C",), image_size, 4), "pyav", 0, False)

    def read_samples():
        for index, study in enumerate(studies):
            clips = [Clip(study.recordings[0], 0), None, Clip(study.recordings[1], 0)]
            yield reader.read_sample(study, clips, augment, [seed + index, 0, seed + 9])

    expected = collate_samples([*read_samples()])
    reader.defers_transforms = True
    return expected, device_transforms.collate_deferred_samples([*read_samples()])


def compute_frame_errors(actual, expected):
    """Assert that two batches are equal except for gray levels, and return their differences."""
    assert actual.keys() == expected.keys()
    for key in expected.keys() - {"frames", *OBJECT_KEYS}:
        torch.testing.assert_close(
            actual[key].cpu(), expected[key].cpu(), rtol=0, atol=0, equal_nan=True
        )
    assert actual["frames"].dtype == torch.uint8
    assert actual["frames"].shape == expected["frames"].shape
    assert not actual["frames"].cpu()[~expected["valid"].cpu()].any()
    return (actual["frames"].cpu().float() - expected["frames"].cpu()).abs()


@given(
    sizes=st.lists(st.integers(24, 70), min_size=1, max_size=3),
    image_size=st.integers(32, 100),
    augment=st.sampled_from([Augment(), Augment(flip=0.5), Augment(zoom=1), GEOMETRY]),
    seed=st.integers(0, 2**31),
)
def test_geometry_agrees_with_opencv_within_rounding(sizes, image_size, augment, seed):
    expected, batch = read_both_batches(sizes, image_size, augment, seed)
    assert batch["frames"].shape[-1] == min(max(sizes) + 3, image_size)
    errors = compute_frame_errors(device_transforms.transform_frames(batch, CPU), expected)
    assert errors.max() <= (3 if augment is GEOMETRY else 1)  # one level for each interpolation
    assert errors.mean() < 0.2


@pytest.mark.parametrize("seed", range(4))
def test_steps_without_interpolation_are_exact(seed):
    augment = Augment(flip=0.5, zoom=0.5, shift=0.2, gamma=0.4, gain=0.3, scanner=0.3)
    expected, batch = read_both_batches([40, 50], 40, augment, seed)
    assert not compute_frame_errors(device_transforms.transform_frames(batch, CPU), expected).any()


def test_transform_reads_no_tensor_value():
    """A meta tensor has no values, so any operation that would synchronize raises an error."""
    _, batch = read_both_batches([30, 40], 64, replace(FULL_AUGMENT, scanner=0), 0)
    assert batch.keys() >= set(device_transforms.PARAMETER_KEYS)
    frames = device_transforms.transform_frames(batch, torch.device("meta"))["frames"]
    assert (frames.shape, frames.is_meta) == ((2, 3, 4, 64, 64), True)


class BatchRecorder(LightningModule):
    """A user's module. With `data`, it creates its own loader, as the stage of a paper does."""

    inputs = CAMUS_INPUTS

    def __init__(self, data=None):
        super().__init__()
        self.data = data
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.batches = []

    def train_dataloader(self):
        dataset = TrainingDataset(self.data.studies["train"], self.data.reader, FULL_AUGMENT, 0)
        return self.data.create_train_dataloader(dataset, 4, self.trainer)

    def val_dataloader(self):
        return self.data.val_dataloader()

    def training_step(self, batch):
        self.batches.append(batch)
        return self.weight * 2

    def validation_step(self, batch):
        self.batches.append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def record_batches(directory, is_stage=False, accelerator="cpu", num_workers=0, **settings):
    """Return the batches of two epochs, and whether they came from a `DeviceDataLoader`."""
    torch.manual_seed(0)
    data = Camus(
        root=str(directory), batch_size=4, num_workers=num_workers, augment=FULL_AUGMENT, **settings
    )
    data.setup("fit", CAMUS_INPUTS)
    module = BatchRecorder(data)
    trainer = Trainer(
        accelerator=accelerator, devices=1, max_epochs=2, barebones=True, num_sanity_val_steps=0
    )
    trainer.fit(module, datamodule=None if is_stage else data)
    assert type(data.train_dataloader()) is not DeviceDataLoader  # outside a Trainer
    return module.batches, isinstance(trainer.train_dataloader, DeviceDataLoader)


def assert_batches_agree(actual_batches, expected_batches):
    assert all(batch["masks"].any() for batch in expected_batches)
    for actual, expected in zip(actual_batches, expected_batches, strict=True):
        errors = compute_frame_errors(actual, expected)
        assert errors.mean() < 0.2
        assert errors.max() <= 8  # a gamma of 0.7 and a gain of 1.2 map level 1 to level 6


@pytest.mark.parametrize("is_stage", [False, True])
def test_module_receives_documented_batches(phantoms, is_stage):
    expected_batches, uses_device = record_batches(phantoms["camus"], is_stage)
    assert not uses_device
    batches, uses_device = record_batches(phantoms["camus"], is_stage, transform_on_device=True)
    assert uses_device
    assert_batches_agree(batches, expected_batches)


def test_device_frames_do_not_depend_on_workers(phantoms):
    expected_batches, _ = record_batches(phantoms["camus"], transform_on_device=True)
    batches, _ = record_batches(phantoms["camus"], num_workers=2, transform_on_device=True)
    for actual, expected in zip(batches, expected_batches, strict=True):
        assert not compute_frame_errors(actual, expected).any()


@REQUIRES_GPU
@pytest.mark.gpu
def test_cuda_trainer_transforms_frames_on_device(phantoms):
    expected_batches, _ = record_batches(phantoms["camus"])
    batches, uses_device = record_batches(phantoms["camus"], accelerator="cuda")
    assert uses_device
    assert_batches_agree(batches, expected_batches)


@REQUIRES_GPU
@pytest.mark.gpu
def test_cuda_transform_does_not_synchronize():
    expected, batch = read_both_batches([30, 40], 64, FULL_AUGMENT, 0)
    batch |= {key: batch[key].pin_memory() for key in batch.keys() - set(OBJECT_KEYS)}
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = device_transforms.transform_frames(batch, torch.device("cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert actual["frames"].is_cuda
    assert compute_frame_errors(actual, expected).mean() < 0.2
