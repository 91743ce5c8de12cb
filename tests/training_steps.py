"""Tiny variants of every paper's model, and a way to run one training epoch of each."""

from contextlib import suppress

import torch
from lightning.pytorch import Callback, Trainer

from echo_lightning import papers
from echo_lightning.papers.echognn.pretraining import PhasePretraining
from echo_lightning.workflows.config import parse_config

DEMOS = {paper: (paper, "demo", "") for paper in papers.list_models()}
# {case: (paper, experiment, flags)}. These are the other code paths of the GPU and CPU recipes.
VARIANTS = {
    "echoglad-paper": ("echoglad", "demo", "--model.loss paper --model.dropout 0.5"),
    "echognn-pretraining": ("echognn", "demo", "--model.marks phases --model.dropout 0.5"),
    "gemtrans-reconstruction": (
        "gemtrans",
        "pretrain-demo",
        "--model.target reconstruction --model.coarse_patch_size 16",
    ),
    "graphecv-fgsegnet": (
        "graphecv",
        "demo",
        "--model.segmenter fgsegnet --model.loss balanced --model.unlabelled_weight 0 "
        "--model.encoder_depth 4 --model.decoder_widths [64,32]",
    ),
    "mi-paper": (
        "mi",
        "demo",
        "--model.backbone null --model.widths [4,8] --model.loss cross-entropy "
        "--model.encoder_depth 4 --model.decoder_widths [64,32]",
    ),
}
CASES = DEMOS | VARIANTS


class EpochFinishedError(Exception):
    """Ends a fit before its post-fit stages."""


class StopAfterEpoch(Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        raise EpochFinishedError


def build_modules(get_demo_args, paper, experiment, flags):
    """Return a seeded model and its DataModule, whose epoch has a full and a smaller batch."""
    torch.manual_seed(0)
    arguments = [*get_demo_args(paper, experiment), *flags.split()]
    config = parse_config("fit", ["--config", *arguments])
    model = config.build_section("model")
    data = config.build_section("data")
    data.setup("fit", model)
    model.apply_data_settings(data)
    data.batch_size = len(data.train_dataloader().dataset) // 2 + 1
    return model, data


def run_epoch(case, model, data, callback, accelerator="cpu"):
    """Train `model` for one epoch, or its pretraining stage if `case` names that."""
    trainer = Trainer(
        accelerator=accelerator,
        devices=1,
        max_epochs=1,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[callback, StopAfterEpoch()],
    )
    with suppress(EpochFinishedError):
        if case.endswith("-pretraining"):
            marks = model.hparams["marks"]
            trainer.fit(PhasePretraining(model.encoders, data, model.optimisation, 3, marks))
        else:
            trainer.fit(model, datamodule=data)
