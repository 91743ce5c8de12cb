"""The metrics of GraphECV: Dice and EF, with and without graph refinement."""

from collections.abc import Mapping, Sequence
from typing import Any

from echo_lightning.cardiac import ejection
from echo_lightning.cardiac.volumes import VolumeMethod
from echo_lightning.evaluation.ef import EF_MAE
from echo_lightning.papers.graphecv.inference import SegmentationInference
from echo_lightning.training.ventricle.metrics import (
    DICE,
    compute_dice_columns,
    create_ventricle_task,
)

VARIANT_TITLES = {
    "graph": "with the graph",
    "segmenter": "the segmenter alone",
    "largest": "the segmenter's largest connected component",
    "oracle": "an oracle labels the nodes",
}
EF_VARIANTS = ("graph", "segmenter")  # the oracle is defined only on annotated frames
CAVITY_AND_EF = create_ventricle_task(
    mask_metrics=[DICE.create_variant(name, title) for name, title in VARIANT_TITLES.items()],
    ef_metrics=[EF_MAE.create_variant(name, VARIANT_TITLES[name]) for name in EF_VARIANTS],
)


def compute_variant_columns(
    inferences: Sequence[SegmentationInference], method: VolumeMethod, baseline: Mapping[str, Any]
) -> dict[str, float]:
    """Compute `dice_lv_<variant>` and `ef_<variant>` for one study.

    Args:
        inferences: The inference result of each view.
        method: The volume formula.
        baseline: The task's fitted baseline.
    """
    dice_columns = {}
    ef_columns = {}
    for variant in VARIANT_TITLES:
        variants = [inference.select_variant(variant) for inference in inferences]
        dice_columns[f"dice_lv_{variant}"] = compute_dice_columns(variants, baseline)["dice_lv"]
        if variant in EF_VARIANTS:
            views = [inference.create_view() for inference in variants]
            ef_columns[f"ef_{variant}"] = ejection.measure(views, method).ef
    return dice_columns | ef_columns
