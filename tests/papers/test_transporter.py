"""The Transporter's networks, losses, frame pairs and training."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from echo_lightning import workflows
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording
from echo_lightning.errors import UserError
from echo_lightning.media import Header, still, video
from echo_lightning.papers.transporter import Transporter
from echo_lightning.papers.transporter.network import (
    EncoderOutput,
    TransporterNetwork,
    compute_soft_argmax,
    transport_features,
)
from echo_lightning.phantom.surface import B_LINE, BONE, PLEURA, LungScan, WristScan

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")


def count_parameters(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def test_parameter_counts_match_reference_implementation():
    network = TransporterNetwork((32, 64, 128), 10, "sigma", use_cbam=False)
    assert count_parameters(network.features) == 302_720
    assert count_parameters(network.keynet, network.key_head) == 304_010
    assert count_parameters(network.refine) == 302_366


def test_transport_matches_per_keypoint_feature_update():
    source = EncoderOutput(torch.randn(2, 6, 5, 5), None, torch.rand(2, 10, 5, 5))
    target = EncoderOutput(torch.randn(2, 6, 5, 5), None, torch.rand(2, 10, 5, 5))
    expected = source.features
    for index in range(10):
        source_heatmap = source.heatmaps[:, index, None]
        target_heatmap = target.heatmaps[:, index, None]
        expected = (1 - source_heatmap) * (1 - target_heatmap) * expected
        expected = expected + target_heatmap * target.features
    torch.testing.assert_close(transport_features(source, target), expected)


def test_soft_argmax_returns_x_then_y():
    logits = torch.zeros(1, 1, 5, 5)
    logits[0, 0, 1, 4] = 50
    assert compute_soft_argmax(logits)[0, 0].tolist() == pytest.approx([1, -0.5])


def test_heatmap_exponent_has_no_factor_of_two():
    network = TransporterNetwork((4, 4, 4), 3, "sigma", use_cbam=True)
    output = network.encode_maps(torch.rand(2, 10, 64, 64))
    coordinates = torch.linspace(-1, 1, 16)
    y, x = torch.meshgrid(coordinates, coordinates, indexing="ij")
    squared_distances = (torch.stack([x, y], 2) - output.points[:, :, None, None]).square().sum(4)
    torch.testing.assert_close(output.heatmaps, (-squared_distances / 0.1**2).exp())


@pytest.mark.parametrize("attention", ["sigma", "strength", "none"])
def test_gradient_flows_to_selected_attention_and_not_to_source(attention):
    network = TransporterNetwork((4, 4, 4), 3, attention, use_cbam=False)
    source = torch.rand(2, 10, 32, 32, requires_grad=True)
    network(source, torch.rand(2, 10, 32, 32)).sum().backward()
    assert (network.log_sigma.grad is not None) == (attention == "sigma")
    assert (network.strength.grad is not None) == (attention == "strength")
    assert source.grad is None


def test_reconstruction_loss_compares_with_target_maps():
    model = Transporter(size=32, widths=(4, 4, 4), perceptual_weight=1, pretrained=False).eval()
    frames = torch.randint(256, (2, 1, 2, 32, 32), dtype=torch.uint8)
    terms = model.losses({"frames": frames, "valid": torch.ones(2, 1, 2, dtype=torch.bool)})
    source = model.physics(frames[:, 0, 0] / 255)
    target = model.physics(frames[:, 0, 1] / 255)
    expected = (model.network(source, target) - target).square().mean()
    assert terms["maps"].item() == pytest.approx(expected.item(), rel=1e-2)
    assert terms["perceptual"] > 0
    assert not model.train().perceiver.training


def test_perceptual_loss_sums_backbone_scales():
    model = Transporter(size=32, widths=(4, 4, 4), perceptual_weight=2, backbone="test_resnet")
    model.network.forward = lambda source, target: target + 1
    model.perceiver.forward = lambda maps: [maps, 2 * maps, 3 * maps]
    batch = {"frames": torch.ones(1, 1, 2, 32, 32).byte(), "valid": torch.ones(1, 1, 2).bool()}
    actual = {name: term.item() for name, term in model.losses(batch).items()}
    assert actual == pytest.approx({"maps": 1, "perceptual": 2 * (1 + 4 + 9)})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": 30}, "multiple of 4 .*got 30"),
        ({"frames": 1}, "at least 2.*got 1"),
        ({"views": ("LUNG", "WRIST")}, r"one view.*got \[LUNG,WRIST\]"),
    ],
)
def test_invalid_hyperparameter_error_names_value(arguments, message):
    with pytest.raises(UserError, match=message):
        Transporter(**arguments)


@pytest.mark.parametrize(
    ("frame_count", "expected_indices"),
    [(1, [0]), (4, [0, 3]), (11, [0, 10]), (45, [0, 10, 20, 30, 40])],
)
def test_pairs_are_separated_by_gap_or_span_short_video(frame_count, expected_indices):
    sampler = Inputs(("LUNG",), 32, 8, 10, "pairs").frame_sampler
    recording = Recording("LUNG", (), header=Header(frame_count, 9, 9))
    start = sampler.get_evaluation_start(recording, 0)
    assert sampler.select_frames(recording, start).tolist() == expected_indices

    actual_pairs = set()
    for seed in range(30):
        start = sampler.sample_training_start(recording, np.random.default_rng(seed))
        actual_pairs.add(tuple(sampler.select_frames(recording, start, training=True)))
    pair_count = max(len(expected_indices) - 1, 1)
    expected_pairs = {tuple(expected_indices[index : index + 2]) for index in range(pair_count)}
    assert actual_pairs == expected_pairs


def test_phantom_labels_cover_bright_structures():
    rng = np.random.default_rng(0)
    for scan, label in (
        (LungScan(0, rng), PLEURA),
        (LungScan(3, rng), B_LINE),
        (WristScan(True, rng), BONE),
    ):
        frames = scan.render_frames()
        for frame_index in (0, 20):
            frame = frames[frame_index]
            assert frame[scan.render_labels(frame_index) == label].mean() > 1.8 * frame.mean()
        assert not np.array_equal(scan.render_labels(0), scan.render_labels(10))
    assert B_LINE not in LungScan(0, rng).render_labels(0)


def test_trains_without_labels_on_short_black_and_still_files(
    copy_phantoms, tiny_model_args, tmp_path
):
    root = copy_phantoms("wrist")
    frames = WristScan(False, np.random.default_rng(0)).render_frames()
    video.write_video(root / "short.avi", frames[:3], 20)
    video.write_video(root / "black.avi", np.zeros_like(frames), 20)
    (root / "still.png").write_bytes(still.encode_png(frames[0]))
    file_names = ["short.avi", "black.avi", "still.png"]
    paths = [*pd.read_csv(root / "manifest.csv").path, *file_names]
    pd.DataFrame({"path": paths}).to_csv(root / "manifest.csv")

    flags = [*tiny_model_args["transporter"], "--data.root", root, "--out", tmp_path]
    flags += ["--model.remove_static=median", "--model.noise=0.01", "--model.cbam=true"]
    run_directory = workflows.train("transporter/wrist", *flags)
    scores = json.loads((run_directory / "metrics.json").read_text())["metrics"]
    assert list(scores) == ["reconstruction_error", "reconstruction_error_copy"]

    output_directory = workflows.analyze(
        run_directory / "checkpoints" / "best.ckpt",
        *(root / name for name in file_names),
        out=tmp_path / "out",
    )
    rows = pd.read_csv(output_directory / "results.csv")
    assert (rows.status == "skipped").tolist() == [False, True, False]
    points = pd.read_csv(output_directory / "keypoints" / f"{rows.id[2]}_WRIST.csv")
    assert len(points) == 10
    assert points[["x", "y"]].stack().between(0, 159).all()
