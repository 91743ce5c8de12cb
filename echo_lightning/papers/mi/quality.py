"""Plausibility checks of the measured wall motion."""

from collections.abc import Iterator

from echo_lightning.cardiac import plausibility
from echo_lightning.cardiac.motion import Motion
from echo_lightning.data.study import Recording
from echo_lightning.data.transforms import resize_points
from echo_lightning.papers.mi.inference import GRID

MIN_AREA_CHANGE = 0.3  # an EF of about 45% by the textbook method


def check_motion(motion: Motion, recording: Recording, predicts_infarct: bool) -> Iterator[str]:
    """Yield reasons why the diagnosis from `motion` needs review.

    The features compare segments with each other, so they miss motion that is weak everywhere.
    """
    outline = resize_points(motion.walls[0].boundary, GRID, recording.header.shape)
    yield from plausibility.check_inside_sector(outline, recording.display_mask)
    if not predicts_infarct and motion.fractional_area_change < MIN_AREA_CHANGE:
        yield (
            f"the cavity's area falls by only {motion.fractional_area_change:.0%}, so the "
            "ventricle is probably globally hypokinetic, which the segment comparison cannot show"
        )
