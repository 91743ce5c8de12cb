"""EchoNet-Dynamic (Ouyang et al., Nature 2020): apical four-chamber videos with EF and tracings."""

from pathlib import Path

import numpy as np
import pandas as pd

from echo_lightning.cardiac import contours
from echo_lightning.data import echonet, synthetic
from echo_lightning.data.echonet import ENDPOINT_COLUMNS, FILE_LIST_NAME, TRACINGS_FILE_NAME
from echo_lightning.data.findings import Findings
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.splits import parse_split
from echo_lightning.data.study import Study
from echo_lightning.data.tables import Table
from echo_lightning.media import video
from echo_lightning.phantom import Scan

ROWS_PER_TRACING = 21  # the long axis, then 20 chords from apex to base
TRACING_COLUMNS = ["FileName", *ENDPOINT_COLUMNS, "Frame"]


class EchoNetDynamic(EchoDataModule):
    """EchoNet-Dynamic, with one video per study and one study per patient."""

    name = "echonet-dynamic"
    layout = f"{FILE_LIST_NAME}, {TRACINGS_FILE_NAME} and Videos/"

    @classmethod
    def holds(cls, directory: Path) -> bool:
        return (directory / FILE_LIST_NAME).is_file()

    def list_studies(self, directory: Path, findings: Findings) -> list[Study]:
        table = Table(directory / FILE_LIST_NAME, ["FileName", "EF", "Split"], findings)
        video_index = echonet.VideoIndex(directory / "Videos")
        outlines_by_video = _read_outlines(directory / TRACINGS_FILE_NAME, findings)
        ef_values = table.parse_floats("EF")

        studies = []
        for row, name in enumerate(table.get_column("FileName")):
            if not name:
                table.report_problem(row, "FileName is empty")
                continue
            split = parse_split(table, "Split", row)
            path = video_index[name]
            outlines = outlines_by_video.pop(echonet.normalize_video_name(name), {})
            recording = echonet.create_recording("A4C", path, outlines)
            ef = None if np.isnan(ef_values[row]) else float(ef_values[row])
            studies.append(Study(path.stem, path.stem, split, (recording,), ef))

        untraced_ids = [study.id for study in studies if study.recordings[0].ed is None]
        findings.add_note(untraced_ids, "Videos without both tracings, kept for EF")
        unlisted_names = list(outlines_by_video)
        findings.add_note(
            unlisted_names, f"Traced videos that are not in {FILE_LIST_NAME}, skipped"
        )
        return studies

    @classmethod
    def write_phantoms(cls, directory: Path, study_count: int, seed: int) -> None:
        """Write four-chamber videos, each with its EF and its ED and ES tracings."""
        (directory / "Videos").mkdir()
        file_rows = []
        tracing_rows = []
        for index, split, heart, rng in synthetic.simulate_patients(study_count, seed):
            name = f"0X{seed:08X}{index:08X}"
            scan = Scan(heart, "A4C", rng)
            video.write_video(directory / "Videos" / f"{name}.avi", scan.render_frames(), scan.fps)
            height, width = scan.shape
            file_rows.append(
                {
                    "FileName": name,
                    "EF": heart.ef,
                    "ESV": heart.compute_volume(1),
                    "EDV": heart.compute_volume(0),
                    "FrameHeight": height,
                    "FrameWidth": width,
                    "FPS": scan.fps,
                    "NumberOfFrames": scan.frame_count,
                    "Split": split.upper(),
                }
            )
            for frame in sorted((scan.ed, scan.es)):
                chords = scan.compute_chords(frame, ROWS_PER_TRACING - 1)
                long_axis = chords[[0, -1]].mean(axis=1)
                for endpoints in (long_axis, *chords):
                    tracing_rows.append((f"{name}.avi", *endpoints.ravel(), frame))
        pd.DataFrame(file_rows).round(4).to_csv(directory / FILE_LIST_NAME, index=False)
        tracings = pd.DataFrame(tracing_rows, columns=TRACING_COLUMNS)
        tracings.round(4).to_csv(directory / TRACINGS_FILE_NAME, index=False)


def _read_outlines(path: Path, findings: Findings) -> dict[str, echonet.Outlines]:
    """Read the cavity outlines of an optional tracings file, by normalized video name."""
    if not path.exists():
        findings.notes.append(f"{path.name} is missing, so no video has masks or ED and ES frames")
        return {}
    table = Table(path, TRACING_COLUMNS, findings)
    endpoints = np.column_stack([table.parse_floats(column) for column in ENDPOINT_COLUMNS])
    outlines_by_video: dict[str, echonet.Outlines] = {}
    irregular_tracings = []
    for video_key, rows_by_frame in echonet.group_tracing_rows(table, endpoints).items():
        outlines_by_video[video_key] = {}
        for frame, rows in rows_by_frame.items():
            if len(rows) != ROWS_PER_TRACING:
                irregular_tracings.append(f"{table.get_column('FileName')[rows[0]]} frame {frame}")
            # Some frames have consecutive tracings by several annotators. Only the first is
            # used, because their concatenation is a self-intersecting polygon.
            chords = endpoints[rows[1:ROWS_PER_TRACING]].reshape(-1, 2, 2)
            if len(chords) > 1:
                outlines_by_video[video_key][frame] = contours.convert_chords_to_outline(chords)
    findings.add_note(irregular_tracings, f"Irregular tracings, read up to row {ROWS_PER_TRACING}")
    return outlines_by_video
