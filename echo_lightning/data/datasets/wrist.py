"""Wrist videos. No public dataset exists, so they are listed in a manifest."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from echo_lightning.data import synthetic
from echo_lightning.data.datasets.manifest import TABLE_FILE_NAMES, Manifest
from echo_lightning.phantom import surface


@dataclass(kw_only=True, eq=False)
class Wrist(Manifest):
    """A manifest whose default view is `WRIST` and whose phantoms are wrist scans."""

    view: str = "WRIST"

    name = "wrist"

    @classmethod
    def write_phantoms(cls, directory: Path, study_count: int, seed: int) -> None:
        """Write annotated wrist videos and their manifest. Every second study has a fracture."""
        rows = []
        for index, rng in synthetic.iter_study_rngs(study_count, seed):
            patient = f"{index:05}"
            video_name = f"videos/{patient}.avi"
            annotation_name = f"structures/{patient}.nii.gz"
            is_fractured = index % 2 == 1
            scan = surface.WristScan(is_fractured, rng)
            synthetic.write_annotated_scan(
                scan, directory / video_name, directory / annotation_name
            )
            category = "fracture" if is_fractured else "intact"
            rows.append((video_name, annotation_name, patient, cls.view, category))
        columns = ["path", "structures", "patient", "view", "category"]
        pd.DataFrame(rows, columns=columns).to_csv(directory / TABLE_FILE_NAMES[0], index=False)
