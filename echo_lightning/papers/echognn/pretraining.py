"""The pretraining stage, in which both encoders learn to classify the frames near ED and ES."""

from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader

from echo_lightning.console import print_rank_zero
from echo_lightning.data.batch import Batch, Sample
from echo_lightning.data.dataset import EvaluationDataset, TrainingDataset
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import Recording, Study
from echo_lightning.nn.transfer import copy_to_device
from echo_lightning.papers.echognn.network import FrameGraph, GraphEncoder
from echo_lightning.training.optimisation import Optimisation

PositiveFrames = Literal["phases", "systole"]

# Distances from the labeled ED or ES, in frames of the video.
POSITIVE_RADIUS = 2
SUPERVISED_RADIUS = 10  # more distant frames may belong to an unlabeled heartbeat
MIN_SYSTOLE_FRAMES = 11
MAX_CHANNEL_DROPOUT = 0.05
LR_MILESTONES = (30, 70, 150, 200)  # epochs


def select_pretraining_studies(studies: list[Study]) -> list[Study]:
    """Keep the recordings whose ES is at least `MIN_SYSTOLE_FRAMES` after ED, and their studies."""
    selected = []
    for study in studies:
        recordings = tuple(filter(_has_labeled_systole, study.recordings))
        if recordings:
            selected.append(replace(study, recordings=recordings))
    return selected


def compute_phase_loss(graph: FrameGraph, batch: Batch, positive_frames: PositiveFrames) -> Tensor:
    """Compute the binary cross-entropy of the node weights plus that of the edge weights.

    Only positive frames and those within `SUPERVISED_RADIUS` of a label are supervised. An edge is
    positive if either of its frames is, and likewise supervised.

    Args:
        graph: The graphs of `batch`.
        batch: Supplies `recordings` and `index`. Recordings without a labeled systole are ignored.
        positive_frames: `phases` for those within `POSITIVE_RADIUS` of ED or ES; `systole` for
            those from ED to ES.
    """
    labels = [
        (recording.ed, recording.es)
        if recording and _has_labeled_systole(recording)
        else (torch.nan, torch.nan)
        for recording in batch["recordings"].ravel()
    ]
    frame_indices = batch["index"].reshape(len(labels), -1)  # (N·K, T)
    phase_frames = copy_to_device(labels, frame_indices.device, graph.node_logits.dtype)
    offsets = frame_indices[:, :, None] - phase_frames[:, None]
    distances = offsets.abs().amin(2)
    if positive_frames == "systole":
        from_ed, from_es = offsets.unbind(2)
        is_positive = (from_ed >= 0) & (from_es <= 0)
    else:
        is_positive = distances <= POSITIVE_RADIUS
    is_supervised = (is_positive | (distances <= SUPERVISED_RADIUS)) & (frame_indices >= 0)
    is_positive = (is_positive & is_supervised).view_as(graph.node_logits)
    is_supervised = is_supervised.view_as(graph.node_logits)

    def select_incident_edges(node_mask: Tensor) -> Tensor:
        return (node_mask[:, :, None] | node_mask[:, None]) & graph.edge_logits.isfinite()

    node_loss = _compute_masked_cross_entropy(graph.node_logits, is_positive, is_supervised)
    edge_loss = _compute_masked_cross_entropy(
        graph.edge_logits, select_incident_edges(is_positive), select_incident_edges(is_supervised)
    )
    return node_loss + edge_loss


class PhasePretraining(LightningModule):
    """Trains `encoders` in place, and restores the weights with the lowest validation loss.

    Args:
        encoders: The model's encoders. Their channel dropout is capped during this stage.
        data: The prepared studies. Every clip drawn from them contains ED or ES.
        optimisation: The optimizer settings; the milestones are replaced by `LR_MILESTONES`.
        batch_size: The number of clips in a batch.
        positive_frames: See `compute_phase_loss`.
    """

    checkpoint_name = "pretraining"

    def __init__(
        self,
        encoders: GraphEncoder,
        data: EchoDataModule,
        optimisation: Optimisation,
        batch_size: int,
        positive_frames: PositiveFrames,
    ) -> None:
        super().__init__()
        self.encoders = encoders
        self.data = data
        self.batch_size = batch_size
        self.positive_frames = positive_frames
        self.optimisation = replace(optimisation, milestones=LR_MILESTONES)
        self.reader = data.reader.copy_with_options(
            replace(data.reader.inputs, clip_contains_phase=True, clips_per_view=1)
        )
        self._original_dropout = {
            layer: layer.p for layer in encoders.modules() if isinstance(layer, torch.nn.Dropout3d)
        }
        self._best_loss = torch.inf
        self._best_state_dict = deepcopy(encoders.state_dict())

    def train_dataloader(self) -> DataLoader[Sample]:
        studies = select_pretraining_studies(self.data.studies["train"])
        augmentation = replace(self.data.augment, zoom=0)
        dataset = TrainingDataset(studies, self.reader, augmentation, torch.initial_seed() % 2**32)
        return self.data.create_train_dataloader(dataset, self.batch_size, self.trainer)

    def val_dataloader(self) -> DataLoader[Sample]:
        studies = select_pretraining_studies(self.data.studies["val"])
        return self.data.create_dataloader(EvaluationDataset(studies, self.reader), self.batch_size)

    def configure_optimizers(self) -> Any:
        return self.optimisation.create_optimizer_config(self.parameters(), self.trainer)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        for layer, probability in self._original_dropout.items():
            layer.p = min(probability, MAX_CHANNEL_DROPOUT)

    def training_step(self, batch: Batch) -> Tensor:
        graph = self.encoders(batch["frames"], batch["valid"])
        return compute_phase_loss(graph, batch, self.positive_frames)

    def validation_step(self, batch: Batch) -> None:
        loss = self.training_step(batch)
        self.log("loss", loss, batch_size=len(batch["study"]), sync_dist=True, logger=False)

    def on_validation_end(self) -> None:
        super().on_validation_end()
        loss = float(self.trainer.callback_metrics["loss"])
        if loss < self._best_loss:
            self._best_loss = loss
            self._best_state_dict = deepcopy(self.encoders.state_dict())
        progress = f"{self.current_epoch + 1:>3}/{self.trainer.max_epochs}"
        print_rank_zero(f"Pretraining {progress}  val/loss {loss:.4g}")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["best"] = (self._best_loss, self._best_state_dict)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._best_loss, self._best_state_dict = checkpoint["best"]

    def on_fit_end(self) -> None:
        super().on_fit_end()
        if self._best_loss < torch.inf:
            self.encoders.load_state_dict(self._best_state_dict)
        for layer, probability in self._original_dropout.items():
            layer.p = probability


def _has_labeled_systole(recording: Recording) -> bool:
    if recording.ed is None or recording.es is None:
        return False
    return recording.es - recording.ed >= MIN_SYSTOLE_FRAMES


def _compute_masked_cross_entropy(logits: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """Return the mean binary cross-entropy over `mask`, or 0 if it selects nothing."""
    finite_logits = logits.where(mask, 0)  # the edge logits are −∞ on the diagonal
    loss_sum = functional.binary_cross_entropy_with_logits(
        finite_logits, targets.to(logits), mask.to(logits), reduction="sum"
    )
    return loss_sum / mask.sum().clamp(min=1)
