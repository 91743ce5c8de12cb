"""GraphECV from training to the report."""

import json
import math
from types import SimpleNamespace

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from timm.models import vgg
from torch import nn

from echo_lightning import workflows
from echo_lightning.cardiac.masks import compute_dice
from echo_lightning.errors import UserError
from echo_lightning.nn import ema_teacher
from echo_lightning.papers.graphecv import GraphECV, estimator
from echo_lightning.papers.graphecv.network import L2_WEIGHT, FgSegNet
from echo_lightning.training import checkpoint

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")

FAST_ARGS = "--model.size 48 --data.labelled_fraction 0.5 --data.num_workers 0 --data.batch_size 2"


def read_summary(run):
    return json.loads((run / "metrics.json").read_text())


def read_metric_values(run):
    return {name: score["value"] for name, score in read_summary(run)["metrics"].items()}


@pytest.fixture(scope="module")
def run(phantoms, tmp_path_factory):
    flags = ["--data.root", phantoms["echonet-dynamic"], "--out", tmp_path_factory.mktemp("runs")]
    # Self-training needs about 300 steps to converge. A narrow network keeps them quick.
    flags += ["--trainer.max_epochs", 80, "--trainer.check_val_every_n_epoch", 20]
    flags += ["--model.backbone=test_resnet", "--model.decoder_widths=[16,16]", "--model.lr=0.01"]
    return workflows.train("graphecv/demo", *FAST_ARGS.split(), *flags)


@pytest.fixture
def checkpoint_args(run, tmp_path):
    flags = ["--config", run / "config.yaml", "--out", tmp_path]
    return [*flags, "--ckpt_path", run / "checkpoints" / "best.ckpt"]


def test_few_annotations_beat_baseline_for_every_variant(run):
    scores = read_summary(run)["metrics"]
    for name in ("dice_lv", "dice_lv_graph", "dice_lv_segmenter", "dice_lv_oracle"):
        assert scores[name]["value"] > max(scores[name]["baseline"], 0.8)
    assert scores["dice_lv_oracle"]["value"] > scores["dice_lv_segmenter"]["value"]
    assert "single-plane textbook" in read_summary(run)["protocol"]
    page = (run / "report.html").read_text()
    assert [title for title in ("Outlines", "Discs", "Beats", "s nodes") if title not in page] == []


def test_saved_masks_match_reported_dice(run, phantoms, prepare_datamodule):
    rows = pd.read_csv(run / "predictions.csv", index_col="id")
    for study in prepare_datamodule("echonet-dynamic", phantoms["echonet-dynamic"]).studies["test"]:
        (video,) = study.recordings
        scores = []
        for phase, frame in (("ED", video.ed), ("ES", video.es)):
            content = cv2.imread(
                run / "masks" / f"{study.id}_A4C_{phase}.png", cv2.IMREAD_UNCHANGED
            )
            scores.append(compute_dice(content == 255, video.read_mask(frame) == 1))
        assert rows.dice_lv[study.id] == pytest.approx(np.mean(scores), abs=1e-4)


def test_default_variant_is_not_worse_and_graph_can_be_forced(checkpoint_args):
    default = read_metric_values(workflows.validate(*checkpoint_args))
    assert default["dice_lv"] >= default["dice_lv_segmenter"]
    assert default["ef_mae"] <= default["ef_mae_segmenter"]
    forced = read_metric_values(workflows.validate(*checkpoint_args, "--model.use_graph", "always"))
    assert forced["dice_lv"] == default["dice_lv_graph"] != default["dice_lv_segmenter"]


@pytest.mark.parametrize(
    ("dice", "ef", "expected"), [(0.91, 52, True), (0.89, 52, False), (0.91, 54, False)]
)
def test_graph_validation_requires_no_worse_metric(dice, ef, expected):
    row = {"id": "a", "patient": "a", "video": 0, "clip": 0, "files": {}, "images": 2}
    row |= {"dice_lv": 0.9, "dice_lv_segmenter": 0.9, "dice_lv_graph": dice}
    row |= {"ef": 53, "ef_segmenter": 53, "ef_graph": ef, "ef_true": 50, "ef_baseline": 40}
    assert estimator.validate_graph([pd.DataFrame([row])])[0] == expected


def test_changed_graph_setting_requires_refit(run, checkpoint_args):
    with pytest.raises(UserError, match=r"--model\.k 30.*--init-from"):
        workflows.test(*checkpoint_args, "--model.k", 5)
    flags = [
        "--init-from",
        checkpoint_args[-1],
        "--trainer.max_epochs",
        0,
        "--model.k",
        5,
        *checkpoint_args[2:4],
    ]
    refitted = workflows.train(run / "config.yaml", *flags)
    assert (
        GraphECV.load_from_checkpoint(refitted / "checkpoints" / "best.ckpt").estimator.graph.k == 5
    )
    assert (
        read_metric_values(refitted)["dice_lv_segmenter"]
        == read_metric_values(run)["dice_lv_segmenter"]
    )


