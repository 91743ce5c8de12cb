"""Console messages and progress bars for work outside Lightning's loops."""

from collections.abc import Iterable
from typing import TypeVar

import rich.progress
from lightning.pytorch.utilities import rank_zero_only
from rich.console import Console

T = TypeVar("T")


@rank_zero_only
def print_rank_zero(message: str) -> None:
    """Print and flush `message` on global rank 0. Other ranks print nothing."""
    print(message, flush=True)


def track_progress(items: Iterable[T], description: str, total: int) -> Iterable[T]:
    """Iterate over `items` with a progress bar on stderr, which is hidden if it is not a terminal.

    Args:
        items: The iterable to wrap.
        description: The label of the progress bar.
        total: The number of items.
    """
    console = Console(stderr=True)
    return rich.progress.track(
        items, description, total, console=console, transient=True, disable=not console.is_terminal
    )
