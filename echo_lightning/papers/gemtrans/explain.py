"""Figures of the attention rollout over patches, frames and views, and of predicted masks."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from echo_lightning.data.batch import Batch
from echo_lightning.data.display import get_model_frames
from echo_lightning.data.study import CAVITY, PHASES
from echo_lightning.evaluation.pictures import (
    ACCENT_COLOR,
    MODEL_COLOR,
    TEXT_COLOR,
    Picture,
    create_chart,
    create_image_grid,
    draw_heatmap_overlay,
)
from echo_lightning.evaluation.segmentation import convert_logits_to_mask
from echo_lightning.nn.auxiliary_losses import assemble_patches
from echo_lightning.papers.gemtrans.explain_reconstruction import plot_reconstruction

if TYPE_CHECKING:
    from echo_lightning.papers.gemtrans.module import GEMTrans

MAX_FRAMES_PER_VIEW = 6  # also the number of panels in a row


class _Clip(NamedTuple):
    """One view of one sample: its entries of `Batch`, and its attention."""

    view_index: int
    frames: np.ndarray  # (T, S, S)
    valid: np.ndarray  # (T,)
    frame_indices: np.ndarray  # (T,) in the recording
    phases: np.ndarray  # (2,) indices of ED and ES along T, or -1
    masks: np.ndarray  # (2, S, S)
    has_mask: np.ndarray  # (2,)
    frame_attention: np.ndarray  # (T,)


def create_pictures(model: "GEMTrans", batch: Batch) -> list[Picture]:
    """Plot the reconstruction, or the attention and the masks, of the first sample of `batch`."""
    views = model.inputs.views
    if "reconstruction" in model.targets:
        return [plot_reconstruction(model.reconstruction, model.encoder, batch, views)]
    _, output = model(get_model_frames(batch), batch["valid"], rollout=True)
    tensors = (
        batch["frames"],
        batch["valid"],
        batch["index"],
        batch["phases"],
        batch["masks"],
        batch["traced"],
        output.frame_attention,
    )
    clips = {
        view: _Clip(view_index, *(tensor[0, view_index].cpu().numpy() for tensor in tensors))
        for view_index, view in enumerate(views)
        if batch["valid"][0, view_index].any()
    }
    pictures = []
    if "segmentation" in model.targets:
        logits = assemble_patches(model.mask_head(output.patch_tokens[0]))
        pictures.append(_plot_masks(clips, logits.float().cpu().numpy()))
    if model.targets == ("segmentation",):  # no class token is trained
        return pictures
    scales = {"patches": output.patch_attention}
    if output.coarse_attention is not None:
        scales = {"fine patches": output.patch_attention, "coarse patches": output.coarse_attention}
    totals = {name: float(attention[0].sum()) for name, attention in scales.items()}
    for name, attention in scales.items():
        fraction = totals[name] / sum(totals.values()) if len(scales) > 1 else None
        pictures.append(_plot_patch_attention(clips, attention[0].cpu().numpy(), name, fraction))
    pictures.append(_plot_frame_attention(clips))
    if len(views) > 1:
        labels = [view if view in clips else f"{view} (absent)" for view in views]
        pictures.append(_plot_view_attention(output.view_attention[0].cpu().numpy(), labels))
    return pictures


def _plot_patch_attention(
    clips: dict[str, _Clip], attention: np.ndarray, scale_name: str, fraction: float | None
) -> Picture:
    """Overlay one scale's `attention` (K, T, G, G), which is `fraction` of that of all scales."""

    def draw_frame(axes: Axes, clip: _Clip, t: int) -> None:
        heatmap = attention[clip.view_index, t]
        draw_heatmap_overlay(axes, clip.frames[t], heatmap / (heatmap.max() or 1))

    caption = (
        "The model's input frames. Brighter patches contributed more to the frame's embedding "
        "(attention rollout, scaled to each frame's maximum)."
    )
    if fraction is not None:
        caption += f" This scale has {fraction:.0%} of the attention."
    return _plot_frames(clips, draw_frame, f"Attention over {scale_name}", caption)


