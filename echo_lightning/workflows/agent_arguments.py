"""Translation of the Python literals that `wandb agent` writes for `${args}`."""

import ast
import json
from typing import Any

SECTION_FLAGS = ("--model", "--data", "--trainer")
PATH_FLAGS = ("--config", "-c", "--out")
CLASS_KEYS = {"class_path", "init_args", "dict_kwargs"}


def translate_argument(argument: str) -> list[str]:
    """Rewrite a `--name=VALUE` whose value is `None`, or the `repr` of a list or a dict.

    Args:
        argument: One command-line argument, with its value joined by `=`.

    Returns:
        Equivalent arguments with JSON values. A section's dict, which is how the agent passes
        nested `parameters`, gives one dotted flag per setting. Anything else is unchanged.
    """
    flag, _, text = argument.partition("=")
    is_literal = text == "None" or text.startswith(("[", "{"))
    if flag in PATH_FLAGS or not is_literal:
        return [argument]
    try:
        value = ast.literal_eval(text)
        if flag in SECTION_FLAGS and isinstance(value, dict) and not CLASS_KEYS & value.keys():
            return [_format_argument(f"{flag}.{name}", item) for name, item in value.items()]
        return [_format_argument(flag, value)]
    except (SyntaxError, TypeError, ValueError):  # YAML or JSON, which the parser reads itself
        return [argument]


def _format_argument(flag: str, value: Any) -> str:
    return f"{flag}={value if isinstance(value, str) else json.dumps(value)}"
