"""EchoNet-LVH (Duffy et al., JAMA Cardiology 2022): long-axis videos with calipers."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from echo_lightning.cardiac import calipers
from echo_lightning.data import echonet, synthetic
from echo_lightning.data.echonet import ENDPOINT_COLUMNS
from echo_lightning.data.findings import Findings
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.splits import parse_split
from echo_lightning.data.study import Recording, Study
from echo_lightning.data.tables import Table
from echo_lightning.media import video
from echo_lightning.phantom.long_axis import LongAxisScan

TABLE_FILE_NAME = "MeasurementsList.csv"
REQUIRED_COLUMNS = ["HashedFileName", "Calc", "CalcValue", "Frame", *ENDPOINT_COLUMNS, "split"]
# Maps a case-folded `Calc` value, such as `lvidd`, to its caliper index and its phase: `d` for
# diastole or `s` for systole.
MEASUREMENT_TYPES = {
    f"{name}{phase}": (caliper_index, phase)
    for caliper_index, name in enumerate(calipers.CALIPER_NAMES)
    for phase in "ds"
}
MM_PER_CM = 10
PHANTOM_FPS = 50
PHANTOM_CONTRACTIONS = (0.3, 0, 0.5, 1)  # of each frame, from 0 at ED to 1 at ES

# The row indices of one video, by (frame index, phase) and then by caliper index.
MeasurementRows = dict[tuple[int, str], dict[int, int]]


class EchoNetLVH(EchoDataModule):
    """EchoNet-LVH, with one study per measured frame and one patient per video."""

    name = "echonet-lvh"
    layout = f"{TABLE_FILE_NAME} and Batch1/ to Batch4/"
    default_split = (
        f"the split column of {TABLE_FILE_NAME}, which is not the paper's split: it has 337 test "
        "videos, and the paper has 1,200"
    )

    @classmethod
    def holds(cls, directory: Path) -> bool:
        return (directory / TABLE_FILE_NAME).is_file()

    def list_studies(self, directory: Path, findings: Findings) -> list[Study]:
        table = Table(directory / TABLE_FILE_NAME, REQUIRED_COLUMNS, findings)
        video_paths = {
            echonet.normalize_video_name(path.name): path
            for path in sorted(directory.glob("[Bb]atch*/*"))
        }
        coordinates = np.column_stack([table.parse_floats(column) for column in ENDPOINT_COLUMNS])
        endpoints = coordinates.reshape(-1, 2, 2)
        pixel_lengths = np.linalg.norm(endpoints[:, 1] - endpoints[:, 0], axis=1)
        has_length = pixel_lengths > 0
        # The table has no pixel spacing, but `CalcValue` is each caliper's length in cm.
        lengths_mm = MM_PER_CM * table.parse_floats("CalcValue")
        row_spacings = lengths_mm / np.where(has_length, pixel_lengths, np.nan)
        frame_shapes = np.column_stack([table.parse_floats("Height"), table.parse_floats("Width")])

        studies = []
        missing_videos = []
        for video_key, rows_by_frame in _group_rows(table, has_length, findings).items():
            video_rows = [row for rows in rows_by_frame.values() for row in rows.values()]
            if video_key not in video_paths:
                missing_videos.append(table.get_column("HashedFileName")[video_rows[0]])
                continue
            path = video_paths[video_key]
            spacing = _estimate_spacing(row_spacings[video_rows])
            for (frame, phase), row_by_caliper in rows_by_frame.items():
                first_row = min(row_by_caliper.values())
                height, width = frame_shapes[first_row]
                recording = Recording(
                    "PLAX",
                    (path,),
                    ed=frame if phase == "d" else None,
                    es=frame if phase == "s" else None,
                    calipers={frame: _build_calipers(endpoints, row_by_caliper)},
                    spacing=spacing,
                    annotation_shape=(int(height), int(width))
                    if height > 0 and width > 0
                    else None,
                )
                split = parse_split(table, "split", first_row)
                studies.append(Study(f"{path.stem}_{phase}{frame}", path.stem, split, (recording,)))
        findings.add_note(missing_videos, "Videos that are in no Batch directory, skipped")
        return studies

    @classmethod
    def write_phantoms(cls, directory: Path, study_count: int, seed: int) -> None:
        """Write `study_count` videos. Some lack IVSd, and every second one also has LVIDs."""
        rows = []
        for index, split, _, rng in synthetic.simulate_patients(study_count, seed):
            name = f"0X{seed:08X}{index:08X}"
            scan = LongAxisScan(rng)
            # The table can only represent isotropic pixel spacing.
            scan.spacing = (scan.spacing[1], scan.spacing[1])
            batch_directory = directory / f"Batch{index % 4 + 1}"
            batch_directory.mkdir(exist_ok=True)
            frames = np.stack(
                [scan.render_frame(contraction) for contraction in PHANTOM_CONTRACTIONS]
            )
            video.write_video(batch_directory / f"{name}.avi", frames, PHANTOM_FPS)

            measurements = ["IVSd", "LVIDd", "LVPWd"]
            if index % 7 == 1:
                measurements.remove("IVSd")
            if index % 2 == 1:
                measurements.append("LVIDs")
            height, width = scan.shape
            for measurement in measurements:
                caliper_index, phase = MEASUREMENT_TYPES[measurement.casefold()]
                contraction = 1 if phase == "s" else 0
                direction = rng.choice([1, -1])
                endpoints = scan.compute_calipers(contraction)[caliper_index, ::direction]
                rows.append(
                    {
                        "HashedFileName": name,
                        "Calc": measurement,
                        "CalcValue": scan.compute_caliper_lengths(contraction)[caliper_index]
                        / MM_PER_CM,
                        "Frame": PHANTOM_CONTRACTIONS.index(contraction),
                        **dict(zip(ENDPOINT_COLUMNS, endpoints.ravel(), strict=True)),
                        "Frames": len(frames),
                        "FPS": PHANTOM_FPS,
                        "Width": width,
                        "Height": height,
                        "split": split,
                    }
                )
        pd.DataFrame(rows).round(4).to_csv(directory / TABLE_FILE_NAME)


def _group_rows(
    table: Table, has_length: NDArray[np.bool_], findings: Findings
) -> dict[str, MeasurementRows]:
    """Group the usable rows by normalized video name, and report the others.

    Args:
        table: The measurements table, of N rows.
        has_length: (N,) mask of the rows whose caliper has two distinct endpoints.
        findings: Collects notes on the unusable and duplicate rows.
    """
    frame_indices = table.parse_integers("Frame")
    frame_counts = table.parse_floats("Frames")  # NaN if this optional column is absent
    names = table.get_column("HashedFileName")
    rows_by_video: dict[str, MeasurementRows] = defaultdict(lambda: defaultdict(dict))
    unusable_calipers = []
    duplicate_calipers = []
    for row, (name, measurement) in enumerate(zip(names, table.get_column("Calc"), strict=True)):
        if measurement.casefold() not in MEASUREMENT_TYPES:
            table.report_problem(
                row, f"Calc is {measurement!r}; it must be IVS, LVID or LVPW, followed by d or s"
            )
            continue
        frame = frame_indices[row]
        if not has_length[row] or np.isnan(frame) or frame < 0 or frame >= frame_counts[row]:
            unusable_calipers.append(f"{name} {measurement}")
            continue
        caliper_index, phase = MEASUREMENT_TYPES[measurement.casefold()]
        row_by_caliper = rows_by_video[echonet.normalize_video_name(name)][int(frame), phase]
        if caliper_index in row_by_caliper:
            duplicate_calipers.append(f"{name} {measurement}")
        else:
            row_by_caliper[caliper_index] = row
    findings.add_note(
        unusable_calipers, "Calipers with no length or an invalid frame index, skipped"
    )
    findings.add_note(
        duplicate_calipers, "Duplicate calipers on one frame, of which the first is used"
    )
    return rows_by_video


def _estimate_spacing(row_spacings: NDArray[np.float64]) -> tuple[float, float] | None:
    """Return the median positive value as an (x, y) spacing in mm per pixel, or None if none is."""
    valid_spacings = row_spacings[row_spacings > 0]
    if len(valid_spacings) == 0:
        return None
    median = float(np.median(valid_spacings))
    return median, median


def _build_calipers(
    endpoints: NDArray[np.float64], row_by_caliper: dict[int, int]
) -> calipers.Calipers:
    """Collect one frame's calipers from the table's (N, 2, 2) `endpoints`.

    An annotator may draw a caliper in either direction, so its endpoints are sorted from top to
    bottom. The septum, which is nearest to the probe, is at the top.

    Returns:
        (3, 2, 2) endpoints as (x, y) in pixels, NaN for a caliper that was not measured.
    """
    frame_calipers = np.full((3, 2, 2), np.nan)
    for caliper_index, row in row_by_caliper.items():
        points = endpoints[row]
        frame_calipers[caliper_index] = points[points[:, 1].argsort()]
    return frame_calipers
