"""The LightningModule that every model extends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from echo_lightning import __version__, lightning_compat
from echo_lightning.cardiac import plausibility
from echo_lightning.data.batch import Batch
from echo_lightning.data.module import EchoDataModule
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.selection import DataRequirements
from echo_lightning.data.study import Study
from echo_lightning.errors import require
from echo_lightning.evaluation import categories, conformal, prediction_rows
from echo_lightning.evaluation.classification import Classes
from echo_lightning.evaluation.pictures import Picture
from echo_lightning.evaluation.task import Task
from echo_lightning.nn.transfer import transfer_batch
from echo_lightning.nn.weights import extract_state_dict, read_weights_file
from echo_lightning.training import (
    checkpoint,
    compilation,
    distributed,
    migrations,
    restoration,
    steps,
)
from echo_lightning.training.callbacks import DataLeakageCheck, Evaluator, TrainingStages
from echo_lightning.training.data_source import resolve_datamodule
from echo_lightning.training.export_spec import ExportSpec, create_default_spec
from echo_lightning.training.metadata import TrainingMetadata
from echo_lightning.training.onnx_export import Destination, export_model
from echo_lightning.training.optimisation import Optimisation
from echo_lightning.training.quality import QualitySignals
from echo_lightning.weights import CHECKPOINT_PATHS

T = TypeVar("T")
FitStage = Callable[[LightningModule, int], None]  # trains a module for a number of epochs


class EchoModule(LightningModule, ABC):
    """The base of all models. Any Trainer runs its stages, calibration and leakage check.

    A subclass sets `task`, `inputs` and `optimisation`, and implements `losses` and `predict`.
    Its constructor takes plain values, and accesses neither the disk nor the network.

    Attributes:
        paper: The name of a bundled model's directory under `papers/`, which subclasses inherit.
        trained_settings: Hyperparameters that cannot change without training again.
        fitted_settings: Hyperparameters that cannot change without running `after_fit` again.
        requires_float32_inputs: Whether half-precision inputs are rejected as too inexact.
        categories: The classes, if the model predicts the studies' `category`.
        data: The DataModule of the latest `fit`, `validate` or `test`.
        predictions: The result of the latest evaluation, with a row for each video.
        files: The files of that evaluation, such as masks, by path in the run directory.
        tables: Tables from the stages, by file name in the run directory.
        stage_pictures: Figures from `before_fit`, for the report.
        inferred_settings: The hyperparameters that `settings_from` supplied.
    """

    paper: ClassVar[str] = ""
    trained_settings: ClassVar[tuple[str, ...]] = ()
    fitted_settings: ClassVar[tuple[str, ...]] = ()
    requires_float32_inputs: ClassVar[bool] = False
    task: Task
    inputs: Inputs
    optimisation: Optimisation
    categories: Classes | None = None
    data: EchoDataModule

    def __init__(self) -> None:
        super().__init__()
        self.metadata = TrainingMetadata()
        self.has_initial_weights = False  # whether the constructor's weights have been replaced
        self.predictions = pd.DataFrame()
        self.files: dict[str, bytes] = {}
        self.tables: dict[str, pd.DataFrame] = {}
        self.stage_pictures: list[Picture] = []
        self.inferred_settings: dict[str, Any] = {}
        # With its studies, so that a second `prepare_fit` does not read every mask again.
        self._fitted_baseline: tuple[list[Study], dict[str, Any]] | None = None

    # Methods that a subclass implements.

    @abstractmethod
    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted scalar loss terms by name, for a training or validation batch."""

    @abstractmethod
    def predict(self, batch: Batch) -> Mapping[str, Tensor | list[Any]]:
        """Return an (N,) tensor or a list for each column of `predictions.csv`.

        The column `files` may hold each sample's files, such as masks, as `{path: bytes}`.
        """

    # Hooks that a subclass may override.

    def explain(self, batch: Batch) -> list[Picture]:
        """Return figures that explain the prediction for the single sample in `batch`."""
        return []

    def get_data_requirements(self) -> DataRequirements:
        """Return the inputs and preprocessing that the DataModule must serve."""
        return DataRequirements(
            self.inputs,
            is_trained=bool(self.metadata.trained_on),
            reference_statistics=self.metadata.appearance,
            format_1_hashes=frozenset().union(*self.metadata.seen.values()),
        )

    def settings_from(self, data: EchoDataModule) -> dict[str, Any]:
        """Return constructor arguments that the training data determines, such as the classes."""
        return {}

    def adapt_state_dict(self, content: dict[str, Any]) -> dict[str, Any]:
        """Return the state dict that fine-tuning loads from a checkpoint's `content`."""
        return extract_state_dict(content)

    def prepare_fit(self, data: EchoDataModule) -> None:
        """Validate the training data, fit the baseline and initialize a new model's weights."""
        if self.categories:
            categories.validate_categories(data, self.categories)
        studies = data.studies["train"]
        if not self._fitted_baseline or self._fitted_baseline[0] is not studies:
            self._fitted_baseline = (studies, self.task.compute_baseline(studies))
        self.metadata.baseline = self._fitted_baseline[1]
        self.metadata.trained_on = data.identity
        self.metadata.appearance = data.image_statistics
        if not self.has_initial_weights:
            self.initialize_weights()
            self.has_initial_weights = True

    def initialize_weights(self) -> None:
        """Load the backbone's pretrained weights, if `pretrained` or `weights` is set."""
        backbones: Any = [module for module in self.modules() if hasattr(module, "load_pretrained")]
        if backbones and (self.hparams.get("pretrained") or self.hparams.get("weights")):
            backbones[0].load_pretrained(self.hparams.get("weights"))

    def before_fit(self, data: EchoDataModule, fit_stage: FitStage) -> bool:
        """Run a stage before a new model's first fit, such as pretraining; return True if so."""
        return False

    def after_fit(self, data: EchoDataModule, fit_stage: FitStage) -> None:
        """Run a stage on the final weights. Its changes to the state dict are saved with them."""

    def measure_quality(self, batch: Batch) -> list[QualitySignals]:
        """Return signals of the prediction's reliability, for each recording in `batch`."""
        return []

    def check_measurements(self, batch: Batch, predictions: pd.DataFrame) -> Iterator[str]:
        """Yield reasons why `predictions`, the rows of one study's `batch`, are implausible."""
        if "ef" in predictions:
            yield from plausibility.check_ef(predictions["ef"].mean())

    def compute_ef_errors(self, batch: Batch) -> list[conformal.EfError]:
        """Return the errors against the EF labels in `batch`, which calibrate the interval."""
        table = self.predict_dataframe(batch)
        errors = table["ef"] - table["ef_true"]
        protocols = steps.list_ef_protocols(batch, table)
        return list(map(conformal.EfError, protocols, table["id"], table["video"], errors))

    def get_export_spec(self) -> ExportSpec:
        """Declare the ONNX graph. By default it computes the tensors that `predict` returns."""
        return create_default_spec(self)

    def describe_protocol(self) -> str:
        """Describe how `predictions` were computed, for the report."""
        inputs = self.inputs.describe_protocol()
        return f"The model sees {inputs}. {prediction_rows.AGGREGATION_DESCRIPTION}"

    def describe_model(self) -> dict[str, str]:
        """Return labelled facts about the model, for the report of `analyze`."""
        suffix = " phantoms" if self.metadata.synthetic else ""
        facts = {
            "Model": f"{type(self).__name__}: {self.task.title}",
            "Trained on": self.metadata.trained_on["dataset"] + suffix,
            "Input": self.inputs.describe_protocol(),
        }
        if conformal.COVERAGE in self.task.metrics:
            facts["Interval"] = conformal.describe_margins(self.metadata.ef_margins)
        return facts

    # Utilities for subclasses and callers.

    @property
    def name(self) -> str:
        """The model's name in run directories and reports."""
        return self.paper or type(self).__name__.lower()

    @property
    def predicts_masks(self) -> bool:
        return self.inputs.frame_sampler.is_segmentation

    @property
    def measures_quality(self) -> bool:
        return type(self).measure_quality is not EchoModule.measure_quality

    def apply_data_settings(self, data: EchoDataModule) -> None:
        """Run the constructor again if `settings_from` supplies arguments. Loaded weights stay."""
        settings = self.settings_from(data)
        if not settings:
            return
        trainer = lightning_compat.get_attached_trainer(self)
        metadata = self.metadata
        weights = self.state_dict() if self.has_initial_weights else None
        arguments = restoration.filter_init_arguments(type(self), {**self.hparams, **settings})
        type(self).__init__(self, **arguments)
        self.trainer = trainer
        self.metadata = metadata
        self.inferred_settings = settings
        if weights:
            self.load_state_dict(weights)

    def load_initial_weights(self, path: str | Path) -> None:
        """Fine-tune from a checkpoint or a state dict file, as `--init-from` does."""
        restoration.initialize_from_checkpoint(self, read_weights_file(path), str(path))

    def move_batch_to_device(self, batch: Batch) -> Batch:
        """Return `batch` with its tensors on the model's device."""
        return self.transfer_batch_to_device(batch, self.device, 0)

    def over_batches(
        self,
        function: Callable[[Batch], T],
        data: EchoDataModule,
        studies: Sequence[Study],
        description: str,
    ) -> list[T]:
        """Apply `function` to each evaluation batch of `studies`, without gradients.

        Every rank must call this. Each processes a shard, and receives all results in order.
        `description` labels the progress bar.
        """
        start = self.global_rank * len(studies) // self.trainer.world_size
        stop = (self.global_rank + 1) * len(studies) // self.trainer.world_size
        batches = steps.iter_batches(self, data, studies[start:stop], description)
        with torch.no_grad():
            return distributed.all_gather_list(list(map(function, batches)))

    def predict_dataframe(self, batch: Batch) -> pd.DataFrame:
        """Return a row for each sample, with its predictions, labels and baseline predictions."""
        outputs = {
            name: steps.convert_output(output, name) for name, output in self.predict(batch).items()
        }
        table = prediction_rows.create_clip_rows(
            batch, outputs, self.task.labels, self.metadata.baseline
        )
        if margins := self.metadata.ef_margins:
            protocols = steps.list_ef_protocols(batch, table)
            table[conformal.MARGIN_COLUMN] = [
                margins.get(protocol, np.nan) for protocol in protocols
            ]
        return table

    def compile_submodules(self, **options: Any) -> None:
        """Compile each network as one graph for training, with `torch.compile`'s `options`."""
        compilation.compile_networks(self, **options)

    # Lightning and torch hooks.

    def configure_callbacks(self) -> list[Callback]:
        return [DataLeakageCheck(), Evaluator(), TrainingStages()]

    def setup(self, stage: str) -> None:
        steps.validate_trainer(self, stage)
        steps.ignore_transfer_hook_warning()
        if stage == "predict":
            return
        self.data = resolve_datamodule(self.trainer, self.get_data_requirements())
        if stage == "fit":
            self.apply_data_settings(self.data)
            self.prepare_fit(self.data)
        elif self.categories:
            categories.validate_categories(self.data, self.categories)

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return transfer_batch(batch, device)

    def on_fit_start(self) -> None:
        # Calibration is valid only for the weights that it was computed with.
        self.metadata.ef_margins = {}
        self.metadata.quality_limits = {}

    def configure_optimizers(self) -> Any:
        # `hparams` may have been modified since the constructor ran, as by Lightning's Tuner.
        optimisation = self.optimisation.apply_changes(self.hparams_initial, self.hparams)
        return optimisation.create_optimizer_config(self.parameters(), self.trainer)

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not isinstance(scheduler, ReduceLROnPlateau):  # `on_validation_end` steps that one
            scheduler.step()

    def on_validation_end(self) -> None:
        self.optimisation.step_plateau_scheduler(self.trainer)

    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        terms = self.losses(batch)
        loss = torch.stack(list(terms.values())).sum()
        values = {"train/loss": loss} | {f"train/loss_{name}": term for name, term in terms.items()}
        self.log_dict(
            values, on_step=False, on_epoch=True, batch_size=len(batch["study"]), sync_dist=True
        )
        return loss

    def validation_step(self, batch: Batch, batch_idx: int = 0) -> pd.DataFrame:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            loss = torch.stack(list(self.losses(batch).values())).sum()
            self.log("val/loss", loss, batch_size=len(batch["study"]), sync_dist=True)
        return self.predict_step(batch)

    def test_step(self, batch: Batch, batch_idx: int = 0) -> pd.DataFrame:
        return self.predict_step(batch)

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> pd.DataFrame:
        require(
            self.metadata.trained_on,
            f"this {type(self).__name__} has no training metadata; fit it, or restore it with "
            "load_from_checkpoint or ckpt_path",
        )
        return self.predict_dataframe(batch)

    def on_save_checkpoint(self, content: dict[str, Any]) -> None:
        score = self.trainer.callback_metrics.get(self.optimisation.monitor_key)
        content[checkpoint.METADATA_KEY] = self.metadata.state_dict() | {
            "format": checkpoint.FORMAT_VERSION,
            "version": __version__,
            "paper": self.name,
            "class_path": restoration.get_class_path(type(self)),
            # `load_from_checkpoint` writes its overrides into Lightning's `hyper_parameters`.
            "settings": dict(self.hparams),
            "inputs": asdict(self.inputs),
            "score": None if score is None else float(score),
        }

    def on_load_checkpoint(self, content: dict[str, Any]) -> None:
        stored = migrations.migrate_metadata(content[checkpoint.METADATA_KEY])
        self.metadata = restoration.restore_metadata(self, stored)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.has_initial_weights = (
            True  # `prepare_fit` must not replace these weights with pretrained ones
        )
        return super().load_state_dict(*args, **kwargs)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Restore a model as Lightning does, migrating the hyperparameters of older formats."""
        if isinstance(checkpoint_path, str):
            checkpoint_path = CHECKPOINT_PATHS.get(checkpoint_path, checkpoint_path)
        if cls.paper in migrations.RENAMED_VALUES and isinstance(checkpoint_path, str | Path):
            settings = checkpoint.read_checkpoint(checkpoint_path)["hyper_parameters"]
            kwargs = {
                name: settings[name] for name in migrations.RENAMED_VALUES[cls.paper]
            } | kwargs
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def to_onnx(
        self, file_path: Destination = None, input_sample: Any = None, **kwargs: Any
    ) -> Any:
        """Export and verify the graph of `get_export_spec`. See `onnx_export.export_model`."""
        return export_model(self, file_path, input_sample, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("data", None)  # a copy of the model must not include the frame cache
        return state | {"_fitted_baseline": None}
