"""Plausibility checks of cavity masks, and the errors that calibrate the EF intervals."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import combinations, product

from echo_lightning.cardiac import ejection, plausibility
from echo_lightning.cardiac.masks import MeasurementError
from echo_lightning.cardiac.volumes import VOLUME_METHODS
from echo_lightning.evaluation import conformal, volumes
from echo_lightning.training.ventricle.inference import VentricleInference


def check_cavities(inference: VentricleInference) -> Iterator[str]:
    """Yield reasons why the masks at the first beat's ED and ES are not a complete ventricle."""
    recording = inference.recording
    beats = inference.beats[0]
    yield from plausibility.check_heart_rate(beats, recording.header.fps)
    if not beats or ejection.NON_APICAL_PATTERN.search(recording.view):
        return
    view = inference.create_view(beats[:1])
    with suppress(MeasurementError):  # the row's reason already names it
        cavities = view.get_cavities(beats[0])
        yield from plausibility.check_elongation(cavities[0])
        for cavity in cavities:
            outline = cavity.outline / cavity.spacing
            yield from plausibility.check_inside_sector(outline, recording.display_mask)
            yield from plausibility.check_long_axis(cavity, is_calibrated=bool(view.spacing))


def compare_with_tracings(inferences: Sequence[VentricleInference]) -> dict[str, float]:
    """Return the EF error against the reference masks, for each method and choice of views."""
    pairs = [
        (inference.create_view(), reference)
        for inference in inferences
        if (reference := volumes.create_reference_view(inference.recording))
    ]
    errors = {}
    for selected, method in product(
        [*combinations(pairs, 1), *combinations(pairs, 2)], VOLUME_METHODS
    ):
        predicted_views, reference_views = zip(*selected, strict=True)
        view_names = [view.name for view in predicted_views]
        name, _, indices = ejection.select_method(view_names, method)
        protocol = conformal.format_protocol(name, (view_names[index] for index in indices))
        if indices and protocol not in errors:
            reference_ef = ejection.measure(reference_views, method).ef
            errors[protocol] = ejection.measure(predicted_views, method).ef - reference_ef
    return errors
