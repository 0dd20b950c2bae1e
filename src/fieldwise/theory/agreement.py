"""Weak tree agreement: whether the trees have minimizers that agree on shared nodes and edges."""

from typing import Any

import numpy as np

from fieldwise.core.checks import Array, validate_non_negative
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.results import MapResult, Status
from fieldwise.sparse.arguments import encode_one_hot
from fieldwise.sparse.covers.split import (
    Split,
    compute_default_tolerance,
    find_agreed_labels,
    find_surviving_labels,
)
from fieldwise.sparse.model import factors as flat
from fieldwise.sparse.model import tables
from fieldwise.sparse.model.costs import compute_row_starts, concatenate_ranges
from fieldwise.sparse.model.factors import Factors
from fieldwise.sparse.propagation.network_builder import NetworkBuilder
from fieldwise.sparse.propagation.schedule import Schedule
from fieldwise.sparse.propagation.sweeps import MessagePasser
from fieldwise.sparse.results import TrwsResult
from fieldwise.sparse.search.arc_consistency import compute_feasible_unary


def _reparameterize_chains(result: TrwsResult) -> tuple[Factors, Array, Array]:
    """Run one more forward pass from the messages of a pairwise engine, in float64.

    Returns the factors, the unary costs that remain at the nodes, and the costs to subtract from
    each edge at each of its nodes. That leaves r_i h_i at node i, and γ h_i + h_ij on each edge
    from i to a later node j.
    """
    factors = flat.convert_to_factors(result.model.simple_graph)
    schedule = Schedule(factors, result.messages.order)
    n_chains = np.maximum(schedule.n_earlier, schedule.n_later).clip(1)
    fractions = 1 / n_chains[schedule.edges[:, 0]]
    builder = NetworkBuilder(factors, compute_feasible_unary(factors), schedule, 0, fractions)
    passer = MessagePasser(builder)

    counts = factors.n_labels[factors.scopes]
    is_earlier = schedule.find_incoming_arcs() & 1 == 1
    row_starts = compute_row_starts(counts.reshape(-1, 2).max(axis=1))[:-1]
    received = result.messages.to_array()[concatenate_ranges(row_starts, counts[is_earlier])]
    indices, is_earlier_label = builder.index_messages(), np.repeat(is_earlier, counts)
    passer.messages[indices[is_earlier_label]] = received / result.messages.scale
    passer.run_pass(backward=True, damping=1)
    passer.run_pass(backward=False)

    beliefs, messages = passer.get_beliefs(), passer.messages[indices]
    shares = np.where(beliefs < np.inf, beliefs, 0) / np.repeat(n_chains, factors.n_labels)
    messages -= is_earlier_label * shares[tables.index_scope_labels(factors)]
    remainders = shares * np.repeat(n_chains - schedule.n_later, factors.n_labels)
    return factors, np.where(beliefs < np.inf, remainders, np.inf), messages


def _reparameterize_factors(result: TrwsResult) -> tuple[Factors, Array, Array]:
    """Return the factors, their reparameterized unary costs, and the factor engine's messages."""
    factors, messages = result.model.factors, result.messages.to_array() / result.messages.scale
    unary = compute_feasible_unary(factors)
    unary = unary + np.bincount(tables.index_scope_labels(factors), messages, len(unary))
    return factors, unary, messages


def _find_agreed_chain_labels(result: TrwsResult, tol: float) -> Array | None:
    """Return a flat mask of the labels that survive the test, or None if a node has none."""
    if result.messages.has_row_per_position:
        factors, unary, messages = _reparameterize_factors(result)
    else:
        factors, unary, messages = _reparameterize_chains(result)
    forbidden = np.where(unary < np.inf, 0, np.inf)[tables.index_scope_labels(factors)]
    entries, starts = tables.copy_weighted_tables(factors)
    tables.add_vectors(factors, entries, forbidden - messages)
    unary_excess = tables.subtract_row_minima(unary, factors.unary.starts)
    return find_surviving_labels(
        factors, unary_excess, tables.subtract_row_minima(entries, starts), tol
    )


def agreed_labels(result: MapResult, *, tol: float | None = None) -> Any:
    """Return the labels of each node that survive the test for weak tree agreement.

    The test keeps the labels and label pairs that are optimal in every tree that contains them, and
    then enforces arc consistency.

    Parameters
    ----------
    result : MapResult
        The result of ``fieldwise.trws``, with or without a cover.
    tol : float, optional
        A cost ρ^T θ^T counts as optimal if it is within ``tol`` of the minimum. The default is 1e-4
        of the range of a typical term, or the gap of an optimal or converged result if larger.

    Returns
    -------
    ndarray or list of ndarray or None
        A boolean array of shape ``(*model.shape, n_labels)``, or one vector for each node if the
        label counts differ. None if some node has no label left, so that the trees disagree.

    Raises
    ------
    FieldwiseError
        If ``result`` is not the return value of ``trws``.

    Examples
    --------
    >>> model = fw.GraphModel([[0, 5], [3, 0]], [(0, 1)], fw.Potts(1))
    >>> agreed_labels(fw.trws(model)).tolist()
    [[True, False], [False, True]]
    """
    if not isinstance(result, TrwsResult):
        raise FieldwiseError(f"result must be a result of trws, not {type(result).__name__}.")
    factors = result.model.factors
    if tol is None:
        is_closed = result.status in (Status.OPTIMAL, Status.CONVERGED)
        tol = max(compute_default_tolerance(factors), result.gap if is_closed else 0)
    tol = validate_non_negative(tol, "tol")
    if result.status == Status.INFEASIBLE:
        return None
    if result.messages is None:
        raise FieldwiseError(
            "result came from a callback and has no messages. Pass the return value of trws."
        )
    if isinstance(result.messages, Split):
        agreed = find_agreed_labels(result.messages, tol)
    elif len(factors.terms):
        agreed = _find_agreed_chain_labels(result, tol)
    else:
        agreed = (
            tables.subtract_row_minima(tables.copy_unary_costs(factors), factors.unary.starts)
            <= tol
        )
    if agreed is None and result.gap <= tol:
        # The bound came from earlier messages or from a flow, under which these labels are optimal.
        agreed = encode_one_hot(factors, result.labels.reshape(-1)) > 0
    return None if agreed is None else tables.split_by_node(factors, result.model.shape, agreed)


def weak_tree_agreement(result: MapResult, *, tol: float | None = None) -> bool:
    """Return whether the trees of a run of ``trws`` agree weakly, so that its bound cannot rise.

    With two labels, the bound is then the LP optimum. With more labels it may be lower.

    Parameters
    ----------
    result : MapResult
        The result of ``fieldwise.trws``, with or without a cover.
    tol : float, optional
        The tolerance of ``agreed_labels``.

    Raises
    ------
    FieldwiseError
        If ``result`` is not the return value of ``trws``.

    Examples
    --------
    >>> weak_tree_agreement(fw.trws(fw.GraphModel([[0, 5], [3, 0]], [(0, 1)], fw.Potts(1))))
    True
    """
    return agreed_labels(result, tol=tol) is not None
