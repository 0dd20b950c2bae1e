"""Selection of each pairwise factor's message method, and storage of the tables that it reads."""

from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.core.jit.vector.elementary64 import MIN_FACTOR_EXPONENT, exp
from fieldwise.core.memory import aligned_empty, require_memory
from fieldwise.sparse.min_sum import LABEL_PADDING
from fieldwise.sparse.model import factors as flat
from fieldwise.sparse.model.assembly import SMALLER_MODEL_HINT
from fieldwise.sparse.model.costs import TAIL_PADDING, compute_row_starts
from fieldwise.sparse.model.factors import Factors
from fieldwise.sparse.propagation.network import (
    BAND,
    EXP_TABLE,
    FLOAT64_LANES,
    MAX_EXP_RANGE,
    TABLE,
)

_MIN_ENTRY_BUDGET = 2**17
_PREFETCH_DISTANCE = 8


class EdgeTables(NamedTuple):
    methods: Array
    weights: Array
    table_starts: Array
    """(n_pairs, 2): offsets for the arcs that leave a factor's first and second variable."""
    tables: Array
    offset: float
    """The sum of the minima that were subtracted from exponentiated tables."""


def build_edge_tables(
    factors: Factors, pairs: Array, sizes: Array, temperatures: Array, read_positions: Array
) -> EdgeTables:
    """Build the tables of the factors at the indices ``pairs``, given each node's padded size.

    ``temperatures`` has an entry per pair. ``read_positions``, (n_pairs, 2), says when a pass reads
    each of the pair's two tables.
    """
    terms, weights = factors.terms[pairs], factors.weights[pairs]
    # With few labels, a table is faster than a band.
    bands, band_starts = _build_bands(
        factors, LABEL_PADDING if sizes.max() >= FLOAT64_LANES else -1
    )
    first_indices = band_starts[terms]
    banded = (first_indices >= 0) & (weights >= 0) & (weights < np.inf)
    if not banded.any():
        return _build_explicit_tables(factors, pairs, sizes, temperatures, read_positions, bands)
    unbanded = np.flatnonzero(~banded)
    explicit = _build_explicit_tables(
        factors, pairs[unbanded], sizes, temperatures[unbanded], read_positions[unbanded], bands
    )
    methods, starts = np.full(len(pairs), BAND, np.int8), np.repeat(first_indices, 2).reshape(-1, 2)
    methods[unbanded], weights[unbanded], starts[unbanded] = explicit[:3]
    return EdgeTables(methods, weights, starts, explicit.tables, explicit.offset)


def _build_explicit_tables(
    factors: Factors,
    pairs: Array,
    sizes: Array,
    temperatures: Array,
    read_positions: Array,
    bands: Array,
) -> EdgeTables:
    """Store ``bands``, followed by a table and its transpose for each distinct factor."""
    terms, weights, positions = (
        array[pairs] for array in (factors.terms, factors.weights, factors.scope_starts)
    )
    nodes = np.stack([factors.scopes[positions], factors.scopes[positions + 1]], axis=1)
    shapes, widths = factors.n_labels[nodes], sizes[nodes[:, ::-1]]
    lengths = shapes * widths
    premultiplied, temperature, first_indices, classes = _choose_table_sharing(
        terms, weights, temperatures, shapes, lengths[:, 0] + lengths[:, 1]
    )
    terms, shapes, widths, read_positions = (
        array.take(first_indices, axis=0) for array in (terms, shapes, widths, read_positions)
    )
    ordered_sizes = np.zeros(read_positions.max(initial=0) + 1, np.int64)
    ordered_sizes[read_positions] = shapes * widths
    starts, end = (
        len(bands) + compute_row_starts(ordered_sizes)[read_positions],
        len(bands) + int(ordered_sizes.sum()),
    )
    require_memory(8.0 * end, f"Storing {end:,} table entries for messages", SMALLER_MODEL_HINT)
    tables = aligned_empty((end + FLOAT64_LANES**2,), np.float64)
    tables[: len(bands)], tables[end:] = bands, 0

    # A truncated term is read from the middle of its profile, one step back for each row.
    is_table, term_starts = factors.kinds[terms] == flat.TABLE, factors.tables.starts
    origins = np.where(
        is_table, term_starts[terms], (term_starts[terms] + term_starts[terms + 1]) // 2
    )
    source = (
        factors.tables.values,
        origins,
        np.where(is_table, shapes[:, 1], -1),
        premultiplied[first_indices],
    )
    minima = np.full(len(terms), np.nan)
    _fill_tables(*source, temperature[first_indices], shapes, widths, starts, tables, minima)
    minima = minima[classes]
    return EdgeTables(
        np.where(np.isnan(minima), np.int8(TABLE), np.int8(EXP_TABLE)),
        np.where(premultiplied == weights, 1, weights),
        starts.take(classes, axis=0),
        tables,
        float(np.nansum(minima)),
    )


