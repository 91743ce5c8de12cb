"""GEMTrans's prototypes and its classification target."""

import copy
import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax

from echo_lightning import workflows
from echo_lightning.data.study import Study
from echo_lightning.errors import UserError
from echo_lightning.evaluation import categories
from echo_lightning.evaluation.aggregation import Aggregation
from echo_lightning.evaluation.ef import EF
from echo_lightning.papers.gemtrans import GEMTrans
from echo_lightning.papers.gemtrans.metrics import get_class_index
from echo_lightning.papers.gemtrans.prototypes import (
    PrototypeOutput,
    Prototypes,
    SelectedTokens,
    compute_concentration_losses,
)
from echo_lightning.papers.gemtrans.transformer import (
    SequenceEncoder,
    TransformerConfig,
    encode_top_tokens,
)
from echo_lightning.phantom.valve import Valve
from echo_lightning.training import checkpoint

pytestmark = pytest.mark.usefixtures("skip_figure_rasterization")


def test_last_block_attends_only_to_tokens_selected_by_rollout():
    torch.manual_seed(0)
    blocks = list(SequenceEncoder(8, 19, TransformerConfig(8, 3, 2), 0).blocks)
    x = 3 * torch.randn(1, 20, 8)
    _, token_indices, _ = encode_top_tokens(
        blocks, x, None, keep_count=19, candidate_count=x.shape[1] - 1
    )
    rollout = torch.eye(20)
    for block in blocks[:2]:
        q, k, _ = block.attn.qkv(block.norm1(x[0])).view(20, 3, 2, 4).permute(1, 2, 0, 3)
        weights = (q @ k.mT / 2).softmax(2).mean(0)
        weights.view(-1)[weights.flatten().argsort()[:360]] = 0
        weights += 0.2 * torch.eye(20)
        rollout = weights / weights.sum(1, keepdim=True) @ rollout
        x = block(x)
    attended_count = int((rollout[0, 1:] > 1e-5).sum())
    assert attended_count > 1
    expected_indices = rollout[0, 1:].argsort(descending=True)[:attended_count]
    assert token_indices[0, :attended_count].tolist() == expected_indices.tolist()

    values, token_indices, _ = encode_top_tokens(
        blocks[2:], x, None, keep_count=5, candidate_count=19
    )
    key_mask = torch.isin(torch.arange(20), torch.cat([token_indices[0] + 1, torch.zeros(1)]))
    torch.testing.assert_close(values[0, 1:], blocks[2](x, key_mask[None])[0, token_indices[0] + 1])


def test_logits_match_reference_formula_and_ignore_padding():
    torch.manual_seed(0)
    model = Prototypes("frames", 6, class_count=3)
    values = torch.randn(3, 4, 6)
    values[1, 1] = 5
    values[1, 2:] = 0  # the padding would be nearest to the prototypes if it were not masked
    valid = torch.tensor([[True] * 3, [True, False, False], [True] * 3])
    source_indices = torch.tensor([[0, 0], [0, 1], [1, 0]])
    tokens = SelectedTokens(values, torch.tensor([[4, 0, 2]] * 3), valid, 5, source_indices)
    logits = torch.zeros(3, 3)  # sequences, classes
    for index, x in enumerate(model.project(values).sigmoid()):
        for vectors, candidates in ((model.local, x[1:][valid[index]]), (model.whole, x[:1])):
            for class_index in range(3):
                class_weights = torch.where(torch.arange(3) == class_index, 1, -0.5)
                for vector in vectors[class_index]:
                    distance = (candidates - vector).square().sum(1)
                    similarity = ((distance + 1) / (distance + 1e-4)).log().max()
                    logits[index] += similarity * class_weights / 2
    expected = torch.stack([(logits[0] + logits[1]) / 2, logits[2]])
    torch.testing.assert_close(model(tokens).logits, expected)


def test_concentration_losses_penalize_variance_and_proximity():
    similarity = torch.rand(1, 4, 14, 14)
    similarity[0, 2:] = 0
    similarity[0, 2, 3, [0, 6]] = 1  # variance 9 along x
    similarity[0, 3, 4, 3] = 1  # variance 0, one cell from the other center
    source_indices = torch.zeros(1, 3, dtype=torch.long)
    output = PrototypeOutput(torch.zeros(1, 2), similarity.flatten(2), source_indices)
    actual = [term.item() for term in compute_concentration_losses(output, torch.tensor([1]))]
    assert actual == pytest.approx([0.1 * 3.5 / 2, 0.5])


@pytest.mark.parametrize(
    "names",
    [
        ("normal", "mild", "mild to moderate", "moderate", "severe"),
        ("no_AS", "early_AS", "significant_AS"),
        ("non-MI", "MI"),
        ("grade 0", "grade 2", "grade 10"),
        ("none", "amyloid", "nodular"),
        ("absent", "mild"),
        ("not as", "as"),
    ],
)
def test_inferred_classes_start_with_healthy_class(names):
    studies = [Study("", "", None, (), category=name) for name in sorted(names)]
    assert categories.infer_class_names(studies) == names


def test_ambiguous_healthy_class_is_rejected():
    for names in (("a", "b"), ("non-ischaemic", "normal", "ischaemic")):
        with pytest.raises(UserError, match="which category is the healthy one"):
            categories.infer_class_names([Study("", "", None, (), category=name) for name in names])


