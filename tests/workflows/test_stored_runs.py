"""Checkpoints, configs and run directories of checkpoint format 1 load, score and resume."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml

from echo_lightning import papers, workflows
from echo_lightning.evaluation.migrations import migrate_metric_name
from echo_lightning.training import checkpoint
from echo_lightning.training.migrations import RENAMED_VALUES, migrate_metadata
from echo_lightning.workflows.config import parse_config

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1"
# Format 1 gave these for frames of unknown phase, for which they are not defined.
END_DIASTOLIC_COLUMNS = ["lv_mass_g", "relative_wall_thickness"]
STORED_PAPERS = sorted(path.parent.name for path in FORMAT_1.glob("*/best.ckpt"))


def assert_predictions_match(run_directory, expected_path):
    """Compare the stored columns. The tolerance allows for another processor's rounding."""
    expected = pd.read_csv(expected_path).drop(columns=END_DIASTOLIC_COLUMNS, errors="ignore")
    actual = pd.read_csv(run_directory / "predictions.csv")[expected.columns]
    pd.testing.assert_frame_equal(actual, expected, rtol=0.01, atol=0.01)


def test_seven_papers_have_fixtures():
    assert len(STORED_PAPERS) == 7


@pytest.mark.parametrize("paper", STORED_PAPERS)
def test_checkpoint_loads_every_tensor(paper):
    path = FORMAT_1 / paper / "best.ckpt"
    stored = torch.load(path, weights_only=True)
    model = papers.get_model_class(paper).load_from_checkpoint(path, weights_only=True)

    assert stored[checkpoint.METADATA_KEY]["format"] == 1
    state_dict = model.state_dict()
    for name, tensor in stored["state_dict"].items():
        if torch.is_tensor(tensor):
            assert torch.equal(state_dict[name], tensor), name


@pytest.mark.parametrize("paper", STORED_PAPERS)
def test_checkpoint_reproduces_stored_predictions(paper, tmp_path):
    directory = FORMAT_1 / paper
    flags = ["--config", directory / "config.yaml", "--ckpt_path", directory / "best.ckpt"]
    run_directory = workflows.test(*flags, "--out", tmp_path)
    assert_predictions_match(run_directory, directory / "predictions.csv")


def test_interrupted_run_resumes_to_stored_predictions(tmp_path):
    run_directory = shutil.copytree(FORMAT_1 / "interrupted_run", tmp_path / "run")
    workflows.resume(run_directory)

    assert json.loads((run_directory / "run.json").read_text())["finished"]
    assert set(pd.read_csv(run_directory / "metrics.csv").epoch) >= {0, 1, 2, 3}
    assert_predictions_match(run_directory, FORMAT_1 / "interrupted_run_predictions.csv")


@pytest.mark.parametrize(
    ("paper", "dataset", "views", "protocol"),
    [
        ("gemtrans", "camus", ("A4C", "A2C"), "regression, A2C A4C"),
        ("graphecv", "camus", ("A2C", "A4C"), "biplane shared-height, A2C A4C"),
        ("graphecv", "echonet-dynamic", ("A4C",), "single-plane textbook, A4C"),
        ("graphecv", "echonet-pediatric", ("A4C", "PSAX"), "area-length, A4C PSAX"),
        ("graphecv", "manifest", ("A4C",), "unknown method, A4C"),
    ],
)
def test_migration_keys_margin_by_method_and_views(paper, dataset, views, protocol):
    metadata = checkpoint.read_checkpoint(FORMAT_1 / paper / "best.ckpt")[checkpoint.METADATA_KEY]
    metadata["trained_on"]["dataset"] = dataset
    metadata["inputs"]["views"] = views
    assert migrate_metadata(metadata)["ef_margins"] == {protocol: metadata["ef_margin"]}


@pytest.mark.parametrize(
    ("paper", "name", "expected"),
    [
        ("echognn", "schedule", "step"),
        ("transporter", "schedule", "step"),
        ("pulseheart", "monitor", "balanced_log_loss"),
    ],
)
def test_renamed_value_is_migrated_in_configs_and_checkpoints(paper, name, expected, tmp_path):
    old_value, _ = RENAMED_VALUES[paper][name]
    config = yaml.safe_load((FORMAT_1 / paper / "config.yaml").read_text())
    config["model"]["init_args"][name] = old_value
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    content = torch.load(FORMAT_1 / paper / "best.ckpt", weights_only=True)
    content["hyper_parameters"][name] = old_value
    content[checkpoint.METADATA_KEY]["settings"][name] = old_value
    torch.save(content, path := tmp_path / "best.ckpt")

    models = [
        parse_config("fit", ["--config", tmp_path / "config.yaml"]).build_section("model"),
        parse_config("analyze", ["--ckpt_path", path]).restore_model(),
        papers.get_model_class(paper).load_from_checkpoint(path),
    ]
    assert [model.hparams[name] for model in models] == [expected] * 3
    assert models[1].metadata.ef_margins == models[2].metadata.ef_margins
    assert bool(models[2].metadata.ef_margins) == bool(
        content[checkpoint.METADATA_KEY]["ef_margin"]
    )


def test_metric_name_migration_is_idempotent():
    names = ["log_loss", "val/log_loss", "val/balanced_log_loss", "val/loss"]
    expected = ["balanced_log_loss", "val/balanced_log_loss", "val/balanced_log_loss", "val/loss"]
    assert list(map(migrate_metric_name, names)) == expected
