"""GraphECV's inference on one video: logits, nodes, node labels and masks."""

from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from echo_lightning.cardiac.masks import Mask, get_largest_component
from echo_lightning.data.study import CAVITY
from echo_lightning.data.transforms import resize_masks
from echo_lightning.evaluation.segmentation import convert_logits_to_mask
from echo_lightning.papers.graphecv import features, proposals
from echo_lightning.papers.graphecv.graph import Graph
from echo_lightning.papers.graphecv.proposals import NodeMap, Proposals
from echo_lightning.training.ventricle.inference import VentricleInference

MIN_SIGNAL = 1e-9  # a smaller magnitude means that no label propagated to the node


@dataclass(frozen=True)
class NodeSettings:
    """The proposal method and the features of the graph's nodes."""

    kind: Proposals
    gamma: features.Gamma
    uses_confidence: bool  # the segmenter's mean logit is one more feature


@dataclass(eq=False)
class SegmentationInference(VentricleInference):
    """A `VentricleInference` whose cavity masks the graph can refine.

    Attributes:
        settings: How nodes are proposed and described.
        graph: The fitted graph, if any.
        variant: The source of the masks: the `segmenter`, its `largest` component, the `graph`,
            or an `oracle` that labels the nodes from the annotation.
    """

    settings: NodeSettings
    graph: Graph | None = None
    variant: str = "segmenter"
    _predicted_labels: dict[int, NDArray[np.bool_]] = field(default_factory=dict)

    def select_variant(self, variant: str) -> Self:
        """Return a copy that predicts the masks of `variant`, and shares the cached results."""
        inference = copy(self)
        inference.variant = variant
        return inference

    def propose_nodes(self, frame: int) -> NodeMap:
        return proposals.propose_nodes(self.get_logits(frame), self.settings.kind)

    def compute_features(self, frame: int, nodes: NodeMap) -> torch.Tensor:
        """Return the (N, F) features of a frame's N ≥ 1 nodes."""
        # The first frame has no previous one, and takes the next.
        previous = self.frames[frame - 1 if frame else min(1, len(self.frames) - 1)]
        table = features.compute_node_features(
            nodes, self.frames[frame], previous, self._median, self.settings.gamma
        )
        if self.settings.uses_confidence:
            # Without tanh, the large logits of confident regions would set the column's scale.
            confidence = np.tanh(proposals.compute_mean_logits(nodes, self.get_logits(frame)) / 2)
            table = np.column_stack([table, confidence])
        return torch.from_numpy(table).float()

    def compute_node_labels(self, frame: int, nodes: NodeMap) -> NDArray[np.bool_]:
        """Return whether each node is cavity according to the annotation."""
        target = resize_masks(self.recording.read_mask(frame)[None], nodes.shape)[0] == CAVITY
        return proposals.label_nodes(nodes, target, self.settings.kind)

    def classify_nodes(self, frame: int, nodes: NodeMap) -> NDArray[np.bool_]:
        """Predict whether each node is cavity: by the graph, or without a signal by the logits."""
        if frame not in self._predicted_labels:
            is_cavity = proposals.compute_mean_logits(nodes, self.get_logits(frame)) > 0
            if self.graph and len(is_cavity):
                signal = self.graph.predict_signal(self.compute_features(frame, nodes)).numpy()
                is_cavity = np.where(np.abs(signal) > MIN_SIGNAL, signal > 0, is_cavity)
            self._predicted_labels[frame] = is_cavity
        return self._predicted_labels[frame]

    def predict_mask(self, frame: int) -> Mask:
        variant = self.variant
        logits = self.get_logits(frame)
        if variant in ("graph", "oracle"):
            nodes = self.propose_nodes(frame)
            get_labels = self.classify_nodes if variant == "graph" else self.compute_node_labels
            logits = proposals.apply_node_labels(logits, nodes, get_labels(frame, nodes))
        mask = convert_logits_to_mask(logits, self.recording.header.shape)
        return get_largest_component(mask) if variant == "largest" else mask

    @cached_property
    def _median(self) -> NDArray[np.floating]:
        return np.median(self.frames, axis=0)
