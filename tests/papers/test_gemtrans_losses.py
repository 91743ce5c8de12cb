"""GEMTrans's loss terms and metrics, against analytically computed values."""

import math

import pandas as pd
import pytest
import torch

from echo_lightning.data.study import Study
from echo_lightning.evaluation.classification import Classes
from echo_lightning.nn import auxiliary_losses
from echo_lightning.papers.gemtrans import GEMTrans, losses, metrics


@pytest.fixture
def loss_inputs():
    """The spatial loss's arguments: one view, 2 × 2 patches, two frames and one of padding."""
    attention = torch.tensor([[[0.1, 0.2], [0.3, 0.1]], [[0.0, 0.5], [0.1, 0.2]], [[9, 9], [9, 9]]])
    masks = torch.zeros(2, 8, 8, dtype=torch.uint8)
    masks[0, 3, 3] = 1  # an ED cavity pixel in the top left patch
    masks[1, 0, 7] = 1  # an ES cavity pixel in the top right patch
    masks[0, 7, 7] = 2  # a wall pixel, which is not cavity
    tensors = attention, masks, torch.tensor([True, True]), torch.tensor([True, True, False])
    return [tensor[None, None] for tensor in tensors]


EXPECTED_SPATIAL_LOSS = ((0.3**2 + 0.1**2) + (0.1**2 + 0.2**2)) / 2


def test_spatial_loss_sums_outside_patches_and_averages_valid_frames(loss_inputs):
    assert losses.compute_spatial_loss(*loss_inputs) == pytest.approx(EXPECTED_SPATIAL_LOSS)


def test_spatial_loss_sums_views_and_averages_studies(loss_inputs):
    two_views = [torch.cat([tensor, tensor], 1) for tensor in loss_inputs]
    two_studies = [torch.cat([tensor, tensor], 0) for tensor in loss_inputs]
    assert losses.compute_spatial_loss(*two_views) == pytest.approx(2 * EXPECTED_SPATIAL_LOSS)
    assert losses.compute_spatial_loss(*two_studies) == pytest.approx(EXPECTED_SPATIAL_LOSS)


def test_spatial_loss_skips_studies_without_both_masks(loss_inputs):
    attention, masks, has_mask, valid = (torch.cat([tensor, tensor]) for tensor in loss_inputs)
    has_mask[1, 0, 0] = False
    actual = losses.compute_spatial_loss(attention, masks, has_mask, valid)
    assert actual == pytest.approx(EXPECTED_SPATIAL_LOSS)
    assert losses.compute_spatial_loss(attention, masks, has_mask & False, valid) == 0


def test_temporal_loss_averages_ed_and_es_separately():
    attention = torch.tensor([[[0.5, 0.1, 0.2]], [[0.1, 0.3, 0.4]]])
    phases = torch.tensor([[[0, 2]], [[1, -1]]])
    expected = (0.5**2 + 0.7**2) / 2 / 2 + 0.8**2 / 2
    assert losses.compute_temporal_loss(attention, phases) == pytest.approx(expected)
    assert losses.compute_temporal_loss(attention, torch.full_like(phases, -1)) == 0


def test_mask_loss_aligns_each_cell_with_its_pixels():
    masks = torch.zeros(1, 16, 16, dtype=torch.uint8)
    masks[0, 2:4, 12:14] = 1  # the top right patch's cell in row 1, column 2
    logits = torch.full((1, 4, 16), -40.0)
    logits[0, 1, 1 * 4 + 2] = math.log(3)
    has_mask = torch.tensor([True])
    actual = auxiliary_losses.compute_mask_loss(logits, masks, has_mask)
    assert actual == pytest.approx(-math.log(3 / 4) / 64)
    assert auxiliary_losses.compute_mask_loss(logits, masks, ~has_mask) == 0


def test_select_frames_indexes_each_clip_and_maps_absent_phases_to_its_first_frame():
    values = torch.tensor([[[10, 11, 12], [20, 21, 22]]])
    phases = torch.tensor([[[1, -1], [2, 0]]])
    assert auxiliary_losses.select_frames(values, phases).tolist() == [[[11, 10], [22, 20]]]


def test_area_loss_is_the_error_in_log_area():
    masks = torch.zeros(2, 10, 10, dtype=torch.uint8)
    masks[0, 0, :8] = masks[1, :2, :8] = 1  # the typical area fraction, and twice that
    log_areas = torch.tensor([0.5, 0.0])
    for has_mask, expected in (([1, 1], (0.5 + math.log(2)) / 2), ([1, 0], 0.5), ([0, 0], 0)):
        actual = auxiliary_losses.compute_area_loss(log_areas, masks, torch.tensor(has_mask).bool())
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize(("ef_loss", "ef_term"), [("mse", (0.1**2 + 0.5**2) / 2), ("mae", 0.3)])
def test_model_applies_weight_of_each_loss_term(loss_inputs, ef_loss, ef_term):
    weights = {"spatial_weight": 0.5, "temporal_weight": 0.25, "class_weight": 2.0}
    model_args = {"backbone": "test_vit", "size": 8, "patch_size": 4, "frames": 3, "dropout": 0.0}
    model = GEMTrans(ef_loss=ef_loss, **weights, **model_args)
    for name, parameter in model.named_parameters():
        if "qkv" in name or "head" in name:  # uniform attention; EF 50%
            parameter.data.zero_()
    model.class_head[-1].bias.data = torch.tensor([1.0, 1, 2, 4]).log()
    _, masks, has_mask, valid = (torch.cat([tensor, tensor]) for tensor in loss_inputs)
    batch = {"masks": masks, "traced": has_mask, "valid": valid, "ef": torch.tensor([40.0, 100.0])}
    batch |= {"frames": torch.ones(2, 1, 3, 8, 8), "phases": torch.tensor([[[0, 1]]] * 2)}
    assert {name: term.item() for name, term in model.losses(batch).items()} == pytest.approx(
        {
            "ef": ef_term,
            "spatial": 0.5 * 2 * (1 / 5) ** 2,  # two outside patches, of five tokens
            "temporal": 0.25 * (1 - 1 / 3) ** 2,  # two valid frames and the class token
            "class": 2 * -(math.log(2 / 8) + math.log(4 / 8)) / 2,  # 40 is in the third range
        }
    )


def test_classifier_uses_cross_entropy_and_ef_is_predicted_in_percent():
    model_args = {"backbone": "test_vit", "pretrained": False, "size": 8, "patch_size": 4}
    model = GEMTrans(target="category", classes=("none", "mild", "severe"), **model_args)
    model.forward = lambda *_: (torch.tensor([[1.0, 2, 5]]).log(), None)
    study = Study("", "", None, (), category="Mild")
    batch = {"frames": None, "valid": torch.ones(1), "study": [study]}
    actual = {name: term.item() for name, term in model.losses(batch).items()}
    assert actual == pytest.approx({"class": math.log(4)})
    model = GEMTrans(**model_args)
    model.forward = lambda *_: (torch.tensor([0.5]), None)
    assert model.predict(batch)["ef"].item() == 50


def test_classification_derives_scores_from_mean_logits():
    task = metrics.create_classification_task(Classes("category", ("none", "severe")))
    videos = pd.DataFrame(
        {"id": "a", "patient": "a", "video": [0, 1], "logit_category_score": [9.0, -9]}
    )
    assert task.aggregate_studies(videos)["category_score"].tolist() == [0.5]
