"""A subclass, and a model in the user's own package, work through every command."""

import json
import sys

import pandas as pd
import pytest

from echo_lightning import cli, workflows
from echo_lightning.errors import UserError
from echo_lightning.papers.gemtrans import GEMTrans
from echo_lightning.training import checkpoint

pytestmark = pytest.mark.usefixtures("skip_report_figures")

PACKAGE_SOURCE = """
import torch

from echo_lightning.data.sampling import Inputs
from echo_lightning.evaluation.ef import EF
from echo_lightning.papers.gemtrans import GEMTrans
from echo_lightning.training.module import EchoModule
from echo_lightning.training.optimisation import Optimisation


class ConstantGEMTrans(GEMTrans):
    def __init__(self, constant: float = 42.0, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters(logger=False)

    def predict(self, batch):
        return {"ef": torch.full_like(batch["ef"], self.hparams.constant)}


class ConstantModel(EchoModule):
    task = EF

    def __init__(self, size: int = 32, constant: float = 42.0):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.inputs = Inputs(("A4C",), size, frames=8, labels=("ef",))
        self.optimisation = Optimisation("adam", 1e-3, 0, "cosine", 0, EF.monitor("ef_mae"))
        self.bias = torch.nn.Parameter(torch.zeros(1))

    def losses(self, batch):
        return {"ef": (self.bias - batch["ef"]).abs().mean()}

    def predict(self, batch):
        return {"ef": torch.full_like(batch["ef"], self.hparams.constant)}
"""
CONSTANT_EF = 37


def read_efs(path):
    return set(pd.read_csv(path)["ef"])


@pytest.fixture(scope="module", params=["ConstantGEMTrans", "ConstantModel"])
def external_run(request, get_demo_args, phantoms, tmp_path_factory):
    """The class path of a model in the module `lab_models`, and the directory of its run."""
    directory = tmp_path_factory.mktemp("lab")
    (directory / "lab_models.py").write_text(PACKAGE_SOURCE)
    class_path = f"lab_models.{request.param}"
    arguments = get_demo_args("gemtrans")
    if request.param == "ConstantModel":
        data = {"class_path": "EchoNetDynamic", "init_args": {"root": arguments[-1]}}
        config = {"trainer": {"max_epochs": 2, "accelerator": "cpu"}, "data": data}
        (directory / "lab.yaml").write_text(json.dumps(config))
        arguments = [directory / "lab.yaml", "--data.num_workers=0"]
    flags = ["--model", class_path, "--model.constant", CONSTANT_EF, "--out", directory / "runs"]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        yield class_path, workflows.train(*arguments, *flags)
    sys.modules.pop("lab_models", None)


def test_test_command_restores_class_named_by_config(external_run, tmp_path):
    _, run_directory = external_run
    best_path = run_directory / "checkpoints" / "best.ckpt"
    flags = ["--config", run_directory / "config.yaml", "--ckpt_path", best_path, "--out", tmp_path]
    assert read_efs(workflows.test(*flags) / "predictions.csv") == {CONSTANT_EF}


def test_resume_restores_class(external_run):
    _, run_directory = external_run
    (run_directory / "run.json").write_text(json.dumps({"split": "test", "finished": False}))
    for name in ("report.html", "predictions.csv"):
        (run_directory / name).unlink()
    assert read_efs(workflows.resume(run_directory) / "predictions.csv") == {CONSTANT_EF}


def test_analyze_restores_class_named_by_flag(external_run, phantoms, tmp_path):
    class_path, run_directory = external_run
    video_path = min((phantoms["echonet-dynamic"] / "Videos").iterdir())
    best_path = run_directory / "checkpoints" / "best.ckpt"
    arguments = ["--model", class_path, best_path, video_path, "--out", tmp_path]
    assert cli.main(["analyze", *map(str, arguments)]) == 0
    assert read_efs(tmp_path / "results.csv") == {CONSTANT_EF}


def test_fine_tuning_restores_class_named_by_flag(external_run, phantoms, tmp_path):
    class_path, run_directory = external_run
    flags = ["--data", "echonet-dynamic", "--data.root", phantoms["echonet-dynamic"]]
    flags += ["--model", class_path, "--trainer.max_epochs=1", "--out", tmp_path]
    fine_tuned = workflows.train(run_directory / "checkpoints" / "best.ckpt", *flags)
    assert read_efs(fine_tuned / "predictions.csv") == {CONSTANT_EF}


def test_unnamed_external_class_is_not_imported(external_run, tmp_path, monkeypatch):
    class_path, run_directory = external_run
    monkeypatch.delitem(sys.modules, "lab_models")
    with pytest.raises(UserError, match=f"--model {class_path}"):
        workflows.analyze(run_directory / "checkpoints" / "best.ckpt", tmp_path, out=tmp_path)
    assert "lab_models" not in sys.modules


@pytest.mark.parametrize("external_run", ["ConstantGEMTrans"], indirect=True)
def test_base_class_rejects_subclass_checkpoint(external_run):
    class_path, run_directory = external_run
    with pytest.raises(UserError, match=class_path):
        GEMTrans.load_from_checkpoint(run_directory / "checkpoints" / "best.ckpt")


def test_checkpoint_cannot_name_another_package_module(trained_run_directory, tmp_path):
    saved = checkpoint.read_checkpoint(trained_run_directory / "checkpoints" / "best.ckpt")
    saved[checkpoint.METADATA_KEY]["class_path"] = "echo_lightning.__main__.main"
    checkpoint.write_checkpoint(saved, tmp_path / "edited.ckpt")
    with pytest.raises(UserError, match="is not a bundled model"):
        workflows.analyze(tmp_path / "edited.ckpt", tmp_path, out=tmp_path)
