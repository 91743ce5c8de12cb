"""The ONNX graph of GEMTrans: the encoder and the heads, without the prototypes."""

from typing import TYPE_CHECKING

from torch import Tensor

from echo_lightning.nn.auxiliary_losses import assemble_patches
from echo_lightning.training.export_spec import CLIP_AVERAGING, EF_DESCRIPTION, ExportSpec

if TYPE_CHECKING:
    from echo_lightning.papers.gemtrans.module import GEMTrans


def create_export_spec(model: "GEMTrans") -> ExportSpec:
    """Return the spec of a graph with an output for each target of `model`."""
    outputs = {}
    stages = []
    if "ef" in model.targets:
        outputs["ef"] = EF_DESCRIPTION
        stages.append(CLIP_AVERAGING)
    if "category" in model.targets:
        outputs["logits"] = f"One logit per class: {', '.join(model.classes.names)}"
        stages.append(
            "Averaging of the logits over clips and over pairings of videos, and the softmax"
        )
    if "segmentation" in model.targets:
        outputs["mask_logits"] = "A grid of logits for each frame, positive inside the cavity"
        stages.append("Resizing of the mask logits to the recording, and thresholding")
    if "reconstruction" in model.targets:
        outputs["embedding"] = "The encoder's embedding of the unmasked clips"
    if model.estimator.levels:
        stages.append("The prototype classifiers")

    def compute_outputs(frames: Tensor, valid: Tensor) -> dict[str, Tensor]:
        prediction, output = model(frames, valid)
        values = {"ef": 100 * prediction, "embedding": output.study_embedding}
        if "logits" in outputs:
            values["logits"] = model.compute_category_logits(prediction, output)
        if "mask_logits" in outputs:
            values["mask_logits"] = assemble_patches(model.mask_head(output.patch_tokens))
        return {name: values[name] for name in outputs}

    return ExportSpec(compute_outputs, outputs, tuple(stages))