def test_single_class_labels_give_no_graph():
    nodes = [(torch.rand(4, 148), torch.tensor([1.0, 1, 0, 0]))]
    for inputs in (nodes, []):
        graph, description = estimator.fit_graph(inputs, {})
        assert graph is None
        assert "not of both classes" in description


def test_hidden_and_test_labels_do_not_affect_training(run, copy_phantoms, tmp_path):
    data_directory, split = copy_phantoms("echonet-dynamic"), pd.read_csv(run / "split.csv")
    flags = [run / "config.yaml", "--trainer.max_epochs", 10, "--data.root", data_directory]
    first = workflows.train(*flags, "--out", tmp_path)
    unseen = set(split.id[split.split.isin(["unlabelled", "test"])])
    assert len(unseen) == 4 + 2
    files, tracings = (
        pd.read_csv(data_directory / n) for n in ("FileList.csv", "VolumeTracings.csv")
    )
    files.loc[files.FileName.isin(unseen), "EF"] = 99
    tracings.loc[tracings.FileName.str[:-4].isin(unseen), ["X1", "Y2", "Frame"]] += 1
    files.to_csv(data_directory / "FileList.csv")
    tracings.to_csv(data_directory / "VolumeTracings.csv")
    second = workflows.train(*flags, "--out", tmp_path)

    a, b = (checkpoint.read_checkpoint(r / "checkpoints" / "best.ckpt") for r in (first, second))
    graphs = [content["state_dict"].pop("_extra_state")["graph"] for content in (a, b)]
    torch.testing.assert_close(*graphs, rtol=0, atol=0)
    torch.testing.assert_close(a["state_dict"], b["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(
        *(content[checkpoint.METADATA_KEY]["baseline"] for content in (a, b))
    )
    assert pd.read_csv(first / "predictions.csv").ef.equals(
        pd.read_csv(second / "predictions.csv").ef
    )


def test_empty_masks_give_reason_and_are_counted(checkpoint_args, tmp_path):
    content = checkpoint.read_checkpoint(checkpoint_args[-1])
    content["state_dict"]["network.head.bias"] -= 1000
    torch.save(content, tmp_path / "empty.ckpt")
    empty_mask_run = workflows.test(*checkpoint_args[:-1], tmp_path / "empty.ckpt")
    rows = pd.read_csv(empty_mask_run / "predictions.csv")
    values = read_metric_values(empty_mask_run)
    assert rows.ef.isna().all()
    assert rows.reason.str.contains("empty").all()
    assert read_summary(empty_mask_run)["n"] == 2
    assert values["dice_lv"] == values["ef_answered"] == 0
    assert values["invalid_mask_fraction"] == 1
    assert "ef_mae" not in values
    assert "masks are empty" in (empty_mask_run / "report.html").read_text()


def test_dataset_without_ef_labels_gets_masks_and_ef(run, copy_phantoms, tmp_path):
    data_directory = copy_phantoms("echonet-dynamic")
    files, tracings = (
        pd.read_csv(data_directory / n) for n in ("FileList.csv", "VolumeTracings.csv")
    )
    files.assign(EF=None).to_csv(data_directory / "FileList.csv")
    traced = tracings.FileName.str[:-4].isin(files.FileName[[0, 1, 8, 10]])
    tracings[traced].to_csv(data_directory / "VolumeTracings.csv")
    flags = ["--data.root", data_directory, "--data.labelled_fraction", 1, "--out", tmp_path]
    start = ["--init-from", run / "checkpoints" / "best.ckpt", "--model.lr", 1e-4]
    tuned = workflows.train(run / "config.yaml", *flags, *start, "--trainer.max_epochs", 10)
    assert "ef_mae" not in read_metric_values(tuned)
    assert (pd.read_csv(tuned / "split.csv").split == "unlabelled").sum() == 6

    (data_directory / "VolumeTracings.csv").unlink()
    flags += ["--config", tuned / "config.yaml", "--ckpt_path", tuned / "checkpoints" / "best.ckpt"]
    predicted = workflows.predict(*flags, "--data.predict_split", "all")
    rows = pd.read_csv(predicted / "predictions.csv")
    assert (rows.ef.notna() | rows.reason.notna()).sum() == len(files)
    assert rows.ef.notna().mean() > 0.5
    masked = {path.name.split("_")[0] for path in (predicted / "masks").iterdir()}
    assert masked >= set(rows.id[rows.ef.notna()])
    with pytest.raises(UserError, match="has no cavity masks"):
        workflows.train(tuned / "config.yaml")


@pytest.mark.parametrize(
    ("dataset", "views", "method"),
    [
        ("camus", "[A2C,A4C]", "biplane shared-height"),
        ("echonet-pediatric", "[A4C,PSAX]", "area-length"),
    ],
)
def test_ef_method_defaults_to_dataset_method(checkpoint_args, phantoms, dataset, views, method):
    flags = [
        *checkpoint_args,
        "--data",
        dataset,
        "--data.root",
        phantoms[dataset],
        "--model.views",
        views,
    ]
    assert method in read_summary(workflows.test(*flags))["protocol"]
    assert (
        "textbook"
        in read_summary(workflows.test(*flags, "--model.ef_method", "textbook"))["protocol"]
    )


@pytest.mark.parametrize("segmenter", ["deeplab", "maskrcnn"])
def test_alternative_segmenters_train_and_predict(segmenter):
    torch.manual_seed(0)
    model = GraphECV(segmenter=segmenter, size=32, encoder_depth=2)
    masks = torch.zeros(1, 1, 2, 32, 32, dtype=torch.uint8)
    masks[0, 0, 0, 8:24, 12:20] = 1  # and none in the second frame
    batch = {"frames": 200 * masks, "masks": masks, "traced": torch.ones(1, 1, 2, dtype=torch.bool)}
    sum(model.losses(batch).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model.eval().network(torch.rand(3, 1, 32, 32)).shape == (3, 1, 32, 32)


def test_fgsegnet_matches_paper_layers_and_freezes_early_blocks(tmp_path):
    def count_parameters(*layers):
        return sum(inputs * outputs * kernel**2 + outputs for inputs, kernel, outputs in layers)

    frozen = count_parameters((3, 3, 64), (64, 3, 64), (64, 3, 128), (128, 3, 128), (128, 3, 256))
    frozen += 2 * count_parameters((256, 3, 256))
    rest = (
        count_parameters((256, 3, 512), *[(512, 3, 512)] * 2, (512, 1, 64), *[(512, 3, 64)] * 4)
        + 2 * 320
    )
    rest += count_parameters(
        (320, 1, 64), (64, 3, 64), (64, 1, 512), (512, 1, 64), (64, 5, 64), (64, 1, 256)
    )
    rest += count_parameters((256, 1, 64), (64, 3, 64), (64, 1, 128), (128, 5, 64), (64, 1, 1))
    network = FgSegNet()
    for trains, count in ((False, frozen), (True, rest)):
        assert sum(p.numel() for p in network.parameters() if p.requires_grad == trains) == count
    assert network(torch.rand(2, 1, 20, 28)).shape == (2, 1, 20, 28)
    for parameter in network.parameters():
        nn.init.constant_(parameter, 2)
    penalized = 320 * 64 + 512 * 64 + 256 * 64 + 128 * 64 * 25
    assert network.compute_l2_penalty().item() == pytest.approx(5e-4 * 4 * penalized)


def test_fgsegnet_encoder_matches_vgg16(tmp_path):
    layers = vgg.VGG(vgg.cfgs["vgg16"], mlp_ratio=0.001).features[:23]
    torch.save({f"features.{k}": v for k, v in layers.state_dict().items()}, tmp_path / "vgg.pt")
    network, frames, features = FgSegNet().eval(), torch.rand(1, 1, 16, 16), []
    network.load_pretrained(str(tmp_path / "vgg.pt"))
    network.pooling.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0]))
    network(frames)
    layers[16] = nn.Identity()  # the third pool
    torch.testing.assert_close(features[0], layers(network.standardise(frames)))


