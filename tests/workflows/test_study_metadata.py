"""Study metadata, from a dataset's files to the outputs of a run."""

import json
from dataclasses import replace

import pandas as pd
import pytest

from echo_lightning import workflows
from echo_lightning.errors import UserError
from echo_lightning.evaluation.ef import EF
from echo_lightning.papers.gemtrans import GEMTrans

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")


def write_manifest(directory, text):
    for name in "abc":
        (directory / f"{name}.avi").write_bytes(name.encode())
    (directory / "manifest.csv").write_text(text)


def test_camus_metadata_has_worst_quality_and_survives_label_hiding(copy_phantoms, list_studies):
    directory = copy_phantoms("camus")
    info_path = directory / "database_nifti" / "patient0001" / "Info_4CH.cfg"
    info_path.write_text(info_path.read_text().replace("Good", "poor"))
    for info_path in directory.glob("database_nifti/patient0002/Info_*"):
        info_path.write_text(info_path.read_text().replace("Age: 60", "Age:"))

    (first, second, *_), _ = list_studies("camus", directory)
    assert first.metadata == {"image_quality": "Poor", "sex": "F", "age": "60"}
    assert second.metadata == {"image_quality": "Good", "sex": "M", "age": ""}
    assert first.drop_labels().metadata == first.metadata


def test_manifest_reads_named_columns_as_text(tmp_path, list_studies):
    write_manifest(
        tmp_path,
        "path,split,Site ID,Grade,sex\na.avi,test,007,Mild,F\nb.avi,test,n/a,,f\nc.avi,test,7,,M\n",
    )
    studies, findings = list_studies("manifest", tmp_path, subgroups=("site_id", "grade", "sex"))
    assert [tuple(study.metadata.values()) for study in studies] == [
        ("007", "Mild", "F"),
        ("", "", "F"),
        ("7", "", "M"),
    ]
    assert not any("not read" in note for note in findings.notes)


def test_manifest_rejects_unknown_column_and_conflicting_values(tmp_path, list_studies):
    write_manifest(tmp_path, "path,study,split,site\na.avi,s,test,x\nb.avi,s,test,y\n")
    with pytest.raises(UserError, match=r"no column 'sight', which --data.subgroups names"):
        list_studies("manifest", tmp_path, subgroups=("sight",))
    _, findings = list_studies("manifest", tmp_path, subgroups=("site",))
    assert "line 3: study s has subgroup site y here, but x on line 2" in findings.problems[0]


def test_run_reports_subgroups_without_changing_results(copy_phantoms, tiny_model_args, tmp_path):
    directory = copy_phantoms("echonet-dynamic")
    file_list = pd.read_csv(directory / "FileList.csv")
    manifest = pd.DataFrame(
        {
            "path": sorted((directory / "Videos").iterdir()),
            "split": ["train"] * 6 + ["val"] * 2 + ["test"] * 4,
            "ef": file_list.EF,
            "site": ["<b>x</b>", "<b>x</b>", "=1+1", ""] * 3,
            "age_baseline": "007",
        }
    )
    manifest["study"] = [f"s{index:02}" for index in range(12)]
    manifest.to_csv(directory / "manifest.csv", index=False)
    flags = ["gemtrans/demo", *tiny_model_args["gemtrans"], "--out", tmp_path / "runs"]
    flags += ["--data", "manifest", "--data.root", directory]
    plain_run = workflows.train(*flags)
    run = workflows.train(*flags, "--data.subgroups", "[site,age_baseline,ef]")

    hashes = [(path / "study_hashes.json").read_text() for path in (run, plain_run)]
    assert hashes[0] == hashes[1]
    actual, expected = (
        pd.read_csv(path / "predictions.csv", dtype=str, keep_default_na=False)
        for path in (run, plain_run)
    )
    pd.testing.assert_frame_equal(actual.iloc[:, :-3], expected)
    assert actual["subgroup.site"].tolist() == ["<b>x</b>", "<b>x</b>", "'=1+1", ""]
    assert actual["subgroup.age_baseline"].tolist() == ["007"] * 4

    errors = abs(actual.ef.astype(float) - actual.ef_true.astype(float))
    expected_errors = {"<b>x</b>": errors[:2].mean(), "=1+1": errors[2], "(missing)": errors[3]}
    sites = json.loads((run / "metrics.json").read_text())["subgroups"]["site"]
    actual_errors = {label: entry["metrics"]["ef_mae"]["value"] for label, entry in sites.items()}
    assert actual_errors == pytest.approx(expected_errors, abs=1e-3)
    report = (run / "report.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;<br>n = 2" in report
    assert "<b>x</b>" not in report
    table = workflows.compare(run, by="site").query("metric == 'ef_mae'")
    assert dict(zip(table.subgroup, table.value, strict=True)) == actual_errors

    checkpoint_flags = ["--ckpt_path", run / "checkpoints" / "best.ckpt"]
    prediction_run = workflows.predict("--config", run / "config.yaml", *checkpoint_flags)
    assert "subgroup.site" in pd.read_csv(prediction_run / "predictions.csv")


def test_console_summary_omits_detail_metrics(trained_run_directory, tmp_path, monkeypatch, capsys):
    metrics = tuple(replace(metric, is_detail=metric.name != "ef_mae") for metric in EF.metrics)
    task = replace(EF, metrics=metrics)
    monkeypatch.setattr(GEMTrans, "task", property(lambda _: task, lambda *_: None), raising=False)
    flags = ["--config", trained_run_directory / "config.yaml", "--out", tmp_path]
    run = workflows.test(*flags, "--ckpt_path", trained_run_directory / "checkpoints" / "best.ckpt")

    lines = [line for line in capsys.readouterr().out.splitlines() if "95% interval" in line]
    assert [line.split()[0] for line in lines] == ["ef_mae"]
    assert "ef_rmse" in json.loads((run / "metrics.json").read_text())["metrics"]
