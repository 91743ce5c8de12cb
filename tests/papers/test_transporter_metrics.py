"""The Transporter's metrics and nearest-neighbor classifier, on hand-computed examples."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from echo_lightning.data.study import Recording, Study
from echo_lightning.evaluation.classification import Classes
from echo_lightning.media import Header
from echo_lightning.papers.transporter import metrics
from echo_lightning.papers.transporter.inference import VideoInference
from echo_lightning.papers.transporter.neighbors import NeighborIndex, VideoEmbeddings
from echo_lightning.papers.transporter.network import EncoderOutput
from echo_lightning.phantom.surface import B_LINE, PLEURA

GRADES = Classes("category", ("none", "mild", "severe"))


def create_study(split, source=None):
    return Study("", "", split, (), source=source)


@pytest.fixture(scope="module")
def embeddings():
    """The (2, 6, 3) embeddings of 12 training videos, 4 validation videos and 1 query video."""
    return torch.randn(17, 2, 6, 3, generator=torch.Generator().manual_seed(0)) * 10


@pytest.fixture(scope="module")
def neighbors(embeddings):
    """An index of 16 videos with alternating classes. Two are from source b, the rest from a."""
    videos = [
        VideoEmbeddings(
            create_study(split, source="b" if index < 2 else "a"), index % 2, embeddings[index]
        )
        for index, split in enumerate(["train"] * 12 + ["val"] * 4)
    ]
    return NeighborIndex.from_videos(videos, neighbor_count=5)


@pytest.mark.parametrize(("split", "candidate_count"), [("val", 12), ("test", 16)])
def test_votes_match_scikit_learn_and_exclude_query_split(
    split, candidate_count, embeddings, neighbors
):
    training_frames = embeddings[:12, 0].flatten(0, 1)
    standardized = (embeddings[:, 0] - training_frames.mean(0)) / training_frames.std(0)
    labels = np.arange(candidate_count).repeat(6) % 2
    classifier = KNeighborsClassifier(5).fit(standardized[:candidate_count].flatten(0, 1), labels)
    expected = classifier.predict_proba(standardized[16])[:, 1]
    votes = neighbors.collect_votes(create_study(split), embeddings[16], neighbors.class_indices)
    assert votes.mean(1).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("source", "expected"), [("a", (14, True)), ("b", (2, False)), ("c", (16, False))]
)
def test_source_control_uses_same_source_or_all_videos(source, expected, neighbors):
    votes, is_mixed_source = neighbors.collect_source_votes(create_study("test", source))
    assert (len(votes), is_mixed_source) == expected


def test_split_by_frame_leaks_label_of_query_video(neighbors):
    identical_frames = torch.full((2, 10, 3), 99.0)
    study = create_study("train", source="b")
    votes = neighbors.collect_frame_split_votes(study, identical_frames, class_index=7)
    assert votes.tolist() == [[7] * 5] * 3


def test_neighbor_index_keeps_stored_checkpoint_keys(neighbors):
    state = neighbors.state_dict()
    expected_keys = "embeddings centre spread video category severity training sources places k"
    assert list(state) == expected_keys.split()
    restored = NeighborIndex.from_state_dict(state)
    assert all(getattr(restored, field) is value for field, value in vars(neighbors).items())


def test_keypoint_metrics_and_exact_random_baseline():
    frame = np.ones((100, 100), np.uint8)
    labels = np.zeros((100, 100), np.uint8)
    labels[20] = PLEURA
    labels[50:, 70] = B_LINE
    points = np.array([[5.0, 23], [40, 60], [70, 45], [0, 99]])
    grad_cam = np.zeros((100, 100))
    grad_cam[20:22] = 1
    actual = metrics.compute_frame_metrics(frame, labels, points, grad_cam, radius=3)
    expected = {
        "pleura_detection": 1,
        "keypoint_sensitivity": 0.5,
        "keypoint_precision": 0.25,
        "grad_cam_dice": 2 / 3,
        "pleura_detection_baseline": 1 - 0.93**4,
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


def test_severity_f1_is_averaged_over_grades():
    table = pd.DataFrame({"severity": [0, 0, 1, 1], "severity_true": [0, 1, 1, 1]})
    actual = {
        metric.name: metric.evaluate_rows(rows)
        for metric, rows in metrics.create_task(None).iter_computable_metrics(table)
    }
    assert actual == pytest.approx({"severity_accuracy": 0.75, "severity_f1": (2 / 3 + 4 / 5) / 2})


def test_keypoints_are_mapped_to_recording_pixels(monkeypatch):
    """The feature maps are 8 × 8 pixels, and the recording is 512 × 64."""
    maps = torch.tensor([0.1, 0.3])[:, None, None, None].expand(2, 10, 8, 8)
    output = EncoderOutput(maps, torch.tensor([[[1.0, -1]]] * 2), torch.zeros(2, 1, 8, 8))
    recording = Recording("LUNG", (), header=Header(2, 64, 512))
    inference = VideoInference(
        study=Study("a", "", None, (recording,)),
        recording=recording,
        frames=torch.zeros(2, 16, 16),
        frame_indices=[0, 1],
        network=SimpleNamespace(
            encode_maps=lambda _: output, refine=lambda x: x + 0.1, sigma=torch.ones(1)
        ),
        feature_cache=SimpleNamespace(get_maps=lambda _, store: maps, downsample_factor=2),
        background_mode="none",
    )
    assert list(inference.compute_reconstruction_errors().values()) == pytest.approx([10, 90, 40])
    (keypoint_csv,) = inference.create_keypoint_file().values()
    assert b"0,0,479.500,3.500," in keypoint_csv

    labels = np.zeros((64, 512), np.uint8)
    labels[18] = PLEURA  # 14 pixels below the keypoint
    inference.compute_keynet_grad_cam = lambda _: np.ones((2, 2))
    monkeypatch.setattr(Recording, "read_structure_labels", lambda _: {0: labels})
    assert inference.compute_structure_metrics(tolerance=6)["pleura_detection"] == 0
    assert inference.compute_structure_metrics(tolerance=8)["pleura_detection"] == 1
