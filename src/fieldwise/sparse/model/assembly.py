"""Validation of the factors that a caller or a file lists, and their conversion to ``Factors``."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array, as_real_array, find_first_index
from fieldwise.core.errors import FieldwiseError, TooLargeError
from fieldwise.core.jit import kernel
from fieldwise.core.memory import require_memory
from fieldwise.sparse.model.costs import (
    Costs,
    build_cost_error,
    compute_row_starts,
    concatenate_ranges,
    copy_costs,
    find_infinite_rows,
    is_valid_cost,
)
from fieldwise.sparse.model.factors import TABLE, Factors

MAX_ITEM_COUNT = 2**30 - 1
"""The limit on the count of variables, of factors or edges, and of one variable's labels."""
SMALLER_MODEL_HINT = "Use fewer labels, or cut the model into overlapping tiles and solve each."
_FEWER_FACTORS_HINT = "Use fewer labels or factors."


class RawFactors(NamedTuple):
    """Factors of any order from 0 up. Arrays are flat, and may have any real dtype."""

    scopes: Array
    orders: Array
    terms: Array
    weights: Array
    """``orders``, ``terms`` and ``weights`` have an entry per factor."""
    values: Array
    sizes: Array
    kinds: Array
    """``sizes`` and ``kinds`` have an entry per term. A truncated term's only value is its cap."""


def concatenate_raw_factors(parts: Sequence[RawFactors]) -> RawFactors:
    if len(parts) == 1:
        return parts[0]
    term_offsets = np.cumsum([0] + [len(raw.sizes) for raw in parts]).tolist()
    shifted = [
        raw._replace(terms=raw.terms + first)
        for raw, first in zip(parts, term_offsets, strict=False)
    ]
    columns = (
        zip(*shifted, strict=True) if shifted else [[np.empty(0, int)]] * len(RawFactors._fields)
    )
    return RawFactors(*map(np.concatenate, columns))


def concatenate_arrays(parts: list[Array], name: str) -> Array:
    """Concatenate the entries of the arrays of the argument ``name`` into one flat real array."""
    n_bytes = sum(part.nbytes for part in parts)
    require_memory(n_bytes, "Copying the arrays of costs", _FEWER_FACTORS_HINT)
    dtypes = {part.dtype for part in parts}
    if len(dtypes) == 1 and (dtype := dtypes.pop()).kind in "biuf":
        # On many small arrays this takes a fifth of NumPy's time. It rejects non-contiguous arrays.
        with suppress(TypeError):
            return np.frombuffer(b"".join(parts), dtype)
    return as_real_array(np.concatenate(parts, axis=None), name)


def find_first_out_of_range(values: Array, low: int, end: Any) -> int | None:
    """Return the flat index of the first value that is not an integer in ``range(low, end)``."""
    valid = (values >= low) & (values < end)
    if values.dtype.kind == "f":
        valid &= values == np.floor(values)
    return None if valid.all() else int(valid.argmin())


def find_row(starts: Array, position: int) -> int:
    """Return the row that contains ``position``, given the offsets ``starts`` of the rows."""
    return int(np.searchsorted(starts, position, side="right")) - 1


def check_item_count(count: int, items: str, bytes_per_item: float) -> None:
    """Reject a model whose ``count`` of ``items`` exceeds the limit or the available memory."""
    job = f"A model with {count:,} {items}"
    if count > MAX_ITEM_COUNT:
        raise TooLargeError(f"{job} exceeds the limit of 2^30 - 1 {items}. {SMALLER_MODEL_HINT}")
    require_memory(bytes_per_item * count, job, SMALLER_MODEL_HINT)


def validate_label_counts(n_labels: Any) -> Array:
    counts = as_real_array(n_labels, "n_labels")
    if counts.ndim != 1 or not counts.size:
        raise FieldwiseError("n_labels must list the number of labels of each variable.")
    check_item_count(len(counts), "variables", 32)
    if (node := find_first_out_of_range(counts, 1, math.inf)) is not None:
        raise FieldwiseError(f"variable {node} has {counts[node]:g} labels, but needs 1 or more.")
    total = counts.sum(dtype=float)
    check_item_count(int(counts.max()), "labels for one variable", 0)
    require_memory(32 * total, f"A model with {total:,.0f} labels in all", _FEWER_FACTORS_HINT)
    return counts.astype(np.int64)


@kernel
def _find_first_repeat(scopes: Array, starts: Array, last_seen: Array) -> int:
    """Return the first position at which a scope repeats a variable, or -1."""
    for factor in range(len(starts) - 1):
        for position in range(starts[factor], starts[factor + 1]):
            if last_seen[scopes[position]] == factor:
                return position
            last_seen[scopes[position]] = factor
    return -1


