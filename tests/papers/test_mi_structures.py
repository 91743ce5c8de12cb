"""The infarct model's label maps, and their evaluation by structure and phase."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from echo_lightning.cardiac.masks import ATRIUM, CAVITY, WALL
from echo_lightning.data.masks import MaskFile
from echo_lightning.data.study import Recording, Study
from echo_lightning.media import Header
from echo_lightning.papers.mi import WallMotion, metrics
from echo_lightning.papers.mi.inference import WallMotionInference
from echo_lightning.training.segmentation import RecordingFrames

SIZE = 64
LABELS = (WALL, CAVITY, ATRIUM)
SPACING = (0.5, 2.0)  # (x, y) in mm


def create_label_map(wall_top=8):
    """Draw a U-shaped wall that starts at the row `wall_top`, a cavity and an atrium."""
    label_map = np.zeros((SIZE, SIZE), np.uint8)
    label_map[wall_top:44, 10:54] = WALL
    label_map[12:44, 18:46] = CAVITY
    label_map[44:58, 18:46] = ATRIUM
    return label_map


def create_logits(label_map):
    return {label: np.where(label_map == label, 9, -9).astype(np.float32) for label in LABELS}


@pytest.fixture
def create_recording(tmp_path):
    """A factory of recordings from reference label maps by frame. ED is frame 0, ES is frame 1."""

    def create_annotated_recording(label_maps):
        masks = {}
        for frame, label_map in label_maps.items():
            path = tmp_path / f"{frame}.png"
            cv2.imwrite(path, label_map)
            masks[frame] = MaskFile(path)
        header = Header(frame_count=40, height=SIZE, width=SIZE, spacing=SPACING)
        return Recording("A4C", (tmp_path / "0.png",), header=header, masks=masks, ed=0, es=1)

    return create_annotated_recording


def create_inference(recording, frame_logits):
    """Create an inference result from a list of each frame's logits by label."""
    wall_logits = {frame: logits[WALL] for frame, logits in enumerate(frame_logits)}
    auxiliary_logits = {
        frame: {label: logits[label] for label in (CAVITY, ATRIUM)}
        for frame, logits in enumerate(frame_logits)
    }
    return WallMotionInference(recording, wall_logits, 5, (2, 2, 1, 2), False, auxiliary_logits)


def test_detail_columns_match_known_overlaps_and_distances(create_recording):
    target = create_label_map()
    recording = create_recording({0: target, 1: target})
    thick_wall = create_label_map(wall_top=5)  # 3 more rows of 44 pixels
    inference = create_inference(recording, [create_logits(target), create_logits(thick_wall)])
    actual = metrics.compute_detail_columns([inference], LABELS, {})

    for structure in ("lv", "epi", "myo", "la"):
        assert [actual[f"{kind}_{structure}_ed"] for kind in ("dice", "hd", "assd")] == [1, 0, 0]
    wall_area = 4 * 44 + 2 * 8 * 32
    assert actual["dice_myo_es"] == pytest.approx(2 * wall_area / (2 * wall_area + 3 * 44))
    assert actual["hd_epi_es"] == pytest.approx(3 * SPACING[1])
    assert actual["hd_epi"] == pytest.approx(3 * SPACING[1] / 2)
    assert actual["hd_lv_es"] == actual["invalid_mask_fraction"] == 0
    assert [actual[name] for name in ("images", "images_ed", "images_es")] == [2, 1, 1]
    assert "dice_lv" not in metrics.compute_detail_columns([inference], (WALL,), {})


def test_wall_has_priority_and_borders_have_no_gap(create_recording):
    expected = create_label_map()
    logits = create_logits(expected)
    logits[WALL][expected == WALL] = 1
    logits[CAVITY][8:44, 10:54] = 9  # covers the wall, with a higher probability
    logits[CAVITY][43, 18:46] = -0.1  # with the next line, no structure exceeds 0.5 in this row
    logits[ATRIUM][43, 18:46] = -0.5
    logits[ATRIUM][:3, :3] = 9  # a disconnected component
    inference = create_inference(create_recording({0: expected}), [logits, logits])
    assert list(inference.label_maps) == [0]
    assert np.array_equal(inference.label_maps[0], expected)

    study = Study("a", "a", "test", (inference.recording,))
    files = metrics.create_motion_columns(study, [inference], None, None, "")["files"]
    (content,) = (files[path] for path in files if path.startswith("labels/"))
    assert np.array_equal(cv2.imdecode(np.frombuffer(content, np.uint8), 0), expected)
    assert sum(path.startswith("masks/") for path in files) == 2


def test_detail_columns_skip_repeated_views_and_frames_without_wall(create_recording):
    target = create_label_map()
    recording = create_recording({0: target, 1: target * (target != WALL)})
    inference = create_inference(recording, [create_logits(target)] * 2)
    inferences = [inference, replace(inference, is_repeated=True)]
    actual = metrics.compute_detail_columns(inferences, LABELS, {})
    assert actual["images"] == 1
    assert np.isnan(actual["dice_lv_es"])


@pytest.mark.parametrize("is_full_video", [True, False])
def test_auxiliary_logits_are_kept_only_for_annotated_frames(create_recording, is_full_video):
    model = WallMotion(size=32, widths=(4, 4), neighbours=True).eval()
    model.has_segmenter = True
    recording = create_recording({0: create_label_map(), 21: create_label_map()})
    frames = torch.randint(256, (40, 32, 32), dtype=torch.uint8)
    video = RecordingFrames(recording, frames, list(range(40)), is_full_video, False)
    inference = model.infer_recording(video)

    expected = model.segment_frames(frames)
    assert np.array_equal(list(inference.logits.values()), expected[:, 0])
    assert all(logits.base is None for logits in inference.logits.values())
    assert list(inference.auxiliary_logits) == ([0, 21] if is_full_video else [])
    if is_full_video:
        assert np.array_equal(inference.auxiliary_logits[21][ATRIUM], expected[21, 2])


def test_detail_columns_follow_wall_columns_without_changing_them(phantoms, prepare_datamodule):
    model = WallMotion(size=32, widths=(4, 4), neighbours=True).eval()
    torch.nn.init.constant_(model.network.head.bias, 9)  # predicts the wall everywhere
    data = prepare_datamodule("camus", phantoms["camus"], model.inputs)
    model.prepare_fit(data)
    model.has_segmenter = True
    (batch,) = data.create_evaluation_dataloader(data.studies["test"][:1])
    actual = model.predict(batch)

    inferences = model.get_inferences(batch)
    expected = metrics.compute_segmentation_columns(inferences, model.metadata.baseline["masks"])
    assert {name: actual[name][0] for name in expected} == expected
    assert list(actual).index("images") < list(actual).index("hd_myo")
    assert actual["dice_myo"][0] > 0
    assert actual["dice_lv_ed"][0] == 0 < actual["dice_lv_ed_baseline"][0]
    assert "hd_myo" not in model.predict(batch | {"whole": torch.tensor([False])})


def test_detail_metrics_are_last_and_have_unique_names():
    task_metrics = metrics.INFARCT_TASK.metrics
    is_detail = [metric.is_detail for metric in task_metrics]
    assert is_detail == sorted(is_detail)
    assert len({metric.name for metric in task_metrics}) == len(task_metrics)
    assert not metrics.INFARCT_TASK.monitor("dice_myo").is_detail