def _build_bands(factors: Factors, max_radius: int) -> tuple[Array, Array]:
    """Return the rows of truncated terms within ``max_radius``, and each term's offset or -1."""
    values: list[float] = []
    tables, starts = factors.tables, np.full(len(factors.kinds), -1)
    for term in np.flatnonzero(factors.kinds != flat.TABLE):
        profile = tables.values[tables.starts[term] : tables.starts[term + 1]]
        steps = profile[len(profile) // 2 :]
        if (radius := int((steps[1:] < steps[-1]).sum())) <= max_radius:
            starts[term] = len(values)
            values += [radius, steps[-1], *steps[: radius + 1]]
    return np.array(values + [0] * (-len(values) % TAIL_PADDING), np.float64), starts


def _choose_table_sharing(
    terms: Array, weights: Array, temperatures: Array, shapes: Array, lengths: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the weight and temperature to premultiply into each table, and the ``_group_rows``
    groups.

    Premultiplying speeds up sum-product, but prevents sharing, so it is used only if it takes
    little more memory.
    """
    unit_weights = np.where((weights == 0) | (weights == np.inf), weights, 1)
    first_indices, classes = _group_rows(terms, *shapes.T, unit_weights)
    if len(first_indices) == len(terms):
        return weights, temperatures, first_indices, classes
    entry_budget = max(2 * lengths[first_indices].sum(), 32 * len(terms), _MIN_ENTRY_BUDGET)
    if temperatures.any():
        finer, finer_classes = _group_rows(classes, weights, temperatures)
        if lengths[finer].sum() <= entry_budget:
            return weights, temperatures, finer, finer_classes
    return unit_weights, np.zeros(len(terms)), first_indices, classes


def _group_rows(first: Array, *others: Array) -> tuple[Array, Array]:
    """Return ``group_by_keys`` of the columns, skipping the sort in the two commonest cases."""
    n_rows = len(first)
    if not n_rows or np.bincount(first).max() == 1:
        return np.arange(n_rows), np.arange(n_rows)
    if columns := [column for column in (first, *others) if (column != column[0]).any()]:
        return flat.group_by_keys(*columns[::-1])
    return np.zeros(1, np.int64), np.zeros(n_rows, np.int64)


@inline
def _exponentiate(table: Array, size: int, minimum: float, temperature: float) -> None:
    for offset in range(0, size, FLOAT64_LANES):
        costs = v.load(table, offset, FLOAT64_LANES)
        masses = exp((minimum - costs) * (1 / temperature), MIN_FACTOR_EXPONENT)
        v.store(
            table, offset, v.where(v.lane_indices(FLOAT64_LANES) < size - offset, masses, costs)
        )


@kernel
def _fill_tables(
    values: Array,
    origins: Array,
    row_steps: Array,
    weights: Array,
    temperatures: Array,
    shapes: Array,
    widths: Array,
    starts: Array,
    out: Array,
    minima: Array,
) -> None:
    """Write each weighted term and its transpose, with rows padded by their last entries.

    A table within ``MAX_EXP_RANGE`` is written as exp((minimum - cost) / temperature), and its
    minimum is stored in ``minima``.
    """
    for index, weight in enumerate(weights):
        v.prefetch(values, origins[min(index + _PREFETCH_DISTANCE, len(origins) - 1)])
        for side in range(2):
            n_rows, last, width = (
                shapes[index, side],
                shapes[index, 1 - side] - 1,
                widths[index, side],
            )
            row_step, column_step = (1, row_steps[index]) if side else (row_steps[index], 1)
            table, origin = v.tail(out, starts[index, side]), origins[index]
            for a in range(n_rows):
                for b in range(width):
                    cost = weight * v.get(
                        values, origin + a * row_step + min(b, last) * column_step
                    )
                    v.put(table, a * width + b, cost if cost == cost else 0.0)
        if temperatures[index]:
            low = high = v.load(out, starts[index, 0], 2)
            for offset in range(0, shapes[index, 0] * widths[index, 0], 2):
                costs = v.load(out, starts[index, 0] + offset, 2)
                low, high = v.minimum(costs, low), v.maximum(costs, high)
            if v.reduce_max(high) - v.reduce_min(low) < MAX_EXP_RANGE * temperatures[index]:
                minima[index] = v.reduce_min(low)
                for side in range(2):
                    table, size = (
                        v.tail(out, starts[index, side]),
                        shapes[index, side] * widths[index, side],
                    )
                    _exponentiate(table, size, minima[index], temperatures[index])
