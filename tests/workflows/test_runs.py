import json
import re
import shutil
import tomllib

import pandas as pd
import pytest
import torch

from echo_lightning import workflows
from echo_lightning.errors import UserError
from echo_lightning.papers.gemtrans import GEMTrans
from echo_lightning.training import checkpoint
from echo_lightning.workflows import experiments
from echo_lightning.workflows.config import parse_config
from echo_lightning.workflows.published_metrics import get_published_metrics

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")


def read_summary(run):
    return json.loads((run / "metrics.json").read_text())


def load_checkpoint(run, name="best"):
    return checkpoint.read_checkpoint(run / "checkpoints" / f"{name}.ckpt")


@pytest.fixture
def config_args(trained_run_directory, tmp_path):
    """Flags that repeat the trained run's configuration in a temporary directory."""
    return ["--config", trained_run_directory / "config.yaml", "--out", tmp_path]


@pytest.fixture
def checkpoint_args(config_args, trained_run_directory):
    """`config_args`, with the trained run's best checkpoint."""
    return [*config_args, "--ckpt_path", trained_run_directory / "checkpoints" / "best.ckpt"]


def test_flag_before_config_file_sets_optimizer_lr(config_args):
    run = workflows.fit("--model.lr", "3e-4", *config_args)
    assert load_checkpoint(run)["optimizer_states"][0]["param_groups"][0]["initial_lr"] == 3e-4
    assert "lr: 0.0003" in (run / "config.yaml").read_text()


def test_precedence_is_flag_then_checkpoint_then_file(trained_run_directory):
    flags = [
        "--model.max_clips=1",
        "--ckpt_path",
        trained_run_directory / "checkpoints" / "best.ckpt",
    ]
    inputs = (
        parse_config("test", [*flags, "--config", "gemtrans/camus-cpu"])
        .build_section("model")
        .inputs
    )
    assert (inputs.max_clips, inputs.size, inputs.sampling) == (1, 32, "clips")


def test_checkpoint_keeps_preprocessing_and_baseline_on_another_dataset(
    trained_run_directory, phantoms, tmp_path
):
    best = trained_run_directory / "checkpoints" / "best.ckpt"
    run = workflows.test(
        "--ckpt_path", best, "--data.root", phantoms["camus"], "--data", "camus", "--out", tmp_path
    )
    assert read_summary(run)["protocol"] == read_summary(trained_run_directory)["protocol"]
    file_list = pd.read_csv(phantoms["echonet-dynamic"] / "FileList.csv")
    errors = (
        pd.read_csv(run / "predictions.csv").ef_true
        - file_list.EF[file_list.Split == "TRAIN"].mean()
    )
    assert read_summary(run)["metrics"]["ef_mae"]["baseline"] == pytest.approx(abs(errors).mean())


def test_stored_config_reproduces_metrics_with_workers(trained_run_directory, tmp_path):
    run = workflows.train(
        trained_run_directory / "config.yaml", "--data.num_workers", 2, "--out", tmp_path
    )
    assert read_summary(run)["metrics"] == read_summary(trained_run_directory)["metrics"]


def test_no_test_scores_the_best_epoch_and_never_opens_the_test_split(
    trained_run_directory, copy_phantoms, tmp_path
):
    directory = copy_phantoms("echonet-dynamic")
    max((directory / "Videos").iterdir()).unlink()
    flags = ["--no-test", "--data.root", directory, "--trainer.max_epochs", 5, "--model.lr", 0.02]
    run = workflows.train(trained_run_directory / "config.yaml", *flags, "--out", tmp_path)
    logged = pd.read_csv(run / "metrics.csv")
    assert read_summary(run)["split"] == "val"
    assert read_summary(run)["metrics"]["ef_r2"]["value"] == pytest.approx(
        logged["val/ef_r2"].max(), abs=1e-4
    )
    assert not any(name.startswith("test/") for name in logged)


def test_predict_needs_no_labels(checkpoint_args, copy_phantoms):
    directory = copy_phantoms("echonet-dynamic")
    pd.read_csv(directory / "FileList.csv").assign(EF=None).to_csv(directory / "FileList.csv")
    rows = pd.read_csv(
        workflows.predict(*checkpoint_args, "--data.root", directory) / "predictions.csv"
    )
    assert rows.ef.between(0, 100).all()
    assert rows.ef_true.isna().all()


def test_resume_starts_at_next_epoch(config_args, trained_run_directory):
    last = trained_run_directory / "checkpoints" / "last.ckpt"
    run = workflows.fit(*config_args, "--ckpt_path", last, "--trainer.max_epochs", 3)
    assert set(pd.read_csv(run / "metrics.csv").epoch) == {2}


