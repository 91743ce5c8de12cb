"""Parsing of a W&B sweep file into an Optuna search space. Unsupported keys are errors."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from echo_lightning.data.tables import read_text
from echo_lightning.errors import UserError, require
from echo_lightning.evaluation.migrations import migrate_metric_name

IGNORED_KEYS = ("name", "description", "project", "entity", "program")  # affect no trial
SUPPORTED_KEYS = (
    *IGNORED_KEYS,
    "method",
    "metric",
    "parameters",
    "early_terminate",
    "run_cap",
    "command",
)
METHODS = ("grid", "random", "bayes")


@dataclass(frozen=True)
class SweepFile:
    """The validated contents of a sweep file.

    Attributes:
        method: The search method, one of `METHODS`.
        metric: The logged name of the objective, such as `val/ef_mae`.
        minimize: Whether lower values of `metric` are better.
        target: The value of `metric` at which the sweep stops.
        space: The distributions by flag name. Categorical choices are JSON strings.
        command: The arguments of `train`: the experiment and the flags common to all trials.
        run_cap: The default number of trials.
        pruning: The first validation at which to prune, and the reduction factor.
    """

    method: str
    metric: str
    minimize: bool
    target: float | None
    space: dict[str, BaseDistribution]
    command: list[str]
    run_cap: int | None
    pruning: tuple[int, int] | None

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Read a sweep file, raising a `UserError` that names `path` if it is invalid."""
        try:
            return cls._from_dict(yaml.safe_load(read_text(path)))
        except UserError as error:
            raise UserError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from error
        except KeyError as error:
            raise UserError(f"{path}: the key {error} is missing") from error
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} is not a sweep file: {' '.join(str(error).split())}"
            ) from error

    @classmethod
    def _from_dict(cls, content: Any) -> Self:
        """Validate the parsed YAML `content`. A missing key raises `KeyError`."""
        _validate_keys(content, SUPPORTED_KEYS, "")
        metric = content["metric"]
        _validate_keys(metric, ("name", "goal", "target"), "metric.")
        goal = metric.get("goal", "minimize")
        method = content["method"]
        require(method in METHODS, f"method must be one of {', '.join(METHODS)}, got {method}")
        require(
            goal in ("minimize", "maximize"),
            f"metric.goal must be minimize or maximize, got {goal}",
        )
        require(
            str(metric["name"]).startswith("val/"),
            f"metric.name must begin with val/, got {metric['name']}",
        )
        space = _read_parameters(content["parameters"], "parameters")
        if method == "grid":
            for name, distribution in space.items():
                is_discrete = isinstance(distribution, CategoricalDistribution | IntDistribution)
                require(is_discrete, f"a grid needs parameters.{name} to list its values")
        pruning = None
        if "early_terminate" in content:
            pruning = _parse_early_terminate(content["early_terminate"])
        return cls(
            method=method,
            metric=migrate_metric_name(metric["name"]),
            minimize=goal == "minimize",
            target=float(metric["target"]) if "target" in metric else None,
            space=space,
            command=_parse_command(list(map(str, content["command"]))),
            run_cap=int(content["run_cap"]) if "run_cap" in content else None,
            pruning=pruning,
        )


def list_choices(distribution: Any) -> Sequence[Any]:
    """Return every value of a discrete distribution, or the bounds of a continuous one."""
    if isinstance(distribution, IntDistribution):
        return range(distribution.low, distribution.high + 1, distribution.step)
    return list(getattr(distribution, "choices", None) or (distribution.low, distribution.high))


def format_flags(parameters: Mapping[str, Any]) -> list[str]:
    """Format a trial's parameters as the flags that `wandb agent` substitutes for `${args}`."""
    flags = []
    for name, sampled_value in parameters.items():
        is_categorical = isinstance(sampled_value, str)
        value = json.loads(sampled_value) if is_categorical else sampled_value
        flags.append(f"--{name}={'null' if value is None else value}")
    return flags


def _validate_keys(section: Any, keys: Iterable[str], prefix: str) -> None:
    """Require a mapping with no key outside `keys`. `prefix` is its key path, for messages."""
    require(isinstance(section, Mapping), f"{prefix.rstrip('.') or 'the file'} must be a mapping")
    for key in section:
        require(key in keys, f"{prefix}{key} cannot be used without W&B's server; remove it")


