"""The weights that `--init-from` transfers to a model with other heads, views or frames."""

from collections.abc import Mapping
from typing import Any

from torch.nn import functional

from echo_lightning.papers.gemtrans.hyperparameters import list_targets

ESTIMATOR_KEY = "_extra_state"  # torch's key for `get_extra_state`


def adapt_weights(
    weights: Mapping[str, Any],
    source_hparams: Mapping[str, Any] | None,
    initial_weights: Mapping[str, Any],
    hparams: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the source's encoder, with each of its heads that has the same meaning in the model.

    Args:
        weights: The source's state dict. An encoder of other dimensions is left to fail loading.
        source_hparams: Its hyperparameters; None for a bare state dict, such as `pretrained.ckpt`.
        initial_weights: The new model's state dict, which supplies everything else.
        hparams: The new model's hyperparameters.
    """
    adapted = {key: x for key, x in initial_weights.items() if not _is_encoder_weight(key)}
    adapted |= {key: x for key, x in weights.items() if _is_encoder_weight(key)}
    _adapt_positions(adapted, initial_weights)

    source_head_names = _map_heads(source_hparams or hparams)
    for meaning, name in _map_heads(hparams).items():
        keys = {
            key: source_head_names.get(meaning, "") + key.removeprefix(name)
            for key in initial_weights
            if key.startswith(f"{name}.")
        }
        if all(
            source_key in weights and weights[source_key].shape == initial_weights[key].shape
            for key, source_key in keys.items()
        ):
            adapted |= {key: weights[source_key] for key, source_key in keys.items()}
    if ESTIMATOR_KEY in weights and source_head_names == _map_heads(hparams):
        adapted[ESTIMATOR_KEY] = weights[ESTIMATOR_KEY]
    return adapted


def _is_encoder_weight(key: str) -> bool:
    """Exclude the statistics of `normalise_frames`, which only one of the two models may have."""
    return key.startswith("encoder.") and not key.startswith("encoder.norm.")


def _map_heads(hparams: Mapping[str, Any]) -> dict[Any, str]:
    """Return the attribute name of each head that a model may have, by the head's meaning."""
    targets = list_targets(hparams)
    names = ("encoder.norm", "class_head", "mask_head", "area_head", "reconstruction.decoder")
    heads: dict[Any, str] = {name: name for name in names}
    if "ef" in targets:
        heads["ef"] = "head"
    if "category" in targets:
        heads[tuple(hparams["classes"] or ())] = "category_head" if "ef" in targets else "head"
    return heads


def _adapt_positions(weights: dict[str, Any], initial_weights: Mapping[str, Any]) -> None:
    """Reinitialize the positions of another number of views, and resample those of frames."""
    for key in weights.keys() & {"encoder.video.positions", "encoder.temporal.positions"}:
        positions = weights[key]
        _, length, width = initial_weights[key].shape
        if positions.shape[1] == length or positions.shape[2] != width:
            continue
        weights[key] = initial_weights[key].clone()
        if key == "encoder.temporal.positions":
            weights[key][:, :1] = positions[:, :1]  # the class token's
            resampled = functional.interpolate(positions[:, 1:].mT, length - 1, mode="linear")
            weights[key][:, 1:] = resampled.mT
