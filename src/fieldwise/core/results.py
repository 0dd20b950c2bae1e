"""The records that solvers return."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Self

from fieldwise.core.checks import Array
from fieldwise.core.deferred import Deferred, DeferredField


class Status(StrEnum):
    """The reason that a solver stopped. Each member compares equal to its string value."""

    CONVERGED = "converged"
    """An iteration changed the answer by no more than ``tol``."""
    MAX_ITER = "max_iter"
    """The solver ran ``max_iter`` iterations."""
    STOPPED = "stopped"
    """The callback returned a true value."""
    OPTIMAL = "optimal"
    """The bound proves that no labeling has a lower energy."""
    INFEASIBLE = "infeasible"
    """Every labeling is proved to have infinite energy."""
    STALLED = "stalled"
    """A gap remains, but neither the bound nor the energy is improving."""
    TIME_LIMIT = "time_limit"
    """The solver reached ``time_limit``."""


def compute_gap(lower: float, upper: float) -> float:
    """Return ``upper - lower``, or 0 if the bounds meet, as two infinite ones do."""
    return upper - lower if upper > lower else 0.0


@dataclass(frozen=True, eq=False)
class MarginalResult:
    """Approximate marginals, and the most probable label of each variable."""

    labels: Array
    """The most probable label of each variable: integers in the shape of the model."""
    marginals: Array
    """Probabilities that sum to 1 along the label axis."""
    n_iter: int
    """The number of iterations that ran."""
    status: Status
    """The reason that the solver stopped."""
    objective: Array | None = None
    """On request, the objective at the start and after each iteration: ``n_iter + 1`` values."""

    if not TYPE_CHECKING:
        # Inference on merged labels expands the marginals only if they are read.
        marginals = DeferredField()

    def map_marginals(self, function: Callable[[Any], Any]) -> Self:
        """Return a copy that holds ``function(marginals)``. Deferred marginals stay deferred."""
        stored = vars(self)["marginals"]
        if not isinstance(stored, Deferred):
            return replace(self, marginals=function(stored))
        deferred: Any = Deferred(lambda: function(stored.evaluate()))
        return replace(self, marginals=deferred)


@dataclass(frozen=True, eq=False)
class History:
    """The best energy and the best bound after each iteration."""

    energy: Array
    lower_bound: Array
    seconds: Array
    """The time in seconds from the start of the call to the end of each iteration."""

    def __len__(self) -> int:
        return len(self.energy)


@dataclass(frozen=True, eq=False)
class MapResult:
    """A labeling, and a bracket on the minimum: ``lower_bound <= minimum <= energy``."""

    labels: Array
    """The best labeling found: integers in the shape of the model."""
    energy: float
    """The energy of ``labels``, in the model's own costs."""
    lower_bound: float
    """A proved lower bound on the minimum energy."""
    n_iter: int
    """The number of iterations that ran."""
    status: Status
    """The reason that the solver stopped."""
    history: History = field(repr=False)
    """The energy and the bound after each iteration."""
    messages: Any = field(default=None, repr=False)
    """The solver's last state, from which ``init=`` resumes."""
    method: str = "trws"
    """The algorithms that produced the result."""

    @property
    def gap(self) -> float:
        """``energy - lower_bound``: the most by which ``energy`` can exceed the minimum."""
        return compute_gap(self.lower_bound, self.energy)
