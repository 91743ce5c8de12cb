import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from echo_lightning import workflows
from echo_lightning.cli import main
from echo_lightning.errors import UserError

ROOT = Path(__file__).parents[2]
FORMAT_1 = ROOT / "tests/fixtures/format1"

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")


def read_summary(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())


def score_checkpoint(checkpoint_path, dataset, root, output_directory, *flags):
    data_flags = ["--data", dataset, "--data.root", root, "--data.num_workers=0"]
    return workflows.test(
        "--ckpt_path", checkpoint_path, *data_flags, "--out", output_directory, *flags
    )


def remove_synthetic_marker(root):
    (root / "phantoms.json").unlink()
    return root


def write_manifest(echonet_root):
    """List the videos of an EchoNet-Dynamic directory in a manifest with no split column."""
    file_list = pd.read_csv(echonet_root / "FileList.csv")
    table = pd.DataFrame({"path": "Videos/" + file_list.FileName + ".avi", "ef": file_list.EF})
    table.to_csv(echonet_root / "manifest.csv", index=False)
    return echonet_root / "manifest.csv"


def test_two_view_model_is_labeled_external_without_published_metrics(
    copy_phantoms, tiny_model_args, tmp_path
):
    camus_root = remove_synthetic_marker(copy_phantoms("camus"))
    flags = [*tiny_model_args["gemtrans"], "--data.root", camus_root, "--out", tmp_path]
    checkpoint_path = workflows.fit("--config=gemtrans/camus-cpu", *flags) / "checkpoints/best.ckpt"
    echonet_root = remove_synthetic_marker(copy_phantoms("echonet-dynamic"))

    run = score_checkpoint(checkpoint_path, "echonet-dynamic", echonet_root, tmp_path)
    summary = read_summary(run)
    expected_note = "External validation: trained on camus, scored on echonet-dynamic"
    assert summary["notes"][0] == expected_note
    assert "No study has the A2C view, which the model expects" in summary["notes"]
    assert summary["run"]["Validation"] == "external"
    assert summary["run"]["Trained on"] == "camus"
    report = (run / "report.html").read_text()
    assert expected_note in report
    assert "Published" not in report

    internal_run = score_checkpoint(checkpoint_path, "camus", camus_root, tmp_path)
    assert read_summary(internal_run)["run"]["Validation"] == "internal"


def test_manifest_is_external_only_without_training_files(tiny_model_args, tmp_path):
    roots = [workflows.synth("echonet-dynamic", tmp_path / f"site{n}", 8, seed=n) for n in (1, 2)]
    manifests = [write_manifest(remove_synthetic_marker(root)) for root in roots]
    flags = [*tiny_model_args["gemtrans"], "--data=manifest", "--data.root", manifests[0]]
    training_run = workflows.fit("--config=gemtrans/demo", *flags, "--out", tmp_path)
    checkpoint_path = training_run / "checkpoints/best.ckpt"

    summary = read_summary(score_checkpoint(checkpoint_path, "manifest", manifests[1], tmp_path))
    assert summary["run"]["Validation"] == "external"
    assert summary["n"] == 8
    config_flag = f"--config={training_run / 'config.yaml'}"
    run = score_checkpoint(checkpoint_path, "manifest", manifests[0], tmp_path, config_flag)
    assert read_summary(run)["run"]["Validation"] == "internal"


def test_folds_flag_scores_every_external_study_once(phantoms, tmp_path):
    root = phantoms["echonet-pediatric"]
    checkpoint_path = FORMAT_1 / "gemtrans/best.ckpt"
    run = score_checkpoint(checkpoint_path, "echonet-pediatric", root, tmp_path, "--data.folds=3")
    assert pd.read_csv(run / "predictions.csv").id.nunique() == read_summary(run)["n"] == 11
    assert any("no A4C video, left out: 1" in note for note in read_summary(run)["notes"])
    assert read_summary(run)["run"]["Validation"] == "external"


@pytest.mark.parametrize(
    ("paper", "dataset", "view"), [("mi", "hmc-qu", "A4C"), ("transporter", "pocus", "LUNG")]
)
def test_cross_validated_external_dataset_is_scored_completely(
    paper, dataset, view, copy_phantoms, list_studies, tmp_path
):
    root = remove_synthetic_marker(copy_phantoms(dataset))  # the checkpoint's data is synthetic
    run = score_checkpoint(FORMAT_1 / paper / "best.ckpt", dataset, root, tmp_path)
    studies, _ = list_studies(dataset, root)
    expected_ids = sorted(study.id for study in studies if study.recordings[0].view == view)
    assert sorted(pd.read_csv(run / "predictions.csv").id) == expected_ids
    assert read_summary(run)["run"]["Split"] == "all 5 folds, scored with one checkpoint"


def test_unknown_category_is_rejected_before_run_is_created(phantoms, tmp_path):
    checkpoint_path = FORMAT_1 / "transporter/best.ckpt"
    views_flag = "--model.views=[WRIST]"
    with pytest.raises(UserError, match="not one of the model's classes"):
        score_checkpoint(checkpoint_path, "wrist", phantoms["wrist"], tmp_path, views_flag)
    assert not any(tmp_path.iterdir())


def test_folds_of_config_file_do_not_apply_to_external_dataset(phantoms, tmp_path):
    config_flag = f"--config={FORMAT_1 / 'mi/config.yaml'}"
    checkpoint_path = FORMAT_1 / "mi/best.ckpt"
    run = score_checkpoint(checkpoint_path, "camus", phantoms["camus"], tmp_path, config_flag)
    assert read_summary(run)["run"]["Split"] == "the dataset's published split"


def test_training_dataset_requires_fold(phantoms, tmp_path):
    with pytest.raises(UserError, match=r"--data\.fold"):
        score_checkpoint(FORMAT_1 / "mi/best.ckpt", "hmc-qu", phantoms["hmc-qu"], tmp_path)


def test_documented_echoglad_cross_dataset_commands_run(phantoms, tiny_model_args, tmp_path):
    section = (ROOT / "docs/echoglad.md").read_text().partition("## Cross-dataset evaluation")[2]
    train_command, test_command = re.findall(r"^echo-lightning (.*)", section, re.MULTILINE)
    train_command = train_command.replace("~/EchoNet-LVH", str(phantoms["echonet-lvh"]))
    flags = [*tiny_model_args["echoglad"], f"--out={tmp_path / 'train'}"]
    assert main([*shlex.split(train_command), *flags]) == 0

    (training_run,) = (tmp_path / "train").iterdir()
    test_command = test_command.replace("RUN", str(training_run))
    test_command = test_command.replace("~/Unity", str(phantoms["unity"]))
    assert main([*shlex.split(test_command), f"--out={tmp_path / 'test'}"]) == 0
    (run,) = (tmp_path / "test").iterdir()
    summary = read_summary(run)
    assert summary["run"]["Trained on"] == "echonet-lvh phantoms"
    assert summary["run"]["Validation"] == "external"
    assert {"lvid_mpe", "ivs_mpe", "lvpw_mpe"} <= summary["metrics"].keys()
