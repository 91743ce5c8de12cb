import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest

from echo_lightning import media, workflows
from echo_lightning.cardiac.masks import compute_dice
from echo_lightning.data.datasets.hmc_qu import MASK_DIRECTORY_NAME
from echo_lightning.data.sample_reader import SampleReader
from echo_lightning.data.study import WALL
from echo_lightning.errors import UserError
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.media import matlab
from echo_lightning.papers.mi import WallMotion
from echo_lightning.papers.mi.estimator import DiagnosisModel
from echo_lightning.papers.mi.metrics import FEATURE_COLUMNS
from echo_lightning.training import checkpoint

FAST_ARGS = (
    "--model.size 64 --data.num_workers 0 --data.batch_size 2 --trainer.enable_progress_bar false"
)


def read_summary(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())


def read_predictions(run_directory):
    return pd.read_csv(run_directory / "predictions.csv", index_col="id")


def read_splits(run_directory):
    return pd.read_csv(run_directory / "split.csv", index_col="id").split


@pytest.fixture(autouse=True)
def _skip_rasterization(monkeypatch):
    """Rasterize report figures only in `run_directory`, which is set up before this fixture."""
    monkeypatch.setattr(Picture, "to_data_uri", lambda _: "data:,")


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return workflows.synth("hmc-qu", tmp_path_factory.mktemp("hmc") / "data", studies=20)


@pytest.fixture(scope="module")
def run_directory(data_directory, tmp_path_factory):
    flags = ["--data.root", data_directory, "--out", tmp_path_factory.mktemp("runs")]
    flags += ["--trainer.max_epochs", 50, "--trainer.check_val_every_n_epoch", 25]
    return workflows.train("mi/demo", *FAST_ARGS.split(), *flags)


@pytest.fixture
def checkpoint_args(run_directory, tmp_path):
    flags = ["--config", run_directory / "config.yaml", "--out", tmp_path]
    return [*flags, "--ckpt_path", run_directory / "checkpoints" / "best.ckpt"]


def test_predicted_walls_give_reproducible_diagnosis(run_directory, checkpoint_args):
    rows = read_predictions(run_directory)
    metrics = read_summary(run_directory)["metrics"]
    assert metrics["dice_myo"]["value"] > max(0.8, metrics["dice_myo"]["baseline"])
    assert (metrics["sensitivity"]["baseline"], metrics["specificity"]["baseline"]) == (1, 0)
    assert "invalid_mask_fraction" in metrics
    assert "dice_lv" not in metrics
    assert (rows.walls == "predicted").all()
    measured_rows = rows.dropna(subset=FEATURE_COLUMNS)  # a short fit may give invalid walls
    assert len(measured_rows) >= 3
    assert measured_rows.index.equals(rows.index[rows.reason.isna()])
    assert (measured_rows.diagnosis == "MI").equals(measured_rows.diagnosis_score_svm6 > 0.5)

    lda_flags = ["--model.classifier", "lda", "--model.segments", 5]
    lda_rows = read_predictions(workflows.test(*checkpoint_args, *lda_flags))
    assert lda_rows.diagnosis_score.equals(rows.diagnosis_score_lda5)
    report = (run_directory / "report.html").read_text()
    titles = ("Confusion matrix", "Segments", "Motion signals", "Boundary at peak displacement")
    assert [title for title in titles if title not in report] == []
    with pytest.raises(UserError, match="normalisation echo"):
        workflows.test(*checkpoint_args, "--model.normalisation", "none")


def test_dice_matches_saved_masks_at_label_resolution(run_directory, data_directory):
    study_id, row = next(read_predictions(run_directory).dropna(subset="dice_myo").iterrows())
    frame_indices = range(int(row.images))
    mask_path = data_directory / MASK_DIRECTORY_NAME / f"Mask_{study_id}.mat"
    targets = media.read_frames(mask_path, frame_indices) > 0
    file_names = [f"{study_id}_A4C_frame{index}.png" for index in frame_indices]
    masks = [cv2.imread(run_directory / "masks" / name, 0) > 0 for name in file_names]
    assert row.dice_myo == pytest.approx(np.mean(list(map(compute_dice, masks, targets))), abs=1e-4)
    for name, mask in zip(file_names, masks, strict=True):
        assert np.array_equal(cv2.imread(run_directory / "labels" / name, 0), mask * WALL)


def test_mask_only_folds_give_no_diagnosis_for_invalid_masks(data_directory, tmp_path, capsys):
    data_directory = shutil.copytree(
        data_directory, tmp_path / "data", ignore=shutil.ignore_patterns("HMC-QU")
    )
    defects = {
        "ES0002_4CH_1": "does not move",
        "ES0004 _4CH_1": "empty",
        "ES0008_4CH_1": "fragmented",
    }
    for study_id, defect in defects.items():
        path = data_directory / MASK_DIRECTORY_NAME / f"Mask_{study_id}.mat"
        masks = media.read_frames(path, range(media.read_header(path).frame_count))
        if defect == "fragmented":
            masks[4, :, 108:116] = 0
        elif defect == "empty":
            masks[:] = 0
        else:
            masks[:] = masks[0]
        matlab.write_masks(path, masks)
    flags = ["--data.root", data_directory, "--data.folds", 3, "--model.widths", "[4,8]"]
    run_directory = workflows.train("mi/hmc-qu", *flags, "--out", tmp_path)

    rows = read_predictions(run_directory)
    summary = read_summary(run_directory)
    assert "Epoch" not in capsys.readouterr().out
    assert len(rows) == 16
    assert set(rows.walls) == {"reference"}
    assert not {"dice_myo", "invalid_mask_fraction"} & set(summary["metrics"])
    assert "no videos" in summary["notes"][0]
    assert set(rows.index[rows.diagnosis.isna()]) == set(defects)
    assert all(defect in rows.reason[study_id] for study_id, defect in defects.items())
    assert summary["metrics"]["measured"]["value"] == 13 / 16
    infarct_rows = rows[rows.diagnosis_true == "MI"].drop(index=list(defects))
    assert infarct_rows.least_mobile.equals(infarct_rows.weak_segments_true)


