"""Linear classifiers that detect a wrong view or orientation from the anatomical layout.

They are for models that predict no mask, whose output cannot reveal a wrong view. Their negative
examples are the training images themselves: mirrored, or rotated and shifted.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from echo_lightning.data.study import Recording
from echo_lightning.media.sector import Sector, sample_frame_indices

IMAGE_SIZE = 48
FEATURE_SIZE = 16  # cells per axis: resolves tissue and blood, but cannot identify a patient
MAX_RECORDINGS = 90  # sampled from each split
MIN_TRAINING_COUNT = 15
MIN_VALIDATION_COUNT = 9
AUGMENTATION_COUNT = 4  # per training image
THRESHOLD_QUANTILE = 0.99  # of the validation scores
MIN_THRESHOLD_Z_SCORE = 2.5  # standard deviations above the mean validation score
MIN_SECTOR_COVERAGE = 250  # out of 255, for a downsampled pixel to count as inside the sector
WARNINGS = {
    "view": "its layout is unlike the training images, so it is probably another view",
    "mirrored": "its layout fits the mirrored training images better; check its orientation",
}

# Maps each key of WARNINGS to its `weights` and its score threshold, `limit`. Checkpoints store it.
LayoutClassifiers = dict[str, dict[str, Any]]
SectorImage = tuple[NDArray[np.float32], NDArray[np.bool_]]  # a mean frame and its sector mask


def fit_classifiers(
    training_recordings: Sequence[Recording],
    validation_recordings: Sequence[Recording],
    allows_mirror: bool,
) -> LayoutClassifiers:
    """Fit the layout classifiers of one view, and calibrate their thresholds.

    Args:
        training_recordings: The recordings that determine the weights.
        validation_recordings: The recordings that determine the thresholds.
        allows_mirror: Whether the model was trained with horizontal flips. If so, mirrored images
            are positive examples, and there is no `mirrored` classifier.

    Returns:
        The classifiers by name. Empty if there are fewer than `MIN_TRAINING_COUNT` training or
        `MIN_VALIDATION_COUNT` validation recordings, or if a split has no detectable sector.
    """
    if (
        len(training_recordings) < MIN_TRAINING_COUNT
        or len(validation_recordings) < MIN_VALIDATION_COUNT
    ):
        return {}
    from sklearn.linear_model import LogisticRegression  # slow to import; `analyze` never fits

    training_images = _read_images(training_recordings)
    validation_images = _read_images(validation_recordings)
    if not training_images or not validation_images:
        return {}
    features = _compute_augmented_features(training_images)
    positives = features.pop("original")
    if allows_mirror:
        positives += features.pop("mirrored")
    validation_features = np.array(
        [_compute_features(image, mask) for image, mask in validation_images]
    )
    classifiers = {}
    for name, negatives in features.items():
        targets = [0] * len(positives) + [1] * len(negatives)  # a high score means a wrong layout
        weights = LogisticRegression(C=0.1).fit(positives + negatives, targets).coef_[0]
        scores = validation_features @ weights
        threshold = max(
            np.quantile(scores, THRESHOLD_QUANTILE),
            scores.mean() + MIN_THRESHOLD_Z_SCORE * scores.std(),
        )
        classifiers[name] = {"weights": weights.tolist(), "limit": float(threshold)}
    return classifiers


def check_layout(recording: Recording, classifiers: LayoutClassifiers) -> Iterator[str]:
    """Yield the warning of each classifier whose score for `recording` exceeds its threshold."""
    if not classifiers:
        return
    for image, mask in _read_images([recording]):
        features = _compute_features(image, mask)
        for name, classifier in classifiers.items():
            if features @ classifier["weights"] > classifier["limit"]:
                yield WARNINGS[name]


def _read_images(recordings: Sequence[Recording]) -> list[SectorImage]:
    """Read the mean frames of at most `MAX_RECORDINGS` evenly spaced recordings.

    Each is cropped to its sector, resized to `IMAGE_SIZE` and inpainted outside the sector. A
    recording without a detectable sector is skipped.
    """
    images = []
    size = (IMAGE_SIZE, IMAGE_SIZE)
    stride = math.ceil(len(recordings) / MAX_RECORDINGS)
    for recording in recordings[::stride]:
        frames = recording.read_frames(sample_frame_indices(recording.header.frame_count))
        # The header's region refers to the uncropped frame.
        region = None if recording.sector else recording.header.region
        if sector := Sector.from_frames(frames, region):
            image, coverage = sector.crop_frames(
                np.array([frames.mean(0), 255 * sector.mask], np.uint8)
            )
            image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
            mask = cv2.resize(coverage, size, interpolation=cv2.INTER_AREA) > MIN_SECTOR_COVERAGE
            image = cv2.inpaint(image, (~mask).astype(np.uint8), 1, cv2.INPAINT_NS)
            images.append((image.astype(np.float32), mask))
    return images


def _compute_augmented_features(images: list[SectorImage]) -> dict[str, list[np.ndarray]]:
    """Return features of jittered (`original`), rotated (`view`) and `mirrored` image copies."""
    rng = np.random.default_rng(0)
    features: dict[str, list[np.ndarray]] = {"original": [], "view": [], "mirrored": []}
    for image, mask in images * AUGMENTATION_COUNT:
        jittered = _warp_image(
            image,
            degrees=rng.uniform(-8, 8),
            shift=rng.uniform(-2, 2, size=2),
            scale=rng.uniform(0.85, 1.15),
        )
        rotated = _warp_image(
            image, degrees=rng.uniform(35, 325), shift=rng.uniform(-9, 9, size=2), scale=1
        )
        features["original"].append(_compute_features(jittered, mask))
        features["view"].append(_compute_features(rotated, mask))
        features["mirrored"].append(_compute_features(jittered[:, ::-1], mask[:, ::-1]))
    return features


def _warp_image(image: np.ndarray, degrees: float, shift: np.ndarray, scale: float) -> np.ndarray:
    """Rotate and scale a square image about its center, then shift it by (x, y) pixels."""
    matrix = cv2.getRotationMatrix2D((IMAGE_SIZE / 2, IMAGE_SIZE / 2), degrees, scale)
    matrix[:, 2] += shift
    return cv2.warpAffine(image, matrix, image.shape, borderMode=cv2.BORDER_REFLECT)


def _compute_features(image: np.ndarray, mask: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Compute the normalized local contrast inside the sector `mask`, (`FEATURE_SIZE`²,).

    A rank transform removes gain and gamma, and a high-pass filter removes shading.
    """
    ranks = np.zeros(image.shape, np.float32)
    ranks[mask] = rankdata(image[mask]) / mask.sum() - 0.5
    sigma = IMAGE_SIZE / 6
    blurred_ranks = cv2.GaussianBlur(ranks, (0, 0), sigma)
    blurred_mask = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), sigma)
    contrast = (ranks - blurred_ranks / np.maximum(blurred_mask, 1e-3)) * mask
    cells = cv2.resize(contrast, (FEATURE_SIZE, FEATURE_SIZE), interpolation=cv2.INTER_AREA).ravel()
    return FEATURE_SIZE / 2 * cells / max(float(np.linalg.norm(cells)), 1e-9)
