"""timm backbones, with pretrained weights from the Hugging Face Hub or from a file."""

from typing import Any

import timm
import torch
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn
from torch import Tensor, nn

from echo_lightning.errors import UserError, require
from echo_lightning.nn.weights import load_strict_state_dict, read_state_dict

EXAMPLE_BACKBONE = "resnet18.a1_in1k"


class Encoder(nn.Module):
    """Multi-scale feature extractor for (N, 1, S, S) frames in [0, 1].

    Args:
        name: Name of a convolutional timm model.
        depth: Number of the model's scales to keep, from the finest.
        **options: Further arguments of `timm.create_model`.

    Attributes:
        feature_channels: Number of channels at each scale, from fine to coarse.

    Raises:
        UserError: If `name` is not a timm model with `depth` distinct scales.
    """

    def __init__(self, name: str, depth: int, **options: Any) -> None:
        super().__init__()
        require(
            timm.is_model(name),
            f"--model.backbone {name} is not a timm model, such as {EXAMPLE_BACKBONE}",
        )
        self.name = name
        self.options = {"features_only": True, "out_indices": tuple(range(depth)), **options}
        hint = f"use a convolutional network, such as {EXAMPLE_BACKBONE}"
        try:
            network: Any = timm.create_model(name, **self.options)
        except (TypeError, RuntimeError, AssertionError, IndexError) as error:
            raise UserError(
                f"--model.backbone {name} does not provide {depth} scales ({error}); "
                f"lower --model.encoder_depth or {hint}"
            ) from error
        strides = network.feature_info.reduction()
        require(
            len(set(strides)) == depth,
            f"--model.backbone {name} works at one scale (feature strides {strides}); {hint}",
        )
        self.network = network
        self.feature_channels: list[int] = network.feature_info.channels()
        self.normalize = InputNormalization(
            network.pretrained_cfg["mean"], network.pretrained_cfg["std"]
        )

    def forward(self, frames: Tensor) -> list[Tensor]:
        """Return one feature map per scale, from fine to coarse."""
        return self.network(self.normalize(frames))

    def defer_stem_activation(self) -> None:
        """Apply a ResNet's first ReLU after its max pooling, to a quarter as many values.

        The finest feature map then lacks that activation. The other maps and all gradients are
        exactly the same. Other networks are not changed.
        """
        layers = dict(self.network.named_children())
        activation = layers.get("act1")
        pooling = layers.get("maxpool")
        if isinstance(activation, nn.ReLU) and isinstance(pooling, nn.MaxPool2d):
            self.network.act1 = nn.Identity()
            self.network.maxpool = nn.Sequential(pooling, activation)

    def load_pretrained(self, weights_path: str | None) -> None:
        """Load pretrained weights from `weights_path`, or download them if it is None."""
        self.network.load_state_dict(
            get_pretrained_state_dict(self.name, weights_path, **self.options)
        )


class InputNormalization(nn.Module):
    """Converts (N, 1, S, S) frames in [0, 1] to normalized RGB in channels-last memory format.

    Args:
        mean: Per-channel mean of the pretraining data.
        std: Per-channel standard deviation of the pretraining data.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(std)[:, None, None], persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        return ((frames - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


def load_pretrained_vit(vit: VisionTransformer, model_name: str, weights_path: str | None) -> None:
    """Load pretrained weights into a vision transformer, without the classification head.

    Args:
        vit: Network to load into. It must have the width of `model_name`, but may have fewer
            blocks, or a different image or patch size.
        model_name: Name of the pretrained timm model.
        weights_path: File with that model's weights, or None to download them.

    Raises:
        UserError: If the weights cannot be read or do not match `vit`.
    """
    state_dict: dict[str, Any]
    if weights_path:
        state_dict = read_state_dict(weights_path)
        source = f"--model.weights {weights_path}"
    else:
        state_dict = download_state_dict(model_name)
        source = f"the pretrained {model_name}"
    hint = f"it must be timm's {model_name} at its original width"
    try:
        # Resamples the position embeddings and the patch embedding's kernel.
        state_dict = checkpoint_filter_fn(state_dict, vit)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{source} does not fit the model; {hint}") from error

    def is_key_used(key: str) -> bool:
        submodule_name, _, suffix = key.partition(".")
        if submodule_name == "blocks":
            block_index = int(suffix.split(".")[0])
            return block_index < len(vit.blocks)
        return submodule_name != "head"

    state_dict = {key: tensor for key, tensor in state_dict.items() if is_key_used(key)}
    load_strict_state_dict(vit, state_dict, source, hint)


def get_pretrained_state_dict(
    model_name: str, weights_path: str | None, **options: Any
) -> dict[str, Any]:
    """Return the pretrained state dict of `timm.create_model(model_name, **options)`.

    Args:
        model_name: Name of a timm model.
        weights_path: File with the weights of the unmodified model, or None to download them.
        **options: Arguments of `timm.create_model`, to which timm adapts the weights.

    Raises:
        UserError: If the weights cannot be read or do not match the model.
    """
    if weights_path is None:
        return download_state_dict(model_name, **options)
    # timm renames and resamples weights for `options`, but can ignore missing keys, so the file
    # is first validated against the unmodified model.
    reference_model = timm.create_model(model_name, num_classes=0)
    state_dict = read_state_dict(weights_path)
    load_strict_state_dict(
        reference_model,
        {key: state_dict[key] for key in reference_model.state_dict() if key in state_dict},
        source=f"--model.weights {weights_path}",
        hint=f"it must be timm's {model_name}",
    )
    model = timm.create_model(
        model_name, pretrained=True, pretrained_cfg_overlay={"state_dict": state_dict}, **options
    )
    return model.state_dict()


def download_state_dict(model_name: str, **options: Any) -> dict[str, Any]:
    """Download, or read from the Hub's cache, the state dict of a timm model built with `options`.

    Raises:
        UserError: If the download fails.
    """
    try:
        return timm.create_model(model_name, pretrained=True, **options).state_dict()
    except Exception as error:  # The Hub client's exceptions have no common base class.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"could not download the pretrained {model_name} ({cause}). Download "
            f"model.safetensors from huggingface.co/timm/{model_name} on another machine and "
            "pass it as --model.weights FILE"
        ) from error
