"""Training metadata, which a checkpoint stores beside the weights."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from echo_lightning.data.image_statistics import ImageStatistics
from echo_lightning.data.layout import LayoutClassifiers
from echo_lightning.training.migrations import migrate_metadata


@dataclass
class TrainingMetadata:
    """What a model was trained on, and its calibration. The field names are checkpoint keys.

    Attributes:
        baseline: The baseline predictor, fitted to the training studies.
        trained_on: The training data's `EchoDataModule.identity`.
        fingerprints: Hashes of file contents and DICOM patients by split, including those of the
            models that this one was initialized from.
        salt: The salt of the patient hashes.
        seen: The file hashes of a format-1 checkpoint, by split.
        fine_tuned: Whether training started from another run's weights.
        initial_score: The validation score of those weights on this run's data.
        has_started_fit: Whether the model is past the point where `before_fit` applies.
        appearance: The image statistics of the training files.
        ef_margins: Half-widths of the EF interval in EF points, by method and views.
        quality_limits: Upper limits of the quality signals, by view and signal.
        layout_classifiers: Classifiers of the image orientation, by view.
        license: The terms of the bundled weights that this model is, or was fine-tuned from.
    """

    baseline: dict[str, Any] = field(default_factory=dict)
    trained_on: dict[str, Any] = field(default_factory=dict)
    fingerprints: dict[str, list[int]] = field(default_factory=dict)
    salt: str = ""
    seen: dict[str, list[int]] = field(default_factory=dict)
    fine_tuned: bool = False
    initial_score: float | None = None
    has_started_fit: bool = False
    appearance: ImageStatistics | None = None
    ef_margins: dict[str, float] = field(default_factory=dict)
    quality_limits: dict[str, dict[str, float]] = field(default_factory=dict)
    layout_classifiers: dict[str, LayoutClassifiers] = field(default_factory=dict)
    license: str = ""

    @property
    def synthetic(self) -> bool:
        """Whether the model was trained on phantoms."""
        return self.trained_on.get("synthetic", False)

    def get_lineage(self) -> dict[str, Any]:
        """Return the fields that a model initialized from these weights inherits."""
        return {name: getattr(self, name) for name in ("fingerprints", "salt", "seen", "license")}

    def state_dict(self) -> dict[str, Any]:
        """Return the fields as plain values."""
        return vars(self) | {"appearance": self.appearance and vars(self.appearance)}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Build the metadata from a checkpoint's `echo_lightning` entry, of any format."""
        state = migrate_metadata(state)
        values = {entry.name: state[entry.name] for entry in fields(cls)}
        values["appearance"] = values["appearance"] and ImageStatistics(**values["appearance"])
        return cls(**values)
