"""The EchoGNN LightningModule: hyperparameters, losses and predictions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from echo_lightning.data.batch import Batch
from echo_lightning.data.display import get_model_frames
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.sampling import Inputs
from echo_lightning.errors import require
from echo_lightning.evaluation.ef import RANGE_EDGES
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.nn.auxiliary_losses import CavityAuxiliaryLoss
from echo_lightning.nn.transfer import copy_to_device
from echo_lightning.papers.echognn import explain, metrics, phases, pretraining
from echo_lightning.papers.echognn.attention import AttentionEncoder
from echo_lightning.papers.echognn.clips import extract_clips
from echo_lightning.papers.echognn.estimator import PhaseThresholdEstimator
from echo_lightning.papers.echognn.network import FrameGraph, GraphEncoder, GraphRegressor, Pooling
from echo_lightning.papers.echognn.video import VideoEncoder
from echo_lightning.training.estimator import EstimatorModule
from echo_lightning.training.export_spec import CLIP_AVERAGING, EF_DESCRIPTION, ExportSpec
from echo_lightning.training.module import FitStage
from echo_lightning.training.optimisation import Optimisation, Optimizer, StepSchedule
from echo_lightning.training.settings import require_ranges
from echo_lightning.training.steps import require_finite

LR_MILESTONES = (50, 150, 200)  # epochs


class EchoGNN(EstimatorModule):
    """Ejection fraction, and the frames that explain it. The defaults are the paper's.

    Args:
        views: The views of a study. Their frames form one graph; ED and ES come from the first.
        size: The height and width, in pixels, that frames are resized to.
        frames: The number of frames in a clip.
        stride: The step between a clip's frames.
        sampling: `clips`, `whole` (spread over the video) or `phases` (the labeled ED and ES).
        clips: Clips per training video. Their predictions are averaged before the loss.
        max_clips: The maximum number of clips per video that evaluation averages.
        mean: The mean for standardizing gray levels in [0, 1].
        std: The standard deviation for standardizing them.
        widths: Channels of the video encoder's blocks, each of which halves the resolution.
        embedding_width: The size of a frame's embedding.
        attention_width: The hidden width of the attention encoder.
        graph_widths: The output width of each graph convolution.
        head_width: The hidden width of the regression and classification heads.
        channel_dropout: The channel dropout probability in the video encoder's blocks.
        dropout: The dropout probability in all other layers.
        pooling: Divide the frames' weighted sum by T times the `max` weight, or by the
            `sum` of the weights.
        class_weight: The weight of the cross-entropy over four EF ranges.
        node_sparsity: The weight of an L1 penalty on the frame weights.
        edge_sparsity: The weight of an L1 penalty on the edge weights.
        pretrain_epochs: Epochs of pretraining on the ED and ES labels; 0 disables it. A run that
            starts from a checkpoint skips it.
        pretrain_lr: The learning rate of pretraining.
        pretrain_batch_size: The batch size of pretraining.
        marks: Pretraining's positive frames: those near ED and ES (`phases`), or, not in the
            paper, those from ED to ES (`systole`).
        marking_weight: Not in the paper: the weight of the pretraining loss in the main fit.
        mask_weight: Not in the paper: the weight of an auxiliary cavity segmentation loss.
        area_weight: Not in the paper: the weight of an auxiliary cavity area regression loss.
        frame_scores: Detect ED and ES from the weights of the `edges` or of the `nodes`.
        optimizer: `adam` adds weight decay to the gradient; `adamw` decouples it.
        lr: The learning rate.
        weight_decay: The weight decay coefficient; see `optimizer`.
        schedule: `step` halves `lr` at the paper's epochs; or `plateau`, or `cosine`.
        patience: The number of validations without a 1% improvement that count as a plateau.
        monitor: The validation metric that selects the best checkpoint.
    """

    paper = "echognn"
    task = metrics.EF_AND_PHASES
    fitted_settings = ("frame_scores",)
    estimator: PhaseThresholdEstimator

    def __init__(
        self,
        views: tuple[str, ...] = ("A4C",),
        size: int = 112,
        frames: int = 64,
        stride: int = 1,
        sampling: Literal["clips", "whole", "phases"] = "clips",
        clips: int = 1,
        max_clips: int = 16,
        mean: float = 0.1289,
        std: float = 0.1911,
        widths: tuple[int, ...] = (16, 32, 64, 128, 256),
        embedding_width: int = 256,
        attention_width: int = 128,
        graph_widths: tuple[int, ...] = (128, 64, 32),
        head_width: int = 16,
        channel_dropout: float = 0.1,
        dropout: float = 0.5,
        pooling: Pooling = "max",
        class_weight: float = 0.001,
        node_sparsity: float = 0.0,
        edge_sparsity: float = 0.0,
        pretrain_epochs: int = 1000,
        pretrain_lr: float = 5e-5,
        pretrain_batch_size: int = 10,
        marks: pretraining.PositiveFrames = "phases",
        marking_weight: float = 0.0,
        mask_weight: float = 0.0,
        area_weight: float = 0.0,
        frame_scores: phases.ScoreSource = "edges",
        optimizer: Optimizer = "adam",
        lr: float = 1e-4,
        weight_decay: float = 1e-5,
        schedule: StepSchedule = "step",
        patience: int = 10,
        monitor: Literal["ef_r2", "ef_mae", "ef_rmse"] = "ef_r2",
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self._validate_hyperparameters()
        self.inputs = Inputs(
            views,
            size,
            frames,
            stride,
            sampling,
            max_clips,
            labels=("ef",),
            clips_per_view=clips,
            evaluate_full_video=sampling == "clips",
        )
        self.optimisation = Optimisation(
            optimizer,
            lr,
            weight_decay,
            schedule,
            patience,
            self.task.monitor(monitor),
            milestones=LR_MILESTONES,
        )
        self.encoders = GraphEncoder(
            VideoEncoder(widths, embedding_width, channel_dropout, dropout),
            AttentionEncoder(embedding_width, attention_width, dropout),
            mean,
            std,
        )
        self.regressor = GraphRegressor(
            len(views) * frames,
            (embedding_width, *graph_widths),
            head_width,
            len(RANGE_EDGES) + 1,
            dropout,
            pooling,
        )
        # The auxiliary heads. The attribute name is a state-dict key.
        self.aids = CavityAuxiliaryLoss(widths[-1], embedding_width, mask_weight, area_weight)
        self.estimator = PhaseThresholdEstimator()
        self.is_trained_on_phase_labels = False

    def forward(self, frames: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, FrameGraph]:
        """Predict EF from N clips, each with K views of T frames.

        Args:
            frames: (N, K, T, S, S) uint8 gray levels.
            valid: (N, K, T) mask; False for padded frames.

        Returns:
            The (N,) EF in [0, 1], the (N, 4) logits of the EF ranges, and the graphs.
        """
        graph = self.encoders(frames, valid)
        ef, range_logits = self.regressor(graph)
        return ef, range_logits, graph

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        hparams = self.hparams
        true_ef = batch["ef"]
        # Move each study's clips from the view axis to the batch axis, then average over them.
        view_count = len(self.inputs.views)
        frames = batch["frames"].unflatten(1, (-1, view_count)).flatten(0, 1)
        valid = batch["valid"].unflatten(1, (-1, view_count)).flatten(0, 1)
        clip_ef, clip_range_logits, graph = self(frames, valid)
        ef = clip_ef.unflatten(0, (len(true_ef), -1)).mean(1)
        range_logits = clip_range_logits.unflatten(0, (len(true_ef), -1)).mean(1)

        range_edges = copy_to_device(RANGE_EDGES, true_ef.device, true_ef.dtype)
        true_ranges = torch.bucketize(true_ef, range_edges, right=True)
        terms = {
            "ef": functional.l1_loss(ef, true_ef / 100),
            # Included even if its weight is 0, because DDP needs a gradient for the head.
            "class": hparams["class_weight"] * functional.cross_entropy(range_logits, true_ranges),
        }
        if hparams["node_sparsity"]:
            terms["nodes"] = hparams["node_sparsity"] * graph.node_logits.sigmoid().mean()
        if hparams["edge_sparsity"]:
            edge_count = graph.edge_logits.isfinite().sum()  # the diagonal has weight 0
            mean_weight = graph.edge_logits.sigmoid().sum() / edge_count
            terms["edges"] = hparams["edge_sparsity"] * mean_weight
        if hparams["marking_weight"]:
            phase_loss = pretraining.compute_phase_loss(graph, batch, hparams["marks"])
            terms["marking"] = hparams["marking_weight"] * phase_loss
        feature_maps = graph.feature_maps.flatten(0, 1)
        return terms | self.aids(feature_maps, graph.embeddings.flatten(0, 1), batch)

    def predict(self, batch: Batch) -> Mapping[str, Any]:
        if not batch["whole"][0]:
            clip_ef, _, _ = self(batch["frames"], batch["valid"])
            return {"ef": 100 * clip_ef}
        ef, scores = self.predict_full_video(batch)
        row: dict[str, Any] = {"ef": 100 * ef, "reason": ""}
        if recording := batch["recordings"][0][0]:
            row |= metrics.create_phase_columns(recording, self.estimator.detect_phases(scores))
        return pd.DataFrame([row]).to_dict("list")

    @torch.no_grad()
    def predict_full_video(self, batch: Batch) -> tuple[float, phases.VideoScores]:
        """Return the mean EF in [0, 1] over one study's clips, and its first view's scores."""
        frames, frame_indices = extract_clips(batch, self.inputs)
        clip_ef, _, graph = self(frames, frame_indices >= 0)
        node_scores = phases.compute_frame_scores(graph, self.hparams["frame_scores"])
        scores = phases.VideoScores(
            frame_indices[:, 0].cpu().numpy(), node_scores[:, : self.inputs.frames]
        )
        return float(require_finite(clip_ef, "ef").mean()), scores

    def explain(self, batch: Batch) -> list[Picture]:
        display_clips, _ = extract_clips(batch, self.inputs)
        model_batch = batch | {"frames": get_model_frames(batch)}
        clips, frame_indices = extract_clips(model_batch, self.inputs)
        graph = self.encoders(clips[:1], frame_indices[:1] >= 0)
        indices = frame_indices[0].cpu().numpy()
        clip_scores = phases.compute_frame_scores(graph, self.hparams["frame_scores"])
        adjacency = graph.compute_adjacency()[0].cpu().numpy()
        views = self.inputs.views
        pictures = [
            explain.plot_input_frames(
                display_clips[0].cpu().numpy(), indices, clip_scores.reshape(indices.shape), views
            ),
            explain.plot_edge_weights(adjacency, indices, views),
        ]
        if batch["whole"][0] and batch["recordings"][0][0]:
            _, scores = self.predict_full_video(model_batch)
            detections = self.estimator.detect_phases(scores)
            pictures.append(
                explain.plot_frame_scores(
                    scores, batch["recordings"][0][0], detections, self.estimator.thresholds
                )
            )
        return pictures

    def get_export_spec(self) -> ExportSpec:
        def compute_outputs(frames: Tensor, valid: Tensor) -> dict[str, Tensor]:
            ef, _, graph = self(frames, valid)
            scores = phases.compute_score_tensor(graph, self.hparams["frame_scores"])
            return {"ef": 100 * ef, "frame_scores": scores.view(valid.shape)}

        return ExportSpec(
            compute_outputs,
            {"ef": EF_DESCRIPTION, "frame_scores": "Each frame's weight in the graph, from 0 to 1"},
            (CLIP_AVERAGING, "Detection of ED and ES, by thresholds on the frame scores"),
        )

    def describe_protocol(self) -> str:
        protocol = super().describe_protocol()
        if not self.inputs.uses_full_video:
            return protocol
        source = "set on validation" if self.estimator.fitted_thresholds else "from the paper"
        supervision = "was taught" if self.is_trained_on_phase_labels else "was not taught"
        return (
            f"{protocol} ED and ES are chosen without their labels, at thresholds {source}, by a "
            f"model that {supervision} to mark the training videos' labelled frames. "
            "The baseline for their distance shifts the same frames at random."
        )

    def prepare_fit(self, data: EchoDataModule) -> None:
        if not self.metadata.has_started_fit:
            self._require_phase_labels(data, "pretrain_epochs")
        self._require_phase_labels(data, "marking_weight")
        super().prepare_fit(data)

    def before_fit(self, data: EchoDataModule, fit_stage: FitStage) -> bool:
        """Pretrain the encoders on the ED and ES labels, unless `pretrain_epochs` is 0."""
        hparams = self.hparams
        if not hparams["pretrain_epochs"]:
            return False
        optimisation = replace(self.optimisation, lr=hparams["pretrain_lr"])
        if optimisation.schedule == "plateau":  # it monitors EF, which pretraining does not predict
            optimisation = replace(optimisation, schedule="step")
        stage = pretraining.PhasePretraining(
            self.encoders, data, optimisation, hparams["pretrain_batch_size"], hparams["marks"]
        )
        fit_stage(stage, hparams["pretrain_epochs"])
        self.is_trained_on_phase_labels = True
        return True

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.hparams["marking_weight"]:
            self.is_trained_on_phase_labels = True

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"taught": self.is_trained_on_phase_labels}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.is_trained_on_phase_labels = state["taught"]

    def _require_phase_labels(self, data: EchoDataModule, name: str) -> None:
        """Reject a nonzero hyperparameter `name` if a split has no usable ED and ES labels."""
        if not self.hparams[name]:
            return
        for split in ("train", "val"):
            require(
                pretraining.select_pretraining_studies(data.studies[split]),
                f"--model.{name} needs training and validation videos whose labelled ES comes at "
                f"least {pretraining.MIN_SYSTOLE_FRAMES} frames after ED, but the {split} split "
                "has none; set it to 0",
            )

    def _validate_hyperparameters(self) -> None:
        require_ranges(self.hparams)
        frames = self.hparams["frames"]
        require(frames >= 2, f"--model.frames must be at least 2 to form a graph, got {frames}")
        size = self.hparams["size"]
        widths = list(self.hparams["widths"])
        min_size = 2 ** len(widths)
        require(
            size >= min_size,
            f"--model.size must be at least {min_size} for --model.widths {widths}, got {size}",
        )
