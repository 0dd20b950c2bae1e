"""Min-sum elimination in unbounded integers, for costs whose sums float64 cannot resolve.

If every labeling pays a cost of 1e30, sums in float64 lose the costs of order 1. One exact pass
rewrites the energy as its minimum plus a conditional cost table for each bucket. A good labeling
pays little in every one of those tables, so float64 is accurate on them at any temperature.
"""

import math

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.sparse.exact.bucket_tree import BucketTree
from fieldwise.sparse.exact.restriction import Restriction, build_table_factors, wrap_costs
from fieldwise.sparse.model.costs import TAIL_PADDING, compute_row_starts
from fieldwise.sparse.model.factors import Factors
from fieldwise.sparse.model.tables import copy_weighted_tables

_SCALE = 2**1074
"""Every float64 is an integer multiple of the inverse of this."""
_FORBIDDEN = 2**2200

type _Table = tuple[list[int], Array]
"""A scope, and an array of Python integers with an axis for each of its nodes."""


def estimate_integer_work(restriction: Restriction, tree: BucketTree) -> float:
    """Return the work of ``reparameterize_exactly``, in the units of ``WorkBudget``."""
    parent = restriction.parent
    entry_count = tree.entry_count + parent.sizes.sum(dtype=float) + len(restriction.allowed)
    return float(1000 * entry_count + 50_000 * (parent.n_nodes + len(parent.terms)))


def _to_integer(cost: float) -> int:
    if cost == math.inf:
        return _FORBIDDEN
    numerator, denominator = cost.as_integer_ratio()
    return numerator * (_SCALE // denominator)


def _to_float(cost: int) -> float:
    return math.inf if cost > _FORBIDDEN // 2 else cost / _SCALE


def _list_tables(restriction: Restriction) -> list[_Table]:
    """Return the parent's terms over the allowed labels, on the nodes of the restricted model."""
    parent, starts = restriction.parent, restriction.parent.unary.starts
    values, table_starts = copy_weighted_tables(parent)
    allowed = np.split(restriction.allowed, starts[1:-1])
    scopes = [[node] for node in range(parent.n_nodes)]
    scopes += [scope.tolist() for scope in np.split(parent.scopes, parent.scope_starts[1:])[:-1]]
    rows = np.split(parent.unary.values, starts[1:])[:-1] + np.split(values, table_starts[1:])[:-1]
    indices = {node: index for index, node in enumerate(restriction.nodes.tolist())}
    tables: list[_Table] = [([], np.array(_to_integer(parent.constant), object))]
    for scope, row in zip(scopes, rows, strict=True):
        masks = [allowed[node] for node in scope]
        costs = row.reshape([len(mask) for mask in masks])[np.ix_(*masks)].squeeze()
        integers = np.array(list(map(_to_integer, costs.ravel().tolist())), object)
        free_nodes = [indices[node] for node in scope if node in indices]
        tables.append((free_nodes, integers.reshape(costs.shape)))
    return tables


def reparameterize_exactly(restriction: Restriction, order: Array) -> tuple[Factors, float]:
    """Return a model of minimum 0, and the minimum of the parent, which is its offset.

    The model has the nodes and factors of ``restriction.factors``, at zero cost, followed by a
    factor for each bucket of ``order``.
    """
    ranks = np.argsort(order).tolist()
    buckets: list[list[_Table]] = [[] for _ in range(len(order) + 1)]

    def enqueue(table: _Table) -> None:
        buckets[min((ranks[node] for node in table[0]), default=-1)].append(table)

    for table in _list_tables(restriction):
        enqueue(table)
    base = restriction.factors
    unary = np.zeros(base.unary.starts[-1] + TAIL_PADDING)
    scopes, tables = [], [np.zeros(base.tables.starts[-1])]
    for node, bucket in zip(order.tolist(), buckets, strict=False):
        axes = [*sorted({other for scope, _ in bucket for other in scope} - {node}), node]
        total = np.zeros(restriction.n_labels[axes], object)
        for scope, costs in bucket:
            full_scope = scope + [axis for axis in axes if axis not in scope]
            expanded = costs.reshape(costs.shape + (1,) * (len(axes) - len(scope)))
            total += expanded.transpose([full_scope.index(axis) for axis in axes])
        message = total.min(axis=-1, keepdims=True)
        conditional = np.array(list(map(_to_float, (total - message).ravel())))
        enqueue((axes[:-1], message.reshape(message.shape[:-1])))
        if len(axes) == 1:
            unary[base.unary.starts[node] : base.unary.starts[node + 1]] = conditional
        else:
            scopes.append(axes)
            tables.append(conditional)
    orders = np.array([*base.orders, *map(len, scopes)], np.int64)
    sizes = np.array([*np.diff(base.tables.starts), *map(len, tables[1:])], np.int64)
    factors = build_table_factors(
        wrap_costs(unary, base.unary.starts),
        np.concatenate([base.scopes, *scopes]).astype(np.int32),
        compute_row_starts(orders),
        wrap_costs(np.concatenate([*tables, np.zeros(TAIL_PADDING)]), compute_row_starts(sizes)),
    )
    return factors, _to_float(sum(costs.item() for _, costs in buckets[-1]))
