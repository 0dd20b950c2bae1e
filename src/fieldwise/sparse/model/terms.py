"""Pairwise costs that depend only on the distance between two labels."""

import math
import numbers
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError


@dataclass(frozen=True)
class Truncated:
    """The pairwise cost ``weight * min(|a - b| ** power, cap)`` of labels a and b."""

    weight: float = 1
    cap: float = math.inf
    power: ClassVar[int]

    def __post_init__(self) -> None:
        if not (isinstance(self.weight, numbers.Real) and self.weight > -math.inf):
            raise FieldwiseError(
                f"weight must be one number or inf, not {self.weight!r}. "
                "To weight each edge, pass edge_weights to the model."
            )
        if not (isinstance(self.cap, numbers.Real) and self.cap >= 0):
            raise FieldwiseError(f"cap must be a number, 0 or more, not {self.cap!r}.")

    def profile(self, n_labels: int) -> Array:
        """Return the unweighted cost of each label difference from ``1 - n_labels`` upward."""
        distances = np.abs(np.arange(1.0 - n_labels, n_labels))
        return np.minimum(distances**self.power, float(self.cap))


@dataclass(frozen=True)
class Potts(Truncated):
    """The pairwise cost ``weight`` if two labels differ, and 0 if they are equal.

    Parameters
    ----------
    weight : float
        Any sign; ``inf`` forces equal labels.

    Raises
    ------
    FieldwiseError
        If ``weight`` is not a number, or is NaN or ``-inf``.

    Examples
    --------
    >>> fw.GraphModel(np.zeros((2, 3)), [[0, 1]], fw.Potts(2)).energy([0, 2])
    2.0
    """

    cap: float = field(default=1, init=False, repr=False)
    power = 1


@dataclass(frozen=True)
class TruncatedLinear(Truncated):
    """The pairwise cost ``weight * min(|a - b|, cap)`` of labels a and b.

    Parameters
    ----------
    weight : float
        Any sign; ``inf`` forces equal labels.
    cap : float
        The truncation of the label distance, applied before ``weight``.

    Raises
    ------
    FieldwiseError
        If ``weight`` is NaN or ``-inf``, or ``cap`` is negative.

    Examples
    --------
    >>> fw.GraphModel(np.zeros((2, 9)), [[0, 1]], fw.TruncatedLinear(2, cap=5)).energy([0, 2])
    4.0
    """

    power = 1


@dataclass(frozen=True)
class TruncatedQuadratic(Truncated):
    """The pairwise cost ``weight * min((a - b) ** 2, cap)`` of labels a and b.

    Parameters
    ----------
    weight : float
        Any sign; ``inf`` forces equal labels.
    cap : float
        The truncation of the squared label distance, applied before ``weight``.

    Raises
    ------
    FieldwiseError
        If ``weight`` is NaN or ``-inf``, or ``cap`` is negative.

    Examples
    --------
    >>> fw.GraphModel(np.zeros((2, 9)), [[0, 1]], fw.TruncatedQuadratic(2, cap=5)).energy([0, 2])
    8.0
    """

    power = 2
