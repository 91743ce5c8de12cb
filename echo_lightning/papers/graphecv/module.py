"""GraphECV: settings, the segmenter's losses, the graph stage and predictions."""

import math
from dataclasses import replace
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor

from echo_lightning.cardiac.masks import ATRIUM
from echo_lightning.cardiac.volumes import VolumeMethod
from echo_lightning.console import print_rank_zero
from echo_lightning.data.batch import Batch
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import CAVITY, WALL, Study
from echo_lightning.errors import require
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.nn import ema_teacher, segmentation_losses
from echo_lightning.nn.transfer import get_host_mask, select_rows
from echo_lightning.nn.unet import UNet
from echo_lightning.papers.graphecv import explain, metrics
from echo_lightning.papers.graphecv.estimator import GraphEstimator
from echo_lightning.papers.graphecv.features import Gamma
from echo_lightning.papers.graphecv.inference import NodeSettings, SegmentationInference
from echo_lightning.papers.graphecv.network import FgSegNet
from echo_lightning.papers.graphecv.proposals import Logits, Proposals
from echo_lightning.papers.graphecv.segmenters import DeepLab, MaskRCNN
from echo_lightning.papers.graphecv.settings import RESNET, validate_settings
from echo_lightning.training.estimator import EstimatorModule
from echo_lightning.training.export_spec import ExportSpec
from echo_lightning.training.module import FitStage
from echo_lightning.training.optimisation import Optimisation, Optimizer, Schedule
from echo_lightning.training.segmentation import (
    RecordingFrames,
    normalize_frames,
)
from echo_lightning.training.ventricle.module import VentricleModule

# The hyperparameters that a fitted graph depends on.
GRAPH_SETTINGS = (
    "size",
    "poses",
    "threshold",
    "proposals",
    "gamma",
    "confidence_weight",
    "k",
    "epsilon",
    "alpha",
    "max_nodes",
)
# Pseudo-labels start after this fraction of the fit, or after this many steps if that is earlier.
WARMUP_FRACTION = 0.2
MAX_WARMUP_STEPS = 1200
LOSSES = {
    "balanced": segmentation_losses.compute_balanced_cross_entropy,
    "dice": segmentation_losses.compute_dice_cross_entropy,
}


