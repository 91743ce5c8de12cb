"""PyTorch datasets of training and evaluation clips, and the sampler of the training dataset."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, product
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
import torch
from torch import distributed
from torch.utils.data import Dataset, DistributedSampler

from echo_lightning.data.batch import Sample
from echo_lightning.data.sample_reader import Clip, SampleReader
from echo_lightning.data.study import Recording, Study
from echo_lightning.data.transforms import Augment

RANDOM_EPOCH_LIMIT = 2**31


class TrainingDataset(Dataset[Sample]):
    """Random, augmented clips: for each view, one random video and random clips of it.

    An epoch has one sample per study, labeled or not, so its length does not depend on the
    fraction of labeled studies. Labeled studies are oversampled to provide every sample, or at
    least half of the samples if `inputs.uses_unlabeled` is set.

    The dataset has two kinds of key:

    - `dataset[epoch, index]`, as yielded by `EpochSampler`, depends only on `seed` and the key.
      It is therefore the same with any number of workers, and after resuming.
    - `dataset[index]`, as used by a DataLoader with `shuffle=True`, draws new clips and a new
      augmentation on every access, from PyTorch's global generator. The study is that of epoch 0.
      If one epoch cannot contain every study (class balancing, or a majority of unlabeled
      studies), the study is drawn too, so that none is excluded from training.

    Args:
        studies: The labeled studies.
        reader: A reader that was constructed with all of the studies.
        augment: The augmentation of each clip.
        seed: Seeds the selection of videos and clips, and the augmentation.
        unlabeled_studies: The studies that lack `inputs.labels`.

    Attributes:
        labeled_sample_count: Samples at indices below this count are from labeled studies.
    """

    def __init__(
        self,
        studies: Sequence[Study],
        reader: SampleReader,
        augment: Augment,
        seed: int,
        unlabeled_studies: Sequence[Study] = (),
    ) -> None:
        self.studies = studies
        self.reader = reader
        self.augment = augment
        self.seed = seed
        self.unlabeled_studies = unlabeled_studies
        self.labeled_sample_count = len(self)
        if reader.inputs.uses_unlabeled:
            self.labeled_sample_count = max(len(studies), math.ceil(len(self) / 2))
        self._studies_by_class: list[list[Study]] = []
        if reader.inputs.balance_classes:
            for name in sorted({str(study.category) for study in studies}):
                class_studies = [study for study in studies if study.category == name]
                self._studies_by_class.append(class_studies)

    def __len__(self) -> int:
        return max(
            len(self.studies) + len(self.unlabeled_studies), self.reader.inputs.min_epoch_length
        )

    def __getitem__(self, key: SupportsIndex | tuple[int, int]) -> Sample:
        if isinstance(key, tuple):
            epoch, index = key
            index = self._normalize_index(index)
            study_epoch = epoch
        else:
            index = self._normalize_index(key)
            epoch = int(torch.randint(RANDOM_EPOCH_LIMIT, (), device="cpu"))
            study_epoch = 0 if self._epoch_contains_all_studies else epoch
        rng = np.random.default_rng([self.seed, epoch, index])
        return self._read_random_clips(self._select_study(study_epoch, index), rng)

    def _normalize_index(self, key: SupportsIndex) -> int:
        """Convert `key` to a non-negative index as a list does, or raise `IndexError`."""
        index = operator.index(key)
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for a dataset of {len(self)} samples")
        return index % len(self)

    @cached_property
    def _epoch_contains_all_studies(self) -> bool:
        """Whether epoch 0 contains every study that any epoch contains."""
        eligible_studies = set(self.studies)
        if self.labeled_sample_count < len(self):
            eligible_studies.update(self.unlabeled_studies)
        return eligible_studies <= {self._select_study(0, index) for index in range(len(self))}

    def _select_study(self, epoch: int, index: int) -> Study:
        """Return the study of sample `index` in `epoch`."""
        if self._studies_by_class:
            # Round robin over the classes, and over the studies of each class.
            sample_number = epoch * len(self) + index
            round_index, class_index = divmod(sample_number, len(self._studies_by_class))
            class_studies = self._studies_by_class[class_index]
            return class_studies[round_index % len(class_studies)]

        if index < self.labeled_sample_count:
            studies = self.studies
            sample_count = self.labeled_sample_count
        else:
            studies = self.unlabeled_studies
            sample_count = len(self) - self.labeled_sample_count
            index -= self.labeled_sample_count
        # Each epoch continues where the last one stopped, so all studies are used equally often.
        offset = epoch * (sample_count % len(studies))
        return studies[(index + offset) % len(studies)]

    def _read_random_clips(self, study: Study, rng: np.random.Generator) -> Sample:
        """Draw a video, its clips and an augmentation seed for each view, and read the sample."""
        inputs = self.reader.inputs
        clips_by_view: list[Sequence[Clip | None]] = []
        for view in inputs.views:
            recordings = study.get_recordings(view)
            if not recordings:
                clips_by_view.append([None] * inputs.clips_per_view)
                continue
            recording = recordings[rng.integers(len(recordings))]
            starts = [
                inputs.frame_sampler.sample_training_start(recording, rng)
                for _ in range(inputs.clips_per_view)
            ]
            clips_by_view.append([Clip(recording, start) for start in starts])
        # The view axis holds the first clip of every view, then the second clip, and so on.
        clips = [clip for clip_group in zip(*clips_by_view, strict=True) for clip in clip_group]
        view_seeds = rng.integers(2**32, size=len(inputs.views)).tolist()
        return self.reader.read_sample(
            study, clips, self.augment, view_seeds * inputs.clips_per_view
        )


class EpochSampler(DistributedSampler[Any]):
    """Shuffles a `TrainingDataset` and yields `(epoch, index)` keys for one process.

    With the epoch in the key, a sample does not depend on the random state of a DataLoader worker.
    Labeled and unlabeled samples are interleaved evenly, so that batches have the same fraction of
    labeled samples. The epoch advances after each iteration, unless `set_epoch` overrides it.

    When Lightning resumes a run, it starts the workers before it calls `set_epoch`. To resume with
    a DataLoader that has workers and was created outside a DataModule, call `set_epoch` first.

    Args:
        dataset: The dataset to sample from.
        num_replicas: Number of processes. The default is the world size at the time of iteration,
            or 1 without a process group, so the sampler can be created before `Trainer.fit`.
        rank: Rank of this process. The default is determined in the same way.
        seed: Seeds the order; it must be equal in all processes. The default is `dataset.seed`.
    """

    dataset: TrainingDataset

    def __init__(
        self,
        dataset: TrainingDataset,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int | None = None,
    ) -> None:
        self._requested_replicas = num_replicas
        self._requested_rank = rank
        seed = dataset.seed if seed is None else seed
        super().__init__(dataset, *self._get_world_size_and_rank(), seed=seed)

    def __len__(self) -> int:
        self._update_partition()
        return self.num_samples

    def __iter__(self) -> Iterator[tuple[int, int]]:
        self._update_partition()
        epoch = self.epoch
        indices = np.fromiter(super().__iter__(), int)
        self.epoch += 1  # For plain loops; Lightning calls `set_epoch` before every epoch.

        is_labeled = indices < self.dataset.labeled_sample_count
        sort_keys = np.empty(len(indices))
        for is_in_group in (is_labeled, ~is_labeled):
            sort_keys[is_in_group] = np.linspace(0, 1, is_in_group.sum(), endpoint=False)
        for index in indices[sort_keys.argsort(kind="stable")].tolist():
            yield epoch, index

    def _get_world_size_and_rank(self) -> tuple[int, int]:
        """Return the constructor's values, with those of the process group in place of None."""
        is_distributed = distributed.is_available() and distributed.is_initialized()
        world_size = self._requested_replicas
        if world_size is None:
            world_size = distributed.get_world_size() if is_distributed else 1
        rank = self._requested_rank
        if rank is None:
            rank = distributed.get_rank() if is_distributed else 0
        return world_size, rank

    def _update_partition(self) -> None:
        """Recompute the base class's partition, since a process group may have started."""
        self.num_replicas, self.rank = self._get_world_size_and_rank()
        self.num_samples = math.ceil(len(self.dataset) / self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas


class EvaluationItem(NamedTuple):
    """The clips of one evaluation sample, and its `video` and `clip` entries."""

    study: Study
    video_index: int
    clip_index: int
    clips: list[Clip | None]


class EvaluationDataset(Dataset[Sample]):
    """Every evaluation clip of every video, in a fixed order and without augmentation.

    Args:
        studies: The studies to evaluate.
        reader: A reader that was constructed with these studies.
        full_video: Whether each video is one clip of its full length. Such samples differ in
            length, so they require a batch size of 1.

    Attributes:
        items: The study and clips of each sample.
    """

    def __init__(
        self, studies: Sequence[Study], reader: SampleReader, full_video: bool = False
    ) -> None:
        self.reader = reader
        self.full_video = full_video
        self.items: list[EvaluationItem] = []
        for study in studies:
            recordings_by_view = [study.get_recordings(view) for view in reader.inputs.views]
            pairings = list_pairings(recordings_by_view, reader.inputs.max_pairings)
            for video_index, recordings in enumerate(pairings):
                for clip_index, clips in enumerate(self._iter_clips(recordings)):
                    self.items.append(EvaluationItem(study, video_index, clip_index, clips))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Sample:
        item = self.items[index]
        sample = self.reader.read_sample(item.study, item.clips)
        sample["video"] = item.video_index
        sample["clip"] = item.clip_index
        return sample

    def _iter_clips(self, recordings: Sequence[Recording | None]) -> Iterator[list[Clip | None]]:
        """Yield the clips of each sample, given one recording per view or None if it is missing."""
        if self.full_video:
            yield [Clip(recording, None) if recording else None for recording in recordings]
            return
        sampler = self.reader.inputs.frame_sampler
        clip_count = max(sampler.count_clips(recording) for recording in recordings if recording)
        for clip_index in range(clip_count):
            yield [
                Clip(recording, sampler.get_evaluation_start(recording, clip_index))
                if recording
                else None
                for recording in recordings
            ]


def list_pairings(
    recordings_by_view: list[list[Recording]], max_pairings: int | None
) -> list[tuple[Recording | None, ...]]:
    """Return combinations of one recording per view, with None for a missing view.

    The i-th combination has the i-th recording of each view, and a view with fewer recordings is
    cycled, until every recording is used. If `max_pairings` is set, that list is truncated to it,
    or extended to it with other combinations.
    """
    candidates_by_view: list[Sequence[Recording | None]] = [
        recordings or [None] for recordings in recordings_by_view
    ]
    pairings = [
        tuple(candidates[index % len(candidates)] for candidates in candidates_by_view)
        for index in range(max(map(len, candidates_by_view)))
    ]
    pairings.extend(islice(product(*candidates_by_view), max_pairings or 0))
    unique_pairings = list(dict.fromkeys(pairings))
    return unique_pairings[:max_pairings]
