"""Every paper's ONNX file computes what its `predict` uses, from a format-1 checkpoint if any."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from echo_lightning import __version__, papers, workflows
from echo_lightning.cardiac import calipers, contours
from echo_lightning.data.batch import collate_samples
from echo_lightning.errors import UserError
from echo_lightning.papers.echognn.clips import extract_clips
from echo_lightning.training import checkpoint
from echo_lightning.workflows.config import parse_config

ROOT = Path(__file__).parents[2]
FORMAT_1 = ROOT / "tests" / "fixtures" / "format1"
GEMTRANS_CHECKPOINT = FORMAT_1 / "gemtrans" / "best.ckpt"
FILE_HASH = 987654321012


def randomize_weights(state_dict):
    """Replace the network's tensors in place, so that every output depends on the input."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in state_dict.items():
        if not (torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.ndim):
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1:
            tensor.copy_(noise * (2 / tensor[0].numel()) ** 0.5)
        else:
            tensor.copy_(0.1 * noise + name.endswith(("weight", "running_var")))


def compare_ef(run_graph, model, batch):
    (ef,) = run_graph(frames=batch["frames"], valid=batch["valid"])
    return [(ef, model.predict(batch)["ef"])]


def compare_echognn(run_graph, model, batch):
    frames, frame_indices = extract_clips(batch, model.inputs)
    ef, scores = run_graph(frames=frames, valid=frame_indices >= 0)
    expected_scores = model.predict_full_video(batch)[1].values
    return [([ef.mean()], model.predict(batch)["ef"]), (scores[:, 0], expected_scores)]


def compare_pulseheart(run_graph, model, batch):
    (probabilities,) = run_graph(frames=batch["frames"], valid=batch["valid"])
    return [(probabilities[:, 1], model.predict(batch)[model.classes.score_columns[0]])]


def compare_echoglad(run_graph, model, batch):
    landmarks, _ = run_graph(frames=batch["frames"][:, 0, 0])
    pixels = landmarks[0] * model.inputs.size - 0.5
    points = contours.apply_inverse_affine(pixels, batch["placement"][0, 0].double().numpy())
    row = model.predict(batch)
    expected = [[row[f"{name}_{axis}"][0] for axis in "xy"] for name in calipers.LANDMARK_NAMES]
    return [(points, expected)]


def compare_ventricle(run_graph, model, batch):
    (logits,) = run_graph(frames=batch["frames"][0, 0, :2])
    inference = model.infer_sample(batch)[0]
    return [
        (logits[1, index], inference.get_logits(1, label))
        for index, label in enumerate(model.structures)
    ]


def compare_wall(run_graph, model, batch):
    (logits,) = run_graph(frames=batch["frames"][0, 0, :2])
    return [(logits[1, 0], model.infer_sample(batch)[0].logits[1])]


def compare_transporter(run_graph, model, batch):
    frames = batch["frames"][0, 0, batch["valid"][0, 0]]
    keypoints, embedding = run_graph(frames=frames)
    return [(keypoints, model(frames)), (embedding, model.embed_videos(batch)[0].embeddings[0])]


# By paper: the comparison with its predictions, and a phrase of one of its external stages.
CASES = {
    "echoglad": (compare_echoglad, "lengths"),
    "echognn": (compare_echognn, "ED and ES"),
    "gemtrans": (compare_ef, "prototype"),
    "graphecv": (compare_ventricle, "fitted graph"),
    "mi": (compare_wall, "infarct classifiers"),
    "pulseheart": (compare_pulseheart, "study's videos"),
    "r2plus1d": (compare_ef, "clips"),
    "transporter": (compare_transporter, "nearest training frames"),
    "unet": (compare_ventricle, "Simpson's discs"),
}
# For the papers without a format-1 checkpoint.
MODEL_FLAGS = {
    "r2plus1d": ["--model.backbone=r3d_18", "--model.views=[A2C,A4C]"],
    "unet": ["--model.tta=false", "--model.backbone=test_resnet", "--model.encoder_depth=2"],
}


