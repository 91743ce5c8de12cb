"""The Transporter's classification head, its inputs, and its training step on accelerators."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer

from echo_lightning import workflows
from echo_lightning.data.datasets.pocus import Pocus
from echo_lightning.errors import UserError
from echo_lightning.evaluation.categories import create_classes
from echo_lightning.papers.transporter import Transporter
from echo_lightning.papers.transporter.augmentation import augment_pairs
from echo_lightning.papers.transporter.losses import BalancedCrossEntropy
from echo_lightning.papers.transporter.network import EncoderOutput, TransporterNetwork
from echo_lightning.papers.transporter.physics import PhysicsFilters
from echo_lightning.training import checkpoint

pytestmark = pytest.mark.usefixtures("skip_report_figures")

CLASS_NAMES = ("normal", "abnormal")
CLASSES = create_classes(CLASS_NAMES)
TINY_SETTINGS = {"size": 32, "widths": (4, 4, 8), "pairs": 8, "frames": 3}
HEAD_SETTINGS = {
    "classification_weight": 0.01,
    "map_augmentation": 1.0,
    "intensity_map": True,
    "sqrt_maps": True,
}


def create_studies(*categories, patients="abcdefgh"):
    return [
        SimpleNamespace(category=category, patient=patient)
        for category, patient in zip(categories, patients, strict=False)
    ]


def create_model(**settings):
    model = Transporter(classes=CLASS_NAMES, **TINY_SETTINGS | HEAD_SETTINGS | settings)
    model.cross_entropy = BalancedCrossEntropy(CLASSES, create_studies(*CLASS_NAMES))
    return model


def create_batch(*categories, device="cpu"):
    shape = (len(categories), 1, 2)
    return {
        "study": create_studies(*categories),
        "frames": torch.randint(256, (*shape, 32, 32), dtype=torch.uint8, device=device),
        "valid": torch.ones(shape, dtype=torch.bool, device=device),
    }


def read_tensors(run_directory, name):
    state = checkpoint.read_checkpoint(run_directory / "checkpoints" / name)["state_dict"]
    return {key: value for key, value in state.items() if torch.is_tensor(value)}


@pytest.fixture(scope="module")
def head_args(tiny_model_args, phantoms):
    root = str(phantoms["pocus"])
    return ["transporter/pocus-head-cpu", *tiny_model_args["transporter"], "--data.root", root]


@pytest.fixture(scope="module")
def head_run_directory(head_args, tmp_path_factory):
    return workflows.train(*head_args, "--out", tmp_path_factory.mktemp("runs"))


def test_cross_entropy_balances_classes_and_discounts_repeated_patients():
    studies = create_studies(*["normal"] * 5, "abnormal", None, None, patients="aaaabcde")
    cross_entropy = BalancedCrossEntropy(CLASSES, studies)
    weights = [cross_entropy(torch.zeros(1, 2), [study]) / math.log(2) for study in studies]
    assert weights == pytest.approx([2 / 3] * 4 + [4 / 3, 4, 0, 0])

    loss = cross_entropy(torch.tensor([[0.2, 0.8]]).log(), [studies[5]])
    assert loss == pytest.approx(-4 * (0.05 * math.log(0.2) + 0.95 * math.log(0.8)))


def test_head_pools_over_frame_and_at_keypoints():
    head = create_model().head
    head.blocks = head.classifier = torch.nn.Identity()
    features = torch.tensor([[[[1.0, 2.0], [3.0, 10.0]]]])
    heatmaps = torch.tensor([[[[0.3, 0], [0, 0]], [[0, 0.1], [0, 0]]]])
    assert head(EncoderOutput(features, None, heatmaps))[0].tolist() == pytest.approx([4, 1.25])


def test_class_loss_reaches_keypoints_and_features_but_not_decoder():
    model = create_model()
    model.losses(create_batch(*CLASS_NAMES))["class"].backward()
    network = model.network
    for module in (network.keynet[0][0], network.key_head, network.features[0][0]):
        assert module.weight.grad.any()
    assert all(parameter.grad is None for parameter in network.refine.parameters())


def test_unlabeled_batch_trains_only_reconstruction():
    model = create_model()
    terms = model.losses(create_batch(None, None))
    sum(terms.values()).backward()
    assert terms["class"] == 0
    assert model.network.refine[0][0].weight.grad.any()
    # A gradient of None would be an unused parameter under DDP.
    assert not any(parameter.grad.any() for parameter in model.head.parameters())


def test_head_is_initialized_from_trained_decoder(tmp_path):
    source = Transporter(**TINY_SETTINGS, intensity_map=True)
    torch.save(source.state_dict(), tmp_path / "weights.pt")
    model = create_model()
    model.load_initial_weights(tmp_path / "weights.pt")
    expected = source.network.refine[:2].state_dict()
    torch.testing.assert_close(model.head.blocks.state_dict(), expected, atol=0, rtol=0)

    trained = create_model()
    torch.nn.init.normal_(trained.head.blocks[0][0].weight)
    torch.save(trained.state_dict(), tmp_path / "weights.pt")
    model.load_initial_weights(tmp_path / "weights.pt")
    torch.testing.assert_close(model.head.state_dict(), trained.head.state_dict())


def test_trained_head_rejects_another_class_order():
    source = create_model()
    content = {"state_dict": source.state_dict(), "hyper_parameters": dict(source.hparams)}
    model = Transporter(**dict(source.hparams) | {"classes": source.hparams["classes"][::-1]})
    with pytest.raises(UserError, match="keep them and their order"):
        model.adapt_state_dict(content)


def test_augmentation_transforms_both_maps_of_pair_equally():
    maps = torch.rand(32, 3, 8, 8)
    source, target = augment_pairs(maps, 2 * maps, strength=1)
    torch.testing.assert_close(target, 2 * source)
    assert not torch.allclose(source, maps, atol=0.1)

    source, _ = augment_pairs(maps, maps, strength=1e-9)
    is_flipped, is_unchanged = (
        (source - expected).abs().amax((1, 2, 3)) < 1e-5 for expected in (maps.flip(3), maps)
    )
    assert (is_flipped ^ is_unchanged).all()
    assert 0 < is_flipped.sum() < len(maps)


def test_intensity_map_and_square_root():
    frames = torch.rand(1, 32, 32)
    maps = PhysicsFilters(intensity_map=True)(frames)
    torch.testing.assert_close(maps[:, :10], PhysicsFilters()(frames))
    torch.testing.assert_close(2 * maps[:, 10].sqrt(), frames)

    linear, sqrt = (
        TransporterNetwork((4, 4, 4), 3, "sigma", False, 11, on) for on in (False, True)
    )
    sqrt.load_state_dict(linear.state_dict())
    torch.testing.assert_close(sqrt.encode_maps(maps), linear.encode_maps(maps.sqrt()))


@pytest.mark.parametrize("classification_weight", [0, 0.01])
def test_training_step_reads_no_tensor_value(classification_weight, monkeypatch):
    """A meta tensor has no values, so any operation that would synchronize the host raises."""
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, **options: autocast("cpu", **options))
    model = create_model(classification_weight=classification_weight, noise=0.01).to("meta")
    sum(model.losses(create_batch("normal", None, device="meta")).values()).backward()
    assert model.network.key_head.weight.grad.is_meta


def test_network_and_head_compile_as_one_graph():
    model = create_model()

    def run_networks(source, target):
        reconstruction, encoded = model.network.reconstruct_target(source, target)
        return reconstruction, model.head(encoded)

    maps = torch.rand(2, 2, 11, 48, 48)
    compiled = torch.compile(run_networks, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*maps), run_networks(*maps), atol=1e-4, rtol=1e-3)


def test_run_selects_by_log_loss_and_reports_neighbors(head_run_directory):
    scores = json.loads((head_run_directory / "metrics.json").read_text())["metrics"]
    assert {"balanced_accuracy", "balanced_accuracy_neighbors", "balanced_log_loss"} <= set(scores)
    best = checkpoint.read_checkpoint(head_run_directory / "checkpoints" / "best.ckpt")
    log = pd.read_csv(head_run_directory / "metrics.csv")
    expected = log["val/balanced_log_loss"].min()
    assert best[checkpoint.METADATA_KEY]["score"] == pytest.approx(expected)


def test_onnx_logits_reproduce_predictions(head_run_directory, phantoms, tmp_path):
    best_path = head_run_directory / "checkpoints" / "best.ckpt"
    session = onnxruntime.InferenceSession(workflows.export(best_path, out=tmp_path / "m.onnx"))
    data = Pocus(root=str(phantoms["pocus"]), folds=4, fold=0, num_workers=0)
    data.prepare_studies(Transporter.load_from_checkpoint(best_path).inputs, ["test"])
    sample = data.create_evaluation_dataset("test")[0]
    (logits,) = session.run(["logits"], {"frames": sample["frames"][0, sample["valid"][0]]})
    rows = pd.read_csv(head_run_directory / "predictions.csv", index_col="id")
    actual = torch.tensor(logits).mean(0).softmax(0)[1]
    assert actual == pytest.approx(rows.category_score[sample["study"].id], abs=1e-3)


def test_resumed_run_equals_uninterrupted_run(head_args, head_run_directory, tmp_path, monkeypatch):
    def interrupt_second_epoch(model):
        if model.current_epoch == 1:
            raise RuntimeError("interrupted")

    with monkeypatch.context() as patch:
        patch.setattr(Transporter, "on_train_epoch_start", interrupt_second_epoch)
        with pytest.raises(RuntimeError, match="interrupted"):
            workflows.train(*head_args, "--out", tmp_path)
    (run_directory,) = (
        path.parent for path in tmp_path.glob("*/config.yaml") if not path.parent.is_symlink()
    )
    workflows.resume(run_directory)
    tensors = (read_tensors(run, "last.ckpt") for run in (run_directory, head_run_directory))
    torch.testing.assert_close(*tensors, atol=0, rtol=0)


def test_trains_in_two_processes_with_unlabeled_batches(head_args, tmp_path):
    flags = ["--trainer.devices=2", "--data.batch_size=1", "--data.labelled_fraction=0.6"]
    command = [sys.executable, "-m", "echo_lightning", "train", *head_args, *flags]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([*command, "--out", tmp_path], check=True, timeout=600, env=environment)
    assert pd.read_csv(min(tmp_path.glob("*/predictions.csv"))).category_score.between(0, 1).all()


def test_stock_trainer_infers_classes_in_mixed_precision(phantoms, tmp_path):
    model = Transporter(**TINY_SETTINGS, **HEAD_SETTINGS)
    data = Pocus(root=str(phantoms["pocus"]), folds=4, fold=0, num_workers=0, batch_size=4)
    trainer = Trainer(
        accelerator="cpu", precision="bf16-mixed", max_epochs=1, default_root_dir=tmp_path
    )
    trainer.fit(model, data)
    (scores,) = trainer.test(model, data)
    assert model.categories.names == CLASS_NAMES
    assert math.isfinite(scores["test/balanced_log_loss"])


def test_head_requires_two_training_categories(head_args, tmp_path):
    with pytest.raises(UserError, match="at least 2 categories among the train studies, got 1"):
        workflows.train(*head_args, "--data.labelled_fraction=0.01", "--out", tmp_path)


def test_checkpoint_rejects_changed_input_transform(head_run_directory):
    with pytest.raises(UserError, match="sqrt_maps True"):
        Transporter.load_from_checkpoint(
            head_run_directory / "checkpoints" / "best.ckpt", sqrt_maps=False
        )


def test_head_added_to_older_checkpoint_must_be_trained(tmp_path):
    run_directory = Path(__file__).parents[1] / "fixtures" / "format1" / "transporter"
    flags = [run_directory / "config.yaml", "--init-from", run_directory / "best.ckpt"]
    flags += ["--data.root=phantoms:12", "--model.classification_weight=0.01", "--out", tmp_path]
    with pytest.raises(UserError, match=r"classification_weight from 0\.0 to 0\.01 needs"):
        workflows.train(*flags, "--trainer.max_epochs=0")
    output_directory = workflows.train(*flags, "--trainer.max_epochs=1")
    assert "head.classifier.weight" in read_tensors(output_directory, "best.ckpt")
