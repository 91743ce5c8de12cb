"""Ablations of the training labels: keeping only a fraction of them, and permuting them."""

from dataclasses import replace

import numpy as np

from echo_lightning.data.findings import Findings
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.splits import sample_patients
from echo_lightning.data.study import Study


def hide_labels(
    studies: list[Study], inputs: Inputs, labeled_fraction: float, seed: int, findings: Findings
) -> list[Study]:
    """Remove the labels of all but a random sample of the training patients.

    Call this before `validation.inspect_files`, so that no hidden label's file is ever opened.

    Args:
        studies: The studies of every split. Only training studies are changed.
        inputs: The sample is drawn from the patients whom `inputs.is_labeled` accepts.
        labeled_fraction: The fraction of those patients who keep their labels, in (0, 1].
        seed: The random seed of the sample.
        findings: Receives a note with the sample size.

    Returns:
        The studies, except those that had only masks and are therefore empty.
    """
    labeled_studies = [
        study for study in studies if study.split == "train" and inputs.is_labeled(study)
    ]
    if labeled_fraction == 1 or not labeled_studies:
        return studies
    labeled_patients = sample_patients(labeled_studies, labeled_fraction, seed)
    findings.notes.append(
        f"Only {len(labeled_patients):,} training patients keep their labels "
        f"({labeled_fraction:.0%} of them, with seed {seed})"
    )
    remaining_studies = []
    for study in studies:
        if study.split == "train" and study.patient not in labeled_patients:
            study = study.drop_labels()
        if any(recording.files or recording.masks for recording in study.recordings):
            remaining_studies.append(study)
    return remaining_studies


def permute_labels(studies: list[Study]) -> list[Study]:
    """Permute EF, category and severity across studies with a fixed seed, as a negative control."""
    permutation = np.random.default_rng(0).permutation(len(studies))
    label_sources = [studies[index] for index in permutation]
    return [
        replace(study, ef=source.ef, category=source.category, severity=source.severity)
        for study, source in zip(studies, label_sources, strict=True)
    ]
