"""Detection of end-diastole (ED) and end-systole (ES) from the graph's weights, without labels.

A run of consecutive frames that score above a threshold is a contraction, from ED to ES.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from echo_lightning.papers.echognn.network import FrameGraph

ScoreSource = Literal["edges", "nodes"]
FrameIndices = NDArray[np.int64]

ED, ES = range(2)  # the values of `phase`, which index pairs of labels and of thresholds
# A clip shows no heartbeat if this fraction of its frames is above, or below, the threshold.
MAX_POSITIVE_FRACTION = 55 / 64
MAX_NEGATIVE_FRACTION = 60 / 64


def compute_frame_scores(graph: FrameGraph, source: ScoreSource) -> NDArray[np.float64]:
    """Return the result of `compute_score_tensor` as an array."""
    return compute_score_tensor(graph, source).double().cpu().numpy()


def compute_score_tensor(graph: FrameGraph, source: ScoreSource) -> Tensor:
    """Return an (N, K·T) score in [0, 1] for each frame.

    For `edges`, it is the paper's 1 + Σⱼ aᵢⱼ / max a, divided by the number of nodes. For `nodes`,
    it is the frame's weight divided by the maximum in its graph.
    """
    if source == "nodes":
        weights = graph.node_logits.sigmoid()
        return weights / weights.amax(1, keepdim=True)
    return (1 + graph.compute_adjacency().sum(2)) / graph.node_logits.shape[1]


@dataclass(frozen=True, eq=False)
class VideoScores:
    """The frame scores of one video, by clip.

    Attributes:
        frame_indices: (clips, T) indices in the video; -1 where padded.
        values: (clips, T) scores.
    """

    frame_indices: FrameIndices
    values: NDArray[np.float64]

    def detect_phase(self, phase: int, threshold: float) -> FrameIndices:
        """Return the first (`ED`) or last (`ES`) frame of each run of scores above `threshold`.

        Clips that show no heartbeat are rejected. A run that is truncated, by the video's boundary
        or by a rejected clip, gives no detection at the truncated end.
        """
        is_valid = self.frame_indices >= 0
        positive_counts = ((self.values > threshold) & is_valid).sum(1)
        positive_fractions = positive_counts / np.maximum(is_valid.sum(1), 1)
        has_heartbeat = (positive_fractions < MAX_POSITIVE_FRACTION) & (
            1 - positive_fractions < MAX_NEGATIVE_FRACTION
        )
        frame_indices, values = self.merge_clips(has_heartbeat)
        is_positive = values > threshold
        stride = np.diff(self.frame_indices[0, :2]).clip(1)
        is_transition = (is_positive[1:] != is_positive[:-1]) & (np.diff(frame_indices) <= stride)
        if phase == ED:
            return frame_indices[1:][is_transition & is_positive[1:]]
        return frame_indices[:-1][is_transition & is_positive[:-1]]

    def merge_clips(
        self, clip_mask: NDArray[np.bool_] | None = None
    ) -> tuple[FrameIndices, NDArray[np.float64]]:
        """Return increasing frame indices and their scores, from the clips in `clip_mask` or all.

        Where two clips overlap, the scores of the earlier clip are used.
        """
        selection = slice(None) if clip_mask is None else clip_mask
        frame_indices = self.frame_indices[selection].ravel()
        values = self.values[selection].ravel()
        preceding_maximum = np.maximum.accumulate([-1, *frame_indices])[:-1]
        is_new_frame = frame_indices > preceding_maximum
        return frame_indices[is_new_frame], values[is_new_frame]


def compute_distances(
    detections: FrameIndices, label: int, frame_count: int
) -> tuple[float, float]:
    """Measure the distance from a labeled frame to the nearest detection, and its chance level.

    Extra detections reduce the distance, so the chance level uses equally many.

    Args:
        detections: The indices of the detected frames.
        label: The index of the labeled frame.
        frame_count: The length of the video.

    Returns:
        The distance in frames, and its mean over every cyclic shift of `detections`. Both are NaN
        if there is no detection.
    """
    if not len(detections):
        return np.nan, np.nan
    shifted_detections = (detections + np.arange(frame_count)[:, None]) % frame_count
    distances = np.abs(shifted_detections - label).min(1)
    return float(distances[0]), float(distances.mean())
