"""The results that the papers report, from each experiment directory's `published.toml`."""

import tomllib

from echo_lightning.data.filters import RecordingFilter
from echo_lightning.data.module import PUBLISHED_SPLIT, EchoDataModule
from echo_lightning.training.module import EchoModule
from echo_lightning.workflows import experiments


def get_published_metrics(model: EchoModule, data: EchoDataModule) -> dict[str, float]:
    """Return the published metrics for this dataset, split, filter, label fraction and variant."""
    path = experiments.EXPERIMENT_DIRECTORY / model.paper / "published.toml"
    if not path.exists():
        return {}
    for result in tomllib.loads(path.read_text("utf-8"))["result"]:
        if (
            result["dataset"] == data.name
            and result.get("split", PUBLISHED_SPLIT) == data.describe_split()
            and RecordingFilter(**result.get("only", {})) == data.only
            and result.get("labelled_fraction", 1) == model.metadata.trained_on["labelled_fraction"]
            and all(model.hparams[name] == value for name, value in result.get("model", {}).items())
        ):
            return result["metrics"]
    return {}
