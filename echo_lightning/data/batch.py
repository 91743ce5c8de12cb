"""The contents of a sample and of a batch, and the function that collates samples."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from echo_lightning.data.study import Recording, Study
from echo_lightning.data.workers import SHARED_MEMORY_HINT
from echo_lightning.errors import UserError

OBJECT_KEYS = ("study", "recordings")


class Batch(TypedDict):
    """N samples, each with one clip of each of K views, with T frames of S × S pixels.

    K is `len(inputs.views)`, multiplied by `inputs.clips_per_view` in training. T is
    `inputs.frames`, except that it is 2 for `pairs` sampling in training, and the length of the
    longest view for full videos. S is `inputs.size`, or 0 if decoding is disabled.

    Attributes:
        study: (N,) object array of `Study`.
        recordings: (N, K) object array of `Recording`; None for a missing view.
        whole: (N,) bool; whether the sample contains every frame of its videos.
        frames: (N, K, T, S, S) uint8 gray levels from 0 to 255; 0 where padded.
        valid: (N, K, T) bool; False for padded frames and missing views.
        index: (N, K, T) int64 frame indices in the recording; -1 where padded.
        phases: (N, K, 2) int64 positions of ED and ES along T; -1 if outside the clip.
        masks: (N, K, M, S, S) uint8 label maps: 0 background, 1 cavity, 2 wall, 3 atrium. M is 2
            (ED and ES), except that it is T for `traced` sampling, and 0 for `marked` and `pairs`
            sampling and for full videos.
        traced: (N, K, M) bool; whether each of `masks` is annotated. Other masks are all 0.
        placement: (N, K, 2, 3) float32 affine transform from (x, y) pixels of the recording to
            (x, y) pixels of `frames`, including cropping, resizing and augmentation.
        landmarks: (N, K, 4, 2) float32 caliper landmarks of the first frame, as (x, y) pixels of
            `frames`; NaN where missing.
        absent: (N, K, 4) bool; whether a landmark is annotated as outside the image.
        ef: (N,) float32 ejection fraction in percent; NaN if unknown.
        video: (N,) int64 index of the study's video, or combination of videos. Evaluation only.
        clip: (N,) int64 index of the clip within that video. Evaluation only.
        model_frames: The original `frames`, in a batch whose `frames` are masked for display.
            Read it with `display.get_model_frames`.
    """

    study: NDArray[np.object_]
    recordings: NDArray[np.object_]
    whole: Tensor
    frames: Tensor
    valid: Tensor
    index: Tensor
    phases: Tensor
    masks: Tensor
    traced: Tensor
    placement: Tensor
    landmarks: Tensor
    absent: Tensor
    ef: Tensor
    video: NotRequired[Tensor]
    clip: NotRequired[Tensor]
    model_frames: NotRequired[Tensor]


class RecordingList(list[Recording | None]):
    """The recording of each view of a sample. `default_collate` would transpose a plain list."""


class Sample(TypedDict):
    """One item of a dataset: the entries of `Batch` without the N axis, as NumPy arrays."""

    study: Study
    recordings: RecordingList
    whole: bool
    frames: NDArray[np.uint8]
    valid: NDArray[np.bool_]
    index: NDArray[np.int64]
    phases: NDArray[np.int64]
    masks: NDArray[np.uint8]
    traced: NDArray[np.bool_]
    placement: NDArray[np.float32]
    landmarks: NDArray[np.float32]
    absent: NDArray[np.bool_]
    ef: np.float32
    video: NotRequired[int]
    clip: NotRequired[int]


def collate_samples(samples: Sequence[Mapping[str, Any]]) -> Batch:
    """Stack samples into a batch.

    PyTorch's default `collate_fn` returns the same values. This function also reports exhausted
    shared memory in a worker as an error that names the fix.

    Args:
        samples: N items of type `Sample`, with equal shapes.

    Returns:
        The batch. Arrays and numbers become tensors; studies and recordings become object arrays.

    Raises:
        UserError: If the batch does not fit in shared memory.
    """
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    objects = {key: _collate_objects(columns.pop(key)) for key in OBJECT_KEYS}
    try:
        tensors = {key: default_collate(values) for key, values in columns.items()}
        if get_worker_info():
            # Otherwise the queue's feeder thread shares them, and a failure there hangs the loader.
            tensors = {key: tensor.share_memory_() for key, tensor in tensors.items()}
    except RuntimeError as error:
        if "No space left on device" not in str(error):
            raise
        raise UserError(f"a batch does not fit in shared memory; {SHARED_MEMORY_HINT}") from error
    return cast(Batch, objects | tensors)


def _collate_objects(values: Sequence[Any], *, collate_fn_map: Any = None) -> NDArray[np.object_]:
    """Stack `values` in an object array, which Lightning does not traverse to move tensors.

    `collate_fn_map` is unused; `default_collate` passes it to every registered function.
    """
    return np.array(values, object)


# The documentation of `default_collate` names this registry as the way to support further types.
default_collate_fn_map[Study] = _collate_objects
default_collate_fn_map[RecordingList] = _collate_objects
