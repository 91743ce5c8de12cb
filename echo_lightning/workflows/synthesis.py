"""The `synth` workflow, which writes a dataset of phantoms."""

from pathlib import Path

from echo_lightning.data import datasets, synthetic


def synth(dataset: str, directory: str | Path, studies: int = 100, seed: int = 0) -> Path:
    """Write phantoms in the format of a real dataset, and return their directory.

    Args:
        dataset: The dataset's name, such as `camus`.
        directory: A new or empty directory.
        studies: The number of studies.
        seed: A non-negative random seed.
    """
    directory = Path(directory).expanduser()
    writer = datasets.get_dataset_class(dataset).write_phantoms
    synthetic.write_dataset(directory, writer, studies, seed)
    return directory
