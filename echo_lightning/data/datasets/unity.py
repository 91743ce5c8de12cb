"""Unity Imaging's long-axis stills (Howard et al., Circulation: Cardiovascular Imaging 2021)."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from echo_lightning.cardiac import calipers
from echo_lightning.data import synthetic
from echo_lightning.data.findings import Findings
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import Recording, Split, Study
from echo_lightning.data.tables import Table, parse_numbers, read_text
from echo_lightning.errors import UserError, require
from echo_lightning.media import still
from echo_lightning.phantom.long_axis import LongAxisScan

LANDMARK_KEYS = ("lv-ivs-top", "lv-ivs-bottom", "lv-pw-top", "lv-pw-bottom")
# The first candidate that exists is used.
LABEL_FILE_NAMES: dict[Split, tuple[str, ...]] = {
    "train": ("labels-train.json",),
    "val": ("labels-tune.json",),
    "test": ("labels-ival.json", "labels-test.json"),
}
SPACING_FILE_NAME = "01_database_physical.csv"
SPACING_COLUMNS = ["PhysicalDeltaX", "PhysicalDeltaY"]  # cm per pixel
MM_PER_CM = 10
MAX_MEDIAN_SPACING_MM = 2  # a larger median indicates that the file is in mm instead of cm
IMAGE_NAME_PATTERN = re.compile(r"(?P<video_id>\d\d-[0-9a-f]{64})-\d+.*\.png", re.IGNORECASE)


@dataclass(kw_only=True, eq=False)
class Unity(EchoDataModule):
    """Unity Imaging, with one study per image and one patient per source video.

    Args:
        complete: Keep only images with all four landmarks, as EchoGLAD did. By default, an image
            is kept if it has both endpoints of at least one caliper.
    """

    complete: bool = False

    name = "unity"
    layout = "png-cache/ and labels-train.json, which may be in labels/"

    @classmethod
    def holds(cls, directory: Path) -> bool:
        return _find_file(directory, *LABEL_FILE_NAMES["train"]) is not None

    def list_studies(self, directory: Path, findings: Findings) -> list[Study]:
        spacings = _read_spacings(directory, findings)
        studies = []
        skipped_images = []
        for split, file_names in LABEL_FILE_NAMES.items():
            label_path = _find_file(directory, *file_names)
            if label_path is None:
                continue
            for image_name, points in _read_landmarks(label_path, findings).items():
                endpoints = calipers.from_landmarks(points)
                is_measured = calipers.compute_lengths(endpoints) > 0
                is_usable = is_measured.all() if self.complete else is_measured.any()
                if not is_usable:
                    skipped_images.append(image_name)
                    continue
                match = IMAGE_NAME_PATTERN.fullmatch(image_name)
                if not match:
                    findings.problems.append(
                        f"{label_path}: {image_name!r} is not named as 01-<hash>-0000.png"
                    )
                    continue
                video_id = match["video_id"]
                recording = Recording(
                    "PLAX",
                    (_resolve_image_path(directory, image_name),),
                    calipers={0: endpoints},
                    spacing=spacings.get(video_id.casefold()),
                )
                study_id = image_name.removesuffix(".png")
                studies.append(Study(study_id, video_id, split, (recording,)))

        requirement = "all four landmarks" if self.complete else "a complete caliper"
        findings.add_note(skipped_images, f"Images without {requirement}, skipped")
        uncalibrated_ids = [study.id for study in studies if not study.recordings[0].spacing]
        findings.add_note(
            uncalibrated_ids, f"Images with no spacing in {SPACING_FILE_NAME}, measured in pixels"
        )
        return studies

    @classmethod
    def write_phantoms(cls, directory: Path, study_count: int, seed: int) -> None:
        """Write long-axis images with their labels and spacings. One in 20 lacks a landmark."""
        labels_by_split: dict[Split, dict[str, Any]] = defaultdict(dict)
        spacing_rows = []
        for index, split, _, rng in synthetic.simulate_patients(study_count, seed):
            scan = LongAxisScan(rng)
            video_id = f"01-{rng.bytes(32).hex()}"
            image_name = f"{video_id}-0000.png"
            image_path = _resolve_image_path(directory, image_name)
            image_path.parent.mkdir(parents=True, exist_ok=True)
            image_path.write_bytes(still.encode_png(scan.render_frame()))

            points = calipers.to_landmarks(scan.compute_calipers())
            entries = [{"type": "point", "x": f"{x:.2f}", "y": f"{y:.2f}"} for x, y in points]
            if index % 20 == 1:
                entries[-1] = {"type": "blurred", "x": "", "y": ""}
            labels = dict(zip(LANDMARK_KEYS, entries, strict=True))
            labels_by_split[split][image_name] = {"labels": labels}
            spacing_cm = np.round(np.divide(scan.spacing, MM_PER_CM), 5)
            spacing_rows.append((video_id, *spacing_cm))
        for split, labels_by_image in labels_by_split.items():
            (directory / LABEL_FILE_NAMES[split][0]).write_text(json.dumps(labels_by_image))
        spacing_table = pd.DataFrame(spacing_rows, columns=["FileHash", *SPACING_COLUMNS])
        spacing_table.to_csv(directory / SPACING_FILE_NAME, index=False)


def _find_file(directory: Path, *names: str) -> Path | None:
    """Return the first of `names` that exists in `directory` or in its `labels/` subdirectory."""
    paths = (parent / name for name in names for parent in (directory, directory / "labels"))
    return next((path for path in paths if path.is_file()), None)


def _resolve_image_path(directory: Path, image_name: str) -> Path:
    """Return the file of an image in a label file, or its expected path if the file is missing.

    Some copies of the dataset omit the class prefix, such as `01-`, from file names. Some names in
    the label files have a duplicate suffix, such as `_(1)`, that the file does not have.
    """
    # `01-abcd....png` is stored in `png-cache/01/ab/cd/`.
    parent = directory / "png-cache" / image_name[:2] / image_name[3:5] / image_name[5:7]
    base_name = re.sub(r"_\(\d+\)", "", image_name)
    paths = [parent / name for name in (image_name, base_name, image_name[3:], base_name[3:])]
    return next((path for path in paths if path.exists()), paths[0])


def _read_landmarks(path: Path, findings: Findings) -> dict[str, NDArray[np.float64]]:
    """Read a JSON label file.

    Returns:
        (4, 2) landmarks as (x, y) in pixels, by image name. A landmark of type `off` is outside
        the image, and is infinite. One that is `blurred`, absent or unreadable is NaN.
    """
    try:
        points_by_image = {
            image_name: [_select_point(entry["labels"].get(key, {})) for key in LANDMARK_KEYS]
            for image_name, entry in json.loads(read_text(path)).items()
        }
        points = [point for image_points in points_by_image.values() for point in image_points]
        point_types = np.array([point.get("type", "") for point in points], str)
        coordinate_cells = [str(point.get(axis, "")) for point in points for axis in "xy"]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged, or not a Unity label file ({error})") from error
    point_types = point_types.reshape(-1, len(LANDMARK_KEYS))
    coordinates = parse_numbers(coordinate_cells).reshape(-1, len(LANDMARK_KEYS), 2)

    is_unreadable = (point_types == "point") & np.isnan(coordinates).any(axis=2)
    image_names = np.array(list(points_by_image))
    findings.add_note(
        image_names[is_unreadable.any(axis=1)].tolist(), f"Unreadable points in {path.name}, masked"
    )
    coordinates[(point_types != "point") | is_unreadable] = np.nan
    coordinates[point_types == "off"] = np.inf
    return dict(zip(points_by_image, coordinates, strict=True))


def _select_point(label: dict[str, Any] | list[dict[str, Any]]) -> dict[str, Any]:
    """Return a label's only point. Newer files store a list of instances instead of one point."""
    if not isinstance(label, list):
        return label
    if len(label) > 1:
        return {"type": "point"}  # ambiguous: without coordinates, it is reported as unreadable
    return label[0] if label else {}


