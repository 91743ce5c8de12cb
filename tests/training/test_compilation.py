"""Each network compiles as one graph, which serves every batch of an epoch."""

from copy import deepcopy

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from training_steps import CASES, build_modules, run_epoch

from echo_lightning.nn.cpu_layers import CpuOptimizedDropout
from echo_lightning.training.compilation import GraphBreakWarning, compile_networks, iter_networks

pytestmark = pytest.mark.filterwarnings(
    "error::echo_lightning.training.compilation.GraphBreakWarning"
)

# These two have the same networks as their demos.
NETWORK_CASES = [case for case in CASES if case not in ("echoglad-paper", "echognn-pretraining")]


class CountingBackend:
    """A `torch.compile` backend that runs each captured graph eagerly."""

    def __init__(self):
        torch.compiler.reset()
        self.graph_count = 0

    def __call__(self, graph, example_inputs):
        self.graph_count += 1
        return graph.forward


class BatchSizeRecorder(Callback):
    def __init__(self):
        self.batch_sizes = set()

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.batch_sizes.add(len(batch["study"]))


class Sign(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def create_model(*layers):
    return nn.Sequential(nn.Sequential(nn.Linear(3, 3), *layers))


@pytest.mark.parametrize("case", NETWORK_CASES)
def test_epoch_compiles_one_graph_per_network(case, get_demo_args):
    model, data = build_modules(get_demo_args, *CASES[case])
    backend = CountingBackend()
    model.compile_submodules(backend=backend)
    recorder = BatchSizeRecorder()
    run_epoch(case, model, data, recorder)
    assert len(recorder.batch_sizes) == 2
    called_networks = [
        network for network in iter_networks(model) if network._compiled_call_impl.max_batch_size
    ]
    assert backend.graph_count == len(called_networks) > 0


def test_small_batches_and_evaluation_do_not_recompile():
    model = create_model(nn.Tanh())
    eager_model = deepcopy(model)
    backend = CountingBackend()
    compile_networks(model, backend=backend)
    for batch_size in (5, 2, 1, 0, 7):
        x = torch.randn(batch_size, 3)
        torch.testing.assert_close(model(x), eager_model(x))
    with torch.no_grad():
        model(x)
    model.eval()(x)
    assert backend.graph_count == 1


def test_constant_batch_size_of_one_is_compiled():
    model = create_model(CpuOptimizedDropout(0.5))
    backend = CountingBackend()
    compile_networks(model, backend=backend)
    model(torch.randn(1, 3))
    assert backend.graph_count == 1


def test_copy_of_compiled_network_uses_its_own_weights():
    model = create_model()
    compile_networks(model, backend=CountingBackend())
    network = deepcopy(model[0])
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    assert not network(torch.randn(2, 3)).any()


def test_graph_break_warns_and_computes_the_same_output():
    model = create_model(Sign())
    x = torch.randn(2, 3)
    expected = model(x)
    compile_networks(model, backend=CountingBackend())
    with pytest.warns(GraphBreakWarning, match="Sequential compiles as several graphs: Data-dep"):
        torch.testing.assert_close(model(x), expected)
