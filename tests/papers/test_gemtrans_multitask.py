"""Runs of GEMTrans that pretrain, transfer their encoder, and train several heads."""

import json
from dataclasses import replace

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from echo_lightning import workflows
from echo_lightning.cardiac.masks import compute_dice
from echo_lightning.data.sample_reader import SampleReader
from echo_lightning.data.study import CAVITY
from echo_lightning.errors import UserError
from echo_lightning.nn.weights import read_state_dict
from echo_lightning.papers.gemtrans import GEMTrans
from echo_lightning.papers.gemtrans.pretraining import MaskedPretraining
from echo_lightning.workflows.config import parse_config

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")

ALL_TARGETS = "--model.target=[ef,category,segmentation]"


@pytest.fixture(scope="module")
def demo_args(get_demo_args):
    flags = ["--model.pretrain_epochs=0", "--data.labelled_fraction=1", "--trainer.max_epochs=1"]
    return [*get_demo_args("gemtrans", "pretrain-demo"), *flags]


@pytest.fixture(scope="module")
def manifest_args(phantoms, list_studies, tmp_path_factory):
    """A manifest of 12 studies. Each label is missing from some, and the last two have none."""
    directory = tmp_path_factory.mktemp("manifest")
    studies, _ = list_studies("echonet-dynamic", phantoms["echonet-dynamic"])
    rows = []
    for index, study in enumerate(studies):
        (recording,) = study.recordings
        split = {8: "val", 9: "test", 11: "test"}.get(index, "train")
        row = {"path": recording.files[0], "study": f"s{index}", "split": split}
        if index in (0, 1, 2, 3, 8, 9):
            row["ef"] = study.ef
        if index in (2, 3, 4, 5, 6, 8, 9):
            row["category"] = ("normal", "severe")[index % 2]
        if index in (0, 7, 9):
            row |= {"ed": recording.ed, "es": recording.es, "mask_of": "cavity"}
            for phase in ("ed", "es"):
                mask = recording.masks[row[phase]].render_labels((112, 112), None) == CAVITY
                row[f"{phase}_mask"] = directory / f"s{index}-{phase}.png"
                Image.fromarray(255 * mask.astype(np.uint8)).save(row[f"{phase}_mask"])
        rows.append(row)
    pd.DataFrame(rows).convert_dtypes().to_csv(directory / "manifest.csv", index=False)
    return ["--data=manifest", f"--data.root={directory}"]


@pytest.fixture(scope="module")
def unlabeled_run(demo_args, phantoms, tmp_path_factory):
    """A run of pretraining alone, on a manifest that has only a `path` column."""
    directory = tmp_path_factory.mktemp("unlabeled")
    paths = sorted((phantoms["manifest"]).glob("**/*.avi"))[:8]
    pd.DataFrame({"path": paths}).to_csv(directory / "manifest.csv", index=False)
    flags = ["--model.target=reconstruction", "--data=manifest", f"--data.root={directory}"]
    return workflows.train(*demo_args, *flags, "--out", directory)


def build_modules(*arguments):
    config = parse_config("fit", ["--config", *arguments])
    return config.build_section("model"), config.build_section("data")


def read_metrics(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())["metrics"]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_stage_trains_on_every_training_video_and_no_other(
    precision, demo_args, manifest_args, monkeypatch, tmp_path
):
    model, data = build_modules(*demo_args, *manifest_args, "--model.pretrain_epochs=1")
    initial_weights = {key: x.clone() for key, x in model.encoder.state_dict().items()}
    read_ids = []
    ids_read_by_stage_end = set()
    read_sample = SampleReader.read_sample

    def record_sample(reader, study, *arguments):
        read_ids.append(study.id)
        return read_sample(reader, study, *arguments)

    monkeypatch.setattr(SampleReader, "read_sample", record_sample)
    monkeypatch.setattr(
        MaskedPretraining, "on_fit_end", lambda _: ids_read_by_stage_end.update(read_ids)
    )
    trainer = lightning.Trainer(
        max_epochs=0,
        accelerator="cpu",
        precision=precision,
        logger=False,
        default_root_dir=tmp_path,
    )
    trainer.fit(model, datamodule=data)
    assert ids_read_by_stage_end == {f"s{index}" for index in (*range(8), 10)}
    for key in ("spatial.vit.pos_embed", "temporal.positions", "video.positions"):
        assert not torch.equal(model.encoder.state_dict()[key], initial_weights[key])
    assert model.tables["pretraining.csv"]["id"].tolist() == ["s8"]
    assert not any("decoder" in key for key in model.state_dict())


