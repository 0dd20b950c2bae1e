"""Operations on flat arrays that have a row per node, per factor or per scope position.

A *scope position* is an index into ``Factors.scopes``: one variable of one factor.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.core.memory import require_memory
from fieldwise.sparse.model.costs import compute_row_starts, concatenate_ranges, copy_costs
from fieldwise.sparse.model.factors import TABLE, Factors, fill_tables, select_factors


def copy_unary_costs(factors: Factors) -> Array:
    """Return a flat float64 copy of the unary costs."""
    return factors.unary.values[: factors.unary.starts[-1]].astype(np.float64)


def copy_weighted_tables(factors: Factors, indices: Array | None = None) -> tuple[Array, Array]:
    """Return the flat float64 tables of the factors at ``indices`` (default: all) and their
    offsets.
    """
    if indices is not None:
        factors = select_factors(factors, indices)
    starts = compute_table_starts(factors)
    values = np.empty(starts[-1])
    fill_tables(factors, 0, starts, values)
    return values, starts


def compute_table_starts(factors: Factors) -> Array:
    """Return the offset of each factor's table in a flat array, if that fits in memory."""
    sizes = factors.sizes
    require_memory(32 * sizes.sum(dtype=float), "A table for each factor", "Use fewer labels.")
    return compute_row_starts(sizes)


def replace_costs(factors: Factors, unary: Array, tables: Array) -> Factors:
    """Return factors with the same scopes, and these flat ``unary`` costs and per-factor
    ``tables``.
    """
    n_factors = len(factors.terms)
    return factors._replace(
        unary=copy_costs(unary, factors.unary.starts, "the unary cost of node {}".format),
        terms=np.arange(n_factors, dtype=np.int32),
        weights=np.ones(n_factors),
        tables=copy_costs(tables, compute_table_starts(factors), "the table of factor {}".format),
        kinds=np.full(n_factors, TABLE, np.int8),
    )


def index_scope_labels(factors: Factors) -> Array:
    """Return the index into the unary costs of each label of each scope position."""
    return concatenate_ranges(
        factors.unary.starts[factors.scopes], factors.n_labels[factors.scopes]
    )


@inline
def add_along_axis(vector: Array, n_labels: int, stride: int, table: Array, size: int) -> None:
    """Add ``vector`` to a flat ``table`` of ``size`` entries, along the axis of ``stride``."""
    for block in range(0, size, n_labels * stride):
        for label in range(n_labels):
            for entry in range(block + label * stride, block + (label + 1) * stride):
                v.put(table, entry, v.get(table, entry) + v.get(vector, label))


@inline
def reduce_to_axis(
    table: Array, size: int, n_labels: int, stride: int, vector: Array, add: bool
) -> None:
    """Fill ``vector`` with the minimum (with ``add``, the sum) of ``table`` over all other axes."""
    for label in range(n_labels):
        result = 0.0 if add else np.inf
        for block in range(label * stride, size, n_labels * stride):
            for entry in range(block, block + stride):
                result = result + v.get(table, entry) if add else min(result, v.get(table, entry))
        v.put(vector, label, result)


@kernel
def _apply_along_axes(
    counts: Array, scope_starts: Array, starts: Array, tables: Array, vectors: Array, add: bool
) -> None:
    offset = 0
    for factor in range(len(starts) - 1):
        table = v.tail(tables, starts[factor])
        size = stride = starts[factor + 1] - starts[factor]
        for n_labels in counts[scope_starts[factor] : scope_starts[factor + 1]]:
            stride //= n_labels
            if add:
                add_along_axis(v.tail(vectors, offset), n_labels, stride, table, size)
            else:
                reduce_to_axis(table, size, n_labels, stride, v.tail(vectors, offset), False)
            offset += n_labels


def add_vectors(factors: Factors, tables: Array, vectors: Array) -> Array:
    """Add a vector per scope position to the flat ``tables`` along its axis, in place."""
    counts = factors.n_labels[factors.scopes]
    _apply_along_axes(
        counts, factors.scope_starts, compute_table_starts(factors), tables, vectors, True
    )
    return tables


