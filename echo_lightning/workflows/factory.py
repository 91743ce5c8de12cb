"""Creation of a run's model, DataModule and directory from its configuration."""

from pathlib import Path

import pandas as pd
from jsonargparse import Namespace
from lightning.pytorch import seed_everything

from echo_lightning.console import print_rank_zero
from echo_lightning.data.loaders import get_local_process_count
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.selection import Mode
from echo_lightning.data.study import Split
from echo_lightning.errors import require
from echo_lightning.evaluation.categories import validate_categories
from echo_lightning.nn.weights import read_weights_file
from echo_lightning.training import distributed
from echo_lightning.training.callbacks.leakage import check_data_leakage, record_training_files
from echo_lightning.training.module import EchoModule
from echo_lightning.workflows import artifacts, batch_size, lineage
from echo_lightning.workflows.config import Config
from echo_lightning.workflows.run_directory import RunDirectory
from echo_lightning.workflows.seeds import MAX_SEED
from echo_lightning.workflows.trainer import create_trainer


def prepare_modules(
    config: Config, splits: tuple[Split, ...], mode: Mode
) -> tuple[EchoModule, EchoDataModule]:
    """Build and validate the model and the DataModule, and then launch the other ranks.

    Args:
        config: The parsed command line. Hyperparameters inferred from the data are added to it,
            and so is the result of `--auto_batch_size`.
        splits: The splits to load.
        mode: The purpose of the run.

    Raises:
        UserError: If the settings, the checkpoint or the data are invalid. No run directory or
            other process exists at that point.
    """
    values = config.values
    is_training = mode is Mode.TRAIN
    require(
        0 <= values.seed_everything <= MAX_SEED,
        f"--seed_everything must be from 0 to {MAX_SEED}, got {values.seed_everything}",
    )
    require(
        not is_training or values.trainer.enable_checkpointing is not False,
        "--trainer.enable_checkpointing false would leave the run without a model; remove it",
    )
    seed_everything(values.seed_everything, workers=True, verbose=False)
    data: EchoDataModule = config.build_section("data")
    model = config.restore_model() if config.checkpoint else config.build_section("model")
    trainer = create_trainer(config)
    batch_plan = None
    if is_training and values.auto_batch_size:
        batch_plan = batch_size.plan_batches(values, model, trainer)
    if _has_fused_batch_norm(model):
        message = (
            "--trainer.sync_batchnorm would drop this backbone's activations; use a ResNet, or"
        )
        require(not values.trainer.sync_batchnorm, f"{message} omit it")
        require(not (batch_plan and batch_plan.sync_batchnorm), f"{message} set --data.batch_size")
    requirements = model.get_data_requirements()
    initial_weights = None
    if values.init_from and not config.checkpoint:
        initial_weights = read_weights_file(values.init_from)
        requirements = lineage.inherit_framing(requirements, initial_weights)
    process_count = get_local_process_count(trainer)
    data.prepare_studies(requirements, dict.fromkeys(splits), mode, process_count)
    if is_training:
        model.apply_data_settings(data)
        values.model.init_args.update(Namespace(model.inferred_settings))
    if config.checkpoint and is_training:
        lineage.require_same_data(config.checkpoint, data, "resuming")
    elif config.checkpoint and mode is Mode.EVALUATE:
        lineage.require_same_split(config.checkpoint, data, values.ckpt_path)
    elif initial_weights:
        max_epochs = values.trainer.max_epochs
        lineage.apply_init_from(model, data, initial_weights, values.init_from, max_epochs)
    # The model's hooks repeat these steps. Here they fail before a run directory exists.
    if mode is Mode.EVALUATE and model.categories:
        validate_categories(data, model.categories)
    for split in splits if mode.requires_labels else ():
        check_data_leakage(model.metadata, data, split)
    print_rank_zero(f"Data: {artifacts.describe_data(data)}")
    for note in artifacts.list_notes(model, data):
        print_rank_zero(f"  {note}")
    if is_training and data.disk_cache and not data.synthetic:
        directory = data.disk_cache.directory
        print_rank_zero(f"  Frames are cached in {directory}; --data.disk_cache_gb 0 disables this")
    if is_training:
        record_training_files(model.metadata, data)
        model.prepare_fit(data)
    if values.compile:
        model.compile_submodules()
    distributed.launch_ranks(trainer)
    if batch_plan:
        batch_size.apply_batch_plan(batch_plan, values, model, data, trainer)
    return model, data


def create_run_directory(config: Config, model: EchoModule, data: EchoDataModule) -> RunDirectory:
    """Create a new run directory, and write `config.yaml` and any generated split to it."""
    parent = Path(config.values.trainer.default_root_dir or "runs").expanduser()
    suffix = "-phantoms" if data.synthetic else ""
    run = RunDirectory.create_unique(parent, f"{model.name}-{data.name}{suffix}")
    if data.generated_split:  # config.yaml pins the split, in case the dataset grows
        table = pd.DataFrame(data.generated_split.items(), columns=["patient", "split"])
        table["files"] = [
            " ".join(f"h{content:x}" for content in sorted(data.patient_files.get(patient, ())))
            for patient in data.generated_split
        ]
        artifacts.write_table(run, "patients.csv", table)
        pinned_split = Namespace(split_from=str(run.path.absolute() / "patients.csv"), split_seed=0)
        config.values.data.init_args.update(pinned_split)
    run.write_text("config.yaml", config.to_yaml())
    print_rank_zero(f"Run: {run.path}")
    return run


def _has_fused_batch_norm(model: EchoModule) -> bool:
    """Return whether `model` has timm layers that combine BatchNorm with an activation."""
    return any(
        hasattr(module, "running_mean") and hasattr(module, "act") for module in model.modules()
    )
