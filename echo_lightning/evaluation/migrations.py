"""Migration of the metric names that earlier versions stored."""

import re


def migrate_metric_name(name: str) -> str:
    """Return the current name of a stored metric, which may have a prefix such as `val/`."""
    return re.sub(r"(?<![^/])log_loss", "balanced_log_loss", name)