def _plot_masks(clips: dict[str, _Clip], logits: np.ndarray) -> Picture:
    """Outline the cavity that `logits` (K, T, H, W) predict."""

    def draw_frame(axes: Axes, clip: _Clip, t: int) -> None:
        axes.imshow(clip.frames[t], cmap="gray", vmin=0, vmax=max(clip.frames[t].max(), 1))
        mask = convert_logits_to_mask(logits[clip.view_index, t], clip.frames[t].shape)
        if mask.any() and not mask.all():
            axes.contour(mask, [0.5], colors=ACCENT_COLOR, linewidths=1.2)

    return _plot_frames(clips, draw_frame, "Segmentation", "Orange is the predicted cavity.")


def _plot_frames(
    clips: dict[str, _Clip],
    draw_frame: Callable[[Axes, _Clip, int], None],
    title: str,
    caption: str,
) -> Picture:
    """Call `draw_frame` for selected frames of `clips`, which is keyed by view; add tracings."""
    panels = [(view, clip, t) for view, clip in clips.items() for t in _select_frames(clip)]
    figure, grid = create_image_grid(len(panels), MAX_FRAMES_PER_VIEW)
    for axes, (view, clip, t) in zip(grid, panels, strict=True):
        draw_frame(axes, clip, t)
        panel_title = f"{view} frame {clip.frame_indices[t]}"
        for phase in np.flatnonzero(clip.phases == t):
            panel_title += f" ({PHASES[phase]})"
            if clip.has_mask[phase]:
                axes.contour(clip.masks[phase] == CAVITY, [0.5], colors="cyan", linewidths=0.8)
        axes.set_title(panel_title, fontsize=9, color=TEXT_COLOR)
    if any(clip.has_mask.any() for clip in clips.values()):
        caption += " Cyan is the traced cavity."
    return Picture(title, caption + _describe_phases(clips), figure, wide=len(panels) > 2)


def _select_frames(clip: _Clip) -> list[int]:
    """Return evenly spaced indices along T, with ED and ES replacing their nearest neighbors."""
    frame_count = int(clip.valid.sum())
    panel_count = min(frame_count, MAX_FRAMES_PER_VIEW)
    indices = np.linspace(0, frame_count - 1, panel_count).round().astype(int).tolist()
    phase_indices = {int(index) for index in clip.phases if index >= 0}
    for phase_index in phase_indices:
        replaceable = set(indices) - (phase_indices - {phase_index})
        indices.remove(min(replaceable, key=lambda index: abs(index - phase_index)))
        indices.append(phase_index)
    return sorted(indices)


def _plot_frame_attention(clips: dict[str, _Clip]) -> Picture:
    """Plot each view's normalized frame attention against the frame index."""
    figure, axes = create_chart("Frame of the video", "Fraction of attention", height=2.4)
    colors = cycle((MODEL_COLOR, ACCENT_COLOR, TEXT_COLOR))
    for (view, clip), color in zip(clips.items(), colors, strict=False):
        frame_indices = clip.frame_indices[clip.valid]
        attention = clip.frame_attention[clip.valid]
        fractions = attention / attention.sum()
        axes.plot(frame_indices, fractions, marker="o", markersize=4, color=color, label=view)
        for name, t in zip(PHASES, clip.phases, strict=True):
            if t >= 0:
                point = (frame_indices[t], fractions[t])
                axes.annotate(
                    name, point, (0, 6), textcoords="offset points", ha="center", color=color
                )
    axes.set_ylim(0, 1.25 * axes.get_ylim()[1])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(frameon=False, fontsize=9, loc="outside right upper")
    caption = "The contribution of each frame to its video's embedding." + _describe_phases(clips)
    return Picture("Attention over frames", caption, figure)


def _describe_phases(clips: dict[str, _Clip]) -> str:
    """Return the caption suffix that defines ED and ES, or "" if no clip contains either."""
    if any((clip.phases >= 0).any() for clip in clips.values()):
        return " ED and ES are the frames labelled end-diastole and end-systole."
    return ""


def _plot_view_attention(attention: np.ndarray, labels: Sequence[str]) -> Picture:
    """Plot the normalized `attention` (K,) as one bar per view."""
    figure, axes = create_chart("Fraction of attention", "", height=2.4)
    bars = axes.barh(labels, attention / attention.sum(), 0.5, color=MODEL_COLOR)
    axes.bar_label(bars, fmt="{:.0%}", padding=4, color=TEXT_COLOR)
    axes.set_xlim(0, 1.12)
    axes.invert_yaxis()
    caption = "The contribution of each view to the prediction."
    return Picture("Attention over views", caption, figure)
