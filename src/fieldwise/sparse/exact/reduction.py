"""Reducing a search to the regions where a labeling and a dual solution disagree.

After ``Dual.spread``, the energy is a lower bound plus a non-negative slack for each factor. The
nodes of the factors where a reference labeling has slack are *open*. Each connected component of
open nodes is a subproblem in which the factors on its boundary are minimized over their outer
nodes, so the components' minima add to the lower bound. If a component's solution fits the
reference labeling outside it, the bound is attained; otherwise the component grows. This follows
Haller, Swoboda and Savchynskyy (2018), arXiv:2004.06370.
"""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import kernel
from fieldwise.sparse.exact import dual_kernels
from fieldwise.sparse.exact.dual import Dual
from fieldwise.sparse.exact.dual_kernels import DualArrays
from fieldwise.sparse.exact.restriction import wrap_costs
from fieldwise.sparse.model.costs import TAIL_PADDING, compute_row_starts, concatenate_ranges

_IGNORED_FRACTION, _COMPONENT_FRACTION = 0.3, 0.4
"""The parts of the tolerance for slack that stays closed, and for the components' own searches."""
_MAX_INITIAL_SIZE, _MAX_SIZE = 0.5, 0.75
"""A component with more than this fraction of the nodes saves too little."""
_MAX_FANOUT = 8
"""A layer of neighbors is not opened if it is this many times larger than the nodes before it."""
_CLOSED, _UNASSIGNED = -2, -1


class Search(Protocol):
    """An anytime solver of one component."""

    labels: Array
    energy: float
    lower_bound: float

    @property
    def is_finished(self) -> bool: ...

    def advance(self, cutoff: float) -> None: ...


type SearchFactory = Callable[[Dual, Array, Callable[[Array], float]], Search]
"""Takes a dual solution, a labeling, and the tolerance as a function of the best labeling."""


def list_positions(dual: Dual, nodes: Array) -> Array:
    """Return the positions in the scopes of each of ``nodes`` in turn."""
    starts = dual.arrays.node_starts
    return dual.arrays.node_positions[
        concatenate_ranges(starts[nodes], starts[nodes + 1] - starts[nodes])
    ]


def list_scope_positions(dual: Dual, factor_indices: Array) -> Array:
    """Return the positions in the scopes of each of the listed factors in turn."""
    firsts, ends = (dual.factors.scope_starts[factor_indices + step] for step in (0, 1))
    return concatenate_ranges(firsts, ends - firsts)


