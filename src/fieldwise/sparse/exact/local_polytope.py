"""The constraints of the local polytope, and a linear program whose costs span many magnitudes."""

import math
from typing import Any

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.sparse.model import tables
from fieldwise.sparse.model.costs import compute_row_starts, concatenate_ranges
from fieldwise.sparse.model.factors import Factors

_MAX_SCALED_COST = 2.0**30
_SOLVED, _INFEASIBLE = 0, 2


def solve_linear_program(
    costs: Array, matrix: Any, right_side: Array, row_starts: Array
) -> tuple[Array, Array] | None:
    """Minimize ``costs @ x`` subject to ``matrix @ x = right_side`` and ``x >= 0``.

    Return the primal and dual solutions, or None if there are none. ``costs`` consists of rows of
    minimum 0 that begin at ``row_starts``. HiGHS's tolerances are absolute, so costs are scaled by
    a unit well below the small ones, and large ones are clipped. If the solution pays a clipped
    cost, the program is solved again with a larger unit.
    """
    from scipy.optimize import linprog

    steps = np.minimum.reduceat(np.where(costs > 0, costs, math.inf), row_starts)
    steps = np.sort(steps[steps < math.inf])
    unit = float(steps[len(steps) // 10]) / math.sqrt(_MAX_SCALED_COST) if len(steps) else 1.0
    while True:
        clip_value = unit * _MAX_SCALED_COST
        scaled = np.minimum(costs, clip_value) / unit
        result = linprog(scaled, A_eq=matrix, b_eq=right_side, options={"presolve": False})
        if result.status == _INFEASIBLE:
            return None
        if result.status != _SOLVED:
            raise FieldwiseError(f"HiGHS failed: {result.message} Use trws for this model.")
        primal = np.where(result.x > 1e-12, result.x, 0)
        if not (clipped := costs[(primal > 0) & (costs > clip_value)]).size:
            return primal, unit * result.eqlin.marginals
        unit = clipped.min() / math.sqrt(_MAX_SCALED_COST)


def build_constraints(factors: Factors, table_starts: Array) -> Any:
    """Return the sparse constraint matrix, with a column for each unary cost and table entry.

    The first rows sum each node's marginal. Then, for each label at each position of the scopes, a
    row subtracts the node's marginal from the factor's.
    """
    from scipy.sparse import block_array, coo_array

    def build_indicator(rows: Array, columns: Array, shape: tuple[int, int]) -> Any:
        return coo_array((np.ones(len(rows)), (rows, columns)), shape)

    counts, orders, n_labels = factors.n_labels[factors.scopes], factors.orders, factors.n_labels
    sizes, first_rows = np.diff(table_starts).repeat(orders), compute_row_starts(counts)
    entries = concatenate_ranges(np.zeros_like(sizes), sizes)
    labels = entries // tables.compute_strides(factors).repeat(sizes) % counts.repeat(sizes)
    node_count, unary_size, row_count = factors.n_nodes, n_labels.sum(), first_rows[-1]
    sums = build_indicator(
        np.arange(node_count).repeat(n_labels), np.arange(unary_size), (node_count, unary_size)
    )
    nodes = build_indicator(
        np.arange(row_count), tables.index_scope_labels(factors), (row_count, unary_size)
    )
    joint = build_indicator(
        first_rows[:-1].repeat(sizes) + labels,
        concatenate_ranges(table_starts[:-1].repeat(orders), sizes),
        (row_count, table_starts[-1]),
    )
    return block_array([[sums, None], [-nodes, joint]], format="csc")
