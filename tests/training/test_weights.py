import os

import pytest
import safetensors.torch
import timm
import torch

from echo_lightning.errors import UserError
from echo_lightning.nn.backbones import load_pretrained_vit
from echo_lightning.papers.gemtrans.spatial import build_vit
from echo_lightning.training import checkpoint


@pytest.fixture(scope="module")
def state_dict():
    return timm.create_model("test_vit").state_dict()


@pytest.mark.parametrize("file_format", ["safetensors", "data parallel", "nested"])
def test_vit_loads_weights_with_different_image_size_and_depth(tmp_path, state_dict, file_format):
    path = tmp_path / ("w.safetensors" if file_format == "safetensors" else "w.pt")
    prefixed = {f"module.{name}": tensor for name, tensor in state_dict.items()}
    if file_format == "safetensors":
        safetensors.torch.save_file(state_dict, path)
    else:
        torch.save(prefixed if file_format == "data parallel" else {"state_dict": prefixed}, path)
    vit = build_vit("test_vit", 48, depth=2)
    load_pretrained_vit(vit, "test_vit", str(path))
    assert torch.equal(vit.blocks[1].mlp.fc1.weight, state_dict["blocks.1.mlp.fc1.weight"])
    assert torch.equal(vit.pos_embed[0, 0], state_dict["pos_embed"][0, 0])


def test_vit_rejects_weights_with_missing_key(tmp_path, state_dict):
    incomplete = {key: tensor for key, tensor in state_dict.items() if key != "norm.bias"}
    torch.save(incomplete, tmp_path / "w.pt")
    with pytest.raises(UserError, match=r"norm\.bias is missing"):
        load_pretrained_vit(build_vit("test_vit", 48), "test_vit", str(tmp_path / "w.pt"))


def test_download_error_names_the_weights_flag(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no route")

    vit = build_vit("test_vit", 48)
    monkeypatch.setattr(timm, "create_model", raise_connection_error)
    with pytest.raises(UserError, match=r"no route.*--model\.weights"):
        load_pretrained_vit(vit, "test_vit", None)


def test_checkpoint_reader_does_not_execute_pickled_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": Payload()}, tmp_path / "w.ckpt")
    with pytest.raises(UserError, match="more than tensors"):
        checkpoint.read_checkpoint(tmp_path / "w.ckpt")
    assert not (tmp_path / "ran").exists()


def test_checkpoint_reader_rejects_newer_format(tmp_path):
    checkpoint.write_checkpoint(
        {checkpoint.METADATA_KEY: {"format": checkpoint.FORMAT_VERSION + 1}}, tmp_path / "w.ckpt"
    )
    with pytest.raises(UserError, match="upgrade"):
        checkpoint.read_checkpoint(tmp_path / "w.ckpt")
