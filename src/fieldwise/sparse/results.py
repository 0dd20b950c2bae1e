"""The records that the sparse solvers return."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.results import History, MapResult, Status, compute_gap
from fieldwise.sparse.model.base import SparseModel


@dataclass(frozen=True, eq=False, kw_only=True)
class TrwsResult(MapResult):
    """A result of ``trws``, with the model and node order that its messages refer to."""

    model: SparseModel = field(repr=False)
    order: Any = field(default=None, repr=False)


def build_infeasible_result(model: SparseModel) -> TrwsResult:
    labels, history = np.zeros(model.shape, np.int32), History(*np.empty((3, 0)))
    return TrwsResult(labels, math.inf, math.inf, 0, Status.INFEASIBLE, history, model=model)


@dataclass(frozen=True, eq=False)
class LpResult:
    """The solution of the LP relaxation: ``lower_bound <= minimum <= energy``.

    The arrays are None if the program is infeasible.
    """

    lower_bound: float
    energy: float
    """The energy of ``labels``."""
    status: Status
    """``"optimal"`` if the two meet, ``"converged"`` if a gap remains, or ``"infeasible"``."""
    labels: Any = field(default=None, repr=False)
    """The label of maximum pseudo-marginal at each node."""
    marginals: Any = field(default=None, repr=False)
    """The nodes' pseudo-marginals, as a list of vectors if their label counts differ."""
    factor_marginals: Any = field(default=None, repr=False)
    """A table for each edge, or each factor on two or more variables."""

    @property
    def gap(self) -> float:
        """``energy - lower_bound``, or 0 if they meet."""
        return compute_gap(self.lower_bound, self.energy)


@dataclass(frozen=True, eq=False)
class PartitionResult:
    """Bounds on the log partition function: ``lower <= log Z <= upper``, to float64 rounding."""

    lower: float
    upper: float
    n_iter: int
    status: Status
    marginals: Any = field(repr=False)
    """The tree-reweighted estimates, which are exact on a forest. None if Z is proved to be 0."""
    history: Array = field(repr=False)
    """(n_iter, 2): the lower and the upper bound after each iteration."""

    @property
    def gap(self) -> float:
        """``upper - lower``, or 0 if they meet."""
        return compute_gap(self.lower, self.upper)
