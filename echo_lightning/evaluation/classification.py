"""The prediction columns of a classifier, and the metrics that are reported for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from echo_lightning.evaluation.aggregation import Aggregation
from echo_lightning.evaluation.classification_metrics import (
    NO_PREDICTION,
    compute_accuracy,
    compute_average_precision,
    compute_balanced_accuracy,
    compute_detection_accuracy,
    compute_f1,
    compute_precision,
    compute_recall,
    compute_roc_auc,
    expand_binary_scores,
    predict_classes,
)
from echo_lightning.evaluation.task import FloatArray, Metric

# The metrics that are reported as `<name>_<class>` when there are more than two classes.
PER_CLASS_METRICS = {"recall": compute_recall, "precision": compute_precision, "f1": compute_f1}
MISSING_PREDICTION_ERROR = 2  # greater than the error of any prediction, which is at most 1


@dataclass(frozen=True)
class Classes:
    """The classes of a classifier, and the names of its columns in the prediction rows.

    Attributes:
        column: The column of the predicted class name, and the prefix of the other columns.
        names: The class names by index. Index 0 is the healthy class.
    """

    column: str
    names: tuple[str, ...]

    @property
    def score_columns(self) -> tuple[str, ...]:
        """The score columns: one for each class, or only that of class 1 if there are two."""
        if len(self.names) == 2:
            return (f"{self.column}_score",)
        return tuple(f"{self.column}_{name}_score" for name in self.names)

    @property
    def target_column(self) -> str:
        """The column of the true class index."""
        return f"{self.column}_true"

    def get_index(self, name: str | None) -> float:
        """Return the index of the class `name`, ignoring case; NaN if there is no such class."""
        indices = {class_name.casefold(): index for index, class_name in enumerate(self.names)}
        return indices.get(name.casefold(), np.nan) if name else np.nan

    def create_metric(
        self,
        name: str,
        title: str,
        compute: Callable[..., FloatArray],
        higher_is_better: bool = True,
    ) -> Metric:
        """Create a metric that calls `compute` with the scores and the true class indices."""
        return Metric(
            name,
            title,
            self.score_columns,
            (self.target_column,),
            compute,
            higher_is_better,
            digits=3,
        )

    def create_metrics(self) -> dict[str, Metric]:
        """Create the standard metrics, by name and in report order."""
        definitions: list[tuple[str, str, Callable[..., FloatArray]]] = [
            ("balanced_accuracy", "Balanced accuracy", compute_balanced_accuracy),
            ("roc_auc", "Area under the ROC curve", compute_roc_auc),
            ("average_precision", "Average precision", compute_average_precision),
            ("accuracy", "Accuracy", compute_accuracy),
        ]
        if len(self.names) == 2:
            negative, positive = self.names
            for name, title, compute, index in (
                ("sensitivity", f"Sensitivity (recall of {positive})", compute_recall, 1),
                ("specificity", f"Specificity (recall of {negative})", compute_recall, 0),
                ("precision", f"Precision of {positive}", compute_precision, 1),
                ("f1", f"F1 of {positive}", compute_f1, 1),
            ):
                definitions.append((name, title, partial(compute, class_index=index)))
        else:
            title = f"Accuracy of {self.names[0]} against the rest"
            definitions.append(("detection_accuracy", title, compute_detection_accuracy))
            for index, class_name in enumerate(self.names):
                for prefix, compute in PER_CLASS_METRICS.items():
                    name = f"{prefix}_{class_name}"
                    title = f"{prefix.title()} of {class_name}"
                    definitions.append((name, title, partial(compute, class_index=index)))
        return {
            name: self.create_metric(name, title, function) for name, title, function in definitions
        }

    def create_logit_aggregation(self) -> Aggregation:
        """Declare that each score column is derived from the mean of `logit_<score column>`."""
        return Aggregation(logits={f"logit_{column}": column for column in self.score_columns})

    def compute_frequencies(self, class_indices: Sequence[float]) -> dict[str, float]:
        """Return the relative frequency of each class in `class_indices`, by score column."""
        counts = np.bincount(np.array(class_indices, int), minlength=len(self.names))
        frequencies = (counts / counts.sum()).tolist()
        return dict(zip(self.score_columns, frequencies[-len(self.score_columns) :], strict=True))

    def get_scores(self, rows: pd.DataFrame) -> FloatArray:
        """Return the score columns as an (N, C) array, or (N, 1) for two classes."""
        return rows[list(self.score_columns)].to_numpy(float)

    def compute_errors(self, rows: pd.DataFrame) -> pd.Series:
        """Return 1 minus the score of the true class, for each labeled row."""
        rows = rows.dropna(subset=self.target_column)
        scores = expand_binary_scores(self.get_scores(rows))
        target_scores = scores[np.arange(len(rows)), rows[self.target_column].astype(int)]
        return pd.Series(1 - target_scores, rows.index).fillna(MISSING_PREDICTION_ERROR)

    def format_rows(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return a copy of `rows` with the predicted and the true class as names."""
        names = dict(enumerate(self.names))
        rows = rows.copy()
        if self.target_column in rows:
            rows[self.target_column] = rows[self.target_column].map(names)
        if self.score_columns[0] in rows:
            indices = predict_classes(self.get_scores(rows)).tolist()
            position = list(rows).index(self.score_columns[0])
            rows.insert(position, self.column, [names.get(index) for index in indices])
        return rows

    def describe_prediction(self, row: pd.Series) -> str:
        """Describe one row's predicted class and its score, and its true class if labeled."""
        scores = row[list(self.score_columns)].to_numpy(float)[None]
        index = predict_classes(scores)[0]
        if index == NO_PREDICTION:
            description = "no prediction"
        else:
            score = expand_binary_scores(scores).max()
            description = f"predicted {self.names[index]} (score {score:.2f})"
        if pd.notna(row.get(self.target_column)):
            description += f", true {self.names[int(row[self.target_column])]}"
        return description
