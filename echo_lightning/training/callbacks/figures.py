"""The opt-in callback that logs a model's example figures to W&B and TensorBoard."""

import base64
import io
import re
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from PIL import Image

from echo_lightning.data.batch import Sample, collate_samples
from echo_lightning.data.dataset import EvaluationDataset
from echo_lightning.data.display import mask_batch_for_display
from echo_lightning.data.study import Split
from echo_lightning.errors import require
from echo_lightning.evaluation.pictures import Picture

if TYPE_CHECKING:
    from echo_lightning.training.module import EchoModule

IMAGE_LOGGERS = (WandbLogger, TensorBoardLogger)
SPLIT_BY_STAGE: dict[str, Split] = {"fit": "val", "validate": "val", "test": "test"}


class FigureLogger(Callback):
    """Log the figures of `explain` when `fit`, `validate` or `test` ends. They contain images.

    The keys are `<split>/example_<number>/<title>`, with no study id. After `fit`, the figures
    show validation studies, with the final weights and the fitted estimator.

    Args:
        example_count: The number of studies, which are evenly spaced over the split.
    """

    def __init__(self, example_count: int = 3) -> None:
        require(example_count >= 1, f"example_count must be at least 1, got {example_count}")
        self.example_count = example_count

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        require(
            trainer.fast_dev_run  # type: ignore[attr-defined]  # it disables all loggers
            or any(isinstance(logger, IMAGE_LOGGERS) for logger in trainer.loggers),
            "FigureLogger requires a WandbLogger or a TensorBoardLogger",
        )

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        # Unlike `on_fit_end`, this hook follows the post-fit stages in any order of callbacks.
        split = SPLIT_BY_STAGE.get(stage)
        if not (split and trainer.is_global_zero and pl_module.data.studies.get(split)):
            return
        dataset = pl_module.data.create_evaluation_dataset(split)
        sample_indices = list(index_first_samples(dataset).values())
        example_count = min(self.example_count, len(sample_indices))
        for number in range(example_count):
            sample = dataset[sample_indices[number * len(sample_indices) // example_count]]
            for picture in explain_sample(pl_module, sample):
                title = re.sub(r"\W+", "_", picture.title).strip("_").lower()
                _log_picture(trainer, f"{split}/example_{number}/{title}", picture)


def index_first_samples(dataset: EvaluationDataset) -> dict[str, int]:
    """Return the index in `dataset` of each study's first clip, by study id."""
    indices: dict[str, int] = {}
    for index, (study, *_) in enumerate(dataset.items):
        indices.setdefault(study.id, index)
    return indices


@torch.no_grad()
def explain_sample(model: "EchoModule", sample: Sample) -> list[Picture]:
    """Return the model's figures for `sample`, masked to the sector. Its modes are restored."""
    training_modes = {module: module.training for module in model.modules()}
    batch = model.move_batch_to_device(collate_samples([sample]))
    try:
        return model.eval().explain(mask_batch_for_display(batch))
    finally:
        for module, is_training in training_modes.items():
            module.training = is_training


def _log_picture(trainer: Trainer, key: str, picture: Picture) -> None:
    """Log `picture` to each logger that takes images. An animation is logged as its first frame."""
    content = base64.b64decode(picture.to_data_uri().partition(",")[2])
    image = Image.open(io.BytesIO(content)).convert("RGB")
    step = trainer.global_step
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.log_image(key, [image], step, caption=[picture.caption])
        elif isinstance(logger, TensorBoardLogger):
            logger.experiment.add_image(key, np.asarray(image), step, dataformats="HWC")
