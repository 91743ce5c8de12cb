"""The GEMTrans encoder, against reference implementations and under padding."""

import pytest
import torch
from torch import nn

from echo_lightning.papers.gemtrans import GEMTrans, spatial
from echo_lightning.papers.gemtrans.transformer import encode_sequence
from echo_lightning.workflows.config import parse_config

SMALL_MODEL_ARGS = {
    "backbone": "test_vit",
    "pretrained": False,
    "size": 16,
    "patch_size": 4,
    "frames": 5,
    "views": ("A2C", "A4C"),
    "spatial_depth": 3,
    "temporal_width": 24,
    "video_width": 16,
}


def create_small_model(**overrides):
    torch.manual_seed(0)
    model = GEMTrans(**SMALL_MODEL_ARGS | overrides).eval()
    for parameter in model.parameters():  # attention is nearly uniform at initialization
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@pytest.fixture
def clips():
    valid = torch.ones(3, 2, 5, dtype=torch.bool)
    valid[1, 0, 2:] = valid[2, 1] = False  # a short video, and a missing view
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (3, 2, 5, 16, 16), generator=generator, dtype=torch.uint8), valid


def run_reference_blocks(blocks, x):
    """Return the output and each block's head-averaged attention, computed for every query."""
    matrices = []
    for block in blocks:
        heads = block.attn.num_heads
        q, k, v = (
            part.unflatten(-1, (heads, -1)).transpose(1, 2)
            for part in block.attn.qkv(block.norm1(x)).chunk(3, -1)
        )
        weights = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)
        x = x + block.attn.proj((weights @ v).transpose(1, 2).flatten(2))
        x = x + block.mlp.fc2(nn.functional.gelu(block.mlp.fc1(block.norm2(x))))
        matrices.append(weights.mean(1))
    return x, matrices


def test_published_recipe_has_paper_parameter_counts():
    with torch.device("meta"):
        model = parse_config("fit", ["--config", "gemtrans/echonet-dynamic"]).build_section("model")

    def count_parameters(module):
        return sum(parameter.numel() for parameter in module.parameters())

    encoder = model.encoder
    assert count_parameters(model) == 90_155_225
    assert count_parameters(encoder.spatial) == 85_798_656
    assert (
        count_parameters(encoder.temporal) - count_parameters(encoder.temporal.project) == 3_219_856
    )
    assert count_parameters(encoder.video) - count_parameters(encoder.video.project) == 529_912


def test_encode_and_rollout_match_reference():
    blocks = create_small_model().encoder.spatial.blocks
    x = torch.randn(4, 17, 64)
    output, matrices = run_reference_blocks(blocks, x)
    expected_rollout = torch.eye(17)
    for matrix in matrices:
        with_identity = matrix + torch.eye(17)
        expected_rollout = with_identity / with_identity.sum(-1, keepdim=True) @ expected_rollout
    tolerances = {"atol": 1e-4, "rtol": 1e-4}
    encoding = encode_sequence(blocks, x)
    torch.testing.assert_close(encoding.summary, output[:, 0], **tolerances)
    torch.testing.assert_close(encoding.attention, matrices[-1][:, 0, 1:], **tolerances)
    actual_rollout = encode_sequence(blocks, x, rollout=True).attention
    torch.testing.assert_close(actual_rollout, expected_rollout[:, 0, 1:], **tolerances)


