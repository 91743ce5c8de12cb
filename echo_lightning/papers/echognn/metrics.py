"""The metrics of EchoGNN: EF, and how accurately its frame weights locate ED and ES."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from echo_lightning.data.study import PHASES, Recording
from echo_lightning.evaluation.classification_metrics import count_binary_outcomes
from echo_lightning.evaluation.ef import EF, create_ef_metric
from echo_lightning.evaluation.task import FloatArray, Metric, create_mean_metric
from echo_lightning.papers.echognn import phases

REDUCED_EF_THRESHOLD = 40


def create_phase_columns(
    recording: Recording, candidates: Sequence[phases.FrameIndices]
) -> dict[str, Any]:
    """Create the ED and ES columns of one video's prediction row.

    Args:
        recording: The video, with its ED and ES labels if it has them.
        candidates: The detected frame indices for ED, then for ES.

    Returns:
        For each phase: the detected frames, whether there are any, and the distance in frames from
        the label to the nearest one. `reason` names the phases that were not detected.
    """
    row: dict[str, Any] = {}
    missing_phases = []
    for phase, frames, label in zip(PHASES, candidates, (recording.ed, recording.es), strict=True):
        prefix = phase.lower()
        row[f"{prefix}_frames"] = " ".join(map(str, np.add(frames, recording.first_frame)))
        row[f"{prefix}_coverage"] = float(len(frames) > 0)
        row[f"{prefix}_coverage_baseline"] = 1.0
        if label is not None:
            distance, random_distance = phases.compute_distances(
                frames, label, recording.header.frame_count
            )
            row[f"{prefix}_distance"] = distance
            row[f"{prefix}_distance_baseline"] = random_distance
        if not len(frames):
            missing_phases.append(phase)
    row["reason"] = ""
    if missing_phases:
        row["reason"] = f"the weights show no clear {' or '.join(missing_phases)}; ask an expert"
    return row


def _compute_reduced_ef_f1(predictions: FloatArray, targets: FloatArray) -> FloatArray:
    counts = count_binary_outcomes(
        predictions < REDUCED_EF_THRESHOLD, targets < REDUCED_EF_THRESHOLD
    )
    return counts.f1


def _iter_phase_metrics() -> Iterator[Metric]:
    for phase in PHASES:
        prefix = phase.lower()
        yield create_mean_metric(
            f"{prefix}_distance",
            f"Frames from the labeled {phase} to the nearest detection",
            higher_is_better=False,
            digits=2,
        )
        yield create_mean_metric(
            f"{prefix}_coverage", f"Fraction of videos with a detected {phase}"
        )


REDUCED_EF_F1 = create_ef_metric(
    "f1", f"F1 of EF below {REDUCED_EF_THRESHOLD}", _compute_reduced_ef_f1, higher_is_better=True
)
EF_AND_PHASES = replace(EF, metrics=(*EF.metrics, REDUCED_EF_F1, *_iter_phase_metrics()))
