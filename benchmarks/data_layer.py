"""Validation and loading of a dataset of EchoNet-Dynamic's size."""

import tempfile
from collections import deque
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from timing import Timings, time_call

from echo_lightning import media, workflows
from echo_lightning.data.datasets.echonet_dynamic import EchoNetDynamic
from echo_lightning.data.datasets.manifest import Manifest
from echo_lightning.data.findings import Findings
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.transforms import Augment
from echo_lightning.media import video

UNIQUE_VIDEO_COUNT = 50
COPY_COUNT = 200
FRAME_COUNT = 175  # EchoNet-Dynamic's mean
BATCH_COUNT = 125  # 2,000 clips at the default batch size


def benchmark_echonet_loading() -> Timings:
    """Time decoding and augmenting GEMTrans's 32-frame clips in one process, with no cache."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = _write_dataset(Path(temporary_directory))
        data = EchoNetDynamic(
            root=str(directory),
            num_workers=0,
            cache_gb=0,
            disk_cache_gb=0,
            augment=Augment(flip=0.3),
        )
        inputs = Inputs(("A4C",), 224, 32, 2, labels=("ef",))
        yield (
            f"list and check {UNIQUE_VIDEO_COUNT * COPY_COUNT:,} studies",
            time_call(lambda: data.prepare_studies(inputs)),
        )
        for size in (112, 224):
            data.reader = data.reader.copy_with_options(replace(inputs, size=size))
            batches = islice(data.train_dataloader(), BATCH_COUNT)
            yield f"load 2,000 new clips at {size} pixels", time_call(partial(deque, batches, 0))


def benchmark_manifest() -> Timings:
    """Time reading a manifest and splitting its patients. Its tiny files are only hashed."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        rows = [(f"{n}.avi", n // 4, n // 2, 20 + n // 2 % 60) for n in range(100_000)]
        for name, *_ in rows:
            Path(temporary_directory, name).write_text(name)
        table = pd.DataFrame(rows, columns=["path", "patient", "study", "ef"])
        table.to_csv(Path(temporary_directory, "manifest.csv"), index=False)
        data = Manifest(root=temporary_directory)
        yield "read 100,000 rows", time_call(lambda: data.list_studies(data.directory, Findings()))


def _write_dataset(directory: Path) -> Path:
    """Write phantoms looped to `FRAME_COUNT` frames, each with `COPY_COUNT` hard links."""
    workflows.synth("echonet-dynamic", directory, UNIQUE_VIDEO_COUNT)
    for path in list((directory / "Videos").iterdir()):
        frame_indices = np.arange(FRAME_COUNT) % media.read_header(path).frame_count
        video.write_video(path, media.read_frames(path, frame_indices.tolist()), fps=50)
        for copy_index in range(COPY_COUNT):
            path.with_name(f"{copy_index}_{path.name}").hardlink_to(path)
    for name in ("FileList.csv", "VolumeTracings.csv"):
        table = pd.read_csv(directory / name)
        copies = (
            table.assign(FileName=f"{copy_index}_" + table["FileName"])
            for copy_index in range(COPY_COUNT)
        )
        pd.concat(copies).to_csv(directory / name, index=False)
    return directory
