"""Infarct detection: settings, the segmenter's loss, the classifier stage and predictions."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import pandas as pd
import torch
from torch import Tensor

from echo_lightning.cardiac.masks import ATRIUM
from echo_lightning.cardiac.motion import FEATURE_GROUPS, POINTS_PER_SEGMENT, Motion, Normalization
from echo_lightning.cardiac.wall import SEGMENT_RATIOS
from echo_lightning.console import print_rank_zero
from echo_lightning.data.batch import Batch
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import CAVITY, WALL, Study
from echo_lightning.errors import require
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.nn import segmentation_losses
from echo_lightning.nn.unet import UNet
from echo_lightning.papers.mi import explain, metrics
from echo_lightning.papers.mi.classifiers import KINDS, ClassifierSettings, Kind
from echo_lightning.papers.mi.estimator import InfarctEstimator
from echo_lightning.papers.mi.inference import Logits, WallMotionInference
from echo_lightning.papers.mi.network import EncoderDecoder
from echo_lightning.papers.mi.quality import check_motion
from echo_lightning.training.estimator import EstimatorModule
from echo_lightning.training.export_spec import ExportSpec
from echo_lightning.training.optimisation import Optimisation, Optimizer, Schedule
from echo_lightning.training.quality import QualitySignals
from echo_lightning.training.segmentation import (
    MAX_FRAMES_PER_BATCH,
    RecordingFrames,
    SegmentationModule,
)
from echo_lightning.training.settings import reject_unused_hyperparameters, require_ranges

LOSSES = {
    "cross-entropy": segmentation_losses.compute_cross_entropy,
    "dice": segmentation_losses.compute_dice_cross_entropy,
}


class WallMotion(SegmentationModule[WallMotionInference], EstimatorModule):
    """Detect infarcts from the motion of six wall segments. The defaults are the paper's.

    Args:
        views: The views to segment. Motion is measured in the first.
        size: The height and width of the segmenter's input, in pixels.
        frames: The number of annotated frames per video in a training sample.
        backbone: Not in the paper: build the segmenter on this timm network.
        pretrained: Download the backbone's weights.
        weights: A file of the backbone's weights, to load instead of downloading.
        encoder_depth: The number of backbone scales to use.
        decoder_widths: The decoder's channel counts with a `backbone`, from coarse to fine.
        widths: The channel counts of the paper's encoder-decoder, from fine to the bottleneck.
        batch_norm: Add batch normalization after each convolution of the encoder-decoder.
        loss: Pixelwise `cross-entropy`, or `dice`, which adds the soft Dice loss to it.
        neighbours: Not in the paper: also learn the cavity and the atrium, where they are traced.
        walls: Measure `predicted` walls, or `reference` masks without training a segmenter.
        ratios: The relative lengths of the basal, mid and apical segments and the apical cap.
        points: The number of points on each segment's boundary.
        normalisation: Divide displacements by their maximum in the video (`echo`) or by the
            boundary's `length`, or leave them in pixels (`none`).
        groups: The classifiers' feature groups: any of `boundary`, `centre` and `area`.
        classifier: The classifier that gives the diagnosis; all four are fitted.
        segments: The segment count; 5 excludes the apical lateral segment.
        svm_c: The SVM's penalty on errors.
        trees: The number of trees in the random forest.
        pruning: The decision tree's cost-complexity parameter.
        optimizer: `adam` adds weight decay to the gradient; `adamw` decouples it.
        lr: The learning rate.
        weight_decay: See `optimizer`.
        schedule: Keep the rate, halve it on a `plateau` of Dice, or warm up and follow a `cosine`.
        patience: Validations without a 1% gain that make a plateau.
    """

    paper = "mi"
    task = metrics.INFARCT_TASK
    estimator: InfarctEstimator
    fitted_settings = ("ratios", "points", "normalisation", "groups", "svm_c", "trees", "pruning")

    def __init__(
        self,
        views: tuple[str, ...] = ("A4C",),
        size: int = 224,
        frames: int = 4,
        backbone: str | None = None,
        pretrained: bool = True,
        weights: str | None = None,
        encoder_depth: int = 4,
        decoder_widths: tuple[int, ...] = (64, 32),
        widths: tuple[int, ...] = (32, 64, 128, 256, 512),
        batch_norm: bool = True,
        loss: Literal["cross-entropy", "dice"] = "cross-entropy",
        neighbours: bool = False,
        walls: Literal["predicted", "reference"] = "predicted",
        ratios: tuple[float, ...] = SEGMENT_RATIOS,
        points: int = POINTS_PER_SEGMENT,
        normalisation: Normalization = "echo",
        groups: tuple[str, ...] = FEATURE_GROUPS,
        classifier: Kind = "svm",
        segments: Literal[6, 5] = 6,
        svm_c: float = ClassifierSettings.svm_c,
        trees: int = ClassifierSettings.trees,
        pruning: float = ClassifierSettings.pruning,
        optimizer: Optimizer = "adam",
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        schedule: Schedule = "constant",
        patience: int = 10,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        _validate_settings(self.hparams)
        if backbone:
            reject_unused_hyperparameters(self, ("widths", "batch_norm"), "--model.backbone null")
        else:
            reject_unused_hyperparameters(
                self, ("encoder_depth", "decoder_widths", "weights"), "a --model.backbone"
            )
        self.inputs = Inputs(
            views,
            size,
            max(frames, 2),
            sampling="traced",
            labels=("wall",),
            training_frame_count=frames,
            accepts_mask_only=True,
        )
        self.optimisation = Optimisation(
            optimizer, lr, weight_decay, schedule, patience, metrics.DICE
        )
        self.structures = (WALL, CAVITY, ATRIUM) if neighbours else (WALL,)
        self.network = (
            UNet(backbone, encoder_depth, decoder_widths, len(self.structures))
            if backbone
            else EncoderDecoder(widths, len(self.structures), batch_norm)
        )
        self.network.to(memory_format=torch.channels_last)
        self.has_segmenter = False  # whether the network has been trained
        self.estimator = InfarctEstimator()

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        frames, targets = self.select_annotated_frames(batch)
        logits = segmentation_losses.ignore_unannotated_classes(self(frames), targets)
        return {"wall": LOSSES[self.hparams["loss"]](logits, targets)}

    def infer_recording(self, video: RecordingFrames) -> WallMotionInference:
        logits = None
        auxiliary_logits: dict[int, dict[int, Logits]] = {}
        if self.has_segmenter and self.hparams["walls"] == "predicted" and video.recording.files:
            logits = {}
            for frame, frame_logits in self._iter_frame_logits(video):
                # Copies, because a view would keep every class of the whole batch in memory.
                logits[frame] = frame_logits[0].copy()
                if video.is_full_video and frame in video.recording.masks:
                    auxiliary_logits[frame] = dict(
                        zip(self.structures[1:], frame_logits[1:].copy(), strict=True)
                    )
        return WallMotionInference(
            video.recording,
            logits,
            self.hparams["points"],
            self.hparams["ratios"],
            video.is_repeated,
            auxiliary_logits,
        )

    def measure_motion(self, inferences: list[WallMotionInference]) -> tuple[Motion | None, str]:
        """Return the motion in the first of `views` and any warning, or None and the cause."""
        if inferences[0].recording.view != self.inputs.views[0]:
            return None, f"it has no {self.inputs.views[0]} video"
        return inferences[0].result

    def predict(self, batch: Batch) -> dict[str, list[Any]]:
        baseline = self.metadata.baseline
        rows = []
        for sample_index, study in enumerate(batch["study"]):
            inferences = self.infer_sample(batch, sample_index)
            row = metrics.compute_segmentation_columns(inferences, baseline["masks"])
            if batch["whole"][sample_index]:
                row = self._diagnose_study(study, inferences) | row
                details = metrics.compute_detail_columns(inferences, self.structures, baseline)
                row |= {name: value for name, value in details.items() if name not in row}
            rows.append(row)
        return pd.DataFrame(rows).to_dict("list")

    def explain(self, batch: Batch) -> list[Picture]:
        diagnosis = self.estimator.get_diagnosis_model(batch["study"][0])
        thresholds = diagnosis.thresholds if diagnosis else None
        inference = self.get_inferences(batch)[0]
        return explain.create_pictures(inference, self.hparams["normalisation"], thresholds)

    def measure_quality(self, batch: Batch) -> list[QualitySignals]:
        return super().measure_quality(batch) if self.has_segmenter else []

    def check_measurements(self, batch: Batch, predictions: pd.DataFrame) -> Iterator[str]:
        inferences = self.get_inferences(batch)
        motion, _ = self.measure_motion(inferences)
        if motion:
            predicts_infarct = (
                metrics.SCORE_COLUMN in predictions
                and predictions[metrics.SCORE_COLUMN].mean() > 0.5
            )
            yield from check_motion(motion, inferences[0].recording, predicts_infarct)

    def get_export_spec(self) -> ExportSpec:
        require(
            self.has_segmenter or not self.metadata.trained_on,
            "this WallMotion was fitted to reference masks, so it has no trained network to export",
        )
        spec = super().get_export_spec()
        stages = ("Beat selection, wall segments and motion features", "The infarct classifiers")
        return replace(spec, external_stages=spec.external_stages + stages)

    def describe_protocol(self) -> str:
        text = "The walls are the dataset's own masks; no segmenter was used."
        if (self.predictions["walls"] == "predicted").any():
            text = (
                f"The segmenter sees {self.inputs.describe_protocol()}. Its scores are averaged "
                "over the traced images, at their original resolution."
            )
        text += f" Motion is measured in {self.inputs.views[0]}. {self.estimator.description}."
        if self.estimator.diagnosis_models:
            text += (
                f" The diagnosis is from the {KINDS[self.hparams['classifier']]}, on "
                f"{self.hparams['segments']} segments; a study without one counts as an error."
            )
        return text

    def on_fit_start(self) -> None:
        super().on_fit_start()
        studies = self.data.studies["train"]
        has_videos = any(recording.files for study in studies for recording in study.recordings)
        if self.hparams["walls"] == "reference" or not has_videos:
            print_rank_zero("No segmenter is trained: the walls are the dataset's own masks")
            self.trainer.should_stop = True

    def on_train_start(self) -> None:
        super().on_train_start()
        self.has_segmenter = True

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"segmenter": self.has_segmenter}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.has_segmenter = state["segmenter"]

    def _iter_frame_logits(self, video: RecordingFrames) -> Iterator[tuple[int, Logits]]:
        """Yield each frame's index and (classes, S, S) logits, segmenting one batch at a time."""
        for start in range(0, len(video.frames), MAX_FRAMES_PER_BATCH):
            chunk = slice(start, start + MAX_FRAMES_PER_BATCH)
            logits = self.segment_frames(video.frames[chunk])
            yield from zip(video.frame_indices[chunk], logits, strict=True)

    def _diagnose_study(
        self, study: Study, inferences: list[WallMotionInference]
    ) -> dict[str, Any]:
        """Return the diagnosis and motion columns of the study's prediction row."""
        motion, reason = self.measure_motion(inferences)
        features = motion.features(self.hparams["normalisation"]) if motion else None
        diagnosis = self.estimator.get_diagnosis_model(study)
        row: dict[str, Any] = {}
        if diagnosis and study.get_recordings(self.inputs.views[0]):
            row = metrics.create_diagnosis_columns(
                study,
                diagnosis,
                selected_variant=(self.hparams["classifier"], self.hparams["segments"]),
                features=features,
                least_mobile_segment=motion.least_mobile if motion else None,
                infarct_frequencies=self.metadata.baseline["segments"],
            )
        return row | metrics.create_motion_columns(study, inferences, motion, features, reason)


def _validate_settings(settings: Mapping[str, Any]) -> None:
    require_ranges(settings, ("frames", "points", "svm_c", "trees"), not_negative=("pruning",))
    ratios = settings["ratios"]
    groups = settings["groups"]
    require(
        len(ratios) == 4 and min(ratios) > 0,
        f"--model.ratios must be four numbers greater than 0, such as [2,2,1,2], got {ratios}",
    )
    require(
        groups and set(groups) <= set(FEATURE_GROUPS),
        f"--model.groups must be one or more of {', '.join(FEATURE_GROUPS)}, got {groups}",
    )
    min_size = max(32, 2 ** len(settings["widths"]))
    require(
        settings["size"] >= min_size,
        f"--model.size must be at least {min_size}, got {settings['size']}",
    )
