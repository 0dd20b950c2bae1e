"""The structure of an elimination: which tables each bucket sums, and the search for an order."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.sparse.exact.budget import WorkBudget
from fieldwise.sparse.exact.min_fill import compute_min_fill_order

_MAX_REDUCTION = 1e4
"""Randomized orders are tried only if the first order is within this factor of the limit."""
_MAX_RETRIED_NODE_COUNT = 50_000
_MIN_ENTRIES_FOR_RETRIES = 2e5
_BUFFER_FULL, _TOO_LARGE = -1, -2


class Structure(Protocol):
    """The hypergraph of a model, with the arrays of ``Factors``."""

    @property
    def n_labels(self) -> Array: ...
    @property
    def scopes(self) -> Array: ...
    @property
    def scope_starts(self) -> Array: ...


class BucketTree(NamedTuple):
    """Buckets in elimination order. Each sums its input tables and reduces over its node.

    Tables are numbered with the model's factors first, then the message of each bucket. A node has
    one bucket, or several consecutive ones if it is split into mini-buckets.
    """

    n_labels: Array
    nodes: Array
    """The node that each bucket eliminates."""
    inputs: Array
    input_starts: Array
    """Bucket b sums the tables ``inputs[input_starts[b] : input_starts[b + 1]]``."""
    scopes: Array
    scope_starts: Array
    """The nodes of each table, in C order. In a message they are in elimination order."""
    table_starts: Array
    """The offset of each table in one buffer."""

    @property
    def factor_count(self) -> int:
        return len(self.table_starts) - 1 - len(self.nodes)

    @property
    def bucket_sizes(self) -> Array:
        """The entry count of each bucket's sum."""
        starts = self.table_starts[self.factor_count :]
        return (starts[1:] - starts[:-1]) * self.n_labels[self.nodes]

    @property
    def entry_count(self) -> int:
        return int(self.bucket_sizes.sum())


def find_bucket_tree(
    structure: Structure, max_entries: float, budget: WorkBudget, effort: float = 0.5
) -> BucketTree | None:
    """Return the exact bucket tree with the fewest entries found, or None if over ``max_entries``.

    After min-fill, reverse Cuthill-McKee and randomized min-fill orders are tried until their work
    reaches ``effort`` per entry of the best tree. With ``effort=0`` only min-fill runs.
    """
    arrays = structure.n_labels, structure.scopes, structure.scope_starts
    retries = effort > 0 and max_entries > _MIN_ENTRIES_FOR_RETRIES
    is_retry_cheap = retries and len(structure.n_labels) <= _MAX_RETRIED_NODE_COUNT
    first_limit = max_entries * _MAX_REDUCTION if is_retry_cheap else max_entries
    order, size, spent = compute_min_fill_order(*arrays, first_limit, budget)
    budget.charge(spent)
    best = build_bucket_tree(structure, order, max_entries) if size <= max_entries else None
    limit = max_entries if best is None else best.entry_count
    if not retries or limit < max(_MIN_ENTRIES_FOR_RETRIES, 2 * spent):
        return best
    if tree := build_bucket_tree(structure, compute_banded_order(structure), limit - 1):
        best, limit = tree, tree.entry_count
    rng, is_promising = np.random.default_rng(0), size <= min(first_limit, limit * _MAX_REDUCTION)
    while is_promising and spent < effort * limit:
        noise = 1 + rng.choice((0.01, 0.3, 1.0)) * rng.random(len(order))
        order, size, work = compute_min_fill_order(
            *arrays, limit, budget, noise, rng.choice((0.01, 0.5))
        )
        budget.charge(work)
        spent += work
        if size < limit and (tree := build_bucket_tree(structure, order, limit - 1)):
            best, limit = tree, tree.entry_count
    return best


def compute_banded_order(structure: Structure) -> Array:
    """Return the reverse Cuthill-McKee order, which is far better than min-fill on grids."""
    from scipy.sparse import csgraph, csr_array

    starts = structure.scope_starts
    shape = len(starts) - 1, len(structure.n_labels)
    incidence = csr_array((np.ones(len(structure.scopes)), structure.scopes, starts), shape)
    order = csgraph.reverse_cuthill_mckee((incidence.T @ incidence).tocsr(), symmetric_mode=True)
    return np.ascontiguousarray(order, np.int32)


