"""Checks that a checkpoint matches a model, and initialization from another run's weights."""

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from echo_lightning.errors import require
from echo_lightning.nn.weights import load_strict_state_dict
from echo_lightning.training import checkpoint
from echo_lightning.training.metadata import TrainingMetadata
from echo_lightning.training.settings import get_default_hyperparameters

if TYPE_CHECKING:
    from echo_lightning.training.module import EchoModule


def get_class_path(cls: type) -> str:
    """Return the dotted name by which `cls` is imported."""
    return f"{cls.__module__}.{cls.__qualname__}"


def filter_init_arguments(cls: type, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the `settings` that `cls` accepts. A subclass may fix some of its base's arguments."""
    parameters = inspect.signature(cls).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return settings
    return {name: value for name, value in settings.items() if name in parameters}


def restore_metadata(model: "EchoModule", stored: dict[str, Any]) -> TrainingMetadata:
    """Return a checkpoint's training metadata, if it suits the class and settings of `model`.

    Args:
        model: The model that is being restored.
        stored: The checkpoint's `echo_lightning` entry, in the current format.
    """
    # Only names are compared: a script's class is in `__main__` or in its module, by how it ran.
    class_path = stored["class_path"]
    class_names = {cls.__name__ for cls in type(model).__mro__}
    require(
        not class_path or class_path.rpartition(".")[2] in class_names,
        f"the checkpoint belongs to {class_path}, got {get_class_path(type(model))}; load it with "
        "that class, or take only its weights with --init-from",
    )
    validate_view_order(model, stored["settings"].get("views"))
    # A hyperparameter that was added since has a default which preserves the earlier behavior.
    stored_settings = get_default_hyperparameters(model) | stored["settings"]
    changed_names = {
        name
        for name, value in model.hparams.items()
        if not np.array_equal(value, stored_settings.get(name))
    }
    for name in (*model.trained_settings, *model.fitted_settings):
        hint = " --trainer.max_epochs 0" if name in model.fitted_settings else ""
        require(
            name not in changed_names,
            f"the checkpoint was fitted with --model.{name} {stored_settings[name]}; to fit it "
            f"again, use `train` with --init-from CHECKPOINT{hint}",
        )
    metadata = TrainingMetadata.from_state_dict(stored)
    # Other settings change the predictions and their errors. Each EF method has its own margin.
    if changed_names - {"ef_method"}:
        metadata.ef_margins = {}
    return metadata


def initialize_from_checkpoint(
    model: "EchoModule", content: dict[str, Any], source: str, freeze_weights: bool = False
) -> None:
    """Load another run's weights for fine-tuning, together with its record of training files.

    Args:
        model: A new model. It will skip its pretraining and its pretrained backbone.
        content: A checkpoint, or a bare state dict.
        source: The file's path, for error messages.
        freeze_weights: Whether only the post-fit stages will run. The model then inherits the
            checkpoint's `fine_tuned` flag, and must have the same `trained_settings`.
    """
    hint = "use the experiment and the --model flags that it was trained with"
    load_strict_state_dict(model, model.adapt_state_dict(content), source, hint)
    validate_view_order(model, content.get("hyper_parameters", {}).get("views"))
    # pretrained.ckpt stores its lineage at the top level.
    stored = content.get(checkpoint.METADATA_KEY, content)
    lineage = {
        name: stored.get(name, empty) for name, empty in TrainingMetadata().get_lineage().items()
    }
    fine_tuned = True
    if freeze_weights:
        fine_tuned = stored["fine_tuned"]
        stored_settings = get_default_hyperparameters(model) | content["hyper_parameters"]
        for name in model.trained_settings:
            trained_value = stored_settings[name]
            require(
                model.hparams[name] == trained_value,
                f"changing --model.{name} from {trained_value} to {model.hparams[name]} needs "
                "--trainer.max_epochs of at least 1",
            )
    model.metadata = TrainingMetadata(**lineage, fine_tuned=fine_tuned, has_started_fit=True)


def validate_view_order(model: "EchoModule", trained_views: Sequence[str] | None) -> None:
    """Reject views in another order than in training, since weights belong to view positions."""
    trained_views = [view.upper() for view in trained_views or ()]
    common_views = [view for view in model.inputs.views if view in trained_views]
    require(
        common_views == [view for view in trained_views if view in common_views],
        f"the checkpoint was trained with --model.views [{','.join(trained_views)}], got "
        f"[{','.join(model.inputs.views)}]; keep its order",
    )
