"""Parsing of LightningCLI arguments. Flags override a checkpoint, which overrides config files."""

import inspect
import pkgutil
import re
from argparse import ArgumentError
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from jsonargparse import ActionConfigFile, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from echo_lightning import papers
from echo_lightning.data import datasets, synthetic
from echo_lightning.data.module import EchoDataModule
from echo_lightning.errors import require
from echo_lightning.nn.weights import load_strict_state_dict
from echo_lightning.training import checkpoint
from echo_lightning.training.callbacks.figures import IMAGE_LOGGERS
from echo_lightning.training.module import EchoModule
from echo_lightning.training.restoration import get_class_path
from echo_lightning.weights import CHECKPOINT_PATHS
from echo_lightning.workflows import experiments, parser_errors
from echo_lightning.workflows.agent_arguments import translate_argument
from echo_lightning.workflows.arguments import CONFIG_FLAGS, join_flag_values
from echo_lightning.workflows.config_migration import migrate_config_file, migrate_model_flag
from echo_lightning.workflows.model_class import format_model_flag

PATH_SETTINGS = (
    "data.root",
    "data.exclude",
    "data.accepted",
    "data.split_from",
    "model.weights",
    "init_from",
)
TRAINING_COMMANDS = ("train", "fit")
BATCH_FLAGS = (
    "--data.batch_size",
    "--data.init_args.batch_size",
    "--trainer.accumulate_grad_batches",
)
CLASS_FLAGS = ("--model", "--model.class_path")
TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "enable_model_summary": False,
    "log_every_n_steps": 1,
    "num_sanity_val_steps": 0,  # the DataModule validates the data before training
}


@dataclass(frozen=True)
class Config:
    """A parsed command line.

    Attributes:
        parser: The parser, which instantiates and serializes `values`.
        values: The value of every setting.
        checkpoint: The content of `ckpt_path`, if it is set.
    """

    parser: LightningArgumentParser
    values: Namespace
    checkpoint: dict[str, Any] | None
    # Shared with the copies that `select_fold` and `attach_checkpoint` return.
    _instances: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def build_section(self, section: str) -> Any:
        """Instantiate the model, the DataModule, or the Trainer's arguments.

        Every call returns the same loggers, since each new instance would start a new version.
        """
        try:
            instance = self.parser.instantiate(Namespace({section: self.values[section]}))[section]
        except ValueError as error:
            raise parser_errors.create_section_error(section, error) from error
        if section == "trainer":
            instance.logger = self._instances.setdefault("logger", instance.logger)
        return instance

    def restore_model(self) -> EchoModule:
        """Build the model, and load the weights and metadata of `ckpt_path`."""
        assert self.checkpoint
        model = self.build_section("model")
        hint = "remove the --model flags that change its shape"
        load_strict_state_dict(model, self.checkpoint["state_dict"], self.values.ckpt_path, hint)
        model.on_load_checkpoint(self.checkpoint)
        return model

    def select_fold(self, fold: int) -> "Config":
        """Return a copy with `data.fold` set to `fold`."""
        values = self.values.clone()
        values.data.init_args.fold = fold
        return replace(self, values=values)

    def attach_checkpoint(self, path: Path) -> "Config":
        """Return a copy with `ckpt_path` set to `path`, and that checkpoint loaded."""
        values = self.values.clone()
        values.ckpt_path = str(path)
        return replace(self, values=values, checkpoint=checkpoint.read_checkpoint(path))

    def to_yaml(self) -> str:
        """Serialize the settings as a config file, with absolute paths and no `ckpt_path`."""
        values = self.values.clone()
        values.pop("ckpt_path")
        for name in ("log_figures", "auto_batch_size"):
            if not values[name]:  # `compare` would report a difference from runs without the key
                values.pop(name)
        for setting in PATH_SETTINGS:
            key = setting.replace(".", ".init_args.")
            value = values.get(key)
            if value and isinstance(value, str):
                values[key] = _make_path_absolute(value)
            elif value:
                values[key] = tuple(map(_make_path_absolute, value))
        return self.parser.dump(values, skip_unset=False)

    def get_flat_settings(self) -> dict[str, Any]:
        """Return every setting by its flag name, such as `model.lr`."""
        return _flatten_settings(self.values)


