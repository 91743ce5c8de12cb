"""Figures that compare a sample with the training images of its nearest prototypes."""

from collections.abc import Sequence

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from echo_lightning.data.batch import Batch
from echo_lightning.evaluation.pictures import (
    TEXT_COLOR,
    Picture,
    create_image_grid,
    escape_mathtext,
)
from echo_lightning.papers.gemtrans.exemplars import Exemplar
from echo_lightning.papers.gemtrans.prototypes import LOCAL_PROTOTYPES_PER_CLASS, PrototypeOutput

NEAREST_PROTOTYPE_COUNT = 3
BOX_PERCENTILE = 95  # the box encloses the pixels at or above this percentile of similarity
BOX_COLOR = "#ffd23f"


def plot_nearest_prototypes(
    level: str,
    batch: Batch,
    output: PrototypeOutput,
    exemplars: Sequence[Exemplar] | None,
    class_names: Sequence[str],
) -> Picture:
    """Plot the single sample in `batch` above the exemplars of its nearest prototypes.

    Args:
        level: `patches` or `frames`.
        batch: The model's input.
        output: The output of that level's prototypes for `batch`.
        exemplars: None for a model loaded from a checkpoint, which stores no images.
        class_names: The name of each class.
    """
    max_similarity, sequence_indices = output.similarity.amax(2).max(0)
    nearest_prototypes = max_similarity.topk(NEAREST_PROTOTYPE_COUNT).indices.tolist()
    exemplar_by_prototype = {exemplar.prototype_index: exemplar for exemplar in exemplars or ()}
    row_count = 2 if exemplars else 1
    figure, grid = create_image_grid(
        row_count * NEAREST_PROTOTYPE_COUNT, NEAREST_PROTOTYPE_COUNT, width=5
    )
    for column, index in enumerate(nearest_prototypes):
        query = Exemplar.from_output(batch, output, int(sequence_indices[index]), index)
        class_name = escape_mathtext(class_names[index // LOCAL_PROTOTYPES_PER_CLASS[level]])
        location = f"{escape_mathtext(query.view)} frame {query.frame_index}"
        title = f"{location} is like\n{index} ({class_name}): {query.similarity:.2f}"
        _draw_exemplar(grid[column], query, title)
        if index in exemplar_by_prototype:
            axes = grid[NEAREST_PROTOTYPE_COUNT + column]
            _draw_exemplar(axes, exemplar_by_prototype[index], f"Prototype {index}")
    caption = "This case's three nearest prototypes, each with its class and its similarity. "
    if exemplars:
        caption += "Below each is the training frame that is most similar to it."
    else:
        caption += "Their training images are in the report of the run that fitted them."
    if level == "patches":
        caption += f" Boxes enclose the most similar {100 - BOX_PERCENTILE}% of the image."
    return Picture(f"This looks like that: {level}", caption, figure)


def _draw_exemplar(axes: Axes, exemplar: Exemplar, title: str) -> None:
    """Draw the exemplar's frame, with a box around its most similar region if it has a map."""
    axes.imshow(exemplar.display_image, cmap="gray", vmin=0)
    axes.set_title(title, fontsize=8, color=TEXT_COLOR)
    if exemplar.similarity_map is None:
        return
    similarity = cv2.resize(
        exemplar.similarity_map, exemplar.image.shape, interpolation=cv2.INTER_CUBIC
    )
    region = similarity >= np.percentile(similarity, BOX_PERCENTILE)
    x, y, width, height = cv2.boundingRect(region.astype(np.uint8))
    axes.add_patch(Rectangle((x - 0.5, y - 0.5), width, height, fill=False, color=BOX_COLOR))
