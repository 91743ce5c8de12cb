"""The transposition and flips that map stored pixels to their displayed orientation."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Orientation:
    """An optional transposition followed by optional flips. The default is the identity.

    Attributes:
        transpose: Whether to swap rows and columns.
        flip_x: Whether to then reverse the columns.
        flip_y: Whether to then reverse the rows.
    """

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @classmethod
    def from_matrix(cls, matrix: NDArray[np.floating]) -> Self:
        """Return the orientation nearest to a (2, 2) matrix from stored to displayed (x, y)."""
        transpose = bool(abs(matrix[0, 0]) < abs(matrix[1, 0]))
        x_sign, y_sign = np.diag(matrix[:, ::-1] if transpose else matrix)
        return cls(transpose, bool(x_sign < 0), bool(y_sign < 0))

    def orient_image(self, image: np.ndarray) -> np.ndarray:
        """Return a stored (H, W) or (H, W, C) image in the displayed orientation."""
        return np.ascontiguousarray(self._flip_image(self._transpose_image(image)))

    def restore_image(self, image: np.ndarray) -> np.ndarray:
        """Invert `orient_image`."""
        return np.ascontiguousarray(self._transpose_image(self._flip_image(image)))

    def orient_points(self, points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Map stored (..., 2) coordinates, as (x, y), into a displayed image of `shape` (H, W)."""
        return self._flip_points(points[..., ::-1] if self.transpose else points, shape)

    def restore_points(self, points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Invert `orient_points`. `shape` is the (H, W) of the displayed image."""
        points = self._flip_points(points, shape)
        return points[..., ::-1] if self.transpose else points

    def _transpose_image(self, image: np.ndarray) -> np.ndarray:
        return image.swapaxes(0, 1) if self.transpose else image

    def _flip_image(self, image: np.ndarray) -> np.ndarray:
        row_step = -1 if self.flip_y else 1
        column_step = -1 if self.flip_x else 1
        return image[::row_step, ::column_step]

    def _flip_points(self, points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        flipped_points = np.array(shape[::-1]) - 1 - points
        return np.where([self.flip_x, self.flip_y], flipped_points, points)
