"""Tests of runs with other tables, changed data, moved directories and fine-tuning."""

import json
import resource
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scanner
import torch

from echo_lightning import papers, workflows
from echo_lightning.data import batch, datasets, workers
from echo_lightning.data.findings import Findings
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording
from echo_lightning.errors import UserError
from echo_lightning.evaluation import ef
from echo_lightning.evaluation.bootstrap import compute_scores
from echo_lightning.media.sector import Sector
from echo_lightning.nn.weights import read_state_dict
from echo_lightning.papers.pulseheart import metrics as pulseheart_metrics
from echo_lightning.papers.pulseheart.feature_cache import FeatureCache
from echo_lightning.phantom import Heart, Scan
from echo_lightning.training import checkpoint
from echo_lightning.workflows import experiments
from echo_lightning.workflows.config import parse_config
from echo_lightning.workflows.published_metrics import get_published_metrics

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1"


def write_site(directory, seed):
    """Write fourteen patients with the ids 0 to 13, and no split."""
    directory.mkdir()
    rows = []
    for index in range(14):
        rng = np.random.default_rng([seed, index])
        heart = Heart.random(rng)
        frames = Scan(heart, "A4C", rng, (48, 48)).render_frames(range(0, 12, 3))
        rows.append(
            (scanner.write_container(directory / f"{index}.avi", frames).name, index, heart.ef)
        )
    table = pd.DataFrame(rows, columns=["path", "patient", "ef"])
    table.to_csv(directory / "manifest.csv", index=False)
    return directory


def read_metrics(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("sites") / "first", seed=0)


@pytest.fixture(scope="module")
def run_directory(site, tiny_model_args, tmp_path_factory):
    flags = ["--data=manifest", "--data.root", site, "--out", tmp_path_factory.mktemp("runs")]
    return workflows.train("gemtrans/demo", *tiny_model_args["gemtrans"], *flags)


@pytest.fixture
def unfinished_directory(run_directory, tmp_path):
    """A copy of the run, as it was just before scoring."""
    directory = shutil.copytree(run_directory, tmp_path / "run")
    (directory / "report.html").unlink()
    (directory / "run.json").write_text(json.dumps({"split": "test", "finished": False}))
    return directory


@pytest.mark.parametrize("command", [workflows.test, workflows.predict])
def test_second_site_with_colliding_ids_is_scored_completely(command, run_directory, tmp_path):
    flags = ["--config", run_directory / "config.yaml", "--out", tmp_path]
    flags += ["--ckpt_path", run_directory / "checkpoints/best.ckpt"]
    other_site = write_site(tmp_path / "second", seed=1)
    assert len(pd.read_csv(command(*flags, "--data.root", other_site) / "predictions.csv")) == 14
    assert len(pd.read_csv(command(*flags) / "predictions.csv")) == 2


@pytest.mark.parametrize(
    ("edit_table", "message"),
    [
        (lambda table: table.assign(ef=100 - table.ef), "studies with other labels: 14"),
        (lambda table: table[table.patient != 3], r"removed studies: 1 \(3.avi\)"),
    ],
)
def test_resume_rejects_changed_data(edit_table, message, site, unfinished_directory, tmp_path):
    changed_site = shutil.copytree(site, tmp_path / "changed")
    table = edit_table(pd.read_csv(site / "manifest.csv"))
    table.to_csv(changed_site / "manifest.csv", index=False)
    split = (unfinished_directory / "split.csv").read_text()
    with pytest.raises(UserError, match=message):
        workflows.resume(unfinished_directory, "--data.root", changed_site)
    assert (unfinished_directory / "split.csv").read_text() == split


def test_resume_rejects_changed_labels_of_format_1_run(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "interrupted_run", tmp_path / "run")
    root = workflows.synth("echonet-dynamic", tmp_path / "data", studies=24)
    table = pd.read_csv(root / "FileList.csv")
    table.assign(EF=100 - table.EF).to_csv(root / "FileList.csv", index=False)
    with pytest.raises(UserError, match=r"labels with another mean: 1 \(ef\)"):
        workflows.resume(directory, "--data.root", root)


def test_moved_run_directory_resumes(run_directory, unfinished_directory):
    config = unfinished_directory / "config.yaml"
    config.write_text(config.read_text().replace(run_directory.name, "removed"))
    workflows.resume(unfinished_directory)
    assert read_metrics(unfinished_directory)["metrics"] == read_metrics(run_directory)["metrics"]


