"""The U-Net baseline, and the full evaluation that the ventricle models share."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from echo_lightning import workflows
from echo_lightning.cardiac.masks import ATRIUM, CAVITY, WALL
from echo_lightning.data.study import Recording
from echo_lightning.evaluation.bootstrap import compute_scores
from echo_lightning.evaluation.structures import is_anatomically_valid
from echo_lightning.media import Header
from echo_lightning.papers.unet import UNet
from echo_lightning.training.ventricle.inference import VentricleInference

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")

CLASS_INDICES = {CAVITY: 0, WALL: 1, ATRIUM: 2}
TINY_SETTINGS = {"size": 32, "pretrained": False, "encoder_depth": 3, "decoder_widths": (8,)}


class ReferenceUNet(UNet):
    """Predicts the reference masks."""

    def compute_logits(self, video, positions, is_final):
        masks = [video.recording.read_mask(video.frame_indices[index]) for index in positions]
        one_hot = np.array(masks)[:, None] == np.array(self.structures)[:, None, None]
        return np.where(one_hot, 20, -20).astype(np.float32)


def score_reference_masks(root, prepare_datamodule, study_count):
    model = ReferenceUNet(("A2C", "A4C"), ef_frames="labelled", **TINY_SETTINGS)
    datamodule = prepare_datamodule("camus", root, model.inputs)
    model.metadata.baseline = model.task.compute_baseline(datamodule.studies["train"][:10])
    loader = datamodule.create_evaluation_dataloader(datamodule.studies["val"][:study_count])
    videos, _ = model.task.aggregate_videos(pd.concat(map(model.predict_dataframe, loader)))
    return compute_scores(model.task, model.task.aggregate_studies(videos))


def assert_scores_are_perfect(scores):
    names = [
        f"{name}{phase}" for name in ("lv", "epi", "myo", "la") for phase in ("", "_ed", "_es")
    ]
    for name in names:
        assert scores[f"dice_{name}"].value == pytest.approx(1), name
        assert scores[f"dice_{name}"].baseline < 0.95, name
        for distance in ("hd", "assd"):
            assert scores[f"{distance}_{name}"].value == 0, name
            assert scores[f"{distance}_{name}"].baseline > 0.5, name
    for quantity in ("edv", "esv"):
        assert scores[f"{quantity}_mae"].value == scores[f"{quantity}_bias"].value == 0
        assert scores[f"{quantity}_mae"].baseline > 1
    assert scores["invalid_mask_fraction"].value == 0


def test_phantom_reference_masks_score_perfectly(phantoms, prepare_datamodule):
    assert_scores_are_perfect(score_reference_masks(phantoms["camus"], prepare_datamodule, 2))


def test_camus_reference_masks_score_perfectly(real_data_directory, prepare_datamodule):
    scores = score_reference_masks(real_data_directory / "camus", prepare_datamodule, 10)
    assert_scores_are_perfect(scores)
    assert scores["edv_r"].value == pytest.approx(1)
    assert scores["ef_mae"].value < 1.5


def create_inference(probabilities):
    height, width = probabilities.shape[1:]
    recording = Recording("A4C", (), header=Header(1, height, width))
    logits = torch.tensor(probabilities).logit(1e-4).float().numpy()[None]
    frames = np.zeros((1, height, width), np.uint8)
    return VentricleInference(
        recording, frames, [0], lambda *_: logits, class_indices=CLASS_INDICES
    )


def test_label_map_has_no_gaps_between_structures_and_no_islands():
    probabilities = np.zeros((3, 60, 60))
    probabilities[1, 5:40, 5:35] = 1
    probabilities[:2, 10:40, 10:30] = 0.45  # neither structure reaches 0.5 at their border
    probabilities[:2, 12:40, 12:28] = np.array([1, 0])[:, None, None]
    probabilities[2, 40:55, 10:30] = 1
    probabilities[:, 0:3, 50:53] = 1  # an island of every class
    label_map = create_inference(probabilities).predict_label_map(0)

    assert is_anatomically_valid(label_map, CLASS_INDICES)
    assert np.bincount(label_map.ravel()).tolist()[1:] == [28 * 16, 35 * 30 - 28 * 16, 15 * 20]


def test_fragmented_cavity_is_not_reduced_to_one_component():
    probabilities = np.zeros((3, 60, 60))
    probabilities[0, 5:20, 5:20] = probabilities[0, 30:44, 30:44] = 1
    assert create_inference(probabilities).predict_mask(0).sum() == 15**2 + 14**2


def test_progressive_resizing_reaches_full_size_after_three_quarters():
    model = UNet(**TINY_SETTINGS | {"size": 80, "start_size": 32})
    assert model.get_training_size() == 80
    sizes = []
    for step in range(8):
        model.trainer = SimpleNamespace(global_step=step, estimated_stepping_batches=8)
        sizes.append(model.get_training_size())
    assert sizes == [32, 32, 48, 48, 64, 64, 80, 80]


def test_run_saves_label_maps_whose_cavity_is_the_mask(get_demo_args, tmp_path):
    run_directory = workflows.train(*get_demo_args("unet"), "--model.lr=0.03", "--out", tmp_path)
    mask_paths = sorted((run_directory / "masks").iterdir())
    assert len(mask_paths) == 4 * len(pd.read_csv(run_directory / "predictions.csv"))
    for path in mask_paths:
        label_map = np.array(Image.open(run_directory / "labels" / path.name))
        assert label_map.max() <= ATRIUM
        assert np.array_equal(label_map == CAVITY, np.array(Image.open(path)) == 255)


def test_unannotated_structures_are_not_predicted(get_demo_args, phantoms, tmp_path):
    flags = ["--data=echonet-dynamic", "--data.root", phantoms["echonet-dynamic"]]
    flags += ["--model.views=[A4C]", "--out", tmp_path]
    run_directory = workflows.train(*get_demo_args("unet"), *flags)
    columns = pd.read_csv(run_directory / "predictions.csv").columns
    assert "dice_lv_ed" in columns
    assert not columns.str.contains("_myo|_epi|_la").any()
    assert not (run_directory / "labels").exists()