class _Component:
    """The subproblem on ``nodes``, which are in the order of ``dual``.

    A factor with one of these nodes is reduced to unary costs. A factor with several is kept, with
    a private copy of each of its other nodes.
    """

    def __init__(self, dual: Dual, nodes: Array) -> None:
        self.dual, self.nodes, self.lower_bound = dual, nodes, 0.0
        self.search: Search | None = None
        self.work, self.checked_energy, self.boundary_loss = 0.0, math.inf, 0.0
        self._positions = list_positions(dual, nodes)
        self.factor_indices, indices, counts = np.unique(
            dual.arrays.position_factors[self._positions], return_inverse=True, return_counts=True
        )
        self._is_boundary, self.inner_factors = (
            counts[indices] == 1,
            self.factor_indices[counts > 1],
        )
        self._inner_positions = list_scope_positions(dual, self.inner_factors)
        self._is_copy = ~np.isin(self._inner_positions, self._positions, kind="sort")
        self._copy_positions = self._inner_positions[self._is_copy]
        self.parent_nodes = np.append(nodes, dual.factors.scopes[self._copy_positions])

    @property
    def is_finished(self) -> bool:
        return self.search is not None and self.search.is_finished

    @property
    def priority(self) -> float:
        """The gap for each unit of work so far; inf before the first step."""
        if self.search is None:
            return math.inf
        return max(self.search.energy - self.lower_bound, 0) / self.work

    def _sum_messages(
        self, positions: Array, is_reduced: Array, rows: Array, starts: Array
    ) -> Array:
        values = np.zeros(starts[-1] + TAIL_PADDING)
        dual_kernels.add_messages(self.dual.arrays, positions, is_reduced, starts[rows], values)
        return values

    def build_dual(self) -> Dual:
        """Return the subproblem, whose energy is the sum of the slacks, with warm messages."""
        dual, node_count = self.dual, len(self.nodes)
        ranks, copies = dual.ranks[self.nodes], np.arange(node_count, len(self.parent_nodes))
        scopes = np.searchsorted(ranks, dual.ranks[dual.factors.scopes[self._inner_positions]])
        scopes[self._is_copy] = copies
        rows = np.searchsorted(ranks, dual.ranks[dual.factors.scopes[self._positions]])
        starts = compute_row_starts(dual.n_labels[self.parent_nodes])
        unary = self._sum_messages(
            np.append(self._positions, self._copy_positions),
            np.append(self._is_boundary, np.zeros(len(copies), np.bool_)),
            np.append(rows, copies),
            starts,
        )
        orders = np.diff(dual.factors.scope_starts[self.inner_factors[:, None] + [0, 1]])[:, 0]
        factors = dual.factors._replace(
            unary=wrap_costs(unary, starts),
            scopes=scopes.astype(np.int32),
            scope_starts=compute_row_starts(orders),
            terms=dual.factors.terms[self.inner_factors],
            weights=dual.factors.weights[self.inner_factors],
        )
        result = Dual(factors, dual.budget)
        result.set_messages(dual.get_messages(self._inner_positions))
        return result.start()

    def find_violated_nodes(self, labels: Array, solution: Array) -> Array:
        """Return the nodes of the factors that cost more at ``labels`` than in the subproblem.

        ``solution`` labels the subproblem, and ``labels`` agrees with it on ``nodes``.
        """
        dual, positions = self.dual, self._positions[self._is_boundary]
        nodes, factor_indices = (
            dual.factors.scopes[positions],
            dual.arrays.position_factors[positions],
        )
        starts, rows = compute_row_starts(dual.n_labels[nodes]), np.arange(len(nodes))
        relaxed = self._sum_messages(positions, rows >= 0, rows, starts)[
            starts[:-1] + labels[nodes]
        ]
        losses = dual.compute_slacks(labels, factor_indices) - relaxed
        violated = factor_indices[losses > 1e-6 * np.minimum(losses, 1e300).max(initial=0)]
        differing = self.parent_nodes[labels[self.parent_nodes] != solution]
        return np.append(dual.factors.scopes[list_scope_positions(dual, violated)], differing)


