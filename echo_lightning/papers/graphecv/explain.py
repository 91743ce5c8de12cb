"""The figure of the graph's nodes."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from skimage.segmentation import find_boundaries

from echo_lightning.evaluation.pictures import Picture
from echo_lightning.papers.graphecv.inference import SegmentationInference
from echo_lightning.training.ventricle import figures

REJECTED_COLOR = "#ff4d6d"


def plot_nodes(inferences: Sequence[SegmentationInference]) -> Picture:
    """Show which of the proposed regions the graph classifies as cavity."""
    caption = (
        "The regions that the segmenter proposed. The graph keeps the yellow ones and drops the "
        "red."
    )
    if any(inference.recording.masks for inference in inferences):
        caption += " Cyan is the tracing."
    panels = figures.select_panels(inferences)
    return figures.plot_panels("The graph's nodes", caption, panels, _draw_nodes)


def _draw_nodes(axes: Axes, inference: SegmentationInference, frame: int) -> None:
    """Overlay the nodes of `frame`, colored by their predicted class."""
    nodes = inference.propose_nodes(frame)
    header = inference.recording.header
    node_colors = [
        to_rgba(figures.PREDICTION_COLOR if keep else REJECTED_COLOR, 0.3)
        for keep in inference.classify_nodes(frame, nodes)
    ]
    nodes = nodes.repeat(4, 0).repeat(4, 1)  # for finer borders
    colors = np.array([(0, 0, 0, 0), *node_colors], float)[nodes]
    colors[find_boundaries(nodes, mode="inner"), 3] = 0.9
    extent = (-0.5, header.width - 0.5, header.height - 0.5, -0.5)
    axes.imshow(colors, extent=extent, aspect=axes.get_aspect())
    if nodes.any():  # zoom in, because the nodes are small
        rows, columns = (indices / len(nodes) for indices in nodes.nonzero())
        axes.set_xlim((columns.min() - 0.06) * header.width, (columns.max() + 0.06) * header.width)
        axes.set_ylim((rows.max() + 0.03) * header.height, (rows.min() - 0.03) * header.height)
    figures.draw_tracing(axes, inference, frame)