def parse_config(command: str, arguments: Sequence[object]) -> Config:
    """Parse and validate a command line, and read its checkpoint.

    Args:
        command: The command's name, such as `train` or `test`.
        arguments: Its flags and their values, which are converted with `str`.

    Raises:
        UserError: If a flag or config file is invalid, or conflicts with the checkpoint.
    """
    original_files, flags = _normalize_arguments(arguments)
    files = _migrate_files(original_files)
    parser = _create_parser(command)
    # The first pass determines the checkpoint and the model class, on which the flags depend.
    early_flags = [flag for flag in flags if _get_flag_name(flag) in ("--ckpt_path", *CLASS_FLAGS)]
    values = _parse_arguments(parser, [*files, *early_flags])
    file_data = values.get("data")
    model_class = _get_model_class(values)
    paper = model_class.paper if model_class else ""
    checkpoint_content = checkpoint.read_checkpoint(values.ckpt_path) if values.ckpt_path else None
    if checkpoint_content:
        files.append(format_model_flag(checkpoint_content, model_class))
        paper = checkpoint_content[checkpoint.METADATA_KEY]["paper"]
    flags = [migrate_model_flag(flag, paper) for flag in flags]
    if command not in TRAINING_COMMANDS or set(map(_get_flag_name, flags)) & set(BATCH_FLAGS):
        flags.insert(0, "--auto_batch_size=false")  # an explicit `true` comes later, and overrides

    # `--print_config` comes last, because `_parse_arguments` parses repeatedly after an error.
    setting_flags = [flag for flag in flags if _get_flag_name(flag) != "--print_config"]
    values = _parse_arguments(parser, [*files, *setting_flags])
    if setting_flags != flags:
        _parse_arguments(parser, [*files, *flags])
    require(values.model, "no model is specified; pass --config FILE or --ckpt_path CHECKPOINT")
    require(
        values.data or command in ("analyze", "export"),
        "no dataset is specified; pass --config FILE, or --data NAME --data.root DIR",
    )
    for section in filter(values.get, ("model", "data")):
        _reject_empty_values(section, values[section])
    require(
        not values.log_figures or _has_image_logger(values.trainer),
        "--log_figures requires --trainer.logger WandbLogger or TensorBoardLogger",
    )
    if file_data:
        _update_inherited_settings(values.data, file_data, original_files, flags, command)

    require(
        command in TRAINING_COMMANDS or checkpoint_content,
        f"{command} needs --ckpt_path, such as RUN/checkpoints/best.ckpt",
    )
    if checkpoint_content:
        require(
            all(_get_flag_name(flag) not in ("--init-from", "--init_from") for flag in flags),
            "--init-from starts a new fit, and cannot be combined with --ckpt_path",
        )
        if command in TRAINING_COMMANDS:
            _validate_resume_settings(values, checkpoint_content)
    return Config(parser, values, checkpoint_content)


def get_named_class(arguments: Sequence[object]) -> type[EchoModule] | None:
    """Return the model class that a `--model` flag or a config file in `arguments` names."""
    files, flags = _normalize_arguments(arguments)
    class_flags = [flag for flag in flags if _get_flag_name(flag) in CLASS_FLAGS]
    return _get_model_class(
        _parse_arguments(_create_parser("train"), [*_migrate_files(files), *class_flags])
    )


def _get_model_class(values: Namespace) -> type[EchoModule] | None:
    return pkgutil.resolve_name(values.model.class_path) if values.get("model") else None


def _has_image_logger(trainer_values: Namespace) -> bool:
    """Return whether the `trainer` section configures a logger that `FigureLogger` supports."""
    value = trainer_values.logger
    return any(
        issubclass(pkgutil.resolve_name(logger.class_path), IMAGE_LOGGERS)
        for logger in (value if isinstance(value, list) else [value])
        if isinstance(logger, Namespace)
    )


def _migrate_files(files: list[str]) -> list[str]:
    """Return the `--config` flags `files`, with renamed values migrated."""
    return [f"--config={migrate_config_file(Path(file.partition('=')[2]))}" for file in files]


def _validate_resume_settings(values: Namespace, content: dict[str, Any]) -> None:
    """Reject settings that the optimizer and scheduler restored from `content` would ignore."""
    max_epochs = values.trainer.max_epochs
    finished_epochs = content["epoch"] + 1
    require(
        max_epochs in (None, -1) or max_epochs > finished_epochs,
        f"the checkpoint is from epoch {finished_epochs}; raise --trainer.max_epochs above that, "
        f"got {max_epochs}",
    )
    for name, stored_value in content["hyper_parameters"].items():
        value = values.model.init_args.get(name, stored_value)
        require(
            value == stored_value,
            f"--ckpt_path resumes with --model.{name} {stored_value}, got {value}; use "
            "--init-from to change it",
        )


