"""Checks of the open files and shared memory that DataLoader workers need to transfer batches."""

import shutil
import sys

from echo_lightning.data import cache
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import PHASES
from echo_lightning.errors import require

BASE_FILE_COUNT = 64
FILES_PER_WORKER = 64  # pipes for each loader, and a descriptor for each tensor in flight
BATCHES_PER_WORKER = 2  # the DataLoader's prefetch_factor
SHARED_MEMORY_HINT = (
    "enlarge /dev/shm (for Docker, --shm-size 8g), or lower --data.num_workers; 0 needs none"
)


def require_resources(worker_count: int, batch_size: int, inputs: Inputs) -> None:
    """Check that workers have enough resources, since they would otherwise hang or crash later.

    The soft limit of open files is increased if it is too low.

    Args:
        worker_count: Number of workers of each DataLoader.
        batch_size: Number of samples in a batch.
        inputs: Determines the size of a sample.

    Raises:
        UserError: If the hard limit of open files or the free shared memory is too small.
    """
    if not worker_count or sys.platform == "win32":
        return
    import resource  # Not available on Windows.

    file_count = BASE_FILE_COUNT + FILES_PER_WORKER * worker_count
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    require(
        not 0 <= hard_limit < file_count,  # A negative limit means unlimited.
        f"{worker_count} loader workers need {file_count} open files, but `ulimit -n` allows "
        f"{hard_limit}; raise it, or lower --data.num_workers",
    )
    if 0 <= soft_limit < file_count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (file_count, hard_limit))

    if cache.SHARED_MEMORY_DIRECTORY.is_dir():
        images_per_clip = inputs.frames + len(PHASES)  # The ED and ES masks count as images.
        sample_bytes = len(inputs.views) * inputs.clips_per_view * images_per_clip * inputs.size**2
        required_bytes = BATCHES_PER_WORKER * worker_count * batch_size * sample_bytes
        free_bytes = shutil.disk_usage(cache.SHARED_MEMORY_DIRECTORY).free
        require(
            required_bytes <= free_bytes,
            f"{worker_count} loader workers need {required_bytes / 1e6:.3g} MB of shared memory, "
            f"but {free_bytes / 1e6:.3g} MB is free; {SHARED_MEMORY_HINT}",
        )