def test_fine_tuning_keeps_better_starting_weights(phantoms, tmp_path):
    start = FORMAT_1 / "graphecv"
    flags = ["--init-from", start / "best.ckpt", "--model.lr=1", "--trainer.max_epochs=1"]
    flags += ["--data.root", phantoms["echonet-dynamic"], "--model.use_graph=never", "--no-test"]
    directory = workflows.train(start / "config.yaml", *flags, "--out", tmp_path)

    weights = [read_state_dict(path / "best.ckpt") for path in (start, directory / "checkpoints")]
    assert torch.equal(*(state["network.head.weight"] for state in weights))
    dice = read_metrics(directory)["metrics"]["dice_lv"]["value"]
    assert pd.read_csv(directory / "metrics.csv")["val/dice_lv"].min() < dice - 0.1
    page = (directory / "report.html").read_text()
    assert f"starting weights scored val/dice_lv {dice:.4g}; no epoch improved on that" in page


@pytest.mark.parametrize("paper", ["echoglad", "echognn", "mi", "pulseheart", "transporter"])
def test_every_model_scores_its_starting_weights(paper, tmp_path):
    start = FORMAT_1 / paper
    flags = ["--init-from", start / "best.ckpt", "--trainer.max_epochs=1", "--out", tmp_path]
    directory = workflows.fit("--config", start / "config.yaml", *flags)
    stored, tuned = (
        checkpoint.read_checkpoint(path / "best.ckpt")
        for path in (start, directory / "checkpoints")
    )
    expected = stored[checkpoint.METADATA_KEY]["score"]
    assert tuned[checkpoint.METADATA_KEY]["initial_score"] == pytest.approx(expected, rel=0.01)


def test_train_fine_tunes_bare_checkpoint(site, tmp_path):
    start = FORMAT_1 / "gemtrans/best.ckpt"
    flags = ["--data", "manifest", "--data.root", site, "--trainer.max_epochs=1", "--out", tmp_path]
    content = checkpoint.read_checkpoint(workflows.train(start, *flags) / "checkpoints/last.ckpt")
    expected_lr = checkpoint.read_checkpoint(start)["hyper_parameters"]["lr"] / 10
    assert content["hyper_parameters"]["lr"] == pytest.approx(expected_lr)
    assert content[checkpoint.METADATA_KEY]["fine_tuned"]
    assert content[checkpoint.METADATA_KEY]["initial_score"] > 0


def test_swapped_views_are_rejected(phantoms, tiny_model_args, tmp_path):
    flags = [*tiny_model_args["gemtrans"], "--data.root", phantoms["camus"], "--out", tmp_path]
    best = workflows.fit("--config=gemtrans/camus-cpu", *flags) / "checkpoints/best.ckpt"
    message = r"trained with --model.views \[A2C,A4C\], got \[A4C,A2C\]"
    with pytest.raises(UserError, match=message):
        papers.get_model_class("gemtrans").load_from_checkpoint(best, views=("A4C", "A2C"))
    with pytest.raises(UserError, match=message):
        workflows.fit(
            "--config=gemtrans/camus-cpu", *flags, "--init-from", best, "--model.views=[A4C,A2C]"
        )


def test_studies_without_ef_are_counted_and_not_plotted():
    rows = pd.DataFrame({"ef": [22, 33, np.nan], "ef_true": [20, 31, 70], "ef_baseline": 45.0})
    rows = rows.assign(id=list("abc"), patient=list("abc"))
    bland_altman = ef.create_ef_plots(rows)[1]
    assert "is +2.0 points" in bland_altman.caption
    assert "Not shown: 1 of 3 studies" in bland_altman.caption
    assert compute_scores(ef.EF, rows.assign(ef=np.nan)) == {}


@pytest.mark.parametrize("invalid_value", ["abc", "0", "150", ""])
def test_exclude_skips_invalid_label(
    invalid_value, site, copy_phantoms, prepare_datamodule, tmp_path
):
    for name, root, table_name, id_column, ef_column in [
        ("echonet-dynamic", copy_phantoms("echonet-dynamic"), "FileList.csv", "FileName", "EF"),
        ("manifest", shutil.copytree(site, tmp_path / "site"), "manifest.csv", "path", "ef"),
    ]:
        table = pd.read_csv(root / table_name, dtype=str)
        table.loc[0, ef_column] = invalid_value
        table.to_csv(root / table_name, index=False)
        (root / "exclude.txt").write_text(table[id_column][0])
        with pytest.raises(UserError):
            prepare_datamodule(name, root)
        data = prepare_datamodule(name, root, exclude=str(root / "exclude.txt"))
        assert sum(map(len, data.studies.values())) == len(table) - 1


