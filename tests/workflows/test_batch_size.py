"""`--auto_batch_size`, gradient accumulation in stages, and the CUDA backend flags."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import yaml
from lightning.pytorch import Trainer
from torch.backends import cuda, cudnn

from echo_lightning import workflows
from echo_lightning.training import distributed, memory_probe
from echo_lightning.training.callbacks import FastCudaKernels
from echo_lightning.training.callbacks.cuda_flags import disable_convolution_tf32
from echo_lightning.workflows import batch_size, factory
from echo_lightning.workflows.config import parse_config

pytestmark = pytest.mark.usefixtures("skip_report_figures")

BATCH_NORM = "--model.normalise_frames=true"


def create_mock_trainer(device="cuda", world_size=1):
    strategy = SimpleNamespace(root_device=torch.device(device))
    return SimpleNamespace(strategy=strategy, world_size=world_size)


def read_batch_settings(directory):
    config = yaml.safe_load((directory / "config.yaml").read_text())
    assert "auto_batch_size" not in config
    return config["data"]["init_args"]["batch_size"], config["trainer"]["accumulate_grad_batches"]


@pytest.fixture
def get_recipe_args(get_demo_args):
    """The arguments of a tiny GEMTrans with an automatic batch size."""
    return lambda size, step_count, *flags: [
        *get_demo_args("gemtrans"),
        "--auto_batch_size=true",
        f"--data.batch_size={size}",
        f"--trainer.accumulate_grad_batches={step_count}",
        *flags,
    ]


@pytest.fixture
def set_memory_limit(monkeypatch):
    """Replace the probe with a limit in samples, and return the list of the probed sizes."""

    def set_limit(max_size):
        probed_sizes = []

        def fits_in_memory(model, data, trainer, size):
            probed_sizes.append(size)
            return size <= max_size

        monkeypatch.setattr(memory_probe, "fits_in_memory", fits_in_memory)
        return probed_sizes

    return set_limit


def choose_batch(arguments, trainer):
    """Return the chosen batch size, accumulation steps and `sync_batchnorm`."""
    config = parse_config("fit", ["--config", *arguments])
    model = config.build_section("model")
    data = config.build_section("data")
    plan = batch_size.plan_batches(config.values, model, trainer)
    batch_size.apply_batch_plan(plan, config.values, model, data, trainer)
    settings = config.values.trainer
    return data.batch_size, settings.accumulate_grad_batches, settings.sync_batchnorm


@pytest.mark.parametrize(
    ("max_size", "device", "world_size", "expected", "expected_probes"),
    [
        (99, "cuda", 1, (16, 1), [16]),
        (7, "cuda", 1, (4, 4), [16, 8, 4]),
        (0, "cuda", 1, (1, 16), [16, 8, 4, 2]),
        (99, "cuda", 4, (4, 1), [4]),
        (99, "cpu", 2, (1, 8), []),
    ],
)
def test_largest_divisor_that_fits_is_chosen(
    max_size, device, world_size, expected, expected_probes, get_recipe_args, set_memory_limit
):
    probed_sizes = set_memory_limit(max_size)
    actual = choose_batch(get_recipe_args(1, 16), create_mock_trainer(device, world_size))
    assert actual == (*expected, False)
    assert probed_sizes == expected_probes


def test_ranks_use_the_smallest_choice(get_recipe_args, set_memory_limit, monkeypatch):
    set_memory_limit(99)
    monkeypatch.setattr(distributed, "all_gather_list", lambda sizes: [*sizes, 2])
    assert choose_batch(get_recipe_args(1, 16), create_mock_trainer(world_size=2)) == (2, 4, False)


@pytest.mark.parametrize(
    ("world_size", "expected"), [(1, (8, 2, False)), (2, (8, 1, False)), (4, (2, 2, True))]
)
def test_batch_norm_keeps_its_sample_count(world_size, expected, get_recipe_args, set_memory_limit):
    probed_sizes = set_memory_limit(99)
    trainer = create_mock_trainer(world_size=world_size)
    assert choose_batch(get_recipe_args(8, 2, BATCH_NORM), trainer) == expected
    assert not probed_sizes


@pytest.mark.parametrize(
    ("device", "world_size", "flags", "expected"),
    [("cuda", 3, BATCH_NORM, (8, 1)), ("cpu", 2, BATCH_NORM, (8, 1)), ("cpu", 3, "", (3, 1))],
)
def test_indivisible_batch_is_rounded_up(
    device, world_size, flags, expected, get_recipe_args, capsys
):
    arguments = get_recipe_args(8, 1, flags) if flags else get_recipe_args(8, 1)
    assert choose_batch(arguments, create_mock_trainer(device, world_size))[:2] == expected
    assert "The recipe's 8 cannot be divided" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], True),
        (["--data.batch_size", "2"], False),
        (["--trainer.accumulate_grad_batches=2"], False),
        (["--auto_batch_size=true", "--data.batch_size=2"], True),
    ],
)
def test_explicit_batch_flags_disable_the_choice(flags, expected):
    config = parse_config("fit", ["--config=gemtrans/echonet-dynamic", "--data.root=.", *flags])
    assert config.values.auto_batch_size is expected


def test_trial_steps_change_no_weights_generator_or_data_order(get_recipe_args):
    config = parse_config("fit", ["--config", *get_recipe_args(1, 4, "--model.dropout=0.5")])
    model = config.build_section("model")
    data = config.build_section("data")
    data.setup("fit", model)
    model.prepare_fit(data)

    def get_state():
        frames = [batch["frames"] for batch in data.train_dataloader()]
        return deepcopy([list(model.parameters()), torch.get_rng_state(), frames])

    expected = get_state()
    trainer = Trainer(accelerator="cpu", precision="bf16-mixed", logger=False)
    memory_probe.run_trial_steps(model, data, trainer, 4)
    torch.testing.assert_close(get_state(), expected, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_choice_is_recorded_and_keeps_the_steps_of_every_fold_and_stage(
    get_recipe_args, set_memory_limit, monkeypatch, tmp_path
):
    probed_sizes = set_memory_limit(2)
    for name in ("plan_batches", "apply_batch_plan"):  # only these see a CUDA device
        function = getattr(batch_size, name)
        wrapper = lambda *args, call=function: call(*args[:-1], create_mock_trainer())  # noqa: E731
        monkeypatch.setattr(factory.batch_size, name, wrapper)
    accumulation_steps = []
    fit = Trainer.fit

    def record_fit(trainer, *args, **kwargs):
        accumulation_steps.append(trainer.accumulate_grad_batches)
        fit(trainer, *args, **kwargs)

    monkeypatch.setattr(Trainer, "fit", record_fit)
    flags = ["--data.folds=3", "--model.prototype_epochs=1", "--trainer.max_epochs=1"]
    run = workflows.train(*get_recipe_args(1, 4, *flags), "--out", tmp_path)
    assert probed_sizes == [4, 2]
    assert accumulation_steps == [2] * 6
    assert {read_batch_settings(path) for path in (run, *run.glob("fold-*"))} == {(2, 2)}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_tiny_model_trains_without_accumulation_on_cuda(get_recipe_args, tmp_path):
    flags = ["--trainer.accelerator=cuda", "--trainer.devices=1", "--out", tmp_path]
    assert read_batch_settings(workflows.train(*get_recipe_args(1, 4, *flags))) == (4, 1)


def get_flags_during_fit(callback, device="cuda"):
    """Return the TF32 and autotuning flags within a fit, and check that they are restored."""
    initial_flags = (cuda.matmul.fp32_precision, cudnn.benchmark)
    callback.on_fit_start(create_mock_trainer(device), None)
    flags = (torch.get_float32_matmul_precision() != "highest", cudnn.benchmark)
    callback.on_fit_end()
    assert (cuda.matmul.fp32_precision, cudnn.benchmark) == initial_flags
    return flags


def test_fast_kernels_are_enabled_on_cuda_unless_configured(monkeypatch, request):
    assert get_flags_during_fit(FastCudaKernels()) == (True, True)
    assert get_flags_during_fit(FastCudaKernels(), "cpu") == (False, False)
    assert get_flags_during_fit(FastCudaKernels(benchmark=False)) == (True, False)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert get_flags_during_fit(FastCudaKernels()) == (True, False)
    request.addfinalizer(lambda: setattr(cuda.matmul, "fp32_precision", "none"))
    cuda.matmul.fp32_precision = "ieee"
    assert get_flags_during_fit(FastCudaKernels()) == (False, False)


def test_convolution_tf32_is_disabled_only_within_the_context():
    with disable_convolution_tf32():
        assert not cudnn.allow_tf32
    assert cudnn.allow_tf32
