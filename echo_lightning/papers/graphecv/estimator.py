"""The graph that is fitted after the segmenter: node collection, solution and validation."""

import random
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Study
from echo_lightning.evaluation.ef import EF_MAE
from echo_lightning.papers.graphecv.graph import Graph
from echo_lightning.papers.graphecv.inference import SegmentationInference
from echo_lightning.papers.graphecv.metrics import CAVITY_AND_EF, DICE
from echo_lightning.training.estimator import PostFitEstimator
from echo_lightning.training.module import FitStage
from echo_lightning.training.steps import iter_batches

if TYPE_CHECKING:
    from echo_lightning.papers.graphecv.module import GraphECV

# A frame's (N, F) features and (N,) labels: 1 for ventricle, −1 for background, 0 if unknown.
Nodes = tuple[Tensor, Tensor]
# Checkpoints store this text, and `is_fitted` compares with it.
UNFITTED_DESCRIPTION = "No graph has been fitted to this checkpoint"


class GraphEstimator(PostFitEstimator):
    """The graph of the training nodes, and the result of its validation.

    Attributes:
        graph: None before `fit`, or if the labeled nodes are all of one class.
        passed_validation: Whether the graph worsens neither Dice nor EF on validation studies.
        description: The result of `fit`, for reports.
    """

    def __init__(self) -> None:
        self.reset()

    @property
    def is_fitted(self) -> bool:
        return self.description != UNFITTED_DESCRIPTION

    def reset(self) -> None:
        self.graph: Graph | None = None
        self.passed_validation = False
        self.description = UNFITTED_DESCRIPTION

    def fit(self, model: "GraphECV", data: EchoDataModule, fit_stage: FitStage) -> None:
        max_nodes = model.hparams["max_nodes"]
        unlabeled = _iter_inferences(model, data, data.unlabeled_studies)
        nodes = collect_nodes(unlabeled, model.inputs, max_nodes // 2)
        unlabeled_count = sum(len(labels) for _, labels in nodes)
        labeled = _iter_inferences(model, data, data.studies["train"])
        nodes += collect_nodes(labeled, model.inputs, max_nodes - unlabeled_count)
        self.graph, self.description = fit_graph(nodes, model.hparams)
        if self.graph:
            tables = model.over_batches(
                model.predict_dataframe, data, data.studies["val"], "Validating the graph"
            )
            self.passed_validation, comparison = validate_graph(tables)
            self.description += f". On validation it takes {comparison}"

    def state_dict(self) -> dict[str, Any]:
        graph = self.graph.state_dict() if self.graph else None
        return {"graph": graph, "helps": self.passed_validation, "verdict": self.description}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.graph = Graph.from_state_dict(state["graph"]) if state["graph"] else None
        self.passed_validation = state["helps"]
        self.description = state["verdict"]


def _iter_inferences(
    model: "GraphECV", data: EchoDataModule, studies: list[Study]
) -> Iterator[SegmentationInference]:
    """Yield each recording's inference, shuffled because `max_nodes` may exclude later studies."""
    shuffled = random.Random(0).sample(studies, len(studies))
    for batch in iter_batches(model, data, shuffled, "Computing node features"):
        for inference in model.infer_sample(batch):
            if not inference.is_repeated:
                yield inference


def collect_nodes(
    inferences: Iterable[SegmentationInference], inputs: Inputs, node_budget: int
) -> list[Nodes]:
    """Collect the nodes of the training frames, by recording, until `node_budget` is reached."""
    frame_nodes = []
    for inference in inferences:
        if node_budget <= 0:
            break
        for frame in inputs.frame_sampler.select_frames(inference.recording, 0).tolist():
            nodes = inference.propose_nodes(frame)
            if count := int(nodes.max()):
                labels = torch.zeros(count)
                if frame in inference.recording.masks:
                    labels += 2 * torch.from_numpy(inference.compute_node_labels(frame, nodes)) - 1
                frame_nodes.append((inference.compute_features(frame, nodes), labels))
                node_budget -= count
    return frame_nodes


def fit_graph(nodes: list[Nodes], settings: Mapping[str, Any]) -> tuple[Graph | None, str]:
    """Return the graph, or None unless both classes are labeled, and its description."""
    labels = torch.cat([torch.empty(0), *(labels for _, labels in nodes)])
    if not (labels > 0).any() or not (labels < 0).any():
        return None, "There is no graph, because the labelled nodes are not of both classes"
    features = torch.cat([features for features, _ in nodes])
    feature_weights = torch.ones(features.shape[1])
    if settings["confidence_weight"]:  # the confidence is then the last feature
        feature_weights[-1] = settings["confidence_weight"]
    graph = Graph.fit(
        features, labels, settings["k"], settings["epsilon"], settings["alpha"], feature_weights
    )
    return graph, (
        f"The graph has {len(labels):,} training nodes, {labels.count_nonzero():,} of them "
        "labelled, and no node of a scored study"
    )


def validate_graph(tables: Iterable[pd.DataFrame]) -> tuple[bool, str]:
    """Return whether the graph worsens no metric in `tables`, and the comparison as text."""
    videos, _ = CAVITY_AND_EF.aggregate_videos(pd.concat(tables))
    studies = CAVITY_AND_EF.aggregate_studies(videos)
    passed = True
    comparisons = []
    for metric in (DICE, EF_MAE):
        rows = metric.select_rows(studies)
        if not rows.empty:
            segmenter_score, graph_score = (
                metric.create_variant(name, "").evaluate_rows(rows)
                for name in ("segmenter", "graph")
            )
            passed &= (
                graph_score >= segmenter_score
                if metric.higher_is_better
                else graph_score <= segmenter_score
            )
            digits = metric.digits + 1
            comparisons.append(
                f"{metric.name} from {segmenter_score:.{digits}f} to {graph_score:.{digits}f}"
            )
    return passed, " and ".join(comparisons)
