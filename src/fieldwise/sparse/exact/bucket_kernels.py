"""Kernels that sum the tables of a bucket and reduce over its node, their adjoint, and decoding.

A message is computed in blocks. Its trailing axes are the *inner* axes of a block; an odometer
counts through the other, *outer* axes. A block has one row for each label of the bucket's node.
"""

from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.core.jit.vector import Vector, elementary64
from fieldwise.sparse.exact.bucket_tree import BucketTree

LANES = 8
BLOCK_CAPACITY = 2**16
_BLOCK_WIDTH = 256

# How an input table varies: only within a block, only between blocks, or both.
_INNER, _OUTER, _CONTIGUOUS, _GATHERED = range(4)
# The columns of ``Buckets.input_layouts``.
_ACCESS, _STRIDE, _BASE, _GRADIENT_START = range(4)


class Buckets(NamedTuple):
    """The costs of a ``BucketTree``, and scratch buffers."""

    values: Array
    """All tables, at ``tree.table_starts``."""
    minima: Array
    """For each message, its minimum, which the bucket that reads it subtracts; 0 for a factor."""
    unary: Array
    unary_starts: Array
    """The offset into ``unary`` of each bucket's own costs."""
    temperatures: Array
    """One for each bucket."""
    labels: Array
    """The odometer: 0 except at the outer nodes of the current bucket."""
    input_layouts: Array
    offsets: Array
    """For each input of the current bucket, its offset at each column of a block."""
    inner_sums: Array
    """The block's terms that are the same in every block."""
    block: Array


class _Shape(NamedTuple):
    message: int
    first_inner: int
    """The index into ``tree.scopes`` of the message's first inner node."""
    rows: int
    columns: int
    width: int
    """``columns`` rounded up to whole vectors. The extra lanes repeat column 0."""
    first_input: int
    input_count: int


@inline
def _get_stride(tree: BucketTree, table: int, node: int) -> int:
    """Return the stride of ``node`` in ``table``, or 0 if the table does not depend on it."""
    stride = 1
    for position in range(tree.scope_starts[table + 1] - 1, tree.scope_starts[table] - 1, -1):
        other = v.get(tree.scopes, position)
        if other == node:
            return stride
        stride *= v.get(tree.n_labels, other)
    return 0


@inline
def _get_entry(tree: BucketTree, table: int, labels: Array) -> int:
    entry = 0
    for position in range(v.get(tree.scope_starts, table), v.get(tree.scope_starts, table + 1)):
        node = v.get(tree.scopes, position)
        entry = entry * v.get(tree.n_labels, node) + v.get(labels, node)
    return entry


@inline
def _prepare_bucket(tree: BucketTree, data: Buckets, bucket: int) -> _Shape:
    """Choose the block shape, and fill ``input_layouts``, ``offsets`` and ``inner_sums``."""
    message = len(tree.table_starts) - 1 - len(tree.nodes) + bucket
    node, first_input = tree.nodes[bucket], tree.input_starts[bucket]
    rows, input_count = tree.n_labels[node], tree.input_starts[bucket + 1] - first_input
    columns, first_inner = 1, tree.scope_starts[message + 1]
    while first_inner > tree.scope_starts[message]:
        wider = columns * tree.n_labels[tree.scopes[first_inner - 1]]
        is_enough = columns >= 4 * LANES and wider > _BLOCK_WIDTH
        if is_enough or (wider + LANES) * max(rows, input_count) > len(data.block):
            break
        columns, first_inner = wider, first_inner - 1
    width, shift = (columns + LANES - 1) // LANES * LANES, 0.0
    for index in range(input_count):
        shift += data.minima[tree.inputs[first_input + index]]
    for row in range(rows):
        cost = v.full(LANES, data.unary[data.unary_starts[bucket] + row] - shift, data.block)
        for column in range(0, width, LANES):
            v.store(data.inner_sums, row * width + column, cost)
    for index in range(input_count):
        table, offsets = tree.inputs[first_input + index], v.tail(data.offsets, index * width)
        offsets[0], count, inner_size, is_contiguous = 0, 1, 1, True
        for position in range(tree.scope_starts[message + 1] - 1, first_inner - 1, -1):
            other = tree.scopes[position]
            stride, length = _get_stride(tree, table, other), tree.n_labels[other]
            is_contiguous &= stride == count
            inner_size *= length if stride else 1
            for column in range(count, count * length):
                v.put(offsets, column, v.get(offsets, column - count) + stride)
            count *= length
        for column in range(columns, width):
            v.put(offsets, column, 0)
        start, stride = tree.table_starts[table], _get_stride(tree, table, node)
        access = _CONTIGUOUS if is_contiguous and columns == width else _GATHERED
        if inner_size * rows == tree.table_starts[table + 1] - start:
            access = _INNER
            for row in range(rows):
                source = v.tail(data.values, start + row * stride)
                _add_gathered(source, offsets, width, v.tail(data.inner_sums, row * width))
        elif inner_size == 1:
            access = _OUTER
        data.input_layouts[index, _ACCESS], data.input_layouts[index, _STRIDE] = access, stride
    return _Shape(message, first_inner, rows, columns, width, first_input, input_count)


