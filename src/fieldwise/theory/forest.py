"""Exact inference on trees and forests, in time linear in their size."""

import functools
from dataclasses import dataclass, field
from typing import Any

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.sparse.arguments import check_model
from fieldwise.sparse.model import tables
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.solvers.belief_propagation import PropagationResult, belief_propagation


@dataclass(frozen=True, eq=False)
class MinMarginals:
    """The minimum energy, overall and with the labels of one node, edge or factor fixed."""

    labels: Array
    """A labeling of minimum energy."""
    minimum: float
    nodes: Any
    """``nodes[i][a]``, shaped like a result's ``marginals``."""
    _run: PropagationResult = field(repr=False)

    @functools.cached_property
    def edges(self) -> Any:
        """``edges[e][a, b]``, or a table for each factor on two or more variables."""
        factors, beliefs = self._run.state.model.original, self._run.state.compute_factor_beliefs()
        excess = tables.subtract_row_minima(beliefs, tables.compute_table_starts(factors))
        return tables.split_by_factor(factors, excess + self.minimum)


@dataclass(frozen=True, eq=False)
class Marginals:
    """The marginals of p(y) = exp(−E(y)) / Z."""

    log_z: float
    nodes: Any
    _run: PropagationResult = field(repr=False)

    @property
    def edges(self) -> Any:
        return self._run.factor_marginals


def _solve_forest(model: SparseModel, temperature: float, function: str) -> PropagationResult:
    run = belief_propagation(check_model(model, function), temperature=temperature, max_iter=1)
    if not run.state.schedule.is_forest:
        raise FieldwiseError(
            f"{function} needs a tree or a forest, but the model has a loop. "
            "belief_propagation gives an approximation."
        )
    return run


def min_marginals(model: SparseModel) -> MinMarginals:
    """Compute a minimizer of a forest, and the min-marginals of its nodes and edges.

    Raises
    ------
    FieldwiseError
        If ``model`` has a loop, or forbids every labeling.

    Examples
    --------
    >>> chain = fw.GraphModel([[0, 2], [1, 0]], [[0, 1]], fw.Potts(3))
    >>> fw.theory.min_marginals(chain).nodes
    array([[1., 2.],
           [1., 2.]])
    """
    run = _solve_forest(model, 0, "min_marginals")
    minimum, factors = model.energy(run.labels), model.factors
    nodes = tables.subtract_row_minima(run.state.nodes, factors.unary.starts) + minimum
    return MinMarginals(run.labels, minimum, tables.split_by_node(factors, model.shape, nodes), run)


def marginals(model: SparseModel) -> Marginals:
    """Compute log Z of a forest, and the exact marginals of its nodes and edges.

    Raises
    ------
    FieldwiseError
        If ``model`` has a loop, or forbids every labeling.

    Examples
    --------
    >>> chain = fw.GraphModel([[0, 2], [1, 0]], [[0, 1]], fw.Potts(3))
    >>> fw.theory.marginals(chain).nodes[0].round(2)
    array([0.75, 0.25])
    """
    run = _solve_forest(model, 1, "marginals")
    return Marginals(run.log_z, run.marginals, run)