def test_exclude_does_not_carry_over_to_another_dataset(phantoms, prepare_datamodule, tmp_path):
    exclude = tmp_path / "exclude.txt"
    exclude.write_text("\n".join(f"other{n}" for n in range(341)))
    config = parse_config("fit", ["--config=gemtrans/demo", f"--data.exclude={exclude}"])
    (tmp_path / "config.yaml").write_text(config.to_yaml())
    flags = ["--config", tmp_path / "config.yaml", "--data.root=."]
    assert parse_config("fit", flags).build_section("data").exclude == str(exclude)
    assert parse_config("fit", [*flags, "--data=camus"]).build_section("data").exclude is None
    with pytest.raises(UserError, match=r"1 problem to fix first:\n.*none of its 341 ids"):
        prepare_datamodule("echonet-dynamic", phantoms["echonet-dynamic"], exclude=str(exclude))


def test_repeated_problems_are_capped():
    findings = Findings([f"a.csv line {n}: ef is 'x{n}', not a number" for n in range(341)])
    findings.problems.append("the val split is empty")
    with pytest.raises(
        UserError, match=r"342 problems(.|\n)*331 more of this kind\n.*val"
    ) as error:
        findings.raise_problems("data")
    assert len(str(error.value).splitlines()) == 13


def test_feature_cache_key_includes_crop_and_trim(site):
    recording = Recording("A4C", (site / "0.avi",))
    sector = Sector.from_frames(recording.read_frames(range(4)))
    FeatureCache(torch.nn.Identity(), ()).store_features(recording, torch.ones(3))
    cache = FeatureCache(torch.nn.Identity(), ())
    assert cache.get_features(replace(recording)) is not None
    assert cache.get_features(replace(recording, sector=sector)) is None
    assert cache.get_features(replace(recording, first_frame=1)) is None


def test_ef_of_50_is_preserved():
    assert pulseheart_metrics.get_class_index(49.9, "not-preserved") == 1
    assert pulseheart_metrics.get_class_index(50, "not-preserved") == 0


def test_unity_labels_may_be_lists(copy_phantoms, list_studies):
    root = copy_phantoms("unity")

    def list_calipers():
        return [study.recordings[0].calipers[0] for study in list_studies("unity", root)[0]]

    expected = list_calipers()
    for path in root.rglob("labels-*.json"):
        images = json.loads(path.read_text())
        for image in images.values():
            image["labels"] = {name: [label] for name, label in image["labels"].items()}
        path.write_text(json.dumps(images))
    np.testing.assert_array_equal(list_calipers(), expected)


def test_published_figure_needs_matching_split(tmp_path, monkeypatch):
    data = datasets.get_dataset_class("echonet-lvh")(root=".")
    assert "not the paper's split" in data.describe_split()
    model = SimpleNamespace(
        paper="p", metadata=SimpleNamespace(trained_on={"labelled_fraction": 1})
    )
    (tmp_path / "p").mkdir()
    result = '[[result]]\ndataset = "{}"\nmetrics = {{ mpe = 1.0 }}\n'
    (tmp_path / "p/published.toml").write_text(result.format(data.name) + result.format("unity"))
    monkeypatch.setattr(experiments, "EXPERIMENT_DIRECTORY", tmp_path)
    assert get_published_metrics(model, data) == {}
    assert get_published_metrics(model, datasets.get_dataset_class("unity")(root=".")) == {"mpe": 1}


def test_worker_limits_give_one_clear_error(monkeypatch):
    inputs = Inputs(("A4C",), 224, 32)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64e6))
    with pytest.raises(UserError, match="shared memory, but 64 MB is free; enlarge /dev/shm"):
        workers.require_resources(8, 16, inputs)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64, 64))
    with pytest.raises(UserError, match="`ulimit -n` allows 64"):
        workers.require_resources(2, 1, inputs)

    def fail_allocation(values):
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device (28)")

    monkeypatch.setattr(batch, "default_collate", fail_allocation)
    with pytest.raises(UserError, match="enlarge /dev/shm"):
        batch.collate_samples([{"study": None, "recordings": [None], "frames": np.zeros(1)}])
