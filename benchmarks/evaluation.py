"""The bootstrap over every segmentation metric."""

import numpy as np
import pandas as pd
from timing import Timings, time_median

from echo_lightning.evaluation.bootstrap import compute_scores
from echo_lightning.papers.unet import UNet

STUDY_COUNT = 1277  # EchoNet-Dynamic's test split


def benchmark_bootstrap() -> Timings:
    """Time the intervals of all of the U-Net's metrics, on random prediction rows."""
    rng = np.random.default_rng(0)
    columns = {
        column: rng.uniform(1, 60, STUDY_COUNT)
        for metric in UNet.task.metrics
        for column in (
            *metric.get_output_columns(),
            *metric.get_output_columns(baseline=True),
            *metric.required_columns,
        )
    }
    rows = pd.DataFrame(columns | {"id": range(STUDY_COUNT), "patient": range(STUDY_COUNT)})
    label = f"{len(UNet.task.metrics)} metrics of {STUDY_COUNT:,} studies"
    yield label, time_median(lambda: compute_scores(UNet.task, rows))
