import shlex

import pandas as pd
import pytest
import yaml

from echo_lightning import workflows
from echo_lightning.cli import main
from echo_lightning.errors import UserError

pytestmark = pytest.mark.usefixtures("skip_report_figures")


def read_predictions(run_directory):
    return pd.read_csv(run_directory / "predictions.csv")


def test_seeds_flag_trains_ordinary_runs_and_prints_comparison(
    trained_run_directory, tmp_path, capsys
):
    config_path = str(trained_run_directory / "config.yaml")
    assert main(["train", "--seeds", "1,0", config_path, "--out", str(tmp_path / "my runs")]) == 0
    output, _, command = capsys.readouterr().out.partition("To repeat this comparison: ")

    arguments = shlex.split(command)[1:]
    assert main(arguments) == 0
    assert output.endswith(capsys.readouterr().out)
    seed_1, seed_0 = (read_predictions(tmp_path / path) for path in arguments[1:])
    pd.testing.assert_frame_equal(seed_0, read_predictions(trained_run_directory))
    assert not seed_1.ef.equals(seed_0.ef)


def test_seeds_share_generated_split_and_labeled_subset(get_demo_args, phantoms, tmp_path):
    flags = ["--data.root", phantoms["manifest"], "--data.labelled_fraction=0.9", "--no-test"]
    flags.append("--model.classes=[normal,mild,moderate,severe]")
    arguments = [*get_demo_args("gemtrans", "stenosis-demo"), *flags, "--out", tmp_path]
    runs = workflows.train(*arguments, "--trainer.max_epochs=1", seeds=[5, 2])
    configs = [yaml.safe_load((run / "config.yaml").read_text()) for run in runs]
    assert [config["seed_everything"] for config in configs] == [5, 2]
    assert (runs[0] / "split.csv").read_text() == (runs[1] / "split.csv").read_text()


@pytest.mark.parametrize("seeds", [[], [0, 1.5], [0, -1], "0,1"])
def test_invalid_seeds_argument_creates_no_run(seeds, tmp_path):
    with pytest.raises(UserError, match="--seeds must"):
        workflows.train("gemtrans/demo", "--out", tmp_path, seeds=seeds)
    assert not any(tmp_path.iterdir())
