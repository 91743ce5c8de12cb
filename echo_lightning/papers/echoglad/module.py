"""The EchoGLAD LightningModule: hyperparameters, losses and predictions."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from echo_lightning.cardiac import calipers, contours, plausibility
from echo_lightning.data.batch import Batch
from echo_lightning.data.display import get_model_frames
from echo_lightning.data.sampling import Inputs
from echo_lightning.errors import require
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.papers.echoglad import explain, heatmaps, metrics
from echo_lightning.papers.echoglad.features import (
    FeatureExtractor,
    FeaturePyramidExtractor,
    PoolingExtractor,
    UNetExtractor,
)
from echo_lightning.papers.echoglad.graph import (
    GridHierarchy,
    ParentAssignment,
    get_neighbor_tables,
)
from echo_lightning.papers.echoglad.network import LandmarkNetwork
from echo_lightning.training.export_spec import ExportSpec
from echo_lightning.training.module import EchoModule
from echo_lightning.training.optimisation import Optimisation, Optimizer, Schedule
from echo_lightning.training.quality import INSTABILITY, QualitySignals
from echo_lightning.training.settings import reject_unused_hyperparameters, require_ranges
from echo_lightning.training.steps import require_finite

LOSS_FUNCTIONS = {
    "paper": heatmaps.compute_paper_losses,
    "softmax": heatmaps.compute_softmax_losses,
}
MIN_IMAGE_SIZE = 8
MIN_SPREAD = 1e-4  # as a fraction of the image size; keeps the logarithm finite


class EchoGLAD(EchoModule):
    """Wall thickness and cavity diameter, from one frame. The defaults are the paper's.

    Args:
        views: The view to measure, as a list of one.
        size: The height and width, in pixels, that frames are resized to.
        crop: The height and width that frames are center-cropped or padded to before resizing.
        features: The feature extractor: the paper's `unet`; its ablations, `average` and `plain`;
            or a timm `backbone`.
        stem_width: Channels of the `unet` at full resolution. They double at each coarser scale.
        backbone: Not in the paper: the name of a convolutional timm model, with its weights' tag.
        encoder_depth: The number of the backbone's scales to use.
        pretrained: Whether to download the backbone's pretrained weights.
        weights: A file of backbone weights to load instead of the download.
        levels: The number of coarse grids, of sizes 2, 4, 8, ...; by default, all below `size`.
        graph: Pass messages over the `full` hierarchy, over the `pixels` grid only, or `none`.
        parents: Connect each pixel to the cell that contains it (`aligned`), or to the misaligned
            cell that the authors' code uses (`release`).
        node_width: Features of each node. The heads' layers have 1/4 and 1/8 as many.
        layers: The number of graph convolutions.
        channel_dropout: The channel dropout probability in the stem.
        dropout: The dropout probability in the graph layers and the heads.
        loss: The `paper`'s losses, or, not in the paper, `softmax` losses with subpixel labels.
        supervise: Compute the losses on `all` grids, or on the `pixels` grid only.
        coordinate_weight: The weight of the loss on the landmarks' expected coordinates.
        optimizer: `adam` adds weight decay to the gradient; `adamw` decouples it.
        lr: The learning rate.
        weight_decay: The weight decay coefficient; see `optimizer`.
        schedule: Halve `lr` on a `plateau` of the mean percentage error, or follow a `cosine`.
        patience: The number of validations without a 1% improvement that count as a plateau.
    """

    paper = "echoglad"
    task = metrics.CALIPER_TASK
    requires_float32_inputs = True

    def __init__(
        self,
        views: tuple[str, ...] = ("PLAX",),
        size: int = 224,
        crop: int | None = None,
        features: Literal["unet", "average", "plain", "backbone"] = "unet",
        stem_width: int = 4,
        backbone: str = "resnet18.a1_in1k",
        encoder_depth: int = 4,
        pretrained: bool = True,
        weights: str | None = None,
        levels: int | None = None,
        graph: Literal["full", "pixels", "none"] = "full",
        parents: ParentAssignment = "aligned",
        node_width: int = 128,
        layers: int = 3,
        channel_dropout: float = 0.1,
        dropout: float = 0.5,
        loss: Literal["paper", "softmax"] = "paper",
        supervise: Literal["all", "pixels"] = "all",
        coordinate_weight: float = 10.0,
        optimizer: Optimizer = "adam",
        lr: float = 1e-3,
        weight_decay: float = 1e-4,
        schedule: Schedule = "plateau",
        patience: int = 2,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self._validate_hyperparameters()
        self.inputs = Inputs(
            views, size, 1, sampling="marked", labels=("landmarks",), crop_size=crop
        )
        self.optimisation = Optimisation(
            optimizer, lr, weight_decay, schedule, patience, self.task.monitor("mpe"), min_lr=1e-6
        )

        level_count = levels or _compute_max_levels(size)
        coarse_sizes = [2**level for level in range(1, level_count + 1)]
        require(
            parents == "aligned" or 2 * coarse_sizes[-1] >= size,
            f"--model.parents release needs --model.levels null, got {levels}",
        )
        all_sizes = (*coarse_sizes, size)
        graph_sizes = all_sizes if graph == "full" else (size,)
        extractor: FeatureExtractor
        if features == "unet":  # keeps its full depth even if the graph has only the pixel grid
            extractor = UNetExtractor(all_sizes, stem_width, channel_dropout)
        elif features == "backbone":
            extractor = FeaturePyramidExtractor(graph_sizes, backbone, encoder_depth, node_width)
        else:
            use_convolutions = {"average": False, "plain": True}[features]
            extractor = PoolingExtractor(graph_sizes, node_width, channel_dropout, use_convolutions)
        extractor.to(memory_format=torch.channels_last)
        self.network = LandmarkNetwork(
            extractor,
            project_features=features == "unet",
            hierarchy=GridHierarchy(graph_sizes, parents),
            width=node_width,
            layer_count=0 if graph == "none" else layers,
            dropout=dropout,
        )

    def forward(self, frames: Tensor) -> list[Tensor]:
        """Compute the heatmap logits of the four landmarks on every grid.

        Args:
            frames: (N, S, S) uint8 gray levels.

        Returns:
            (N, 4, G, G) logits for each grid size G, from coarse to fine. The last G is S.
        """
        return self.network(frames[:, None].to(self.dtype) / 255)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        grid_logits = self(batch["frames"][:, 0, 0])
        if self.hparams["supervise"] == "pixels":
            grid_logits = grid_logits[-1:]
        compute_losses = LOSS_FUNCTIONS[self.hparams["loss"]]
        heatmap_loss, coordinate_loss = compute_losses(
            grid_logits, batch["landmarks"][:, 0].float(), batch["absent"][:, 0]
        )
        return {
            "heatmaps": heatmap_loss,
            "coordinates": self.hparams["coordinate_weight"] * coordinate_loss,
        }

    def predict(self, batch: Batch) -> dict[str, list[Any]]:
        landmarks, spreads = self._predict_landmarks(batch)
        labels = batch["landmarks"][:, 0]
        is_cropped = labels.isfinite().all(2) & ~heatmaps.is_inside_image(labels, self.inputs.size)
        rows = []
        for index, cropped_count in enumerate(is_cropped.sum(1).tolist()):
            row = metrics.create_prediction_row(
                batch["recordings"][index, 0],
                int(batch["index"][index, 0, 0]),
                landmarks[index],
                spreads[index],
                self.metadata.baseline,
            )
            reason = ""
            if cropped_count:
                reason = f"{cropped_count} labelled landmarks lie outside the crop"
            rows.append(row | {"reason": reason})
        return pd.DataFrame(rows).to_dict("list")

    def explain(self, batch: Batch) -> list[Picture]:
        grid_logits = self(get_model_frames(batch)[:, 0, 0])
        landmarks, _ = self._decode_landmarks(batch, grid_logits[-1])
        probabilities = [
            heatmaps.compute_probabilities(logits)[0].cpu().numpy() for logits in grid_logits
        ]
        frame_index = int(batch["index"][0, 0, 0])
        return [
            explain.plot_calipers(batch["recordings"][0, 0], frame_index, landmarks[0]),
            explain.plot_heatmaps(batch["frames"][0, 0, 0].cpu().numpy(), probabilities),
        ]

    def measure_quality(self, batch: Batch) -> list[QualitySignals]:
        """Report the log spread of the heatmaps, which is high if the landmarks are uncertain."""
        _, spreads = self._predict_landmarks(batch)
        return [
            QualitySignals(recording, {INSTABILITY: float(np.log(max(spread, MIN_SPREAD)))})
            for recording, spread in zip(batch["recordings"][:, 0], spreads, strict=True)
        ]

    def check_measurements(self, batch: Batch, predictions: pd.DataFrame) -> Iterator[str]:
        landmarks, _ = self._predict_landmarks(batch)
        for recording, points in zip(batch["recordings"][:, 0], landmarks, strict=True):
            header = recording.header
            yield from plausibility.check_calipers(
                points, header.pixel_size, bool(header.spacing), recording.display_mask
            )

    def get_export_spec(self) -> ExportSpec:
        get_neighbor_tables(self.network.hierarchy)  # fills the cache, which tracing cannot do

        def compute_outputs(frames: Tensor) -> dict[str, Tensor]:
            logits = self(frames)[-1]
            landmarks = (heatmaps.compute_soft_argmax(logits) + 0.5) / self.inputs.size
            return {"landmarks": landmarks, "heatmaps": heatmaps.compute_probabilities(logits)}

        names = ", ".join(calipers.LANDMARK_NAMES)
        return ExportSpec(
            compute_outputs,
            {
                "landmarks": f"(x, y) from 0 at the top left corner to 1 at the opposite: {names}",
                "heatmaps": "Each landmark's probability at each pixel, which sums to 1",
            },
            ("Mapping of the landmarks to the recording, and the lengths between them",),
            takes_single_frames=True,
        )

    def describe_protocol(self) -> str:
        return (
            f"The model sees {self.inputs.describe_protocol()}. Its points are taken back to the "
            "original image, and scored there against the labels as they were given."
        )

    def _predict_landmarks(self, batch: Batch) -> tuple[list[contours.Points], np.ndarray]:
        """Run the network, and decode its finest grid with `_decode_landmarks`."""
        return self._decode_landmarks(batch, self(batch["frames"][:, 0, 0])[-1])

    def _decode_landmarks(
        self, batch: Batch, logits: Tensor
    ) -> tuple[list[contours.Points], np.ndarray]:
        """Convert the pixel grid's (N, 4, S, S) `logits` to landmarks in the original images.

        Returns:
            Each sample's (4, 2) landmarks, as (x, y) pixels of its recording; and the (N,) mean
            spread of its heatmaps, as a fraction of S.
        """
        require_finite(logits, "landmark")
        points = heatmaps.compute_soft_argmax(logits).double().cpu().numpy()
        spreads = heatmaps.compute_spread(logits).double().cpu().numpy()
        transforms = batch["placement"][:, 0].double().cpu().numpy()
        landmarks = list(map(contours.apply_inverse_affine, points, transforms))
        return landmarks, spreads.mean(1) / self.inputs.size

    def _validate_hyperparameters(self) -> None:
        """Reject values that are out of range, or that the selected architecture ignores."""
        views = self.hparams["views"]
        require(len(views) == 1, f"--model.views takes one view, such as [PLAX]; got {list(views)}")
        size = self.hparams["size"]
        require(
            size >= MIN_IMAGE_SIZE, f"--model.size must be at least {MIN_IMAGE_SIZE}, got {size}"
        )
        require_ranges(self.hparams, positive=("crop", "levels", "layers"))
        levels = self.hparams["levels"]
        max_levels = _compute_max_levels(size)
        require(
            levels is None or levels <= max_levels,
            f"--model.levels is at most {max_levels} for --model.size {size}, got {levels}",
        )

        if self.hparams["features"] == "backbone":
            reject_unused_hyperparameters(self, ("channel_dropout",), "another --model.features")
        else:
            reject_unused_hyperparameters(
                self, ("backbone", "encoder_depth", "weights"), "--model.features backbone"
            )
        if self.hparams["features"] != "unet":
            reject_unused_hyperparameters(self, ("stem_width",), "--model.features unet")
        if self.hparams["graph"] != "full":
            reject_unused_hyperparameters(self, ("parents",), "--model.graph full")


def _compute_max_levels(image_size: int) -> int:
    """Return the number of grid sizes 2, 4, 8, ... that are less than `image_size`."""
    return (image_size - 1).bit_length() - 1
