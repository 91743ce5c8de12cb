"""The outlines at ED and ES from which EF is measured, and their JSON serialization."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from echo_lightning.cardiac import ejection
from echo_lightning.cardiac.beats import Beat
from echo_lightning.cardiac.masks import MeasurementError
from echo_lightning.cardiac.volumes import Cavity

SERIALIZED_DECIMALS = 3


@dataclass(frozen=True, eq=False)
class ViewGeometry:
    """An `ejection.View` with outlines instead of masks, which `ejection.measure` accepts.

    Attributes:
        name: View name, such as `A4C`.
        beats: The beats to measure.
        spacing: Pixel spacing (x, y) in mm.
        warning: Why `beats` is unreliable or empty.
        cavities: The cavities at ED and ES of each beat that has valid masks.
        errors: Why each other beat cannot be measured.
    """

    name: str
    beats: Sequence[Beat]
    spacing: tuple[float, float] | None
    warning: str
    cavities: Mapping[Beat, tuple[Cavity, Cavity]]
    errors: Mapping[Beat, str]

    @classmethod
    def from_view(cls, view: ejection.View) -> Self:
        """Trace the cavities of every beat of `view`."""
        beats = [Beat(int(ed), int(es)) for ed, es in view.beats]
        cavities = {}
        errors = {}
        for beat in beats:
            try:
                cavities[beat] = view.get_cavities(beat)
            except MeasurementError as error:
                errors[beat] = str(error)
        return cls(view.name, beats, view.spacing, view.warning, cavities, errors)

    def get_cavities(self, beat: Beat) -> tuple[Cavity, Cavity]:
        """Return the cavities at ED and ES, or raise the `MeasurementError` of their masks."""
        if beat in self.errors:
            raise MeasurementError(self.errors[beat])
        return self.cavities[beat]

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON types."""
        return {
            "name": self.name,
            "spacing": self.spacing and [float(value) for value in self.spacing],
            "warning": self.warning,
            "beats": [
                {"frames": list(beat), "error": self.errors[beat]}
                if beat in self.errors
                else {"frames": list(beat), "cavities": encode_cavities(self.cavities[beat])}
                for beat in self.beats
            ],
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Restore the result of `to_dict`."""
        beats = [Beat(*entry["frames"]) for entry in data["beats"]]
        cavities = {}
        errors = {}
        for beat, entry in zip(beats, data["beats"], strict=True):
            if "error" in entry:
                errors[beat] = entry["error"]
            else:
                ed_cavity, es_cavity = decode_cavities(entry["cavities"])
                cavities[beat] = (ed_cavity, es_cavity)
        spacing = data["spacing"] and tuple(data["spacing"])
        return cls(data["name"], beats, spacing, data["warning"], cavities, errors)


def encode_array(array: NDArray[np.float64]) -> list[Any]:
    """Convert `array` to nested lists, rounded to `SERIALIZED_DECIMALS`."""
    return array.round(SERIALIZED_DECIMALS).tolist()


def encode_cavities(cavities: Iterable[Cavity]) -> list[dict[str, Any]]:
    """Convert `cavities` to JSON types."""
    return [
        {
            "outline": encode_array(cavity.outline),
            "base": encode_array(cavity.base),
            "apex": encode_array(cavity.apex),
            "spacing": [float(value) for value in cavity.spacing],
        }
        for cavity in cavities
    ]


def decode_cavities(entries: Iterable[Mapping[str, Any]]) -> list[Cavity]:
    """Restore the result of `encode_cavities`."""
    return [
        Cavity(
            np.array(entry["outline"]),
            np.array(entry["base"]),
            np.array(entry["apex"]),
            tuple(entry["spacing"]),
        )
        for entry in entries
    ]
