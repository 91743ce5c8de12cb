"""The commands import only what they need, and report missing files before importing torch."""

import importlib
import pkgutil

import pytest
from cli_process import SLOW_PACKAGES, run_cli

from echo_lightning import workflows
from echo_lightning.cli import main
from echo_lightning.errors import UserError

UNKNOWN_EXPERIMENT = "is neither a file nor an experiment; choose from "
MISSING_WEIGHTS = "missing.ckpt: there is no such file of weights"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train gemtrans/dmeo", f"gemtrans/dmeo {UNKNOWN_EXPERIMENT}"),
        ("train --no-test gemtrnas/demo", f"gemtrnas/demo {UNKNOWN_EXPERIMENT}"),
        ("train missing.yaml", f"missing.yaml {UNKNOWN_EXPERIMENT}"),
        ("train missing.ckpt", MISSING_WEIGHTS),
        ("train gemtrans/demo --init-from missing.ckpt", MISSING_WEIGHTS),
        ("train gemtrans/demo --seeds 3", "at least two seeds"),
        ("fit -c missing.yaml -c gemtrans/demo", f"missing.yaml {UNKNOWN_EXPERIMENT}"),
        ("validate --config=missing.yaml", f"missing.yaml {UNKNOWN_EXPERIMENT}"),
        ("test --config gemtrans/demo --ckpt_path missing.ckpt", MISSING_WEIGHTS),
        ("predict --ckpt_path=missing.ckpt", MISSING_WEIGHTS),
        ("resume missing", "missing has no run.json"),
        ("sweep missing.yaml", "missing.yaml does not exist"),
        ("compare missing", "missing has no metrics.json"),
    ],
)
def test_argument_error_precedes_slow_imports_and_matches_python_api(command, message):
    result, modules = run_cli(*command.split())
    assert result.returncode == 2
    assert not modules & SLOW_PACKAGES

    name, *arguments = command.replace("--no-test", "").split()
    with pytest.raises(UserError, match=message) as error:
        getattr(workflows, name)(*arguments)
    assert result.stderr == f"echo-lightning: error: {error.value}\n"


@pytest.mark.parametrize(
    "command", ["analyze missing.ckpt video.mp4 --out results", "export missing.ckpt --out a.onnx"]
)
def test_missing_checkpoint_error_precedes_slow_imports(command):
    result, modules = run_cli(*command.split())
    assert result.returncode == 2
    assert result.stderr == f"echo-lightning: error: {MISSING_WEIGHTS}\n"
    assert not modules & SLOW_PACKAGES


@pytest.mark.parametrize(
    "flags",
    [
        "--ckpt_path null",
        "--ckpt_path=None",
        "--ckpt_path missing.ckpt --ckpt_path null",
        "--init-from missing.ckpt",
    ],
)
def test_early_validation_ignores_files_that_are_not_read(flags, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "gemtrans/demo", *flags.split(), "--print_config"])
    assert "GEMTrans" in capsys.readouterr().out


def test_compare_of_trained_run_avoids_slow_imports(trained_run_directory):
    result, modules = run_cli("compare", trained_run_directory, trained_run_directory)
    assert result.returncode == 0
    assert "ef_mae" in result.stdout
    assert not modules & SLOW_PACKAGES


def test_workflow_functions_are_not_shadowed_by_modules():
    for module in pkgutil.iter_modules(workflows.__path__):
        importlib.import_module(f"{workflows.__name__}.{module.name}")
    assert [getattr(workflows, name).__name__ for name in workflows.__all__] == workflows.__all__
    assert set(workflows.__all__) <= set(dir(workflows))
    assert not hasattr(workflows, "trian")
