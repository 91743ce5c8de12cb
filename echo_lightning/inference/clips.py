"""The inputs of `analyze`, and what is learned about each file before a model runs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self, cast

import numpy as np

from echo_lightning import media
from echo_lightning.data.study import Recording, Study
from echo_lightning.media.orientation import Orientation
from echo_lightning.media.sector import Sector

UNKNOWN_VIEW = ""
OTHER_VIEW = "other"


class Screen(NamedTuple):
    """The result of inspecting a sample of a clip's uncropped frames.

    Attributes:
        frames: (N, H, W) evenly spaced frames.
        sector: The ultrasound sector in them.
        warnings: Evidence that the clip is not a single B-mode image.
    """

    frames: media.Frames
    sector: Sector
    warnings: list[str]

    @property
    def has_motion(self) -> bool:
        """Whether any pixel of the sector changes between the frames."""
        return bool((np.ptp(self.frames, axis=0) * self.sector.mask).any())


@dataclass(frozen=True, eq=False)
class Clip(Recording):
    """A user's recording. Its `view` is `UNKNOWN_VIEW` until it is stated or recognized.

    Attributes:
        name: The display name, which is never an absolute path.
        id: The name of its output files. It depends only on the content of its files.
        is_grouped_by_directory: Whether nothing but its directory assigns it to its study.
        needs_recognition: Whether its orientation, and its view if unknown, are still to be found.
        view_confidence: The recognizer's probability of `view`, if it recognized that view.
        is_view_uncertain: See `Recognition.is_uncertain`.
        flips: The correction that is applied to the frames as the file displays them.
        screen: The inspected frames, after `flips`.
    """

    name: str = ""
    id: str = ""
    is_grouped_by_directory: bool = False
    needs_recognition: bool = False
    view_confidence: float | None = None
    is_view_uncertain: bool = False
    flips: Orientation = field(default_factory=Orientation)
    screen: Screen | None = field(default=None, repr=False)

    def iter_uncropped_frames(
        self, indices: Sequence[int], decoder: media.Decoder = "pyav", color: bool = False
    ) -> Iterator[tuple[int, media.Frame]]:
        orient = self.flips.orient_image
        for index, (gray, rgb) in super().iter_uncropped_frames(indices, decoder, color):
            yield index, media.Frame(orient(gray), None if rgb is None else orient(rgb))

    def apply_flips(self, flips: Orientation) -> Self:
        """Return a copy of an uncropped, unflipped clip with `flips` applied to its frames.

        The header's orientation includes them, so outputs still map to the stored pixels.
        """
        height, width = self.header.shape
        region = self.header.region
        if region:
            left, top, right, bottom = region
            if flips.flip_x:
                left, right = max(width - right, 0), width - left
            if flips.flip_y:
                top, bottom = max(height - bottom, 0), height - top
            region = (left, top, right, bottom)
        stored = self.header.orientation
        orientation = replace(
            stored, flip_x=stored.flip_x != flips.flip_x, flip_y=stored.flip_y != flips.flip_y
        )
        header = replace(self.header, region=region, orientation=orientation)
        return replace(self, header=header, flips=flips, screen=None)

    def describe_flips(self) -> str:
        """Name the orientation that was corrected; empty if there was none."""
        names = {"mirrored": self.flips.flip_x, "apex down": self.flips.flip_y}
        return " and ".join(name for name, is_flipped in names.items() if is_flipped)


class AnalysisInput(NamedTuple):
    """The clips that produce one row of `results.csv`.

    Attributes:
        id: The row's `id`: a manifest's study id, or else that of its first clip.
        study_name: The pseudonym of its study, or a manifest's study id.
        clips: One clip; or a study's, if a manifest or the model combines them.
        study_template: The study without labels or recordings.
        skip_reason: Why the model is not to be applied, or an empty string.
    """

    id: str
    study_name: str
    clips: tuple[Clip, ...]
    study_template: Study = Study("", "", None, ())
    skip_reason: str = ""

    @property
    def name(self) -> str:
        """The row's `file`."""
        return "; ".join(clip.name for clip in self.clips)

    @property
    def paths(self) -> list[Path]:
        return [path for clip in self.clips for path in clip.files]

    def describe_statement(self) -> str:
        """Return the values that a manifest can state, for `--resume` to compare."""
        values = [(clip.view, clip.ed, clip.es, clip.spacing) for clip in self.clips]
        return repr([self.study_name, self.study_template.ef_method, *values])

    def create_study(self, clips: Iterable[Clip]) -> Study:
        """Return the study that the model receives, with `clips` as its recordings."""
        return replace(self.study_template, id=self.id, recordings=tuple(clips))


def get_clips(study: Study) -> tuple[Clip, ...]:
    """Return the recordings of a result of `AnalysisInput.create_study`."""
    return cast(tuple[Clip, ...], study.recordings)
