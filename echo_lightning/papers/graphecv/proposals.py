"""The regions of a frame that become nodes, and their reference labels."""

from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.special import logit

from echo_lightning.cardiac.masks import Mask

Proposals = Literal["components", "pieces"]
NodeMap = NDArray[np.int32]  # (H, W): node IDs from 1, and 0 outside the nodes
Logits = NDArray[np.float32]
MIN_BOX_SIZE = 3  # of a component's bounding box, in pixels
MIN_AREA_FRACTION = 0.0005
UNCERTAIN_PROBABILITY = 0.1  # a pixel is uncertain between this and 1 minus this
GRID_SIZE = 8  # cells per axis of the grid that divides the uncertain boundary


def propose_nodes(logits: Logits, kind: Proposals) -> NodeMap:
    """Divide (H, W) `logits` into nodes.

    `components` are the paper's: the connected regions with positive logits. Classifying those
    cannot move a boundary. `pieces` can: they are the confident regions, and the uncertain band
    inside and outside the boundary, divided by a grid.
    """
    if kind == "components":
        return _find_components(logits > 0)
    is_confident = logits > -logit(UNCERTAIN_PROBABILITY)
    height, width = logits.shape
    rows, columns = np.ogrid[:height, :width]
    cell_indices = (rows * GRID_SIZE // height) * GRID_SIZE + columns * GRID_SIZE // width
    is_uncertain = (logits > logit(UNCERTAIN_PROBABILITY)) & ~is_confident
    _, components = cv2.connectedComponents(is_confident.astype(np.uint8))
    # Each grid cell has two IDs after the components': outside the boundary, and inside it.
    boundary_ids = components.max() + 1 + 2 * cell_indices + (logits > 0)
    nodes = np.where(is_uncertain, boundary_ids, components)
    return _renumber_nodes(nodes, np.bincount(nodes.ravel()) > 0)


def label_nodes(nodes: NodeMap, target: Mask, kind: Proposals) -> NDArray[np.bool_]:
    """Label each node as ventricle or background.

    Args:
        nodes: The (H, W) map of N nodes.
        target: The (H, W) reference mask of the cavity.
        kind: `components` uses the paper's thresholds on the IoU with the best matching component
            of `target`, and on the fraction of the node inside `target`. `pieces` uses a majority.

    Returns:
        (N,) booleans, True for ventricle.
    """
    component_count, components = cv2.connectedComponents(target.astype(np.uint8))
    pair_indices = (nodes * component_count + components).ravel()
    # Pixel counts by node ID and component ID. Row 0 and column 0 are the backgrounds.
    contingency = np.bincount(pair_indices, minlength=(nodes.max() + 1) * component_count)
    contingency = contingency.reshape(-1, component_count)
    intersections = contingency[1:, 1:]
    node_areas = contingency[1:].sum(1)
    inside_fraction = intersections.sum(1) / node_areas
    if kind == "pieces":
        return inside_fraction > 0.5
    unions = node_areas[:, None] + contingency[:, 1:].sum(0) - intersections
    iou = (intersections / unions).max(1, initial=0)
    return (
        (iou > 0.25)
        | ((iou > 0.05) & (inside_fraction > 0.45))
        | ((iou > 0.02) & (inside_fraction > 0.9))
    )


def compute_mean_logits(nodes: NodeMap, logits: Logits) -> NDArray[np.float64]:
    """Return the mean logit of each node."""
    sums = np.bincount(nodes.ravel(), weights=logits.ravel())
    areas = np.bincount(nodes.ravel())
    return (sums / areas.clip(1))[1:]


def apply_node_labels(logits: Logits, nodes: NodeMap, is_cavity: NDArray[np.bool_]) -> Logits:
    """Return logits that are positive only on the nodes where `is_cavity` is True.

    Magnitudes are unchanged, which preserves the subpixel boundary position in upsampling.
    """
    return np.where(np.append(False, is_cavity)[nodes], np.abs(logits), -np.abs(logits))


def _find_components(mask: Mask) -> NodeMap:
    """Return the 8-connected components of `mask` that have the minimum area and box size."""
    _, nodes = cv2.connectedComponents(mask.astype(np.uint8))
    box_sizes = np.array([0, *(min(nodes[box].shape) for box in ndimage.find_objects(nodes))])
    has_min_area = np.bincount(nodes.ravel()) >= MIN_AREA_FRACTION * mask.size
    return _renumber_nodes(nodes, has_min_area & (box_sizes >= MIN_BOX_SIZE))


def _renumber_nodes(nodes: NDArray, is_retained: NDArray[np.bool_]) -> NodeMap:
    """Assign consecutive IDs from 1 to the nodes whose `is_retained[id]` is True, 0 to others."""
    is_retained[0] = False
    new_ids = np.where(is_retained, is_retained.cumsum(), 0).astype(np.int32)
    return new_ids[nodes]
