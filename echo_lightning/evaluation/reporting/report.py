"""Rendering of self-contained HTML pages, which need no other file and no network access."""

import math
import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import jinja2

from echo_lightning.evaluation.pictures import Picture
from echo_lightning.evaluation.scores import Score, Subgroup, format_number
from echo_lightning.evaluation.task import Task

ABSOLUTE_DIRECTORY_PATTERN = re.compile(
    r"""(?<![^\s'"(\[=])"""  # at the start, or after whitespace, a quote, a bracket or "="
    r"(?:[A-Za-z]:)?[/\\]+(?=\S)"  # the root, with an optional drive letter
    r"(?:(?:(?![,;:] )[^/\\\n])+(?<! )[/\\]+)*"  # directory names, which may contain spaces
)


@dataclass(frozen=True)
class Case:
    """One study, with the model's explanation of its prediction.

    Attributes:
        rank: "best", "median" or "worst".
        id: The study ID.
        result: The text from `Task.describe_prediction`.
        pictures: The figures that explain the prediction.
    """

    rank: str
    id: str
    result: str
    pictures: list[Picture]


@dataclass(frozen=True)
class Report:
    """The variables of the `report.html` template.

    Attributes:
        model: The model's class name.
        dataset: The dataset's name.
        split: The split's display name: "test", "validation" or "held-out".
        study_count: The number of evaluated studies.
        patient_count: The number of distinct patients among them.
        synthetic: Whether the model was trained or evaluated on phantoms.
        real_images: Whether the evaluated images are from patients.
        task: The model's task.
        scores: The results, by metric name.
        protocol: A description of how the predictions were made.
        plots: The task's figures.
        published: The values that the paper reports, by metric name.
        curves: The learning curves.
        cases: The explained example studies.
        notes: Remarks on the data and the run.
        run_details: Label and text of each entry under "About this run".
        config: The resolved configuration, as YAML.
        subgroups: The results of each subgroup, by metadata name.
    """

    model: str
    dataset: str
    split: str
    study_count: int
    patient_count: int
    synthetic: bool
    real_images: bool
    task: Task
    scores: dict[str, Score]
    protocol: str
    plots: list[Picture]
    published: dict[str, float] = field(default_factory=dict)
    curves: list[Picture] = field(default_factory=list)
    cases: list[Case] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    run_details: dict[str, str] = field(default_factory=dict)
    config: str = ""
    subgroups: dict[str, list[Subgroup]] = field(default_factory=dict)


def render_template(template_name: str, **variables: Any) -> str:
    """Render a template from `evaluation/templates`, with HTML escaping."""
    return _get_environment().get_template(template_name).render(variables)


def redact_paths(text: object) -> str:
    """Remove the directories from each absolute path, since they may identify a user or patient."""
    return ABSOLUTE_DIRECTORY_PATTERN.sub("…/", str(text))


def _format_cell(value: Any) -> Any:
    """Format a float with three significant digits, and None or NaN as an empty string."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.3g}"
    return "" if value is None else value


def _encode_picture(picture: Picture) -> str:
    return picture.to_data_uri()


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("echo_lightning.evaluation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "encode_picture": _encode_picture,
        "format_cell": _format_cell,
        "format_number": format_number,
        "redact_paths": redact_paths,
    }
    return environment
