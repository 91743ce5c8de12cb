"""The wall motion of one video, from the segmenter's logits or from reference masks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from echo_lightning.cardiac import ejection, wall
from echo_lightning.cardiac.masks import Mask, MeasurementError, get_largest_component
from echo_lightning.cardiac.motion import Motion
from echo_lightning.data.study import WALL, Recording
from echo_lightning.data.transforms import resize_masks
from echo_lightning.evaluation.segmentation import convert_logits_to_mask
from echo_lightning.evaluation.structures import LabelMap

GRID = (224, 224)  # the paper's image size for motion, independent of the model's size
Logits = NDArray[np.float32]


@dataclass(eq=False)
class WallMotionInference:
    """The lazily computed wall masks, beat and motion of one recording."""

    recording: Recording
    logits: (
        dict[int, Logits] | None
    )  # (S, S) for the wall, by frame; None to use the reference masks
    points: int  # on each segment's boundary
    ratios: Sequence[float]  # the relative lengths of the segments
    is_repeated: bool = False  # see `RecordingFrames`
    # (S, S) logits of the other predicted structures, by annotated frame and then by label.
    auxiliary_logits: dict[int, dict[int, Logits]] = field(default_factory=dict)

    @property
    def frames(self) -> list[int]:
        """The indices of the frames that have a wall mask."""
        return sorted(self.recording.masks if self.logits is None else self.logits)

    def get_mask(self, frame: int, shape: tuple[int, ...] = GRID) -> Mask:
        """Return the cleaned wall mask. `shape` applies only to predicted masks."""
        if self.logits is not None:
            return wall.clean_mask(convert_logits_to_mask(self.logits[frame], shape))
        return wall.clean_mask(resize_masks(self.recording.read_mask(frame)[None], GRID)[0] == WALL)

    @cached_property
    def label_maps(self) -> dict[int, LabelMap]:
        """The predicted labels of each annotated frame, at the resolution of its annotation."""
        return {
            frame: self._predict_label_map(frame, self.recording.read_mask(frame).shape)
            for frame in self.logits or ()
            if frame in self.recording.masks
        }

    @property
    def beat(self) -> list[int]:
        """The indices of the frames in which motion is measured, starting at ED."""
        return self._beat_and_warning[0]

    @cached_property
    def _beat_and_warning(self) -> tuple[list[int], str]:
        """The frames of one beat from ED, by the labels or the cavity area, and any warning."""
        frames = self.frames
        ed = self.recording.ed
        es = self.recording.es
        warning = ""
        if self.recording.cycle or len(frames) < 2:
            return frames, ""
        if ed is None or es is None:
            beats, warning = ejection.select_beats(
                np.array([self._compute_cavity_area(frame) for frame in frames])
            )
            if not beats:
                return frames, ""  # `result` reports which masks are invalid
            ed, es = (frames[index] for index in beats[0])
        ordered = frames if ed < es else frames[::-1]
        return [frame for frame in ordered if min(ed, es) <= frame <= max(ed, es)], warning

    @cached_property
    def result(self) -> tuple[Motion | None, str]:
        """The motion and any warning, or None and the cause of the failure."""
        if not self.frames:
            return None, "it has no wall masks, and no segmenter was trained"
        try:
            motion = Motion.of(map(self.get_mask, self.beat), None, self.points, self.ratios)
            return motion, self._beat_and_warning[1]
        except MeasurementError as error:
            return None, str(error)

    def _predict_label_map(self, frame: int, shape: tuple[int, ...]) -> LabelMap:
        """Combine the structures in an (H, W) map whose wall is exactly that of `get_mask`."""
        assert self.logits is not None
        label_map = np.zeros(shape, np.uint8)
        is_wall = self.get_mask(frame, shape)
        auxiliary_logits = self.auxiliary_logits.get(frame)
        if auxiliary_logits:
            class_logits = (self.logits[frame], *auxiliary_logits.values())
            probabilities = expit([cv2.resize(logits, shape[::-1]) for logits in class_logits])
            # At a border, two structures can both be below 0.5. Their sum leaves no gap there.
            is_auxiliary = (probabilities.sum(axis=0) > 0.5) & ~is_wall
            class_indices = probabilities[1:].argmax(axis=0)
            for index, label in enumerate(auxiliary_logits):
                label_map[get_largest_component(is_auxiliary & (class_indices == index))] = label
        label_map[is_wall] = WALL
        return label_map

    def _compute_cavity_area(self, frame: int) -> float:
        """Return the area in pixels that the wall encloses, or NaN if its mask is invalid."""
        try:
            return wall.Wall.from_mask(self.get_mask(frame)).cavity_area
        except MeasurementError:
            return np.nan
