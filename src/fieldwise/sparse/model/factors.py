"""``Factors``, the flat form of any sparse model, and the functions that read it."""

from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v
from fieldwise.core.memory import require_memory
from fieldwise.sparse.model.costs import (
    Costs,
    compute_row_starts,
    compute_uniform_starts,
    concatenate_ranges,
    copy_costs,
    find_infinite_rows,
)
from fieldwise.sparse.model.graph import (
    PER_EDGE,
    QUADRATIC,
    SHARED,
    Graph,
    add_compensated,
    finish_compensated_sum,
    get_label_count,
)

TABLE = SHARED


class Factors(NamedTuple):
    """E(y) = constant + Σ unary_i(y_i) + Σ weights[f] · term(y on the scope of f), with 0 · ∞ = 0.

    Every factor has two or more distinct variables: smaller ones are summed into ``unary`` and
    ``constant``. Factors keep the order in which they were given, so on a grid or graph factor e is
    edge e. Scopes may repeat. Each node has a label of finite unary cost, and no cost is -inf.

    The term of factor f is row ``terms[f]`` of ``tables``, which other factors may share. By its
    entry in ``kinds``, a row is

    - ``TABLE``: a cost for each joint label in C order, so the scope's last variable runs fastest.
      Its weights are finite.
    - ``graph.LINEAR`` or ``graph.QUADRATIC``, on two variables: min(|a − b| ** kind, cap), as the
      row of ``Truncated.profile``. Its middle entry is for a = b and its first is the cap, so Potts
      is ``LINEAR`` with a cap of 1. Weights may be negative or inf.

    The values of ``unary`` and ``tables`` are float64, or float32 if large and lossless.
    """

    unary: Costs
    scopes: Array
    """int32. Factor f is on ``scopes[scope_starts[f] : scope_starts[f + 1]]``."""
    scope_starts: Array
    """int64."""
    terms: Array
    """int32, one for each factor."""
    weights: Array
    """float64, one for each factor."""
    tables: Costs
    kinds: Array
    """int8, one for each row of ``tables``."""
    constant: float

    @property
    def n_nodes(self) -> int:
        return len(self.unary.minima)

    @property
    def n_labels(self) -> Array:
        return self.unary.starts[1:] - self.unary.starts[:-1]

    @property
    def orders(self) -> Array:
        return self.scope_starts[1:] - self.scope_starts[:-1]

    @property
    def is_pairwise(self) -> bool:
        return len(self.scopes) == 2 * len(self.terms)

    @property
    def sizes(self) -> Array:
        """The number of joint labels of each factor."""
        return np.multiply.reduceat(self.n_labels[self.scopes], self.scope_starts[:-1])

    def energy(self, labels: Array) -> float:
        return compute_energy(self, labels)


@inline
def get_scope_range(factors: Factors, factor: int) -> tuple[int, int]:
    """Return the start and end of the variables of ``factor`` in ``factors.scopes``."""
    return v.get(factors.scope_starts, factor), v.get(factors.scope_starts, factor + 1)


@inline
def get_factor_kind(factors: Factors, factor: int) -> int:
    return v.get(factors.kinds, v.get(factors.terms, factor))


@inline
def _get_weighted_cost(factors: Factors, factor: int, position: int) -> float:
    start = v.get(factors.tables.starts, v.get(factors.terms, factor))
    cost = v.get(factors.weights, factor) * v.get(factors.tables.values, start + position)
    return cost if cost == cost else 0.0


@inline
def _get_distance_cost(factors: Factors, factor: int, difference: int) -> float:
    starts, term = factors.tables.starts, v.get(factors.terms, factor)
    middle = (v.get(starts, term + 1) - v.get(starts, term)) // 2
    return _get_weighted_cost(factors, factor, middle + difference)


