"""Grad-CAM (Selvaraju et al., ICCV 2017)."""

import numpy as np
from torch import Tensor


def compute_grad_cam(feature_maps: Tensor, gradients: Tensor) -> np.ndarray:
    """Compute how much each position of the feature maps increases a score.

    Args:
        feature_maps: (N, C, G, G) activations.
        gradients: (N, C, G, G) gradients of the score with respect to `feature_maps`.

    Returns:
        (N, G, G) heatmaps in [0, 1], normalized by the maximum over all N.
    """
    channel_weights = gradients.mean((2, 3), keepdim=True)
    heatmaps = (feature_maps * channel_weights).sum(1).relu().detach().float()
    return (heatmaps / heatmaps.max().clamp(min=1e-12)).cpu().numpy()
