"""The training examples of the view classifier."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.random import Generator
from torch.utils.data import Dataset

from echo_lightning.data.scanner_simulation import simulate_scanner
from echo_lightning.data.study import Study
from echo_lightning.data.transforms import resize_frames, resize_masks
from echo_lightning.media.sector import Sector, sample_frame_indices
from echo_lightning.nn.view_classifier import CLASSES, IMAGE_SIZE
from echo_lightning.phantom import Heart, Scan
from echo_lightning.phantom.long_axis import LongAxisScan
from echo_lightning.phantom.surface import LungScan
from echo_lightning.phantom.valve import Valve, ValveScan
from recipes.apical_lv import distortions
from recipes.apical_lv.distortions import ApicalImage, Image

SHAPE = (128, 128)  # of the images during augmentation
PHANTOM_COUNT = 150  # of each view
# Apical phantoms are included so that a phantom's texture does not imply `other`.
SOURCE_PROBABILITIES = {
    "apical": 0.53,
    "apical phantom": 0.06,
    "rotated": 0.15,
    "ring": 0.12,
    "patch": 0.04,
    "other phantom": 0.06,
    "lung": 0.04,
}
DISTORTIONS = {
    "rotated": distortions.rotate_heart,
    "ring": distortions.reflect_into_ring,
    "patch": distortions.magnify_far_field,
}
JITTER_PROBABILITY = 0.6
SCANNER_PROBABILITY = 0.8
INVERSION_PROBABILITY = 0.04


class ViewDataset(Dataset[tuple[np.ndarray, int]]):
    """Random augmented images in 0-1 with their index in `CLASSES`. Any index seeds a sample.

    Args:
        heart_studies: Studies with annotated A4C and A2C frames.
        lung_studies: Studies with lung videos.

    Attributes:
        image_size: The size of the returned images.
    """

    def __init__(self, heart_studies: Sequence[Study], lung_studies: Sequence[Study]) -> None:
        rng = np.random.default_rng(0)
        self.image_size = IMAGE_SIZE
        self.apical_images = {
            "apical": list(_iter_apical_images(heart_studies)),
            "apical phantom": list(_iter_apical_phantoms(rng)),
        }
        self.other_images = {
            "other phantom": list(_iter_other_phantoms(rng)),
            "lung": list(_iter_lung_images(lung_studies)),
        }

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        rng = np.random.default_rng([1, index])
        source = rng.choice(list(SOURCE_PROBABILITIES), p=list(SOURCE_PROBABILITIES.values()))
        frame, mask, name = self._sample_image(source, rng)
        frames = frame[None]
        if rng.random() < SCANNER_PROBABILITY:
            frames, _, _ = simulate_scanner(frames, mask[None], np.zeros((0, 2)), rng)
        image = resize_frames(frames, (self.image_size, self.image_size)) / np.float32(255)

        if rng.random() < 0.5:
            image = image[:, :, ::-1]
            is_symmetric = (source, name) == ("apical phantom", "A2C")
            if name != "other" and not is_symmetric:
                name = f"mirrored {name}"
        if rng.random() < INVERSION_PROBABILITY:
            image = image[:, ::-1]
            name = "other"
        return image.copy(), CLASSES.index(name)

    def _sample_image(self, source: str, rng: Generator) -> tuple[Image, Image, str]:
        """Return a frame of `source`, the mask that determines its zoom, and its view."""
        candidates = self.apical_images.get(source, self.apical_images["apical"])
        image, view = candidates[rng.integers(len(candidates))]
        # Other views are zoomed by an apical mask too, so that the framing is no cue.
        if source in DISTORTIONS:
            return DISTORTIONS[source](image, rng), image.mask, "other"
        if frames := self.other_images.get(source):
            return frames[rng.integers(len(frames))], image.mask, "other"
        if rng.random() < JITTER_PROBABILITY:
            return *distortions.jitter_pose(image, rng), view
        return image.extended * image.sector, image.mask, view


def _iter_apical_images(studies: Sequence[Study]) -> Iterator[tuple[ApicalImage, str]]:
    for study in studies:
        for recording in study.recordings:
            indices = list(recording.masks)
            frames = resize_frames(recording.read_frames(indices), SHAPE)
            for index, frame in zip(indices, frames, strict=True):
                mask = resize_masks(recording.read_mask(index)[None], SHAPE)[0]
                yield ApicalImage.from_frame(frame, mask), recording.view


def _iter_apical_phantoms(rng: Generator) -> Iterator[tuple[ApicalImage, str]]:
    for view in ("A4C", "A2C") * PHANTOM_COUNT:
        scan = Scan(Heart.random(rng), view, rng, SHAPE)
        yield ApicalImage.from_frame(scan.render_frames([0])[0], scan.labels(0)), view


def _iter_other_phantoms(rng: Generator) -> Iterator[Image]:
    for index in range(PHANTOM_COUNT):
        for _ in range(2):
            yield Scan(Heart.random(rng), "PSAX", rng, SHAPE).render_frames([0])[0]
        yield resize_frames(LongAxisScan(rng).render_frame(rng.random())[None], SHAPE)[0]
        view = "PLAX" if index % 2 else "PSAX"
        yield ValveScan(Valve.create_random(0, rng), view, rng, SHAPE[0]).render_frames([0])[0]
        if index % 5 == 0:
            yield resize_frames(LungScan(index % 4, rng).render_frames()[:1], SHAPE)[0]


def _iter_lung_images(studies: Sequence[Study]) -> Iterator[Image]:
    for study in studies:
        for recording in study.recordings:
            frames = recording.read_frames(sample_frame_indices(recording.header.frame_count))
            if sector := Sector.from_frames(frames):
                yield from resize_frames(sector.crop_frames(frames[::3]), SHAPE)
