"""EchoGLAD's graph, network, losses and predictions."""

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional
from torch_geometric.nn import GCNConv

from echo_lightning import workflows
from echo_lightning.cardiac import calipers
from echo_lightning.data.batch import collate_samples
from echo_lightning.papers.echoglad import EchoGLAD, heatmaps
from echo_lightning.papers.echoglad.graph import GraphConvolution, GridHierarchy
from echo_lightning.papers.echoglad.network import LandmarkHeads

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")

NAN = torch.nan
# For two 8 × 8 images. The first has an absent and an unknown landmark; the second has two outside.
POINTS = torch.tensor(
    [[[2.2, 7.0], [5.6, 0.0], [NAN, NAN], [NAN, NAN]], [[-0.6, 3], [3, 7.6], [0, 0], [7.4, 1]]]
)
IS_ABSENT = torch.tensor([[False, False, True, False], [False] * 4])


def count_parameters(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def create_batch(batch_size, image_size):
    return {
        "frames": torch.randint(255, (batch_size, 1, 1, image_size, image_size)).byte(),
        "landmarks": POINTS[:batch_size, None],
        "absent": IS_ABSENT[:batch_size, None],
    }


def test_default_network_matches_paper_parameter_and_graph_counts():
    network = EchoGLAD().network
    assert count_parameters(network.features.stem) == 56
    assert count_parameters(network.features.down) == 4_724_400
    assert count_parameters(network.features.up, network.features.join) == 3_148_584
    assert count_parameters(network.projections) == 131_584
    assert count_parameters(network.layers) == 50_304
    assert count_parameters(network.heads) == 19_076
    assert count_parameters(network) == 8_074_004
    assert sum(network.hierarchy.node_counts) == 72_020
    assert network.hierarchy.create_edge_index().shape[1] == 2 * 215_100


@pytest.mark.parametrize(
    ("parent_assignment", "parent_row", "parent_column"),
    [("aligned", 127, 2), ("release", 8 + 111, 8 + 2)],
)
def test_pixel_is_connected_to_neighbors_and_parent(parent_assignment, parent_row, parent_column):
    sources, targets = GridHierarchy((128, 224), parent_assignment).create_edge_index()
    pixel = 128**2 + 223 * 224 + 5
    expected = {pixel - 1, pixel + 1, pixel - 224, parent_row * 128 + parent_column}
    assert set(targets[sources == pixel].tolist()) == expected


def test_graph_convolution_matches_gcnconv_outputs_and_gradients():
    torch.manual_seed(0)
    hierarchy = GridHierarchy((2, 4, 8, 16, 32, 64, 128, 224))
    layer = GraphConvolution(hierarchy, 6).double()
    reference = GCNConv(6, 6).double()
    torch.nn.init.normal_(layer.bias)
    reference.lin.weight = layer.weight
    reference.bias = layer.bias
    x, output_gradient = torch.randn(2, 72_020, 2, 6, dtype=torch.float64)
    with torch.inference_mode():  # the cached adjacency matrix must remain usable by autograd
        layer(x)
    x.requires_grad_()

    actual = layer(x)
    expected = reference(x.transpose(0, 1), hierarchy.create_edge_index()).transpose(0, 1)
    torch.testing.assert_close(actual, expected)
    inputs = (x, layer.weight, layer.bias)
    torch.testing.assert_close(
        torch.autograd.grad(actual, inputs, output_gradient),
        torch.autograd.grad(expected, inputs, output_gradient),
    )


def test_landmark_heads_have_independent_parameters():
    heads = LandmarkHeads(16, 0)
    heads(torch.randn(30, 2, 16))[..., 2].square().sum().backward()
    for layer in (heads.layers[0], heads.layers[1], heads.layers[5]):
        assert layer.weight.grad.view(4, -1).any(1).tolist() == [False, False, True, False]


def test_paper_losses_match_reference_and_ignore_unknown_or_outside_landmarks():
    torch.manual_seed(0)
    grid_logits = [torch.randn(2, 4, size, size) for size in (2, 4, 8)]
    positive_weight = torch.tensor((4 + 16 + 64) / 3)
    cross_entropies = []
    squared_error = 0
    for grid in grid_logits:
        size = grid.shape[2]
        coordinates = torch.arange(size)
        for image, landmark in ((0, 0), (0, 1), (0, 2), (1, 2), (1, 3)):
            logits = grid[image, landmark]
            target = torch.zeros(size, size)
            if not IS_ABSENT[image, landmark]:
                x, y = ((POINTS[image, landmark] + 0.5) * size / 8).int()
                target[y, x] = 1
                heatmap = logits.exp() / logits.exp().sum()
                x_error = ((heatmap * coordinates).sum() - x) / size
                y_error = ((heatmap.T * coordinates).sum() - y) / size
                squared_error += x_error**2 + y_error**2
            cross_entropy = functional.binary_cross_entropy_with_logits(
                logits, target, pos_weight=positive_weight, reduction="none"
            )
            cross_entropies.append(cross_entropy.flatten())
    actual = heatmaps.compute_paper_losses(grid_logits, POINTS, IS_ABSENT)
    torch.testing.assert_close(actual, (torch.cat(cross_entropies).mean(), squared_error / 2))


def test_supervise_pixels_excludes_coarse_grids():
    model = EchoGLAD(size=8, node_width=8, supervise="pixels", coordinate_weight=1).eval()
    batch = create_batch(batch_size=2, image_size=8)
    actual = tuple(model.losses(batch).values())
    pixel_logits = model(batch["frames"][:, 0, 0])[-1]
    expected = heatmaps.compute_paper_losses([pixel_logits], POINTS, IS_ABSENT)
    torch.testing.assert_close(actual, expected)


def test_coordinate_weight_scales_distance_relative_to_image_size():
    model = EchoGLAD(size=8, node_width=8, loss="softmax", coordinate_weight=3)
    model.forward = lambda _: [torch.zeros(1, 4, 8, 8)]
    assert heatmaps.compute_soft_argmax(model(None)[0]).unique().item() == 3.5
    batch = {
        "frames": torch.zeros(1, 1, 1),
        "absent": torch.zeros(1, 1, 4, dtype=torch.bool),
        "landmarks": torch.tensor([3.5, 5.5]).expand(1, 1, 4, 2),
    }
    actual = {name: term.item() for name, term in model.losses(batch).items()}
    assert actual == pytest.approx({"heatmaps": math.log(64), "coordinates": 3 * 2 / 8})


@pytest.mark.parametrize(
    "compute_losses", [heatmaps.compute_paper_losses, heatmaps.compute_softmax_losses]
)
def test_missing_landmarks_give_zero_loss_and_finite_gradients(compute_losses):
    logits = torch.randn(2, 4, 8, 8, requires_grad=True)
    is_absent = torch.zeros_like(IS_ABSENT)
    assert [term.item() for term in compute_losses([logits], POINTS * NAN, is_absent)] == [0, 0]
    sum(compute_losses([logits], POINTS, is_absent)).backward()
    assert logits.grad.isfinite().all()
    has_gradient = logits.grad.flatten(2).any(2).tolist()
    assert has_gradient == [[True, True, False, False], [False, False, True, True]]


def test_spread_equals_gaussian_radius_despite_background_probability():
    squared_offsets = (torch.arange(64) - 30.0).square()
    heatmap = (-(squared_offsets + squared_offsets[:, None]) / (2 * 3**2)).exp() + 1e-5
    actual = heatmaps.compute_spread(heatmap.log()[None, None]).item()
    assert actual == pytest.approx(3 * 2**0.5, rel=0.01)


def test_softmax_losses_are_minimal_at_subpixel_label():
    probabilities = torch.full((1, 4, 8, 8), 1e-12)
    probabilities[..., 5, 2:4] = torch.tensor([0.75, 0.25])
    logits = probabilities.log()
    points = heatmaps.compute_soft_argmax(logits)
    torch.testing.assert_close(points[0, 0], torch.tensor([2.25, 5]))
    cross_entropy, distance = heatmaps.compute_softmax_losses([logits], points, IS_ABSENT[1:])
    target_entropy = -0.75 * np.log(0.75) - 0.25 * np.log(0.25)
    assert cross_entropy.item() == pytest.approx(target_entropy, abs=1e-4)
    assert distance.item() == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "grid_count"),
    [
        ({"graph": "none"}, 1),
        ({"graph": "pixels"}, 1),
        ({"supervise": "pixels"}, 4),
        ({"features": "average"}, 4),
        ({"features": "plain"}, 4),
        ({"features": "plain", "graph": "none"}, 1),
        ({"features": "backbone", "encoder_depth": 2}, 4),
        ({"parents": "release", "size": 21}, 5),
        ({"levels": 2, "size": 33}, 3),
    ],
    ids=str,
)
def test_ablation_has_finite_gradients_for_all_parameters_at_batch_size_1(overrides, grid_count):
    model = EchoGLAD(**{"size": 16, "node_width": 8} | overrides)
    batch = create_batch(batch_size=1, image_size=model.inputs.size)
    sum(model.losses(batch).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert len(model(batch["frames"][:, 0, 0])) == grid_count


def test_exact_heatmaps_give_zero_error_with_cropping(prepare_datamodule, phantoms, monkeypatch):
    model = EchoGLAD(size=96, crop=170, node_width=8)
    data = prepare_datamodule("unity", phantoms["unity"], model.inputs)
    model.prepare_fit(data)
    dataset = data.create_evaluation_dataset("test")
    batch = collate_samples([dataset[0], dataset[1]])
    offsets = batch["landmarks"][:, 0, :, :, None] - torch.arange(96)
    x_squared, y_squared = offsets.square().unbind(2)
    gaussian_logits = -(x_squared[:, :, None] + y_squared[..., None]) / 4
    monkeypatch.setattr(model, "forward", lambda _: [gaussian_logits])
    rows = model.predict_dataframe(batch)
    assert rows[["landmark_error", "mpe"]].to_numpy().max() < 0.01
    assert not {"lv_mass_g", "relative_wall_thickness"} & set(rows)  # Unity has no phase labels

    first, second = batch["recordings"][:, 0]
    batch["recordings"][:, 0] = [replace(first, ed=0), replace(second, es=0)]
    rows = model.predict_dataframe(batch)
    expected_mass = calipers.compute_lv_mass(*rows.loc[0, ["ivs_true", "lvid_true", "lvpw_true"]])
    assert rows.lv_mass_g[0] == pytest.approx(expected_mass, rel=1e-3)
    assert rows.loc[1, ["lv_mass_g", "relative_wall_thickness"]].isna().all()

    training_lengths = [
        calipers.compute_lengths(recording.calipers[0], recording.header.spacing)
        for study in data.studies["train"]
        for recording in study.recordings
    ]
    baseline = rows.loc[0, ["ivs_baseline", "lvid_baseline", "lvpw_baseline"]].tolist()
    assert baseline == pytest.approx(np.nanmean(training_lengths, 0))


def test_uncalibrated_images_are_reported_in_pixels_only(copy_phantoms, tiny_model_args, tmp_path):
    root = copy_phantoms("unity")
    (root / "01_database_physical.csv").unlink()
    run_directory = workflows.train(
        "echoglad/demo", *tiny_model_args["echoglad"], "--data.root", root, "--out", tmp_path
    )
    rows = pd.read_csv(run_directory / "predictions.csv")
    metrics = json.loads((run_directory / "metrics.json").read_text())["metrics"]
    expected_mae = abs(rows.lvid_px - rows.lvid_px_true).mean()
    assert metrics["lvid_mae_px"]["value"] == pytest.approx(expected_mae, abs=1e-3)
    physical_names = {"lvid_mae", "landmark_error", "lvid_sdr_1mm", "lvid", "lv_mass_g"}
    assert not physical_names & {*metrics, *rows}
    assert "in mm" not in (run_directory / "report.html").read_text()
