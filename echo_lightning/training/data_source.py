"""Resolution of the `EchoDataModule` behind the arguments of `Trainer.fit` or `Trainer.test`."""

from copy import copy
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import Subset

from echo_lightning import lightning_compat
from echo_lightning.data.dataset import EvaluationDataset
from echo_lightning.data.module import DATAMODULE_BY_DATASET, EchoDataModule
from echo_lightning.data.selection import DataRequirements
from echo_lightning.data.study import Study
from echo_lightning.errors import UserError, require


def resolve_datamodule(trainer: Trainer, requirements: DataRequirements) -> EchoDataModule:
    """Return the DataModule whose studies the running `trainer` serves.

    Baselines, stages and the leakage check need studies, not only batches. If the Trainer was
    called with loaders, the result is a copy of their DataModule with those loaders' studies.

    Args:
        trainer: A Trainer inside `fit`, `validate` or `test`.
        requirements: The model's requirements, which the loaders must have been built for.
    """
    arguments = lightning_compat.get_dataloader_arguments(trainer)
    first_argument = next(iter(arguments.values()))
    if isinstance(first_argument, EchoDataModule):
        return first_argument

    data = copy(_get_source(first_argument, requirements))
    data.studies = dict(data.studies)
    vars(data).pop("image_statistics", None)  # a cached property of the training studies
    for split, loader in arguments.items():
        if loader is trainer.lightning_module:  # no loader was passed for this split
            continue
        _get_source(loader, requirements)
        studies = _list_studies(loader.dataset)
        if split == "train":
            unlabeled = set(data.unlabeled_studies)
            data.unlabeled_studies = [study for study in studies if study in unlabeled]
            studies = [study for study in studies if study not in unlabeled]
        data.studies[split] = studies
    if "train" in arguments:
        _reject_common_patients(data)
    return data


def _reject_common_patients(data: EchoDataModule) -> None:
    """Reject loaders that have a patient in both training and validation, as `random_split` can."""
    training_patients = {item.patient for item in (*data.studies["train"], *data.unlabeled_studies)}
    common_patients = training_patients & {study.patient for study in data.studies.get("val", ())}
    require(
        not common_patients,
        f"{len(common_patients):,} patients are in both the training and the validation loader, "
        f"such as {min(common_patients, default='')}; split the dataset by patient",
    )


def _get_source(loader: Any, requirements: DataRequirements) -> EchoDataModule:
    """Return the DataModule that created the dataset of `loader`, if it suits the model."""
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    data = next((data for key, data in DATAMODULE_BY_DATASET.items() if key is dataset), None)
    if not data or not data.requirements:
        raise UserError(
            "the Trainer needs an EchoDataModule, or loaders of its datasets or of their Subsets, "
            f"got {type(loader if dataset is None else dataset).__name__}; the `Manifest` "
            "DataModule reads your own files"
        )
    actual = data.requirements
    require(
        actual.inputs == requirements.inputs
        and bool(actual.filter_training_studies) == bool(requirements.filter_training_studies),
        f"the loader was not set up for this model: it serves {actual.inputs.describe_protocol()}. "
        'Call datamodule.setup("fit", model), or the stage that you run, before creating it',
    )
    return data


def _list_studies(dataset: Any) -> list[Study]:
    """Return the distinct studies of a dataset. A `Subset` must load each sample to tell."""
    if isinstance(dataset, Subset):
        return list(dict.fromkeys(dataset[index]["study"] for index in range(len(dataset))))
    if isinstance(dataset, EvaluationDataset):
        return list(dict.fromkeys(item.study for item in dataset.items))
    return [*dataset.studies, *dataset.unlabeled_studies]
