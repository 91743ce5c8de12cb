"""Contracts that every paper's task keeps."""

import numpy as np
import pytest

from echo_lightning.evaluation.classification import Classes
from echo_lightning.papers.echoglad import EchoGLAD
from echo_lightning.papers.echognn import EchoGNN
from echo_lightning.papers.gemtrans import metrics as gemtrans
from echo_lightning.papers.graphecv import GraphECV
from echo_lightning.papers.mi import WallMotion
from echo_lightning.papers.pulseheart import metrics as pulseheart
from echo_lightning.papers.transporter import metrics as transporter

GRADES = Classes("category", ("none", "mild", "severe"))
TASKS = {
    "echoglad": EchoGLAD.task,
    "echognn": EchoGNN.task,
    "gemtrans-ef": gemtrans.EF_AND_RANGES,
    "gemtrans-category": gemtrans.create_classification_task(GRADES),
    "graphecv": GraphECV.task,
    "mi": WallMotion.task,
    "pulseheart-reduced": pulseheart.create_task("reduced"),
    "pulseheart-three-way": pulseheart.create_task("three-way"),
    "transporter-binary": transporter.create_task(Classes("category", ("normal", "abnormal"))),
    "transporter-grades": transporter.create_task(GRADES),
}


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_batched_metrics_equal_unbatched_metrics(task):
    """The bootstrap passes a batch of resamples, some of which lack a class."""
    rng = np.random.default_rng(0)
    shape = (12, 6)  # resamples, rows
    for metric in task.metrics:
        if isinstance(metric.output, str):
            arguments = [rng.choice([1.0, 2, 45, 60], shape)]
            arguments += [rng.choice([1.0, 2, 45], shape) for _ in metric.required_columns]
        else:
            class_count = max(len(metric.output), 2)
            arguments = [rng.random((*shape, len(metric.output)))]
            arguments += [rng.choice(class_count, shape) * 1.0 for _ in metric.required_columns]
        expected = [float(metric.compute(*resample)) for resample in zip(*arguments, strict=True)]
        actual = metric.compute(*arguments).tolist()
        assert actual == pytest.approx(expected, abs=1e-12, nan_ok=True), metric.name