def test_resuming_keeps_an_earlier_best_epoch(config_args, trained_run_directory, tmp_path):
    directory = shutil.copytree(trained_run_directory / "checkpoints", tmp_path / "earlier")
    best_checkpoint = load_checkpoint(trained_run_directory)
    best_checkpoint[checkpoint.METADATA_KEY]["score"] = 0.0
    torch.save(best_checkpoint, directory / "best.ckpt")
    run = workflows.fit(
        *config_args, "--ckpt_path", directory / "last.ckpt", "--trainer.max_epochs", 3
    )
    assert load_checkpoint(run)["epoch"] == best_checkpoint["epoch"]
    assert load_checkpoint(run, "last")["epoch"] == 2


def test_last_epoch_is_always_validated(config_args):
    run = workflows.fit(
        *config_args, "--trainer.max_epochs", 3, "--trainer.check_val_every_n_epoch", 2
    )
    assert pd.read_csv(run / "metrics.csv").dropna(subset="val/ef_mae").epoch.tolist() == [1, 2]


def test_init_from_starts_at_another_runs_weights(config_args, trained_run_directory):
    best = trained_run_directory / "checkpoints" / "best.ckpt"
    run = workflows.fit(
        *config_args, "--init-from", best, "--model.lr", 1e-12, "--seed_everything", 1
    )
    torch.testing.assert_close(
        load_checkpoint(run)["state_dict"], load_checkpoint(trained_run_directory)["state_dict"]
    )


@pytest.mark.parametrize("flag", ["--trainer.max_steps=1", "--trainer.fast_dev_run=true"])
def test_truncated_run_writes_checkpoints_and_report(trained_run_directory, tmp_path, flag):
    run = workflows.train(trained_run_directory / "config.yaml", flag, "--out", tmp_path)
    assert load_checkpoint(run)["global_step"] == load_checkpoint(run, "last")["global_step"] == 1
    assert "ef_mae" in (run / "report.html").read_text()


def test_mixed_precision_supports_gradient_clipping(trained_run_directory, tmp_path):
    run = workflows.train(
        trained_run_directory / "config.yaml", "--trainer.precision=bf16-mixed", "--out", tmp_path
    )
    mixed, full = (
        pd.read_csv(directory / "predictions.csv").ef for directory in (run, trained_run_directory)
    )
    assert 0 < abs(mixed - full).max() < 2


def test_after_fit_changes_are_saved_in_best_checkpoint(config_args, monkeypatch):
    monkeypatch.setattr(GEMTrans, "after_fit", lambda self, *_: self.head[-1].bias.data.fill_(7))
    run = workflows.fit(*config_args)
    assert load_checkpoint(run)["state_dict"]["head.6.bias"] == 7
    assert load_checkpoint(run, "last")["state_dict"]["head.6.bias"] != 7


def test_undefined_score_keeps_the_last_epoch(config_args, copy_phantoms):
    directory = copy_phantoms("echonet-dynamic")
    pd.read_csv(directory / "FileList.csv").assign(EF=50).to_csv(directory / "FileList.csv")
    run = workflows.fit(*config_args, "--data.root", directory, "--model.monitor=ef_r2")
    assert load_checkpoint(run)["epoch"] == 1


def test_folds_pool_every_study_once_and_score_videos_separately(
    phantoms, tiny_model_args, tmp_path
):
    flags = ["--data.root", phantoms["echonet-pediatric"], "--data.folds", 3, "--out", tmp_path]
    run = workflows.train(
        "gemtrans/echonet-pediatric",
        *tiny_model_args["gemtrans"],
        *flags,
        "--trainer.max_epochs",
        1,
    )
    pooled, videos = (pd.read_csv(run / f"predictions{suffix}.csv") for suffix in ("", "_video"))
    assert (len(pooled), len(videos), read_summary(run)["n"]) == (12, 14, 12)
    by_video = read_summary(run)["metrics"]["ef_mae_video"]["value"]
    assert by_video == pytest.approx(abs(videos.ef - videos.ef_true).mean(), abs=1e-3)
    for fold in run.glob("fold-*"):
        split = pd.read_csv(fold / "split.csv")
        assert set(pd.read_csv(fold / "predictions.csv").id) == set(split.id[split.split == "test"])


def test_report_is_self_contained_and_marked_synthetic(trained_run_directory):
    page = (trained_run_directory / "report.html").read_text()
    titles = ["Predicted against true EF", "Bland–Altman", "Error by EF range", "Training loss"]
    titles += ["Validation while training", "Attention over patches", "Attention over frames"]
    assert [title for title in [*titles, "Synthetic."] if title not in page] == []
    assert set(re.findall(r'(?:src|href)="([a-z]*)', page)) == {"data"}
    assert "Published" not in page


