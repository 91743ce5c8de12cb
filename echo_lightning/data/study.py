"""`Study` and `Recording`: the records that every dataset lists and every model is trained on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from echo_lightning import media
from echo_lightning.cardiac.calipers import Calipers
from echo_lightning.cardiac.masks import CAVITY, WALL
from echo_lightning.cardiac.volumes import VolumeMethod
from echo_lightning.data.masks import MaskFile, Outline
from echo_lightning.data.transforms import resize_masks
from echo_lightning.media.labels import read_labels
from echo_lightning.media.sector import Sector, sample_frame_indices

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
STRUCTURES = {"cavity": CAVITY, "wall": WALL}  # mask values by their name in `Inputs.labels`
PHASES = ("ED", "ES")
DIAGNOSES = ("non-MI", "MI")  # values of `Study.category` in myocardial infarction datasets

# Metadata of the fields whose value `Recording.describe_preprocessing` leaves out.
_NOT_IN_CACHE_KEY = {"in_cache_key": False}


@dataclass(frozen=True, eq=False)
class Recording:
    """One video or still image of one view. Frame indices start at 0 and are in temporal order.

    Attributes:
        view: A4C, A2C, PSAX, PLAX, LUNG or WRIST.
        files: One video, or one image per frame. Empty if the recording has only masks.
        is_reversed: Whether the file stores the last frame first.
        ed: Index of the end-diastolic frame.
        es: Index of the end-systolic frame.
        masks: Segmentation masks by frame index.
        calipers: Caliper endpoints by frame index.
        structure_labels_path: A file with a lung or bone label map for each frame, which is all 0
            for a frame that is not annotated.
        cycle: The frame range of one heartbeat in the file, if the recording is limited to it.
        header: Frame count, size and calibration. Dataset validation reads them from the files,
            never from a table.
        spacing: Pixel spacing in mm from a table, for a file that has none.
        annotation_shape: The (H, W) image size that the coordinates in a table refer to.
        sector: The ultrasound sector of a screen capture. If it is set, `header`, `read_frames`
            and `read_mask` refer to the frames as cropped to it.
        first_frame: The index in the file of frame 0, if the header trims the file.
        is_orientation_known: Whether the frames are known to be neither mirrored nor apex down.
        decoded_frames: The result of `read_frames` for all frames, if they are held in memory.
        resized_frames: The same frames, resized for the model.
    """

    view: str
    files: tuple[Path, ...] = field(metadata=_NOT_IN_CACHE_KEY)
    is_reversed: bool = False
    ed: int | None = None
    es: int | None = None
    masks: Mapping[int, Outline | MaskFile] = field(
        default_factory=dict, metadata=_NOT_IN_CACHE_KEY
    )
    calipers: Mapping[int, Calipers] = field(default_factory=dict, metadata=_NOT_IN_CACHE_KEY)
    structure_labels_path: Path | None = field(default=None, metadata=_NOT_IN_CACHE_KEY)
    cycle: range | None = None
    header: media.Header = field(default=media.Header(0, 0, 0))
    spacing: tuple[float, float] | None = None
    annotation_shape: tuple[int, int] | None = None
    sector: Sector | None = field(default=None, metadata=_NOT_IN_CACHE_KEY)
    first_frame: int = 0
    is_orientation_known: bool = field(default=False, metadata=_NOT_IN_CACHE_KEY)
    decoded_frames: media.Frames | None = field(default=None, metadata=_NOT_IN_CACHE_KEY)
    resized_frames: media.Frames | None = field(default=None, metadata=_NOT_IN_CACHE_KEY)

    def read_frames(self, indices: Sequence[int], decoder: media.Decoder = "pyav") -> media.Frames:
        """Decode frames at their original resolution.

        Args:
            indices: T frame indices, in any order and possibly repeated.
            decoder: The library that decodes videos.

        Returns:
            (T, H, W) uint8 grayscale frames; all 0 if the recording has only masks.
        """
        frames = dict(self.iter_frames(indices, decoder))
        return np.array([frames[index] for index in indices])

    def iter_frames(
        self, indices: Sequence[int], decoder: media.Decoder = "pyav"
    ) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Yield each index with its (H, W) grayscale frame, cropped to `sector` if that is set.

        Frames that are decoded from a file are yielded once each, in the order of the file.
        """
        if self.decoded_frames is not None:
            yield from ((index, self.decoded_frames[index]) for index in indices)
        elif not self.files:
            yield from ((index, np.zeros(self.header.shape, np.uint8)) for index in indices)
        else:
            for index, frame in self.iter_uncropped_frames(indices, decoder):
                yield (
                    index,
                    self.sector.crop_frames(frame.gray[None])[0] if self.sector else frame.gray,
                )

    def iter_uncropped_frames(
        self, indices: Sequence[int], decoder: media.Decoder = "pyav", color: bool = False
    ) -> Iterator[tuple[int, media.Frame]]:
        """Yield each distinct index with its uncropped frame, in the order of the file.

        With `color`, a frame also has its RGB pixels, if the file stores them.
        """
        indices = sorted(set(indices), key=self.get_file_index)
        file_indices = [self.get_file_index(index) for index in indices]
        if len(self.files) == 1:
            frames = media.iter_frames(self.files[0], file_indices, decoder, color)
        else:
            paths = (self.files[file_index] for file_index in file_indices)
            frames = (next(media.iter_frames(path, [0], decoder, color)) for path in paths)
        return zip(indices, frames, strict=True)

    def read_for_display(self, indices: Sequence[int]) -> media.Frames:
        """Return (T, H, W) frames that are 0 outside the sector, where text may name a patient."""
        return self.read_frames(indices) * self.display_mask

    @property
    def display_mask(self) -> NDArray[np.uint8]:
        """An (H, W) mask that is 1 for the pixels of `read_frames` that a figure may show."""
        if self.sector:
            return self.sector.crop_to_box(self.sector.mask[None])[0]
        sector = self._detected_sector
        return sector.mask if sector else np.zeros(self.header.shape, np.uint8)

    @cached_property
    def _detected_sector(self) -> Sector | None:
        frames = self.read_frames(sample_frame_indices(self.header.frame_count))
        return Sector.from_frames(frames, self.header.region)

    def describe_preprocessing(self) -> str:
        """Return a cache key for everything that determines the pixels, except the file contents.

        Every field is included unless its metadata excludes it, so a new one cannot be forgotten.
        """
        values = [
            getattr(self, dataclass_field.name)
            for dataclass_field in fields(self)
            if dataclass_field.metadata != _NOT_IN_CACHE_KEY
        ]
        if self.sector:
            values += [self.sector.crop_box, self.sector.screen_shape, self.sector.hull.tolist()]
        return repr(values)

    def get_file_index(self, index: int) -> int:
        """Convert a frame index of the recording to the frame index in its file."""
        if self.is_reversed:
            index = self.header.frame_count - 1 - index
        return self.cycle[index] if self.cycle else self.first_frame + index

    def get_file_points(self, points: np.ndarray) -> np.ndarray:
        """Convert (..., 2) pixel coordinates of the recording to those stored in its file."""
        if self.sector:
            points = points + self.sector.crop_box[:2]
        shape = self.sector.screen_shape if self.sector else self.header.shape
        return self.header.orientation.restore_points(points, shape)

    def attach_header(self, header: media.Header) -> Self:
        """Return a copy with the file's `header`, and labels converted to its trim and orientation.

        The labels of `self` refer to frames and pixels as the file stores them. The trim is
        ignored if a labeled frame is outside it, or if the recording has a cycle or structure
        labels.
        """
        trim = header.trim
        if (
            not trim
            or self.cycle
            or self.structure_labels_path
            or not set(self.labeled_frames) <= set(trim)
        ):
            trim = range(len(self.cycle) if self.cycle else header.frame_count)
        start = trim.start
        return replace(
            self,
            header=replace(header, frame_count=len(trim), spacing=self.spacing or header.spacing),
            first_frame=start,
            ed=None if self.ed is None else self.ed - start,
            es=None if self.es is None else self.es - start,
            masks={frame_index - start: mask for frame_index, mask in self.masks.items()},
            calipers={
                frame_index - start: header.orientation.orient_points(endpoints, header.shape)
                for frame_index, endpoints in self.calipers.items()
            },
        )

    def crop_to_sector(self, sector: Sector | None) -> Self:
        """Return a copy whose frames are cropped to `sector`, or not cropped if it is None."""
        height, width = sector.shape if sector else self.header.shape
        return replace(self, sector=sector, header=replace(self.header, height=height, width=width))

    def read_structure_labels(self) -> dict[int, NDArray[np.uint8]]:
        """Return the (H, W) lung or bone label map of each annotated frame, by frame index."""
        if not self.structure_labels_path:
            return {}
        label_maps = read_labels(
            self.structure_labels_path, range(self.header.frame_count), self.files[0]
        )
        return {index: label_map for index, label_map in enumerate(label_maps) if label_map.any()}

    @property
    def source_paths(self) -> Sequence[Path]:
        """The image files, or the first mask file if the recording has only masks."""
        if self.files:
            return self.files
        mask_paths = [mask.path for mask in self.masks.values() if isinstance(mask, MaskFile)]
        return mask_paths[:1]

    @property
    def labeled_frames(self) -> list[int]:
        """The sorted indices of ED, ES and the frames that have a mask or calipers."""
        indices = (self.ed, self.es, *self.masks, *self.calipers)
        return sorted({index for index in indices if index is not None})

    @property
    def multiclass_mask_frames(self) -> list[int]:
        """The indices of the frames whose mask has cavity and wall, so calipers can be derived."""
        return [index for index, mask in self.masks.items() if mask.label is None]

    def get_phase(self, frame_index: int) -> str:
        """Return "ED" or "ES" for the frame labeled as such, and "" for any other frame."""
        phases_by_frame = dict(zip((self.ed, self.es), PHASES, strict=True))
        return phases_by_frame.get(frame_index, "")

    def get_image_path(self, frame_index: int) -> Path | None:
        """Return the file that holds a frame, or None if the recording has only masks."""
        return self.files[min(frame_index, len(self.files) - 1)] if self.files else None

    def read_mask(self, frame_index: int) -> NDArray[np.uint8]:
        """Return the label map of a frame in `masks`. Its size may differ from the frame's."""
        mask = self.masks[frame_index]
        image_path = self.get_image_path(frame_index)
        if not self.sector:
            return mask.render_labels(self.header.shape, image_path)
        screen_shape = self.sector.screen_shape
        labels = mask.render_labels(screen_shape, image_path)
        # A tracing may extend beyond the sector, so only the crop box applies to it.
        return self.sector.crop_to_box(resize_masks(labels[None], screen_shape))[0]


