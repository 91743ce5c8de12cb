"""The DataModule that every dataset extends with its `list_studies` and `write_phantoms`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, Dataset

from echo_lightning import lightning_compat
from echo_lightning.data import loaders, workers
from echo_lightning.data.batch import Sample
from echo_lightning.data.dataset import EpochSampler, EvaluationDataset, TrainingDataset
from echo_lightning.data.disk_cache import DiskCache, get_cache_directory
from echo_lightning.data.filters import RecordingFilter
from echo_lightning.data.findings import Findings
from echo_lightning.data.image_statistics import ImageStatistics
from echo_lightning.data.sample_reader import SampleReader
from echo_lightning.data.sampling import Inputs
from echo_lightning.data.selection import DataRequirements, Mode, SelectionOptions, select_studies
from echo_lightning.data.settings import validate_settings
from echo_lightning.data.source import PUBLISHED_SPLIT, StudySource
from echo_lightning.data.study import SPLITS, Split, Study
from echo_lightning.data.transforms import Augment
from echo_lightning.media import Decoder

__all__ = ["DATAMODULE_BY_DATASET", "PUBLISHED_SPLIT", "EchoDataModule"]

STAGE_SPLITS: dict[str, tuple[Split, ...]] = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
}
# The DataModule behind each loader's dataset. An attribute would be pickled into the workers.
DATAMODULE_BY_DATASET: "WeakKeyDictionary[Dataset, EchoDataModule]" = WeakKeyDictionary()


@dataclass(kw_only=True, eq=False)
class EchoDataModule(StudySource):
    """A validated dataset, served with the views, frames and labels that the model requires.

    Args:
        batch_size: Samples per batch, on each device.
        num_workers: Loader processes. By default one for each core beyond two, up to eight.
        augment: Random augmentation of the training clips.
        decoder: The library that decodes videos.
        cache_gb: The memory limit for decoded frames, shared by the workers.
        disk_cache_gb: The size limit of the directory in which training runs share their
            preprocessed frames, which are patient images. 0 disables it.
        transform_on_device: Whether a fit augments and enlarges frames on the Trainer's device,
            instead of in the workers. By default it does so on CUDA devices.
        labelled_fraction: The fraction of training patients who keep their labels.
        label_seed: The seed that selects those patients.
        only: Exclude the recordings that do not meet these conditions.
        accepted: Reviewed `review.csv` files. The masks that they accept are trained on.
        predict_split: The studies that `predict` processes. For the `unlabelled` training
            studies it also writes the files for a review.
        shuffle_labels: Permute the training labels, as a negative control.
    """

    batch_size: int = 16
    num_workers: int | None = None
    augment: Augment = field(default_factory=Augment)
    decoder: Decoder = "pyav"
    cache_gb: float = 2.0
    disk_cache_gb: float = 20.0
    transform_on_device: bool | None = None
    labelled_fraction: float = 1.0
    label_seed: int = 0
    only: RecordingFilter = field(default_factory=RecordingFilter)
    accepted: tuple[str, ...] = ()
    predict_split: Literal["train", "val", "test", "all", "unlabelled"] = "test"
    shuffle_labels: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_settings(self)
        self.studies: dict[Split, list[Study]] = {}
        self.unlabeled_studies: list[Study] = []  # training studies that are not in `studies`
        self.notes: list[str] = []
        self.mode = Mode.TRAIN
        self.has_training_split = False  # whether any selection so far was for training
        self.requirements: DataRequirements | None = None  # of the latest selection
        self.disk_cache: DiskCache | None = None  # of the latest selection
        self._local_process_count = 1
        self._reference_statistics: ImageStatistics | None = None  # whose framing was reproduced

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that determine the training labels, without any path or patient id."""
        names = ("folds", "fold", "labelled_fraction", "label_seed", "shuffle_labels")
        settings = {name: getattr(self, name) for name in names}
        return {"dataset": self.name, "synthetic": self.synthetic} | settings

    @cached_property
    def image_statistics(self) -> ImageStatistics | None:
        """The image statistics of the training files."""
        studies = [*self.studies["train"], *self.unlabeled_studies]
        statistics = ImageStatistics.from_studies(studies, self.disk_cache)
        reference = self._reference_statistics if self.mode is Mode.TRAIN else None
        return statistics.inherit_framing(reference) if statistics and reference else statistics

    @property
    def worker_count(self) -> int:
        """`num_workers`, or its default for this machine."""
        if self.num_workers is not None:
            return self.num_workers
        return loaders.get_default_worker_count(self._local_process_count)

    @property
    def decodes_frames(self) -> bool:
        """False while fitting a model that caches its features, if there is no augmentation."""
        caches_features = self.requirements and self.requirements.caches_features
        return not (caches_features and self._running_stage == "fit" and self.augment == Augment())

    def get_stage_selection(self, stage: str) -> tuple[tuple[Split, ...], Mode]:
        """Return the splits and the selection mode of a Lightning stage, such as `fit`."""
        if stage != "predict":
            return STAGE_SPLITS[stage], Mode.TRAIN if stage == "fit" else Mode.EVALUATE
        if self.predict_split == "unlabelled":
            return ("train",), Mode.PROPOSE
        return SPLITS if self.predict_split == "all" else (self.predict_split,), Mode.PREDICT

    def prepare_studies(
        self,
        requirements: DataRequirements | Inputs,
        splits: Collection[Split] = SPLITS,
        mode: Mode = Mode.TRAIN,
        local_process_count: int = 1,
    ) -> None:
        """Select and validate the studies of `splits`. `setup` calls this when it is needed.

        Args:
            requirements: A model's requirements, or only its inputs.
            splits: The splits to load.
            mode: The purpose of the selection.
            local_process_count: Processes on this machine, which share one frame cache.

        Raises:
            UserError: With every problem found in the tables and the files.
        """
        if isinstance(requirements, Inputs):
            requirements = DataRequirements(requirements)
        self.studies = {}
        self.requirements = requirements
        self.mode = mode
        self.has_training_split |= mode is Mode.TRAIN
        self._local_process_count = local_process_count
        reference = requirements.reference_statistics
        if mode is Mode.TRAIN and reference and not reference.is_inherited:
            reference = None  # the training files define the framing
        self._reference_statistics = reference
        if self.disk_cache_gb:  # without training, frames are needed once, so none are written
            max_bytes = int(self.disk_cache_gb * 2**30) if mode is Mode.TRAIN else 0
            self.disk_cache = DiskCache(get_cache_directory(), max_bytes)
        options = SelectionOptions(
            splits=splits,
            source=f"{self.name} in {self.directory}",
            identity=self.identity,
            only=self.only,
            labelled_fraction=self.labelled_fraction,
            label_seed=self.label_seed,
            accepted=self.accepted,
            shuffle_labels=self.shuffle_labels,
            reference_statistics=reference,
            disk_cache=self.disk_cache,
        )
        findings = Findings()
        inputs = requirements.inputs
        selection = select_studies(self.load_studies(findings), inputs, options, mode, findings)
        workers.require_resources(self.worker_count, self.batch_size, inputs)
        self.studies = dict(selection.studies)
        self.unlabeled_studies = selection.unlabeled_studies
        self.notes = [*selection.notes]
        if mode is Mode.TRAIN and "train" in splits and requirements.filter_training_studies:
            self.studies["train"] = requirements.filter_training_studies(self.studies["train"])
            count, total = len(self.studies["train"]), len(selection.studies["train"])
            if count < total:
                self.notes.append(f"The model selected {count:,} of {total:,} training studies")
        vars(self).pop("image_statistics", None)  # invalidates the cached property

        # The cache admits recordings in this order, so the training recordings come first.
        studies = [*chain(*self.studies.values()), *self.unlabeled_studies]
        studies.sort(key=lambda study: study.split != "train")
        # With several processes, `setup` allocates one cache for all of them.
        cache_bytes = self._cache_bytes if local_process_count == 1 else 0
        self.reader = SampleReader(
            studies, inputs, self.decoder, cache_bytes, self.worker_count > 0, self.disk_cache
        )

    def setup(self, stage: str, model: Any = None) -> None:
        """Prepare the studies of a Lightning stage, unless they are prepared already.

        After `fit`, the other stages keep its split and preprocessing.

        Args:
            stage: `fit`, `validate`, `test` or `predict`.
            model: An `EchoModule`, an object with an `inputs` attribute, or an `Inputs`. The
                default is the running Trainer's model, then the previous call's, and then
                `get_default_inputs()`.
        """
        trainer = self._running_trainer
        requirements = self._resolve_requirements(model or (trainer and trainer.lightning_module))
        splits, mode = self.get_stage_selection(stage)
        previous = self.requirements if self.studies else None
        is_reusable = previous == requirements and self.mode is mode
        if previous and previous.inputs == requirements.inputs and self.mode is Mode.TRAIN:
            if stage == "fit":
                is_reusable = requirements.filter_training_studies == (
                    previous.filter_training_studies
                )
            elif mode is Mode.EVALUATE:
                splits, mode, is_reusable = (*self.studies, *splits), Mode.TRAIN, True
        if not is_reusable or not self.studies.keys() >= set(splits):
            process_count = loaders.get_local_process_count(trainer)
            self.prepare_studies(requirements, dict.fromkeys(splits), mode, process_count)
        self.requirements = requirements
        if trainer and self._local_process_count > 1 and not self.reader.cache.is_file_backed:
            loaders.share_frame_cache(self.reader.cache, self._cache_bytes, trainer)

    def train_dataloader(self) -> DataLoader[Sample]:
        self.setup("fit")
        reader = self.reader.copy_with_options(decode_frames=self.decodes_frames)
        seed = torch.initial_seed() % 2**32
        dataset = TrainingDataset(
            self.studies["train"], reader, self.augment, seed, self.unlabeled_studies
        )
        return self.create_train_dataloader(dataset, self.batch_size, self._running_trainer)

    def val_dataloader(self) -> DataLoader[Sample]:
        stage = self._running_stage or ("fit" if self.mode is Mode.TRAIN else "validate")
        self.setup(stage)
        if stage != "fit":
            return self.create_evaluation_dataloader(self.studies["val"])
        # Between epochs only clips are scored: full videos could take longer than the epoch.
        reader = self.reader.copy_with_options(decode_frames=self.decodes_frames)
        dataset = EvaluationDataset(self.studies["val"], reader)
        return self.create_dataloader(dataset, self.batch_size, trainer=self._running_trainer)

    def test_dataloader(self) -> DataLoader[Sample]:
        self.setup("test")  # Lightning restores `ckpt_path` after its own call of `setup`
        return self.create_evaluation_dataloader(self.studies["test"])

    def predict_dataloader(self) -> DataLoader[Sample]:
        self.setup("predict")
        splits, mode = self.get_stage_selection("predict")
        if mode is Mode.PROPOSE:
            return self.create_evaluation_dataloader(self.unlabeled_studies)
        return self.create_evaluation_dataloader(
            [study for split in splits for study in self.studies[split]]
        )

    def create_evaluation_dataset(self, split: Split) -> EvaluationDataset:
        """Return the samples that the final evaluation of `split` uses."""
        return EvaluationDataset(
            self.studies[split], self.reader, self.reader.inputs.uses_full_video
        )

    def create_evaluation_dataloader(self, studies: Sequence[Study]) -> DataLoader[Sample]:
        """Return a loader of prepared `studies`, sampled as in the final evaluation."""
        uses_full_videos = self.reader.inputs.uses_full_video
        dataset = EvaluationDataset(studies, self.reader, uses_full_videos)
        return self.create_dataloader(
            dataset, 1 if uses_full_videos else self.batch_size
        )  # lengths differ

    def create_train_dataloader(
        self, dataset: TrainingDataset, batch_size: int, trainer: Trainer | None
    ) -> DataLoader[Sample]:
        """Return a loader of this process's shard of `dataset`, reshuffled in each epoch."""
        world_size, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        sampler = EpochSampler(dataset, world_size, rank, seed=dataset.seed)
        # Workers start prefetching while a resumed run's `current_epoch` is still one too low.
        sampler.set_epoch(lightning_compat.get_processed_epoch_count(trainer) if trainer else 0)
        return self.create_dataloader(dataset, batch_size, sampler, trainer)

    def create_dataloader(
        self,
        dataset: Dataset[Sample],
        batch_size: int,
        sampler: EpochSampler | None = None,
        trainer: Trainer | None = None,
    ) -> DataLoader[Sample]:
        """Return a loader of `dataset` with this DataModule's worker settings.

        If `trainer` is given, the frames are transformed as `transform_on_device` specifies.
        """
        active_trainer = trainer or self.trainer
        device = active_trainer.strategy.root_device if active_trainer else torch.device("cpu")
        uses_cuda = device.type == "cuda"
        uses_device = uses_cuda if self.transform_on_device is None else self.transform_on_device
        loader = loaders.build_dataloader(
            dataset,
            batch_size,
            sampler,
            self.worker_count,
            self.reader.cache.is_file_backed,
            pin_memory=uses_cuda,
            transform_device=device if trainer and uses_device else None,
        )
        DATAMODULE_BY_DATASET[loader.dataset] = self
        return loader

    @property
    def _cache_bytes(self) -> int:
        return int(self.cache_gb * 2**30)

    @property
    def _running_stage(self) -> str | None:
        """The stage that a Trainer is running with this DataModule, if any."""
        state = self.trainer and self.trainer.state
        return state.fn.value if state and state.fn and state.status == "running" else None

    @property
    def _running_trainer(self) -> Trainer | None:
        return self.trainer if self._running_stage else None

    def _resolve_requirements(self, model: Any) -> DataRequirements:
        """Return the requirements of `model`, which `setup` describes."""
        if hasattr(model, "get_data_requirements"):
            return model.get_data_requirements()
        inputs = getattr(model, "inputs", model)
        if isinstance(inputs, Inputs):
            return DataRequirements(inputs)
        if self.requirements and model is not None:  # it cannot use another model's feature cache
            return DataRequirements(self.requirements.inputs)
        return self.requirements or DataRequirements(self.get_default_inputs())
