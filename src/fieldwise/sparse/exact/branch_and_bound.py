"""Best-first branch and bound on warm-started dual solutions.

A subproblem is closed by its bound, by elimination once pruning has made that cheap, or through
its open components, each of which gets a search of its own. Only otherwise is it split.
"""

import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.sparse.exact.bucket_tree import find_bucket_tree
from fieldwise.sparse.exact.dual import Dual
from fieldwise.sparse.exact.elimination import EPSILON, MAX_ENTRIES, Elimination
from fieldwise.sparse.exact.reduction import Reduction
from fieldwise.sparse.exact.restriction import Restriction
from fieldwise.sparse.search.fusion import Fusion
from fieldwise.sparse.search.local_search import run_icm

_ITERATIONS_PER_STEP = 10
_LARGE_SWEEP_WORK = 3 * 10**6
"""Above this size, messages are not copied, nor is the whole model tried by elimination."""
_MIN_PROGRESS = 0.05
"""Message passing continues while a step closes this fraction of the subproblem's gap."""
_CHEAP_ENTRIES = 10**5
_MAX_QUEUE_BYTES = 2**29
"""Above this size the search goes depth first, which stops the queue from growing."""
_MAX_REDUCTIONS = 2
_MIN_REDUCED_NODE_COUNT = 100
"""With fewer undecided nodes, branching is faster than a reduction."""
_MAX_BRANCHED_NODE_COUNT = 10_000
"""A subproblem with more undecided nodes keeps its gap, since branching would barely narrow it."""
_ENTRIES_PER_WORK = 1.0
"""The size of an elimination that is worth running, for each unit of work spent on search."""


@dataclass
class _Subproblem:
    dual: Dual
    lower_bound: float
    restrictions: tuple[Restriction, ...] = ()
    """Maps the labels of ``dual`` to those of the search's model, from last to first."""
    offset: float = 0.0
    """A lower bound on the search's energy minus that of ``dual``."""
    decision: tuple[int, slice] | None = None
    """A node and the labels to prune from it. Until that is done, ``dual`` is the parent's."""
    reduction: Reduction | None = None
    reduction_count: int = 0
    labels: Array | None = None
    """The best labeling of ``dual`` so far."""
    work: float = 0.0


