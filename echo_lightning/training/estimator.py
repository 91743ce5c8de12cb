"""Estimators that are fitted to a network's final weights, such as prototypes or classifiers."""

from abc import ABC, abstractmethod
from typing import Any

from echo_lightning.data.module import EchoDataModule
from echo_lightning.training.module import EchoModule, FitStage


class PostFitEstimator(ABC):
    """State that is fitted after the main fit, and is valid only for those weights."""

    @abstractmethod
    def fit(self, model: Any, data: EchoDataModule, fit_stage: FitStage) -> None:
        """Fit the estimator, which has just been reset. Every rank calls this.

        Args:
            model: The `EstimatorModule`, in eval mode with its final weights. Its `over_batches`
                divides a pass over studies among the ranks.
            data: The prepared training and validation studies.
            fit_stage: Trains a LightningModule for a number of epochs.
        """

    @abstractmethod
    def reset(self) -> None:
        """Discard the fitted state."""

    @abstractmethod
    def state_dict(self) -> Any:
        """Return the fitted state as tensors and plain values, for `weights_only` loading."""

    @abstractmethod
    def load_state_dict(self, state: Any) -> None:
        """Restore the result of `state_dict`."""


class EstimatorModule(EchoModule):
    """An `EchoModule` whose `estimator` is fitted after training and saved in its state dict."""

    estimator: PostFitEstimator

    def on_train_start(self) -> None:
        super().on_train_start()
        self.estimator.reset()

    def after_fit(self, data: EchoDataModule, fit_stage: FitStage) -> None:
        self.estimator.reset()
        self.estimator.fit(self, data, fit_stage)

    def get_extra_state(self) -> Any:
        return self.estimator.state_dict()

    def set_extra_state(self, state: Any) -> None:
        self.estimator.load_state_dict(state)
