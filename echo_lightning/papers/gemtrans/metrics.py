"""The tasks of GEMTrans: one for each target, and their combination for several targets."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from echo_lightning.data.batch import Batch
from echo_lightning.data.study import CAVITY, Study
from echo_lightning.evaluation import segmentation
from echo_lightning.evaluation.aggregation import Aggregation
from echo_lightning.evaluation.classification import Classes
from echo_lightning.evaluation.ef import EF, RANGE_EDGES, RANGE_NAMES
from echo_lightning.evaluation.reporting import classification_plots
from echo_lightning.evaluation.task import Metric, Task, create_mean_metric
from echo_lightning.nn.transfer import copy_to_device
from echo_lightning.papers.gemtrans.prototypes import LOCAL_PROTOTYPES_PER_CLASS

EF_RANGES = Classes("ef_range", RANGE_NAMES)


def get_class_index(study: Study, classes: Classes) -> float:
    """Return the index of the study's EF range or category; NaN if it has no such label."""
    if classes == EF_RANGES:
        return np.nan if study.ef is None else float(np.digitize(study.ef, RANGE_EDGES))
    return classes.get_index(study.category)


def get_class_targets(batch: Batch, classes: Classes) -> Tensor:
    """Return the (N,) float32 class indices of `batch`, on its device; NaN where unlabeled."""
    indices = [get_class_index(study, classes) for study in batch["study"]]
    return copy_to_device(indices, batch["valid"].device, torch.float32)


def create_classification_task(classes: Classes) -> Task:
    """Create the classification task. It averages logits over clips and videos, not scores."""
    return Task(
        title=", ".join(classes.names[:-1]) + f" or {classes.names[-1]}",
        metrics=(*classes.create_metrics().values(), *_create_prototype_metrics(classes)),
        labels=(),
        baseline_title="always predicts the majority class of the training studies",
        compute_baseline=lambda studies: _compute_class_frequencies(studies, classes),
        create_plots=lambda rows: classification_plots.create_plots(rows, classes),
        compute_errors=classes.compute_errors,
        describe_prediction=classes.describe_prediction,
        summary_columns=(classes.column, *classes.score_columns),
        format_rows=classes.format_rows,
        aggregation=classes.create_logit_aggregation(),
    )


def _compute_class_frequencies(studies: Sequence[Study], classes: Classes) -> dict[str, float]:
    indices = np.array([get_class_index(study, classes) for study in studies])
    return classes.compute_frequencies(indices[~np.isnan(indices)].tolist())


def _create_prototype_metrics(classes: Classes, title_suffix: str = "") -> list[Metric]:
    """Create the balanced accuracy and the accuracy of the prototypes at each level."""
    class_metrics = classes.create_metrics()
    return [
        class_metrics[name].create_variant(level, f"prototypes of {level}{title_suffix}")
        for name in ("balanced_accuracy", "accuracy")
        for level in LOCAL_PROTOTYPES_PER_CLASS
    ]


EF_AND_RANGES = Task(
    title=EF.title,
    metrics=(*EF.metrics, *_create_prototype_metrics(EF_RANGES, ", over four EF ranges")),
    labels=EF.labels,
    baseline_title=EF.baseline_title,
    compute_baseline=lambda studies: (
        EF.compute_baseline(studies) | _compute_class_frequencies(studies, EF_RANGES)
    ),
    create_plots=EF.create_plots,
    compute_errors=EF.compute_errors,
    describe_prediction=EF.describe_prediction,
    summary_columns=EF.summary_columns,
    format_rows=EF_RANGES.format_rows,
)

_DICE = segmentation.create_image_metric("dice_lv", "Dice of the left ventricle's cavity")
SEGMENTATION = replace(
    segmentation.create_segmentation_task("the cavity's mask", CAVITY, _DICE),
    compute_baseline=lambda studies: segmentation.compute_mask_baseline(
        [study for study in studies if study.has_label("cavity")], CAVITY
    ),
)

_RECONSTRUCTION_ERROR = create_mean_metric(
    "reconstruction_error", "RMS error of the masked pixels, in gray levels", False, digits=2
)
_MASKED_REGIONS = {
    "patch_error": "masked patches of visible frames",
    "frame_error": "masked frames",
    "view_error": "masked views",
}
RECONSTRUCTION = Task(
    title="masked reconstruction",
    metrics=(
        _RECONSTRUCTION_ERROR,
        _RECONSTRUCTION_ERROR.create_variant("copy", "copying the nearest visible frame"),
        *(
            create_mean_metric(name, f"RMS error of {region}", False, digits=2)
            for name, region in _MASKED_REGIONS.items()
        ),
        create_mean_metric("frame_error", "RMS error of masked frames", False, 2).create_variant(
            "copy", "copying the nearest visible frame"
        ),
    ),
    labels=(),
    baseline_title="always predicts the mean image of the training studies",
    compute_baseline=lambda studies: {},  # the decoder holds the mean image
    create_plots=lambda rows: [],
    compute_errors=lambda rows: rows["reconstruction_error"],
    describe_prediction=lambda row: f"RMS error {row['reconstruction_error']:.1f} gray levels",
    summary_columns=("reconstruction_error",),
)


def create_task(targets: Sequence[str], classes: Classes) -> Task:
    """Create the task of `targets`. The first one ranks and describes the report's cases."""
    tasks = {"ef": EF_AND_RANGES, "segmentation": SEGMENTATION, "reconstruction": RECONSTRUCTION}
    if len(targets) > 1:
        tasks["ef"] = EF  # there are no prototypes
    if "category" in targets:
        tasks["category"] = create_classification_task(classes)
    return reduce(_combine_tasks, (tasks[target] for target in targets))


def _combine_tasks(first: Task, second: Task) -> Task:
    """Return a task with the metrics, baselines and plots of two that share no column."""
    return replace(
        first,
        title=f"{first.title}; {second.title}",
        metrics=first.metrics + second.metrics,
        labels=first.labels + second.labels,
        baseline_title=f"{first.baseline_title}, and {second.baseline_title}",
        compute_baseline=lambda studies: (
            first.compute_baseline(studies) | second.compute_baseline(studies)
        ),
        create_plots=lambda rows: first.create_plots(rows) + second.create_plots(rows),
        summary_columns=first.summary_columns + second.summary_columns,
        format_rows=lambda rows: second.format_rows(first.format_rows(rows)),
        aggregation=Aggregation(
            weighted_means={
                **first.aggregation.weighted_means,
                **second.aggregation.weighted_means,
            },
            logits={**first.aggregation.logits, **second.aggregation.logits},
        ),
    )
