"""The state file that `resume` reads from a run directory."""

import json
from pathlib import Path
from typing import Any

from echo_lightning.errors import require

RUN_STATE_FILE = "run.json"  # which split is to be scored, and whether the run has finished


def read_run_state(run_directory: str | Path) -> dict[str, Any]:
    """Return the run's `split` and `finished` entries. Raise a `UserError` if it has no state."""
    path = Path(run_directory).expanduser() / RUN_STATE_FILE
    require(path.is_file(), f"{run_directory} has no {RUN_STATE_FILE}; pass a run directory")
    return json.loads(path.read_text())
