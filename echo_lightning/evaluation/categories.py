"""Classes that are derived from the `category` field of the studies."""

import re
from collections.abc import Sequence

import numpy as np

from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import Study
from echo_lightning.errors import require
from echo_lightning.evaluation.classification import Classes

MAX_CLASS_COUNT = 50
# Word prefixes that identify each severity grade, from healthy to most severe.
SEVERITY_PATTERNS = (
    r"(no|non|none|not|nil|normal|absent|0)\b|healthy|intact|control|neg",
    "trace|trivial",
    "early|mild",
    "mod|signif",
    "sev",
)


def create_classes(names: Sequence[str]) -> Classes:
    """Create the classes of the `category` label, with the healthy class first in `names`."""
    require(
        1 < len(set(names)) == len(names),
        f"--model.classes takes two or more different names, got [{','.join(map(str, names))}]",
    )
    return Classes("category", tuple(names))


def infer_class_names(studies: Sequence[Study]) -> tuple[str, ...]:
    """Return the distinct categories of `studies`, ordered from healthy to most severe.

    The order comes from severity terms, such as mild and severe, or from a number in each name.

    Raises:
        UserError: If the number of categories is out of range, or the healthy one is ambiguous.
    """
    names = sorted({str(study.category) for study in studies}, key=_get_sort_key)
    require(
        1 < len(names) <= MAX_CLASS_COUNT,
        f"the training studies have {len(names):,} categories; "
        f"the model takes 2 to {MAX_CLASS_COUNT}",
    )
    has_one_healthy_class = _infer_severity(names[0]) == 0 < _infer_severity(names[1])
    are_numbered = all(re.fullmatch(r"\D*\d+", name) for name in names)
    require(
        has_one_healthy_class or are_numbered,
        "cannot infer which category is the healthy one; "
        f"list it first in --model.classes [{','.join(names)}]",
    )
    return tuple(names)


def validate_categories(data: EchoDataModule, classes: Classes) -> None:
    """Raise a `UserError` if a study in any split has a category that is not in `classes`."""
    for studies in data.studies.values():
        for study in studies:
            require(
                not study.category or classes.get_index(study.category) >= 0,
                f"study {study.id} is {study.category!r}, which is not one of the model's classes "
                f"({', '.join(classes.names)}); correct its label, or set --model.classes",
            )


def _infer_severity(name: str) -> float:
    """Return the mean index of the `SEVERITY_PATTERNS` that match, or their count if none does."""
    words = re.sub(r"[\W_]+", " ", name.casefold())
    grades = [
        grade
        for grade, pattern in enumerate(SEVERITY_PATTERNS)
        if re.search(rf"\b(?:{pattern})", words)
    ]
    return float(np.mean(grades)) if grades else float(len(SEVERITY_PATTERNS))


def _get_sort_key(name: str) -> tuple[float, int, str]:
    """Order categories by severity, then by the first number in the name, then alphabetically."""
    number_match = re.search(r"\d+", name)
    return _infer_severity(name), int(number_match[0]) if number_match else 0, name