@inline
def get_entry_cost(factors: Factors, factor: int, entry: int) -> float:
    """Return the weighted cost of ``factor`` at the joint label with C-order index ``entry``."""
    if get_factor_kind(factors, factor) == TABLE:
        return _get_weighted_cost(factors, factor, entry)
    columns = get_label_count(
        factors, v.get(factors.scopes, get_scope_range(factors, factor)[0] + 1)
    )
    return _get_distance_cost(factors, factor, entry % columns - entry // columns)


@inline
def get_factor_cost(factors: Factors, factor: int, labels: Array) -> float:
    """Return the weighted cost of ``factor``, given the ``labels`` of all nodes."""
    first, end = get_scope_range(factors, factor)
    if get_factor_kind(factors, factor) != TABLE:
        i, j = v.get(factors.scopes, first), v.get(factors.scopes, first + 1)
        return _get_distance_cost(factors, factor, v.get(labels, j) - v.get(labels, i))
    entry = 0
    for position in range(first, end):
        node = v.get(factors.scopes, position)
        entry = entry * get_label_count(factors, node) + v.get(labels, node)
    return _get_weighted_cost(factors, factor, entry)


@kernel
def compute_energy(factors: Factors, labels: Array) -> float:
    """Return the energy of flat int32 ``labels``, by compensated summation."""
    total, unary = (factors.constant, 0.0), factors.unary
    for node in range(len(labels)):
        total = add_compensated(total, np.float64(unary.values[unary.starts[node] + labels[node]]))
    for factor in range(len(factors.terms)):
        total = add_compensated(total, get_factor_cost(factors, factor, labels))
    return finish_compensated_sum(total)


@kernel
def fill_tables(factors: Factors, first: int, starts: Array, out: Array) -> None:
    """Write the weighted table of factor ``first + k`` at ``starts[k] - starts[0]``."""
    for index in range(len(starts) - 1):
        position = starts[index] - starts[0]
        for entry in range(starts[index + 1] - starts[index]):
            v.put(out, position + entry, get_entry_cost(factors, first + index, entry))


def tabulate_factors(factors: Factors) -> Factors:
    """Return equivalent factors in which factor f has weight 1 and its own table, row f."""
    n_factors = len(factors.terms)
    terms, kinds = np.arange(n_factors, dtype=np.int32), np.full(n_factors, TABLE, np.int8)
    has_own_tables = np.array_equal(factors.kinds, kinds) and np.array_equal(factors.terms, terms)
    if has_own_tables and (factors.weights == 1).all():
        return factors
    sizes = factors.sizes
    require_memory(16 * sizes.sum(dtype=float), "A table for each factor", "Use fewer labels.")
    starts = compute_row_starts(sizes)
    values = np.empty(starts[-1])
    fill_tables(factors, 0, starts, values)
    tables = copy_costs(values, starts, "the weighted table of factor {}".format)
    return factors._replace(terms=terms, weights=np.ones(n_factors), tables=tables, kinds=kinds)


def select_factors(factors: Factors, indices: Array) -> Factors:
    """Return the factors at ``indices``. The unary costs and ``tables`` are shared unchanged."""
    orders = factors.orders[indices]
    return factors._replace(
        scopes=factors.scopes[concatenate_ranges(factors.scope_starts[indices], orders)],
        scope_starts=compute_row_starts(orders),
        terms=factors.terms[indices],
        weights=factors.weights[indices],
    )


def find_hard_factors(factors: Factors) -> Array:
    """Return a boolean for each factor: true if it has an infinite cost."""
    is_hard = factors.weights == np.inf
    if factors.tables.has_infinite_cost:
        is_hard |= find_infinite_rows(factors.tables)[factors.terms] & (factors.weights != 0)
    return is_hard


def group_by_keys(*keys: Array) -> tuple[Array, Array]:
    """Group the items that are equal in all ``keys``.

    Returns the index of one item of each group, and the group of each item.
    """
    order = np.lexsort(keys)
    is_new = np.arange(len(order)) == 0
    for key in keys:
        is_new[1:] |= key[order[1:]] != key[order[:-1]]
    groups = np.empty_like(order)
    groups[order] = np.cumsum(is_new) - 1
    return order[is_new], groups


def convert_to_factors(graph: Graph) -> Factors:
    """Return ``graph`` as ``Factors``, sharing its arrays of costs."""
    n_edges, has_own_tables = len(graph.edges), graph.kind == PER_EDGE
    return Factors(
        graph.unary,
        graph.edges.reshape(-1),
        compute_uniform_starts(n_edges, 2),
        np.arange(n_edges, dtype=np.int32) if has_own_tables else np.zeros(n_edges, np.int32),
        graph.weights,
        graph.tables,
        np.full(len(graph.tables.minima), min(graph.kind, TABLE), np.int8),
        graph.constant,
    )


def convert_to_graph(factors: Factors) -> Graph:
    """Return pairwise ``factors`` as a ``Graph``, with a table per edge unless all share a term."""
    kind = int(factors.kinds[0]) if len(factors.kinds) == 1 else PER_EDGE
    n_labels = factors.n_labels
    if kind > QUADRATIC and not (kind == SHARED and n_labels.min() == n_labels.max()):
        factors, kind = tabulate_factors(factors), PER_EDGE
    edges = factors.scopes.reshape(-1, 2)
    return Graph(factors.unary, edges, factors.weights, factors.tables, kind, factors.constant)