def _read_spacings(directory: Path, findings: Findings) -> dict[str, tuple[float, float]]:
    """Read the (x, y) spacings in mm per pixel, by case-folded video id.

    The result is empty without the spacing file, which is not part of the public download.
    """
    path = _find_file(directory, SPACING_FILE_NAME)
    if path is None:
        return {}
    table = Table(path, ["FileHash", *SPACING_COLUMNS], findings)
    spacings: dict[str, tuple[float, float]] = {}
    rows = zip(table.get_column("FileHash"), *map(table.parse_floats, SPACING_COLUMNS), strict=True)
    for row, (video_id, x_cm, y_cm) in enumerate(rows):
        if x_cm > 0 and y_cm > 0:
            spacing = (MM_PER_CM * x_cm, MM_PER_CM * y_cm)
            if spacings.setdefault(video_id.casefold(), spacing) != spacing:
                table.report_problem(
                    row, f"{video_id} has another spacing in an earlier row; keep one row"
                )
    if spacings:
        median_mm = np.median(list(spacings.values()))
        require(
            median_mm < MAX_MEDIAN_SPACING_MM,
            f"{path}: the median spacing is {median_mm / MM_PER_CM:g}, which is too large for cm "
            "per pixel; if the values are in mm, convert them to cm",
        )
    return spacings
