"""The masks, beats and label maps of one recording, computed on demand from a network's logits."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from echo_lightning.cardiac import ejection, temporal
from echo_lightning.cardiac.beats import Beat
from echo_lightning.cardiac.masks import Mask, MeasurementError, get_dominant_component
from echo_lightning.data.study import CAVITY, Recording
from echo_lightning.evaluation.segmentation import convert_logits_to_mask
from echo_lightning.evaluation.structures import LabelMap
from echo_lightning.media import Frames

Logits = NDArray[np.float32]
MIN_TRACED_CONTRACTION = 0.6  # of the predicted change in area, for traced frames to form a beat


@dataclass(eq=False)
class VentricleInference:
    """The lazily computed segmentation of one recording.

    Logits have the model's image size, and masks have the recording's. A `frame` parameter is an
    index in the recording.

    Attributes:
        recording: The recording.
        frames: (T, S, S) frames: the full video, except in validation between epochs.
        frame_indices: The index in the recording of each of `frames`.
        segment_frames: Returns the (N, classes, S, S) logits at N positions in `frames`. If its
            second argument is False, it skips test-time augmentation.
        class_indices: The class of each label that the network was trained on. The cavity's is 0.
        uses_labeled_phases: Whether to measure at the labeled ED and ES, if there are any.
        is_repeated: See `RecordingFrames`.
        is_smoothed: Whether every mask comes from logits that are regularized over time.
        corrections: A user's label maps by frame, which replace the predicted ones.
        has_corrected_ef: Whether they change the beats, or the cavity at an ED or ES.
    """

    recording: Recording
    frames: Frames
    frame_indices: list[int]
    segment_frames: Callable[[list[int], bool], Logits]
    _: KW_ONLY
    class_indices: dict[int, int] = field(default_factory=lambda: {CAVITY: 0})
    uses_labeled_phases: bool = False
    is_repeated: bool = False
    is_smoothed: bool = False
    corrections: dict[int, LabelMap] = field(default_factory=dict)
    has_corrected_ef: bool = False
    _logits: dict[int, Logits] = field(default_factory=dict)

    @property
    def annotated_frames(self) -> list[int]:
        return [frame for frame in self.recording.masks if frame in self.frame_indices]

    @cached_property
    def video_logits(self) -> Logits:
        """The (T, classes, S, S) logits of a full video, without test-time augmentation."""
        logits = self.segment_frames(self.frame_indices, False)
        if self.is_smoothed:
            return temporal.regularize_logits(logits, self.recording.header.fps)
        return logits

    @cached_property
    def areas(self) -> NDArray[np.float64]:
        """The cavity area of each frame in pixels of `video_logits`."""
        return ejection.compute_area_curve(self.video_logits[:, 0] > 0)

    @cached_property
    def beats(self) -> tuple[list[Beat], str]:
        """The beats, and a warning about them or an empty string."""
        ed, es = self.recording.ed, self.recording.es
        if self.uses_labeled_phases and ed is not None and es is not None:
            return [Beat(ed, es)], ""
        return ejection.select_beats(self.areas, self.recording.header.fps)

    def get_logits(self, frame: int, label: int = CAVITY) -> Logits:
        """Return the (S, S) logits of one structure in `frame`, and cache those of all."""
        if self.is_smoothed:
            return self.video_logits[frame, self.class_indices[label]]
        if frame not in self._logits:
            # The annotated frames are needed later, and one batch is faster.
            missing_frames = sorted({frame, *self.annotated_frames} - self._logits.keys())
            positions = [self.frame_indices.index(index) for index in missing_frames]
            logits = self.segment_frames(positions, True)
            self._logits.update(zip(missing_frames, logits, strict=True))
        return self._logits[frame][self.class_indices[label]]

    def predict_mask(self, frame: int) -> Mask:
        """Return the (H, W) cavity mask of `frame`."""
        mask = convert_logits_to_mask(self.get_logits(frame), self.recording.header.shape)
        return _remove_islands(mask)

    def get_cavity_mask(self, frame: int) -> Mask:
        """Return the (H, W) corrected cavity mask of `frame`, or else the predicted one."""
        if frame in self.corrections:
            return self.corrections[frame] == CAVITY
        return self.predict_mask(frame)

    def predict_label_map(self, frame: int) -> LabelMap:
        """Return the (H, W) labels of all structures in `frame`, with `get_cavity_mask`."""
        if frame in self.corrections:
            return self.corrections[frame]
        logits = {label: self.get_logits(frame, label) for label in self.class_indices}
        return _create_label_map(self.predict_mask(frame), logits)

    def predict_label_maps(self) -> dict[int, LabelMap]:
        """Return the label map of every frame. Only the beats' get test-time augmentation."""
        measured_frames = {frame for beat in self.beats[0] for frame in beat}
        label_maps = {}
        for frame in self.frame_indices:
            if frame in measured_frames or frame in self.corrections:
                label_maps[frame] = self.predict_label_map(frame)
                continue
            logits = {
                label: self.video_logits[frame, index]
                for label, index in self.class_indices.items()
            }
            cavity = convert_logits_to_mask(logits[CAVITY], self.recording.header.shape)
            label_maps[frame] = _create_label_map(_remove_islands(cavity), logits)
        return label_maps

    def apply_corrections(self, label_maps: dict[int, LabelMap]) -> None:
        """Measure a user's label maps in place of the predicted ones.

        The predicted beats whose ED or ES is traced are kept, since an edit to an ES mask would
        otherwise move ES to an unedited frame. If there are none, the traced frames of the largest
        and smallest cavity form a beat, provided that they span most of the predicted contraction.
        """
        self.corrections = label_maps
        predicted_beats, warning = self.beats
        if beats := [beat for beat in predicted_beats if label_maps.keys() & set(beat)]:
            self.beats = (beats, warning)
        elif not (self.uses_labeled_phases and self.recording.labeled_frames):
            areas = {frame: np.sum(labels == CAVITY) for frame, labels in label_maps.items()}
            frames = sorted(areas, key=areas.__getitem__)
            beat = Beat(ed=frames[-1], es=frames[0])
            min_change = 0.0
            if predicted_beats:
                ed_area, es_area = (self.predict_mask(frame).sum() for frame in predicted_beats[0])
                min_change = MIN_TRACED_CONTRACTION * max(ed_area - es_area, 0)
            if areas[beat.ed] - areas[beat.es] > min_change:
                self.beats = ([beat], "")
        self.has_corrected_ef = self.beats[0] != predicted_beats or not all(
            np.array_equal(self.get_cavity_mask(frame), self.predict_mask(frame))
            for beat in predicted_beats
            for frame in beat
        )

    def create_view(self, beats: list[Beat] | None = None) -> ejection.View:
        """Return the cavity masks of `beats`, or by default of every beat."""
        beats = beats or self.beats[0]
        masks = {frame: self.get_cavity_mask(frame) for beat in beats for frame in beat}
        header = self.recording.header
        return ejection.View(
            self.recording.view, masks, beats, header.spacing, self.beats[1], header.pixel_aspect
        )


def _create_label_map(cavity: Mask, logits: dict[int, Logits]) -> LabelMap:
    """Combine an (H, W) cavity mask with the (S, S) logits of every structure, by label."""
    label_map = cavity * np.uint8(CAVITY)
    other_logits = {label: values for label, values in logits.items() if label != CAVITY}
    if not other_logits:
        return label_map
    # At a border, two structures can both be below 0.5. Their sum leaves no gap there.
    foreground_logits = expit(list(logits.values())).sum(axis=0) - 0.5
    is_unassigned = convert_logits_to_mask(foreground_logits, cavity.shape) & ~cavity
    while other_logits:
        label, values = other_logits.popitem()
        mask = is_unassigned
        if other_logits:
            margin = values - np.max(list(other_logits.values()), axis=0)
            mask = is_unassigned & convert_logits_to_mask(margin, cavity.shape)
        is_unassigned = is_unassigned & ~mask
        label_map += _remove_islands(mask) * np.uint8(label)
    return label_map


def _remove_islands(mask: Mask) -> Mask:
    """Keep the largest component if it is dominant. A fragmented mask stays, and is reported."""
    with suppress(MeasurementError):
        return get_dominant_component(mask)
    return mask
