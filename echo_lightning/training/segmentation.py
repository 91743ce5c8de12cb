"""The base class of models that segment single frames."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from echo_lightning.cardiac.masks import ATRIUM, CAVITY, WALL
from echo_lightning.data.batch import Batch
from echo_lightning.data.display import get_model_frames
from echo_lightning.data.study import Recording
from echo_lightning.nn import tta
from echo_lightning.nn.segmentation_losses import encode_one_hot
from echo_lightning.nn.transfer import get_host_mask, select_rows
from echo_lightning.training.export_spec import ExportSpec
from echo_lightning.training.mask_quality import QUALITY_FRAME_COUNT, compute_mask_signals
from echo_lightning.training.module import EchoModule
from echo_lightning.training.quality import QualitySignals
from echo_lightning.training.steps import require_finite

InferenceT = TypeVar("InferenceT")
MAX_FRAMES_PER_BATCH = 16  # makes the network's memory use independent of the video length
STRUCTURE_NAMES = {CAVITY: "left-ventricular cavity", WALL: "myocardium", ATRIUM: "left atrium"}


class RecordingFrames(NamedTuple):
    """The frames of one recording in an evaluation sample."""

    recording: Recording
    frames: Tensor  # (T, S, S) uint8; a copy without padding
    frame_indices: list[int]  # in the recording
    is_full_video: bool  # False in validation between epochs
    is_repeated: bool  # already scored, and paired here with a later video of another view


class SegmentationModule(EchoModule, Generic[InferenceT]):
    """An `EchoModule` that segments each frame independently.

    A subclass sets the attributes, and implements `infer_recording`, `losses` and `predict`.
    `predict` calls `infer_sample`. The hooks that may follow it on the same batch, such as
    `explain`, call `get_inferences`, which does not run the network again.

    Attributes:
        network: Maps (N, 1, S, S) images in 0-1 to (N, classes, S, S) logits.
        structures: The mask label of each class, such as `CAVITY`.
        uses_tta: Whether the subclass's predictions use test-time augmentation.
    """

    network: nn.Module
    structures: tuple[int, ...]
    uses_tta = False

    def __init__(self) -> None:
        super().__init__()
        # {frames tensor: {sample index: inferences}}. An entry is freed with its batch.
        self._inference_cache = WeakIdKeyDictionary()

    @abstractmethod
    def infer_recording(self, video: RecordingFrames) -> InferenceT:
        """Return the model's inference result for one recording, such as its masks."""

    def forward(self, frames: Tensor) -> Tensor:
        """Map uint8 (N, S, S) frames to (N, classes, S, S) logits, in `structures` order."""
        return self.network(normalize_frames(frames))

    def select_annotated_frames(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the annotated uint8 (N, S, S) frames and their (N, classes, S, S) targets."""
        is_annotated = get_host_mask(batch["traced"])
        targets = encode_one_hot(select_rows(batch["masks"], is_annotated), self.structures)
        return select_rows(batch["frames"], is_annotated), targets

    @torch.no_grad()
    def segment_frames(self, frames: Tensor, use_tta: bool = False) -> NDArray[np.float32]:
        """Segment any number of frames, in batches and without gradients.

        Args:
            frames: (N, S, S) uint8 frames on the model's device.
            use_tta: Whether to average the logits over `tta.TTA_TRANSFORMS`.

        Returns:
            (N, classes, S, S) logits.
        """
        transforms = tta.TTA_TRANSFORMS if use_tta else ()
        logits = [
            tta.predict_mean_logits(self.network, normalize_frames(chunk), transforms).cpu()
            for chunk in frames.split(MAX_FRAMES_PER_BATCH // (1 + len(transforms)))
        ]
        return require_finite(torch.cat(logits), "mask").numpy()

    def infer_sample(self, batch: Batch, sample_index: int = 0) -> list[InferenceT]:
        """Run `infer_recording` on each view of a sample, and cache the results."""
        inferences = [self.infer_recording(video) for video in iter_recordings(batch, sample_index)]
        self._inference_cache[get_model_frames(batch)] = {sample_index: inferences}
        return inferences

    def get_inferences(self, batch: Batch, sample_index: int = 0) -> list[InferenceT]:
        """Return the result of the latest `infer_sample` on this sample, or else compute it."""
        cached = self._inference_cache.get(get_model_frames(batch), {})
        return cached.get(sample_index) or self.infer_sample(batch, sample_index)

    def measure_quality(self, batch: Batch) -> list[QualitySignals]:
        return measure_mask_quality(self.network, batch)

    def get_export_spec(self) -> ExportSpec:
        """Export the logits of single frames, without test-time augmentation."""
        annotated_labels = self.metadata.baseline.get("structure_masks", self.structures)
        channels = []
        for index, label in enumerate(self.structures):
            note = "" if label in annotated_labels else " (not trained)"
            channels.append(f"{index}: {STRUCTURE_NAMES.get(label, f'label {label}')}{note}")
        stages = ["Resizing of the logits to the recording, thresholding and mask cleanup"]
        if self.uses_tta:
            stages.insert(0, "Test-time augmentation of the measured frames")
        if "ef_method" in self.hparams:
            stages.append("Beat detection, volumes by Simpson's discs or area-length, and EF")
        description = "One logit per structure and pixel, positive inside the structure. Channel "
        return ExportSpec(
            lambda frames: {"logits": self(frames)},
            {"logits": description + "; ".join(channels)},
            tuple(stages),
            takes_single_frames=True,
        )

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_inference_cache"]  # weak references cannot be pickled
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._inference_cache = WeakIdKeyDictionary()


def normalize_frames(frames: Tensor) -> Tensor:
    """Convert uint8 (N, S, S) frames to (N, 1, S, S) images in 0-1."""
    return frames[:, None] / 255


def iter_recordings(batch: Batch, sample_index: int) -> Iterator[RecordingFrames]:
    """Yield the model's input for each view of an evaluation sample, except missing views."""
    study = batch["study"][sample_index]
    video_index = int(batch["video"][sample_index])
    for view_index, recording in enumerate(batch["recordings"][sample_index]):
        if recording is not None:
            is_valid = batch["valid"][sample_index, view_index]
            yield RecordingFrames(
                recording,
                frames=get_model_frames(batch)[sample_index, view_index, is_valid],
                frame_indices=batch["index"][sample_index, view_index, is_valid].tolist(),
                is_full_video=bool(batch["whole"][sample_index]),
                is_repeated=video_index >= len(study.get_recordings(recording.view)),
            )


@torch.no_grad()
def measure_mask_quality(network: tta.Segmenter, batch: Batch) -> list[QualitySignals]:
    """Compute the quality signals of each video in `batch`, from evenly spaced frames."""
    signals = []
    for sample_index in range(len(batch["study"])):
        for video in iter_recordings(batch, sample_index):
            if video.is_repeated or not video.recording.files:
                continue
            indices = torch.linspace(0, len(video.frames) - 1, QUALITY_FRAME_COUNT).round().long()
            images = normalize_frames(video.frames[indices.unique()])
            checks_orientation = not video.recording.is_orientation_known
            values = compute_mask_signals(network, images, checks_orientation)
            signals.append(QualitySignals(video.recording, values))
    return signals
