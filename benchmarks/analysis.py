"""`analyze apical-lv` on phantom cines, stored as a scanner stores them."""

import io
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import Dataset, encaps, uid
from pydicom.dataset import FileMetaDataset
from timing import Timings, time_call, time_median

from echo_lightning import workflows
from echo_lightning.phantom import Heart, Scan
from echo_lightning.training.module import EchoModule

SCREEN_SHAPE = (600, 800)
SECTOR_SHAPE = (480, 480)
STUDY_VIEWS = ("A4C", "A2C", "PSAX", "PSAX", "PSAX", "PSAX", "PSAX", "PSAX") * 5
STUDY_FRAME_COUNT = 60


def write_cine(path: Path, view: str, frame_count: int) -> None:
    """Write a phantom at 50 frames per second as a color JPEG DICOM file."""
    rng = np.random.default_rng(0)
    scan = Scan(Heart.random(rng), view, rng, SECTOR_SHAPE)
    margins = [(0, 0), *([margin] * 2 for margin in np.subtract(SCREEN_SHAPE, SECTOR_SHAPE) // 2)]
    encoded_frames = []
    for screen in np.pad(scan.render_frames(range(frame_count)), margins):
        buffer = io.BytesIO()
        Image.fromarray(screen).convert("RGB").save(buffer, "jpeg", quality=90, subsampling="4:2:2")
        encoded_frames.append(buffer.getvalue())

    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID = uid.UltrasoundMultiFrameImageStorage
    dataset.Modality = "US"
    dataset.set_pixel_data(np.zeros((*SCREEN_SHAPE, 3), np.uint8), "YBR_FULL_422", 8)
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    dataset.NumberOfFrames = frame_count
    dataset.FrameTime = 20
    dataset.PixelSpacing = list(scan.spacing)
    dataset.PixelData = encaps.encapsulate(encoded_frames)
    dataset.save_as(path, enforce_file_format=True)


def analyze_cine(model: EchoModule, path: Path, explain: bool) -> None:
    with tempfile.TemporaryDirectory() as output_directory, redirect_stdout(io.StringIO()):
        workflows.analyze_with(model, path, out=output_directory, explain=explain)


def benchmark_analysis() -> Timings:
    """Time single cines with a loaded model, and the whole command on a study."""
    model = workflows.load_model("apical-lv")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for frame_count in (100, 1000):
            path = directory / f"{frame_count}.dcm"
            write_cine(path, "A4C", frame_count)
            for explain, label in ((False, "without pictures"), (True, "with its video")):
                timer = time_median if frame_count == 100 else time_call
                seconds = timer(partial(analyze_cine, model, path, explain))
                yield f"{frame_count:,} frames of 800 × 600, {label}", seconds

        (directory / "study").mkdir()
        for view in set(STUDY_VIEWS):
            write_cine(directory / view, view, STUDY_FRAME_COUNT)
        for index, view in enumerate(STUDY_VIEWS):
            (directory / "study" / str(index)).hardlink_to(directory / view)
        command = [sys.executable, "-m", "echo_lightning", "analyze", "apical-lv", "study"]
        run_command = partial(
            subprocess.run, [*command, "--out=out"], cwd=directory, check=True, capture_output=True
        )
        yield f"the command on {len(STUDY_VIEWS)} files, with the report", time_call(run_command)
