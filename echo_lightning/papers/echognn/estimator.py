"""The score thresholds for ED and ES, which are selected on validation videos after training."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from echo_lightning.data.batch import Batch
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import Recording
from echo_lightning.papers.echognn.phases import (
    ED,
    ES,
    FrameIndices,
    VideoScores,
    compute_distances,
)
from echo_lightning.training.estimator import PostFitEstimator
from echo_lightning.training.module import FitStage

PAPER_THRESHOLDS = (30 / 64, 15 / 64)  # for ED and ES, as fractions of the maximum possible score
CANDIDATE_QUANTILES = np.linspace(0.05, 0.95, 37)  # of the validation scores


class LabeledVideo(NamedTuple):
    """A video's scores, with the index of its labeled frame for one phase."""

    scores: VideoScores
    label: int
    frame_count: int


class PhaseThresholdEstimator(PostFitEstimator):
    """Detects ED and ES at thresholds fitted on validation videos, or else at the paper's.

    Attributes:
        fitted_thresholds: The thresholds for ED and ES. None before `fit`, if the model is not
            evaluated on full videos, or if no validation video has both labels.
    """

    def __init__(self) -> None:
        self.fitted_thresholds: list[float] | None = None

    @property
    def thresholds(self) -> Sequence[float]:
        """The thresholds in use, for ED and ES."""
        return self.fitted_thresholds or PAPER_THRESHOLDS

    def fit(self, model: Any, data: EchoDataModule, fit_stage: FitStage) -> None:
        if not model.inputs.uses_full_video:
            return

        def score_video(batch: Batch) -> tuple[VideoScores, Recording | None]:
            _, scores = model.predict_full_video(batch)
            return scores, batch["recordings"][0][0]

        results = model.over_batches(score_video, data, data.studies["val"], "Choosing thresholds")
        ed_videos = []
        es_videos = []
        for scores, recording in results:
            if recording and recording.ed is not None and recording.es is not None:
                frame_count = recording.header.frame_count
                ed_videos.append(LabeledVideo(scores, recording.ed, frame_count))
                es_videos.append(LabeledVideo(scores, recording.es, frame_count))
        if ed_videos:
            self.fitted_thresholds = [
                select_threshold(ed_videos, ED),
                select_threshold(es_videos, ES),
            ]

    def detect_phases(self, scores: VideoScores) -> list[FrameIndices]:
        """Return the indices of the detected ED frames, then those of the ES frames."""
        return [scores.detect_phase(phase, self.thresholds[phase]) for phase in (ED, ES)]

    def reset(self) -> None:
        self.fitted_thresholds = None

    def state_dict(self) -> dict[str, Any]:
        return {"thresholds": self.fitted_thresholds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.fitted_thresholds = state["thresholds"]


def select_threshold(videos: Sequence[LabeledVideo], phase: int) -> float:
    """Return the threshold whose detections of `phase` improve most on the chance level."""

    def compute_improvement(threshold: float) -> float:
        improvements = []
        for scores, label, frame_count in videos:
            detections = scores.detect_phase(phase, threshold)
            distance, random_distance = compute_distances(detections, label, frame_count)
            improvements.append(1 - distance / random_distance)
        return float(np.nansum(improvements))  # a video without detections contributes 0

    all_scores = np.concatenate([video.scores.merge_clips()[1] for video in videos])
    return float(max(np.quantile(all_scores, CANDIDATE_QUANTILES), key=compute_improvement))
