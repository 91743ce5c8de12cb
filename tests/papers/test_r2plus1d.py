"""The video ResNet against torchvision's, and R2Plus1D's initialization, loss and Grad-CAM."""

from urllib.error import URLError

import lightning
import numpy as np
import pytest
import torch
from torchvision import models

from echo_lightning.errors import UserError
from echo_lightning.papers.r2plus1d import R2Plus1D
from echo_lightning.papers.r2plus1d.network import STAGE_CONVOLUTIONS, VideoResNet


def create_model(**overrides):
    torch.manual_seed(0)
    return R2Plus1D(**{"size": 32, "frames": 8, "width": 4, "pretrained": False} | overrides).eval()


def create_frames(view_count):
    """Return random (2, K, 8, 32, 32) frames, and a mask that marks all of them valid."""
    frames = torch.randint(256, (2, view_count, 8, 32, 32), dtype=torch.uint8)
    return frames, torch.ones(frames.shape[:3], dtype=torch.bool)


@pytest.fixture(scope="module")
def datamodule(phantoms, prepare_datamodule):
    inputs = create_model().inputs
    return prepare_datamodule("echonet-dynamic", phantoms["echonet-dynamic"], inputs, batch_size=2)


@pytest.mark.parametrize("backbone", STAGE_CONVOLUTIONS)
def test_network_matches_torchvision_after_loading_its_state_dict(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.init, "kaiming_normal_", lambda *_, **__: None)  # for speed
    reference = models.get_model(backbone)  # with the 400 outputs of the Kinetics weights
    path = tmp_path / "weights.pth"
    torch.save(reference.state_dict(), path)
    network = VideoResNet(backbone, 64)
    network.load_pretrained(str(path))
    path.unlink()
    reference.fc = network.fc

    clips = torch.randn(2, 3, 4, 32, 32)
    with torch.no_grad():  # in training mode, where batch normalization keeps the signal's scale
        # The CPU kernels round differently. In float64 both networks use torch's.
        torch.testing.assert_close(network(clips), reference(clips)[:, 0], rtol=0, atol=2e-3)
        clips = clips.double()
        torch.testing.assert_close(network.double()(clips), reference.double()(clips)[:, 0])


def test_weights_file_replaces_download(datamodule, tmp_path):
    expected = VideoResNet("r2plus1d_18", 4)
    torch.nn.init.ones_(expected.stem[0].weight)
    torch.save(expected.state_dict(), tmp_path / "weights.pth")
    model = create_model(pretrained=True, weights=str(tmp_path / "weights.pth"))
    model.prepare_fit(datamodule)
    assert torch.equal(model.network.stem[0].weight, expected.stem[0].weight)
    assert model.network.fc.bias.item() == pytest.approx(model.metadata.baseline["ef"])


def test_weights_of_another_backbone_are_rejected(tmp_path):
    torch.save(VideoResNet("r3d_18", 4).state_dict(), tmp_path / "weights.pth")
    with pytest.raises(UserError, match=r"--model.weights .* torchvision's r2plus1d_18"):
        VideoResNet("r2plus1d_18", 4).load_pretrained(str(tmp_path / "weights.pth"))


def test_download_error_names_url_and_weights_flag(monkeypatch):
    def raise_url_error(*args, **kwargs):
        raise URLError("no route")

    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", raise_url_error)
    with pytest.raises(UserError, match=r"no route.*mc3_18-\w+\.pth.*--model.weights FILE"):
        VideoResNet("mc3_18", 4).load_pretrained(None)


def test_new_model_takes_statistics_and_bias_from_training_split(datamodule):
    model = create_model()
    model.prepare_fit(datamodule)
    expected_bias = np.mean([study.ef for study in datamodule.studies["train"]])
    assert model.network.fc.bias.item() == pytest.approx(expected_bias)

    batches = datamodule.train_dataloader()
    clips = torch.cat(
        [model.standardize_clips(batch["frames"][:, 0], batch["valid"][:, 0]) for batch in batches]
    )
    assert clips.mean().item() == pytest.approx(0, abs=0.05)
    assert clips.std().item() == pytest.approx(1, abs=0.05)


def test_fine_tuning_keeps_loaded_statistics_and_bias(datamodule):
    expected = create_model().state_dict()
    model = create_model()
    model.load_state_dict(expected)
    model.prepare_fit(datamodule)
    torch.testing.assert_close(model.state_dict(), expected)


def test_mean_frame_subtraction_ignores_padded_frames():
    model = create_model(subtract_mean_frame=True)
    frames = torch.tensor([[51, 153, 0]], dtype=torch.uint8)[..., None, None]
    actual = model.standardize_clips(frames, torch.tensor([[True, True, False]]))
    assert actual[0, 0].flatten().tolist() == pytest.approx([-0.2, 0.2, 0])


def test_loss_is_mean_squared_error_in_ef_points():
    model = create_model()
    torch.nn.init.zeros_(model.network.fc.weight)
    torch.nn.init.constant_(model.network.fc.bias, 55.6)
    frames, valid = create_frames(1)
    batch = {"frames": frames, "valid": valid, "ef": torch.tensor([52.6, 59.6])}
    with torch.autocast("cpu", torch.bfloat16):  # which would round 55.6 to 55.5
        assert model.losses(batch)["ef"].item() == pytest.approx((3**2 + 4**2) / 2, abs=1e-3)


def test_prediction_averages_present_views():
    model = create_model(views=("A2C", "A4C"))
    frames, valid = create_frames(2)
    a2c_ef = model(frames[:, :1], valid[:, :1])
    a4c_ef = model(frames[:, 1:], valid[:, 1:])
    valid[1, 0] = False
    expected = torch.stack([(a2c_ef[0] + a4c_ef[0]) / 2, a4c_ef[1]])
    torch.testing.assert_close(model(frames, valid), expected)


def test_default_optimizer_is_sgd_with_momentum_and_step_decay():
    model = create_model()
    model.trainer = lightning.Trainer(accelerator="cpu", logger=False)
    config = model.configure_optimizers()
    optimizer = config["optimizer"]
    assert isinstance(optimizer, torch.optim.SGD)
    actual = [optimizer.defaults[name] for name in ("lr", "momentum", "weight_decay")]
    assert actual == [1e-4, 0.9, 1e-4]
    (compute_factor,) = config["lr_scheduler"]["scheduler"].lr_lambdas
    assert [compute_factor(epoch) for epoch in (14, 15, 30)] == pytest.approx([1, 0.1, 0.01])


def test_grad_cam_locates_the_input_that_raises_ef():
    # With positive weights and no biases, the bright patch alone determines the EF.
    model = create_model()
    for module in model.modules():
        if isinstance(module, torch.nn.Conv3d):
            torch.nn.init.constant_(module.weight, 1 / module.weight[0].numel())
    torch.nn.init.constant_(model.network.fc.weight, 1)
    clip = torch.zeros(1, 3, 4, 128, 128)
    clip[..., 24:41, 88:105] = 1
    with torch.no_grad():
        heatmaps = model.compute_heatmaps(clip)
    assert np.unravel_index(heatmaps.argmax(), heatmaps.shape) == (0, 32 // 8, 96 // 8)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"size": 16}, "size must be at least 32, got 16"),
        ({"width": 0}, "width must be greater than 0"),
        ({"pretrained": True}, "require --model.width 64, got 4"),
        ({"schedule": "cosine", "lr_milestones": (5,)}, "lr_milestones has no effect"),
    ],
)
def test_invalid_hyperparameter_is_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        create_model(**overrides)
