"""Contract tests over every experiment file, model and dataset."""

import json
import re

import pandas as pd
import pytest

from echo_lightning import papers, workflows
from echo_lightning.data import datasets
from echo_lightning.data.findings import Findings
from echo_lightning.errors import UserError
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.media import volume
from echo_lightning.workflows import experiments
from echo_lightning.workflows.config import parse_config


def assert_analyze_matches_predictions(model, run_directory, predictions, output_directory):
    """Run `analyze` on the run's test files, listed without any label except ED and ES."""
    data = parse_config("fit", ["--config", run_directory / "config.yaml"]).build_section("data")
    data.prepare_studies(model.inputs, ["test"])
    manifest_rows = []
    for study in data.studies["test"]:
        for index, recording in enumerate(study.recordings):
            path = recording.files[0]
            ed, es = recording.ed, recording.es
            if (
                recording.cycle or recording.is_reversed or recording.calipers
            ):  # save the selected frames
                frames = list(recording.calipers) or range(recording.header.frame_count)
                path = output_directory.with_name(f"{study.id}-{index}.nii")
                volume.write_volume(
                    path, recording.read_frames(frames), recording.header.spacing or (1, 1)
                )
                if recording.calipers:
                    ed, es = (None if phase is None else 0 for phase in (ed, es))
                elif recording.cycle:
                    ed, es = 0, recording.header.frame_count - 1
            manifest_rows.append((path, study.id, recording.view, ed, es, study.ef_method))
    columns = ["path", "study", "view", "ed", "es", "ef_method"]
    pd.DataFrame(manifest_rows, columns=columns).to_csv(
        table := output_directory.with_suffix(".csv")
    )
    out = workflows.analyze_with(model, table, out=output_directory, explain=False)
    actual = pd.read_csv(out / "results.csv").sort_values("id", ignore_index=True)
    assert "skipped" not in set(actual.status)
    columns = [
        name for name in model.task.summary_columns if name in actual.dropna(axis=1, how="all")
    ]
    assert columns or predictions.reason.notna().all()
    pd.testing.assert_frame_equal(
        actual[columns], predictions[columns], atol=2e-3, check_dtype=False
    )


@pytest.mark.parametrize("experiment", experiments.list_experiments())
def test_experiment_trains_reloads_tests_predicts_and_analyzes(
    experiment, phantoms, tiny_model_args, tmp_path, monkeypatch
):
    if not experiment.endswith("demo"):  # the demos rasterize each model's figures
        monkeypatch.setattr(Picture, "to_data_uri", lambda _: "data:,")
    dataset = (
        parse_config("fit", ["--config", experiment, "--data.root", "."]).build_section("data").name
    )
    paper = experiment.partition("/")[0]
    run_directory = workflows.train(
        experiment, *tiny_model_args[paper], "--data.root", phantoms[dataset], "--out", tmp_path
    )
    best_path = run_directory / "checkpoints" / "best.ckpt"
    checkpoint_args = ["--config", run_directory / "config.yaml", "--ckpt_path", best_path]
    test_directory = workflows.test(*checkpoint_args)
    predict_directory = workflows.predict(*checkpoint_args)

    assert len({run_directory, test_directory, predict_directory}) == 3
    assert (run_directory / "checkpoints" / "last.ckpt").exists()
    train_summary, test_summary = (
        json.loads((path / "metrics.json").read_text()) for path in (run_directory, test_directory)
    )
    assert train_summary["metrics"] == test_summary["metrics"]
    rows, split = (pd.read_csv(run_directory / f"{name}.csv") for name in ("predictions", "split"))
    assert (train_summary["n"], train_summary["synthetic"]) == (len(rows), True)
    assert set(rows.id) == set(split.id[split.split == "test"])
    assert rows.equals(pd.read_csv(predict_directory / "predictions.csv"))
    model = papers.list_models()[paper].load_from_checkpoint(best_path, weights_only=True)
    assert model.metadata.synthetic
    assert_analyze_matches_predictions(model, run_directory, rows, tmp_path / "analyzed")
    if "ef" in rows and rows.ef.isna().all():
        assert "ef_mae" not in train_summary["metrics"]
    elif "ef" in rows:
        mae = abs(rows.ef.fillna(model.metadata.baseline["ef"]) - rows.ef_true).mean()
        assert train_summary["metrics"]["ef_mae"]["value"] == pytest.approx(mae, abs=1e-3)


@pytest.mark.parametrize("paper", papers.list_models())
def test_model_trains_on_every_dataset_or_names_the_missing_label(paper, get_demo_args, phantoms):
    # GraphECV's EMA teacher needs a Trainer.
    flags = ["--model.unlabelled_weight=0"] if paper == "graphecv" else []
    config = parse_config("fit", ["--config", *get_demo_args(paper), *flags])
    trained_datasets = []
    settings = config.values.model.init_args.as_dict()
    for name, dataset_class in datasets.list_datasets().items():
        data = dataset_class(
            root=str(phantoms[name]), num_workers=0, batch_size=2, fold=dataset_class.folds and 0
        )
        view = data.load_studies(Findings())[0].recordings[0].view
        model = papers.get_model_class(paper)(**settings | {"views": (view,)})
        try:
            data.prepare_studies(model.inputs, ["train", "val"])
            model.prepare_fit(data)
        except UserError as error:
            match = re.search(r"has no (\w+) (labels|masks)|only stills", str(error))
            if not match or match[1] not in (*model.inputs.labels, None):
                raise
            continue
        loss = sum(model.losses(next(iter(data.train_dataloader()))).values())
        loss.backward()
        assert loss.isfinite()
        trained_datasets.append(name)
    assert len(trained_datasets) >= 2
