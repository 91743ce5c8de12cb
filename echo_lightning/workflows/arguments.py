"""The syntax of command-line arguments."""

import re
from collections.abc import Sequence
from pathlib import Path

Argument = str | Path | float
CONFIG_FLAGS = ("--config", "-c")


def join_flag_values(arguments: Sequence[object]) -> list[str]:
    """Return `arguments` as strings, with each `--name value` pair joined as `--name=value`."""
    joined: list[str] = []
    for argument in map(str, arguments):
        if joined and re.fullmatch(r"-[-\w.+]+", joined[-1]) and not argument.startswith("--"):
            joined[-1] += f"={argument}"
        else:
            joined.append(argument)
    return joined
