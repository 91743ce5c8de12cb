"""Report figures in a common style, created without pyplot's global state."""

import base64
import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

MODEL_COLOR = "#1f6fb2"
BASELINE_COLOR = "#a3abb5"
ACCENT_COLOR = "#d9730d"
TEXT_COLOR = "#3c4450"

CHART_WIDTH_INCHES = 5
MAX_PANEL_SIZE_INCHES = 2.5
PANEL_TITLE_HEIGHT_INCHES = 0.38  # two lines of text
DENSE_SCATTER_POINT_COUNT = 300


@dataclass(frozen=True)
class Picture:
    """A figure for a report.

    Attributes:
        title: The heading above the figure.
        caption: The text below the figure, which explains how to interpret it.
        figure: A matplotlib figure, or an encoded WebP image.
        wide: Whether the figure spans the full width of the page.
    """

    title: str
    caption: str
    figure: Figure | bytes
    wide: bool = False

    @property
    def axes(self) -> Axes:
        """The first axes of a matplotlib figure."""
        assert isinstance(self.figure, Figure)
        return self.figure.axes[0]

    def to_data_uri(self) -> str:
        """Encode the figure as a base64 data URI, for embedding in HTML."""
        if isinstance(self.figure, bytes):
            return "data:image/webp;base64," + base64.b64encode(self.figure).decode()
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="png", dpi=130, pil_kwargs={"compress_level": 3})
        return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def encode_image(image: np.ndarray) -> str:
    """Encode an (H, W, 3) uint8 image as a WebP data URI."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "webp", quality=80, method=0)
    return Picture("", "", buffer.getvalue()).to_data_uri()


def encode_animation(frames: np.ndarray, fps: float) -> bytes:
    """Encode (T, H, W, 3) uint8 frames as a looping WebP animation."""
    first_image, *other_images = map(Image.fromarray, frames)
    buffer = io.BytesIO()
    first_image.save(
        buffer, "webp", save_all=True, append_images=other_images, duration=1000 / fps, method=0
    )
    return buffer.getvalue()


def as_seen(batch: Mapping[str, Any]) -> Picture:
    """Show the model input losslessly: the first frame of each view of the first sample."""
    has_view = batch["valid"][0, :, 0]
    frames = batch["frames"][0, has_view, 0].cpu().numpy()
    buffer = io.BytesIO()
    Image.fromarray(np.hstack(frames)).save(buffer, "webp", lossless=True, method=0)
    caption = "The first frame of each view, masked to its sector and resized for the model."
    return Picture("What the model saw", caption, buffer.getvalue())


def create_chart(xlabel: str, ylabel: str, height: float = 3.6) -> tuple[Figure, Axes]:
    """Create a figure, `height` inches high, with one axes in the report style."""
    figure = Figure(figsize=(CHART_WIDTH_INCHES, height), layout="constrained")
    return figure, apply_axes_style(figure.subplots(), xlabel, ylabel)


def apply_axes_style(axes: Axes, xlabel: str, ylabel: str) -> Axes:
    """Apply the report style and the axis labels to `axes`, and return it."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(BASELINE_COLOR)
    axes.tick_params(color=BASELINE_COLOR, labelcolor=TEXT_COLOR, labelsize=9)
    axes.set_xlabel(xlabel, color=TEXT_COLOR)
    axes.set_ylabel(ylabel, color=TEXT_COLOR)
    return axes


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, so that matplotlib does not parse user text as mathtext."""
    return text.replace("$", r"\$")


def get_scatter_style(point_count: int) -> dict[str, Any]:
    """Return keyword arguments for `Axes.scatter`, with smaller markers for a dense plot."""
    is_dense = point_count >= DENSE_SCATTER_POINT_COUNT
    return {
        "s": 8 if is_dense else 22,
        "alpha": 0.35 if is_dense else 0.7,
        "color": MODEL_COLOR,
        "linewidths": 0,
    }


def create_image_grid(count: int, columns: int = 4, width: float = 10) -> tuple[Figure, list[Axes]]:
    """Create a grid of square axes for images, without ticks or spines.

    Args:
        count: The number of axes.
        columns: The maximum number of axes in a row.
        width: The maximum width of the grid, in inches.

    Returns:
        The figure, and its axes in row-major order.
    """
    column_count = min(count, columns)
    row_count = math.ceil(count / column_count)
    panel_size = min(MAX_PANEL_SIZE_INCHES, width / column_count)
    figure_width = max(panel_size * column_count, CHART_WIDTH_INCHES)
    figure_height = row_count * (panel_size + PANEL_TITLE_HEIGHT_INCHES)
    figure = Figure(figsize=(figure_width, figure_height))
    # The margins are explicit because a layout engine would render every figure twice.
    grid_spec = figure.add_gridspec(
        row_count,
        column_count,
        left=0,
        right=1,
        bottom=0,
        top=1 - PANEL_TITLE_HEIGHT_INCHES / figure_height,
        wspace=0.04,
        hspace=PANEL_TITLE_HEIGHT_INCHES / panel_size,
    )
    grid = [figure.add_subplot(grid_spec[index]) for index in range(count)]
    for axes in grid:
        axes.set_axis_off()
    return figure, grid


def draw_heatmap_overlay(axes: Axes, frame: np.ndarray, heatmap: np.ndarray) -> None:
    """Draw a translucent heatmap over a grayscale frame.

    Args:
        axes: The axes to draw on.
        frame: An (H, W) image.
        heatmap: A 2D array in [0, 1], which is interpolated to the size of the frame.
    """
    colors = colormaps["autumn"](heatmap)
    colors[..., 3] = 0.55 * heatmap**2  # opacity
    extent = (-0.5, frame.shape[1] - 0.5, frame.shape[0] - 0.5, -0.5)
    axes.imshow(frame, cmap="gray", vmin=0, vmax=max(frame.max(), 1), extent=extent)
    axes.imshow(colors, extent=extent, interpolation="bilinear")
