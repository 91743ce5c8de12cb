"""Statistics of the training images, used to crop new files alike and to detect domain shift."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from echo_lightning.data.cache_keys import get_measurement
from echo_lightning.data.disk_cache import DiskCache
from echo_lightning.data.study import Recording, Study
from echo_lightning.media import Frames
from echo_lightning.media.sector import Sector, sample_frame_indices

MAX_RECORDINGS = 90  # sampled from the training set
MIN_RECORDINGS = 15  # needed to estimate a distance threshold
FOLD_COUNT = 3  # of the cross-validation that estimates the threshold
GRID_SIZE = 8  # cells per axis: resolves tissue and blood, but cannot identify a patient
COVARIANCE_SHRINKAGE = 0.3  # fraction of the mean variance that is added to each eigenvalue

# Tolerances around the range of the training files:
MARGIN_TOLERANCE = 0.06  # fraction of the image width or height
DISTANCE_FACTOR = 1.3  # times the largest held-out pattern distance
BRIGHTNESS_FACTOR = 2  # times darker or brighter
FRAME_RATE_FACTOR = 1.6  # times slower or faster
MIN_LENGTH_RATIO = 0.75  # of the shortest video's frame count

FloatArray = NDArray[np.float64]


@dataclass(frozen=True)
class ImageStatistics:
    """Framing, brightness and timing statistics of a model's training recordings.

    The fields hold plain Python values, and their names are checkpoint keys: do not rename them.
    A pattern is a recording's normalized mean frame, downsampled to D = `GRID_SIZE`² values.

    Attributes:
        margins: (3, 4) minimum, median and maximum of the left, top, right and bottom margins
            around the sector, as fractions of the image size.
        cluttered: Whether any sampled recording had text or graphics outside its sector.
        cut: Whether the training DICOM files were cropped to their sectors.
        brightness: Minimum and maximum of the recordings' mean gray levels.
        rates: Minimum and maximum frame rate in frames per second; empty if none was known.
        shortest: Frame count of the shortest recording.
        mean: (D,) mean pattern.
        whitening: (D, D) whitening matrix of the patterns.
        limit: Threshold on a pattern's Mahalanobis distance from `mean`; None if there were
            fewer than `MIN_RECORDINGS` patterns.
        is_inherited: Whether `margins`, `cluttered` and `cut` are those of a segmentation model's
            starting checkpoint. Every recording of a dataset is then cropped by `compute_crop`,
            with its masks, in training and in evaluation.
    """

    margins: list[list[float]]
    cluttered: bool
    cut: bool
    brightness: list[float]
    rates: list[float]
    shortest: int
    mean: list[float]
    whitening: list[list[float]]
    limit: float | None
    is_inherited: bool = False

    @classmethod
    def from_studies(
        cls, studies: Sequence[Study], disk_cache: DiskCache | None = None
    ) -> Self | None:
        """Compute the statistics from at most `MAX_RECORDINGS` evenly spaced recordings.

        Args:
            studies: The training studies, with their headers read.
            disk_cache: Stores each recording's measurements for later runs.

        Returns:
            The statistics, or None if no sampled recording has a detectable sector.
        """
        recordings = [
            recording for study in studies for recording in study.recordings if recording.files
        ]
        sample_count = min(len(recordings), MAX_RECORDINGS)
        vectors = (
            get_measurement(disk_cache, recordings[index], _measure_recording)
            for index in np.linspace(0, len(recordings) - 1, sample_count).astype(int)
        )
        measurements = [(vector[:4], *vector[4:6], vector[6:]) for vector in vectors if vector.size]
        if not measurements:
            return None

        margins, is_cluttered, brightness, patterns = map(np.array, zip(*measurements, strict=True))
        headers = [recording.header for recording in recordings]
        frame_rates = [header.fps for header in headers if header.fps]
        mean, whitening = _fit_whitening(patterns)
        return cls(
            margins=np.quantile(margins, [0, 0.5, 1], axis=0).tolist(),
            cluttered=bool(is_cluttered.any()),
            cut=any(recording.sector for recording in recordings),
            brightness=[float(brightness.min()), float(brightness.max())],
            rates=[min(frame_rates), max(frame_rates)] if frame_rates else [],
            shortest=min(header.frame_count for header in headers),
            mean=mean.tolist(),
            whitening=whitening.tolist(),
            limit=_estimate_distance_threshold(patterns),
        )

    def inherit_framing(self, source: "ImageStatistics") -> Self:
        """Return a copy that computes the same crops as `source`."""
        return replace(
            self,
            margins=source.margins,
            cluttered=source.cluttered,
            cut=source.cut,
            is_inherited=True,
        )

    def compute_crop(self, sector: Sector, is_dicom: bool) -> Sector | None:
        """Compute the crop that frames a new recording like the training files.

        Args:
            sector: The sector detected in the new recording.
            is_dicom: Whether the recording is a DICOM file.

        Returns:
            The sector with the window to crop to, or None if the framing already matches.
        """
        if self.cut and is_dicom:
            return sector
        min_margins, median_margins, max_margins = np.array(self.margins)
        is_too_narrow = sector.margins < min_margins - MARGIN_TOLERANCE
        is_too_wide = sector.margins > max_margins + MARGIN_TOLERANCE
        if (is_too_narrow | is_too_wide).any():
            return sector.add_margins(median_margins)
        if sector.has_overlays and not self.cluttered:
            # A full-size window keeps the framing, and masks everything outside the sector.
            height, width = sector.screen_shape
            return replace(sector, crop_box=(0, 0, width, height))
        return None

    def check_recording(
        self, recording: Recording, check_timing: bool, check_pattern: bool = True
    ) -> Iterator[str]:
        """Yield a warning for each way in which `recording` differs from the training files.

        Args:
            recording: A recording that is already cropped as `compute_crop` specifies.
            check_timing: Compare the frame rate and frame count. This matters for a model whose
                clips have a fixed length in frames.
            check_pattern: Compare the coarse brightness pattern.
        """
        frames = _read_sampled_frames(recording)
        min_brightness = self.brightness[0] / BRIGHTNESS_FACTOR
        max_brightness = self.brightness[1] * BRIGHTNESS_FACTOR
        if not min_brightness <= frames.mean() <= max_brightness:
            yield "it is much darker or brighter than the training images; check its value range"

        if check_pattern and self.limit:
            patterns = _compute_pattern(frames)[None]
            distances = _compute_distances(patterns, np.array(self.mean), np.array(self.whitening))
            if distances[0] > self.limit:
                yield "it looks unlike the training images; check its view and orientation"

        if not check_timing:
            return
        header = recording.header
        if header.fps and self.rates:
            min_fps, max_fps = self.rates
            if not min_fps / FRAME_RATE_FACTOR <= header.fps <= max_fps * FRAME_RATE_FACTOR:
                yield f"it has {header.fps:.0f} frames a second, far from the training videos' rate"
        if header.frame_count < MIN_LENGTH_RATIO * self.shortest:
            yield "it is much shorter than the training videos, and may lack a full cardiac cycle"


def _measure_recording(recording: Recording) -> FloatArray:
    """Return the four margins, `has_overlays`, brightness and pattern; empty without a sector."""
    frames = _read_sampled_frames(recording)
    sector = Sector.from_frames(frames)
    if sector is None:
        return np.empty(0)
    return np.array(
        [*sector.margins, sector.has_overlays, frames.mean(), *_compute_pattern(frames)]
    )


def _read_sampled_frames(recording: Recording) -> Frames:
    """Read a few evenly spaced frames, (T, H, W)."""
    return recording.read_frames(sample_frame_indices(recording.header.frame_count))


def _compute_pattern(frames: Frames) -> FloatArray:
    """Compute the (D,) coarse brightness pattern of (T, H, W) frames, invariant to gain."""
    mean_frame = frames.mean(0, np.float32)
    cells = cv2.resize(mean_frame, (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_AREA)
    square_roots = np.sqrt(cells.ravel().astype(float))
    return square_roots / max(float(np.linalg.norm(square_roots)), 1e-9)


def _fit_whitening(patterns: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the (D,) mean and the (D, D) whitening matrix of (N, D) patterns.

    The covariance needs shrinkage, because N is about as large as D.
    """
    covariance = np.cov(patterns.T, ddof=0) if len(patterns) > 1 else np.eye(GRID_SIZE**2)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    variances = eigenvalues + COVARIANCE_SHRINKAGE * eigenvalues.mean() + 1e-12
    return patterns.mean(0), eigenvectors / np.sqrt(variances)


def _compute_distances(patterns: FloatArray, mean: FloatArray, whitening: FloatArray) -> FloatArray:
    """Compute the (N,) Mahalanobis distances of (N, D) patterns from `mean`."""
    return np.linalg.norm((patterns - mean) @ whitening, axis=1)


def _estimate_distance_threshold(patterns: FloatArray) -> float | None:
    """Estimate the outlier threshold by cross-validation; None if there are too few patterns."""
    if len(patterns) < MIN_RECORDINGS:
        return None
    max_distances = []
    for fold in range(FOLD_COUNT):
        is_held_out = np.arange(len(patterns)) % FOLD_COUNT == fold
        mean, whitening = _fit_whitening(patterns[~is_held_out])
        max_distances.append(_compute_distances(patterns[is_held_out], mean, whitening).max())
    return float(DISTANCE_FACTOR * max(max_distances))
