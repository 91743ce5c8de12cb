"""The classifiers that map the 18 motion features to a diagnosis and to hypokinetic segments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from echo_lightning.cardiac.motion import FEATURE_GROUPS
from echo_lightning.cardiac.wall import SEGMENTS
from echo_lightning.console import print_rank_zero
from echo_lightning.data.batch import Batch
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.study import DIAGNOSES, Study
from echo_lightning.papers.mi.classifiers import KINDS, Array, Classifier, ClassifierSettings, Kind
from echo_lightning.training.estimator import PostFitEstimator
from echo_lightning.training.module import FitStage

if TYPE_CHECKING:
    from echo_lightning.papers.mi.module import WallMotion

# Studies that have a diagnosis label, each with its (3, 6) features.
LabeledFeatures = Sequence[tuple[Study, Array]]
NOISY_SEGMENT = 5  # excluded in the paper's five-segment variant
VARIANTS = {
    (kind, segment_count): f"{kind}{segment_count}" for segment_count in (6, 5) for kind in KINDS
}


@dataclass(frozen=True, eq=False)
class DiagnosisModel:
    """Every classifier type on six and on five segments, and each segment's motion threshold."""

    classifiers: dict[str, Classifier]  # by the names in `VARIANTS`
    groups: tuple[str, ...]  # the feature groups that the classifiers use
    thresholds: list[float] | None  # a segment with less boundary motion is hypokinetic

    @classmethod
    def fit(
        cls, samples: LabeledFeatures, groups: tuple[str, ...], settings: ClassifierSettings
    ) -> Self:
        """Fit the classifiers to the feature `groups`, and thresholds to any segment labels."""
        features = np.stack([study_features for _, study_features in samples])
        has_infarct = np.array([DIAGNOSES.index(str(study.category)) for study, _ in samples], bool)
        classifiers = {
            name: Classifier.fit(
                kind, _select_features(features, groups, segment_count), has_infarct, settings
            )
            for (kind, segment_count), name in VARIANTS.items()
        }
        segment_labels = {
            index: np.isin(SEGMENTS, study.infarcted)
            for index, (study, _) in enumerate(samples)
            if study.infarcted is not None
        }
        thresholds = None
        if segment_labels:
            boundary_motion = features[list(segment_labels), 0]
            is_infarcted = np.array(list(segment_labels.values()))
            thresholds = list(map(_fit_threshold, boundary_motion.T, is_infarcted.T))
        return cls(classifiers, groups, thresholds)

    def predict_score(self, features: Array, kind: Kind, segment_count: int) -> float:
        """Return the infarct score, from 0 to 1, of one study's (3, 6) `features`."""
        selected = _select_features(features[None], self.groups, segment_count)
        return float(self.classifiers[VARIANTS[kind, segment_count]].predict_score(selected)[0])

    def find_hypokinetic_segments(self, features: Array) -> tuple[int, ...]:
        """Return the segments whose boundary motion in (3, 6) `features` is below threshold."""
        return tuple(np.array(SEGMENTS)[features[0] < self.thresholds].tolist())

    def state_dict(self) -> dict[str, Any]:
        classifiers = {
            name: classifier.state_dict() for name, classifier in self.classifiers.items()
        }
        return {"classifiers": classifiers, "groups": self.groups, "limits": self.thresholds}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        classifiers = {
            name: Classifier.from_state_dict(classifier_state)
            for name, classifier_state in state["classifiers"].items()
        }
        return cls(classifiers, state["groups"], state["limits"])


class InfarctEstimator(PostFitEstimator):
    """The classifiers, fitted to the motion of the final segmenter's walls.

    They have no tuned hyperparameter, so they train on the validation studies too. A second set,
    trained without those studies, predicts for them.

    Attributes:
        diagnosis_models: The set for `val` studies and the set for `other` ones; empty if unfitted.
        description: The result of `fit`, for reports.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.diagnosis_models: dict[str, DiagnosisModel] = {}
        self.description = "No classifier has been fitted to this checkpoint"

    def fit(self, model: "WallMotion", data: EchoDataModule, fit_stage: FitStage) -> None:
        training = _extract_features(model, data, [*data.studies["train"], *data.unlabeled_studies])
        validation = _extract_features(model, data, data.studies["val"])
        if not any(study.category in DIAGNOSES for study in data.studies["train"]):
            self.description = (
                "No classifier was fitted: the training studies have no infarct labels"
            )
        elif len({study.category for study, _ in training}) < 2:
            counts = _describe_class_counts(training)
            self.description = f"No classifier was fitted: motion was measured in only {counts}"
        else:
            hparams = model.hparams
            seed = torch.initial_seed() % 2**32
            settings = ClassifierSettings(
                hparams["svm_c"], hparams["trees"], hparams["pruning"], seed
            )
            self.diagnosis_models = {
                name: DiagnosisModel.fit(samples, tuple(hparams["groups"]), settings)
                for name, samples in (("val", training), ("other", training + validation))
            }
            counts = _describe_class_counts(training + validation)
            self.description = (
                f"The classifiers were fitted to {counts}, and for validation studies to the "
                f"{len(training):,} training videos alone"
            )
        print_rank_zero(f"{self.description}.")

    def get_diagnosis_model(self, study: Study) -> DiagnosisModel | None:
        """Return the classifiers for the split of `study`, or None if unfitted."""
        return self.diagnosis_models.get("val" if study.split == "val" else "other")

    def state_dict(self) -> dict[str, Any]:
        states = {name: model.state_dict() for name, model in self.diagnosis_models.items()}
        return {"diagnoses": states, "verdict": self.description}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.diagnosis_models = {
            name: DiagnosisModel.from_state_dict(model_state)
            for name, model_state in state["diagnoses"].items()
        }
        self.description = state["verdict"]


def _extract_features(
    model: "WallMotion", data: EchoDataModule, studies: list[Study]
) -> list[tuple[Study, Array]]:
    """Return each study that has a diagnosis label and measurable motion, with its features."""

    def measure_batch(batch: Batch) -> tuple[Study, Array | None]:
        motion, _ = model.measure_motion(model.infer_sample(batch))
        features = motion.features(model.hparams["normalisation"]) if motion else None
        return batch["study"][0], features

    labeled_studies = [study for study in studies if study.category in DIAGNOSES]
    results = model.over_batches(measure_batch, data, labeled_studies, "Measuring walls")
    return [(study, features) for study, features in results if features is not None]


def _describe_class_counts(samples: LabeledFeatures) -> str:
    infarct_count = sum(study.category == DIAGNOSES[1] for study, _ in samples)
    return f"{infarct_count:,} videos with an infarct and {len(samples) - infarct_count:,} without"


def _select_features(features: Array, groups: Sequence[str], segment_count: int) -> Array:
    """Flatten the selected groups and segments of (N, 3, 6) `features` to (N, F)."""
    is_selected = [
        segment_count == len(SEGMENTS) or segment != NOISY_SEGMENT for segment in SEGMENTS
    ]
    group_features = features[:, np.isin(FEATURE_GROUPS, groups)]
    return group_features[:, :, is_selected].reshape(len(features), -1)


def _fit_threshold(motion: Array, is_infarcted: Array) -> float:
    """Return the most accurate threshold on `motion`; 0 if none is better than no positives."""
    values = np.unique(motion)
    candidates = np.concatenate([[0], (values[1:] + values[:-1]) / 2])
    true_positives = np.sort(motion[is_infarcted]).searchsorted(candidates)
    false_positives = np.sort(motion[~is_infarcted]).searchsorted(candidates)
    return float(candidates[(true_positives - false_positives).argmax()])
