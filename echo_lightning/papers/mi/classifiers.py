"""The paper's four classifiers, fitted by scikit-learn, and stored and evaluated as arrays."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.special import expit

Kind = Literal["svm", "lda", "forest", "tree"]
KINDS: dict[Kind, str] = {
    "svm": "SVM",
    "lda": "linear discriminant",
    "forest": "random forest",
    "tree": "decision tree",
}
Array = NDArray[Any]


@dataclass(frozen=True)
class ClassifierSettings:
    """Fixed hyperparameters. Tuning them on the reported folds would bias the results.

    Attributes:
        svm_c: The SVM's penalty on errors.
        trees: The number of trees in the random forest.
        pruning: The decision tree's minimum decrease in Gini impurity per leaf.
        seed: The random seed of the forest and the tree.
    """

    svm_c: float = 10.0
    trees: int = 10
    pruning: float = 0.01
    seed: int = 0


@dataclass(frozen=True, eq=False)
class Classifier:
    """A fitted binary classifier that can be saved without pickling."""

    kind: Kind
    # The keys are stored in checkpoints: `spread` is the standard deviation of each feature, and
    # `chance` is the infarct probability at each tree node.
    arrays: dict[str, Array]

    @classmethod
    def fit(
        cls,
        kind: Kind,
        features: Array,
        has_infarct: Array,
        settings: ClassifierSettings | None = None,
    ) -> Self:
        """Standardize the features, and fit a classifier to them.

        Args:
            kind: The classifier type.
            features: (N, F) features.
            has_infarct: (N,) labels, which must include both classes.
            settings: The hyperparameters; by default, those of `ClassifierSettings()`.
        """
        mean = features.mean(0)
        is_constant = np.ptp(features, axis=0) == 0
        std = np.where(is_constant, 1, features.std(0))
        fitters = {"svm": _fit_svm, "lda": _fit_lda, "forest": _fit_forest, "tree": _fit_tree}
        x = (features - mean) / std
        arrays = fitters[kind](x, has_infarct.astype(bool), settings or ClassifierSettings())
        return cls(kind, arrays | {"mean": mean, "spread": std})

    def predict_score(self, features: Array) -> Array:
        """Map (N, F) `features` to (N,) uncalibrated scores in 0-1; above 0.5 is an infarct."""
        arrays = self.arrays
        x = (features - arrays["mean"]) / arrays["spread"]
        if self.kind == "svm":
            kernel = np.exp(-cdist(x, arrays["vectors"], "sqeuclidean") / x.shape[1])
            return expit(kernel @ arrays["weights"] + arrays["bias"])
        if self.kind == "lda":
            return expit(x @ arrays["weights"] + arrays["bias"])
        return arrays["chance"][_find_leaves(x, arrays)].mean(1)

    def state_dict(self) -> dict[str, Any]:
        """Return the classifier as tensors and plain values."""
        tensors = {name: torch.tensor(array) for name, array in self.arrays.items()}
        return {"kind": self.kind, **tensors}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        arrays = {name: tensor.cpu().numpy() for name, tensor in state.items() if name != "kind"}
        return cls(state["kind"], arrays)


def _fit_svm(x: Array, y: Array, settings: ClassifierSettings) -> dict[str, Array]:
    """Fit an SVM with a radial basis function kernel."""
    from sklearn.svm import SVC  # slow to import, and needed only to fit

    svm = SVC(C=settings.svm_c, gamma="auto").fit(x, y)  # γ = 1 / features
    return {"vectors": svm.support_vectors_, "weights": svm.dual_coef_[0], "bias": svm.intercept_}


def _fit_lda(x: Array, y: Array, settings: ClassifierSettings) -> dict[str, Array]:
    """Fit a linear discriminant with equal priors and the pooled covariance's pseudo-inverse."""
    means = np.stack([x[~y].mean(0), x[y].mean(0)])
    residuals = x - means[y.astype(int)]
    covariance = residuals.T @ residuals / max(len(x) - 2, 1)
    weights = np.linalg.pinv(covariance, 1e-10, hermitian=True) @ (means[1] - means[0])
    return {"weights": weights, "bias": -means.mean(0, keepdims=True) @ weights}


def _fit_forest(x: Array, y: Array, settings: ClassifierSettings) -> dict[str, Array]:
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(settings.trees, random_state=settings.seed).fit(x, y)
    return _export_trees([member.tree_ for member in forest.estimators_])


def _fit_tree(x: Array, y: Array, settings: ClassifierSettings) -> dict[str, Array]:
    from sklearn.tree import DecisionTreeClassifier

    tree = DecisionTreeClassifier(ccp_alpha=settings.pruning, random_state=settings.seed)
    return _export_trees([tree.fit(x, y).tree_])


def _export_trees(trees: list[Any]) -> dict[str, Array]:
    """Concatenate the nodes of all `trees` in one table. A leaf's children are −1."""
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    tables = [
        {
            "left": np.where(tree.children_left < 0, -1, tree.children_left + root),
            "right": np.where(tree.children_right < 0, -1, tree.children_right + root),
            "feature": tree.feature.clip(0),
            "threshold": tree.threshold,
            "chance": tree.value[:, 0, 1],
        }
        for tree, root in zip(trees, roots, strict=True)
    ]
    columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    return {"roots": roots, **columns}


def _find_leaves(x: Array, table: dict[str, Array]) -> Array:
    """Return the (N, trees) leaf indices of (N, F) samples, in a `table` from `_export_trees`."""
    x = x.astype(np.float32)  # scikit-learn compares features in single precision
    nodes = np.tile(table["roots"], (len(x), 1))
    while (is_internal := table["left"][nodes] >= 0).any():
        values = np.take_along_axis(x, table["feature"][nodes], axis=1)
        is_left = values <= table["threshold"][nodes]
        children = np.where(is_left, table["left"][nodes], table["right"][nodes])
        nodes = np.where(is_internal, children, nodes)
    return nodes
