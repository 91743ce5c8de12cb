"""The PulseHeart module: forward pass, losses, feature cache and training on edge cases."""

import json
import math
import os

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from lightning.pytorch import Trainer

from echo_lightning import media, workflows
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import Study
from echo_lightning.errors import UserError
from echo_lightning.media import video
from echo_lightning.papers.pulseheart import PulseHeart
from echo_lightning.training import checkpoint
from echo_lightning.training.module import EchoModule

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")

TINY_TIMM_ARGS = {"backbone": "resnet10t", "encoder_depth": 2, "size": 32}


@pytest.mark.parametrize(
    ("head", "expected_count"), [("modified", 2 * 2048 + 2), ("extended", 2 * 600 + 2)]
)
def test_only_head_is_trainable_and_input_is_normalized(head, expected_count):
    torch.manual_seed(0)
    model = PulseHeart(size=32, frames=3, head=head)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert sum(parameter.numel() for parameter in trainable) == expected_count

    # Imitate a trained network. With the initial `alpha` and BatchNorm statistics, the output
    # would be almost independent of the input.
    frames = torch.randint(255, (2, 1, 3, 32, 32)).byte()
    network = model.backbone.network
    for name, parameter in network.named_parameters():
        if name.endswith("alpha"):
            parameter.data = torch.ones(())
    for layer in network.modules():
        layer.momentum = 1
    network.train()(torch.randn(8, 3, 3, 32, 32))
    if head == "modified":
        network.classifier[3] = torch.nn.Identity()

    mean = torch.tensor([0.43216, 0.394666, 0.37645]).view(3, 1, 1, 1)
    std = torch.tensor([0.22803, 0.22145, 0.216989]).view(3, 1, 1, 1)
    expected = model.head(network.eval()((frames / 255 - mean) / std)).softmax(1)
    assert not torch.allclose(expected[0], expected[1], atol=1e-4)
    actual = model.eval()(frames, torch.ones(2, 1, 3, dtype=torch.bool))
    torch.testing.assert_close(actual, expected)


def test_short_video_repeats_frames_and_order_matters_only_for_phases():
    torch.manual_seed(0)
    video_model = PulseHeart(frames=4, sampling="whole", **TINY_TIMM_ARGS).eval()
    phase_model = PulseHeart(frames=2, sampling="phases", **TINY_TIMM_ARGS).eval()
    frames = torch.randint(255, (1, 1, 4, 32, 32)).byte()
    valid = torch.ones(1, 1, 4, dtype=torch.bool)

    expected = video_model(frames[:, :, [0, 0, 1, 1]], valid)
    torch.testing.assert_close(video_model(frames, valid & (torch.arange(4) < 2)), expected)
    torch.testing.assert_close(video_model(frames[:, :, [1, 0, 1, 0]], valid), expected)

    ordered_output = phase_model(frames[:, :, [0, 1]], valid[..., :2])
    reversed_output = phase_model(frames[:, :, [1, 0]], valid[..., :2])
    assert not torch.allclose(ordered_output, reversed_output)


def test_losses_weight_classes_and_standardize_ef():
    model = PulseHeart(backbone="test_resnet", size=32, ef_weight=2)
    model.class_weights = [1, 3]
    model._compute_outputs = lambda _: (torch.tensor([[0, 0, 0], [math.log(3), 0, 0]]), None)
    studies = [Study("", "", None, (), ef=ef) for ef in (62, 26)]
    terms = model.losses({"study": studies, "ef": torch.tensor([62, 26])})
    actual = {name: term.item() for name, term in terms.items()}
    expected = {"class": (math.log(2) + 3 * math.log(4)) / 4, "ef": 2 * (1 + 2) / 2}
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": 16}, "size must be at least 32, got 16"),
        ({"encoder_depth": 2}, "encoder_depth null, got 2"),
        ({"backbone": "resnet10t", "head": "extended"}, "extended requires a MoViNet.*resnet10t"),
        ({"backbone": "resnet10t", "normalise": False}, "false requires a MoViNet.*resnet10t"),
        ({"mask_weight": 2}, "mask_weight 2 requires --model.frozen false"),
        (
            {"backbone": "resnet10t", "frozen": False, "area_weight": 3},
            "area_weight 3 requires a MoViNet or --model.encoder_depth",
        ),
    ],
)
def test_invalid_hyperparameter_error_names_value(arguments, message):
    with pytest.raises(UserError, match=message):
        PulseHeart(**arguments)


@pytest.mark.parametrize("backbone", ["test_vit", "test_efficientnet", "test_convnext"])
def test_timm_backbone_loads_from_file_and_is_explained(backbone, tmp_path):
    state_dict = timm.create_model(backbone).state_dict()
    weights_path = str(tmp_path / "weights.pt")
    torch.save(state_dict, weights_path)
    model = PulseHeart(backbone=backbone, size=64, frames=2, weights=weights_path).eval()
    model.initialize_weights()
    name, parameter = list(model.backbone.network.named_parameters())[-1]
    assert torch.equal(parameter, state_dict[name])

    batch = {
        "frames": torch.randint(255, (1, 1, 2, 64, 64)).byte(),
        "index": torch.tensor([[[0, 7]]]),
        "valid": torch.ones(1, 1, 2, dtype=torch.bool),
    }
    with torch.no_grad():
        (picture,) = model.explain(batch)
    assert ("Grad-CAM" in picture.caption) == (backbone != "test_vit")


