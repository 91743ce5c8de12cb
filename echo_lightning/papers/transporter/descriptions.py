"""The Transporter's ONNX outputs and evaluation protocol, as exports and reports state them."""

from typing import TYPE_CHECKING

from torch import Tensor

from echo_lightning.papers.transporter.physics import REFERENCE_IMAGE_SIZE
from echo_lightning.training.export_spec import ExportSpec

if TYPE_CHECKING:
    from echo_lightning.papers.transporter.module import Transporter


def create_export_spec(model: "Transporter") -> ExportSpec:
    """Declare a graph from single frames to their keypoints, embedding and any class logits."""

    def compute_outputs(frames: Tensor) -> dict[str, Tensor]:
        encoded = model.network.encode_maps(model.feature_cache.compute_maps(frames).float())
        tensors = {"keypoints": encoded.points, "embedding": encoded.features.mean((2, 3))}
        return tensors | {"logits": model.head(encoded)} if model.head else tensors

    outputs = {
        "keypoints": "(x, y), from -1 at the center of a feature map's first pixel to 1 at its "
        f"last; the maps are {model.inputs.size // model.hparams['shrink']} pixels wide",
        "embedding": "The spatial mean of the features, which nearest neighbors compare",
    }
    stages = ["Mapping of the keypoints to the recording"]
    if (statistic := model.hparams["remove_static"]) != "none":
        stages.insert(0, f"Before the graph: subtraction of the video's {statistic} frame")
    if model.head and model.categories:
        outputs["logits"] = f"The frame's logits of {', '.join(model.categories.names)}"
        stages.append("Softmax of the mean logits of the video's frames")
    elif model.estimator.neighbors:
        stages.append("Classification by the nearest training frames")
    return ExportSpec(compute_outputs, outputs, tuple(stages), takes_single_frames=True)


def describe_protocol(model: "Transporter") -> str:
    """Describe how the predictions of `model` are computed."""
    supervision = "jointly with a classification head" if model.head else "without labels"
    description = (
        f"The model sees {model.inputs.describe_protocol()}. The networks were trained "
        f"{supervision}, on the training videos only. A keypoint detects a structure within "
        f"{model.hparams['tolerance']:g} pixels of a {REFERENCE_IMAGE_SIZE}-pixel frame."
    )
    if model.head:
        description += " A video's class is predicted from the mean of its frames' logits."
    if neighbors := model.estimator.neighbors:
        description += (
            f" {'For the controls and the severity, the' if model.head else 'The'} "
            f"{neighbors.neighbor_count} nearest frames of other patients vote on each frame, and "
            "a video's prediction pools the votes of all its frames."
        )
    return description
