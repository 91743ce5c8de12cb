"""The metadata of an ONNX file. It contains no patient hash, image statistics or path."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from echo_lightning import __version__
from echo_lightning.training.export_spec import ExportSpec

if TYPE_CHECKING:
    from echo_lightning.training.module import EchoModule

INPUT_DESCRIPTIONS = (
    "Gray levels from 0 to 255, which the graph normalizes",
    "False for padded frames and missing views, whose gray levels are 0. Padding follows a clip's "
    "frames, and each sample needs at least one valid frame",
)


def create_metadata(
    model: "EchoModule", spec: ExportSpec, input_names: Sequence[str], output_names: Sequence[str]
) -> dict[str, str]:
    """Return the file's metadata. Values other than strings are encoded as JSON.

    Args:
        model: The exported model.
        spec: Its export specification.
        input_names: The names of the graph's inputs, in order.
        output_names: The names of its outputs, in the order of `spec.outputs`.
    """
    inputs = model.inputs
    trained_on = model.metadata.trained_on
    values: dict[str, Any] = {
        "echo_lightning_version": __version__,
        "model": type(model).__name__,
        "dataset": trained_on.get("dataset"),
        "synthetic": model.metadata.synthetic,
        "license": model.metadata.license or None,
        "input_spec": {
            "views": inputs.views,
            "size": inputs.size,
            "crop_size": inputs.crop_size,
            "frames": inputs.frames,
            "stride": inputs.stride,
            "sampling": inputs.sampling,
            "frame_selection": inputs.frame_sampler.describe_protocol(),
            "preprocessing": list_preprocessing_steps(model),
        },
        "inputs": dict(zip(input_names, INPUT_DESCRIPTIONS, strict=False)),
        "outputs": dict(zip(output_names, spec.outputs.values(), strict=True)),
        "external_stages": list_external_stages(model, spec),
        "ef_margins": model.metadata.ef_margins or None,
    }
    return {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in values.items()
        if value not in (None, "")
    }


def list_preprocessing_steps(model: "EchoModule") -> list[str]:
    """Return the steps from a decoded frame to the graph's input."""
    inputs = model.inputs
    steps = [
        "Convert to 8-bit grayscale",
        "Crop a screen capture to its sector, with margins like those of the training images",
    ]
    if crop_size := inputs.crop_size:
        steps.append(f"Center-crop or zero-pad to {crop_size} × {crop_size} pixels")
    steps.append(
        f"Resize to {inputs.size} × {inputs.size} pixels: by area averaging if neither axis is "
        "enlarged, and otherwise bilinearly"
    )
    return steps


def list_external_stages(model: "EchoModule", spec: ExportSpec) -> list[str]:
    """Return every stage of the model's predictions that is not in the graph, in order."""
    stages = ["Decoding, cropping, resizing and frame selection", *spec.external_stages]
    if model.metadata.ef_margins:
        stages.append("The EF interval, whose half-widths in EF points are in ef_margins")
    return [*stages, "The image quality and plausibility checks of analyze"]
