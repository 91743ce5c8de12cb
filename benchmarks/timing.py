"""Wall-clock timers that synchronize the GPU."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# (label, seconds), optionally followed by further measurements by name
Timings = Iterator[tuple[str, float] | tuple[str, float, dict[str, float]]]
MIN_COMPARISON_REPEATS = 3
MIN_COMPARISON_SECONDS = 8  # so that fast functions are repeated many times


def time_call(function: Callable[[], object]) -> float:
    """Return the duration in seconds of one call."""
    start_time = time.perf_counter()
    function()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def time_against_reference(
    label: str,
    optimized: Callable[[], object],
    reference: Callable[[], object],
    reference_name: str = "NumPy reference",
) -> Timings:
    """Yield both median durations, from alternating calls after one warm-up call of each."""
    time_call(optimized)
    time_call(reference)
    optimized_seconds: list[float] = []
    reference_seconds: list[float] = []
    while (
        len(optimized_seconds) < MIN_COMPARISON_REPEATS
        or sum(optimized_seconds) + sum(reference_seconds) < MIN_COMPARISON_SECONDS
    ):
        optimized_seconds.append(time_call(optimized))
        reference_seconds.append(time_call(reference))
    yield label, statistics.median(optimized_seconds)
    yield f"{label}, {reference_name}", statistics.median(reference_seconds)


def time_median(function: Callable[[], object], repeats: int = 3) -> float:
    """Return the median duration in seconds of `repeats` calls, after one warm-up call."""
    time_call(function)
    return statistics.median(time_call(function) for _ in range(repeats))