@inline
def _add_gathered(source: Array, offsets: Array, width: int, out: Array) -> None:
    for column in range(0, width, LANES):
        costs = v.gather(source, v.load(offsets, column, LANES))
        v.store(out, column, v.load(out, column, LANES) + costs)


@inline
def _sum_next_block(tree: BucketTree, data: Buckets, shape: _Shape) -> None:
    """Fill ``data.block`` at the odometer's position, then advance the odometer."""
    layouts, width = data.input_layouts, shape.width
    for index in range(shape.input_count):
        table = v.get(tree.inputs, shape.first_input + index)
        v.put(
            layouts, (index, _BASE), tree.table_starts[table] + _get_entry(tree, table, data.labels)
        )
    for row in range(shape.rows):
        out, outer_sum = v.tail(data.block, row * width), 0.0
        for index in range(shape.input_count):
            if v.get(layouts, (index, _ACCESS)) == _OUTER:
                outer_sum += v.get(data.values, _get_row_start(layouts, index, row))
        for column in range(0, width, LANES):
            v.store(out, column, v.load(data.inner_sums, row * width + column, LANES) + outer_sum)
        for index in range(shape.input_count):
            source = v.tail(data.values, _get_row_start(layouts, index, row))
            if v.get(layouts, (index, _ACCESS)) == _GATHERED:
                _add_gathered(source, v.tail(data.offsets, index * width), width, out)
            elif v.get(layouts, (index, _ACCESS)) == _CONTIGUOUS:
                for column in range(0, width, LANES):
                    v.store(out, column, v.load(out, column, LANES) + v.load(source, column, LANES))
    for position in range(shape.first_inner - 1, tree.scope_starts[shape.message] - 1, -1):
        node = tree.scopes[position]
        data.labels[node] += 1
        if data.labels[node] < tree.n_labels[node]:
            break
        data.labels[node] = 0


@inline
def _get_row_start(layouts: Array, index: int, row: int) -> int:
    return v.get(layouts, (index, _BASE)) + row * v.get(layouts, (index, _STRIDE))


@inline
def _reduce_rows(
    block: Array, shape: _Shape, column: int, temperature: float
) -> tuple[Vector, Vector]:
    """Return the minimum over the rows, and the sum of exp((minimum - row) / temperature).

    Unless ``temperature`` is 0, the exponentials replace the rows. The sum is at least 1.
    """
    minimum, total = v.load(block, column, LANES), v.full(LANES, 0, block)
    for row in range(1, shape.rows):
        minimum = v.minimum(v.load(block, row * shape.width + column, LANES), minimum)
    if temperature:
        for row in range(shape.rows):
            index = row * shape.width + column
            exponent = (minimum - v.load(block, index, LANES)) * (1 / temperature)
            mass = elementary64.exp(exponent, elementary64.MIN_EXPONENT)
            v.store(block, index, mass)
            total += mass
    return minimum, v.maximum(total, 1.0)


@kernel
def send_messages(tree: BucketTree, data: Buckets, first: int, end: int) -> bool:
    """Compute the messages of buckets ``first`` to ``end - 1``. Return False if one is all inf."""
    for bucket in range(first, end):
        shape, temperature = _prepare_bucket(tree, data, bucket), data.temperatures[bucket]
        message_minimum = v.full(LANES, np.inf, data.block)
        stop = tree.table_starts[shape.message + 1]
        for start in range(tree.table_starts[shape.message], stop, shape.columns):
            _sum_next_block(tree, data, shape)
            for column in range(0, shape.width, LANES):
                costs, total = _reduce_rows(data.block, shape, column, temperature)
                if temperature:
                    costs -= elementary64.log(total) * temperature
                # Extra lanes spill into entries that are written later.
                v.store(data.values, start + column, costs)
                message_minimum = v.minimum(costs, message_minimum)
        data.minima[shape.message] = v.reduce_min(message_minimum)
        if data.minima[shape.message] == np.inf:
            return False
    return True


@inline
def _scatter_add(source: Array, offsets: Array, count: int, out: Array) -> None:
    for column in range(count):
        offset = v.get(offsets, column)
        v.put(out, offset, v.get(out, offset) + v.get(source, column))


