"""The callback that gathers prediction rows and logs their metrics."""

from typing import TYPE_CHECKING, Any

import pandas as pd
from lightning.pytorch import Callback, Trainer

from echo_lightning.training import distributed

if TYPE_CHECKING:
    from echo_lightning.training.module import EchoModule


class Evaluator(Callback):
    """Gather all ranks' rows into `model.predictions`, and log `val/…` and `test/…` metrics.

    Metrics are computed once on the gathered rows, so DDP's padding samples do not count twice.
    """

    def __init__(self) -> None:
        self._clip_tables: list[pd.DataFrame] = []

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._clip_tables.append(outputs)

    on_test_batch_end = on_validation_batch_end
    on_predict_batch_end = on_validation_batch_end

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._gather_predictions(pl_module)
        self._log_metrics(pl_module, "val")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._gather_predictions(pl_module)
        self._log_metrics(pl_module, "test")

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._gather_predictions(pl_module)

    def _gather_predictions(self, model: "EchoModule") -> None:
        clips = pd.concat(distributed.all_gather_list(self._clip_tables))
        self._clip_tables = []
        model.predictions, model.files = model.task.aggregate_videos(clips)

    def _log_metrics(self, model: "EchoModule", split: str) -> None:
        """Log every metric of `split`, and on validation the headline metric's baseline."""
        studies = model.task.aggregate_studies(model.predictions)
        values: dict[str, float] = {}
        for metric, scored_studies in model.task.iter_computable_metrics(studies):
            if split == "val" and not values:
                values[f"baseline/{metric.name}"] = metric.evaluate_rows(
                    scored_studies, baseline=True
                )
            values[f"{split}/{metric.name}"] = metric.evaluate_rows(scored_studies)
        # Every rank holds all rows, so averaging over the ranks does not change the values.
        model.log_dict(values, sync_dist=True)
