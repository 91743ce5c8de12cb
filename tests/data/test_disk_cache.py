"""The size limit, eviction and error handling of the disk cache."""

import errno
import hashlib
import io
import multiprocessing
import os
import stat
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echo_lightning.data import disk_cache
from echo_lightning.data.disk_cache import DiskCache

ROW_COUNT = 5
ROW_BYTES = 196
ENTRY_BYTES = 1000  # including the checksums


@pytest.fixture(autouse=True, scope="module")
def _ignore_free_disk_space():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_cache, "MIN_FREE_DISK_BYTES", 0)
        yield


def get_key(index):
    return hashlib.sha256(str(index).encode()).hexdigest()


def create_rows(index):
    return np.random.default_rng(index).integers(256, size=(ROW_COUNT, ROW_BYTES), dtype=np.uint8)


def read_epoch(cache, indices):
    """Read each entry, write those that are missing, and return the indices of the hits."""
    hit_indices = set()
    for index in indices:
        rows = cache.read_rows(get_key(index), [4, 0], ROW_BYTES)
        if rows is not None:
            assert np.array_equal(rows, create_rows(index)[[4, 0]])
            hit_indices.add(index)
        elif cache.allocate_entry(get_key(index), ROW_COUNT, ROW_BYTES):
            cache.write_rows(get_key(index), create_rows(index))
    return hit_indices


def get_total_bytes(directory):
    return sum(path.stat().st_size for path in directory.glob("*.entry"))


def test_dataset_above_limit_keeps_the_same_entries_across_epochs_and_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "RETRY_INTERVAL_SECONDS", 0)
    rng = np.random.default_rng(0)
    assert not read_epoch(DiskCache(tmp_path, 10 * ENTRY_BYTES), range(30))
    for _ in range(2):
        cache = DiskCache(tmp_path, 10 * ENTRY_BYTES)
        cache.retain_entries(map(get_key, range(30)))
        for _ in range(2):
            assert read_epoch(cache, rng.permutation(30)) == set(range(10))
    assert get_total_bytes(tmp_path) == 10 * ENTRY_BYTES


def test_new_dataset_evicts_least_recently_used_entries_and_no_other_file(tmp_path):
    (tmp_path / "notes.entry").write_text("not an entry")
    read_epoch(DiskCache(tmp_path, 10 * ENTRY_BYTES), [*range(10), 0, 1])
    cache = DiskCache(tmp_path, 10 * ENTRY_BYTES)
    read_epoch(cache, range(100, 106))
    assert read_epoch(cache, range(100, 106)) == set(range(100, 106))
    assert read_epoch(DiskCache(tmp_path, 0), range(10)) == {0, 1, 8, 9}
    assert (tmp_path / "notes.entry").exists()


def test_lowered_limit_shrinks_cache(tmp_path):
    read_epoch(DiskCache(tmp_path, 10 * ENTRY_BYTES), range(10))
    DiskCache(tmp_path, 4 * ENTRY_BYTES).retain_entries(map(get_key, range(10)))
    assert get_total_bytes(tmp_path) == 4 * ENTRY_BYTES


@pytest.mark.parametrize("content", [b"", b"\xff-3", b"99999999"])
def test_invalid_total_size_is_recounted(tmp_path, content):
    cache = DiskCache(tmp_path, 6 * ENTRY_BYTES)
    read_epoch(cache, range(3))
    (tmp_path / disk_cache.USAGE_FILE_NAME).write_bytes(content)
    read_epoch(cache, range(10))
    assert read_epoch(cache, range(10)) == set(range(6))


def test_concurrent_processes_respect_limit(tmp_path):
    cache = DiskCache(tmp_path, 50 * ENTRY_BYTES)
    orders = [np.random.default_rng(seed).permutation(100) for seed in range(3)]
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=read_epoch, args=(cache, order)) for order in orders]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 3
    assert get_total_bytes(tmp_path) == 50 * ENTRY_BYTES
    assert len(read_epoch(cache, range(100))) == 50


@given(offset=st.integers(0, ENTRY_BYTES - 1), is_truncated=st.booleans())
def test_damaged_entry_is_a_miss_until_it_is_rewritten(tmp_path_factory, offset, is_truncated):
    cache = DiskCache(tmp_path_factory.mktemp("cache"), 10 * ENTRY_BYTES)
    read_epoch(cache, [0])
    (path,) = cache.directory.glob("*.entry")
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content[:offset] if is_truncated else content)
    assert cache.read_rows(get_key(0), range(ROW_COUNT), ROW_BYTES) is None
    assert cache.allocate_entry(get_key(0), ROW_COUNT, ROW_BYTES)
    cache.write_rows(get_key(0), create_rows(0))
    assert np.array_equal(cache.read_rows(get_key(0), range(ROW_COUNT), ROW_BYTES), create_rows(0))


def test_unwritten_and_renamed_entries_are_misses(tmp_path):
    cache = DiskCache(tmp_path, 10 * ENTRY_BYTES)
    read_epoch(cache, [0])
    (tmp_path / f"{get_key(0)}.entry").rename(tmp_path / f"{get_key(1)}.entry")
    assert cache.allocate_entry(get_key(2), ROW_COUNT, ROW_BYTES)
    assert not read_epoch(cache, [1, 2])


@pytest.mark.parametrize("length", [0, 3])
def test_values_are_computed_again_only_if_damaged(tmp_path, length):
    cache = DiskCache(tmp_path, ENTRY_BYTES)
    expected = np.arange(length) / 3
    for _ in range(2):
        assert np.array_equal(cache.get_values(get_key(0), lambda: expected), expected)
        assert np.array_equal(cache.get_values(get_key(0), pytest.fail), expected)
        os.truncate(tmp_path / f"{get_key(0)}.entry", 8 * length)


def test_cache_leaves_free_disk_space(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "MIN_FREE_DISK_BYTES", 2**60)
    assert not read_epoch(DiskCache(tmp_path, 10 * ENTRY_BYTES), [0, 0])
    assert not [*tmp_path.glob("*.entry")]


def test_failed_write_deletes_entry_and_pauses_writing(tmp_path, monkeypatch):
    class FullFile(io.FileIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    cache = DiskCache(tmp_path, 10 * ENTRY_BYTES)
    read_epoch(cache, [0])
    monkeypatch.setattr(Path, "open", lambda path, mode, **_: FullFile(path, mode))
    assert read_epoch(cache, [1, 1, 0]) == {0}
    assert get_total_bytes(tmp_path) == ENTRY_BYTES
    assert not cache.allocate_entry(get_key(2), ROW_COUNT, ROW_BYTES)


def test_read_only_cache_serves_its_entries(tmp_path, monkeypatch):
    def raise_read_only_error(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    read_epoch(DiskCache(tmp_path, 10 * ENTRY_BYTES), [0])
    cache = DiskCache(tmp_path, 10 * ENTRY_BYTES)
    with monkeypatch.context() as patch:  # permissions would not stop root
        for name in ("open", "utime", "unlink"):
            patch.setattr(os, name, raise_read_only_error)
        cache.retain_entries([get_key(0)])
        assert read_epoch(cache, [1, 1, 0]) == {0}


def test_only_the_owner_has_access(tmp_path):
    directory = tmp_path / "frames"
    read_epoch(DiskCache(directory, ENTRY_BYTES), [0])
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()} == {0o600}
