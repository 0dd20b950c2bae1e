"""A dual solution of the LP relaxation, which a tree search improves, prunes, copies and splits."""

import copy
import functools
import math
from typing import Self

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.memory import require_memory
from fieldwise.sparse.exact import dual_kernels as kernels
from fieldwise.sparse.exact.budget import WorkBudget
from fieldwise.sparse.exact.dual_kernels import HAS_EARLIER, HAS_LATER, LANES, DualArrays
from fieldwise.sparse.exact.elimination import EPSILON
from fieldwise.sparse.exact.restriction import Restriction, wrap_costs
from fieldwise.sparse.model.costs import TAIL_PADDING, Costs, compute_row_starts, concatenate_ranges
from fieldwise.sparse.model.factors import Factors
from fieldwise.sparse.model.topology import Adjacency, build_incidence

_MAX_MOMENTUM = 0.85
_CALL_WORK = 10_000


class Dual:
    """The messages and the unpruned labels of ``factors``, which has float64 costs and constant 0.

    All messages start at 0. After changing them, call ``start``. Bounds hold for the labelings
    that use no pruned label.
    """

    def __init__(self, factors: Factors, budget: WorkBudget) -> None:
        self.factors, self.budget, self.n_labels = factors, budget, factors.n_labels
        widths = (self.n_labels + LANES - 1) & -LANES
        unary_starts = compute_row_starts(widths)
        message_starts = compute_row_starts(widths[factors.scopes])
        hint = "Use trws, whose messages are smaller."
        require_memory(8.0 * (message_starts[-1] + 5 * unary_starts[-1]), "Branch and bound", hint)
        self.incidence: Adjacency = build_incidence(factors)
        self._label_indices = concatenate_ranges(unary_starts[:-1], self.n_labels)
        unary = np.full(unary_starts[-1], math.inf)
        unary[self._label_indices] = factors.unary.values[: factors.unary.starts[-1]]
        terms, table_starts = factors.terms, factors.tables.starts
        table_sizes = table_starts[terms + 1] - table_starts[terms]
        self.arrays = DualArrays(
            factors,
            order=np.arange(factors.n_nodes, dtype=np.int32),
            node_positions=self.incidence.arcs[: len(factors.scopes)].astype(np.int64) >> 1,
            node_starts=self.incidence.starts[: 2 * factors.n_nodes + 1 : 2].copy(),
            position_factors=np.arange(len(factors.terms)).repeat(factors.orders),
            position_flags=np.empty(len(factors.scopes), np.int8),
            unary=unary,
            unary_starts=unary_starts,
            messages=np.zeros(message_starts[-1]),
            message_starts=message_starts,
            windows=np.empty((factors.n_nodes, 3), np.int64),
            beliefs=np.empty_like(unary),
            reduced=np.empty(widths.max()),
            row_costs=np.empty(table_sizes.max(initial=0)),
        )
        self.sweep_work = 2 * int(message_starts[-1])
        """The work of the latest sweep."""
        self.rounding_error = 0.0
        budget.charge(self.sweep_work + 10 * _CALL_WORK)

    def start(self, order: Array | None = None) -> Self:
        """Fix the node order, by default the natural one, and apply the infinite unary costs."""
        arrays, factors = self.arrays, self.factors
        if order is not None:
            arrays.order[:] = order
        ranks, starts = self.ranks[factors.scopes], factors.scope_starts[:-1]
        has_earlier = ranks > np.minimum.reduceat(ranks, starts)[arrays.position_factors]
        has_later = ranks < np.maximum.reduceat(ranks, starts)[arrays.position_factors]
        arrays.position_flags[:] = HAS_EARLIER * has_earlier + HAS_LATER * has_later
        kernels.mask_messages(arrays, 0, factors.n_nodes)
        return self

    @functools.cached_property
    def ranks(self) -> Array:
        """The index of each node in the order."""
        return np.argsort(self.arrays.order, kind="stable")

    @property
    def allowed_counts(self) -> Array:
        return self.arrays.windows[:, 2]

    def get_beliefs(self, node: int) -> Array:
        """Return the node's min-marginals above their minimum, with inf for pruned labels."""
        start = self.arrays.unary_starts[node]
        row = slice(start, start + self.n_labels[node])
        return np.where(self.arrays.unary[row] < math.inf, self.arrays.beliefs[row], math.inf)

    def count_table_entries(self) -> float:
        """Return the total size of the factors' tables over the unpruned labels."""
        counts = self.allowed_counts[self.factors.scopes]
        return float(np.multiply.reduceat(counts, self.factors.scope_starts[:-1]).sum(dtype=float))

    def _sweep(self, backward: bool, mode: int, threshold: float = math.inf) -> float:
        self.budget.charge(self.sweep_work + _CALL_WORK)
        bound, magnitude, self.sweep_work = kernels.sweep(self.arrays, backward, mode, threshold)
        self.rounding_error = 4 * EPSILON * magnitude
        return bound - self.rounding_error

    def ascend(self, iteration_count: int, cutoff: float) -> float:
        """Raise the lower bound and return it, pruning labels that have no energy below ``cutoff``.

        After a result of ``cutoff`` or more, the messages must not be used.
        """
        messages, best, latest, streak = self.arrays.messages, -math.inf, -math.inf, 0
        previous = messages.copy() if iteration_count > 2 else None
        for iteration in range(iteration_count):
            if previous is not None and 0 < iteration < iteration_count - 1:
                kernels.extrapolate(messages, previous, min(streak / (streak + 1), _MAX_MOMENTUM))
            if (bound := self._sweep(False, kernels.ASCEND)) < cutoff:
                threshold = cutoff - bound + self.rounding_error
                bound = self._sweep(True, kernels.ASCEND, threshold)
            streak = streak + 1 if bound > latest else 0
            best, latest = max(best, bound), bound
            if best >= cutoff:
                break
        return best

    def spread(self) -> float:
        """Move all unary costs into the factors, each of minimum 0, and return the lower bound.

        The energy of a labeling is then that bound plus the sum of ``compute_slacks``.
        """
        return self._sweep(False, kernels.SPREAD)

    def compute_slacks(self, labels: Array, factor_indices: Array) -> Array:
        """Return the reparameterized cost at ``labels`` of each listed factor."""
        slacks = np.empty(len(factor_indices))
        kernels.compute_slacks(self.arrays, labels, factor_indices, slacks)
        return slacks

    def copy(self) -> Self:
        clone, arrays = copy.copy(self), self.arrays
        clone.arrays = arrays._replace(
            unary=arrays.unary.copy(),
            messages=arrays.messages.copy(),
            windows=arrays.windows.copy(),
            beliefs=arrays.beliefs.copy(),
        )
        return clone

    def prune(self, node: int, labels: slice) -> None:
        """Forbid a range of the labels of ``node``."""
        start = self.arrays.unary_starts[node]
        self.arrays.unary[start : start + self.n_labels[node]][labels] = math.inf
        kernels.mask_messages(self.arrays, node, node + 1)

    def decode_labels(self) -> Array:
        """Round the messages of ``ascend`` to a labeling, one node after another."""
        clone = self.copy()
        clone._sweep(False, kernels.DECODE)
        return clone.arrays.windows[:, 0].astype(np.int32)

    def restrict(self) -> Restriction:
        """Return the restriction of ``factors`` to the unpruned labels."""
        self.budget.charge(15 * _CALL_WORK + 10 * len(self._label_indices))
        return Restriction(self.factors, self.arrays.unary[self._label_indices] < math.inf)

    def compact(self, restriction: Restriction) -> Dual:
        """Return this solution on the model of ``restriction``, which ``restrict`` returned."""
        self.budget.charge(5 * restriction.entry_count + 10 * _CALL_WORK)
        result = Dual(restriction.factors, self.budget)
        sources = self.get_messages(restriction.positions)
        # A message is finite exactly at the labels that are not pruned.
        result.set_messages(sources[sources < math.inf])
        return result.start(np.argsort(self.ranks[restriction.nodes]))

    def get_messages(self, positions: Array) -> Array:
        """Return the messages at ``positions``, concatenated without padding."""
        counts = self.n_labels[self.factors.scopes[positions]]
        return self.arrays.messages[
            concatenate_ranges(self.arrays.message_starts[positions], counts)
        ]

    def set_messages(self, values: Array) -> None:
        """Overwrite all messages, which ``values`` lists without padding."""
        counts = self.n_labels[self.factors.scopes]
        self.arrays.messages[concatenate_ranges(self.arrays.message_starts[:-1], counts)] = values


