"""Iterative refinement of the bound, for small models in which huge costs cancel.

If a cost of -1e30 is outweighed by a cost of 2e30 elsewhere, the excess of the optimum is huge, and
no 64-bit format resolves the small costs. Refinement applies the messages to the costs in exact
integer arithmetic. That leaves a residual model with the same energies and a small excess, on which
the next round of message passing is about 1e15 times more precise.
"""

import math
import time
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.sparse.model.cost_statistics import EPSILON
from fieldwise.sparse.model.costs import copy_costs
from fieldwise.sparse.model.factor_graph import FactorGraph
from fieldwise.sparse.model.factors import Factors, compute_energy, tabulate_factors
from fieldwise.sparse.model.optimality import evaluate_labels
from fieldwise.sparse.model.tables import index_scope_labels
from fieldwise.sparse.search.arc_consistency import forbid_unsupported
from fieldwise.sparse.search.binary_cut import is_binary_submodular, solve_binary_cut
from fieldwise.sparse.trw.engine import Messages
from fieldwise.sparse.trw.plan import FactorPlan

_MAX_ENTRIES = 2**16
"""The largest number of unary and table entries that is refined."""
_MAX_ROUNDS = 8
_ITERATIONS_PER_ROUND = 50
_FRACTION_BITS = 1130
"""Every float64, and every message, is a multiple of 2 ** -_FRACTION_BITS."""
_INFINITE_COST = 2.0**900


class RefinedResult(NamedTuple):
    """A flat int32 labeling, a lower bound on the minimum, and whether the two meet."""

    labels: Array
    lower_bound: float
    is_optimal: bool


def is_small_enough(factors: Factors) -> bool:
    """Return whether ``refine_result`` is fast on ``factors``."""
    unary_count = factors.unary.starts[-1]
    return bool(
        unary_count + len(factors.terms) <= _MAX_ENTRIES
        and unary_count + factors.sizes.sum(dtype=float) <= _MAX_ENTRIES
    )


def _to_exact(values: Array) -> Array:
    """Convert finite floats to an object array of integers, in units of 2 ** -_FRACTION_BITS."""
    mantissas, exponents = np.frexp(values.astype(np.float64))
    integers = np.ldexp(mantissas, 53).astype(np.int64).astype(object)
    return integers << (exponents + (_FRACTION_BITS - 53)).astype(object)


class _ResidualModel:
    """A model in exact arithmetic, as ``offset`` plus terms whose minima are 0."""

    def __init__(self, factors: Factors) -> None:
        self._factors = factors = tabulate_factors(factors)
        self._unary, self._tables = (
            _to_exact(np.minimum(costs.values[: costs.starts[-1]], np.float64(_INFINITE_COST)))
            for costs in (factors.unary, factors.tables)
        )
        self.offset = int(_to_exact(np.array([factors.constant]))[0])
        self._label_indices = index_scope_labels(factors)
        # The entries at forbidden labels are forbidden too, so that they are not minima.
        is_forbidden = factors.unary.values[self._label_indices] == np.inf
        self._subtract_from_tables(_to_exact(-_INFINITE_COST * is_forbidden))

    def apply_messages(self, messages: Messages) -> None:
        """Add the factor engine's ``messages`` to the nodes, and subtract them from the tables."""
        shift = _FRACTION_BITS - round(math.log2(messages.scale))
        costs = messages.to_array().astype(object) << shift
        np.add.at(self._unary, self._label_indices, costs)
        self._subtract_from_tables(costs)

    def _subtract_from_tables(self, costs: Array) -> None:
        """Subtract a vector at each scope position, then move all minima into ``offset``."""
        factors, n_labels, start = self._factors, self._factors.n_labels, 0
        scopes = np.split(factors.scopes, factors.scope_starts[1:-1])
        for scope, table in zip(
            scopes, np.split(self._tables, factors.tables.starts[1:-1]), strict=True
        ):
            for axis, count in enumerate(shape := n_labels[scope].tolist()):
                view = table.reshape(math.prod(shape[:axis]), count, -1)
                view -= costs[start : (start := start + count), None]
        for values, starts in (
            (self._unary, factors.unary.starts),
            (self._tables, factors.tables.starts),
        ):
            minima = np.minimum.reduceat(values, starts[:-1])
            values -= minima.repeat(np.diff(starts))
            self.offset += minima.sum()

    def to_model(self) -> FactorGraph:
        """Return the terms without ``offset``, with each cost rounded to float64."""
        rounded = []
        for values, costs in (
            (self._unary, self._factors.unary),
            (self._tables, self._factors.tables),
        ):
            floats = (values / (1 << _FRACTION_BITS)).astype(np.float64)
            floats[floats > _INFINITE_COST / 2] = np.inf
            rounded.append(copy_costs(floats, costs.starts, str))
        return FactorGraph.from_factors(
            self._factors._replace(unary=rounded[0], tables=rounded[1], constant=0.0)
        )


def refine_result(factors: Factors, labels: Array, deadline: float) -> RefinedResult:
    """Improve ``labels``, which has finite energy, and bound the minimum of ``factors``.

    Rounds continue until the labels are proved optimal, their excess stops shrinking, or
    ``time.perf_counter()`` passes ``deadline``.
    """
    pruned = forbid_unsupported(factors)
    assert pruned is not None, "labels has finite energy"
    residual, previous_excess = _ResidualModel(pruned), math.inf
    for round_index in range(_MAX_ROUNDS + 1):
        model, excess_bound = residual.to_model(), 0.0
        if model.is_pairwise and is_binary_submodular(model.graph):
            cut = solve_binary_cut(model.graph, deadline=deadline)
            labels = min(labels, cut.labels, key=model.energy)
            excess_bound = max(cut.lower_bound * (1 - EPSILON), 0.0)
        excess = compute_energy(model.factors, labels)
        gap = excess * (1 + EPSILON) - excess_bound
        is_optimal = gap <= evaluate_labels(factors, labels).tolerance
        has_stalled = round_index == _MAX_ROUNDS or excess > previous_excess / 2
        if is_optimal or has_stalled or time.perf_counter() >= deadline:
            break
        plan, previous_excess = FactorPlan(model, None, momentum=False), excess
        engine = plan.create_engine(plan.choose_quantization(excess))
        for _ in range(_ITERATIONS_PER_ROUND):
            engine.iterate(0)
        labels = min(labels, engine.decode_labels(run_icm=True), key=model.energy)
        residual.apply_messages(engine.get_messages())
    bound = (residual.offset + int(_to_exact(np.array([excess_bound]))[0])) / (1 << _FRACTION_BITS)
    return RefinedResult(labels, math.nextafter(bound, -math.inf), is_optimal)