@pytest.mark.parametrize("paper", papers.list_papers())
def test_graph_reproduces_predictions(paper, get_demo_args, tmp_path, capsys):
    compare_outputs, expected_stage = CASES[paper]
    path = tmp_path / "model.onnx"
    config = parse_config("fit", ["--config", *get_demo_args(paper), *MODEL_FLAGS.get(paper, [])])
    has_checkpoint = (FORMAT_1 / paper).exists()
    if has_checkpoint:
        content = torch.load(FORMAT_1 / paper / "best.ckpt", weights_only=True)
        stored = content[checkpoint.METADATA_KEY]
        stored["seen"] = {"training": [FILE_HASH]}
        if paper == "graphecv":  # the default of 0.5 would not shift the logits
            content["hyper_parameters"]["threshold"] = stored["settings"]["threshold"] = 0.3
        randomize_weights(content["state_dict"])
        torch.save(content, checkpoint_path := tmp_path / "best.ckpt")
        assert workflows.export(checkpoint_path, out=path) == path
        model = parse_config("export", ["--ckpt_path", checkpoint_path]).restore_model()
        checkpoint_path.unlink()
    else:
        model = config.build_section("model")
        randomize_weights(model.state_dict())
        model.to_onnx(path)

    assert list(tmp_path.iterdir()) == [path]
    private_strings = [ROOT, sys.prefix, tmp_path, '.py", line', FILE_HASH]
    assert not [text for text in private_strings if str(text).encode() in path.read_bytes()]
    session = onnxruntime.InferenceSession(path)
    assert {value.shape[0] for value in session.get_inputs() + session.get_outputs()} == {"batch"}
    assert session.get_inputs()[0].type == "tensor(uint8)"
    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata["echo_lightning_version"] == __version__
    assert json.loads(metadata["synthetic"]) == has_checkpoint
    assert list(json.loads(metadata["outputs"])) == [value.name for value in session.get_outputs()]
    assert expected_stage in metadata["external_stages"]
    assert expected_stage in capsys.readouterr().out

    def run_graph(**inputs):
        return session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})

    data = config.build_section("data")
    data.setup("validate", model.eval())
    batch = collate_samples([data.create_evaluation_dataset("val")[0]])
    with torch.no_grad():
        pairs = compare_outputs(run_graph, model, batch)
        inverted_batch = batch | {"frames": (255 - batch["frames"]) // 2}
        other_pairs = compare_outputs(run_graph, model, inverted_batch)
    for (actual, expected), (other_actual, _) in zip(pairs, other_pairs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)
        assert np.abs(np.subtract(actual, other_actual)).max() > 1e-3  # it depends on the frames


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("model.onnx", ["--data.root", "videos"], "export does not take --data.root"),
        ("best.ckpt", [], "--out must be a file whose name ends in .onnx"),
        ("model.onnx", ["--model.video_width=32"], "remove the --model flags"),
    ],
)
def test_invalid_arguments_write_no_file(name, flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        workflows.export(GEMTRANS_CHECKPOINT, out=tmp_path / name, flags=flags)
    assert not list(tmp_path.iterdir())


def test_missing_extra_names_pip_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(UserError, match=r'onnxscript; run pip install "echo-lightning\[onnx\]"'):
        workflows.export(GEMTRANS_CHECKPOINT, out=tmp_path / "model.onnx")


def test_wall_model_without_segmenter_is_rejected():
    model = papers.get_model_class("mi").load_from_checkpoint(FORMAT_1 / "mi" / "best.ckpt")
    model.has_segmenter = False
    with pytest.raises(UserError, match="no trained network"):
        model.to_onnx()


@pytest.mark.parametrize("sector_only", [False, True])
def test_gemtrans_masking_for_export_equals_skipping(sector_only, tiny_model_args, monkeypatch):
    flags = ["--model.views=[A2C,A4C]", f"--model.sector_only={sector_only}", "--model.frames=4"]
    arguments = ["--config", "gemtrans/stenosis-demo", *tiny_model_args["gemtrans"], *flags]
    model = parse_config("fit", [*arguments, "--model.prototype_epochs=0"]).build_section("model")
    randomize_weights(model.eval().state_dict())
    spec = model.get_export_spec()
    frames, valid = spec.create_example_inputs(model.inputs, 3)
    assert valid.sum(2).tolist() == [[4, 4], [2, 2], [4, 0]]

    expected, _ = model(frames, valid)
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    torch.testing.assert_close(spec.compute_outputs(frames, valid), {"logits": expected})
