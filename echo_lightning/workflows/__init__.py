"""The Python API of the commands, with one function for each.

A function's module is imported on first access (PEP 562), so that `compare` and the validation of
arguments do not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = [
    "analyze",
    "analyze_with",
    "check",
    "compare",
    "export",
    "fit",
    "load_model",
    "predict",
    "resume",
    "sweep",
    "synth",
    "test",
    "train",
    "validate",
]

# No module may be named like a function: importing it would bind that name to the module.
_MODULE_NAMES = {
    "analyze": "analysis",
    "analyze_with": "analysis",
    "check": "checking",
    "compare": "comparison",
    "export": "exporting",
    "fit": "training",
    "load_model": "analysis",
    "predict": "evaluation",
    "resume": "training",
    "sweep": "sweeping",
    "synth": "synthesis",
    "test": "evaluation",
    "train": "training",
    "validate": "evaluation",
}

if TYPE_CHECKING:
    from echo_lightning.workflows.analysis import analyze, analyze_with, load_model
    from echo_lightning.workflows.checking import check
    from echo_lightning.workflows.comparison import compare
    from echo_lightning.workflows.evaluation import predict, test, validate
    from echo_lightning.workflows.exporting import export
    from echo_lightning.workflows.sweeping import sweep
    from echo_lightning.workflows.synthesis import synth
    from echo_lightning.workflows.training import fit, resume, train
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_NAMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
