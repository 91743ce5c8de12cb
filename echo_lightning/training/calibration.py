"""The last stage of training: EF intervals and quality limits from the validation studies."""

from collections import defaultdict
from typing import TYPE_CHECKING

from echo_lightning.data import layout
from echo_lightning.data.batch import Batch
from echo_lightning.data.module import EchoDataModule
from echo_lightning.evaluation import conformal
from echo_lightning.training import quality

if TYPE_CHECKING:
    from echo_lightning.training.module import EchoModule

ViewSignals = tuple[str, dict[str, float]]


def calibrate_model(model: "EchoModule", data: EchoDataModule) -> None:
    """Set the EF margins, quality limits and layout classifiers of `model.metadata`."""
    predicts_ef = conformal.COVERAGE in model.task.metrics

    def measure_batch(batch: Batch) -> tuple[list[conformal.EfError], list[ViewSignals]]:
        signals = [(item.recording.view, item.values) for item in model.measure_quality(batch)]
        return model.compute_ef_errors(batch) if predicts_ef else [], signals

    studies = data.studies["val"] if predicts_ef or model.measures_quality else []
    results = model.over_batches(measure_batch, data, studies, "Calibrating")
    errors = [error for batch_errors, _ in results for error in batch_errors]
    model.metadata.ef_margins = conformal.compute_margins(errors)

    signals_by_view = defaultdict(list)
    for view, values in (item for _, signals in results for item in signals):
        signals_by_view[view].append(values)
    model.metadata.quality_limits = {
        view: limits
        for view, signals in signals_by_view.items()
        if (limits := quality.calibrate_limits(signals))
    }
    if not model.predicts_masks:
        model.metadata.layout_classifiers = {
            view: _fit_layout_classifiers(data, view) for view in model.inputs.views
        }


def _fit_layout_classifiers(data: EchoDataModule, view: str) -> layout.LayoutClassifiers:
    """Fit the orientation classifiers of `view` on training files, with limits from validation."""
    training, validation = (
        [
            recording
            for study in studies
            for recording in study.get_recordings(view)
            if recording.files
        ]
        for studies in ([*data.studies["train"], *data.unlabeled_studies], data.studies["val"])
    )
    return layout.fit_classifiers(training, validation, allows_mirror=data.augment.flip > 0)
