"""`torch.compile` for the training step: one graph per network, for every batch size above 1."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from echo_lightning.nn.auxiliary_losses import CavityAuxiliaryLoss

# Progressive resizing compiles a graph for each image size. Torch's default limit is 8.
MAX_GRAPHS_PER_NETWORK = 64


class GraphBreakWarning(UserWarning):
    """A network contains an operation that `torch.compile` cannot capture."""


def compile_networks(model: nn.Module, **options: Any) -> None:
    """Compile the networks of `model` in place. State-dict keys stay, and copies are not compiled.

    Args:
        model: The module whose children are compiled; see `iter_networks`.
        **options: Further arguments of `torch.compile`, such as `backend`.
    """
    for network in iter_networks(model):
        # `nn.Module.compile` sets this attribute too, but to a function that every call enters.
        network._compiled_call_impl = _CompiledCall(model, network, options)


def iter_networks(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the children of `model` that have layers with parameters, except the loss modules."""
    for child in model.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from iter_networks(child)
        elif not isinstance(child, CavityAuxiliaryLoss) and any(
            list(layer.parameters()) for layer in child.children()
        ):
            yield child


class _CompiledCall:
    """Calls a network's compiled graph in a training step, and its eager code otherwise.

    Evaluation has many input shapes and few calls of each, so compiling it would cost time.
    """

    def __init__(self, model: nn.Module, network: nn.Module, options: dict[str, Any]) -> None:
        self.model = model
        self.network = network
        self.options = options
        self.max_batch_size = 0
        self.is_single_graph = True
        self.compiled_function = self._compile_network()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = tree_leaves((args, kwargs))
        tensors = [value for value in leaves if isinstance(value, Tensor) and value.ndim]
        if not (self.model.training and torch.is_grad_enabled() and tensors):
            return self.network._call_impl(*args, **kwargs)
        batch_size = len(tensors[0])
        self.max_batch_size = max(self.max_batch_size, batch_size)
        # Torch specializes sizes 0 and 1, so a final batch of one sample would compile again.
        if batch_size < 2 <= self.max_batch_size or not batch_size:
            return self.network._call_impl(*args, **kwargs)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS_PER_NETWORK):
            return self._call_compiled(*args, **kwargs)

    def _call_compiled(self, *args: Any, **kwargs: Any) -> Any:
        """Call the compiled function. If tracing fails, warn and allow graph breaks."""
        try:
            return self.compiled_function(*args, **kwargs)
        except (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError) as error:
            if not self.is_single_graph:
                raise
            cause = str(error).strip().partition("\n")[0]
            message = f"{type(self.network).__name__} compiles as several graphs: {cause}"
            warnings.warn(message, GraphBreakWarning, stacklevel=1)
        self.is_single_graph = False
        self.compiled_function = self._compile_network()
        return self.compiled_function(*args, **kwargs)

    def _compile_network(self) -> Callable[..., Any]:
        return torch.compile(
            self.network._call_impl, fullgraph=self.is_single_graph, dynamic=False, **self.options
        )
