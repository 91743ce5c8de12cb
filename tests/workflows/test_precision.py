"""Mixed precision, GPUs, `torch.compile` and network isolation."""

import socket
from functools import partial

import pandas as pd
import pytest
import torch

from echo_lightning import papers, workflows
from echo_lightning.nn.weights import read_state_dict
from echo_lightning.workflows.config import parse_config
from echo_lightning.workflows.run_directory import RunDirectory

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")

REQUIRES_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("paper", papers.list_models())
def test_half_precision_loss_is_close_to_float32_loss(paper, dtype, get_demo_args):
    torch.manual_seed(0)
    flags = ["--model.unlabelled_weight=0"] if paper == "graphecv" else []
    config = parse_config("fit", ["--config", *get_demo_args(paper), *flags])
    model = config.build_section("model").eval()
    data = config.build_section("data")
    data.prepare_studies(model.inputs)
    model.prepare_fit(data)
    batch = next(iter(data.train_dataloader()))
    expected = sum(model.losses(batch).values())
    with torch.autocast("cpu", dtype):
        actual = sum(model.losses(batch).values())
    actual.backward()
    assert actual.dtype == torch.float32
    assert actual.item() == pytest.approx(expected.item(), rel=0.05)
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@REQUIRES_GPU
@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["null", "16-mixed", "32"])
@pytest.mark.parametrize("paper", papers.list_models())
def test_gpu_checkpoint_runs_on_cpu(paper, precision, get_demo_args, tmp_path):
    flags = [
        "--trainer.accelerator=cuda",
        "--trainer.devices=1",
        f"--trainer.precision={precision}",
    ]
    run = workflows.train(*get_demo_args(paper), *flags, "--out", tmp_path)
    assert ("mixed" in (run / "metrics.json").read_text().partition("Hardware")[2]) == (
        precision != "32"
    )
    checkpoint_args = [
        "--config",
        run / "config.yaml",
        "--ckpt_path",
        RunDirectory(run).best_checkpoint_path,
        "--trainer.precision=32",
    ]
    cpu_run = workflows.test(*checkpoint_args, "--trainer.accelerator=cpu")
    assert pd.read_csv(cpu_run / "predictions.csv").id.equals(
        pd.read_csv(run / "predictions.csv").id
    )


def test_compile_preserves_state_dict(get_demo_args, tmp_path, monkeypatch):
    graphs = []
    backend = lambda graph, inputs: graphs.append(graph) or graph.forward  # noqa: E731
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    flags = ["--config", *get_demo_args("transporter"), "--trainer.max_epochs=1", "--out", tmp_path]
    runs = [workflows.fit(*flags, f"--compile={switch}") for switch in ("false", "true")]
    assert graphs
    weights = (read_state_dict(RunDirectory(run).last_checkpoint_path) for run in runs)
    torch.testing.assert_close(
        *({name: value for name, value in state.items() if value is not None} for state in weights)
    )


def test_default_run_opens_no_connection(get_demo_args, tmp_path, monkeypatch):
    addresses = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: addresses.append(address))
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: addresses.append(host))
    monkeypatch.delenv("WANDB_MODE")
    workflows.train(*get_demo_args("gemtrans"), "--out", tmp_path)
    assert addresses == []