def test_pseudo_label_loss_is_weighted_separately(monkeypatch):
    model = GraphECV(segmenter="unet", backbone="test_resnet", encoder_depth=3, size=32)
    monkeypatch.setattr(ema_teacher, "apply_cutmix", lambda *inputs: inputs[:2])
    half = (torch.arange(4) < 2).float().expand(1, 1, 4, 4)
    model.network.forward = lambda _: torch.cat([2 * half - 1, 1 - 2 * half]) * math.log(3)
    model._get_unlabeled_weight = lambda: 0.25
    model.teacher = SimpleNamespace(update_and_predict=lambda _: half)
    batch = {
        "frames": torch.zeros(1, 1, 2, 4, 4),
        "masks": half.expand(2, 1, 4, 4).view(1, 1, 2, 4, 4),
    }
    batch |= {"traced": torch.tensor([[[True, False]]]), "valid": torch.tensor([[[True, True]]])}
    expected = {"mask": math.log(4 / 3), "unlabelled": 0.25 * math.log(4)}
    assert {name: term.item() for name, term in model.losses(batch).items()} == pytest.approx(
        expected
    )


def test_fgsegnet_penalty_sums_squared_weights():
    network = FgSegNet(1, False)
    weights = [group[0].weight.data.fill_(2) for group in network.decoder]
    assert network.compute_l2_penalty().item() == pytest.approx(
        L2_WEIGHT * 4 * sum(map(torch.numel, weights))
    )
