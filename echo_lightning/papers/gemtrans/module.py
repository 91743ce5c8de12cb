"""The GEMTrans LightningModule: hyperparameters, losses and predictions."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.data.batch import Batch
from echo_lightning.data.display import get_model_frames
from echo_lightning.data.module import EchoDataModule
from echo_lightning.errors import require
from echo_lightning.evaluation import categories
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.nn.backbones import load_pretrained_vit
from echo_lightning.papers.gemtrans import (
    construction,
    explain,
    export,
    hyperparameters,
    losses,
    metrics,
    prototypes,
    segmentation,
    transfer,
)
from echo_lightning.papers.gemtrans.estimator import PrototypeEstimator
from echo_lightning.papers.gemtrans.network import BLACK_THRESHOLD, EncoderOutput
from echo_lightning.papers.gemtrans.pretraining import pretrain_encoder
from echo_lightning.papers.gemtrans.prototypes import SelectedTokens
from echo_lightning.papers.gemtrans.reconstruction import MaskedReconstruction, compute_errors
from echo_lightning.training.estimator import EstimatorModule
from echo_lightning.training.export_spec import ExportSpec
from echo_lightning.training.module import FitStage
from echo_lightning.training.optimisation import Optimisation, Optimizer, Schedule

Target = Literal["ef", "category", "segmentation", "reconstruction"]


class GEMTrans(EstimatorModule):
    """Predict EF, or a grade such as stenosis, from one or more views. Defaults follow the paper.

    Args:
        target: A study's `ef`, its `category`, the cavity's `segmentation`, or a list of these,
            whose first is monitored. `reconstruction` only pretrains, and needs no label.
        classes: The categories, the healthy one first; by default those of the training studies.
        views: The views of a study, in order. Missing views are masked.
        size: Height and width of the resized frames, in pixels.
        frames: Frames in a clip.
        stride: The step between a clip's frames.
        sampling: `clips`, `whole` (spread over the video) or `phases` (the labelled ED and ES).
        max_clips: Maximum number of clips per video that evaluation averages.
        pairings: Maximum number of combinations of the views' videos that a category averages.
        mean: Subtracted from gray levels in 0-1.
        std: Divides the gray levels after `mean` is subtracted.
        backbone: The spatial transformer: a plain ViT from timm, with its weights' tag.
        pretrained: Download the backbone's weights.
        weights: A file of the backbone's weights, loaded instead of downloading them.
        patch_size: In pixels; by default the backbone's.
        spatial_depth: Keep only the backbone's first blocks.
        spatial_width: Replaces the backbone's width; not with pretrained weights.
        spatial_heads: Replaces the backbone's number of heads; not with pretrained weights.
        temporal_width: Width of the transformer over frames.
        temporal_depth: Number of blocks in that transformer.
        temporal_mlp_width: Hidden width of its MLPs.
        video_width: Width of the transformer over views. The head halves it twice.
        video_depth: Number of blocks in that transformer.
        video_mlp_width: Hidden width of its MLPs.
        heads: Attention heads in those two transformers.
        dropout: Dropout rate in all three transformers and the head.
        centre_frames: Not in the paper: subtract a clip's mean from its frames' embeddings.
        normalise_frames: Not in the paper: standardize those embeddings over the batch.
        recompute: Save memory by running the spatial blocks again in the backward pass.
        sector_only: Not in the paper: save time by skipping patches that are always black.
        ef_loss: Squared or absolute error, on EF in 0-1.
        spatial_weight: Weight of the penalty on attention outside the ventricle.
        temporal_weight: Weight of the reward for attention on the ED and ES frames.
        class_weight: Weight of a second head's cross-entropy over four EF ranges.
        mask_weight: Not in the paper: weight of a per-patch cavity segmentation loss.
        area_weight: Not in the paper: weight of a per-frame cavity area regression loss.
        prototype_epochs: Epochs of fitting prototypes to the finished model; 0 for none.
        prototype_lr: Learning rate of the prototypes.
        prototype_patches: Fraction of each frame's most attended patches that prototypes match.
        optimizer: `adam` adds weight decay to the gradient; `adamw` decouples it.
        lr: The learning rate.
        weight_decay: See `optimizer`.
        schedule: Halve the rate on a `plateau` of `monitor`, or warm up and follow a `cosine`.
        patience: Number of validations without a 1% improvement that counts as a plateau.
        monitor: The validation metric that selects the best checkpoint; by default one of `target`.
        coarse_patch_size: Not in the paper: add patches of this size in pixels, as a second scale.
        sincos_positions: Not in the paper: start a random ViT with sine-cosine patch positions.
        target_weights: The weight of each target's loss. By default 1, or 0.3 beside that of EF.
        partial_labels: Accept studies without labels, as pretraining and several targets always do.
        pretrain_epochs: Epochs of masked pretraining on all training videos; 0 for none.
        pretrain_lr: Peak learning rate of that stage, which uses AdamW and a cosine schedule.
        pretrain_batch_size: Studies per batch in that stage; by default as in the main fit.
        patch_masking: Fraction of the patches that pretraining masks, in every frame of a clip.
        frame_masking: Fraction of a clip's frames that it masks.
        view_masking: Probability that it masks one view of a study that has several.
        cell_size: It reconstructs means over cells of this size in pixels; 1 for raw pixels.
        activity_weight: Weight of its loss on how much each masked patch varies over time.
        decoder_width: Width of its decoder.
    """

    estimator: PrototypeEstimator
    # `construction.create_heads` decides which of these exist.
    head: nn.Sequential
    category_head: nn.Sequential
    class_head: nn.Sequential
    mask_head: nn.Sequential
    area_head: nn.Linear
    reconstruction: MaskedReconstruction

    paper = "gemtrans"
    trained_settings = (
        "target",
        "classes",
        "sector_only",
        "frames",
        "normalise_frames",
        "coarse_patch_size",
    )
    fitted_settings = ("prototype_epochs", "prototype_lr", "prototype_patches")

    def __init__(
        self,
        target: Target | tuple[Target, ...] = "ef",
        classes: tuple[str, ...] | None = None,
        views: tuple[str, ...] = ("A4C",),
        size: int = 224,
        frames: int = 32,
        stride: int = 2,
        sampling: Literal["clips", "whole", "phases"] = "clips",
        max_clips: int = 16,
        pairings: int = 6,
        mean: float = 0.12922,
        std: float = 0.19023,
        backbone: str = "vit_base_patch16_224.augreg_in21k",
        pretrained: bool = True,
        weights: str | None = None,
        patch_size: int | None = None,
        spatial_depth: int | None = None,
        spatial_width: int | None = None,
        spatial_heads: int | None = None,
        temporal_width: int = 600,
        temporal_depth: int = 2,
        temporal_mlp_width: int = 128,
        video_width: int = 200,
        video_depth: int = 2,
        video_mlp_width: int = 256,
        heads: int = 4,
        dropout: float = 0.2,
        centre_frames: bool = False,
        normalise_frames: bool = False,
        recompute: bool = False,
        sector_only: bool = False,
        ef_loss: Literal["mse", "mae"] = "mse",
        spatial_weight: float = 0.1,
        temporal_weight: float = 0.01,
        class_weight: float = 0.0,
        mask_weight: float = 0.0,
        area_weight: float = 0.0,
        prototype_epochs: int = 0,
        prototype_lr: float = 2e-3,
        prototype_patches: float = prototypes.DEFAULT_PATCH_FRACTION,
        optimizer: Optimizer = "adam",
        lr: float = 1e-5,
        weight_decay: float = 1e-6,
        schedule: Schedule = "plateau",
        patience: int = 10,
        monitor: str | None = None,
        coarse_patch_size: int | None = None,
        sincos_positions: bool = False,
        target_weights: tuple[float, ...] | None = None,
        partial_labels: bool = False,
        pretrain_epochs: int = 0,
        pretrain_lr: float = 1.5e-4,
        pretrain_batch_size: int | None = None,
        patch_masking: float = 0.75,
        frame_masking: float = 0.25,
        view_masking: float = 0.25,
        cell_size: int = 4,
        activity_weight: float = 4.0,
        decoder_width: int = 256,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        hyperparameters.validate_hyperparameters(self)
        self.targets = hyperparameters.list_targets(self.hparams)
        self.target_weights = hyperparameters.get_target_weights(self.hparams)
        self.inputs = hyperparameters.create_inputs(self.hparams)
        self.classes = metrics.EF_RANGES
        if "category" in self.targets:
            # Two placeholder names, until `settings_from` infers the classes from the data.
            self.classes = categories.create_classes(("", "?") if classes is None else classes)
            self.categories = self.classes
        self.task = metrics.create_task(self.targets, self.classes)
        monitor = monitor or hyperparameters.DEFAULT_MONITORS[self.targets[0]]
        self.optimisation = Optimisation(
            optimizer, lr, weight_decay, schedule, patience, self.task.monitor(monitor)
        )
        self.encoder = construction.create_encoder(self.hparams)
        heads_by_name = construction.create_heads(self.encoder, self.hparams, self.classes)
        for name, module in heads_by_name.items():
            self.add_module(name, module)
        self.estimator = PrototypeEstimator()

    def settings_from(self, data: EchoDataModule) -> dict[str, Any]:
        if not self.categories or self.hparams["classes"]:
            return {}
        studies = [study for study in data.studies["train"] if study.category]
        return {"classes": categories.infer_class_names(studies)}

    def adapt_state_dict(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Load a checkpoint's encoder, and the heads that this model shares with it."""
        weights = super().adapt_state_dict(checkpoint)
        source_hparams = checkpoint.get("hyper_parameters")
        return transfer.adapt_weights(weights, source_hparams, self.state_dict(), self.hparams)

    def prepare_fit(self, data: EchoDataModule) -> None:
        require(not self.categories or self.hparams["classes"], "--model.classes is missing")
        require(
            "segmentation" not in self.targets
            or any(map(segmentation.has_traced_phase, data.studies["train"])),
            "--model.target segmentation trains on the masks of ED and ES frames, but no training "
            "study has one; label those frames",
        )
        super().prepare_fit(data)
        if "reconstruction" in self.targets and not self.reconstruction.mean_images.any():
            self.reconstruction.fit_means(data)

    def initialize_weights(self) -> None:
        hparams = self.hparams
        if hparams["pretrained"] or hparams["weights"]:
            load_pretrained_vit(self.encoder.spatial.vit, hparams["backbone"], hparams["weights"])
        if "ef" in self.targets:
            # The bias precedes the sigmoid, so starting at the training mean takes its logit.
            mean_logit = torch.tensor(self.metadata.baseline["ef"] / 100).logit(eps=0.01)
            nn.init.constant_(self.head[-1].get_parameter("bias"), mean_logit.item())

    def before_fit(self, data: EchoDataModule, fit_stage: FitStage) -> bool:
        if self.hparams["pretrain_epochs"]:
            pretrain_encoder(self, data, fit_stage)
        return bool(self.hparams["pretrain_epochs"])

    def forward(
        self, frames: Tensor, valid: Tensor, rollout: bool = False
    ) -> tuple[Tensor, EncoderOutput]:
        """Predict EF or class logits for B studies of K views and T frames.

        Args:
            frames: uint8 clips (B, K, T, S, S).
            valid: (B, K, T), False for padded frames and missing views.
            rollout: Return attention rollout instead of the last block's attention.

        Returns:
            EF in 0-1 (B,) if it is a target, or else logits (B, classes), or else the study
            embedding; and the encoder's output.
        """
        patch_mask = self.find_sector_patches(frames)
        output = self.encoder(self.standardize_frames(frames), valid, rollout, patch_mask)
        if not hasattr(self, "head"):
            return output.study_embedding, output
        with torch.autocast(self.device.type, enabled=False):  # bfloat16 would round EF to 0.4
            prediction = self.head(output.study_embedding.to(self.dtype))
        return prediction[:, 0].sigmoid() if "ef" in self.targets else prediction, output

    def compute_category_logits(self, prediction: Tensor, output: EncoderOutput) -> Tensor:
        """Return the logits (B, classes) of the `category` target, from the result of `forward`."""
        if "ef" in self.targets:
            return self.category_head(output.study_embedding).float()
        return prediction

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        if "reconstruction" in self.targets:
            return self.reconstruction.compute_losses(self.encoder, batch)
        return losses.compute_supervised_losses(self, batch)

    def predict(self, batch: Batch) -> dict[str, Any]:
        if "reconstruction" in self.targets:
            return compute_errors(self.reconstruction.reconstruct_clips(self.encoder, batch))
        prediction, output = self(batch["frames"], batch["valid"])
        columns: dict[str, Any] = {"ef": 100 * prediction} if "ef" in self.targets else {}
        if self.categories:
            names = self.classes.score_columns
            logits = self.compute_category_logits(prediction, output)
            # Two classes have one score column, whose logit is the difference of the two outputs.
            logits = logits if len(names) > 1 else logits.diff()
            columns |= {f"logit_{name}": logit for name, logit in zip(names, logits.T, strict=True)}
        if self.categories or self.estimator.levels:
            labels = metrics.get_class_targets(batch, self.classes)
            columns[self.classes.target_column] = labels.tolist()
        if "segmentation" in self.targets:
            columns |= segmentation.predict_mask_columns(self, batch)
        return columns | self.estimator.predict_scores(self, batch)

    def explain(self, batch: Batch) -> list[Picture]:
        return explain.create_pictures(self, batch) + self.estimator.create_pictures(self, batch)

    def get_export_spec(self) -> ExportSpec:
        return export.create_export_spec(self)

    def describe_protocol(self) -> str:
        if not self.inputs.max_pairings:
            return super().describe_protocol()
        return (
            f"The model sees {self.inputs.describe_protocol()}. "
            "Logits are averaged over clips, then over "
            f"up to {self.inputs.max_pairings} pairings of the views' videos."
        )

    def standardize_frames(self, frames: Tensor) -> Tensor:
        """Convert uint8 `frames` to the encoder's input."""
        return (frames.to(self.dtype) / 255 - self.hparams["mean"]) / self.hparams["std"]

    def find_sector_patches(self, frames: Tensor) -> Tensor | None:
        """With `sector_only`, return (B, K, patches): whether each is not black in `frames`."""
        if not self.hparams["sector_only"]:
            return None
        brightest = frames.amax(2).float()
        intensities = [
            functional.adaptive_avg_pool2d(brightest, grid_size).flatten(2)
            for grid_size in self.encoder.spatial.grid_sizes
        ]
        patch_mask = torch.cat(intensities, 2) > BLACK_THRESHOLD
        patch_mask[..., 0] |= ~patch_mask.any(2)  # an all-black clip keeps its first patch
        return patch_mask

    def extract_tokens(self, batch: Batch) -> dict[str, SelectedTokens]:
        """Return the tokens that prototypes are compared with, by level, without gradients."""
        encoder = self.encoder.to(batch["valid"].device)
        frames = self.standardize_frames(get_model_frames(batch))
        return prototypes.select_tokens(
            encoder, frames, batch["valid"], self.hparams["prototype_patches"]
        )
