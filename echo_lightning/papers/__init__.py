"""One package for each paper, with its `network.py`, `module.py` and `explain.py`."""

import importlib
import pkgutil

from echo_lightning.training.module import EchoModule


def list_papers() -> list[str]:
    """Return the names of the bundled papers' packages, without importing them."""
    return [package.name for package in pkgutil.iter_modules(__path__)]


def get_model_class(paper: str) -> type[EchoModule]:
    """Return the model class that a paper's package exports, importing only that package."""
    members = vars(importlib.import_module(f"{__name__}.{paper}")).values()
    classes = [item for item in members if isinstance(item, type) and issubclass(item, EchoModule)]
    return next(cls for cls in classes if cls.paper == paper)


def list_models() -> dict[str, type[EchoModule]]:
    """Return every bundled model class, by the name of its package."""
    return {paper: get_model_class(paper) for paper in list_papers()}
