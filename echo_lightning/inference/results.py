"""The results of `analyze` for one input."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from echo_lightning.evaluation.pictures import Picture
from echo_lightning.inference.clips import Clip

Status = Literal["ok", "review", "skipped"]


class ClipRecord(TypedDict, total=False):
    """What the journal keeps of a clip, for the study table, the contact sheet and the draft."""

    name: str
    view: str
    view_confidence: float | None
    is_grouped_by_directory: bool
    draft_row: dict[str, Any]  # its row of the draft manifest, if it was recognized
    thumbnail: str  # a data URI
    measurement: dict[str, Any]  # from `CineMeasurement.to_dict`
    volume_method: str
    instability: float  # see `training.quality`
    is_used: bool  # whether the model received it
    is_corrected: bool  # whether any of its masks was edited
    has_corrected_ef: bool  # whether an edit changed a cavity that EF is measured from
    has_unused_masks: bool  # whether it was skipped although the user passed masks for it


class Entry(TypedDict):
    """One line of the journal."""

    name: str  # of the input
    number: int  # its one-based row in `results.csv`
    hashes: list[int]  # of its files' content
    statement: str  # from `AnalysisInput.describe_statement`
    row: dict[str, Any]
    clips: list[ClipRecord]
    has_case: bool  # whether `cases/<number>.html` exists


@dataclass
class CineFigures:
    """The figures of a measured cine.

    Attributes:
        view: The view's name.
        stills: Data URIs of the contours at ED and ES, by title.
        charts: SVG charts, by title.
        video_path: The contour video's path in the output directory, if there is one.
    """

    view: str
    stills: dict[str, str]
    charts: dict[str, str]
    video_path: str = ""


@dataclass
class AnalysisResult:
    """The result for one input of `analyze`.

    Attributes:
        file: The input's display name.
        id: The input's id, which names its mask and keypoint files.
        study_name: The name of its study.
        clips: The clips, as far as they were inspected.
        status: `ok`, `review` if a quality check failed, or `skipped` if there is no prediction.
        reasons: The warnings, or the error that caused the input to be skipped.
        outputs: The model's outputs, by column name.
        records: What the model found in each clip, by clip id.
        pictures: The model's figures for the report.
        cine_figures: The figures of each measured cine.
        files: The contents of output files, by path relative to the output directory.
    """

    file: str
    id: str
    study_name: str
    clips: list[Clip]
    status: Status = "skipped"
    reasons: list[str] = field(default_factory=list)
    outputs: dict[str, Any] = field(default_factory=dict)
    records: dict[str, ClipRecord] = field(default_factory=lambda: defaultdict(ClipRecord))
    pictures: list[Picture] = field(default_factory=list)
    cine_figures: list[CineFigures] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)

    def set_phase_frames(self, clip: Clip, ed: int | None, es: int | None) -> None:
        """Add the frames of `clip` that are known to the outputs, as indices in its file."""
        for column, frame in (("ed_frame", ed), ("es_frame", es)):
            if frame is not None:
                self.outputs[column] = clip.get_file_index(frame)

    def to_row(self) -> dict[str, Any]:
        """Return the row of `results.csv`, by column name. The header is the first clip's."""
        header = self.clips[0].header
        x_spacing, y_spacing = header.spacing or (None, None)
        confidences = [clip.view_confidence for clip in self.clips if clip.view_confidence]
        return {
            "file": escape_name(self.file),
            "status": self.status,
            "reason": "; ".join(self.reasons),
            "study": escape_name(self.study_name),
            "view": " ".join(filter(None, dict.fromkeys(clip.view for clip in self.clips))),
            "view_confidence": min(confidences, default=None),
            "orientation": "; ".join(filter(None, (clip.describe_flips() for clip in self.clips))),
            "frames": header.frame_count or None,
            "fps": header.fps,
            "mm_per_pixel_x": x_spacing,
            "mm_per_pixel_y": y_spacing,
            "ed_frame": None,
            "es_frame": None,
            **self.outputs,
            "id": escape_name(self.id),
        }

    def list_clip_records(self) -> list[ClipRecord]:
        return [
            ClipRecord(
                name=escape_name(clip.name),
                view=clip.view,
                view_confidence=clip.view_confidence,
                is_grouped_by_directory=clip.is_grouped_by_directory,
            )
            | self.records.get(clip.id, {})
            for clip in self.clips
        ]


def escape_name(name: str) -> str:
    """Escape the bytes of a file name that are not valid UTF-8."""
    return name.encode(errors="backslashreplace").decode()
