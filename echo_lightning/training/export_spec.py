"""The declaration of a model's ONNX graph: its inputs, its outputs and the stages outside it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from echo_lightning.data.sampling import Inputs
from echo_lightning.errors import UserError, require

if TYPE_CHECKING:
    from echo_lightning.training.module import EchoModule

CLIP_AVERAGING = "Averaging of the outputs over a video's clips, and then over a study's videos"
EF_DESCRIPTION = "The ejection fraction of the clip, in percent"


@dataclass(frozen=True)
class ExportSpec:
    """The part of a model that `to_onnx` exports.

    Attributes:
        compute_outputs: Maps the graph's inputs to a tensor for each name in `outputs`, with the
            batch axis first. Any further entries are not exported.
        outputs: The meaning and unit of each output, by name.
        external_stages: The model's steps from these outputs to its predictions.
        takes_single_frames: Whether the only input is (N, S, S) `frames`. Otherwise the inputs are
            a batch's (N, K, T, S, S) `frames` and (N, K, T) `valid`.
    """

    compute_outputs: Callable[..., Mapping[str, Any]]
    outputs: Mapping[str, str]
    external_stages: tuple[str, ...] = ()
    takes_single_frames: bool = False

    def create_example_inputs(self, inputs: Inputs, batch_size: int) -> tuple[Tensor, ...]:
        """Return a deterministic tensor for each input of the graph."""
        if not self.takes_single_frames:
            return create_example_clips(inputs, batch_size)
        frames, _ = create_example_clips(Inputs(inputs.views[:1], inputs.size, 1), batch_size)
        return (frames.flatten(0, 2),)


class _ClipBatch(dict[str, Tensor]):
    """A batch that has only the entries which are inputs of the graph."""

    def __missing__(self, key: str) -> NoReturn:
        raise UserError(
            f"the model reads batch[{key!r}], but an ONNX graph receives only frames and valid; "
            "override get_export_spec"
        )


def create_default_spec(model: "EchoModule") -> ExportSpec:
    """Return the spec of the tensors that `model.predict` returns, by running it on one clip."""

    def predict_clips(frames: Tensor, valid: Tensor) -> Mapping[str, Any]:
        batch: Any = _ClipBatch(frames=frames, valid=valid)
        return model.predict(batch)

    example = [tensor.to(model.device) for tensor in create_example_clips(model.inputs, 1)]
    outputs = {
        name: EF_DESCRIPTION if name == "ef" else f"The clip's value of the column {name}"
        for name, column in predict_clips(*example).items()
        if isinstance(column, Tensor)
    }
    require(outputs, "the model's predict returns no tensor to export; override get_export_spec")
    return ExportSpec(predict_clips, outputs, (CLIP_AVERAGING,))


def create_example_clips(inputs: Inputs, batch_size: int) -> tuple[Tensor, Tensor]:
    """Return deterministic `frames` and `valid`, with speckle in a sector on a black background.

    The second sample's clips are padded. The third lacks its last view, if there are several.
    """
    generator = torch.Generator().manual_seed(batch_size)
    size = inputs.size
    shape = (batch_size, len(inputs.views), inputs.frames)
    coarse_images = torch.rand(math.prod(shape), 1, 6, 6, generator=generator)
    images = functional.interpolate(coarse_images, size, mode="bilinear").view(*shape, size, size)
    images *= 128 + 127 * torch.rand(images.shape, generator=generator)
    coordinates = torch.arange(size)
    is_in_sector = 2 * (coordinates - size / 2).abs() <= coordinates[:, None]
    valid = torch.ones(shape, dtype=torch.bool)
    valid[1:2, :, (inputs.frames + 1) // 2 :] = False
    valid[2:3, -1] = len(inputs.views) == 1
    return images.byte() * is_in_sector * valid[..., None, None], valid
