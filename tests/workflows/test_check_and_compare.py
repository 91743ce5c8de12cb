"""The `check` and `compare` workflows, on phantoms and trained runs."""

import numpy as np
import pandas as pd
import pytest

from echo_lightning import workflows
from echo_lightning.cli import main
from echo_lightning.data import datasets

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")

JPEG_START_OF_SCAN = b"\xff\xda"
JPEG_END_OF_IMAGE = b"\xff\xd9"


@pytest.mark.parametrize("name", datasets.list_datasets())
def test_check_accepts_phantoms_of_every_dataset(name, phantoms, capsys):
    assert main(["check", name, str(phantoms[name])]) == 0
    assert "Patients      12" in capsys.readouterr().out


def test_check_lists_every_problem_including_corrupt_frames(copy_phantoms, capsys):
    directory = copy_phantoms("echonet-dynamic")
    missing_path, corrupt_path, *_ = sorted((directory / "Videos").iterdir())
    missing_path.unlink()
    content = corrupt_path.read_bytes()
    offset = content.index(JPEG_START_OF_SCAN, len(content) // 2) + 40
    corrupt_path.write_bytes(content[:offset] + JPEG_END_OF_IMAGE * 100 + content[offset + 200 :])
    file_list = pd.read_csv(directory / "FileList.csv")
    file_list.loc[[4, 5], "EF"] = [np.nan, 140]
    file_list.to_csv(directory / "FileList.csv")

    assert main(["check", "echonet-dynamic", str(directory)]) == 2
    output = capsys.readouterr()
    assert "8 train, 2 val, 2 test" in output.out
    file_names = (missing_path.name, corrupt_path.name)
    for expected in ("4 problems", *file_names, "has no ef label", "EF is 140"):
        assert expected in output.err


def test_compare_pairs_only_runs_on_the_same_studies(trained_run_directory, tmp_path, capsys):
    flags = [trained_run_directory / "config.yaml", "--out", tmp_path]
    other_run = workflows.train(*flags, "--model.lr", 0.01)
    validation_run = workflows.train(*flags, "--no-test")
    table = workflows.compare(trained_run_directory, other_run, validation_run)
    table = table.query("metric == 'ef_mae'")

    first = pd.read_csv(trained_run_directory / "predictions.csv")
    second = pd.read_csv(other_run / "predictions.csv")
    differences = abs(second.ef - second.ef_true) - abs(first.ef - first.ef_true)
    paired_row = table.iloc[1]
    assert paired_row.against == str(trained_run_directory)
    # With two patients, a quarter of the resamples contain only the first, and a quarter only the
    # second, so the interval spans their two differences.
    actual = [paired_row.difference, paired_row.difference_low, paired_row.difference_high]
    expected = [differences.mean(), differences.min(), differences.max()]
    assert actual == pytest.approx(expected, abs=1e-3)
    assert np.isnan(table.difference.iloc[[0, 2]]).all()
    output = capsys.readouterr().out
    assert "(synthetic)" in output
    assert any("ef_mae" in line and ") from 1" in line for line in output.splitlines())
    assert main(["compare", str(tmp_path)]) == 2
