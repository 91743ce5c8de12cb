"""Checks of command-line arguments that run before torch is imported, which takes seconds.

Each check calls the function that the workflow itself calls later, so the errors are the same.
"""

from collections.abc import Sequence

from echo_lightning.weights import find_weights_file
from echo_lightning.workflows.arguments import CONFIG_FLAGS, join_flag_values
from echo_lightning.workflows.experiments import find_experiment, is_checkpoint
from echo_lightning.workflows.seeds import extract_seeds, validate_seeds

# Values that the config parser reads as None. `wandb agent` writes "None".
NULL_VALUES = ("", "~", "null", "Null", "NULL", "None")


def validate_train_arguments(experiment: str, arguments: Sequence[str]) -> None:
    """Raise a `UserError` if `--seeds` is invalid, or `experiment` or a flag's file is missing."""
    seeds, flags = extract_seeds(arguments)
    if seeds is not None:
        validate_seeds(seeds, flags)
    if is_checkpoint(experiment):
        find_weights_file(experiment)
    else:
        find_experiment(experiment)
    validate_file_flags(flags)


def validate_file_flags(arguments: Sequence[object]) -> None:
    """Raise a `UserError` if `--config`, `--ckpt_path` or `--init-from` names a missing file."""
    values = {}  # the last value of each flag, which is the one that takes effect
    for argument in join_flag_values(arguments):
        name, _, value = argument.partition("=")
        if name in CONFIG_FLAGS and value:  # every config file is read
            find_experiment(value)
        values[name.replace("--init-from", "--init_from")] = value
    if values.get("--ckpt_path", "") not in NULL_VALUES:
        find_weights_file(values["--ckpt_path"])
    elif values.get("--init_from", "") not in NULL_VALUES and "--print_config" not in values:
        find_weights_file(values["--init_from"])