def remove_offsets(factors: Factors) -> Factors:
    """Subtract each row's minimum and drop the constant, giving the form that ``Dual`` takes."""
    unary, tables = (
        wrap_costs(_subtract_minima(costs), costs.starts)
        for costs in (factors.unary, factors.tables)
    )
    factors = factors._replace(unary=unary, tables=tables, constant=0.0)
    is_ignored = factors.weights == 0
    if not (tables.has_infinite_cost and is_ignored.any()):
        return factors
    # The kernels would multiply inf by 0, so factors of weight 0 get rows of zeros.
    size = tables.starts[-1]
    values = np.concatenate([tables.values[:size], np.zeros(size + TAIL_PADDING)])
    return factors._replace(
        tables=wrap_costs(values, np.append(tables.starts, size + tables.starts[1:])),
        terms=np.where(is_ignored, factors.terms + np.int32(len(factors.kinds)), factors.terms),
        kinds=np.tile(factors.kinds, 2),
    )


def _subtract_minima(costs: Costs) -> Array:
    values, size = np.zeros(costs.starts[-1] + TAIL_PADDING), costs.starts[-1]
    minima = np.where(costs.minima < math.inf, costs.minima, 0)
    np.subtract(costs.values[:size], minima.repeat(np.diff(costs.starts)), out=values[:size])
    return values
