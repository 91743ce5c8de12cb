"""The stage that pretrains a model's encoder by masked reconstruction, before its main fit."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from echo_lightning.console import print_rank_zero
from echo_lightning.data.batch import Batch, Sample, collate_samples
from echo_lightning.data.dataset import EvaluationDataset, TrainingDataset, list_pairings
from echo_lightning.data.display import mask_batch_for_display
from echo_lightning.data.module import EchoDataModule
from echo_lightning.papers.gemtrans.explain_reconstruction import plot_reconstruction
from echo_lightning.papers.gemtrans.network import GEMTransEncoder
from echo_lightning.papers.gemtrans.reconstruction import MaskedReconstruction, compute_errors
from echo_lightning.training.module import FitStage
from echo_lightning.training.optimisation import Optimisation

if TYPE_CHECKING:
    from echo_lightning.papers.gemtrans.module import GEMTrans

WEIGHT_DECAY = 0.05


class MaskedPretraining(LightningModule):
    """Train `encoder` in place on every training video of `data`, labeled or not.

    No validation study is read: the last epoch's weights are kept.
    """

    checkpoint_name = "pretraining"

    def __init__(
        self,
        encoder: GEMTransEncoder,
        objective: MaskedReconstruction,
        data: EchoDataModule,
        optimisation: Optimisation,
        batch_size: int | None,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.objective = objective
        self.data = data
        self.optimisation = optimisation
        self.batch_size = batch_size

    def train_dataloader(self) -> DataLoader[Sample]:
        data = self.data
        reader = data.reader.copy_with_options(replace(data.reader.inputs, balance_classes=False))
        views = reader.inputs.views
        studies = [  # with one video per view, so that an epoch has every video
            replace(study, recordings=tuple(filter(None, pairing)))
            for study in (*data.studies["train"], *data.unlabeled_studies)
            for pairing in list_pairings([study.get_recordings(view) for view in views], None)
        ]
        dataset = TrainingDataset(studies, reader, data.augment, torch.initial_seed() % 2**32)
        batch_size = self.batch_size or data.batch_size
        return data.create_train_dataloader(dataset, batch_size, self.trainer)

    def configure_optimizers(self) -> Any:
        return self.optimisation.create_optimizer_config(self.parameters(), self.trainer)

    def training_step(self, batch: Batch) -> Tensor:
        terms = self.objective.compute_losses(self.encoder, batch)
        self.log_dict(
            terms,
            on_step=False,
            on_epoch=True,
            batch_size=len(batch["study"]),
            sync_dist=True,
            logger=False,
        )
        return torch.stack(list(terms.values())).sum()

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        losses = self.trainer.callback_metrics
        summary = "  ".join(f"train/loss_{name} {loss:.3f}" for name, loss in losses.items())
        progress = f"{self.current_epoch + 1:>3}/{self.trainer.max_epochs}"
        print_rank_zero(f"Pretraining {progress}  {summary}")


def pretrain_encoder(model: "GEMTrans", data: EchoDataModule, fit_stage: FitStage) -> None:
    """Run the stage, and score its decoder on the validation studies before discarding it."""
    hparams = model.hparams
    objective = MaskedReconstruction(model.encoder, hparams)
    objective.fit_means(data)
    optimisation = replace(
        model.optimisation,
        optimizer="adamw",
        lr=hparams["pretrain_lr"],
        weight_decay=WEIGHT_DECAY,
        schedule="cosine",
    )
    batch_size = hparams["pretrain_batch_size"]
    stage = MaskedPretraining(model.encoder, objective, data, optimisation, batch_size)
    fit_stage(stage, hparams["pretrain_epochs"])
    model.zero_grad()  # the main fit must not accumulate onto the stage's last gradients
    if data.studies.get("val"):
        _score_reconstruction(model, stage.eval(), data)
    stage.train()


@torch.no_grad()
def _score_reconstruction(
    model: "GEMTrans", stage: MaskedPretraining, data: EchoDataModule
) -> None:
    """Add `pretraining.csv` and a figure to the results of `model`, and print the mean errors."""
    objective = stage.objective

    def score_batch(batch: Batch) -> pd.DataFrame:
        errors = compute_errors(objective.reconstruct_clips(stage.encoder, batch))
        return pd.DataFrame({"id": [study.id for study in batch["study"]], **errors})

    studies = data.studies["val"]
    clips = pd.concat(model.over_batches(score_batch, data, studies, "Scoring reconstruction"))
    table = clips.groupby("id").mean().dropna(axis=1, how="all")
    model.tables["pretraining.csv"] = table.reset_index()
    errors = table.mean().reindex(f"reconstruction_error{x}" for x in ("", "_baseline", "_copy"))
    summary = (
        "RMS error of the masked pixels on validation: {:.2f} gray levels; the mean image gives "
        "{:.2f}, and the nearest visible frame {:.2f}."
    ).format(*errors)
    print_rank_zero(summary)

    sample = EvaluationDataset(studies[:1], data.reader)[0]
    batch = mask_batch_for_display(model.move_batch_to_device(collate_samples([sample])))
    picture = plot_reconstruction(objective, stage.encoder, batch, model.inputs.views)
    model.stage_pictures = [replace(picture, caption=f"{picture.caption} {summary}")]