def test_classifiers_exclude_evaluated_studies(run_directory, checkpoint_args):
    rows = read_predictions(workflows.predict(*checkpoint_args, "--data.predict_split", "all"))
    splits = read_splits(run_directory)
    state_dict = checkpoint.read_checkpoint(checkpoint_args[-1])["state_dict"]
    diagnosis_states = state_dict["_extra_state"]["diagnoses"]
    for name, excluded_splits in (("val", ["val", "test"]), ("other", ["test"])):
        expected_mean = rows.loc[
            splits.index[~splits.isin(excluded_splits)], FEATURE_COLUMNS
        ].mean()
        actual_mean = diagnosis_states[name]["classifiers"]["svm6"]["mean"]
        assert actual_mean.tolist() == pytest.approx(expected_mean.tolist(), abs=1e-4)

        held_out_ids = splits.index[splits == excluded_splits[0]]
        held_out_rows = rows.loc[held_out_ids].dropna(subset=FEATURE_COLUMNS)
        svm = DiagnosisModel.from_state_dict(diagnosis_states[name]).classifiers["svm6"]
        scores = svm.predict_score(held_out_rows[FEATURE_COLUMNS].to_numpy())
        assert scores == pytest.approx(held_out_rows.diagnosis_score, abs=1e-3)


def test_dataset_without_infarct_labels_gets_no_classifier(phantoms, tmp_path):
    flags = ["--data.root", phantoms["camus"], "--model.walls", "reference", "--out", tmp_path]
    run_directory = workflows.train("mi/camus-cpu", "--model.pretrained", "false", *flags)
    protocol = read_summary(run_directory)["protocol"]
    assert "No classifier was fitted: the training studies have no" in protocol
    rows = read_predictions(run_directory)
    assert "diagnosis" not in rows
    assert rows[FEATURE_COLUMNS].notna().all(axis=None)


def test_training_uses_only_accepted_pseudo_labels(run_directory, checkpoint_args, tmp_path):
    proposal_directory = workflows.predict(*checkpoint_args, "--data.predict_split", "unlabelled")
    review_path = proposal_directory / "review.csv"
    review = pd.read_csv(review_path)
    original_splits = read_splits(run_directory)
    assert set(review.id) == set(original_splits.index[original_splits == "unlabelled"])
    overlay_names = [path.stem for path in (proposal_directory / "overlays").iterdir()]
    assert sorted(overlay_names) == sorted(review.id + "_A4C")

    flags = ["--config", run_directory / "config.yaml", "--trainer.max_epochs", 1]
    flags += ["--out", tmp_path, "--data.accepted", f"[{review_path}]"]
    for accept_value, message in (("", "accepts no study"), ("maybe", "line 2: accept is 'maybe'")):
        review.assign(accept=accept_value).to_csv(review_path)
        with pytest.raises(UserError, match=message):
            workflows.fit(*flags)

    review.assign(accept=["Yes"] + ["no"] * (len(review) - 1)).to_csv(review_path, sep=";")
    splits = read_splits(workflows.fit(*flags))
    changed_splits = splits[splits != original_splits[splits.index]]
    assert changed_splits.to_dict() == {review.id[0]: "train"}
    annotated_splits = read_splits(workflows.fit(*flags, "--data.only.traced", "true"))
    training_ids = set(splits.index[splits == "train"])
    assert set(annotated_splits.index[annotated_splits == "train"]) == training_ids
    assert "unlabelled" not in set(annotated_splits)
    with pytest.raises(UserError, match="may have learned from this run's test patients"):
        workflows.fit(*flags, "--data.fold", 1)


def test_repeated_view_is_scored_once(phantoms, prepare_datamodule):
    model = WallMotion(views=("A4C", "A2C"), size=32, widths=(4, 4)).eval()
    data = prepare_datamodule("camus", phantoms["camus"], model.inputs)
    model.prepare_fit(data)
    model.has_segmenter = True
    study = data.studies["test"][0]
    second_a4c = replace(study.get_recordings("A4C")[0])
    study = replace(study, recordings=(*study.recordings, second_a4c))
    data.reader = SampleReader([study], model.inputs, "pyav", 0, use_shared_memory=False)
    image_count = sum(
        model.predict_dataframe(batch).images.item()
        for batch in data.create_evaluation_dataloader([study])
    )
    assert image_count == sum(len(recording.masks) for recording in study.recordings)
