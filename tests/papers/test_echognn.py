"""EchoGNN's losses, pretraining, detection of ED and ES, and metrics."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from echo_lightning import workflows
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Recording
from echo_lightning.errors import UserError
from echo_lightning.media import Header
from echo_lightning.papers.echognn import EchoGNN
from echo_lightning.papers.echognn.estimator import PAPER_THRESHOLDS, LabeledVideo, select_threshold
from echo_lightning.papers.echognn.metrics import EF_AND_PHASES
from echo_lightning.papers.echognn.network import FrameGraph
from echo_lightning.papers.echognn.phases import ED, ES, VideoScores, compute_distances
from echo_lightning.papers.echognn.pretraining import compute_phase_loss

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")

SMALL_MODEL_ARGS = {
    "size": 8,
    "widths": (2,),
    "embedding_width": 4,
    "attention_width": 4,
    "graph_widths": (4,),
    "dropout": 0.0,
    "channel_dropout": 0.0,
}


def detect_phases(*runs, clip_count=2):
    """Return the ED and ES frames of a video that scores 1 in the inclusive `runs`, else 0."""
    values = np.zeros(64 * clip_count)
    for first, last in runs:
        values[first : last + 1] = 1
    frame_indices = np.arange(64 * clip_count)
    scores = VideoScores(frame_indices.reshape(clip_count, 64), values.reshape(clip_count, 64))
    return [scores.detect_phase(phase, 0.5).tolist() for phase in (ED, ES)]


def test_losses_average_clips_first_and_ef_ranges_include_lower_bound():
    torch.manual_seed(0)
    model = EchoGNN(frames=3, clips=2, class_weight=0.5, edge_sparsity=2, **SMALL_MODEL_ARGS).eval()
    frames = torch.randint(255, (4, 2, 3, 8, 8)).byte()
    valid = torch.ones(4, 2, 3, dtype=torch.bool)
    true_ef = torch.tensor([29.9, 40, 55, 100])
    actual = model.losses({"frames": frames, "valid": valid, "ef": true_ef})

    first_ef, first_logits, first_graph = model(frames[:, [0]], valid[:, [0]])
    second_ef, second_logits, second_graph = model(frames[:, [1]], valid[:, [1]])
    mean_logits = (first_logits + second_logits) / 2
    weight_sum = first_graph.edge_logits.sigmoid().sum() + second_graph.edge_logits.sigmoid().sum()
    expected = {
        "ef": ((first_ef + second_ef) / 2 - true_ef / 100).abs().mean(),
        "class": functional.cross_entropy(mean_logits, torch.tensor([0, 2, 3, 3])) / 2,
        "edges": weight_sum / (4 * 6),
    }
    torch.testing.assert_close(actual, expected)


def test_loss_terms_are_weighted_and_ef_is_predicted_in_percent():
    model = EchoGNN(frames=2, size=8, widths=(2,), node_sparsity=3, marking_weight=5)
    edge_logits = torch.zeros(2, 2).fill_diagonal_(-torch.inf)[None]
    graph = FrameGraph(edge_logits, edge_logits, torch.zeros(1, 2), edge_logits)
    model.forward = lambda *_: (torch.tensor([0.5]), torch.zeros(1, 4), graph)
    batch = {
        "frames": torch.zeros(1, 1, 2, 8, 8),
        "valid": torch.ones(1, 1, 2),
        "ef": torch.tensor([30.0]),
        "index": torch.tensor([[[0, 1]]]),
        "recordings": np.array([[Recording("A4C", (), ed=0, es=20)]]),
    }
    actual = {name: term.item() for name, term in model.losses(batch).items()}
    assert actual == pytest.approx(
        {"ef": 0.2, "class": 0.001 * math.log(4), "nodes": 3 / 2, "marking": 5 * 2 * math.log(2)}
    )
    assert model.predict(batch | {"whole": [False]})["ef"].item() == 50
    model.predict_full_video = lambda _: (0.5, None)
    assert model.predict({"whole": [True], "recordings": [[None]]})["ef"] == [50]


def test_phase_loss_supervises_only_frames_near_labels():
    recording = Recording("A4C", (), ed=12, es=40)
    batch = {"recordings": np.array([[recording]]), "index": torch.arange(30).view(1, 1, 30)}
    edge_logits = torch.ones(30, 30).fill_diagonal_(-torch.inf)[None]
    graph = FrameGraph(edge_logits, edge_logits, torch.ones(1, 30), edge_logits)
    actual = compute_phase_loss(graph, batch, "phases").item()

    positive_loss = math.log1p(math.exp(-1))
    negative_loss = math.log1p(math.exp(1))
    # Frames 2 to 22 are supervised, and 10 to 14 are positive; so is each edge incident to one.
    node_loss = (5 * positive_loss + 16 * negative_loss) / 21
    supervised_count = 30 * 29 - 9 * 8
    positive_count = 30 * 29 - 25 * 24
    negative_count = supervised_count - positive_count
    edge_loss = (positive_count * positive_loss + negative_count * negative_loss) / supervised_count
    assert actual == pytest.approx(node_loss + edge_loss)


@given(st.integers(2, 300), st.integers(1, 3), st.integers(0, 1000))
def test_pretraining_clip_contains_ed_or_es(frame_count, stride, seed):
    rng = np.random.default_rng(seed)
    ed, es = rng.choice(frame_count, 2, replace=False)
    recording = Recording("A4C", (), ed=ed, es=es, header=Header(frame_count, 1, 1))
    sampler = Inputs(("A4C",), 8, 16, stride, clip_contains_phase=True).frame_sampler
    for _ in range(10):
        clip = sampler.select_frames(recording, sampler.sample_training_start(recording, rng))
        assert sampler.locate_frame(clip, ed) >= 0 or sampler.locate_frame(clip, es) >= 0


def test_phase_detection_spans_clips_and_ignores_video_boundaries():
    assert detect_phases((0, 5), (20, 33), (60, 75), (120, 127)) == [[20, 60, 120], [5, 33, 75]]


@pytest.mark.parametrize(
    ("run_length", "is_rejected"), [(4, True), (5, False), (54, False), (55, True)]
)
def test_clip_with_too_few_or_too_many_positive_frames_is_rejected(run_length, is_rejected):
    run = (3, 2 + run_length)
    expected = [[], []] if is_rejected else [[3], [2 + run_length]]
    assert detect_phases(run, clip_count=1) == expected
    assert detect_phases(run, (70, 80))[ED] == ([70] if is_rejected else [3, 70])


def test_random_distance_uses_same_detection_count():
    assert compute_distances(np.array([3]), 5, 11) == pytest.approx((2, 30 / 11))
    assert compute_distances(np.arange(0, 40, 2), 21, 40) == (1, 0.5)


def test_selected_threshold_detects_labeled_frame():
    scores = VideoScores(np.arange(64)[None], -abs(np.arange(64.0) - 30)[None])
    for phase, label in ((ED, 20), (ES, 36)):
        threshold = select_threshold([LabeledVideo(scores, label, 64)], phase)
        assert scores.detect_phase(phase, threshold).tolist() == [label]


def test_extra_state_round_trips_and_training_resets_only_thresholds():
    model = EchoGNN(**SMALL_MODEL_ARGS)
    state = {"thresholds": [0.3, 0.2], "taught": True}
    model.load_state_dict(model.state_dict() | {"_extra_state": state})
    assert model.state_dict()["_extra_state"] == state
    assert model.estimator.thresholds == [0.3, 0.2]
    model.on_train_start()
    assert model.state_dict()["_extra_state"] == {"thresholds": None, "taught": True}
    assert model.estimator.thresholds == PAPER_THRESHOLDS


def test_detected_frames_do_not_depend_on_labels(copy_phantoms, tiny_model_args, tmp_path):
    root = copy_phantoms("echonet-dynamic")
    args = [*tiny_model_args["echognn"], "--data.root", root, "--out", tmp_path]
    args += ["--data.folds", 3, "--data.fold", 0]
    args += ["--model.pretrain_epochs", 2, "--model.marking_weight", 0]
    run_directory = workflows.train("echognn/demo", *args)
    assert (run_directory / "checkpoints" / "pretrained.ckpt").exists()

    (root / "VolumeTracings.csv").unlink()
    config_path = run_directory / "config.yaml"
    checkpoint_path = run_directory / "checkpoints" / "best.ckpt"
    test_directory = workflows.test("--config", config_path, "--ckpt_path", checkpoint_path)
    labeled_rows = pd.read_csv(run_directory / "predictions.csv")
    unlabeled_rows = pd.read_csv(test_directory / "predictions.csv")
    assert labeled_rows.ed_distance.notna().any()
    assert "ed_distance" not in unlabeled_rows
    columns = ["ef", "ed_frames", "es_frames"]
    assert labeled_rows[columns].equals(unlabeled_rows[columns])
    protocol = json.loads((run_directory / "metrics.json").read_text())["protocol"]
    assert "set on validation" in protocol
    assert "was taught" in protocol

    refit_args = ["--init-from", checkpoint_path, "--trainer.max_epochs", 0]
    refit_directory = workflows.train(config_path, *refit_args, "--model.frame_scores", "nodes")
    assert pd.read_csv(refit_directory / "predictions.csv").ef.equals(unlabeled_rows.ef)
    with pytest.raises(UserError, match="pretrain_epochs needs"):
        workflows.train(config_path)


def test_leakage_check_rejects_checkpoint_pretrained_on_another_fold(
    copy_phantoms, tiny_model_args, tmp_path
):
    root = copy_phantoms("echonet-dynamic")
    (root / "phantoms.json").unlink()  # the leakage check skips phantoms
    args = ["--config", "echognn/demo", *tiny_model_args["echognn"]]
    args += ["--data.root", root, "--out", tmp_path, "--data.folds", 3]
    args += ["--model.pretrain_epochs", 1, "--trainer.max_epochs", 1]
    checkpoint_path = workflows.fit(*args, "--data.fold", 0) / "checkpoints" / "pretrained.ckpt"
    with pytest.raises(UserError, match="already seen"):
        workflows.fit(*args, "--data.fold", 1, "--init-from", checkpoint_path)


def test_f1_treats_reduced_ef_as_positive():
    table = pd.DataFrame({"ef": [30, 30, 30, 60], "ef_true": [35, 40, 60, 60], "ef_baseline": 50})
    actual = {
        metric.name: metric.evaluate_rows(rows)
        for metric, rows in EF_AND_PHASES.iter_computable_metrics(table)
    }
    assert actual["f1"] == 0.5