def test_published_metrics_require_real_data_and_test_split(
    trained_run_directory, copy_phantoms, tmp_path
):
    directory = copy_phantoms("echonet-dynamic")
    (directory / "phantoms.json").unlink()
    flags = [
        "--config",
        trained_run_directory / "config.yaml",
        "--data.root",
        directory,
        "--out",
        tmp_path,
    ]
    real = workflows.train(*flags[1:])
    assert "<td>4.15</td>" in (real / "report.html").read_text()
    validated = workflows.validate(*flags, "--ckpt_path", real / "checkpoints" / "best.ckpt")
    from_phantoms = workflows.test(
        *flags, "--ckpt_path", trained_run_directory / "checkpoints" / "best.ckpt"
    )
    for run in (validated, from_phantoms):
        assert "Published" not in (run / "report.html").read_text()
    tuned = [*flags[1:], "--init-from", real / "checkpoints" / "best.ckpt"]
    assert "Published" not in (workflows.train(*tuned) / "report.html").read_text()
    with pytest.raises(UserError, match="may have seen these test patients"):
        workflows.train(*tuned, "--data.folds", 3)
    with pytest.raises(UserError, match="may have seen these test patients"):
        workflows.test(*flags, "--ckpt_path", tuned[-1], "--data.folds", 3, "--data.fold", 0)
    assert [read_summary(run)["synthetic"] for run in (real, from_phantoms)] == [False, True]


def test_each_published_result_matches_an_experiment_and_its_metrics():
    for path in experiments.EXPERIMENT_DIRECTORY.glob("*/published.toml"):
        for result in tomllib.loads(path.read_text())["result"]:
            flags = [f"--model.{name}={value}" for name, value in result.get("model", {}).items()]
            recipe = f"{path.parent.name}/{result['dataset']}"
            config = parse_config("fit", ["--config", recipe, "--data.root=.", *flags])
            with torch.device("meta"):
                model = config.build_section("model")
            model.metadata.trained_on = {"labelled_fraction": result.get("labelled_fraction", 1.0)}
            assert get_published_metrics(model, config.build_section("data")) == result["metrics"]
            assert result["metrics"].keys() <= {metric.name for metric in model.task.metrics}


def test_report_escapes_html_in_names(checkpoint_args, copy_phantoms):
    directory = copy_phantoms("echonet-dynamic")
    name = "=1+1<img src=x>$^$"
    file_list = pd.read_csv(directory / "FileList.csv")
    shutil.move(
        directory / "Videos" / f"{file_list.FileName[11]}.avi", directory / "Videos" / f"{name}.avi"
    )
    file_list.loc[11, "FileName"] = name
    file_list.to_csv(directory / "FileList.csv")
    run = workflows.test(*checkpoint_args, "--data.root", directory)
    assert "=1+1&lt;img src=x&gt;" in (run / "report.html").read_text()
    assert "<img src=x" not in (run / "report.html").read_text()
    assert f"'{name}" in set(pd.read_csv(run / "predictions.csv").id)


def test_data_parallel_weights_load_and_throughput_is_printed(
    config_args, trained_run_directory, tmp_path, capsys
):
    weights = load_checkpoint(trained_run_directory)["state_dict"]
    torch.save(
        {f"module.{name}": value for name, value in weights.items()}, tmp_path / "wrapped.pt"
    )
    run = workflows.fit(*config_args, "--init-from", tmp_path / "wrapped.pt", "--model.lr", 1e-12)
    torch.testing.assert_close(load_checkpoint(run)["state_dict"], weights)
    assert re.search(r"on CPU .* studies/s, \d+% waiting for data", capsys.readouterr().out, re.S)


def test_plateau_scheduler_steps_once_per_validation(config_args):
    flags = ["--model.schedule=plateau", "--trainer.check_val_every_n_epoch=2"]
    run = workflows.fit(*config_args, *flags, "--trainer.max_epochs=4")
    (schedule,) = load_checkpoint(run, "last")["lr_schedulers"]
    logged = pd.read_csv(run / "metrics.csv")["val/ef_mae"].dropna()
    assert schedule["last_epoch"] == len(logged) == 2
    assert min(abs(logged - schedule["best"])) < 1e-4


@pytest.mark.parametrize(
    ("experiment", "flag", "expected"),
    [
        ("echognn/demo", "--model.schedule", "step"),
        ("transporter/demo", "--model.init_args.schedule", "step"),
        ("gemtrans/demo", "--model.schedule", "constant"),
    ],
)
def test_renamed_value_in_flag_is_migrated_for_its_paper(experiment, flag, expected):
    config = parse_config("fit", [flag, "constant", "--config", experiment])
    assert config.values.model.init_args.schedule == expected
