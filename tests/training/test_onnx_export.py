"""`to_onnx` on a user's own model: the default graph, its metadata, and every failure."""

import io
import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

from echo_lightning.data.sampling import Inputs
from echo_lightning.errors import UserError
from echo_lightning.training.export_spec import ExportSpec
from echo_lightning.training.module import EchoModule


class MeanGrayLevel(EchoModule):
    """Predicts an EF of half the mean gray level, or the result of `compute_ef`."""

    inputs = Inputs(("A4C",), size=7, frames=2, stride=3)

    def __init__(self, compute_ef=None):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.dropout = nn.Dropout()
        self.frozen = nn.Identity().eval()
        self.compute_ef = compute_ef

    def losses(self, batch):
        return {}

    def predict(self, batch):
        if self.compute_ef:
            return {"ef": self.compute_ef(batch)}
        gray_level = batch["frames"].to(self.dtype).mean((1, 2, 3, 4))
        return {"ef": self.scale * self.dropout(gray_level), "note": ["not a tensor"]}


def test_default_graph_has_known_output_and_metadata_and_leaves_model_unchanged():
    model = MeanGrayLevel().double()
    model.metadata.trained_on = {"dataset": "camus", "synthetic": False}
    model.metadata.license = "CC BY 4.0"
    model.metadata.fingerprints = {"train": [987654321]}
    model.metadata.salt = "private-salt"
    frames = torch.full((5, 1, 2, 7, 7), 110, dtype=torch.uint8)
    valid = torch.ones(5, 1, 2, dtype=torch.bool)
    rng_state = torch.get_rng_state()

    model.to_onnx(buffer := io.BytesIO(), (frames, valid), input_names=["clips", "mask"])

    assert (model.training, model.dropout.training, model.frozen.training) == (True, True, False)
    assert model.scale.dtype == torch.float64
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert b"987654321" not in buffer.getvalue()
    assert b"private-salt" not in buffer.getvalue()
    session = onnxruntime.InferenceSession(buffer.getvalue())
    (ef,) = session.run(["ef"], {"clips": frames.numpy(), "mask": valid.numpy()})
    assert ef.tolist() == [55] * 5
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["license"], metadata["synthetic"]) == ("CC BY 4.0", "false")
    assert list(json.loads(metadata["inputs"])) == ["clips", "mask"]
    assert "percent" in json.loads(metadata["outputs"])["ef"]
    input_spec = json.loads(metadata["input_spec"])
    expected = {"views": ["A4C"], "size": 7, "frames": 2, "stride": 3, "sampling": "clips"}
    assert {name: input_spec[name] for name in expected} == expected
    assert "7 × 7" in input_spec["preprocessing"][-1]


def test_translated_operators_equal_torch():
    def compute_outputs(frames):
        images = frames[:, None].float()
        return {
            "pooled": functional.adaptive_max_pool2d(images, (4, 3)),  # the windows overlap
            "median": images[..., 1:].median(-1).values,  # of an even count
            "hypot": torch.hypot(3 * images, 4 * images),
            "fractions": torch.linspace(0, 1, 7) * images,
        }

    model = MeanGrayLevel()
    outputs = dict.fromkeys(["pooled", "median", "hypot", "fractions"], "")
    model.get_export_spec = lambda: ExportSpec(compute_outputs, outputs, takes_single_frames=True)
    session = onnxruntime.InferenceSession(model.to_onnx().model_proto.SerializeToString())

    assert "license" not in session.get_modelmeta().custom_metadata_map
    frames = torch.from_numpy(np.random.default_rng(0).integers(256, size=(2, 7, 7), dtype="uint8"))
    actual_outputs = session.run(None, {"frames": frames.numpy()})
    for actual, expected in zip(actual_outputs, compute_outputs(frames).values(), strict=True):
        np.testing.assert_array_equal(actual, expected)


def sum_valid_frames(batch):
    return batch["valid"].float().sum((1, 2))


@pytest.mark.parametrize(
    ("compute_ef", "message"),
    [
        (lambda batch: batch["index"], r"reads batch\['index'\].*override get_export_spec"),
        (lambda batch: [50], "returns no tensor"),
        (lambda batch: torch.stack(list(sum_valid_frames(batch))), "dynamic batch size"),
        (
            lambda batch: sum_valid_frames(batch) + 0.002 * torch.onnx.is_in_onnx_export(),
            "ef differs from torch's by 0.002",
        ),
    ],
    ids=["other key", "no tensor", "static batch", "mismatch"],
)
def test_failure_keeps_existing_file(compute_ef, message, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"previous export")
    with pytest.raises(UserError, match=message):
        MeanGrayLevel(compute_ef).to_onnx(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"previous export"


def test_input_sample_must_match_graph_inputs():
    with pytest.raises(UserError, match=r"must be \(N, 1, 2, 7, 7\) torch.uint8 and"):
        MeanGrayLevel().to_onnx(None, torch.zeros(1, 7, 7))
