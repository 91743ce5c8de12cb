"""Safe reading of weight files, and strict loading of state dicts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from echo_lightning.errors import UserError, require
from echo_lightning.weights import find_weights_file

MAX_REPORTED_MISMATCHES = 3


def read_weights_file(path: str | Path) -> dict[str, Any]:
    """Read a safetensors or `torch.save` file onto the CPU, without executing pickled code.

    Args:
        path: The file, or the name of a bundled model.

    Raises:
        UserError: If the file is missing, is damaged, or contains arbitrary Python objects.
    """
    path = find_weights_file(path)
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # A damaged pickle can raise nearly any exception type.
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain values"
        ) from error


def extract_state_dict(checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """Return the tensors of a checkpoint or bare state dict, without DataParallel's key prefix."""
    state_dict = checkpoint.get("state_dict", checkpoint)
    return {key.removeprefix("module."): tensor for key, tensor in state_dict.items()}


def read_state_dict(path: str | Path) -> dict[str, Tensor]:
    """Read the state dict from a checkpoint or a bare weights file."""
    return extract_state_dict(read_weights_file(path))


def load_strict_state_dict(
    module: nn.Module, state_dict: Mapping[str, Tensor], source: str, hint: str
) -> None:
    """Load `state_dict` into `module` only if every key and shape matches.

    A non-strict load would silently leave layers randomly initialized.

    Args:
        module: Module to load into. It is unchanged if there is a mismatch.
        state_dict: Tensors to load.
        source: Where the tensors came from, for the error message.
        hint: How to fix a mismatch, for the error message.

    Raises:
        UserError: If a key is missing or unexpected, or a shape differs.
    """
    expected = module.state_dict()
    mismatches = [f"{key} is missing" for key in expected if key not in state_dict]
    mismatches += [f"{key} is not in the model" for key in state_dict if key not in expected]
    mismatches += [
        f"{key} is {list(state_dict[key].shape)}, not {list(tensor.shape)}"
        for key, tensor in expected.items()
        # The state of a post-fit estimator is not a tensor, and its size depends on the data.
        if key in state_dict
        and isinstance(tensor, Tensor)
        and state_dict[key].shape != tensor.shape
    ]
    summary = "; ".join(mismatches[:MAX_REPORTED_MISMATCHES])
    if len(mismatches) > MAX_REPORTED_MISMATCHES:
        summary += f" and {len(mismatches) - MAX_REPORTED_MISMATCHES} more"
    require(not mismatches, f"{source} does not fit the model ({summary}); {hint}")
    module.load_state_dict(state_dict)
