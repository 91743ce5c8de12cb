"""Start-up and epochs over DICOM cines of 800 × 600 pixels that are not in the memory cache.

For another size or encoding, run this file: `python benchmarks/dicom_loading.py --help`.
"""

import argparse
import io
import os
import pickle
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pandas as pd
from PIL import Image
from pydicom import Dataset, FileMetaDataset, encaps, uid
from timing import Timings, time_call

from echo_lightning.data.datasets.manifest import Manifest
from echo_lightning.data.sampling import Inputs
from echo_lightning.media import Frames
from echo_lightning.phantom import Heart, Scan

SCREEN_SHAPE = (600, 800)
SECTOR_SIZE = 540
FRAME_COUNT = 48
UNIQUE_CINE_COUNT = 4  # the cines are hard links to these, each with its own cache entries
DEFAULT_CINE_COUNT = 100
INPUTS = Inputs(("A4C",), size=224, frames=16, stride=2, labels=("ef",))


def benchmark_dicom_loading(
    cine_count: int = DEFAULT_CINE_COUNT,
    is_jpeg: bool = True,
    timer: Callable[[Callable[[], object]], float] = time_call,
) -> Timings:
    """Time the start-up and two epochs of a run, then a later run's start-up, in one process."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_dataset(directory, cine_count, is_jpeg)
        with mock.patch.dict(os.environ, ECHO_FRAME_CACHE=str(directory / "cache")):
            data = Manifest(root=temporary_directory, num_workers=0, cache_gb=0)
            label = f"{cine_count:,} cines"
            yield f"{label}: start-up", timer(partial(_start_run, data))
            read_epoch = partial(deque, data.train_dataloader(), 0)
            yield f"{label}: first epoch", timer(read_epoch)
            yield f"{label}: second epoch", timer(read_epoch)
            study_kilobytes = len(pickle.dumps(data.studies["train"][0])) / 1e3
            later_data = Manifest(root=temporary_directory, num_workers=0, cache_gb=0)
            yield (
                f"{label} ({study_kilobytes:.0f} kB held for each): start-up of a later run",
                timer(partial(_start_run, later_data)),
            )


def write_dataset(directory: Path, cine_count: int, is_jpeg: bool) -> None:
    """Write a manifest with `cine_count` training cines and one validation cine."""
    for index in range(UNIQUE_CINE_COUNT + 1):
        _write_dicom(directory / f"source{index}.dcm", _render_screens(index), is_jpeg)
    rows = [(f"source{UNIQUE_CINE_COUNT}.dcm", "val", 55)]
    for index in range(cine_count):
        source_index = index % UNIQUE_CINE_COUNT
        (directory / f"{index}.dcm").hardlink_to(directory / f"source{source_index}.dcm")
        rows.append((f"{index}.dcm", "train", 40 + source_index))
    table = pd.DataFrame(rows, columns=["path", "split", "ef"])
    table.to_csv(directory / "manifest.csv", index=False)


def _start_run(data: Manifest) -> None:
    """Check the files, find their sectors and compute the image statistics, as `train` does."""
    data.setup("fit", INPUTS)
    assert data.image_statistics


def _render_screens(seed: int) -> Frames:
    """Return the (T, H, W) screens of a phantom, with a line of text."""
    rng = np.random.default_rng(seed)
    scan = Scan(Heart.random(rng), "A4C", rng, (SECTOR_SIZE // 2, SECTOR_SIZE // 2))
    screens = np.zeros((FRAME_COUNT, *SCREEN_SHAPE), np.uint8)
    for screen, frame in zip(screens, scan.render_frames(range(FRAME_COUNT)), strict=True):
        screen[50 : 50 + SECTOR_SIZE, 130 : 130 + SECTOR_SIZE] = cv2.resize(frame, None, fx=2, fy=2)
        cv2.putText(screen, "PHANTOM  HR 72", (10, 25), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255,))
    return screens


def _write_dicom(path: Path, screens: Frames, is_jpeg: bool) -> None:
    """Write a color cine as scanners do: as baseline JPEG, or as uncompressed RGB."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID = uid.UltrasoundMultiFrameImageStorage
    dataset.Modality = "US"
    rgb_frames = np.repeat(screens[..., None], 3, axis=3)
    dataset.set_pixel_data(rgb_frames, "RGB", 8)
    if is_jpeg:
        dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        dataset.PhotometricInterpretation = "YBR_FULL_422"
        dataset.PixelData = encaps.encapsulate(list(_encode_jpegs(rgb_frames)))
    dataset.save_as(path, enforce_file_format=True)


def _encode_jpegs(rgb_frames: np.ndarray) -> Iterator[bytes]:
    for rgb in rgb_frames:
        buffer = io.BytesIO()
        Image.fromarray(rgb).save(buffer, "jpeg", quality=90, subsampling="4:2:2")
        yield buffer.getvalue()


def _measure_cpu_time(function: Callable[[], object]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cines", type=int, default=DEFAULT_CINE_COUNT, help="the cine count")
    parser.add_argument("--native", action="store_true", help="uncompressed RGB instead of JPEG")
    parser.add_argument("--cpu-time", action="store_true", help="instead of wall-clock time")
    arguments = parser.parse_args()
    timer = _measure_cpu_time if arguments.cpu_time else time_call
    for label, seconds in benchmark_dicom_loading(arguments.cines, not arguments.native, timer):
        print(f"{label}: {seconds:.3g} s", flush=True)


if __name__ == "__main__":
    main()