def test_aggregation_averages_logits_before_softmax():
    clips = pd.DataFrame(
        {
            "id": "a",
            "patient": "a",
            "video": [0, 1],
            "clip": 0,
            "logit_x": [9.0, -1],
            "logit_y": [0.0, 1],
        }
    )
    task = replace(EF, aggregation=Aggregation(logits={"logit_x": "x", "logit_y": "y"}))
    study = task.aggregate_studies(task.aggregate_videos(clips)[0])
    assert study.loc[0, ["x", "y"]].tolist() == pytest.approx(softmax([4, 0.5]))


def test_adjacent_phantom_grades_overlap_in_valve_opening():
    rng = np.random.default_rng(0)
    opening = np.array(
        [[Valve.create_random(grade, rng).opening for _ in range(300)] for grade in range(4)]
    )
    assert (np.diff(opening.mean(1)) < -0.2).all()
    assert (opening.min(1)[:-1] < opening.max(1)[1:]).all()


@pytest.mark.parametrize(
    ("experiment", "dataset"), [("stenosis-demo", "manifest"), ("demo", "echonet-dynamic")]
)
def test_prototypes_preserve_predictions_and_store_only_parameters(
    experiment, dataset, phantoms, tiny_model_args, tmp_path
):
    flags = [f"gemtrans/{experiment}", *tiny_model_args["gemtrans"]]
    flags += ["--data.root", phantoms[dataset], "--out", tmp_path]
    baseline_run = workflows.train(*flags, "--model.prototype_epochs", 0)
    run = workflows.train(*flags, "--model.prototype_epochs", 7)
    expected = pd.read_csv(baseline_run / "predictions.csv")
    assert pd.read_csv(run / "predictions.csv")[expected.columns].equals(expected)
    metrics = json.loads((run / "metrics.json").read_text())["metrics"]
    assert {"accuracy_patches", "accuracy_frames"} < metrics.keys()

    report = (run / "report.html").read_text()
    assert "Below each is the training frame" in report
    for caption in ("Cyan is the traced cavity", "ED and ES are the frames labelled"):
        assert (caption in report) == (dataset == "echonet-dynamic")  # stenosis has neither label

    state_dict = checkpoint.read_checkpoint(run / "checkpoints" / "best.ckpt")["state_dict"]
    for level in ("patches", "frames"):
        keys = set(state_dict["_extra_state"][level])
        assert keys == {"local", "whole", "project.weight", "project.bias"}

    exemplars = pd.read_csv(run / "prototypes.csv", dtype=str)
    split = pd.read_csv(run / "split.csv", dtype=str)
    assert set(exemplars.id) <= set(split.id[split.split == "train"])
    if dataset == "manifest":
        manifest = pd.read_csv(phantoms[dataset] / "manifest.csv", dtype=str)
        grades = manifest.groupby("study").category.first()
        assert grades[exemplars.id].tolist() == exemplars["class"].tolist()


def test_ef_model_fine_tunes_to_two_custom_classes(trained_run_directory, copy_phantoms, tmp_path):
    manifest_path = copy_phantoms("manifest") / "manifest.csv"
    rows = pd.read_csv(manifest_path, dtype=str)
    names = rows.category.map(lambda grade: "healthy" if grade in ("normal", "mild") else "=$a^$")
    rows.assign(category=names).to_csv(manifest_path, index=False)
    initial_path = trained_run_directory / "checkpoints" / "best.ckpt"
    flags = ["--data", "manifest", "--data.root", manifest_path, "--out", tmp_path]
    flags += ["--model.target", "category", "--model.views", "[PLAX,PSAX]"]
    flags += ["--model.mask_weight", 0, "--model.monitor", "accuracy", "--model.lr", 1e-12]
    flags += ["--init-from", initial_path]
    run = workflows.train(trained_run_directory / "config.yaml", *flags)
    fine_tuned_path = run / "checkpoints" / "best.ckpt"
    initial = checkpoint.read_checkpoint(initial_path)
    fine_tuned = checkpoint.read_checkpoint(fine_tuned_path)
    assert list(fine_tuned["hyper_parameters"]["classes"]) == ["healthy", "=$a^$"]
    key = "encoder.temporal.positions"
    torch.testing.assert_close(initial["state_dict"][key], fine_tuned["state_dict"][key])
    assert set(pd.read_csv(run / "predictions.csv").category_true) == {"healthy", "'=$a^$"}

    rows.to_csv(manifest_path, index=False)
    with pytest.raises(UserError, match="not one of the model's classes"):
        workflows.test("--config", run / "config.yaml", "--ckpt_path", fine_tuned_path)


def test_copied_model_has_independent_prototypes():
    model = GEMTrans(backbone="test_vit", pretrained=False, size=8, patch_size=4)
    model.estimator.levels = {"frames": Prototypes("frames", 6, class_count=4)}
    copied = copy.deepcopy(model)
    torch.testing.assert_close(copied.get_extra_state(), model.get_extra_state())
    copied.estimator.reset()
    assert set(model.get_extra_state()) == {"frames"}


def test_copied_model_derives_class_index_from_ef():
    model = GEMTrans(backbone="test_vit", pretrained=False, size=8, patch_size=4)
    study = Study("", "", None, (), ef=40.0)
    assert get_class_index(study, copy.deepcopy(model).classes) == 2
