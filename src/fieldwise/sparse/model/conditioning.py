"""Removal of variables that have a single allowed label from the scopes of their factors."""

import math

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import kernel
from fieldwise.sparse.model.costs import compute_row_starts, concatenate_ranges, copy_costs
from fieldwise.sparse.model.factors import (
    TABLE,
    Factors,
    get_entry_cost,
    get_scope_range,
    select_factors,
)
from fieldwise.sparse.model.graph import get_label_count
from fieldwise.sparse.model.tables import argmax_labels


@kernel
def _slice_tables(factors: Factors, fixed_labels: Array, starts: Array, out: Array) -> None:
    """Write each weighted table at ``fixed_labels``, which is -1 for the variables that stay."""
    for factor in range(len(starts) - 1):
        first, end = get_scope_range(factors, factor)
        for sliced_entry in range(starts[factor + 1] - starts[factor]):
            remainder, entry, stride = sliced_entry, 0, 1
            for position in range(end - 1, first - 1, -1):
                node = factors.scopes[position]
                label, label_count = fixed_labels[node], get_label_count(factors, node)
                if label < 0:
                    remainder, label = remainder // label_count, remainder % label_count
                entry, stride = entry + label * stride, stride * label_count
            out[starts[factor] + sliced_entry] = get_entry_cost(factors, factor, entry)


def absorb_fixed_variables(factors: Factors, unary: Array) -> Factors:
    """Return the same energy on the same nodes, with no fixed variable in any scope.

    ``unary`` holds the flat, arc-consistent unary costs; a variable is fixed if exactly one of them
    is finite. Without fixed variables in any scope, ``factors`` itself is returned.
    """
    node_starts = factors.unary.starts
    is_fixed = np.add.reduceat(unary < np.inf, node_starts[:-1]) == 1
    if not is_fixed[factors.scopes].any():
        return factors
    is_affected = np.logical_or.reduceat(is_fixed[factors.scopes], factors.scope_starts[:-1])
    affected = select_factors(factors, np.flatnonzero(is_affected))
    is_free = ~is_fixed[affected.scopes]
    orders = np.add.reduceat(is_free, affected.scope_starts[:-1])
    free_counts = np.where(is_fixed, 1, factors.n_labels)[affected.scopes]
    sizes = np.multiply.reduceat(free_counts, affected.scope_starts[:-1])
    values = np.empty(sizes.sum())
    fixed_labels = np.where(is_fixed, argmax_labels(factors, -unary), -1).astype(np.int64)
    _slice_tables(affected, fixed_labels, compute_row_starts(sizes), values)

    scopes = affected.scopes[is_free]
    scope_orders, entry_orders = np.repeat(orders, orders), np.repeat(orders, sizes)
    targets = concatenate_ranges(node_starts[scopes[scope_orders == 1]], sizes[orders == 1])
    unary = unary + np.bincount(targets, values[entry_orders == 1], len(unary))

    kept, tables = select_factors(factors, np.flatnonzero(~is_affected)), factors.tables
    new_rows = len(factors.kinds) + np.arange((orders > 1).sum(), dtype=np.int32)
    table_values = np.append(tables.values[: tables.starts[-1]], values[entry_orders > 1])
    table_starts = compute_row_starts(np.append(np.diff(tables.starts), sizes[orders > 1]))
    return Factors(
        copy_costs(unary, node_starts, "the conditioned cost of node {}".format),
        np.append(kept.scopes, scopes[scope_orders > 1]),
        compute_row_starts(np.append(kept.orders, orders[orders > 1])),
        np.append(kept.terms, new_rows),
        np.append(kept.weights, np.ones(len(new_rows))),
        copy_costs(table_values, table_starts, "the conditioned table {}".format),
        np.append(factors.kinds, np.full(len(new_rows), TABLE, np.int8)),
        math.fsum([factors.constant, *values[entry_orders == 0]]),
    )
