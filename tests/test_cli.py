import shlex
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

from echo_lightning import workflows
from echo_lightning.cli import main

ROOT = Path(__file__).parents[1]
TRAIN = "train {run}/config.yaml --out {out}"
BEST_CHECKPOINT = "--config {run}/config.yaml --out {out} --ckpt_path {run}/checkpoints/best.ckpt"
RESUME = f"{BEST_CHECKPOINT} --trainer.max_epochs 3"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{TRAIN} --data.root /no/such", "/no/such is not a directory"),
        (f"{TRAIN} --data.root phantoms:many", "give a number of studies"),
        (f"{TRAIN} --model.lrr 1", "--model.lrr is not a setting; did you mean --model.lr?"),
        (f"{TRAIN} --trainer.max_epoch 1", "did you mean --trainer.max_epochs?"),
        (f"{TRAIN} --model.lr fast", "--model.lr cannot be 'fast': expected a number"),
        (f"{TRAIN} --model.lr -1", "--model.lr must be greater than 0, got -1"),
        (f"{TRAIN} --model.lr", "--model.lr needs a value"),
        (f"{TRAIN} --model.size 30", "multiple of the patch size"),
        (f"{TRAIN} --model.backbone resnet18", "cannot be built as a ViT"),
        (f"{TRAIN} --data camos", "choose from camus,"),
        (f"{TRAIN} --data.fold 1", "--data.fold needs --data.folds"),
        (f"{TRAIN} --trainer.accelerator abacus", "the --trainer settings"),
        (f"{TRAIN} --init-from {{run}}/config.yaml", "config.yaml is damaged"),
        (f"{TRAIN} --seeds 0,a", "separated by commas, such as 0,1,2, got '0,a'"),
        (f"{TRAIN} --seeds 0,1,", "got '0,1,'"),
        (f"{TRAIN} --seeds=-1,0", "non-negative integers"),
        (f"{TRAIN} --seeds 3", "at least two seeds"),
        (f"{TRAIN} --seeds 0,1,0", "must be distinct"),
        (f"{TRAIN} --seeds 0,4294967296", "from 0 to 4294967295, got 4294967296"),
        (f"{TRAIN} --seeds 0,1 --seeds 2,3", "--seeds is repeated"),
        (f"{TRAIN} --seeds 0,1 --seed_everything 2", "cannot be combined with --seed_everything"),
        (f"{TRAIN} --seeds 0,1 --ckpt_path last.ckpt", "cannot be combined with --ckpt_path"),
        ("train gemtrans/dem", "neither a file nor an experiment; choose from"),
        ("train gemtrans/camus", "--data.root is missing"),
        ("test --config gemtrans/demo", "test needs --ckpt_path"),
        (f"test {BEST_CHECKPOINT} --model.frames 5", "does not fit the model"),
        (f"fit {RESUME} --model.lr 0.5", "use --init-from to change it"),
        (f"fit {RESUME} --data.labelled_fraction 0.5", "(--data.labelled_fraction: 1.0)"),
        (f"fit {BEST_CHECKPOINT} --trainer.max_epochs 0", "raise --trainer.max_epochs"),
        (f"{TRAIN} --data.labelled_fraction 5", "such as 0.05 for 5%"),
        ("train graphecv/demo --model.backbone vit_tiny_patch16_224", "works at one scale"),
        ("train graphecv/camus --data.root . --model.backbone resnet34", "built on VGG-16"),
        ("synth camus {run}", "is not empty"),
        ("synth camus {out} --studies 1", "at least 3 studies"),
    ],
)
def test_user_error_prints_one_line_and_creates_no_run(
    trained_run_directory, tmp_path, capsys, command, message
):
    assert main(shlex.split(command.format(run=trained_run_directory, out=tmp_path))) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not any(tmp_path.iterdir())


def test_empty_config_value_is_rejected(tmp_path, capsys):
    text = (ROOT / "experiments/gemtrans/demo.yaml").read_text().replace(" cosine", "")
    (tmp_path / "config.yaml").write_text(text)
    assert main(["train", str(tmp_path / "config.yaml")]) == 2
    assert "model.schedule is empty" in capsys.readouterr().err


def test_print_config_shows_the_override(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--no-test", "gemtrans/demo", "--print_config", "--model.lr", "3e-4"])
    assert yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]["lr"] == 3e-4


def test_synth_is_seeded(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        arguments = ["echonet-dynamic", str(tmp_path / name), "--studies=3", f"--seed={seed}"]
        assert main(["synth", *arguments]) == 0
    a, b, c = (min((tmp_path / name / "Videos").iterdir()).read_bytes() for name in "abc")
    assert a == b != c


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "echo_lightning", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "synth" in result.stdout
    assert "torch" not in result.stderr


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ([], ["gemtrans/demo"]),
        (["DATA=it's $HOME; x"], ["gemtrans/echonet-dynamic", "--data.root", "it's $HOME; x"]),
        (
            ["DATA=d", "EXPERIMENT=camus-cpu", "OUT=o", "ARGS=--model.lr 3e-4"],
            ["gemtrans/camus-cpu", "--data.root", "d", "--out", "o", "--model.lr", "3e-4"],
        ),
        (["ARGS=--seeds 0,1,2"], ["gemtrans/demo", "--seeds", "0,1,2"]),
        (["DATA="], []),
    ],
)
def test_make_builds_the_command(monkeypatch, variables, expected):
    for inherited in ("MAKEFLAGS", "DATA", "EXPERIMENT", "OUT", "ARGS"):
        monkeypatch.delenv(inherited, raising=False)
    command = ["make", "-ns", "-C", ROOT, "train-gemtrans", "PY=python", *variables]
    result = subprocess.run(command, capture_output=True, text=True)
    assert shlex.split(result.stdout)[4:] == expected
    assert (result.returncode == 0) == bool(expected)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {}),
        ("--by sex", {"by": "sex"}),
        ("--format latex --out table.tex", {"format": "latex", "out": "table.tex"}),
    ],
)
def test_compare_passes_only_specified_options(monkeypatch, flags, expected):
    compare = Mock()
    monkeypatch.setattr(workflows, "compare", compare)
    assert main(["compare", "first", "second", *flags.split()]) == 0
    compare.assert_called_once_with("first", "second", **expected)