class Reduction:
    """Solves the model of ``dual`` through its open components, improving ``labels`` in place.

    ``dual.spread()`` must have returned ``bound``, and ``slacks`` are those of all factors at
    ``labels``. If ``is_abandoned``, a component is too large, and only ``lower_bound`` is of use.
    """

    def __init__(
        self,
        dual: Dual,
        bound: float,
        labels: Array,
        slacks: Array,
        tolerance: float,
        create_search: SearchFactory,
    ) -> None:
        self._dual, self._create_search = dual, create_search
        self.labels, self.lower_bound, self._base_bound = labels, bound, bound
        self.is_abandoned = False
        self._components: dict[int, _Component] = {}
        self._component_ids = np.full(len(labels), _CLOSED, np.int64)
        self._queue, self._next_id = np.empty(len(labels), np.int64), 0
        ascending = np.flatnonzero(slacks > 0)
        ascending = ascending[np.argsort(slacks[ascending])]
        ignored_count = np.searchsorted(np.cumsum(slacks[ascending]), _IGNORED_FRACTION * tolerance)
        nodes = dual.factors.scopes[list_scope_positions(dual, ascending[ignored_count:])]
        self._open_nodes(nodes, _MAX_INITIAL_SIZE)
        self._tolerance = _COMPONENT_FRACTION * tolerance / max(len(self._components), 1)

    @property
    def is_finished(self) -> bool:
        return all(component.is_finished for component in self._components.values())

    def _open_nodes(self, nodes: Array, max_fraction: float) -> None:
        """Open ``nodes``, and replace the components that they touch by merged ones."""
        ids, nodes = self._component_ids, np.unique(nodes)
        nodes = nodes[ids[nodes] == _CLOSED]
        ids[nodes] = _UNASSIGNED
        while len(nodes):
            old_ids, seed = np.empty_like(self._queue), int(nodes[0])
            count = _collect_component(
                self._dual.arrays, seed, self._next_id, ids, self._queue, old_ids
            )
            if count > max_fraction * len(ids):
                self.is_abandoned = True
                return
            members = self._queue[:count][np.argsort(self._dual.ranks[self._queue[:count]])]
            component = _Component(self._dual, members)
            # With private copies the node count need not fall, so this limits the recursion.
            if len(component.inner_factors) > _MAX_SIZE * len(self._dual.factors.terms):
                self.is_abandoned = True
                return
            merged = [self._components.pop(old) for old in np.unique(old_ids[:count]) if old >= 0]
            component.lower_bound = math.fsum(part.lower_bound for part in merged)
            self._components[self._next_id] = component
            self._dual.budget.charge(100_000 + 200 * count)
            self._next_id += 1
            nodes = nodes[ids[nodes] == _UNASSIGNED]

    def advance(self, cutoff: float) -> bool:
        """Take a step in the most promising components. Return whether ``labels`` improved."""
        priorities = {
            key: component.priority
            for key, component in self._components.items()
            if not component.is_finished
        }
        threshold, is_improved = max(priorities.values(), default=0) / 2, False
        for key, priority in priorities.items():
            if key in self._components and priority >= threshold:
                is_improved |= self._advance_component(self._components[key], cutoff)
                if self.is_abandoned or self.lower_bound >= cutoff:
                    break
        bounds = [component.lower_bound for component in self._components.values()]
        self.lower_bound = math.fsum([self._base_bound, *bounds])
        return is_improved

    def _advance_component(self, component: _Component, cutoff: float) -> bool:
        spent = self._dual.budget.spent
        if component.search is None:
            dual, labels = component.build_dual(), self.labels[component.parent_nodes]
            tolerance = self._tolerance
            component.search = self._create_search(dual, labels, lambda labels: tolerance)
        search = component.search
        search.advance(cutoff - self.lower_bound + component.lower_bound)
        component.work += self._dual.budget.spent - spent + 1
        if search.lower_bound > component.lower_bound:
            self.lower_bound += search.lower_bound - component.lower_bound
            component.lower_bound = search.lower_bound
        is_improved = search.energy < component.checked_energy and self._paste(component, search)
        own_gap = max(search.energy - component.lower_bound - self._tolerance, 0)
        if component.boundary_loss > own_gap + self._tolerance / 2 and self.lower_bound < cutoff:
            self._grow(component, search)
        return is_improved

    def _paste(self, component: _Component, search: Search) -> bool:
        """Adopt the component's solution if that lowers the energy, and set ``boundary_loss``."""
        labels, nodes, dual = self.labels, component.nodes, self._dual
        previous_labels = labels[nodes]
        previous = dual.compute_slacks(labels, component.factor_indices).sum()
        labels[nodes] = search.labels[: len(nodes)]
        pasted = dual.compute_slacks(labels, component.factor_indices).sum()
        if not pasted < previous:
            labels[nodes] = previous_labels
        component.checked_energy = search.energy
        component.boundary_loss = min(pasted, previous) - search.energy
        return bool(pasted < previous)

    def _grow(self, component: _Component, search: Search) -> None:
        """Open the nodes outside ``component`` that its solution conflicts with."""
        dual, labels = self._dual, self.labels.copy()
        labels[component.nodes] = search.labels[: len(component.nodes)]
        nodes = np.unique(component.find_violated_nodes(labels, search.labels))
        nodes = nodes[self._component_ids[nodes] == _CLOSED]
        component.boundary_loss, frontier = 0, nodes
        # Each growth restarts the search, so layers are opened until the component has doubled.
        while len(frontier) and len(nodes) < len(component.nodes):
            factor_indices = dual.arrays.position_factors[list_positions(dual, frontier)]
            neighbors = dual.factors.scopes[list_scope_positions(dual, factor_indices)]
            frontier = np.setdiff1d(neighbors[self._component_ids[neighbors] == _CLOSED], nodes)
            if len(frontier) > _MAX_FANOUT * len(nodes):
                break
            nodes = np.append(nodes, frontier)
        self._open_nodes(nodes, _MAX_SIZE)


@kernel
def _collect_component(
    dual: DualArrays, seed: int, new_id: int, ids: Array, queue: Array, old_ids: Array
) -> int:
    """Give ``new_id`` to the open nodes connected to ``seed``. List them and their old ids."""
    factors, visited, count = dual.factors, 0, 1
    queue[0], old_ids[0], ids[seed] = seed, ids[seed], new_id
    while visited < count:
        node = queue[visited]
        visited += 1
        for index in range(dual.node_starts[node], dual.node_starts[node + 1]):
            factor = dual.position_factors[dual.node_positions[index]]
            for position in range(factors.scope_starts[factor], factors.scope_starts[factor + 1]):
                other = factors.scopes[position]
                if ids[other] != _CLOSED and ids[other] != new_id:
                    queue[count], old_ids[count], ids[other] = other, ids[other], new_id
                    count += 1
    return count
