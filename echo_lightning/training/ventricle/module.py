"""The base class of models that measure EF and volumes from their cavity masks."""

from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

import pandas as pd

from echo_lightning.cardiac import ejection, temporal
from echo_lightning.cardiac.volumes import VOLUME_METHODS, VolumeMethod
from echo_lightning.data.batch import Batch
from echo_lightning.data.study import Study
from echo_lightning.evaluation.conformal import EfError
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.training.segmentation import RecordingFrames, SegmentationModule
from echo_lightning.training.ventricle import figures, metrics, quality
from echo_lightning.training.ventricle.inference import Logits, VentricleInference

InferenceT = TypeVar("InferenceT", bound=VentricleInference)


class VentricleModule(SegmentationModule[InferenceT]):
    """A `SegmentationModule` whose first class is the left-ventricular cavity.

    It supplies the predictions, figures, plausibility checks and interval calibration. A subclass
    has the hyperparameters `ef_method` and `ef_frames`, and a task from `create_ventricle_task`.

    Attributes:
        uses_tta: Whether the measured frames of full videos get test-time augmentation.
        uses_temporal_smoothing: Whether a video's logits are regularized over time instead.
    """

    uses_tta = False
    uses_temporal_smoothing = False

    def get_inference_arguments(self, video: RecordingFrames) -> dict[str, Any]:
        """Return the fields of the `VentricleInference` for `video`."""
        # The classes that the training data did not annotate have meaningless outputs.
        annotated_labels = self.metadata.baseline.get("structure_masks", self.structures)
        return {
            "recording": video.recording,
            "frames": video.frames.cpu().numpy(),
            "frame_indices": video.frame_indices,
            "segment_frames": partial(self.compute_logits, video),
            "class_indices": {
                label: index
                for index, label in enumerate(self.structures)
                if label in annotated_labels
            },
            "uses_labeled_phases": self.hparams["ef_frames"] == "labelled",
            "is_repeated": video.is_repeated,
            "is_smoothed": self.uses_temporal_smoothing
            and video.is_full_video
            and len(video.frames) >= temporal.MIN_FRAME_COUNT,
        }

    def compute_logits(
        self, video: RecordingFrames, positions: list[int], is_final: bool
    ) -> Logits:
        """Return the (N, classes, S, S) logits of `video.frames[positions]`.

        Only the logits that are `is_final` get test-time augmentation.
        """
        use_tta = is_final and video.is_full_video and self.uses_tta
        return self.segment_frames(video.frames[positions], use_tta)

    def get_volume_method(self, study: Study) -> VolumeMethod:
        """Return `ef_method`, or by default the method of the study's EF label."""
        return self.hparams["ef_method"] or study.ef_method

    def create_prediction_row(self, study: Study, inferences: list[InferenceT]) -> dict[str, Any]:
        """Return the prediction columns for a study's full videos."""
        method = self.get_volume_method(study)
        return metrics.create_prediction_row(study, inferences, method, self.metadata.baseline)

    def predict(self, batch: Batch) -> dict[str, list[Any]]:
        rows = []
        for sample_index, study in enumerate(batch["study"]):
            inferences = self.infer_sample(batch, sample_index)
            if batch["whole"][sample_index]:
                rows.append(self.create_prediction_row(study, inferences))
            else:  # validation between epochs
                rows.append(metrics.compute_dice_columns(inferences, self.metadata.baseline))
        return {name: [row[name] for row in rows] for name in rows[0]}

    def explain(self, batch: Batch) -> list[Picture]:
        inferences = self.get_inferences(batch)
        views = [inference.create_view() for inference in inferences]
        result = ejection.measure(views, self.get_volume_method(batch["study"][0]))
        return figures.create_pictures(inferences, result)

    def check_measurements(self, batch: Batch, predictions: pd.DataFrame) -> Iterator[str]:
        for inference in self.get_inferences(batch):
            yield from quality.check_cavities(inference)
        yield from super().check_measurements(batch, predictions)

    def compute_ef_errors(self, batch: Batch) -> list[EfError]:
        """Use the EF label for the dataset's protocol, and the tracings for every other."""
        (label_error,) = super().compute_ef_errors(batch)
        study = batch["study"][0]
        errors = quality.compare_with_tracings(self.get_inferences(batch))
        if study.has_label("ef") and self.get_volume_method(study) == study.ef_method:
            errors[label_error.protocol] = label_error.error
        return [
            EfError(protocol, study.id, label_error.video, error)
            for protocol, error in errors.items()
        ]

    def describe_protocol(self) -> str:
        names = {name for cell in self.predictions["ef_method"] for name in cell.split("; ")}
        methods = [f"{name} ({VOLUME_METHODS[name.split()[-1]]})" for name in sorted(names - {""})]
        frames = "the labelled ED and ES frames"
        if self.hparams["ef_frames"] == "beats":
            frames = "the beats detected in the area curve, and averaged over them"
        return (
            f"The model sees {self.inputs.describe_protocol()}. Dice and distances are averaged "
            "over the traced images, at their original resolution. EF is "
            f"{' or '.join(methods) or 'measured'} at {frames}; a study without an EF is scored "
            "with the baseline's prediction, and is omitted from the volume metrics. Reference "
            "volumes come from the tracings, by the same method."
        )

    def describe_model(self) -> dict[str, str]:
        methods = "; ".join(f"{name} is {text}" for name, text in VOLUME_METHODS.items())
        return super().describe_model() | {"ef_method": f"{methods}."}
