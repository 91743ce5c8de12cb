import copy
import math
import weakref

import pytest
import timm
import torch

from echo_lightning.data.display import mask_batch_for_display
from echo_lightning.errors import UserError
from echo_lightning.nn import ema_teacher, segmentation_losses
from echo_lightning.nn.unet import UNet
from echo_lightning.papers.graphecv import GraphECV
from echo_lightning.papers.mi import WallMotion

TARGETS = torch.tensor([1.0, 0, 0, 0]).view(1, 1, 2, 2)
LOGITS = torch.tensor([0.8, 0.5, 0.1, 0.1]).logit().view(1, 1, 2, 2)


def test_balanced_cross_entropy_weights_classes_equally():
    expected = -(2 * math.log(0.8) + 4 / 6 * (math.log(0.5) + 2 * math.log(0.9))) / 4
    assert segmentation_losses.compute_balanced_cross_entropy(LOGITS, TARGETS) == pytest.approx(
        expected
    )
    assert segmentation_losses.compute_balanced_cross_entropy(LOGITS, 0 * TARGETS).isfinite()


def test_dice_cross_entropy_matches_formula():
    entropy = -(math.log(0.8) + math.log(0.5) + 2 * math.log(0.9)) / 4
    expected = 1 - (2 * 0.8 + 1) / (1.5 + 1 + 1) + 3 * entropy
    assert segmentation_losses.compute_dice_cross_entropy(LOGITS, TARGETS) == pytest.approx(
        expected
    )
    assert segmentation_losses.compute_dice_cross_entropy(LOGITS[:0], TARGETS[:0]) == 0


@pytest.mark.parametrize("size", [32, 44])
def test_unet_preserves_image_size(size):
    assert UNet("resnet10t", 4, (8, 8), 3)(torch.rand(2, 1, size, size)).shape == (2, 3, size, size)


def test_encoder_loads_full_network_weights_strictly(tmp_path):
    weights = timm.create_model("resnet10t").state_dict()
    encoder = UNet("resnet10t", 3, (8,), 1).encoder
    torch.save(weights, tmp_path / "w.pt")
    encoder.load_pretrained(str(tmp_path / "w.pt"))
    assert torch.equal(encoder.network.layer2[0].conv1.weight, weights["layer2.0.conv1.weight"])
    del weights["layer1.0.conv1.weight"]
    torch.save(weights, tmp_path / "w.pt")
    with pytest.raises(UserError, match="does not fit"):
        encoder.load_pretrained(str(tmp_path / "w.pt"))


def test_augmentations_transform_frames_and_targets_together():
    torch.manual_seed(0)
    targets = torch.zeros(16, 1, 64, 64)
    for index, target in enumerate(targets):
        target[:, 8 + index : 40, 20 : 30 + index] = 1
    frames, augmented_targets = ema_teacher.apply_strong_augmentation(0.5 * targets, targets)
    assert not frames[augmented_targets == 0].any()
    assert (frames[augmented_targets == 1] > 0).float().mean() > 0.7  # the rest is in shadow
    assert 0 < (augmented_targets - targets).abs().mean() < 0.1

    frames, mixed = ema_teacher.apply_cutmix(0.5 * targets, targets, labeled_count=2)
    assert torch.equal(frames, 0.5 * mixed)
    assert torch.equal(mixed[:2], targets[:2])
    assert not torch.equal(mixed[2:], targets[2:])


def test_teacher_is_moving_average_of_student():
    student = torch.nn.Conv2d(1, 1, 1, bias=False)
    student.weight.data.fill_(1)
    teacher, frame = ema_teacher.EMATeacher(student), torch.ones(1, 1, 1, 1)
    assert teacher.update_and_predict(frame) == 1
    student.weight.data.fill_(-1)
    assert (
        sum(teacher.update_and_predict(frame).item() for _ in range(100)) == 68
    )  # 0.99⁶⁹ is just under ½


def test_tta_inverts_transforms_before_averaging():
    y, x = torch.meshgrid(torch.arange(64.0), torch.arange(64.0), indexing="ij")
    frames = (255 * torch.exp(-((x - 22) ** 2 + (y - 40) ** 2) / 100)).to(torch.uint8)[None]
    model = WallMotion(size=32, widths=(4, 4))
    model.network = torch.nn.Identity()
    averaged = model.segment_frames(frames, use_tta=True)[:, 0]
    assert 0 < abs(averaged - frames.numpy() / 255).max() < 0.02


def test_loss_ignores_unannotated_classes_and_halves_auxiliary_classes():
    targets = segmentation_losses.encode_one_hot(torch.tensor([[[2, 0], [1, 0]]]), (2, 1, 3))
    logits = segmentation_losses.ignore_unannotated_classes(torch.zeros(1, 3, 2, 2), targets)
    assert segmentation_losses.compute_cross_entropy(logits, targets).item() == pytest.approx(
        1.5 * math.log(2)
    )


@pytest.mark.parametrize("model_class", [GraphECV, WallMotion])
def test_hooks_share_inferences_until_batch_is_freed(model_class, phantoms, prepare_datamodule):
    settings = {"segmenter": "unet"} if model_class is GraphECV else {}
    model = model_class(size=32, backbone="test_resnet", pretrained=False, **settings).eval()
    data = prepare_datamodule("camus", phantoms["camus"], model.inputs)
    model.prepare_fit(data)
    model.has_segmenter = True
    (batch,) = data.create_evaluation_dataloader(data.studies["test"][:1])
    expected_keys = set(batch)
    predictions = model.predict_dataframe(batch)
    inference = weakref.ref(model.get_inferences(batch)[0])
    expected_warnings = list(model.check_measurements(batch, predictions))
    assert model.get_inferences(mask_batch_for_display(batch))[0] is inference()
    assert set(batch) == expected_keys

    model_copy = copy.deepcopy(model)  # has an empty cache
    assert list(model_copy.check_measurements(batch, predictions)) == expected_warnings
    del batch
    assert inference() is None
