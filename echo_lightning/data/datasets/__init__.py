"""One module per dataset, each with a DataModule that reads it and writes phantoms for it."""

import importlib
import pkgutil

from echo_lightning.data.module import EchoDataModule
from echo_lightning.errors import require


def list_datasets() -> dict[str, type[EchoDataModule]]:
    """Import every dataset module, and return the DataModule classes by their `--data` name."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return {
        dataset_class.name: dataset_class
        for subclass in EchoDataModule.__subclasses__()
        for dataset_class in (subclass, *subclass.__subclasses__())
    }


def get_dataset_class(name: str) -> type[EchoDataModule]:
    """Return the DataModule class called `name`, or raise a `UserError` that lists the choices."""
    dataset_classes = list_datasets()
    require(
        name in dataset_classes,
        f"unknown dataset {name!r}; choose from {', '.join(sorted(dataset_classes))}",
    )
    return dataset_classes[name]
