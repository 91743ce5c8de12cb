"""Transfers between the host and the device that do not wait for the device's queued work.

`tensor[mask]` waits, because the size of its result depends on values on the device. So does
`torch.tensor(values, device=...)`, which is a blocking copy.
"""

from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

HOST_MASK_KEYS = ("valid", "traced")
_host_masks = WeakIdKeyDictionary()  # {device tensor: array}; an entry is freed with its batch


def transfer_batch(batch: Any, device: torch.device) -> Any:
    """Move `batch` to `device`, and keep the host copies of its masks for `get_host_mask`."""
    device_batch = move_data_to_device(batch, device)
    for key in HOST_MASK_KEYS if isinstance(batch, dict) else ():
        if key in batch and batch[key].is_cpu:
            _host_masks[device_batch[key]] = batch[key].numpy()
    return device_batch


def get_host_mask(mask: Tensor) -> NDArray[np.bool_]:
    """Return `mask` as an array. This synchronizes unless `transfer_batch` moved that tensor."""
    return _host_masks[mask] if mask in _host_masks else mask.cpu().numpy()


def copy_to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy a sequence, an array or a CPU tensor to `device` asynchronously."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def select_rows(values: Tensor, host_mask: NDArray[np.bool_]) -> Tensor:
    """Return `values[host_mask]`, for a mask of the leading axes. It may be a view of `values`."""
    rows = values.flatten(0, host_mask.ndim - 1)
    if host_mask.all():
        return rows
    return rows.index_select(0, copy_to_device(np.flatnonzero(host_mask), values.device))


def scatter_rows(rows: Tensor, host_mask: NDArray[np.bool_]) -> Tensor:
    """Invert `select_rows`, with zeros where `host_mask` is False."""
    if not host_mask.all():
        indices = copy_to_device(np.flatnonzero(host_mask), rows.device)
        rows = rows.new_zeros(host_mask.size, *rows.shape[1:]).index_copy(0, indices, rows)
    return rows.unflatten(0, host_mask.shape)
