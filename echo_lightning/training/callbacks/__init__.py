"""Lightning callbacks. `EchoModule.configure_callbacks` supplies those that a model requires."""

from echo_lightning.training.callbacks.checkpoint import BestAndLastCheckpoint, LastCheckpoint
from echo_lightning.training.callbacks.cuda_flags import FastCudaKernels
from echo_lightning.training.callbacks.evaluator import Evaluator
from echo_lightning.training.callbacks.figures import FigureLogger
from echo_lightning.training.callbacks.leakage import DataLeakageCheck
from echo_lightning.training.callbacks.progress import EpochSummary, ProgressBar, ValidateLastEpoch
from echo_lightning.training.callbacks.stages import TrainingStages

__all__ = [
    "BestAndLastCheckpoint",
    "DataLeakageCheck",
    "EpochSummary",
    "Evaluator",
    "FastCudaKernels",
    "FigureLogger",
    "LastCheckpoint",
    "ProgressBar",
    "TrainingStages",
    "ValidateLastEpoch",
]
