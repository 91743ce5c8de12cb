"""Parsing and validation of `train --seeds`."""

from collections.abc import Sequence
from numbers import Integral

from echo_lightning.errors import require
from echo_lightning.workflows.arguments import Argument

MAX_SEED = 2**32 - 1  # NumPy's limit
SEEDS_FLAG = "--seeds"
CONFLICTING_FLAGS = ("--seed_everything", "--ckpt_path")


def extract_seeds(arguments: Sequence[Argument]) -> tuple[list[int] | None, list[Argument]]:
    """Separate `--seeds 0,1,2` from the other command-line arguments.

    Returns:
        The seeds, or None without the flag, and the remaining arguments.
    """
    seeds = None
    remaining_arguments = []
    argument_iterator = iter(arguments)
    for argument in argument_iterator:
        flag, equals, text = str(argument).partition("=")
        if flag != SEEDS_FLAG:
            remaining_arguments.append(argument)
            continue
        require(seeds is None, f"{SEEDS_FLAG} is repeated; pass one list, such as 0,1,2")
        if not equals:
            text = str(next(argument_iterator, ""))
        items = [item.strip() for item in text.removeprefix("[").removesuffix("]").split(",")]
        require(
            all(item.isdecimal() for item in items),
            f"{SEEDS_FLAG} must be non-negative integers separated by commas, such as 0,1,2, got "
            f"{text!r}",
        )
        seeds = list(map(int, items))
    return seeds, remaining_arguments


def validate_seeds(seeds: Sequence[int], arguments: Sequence[Argument]) -> None:
    """Require at least two distinct, valid `seeds`, and no conflicting flag in `arguments`."""
    for seed in seeds:
        require(
            isinstance(seed, Integral) and 0 <= int(seed) <= MAX_SEED,
            f"{SEEDS_FLAG} must be integers from 0 to {MAX_SEED}, got {seed!r}",
        )
    seed_list = ",".join(map(str, seeds))
    require(
        len(seeds) >= 2,
        f"{SEEDS_FLAG} must list at least two seeds, such as 0,1,2, got {seed_list!r}; for one run "
        "use --seed_everything",
    )
    require(len(set(seeds)) == len(seeds), f"{SEEDS_FLAG} must be distinct, got {seed_list!r}")
    for argument in arguments:
        flag = str(argument).partition("=")[0]
        require(flag not in CONFLICTING_FLAGS, f"{SEEDS_FLAG} cannot be combined with {flag}")