def test_stage_epoch_has_each_video_of_a_repeated_view(get_demo_args):
    model, data = build_modules(*get_demo_args("gemtrans", "stenosis-demo"))
    data.setup("fit", model)
    first, *others = data.studies["train"]
    repeated_views = [recording for study in others[:2] for recording in study.recordings]
    data.studies["train"] = [replace(first, recordings=(*first.recordings, *repeated_views))]
    stage = MaskedPretraining(model.encoder, None, data, model.optimisation, batch_size=8)
    stage.trainer = lightning.Trainer(accelerator="cpu", logger=False)
    (batch,) = stage.train_dataloader()
    assert len(batch["study"]) > 1
    assert set(batch["recordings"].ravel()) == set(data.studies["train"][0].recordings)


def test_pretraining_alone_reports_both_baselines(unlabeled_run):
    metrics = read_metrics(unlabeled_run)
    assert metrics["reconstruction_error"]["baseline"] > 0
    assert metrics["reconstruction_error_copy"]["value"] > 0
    assert "Masked reconstruction" in (unlabeled_run / "report.html").read_text()


def test_unlabeled_manifest_without_reconstruction_target_names_the_flag(demo_args, unlabeled_run):
    flags = ["--data=manifest", f"--data.root={unlabeled_run.parent}"]
    with pytest.raises(UserError, match=r"no ef labels.*--model.target reconstruction"):
        workflows.train(*demo_args, *flags)


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--model.target=category", "--model.frames=3", "--model.normalise_frames=false"],
        ["--model.target=segmentation"],
        [ALL_TARGETS],
    ],
)
def test_init_from_loads_the_encoder_under_any_head(flags, demo_args, manifest_args, unlabeled_run):
    best_path = unlabeled_run / "checkpoints" / "best.ckpt"
    model, _ = build_modules(*demo_args, *manifest_args, *flags)
    model.load_initial_weights(best_path)
    expected = read_state_dict(best_path)
    for name, parameter in model.encoder.named_parameters(prefix="encoder"):
        assert parameter.shape != expected[name].shape or torch.equal(parameter, expected[name])
    assert model.encoder.temporal.positions.shape[1] == 1 + model.inputs.frames


def test_init_from_rejects_another_encoder(demo_args, unlabeled_run):
    model, _ = build_modules(*demo_args, "--model.spatial_depth=3")
    with pytest.raises(UserError, match=r"blocks\.2.* is missing"):
        model.load_initial_weights(unlabeled_run / "checkpoints" / "best.ckpt")


def test_fine_tuning_rejects_test_videos_that_pretraining_saw(demo_args, unlabeled_run, tmp_path):
    table = pd.read_csv(unlabeled_run.parent / "manifest.csv")
    splits = ["train", "train", "val", *["test"] * (len(table) - 3)]
    table.assign(ef=50 + table.index, split=splits).to_csv(tmp_path / "manifest.csv")
    flags = ["--data=manifest", f"--data.root={tmp_path}", "--out", tmp_path]
    with pytest.raises(UserError, match="has already seen"):
        workflows.train(*demo_args, *flags, "--init-from", unlabeled_run / "checkpoints/best.ckpt")


def test_pretrained_encoder_is_cross_validated_on_another_manifest(
    demo_args, manifest_args, unlabeled_run, tmp_path
):
    flags = ["--data.folds=3", "--data.fold=0", "--model.pretrain_epochs=5", "--out", tmp_path]
    best_path = unlabeled_run / "checkpoints" / "best.ckpt"
    run_directory = workflows.train(*demo_args, *manifest_args, *flags, "--init-from", best_path)
    notes = json.loads((run_directory / "metrics.json").read_text())["notes"]
    assert "--init-from replaces the 5 epochs of pretraining" in notes


def test_continued_pretraining_fits_the_mean_image_of_its_own_data(demo_args, unlabeled_run):
    best_path = unlabeled_run / "checkpoints" / "best.ckpt"
    mean_images = []
    for is_initialized in (False, True):
        model, data = build_modules(*demo_args, "--model.target=reconstruction")
        if is_initialized:
            model.load_initial_weights(best_path)
        data.setup("fit", model)
        model.prepare_fit(data)
        mean_images.append(model.reconstruction.mean_images)
    assert torch.equal(*mean_images)
    expected_queries = read_state_dict(best_path)["reconstruction.decoder.queries"]
    assert torch.equal(model.reconstruction.decoder.queries, expected_queries)