def validate_scopes(scopes: Array, orders: Array, n_nodes: int, first: int = 0) -> Array:
    """Return the flat ``scopes`` as int32. Errors number the factors from ``first``."""
    starts = compute_row_starts(orders)
    if (position := find_first_out_of_range(scopes, 0, n_nodes)) is not None:
        raise FieldwiseError(
            f"factor {first + find_row(starts, position)} is on variable {scopes[position]:.15g}, "
            f"but variables run from 0 to {n_nodes - 1}."
        )
    scopes = scopes.astype(np.int32)
    if (position := _find_first_repeat(scopes, starts, np.full(n_nodes, -1, np.int64))) >= 0:
        raise FieldwiseError(
            f"factor {first + find_row(starts, position)} names variable {scopes[position]} twice."
        )
    return scopes


def assemble_factors(counts: Array, raw: RawFactors, constant: float) -> Factors:
    """Validate the costs of ``raw``, and sum its factors of order 0 and 1 into constant and unary.

    ``counts`` are the label counts. The scopes must be validated, and match the table sizes.
    """
    scopes, orders, terms, weights, values, sizes, kinds = raw
    check_item_count(len(orders), "factors", 32)
    weights, starts = weights.astype(np.float64), compute_row_starts(sizes)
    tables = copy_costs(values, starts, lambda term: f"factor {np.argmax(terms == term)}", True)
    _check_weights(weights, terms, tables, kinds)

    node_starts, scope_starts = compute_row_starts(counts), compute_row_starts(orders)
    low_order = np.flatnonzero(orders < 2)
    # The constant is summed in an extra entry after those of the last node.
    targets = np.full(len(low_order), node_starts[-1])
    has_node = orders[low_order] == 1
    targets[has_node] = node_starts[scopes[scope_starts[low_order[has_node]]]]
    sums = np.zeros(node_starts[-1] + 1)
    sums[-1] = constant
    _add_rows(tables, terms[low_order].astype(np.int64), weights[low_order], targets, sums)
    if not is_valid_cost(sums[-1]):
        raise build_cost_error("constant", sums[-1])

    if len(low_order):
        is_coupling = orders > 1
        scopes = scopes[np.repeat(is_coupling, orders)]
        scope_starts, terms, weights = (
            compute_row_starts(orders[is_coupling]),
            terms[is_coupling],
            weights[is_coupling],
        )
    tables, kinds, terms = _compact_terms(tables, kinds, terms, weights, int(counts.max()))
    return Factors(
        _build_unary_costs(sums[:-1], node_starts),
        scopes.astype(np.int32, copy=False),
        scope_starts,
        terms,
        weights,
        tables,
        kinds,
        float(sums[-1]),
    )


def _check_weights(weights: Array, terms: Array, tables: Costs, kinds: Array) -> None:
    if (weights == 1).all():
        return
    is_table = kinds[terms] == TABLE
    if (is_invalid := ~is_valid_cost(weights) | (is_table & np.isinf(weights))).any():
        factor = is_invalid.argmax()
        raise FieldwiseError(
            f"factor {factor} has the weight {weights[factor]}. A weight must lie within ±1e100, "
            "or be inf on a Potts or truncated term."
        )
    check_weighted_costs(np.where(is_table, weights, 1), tables, terms, "factor")


def check_weighted_costs(weights: Array, tables: Costs, rows: Array | slice, item: str) -> None:
    """Reject a product of -inf between a weight and a cost of its row of ``tables``.

    ``rows`` selects the row of each weight, and ``item`` is "edge" or "factor".
    """
    is_invalid = (weights == math.inf) & (tables.minima[rows] < 0)
    if tables.has_infinite_cost:
        is_invalid |= (weights < 0) & find_infinite_rows(tables)[rows]
    if is_invalid.any():
        raise FieldwiseError(
            f"weight times cost is -inf at {item} {is_invalid.argmax()}: a negative weight on an "
            "infinite cost, or the reverse. An infinite cost must be positive."
        )


@kernel
def _add_rows(tables: Costs, rows: Array, weights: Array, targets: Array, out: Array) -> None:
    """Add each of the ``rows`` of ``tables``, times its weight, to ``out`` at its target offset."""
    for index, row in enumerate(rows):
        if weights[index] != 0:
            first = tables.starts[row]
            for entry in range(tables.starts[row + 1] - first):
                out[targets[index] + entry] += weights[index] * tables.values[first + entry]


@kernel
def _gather_rows(tables: Costs, rows: Array, out: Array) -> None:
    offset = 0
    for row in rows:
        for position in range(tables.starts[row], tables.starts[row + 1]):
            out[offset] = tables.values[position]
            offset += 1