def test_frozen_features_are_cached_until_their_inputs_change(
    copy_phantoms, tiny_model_args, tmp_path, monkeypatch
):
    root = copy_phantoms("echonet-dynamic")
    decoded_paths = []
    decode_counts_at_epoch_start = []
    iter_frames = media.iter_frames

    def record_decode(path, *args):
        decoded_paths.append(path)
        return iter_frames(path, *args)

    def record_epoch_start(_):
        decode_counts_at_epoch_start.append(len(decoded_paths))

    monkeypatch.setattr(media, "iter_frames", record_decode)
    monkeypatch.setattr(EchoModule, "on_train_epoch_start", record_epoch_start)
    flags = ["--config", "pulseheart/demo", *tiny_model_args["pulseheart"]]
    flags += ["--data.root", root, "--out", tmp_path]
    flags += ["--model.frozen", "true", "--data.augment.flip", 0, "--data.cache_gb", 0]
    flags += ["--data.disk_cache_gb", 0]

    def fit_model(*extra_flags):
        """Return the number of videos that a fit decodes, and its final head weights."""
        decoded_paths.clear()
        decode_counts_at_epoch_start.clear()
        run_directory = workflows.fit(*flags, *extra_flags)
        content = checkpoint.read_checkpoint(run_directory / "checkpoints" / "last.ckpt")
        return len(decoded_paths), content["state_dict"]["head.weight"]

    # There are 8 training and 2 validation videos. Every fit decodes the former once, to compute
    # the image statistics.
    statistics_count = 8
    cold_count, cold_weights = fit_model()
    assert cold_count == statistics_count + 10
    assert decode_counts_at_epoch_start == [cold_count] * 2

    warm_count, warm_weights = fit_model()
    assert warm_count == statistics_count
    torch.testing.assert_close(cold_weights, warm_weights, rtol=0, atol=0)

    uncached_count, uncached_weights = fit_model("--model.cache", "false")
    assert uncached_count == statistics_count + 2 * 8 + 2
    torch.testing.assert_close(cold_weights, uncached_weights, rtol=0, atol=1e-4)

    os.utime(min((root / "Videos").iterdir()))
    assert fit_model()[0] == statistics_count + 1
    assert fit_model("--seed_everything", 1)[0] == statistics_count + 10
    assert fit_model("--model.frames", 3)[0] == statistics_count + 10
    assert fit_model("--data.augment.flip", 0.5)[0] == uncached_count


def test_feature_cache_is_discarded_only_when_backbone_weights_change():
    model = PulseHeart(**TINY_TIMM_ARGS)
    model.feature_cache = model._create_feature_cache()
    model.load_state_dict(model.state_dict())
    assert model.feature_cache is not None
    model.load_state_dict(PulseHeart(**TINY_TIMM_ARGS).state_dict())
    assert model.feature_cache is None


def test_predict_setup_selects_balanced_subset_from_datamodule():
    data = EchoDataModule.__new__(EchoDataModule)
    data.studies = {"test": [Study(str(ef), str(ef), "test", (), ef) for ef in (30, 60, 65)]}
    model = PulseHeart(**TINY_TIMM_ARGS)
    model.trainer = Trainer(accelerator="cpu", logger=False, callbacks=model.configure_callbacks())
    model.trainer.datamodule = data
    model.setup("predict")
    assert len(model.balanced_study_ids) == 2
    assert "30" in model.balanced_study_ids


@pytest.fixture
def train_on_edge_cases(copy_phantoms, tiny_model_args, tmp_path):
    """A function that trains a paper's demo on a dataset of edge cases, returning its directory.

    The dataset has EFs on the class boundaries, videos of 2, 28 and 1,000 frames without
    tracings, and five training studies, so that the last batch has one sample.
    """
    root = copy_phantoms("echonet-dynamic")
    files = pd.read_csv(root / "FileList.csv")
    files["Split"] = ["TRAIN"] * 5 + ["VAL"] * 3 + ["TEST"] * 4
    files["EF"] = [40, 50, 100, 20, 60, 40, 50, 100, 40, 50, 100, 20]
    files.to_csv(root / "FileList.csv")

    modified_names = files.FileName[[0, 1, 2, 5, 6, 7, 8, 9, 10]]
    for name, frame_count in zip(modified_names, [2, 28, 1000] * 3, strict=True):
        path = root / "Videos" / f"{name}.avi"
        frames = media.read_frames(path, range(28))
        video.write_video(path, frames[np.arange(frame_count) % 28, ::4, ::4], fps=50)
    tracings = pd.read_csv(root / "VolumeTracings.csv")
    is_modified = tracings.FileName.str.removesuffix(".avi").isin(modified_names)
    tracings[~is_modified].to_csv(root / "VolumeTracings.csv")

    def train_demo(paper, *extra_flags):
        flags = [*tiny_model_args[paper], *extra_flags, "--data.root", root, "--out", tmp_path]
        return workflows.train(f"{paper}/demo", *flags)

    return train_demo


def test_pulseheart_trains_on_edge_cases(train_on_edge_cases):
    directory = train_on_edge_cases("pulseheart", "--model.target=three-way", "--model.frames=6")
    rows = pd.read_csv(directory / "predictions.csv")
    scores = json.loads((directory / "metrics.json").read_text())["metrics"]
    assert rows.ef_class_true.tolist() == ["mEF", "pEF", "pEF", "rEF"]
    assert rows.filter(like="_score").sum(axis=1).tolist() == pytest.approx([1] * 4, abs=1e-3)
    assert rows.balanced.sum() == 3
    is_correct = rows.ef_class == rows.ef_class_true
    assert scores["accuracy"]["value"] == is_correct.mean()
    assert scores["accuracy_balanced"]["value"] == is_correct[rows.balanced == 1].mean()


def test_echognn_trains_on_edge_cases(train_on_edge_cases):
    directory = train_on_edge_cases("echognn", "--model.clips=2")
    rows = pd.read_csv(directory / "predictions.csv")
    assert rows.ef.between(0, 100).tolist() == [True] * 4
    assert "ask an expert" in rows.reason[0]
