"""Resolution of a checkpoint's model class, without importing code that the user did not name."""

import json
import pkgutil
from typing import Any

from echo_lightning import papers
from echo_lightning.errors import UserError, require
from echo_lightning.training import checkpoint
from echo_lightning.training.module import EchoModule
from echo_lightning.training.restoration import filter_init_arguments, get_class_path


def format_model_flag(content: dict[str, Any], named_class: type[EchoModule] | None) -> str:
    """Return the `--model` flag that builds the model of a checkpoint.

    Args:
        content: The checkpoint.
        named_class: The class that the user's config file or `--model` flag names, if any.
    """
    model_class = _resolve_model_class(content[checkpoint.METADATA_KEY], named_class)
    init_args = filter_init_arguments(model_class, content["hyper_parameters"])
    model = {"class_path": get_class_path(model_class), "init_args": init_args}
    return f"--model={json.dumps(model)}"


def _resolve_model_class(
    metadata: dict[str, Any], named_class: type[EchoModule] | None
) -> type[EchoModule]:
    """Return the class that the checkpoint's `metadata` names, if it is bundled or was named."""
    paper = metadata["paper"]
    class_path = metadata.get("class_path")
    if not class_path:  # formats 1 and 2 record only the paper
        if named_class and named_class.paper == paper:
            return named_class
        require(
            paper in papers.list_papers(),
            f"the checkpoint's model {paper!r} is not bundled; name its class with --model",
        )
        return papers.get_model_class(paper)

    class_name = class_path.rpartition(".")[2]
    if named_class and class_name in (cls.__name__ for cls in named_class.__mro__):
        return named_class
    if not class_path.startswith("echo_lightning."):
        raise UserError(
            f"the checkpoint's model {class_path} is not part of echo_lightning, and importing it "
            f"runs its code. To allow that, add --model {class_path}"
        )
    model_class = None
    if paper in papers.list_papers() and class_path.startswith(f"{papers.__name__}.{paper}."):
        model_class = papers.get_model_class(paper)
        if model_class.__name__ != class_name:  # a second model in the paper's package
            module = pkgutil.resolve_name(class_path.rpartition(".")[0])
            model_class = getattr(module, class_name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, EchoModule)):
        raise UserError(f"the checkpoint's model {class_path} is not a bundled model")
    return model_class