def minimize_along_axes(factors: Factors, tables: Array) -> Array:
    """Return the minimum table entry for each label of each scope position."""
    counts = factors.n_labels[factors.scopes]
    vectors = np.empty(counts.sum())
    _apply_along_axes(
        counts, factors.scope_starts, compute_table_starts(factors), tables, vectors, False
    )
    return vectors


def broadcast_row_reduction(reduce: np.ufunc, values: Array, starts: Array) -> Array:
    """Reduce each row of ``values``, and repeat the result for each entry of the row."""
    return np.repeat(reduce.reduceat(values, starts[:-1]), np.diff(starts))


def subtract_row_minima(costs: Array, starts: Array) -> Array:
    """Return ``costs`` with each row's minimum subtracted."""
    return costs - broadcast_row_reduction(np.minimum, costs, starts)


def softmax_rows(costs: Array, starts: Array, temperature: float) -> Array:
    """Return softmax(-costs / temperature) of each row; at temperature 0, uniform on its minima."""
    shifted = subtract_row_minima(costs, starts)
    with np.errstate(over="ignore", under="ignore"):
        masses = np.exp(-shifted / temperature) if temperature else (shifted == 0).astype(float)
        return masses / broadcast_row_reduction(np.add, masses, starts)


def split_by_node(factors: Factors, shape: tuple[int, ...], values: Array) -> Any:
    """Reshape flat ``values`` to ``(*shape, n_labels)``, or to a list if label counts differ."""
    counts = factors.n_labels
    if counts.min() == counts.max():
        return values.reshape(*shape, -1)
    return [values[start:end] for start, end in pairwise(factors.unary.starts.tolist())]


def split_by_factor(factors: Factors, values: Array) -> Any:
    """Reshape flat ``values`` to an array of factor tables, or to a list if their shapes differ."""
    counts, orders = factors.n_labels[factors.scopes], factors.orders
    if not len(orders):
        return []
    first = counts[: orders[0]]
    if (orders == orders[0]).all() and (counts.reshape(len(orders), -1) == first).all():
        return values.reshape(len(orders), *first)
    shapes = np.split(counts, factors.scope_starts[1:-1])
    tables = np.split(values, compute_table_starts(factors)[1:-1])
    return [table.reshape(shape) for table, shape in zip(tables, shapes, strict=True)]


def split_by_position(factors: Factors, values: Array) -> Any:
    """Reshape flat ``values`` to (n_factors, order, n_labels), or to nested lists if ragged."""
    counts, orders = factors.n_labels[factors.scopes], factors.orders
    if len(orders) and counts.min() == counts.max() and orders.min() == orders.max():
        return values.reshape(len(orders), orders[0], -1)
    vectors = np.split(values, np.cumsum(counts))
    return [vectors[first:end] for first, end in pairwise(factors.scope_starts.tolist())]


def argmax_labels(factors: Factors, marginals: Array) -> Array:
    """Return the first label of maximum flat ``marginals`` for each node, as int32."""
    labels = np.empty(factors.n_nodes, np.int32)
    _find_first_maxima(marginals, factors.unary.starts, labels)
    return labels


@kernel
def _find_first_maxima(values: Array, starts: Array, out: Array) -> None:
    for index in range(len(out)):
        best, max_value = 0, -np.inf
        for entry in range(starts[index], starts[index + 1]):
            if v.get(values, entry) > max_value:
                best, max_value = entry - starts[index], v.get(values, entry)
        out[index] = best


def compute_strides(factors: Factors) -> Array:
    """Return the stride of each scope position in its factor's C-order table."""
    counts, orders = factors.n_labels[factors.scopes], factors.orders
    strides, remaining = np.ones(len(counts), np.int64), np.arange(len(orders))
    for distance in range(1, int(orders.max(initial=0))):
        remaining = remaining[orders[remaining] > distance]
        positions = factors.scope_starts[remaining + 1] - 1 - distance
        strides[positions] = strides[positions + 1] * counts[positions + 1]
    return strides