def _update_inherited_settings(
    data: Namespace, file_data: Namespace, files: list[str], flags: list[str], command: str
) -> None:
    """Adapt the settings that `data` inherits from a config file, unless a flag overrides them.

    Args:
        data: The final `data` section, which is modified in place.
        file_data: The `data` section of the config files alone.
        files: The `--config=PATH` flags.
        flags: The other flags.
        command: The command's name.
    """
    flag_names = {_get_flag_name(flag).replace(".init_args", "") for flag in flags}
    if data.class_path != file_data.class_path:  # these select studies of the file's dataset
        names = ["exclude", "accepted"]
        if command not in TRAINING_COMMANDS and not {"--data.folds", "--data.fold"} & flag_names:
            names += ["folds", "fold"]
        parameters = inspect.signature(pkgutil.resolve_name(data.class_path)).parameters
        for name in names:
            if name in parameters and f"--data.{name}" not in flag_names:
                data.init_args[name] = parameters[name].default

    split_from = data.init_args.get("split_from")
    if split_from and "--data.split_from" not in flag_names and not Path(split_from).exists():
        for file in files:  # the run directory has moved
            directory = Path(file.partition("=")[2]).absolute().parent
            if directory.name.startswith("fold-"):
                directory = directory.parent
            moved_path = directory / Path(split_from).name
            if moved_path.is_file():
                data.init_args.split_from = str(moved_path)


def _create_parser(command: str) -> LightningArgumentParser:
    parser = LightningArgumentParser(
        prog=f"echo-lightning {command}",
        description="--model.help NAME and --data.help NAME list the settings of each.",
        exit_on_error=False,
        allow_abbrev=False,
    )
    parser.add_argument(
        "-c", "--config", action=ActionConfigFile, help="An experiment's YAML file."
    )
    parser.add_argument("--seed_everything", type=int, default=0, help="Seeds the whole run.")
    parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint to use or resume.")
    parser.add_argument("--init_from", "--init-from", type=str | None, help="Weights to fine-tune.")
    parser.add_argument("--compile", type=bool, default=False, help="Train with torch.compile.")
    parser.add_argument(
        "--auto_batch_size",
        type=bool,
        default=False,
        help="Divide batch_size × accumulate_grad_batches among the devices, by their memory.",
    )
    parser.add_argument(
        "--log_figures",
        "--log-figures",
        type=bool,
        default=False,
        help="Send example figures, which contain images, to W&B or TensorBoard.",
    )
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.set_defaults({f"trainer.{key}": value for key, value in TRAINER_DEFAULTS.items()})
    parser.add_lightning_class_args(EchoModule, "model", subclass_mode=True, required=False)
    parser.add_lightning_class_args(EchoDataModule, "data", subclass_mode=True, required=False)
    return parser


def _reject_empty_values(section: str, section_values: Namespace) -> None:
    """Reject None for a non-optional setting: the parser reads an empty YAML value as None."""
    section_class = pkgutil.resolve_name(section_values.class_path)
    for name, parameter in inspect.signature(section_class).parameters.items():
        is_none = section_values.init_args.get(name, "") is None
        require(
            not is_none or NoneType in get_args(parameter.annotation),
            f"{section}.{name} is empty; set a value, or remove its line",
        )


def _normalize_arguments(arguments: Sequence[object]) -> tuple[list[str], list[str]]:
    """Return the config files and the other flags as `--name=value`, with aliases expanded."""
    datasets.list_datasets()  # so that `--data Camus` finds the class
    files = []
    flags = []
    for argument in chain.from_iterable(map(translate_argument, join_flag_values(arguments))):
        name, equals, value = argument.partition("=")
        if name in ("--model", "--model.help", "--help", "-h"):
            papers.list_models()  # so that `--model GEMTrans` finds the class
        if name in CONFIG_FLAGS and value:
            files.append(f"--config={experiments.find_experiment(value)}")
        elif name in ("--data", "--data.help") and re.fullmatch(r"[a-z0-9-]+", value):
            flags.append(f"{name}={get_class_path(datasets.get_dataset_class(value))}")
        elif name == "--out":
            flags.append(f"--trainer.default_root_dir{equals}{value}")
        else:
            flags.append(argument)
    return files, flags


def _parse_arguments(parser: LightningArgumentParser, arguments: list[str]) -> Namespace:
    """Parse `arguments`, or raise a UserError that names the first invalid one."""
    try:
        return parser.parse_args(arguments)
    except ArgumentError as error:
        # The error does not name the argument. It is the one after the longest valid prefix.
        for count in reversed(range(len(arguments))):
            with suppress(ArgumentError):
                settings = _flatten_settings(parser.parse_args(arguments[:count]))
                raise parser_errors.create_argument_error(
                    arguments[count], error, settings
                ) from error
        raise


def _flatten_settings(values: Namespace) -> dict[str, Any]:
    return {key.replace(".init_args", ""): value for key, value in values.items()}


def _make_path_absolute(path: str) -> str:
    """Return `path` as an absolute path, unless it is `phantoms:N` or a bundled model."""
    if path.startswith(synthetic.ROOT_PREFIX) or path in CHECKPOINT_PATHS:
        return path
    return str(Path(path).expanduser().absolute())


def _get_flag_name(flag: str) -> str:
    return flag.partition("=")[0]
