"""The figure of masked pretraining: the masked input, the reconstruction and the target."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from torch.nn import functional

from echo_lightning.data.batch import Batch
from echo_lightning.evaluation.pictures import (
    MODEL_COLOR,
    TEXT_COLOR,
    Picture,
    create_image_grid,
    escape_mathtext,
)
from echo_lightning.papers.gemtrans.network import GEMTransEncoder
from echo_lightning.papers.gemtrans.reconstruction import MaskedReconstruction

MAX_COLUMN_COUNT = 8
ROW_TITLES = ("Masked input", "Reconstruction", "Target")


def plot_reconstruction(
    objective: MaskedReconstruction, encoder: GEMTransEncoder, batch: Batch, views: Sequence[str]
) -> Picture:
    """Plot some frames of each of the `views`, for the first sample of a display `batch`."""
    result = objective.reconstruct_clips(encoder, batch)
    frames = batch["frames"][0].float()
    cell_size = objective.cell_size
    is_shown = functional.max_pool2d(frames.amax(1, keepdim=True), cell_size) > 0
    is_visible = functional.interpolate(result.is_visible[0].float(), scale_factor=cell_size)
    rows = (
        frames.where(is_visible.bool(), np.nan),
        result.model[0] * is_shown,
        functional.avg_pool2d(frames, cell_size),
    )
    valid = batch["valid"][0].cpu().numpy()
    frames_per_view = max(MAX_COLUMN_COUNT // valid.any(1).sum(), 1)
    is_frame_visible = result.is_visible[0].any((2, 3)).cpu().numpy()
    columns = [
        (view_index, t)
        for view_index in range(len(views))
        for t in _select_frames(valid[view_index], is_frame_visible[view_index], frames_per_view)
    ]

    figure, grid = create_image_grid(len(rows) * len(columns), len(columns))
    colormap = colormaps["gray"].with_extremes(bad=MODEL_COLOR)
    for panel_index, axes in enumerate(grid):
        row_index, column_index = divmod(panel_index, len(columns))
        view_index, t = columns[column_index]
        image = rows[row_index][view_index, t].cpu().numpy()
        axes.imshow(image, cmap=colormap, vmin=0, vmax=max(float(frames.max()), 1))
        lines = [] if column_index else [ROW_TITLES[row_index]]
        if not row_index:
            frame_index = int(batch["index"][0, view_index, t])
            lines.append(f"{escape_mathtext(views[view_index])} frame {frame_index}")
        axes.set_title("\n".join(lines), fontsize=9, color=TEXT_COLOR, loc="left")
    caption = (
        "Blue is masked. The reconstruction keeps the visible pixels. The target is the frame, "
        f"averaged over cells of {cell_size} × {cell_size} pixels."
    )
    return Picture("Masked reconstruction", caption, figure, wide=len(columns) > 2)


def _select_frames(valid: np.ndarray, is_visible: np.ndarray, count: int) -> list[int]:
    """Return up to `count` sorted indices of `valid` frames, alternately visible and masked."""
    ranks = np.where(is_visible, is_visible.cumsum(), (~is_visible).cumsum())
    return sorted(sorted(np.flatnonzero(valid).tolist(), key=ranks.__getitem__)[:count])
