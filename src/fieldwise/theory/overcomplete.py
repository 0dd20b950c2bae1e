"""The energy as an inner product, and the many parameters that define one energy."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, validate_non_negative
from fieldwise.core.errors import FieldwiseError
from fieldwise.sparse.arguments import check_model, flatten_rows
from fieldwise.sparse.model import tables
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.factor_graph import build_model_like
from fieldwise.sparse.model.factors import Factors
from fieldwise.sparse.solvers.belief_propagation import PropagationResult, belief_propagation


class Indicators(np.ndarray[Any, Any]):
    """An array whose inner product with a vector takes 0 · ∞ as 0."""

    def __matmul__(self, other: Any) -> Any:
        indicators, values = np.asarray(self), np.asarray(other)
        if indicators.ndim == 1 and values.shape == indicators.shape:
            return indicators[indicators != 0] @ values[indicators != 0]
        return indicators @ values

    def __rmatmul__(self, other: Any) -> Any:
        return self @ other if self.ndim == np.ndim(other) == 1 else other @ np.asarray(self)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(Indicators)


def theta(model: SparseModel) -> Array:
    """Return the parameter vector θ of ``model``, for which the energy is ``theta @ phi``.

    The float64 vector holds the constant, each node's costs, and each edge's or factor's table in C
    order.

    Examples
    --------
    >>> chain = fw.GraphModel([[0, 2], [1, 0]], [[0, 1]], fw.Potts(3))
    >>> fw.theory.theta(chain)
    array([0., 0., 2., 1., 0., 0., 3., 3., 0.])
    """
    factors = check_model(model, "theta").factors
    costs = tables.copy_unary_costs(factors), tables.copy_weighted_tables(factors)[0]
    return np.concatenate([[factors.constant], *costs])


def phi(model: SparseModel, labels: ArrayLike) -> Indicators:
    """Return the indicator vector φ of ``labels``: 1 at each entry of ``theta`` that they pay.

    Its inner product takes 0 · ∞ as 0.

    Raises
    ------
    FieldwiseError
        If ``labels`` does not have shape ``model.shape``, or a label is out of range.

    Examples
    --------
    >>> chain = fw.GraphModel([[0, 2], [1, 0]], [[0, 1]], fw.Potts(3))
    >>> float(fw.theory.theta(chain) @ fw.theory.phi(chain, [0, 1]))
    3.0
    """
    factors = check_model(model, "phi").factors
    flat_labels = model.validate_labels(labels, "labels")
    node_starts = 1 + factors.unary.starts
    table_starts = node_starts[-1] + tables.compute_table_starts(factors)
    steps = flat_labels[factors.scopes] * tables.compute_strides(factors)
    indicators = np.zeros(table_starts[-1])
    indicators[0] = indicators[node_starts[:-1] + flat_labels] = 1
    indicators[table_starts[:-1] + np.add.reduceat(steps, factors.scope_starts[:-1])] = 1
    return indicators.view(Indicators)


def _apply_messages(factors: Factors, unary: Array, messages: Array) -> Factors:
    """Add the flat ``messages`` to ``unary``, and subtract them from the tables of ``factors``."""
    nodes = unary + np.bincount(tables.index_scope_labels(factors), messages, len(unary))
    factor_costs = tables.add_vectors(factors, tables.copy_weighted_tables(factors)[0], -messages)
    return tables.replace_costs(factors, nodes, factor_costs)


def reparameterize(model: SparseModel, messages: Any) -> SparseModel:
    """Move costs from edges or factors into their nodes, leaving every energy unchanged.

    Parameters
    ----------
    model : SparseModel
        The model to reparameterize.
    messages : array_like, nested list or PropagationResult
        ``messages[e][k]`` is a finite vector that is added to the k-th node of edge or factor e and
        subtracted from its table. As an array it has shape (n_edges, 2, n_labels).

    Raises
    ------
    FieldwiseError
        If a message has the wrong length or is not finite.

    Examples
    --------
    >>> chain = fw.GraphModel([[0, 2], [1, 0]], [[0, 1]], fw.Potts(3))
    >>> fw.theory.reparameterize(chain, [[[5, 1], [0, 2]]]).energy([0, 1])
    3.0
    """
    factors = check_model(model, "reparameterize").factors
    vectors = messages.messages if isinstance(messages, PropagationResult) else messages
    values, lengths = flatten_rows(vectors, "messages")
    if not np.array_equal(lengths, factors.n_labels[factors.scopes]):
        raise FieldwiseError(
            "messages[e][k] must be a vector over the labels of the k-th node of edge or factor e, "
            f"for each of the model's {len(factors.terms)}."
        )
    if not np.isfinite(values).all():
        raise FieldwiseError("messages must be finite, or they would change the energy.")
    return build_model_like(
        model, _apply_messages(factors, tables.copy_unary_costs(factors), values)
    )


def normal_form(model: SparseModel, *, max_iter: int = 1000) -> SparseModel:
    """Reparameterize ``model`` by converged min-sum messages.

    On a forest, h_i and h_i + h_ij + h_j are then the min-marginals up to constants. Labels that no
    labeling can use become forbidden, and repeated edges are summed into one.

    Raises
    ------
    FieldwiseError
        If the model has loops and its messages do not converge in ``max_iter`` iterations.

    Examples
    --------
    >>> chain = fw.GraphModel([[0, 2], [1, 0]], [[0, 1]], fw.Potts(3))
    >>> fw.theory.is_normal_form(fw.theory.normal_form(chain))
    True
    """
    check_model(model, "normal_form")
    result = belief_propagation(model, temperature=0, max_iter=max_iter, tol=1e-13)
    if result.status != "converged":
        raise FieldwiseError(
            f"the model has loops, and its min-sum messages did not converge in {max_iter} "
            "iterations. Raise max_iter, or pass a forest."
        )
    state = result.state
    return build_model_like(
        model, _apply_messages(state.model.factors, state.unary, state.messages)
    )


def is_normal_form(model: SparseModel, *, tol: float = 1e-9) -> bool:
    """Return whether min_a [h_i(a) + h_ij(a, b)] is the same for all allowed b, on every edge.

    Each minimum may deviate by ``tol`` times 1 plus the magnitude of its costs.

    Examples
    --------
    >>> chain = fw.GraphModel([[0, 2], [1, 0]], [[0, 1]], fw.Potts(3))
    >>> fw.theory.is_normal_form(chain)
    False
    """
    factors, tol = check_model(model, "is_normal_form").factors, validate_non_negative(tol, "tol")
    unary = tables.copy_unary_costs(factors)[tables.index_scope_labels(factors)]
    beliefs = tables.add_vectors(factors, tables.copy_weighted_tables(factors)[0], unary)
    allowed = unary < np.inf
    minima = tables.minimize_along_axes(factors, beliefs)[allowed]
    if (minima == np.inf).any():
        return False
    positions = np.repeat(np.arange(len(factors.scopes)), factors.n_labels[factors.scopes])
    starts = np.flatnonzero(np.diff(positions[allowed], prepend=-1))
    messages, slack = minima - unary[allowed], tol * (1 + np.abs(minima) + np.abs(unary[allowed]))
    maxima = np.maximum.reduceat(messages - slack, starts)
    return bool((maxima <= np.minimum.reduceat(messages + slack, starts)).all())
