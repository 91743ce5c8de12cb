"""The post-fit estimator of GEMTrans: prototypes trained on the frozen encoder's tokens."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader

from echo_lightning.console import print_rank_zero
from echo_lightning.data.batch import Batch, Sample
from echo_lightning.data.dataset import TrainingDataset
from echo_lightning.data.module import EchoDataModule
from echo_lightning.evaluation.classification import Classes
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.papers.gemtrans import metrics
from echo_lightning.papers.gemtrans.exemplars import Exemplar, create_exemplar_table, find_exemplars
from echo_lightning.papers.gemtrans.explain_prototypes import plot_nearest_prototypes
from echo_lightning.papers.gemtrans.prototypes import (
    PrototypeOutput,
    Prototypes,
    SelectedTokens,
    compute_concentration_losses,
)
from echo_lightning.training.estimator import PostFitEstimator
from echo_lightning.training.module import FitStage
from echo_lightning.training.steps import iter_batches

if TYPE_CHECKING:
    from echo_lightning.papers.gemtrans.module import GEMTrans

CONCENTRATION_START_EPOCH = 6  # zero-based
PROJECTION_WEIGHT_DECAY = 1e-3


class PrototypeEstimator(PostFitEstimator):
    """The prototypes of a model, and the training frame most similar to each.

    Attributes:
        levels: The prototypes by level, `patches` or `frames`. Empty until fitted.
        exemplars: The exemplars by level. They contain training images, so they are never saved.
    """

    def __init__(self) -> None:
        self.levels: dict[str, Prototypes] = {}
        self.exemplars: dict[str, list[Exemplar]] = {}

    def fit(self, model: "GEMTrans", data: EchoDataModule, fit_stage: FitStage) -> None:
        """Train for `prototype_epochs`, if positive, and add `prototypes.csv` to `model.tables`."""
        hparams = model.hparams
        if not hparams["prototype_epochs"]:
            return
        class_names = model.classes.names
        widths = {"patches": model.encoder.spatial.width, "frames": hparams["temporal_width"]}
        levels = {
            level: Prototypes(level, width, len(class_names)) for level, width in widths.items()
        }
        stage = PrototypeStage(
            levels, model.extract_tokens, model.classes, data, hparams["prototype_lr"]
        )
        fit_stage(stage, hparams["prototype_epochs"])
        self.levels = levels
        self.exemplars = find_exemplars(
            partial(self._match_prototypes, model),
            partial(metrics.get_class_targets, classes=model.classes),
            iter_batches(model, data, data.studies["train"], "Finding exemplars"),
        )
        model.tables["prototypes.csv"] = create_exemplar_table(self.exemplars, class_names)

    def reset(self) -> None:
        self.levels = {}
        self.exemplars = {}

    def state_dict(self) -> dict[str, Any]:
        return {level: dict(module.state_dict()) for level, module in self.levels.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.levels = {
            level: Prototypes.from_state_dict(level, weights) for level, weights in state.items()
        }

    def predict_scores(self, model: "GEMTrans", batch: Batch) -> dict[str, Tensor]:
        """Return each level's class probabilities (B,), keyed `<score column>_<level>`."""
        names = model.classes.score_columns
        columns = {}
        for level, output in self._match_prototypes(model, batch).items():
            probabilities = output.logits.softmax(1).T[-len(names) :]
            for name, probability in zip(names, probabilities, strict=True):
                columns[f"{name}_{level}"] = probability
        return columns

    def create_pictures(self, model: "GEMTrans", batch: Batch) -> list[Picture]:
        """Plot the nearest prototypes of the single sample in `batch`, at each level."""
        names = model.classes.names
        return [
            plot_nearest_prototypes(level, batch, output, self.exemplars.get(level), names)
            for level, output in self._match_prototypes(model, batch).items()
        ]

    def _match_prototypes(self, model: "GEMTrans", batch: Batch) -> dict[str, PrototypeOutput]:
        if not self.levels:
            return {}
        tokens = model.extract_tokens(batch)
        device = batch["valid"].device
        return {level: module.to(device)(tokens[level]) for level, module in self.levels.items()}


class PrototypeStage(LightningModule):
    """Train the prototypes. The encoder is not a submodule, so its weights cannot change."""

    checkpoint_name = "fitting"

    def __init__(
        self,
        levels: dict[str, Prototypes],
        extract_tokens: Callable[[Batch], dict[str, SelectedTokens]],
        classes: Classes,
        data: EchoDataModule,
        lr: float,
    ) -> None:
        super().__init__()
        self.levels = nn.ModuleDict(levels)
        self.extract_tokens = extract_tokens
        self.classes = classes
        self.data = data
        self.lr = lr

    def train_dataloader(self) -> DataLoader[Sample]:
        data = self.data
        seed = torch.initial_seed() % 2**32
        dataset = TrainingDataset(data.studies["train"], data.reader, data.augment, seed)
        return data.create_train_dataloader(dataset, data.batch_size, self.trainer)

    def configure_optimizers(self) -> Any:
        groups = [
            {
                "params": [parameter],
                "weight_decay": PROJECTION_WEIGHT_DECAY if "project" in name else 0.0,
            }
            for name, parameter in self.named_parameters()
        ]
        return torch.optim.Adam(groups, self.lr)

    def training_step(self, batch: Batch) -> Tensor:
        labels = metrics.get_class_targets(batch, self.classes).long()
        tokens = self.extract_tokens(batch)
        outputs = {level: module(tokens[level]) for level, module in self.levels.items()}
        terms = [functional.cross_entropy(output.logits, labels) for output in outputs.values()]
        if self.current_epoch >= CONCENTRATION_START_EPOCH:
            terms += compute_concentration_losses(outputs["patches"], labels)
        loss = torch.stack(terms).sum()
        self.log(
            "loss",
            loss,
            on_step=False,
            on_epoch=True,
            batch_size=len(labels),
            sync_dist=True,
            logger=False,
        )
        return loss

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        epoch = self.current_epoch + 1
        loss = self.trainer.callback_metrics["loss"]
        print_rank_zero(f"Prototypes {epoch:>3}/{self.trainer.max_epochs}  train/loss {loss:.4g}")
