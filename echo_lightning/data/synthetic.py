"""Generate phantom datasets on disk, mark them as synthetic, and cache those of `phantoms:N`."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs

from echo_lightning.console import track_progress
from echo_lightning.data.study import Split
from echo_lightning.errors import require
from echo_lightning.media import video, volume
from echo_lightning.phantom import Heart, surface

ROOT_PREFIX = "phantoms:"  # a dataset root of `phantoms:N` selects N simulated studies
MARKER_FILE_NAME = "phantoms.json"  # marks the directory that contains it as synthetic
MIN_STUDY_COUNT = 3  # one study for each split
HOLDOUT_FRACTION = 0.15  # of the studies, for validation and again for test
ANNOTATION_INTERVAL = 5  # frames

PhantomWriter = Callable[[Path, int, int], None]  # takes directory, study_count and seed


def iter_study_rngs(study_count: int, seed: int) -> Iterator[tuple[int, np.random.Generator]]:
    """Yield each study's index and its independent random generator, with a progress bar."""
    for index in track_progress(range(study_count), "Simulating studies", study_count):
        yield index, np.random.default_rng([seed, index])


def simulate_patients(
    study_count: int, seed: int
) -> Iterator[tuple[int, Split, Heart, np.random.Generator]]:
    """Simulate one heart per study, split 70/15/15 into train, val and test in index order.

    Yields:
        The study's index, its split, its heart, and the random generator for its scans.
    """
    holdout_count = max(round(HOLDOUT_FRACTION * study_count), 1)
    for index, rng in iter_study_rngs(study_count, seed):
        split: Split
        if index >= study_count - holdout_count:
            split = "test"
        elif index >= study_count - 2 * holdout_count:
            split = "val"
        else:
            split = "train"
        yield index, split, Heart.random(rng), rng


def write_annotated_scan(
    scan: surface.SurfaceScan, video_path: Path, annotation_path: Path
) -> None:
    """Write a lung or wrist video, and a (T, H, W) label volume for it.

    One frame in every `ANNOTATION_INTERVAL` is annotated. The labels of the others are zero.
    """
    frames = scan.render_frames()
    labels = np.zeros_like(frames)
    for frame in range(0, len(frames), ANNOTATION_INTERVAL):
        labels[frame] = scan.render_labels(frame)
    for path in (video_path, annotation_path):
        path.parent.mkdir(parents=True, exist_ok=True)
    video.write_video(video_path, frames, surface.FPS)
    volume.write_volume(annotation_path, labels, (1, 1))


def write_dataset(directory: Path, writer: PhantomWriter, study_count: int, seed: int) -> None:
    """Write a phantom dataset and the file that marks it as synthetic.

    Args:
        directory: The output directory, which must be new or empty.
        writer: A DataModule's `write_phantoms`.
        study_count: The number of studies, at least `MIN_STUDY_COUNT`.
        seed: A non-negative random seed.
    """
    require(
        study_count >= MIN_STUDY_COUNT,
        f"a phantom dataset needs at least {MIN_STUDY_COUNT} studies, got {study_count}",
    )
    require(seed >= 0, f"--seed must not be negative, got {seed}")
    is_empty = not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))
    require(
        is_empty,
        f"{directory} is not empty; specify a new directory, so that nothing is overwritten",
    )
    directory.mkdir(parents=True, exist_ok=True)
    metadata = {"synthetic": True, "studies": study_count, "seed": seed}
    (directory / MARKER_FILE_NAME).write_text(json.dumps(metadata))
    writer(directory, study_count, seed)


def is_phantom_file(path: Path) -> bool:
    """Return whether `path` is inside a dataset that `write_dataset` marked as synthetic."""
    return any((directory / MARKER_FILE_NAME).exists() for directory in path.resolve().parents)


def get_cached_dataset(root: str, dataset_name: str, writer: PhantomWriter) -> Path:
    """Return the cache directory of a phantom dataset, and generate the dataset on first use.

    Args:
        root: `phantoms:N`, where N is the number of studies.
        dataset_name: The DataModule's `name`.
        writer: The DataModule's `write_phantoms`.
    """
    count_text = root.removeprefix(ROOT_PREFIX)
    require(
        count_text.isdecimal(),
        f"--data.root {root}: give a number of studies, as in phantoms:100",
    )
    cache_directory = platformdirs.user_cache_path("echo_lightning", ensure_exists=True)
    directory = cache_directory / f"{dataset_name}-{count_text}-{_hash_simulator_source()}"
    if not directory.exists():
        # The rename is atomic, so an interrupted or concurrent run leaves no partial dataset.
        with tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory:
            staging_directory = Path(temporary_directory, "new")
            write_dataset(staging_directory, writer, int(count_text), seed=0)
            with suppress(OSError):  # a concurrent run has already created `directory`
                staging_directory.rename(directory)
    return directory


@cache
def _hash_simulator_source() -> str:
    """Return a hash of the source files that generate phantoms, for use as a cache key."""
    package_directory = Path(__file__).parents[1]
    patterns = ("phantom/*.py", "data/datasets/*.py", "data/synthetic.py")
    paths = sorted(path for pattern in patterns for path in package_directory.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8]
