"""The nearest-neighbor classifier that is fitted to the Transporter's final weights."""

from itertools import chain
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device

from echo_lightning.data.module import EchoDataModule
from echo_lightning.papers.transporter.neighbors import NeighborIndex, VideoEmbeddings
from echo_lightning.training.estimator import PostFitEstimator
from echo_lightning.training.module import FitStage


class NeighborEstimator(PostFitEstimator):
    """Index the frame embeddings of labeled videos.

    Attributes:
        neighbors: The index; None before `fit`, or if no training video has a label.
    """

    def __init__(self) -> None:
        self.neighbors: NeighborIndex | None = None

    def fit(self, model: Any, data: EchoDataModule, fit_stage: FitStage) -> None:
        """Embed and index the training and validation videos that have a category or severity."""
        videos: list[VideoEmbeddings] = []
        for split in ("train", "val"):
            studies = [
                study
                for study in data.studies[split]
                if study.category or study.has_label("severity")
            ]
            batches = model.over_batches(model.embed_videos, data, studies, "Embedding frames")
            videos.extend(chain.from_iterable(batches))
        if any(video.study.split == "train" for video in videos):
            self.neighbors = NeighborIndex.from_videos(videos, model.hparams["neighbours"])

    def reset(self) -> None:
        self.neighbors = None

    def state_dict(self) -> dict[str, Any] | None:
        return self.neighbors.state_dict() if self.neighbors else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        cpu_state = move_data_to_device(state, torch.device("cpu"))
        self.neighbors = NeighborIndex.from_state_dict(cpu_state) if state else None
