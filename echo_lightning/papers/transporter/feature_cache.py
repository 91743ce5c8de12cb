"""An in-memory cache of each frame's feature maps, reused across epochs and folds."""

import hashlib
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from echo_lightning.papers.transporter.physics import PhysicsFilters

MAX_CACHE_BYTES = 4 * 2**30  # 3,200 frames at the paper's size
ACCELERATOR_BATCH_SIZE = 16


class FeatureMapCache:
    """Feature maps in float16, keyed by a hash of the pixels, so augmented frames do not collide.

    Only frames on the CPU are cached. Hashing those of an accelerator would synchronize the host.

    Args:
        physics: The filters that compute the maps.
        downsample_factor: The kernel size of the average pooling that is applied to the maps.
    """

    def __init__(self, physics: PhysicsFilters, downsample_factor: int) -> None:
        self.physics = physics
        self.downsample_factor = downsample_factor
        self._maps_by_hash: dict[bytes, Tensor] = {}

    def compute_maps(self, frames: Tensor) -> Tensor:
        """Convert (N, S, S) uint8 `frames` to (N, 10, M, M) float16 maps, without the cache."""
        return functional.avg_pool2d(self.physics(frames / 255), self.downsample_factor).half()

    def get_maps(self, frames: Tensor, store: bool) -> Tensor:
        """Return the feature maps of `frames`, computing those that are not cached.

        Args:
            frames: (N, S, S) uint8 gray levels.
            store: Add the computed maps to the cache, until it holds `MAX_CACHE_BYTES`.

        Returns:
            (N, 10, M, M) float32 maps on the device of `frames`, where M is S divided by
            `downsample_factor`. They are rounded to float16 whether or not they are stored.
        """
        with torch.autocast(frames.device.type, enabled=False):  # it cannot concatenate float16
            if frames.is_cpu:
                maps = torch.stack(self._get_cpu_maps(frames, store))
            else:
                maps = torch.cat(list(map(self.compute_maps, frames.split(ACCELERATOR_BATCH_SIZE))))
        return maps.to(torch.float32, memory_format=torch.channels_last)

    def _get_cpu_maps(self, frames: Tensor, store: bool) -> list[Tensor]:
        keys = [hashlib.sha256(frame).digest() for frame in frames.contiguous().numpy()]
        maps_by_hash = {key: self._maps_by_hash[key] for key in keys if key in self._maps_by_hash}
        # The filters are fastest on single frames, whose working set fits in the CPU cache.
        for key, frame in zip(keys, frames.split(1), strict=True):
            if key not in maps_by_hash:
                maps = maps_by_hash[key] = self.compute_maps(frame)[0]
                if store and len(self._maps_by_hash) * maps.nbytes < MAX_CACHE_BYTES:
                    self._maps_by_hash[key] = maps
        return [maps_by_hash[key] for key in keys]


@lru_cache(maxsize=1)
def get_shared_cache(physics: PhysicsFilters, downsample_factor: int) -> FeatureMapCache:
    """Return the process-wide cache. A call with different arguments replaces it."""
    return FeatureMapCache(physics, downsample_factor)
