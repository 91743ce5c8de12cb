"""Migration of config files and flags that contain renamed values."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from echo_lightning.evaluation.migrations import migrate_metric_name
from echo_lightning.training.migrations import RENAMED_VALUES, migrate_settings


def migrate_config_file(path: Path) -> str:
    """Return the value for `--config`: `path`, or the migrated content if it has an old value."""
    with suppress(yaml.YAMLError, UnicodeError, KeyError, TypeError):  # the parser reports these
        config = yaml.safe_load(path.read_text("utf-8"))
        model = config["model"]
        for paper in RENAMED_VALUES:
            if paper in model["class_path"].lower():
                init_args = migrate_settings(paper, model["init_args"])
                migrated = _migrate_monitors(config | {"model": model | {"init_args": init_args}})
                if migrated != config:
                    return json.dumps(migrated, default=str)
    return str(path)


def migrate_model_flag(flag: str, paper: str) -> str:
    """Return a `--model.NAME=VALUE` flag with its value migrated, and any other flag unchanged."""
    match = re.fullmatch(r"(--model\.(?:init_args\.)?(\w+))=(.*)", flag)
    if not match:
        return flag
    flag_name, setting, value = match.groups()
    return f"{flag_name}={migrate_settings(paper, {setting: value})[setting]}"


def _migrate_monitors(node: Any) -> Any:
    """Return a config tree with the current metric name in each `monitor`, such as a callback's."""
    if isinstance(node, list):
        return list(map(_migrate_monitors, node))
    if not isinstance(node, dict):
        return node
    migrated = {key: _migrate_monitors(value) for key, value in node.items()}
    if isinstance(node.get("monitor"), str):
        migrated["monitor"] = migrate_metric_name(node["monitor"])
    return migrated
