"""k-nearest-neighbor classification of videos, by the votes of their frames' embeddings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from echo_lightning.data.study import Study

PAPER_TRAIN_FRACTION = 0.7  # the paper splits frames 70:30 for its classifier
MIN_VIDEOS_PER_CLASS = 5  # a source is mixed if two classes have at least this many videos in it
MIN_FEATURE_STD = 1e-8  # a feature that varies less is ignored
MAX_TSNE_FRAMES = 1000
MIN_TSNE_FRAMES = 4
# The checkpoint key of each field of `NeighborIndex`.
CHECKPOINT_KEYS = {
    "embeddings": "embeddings",
    "mean": "centre",
    "std": "spread",
    "video_indices": "video",
    "class_indices": "category",
    "severity_grades": "severity",
    "is_training": "training",
    "sources": "sources",
    "tsne_points": "places",
    "neighbor_count": "k",
}


class VideoEmbeddings(NamedTuple):
    """The embeddings of one video's T frames."""

    study: Study
    class_index: float  # NaN if the study has no category
    embeddings: Tensor  # (2, T, C), from the trained and from the untrained encoder


@dataclass(frozen=True, eq=False)
class NeighborIndex:
    """The embeddings of N frames from V labeled videos. It contains no pixels and no study IDs.

    The classifier has no tuned parameters, so validation videos are indexed too. They are never
    neighbors of a validation study.

    Attributes:
        embeddings: (2, N, C) standardized, from the trained and from the untrained encoder.
        mean: (2, 1, C) mean of the training frames' embeddings.
        std: (2, 1, C) standard deviation of the same; infinite for a constant feature.
        video_indices: (N,) index of each frame's video.
        class_indices: (V,) NaN if unknown.
        severity_grades: (V,) NaN if unknown.
        is_training: (V,) False for a validation video.
        sources: The source of each video; empty if unknown.
        tsne_points: (N, 2) t-SNE coordinates; NaN for a frame that is not plotted.
        neighbor_count: The number k of neighbors of each query frame.
    """

    embeddings: Tensor
    mean: Tensor
    std: Tensor
    video_indices: Tensor
    class_indices: Tensor
    severity_grades: Tensor
    is_training: Tensor
    sources: list[str]
    tsne_points: Tensor
    neighbor_count: int

    @classmethod
    def from_videos(cls, videos: Sequence[VideoEmbeddings], neighbor_count: int) -> Self:
        """Index `videos`, at least one of which must be in the training split."""
        embeddings = torch.cat([video.embeddings for video in videos], 1)
        frame_counts = torch.tensor([video.embeddings.shape[1] for video in videos])
        video_indices = torch.arange(len(videos)).repeat_interleave(frame_counts)
        is_training = torch.tensor([video.study.split == "train" for video in videos])
        training_embeddings = embeddings[:, is_training[video_indices]]
        std, mean = torch.std_mean(training_embeddings, dim=1, correction=0, keepdim=True)
        std = std.where(std > MIN_FEATURE_STD, torch.inf)
        embeddings = (embeddings - mean) / std
        # NumPy converts a missing grade, None, to NaN.
        grades = np.array([video.study.severity for video in videos], np.float32)
        return cls(
            embeddings=embeddings,
            mean=mean,
            std=std,
            video_indices=video_indices,
            class_indices=torch.tensor([float(video.class_index) for video in videos]),
            severity_grades=torch.from_numpy(grades),
            is_training=is_training,
            sources=[video.study.source or "" for video in videos],
            tsne_points=_compute_tsne(embeddings[0]),
            neighbor_count=neighbor_count,
        )

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        return cls(**{field: state[key] for field, key in CHECKPOINT_KEYS.items()})

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, field) for field, key in CHECKPOINT_KEYS.items()}

    def get_candidate_mask(self, study: Study, labels: Tensor) -> Tensor:
        """Return a (V,) mask of the videos that have `labels` and may be neighbors of `study`."""
        return labels.isfinite() & (self.is_training | (study.split != "val"))

    def find_neighbors(
        self, embeddings: Tensor, candidate_mask: Tensor, encoder_index: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Find the nearest indexed frames to each frame of a video.

        Args:
            embeddings: (2, T, C) query embeddings, before standardization.
            candidate_mask: (V,) bool; the videos to search.
            encoder_index: 0 compares the trained encoder's embeddings, and 1 the untrained one's.

        Returns:
            The (T, k) Euclidean distances and the (T, k) indices of the frames. There are fewer
            than k columns if the candidates have fewer than k frames.
        """
        candidate_indices = candidate_mask[self.video_indices].nonzero()[:, 0]
        distances = torch.cdist(
            self._standardize_embeddings(embeddings)[encoder_index],
            self.embeddings[encoder_index, candidate_indices],
        )
        nearest = distances.topk(min(self.neighbor_count, len(candidate_indices)), largest=False)
        return nearest.values, candidate_indices[nearest.indices]

    def collect_votes(
        self, study: Study, embeddings: Tensor, labels: Tensor, encoder_index: int = 0
    ) -> Tensor:
        """Return the (T, k) labels of the nearest neighbors of each frame of a video.

        Args:
            study: The video's study, whose split determines the candidates.
            embeddings: (2, T, C) query embeddings, before standardization.
            labels: (V,) `class_indices` or `severity_grades`.
            encoder_index: 0 for the trained encoder, and 1 for the untrained one.
        """
        candidate_mask = self.get_candidate_mask(study, labels)
        _, frame_indices = self.find_neighbors(embeddings, candidate_mask, encoder_index)
        return labels[self.video_indices[frame_indices]]

    def collect_frame_split_votes(
        self, study: Study, embeddings: Tensor, class_index: float
    ) -> Tensor:
        """Reproduce the paper's split by frame, which leaks the video's label.

        A fixed random 70% of the video's frames become candidates too, and the rest are queries.

        Args:
            study: The video's study, whose split determines the other candidates.
            embeddings: (2, T, C) embeddings of the video, before standardization.
            class_index: The video's true class.

        Returns:
            The (Q, k) class indices of the nearest neighbors of the Q query frames.
        """
        frame_count = embeddings.shape[1]
        order = torch.randperm(frame_count, generator=torch.Generator().manual_seed(0))
        reference_count = min(round(PAPER_TRAIN_FRACTION * frame_count), frame_count - 1)
        references = embeddings[:, order[:reference_count]]
        queries = embeddings[:, order[reference_count:]]

        candidate_mask = self.get_candidate_mask(study, self.class_indices)
        indexed_distances, frame_indices = self.find_neighbors(queries, candidate_mask)
        indexed_labels = self.class_indices[self.video_indices[frame_indices]]
        reference_distances = torch.cdist(
            self._standardize_embeddings(queries)[0], self._standardize_embeddings(references)[0]
        )
        reference_labels = torch.full_like(reference_distances, class_index)

        distances = torch.cat([indexed_distances, reference_distances], 1)
        labels = torch.cat([indexed_labels, reference_labels], 1)
        return labels.gather(1, distances.topk(frame_indices.shape[1], largest=False).indices)

    def collect_source_votes(self, study: Study) -> tuple[Tensor, bool]:
        """Collect the votes of a control that uses only `study.source`, and no image.

        Returns:
            The class indices of the candidate videos from that source, or of all candidates if it
            has none; and whether the source is mixed, as `MIN_VIDEOS_PER_CLASS` defines.
        """
        candidate_mask = self.get_candidate_mask(study, self.class_indices)
        is_same_source = torch.tensor([source == study.source for source in self.sources])
        votes = self.class_indices[candidate_mask & is_same_source]
        if len(votes) == 0:
            return self.class_indices[candidate_mask], False
        _, class_sizes = votes.unique(return_counts=True)
        return votes, bool((class_sizes >= MIN_VIDEOS_PER_CLASS).sum() > 1)

    def _standardize_embeddings(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.mean) / self.std


def _compute_tsne(embeddings: Tensor) -> Tensor:
    """Project (N, C) `embeddings` to (N, 2) for plotting; the classifier does not use the result.

    At most `MAX_TSNE_FRAMES` evenly spaced rows are projected, and the others are NaN.
    """
    from sklearn.manifold import TSNE  # slow to import, and needed only to fit

    points = torch.full((len(embeddings), 2), torch.nan)
    step = math.ceil(len(embeddings) / MAX_TSNE_FRAMES)
    samples = embeddings[::step]
    if len(samples) >= MIN_TSNE_FRAMES and samples.any():
        tsne = TSNE(perplexity=min(30, len(samples) / 3), max_iter=500, random_state=0)
        points[::step] = torch.from_numpy(tsne.fit_transform(samples.numpy()))
    return points