@dataclass(frozen=True, eq=False)
class Study:
    """One examination: the unit that has one label and gets one prediction.

    Field names are also names of CSV columns and values of `Inputs.labels`.

    Attributes:
        id: An identifier that is unique within the dataset.
        patient: Splits and bootstrap resamples keep all studies of a patient together.
        split: None if the dataset assigns the study to no split.
        recordings: The videos and still images, of any views.
        ef: Ejection fraction in percent.
        category: The class label: a diagnosis or a grade.
        ef_method: The method by which the dataset computes EF from tracings.
        infarcted: The members of `wall.SEGMENTS` that have reduced motion.
        severity: An ordinal grade in addition to `category`, starting at 0.
        source: The site or scanner, a confounder that a classifier may learn instead of disease.
        metadata: Text by name, such as `sex`, that metrics are reported by; empty if it is
            missing. It is not a label, and is never a model input.
    """

    id: str
    patient: str
    split: Split | None
    recordings: tuple[Recording, ...]
    ef: float | None = None
    category: str | None = None
    ef_method: VolumeMethod = "textbook"
    infarcted: tuple[int, ...] | None = None
    severity: int | None = None
    source: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)

    def has_label(self, label: str) -> bool:
        """Return whether the study has `label`: a key of `STRUCTURES`, "landmarks" or a field."""
        if label in STRUCTURES:
            masks = (mask for recording in self.recordings for mask in recording.masks.values())
            return any(mask.label in (None, STRUCTURES[label]) for mask in masks)
        if label == "landmarks":
            return any(
                recording.calipers or recording.multiclass_mask_frames
                for recording in self.recordings
            )
        return getattr(self, label) is not None

    def drop_labels(self) -> "Study":
        """Return a copy without study labels, phases, masks or calipers, like a scanner export."""
        recordings = tuple(
            replace(recording, ed=None, es=None, masks={}, calipers={})
            for recording in self.recordings
        )
        return Study(
            self.id,
            self.patient,
            self.split,
            recordings,
            ef_method=self.ef_method,
            metadata=self.metadata,
        )

    def get_recordings(self, view: str) -> list[Recording]:
        """Return the recordings of `view`, in their original order."""
        return [recording for recording in self.recordings if recording.view == view]