class GraphECV(VentricleModule[SegmentationInference], EstimatorModule):
    """Segment the cavity from few annotations and compute EF. The defaults are the paper's.

    Args:
        views: The views to segment. Two apical ones give a biplane EF.
        size: Frames are resized to this height and width, in pixels.
        frames: Frames of each video in a training sample; traced ones, if it has any.
        segmenter: The network that proposes regions.
        backbone: A timm network with its weights' tag, for any segmenter but `fgsegnet`.
        pretrained: Download the encoder's weights.
        weights: A file of the encoder's weights, to load instead of downloading.
        encoder_depth: How many of the backbone's scales to use.
        decoder_widths: The channel counts of the `unet` decoder, from coarse to fine.
        loss: Class-`balanced` cross-entropy, or soft `dice` with cross-entropy.
        neighbours: Not in the paper: also learn the wall and the atrium, where they are traced.
        unlabelled_weight: Not in the paper: the weight of the pseudo-label loss.
        poses: Not in the paper: apply test-time augmentation to the measured frames.
        threshold: The probability above which a pixel is cavity.
        proposals: The paper's connected `components`, or `pieces` of the uncertain boundary too.
        gamma: The generalized-gamma features: `exact`, by the paper's `cubic`, or `none`.
        confidence_weight: Not in the paper: the weight of a segmenter confidence feature.
        k: Nearest neighbours of each node.
        epsilon: Added to the Laplacian's diagonal.
        alpha: The power of the Sobolev norm.
        max_nodes: No further training study is added once the graph has this many nodes.
        use_graph: By default, only if it makes neither Dice nor EF worse on validation.
        ef_method: How volumes are measured; by default as the dataset's EF labels were.
        ef_frames: Measure at the `beats` found in the area curve, or the `labelled` ED and ES.
        optimizer: `adam` adds weight decay to the gradient; `adamw` decouples it.
        lr: The learning rate.
        weight_decay: See `optimizer`.
        schedule: Divide `lr` by 10 on a `plateau`, or warm up and follow a `cosine`.
        patience: Validations without a better Dice that make a plateau.
    """

    paper = "graphecv"
    task = metrics.CAVITY_AND_EF
    fitted_settings = GRAPH_SETTINGS
    estimator: GraphEstimator
    requires_float32_inputs = True

    def __init__(
        self,
        views: tuple[str, ...] = ("A4C",),
        size: int = 112,
        frames: int = 2,
        segmenter: Literal["fgsegnet", "unet", "deeplab", "maskrcnn"] = "fgsegnet",
        backbone: str = RESNET,
        pretrained: bool = True,
        weights: str | None = None,
        encoder_depth: int = 4,
        decoder_widths: tuple[int, ...] = (64, 32),
        loss: Literal["balanced", "dice"] = "balanced",
        neighbours: bool = False,
        unlabelled_weight: float = 0.0,
        poses: bool = False,
        threshold: float = 0.5,
        proposals: Proposals = "components",
        gamma: Gamma = "exact",
        confidence_weight: float = 0.0,
        k: int = 30,
        epsilon: float = 0.2,
        alpha: Literal[1, 2] = 1,
        max_nodes: int = 100_000,
        use_graph: Literal["validated", "always", "never"] = "validated",
        ef_method: VolumeMethod | None = None,
        ef_frames: Literal["beats", "labelled"] = "beats",
        optimizer: Optimizer = "rmsprop",
        lr: float = 3.5e-4,
        weight_decay: float = 0.0,
        schedule: Schedule = "plateau",
        patience: int = 6,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        validate_settings(self.hparams)
        self.inputs = Inputs(
            views,
            size,
            max(frames, 2),
            1,
            "traced",
            labels=("cavity",),
            uses_unlabeled=unlabelled_weight > 0,
            training_frame_count=frames,
        )
        self.optimisation = Optimisation(
            optimizer,
            lr,
            weight_decay,
            schedule,
            patience,
            metrics.DICE,
            factor=0.1,
            threshold=1e-4,
        )
        self.structures = (CAVITY, WALL, ATRIUM) if neighbours else (CAVITY,)
        class_count = len(self.structures)
        if segmenter == "fgsegnet":
            self.network = FgSegNet(class_count, pretrained or bool(weights))
        elif segmenter == "unet":
            self.network = UNet(backbone, encoder_depth, decoder_widths, class_count)
        elif segmenter == "deeplab":
            self.network = DeepLab(backbone, encoder_depth, class_count)
        else:
            self.network = MaskRCNN(backbone, encoder_depth, size)
        self.network.to(memory_format=torch.channels_last)
        self.node_settings = NodeSettings(proposals, gamma, confidence_weight > 0)
        self.estimator = GraphEstimator()
        self.uses_tta = poses
        self.uses_self_training = False
        self.teacher: ema_teacher.EMATeacher | None = None
        self._teacher_state: dict[str, Tensor] | None = None  # from the checkpoint of a resumed run

    @property
    def variant(self) -> str:
        """The source of the output masks: `graph` or `segmenter`."""
        mode = self.hparams["use_graph"]
        is_enabled = mode == "always" or (mode == "validated" and self.estimator.passed_validation)
        return "graph" if self.estimator.graph and is_enabled else "segmenter"

    @property
    def _threshold_logit(self) -> float:
        threshold = self.hparams["threshold"]
        return math.log(threshold / (1 - threshold))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        compute_loss = LOSSES[self.hparams["loss"]]
        frames, targets = self.select_annotated_frames(batch)
        if not self.training:
            logits = self(frames)  # Mask R-CNN predicts only the first class
            return {"mask": compute_loss(logits, targets[:, : logits.shape[1]])}

        images = normalize_frames(frames)
        labeled_count = len(images)
        unlabeled_weight = self._get_unlabeled_weight()
        if unlabeled_weight:
            self.teacher = self.teacher or ema_teacher.EMATeacher(self.network, self._teacher_state)
            is_unlabeled = get_host_mask(batch["valid"]) & ~get_host_mask(batch["traced"])
            unlabeled_images = normalize_frames(select_rows(batch["frames"], is_unlabeled))
            images = torch.cat([images, unlabeled_images])
            targets = torch.cat([targets, self.teacher.update_and_predict(unlabeled_images)])
        if self.uses_self_training:  # strong augmentation is harmful if every study is annotated
            images, targets = ema_teacher.apply_strong_augmentation(images, targets)
        if isinstance(self.network, MaskRCNN):
            return self.network.compute_losses(images, targets > 0.5)
        if unlabeled_weight:
            images, targets = ema_teacher.apply_cutmix(images, targets, labeled_count)

        logits = self.network(images)
        terms = {"mask": compute_loss(logits[:labeled_count], targets[:labeled_count])}
        if unlabeled_weight:
            unlabeled_loss = compute_loss(logits[labeled_count:], targets[labeled_count:])
            terms["unlabelled"] = unlabeled_weight * unlabeled_loss
        if isinstance(self.network, FgSegNet):
            penalty_weight = 1 if len(images) else 0
            terms["penalty"] = self.network.compute_l2_penalty() * penalty_weight
        return terms

    def infer_recording(self, video: RecordingFrames) -> SegmentationInference:
        return SegmentationInference(
            **self.get_inference_arguments(video),
            settings=self.node_settings,
            graph=self.estimator.graph,
            variant=self.variant,
        )

    def compute_logits(
        self, video: RecordingFrames, positions: list[int], is_final: bool
    ) -> Logits:
        """Shift the cavity's logits, so that they are 0 at the probability `threshold`."""
        logits = super().compute_logits(video, positions, is_final)
        logits[:, 0] -= self._threshold_logit
        return logits

    def create_prediction_row(
        self, study: Study, inferences: list[SegmentationInference]
    ) -> dict[str, Any]:
        row = super().create_prediction_row(study, inferences)
        method = self.get_volume_method(study)
        columns = metrics.compute_variant_columns(inferences, method, self.metadata.baseline)
        return row | {
            name: value
            for name, value in columns.items()
            if self.estimator.is_fitted or not name.endswith("_graph")
        }

    def explain(self, batch: Batch) -> list[Picture]:
        pictures = super().explain(batch)
        pictures.insert(2, explain.plot_nodes(self.get_inferences(batch)))
        return pictures

    def get_export_spec(self) -> ExportSpec:
        """Export the segmenter, with the cavity's logits shifted as in `compute_logits`."""
        require(
            not isinstance(self.network, MaskRCNN),
            "--model.segmenter maskrcnn cannot be exported to ONNX with a dynamic batch size, "
            "because it detects instances frame by frame; train another segmenter",
        )
        spec = super().get_export_spec()
        offsets = torch.zeros(len(self.structures), 1, 1, device=self.device)
        offsets[0] = self._threshold_logit
        stages = list(spec.external_stages)
        if self.variant == "graph":
            stages.insert(int(self.uses_tta), "Refinement of the cavity by the fitted graph")
        return replace(
            spec,
            compute_outputs=lambda frames: {"logits": self(frames) - offsets},
            external_stages=tuple(stages),
        )

    def describe_protocol(self) -> str:
        return f"{super().describe_protocol()} {self._describe_masks()}"

    def describe_model(self) -> dict[str, str]:
        return super().describe_model() | {"Masks": self._describe_masks()}

    def prepare_fit(self, data: EchoDataModule) -> None:
        super().prepare_fit(data)
        self.uses_self_training = self.inputs.uses_unlabeled and bool(data.unlabeled_studies)

    def on_train_start(self) -> None:
        super().on_train_start()
        self.teacher = None

    def after_fit(self, data: EchoDataModule, fit_stage: FitStage) -> None:
        self.teacher = None  # it does not correspond to the restored best weights
        super().after_fit(data, fit_stage)
        print_rank_zero(self._describe_masks())

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> pd.DataFrame:
        is_fitting = self.trainer.state.fn == "fit"
        require(
            is_fitting or self.hparams["use_graph"] != "always" or self.estimator.is_fitted,
            "--model.use_graph always needs a graph, which is in a finished run's best.ckpt",
        )
        return super().predict_step(batch)

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        super().on_save_checkpoint(content)
        content["teacher"] = self.teacher.averaged_model.state_dict() if self.teacher else None

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        super().on_load_checkpoint(content)
        self._teacher_state = content.get("teacher")

    def _get_unlabeled_weight(self) -> float:
        """Return the weight of the pseudo-label loss at the current step; 0 during warmup."""
        if not self.uses_self_training:
            return 0
        step_count = self.trainer.estimated_stepping_batches  # negative for an unlimited fit
        warmup_steps = WARMUP_FRACTION * step_count if step_count > 0 else math.inf
        if self.global_step < min(warmup_steps, MAX_WARMUP_STEPS):
            return 0
        return self.hparams["unlabelled_weight"]

    def _describe_masks(self) -> str:
        return f"{self.estimator.description}. The output masks are from the {self.variant}."
