"""DDP on the loopback interface. One launch runs every paper, because start-up is slow."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from echo_lightning import papers, workflows
from echo_lightning.data.cache import FrameCache
from echo_lightning.data.loaders import get_default_worker_count
from echo_lightning.errors import UserError

pytestmark = pytest.mark.usefixtures("skip_report_figures")

SCRIPT = """
import gc, json, sys
from echo_lightning import workflows
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.workflows import artifacts
Picture.to_data_uri = lambda _: "data:,"  # as the fixture skip_report_figures does
artifacts._explain_cases = lambda *_: []
gc.freeze()
for command, *arguments in json.loads(sys.argv[1]):
    getattr(workflows, command)(*arguments)
"""
STAGES = {
    "gemtrans": ["--model.pretrain_epochs=1", "--model.prototype_epochs=1", "--data.folds=3"],
    "echognn": ["--model.pretrain_epochs=1", "--data.root=phantoms:24"],
    # One labelled study, so that a rank has batches with none.
    "graphecv": ["--data.labelled_fraction=0.1", "--data.batch_size=1"],
    "pulseheart": ["--model.frozen=true", "--data.augment.flip=0"],
}


def run_commands(commands, directory, launcher=()):
    (script := directory / "script.py").write_text(SCRIPT)
    command = [sys.executable, *launcher, script, json.dumps(commands, default=str)]
    subprocess.run(command, check=True, timeout=900, env=os.environ | {"OMP_NUM_THREADS": "1"})


@pytest.fixture(scope="module")
def runs(get_demo_args, phantoms, tmp_path_factory):
    """Runs of each paper that are trained by two processes and tested by three under torchrun."""
    root = tmp_path_factory.mktemp("processes")
    training = [
        [
            "train",
            *get_demo_args(paper),
            "--trainer.max_epochs=1",
            *STAGES.get(paper, ()),
            "--trainer.devices=2",
            "--out",
            root / paper,
        ]
        for paper in papers.list_models()
    ]
    run_commands(training, root)
    flags = {}
    for paper in papers.list_models():
        best = min((root / paper).glob("**/best.ckpt"))
        flags[paper] = ["--config", best.parents[1] / "config.yaml", "--ckpt_path", best]
    # Of three processes, the first gets every positive, and a last batch of one.
    skewed_root = shutil.copytree(phantoms["echonet-dynamic"], root / "lopsided")
    listing = pd.read_csv(skewed_root / "FileList.csv")[:7]
    listing.assign(Split="TEST", EF=[20, 60, 60] * 2 + [20]).to_csv(skewed_root / "FileList.csv")
    flags["one-sided"] = [*flags["pulseheart"], "--data.root", skewed_root, "--data.batch_size=2"]
    testing = [
        ["test", *checkpoint_args, "--trainer.devices=3", "--out", root / f"{paper}-3"]
        for paper, checkpoint_args in flags.items()
    ]
    run_commands(
        testing,
        root,
        [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=3",
        ],
    )
    return root, flags


@pytest.mark.parametrize("paper", papers.list_models())
def test_world_size_does_not_change_predictions_or_metrics(paper, runs, tmp_path):
    root, flags = runs
    (trained,) = (root / paper).iterdir()
    (three_rank_run,) = (root / f"{paper}-3").iterdir()
    assert (trained / "report.html").exists()
    single_rank_run = workflows.test(*flags[paper], "--trainer.devices=1", "--out", tmp_path)
    for other in (flags[paper][1].parent, three_rank_run):
        tables = (pd.read_csv(run / "predictions.csv") for run in (single_rank_run, other))
        pd.testing.assert_frame_equal(*tables, atol=1e-3)
        scores = (
            json.loads((run / "metrics.json").read_text())["metrics"]
            for run in (single_rank_run, other)
        )
        pd.testing.assert_frame_equal(*map(pd.DataFrame, scores), atol=1e-3)


def test_auc_uses_all_rows_when_one_rank_has_every_positive(runs):
    (run,) = (runs[0] / "one-sided-3").iterdir()
    rows = pd.read_csv(run / "predictions.csv")
    assert rows.index[rows.ef_class_true == "rEF"].tolist() == [0, 3, 6]
    expected = roc_auc_score(rows.ef_class_true == "rEF", rows.ef_class_score)
    logged = pd.read_csv(run / "metrics.csv")["test/roc_auc"].item()
    stored = json.loads((run / "metrics.json").read_text())["metrics"]["roc_auc"]["value"]
    assert (logged, stored) == pytest.approx((expected, expected), abs=0.05)  # the file is rounded


def test_resume_requires_same_world_size(runs, tmp_path):
    (run,) = (runs[0] / "echoglad").iterdir()
    flags = ["--config", run / "config.yaml", "--ckpt_path", run / "checkpoints" / "last.ckpt"]
    with pytest.raises(UserError, match="the run had 2 processes"):
        workflows.fit(*flags, "--trainer.devices=1", "--trainer.max_epochs=3", "--out", tmp_path)


def test_slurm_job_with_fewer_tasks_than_devices_is_rejected(
    trained_run_directory, monkeypatch, tmp_path
):
    job = {"NTASKS": 1, "JOB_NAME": "echo", "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    with pytest.raises(UserError, match="request 4 processes, but the job has 1"):
        workflows.train(
            trained_run_directory / "config.yaml", "--trainer.devices=4", "--out", tmp_path
        )


def test_slurm_cpus_per_task_is_not_divided_among_ranks(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    assert get_default_worker_count(local_process_count=4) == 6


def test_sync_batchnorm_is_rejected_for_fused_activations(get_demo_args, tmp_path):
    flags = ["--model.backbone=mobilenetv3_small_050", "--trainer.sync_batchnorm=true"]
    with pytest.raises(UserError, match="would drop this backbone's activations"):
        workflows.train(*get_demo_args("graphecv"), *flags, "--out", tmp_path)


def test_shared_frame_cache_decodes_each_frame_once(tmp_path):
    first, second = (FrameCache([(3, 2, 2)], 0, use_shared_memory=False) for _ in range(2))
    for cache in (first, second):
        cache.map_to_file(tmp_path / "cache", 100)
    (tmp_path / "cache").unlink()
    first.get_frames(0, np.array([1]), lambda missing: np.full((1, 2, 2), 7))
    frames = second.get_frames(
        0, np.array([1, 2]), lambda missing: np.full((len(missing), 2, 2), 9)
    )
    assert frames.mean((1, 2)).tolist() == [7, 9]