def _build_unary_costs(values: Array, starts: Array) -> Costs:
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    values = narrow if np.array_equal(narrow, values) else values
    costs = copy_costs(values, starts, "the sum of the factors on variable {}".format, True)
    if costs.has_infinite_cost and costs.minima.max() == math.inf:
        raise FieldwiseError(
            f"the factors on variable {costs.minima.argmax()} alone forbid every label. "
            "Give one a finite cost."
        )
    return costs


def _compact_terms(
    tables: Costs, kinds: Array, terms: Array, weights: Array, max_labels: int
) -> tuple[Costs, Array, Array]:
    """Drop unused terms, and give truncated terms of equal power and cap one shared profile.

    Returns the new tables, kinds and terms. A cap below 1 makes a Potts term, and is multiplied
    into ``weights`` in place.
    """
    used = np.zeros(len(kinds), np.bool_)
    used[terms] = True
    explicit, truncated = (
        np.flatnonzero(used & ((kinds == TABLE) == is_table)) for is_table in (1, 0)
    )
    if len(explicit) == len(kinds):
        return tables, kinds.astype(np.int8), terms.astype(np.int32)

    caps = tables.values[tables.starts[truncated]].astype(np.float64)
    scales = np.ones(len(kinds))
    scales[truncated] = np.minimum(caps, 1)
    if scales.min() < 1:
        np.multiply(weights, scales[terms], out=weights, where=scales[terms] > 0)
        weights[scales[terms] == 0] = 0
    caps = np.maximum(np.minimum(caps, (max_labels - 1.0) ** kinds[truncated]), 1)
    # One key encodes the cap and the power: quadratic terms get negative caps.
    squared = (kinds[truncated] == 2) & (caps > 1)
    shapes, shape_indices = np.unique(np.where(squared, -caps, caps), return_inverse=True)
    powers = np.where(shapes < 0, 2, 1)
    width = 2 * max_labels - 1
    require_memory(
        24.0 * len(shapes) * width, f"{len(shapes):,} different caps", _FEWER_FACTORS_HINT
    )

    sizes = np.append(np.diff(tables.starts)[explicit], np.full(len(shapes), width))
    starts = compute_row_starts(sizes)
    values = np.empty(starts[-1], np.float64 if len(shapes) else tables.values.dtype)
    _gather_rows(tables, explicit, values)
    if len(shapes):
        distances = np.abs(np.arange(1.0 - max_labels, max_labels))
        profiles = np.minimum(distances ** powers[:, None], np.abs(shapes)[:, None])
        values[starts[len(explicit)] :] = profiles.reshape(-1)
    rows = np.empty(len(kinds), np.int32)
    rows[explicit], rows[truncated] = np.arange(len(explicit)), len(explicit) + shape_indices
    kinds = np.append(np.full(len(explicit), TABLE), powers).astype(np.int8)
    return copy_costs(values, starts, str, compact=True), kinds, rows[terms]


def apply_evidence(factors: Factors, evidence: Mapping[int, int]) -> Factors:
    """Return ``factors`` with every label of an observed variable forbidden except the observed
    one.
    """
    if not isinstance(evidence, Mapping):
        raise FieldwiseError("evidence must map variables to their labels, such as {3: 1}.")
    if not evidence:
        return factors
    nodes = as_real_array(list(evidence), "evidence")
    labels, counts = as_real_array(list(evidence.values()), "evidence"), factors.n_labels
    if nodes.ndim != 1 or labels.ndim != 1:
        raise FieldwiseError("evidence must give one label for each variable, such as {3: 1}.")
    if (index := find_first_out_of_range(nodes, 0, len(counts))) is not None:
        raise FieldwiseError(
            f"the evidence is on variable {nodes[index]}, "
            f"but variables run from 0 to {len(counts) - 1}."
        )
    nodes, starts = nodes.astype(np.int64), factors.unary.starts
    if (index := find_first_out_of_range(labels, 0, counts[nodes])) is not None:
        raise FieldwiseError(
            f"the evidence gives variable {nodes[index]} the label {labels[index]}, "
            f"but its labels run from 0 to {counts[nodes[index]] - 1}."
        )
    values, label_indices = (
        factors.unary.values[: starts[-1]].copy(),
        starts[nodes] + labels.astype(int),
    )
    observed_costs = values[label_indices]
    if (forbidden := observed_costs == math.inf).any():
        index = find_first_index(forbidden)[0]
        raise FieldwiseError(
            f"the evidence gives variable {nodes[index]} the label {labels[index]}, "
            "which the model forbids."
        )
    values[concatenate_ranges(starts[nodes], counts[nodes])] = math.inf
    values[label_indices] = observed_costs
    return factors._replace(unary=_build_unary_costs(values, starts))
