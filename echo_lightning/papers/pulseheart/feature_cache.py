"""A disk cache for the features of a frozen backbone, in the user's cache directory."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import platformdirs
import torch
from torch import Tensor, nn

from echo_lightning import __version__
from echo_lightning.console import print_rank_zero, track_progress
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import Recording, Study

DIGEST_LENGTH = 32  # hexadecimal digits in a directory or file name


class FeatureCache:
    """One feature vector per recording, held in memory and on disk.

    The directory name is a hash of the package version, `settings` and the backbone's weights.
    A file name is a hash of the recording's file paths, sizes, modification times and
    preprocessing.

    Args:
        backbone: The network that computes the features.
        settings: The values that determine the backbone's input. Their `repr` is hashed.
    """

    def __init__(self, backbone: nn.Module, settings: Iterable[object]) -> None:
        digest = hashlib.sha256(repr((__version__, *settings)).encode())
        for name, tensor in backbone.state_dict().items():
            digest.update(name.encode())
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
        root = platformdirs.user_cache_path("echo_lightning") / "features"
        self.directory = root / digest.hexdigest()[:DIGEST_LENGTH]
        self._features_by_recording: dict[Recording, Tensor] = {}

    def get_features(self, recording: Recording) -> Tensor | None:
        """Return the (C,) features of `recording`, or None if its file is missing or corrupt."""
        if recording not in self._features_by_recording:
            try:
                features = torch.from_numpy(np.load(self._get_path(recording)))
            except (OSError, ValueError, EOFError):
                return None
            self._features_by_recording[recording] = features
        return self._features_by_recording[recording]

    def store_features(self, recording: Recording, features: Tensor) -> None:
        """Store the (C,) `features` of `recording` as float32."""
        features = features.float().cpu()
        self._features_by_recording[recording] = features
        self.directory.mkdir(parents=True, exist_ok=True)
        # The write is atomic, because concurrent runs of a sweep may use the same directory.
        with tempfile.NamedTemporaryFile(dir=self.directory, delete=False) as file:
            np.save(file, features.numpy())
        Path(file.name).replace(self._get_path(recording))

    def get_batch(self, recordings: np.ndarray, feature_count: int) -> Tensor | None:
        """Look up the features of a batch.

        Args:
            recordings: (N, K) object array of `Recording`; None for a missing view.
            feature_count: The length C of a feature vector.

        Returns:
            (N, K, C) features on the CPU, with zeros for a missing view; None if any recording
            is not cached.
        """
        rows = []
        for recording in recordings.flat:
            features = self.get_features(recording) if recording else torch.zeros(feature_count)
            if features is None:
                return None
            rows.append(features)
        return torch.stack(rows).unflatten(0, recordings.shape)

    @torch.no_grad()
    def add_studies(
        self,
        studies: Sequence[Study],
        data: EchoDataModule,
        extract_features: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        """Compute and store the features of those `studies` that are not fully cached.

        Args:
            studies: The studies whose recordings must be cached.
            data: The DataModule that decodes them.
            extract_features: Maps one sample's (K, T, S, S) `frames` and (K, T) `valid`, both on
                the CPU, to (K, C) features. One sample at a time bounds the memory use.
        """
        uncached_studies = [
            study
            for study in studies
            if any(self.get_features(recording) is None for recording in study.recordings)
        ]
        if not uncached_studies:
            return
        print_rank_zero(
            f"Caching the features of {len(uncached_studies):,} studies in {self.directory}"
        )
        loader = data.create_evaluation_dataloader(uncached_studies)
        for batch in track_progress(loader, "Computing features", len(loader)):
            for index, recordings in enumerate(batch["recordings"]):
                features = extract_features(batch["frames"][index], batch["valid"][index])
                for recording, view_features in zip(recordings, features, strict=True):
                    if recording:
                        self.store_features(recording, view_features)

    def _get_path(self, recording: Recording) -> Path:
        file_identities = [
            (path.resolve(), path.stat().st_size, path.stat().st_mtime_ns)
            for path in recording.files
        ]
        key = repr((file_identities, recording.describe_preprocessing()))
        digest = hashlib.sha256(key.encode()).hexdigest()
        return self.directory / f"{digest[:DIGEST_LENGTH]}.npy"
