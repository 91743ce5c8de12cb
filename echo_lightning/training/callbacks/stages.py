"""The callback that runs a model's stages before and after its main fit."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from echo_lightning import lightning_compat
from echo_lightning.training import checkpoint, distributed
from echo_lightning.training.calibration import calibrate_model
from echo_lightning.training.callbacks.checkpoint import BestAndLastCheckpoint, LastCheckpoint
from echo_lightning.training.callbacks.cuda_flags import disable_convolution_tf32
from echo_lightning.training.migrations import migrate_metadata

if TYPE_CHECKING:
    from echo_lightning.training.module import EchoModule


class TrainingStages(Callback):
    """Run `before_fit` on a new model, and `after_fit` and calibration on the final weights.

    The final weights are the best checkpoint's if a `ModelCheckpoint` monitors a metric, and the
    last epoch's otherwise. The model keeps them, and the checkpoint that holds them is updated
    with the results of these stages.
    """

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.metadata.has_started_fit:
            return
        has_pretrained = pl_module.before_fit(pl_module.data, partial(fit_stage, trainer))
        pl_module.metadata.has_started_fit = True
        callback = _get_checkpoint_callback(trainer)
        if has_pretrained and isinstance(callback, BestAndLastCheckpoint):
            content = {"state_dict": pl_module.state_dict(), **pl_module.metadata.get_lineage()}
            trainer.strategy.save_checkpoint(content, callback.directory / "pretrained.ckpt")

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        callback = _get_checkpoint_callback(trainer)
        if isinstance(callback, BestAndLastCheckpoint):
            callback.save_missing_checkpoints(trainer)
        content = _load_final_checkpoint(trainer, callback)
        if content:
            pl_module.load_state_dict(content["state_dict"])

        with disable_convolution_tf32():  # the stages must see the outputs that scoring will
            _run_post_fit_stages(trainer, pl_module)

        if callback and content:
            distributed.barrier()  # every rank has read the file that rank 0 replaces
            metadata = (
                migrate_metadata(content[checkpoint.METADATA_KEY]) | pl_module.metadata.state_dict()
            )
            content |= {checkpoint.METADATA_KEY: metadata, "state_dict": pl_module.state_dict()}
            trainer.strategy.save_checkpoint(content, callback.best_model_path)
            distributed.barrier()
            for logger in trainer.loggers if trainer.is_global_zero else ():
                logger.after_save_checkpoint(callback)


def fit_stage(trainer: Trainer, stage: LightningModule, epochs: int) -> None:
    """Fit `stage` with a second Trainer on the devices of `trainer`, and in its precision.

    Args:
        trainer: The Trainer of the main fit. Its batch and step limits apply to the stage too.
        stage: A module that supplies its own loaders and optimizer. Its `checkpoint_name`, by
            default the lower-case class name, names the file that it resumes from. If its
            `batch_size` attribute is missing or None, it is assumed to use the DataModule's batch
            size, and accumulates gradients as the main fit does.
        epochs: The number of epochs.
    """
    callbacks: list[Callback] = []
    resume_path = None
    main_callback = _get_checkpoint_callback(trainer)
    if isinstance(main_callback, BestAndLastCheckpoint) and main_callback.resume_stages:
        filename = "stage-" + getattr(stage, "checkpoint_name", type(stage).__name__.lower())
        callbacks.append(LastCheckpoint(main_callback.directory, filename))
        path = Path(main_callback.directory, f"{filename}.ckpt")
        resume_path = path if path.exists() else None

    accumulation_steps = 1 if getattr(stage, "batch_size", 0) else trainer.accumulate_grad_batches
    strategy = trainer.strategy
    cluster_environment = getattr(strategy, "cluster_environment", None)
    stage_trainer = Trainer(
        accelerator=trainer.accelerator,
        devices=trainer.num_devices if strategy.root_device.type == "cpu" else trainer.device_ids,
        num_nodes=trainer.num_nodes,
        strategy="ddp" if trainer.world_size > 1 else "auto",
        precision=trainer.precision,
        plugins=[plugin for plugin in (strategy.checkpoint_io, cluster_environment) if plugin],
        max_epochs=epochs,
        max_steps=trainer.max_steps,
        accumulate_grad_batches=accumulation_steps if stage.automatic_optimization else 1,
        limit_train_batches=trainer.limit_train_batches,
        limit_val_batches=trainer.limit_val_batches,
        gradient_clip_val=trainer.gradient_clip_val,
        gradient_clip_algorithm=trainer.gradient_clip_algorithm,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    lightning_compat.disable_signal_handlers(stage_trainer)
    with lightning_compat.keep_on_device(stage):
        stage_trainer.fit(stage, ckpt_path=resume_path, weights_only=True)


def _get_checkpoint_callback(trainer: Trainer) -> ModelCheckpoint | None:
    """Return the `BestAndLastCheckpoint`, or else the one that `ckpt_path="best"` refers to."""
    callbacks = [item for item in trainer.checkpoint_callbacks if isinstance(item, ModelCheckpoint)]
    return min(
        callbacks, key=lambda item: not isinstance(item, BestAndLastCheckpoint), default=None
    )


def _load_final_checkpoint(
    trainer: Trainer, callback: ModelCheckpoint | None
) -> dict[str, Any] | None:
    """Return the content of the checkpoint that holds the final weights, if there is one."""
    if not callback or not callback.best_model_path:
        return None
    # A resumed run can inherit the path of another run's checkpoint, which must not be modified.
    if Path(str(callback.dirpath)) not in Path(callback.best_model_path).parents:
        return None
    content = trainer.strategy.load_checkpoint(callback.best_model_path, weights_only=True)
    is_final = callback.monitor or content["global_step"] == trainer.global_step
    return content if is_final else None


def _run_post_fit_stages(trainer: Trainer, model: "EchoModule") -> None:
    """Run `after_fit` and calibration in eval mode on the training device."""
    training_modes = {module: module.training for module in model.modules()}
    device = model.device  # Lightning's teardown has already moved the model
    model.to(trainer.strategy.root_device).eval()
    model.after_fit(model.data, partial(fit_stage, trainer))
    calibrate_model(model, model.data)
    model.to(device)
    for module, is_training in training_modes.items():
        module.training = is_training
