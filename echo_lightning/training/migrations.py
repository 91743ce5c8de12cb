"""Migrations of checkpoint metadata and hyperparameters from earlier formats."""

from typing import Any

from echo_lightning.cardiac.ejection import select_method
from echo_lightning.cardiac.volumes import VolumeMethod
from echo_lightning.evaluation.conformal import REGRESSION_METHOD, format_protocol

# The method of each dataset's EF labels. Format 1 did not record it.
FORMAT_1_EF_METHODS: dict[str, VolumeMethod] = {
    "camus": "shared-height",
    "echonet-dynamic": "textbook",
    "echonet-pediatric": "area-length",
}
# The (old, new) value of a hyperparameter, by paper and name. The old values are no longer valid.
RENAMED_VALUES = {
    "echognn": {"schedule": ("constant", "step")},
    "transporter": {"schedule": ("constant", "step")},
    "pulseheart": {"monitor": ("log_loss", "balanced_log_loss")},
}


def migrate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's `echo_lightning` entry in the current format, without modifying it."""
    if metadata["format"] == 1:
        metadata = _migrate_format_1(metadata)
    if metadata["format"] == 2:
        metadata = metadata | {
            "format": 3,
            "class_path": None,
            "has_started_fit": True,
            "settings": migrate_settings(metadata["paper"], metadata["settings"]),
        }
    return {"license": ""} | metadata  # optional in every format


def migrate_settings(paper: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the hyperparameters of `paper`'s model with each renamed value replaced."""
    return settings | {
        name: new_value
        for name, (old_value, new_value) in RENAMED_VALUES.get(paper, {}).items()
        if settings.get(name) == old_value
    }


def _migrate_format_1(metadata: dict[str, Any]) -> dict[str, Any]:
    """Key the one EF margin by its method and views. Format 1 has no quality calibration."""
    migrated: dict[str, Any] = metadata | {
        "format": 2,
        "fingerprints": {},
        "salt": "",
        "initial_score": None,
        "ef_margins": {},
        "quality_limits": {},
        "layout_classifiers": {},
    }
    margin = migrated.pop("ef_margin")
    if margin is None:
        return migrated
    method_name = REGRESSION_METHOD
    views = list(metadata["inputs"]["views"])
    if "ef_method" in metadata["settings"]:
        dataset = metadata["trained_on"]["dataset"]
        method = metadata["settings"]["ef_method"] or FORMAT_1_EF_METHODS.get(dataset)
        method_name = "unknown method"  # such a margin is shown, and never applied
        if method:
            method_name, _, indices = select_method(views, method)
            views = [views[index] for index in indices]
    migrated["ef_margins"] = {format_protocol(method_name, views): margin}
    return migrated
