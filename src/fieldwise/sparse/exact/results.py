"""The records that ``compute_marginals`` and ``variable_elimination`` return."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fieldwise.core.checks import Array
from fieldwise.core.results import MapResult, Status, compute_gap
from fieldwise.sparse.exact.restriction import Restriction
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.tables import compute_table_starts, split_by_factor, split_by_node


class Marginals(NamedTuple):
    """Flat node marginals, and a function that returns the factor marginals of a result."""

    nodes: Array
    build_factor_marginals: Callable[[], Any]

    def get_result_fields(self, model: SparseModel) -> dict[str, Any]:
        return {
            "marginals": split_by_node(model.factors, model.shape, self.nodes),
            "_build_factor_marginals": self.build_factor_marginals,
        }


def expand_marginals(restriction: Restriction, nodes: Array, tables: Array) -> Marginals:
    """Convert the flat node and factor marginals of a restricted model to those of its parent."""
    build = functools.partial(_expand_factor_marginals, restriction, nodes, tables)
    return Marginals(restriction.expand_marginals(nodes), build)


def _expand_factor_marginals(restriction: Restriction, nodes: Array, tables: Array) -> Any:
    values = restriction.expand_factor_marginals(
        nodes, tables, compute_table_starts(restriction.parent)
    )
    return split_by_factor(restriction.parent, values)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Distribution:
    log_z: float
    """log Σ exp(−E(y)), or an estimate of it if not ``exact``. It is -inf if nothing is allowed."""
    lower: float
    """A proved lower bound on log Z."""
    upper: float
    """A proved upper bound on log Z."""
    exact: bool
    """Whether the answers are proved to be exact, apart from float64 rounding."""
    marginals: Any = field(default=None, repr=False)
    """Shape ``(*model.shape, n_labels)``, or a list of vectors if the label counts differ."""
    _build_factor_marginals: Callable[[], Any] | None = field(default=None, repr=False)

    @functools.cached_property
    def factor_marginals(self) -> Any:
        """A table of probabilities for each edge, or each factor on two or more variables."""
        return self._build_factor_marginals and self._build_factor_marginals()


@dataclass(frozen=True, eq=False, kw_only=True)
class InferenceResult(_Distribution):
    """The result of ``compute_marginals``: marginals, and ``lower <= log Z <= upper``.

    The arrays are None if the model forbids every labeling.
    """

    labels: Any = field(default=None, repr=False)
    """The most probable label of each variable, in the shape of the model."""
    method: str
    """The algorithm that produced ``marginals``."""
    status: Status
    """``"optimal"`` if ``exact``, ``"infeasible"`` if Z is 0, else why the approximation ended."""
    n_iter: int = 0
    """The number of iterations of belief propagation, or 0 if it did not run."""

    @property
    def gap(self) -> float:
        """``upper - lower``, or 0 if they meet."""
        return compute_gap(self.lower, self.upper)


@dataclass(frozen=True, eq=False, kw_only=True)
class EliminationResult(_Distribution, MapResult):
    """The result of ``variable_elimination``: a ``MapResult`` with marginals and log Z.

    ``labels`` has the minimum energy at any temperature. ``log_z`` is log Σ exp(−E(y) /
    temperature). At temperature 0 it and its bounds are NaN, and the marginals are None.
    """
