"""The Transporter's perceptual and classification losses."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from echo_lightning.data.study import Study
from echo_lightning.evaluation.classification import Classes

PERCEPTUAL_SCALE_COUNT = 3
LABEL_SMOOTHING = 0.1


def compute_perceptual_loss(backbone: nn.Module, reconstruction: Tensor, target: Tensor) -> Tensor:
    """Sum the feature MSE over the scales of `backbone`, with each map as a grayscale image."""
    reconstruction_features = backbone(reconstruction.flatten(0, 1)[:, None])
    target_features = backbone(target.flatten(0, 1)[:, None])
    scale_losses = list(map(functional.mse_loss, reconstruction_features, target_features))
    return torch.stack(scale_losses).sum()


class BalancedCrossEntropy:
    """Cross-entropy that weights the classes equally, and discounts patients with many studies.

    A patient's total weight is proportional to the square root of their number of studies. The
    weights average 1 over the training studies, including the unlabeled ones, whose weight is 0.

    Args:
        classes: The categories.
        training_studies: The studies that determine the weights.
    """

    def __init__(self, classes: Classes, training_studies: Sequence[Study]) -> None:
        self.classes = classes
        labeled_studies = [study for study in training_studies if study.category]
        self._study_counts = Counter(study.patient for study in labeled_studies)
        totals: dict[float, float] = {}
        for study in labeled_studies:
            index = classes.get_index(study.category)
            totals[index] = totals.get(index, 0) + self._get_patient_weight(study)
        self._class_weights = {
            index: len(training_studies) / len(totals) / total for index, total in totals.items()
        }

    def __call__(self, logits: Tensor, studies: Sequence[Study]) -> Tensor:
        """Return the scalar loss of the (N, classes) `logits` of N `studies`.

        Without any label it is 0 and still depends on `logits`, as DDP requires.
        """
        targets = torch.zeros(logits.shape)
        for row, study in enumerate(studies):
            if study.category:
                index = self.classes.get_index(study.category)
                weight = self._class_weights.get(index, 1) * self._get_patient_weight(study)
                targets[row, int(index)] = weight
        targets = targets.to(logits.device, non_blocking=True)
        targets = targets.lerp(targets.mean(1, keepdim=True), LABEL_SMOOTHING)
        return -(targets * functional.log_softmax(logits, 1)).sum(1).mean()

    def _get_patient_weight(self, study: Study) -> float:
        return 1 / math.sqrt(self._study_counts.get(study.patient, 1))
