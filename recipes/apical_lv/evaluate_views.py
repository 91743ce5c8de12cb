"""Score the bundled view classifier: python -m recipes.apical_lv.evaluate_views --help."""

import argparse
from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd

from echo_lightning.data.datasets.camus import Camus
from echo_lightning.data.datasets.pocus import Pocus
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.study import Split
from echo_lightning.inference.view_recognition import RECOGNIZED_VIEWS, recognize_view
from echo_lightning.media import Frames
from echo_lightning.media.orientation import Orientation
from echo_lightning.media.sector import Sector, sample_frame_indices
from echo_lightning.nn.view_classifier import IMAGE_SIZE


def iter_sectors(
    data: EchoDataModule, views: tuple[str, ...], split: Split
) -> Iterator[tuple[str, Frames]]:
    """Yield the view and the sampled, cropped frames of each recording in `split`."""
    data.prepare_studies(Inputs(views, IMAGE_SIZE, frames=1), splits=[split])
    for study in data.studies[split]:
        for recording in study.recordings:
            frames = recording.read_frames(sample_frame_indices(recording.header.frame_count))
            if sector := Sector.from_frames(frames):
                yield recording.view, sector.crop_frames(frames)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--camus", required=True, metavar="DIR")
    parser.add_argument("--pocus", required=True, metavar="DIR")
    parser.add_argument("--split", choices=("val", "test"), default="test")
    options = parser.parse_args()

    rows = []
    camus = Camus(root=options.camus)
    for view, frames in iter_sectors(camus, RECOGNIZED_VIEWS, options.split):
        for flip_x, flip_y in product((False, True), repeat=2):
            flips = Orientation(flip_x=flip_x, flip_y=flip_y)
            result = recognize_view(np.array([flips.orient_image(frame) for frame in frames]))
            name = "CAMUS" + (", mirrored" if flip_x else "") + (", apex down" if flip_y else "")
            rows.append((name, result.view == view, result.flips == flips))
    pocus = Pocus(root=options.pocus, fold=0)
    for _, frames in iter_sectors(pocus, ("LUNG",), options.split):
        rows.append(("POCUS", recognize_view(frames).view == "other", np.nan))

    table = pd.DataFrame(rows, columns=["input", "view", "orientation"]).set_index("input")
    groups = table.astype(float).groupby("input")
    print(groups.mean().assign(recording_count=groups.size()).round(3))


if __name__ == "__main__":
    main()