class BranchAndBound:
    """An anytime search for the minimum of ``dual.factors``, starting from ``labels``.

    Between calls of ``advance``, and after one raises, ``lower_bound <= minimum <= energy``. The
    search ignores labelings that are within ``compute_tolerance(labels)`` of ``energy``.
    ``is_converged`` says that the messages and labels come from ``trws``, so that the search begins
    with a reduction.
    """

    def __init__(
        self,
        dual: Dual,
        labels: Array,
        compute_tolerance: Callable[[Array], float],
        *,
        is_converged: bool = False,
    ) -> None:
        self._is_converged = is_converged
        self._factors, self._budget = dual.factors, dual.budget
        self._compute_tolerance, self._tolerance = compute_tolerance, compute_tolerance(labels)
        self.labels, self.energy = labels.copy(), dual.factors.energy(labels)
        self.lower_bound, self.has_branched = -math.inf, False
        self._fuse, self._counter = Fusion(len(labels)), itertools.count()
        self._root = _Subproblem(dual, -math.inf, labels=labels.copy())
        self._queue = [(-math.inf, 0, self._root)]
        self._closed_bound = self._cutoff = math.inf
        self._work, self._next_elimination = 0.0, 4.0 * _CHEAP_ENTRIES

    @property
    def is_finished(self) -> bool:
        return not self._queue

    def advance(self, cutoff: float = math.inf) -> None:
        """Take one step. Labelings with an energy of ``cutoff`` or more are of no interest."""
        spent = self._budget.spent
        self._cutoff = min(self._cutoff, cutoff, self.energy - self._tolerance)
        if self._work >= self._next_elimination:
            self._next_elimination = 3 * self._work
            limit = min(_ENTRIES_PER_WORK * self._work, MAX_ENTRIES)
            if limit == MAX_ENTRIES:
                self._next_elimination = math.inf
            if self._eliminate_root(limit):
                self._queue.clear()
        else:
            subproblem = self._pop()
            for child in self._expand(subproblem):
                heapq.heappush(self._queue, (child.lower_bound, -next(self._counter), child))
            subproblem.work += self._budget.spent - spent
            self._work += self._budget.spent - spent
        open_bound = self._queue[0][0] if self._queue else math.inf
        if open_bound >= self._cutoff:
            self._queue.clear()
        self.lower_bound = max(self.lower_bound, min(open_bound, self._closed_bound, self._cutoff))

    def _pop(self) -> _Subproblem:
        queue = self._queue
        if len(queue) * queue[0][2].dual.arrays.messages.nbytes < _MAX_QUEUE_BYTES:
            return heapq.heappop(queue)[2]
        newest = queue.pop(min(range(len(queue)), key=lambda index: queue[index][1]))
        heapq.heapify(queue)
        return newest[2]

    def offer(self, labels: Array, restrictions: tuple[Restriction, ...] = ()) -> None:
        """Fuse ``labels``, mapped back through ``restrictions``, into the best labeling."""
        for restriction in reversed(restrictions):
            labels = restriction.expand_labels(labels)
        fused = self.labels.copy()
        self._budget.spent += 30_000 + 10 * len(self._factors.scopes)
        saving = self._fuse(self._factors, fused, labels)
        if saving > 0 and (energy := self._factors.energy(fused)) <= self.energy:
            self.labels, self.energy = fused, energy
            self._tolerance = self._compute_tolerance(fused)
            self._cutoff = min(self._cutoff, self.energy - self._tolerance)

    def _expand(self, subproblem: _Subproblem) -> list[_Subproblem]:
        """Work on ``subproblem``, and return what is left of it."""
        if subproblem.lower_bound >= self._cutoff:
            return []
        if subproblem.reduction is not None:
            return self._advance_reduction(subproblem, subproblem.reduction)
        if subproblem.decision is not None:
            subproblem.dual = subproblem.dual.copy()
            subproblem.dual.prune(*subproblem.decision)
            subproblem.decision = None
        dual, previous_bound = subproblem.dual, subproblem.lower_bound
        is_converged, self._is_converged = self._is_converged, False
        if self._ascend(subproblem, 1 if is_converged else _ITERATIONS_PER_STEP):
            return []
        if not is_converged:
            labels = dual.decode_labels()
            run_icm(dual.factors, dual.incidence, labels)
            self._budget.spent += 2 * dual.sweep_work
            self.offer(labels, subproblem.restrictions)
            if subproblem.labels is None:
                subproblem.labels = labels
            else:
                self._fuse(dual.factors, subproblem.labels, labels)
            if subproblem.lower_bound >= self._cutoff or self._simplify(subproblem):
                return []
            gap = self._cutoff - subproblem.lower_bound
            progress = subproblem.lower_bound - previous_bound
            if progress > _MIN_PROGRESS * gap or subproblem.dual is not dual:
                return [subproblem]
        return self._reduce_or_branch(subproblem)

    def _raise_bound(self, subproblem: _Subproblem, bound: float) -> bool:
        """Record a bound on ``subproblem.dual``, and return whether it reaches the cutoff."""
        is_closed = bound >= self._cutoff - subproblem.offset
        bound = self._cutoff if is_closed else bound + subproblem.offset
        subproblem.lower_bound = max(subproblem.lower_bound, bound)
        return is_closed

    def _ascend(self, subproblem: _Subproblem, iteration_count: int) -> bool:
        bound = subproblem.dual.ascend(iteration_count, self._cutoff - subproblem.offset)
        return self._raise_bound(subproblem, bound)

    def _simplify(self, subproblem: _Subproblem) -> bool:
        """Solve ``subproblem`` and return True if that is cheap; else drop its pruned labels."""
        dual = subproblem.dual
        entry_count, limit = (
            dual.count_table_entries(),
            _CHEAP_ENTRIES + _ENTRIES_PER_WORK * subproblem.work / 2,
        )
        if entry_count > max(limit, 2 * dual.sweep_work):
            return False
        restriction = dual.restrict()
        if self._eliminate(subproblem, restriction, limit, effort=0):
            return True
        is_smaller = restriction.n_labels.sum() < 0.8 * dual.n_labels.sum()
        if is_smaller and restriction.entry_count <= 2 * dual.sweep_work:
            if restriction.offset == math.inf:
                return True
            assert subproblem.labels is not None
            subproblem.dual = dual.compact(restriction)
            subproblem.labels = restriction.restrict_labels(subproblem.labels)
            subproblem.restrictions += (restriction,)
            subproblem.offset += restriction.offset - 2 * EPSILON * abs(restriction.offset)
        return False

    def _eliminate(
        self, subproblem: _Subproblem, restriction: Restriction, limit: float, effort: float
    ) -> bool:
        """Solve ``subproblem`` if that takes at most ``limit`` entries; return whether it did."""
        if (tree := find_bucket_tree(restriction, limit, self._budget, effort)) is None:
            return False
        self._budget.charge(5 * restriction.entry_count + 100_000)
        elimination = Elimination(restriction.factors, tree, self._budget)
        if restriction.offset < math.inf and (minimum := elimination.send_messages(0)) < math.inf:
            self.offer(elimination.decode_labels(), (*subproblem.restrictions, restriction))
            error = elimination.estimate_rounding_error() + 2 * EPSILON * abs(restriction.offset)
            bound = subproblem.offset + restriction.offset + minimum - error
            self._closed_bound = min(self._closed_bound, bound)
        return True

    def _eliminate_root(self, limit: float) -> bool:
        """Solve the whole model if that takes at most ``limit`` entries; return whether it did."""
        root = self._root
        if root.dual.sweep_work > _LARGE_SWEEP_WORK:
            return False
        # The copy is pruned by the current cutoff. The original may belong to a reduction.
        pruned = _Subproblem(root.dual.copy(), root.lower_bound, root.restrictions, root.offset)
        if self._ascend(pruned, 2):
            return True
        is_small = pruned.dual.count_table_entries() <= limit
        effort = 0.3 if limit > 30 * _CHEAP_ENTRIES else 0
        return is_small and self._eliminate(pruned, pruned.dual.restrict(), limit, effort)

    def _reduce_or_branch(self, subproblem: _Subproblem) -> list[_Subproblem]:
        dual, labels = subproblem.dual, subproblem.labels
        assert labels is not None
        is_large = dual.sweep_work > _LARGE_SWEEP_WORK
        spread = dual if is_large else dual.copy()
        if self._raise_bound(subproblem, bound := spread.spread()):
            return []
        slacks = spread.compute_slacks(labels, np.arange(len(dual.factors.terms)))
        undecided_count = np.count_nonzero(dual.allowed_counts > 1)
        if (
            subproblem.reduction_count < _MAX_REDUCTIONS
            and undecided_count >= _MIN_REDUCED_NODE_COUNT
        ):
            subproblem.reduction_count += 1
            reduction = Reduction(spread, bound, labels, slacks, self._tolerance, BranchAndBound)
            if not reduction.is_abandoned:
                subproblem.reduction = reduction
                return [subproblem]
        if undecided_count > _MAX_BRANCHED_NODE_COUNT:
            self._closed_bound = min(self._closed_bound, subproblem.lower_bound)
            return []
        if (decision := _choose_split(dual, slacks)) is None:
            self._eliminate(subproblem, dual.restrict(), math.inf, effort=0)
            return []
        self.has_branched = True
        node, split = decision
        return [
            _Subproblem(
                dual,
                subproblem.lower_bound,
                subproblem.restrictions,
                subproblem.offset,
                (node, part),
            )
            for part in (slice(split), slice(split, None))
        ]

    def _advance_reduction(
        self, subproblem: _Subproblem, reduction: Reduction
    ) -> list[_Subproblem]:
        if reduction.advance(self._cutoff - subproblem.offset):
            self.offer(reduction.labels, subproblem.restrictions)
        if self._raise_bound(subproblem, reduction.lower_bound):
            return []
        if reduction.is_abandoned:
            subproblem.reduction_count = _MAX_REDUCTIONS
        if reduction.is_abandoned or reduction.is_finished:
            subproblem.reduction = None
        return [subproblem]


def _choose_split(dual: Dual, slacks: Array) -> tuple[int, int] | None:
    """Return a node and a label at which to split its labels, or None if every node has one label.

    The node is the undecided one with the most slack on its factors and their other nodes. The
    split lies midway between its best label and the farthest label that is nearly as good.
    """
    factors, position_factors = dual.factors, dual.arrays.position_factors
    finite = slacks[slacks < math.inf]
    scores = np.clip(slacks, 0, 2 * finite.max(initial=0) + 1e-300)
    own = np.bincount(factors.scopes, scores[position_factors], factors.n_nodes)
    by_factor = np.add.reduceat(own[factors.scopes], factors.scope_starts[:-1])
    scores = np.bincount(factors.scopes, by_factor[position_factors], factors.n_nodes)
    node = int(np.where(dual.allowed_counts > 1, scores, -1).argmax())
    if dual.allowed_counts[node] == 1:
        return None
    beliefs = dual.get_beliefs(node)
    best = int(beliefs.argmin())
    rivals = np.flatnonzero(beliefs <= 2 * np.partition(beliefs, 1)[1])
    rival = int(rivals[np.abs(rivals - best).argmax()])
    return node, (best + rival + 1) // 2
