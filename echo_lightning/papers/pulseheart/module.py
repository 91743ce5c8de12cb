"""The PulseHeart LightningModule."""

from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.data.batch import Batch
from echo_lightning.data.display import get_model_frames
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.selection import DataRequirements
from echo_lightning.data.study import Study
from echo_lightning.errors import require
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.nn.auxiliary_losses import CavityAuxiliaryLoss
from echo_lightning.nn.cpu_layers import SingleSampleBatchNorm
from echo_lightning.nn.grad_cam import compute_grad_cam
from echo_lightning.nn.transfer import copy_to_device
from echo_lightning.papers.pulseheart import explain, metrics, resampling
from echo_lightning.papers.pulseheart.feature_cache import FeatureCache
from echo_lightning.papers.pulseheart.hyperparameters import validate_hyperparameters
from echo_lightning.papers.pulseheart.movinet import KINETICS_CLASS_COUNT
from echo_lightning.papers.pulseheart.network import MOVINET_VARIANTS, FrameBackbone, VideoBackbone
from echo_lightning.training.export_spec import ExportSpec
from echo_lightning.training.module import EchoModule
from echo_lightning.training.optimisation import Optimisation, Optimizer, Schedule

# These standardize the target of the auxiliary EF regression, in percent.
EF_MEAN = 50
EF_STD = 12


