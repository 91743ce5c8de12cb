"""User-configured loggers, such as W&B: one run per command, with no paths or patient data."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger

from echo_lightning.errors import UserError
from echo_lightning.lightning_compat import is_wandb_offline
from echo_lightning.training import distributed
from echo_lightning.workflows.config import PATH_SETTINGS, Config
from echo_lightning.workflows.trainer import to_list

# A path can contain a patient's name. Logger and callback settings can contain paths.
EXCLUDED_SETTINGS = (
    *PATH_SETTINGS,
    "ckpt_path",
    "config",
    "trainer.default_root_dir",
    "trainer.logger",
    "trainer.callbacks",
    "trainer.profiler",
)
# By default W&B records the command line, working directory and console output, with study ids.
WANDB_PRIVACY_SETTINGS: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_save_requirements": False,
}


@contextmanager
def track_run(config: Config) -> Iterator[list[Logger]]:
    """Log the configuration to the user's loggers, and finish them on exit or on SIGTERM.

    Yields:
        The loggers of `trainer.logger` on rank zero, and an empty list on other ranks.
    """
    configured_loggers = config.build_section("trainer").logger
    loggers = to_list(configured_loggers or None) if distributed.is_global_zero() else []
    wandb_runs = [_start_wandb_run(logger) for logger in loggers if isinstance(logger, WandbLogger)]
    hyperparameters = {
        name: value
        for name, value in config.get_flat_settings().items()
        if not name.startswith(EXCLUDED_SETTINGS)
    }

    def finish_loggers(exit_code: int) -> None:
        try:
            for logger in loggers:
                logger.finalize("failed" if exit_code else "success")
        finally:
            for wandb_run in wandb_runs:
                wandb_run.finish(exit_code)

    # The agent stops a trial early with SIGTERM, and W&B marks a nonzero exit code as failed.
    sigterm_exit_code = 0 if _is_agent_trial() else 128 + signal.SIGTERM
    exit_code = 1
    try:
        with distributed.register_sigterm_callback(partial(finish_loggers, sigterm_exit_code)):
            for logger in loggers:
                logger.log_hyperparams(hyperparameters)
            yield loggers
        exit_code = 0
    finally:
        finish_loggers(exit_code)


def _is_agent_trial() -> bool:
    """Return whether `wandb agent` started this process."""
    return "WANDB_SWEEP_ID" in os.environ


def _start_wandb_run(logger: WandbLogger) -> Any:
    """Start and return the W&B run of `logger`, with `WANDB_PRIVACY_SETTINGS` applied."""
    import wandb  # slow to import, and opt-in

    try:
        # The logger sets the mode only after `wandb.setup` has read its settings.
        mode: dict[str, Any] = {"mode": "offline"} if is_wandb_offline(logger) else {}
        # The server can also stop a trial directly. W&B's default for that is SIGINT, which
        # Lightning turns into exit status 1, a failure to the agent.
        stop_fn = partial(os.kill, os.getpid(), signal.SIGTERM) if _is_agent_trial() else None
        wandb.setup(wandb.Settings(**WANDB_PRIVACY_SETTINGS, **mode, stop_fn=stop_fn))
        return logger.experiment
    except wandb.Error as error:
        hint = "run `wandb login`, or set WANDB_MODE=offline"
        raise UserError(f"W&B could not start ({error}); {hint}") from error
