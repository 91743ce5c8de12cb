"""The Transporter LightningModule."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor
from torch.nn import functional

from echo_lightning.data.batch import Batch
from echo_lightning.data.display import get_model_frames
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.transforms import Augment
from echo_lightning.errors import require
from echo_lightning.evaluation import categories
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.nn.backbones import Encoder
from echo_lightning.papers.transporter import descriptions, explain, metrics
from echo_lightning.papers.transporter.augmentation import add_noise, augment_pairs
from echo_lightning.papers.transporter.estimator import NeighborEstimator
from echo_lightning.papers.transporter.feature_cache import FeatureMapCache, get_shared_cache
from echo_lightning.papers.transporter.head import ClassificationHead
from echo_lightning.papers.transporter.hyperparameters import (
    validate_hyperparameters,
    validate_training_data,
)
from echo_lightning.papers.transporter.inference import BackgroundMode, VideoInference
from echo_lightning.papers.transporter.losses import (
    PERCEPTUAL_SCALE_COUNT,
    BalancedCrossEntropy,
    compute_perceptual_loss,
)
from echo_lightning.papers.transporter.neighbors import VideoEmbeddings
from echo_lightning.papers.transporter.network import Attention, TransporterNetwork
from echo_lightning.papers.transporter.physics import Anatomy, Attenuation, PhysicsFilters, Radon
from echo_lightning.training.estimator import EstimatorModule
from echo_lightning.training.export_spec import ExportSpec
from echo_lightning.training.optimisation import Optimisation, Optimizer, StepSchedule

PHYSICS_SETTINGS = ("anatomy", "attenuation", "attenuation_rate", "radon", "phase_tensor", "plain")
NETWORK_SETTINGS = ("size", "shrink", "intensity_map", "sqrt_maps", "classification_weight")


class Transporter(EstimatorModule):
    """Learn keypoints that track the pleura or bone, without labels. The defaults are the paper's.

    Args:
        anatomy: Selects the wavelengths of the filters, and the default view.
        views: The single input view; by default LUNG or WRIST, according to `anatomy`.
        classes: The category names, healthy first; by default those of the training studies.
        size: The height and width of the resized frames, in pixels.
        shrink: The factor by which the networks' input maps are downsampled. Not in the paper.
        gap: The interval in frames between a source and its target. Other frames are skipped.
        frames: The maximum number of frames that are scored per video.
        pairs: The number of training pairs per epoch; at least one per study is used.
        attenuation: The depth gain: the paper's `exponential`, the `lung` or `wrist` profile of
            the authors' code, or `none`.
        attenuation_rate: The rate `a` of the exponential gain `1 - exp(-a * depth)`.
        radon: The line orientations that the ten maps preserve.
        phase_tensor: Filter the local phase tensor instead of the image's fourth power.
        plain: Replace the filtered maps with ten intensity bands.
        intensity_map: Append the frame's squared intensity as an eleventh map. Not in the paper.
        sqrt_maps: The encoders take the square root of the maps. Not in the paper.
        remove_static: At inference, subtract the video's `mean` or `median` frame from each frame.
        keypoints: The number of keypoints.
        attention: Learn each keypoint's width (`sigma`), its amplitude (`strength`), or `none`.
        cbam: Add channel and spatial attention to both encoders.
        widths: The number of channels at each of the networks' three scales.
        noise: The standard deviation of Gaussian noise on the input maps, in training.
        map_augmentation: The strength of random flips, affine transforms and gains of the maps.
        classification_weight: The weight of a classification head's cross-entropy. At 0 there is
            no head, and nearest neighbors classify.
        perceptual_weight: The weight of the squared error in the features of a frozen `backbone`.
        backbone: The convolutional timm model of the perceptual loss, with the tag of its weights.
        pretrained: Download the backbone's weights.
        weights: A file of backbone weights, which replaces the download.
        neighbours: The number of nearest neighbors that vote on each frame's label.
        tolerance: The distance within which a keypoint detects a structure, in pixels of a
            256-pixel frame.
        optimizer: `adam` adds weight decay to the gradient; `adamw` decouples it.
        lr: The learning rate.
        weight_decay: The weight decay coefficient.
        schedule: `step` multiplies the learning rate by 0.95 every ten epochs; `plateau` halves it
            when the monitored metric stops improving; `cosine` has a warmup.
        patience: The number of validations without a 1% improvement that define a plateau.
    """

    paper = "transporter"
    trained_settings = (*PHYSICS_SETTINGS, *NETWORK_SETTINGS)
    fitted_settings = ("classes", "neighbours", "remove_static", "gap", "frames")
    requires_float32_inputs = True
    estimator: NeighborEstimator
    cross_entropy: BalancedCrossEntropy  # set by `prepare_fit`

    def __init__(
        self,
        anatomy: Anatomy = "lung",
        views: tuple[str, ...] | None = None,
        classes: tuple[str, ...] | None = None,
        size: int = 256,
        shrink: int = 1,
        gap: int = 10,
        frames: int = 32,
        pairs: int = 1024,
        attenuation: Attenuation = "exponential",
        attenuation_rate: float = 5.0,
        radon: Radon = "both",
        phase_tensor: bool = False,
        plain: bool = False,
        remove_static: BackgroundMode = "none",
        keypoints: int = 10,
        attention: Attention = "sigma",
        cbam: bool = False,
        widths: tuple[int, int, int] = (32, 64, 128),
        noise: float = 0.0,
        perceptual_weight: float = 0.0,
        backbone: str = "resnet18.a1_in1k",
        pretrained: bool = True,
        weights: str | None = None,
        neighbours: int = 5,
        tolerance: float = 8.0,
        optimizer: Optimizer = "adam",
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        schedule: StepSchedule = "step",
        patience: int = 10,
        intensity_map: bool = False,
        sqrt_maps: bool = False,
        map_augmentation: float = 0.0,
        classification_weight: float = 0.0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        validate_hyperparameters(self)
        self.categories = categories.create_classes(classes) if classes else None
        head_classes = self.categories if classification_weight else None
        self.task = metrics.create_task(self.categories, has_head=bool(head_classes))
        self.inputs = Inputs(
            views or (anatomy,), size, frames, stride=gap, sampling="pairs", min_epoch_length=pairs
        )
        self.optimisation = Optimisation(
            optimizer,
            lr,
            weight_decay,
            schedule,
            patience,
            metrics.create_log_loss(head_classes) if head_classes else metrics.RECONSTRUCTION,
            factor=0.95 if schedule == "step" else 0.5,
            milestones=range(10, 10_000, 10),
        )
        physics_settings = {name: self.hparams[name] for name in PHYSICS_SETTINGS}
        self.physics = PhysicsFilters(**physics_settings, intensity_map=intensity_map)
        self.network = TransporterNetwork(
            widths, keypoints, attention, cbam, self.physics.map_count, sqrt_maps
        )
        self.head: ClassificationHead | None = None
        if head_classes:
            self.head = ClassificationHead(self.network.refine, widths[1], len(head_classes.names))
        # `untrained` and `perceiver` are state dict keys. The first is the feature encoder at its
        # initial weights, a control for the classifier; the second computes the perceptual loss.
        self.untrained = deepcopy(self.network.features).requires_grad_(False)
        self.perceiver: Encoder | None = None
        if perceptual_weight:
            self.perceiver = Encoder(backbone, PERCEPTUAL_SCALE_COUNT).requires_grad_(False)
        self.estimator = NeighborEstimator()
        self.is_augmented = False
        # Validation within a fit skips the keypoint metrics, the neighbors and `remove_static`.
        self.is_fit_validation = False
        self.train()

    def forward(self, frames: Tensor) -> Tensor:
        """Locate the keypoints in single frames.

        Args:
            frames: (N, S, S) uint8 gray levels.

        Returns:
            (N, K, 2) keypoints as (x, y), from -1 at the first pixel to 1 at the last.
        """
        return self.network.locate_keypoints(self.feature_cache.get_maps(frames, store=False))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the reconstruction MSE `maps`, and `perceptual` and `class` if they are on."""
        source_frames = batch["frames"][:, 0, 0]
        has_target = batch["valid"][:, 0, 1, None, None]  # a still is its own target
        target_frames = batch["frames"][:, 0, 1].where(has_target, source_frames)
        store = not (self.is_augmented and self.training)  # augmented frames do not recur
        source = self.feature_cache.get_maps(source_frames, store=store)
        target = self.feature_cache.get_maps(target_frames, store=store)
        if self.training and self.hparams["map_augmentation"]:
            source, target = augment_pairs(source, target, self.hparams["map_augmentation"])
        noise_std = self.hparams["noise"] if self.training else 0
        inputs = (add_noise(source, noise_std), add_noise(target, noise_std))
        terms = {}
        if self.head:
            reconstruction, encoded_target = self.network.reconstruct_target(*inputs)
            class_loss = self.cross_entropy(self.head(encoded_target), list(batch["study"]))
            terms["class"] = self.hparams["classification_weight"] * class_loss
        else:
            reconstruction = self.network(*inputs)
        terms["maps"] = functional.mse_loss(reconstruction.float(), target)
        if self.perceiver:
            perceptual_loss = compute_perceptual_loss(
                self.perceiver, reconstruction.float(), target
            )
            terms["perceptual"] = self.hparams["perceptual_weight"] * perceptual_loss
        return terms

    def predict(self, batch: Batch) -> dict[str, list[Any]]:
        """Return each video's metrics, predicted classes and keypoint file."""
        rows = [self._predict_video(inference) for inference in self._iter_inferences(batch)]
        return pd.DataFrame(rows).to_dict("list")

    def explain(self, batch: Batch) -> list[Picture]:
        """Plot the keypoints, the preprocessing, the reconstruction and the nearest neighbors.

        The images use masked frames, because the maps would otherwise reveal screen text.
        """
        inference = next(self._iter_inferences(batch))
        pictures = explain.create_video_pictures(inference, self.inputs.stride)
        if neighbors := self.estimator.neighbors:
            study, _, embeddings = self.embed_videos(batch | {"frames": get_model_frames(batch)})[0]
            class_names = self.categories.names if self.categories else ()
            pictures.append(explain.plot_neighbors(neighbors, study, embeddings, class_names))
        return pictures

    def embed_videos(self, batch: Batch) -> list[VideoEmbeddings]:
        """Return the frame embeddings and the class index of each video in `batch`."""
        videos = []
        for inference in self._iter_inferences(batch):
            study = inference.study
            class_index = self.categories.get_index(study.category) if self.categories else np.nan
            embeddings = inference.compute_embeddings(self.untrained)
            videos.append(VideoEmbeddings(study, class_index, embeddings))
        return videos

    def get_export_spec(self) -> ExportSpec:
        return descriptions.create_export_spec(self)

    def describe_protocol(self) -> str:
        return descriptions.describe_protocol(self)

    def adapt_state_dict(self, content: dict[str, Any]) -> dict[str, Any]:
        """Initialize the head from the checkpoint's RefineNet, if the checkpoint has no head."""
        state_dict = super().adapt_state_dict(content)
        if not self.hparams["classification_weight"]:
            return state_dict
        require(self.head, "loading weights with a classification_weight requires `classes`")
        assert self.head
        initial_state = self.head.create_initial_state(state_dict)
        stored_classes = content.get("hyper_parameters", self.hparams)["classes"]
        require(
            initial_state.keys().isdisjoint(state_dict)
            or tuple(stored_classes) == tuple(self.hparams["classes"]),
            f"the checkpoint's head has the classes {stored_classes}, got --model.classes "
            f"{self.hparams['classes']}; keep them and their order",
        )
        return initial_state | state_dict

    def settings_from(self, data: EchoDataModule) -> dict[str, Any]:
        """Infer `classes` if it is not set and the training studies have several categories."""
        labeled_studies = [study for study in data.studies["train"] if study.category]
        if self.categories or len({study.category for study in labeled_studies}) < 2:
            return {}
        return {"classes": categories.infer_class_names(labeled_studies)}

    def prepare_fit(self, data: EchoDataModule) -> None:
        validate_training_data(self, data)
        self.is_augmented = data.augment != Augment()
        super().prepare_fit(data)
        if self.head and self.categories:
            self.cross_entropy = BalancedCrossEntropy(self.categories, data.studies["train"])

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self.is_fit_validation = self.trainer.state.fn == "fit"

    def on_validation_end(self) -> None:
        super().on_validation_end()
        self.is_fit_validation = False

    def train(self, mode: bool = True) -> Self:
        """Set the mode. The two frozen encoders stay in eval mode."""
        super().train(mode)
        self.untrained.eval()
        if self.perceiver:
            self.perceiver.eval()
        return self

    @property
    def feature_cache(self) -> FeatureMapCache:
        return get_shared_cache(self.physics, self.hparams["shrink"])

    def _iter_inferences(self, batch: Batch) -> Iterator[VideoInference]:
        """Yield the inference state of each video in `batch`."""
        for index, study in enumerate(batch["study"]):
            valid = batch["valid"][index, 0]
            yield VideoInference(
                study=study,
                recording=batch["recordings"][index, 0],
                frames=batch["frames"][index, 0, valid],
                frame_indices=batch["index"][index, 0, valid].tolist(),
                network=self.network,
                feature_cache=self.feature_cache,
                background_mode="none" if self.is_fit_validation else self.hparams["remove_static"],
            )

    def _predict_video(self, inference: VideoInference) -> dict[str, Any]:
        """Return one video's prediction row, in the column order of `predictions.csv`."""
        reconstruction_errors = inference.compute_reconstruction_errors()
        classification = {}
        if self.head and self.categories:
            probabilities = inference.compute_class_probabilities(self.head)
            classification = metrics.create_head_row(
                inference.study, probabilities, self.categories
            )
        if self.is_fit_validation:
            return classification | reconstruction_errors
        if neighbors := self.estimator.neighbors:
            embeddings = inference.compute_embeddings(self.untrained)
            suffix = "_neighbors" if self.head else ""
            classification |= metrics.predict_from_neighbors(
                inference.study, embeddings, neighbors, self.categories, suffix
            )
        return {
            **inference.compute_structure_metrics(self.hparams["tolerance"]),
            **classification,
            **reconstruction_errors,
            "files": inference.create_keypoint_file(),
        }
