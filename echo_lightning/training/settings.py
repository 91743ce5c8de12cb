"""Validation of model hyperparameters, which come unchecked from flags, configs and sweeps."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule

from echo_lightning.errors import require

# A hyperparameter whose name has one of these suffixes has the same valid range in every model.
POSITIVE_SUFFIXES = ("width", "widths", "depth", "heads", "_size", "_lr", "std")
NON_NEGATIVE_SUFFIXES = ("_weight", "_epochs", "_sparsity")


def require_ranges(
    settings: Mapping[str, Any], positive: Collection[str] = (), not_negative: Collection[str] = ()
) -> None:
    """Validate the ranges of hyperparameters, selected by name or by name suffix.

    Names that end in one of `POSITIVE_SUFFIXES` or `NON_NEGATIVE_SUFFIXES` are always checked,
    and those that end in `dropout` must be in [0, 1). A value of None is skipped.

    Args:
        settings: Hyperparameter values by name.
        positive: Further names whose value, or every element of it, must be greater than 0.
        not_negative: Further names whose value must be at least 0.

    Raises:
        UserError: If a value is out of range.
    """
    for name, value in settings.items():
        if value is None:
            continue
        if name.endswith(POSITIVE_SUFFIXES) or name in positive:
            is_positive = np.size(value) > 0 and np.min(value) > 0
            require(is_positive, f"--model.{name} must be greater than 0, got {value}")
        if name.endswith(NON_NEGATIVE_SUFFIXES) or name in not_negative:
            require(value >= 0, f"--model.{name} must not be negative, got {value}")
        if name.endswith("dropout"):
            require(0 <= value < 1, f"--model.{name} must be in [0, 1), got {value}")


def reject_unused_hyperparameters(
    model: LightningModule, names: Collection[str], prerequisite: str
) -> None:
    """Reject non-default values of hyperparameters that the current configuration ignores.

    Args:
        model: Model whose `hparams` are compared with the defaults of its constructor.
        names: Hyperparameters that have no effect in this configuration.
        prerequisite: The option that would enable them, for the error message, such as
            "--model.target ef".

    Raises:
        UserError: If one of `names` differs from its default.
    """
    defaults = get_default_hyperparameters(model)
    for name in names:
        value = model.hparams[name]
        default = defaults[name]
        require(
            np.array_equal(value, default),
            f"--model.{name} has no effect without {prerequisite}; "
            f"got {value}, expected the default {default}",
        )


def get_default_hyperparameters(model: LightningModule) -> dict[str, Any]:
    """Return the defaults of the constructor of `model`, and of those it passes `**kwargs` to."""
    return {
        name: parameter.default
        for cls in type(model).__mro__
        if issubclass(cls, LightningModule)
        for name, parameter in inspect.signature(cls).parameters.items()
    }
