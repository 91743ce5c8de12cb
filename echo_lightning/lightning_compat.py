"""Every use of a private or undocumented Lightning member.

`pyproject.toml` pins the tested minor version, and each function here has a test.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import Popen
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher


class OneBasedProgressBar(RichProgressBar):
    """A progress bar that counts epochs from 1."""

    def _get_train_description(self, current_epoch: int) -> str:
        return f"Epoch {current_epoch + 1}/{self.trainer.max_epochs}".ljust(len("Validation"))


def get_attached_trainer(module: LightningModule) -> Any:
    """Return the module's Trainer, or None where `module.trainer` would raise."""
    return module._trainer


def get_processed_epoch_count(trainer: Trainer) -> int:
    """Return the number of finished epochs. After a resume, `current_epoch` can be one lower."""
    return trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]


def restore_epoch_progress(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Restore the epoch counters before `configure_optimizers` can start the loader workers."""
    progress = checkpoint["loops"]["fit_loop"]["epoch_progress"]
    trainer.fit_loop.epoch_progress.load_state_dict(progress)


def get_dataloader_arguments(trainer: Trainer) -> dict[Any, Any]:
    """Return the loaders that were passed to the running `fit`, `validate` or `test`, by split.

    A value is the DataModule if one was passed instead, and the model if there is neither.
    """
    loops = {
        "fit": {"train": trainer.fit_loop, "val": trainer.fit_loop.epoch_loop.val_loop},
        "validate": {"val": trainer.validate_loop},
        "test": {"test": trainer.test_loop},
    }
    stage_loops: Any = loops.get(trainer.state.fn.value if trainer.state.fn else "", {})
    return {split: loop._data_source.instance for split, loop in stage_loops.items()}


def is_spawning_processes(trainer: Trainer) -> bool:
    """Return whether the strategy trains copies of the model in spawned or forked processes."""
    return not isinstance(trainer.strategy.launcher, _SubprocessScriptLauncher | None)


def is_wandb_offline(logger: WandbLogger) -> bool:
    """Return whether `logger` was created with `offline=True`."""
    return logger._offline


def launch_processes(trainer: Trainer) -> list[Popen]:
    """Start the other ranks and join their process group. Return the started processes."""
    strategy = trainer.strategy
    if not strategy.launcher:
        return []
    strategy.launcher.launch(strategy.setup_environment, trainer=trainer)
    return list(getattr(strategy.launcher, "procs", ()))


def disable_signal_handlers(trainer: Trainer) -> None:
    """Keep `trainer` from handling SIGTERM, on which it waits for dead ranks or exits with 0."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


@contextmanager
def keep_on_device(module: LightningModule) -> Iterator[None]:
    """Keep a Trainer's teardown from moving `module` to the CPU.

    Moving a parameter to another device detaches the gradient hooks of an enclosing DDP wrapper.
    """
    module.cpu = lambda: module  # type: ignore[method-assign]
    try:
        yield
    finally:
        del module.cpu
