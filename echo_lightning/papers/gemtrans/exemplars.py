"""Exemplars: the training frames that are most similar to the prototypes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from echo_lightning.cardiac import contours
from echo_lightning.data.batch import Batch
from echo_lightning.data.display import warp_display_mask
from echo_lightning.data.study import Recording
from echo_lightning.papers.gemtrans.prototypes import LOCAL_PROTOTYPES_PER_CLASS, PrototypeOutput


@dataclass(frozen=True, eq=False)
class Exemplar:
    """The frame of a sequence, and the location in it, most similar to a prototype."""

    prototype_index: int
    similarity: float
    study_id: str
    view: str
    frame_index: int  # in the recording
    image: np.ndarray  # (S, S) uint8, the model's input
    recording: Recording
    transform: np.ndarray  # (2, 3) affine, from the recording's pixels to the image's
    similarity_map: np.ndarray | None  # (G, G), for a patch prototype
    peak: tuple[float, float] | None  # the map's maximum, as (x, y) in recording pixels

    @classmethod
    def from_output(
        cls, batch: Batch, output: PrototypeOutput, sequence_index: int, prototype_index: int
    ) -> Self:
        """Locate a prototype's most similar token in one of the N sequences of `output`."""
        similarity = output.similarity[sequence_index, prototype_index].float().cpu().numpy()
        sample_index, view_index, *frame_axis = output.source_indices[sequence_index].tolist()
        is_patch_level = bool(frame_axis)
        t = frame_axis[0] if is_patch_level else int(similarity.argmax())
        image = batch["frames"][sample_index, view_index, t].cpu().numpy().copy()
        recording = batch["recordings"][sample_index, view_index]
        transform = batch["placement"][sample_index, view_index].double().cpu().numpy()
        similarity_map = None
        peak = None
        if is_patch_level:
            grid_size = round(len(similarity) ** 0.5)
            similarity_map = similarity.reshape(grid_size, -1).copy()
            row, column = np.unravel_index(similarity_map.argmax(), similarity_map.shape)
            center = (np.array([column, row]) + 0.5) * len(image) / grid_size - 0.5
            peak = tuple(contours.apply_inverse_affine(center, transform))
        return cls(
            prototype_index=prototype_index,
            similarity=float(similarity.max()),
            study_id=batch["study"][sample_index].id,
            view=recording.view,
            frame_index=int(batch["index"][sample_index, view_index, t]),
            image=image,
            recording=recording,
            transform=transform,
            similarity_map=similarity_map,
            peak=peak,
        )

    @property
    def display_image(self) -> np.ndarray:
        """`image`, black outside the sector."""
        return self.image * warp_display_mask(self.recording, self.transform, len(self.image))


@torch.no_grad()
def find_exemplars(
    match_prototypes: Callable[[Batch], dict[str, PrototypeOutput]],
    get_labels: Callable[[Batch], Tensor],
    batches: Iterable[Batch],
) -> dict[str, list[Exemplar]]:
    """Find each prototype's most similar frame among the studies of its class.

    Args:
        match_prototypes: Returns the prototypes' output for a batch, by level.
        get_labels: Returns the (B,) class indices of a batch.
        batches: The training batches to search.

    Returns:
        The exemplars by level, in prototype order. A class without studies has none.
    """
    exemplars_by_level: dict[str, dict[int, Exemplar]] = {}
    for batch in batches:
        for level, output in match_prototypes(batch).items():
            best = exemplars_by_level.setdefault(level, {})
            similarity = output.similarity.amax(2)  # (sequences, prototypes)
            prototype_indices = torch.arange(similarity.shape[1], device=similarity.device)
            prototype_classes = prototype_indices // LOCAL_PROTOTYPES_PER_CLASS[level]
            is_same_class = get_labels(batch)[output.source_indices[:, :1]] == prototype_classes
            maxima, sequence_indices = (similarity * is_same_class).max(0)
            for index, maximum in enumerate(maxima.tolist()):
                if maximum > (best[index].similarity if index in best else 0):
                    sequence_index = int(sequence_indices[index])
                    best[index] = Exemplar.from_output(batch, output, sequence_index, index)
    return {
        level: [best[index] for index in sorted(best)] for level, best in exemplars_by_level.items()
    }


def create_exemplar_table(
    exemplars_by_level: dict[str, list[Exemplar]], class_names: Sequence[str]
) -> pd.DataFrame:
    """Create the table of `prototypes.csv`. `x` and `y` are empty for frame prototypes."""
    rows = []
    for level, exemplars in exemplars_by_level.items():
        for exemplar in exemplars:
            index = exemplar.prototype_index
            class_name = class_names[index // LOCAL_PROTOTYPES_PER_CLASS[level]]
            source = (exemplar.study_id, exemplar.view, exemplar.frame_index)
            x, y = exemplar.peak or (None, None)
            rows.append((level, index, class_name, *source, x, y))
    columns = ["level", "prototype", "class", "id", "view", "frame", "x", "y"]
    return pd.DataFrame(rows, columns=columns)