def test_segmentation_head_proposes_masks_for_unlabeled_studies(demo_args, tmp_path):
    flags = ["--model.target=segmentation", "--data.labelled_fraction=0.5", "--out", tmp_path]
    run_directory = workflows.train(*demo_args, *flags)
    output_directory = workflows.predict(
        f"--config={run_directory / 'config.yaml'}",
        f"--ckpt_path={run_directory / 'checkpoints' / 'best.ckpt'}",
        "--data.predict_split=unlabelled",
    )
    splits = pd.read_csv(run_directory / "split.csv")
    expected_ids = set(splits["id"][splits["split"] == "unlabelled"])
    assert set(pd.read_csv(output_directory / "review.csv")["id"]) == expected_ids != set()


def test_init_from_keeps_the_heads_with_the_same_meaning(demo_args):
    def build_model(*flags):
        return build_modules(*demo_args, *flags)[0]

    def transfer_weights(source, model):
        content = {"state_dict": source.state_dict(), "hyper_parameters": dict(source.hparams)}
        model.load_state_dict(model.adapt_state_dict(content))
        return model

    source = build_model(ALL_TARGETS, "--model.classes=[a,b]")
    for classes, is_kept in (("[a,b]", True), ("[b,a]", False)):
        model = build_model("--model.target=category", f"--model.classes={classes}")
        weight = transfer_weights(source, model).head[0].weight
        assert torch.equal(weight, source.category_head[0].weight) == is_kept
    model = transfer_weights(source, build_model())
    assert torch.equal(model.head[0].weight, source.head[0].weight)


def test_each_head_trains_only_on_the_studies_with_its_label(demo_args, manifest_args):
    flags = [ALL_TARGETS, "--model.classes=[normal,severe]", "--model.sampling=whole"]
    model, data = build_modules(*demo_args, *manifest_args, *flags, "--model.stride=1")
    data.setup("fit", model)
    model.prepare_fit(data)
    studies = {study.id: study for study in data.studies["train"]}
    assert [study.id for study in data.unlabeled_studies] == ["s10"]

    def compute_losses(*study_ids):
        (batch,) = data.create_evaluation_dataloader([studies[name] for name in study_ids])
        return {name: term.item() for name, term in model.eval().losses(batch).items()}

    mixed_losses = compute_losses("s1", "s4", "s7")
    for study_id, name in (("s1", "ef"), ("s4", "category"), ("s7", "mask")):
        losses = compute_losses(study_id)
        assert losses[name] == pytest.approx(mixed_losses[name], rel=1e-4)
        assert {key for key in ("ef", "category", "mask") if losses[key]} == {name}


def test_multitask_run_scores_each_head_and_exports_it(demo_args, manifest_args, tmp_path):
    flags = [ALL_TARGETS, "--model.coarse_patch_size=16", "--model.pretrain_epochs=1"]
    run_directory = workflows.train(*demo_args, *manifest_args, *flags, "--out", tmp_path)
    metrics = read_metrics(run_directory)
    assert {"ef_mae", "accuracy", "dice_lv"} <= metrics.keys()
    assert pd.read_csv(run_directory / "predictions.csv")["id"].tolist() == ["s9"]
    report = (run_directory / "report.html").read_text()
    for title in ("fine patches", "coarse patches", "Segmentation", "Masked reconstruction"):
        assert title in report
    manifest_directory = tmp_path.with_name(manifest_args[1].rpartition("/")[2])
    scores = [
        compute_dice(
            np.array(Image.open(next(run_directory.glob(f"masks/*_{phase}.png")))) > 0,
            np.array(Image.open(manifest_directory / f"s9-{phase.lower()}.png")) > 0,
        )
        for phase in ("ED", "ES")
    ]
    assert metrics["dice_lv"]["value"] == pytest.approx(np.mean(scores), abs=1e-3)
    model = GEMTrans.load_from_checkpoint(run_directory / "checkpoints" / "best.ckpt")
    assert list(model.get_export_spec().outputs) == ["ef", "logits", "mask_logits"]
    model.to_onnx(tmp_path / "model.onnx")  # which compares the graph's outputs with the model's