@pytest.mark.parametrize("recompute", [False, True])
def test_spatial_encoder_matches_timm_on_three_channel_input(recompute):
    encoder = create_small_model(recompute=recompute).encoder.spatial.double()
    frames = torch.randn(3, 16, 16).double()
    projection = torch.randn(64).double()
    actual = encoder(frames).summary
    expected = encoder.vit(frames[:, None].repeat(1, 3, 1, 1))
    actual_gradients, expected_gradients = (
        torch.autograd.grad((output @ projection).sum(), encoder.parameters())
        for output in (actual, expected)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rollout", [False, True])
@pytest.mark.parametrize("center_frames", [False, True])
def test_padding_and_missing_views_do_not_affect_output(clips, rollout, center_frames):
    frames, valid = clips
    model = create_small_model(centre_frames=center_frames)
    ef, output = model(frames, valid, rollout)
    assert not output.frame_attention[~valid].any()
    assert not output.patch_attention[~valid].any()
    assert output.view_attention[2].tolist()[1] == 0
    short_video_only = valid[1:2] & torch.tensor([True, False])[:, None]
    model.encoder.temporal.positions.data[:, 3:] += 5  # at the short video's padded frames
    actual, _ = model(frames[1:2], short_video_only)
    model.encoder.temporal.positions.data[:, 3:] -= 5
    expected, _ = model(frames[1:2], short_video_only)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(model(frames * valid[..., None, None], valid)[0], ef)
    torch.testing.assert_close(model(frames[2:], valid[2:])[0], ef[2:])


def test_all_gradients_are_finite_without_tracings(clips):
    model = create_small_model(mask_weight=1.0, area_weight=1.0, class_weight=1.0).train()
    batch = {"frames": clips[0], "valid": clips[1], "ef": torch.tensor([30.0, 55, 100])}
    batch |= {"masks": torch.zeros(3, 2, 2, 16, 16), "phases": torch.full((3, 2, 2), -1)}
    batch["traced"] = torch.zeros(3, 2, 2, dtype=torch.bool)
    sum(model.losses(batch).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_supervised_attention_is_computed_before_dropout():
    blocks = create_small_model(dropout=0.9, spatial_depth=1).train().encoder.spatial.blocks
    x = torch.randn(2, 17, 64)
    first = encode_sequence(blocks, x)
    second = encode_sequence(blocks, x)
    assert torch.equal(first.attention, second.attention)
    assert not torch.equal(first.summary, second.summary)


def test_head_bias_is_initialized_to_mean_ef():
    model = GEMTrans(**SMALL_MODEL_ARGS)
    model.metadata.baseline = {"ef": 55.2}
    model.initialize_weights()
    assert model.head[-1].bias.sigmoid().item() == pytest.approx(0.552)


def test_model_overfits_three_clips(clips):
    torch.manual_seed(0)
    model = GEMTrans(**SMALL_MODEL_ARGS | {"video_width": 128}, dropout=0.0)
    labels = torch.tensor([0.2, 0.5, 0.8])
    clips = clips[0] // torch.tensor([1, 3, 20]).view(3, 1, 1, 1, 1), clips[1]
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(100):
        optimizer.zero_grad()
        (model(*clips)[0] - labels).square().mean().backward()
        optimizer.step()
    assert (model(*clips)[0] - labels).abs().max() < 0.1


def test_chunked_encoding_matches_unchunked(clips, monkeypatch):
    expected = create_small_model()(*clips)
    monkeypatch.setattr(spatial, "MAX_CPU_CHUNK_ELEMENTS", 3 * 16 * 64)
    torch.testing.assert_close(create_small_model()(*clips), expected)


def test_sector_only_equals_masking_and_is_batch_independent(clips):
    frames, valid = clips
    frames[0, :, :, :4] = 0
    frames[1, :, :, :, 8:] = 0
    model = create_small_model(sector_only=True)
    ef, output = model(frames, valid)
    torch.testing.assert_close(model(frames[1:2], valid[1:2])[0], ef[1:2])
    assert not output.patch_attention[0, :, :, 0].any()
    assert output.patch_attention[0, :, :, 1:].all()
    encoder = model.encoder.spatial
    x = encoder.embed_patches(model.standardize_frames(frames[0, 0]))
    summary = encode_sequence(encoder.blocks, x[:, [0, *range(5, 17)]]).summary
    torch.testing.assert_close(output.frame_embeddings[0, 0], encoder.vit.norm(summary))
