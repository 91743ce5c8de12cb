"""A small SVG line chart of one value per frame. A report can hold hundreds of them."""

from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from echo_lightning.cardiac.beats import Beat
from echo_lightning.evaluation.reporting.report import render_template

# The plot area within the template's 360 × 170 view box
X_RANGE = (40, 346)
Y_RANGE = (132, 16)


def render_curve(values: NDArray[np.floating], beats: Sequence[Beat], first_frame: int) -> str:
    """Plot (T,) `values`, with gaps at NaN, and mark ED and ES.

    Args:
        values: At least two must be finite.
        beats: Indices into `values`.
        first_frame: The label of index 0.
    """
    is_valid = np.isfinite(values)
    y_ticks = np.asarray(MaxNLocator(4).tick_values(np.nanmin(values), np.nanmax(values)))
    frames = first_frame + np.arange(len(values))
    x_ticks = MaxNLocator(7, integer=True).tick_values(frames[0], frames[-1])
    x = np.linspace(*X_RANGE, len(values)).round(1)
    y = np.interp(values, y_ticks[[0, -1]], Y_RANGE).round(1)
    path = " ".join(
        f"{'L' if index and is_valid[index - 1] else 'M'}{x[index]},{y[index]}"
        for index in np.flatnonzero(is_valid)
    )
    return render_template(
        "curve.svg",
        path=path,
        x_ticks=[(x[index], frame) for index, frame in enumerate(frames) if frame in x_ticks],
        y_ticks=zip(np.linspace(*Y_RANGE, len(y_ticks)).round(1), y_ticks, strict=True),
        marks=[
            (x[frame], y[frame], phase)
            for beat in beats
            for frame, phase in zip(beat, ("ED", "ES"), strict=True)
            if is_valid[frame]
        ],
    )
