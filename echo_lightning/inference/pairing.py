"""Selection of one clip for each view of a study, for models that combine views."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from echo_lightning.data.sampling import Inputs
from echo_lightning.inference import preprocessing
from echo_lightning.inference.clips import AnalysisInput, Clip


def pair_views(items: Iterable[AnalysisInput], inputs: Inputs) -> list[AnalysisInput]:
    """Recognize single-clip inputs, and merge the best clip of each view of a study into one.

    Returns:
        The merged inputs, and one to be skipped for each remaining clip.
    """
    candidates_by_study = defaultdict(list)
    remaining_items = []
    for item in items:
        (clip,) = item.clips
        rank = None
        with suppress(Exception):  # analyzing the remaining item raises it again, for its row
            clip = preprocessing.inspect_clip(clip)
            rank = _rank_clip(clip)
            item = item._replace(clips=(replace(clip, screen=None),))  # frees the frames
        if rank and clip.view in inputs.views:
            candidates_by_study[item.study_name].append((rank, item))
        else:
            remaining_items.append(item)

    merged_items = []
    for candidates in candidates_by_study.values():
        candidates.sort(key=lambda candidate: candidate[0], reverse=True)
        best_items: dict[str, AnalysisInput] = {}
        for _, item in candidates:
            view = item.clips[0].view
            if best_items.setdefault(view, item) is not item:
                reason = f"another {view} clip of its study was selected"
                remaining_items.append(item._replace(skip_reason=reason))
        merged_items.append(
            _merge_items([best_items[view] for view in inputs.views if view in best_items])
        )
    return merged_items + remaining_items


def _rank_clip(clip: Clip) -> tuple[bool, bool, float]:
    """Return a sort key of an inspected clip, which is highest for a confident B-mode cine."""
    assert clip.screen
    return clip.screen.has_motion, not clip.screen.warnings, clip.view_confidence or 1


def _merge_items(items: Sequence[AnalysisInput]) -> AnalysisInput:
    return items[0]._replace(clips=tuple(item.clips[0] for item in items))
