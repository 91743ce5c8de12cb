"""The MoViNet architecture, its padding and the loading of its pretrained weights."""

import pytest
import torch
from torch.nn import functional

from echo_lightning.errors import UserError
from echo_lightning.papers.pulseheart import PulseHeart
from echo_lightning.papers.pulseheart.movinet import ConvNormActivation, MoViNet, SamePaddingAvgPool


@pytest.mark.parametrize(("variant", "expected_count"), [("a0", 3_111_799), ("a1", 4_690_296)])
def test_parameter_count_matches_reference_implementation(variant, expected_count):
    assert sum(parameter.numel() for parameter in MoViNet(variant).parameters()) == expected_count


@pytest.mark.parametrize(
    ("image_size", "kernel_size", "padding"), [(8, 3, (0, 1)), (7, 3, (1, 1)), (8, 5, (1, 2))]
)
def test_same_padding_puts_extra_pixel_at_bottom_right(image_size, kernel_size, padding):
    layer = ConvNormActivation(
        2, 2, (3, kernel_size, kernel_size), stride=2, use_norm=False, use_silu=False
    )
    clips = torch.randn(1, 2, 4, image_size, image_size)
    expected = layer.conv3d(functional.pad(clips, (*padding, *padding, 1, 1)))
    torch.testing.assert_close(layer(clips), expected)
    if kernel_size == 3:
        padded_clips = functional.pad(clips, (*padding, *padding), value=torch.nan)
        windows = padded_clips.unfold(3, size=3, step=2).unfold(4, size=3, step=2)
        torch.testing.assert_close(SamePaddingAvgPool()(clips), windows.nanmean((5, 6)))


def test_bfloat16_gradients_are_correct_for_clip_shorter_than_kernel():
    torch.manual_seed(0)
    layer = ConvNormActivation(80, 80, (5, 3, 3), groups=80, use_norm=False)
    layer.to(memory_format=torch.channels_last_3d)
    clips = torch.randn(4, 80, 2, 8, 8).to(memory_format=torch.channels_last_3d)
    float32_output = functional.silu(layer.conv3d(functional.pad(clips, (1, 1, 1, 1, 2, 2))))
    with torch.autocast("cpu", torch.bfloat16):
        bfloat16_output = layer(clips)
    actual = torch.autograd.grad(bfloat16_output.mean(), layer.conv3d.weight)
    expected = torch.autograd.grad(float32_output.mean(), layer.conv3d.weight)
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=2e-5)


def test_movinet_pytorch_checkpoint_loads_strictly(tmp_path):
    expected = MoViNet("a0").state_dict()
    checkpoint = {
        key.replace(".conv3d", ".conv_1.conv3d").replace(".norm", ".conv_1.norm"): tensor
        for key, tensor in expected.items()
    }
    example_keys = {"blocks.b1_l0.res.1.conv_1.norm.bias", "classifier.3.conv_1.conv3d.bias"}
    assert example_keys < checkpoint.keys()
    weights_path = str(tmp_path / "a0")
    torch.save(checkpoint, weights_path)

    network = MoViNet("a0")
    network.load_pretrained(weights_path)
    torch.testing.assert_close(network.state_dict(), expected)
    with pytest.raises(UserError, match="must be MoViNet A1"):
        MoViNet("a1").load_pretrained(weights_path)


def test_download_error_names_weights_flag(monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise OSError("no route")

    monkeypatch.setattr(torch.hub, "load_state_dict_from_url", raise_connection_error)
    with pytest.raises(UserError, match=r"no route.*--model\.weights FILE"):
        PulseHeart().initialize_weights()


def test_output_is_independent_of_other_clips_and_previous_batches():
    network = MoViNet("a0")
    clips = torch.rand(3, 3, 4, 32, 32)
    for name, parameter in network.named_parameters():
        if name.endswith("alpha"):  # enables the residual branches
            parameter.data += 1
    for layer in network.modules():
        layer.momentum = 1.0
    with torch.no_grad():
        network(clips)  # sets the BatchNorm statistics, so that the clips' outputs differ
        network.eval()
        single_logits = network(clips[2:])
        batch_logits = network(clips)
        torch.testing.assert_close(single_logits, batch_logits[2:], atol=1e-3, rtol=1e-3)
        assert torch.equal(single_logits, network(clips[2:]))
    assert not torch.allclose(batch_logits[0], batch_logits[2], atol=1e-2)
