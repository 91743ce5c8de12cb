"""Batches of DICOM cines do not depend on the state of the disk cache, and are never stale."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import scanner
import torch

from echo_lightning import media, workflows
from echo_lightning.data import cache_keys, disk_cache
from echo_lightning.data.datasets.manifest import Manifest
from echo_lightning.data.disk_cache import DiskCache
from echo_lightning.data.frame_store import FrameStore
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording
from echo_lightning.data.transforms import Augment
from echo_lightning.errors import UserError
from echo_lightning.media.sector import Sector
from echo_lightning.phantom import Heart, Scan

INPUTS = Inputs(("A4C",), 32, 4, 2, labels=("ef",))
FRAME_COUNT = 16
SPLITS = ("train",) * 4 + ("val", "test")


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dicom")
    lines = ["path,split,ef"]
    for index, split in enumerate(SPLITS):
        rng = np.random.default_rng(index)
        frames = Scan(Heart.random(rng), "A4C", rng, (80, 80)).render_frames(range(FRAME_COUNT))
        screens = scanner.create_screens(frames, (120, 160), (30 + index, 20))
        name = f"{scanner.PATIENT_NAME}{index}.dcm"
        scanner.write_dicom(directory / name, screens, ("jpeg", "RGB")[index % 2], PatientID=name)
        lines.append(f"{name},{split},{50 + index}")
    (directory / "manifest.csv").write_text("\n".join(lines))
    return directory


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ECHO_FRAME_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "MIN_FREE_DISK_BYTES", 0)
    return tmp_path / "cache"


@pytest.fixture
def decoded_counts(monkeypatch):
    """The number of frames of each later call that decodes a recording."""
    counts = []
    iter_frames = media.iter_frames

    def iter_counted_frames(path, indices, *arguments):
        counts.append(len(indices))
        return iter_frames(path, indices, *arguments)

    monkeypatch.setattr(media, "iter_frames", iter_counted_frames)
    return counts


def create_datamodule(directory, stage="fit", inputs=INPUTS, **settings):
    torch.manual_seed(0)
    defaults = {"num_workers": 0, "cache_gb": 0, "batch_size": 2, "augment": Augment(rotate=10)}
    datamodule = Manifest(root=str(directory), **defaults | settings)
    datamodule.setup(stage, inputs)
    return datamodule


def read_epochs(datamodule, after_batch=lambda: None):
    """Return the frames of three training epochs and one validation epoch."""
    frames = []
    for loader in [datamodule.train_dataloader()] * 3 + [datamodule.val_dataloader()]:
        for batch in loader:
            frames.append(batch["frames"])
            after_batch()
    return torch.cat(frames)


@pytest.fixture(scope="module")
def expected_frames(dataset_directory):
    return read_epochs(create_datamodule(dataset_directory, disk_cache_gb=0))


def load_frames(recording, cache, indices=(0,), inputs=INPUTS):
    store = FrameStore([recording], inputs, "pyav", 0, False, cache)
    return store.load_frames(recording, np.array(indices))


def open_recording(path):
    return Recording("A4C", (path,)).attach_header(media.read_header(path))


@pytest.mark.parametrize("settings", [{}, {"num_workers": 2}, {"num_workers": 2, "cache_gb": 1e-5}])
def test_later_run_decodes_nothing(dataset_directory, expected_frames, decoded_counts, settings):
    first_run = create_datamodule(dataset_directory, **settings)
    expected_statistics = first_run.image_statistics
    assert torch.equal(read_epochs(first_run), expected_frames)
    assert decoded_counts
    decoded_counts.clear()
    later_run = create_datamodule(dataset_directory)
    assert later_run.image_statistics == expected_statistics
    assert torch.equal(read_epochs(later_run), expected_frames)
    assert not decoded_counts


def test_full_cache_decodes_only_requested_frames(
    dataset_directory, expected_frames, decoded_counts
):
    datamodule = create_datamodule(dataset_directory, disk_cache_gb=40_000 / 2**30)
    decoded_counts.clear()
    assert torch.equal(read_epochs(datamodule), expected_frames)
    assert sorted(decoded_counts) == [4] * 8 + [FRAME_COUNT] * 2  # two entries of 16,448 bytes


def truncate_entries(directory):
    for path in directory.glob("*.entry"):
        os.truncate(path, path.stat().st_size // 2)


def corrupt_entries(directory):
    for path in directory.glob("*.entry"):
        content = np.fromfile(path, np.uint8)
        content[::300] += 1
        content.tofile(path)


def replace_with_file(directory):
    shutil.rmtree(directory, ignore_errors=True)
    directory.touch()


@pytest.mark.parametrize(
    "damage", [truncate_entries, corrupt_entries, shutil.rmtree, replace_with_file]
)
def test_damage_during_and_between_runs_changes_no_frame(
    dataset_directory, expected_frames, cache_directory, damage
):
    for _ in range(2):
        datamodule = create_datamodule(dataset_directory)
        assert torch.equal(
            read_epochs(datamodule, lambda: damage(cache_directory)), expected_frames
        )


def test_cache_has_no_names_or_paths(dataset_directory, cache_directory):
    read_epochs(create_datamodule(dataset_directory))
    assert len([*cache_directory.glob("*.entry")]) == 10  # the sector and frames of five cines
    for path in cache_directory.iterdir():
        for text in (scanner.PATIENT_NAME, dataset_directory.name):
            assert text.encode() not in path.name.encode() + path.read_bytes()


def test_nothing_is_written_if_disabled_or_without_training(dataset_directory, cache_directory):
    assert read_epochs(create_datamodule(dataset_directory, disk_cache_gb=0)).any()
    assert [*create_datamodule(dataset_directory, "test").test_dataloader()]
    assert [*create_datamodule(dataset_directory, "predict").predict_dataloader()]
    assert not cache_directory.exists()


def test_analyze_writes_no_cache(dataset_directory, cache_directory, decoded_counts, tmp_path):
    workflows.analyze("apical-lv", min(dataset_directory.glob("*.dcm")), out=tmp_path / "results")
    assert decoded_counts
    assert not cache_directory.exists()


def test_sampler_of_fixed_frames_caches_only_those(dataset_directory, decoded_counts):
    inputs = Inputs(("A4C",), 32, 3, sampling="whole", labels=("ef",))
    datamodule = create_datamodule(dataset_directory, inputs=inputs)
    decoded_counts.clear()
    read_epochs(datamodule)
    assert decoded_counts == [3] * 5


def test_edit_with_same_size_and_modification_time_is_detected(tmp_path, cache_directory):
    path = scanner.write_dicom(tmp_path / "a.dcm", np.full((2, 32, 32), 10, np.uint8))
    recording = open_recording(path)
    cache = DiskCache(cache_directory, 10**6)
    assert (load_frames(recording, cache) == 10).all()
    status = path.stat()
    path.write_bytes(path.read_bytes()[:-2048] + bytes([20] * 2048))
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        path.touch()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (load_frames(recording, cache) == 20).all()


def test_edit_of_detached_pixel_file_is_detected(tmp_path, cache_directory):
    path = scanner.write_volume(tmp_path / "a.mhd", np.full((2, 32, 32), 10, np.uint8))
    cache = DiskCache(cache_directory, 10**6)
    assert (load_frames(open_recording(path), cache) == 10).all()
    path.with_suffix(".raw").write_bytes(bytes([20] * 2048))
    assert (load_frames(open_recording(path), cache) == 20).all()


def test_each_preprocessing_has_its_own_entry(dataset_directory, cache_directory, monkeypatch):
    recording = open_recording(min(dataset_directory.glob("*.dcm")))
    sector = Sector.from_frames(recording.read_frames(range(FRAME_COUNT)))
    variants = [
        (recording, INPUTS),
        (recording, replace(INPUTS, size=16)),
        (recording, replace(INPUTS, crop_size=64)),
        (replace(recording, is_reversed=True), INPUTS),
        (recording.crop_to_sector(sector), INPUTS),
        (recording.crop_to_sector(replace(sector, hull=sector.hull + 5)), INPUTS),
    ]
    cache = DiskCache(cache_directory, 10**6)
    for variant, inputs in variants:
        expected = load_frames(variant, None, inputs=inputs)
        assert np.array_equal(load_frames(variant, cache, inputs=inputs), expected)
    monkeypatch.setattr(cache_keys, "_hash_implementation", lambda: "another version")
    load_frames(recording, cache)
    assert len([*cache_directory.glob("*.entry")]) == len(variants) + 1


def test_damaged_frame_is_an_error_only_if_requested(tmp_path, cache_directory):
    path = scanner.write_dicom(tmp_path / "a.dcm", np.full((4, 32, 32), 10, np.uint8), "jpeg")
    path.write_bytes(path.read_bytes().replace(b"\xff\xd8\xff", bytes(3), 1))  # in frame 0
    recording = open_recording(path)
    cache = DiskCache(cache_directory, 10**6)
    assert (load_frames(recording, cache, [1, 2]) == 10).all()
    with pytest.raises(UserError, match="damaged"):
        load_frames(recording, cache, [0])
