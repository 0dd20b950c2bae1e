"""The best labeling and the best lower bound that several solvers have found for one model."""

import functools
import math
import time

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.results import History, MapResult, Status
from fieldwise.sparse.exact.elimination import EPSILON
from fieldwise.sparse.exact.restriction import Restriction
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.cost_statistics import CostStatistics, compute_cost_statistics
from fieldwise.sparse.model.optimality import (
    INFEASIBLE,
    INTEGRAL_TOLERANCE,
    Evaluation,
    evaluate_labels,
)


class Incumbent:
    """Collects labelings and bounds, and decides when they amount to a proof."""

    def __init__(self, model: SparseModel) -> None:
        self._model, self._start_time = model, time.perf_counter()
        self.labels: Array = np.zeros(math.prod(model.shape), np.int32)
        self.evaluation, self.lower_bound, self._is_optimal = INFEASIBLE, -math.inf, False
        self._history: list[tuple[float, float, float]] = []

    @functools.cached_property
    def statistics(self) -> CostStatistics:
        return compute_cost_statistics(self._model.factors)

    def compute_tolerance(self, labels: Array) -> float:
        """Return the largest gap that proves flat ``labels`` optimal."""
        if self.statistics.is_integral:
            return INTEGRAL_TOLERANCE
        return evaluate_labels(self._model.factors, labels).tolerance

    @property
    def is_proved(self) -> bool:
        return self._is_optimal or self.lower_bound == math.inf

    def offer(self, labels: Array, gap: float = math.inf, *, is_optimal: bool = False) -> None:
        """Keep flat ``labels`` if they are better. The minimum is at most ``gap`` below them.

        A gap, unlike a bound, is not rounded by a large offset in the energy.
        """
        evaluation, is_integral = (
            evaluate_labels(self._model.factors, labels),
            self.statistics.is_integral,
        )
        if evaluation.energy == math.inf:
            return
        is_optimal |= gap <= (INTEGRAL_TOLERANCE if is_integral else evaluation.tolerance)
        if not self._is_optimal and (is_optimal or evaluation < self.evaluation):
            self.labels, self.evaluation, self._is_optimal = labels.copy(), evaluation, is_optimal
        if is_optimal and is_integral:
            self.raise_bound(evaluation.energy)
        else:
            energy = self._round_energy(labels, evaluation) if gap < math.inf else 0
            self.raise_bound(energy - gap - 2 * EPSILON * (abs(energy) + gap))

    def _round_energy(self, labels: Array, evaluation: Evaluation) -> float:
        """Return the energy to within one rounding, even if large terms cancel."""
        factors, magnitude = (
            self._model.factors,
            self.statistics.minima_magnitude + evaluation.excess,
        )
        if EPSILON * magnitude * (factors.n_nodes + len(factors.terms)) <= abs(evaluation.energy):
            return evaluation.energy
        allowed = np.zeros(factors.unary.starts[-1], np.bool_)
        allowed[factors.unary.starts[:-1] + labels] = True
        return Restriction(factors, allowed).offset

    def offer_result(self, result: MapResult) -> None:
        """Keep the labels, the bound and any proof of another solver's result."""
        self.offer(result.labels.reshape(-1), is_optimal=result.status == Status.OPTIMAL)
        self.raise_bound(result.lower_bound)

    def raise_bound(self, lower_bound: float) -> None:
        """Record a true lower bound on the minimum."""
        energy = self.evaluation.energy
        if self.statistics.is_integral and math.isfinite(lower_bound):
            lower_bound = float(math.ceil(lower_bound))
            self._is_optimal |= lower_bound >= energy
        self.lower_bound = min(max(self.lower_bound, lower_bound), energy)
        if not self._history or self._history[-1][:2] != (energy, self.lower_bound):
            self._history.append((energy, self.lower_bound, time.perf_counter() - self._start_time))

    def build_result(self, status: Status, method: str) -> MapResult:
        """Return the result, which has ``status`` unless something is proved."""
        if self.is_proved:
            status = Status.OPTIMAL if self._is_optimal else Status.INFEASIBLE
        history = History(*np.array(self._history).reshape(-1, 3).T)
        labels, energy = self.labels.reshape(self._model.shape), self.evaluation.energy
        return MapResult(
            labels, energy, self.lower_bound, len(history), status, history, None, method
        )
