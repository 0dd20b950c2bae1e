"""The linear program over the local polytope, on SciPy's HiGHS."""

import math

import numpy as np

from fieldwise.core.memory import require_memory
from fieldwise.core.results import Status
from fieldwise.sparse.arguments import check_model
from fieldwise.sparse.exact.elimination import EPSILON
from fieldwise.sparse.exact.local_polytope import build_constraints, solve_linear_program
from fieldwise.sparse.model import tables
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.duplicates import DeduplicatedFactors
from fieldwise.sparse.model.optimality import compute_gap_tolerance, remove_unreachable_costs
from fieldwise.sparse.results import LpResult
from fieldwise.sparse.search.arc_consistency import forbid_unsupported

_BYTES_PER_COEFFICIENT = 400


def lp_bound(model: SparseModel) -> LpResult:
    """Minimize ⟨θ, τ⟩ over pseudo-marginals τ in which each factor agrees with its variables.

    The optimum is the best lower bound that ``trws`` could reach, at a far greater cost. The bound
    is computed from the dual solution, so it is true whatever the LP solver's tolerances.

    Parameters
    ----------
    model : SparseModel
        A grid, graph or factor graph. From about 1e5 table entries, solving takes seconds.

    Returns
    -------
    LpResult
        The bound, the pseudo-marginals, and the labels that they round to.

    Raises
    ------
    FieldwiseError
        If ``model`` is not a sparse model, or HiGHS fails.
    TooLargeError
        If the program does not fit in the available memory.

    Examples
    --------
    >>> triangle = fw.GraphModel(np.zeros((3, 2)), [(0, 1), (1, 2), (2, 0)], np.eye(2))
    >>> fw.lp_bound(triangle).marginals[0]
    array([0.5, 0.5])
    """
    merged = DeduplicatedFactors(check_model(model, "lp_bound"))
    factors, infeasible = merged.factors, LpResult(math.inf, math.inf, Status.INFEASIBLE)
    unary_size = factors.unary.starts[-1]
    coefficient_count = unary_size + np.sum(factors.sizes * factors.orders.astype(float))
    require_memory(
        _BYTES_PER_COEFFICIENT * coefficient_count,
        f"A linear program with {coefficient_count:,.0f} coefficients",
        "Use trws, which approaches its bound.",
    )
    if factors.constant == math.inf or (supported := forbid_unsupported(factors)) is None:
        return infeasible
    factors = remove_unreachable_costs(supported)
    values, table_starts = tables.copy_weighted_tables(factors)
    costs = np.append(factors.unary.values[:unary_size], values)
    starts = np.append(factors.unary.starts[:-1], unary_size + table_starts)
    minima = np.minimum.reduceat(costs, starts[:-1])
    costs -= minima.repeat(np.diff(starts))

    allowed = np.flatnonzero(costs < math.inf)
    matrix = build_constraints(factors, table_starts)[:, allowed]
    is_sum_row = np.arange(matrix.shape[0]) < factors.n_nodes
    row_starts = np.searchsorted(allowed, starts[:-1])
    if (solution := solve_linear_program(costs[allowed], matrix, is_sum_row, row_starts)) is None:
        return infeasible
    marginals = np.zeros(len(costs))
    marginals[allowed], multipliers = solution
    labels = tables.argmax_labels(factors, marginals[:unary_size])
    entries = np.add.reduceat(
        labels[factors.scopes] * tables.compute_strides(factors), factors.scope_starts[:-1]
    )
    excess = math.fsum(costs[starts[:-1] + np.append(labels, entries)].tolist())

    # The multipliers of the agreement constraints are messages, which leave every energy unchanged.
    messages, magnitudes = np.where(is_sum_row, 0, multipliers), abs(matrix)
    errors = EPSILON * (magnitudes.sum(axis=0) + 2) * (magnitudes.T @ np.abs(messages))
    costs[allowed] -= matrix.T @ messages + errors
    residuals = np.minimum.reduceat(costs, starts[:-1])
    excess_bound = math.fsum(residuals.tolist()) - 2 * EPSILON * float(np.abs(residuals).sum())
    bound = math.fsum([*minima.tolist(), factors.constant, excess_bound])
    # Weighting and merging round each table's minimum.
    bound -= 2 * EPSILON * (abs(bound) + float(np.abs(minima).sum()))
    energy = model.energy(labels.reshape(model.shape))
    gap = excess * (1 + 2 * EPSILON) - excess_bound
    is_proved = gap <= compute_gap_tolerance(model.factors, labels)
    return LpResult(
        min(bound, energy),
        energy,
        Status.OPTIMAL if is_proved else Status.CONVERGED,
        labels.reshape(model.shape),
        tables.split_by_node(factors, model.shape, marginals[:unary_size]),
        tables.split_by_factor(
            merged.original, marginals[unary_size:][merged.index_merged_entries()]
        ),
    )