class PulseHeart(EchoModule):
    """Classify a study's EF from video, without segmentation. The defaults are the paper's.

    Args:
        target: `reduced` (EF below 40) or `not-preserved` (below 50) against the rest, or
            `three-way`.
        views: The input views. Their features are averaged.
        size: The height and width of the resized frames, in pixels.
        frames: The number of frames that each video is resampled to.
        sampling: `whole` spaces the frames evenly; `phases` selects the labeled ED and ES frames.
        backbone: `movinet-a0`, `movinet-a1`, or a timm image model with the tag of its weights.
        encoder_depth: The number of scales of a convolutional timm model to use; by default all.
        pretrained: Download the backbone's weights.
        weights: A file of backbone weights, which replaces the download.
        normalise: Standardize a MoViNet's input as the authors did; otherwise keep it in [0, 1].
        head: `modified` replaces a MoViNet's last layer; `extended` appends a layer to it.
        frozen: Train only the head.
        train_batch_norm: Keep a frozen backbone's BatchNorm in training mode, as the authors did.
        cache: Cache a frozen backbone's features on disk. Augmentation disables the cache.
        dropout: The dropout probability of the features before the head.
        balance: `undersample` the training studies to equal class sizes, `weigh` the loss by
            inverse class frequency, or `none`.
        ef_weight: The weight of an auxiliary EF regression loss. Not in the paper.
        mask_weight: The weight of an auxiliary cavity segmentation loss. Not in the paper.
        area_weight: The weight of an auxiliary cavity area loss. Not in the paper.
        optimizer: `adam` adds weight decay to the gradient; `adamw` decouples it.
        lr: The learning rate.
        weight_decay: The weight decay coefficient.
        schedule: `constant`; `plateau`, which halves the learning rate when `monitor` stops
            improving; or `cosine`, with a warmup.
        patience: The number of validations without a 1% improvement that define a plateau.
        monitor: The validation metric that selects the best checkpoint.
    """

    paper = "pulseheart"
    trained_settings = ("target", "sampling", "normalise")

    def __init__(
        self,
        target: metrics.Target = "reduced",
        views: tuple[str, ...] = ("A4C",),
        size: int = 172,
        frames: int = 50,
        sampling: Literal["whole", "phases"] = "whole",
        backbone: str = "movinet-a0",
        encoder_depth: int | None = None,
        pretrained: bool = True,
        weights: str | None = None,
        normalise: bool = True,
        head: Literal["modified", "extended"] = "modified",
        frozen: bool = True,
        train_batch_norm: bool = False,
        cache: bool = True,
        dropout: float = 0.2,
        balance: Literal["undersample", "weigh", "none"] = "undersample",
        ef_weight: float = 0.0,
        mask_weight: float = 0.0,
        area_weight: float = 0.0,
        optimizer: Optimizer = "adam",
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        schedule: Schedule = "constant",
        patience: int = 10,
        monitor: Literal[
            "balanced_log_loss", "roc_auc", "accuracy", "balanced_accuracy"
        ] = "balanced_log_loss",
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        validate_hyperparameters(self.hparams)
        self.target = target
        self.classes = metrics.get_classes(target)
        self.class_count = len(self.classes.names)
        self.task = metrics.create_task(target)
        self.inputs = Inputs(views, size, frames, sampling=sampling, labels=("ef",))
        self.optimisation = Optimisation(
            optimizer, lr, weight_decay, schedule, patience, self.task.monitor(monitor)
        )

        is_movinet = backbone in MOVINET_VARIANTS
        self.backbone: Any
        if is_movinet:
            self.backbone = VideoBackbone(MOVINET_VARIANTS[backbone], normalise)
        else:
            is_phase_pair = self.inputs.frame_sampler.requires_phases
            self.backbone = FrameBackbone(backbone, encoder_depth, size, is_phase_pair)
        self.backbone.requires_grad_(not frozen)
        if is_movinet and head == "modified":
            self.backbone.network.classifier[3].requires_grad_(False)  # replaced by `self.head`

        feature_count = self.backbone.feature_count
        self.dropout = nn.Dropout(dropout)
        # A frozen image model's mean features are far larger than their change between frames.
        self.norm = (
            SingleSampleBatchNorm(feature_count, affine=False)
            if frozen and not is_movinet
            else nn.Identity()
        )
        self.head = nn.Linear(
            in_features=KINETICS_CLASS_COUNT if head == "extended" else feature_count,
            out_features=self.class_count + 1 if ef_weight else self.class_count,
        )
        # The heads of the auxiliary losses. The attribute name is a state dict key.
        channel_count = self.backbone.channel_count
        self.aids = CavityAuxiliaryLoss(channel_count, channel_count, mask_weight, area_weight)

        self.feature_cache: FeatureCache | None = None
        self._cache_settings: tuple[object, ...] = ()
        self.balanced_study_ids: set[str] = set()  # the class-balanced subsets of all splits
        self.class_weights: list[float] | None = None
        self.train()

    def forward(self, frames: Tensor, valid: Tensor) -> Tensor:
        """Classify N samples of K views each.

        Args:
            frames: (N, K, T, S, S) uint8 gray levels.
            valid: (N, K, T) bool; False for padded frames and missing views.

        Returns:
            (N, class_count) probabilities, in the order of `classes.names`.
        """
        features, _ = self._extract_features(frames, valid)
        return self._compute_probabilities(self._apply_head(features, valid))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the cross-entropy `class`, and `ef`, `mask` and `area` if they have a weight."""
        outputs, feature_maps = self._compute_outputs(batch)
        logits = outputs[:, : self.class_count]
        class_indices = copy_to_device(self._get_class_indices(batch), self.device)
        class_weights = None
        if self.class_weights:
            class_weights = copy_to_device(self.class_weights, self.device, outputs.dtype)
        terms = {"class": functional.cross_entropy(logits, class_indices, class_weights)}
        if self.hparams["ef_weight"]:
            standardized_ef = (batch["ef"] - EF_MEAN) / EF_STD
            ef_loss = functional.l1_loss(outputs[:, self.class_count], standardized_ef)
            terms["ef"] = self.hparams["ef_weight"] * ef_loss
        if self.hparams["mask_weight"] or self.hparams["area_weight"]:
            assert feature_maps is not None  # a trainable backbone has no feature cache
            phases = resampling.resample_phase_indices(batch["phases"], batch["valid"])
            terms |= self.aids(feature_maps, feature_maps.mean((2, 3)), batch | {"phases": phases})
        return terms

    def predict(self, batch: Batch) -> dict[str, Any]:
        """Return class probabilities, true classes and membership in the balanced subset."""
        outputs, _ = self._compute_outputs(batch)
        score_columns = self.classes.score_columns
        # A binary task has one score column, for the positive class.
        scores = self._compute_probabilities(outputs).T[-len(score_columns) :]
        return {
            **dict(zip(score_columns, scores, strict=True)),
            self.classes.target_column: self._get_class_indices(batch),
            "balanced": [
                1 if study.id in self.balanced_study_ids else np.nan for study in batch["study"]
            ],
        }

    def explain(self, batch: Batch) -> list[Picture]:
        """Plot the input frames, with Grad-CAM of the predicted class if the backbone is a CNN."""
        valid = batch["valid"]
        _, feature_maps = self._extract_features(get_model_frames(batch), valid)
        with torch.enable_grad():
            feature_maps.requires_grad_()
            features = self.backbone.pool_feature_maps(feature_maps, self.inputs.frames)
            logits = self._apply_head(features[None], valid)[0, : self.class_count]
            (gradients,) = torch.autograd.grad(logits.max() - logits.mean(), feature_maps)
        heatmaps = None  # unless the maps are (frames, C, G, G), unlike a transformer's tokens
        if feature_maps.ndim == 4 and feature_maps.shape[1] == self.backbone.channel_count:
            heatmaps = compute_grad_cam(feature_maps, gradients)
            heatmaps = heatmaps.reshape(*valid.shape[1:], *feature_maps.shape[2:])

        time_indices = resampling.compute_time_indices(valid)
        picture = explain.plot_input_frames(
            frames=resampling.gather_frames(batch["frames"], time_indices)[0].cpu().numpy(),
            frame_indices=resampling.gather_frames(batch["index"], time_indices)[0].cpu().numpy(),
            views=self.inputs.views,
            heatmaps=heatmaps,
            predicted_class=self.classes.names[int(logits.argmax())],
        )
        return [picture]

    def get_export_spec(self) -> ExportSpec:
        return ExportSpec(
            lambda frames, valid: {"probabilities": self(frames, valid)},
            {"probabilities": f"From 0 to 1, for each class: {', '.join(self.classes.names)}"},
            ("Averaging of the probabilities over a study's videos",),
        )

    def describe_protocol(self) -> str:
        return (
            f"{super().describe_protocol()} Metrics without a suffix score every study, at the "
            "natural prevalence; those ending in _balanced undersample every class to the size of "
            "the smallest."
        )

    def get_data_requirements(self) -> DataRequirements:
        is_backbone_constant = self.hparams["frozen"] and not self.hparams["train_batch_norm"]
        should_undersample = self.hparams["balance"] == "undersample"
        return replace(
            super().get_data_requirements(),
            caches_features=is_backbone_constant and self.hparams["cache"],
            filter_training_studies=self._undersample_studies if should_undersample else None,
        )

    def prepare_fit(self, data: EchoDataModule) -> None:
        """Require a training study of every class, and compute the class weights."""
        groups = metrics.group_by_class(data.studies["train"], self.target)
        class_sizes = [len(group) for group in groups]
        for name, class_size in zip(self.classes.names, class_sizes, strict=True):
            require(
                class_size > 0,
                f"no training study is {name}; --model.target {self.target} requires at least one "
                f"of each class ({', '.join(self.classes.names)})",
            )
        if self.hparams["balance"] == "weigh":
            self.class_weights = [sum(class_sizes) / class_size for class_size in class_sizes]
        super().prepare_fit(data)

    def setup(self, stage: str) -> None:
        """Select the class-balanced subset of each split."""
        super().setup(stage)
        # `self.data` is not set for "predict", which also accepts a plain DataLoader.
        data = getattr(self.trainer, "datamodule", None) if stage == "predict" else self.data
        splits = data.studies.values() if isinstance(data, EchoDataModule) else ()
        self.balanced_study_ids = {
            study.id
            for studies in splits
            for study in metrics.select_balanced_subset(studies, self.target)
        }

    def on_fit_start(self) -> None:
        """Fill the feature cache, if the DataModule serves this fit without decoding frames."""
        super().on_fit_start()
        self.feature_cache = None
        if self.data.decodes_frames:
            return
        settings = [self.hparams[name] for name in ("backbone", "encoder_depth", "normalise")]
        self._cache_settings = (*settings, self.inputs, self.data.decoder)
        self.feature_cache = self._create_feature_cache()
        studies = [*self.data.studies["train"], *self.data.studies["val"]]
        shard = studies[self.global_rank :: self.trainer.world_size]
        self.feature_cache.add_studies(shard, self.data, self._extract_sample_features)
        self.trainer.strategy.barrier()
        # Nodes without a common file system must also compute the other nodes' shards.
        self.feature_cache.add_studies(studies, self.data, self._extract_sample_features)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. A frozen backbone stays in eval mode, unless `train_batch_norm` is set."""
        super().train(mode)
        updates_statistics = not self.hparams["frozen"] or self.hparams["train_batch_norm"]
        self.backbone.train(mode and updates_statistics)
        return self

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Load weights, and discard the feature cache if the backbone's weights changed."""
        try:
            return super().load_state_dict(*args, **kwargs)
        finally:  # a failed strict load still copies the matching tensors
            cache = self.feature_cache
            if cache and cache.directory != self._create_feature_cache().directory:
                self.feature_cache = None

    def _create_feature_cache(self) -> FeatureCache:
        """Create the cache for the backbone's current weights and the fit's preprocessing."""
        return FeatureCache(self.backbone, self._cache_settings)

    def _undersample_studies(self, studies: list[Study]) -> list[Study]:
        """Balance the classes. If one is empty, keep all studies: `prepare_fit` reports it."""
        return metrics.select_balanced_subset(studies, self.target) or studies

    def _get_class_indices(self, batch: Batch) -> list[float]:
        """Return each sample's true class index; NaN for a study without an EF."""
        return [metrics.get_class_index(study.ef, self.target) for study in batch["study"]]

    def _extract_features(self, frames: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N, K, feature_count) view features and the maps of all N·K·T frames."""
        frames = resampling.gather_frames(frames, resampling.compute_time_indices(valid))
        features, feature_maps = self.backbone(frames.flatten(0, 1).to(self.dtype) / 255)
        return features.unflatten(0, valid.shape[:2]), feature_maps

    def _extract_sample_features(self, frames: Tensor, valid: Tensor) -> Tensor:
        """Return the (K, feature_count) features of one sample, which may be on any device."""
        features, _ = self._extract_features(
            frames[None].to(self.device), valid[None].to(self.device)
        )
        return features[0]

    def _apply_head(self, features: Tensor, valid: Tensor) -> Tensor:
        """Average (N, K, feature_count) `features` over the available views, and apply the head.

        Each row of the result holds the class logits, then the standardized EF if `ef_weight` > 0.
        """
        has_view = valid.any(2)[..., None]
        features = (features * has_view).sum(1) / has_view.sum(1)
        features = self.dropout(self.norm(features.to(self.dtype)))
        if self.hparams["head"] == "extended":
            features = self.backbone.compute_kinetics_logits(features)
        return self.head(features).float()

    def _compute_probabilities(self, outputs: Tensor) -> Tensor:
        return outputs[:, : self.class_count].softmax(1)

    def _compute_outputs(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Return the head's outputs, and the feature maps unless the features were cached."""
        if self.feature_cache:
            cached = self.feature_cache.get_batch(batch["recordings"], self.backbone.feature_count)
            if cached is not None:
                return self._apply_head(copy_to_device(cached, self.device), batch["valid"]), None
        features, feature_maps = self._extract_features(batch["frames"], batch["valid"])
        return self._apply_head(features, batch["valid"]), feature_maps