@kernel
def propagate_marginals(
    tree: BucketTree,
    data: Buckets,
    first: int,
    end: int,
    gradients: Array,
    inner_gradients: Array,
    marginals: Array,
    entropies: Array,
) -> None:
    """Run the adjoint of ``send_messages`` on buckets ``end - 1`` down to ``first``.

    Each input table in ``data.values`` is replaced by its marginal distribution. A bucket's node
    marginal is added to ``marginals``, which is laid out like ``data.unary``. Unless ``entropies``
    is empty, it receives the conditional entropy of each bucket's node.
    """
    layouts = data.input_layouts
    for bucket in range(end - 1, first - 1, -1):
        shape, temperature = _prepare_bucket(tree, data, bucket), data.temperatures[bucket]
        width, gradient_count, entropy = shape.width, 0, v.full(LANES, 0, data.block)
        for index in range(shape.input_count):
            table = tree.inputs[shape.first_input + index]
            layouts[index, _GRADIENT_START] = gradient_count - tree.table_starts[table]
            gradient_count += tree.table_starts[table + 1] - tree.table_starts[table]
        for index in range(gradient_count):
            v.put(gradients, index, 0)
        for index in range(shape.rows * width):
            v.put(inner_gradients, index, 0)
        begin, stop = tree.table_starts[shape.message], tree.table_starts[shape.message + 1]
        if tree.scope_starts[shape.message] == tree.scope_starts[shape.message + 1]:
            data.values[begin] = 1
        for start in range(begin, stop, shape.columns):
            _sum_next_block(tree, data, shape)
            for column in range(0, width, LANES):
                inverse = 1.0 / _reduce_rows(data.block, shape, column, temperature)[1]
                is_inside = v.lane_indices(LANES) < shape.columns - column
                separator = v.where(is_inside, v.load(data.values, start + column, LANES), 0.0)
                for index in range(column, shape.rows * width, width):
                    conditional = v.load(data.block, index, LANES) * inverse
                    joint = conditional * separator
                    if len(entropies):
                        entropy -= joint * elementary64.log(conditional)
                    v.store(data.block, index, joint)
                    v.store(inner_gradients, index, v.load(inner_gradients, index, LANES) + joint)
            for row in range(shape.rows):
                source, total = v.tail(data.block, row * width), v.full(LANES, 0, data.block)
                for column in range(0, width, LANES):
                    total += v.load(source, column, LANES)
                mass = v.reduce_sum(total)
                marginals[data.unary_starts[bucket] + row] += mass
                for index in range(shape.input_count):
                    offset = _get_row_start(layouts, index, row) + layouts[index, _GRADIENT_START]
                    if layouts[index, _ACCESS] == _OUTER:
                        gradients[offset] += mass
                    elif layouts[index, _ACCESS] != _INNER:
                        offsets = v.tail(data.offsets, index * width)
                        _scatter_add(source, offsets, shape.columns, v.tail(gradients, offset))
        for index in range(shape.input_count):
            table, shift = tree.inputs[shape.first_input + index], layouts[index, _GRADIENT_START]
            for row in range(shape.rows if layouts[index, _ACCESS] == _INNER else 0):
                out = v.tail(gradients, _get_row_start(layouts, index, row) + shift)
                offsets = v.tail(data.offsets, index * width)
                _scatter_add(v.tail(inner_gradients, row * width), offsets, shape.columns, out)
            for entry in range(tree.table_starts[table], tree.table_starts[table + 1]):
                v.put(data.values, entry, v.get(gradients, entry + shift))
        if len(entropies):
            entropies[bucket] = v.reduce_sum(entropy)


@inline
def _sum_bucket(tree: BucketTree, data: Buckets, bucket: int, labels: Array, out: Array) -> int:
    """Write the bucket's cost for each label of its node, given ``labels``; return the argmin."""
    node, best = tree.nodes[bucket], 0
    count, labels[node] = tree.n_labels[node], 0
    for label in range(count):
        out[label] = data.unary[data.unary_starts[bucket] + label]
    for index in range(tree.input_starts[bucket], tree.input_starts[bucket + 1]):
        table = tree.inputs[index]
        start = tree.table_starts[table] + _get_entry(tree, table, labels)
        stride = _get_stride(tree, table, node)
        for label in range(count):
            out[label] += data.values[start + label * stride] - data.minima[table]
    for label in range(count):
        best = label if out[label] < out[best] else best
    return best


@kernel
def decode_labels(
    tree: BucketTree, data: Buckets, uniforms: Array, out: Array, log_probabilities: Array
) -> None:
    """Fill each row of ``out`` with a labeling, assigning the nodes in reverse elimination order.

    At temperature 0 a node takes its best label. Otherwise it is sampled with its entry of
    ``uniforms``, from the conditionals of its mini-buckets mixed in proportion to their
    temperatures, and the log probability of the draw is added to ``log_probabilities``.
    """
    costs, masses = data.block, data.inner_sums
    for sample in range(len(out)):
        labels, mass = out[sample], 0.0
        for bucket in range(len(tree.nodes) - 1, -1, -1):
            node, temperature = tree.nodes[bucket], data.temperatures[bucket]
            labels[node] = _sum_bucket(tree, data, bucket, labels, costs)
            if not temperature:
                continue
            count, minimum, total = tree.n_labels[node], costs[labels[node]], 0.0
            for label in range(count):
                # After a forbidden choice, which only mini-buckets allow, any label will do.
                exponent = (minimum - costs[label]) / temperature if minimum < np.inf else 0.0
                costs[label] = np.exp(exponent)
                total += costs[label]
            for label in range(count):
                masses[label] = (masses[label] if mass else 0) + costs[label] * temperature / total
            mass += temperature
            if bucket == 0 or tree.nodes[bucket - 1] != node:
                remaining = uniforms[sample, node] * mass
                for label in range(count):
                    if masses[label] > 0 and remaining >= 0:
                        labels[node], remaining = label, remaining - masses[label]
                log_probabilities[sample] += np.log(masses[labels[node]] / mass)
                mass = 0.0
