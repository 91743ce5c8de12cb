"""Collective operations and process lifetime. Every function also works in a single process."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only
from torch import distributed

from echo_lightning import lightning_compat

T = TypeVar("T")
SIGTERM_CALLBACK_TIMEOUT_SECONDS = 20  # `wandb agent` sends SIGKILL 30 seconds after SIGTERM
# Reads end-of-file when the process that holds the other end of stdin exits, even by SIGKILL.
WATCHDOG_SCRIPT = """
import os, signal, sys
sys.stdin.read()
os.kill(int(sys.argv[1]), signal.SIGTERM)
"""
_children: list[Popen] = []
_sigterm_callbacks: list[Callable[[], None]] = []


def is_global_zero() -> bool:
    """Return whether this is rank 0, even before the process group exists."""
    return getattr(rank_zero_only, "rank", 0) == 0


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def launch_ranks(trainer: Trainer) -> None:
    """Start the other ranks before `Trainer.fit` would, so that all can share a run directory."""
    if not distributed.is_initialized():
        _children.extend(lightning_compat.launch_processes(trainer))


def start_process(command: list[str], output: IO[str]) -> Popen:
    """Start `command`, logging to `output`, as a child that `exit_on_sigterm` terminates."""
    _children.append(Popen(command, stdin=DEVNULL, stdout=output, stderr=output))
    return _children[-1]


@contextmanager
def terminate_on_parent_exit(child: Popen) -> Iterator[None]:
    """Send SIGTERM to `child` if this process is killed inside the context, even by SIGKILL."""
    command = [sys.executable, "-I", "-S", "-c", WATCHDOG_SCRIPT, str(child.pid)]
    with Popen(
        command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def all_gather_list(local_items: list[T]) -> list[T]:
    """Return the picklable items of all ranks, concatenated in rank order. Blocks on all ranks."""
    parts = [local_items] * get_world_size()
    if len(parts) > 1:
        distributed.all_gather_object(parts, local_items)
    return [item for part in parts for item in part]


def broadcast_object(value: T) -> T:
    """Return rank 0's `value` on every rank."""
    return all_gather_list([value])[0]


def barrier() -> None:
    """Block until every rank has called this function."""
    all_gather_list([])


@contextmanager
def register_sigterm_callback(callback: Callable[[], None]) -> Iterator[None]:
    """Register `callback` with the handler of `exit_on_sigterm` for the context's duration."""
    _sigterm_callbacks.append(callback)
    try:
        yield
    finally:
        _sigterm_callbacks.remove(callback)


def _run_sigterm_callbacks() -> None:
    # A callback may block on the network, or on a lock that the interrupted main thread holds.
    for callback in _sigterm_callbacks:
        thread = threading.Thread(target=callback, daemon=True)
        thread.start()
        thread.join(SIGTERM_CALLBACK_TIMEOUT_SECONDS)


@contextmanager
def exit_on_sigterm(message: str) -> Iterator[None]:
    """On SIGTERM, run the registered callbacks, terminate the children and end by that signal.

    Checkpoints are written atomically after each epoch, so the handler saves none. It re-raises
    the signal because `wandb agent` counts every positive exit status, 143 included, as a failure.

    Args:
        message: The message that the handler writes to stderr.
    """

    def handle_sigterm(signal_number: int, frame: object) -> None:
        signal.signal(signal_number, signal.SIG_IGN)
        try:
            if os.name == "posix":  # torch's handler raises if a loader worker got SIGTERM too
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.write(2, f"\n{message}\n".encode())
            # Callbacks come first: Lightning sends SIGKILL to rank 0 soon after a child exits.
            _run_sigterm_callbacks()
        finally:
            for child in _children:
                child.terminate()
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)
            os._exit(128 + signal_number)  # PID 1, as in a container, ignores the default action

    if threading.current_thread() is not threading.main_thread():  # only it handles signals
        yield
        return
    # Python runs no handler while it waits on a dead peer, so only a parent of processes has one.
    has_handler = is_global_zero() and (_children or get_world_size() == 1)
    previous_handler = signal.signal(
        signal.SIGTERM, handle_sigterm if has_handler else signal.SIG_DFL
    )
    try:
        yield
    except BaseException:  # the children would otherwise block on this rank
        for child in _children:
            child.terminate()
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