def build_bucket_tree(
    structure: Structure, order: Array, max_entries: float, max_bucket_size: float = math.inf
) -> BucketTree | None:
    """Return the buckets for ``order``, or None if they have more than ``max_entries`` entries.

    A bucket with more than ``max_bucket_size`` entries is split into mini-buckets.
    """
    n_labels, scopes, scope_starts = structure.n_labels, structure.scopes, structure.scope_starts
    node_count, factor_count = len(n_labels), len(scope_starts) - 1
    bucket_capacity = node_count + (len(scopes) if max_bucket_size < math.inf else 0)
    scope_capacity = len(scopes) + 8 * bucket_capacity
    while True:
        table_capacity = factor_count + bucket_capacity + 1
        integers = np.zeros((6, table_capacity), np.int64)
        tree = BucketTree(
            n_labels,
            nodes=integers[0],
            inputs=integers[1],
            input_starts=integers[2],
            scopes=np.empty(scope_capacity, np.int32),
            scope_starts=integers[3],
            table_starts=integers[4],
        )
        tree.scopes[: len(scopes)], tree.scope_starts[: factor_count + 1] = scopes, scope_starts
        limits = float(max_entries), float(max_bucket_size)
        scratch = np.full((3, node_count), -1, np.int64)
        count = _fill_buckets(tree, factor_count, order, *limits, integers[5], *scratch)
        if count != _BUFFER_FULL:
            break
        scope_capacity *= 2
        bucket_capacity *= 2 if max_bucket_size < math.inf else 1
    if count == _TOO_LARGE:
        return None
    end = factor_count + count + 1
    return tree._replace(
        nodes=tree.nodes[:count],
        input_starts=tree.input_starts[: count + 1],
        scope_starts=tree.scope_starts[:end],
        table_starts=tree.table_starts[:end],
    )


@inline
def _enqueue_table(
    tree: BucketTree, table: int, ranks: Array, first_tables: Array, next_tables: Array
) -> None:
    """Allocate ``table``, and add it to the list of its node that is eliminated first."""
    size, first_rank = 1, len(ranks)
    for position in range(tree.scope_starts[table], tree.scope_starts[table + 1]):
        size *= tree.n_labels[tree.scopes[position]]
        first_rank = min(first_rank, ranks[tree.scopes[position]])
    tree.table_starts[table + 1] = tree.table_starts[table] + size
    if first_rank < len(ranks):
        next_tables[table], first_tables[first_rank] = first_tables[first_rank], table


@kernel
def _fill_buckets(
    tree: BucketTree,
    factor_count: int,
    order: Array,
    max_entries: float,
    max_bucket_size: float,
    next_tables: Array,
    first_tables: Array,
    ranks: Array,
    last_buckets: Array,
) -> int:
    """Eliminate symbolically. Return the bucket count, ``_BUFFER_FULL`` or ``_TOO_LARGE``."""
    scopes, starts = tree.scopes, tree.scope_starts
    for rank in range(len(order)):
        ranks[order[rank]] = rank
    for table in range(factor_count):
        _enqueue_table(tree, table, ranks, first_tables, next_tables)
    bucket, input_count, entry_count, rank = 0, 0, 0.0, 0
    while rank < len(order):
        node, message = order[rank], factor_count + bucket
        if message + 1 == len(starts):
            return _BUFFER_FULL
        tree.nodes[bucket] = node
        last_buckets[node] = bucket
        size, end = float(tree.n_labels[node]), starts[message]
        table, first_tables[rank] = first_tables[rank], -1
        while table >= 0:
            following, growth = next_tables[table], 1.0
            for position in range(starts[table], starts[table + 1]):
                if last_buckets[scopes[position]] != bucket:
                    growth *= tree.n_labels[scopes[position]]
            is_first = input_count == tree.input_starts[bucket]
            if size * growth > max_bucket_size and growth > 1 and not is_first:
                next_tables[table], first_tables[rank] = first_tables[rank], table
            else:
                size *= growth
                if entry_count + size > max_entries:
                    return _TOO_LARGE
                tree.inputs[input_count] = table
                input_count += 1
                for position in range(starts[table], starts[table + 1]):
                    other = scopes[position]
                    if last_buckets[other] != bucket:
                        if end == len(scopes):
                            return _BUFFER_FULL
                        last_buckets[other], index = bucket, end
                        while index > starts[message] and ranks[scopes[index - 1]] > ranks[other]:
                            scopes[index] = scopes[index - 1]
                            index -= 1
                        scopes[index] = other
                        end += 1
            table = following
        entry_count += size
        starts[message + 1], tree.input_starts[bucket + 1] = end, input_count
        _enqueue_table(tree, message, ranks, first_tables, next_tables)
        bucket += 1
        rank += first_tables[rank] < 0
    return bucket
