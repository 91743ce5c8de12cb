"""Regression metrics, computed by torchmetrics in float64.

Each function takes `predictions` and `targets` of shape (..., N) and returns shape (...). The
leading dimensions become the outputs of a multi-output regression, so one call evaluates a whole
batch of bootstrap resamples.
"""

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional import regression

from echo_lightning.evaluation.task import FloatArray

# `r2_score` treats a sum of squares below 1e-4 as zero. R² is invariant to affine maps, so the
# inputs are rescaled to this target range, at which that tolerance is negligible.
R2_TARGET_RANGE = 1e4


def compute_mae(predictions: FloatArray, targets: FloatArray) -> FloatArray:
    """Compute the mean absolute error."""
    inputs = _to_multioutput(predictions, targets)
    errors = regression.mean_absolute_error(*inputs, num_outputs=inputs[0].shape[1])
    return errors.numpy().reshape(targets.shape[:-1])


def compute_bias(predictions: FloatArray, targets: FloatArray) -> FloatArray:
    """Compute the mean of prediction minus target, which torchmetrics does not provide."""
    return (predictions - targets).mean(axis=-1)


def compute_rmse(predictions: FloatArray, targets: FloatArray) -> FloatArray:
    """Compute the root mean squared error."""
    inputs = _to_multioutput(predictions, targets)
    errors = regression.mean_squared_error(*inputs, squared=False, num_outputs=inputs[0].shape[1])
    return errors.numpy().reshape(targets.shape[:-1])


def compute_r2(predictions: FloatArray, targets: FloatArray) -> FloatArray:
    """Compute the coefficient of determination; NaN where the targets are constant."""
    target_range = np.ptp(targets, axis=-1)
    is_defined = target_range > 0
    r2 = np.full(is_defined.shape, np.nan)
    if is_defined.any():
        offset = targets[is_defined][:, :1]
        scale = R2_TARGET_RANGE / target_range[is_defined][:, None]
        inputs = _to_multioutput(
            (predictions[is_defined] - offset) * scale, (targets[is_defined] - offset) * scale
        )
        r2[is_defined] = regression.r2_score(*inputs, multioutput="raw_values").numpy()
    return r2


def compute_pearson_correlation(predictions: FloatArray, targets: FloatArray) -> FloatArray:
    """Compute Pearson's r; NaN where either input is constant or contains NaN."""
    is_defined = (np.ptp(predictions, axis=-1) > 0) & (np.ptp(targets, axis=-1) > 0)
    correlation = np.full(is_defined.shape, np.nan)
    if is_defined.any():
        inputs = _to_multioutput(predictions[is_defined], targets[is_defined])
        correlation[is_defined] = regression.pearson_corrcoef(*inputs).numpy()
    return correlation


def _to_multioutput(predictions: FloatArray, targets: FloatArray) -> tuple[Tensor, Tensor]:
    """Convert (..., N) arrays to the (N, outputs) float64 tensors that torchmetrics takes."""
    row_count = targets.shape[-1]
    return (
        torch.tensor(predictions.reshape(-1, row_count), dtype=torch.float64).T,
        torch.tensor(targets.reshape(-1, row_count), dtype=torch.float64).T,
    )