def _read_parameters(parameters: Any, key_path: str) -> dict[str, BaseDistribution]:
    """Return the distributions by flag name, joining the names of nested `parameters` with dots."""
    require(isinstance(parameters, Mapping) and parameters, f"{key_path} is empty")
    space: dict[str, BaseDistribution] = {}
    for name, specification in parameters.items():
        prefix = f"{key_path}.{name}."
        if isinstance(specification, Mapping) and "parameters" in specification:
            for key in specification:
                require(key == "parameters", f"{prefix}{key} cannot be combined with parameters")
            nested = _read_parameters(specification["parameters"], f"{prefix}parameters")
            distributions = {f"{name}.{key}": value for key, value in nested.items()}
        else:
            distributions = {name: _parse_distribution(prefix, specification)}
        for key in distributions:
            require(key not in space, f"{key_path} defines {key} twice")
        space |= distributions
    return space


def _parse_distribution(prefix: str, specification: Any) -> BaseDistribution:
    """Convert the specification of the parameter at the key path `prefix` to a distribution."""
    _validate_keys(specification, ("distribution", "value", "values", "min", "max", "q"), prefix)
    if "value" in specification or "values" in specification:
        value_key = "value" if "value" in specification else "values"
        _validate_keys(specification, ("distribution", value_key), prefix)
        kind = specification.get("distribution", "constant")
        values = specification.get("values", [specification.get("value")])
        require(kind in ("categorical", "constant"), f"{prefix}distribution {kind} takes no values")
        require(
            isinstance(values, list) and values,
            f"{prefix}values must be a list that is not empty, got {values}",
        )
        return CategoricalDistribution([json.dumps(value) for value in values])
    has_integer_bounds = all(isinstance(specification[bound], int) for bound in ("min", "max"))
    kind = specification.get("distribution", "int_uniform" if has_integer_bounds else "uniform")
    low = float(specification["min"])  # YAML parses 1e-4 as a string
    high = float(specification["max"])
    if kind == "q_uniform":
        step = float(specification.get("q", 1))
        require(step > 0, f"{prefix}q must be greater than 0, got {step}")
        low = step * round(low / step)
        high = step * round(high / step)
        if step.is_integer():
            return IntDistribution(int(low), int(high), step=int(step))
        return FloatDistribution(low, high, step=step)
    _validate_keys(specification, ("distribution", "min", "max"), prefix)
    if kind == "int_uniform":
        return IntDistribution(int(low), int(high))
    if kind == "log_uniform":
        return FloatDistribution(math.exp(low), math.exp(high), log=True)
    is_supported = kind in ("uniform", "log_uniform_values")
    require(is_supported, f"{prefix}distribution {kind} cannot be used without W&B's server")
    return FloatDistribution(low, high, log=kind != "uniform")


def _parse_command(arguments: list[str]) -> list[str]:
    """Return the arguments after `train` as `--flag=value`, without loggers and `--no-test`."""
    require(
        "train" in arguments[:-2] and arguments[-1] == "${args}",
        "command must run `train EXPERIMENT`, and end with ${args}",
    )
    train_arguments: list[str] = []
    for argument in arguments[arguments.index("train") + 1 : -1]:
        require("${" not in argument, f"command's {argument} cannot be used without W&B's agent")
        previous = train_arguments[-1] if train_arguments else ""
        is_value_missing = previous.startswith("--") and "=" not in previous
        if is_value_missing and not argument.startswith("--"):
            train_arguments[-1] += f"={argument}"
        else:
            train_arguments.append(argument)
    return [
        argument
        for argument in train_arguments
        if not argument.startswith(("--trainer.logger", "--no-test"))
    ]


def _parse_early_terminate(section: Any) -> tuple[int, int]:
    """Return Hyperband's first validation at which to prune, and its reduction factor."""
    _validate_keys(section, ("type", "min_iter", "max_iter", "s", "eta"), "early_terminate.")
    require(
        section["type"] == "hyperband",
        f"early_terminate.type must be hyperband, got {section['type']}",
    )
    eta = section.get("eta", 3)
    require(
        isinstance(eta, int) and eta > 1,
        f"early_terminate.eta must be an integer greater than 1, got {eta}",
    )
    min_resource = section.get("min_iter") or section["max_iter"] / eta ** section["s"]
    return max(int(min_resource), 1), eta
