"""Masks, leakage, losses and baselines of masked pretraining, and the second scale."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from echo_lightning.data.study import Study
from echo_lightning.errors import UserError
from echo_lightning.papers.gemtrans import GEMTrans
from echo_lightning.papers.gemtrans.masking import Masking, encode_visible
from echo_lightning.papers.gemtrans.reconstruction import compute_activity, compute_errors

MODEL_ARGS = {
    "target": "reconstruction",
    "backbone": "test_vit",
    "pretrained": False,
    "size": 16,
    "patch_size": 4,
    "cell_size": 2,
    "frames": 4,
    "views": ("A2C", "A4C"),
    "spatial_depth": 2,
    "temporal_width": 16,
    "video_width": 16,
    "decoder_width": 32,
    "dropout": 0.0,
}


def create_model(**overrides):
    torch.manual_seed(0)
    return GEMTrans(**MODEL_ARGS | overrides)


def create_batch(frames, valid=None):
    studies = [Study(str(index), str(index), "val", ()) for index in range(len(frames))]
    return {
        "frames": frames,
        "valid": torch.ones(frames.shape[:3], dtype=torch.bool) if valid is None else valid,
        "study": np.array(studies, object),
        "clip": torch.zeros(len(frames), dtype=torch.int64),
    }


@pytest.fixture
def batch():
    valid = torch.ones(6, 2, 4, dtype=torch.bool)
    valid[1, 0, 1:] = valid[2, 1] = False  # a still, and a missing view
    generator = torch.Generator().manual_seed(0)
    frames = torch.randint(10, 256, (6, 2, 4, 16, 16), generator=generator, dtype=torch.uint8)
    return create_batch(frames * valid[..., None, None], valid)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("grid_sizes", [(8,), (8, 4), (6, 2)])
def test_masks_have_the_requested_ratios_and_leave_something_visible(grid_sizes, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(0, 9, (20, 3), generator=generator)
    lengths[:, 0].clamp_(min=1)
    valid = torch.arange(8) < lengths[..., None]
    visibility = Masking(grid_sizes, 0.75, 0.5, 0.9).sample_visibility(valid, generator)

    assert (visibility.patches.float().mean((2, 3)) == 0.25).all()
    assert not (visibility.frames & ~valid).any()
    is_view_visible = visibility.frames.any(2)
    assert torch.equal(visibility.frames.sum(2), lengths.clamp(max=4) * is_view_visible)
    masked_view_counts = (valid.any(2) & ~is_view_visible).sum(1)
    assert is_view_visible.any(1).all()
    assert masked_view_counts.max() == 1
    coarsest = functional.adaptive_avg_pool2d(visibility.patches.float(), grid_sizes[-1])
    assert set(coarsest.unique().tolist()) == {0, 1}
    scales = [visibility.patches, coarsest.bool()][: len(grid_sizes)]
    expected = torch.cat([patches.flatten(2) for patches in scales], 2)
    actual = torch.zeros_like(expected).scatter(2, visibility.token_indices, True)
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("coarse_patch_size", [None, 8])
def test_masked_pixels_cannot_change_the_encoder_output(batch, coarse_patch_size, is_training):
    settings = {"centre_frames": True, "normalise_frames": True, "view_masking": 0.9}
    model = create_model(coarse_patch_size=coarse_patch_size, **settings).train(is_training)
    visibility = model.reconstruction.masking.sample_visibility(batch["valid"])
    assert (batch["valid"].any(2) & ~visibility.frames.any(2)).any()
    patches = visibility.patches.repeat_interleave(4, 2).repeat_interleave(4, 3)
    is_visible = patches[:, :, None] & visibility.frames[..., None, None]
    is_encoded_frame_visible = visibility.frames.gather(2, visibility.frame_indices).flatten()

    def encode(frames):
        frames, videos, studies = encode_visible(model.encoder, frames, visibility)
        return [*(output[is_encoded_frame_visible] for output in frames), *videos, *studies]

    frames = model.standardize_frames(batch["frames"])
    noise = 100 * torch.randn_like(frames)
    expected = encode(frames)
    torch.testing.assert_close(encode(frames.where(is_visible, noise)), expected, atol=0, rtol=0)
    for actual, unchanged in zip(encode(noise.where(is_visible, frames)), expected, strict=True):
        assert not torch.equal(actual, unchanged)


@pytest.mark.parametrize("coarse_patch_size", [None, 8])
def test_masked_pixels_cannot_change_the_reconstruction(batch, coarse_patch_size):
    model = create_model(coarse_patch_size=coarse_patch_size, view_masking=0.5).eval()
    for parameter in model.reconstruction.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    expected = model.reconstruction.reconstruct_clips(model.encoder, batch)
    is_visible = expected.is_visible.repeat_interleave(2, 3).repeat_interleave(2, 4)
    changed_batch = batch | {"frames": batch["frames"].where(is_visible, 255)}
    actual = model.reconstruction.reconstruct_clips(model.encoder, changed_batch)
    assert not torch.equal(actual.target, expected.target)
    assert torch.equal(actual.model, expected.model)
    assert torch.equal(actual.copy, expected.copy)


def test_baseline_errors_match_known_values_and_ignore_the_surround():
    frames = torch.zeros(1, 1, 2, 16, 16, dtype=torch.uint8)
    frames[:, :, 0] = 100
    frames[:, :, 1] = 110
    model = create_model(views=("A4C",), frames=2, frame_masking=0.5).eval()
    model.reconstruction.mean_images.fill_(105)
    errors = model.predict(create_batch(frames))
    assert errors["reconstruction_error_baseline"] == errors["frame_error_baseline"] == [5]
    # A quarter of the masked frame is copied, with an error of 10; the rest is the mean image.
    assert errors["frame_error_copy"] == pytest.approx([(0.25 * 10**2 + 0.75 * 5**2) ** 0.5])
    assert errors["reconstruction_error"] == errors["reconstruction_error_copy"]  # untrained
    assert np.isnan(errors["view_error"]).all()
    frames[..., :8] = 0
    assert model.predict(create_batch(frames))["reconstruction_error_baseline"] == [5]


@pytest.mark.parametrize("gain", [1, 2])
def test_activity_is_the_deviation_over_time_relative_to_the_contrast(gain):
    frames = torch.zeros(1, 1, 3, 4, 4)
    frames[..., :2, :] = 50
    frames[0, 0, :2, :2, :2] += torch.tensor([10, -10])[:, None, None]
    frames[0, 0, 2] = 99  # padding
    activity, is_defined = compute_activity(gain * frames, torch.tensor([[[1, 1, 0]]]).bool(), 2)
    contrast = 25 * (16 / 15) ** 0.5
    expected = torch.tensor([10 / contrast + 0.03, 0.03]).log()
    torch.testing.assert_close(activity[0, 0, 0], expected)
    assert is_defined[0, 0].tolist() == [[True, True], [False, False]]


def test_evaluation_masks_do_not_depend_on_the_batch(batch):
    model = create_model().eval()
    errors = compute_errors(model.reconstruction.reconstruct_clips(model.encoder, batch))
    last_sample = {key: value[-1:] for key, value in batch.items()}
    assert model.predict(last_sample)["patch_error"] == pytest.approx(errors["patch_error"][-1:])


def test_untrained_losses_equal_those_of_the_mean_image(batch):
    losses = {name: term.item() for name, term in create_model().losses(batch).items()}
    assert losses == pytest.approx({"patches": 1, "frames": 1, "views": 1, "activity": 4}, abs=0.1)


@pytest.mark.parametrize("frame_count", [1, 4])
def test_every_parameter_has_a_finite_gradient(batch, frame_count):
    model = create_model(coarse_patch_size=8, frames=frame_count, normalise_frames=True)
    batch |= {key: batch[key][:, :, :frame_count] for key in ("frames", "valid")}
    sum(model.losses(batch).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_trained_decoder_beats_both_baselines_on_new_clips():
    def sample_batch():
        brightness = 40 + 150 * torch.rand(8, 1, 1, 1, 1)
        return create_batch(brightness.expand(8, 2, 4, 16, 16).byte())

    model = create_model()
    model.reconstruction.mean_images.fill_(115)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(120):
        optimizer.zero_grad()
        sum(model.losses(sample_batch()).values()).backward()
        optimizer.step()
    errors = {key: np.nanmean(x) for key, x in model.eval().predict(sample_batch()).items()}
    assert errors["reconstruction_error"] < 0.5 * errors["reconstruction_error_baseline"]
    assert errors["reconstruction_error"] < 0.5 * errors["reconstruction_error_copy"]


def test_coarse_token_embeds_the_downsampled_patch_at_its_position():
    spatial = create_model(coarse_patch_size=8).encoder.spatial
    frames = torch.randn(1, 16, 16)
    tokens = spatial.embed_patches(frames)
    assert tokens.shape == (1, 1 + 16 + 4, 64)
    top_right = functional.avg_pool2d(frames[:, :8, 8:], 2)
    content = spatial.vit.patch_embed.proj(top_right.expand(3, -1, -1)).flatten()
    position = spatial.vit.pos_embed[0, 1:][[2, 3, 6, 7]].mean(0)
    torch.testing.assert_close(tokens[0, 1 + 16 + 1], content + position + spatial.coarse_embedding)


def test_sincos_positions_are_more_similar_for_nearer_patches():
    positions = create_model(sincos_positions=True).encoder.spatial.vit.pos_embed[0, 1:]
    distances = (positions[:4] - positions[0]).norm(dim=1)  # along the first row
    assert (distances.diff() > 0).all()
    torch.testing.assert_close(positions.square().mean(1), torch.full((16,), 0.5))


def test_frame_normalization_uses_the_statistics_of_valid_frames(batch):
    encoder = create_model(normalise_frames=True).encoder.train()
    valid = batch["valid"]
    embeddings = 3 + 2 * torch.randn(*valid.shape, 64)
    expected = functional.batch_norm(embeddings[valid], None, None, training=True)
    actual = encoder.create_frame_tokens(embeddings, valid)
    torch.testing.assert_close(actual[valid], expected)
    torch.testing.assert_close(encoder.norm.running_mean, 0.1 * embeddings[valid].mean(0))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"coarse_patch_size": 4}, "larger multiple of the patch size, 4"),
        ({"coarse_patch_size": 12}, "divide --model.size 16; got 12"),
        ({"cell_size": 3}, "must divide the patch size, 4; got 3"),
        ({"target": "ef", "pretrain_epochs": 1, "cell_size": 3}, "must divide the patch size"),
        ({"patch_masking": 1.0}, r"patch_masking must be in \[0, 1\), got 1.0"),
        ({"pretrain_epochs": 2}, "expected --model.pretrain_epochs 0, got 2"),
        ({"sampling": "phases", "frames": 2, "stride": 1}, "use whole or clips"),
        ({"target": ("ef", "reconstruction")}, r"got \[ef,reconstruction\]"),
        ({"target": ("ef", "ef")}, "each once"),
        ({"target": ("ef", "category"), "target_weights": (1.0,)}, "a value for each"),
        ({"target": ("ef", "category"), "prototype_epochs": 1}, "single target"),
    ],
)
def test_invalid_hyperparameters_are_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        create_model(**overrides)
