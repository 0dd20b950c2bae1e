"""One run of TRW-S: the best labeling and bound so far, and the decision of what to do next.

Gaps and progress are measured on the excess, as ``cost_statistics`` defines it, so that offsets in
the costs affect no decision.
"""

import functools
import math
import time
from typing import NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.results import Status
from fieldwise.sparse.model.cost_statistics import estimate_typical_cost
from fieldwise.sparse.model.factors import compute_energy
from fieldwise.sparse.model.optimality import (
    INTEGRAL_TOLERANCE,
    Evaluation,
    evaluate_labels,
)
from fieldwise.sparse.search.backtracking import Repair
from fieldwise.sparse.search.binary_cut import is_binary_submodular, solve_binary_cut
from fieldwise.sparse.search.flow_network import get_grid
from fieldwise.sparse.search.fusion import Fusion
from fieldwise.sparse.search.local_search import generate_annealed_labelings
from fieldwise.sparse.trw import refinement
from fieldwise.sparse.trw.plan import GraphPlan, Plan
from fieldwise.sparse.trw.quantization import Quantization

_STALL_WINDOW = 10
"""The number of iterations without progress that count as a stall."""
_REFINEMENT_WINDOW = 3
"""The number of iterations without progress after which a coarse format is refined."""
_QUANTIZATION_GAP = 0.01
"""The gap that is attributed to quantization, in fixed-point units per node."""
_MIN_BOUND_INCREASE = 0.0001
"""The smallest increase of the bound that counts as progress, in fixed-point units per node."""
_MAX_DECODING_INTERVAL = 8
_MAX_ITERATIONS_BEFORE_CUT = 5
_MAX_FAILED_REPAIRS = 3
_FIRST_REPAIR_ITERATION = 5
_MAX_FACTORS_FOR_FREQUENT_REPAIR = 2**12
"""Above this factor count, the next repair waits until the iteration count has doubled."""
_MIN_ANNEALING_GAP = 0.01
"""A stalled run ends with simulated annealing if its gap exceeds this fraction of the excess."""
_MAX_OFFSET_RATIO = 2**10
"""With term minima this much larger than the excess, ``energy - min_energy`` is too imprecise."""
_MAX_PROVABLE_GAP = 1e-9
"""A larger gap, relative to the excess, proves nothing for real costs."""
_FORMAT_PRECISION = 1e-13
"""The gap, relative to the excess, below which 64-bit messages may be unable to prove anything."""
_MOMENTUM_DENOMINATOR = 16
_MAX_MOMENTUM = 14
_MIN_MOMENTUM_LIMIT = 10


class _Score(NamedTuple):
    """The quality of a labeling. The excess orders energies that an offset rounds to one value."""

    energy: float
    excess: float


class _MomentumSchedule:
    """The momentum, in sixteenths. It grows slowly, as early overshoots reach poor fixed points."""

    def __init__(self) -> None:
        self._limit, self._n_iter = _MAX_MOMENTUM, 0
        self.restart()

    def restart(self) -> None:
        """Run the next iteration without momentum, as a new engine must."""
        self.momentum, self._previous_bound = 0, -math.inf

    def update(self, bound: int) -> None:
        """Follow the schedule k / (k + 2). If ``bound`` decreased, restart with a lower limit."""
        if bound < self._previous_bound:
            self.momentum, self._limit = 0, max(self._limit - 1, _MIN_MOMENTUM_LIMIT)
        else:
            scheduled = _MOMENTUM_DENOMINATOR * self._n_iter // (self._n_iter + 2)
            self.momentum = min(scheduled, self._limit)
        self._previous_bound, self._n_iter = bound, self._n_iter + 1


class TrwsDriver:
    """The state of a run. ``accelerate`` and ``tol`` are the arguments of ``trws``.

    Attributes
    ----------
    labels
        The incumbent, which is the best labeling so far, as a flat array; None before the first.
    energies, lower_bounds
        The best energy and bound after each iteration.
    """

    def __init__(self, plan: Plan, *, accelerate: bool, tol: float, deadline: float) -> None:
        self._plan, self._statistics = plan, plan.statistics
        self._accelerate, self._tol, self._deadline = accelerate, tol, deadline
        self.labels: Array | None = None
        self._incumbent, self._excess_bound = _Score(math.inf, math.inf), 0.0
        self._energy_bound = -math.inf
        """A bound from a method that is more precise than ``_excess_bound`` can represent."""
        self._history: list[tuple[_Score, float]] = []
        self.energies: list[float] = []
        self.lower_bounds: list[float] = []
        self._fuse = Fusion(plan.form.n_nodes)
        self._next_repair, self._remaining_repairs = _FIRST_REPAIR_ITERATION, _MAX_FAILED_REPAIRS
        self._next_decoding, self._last_decoding = 1, -1
        self._schedule, self._has_tried_cut = _MomentumSchedule(), False
        self._start_engine(plan.choose_quantization())

    @property
    def energy(self) -> float:
        """The energy of ``labels``."""
        return self._incumbent.energy

    @property
    def lower_bound(self) -> float:
        """The best lower bound on the minimum energy."""
        bound = self._statistics.to_lower_bound(self._excess_bound - self._plan.merge_error)
        return min(max(bound, self._energy_bound), self.energy)

    @property
    def _gap(self) -> float:
        return self._incumbent.excess - self._excess_bound + 2 * self._plan.merge_error

    def _start_engine(self, quantization: Quantization) -> None:
        self.engine = self._plan.create_engine(quantization)
        self._engine_start = len(self._history)
        self._schedule.restart()

    def update_incumbent(self, labels: Array) -> None:
        """Keep ``labels`` if it is better, or with acceleration each better region of it."""
        if self.labels is None or not self._accelerate:
            if (score := self._compute_score(labels)) < self._incumbent or self.labels is None:
                self.labels, self._incumbent = labels, score
        elif self._statistics.is_integral and self.energy < math.inf:
            energy = self.energy - self._fuse(self._plan.form, self.labels, labels)
            self._incumbent = _Score(energy, energy - self._statistics.min_energy)
        elif self._fuse(self._plan.form, fused := self.labels.copy(), labels):
            # Where huge costs cancel, rounding can make fusion choose the worse region.
            if (score := self._compute_score(fused)) <= self._incumbent:
                self.labels, self._incumbent = fused, score
        else:
            self.labels = fused

    def _compute_score(self, labels: Array) -> _Score:
        statistics, energy = self._statistics, compute_energy(self._plan.model.factors, labels)
        excess = energy - statistics.min_energy
        if not statistics.is_integral and statistics.minima_magnitude > _MAX_OFFSET_RATIO * excess:
            excess = evaluate_labels(self._plan.factors, labels).excess
        return _Score(energy, excess)

    def _evaluate_incumbent(self) -> Evaluation:
        """Return the precise excess of ``labels``, and the gap that would prove it optimal."""
        assert self.labels is not None
        if self._statistics.is_integral:
            return Evaluation(*self._incumbent, INTEGRAL_TOLERANCE)
        return evaluate_labels(self._plan.factors, self.labels)

    def iterate(self, *, is_last: bool) -> Status | None:
        """Run an iteration, and return the reason to stop if there is one."""
        integer_bound = self.engine.iterate(self._schedule.momentum)
        if self._accelerate:
            self._schedule.update(integer_bound)
        bound = self.engine.quantization.to_excess_bound(integer_bound)
        self._excess_bound = max(self._excess_bound, bound)
        self._history.append((self._incumbent, self._excess_bound))
        self.energies.append(math.inf)
        self.lower_bounds.append(-math.inf)
        if is_last or len(self._history) >= self._next_decoding:
            self._decode_labels()
        self._record_state()
        status = self._check_termination(is_last)
        self._record_state()
        return status

    def finish(self, status: Status) -> Status:
        """Decode the final messages and improve the result; return the final status."""
        if status in (Status.OPTIMAL, Status.INFEASIBLE):
            return status
        self._decode_labels()
        assert self.labels is not None
        if self.energy == math.inf:
            self._repair_labels(self.labels)
        if status == Status.STALLED and self._accelerate:
            self._anneal_labels(self.labels)
        status = self._check_proof() or self._refine_result() or status
        if self._history:
            self._record_state()
        return status

    def _record_state(self) -> None:
        """Overwrite the record of the latest iteration with the current state."""
        self._history[-1] = self._incumbent, self._excess_bound
        self.energies[-1], self.lower_bounds[-1] = self.energy, self.lower_bound

    def _decode_labels(self) -> None:
        """Round the messages to a labeling, unless this iteration has done so already."""
        if self._last_decoding == (n_iter := len(self._history)):
            return
        self.update_incumbent(labels := self.engine.decode_labels(run_icm=self._accelerate))
        if self._statistics.has_infinite_cost and self._accelerate and n_iter >= self._next_repair:
            is_large = len(self._plan.form.weights) > _MAX_FACTORS_FOR_FREQUENT_REPAIR
            self._next_repair = 2 * n_iter if is_large else 0
            self._repair_labels(labels)
        interval = (
            min(4 + n_iter // 6, _MAX_DECODING_INTERVAL) if self._accelerate and n_iter else 1
        )
        self._last_decoding, self._next_decoding = n_iter, n_iter + interval

    @functools.cached_property
    def _repair(self) -> Repair:
        return Repair(self._plan.factors)

    def _repair_labels(self, labels: Array) -> None:
        """If ``labels`` has infinite energy, search near it for a labeling of finite energy."""
        if not self._remaining_repairs or time.perf_counter() >= self._deadline:
            return
        if compute_energy(self._plan.factors, labels) < math.inf:
            return
        if (repaired := self._repair(labels)) is not None:
            self.update_incumbent(repaired)
            return
        self._remaining_repairs -= 1
        if self._repair.impossible:
            self._excess_bound = math.inf

    def _anneal_labels(self, labels: Array) -> None:
        has_wide_gap = self._gap > _MIN_ANNEALING_GAP * self._incumbent.excess
        if has_wide_gap and time.perf_counter() < self._deadline:
            for annealed in generate_annealed_labelings(self._plan.factors, labels):
                self.update_incumbent(annealed)

    def _refine_result(self) -> Status | None:
        """Run iterative refinement if rounding prevents a proof; return ``OPTIMAL`` or None."""
        assert self.labels is not None
        error = _FORMAT_PRECISION * self._incumbent.excess + self._plan.merge_error
        if self.engine.quantization.dtype == np.int64:
            error += self.engine.quantization.error
        factors = self._plan.model.factors
        if not (
            self._history
            and time.perf_counter() < self._deadline
            and refinement.is_small_enough(factors)
            and self._evaluate_incumbent().tolerance < error < math.inf
        ):
            return None
        labels, bound, is_optimal = refinement.refine_result(factors, self.labels, self._deadline)
        self.labels, self._incumbent = labels, self._compute_score(labels)
        self._energy_bound = max(self._energy_bound, bound)
        return Status.OPTIMAL if is_optimal else None

    def _check_termination(self, is_last: bool) -> Status | None:
        """Return the reason to stop, if any. This may refine the format or run a minimum cut."""
        if proof := self._check_proof():
            return proof
        tolerance = self._compute_convergence_tolerance()
        if not is_last and self._is_limited_by_format(tolerance) and self._refine_format():
            return None
        is_stalled = (
            self._get_bound_increase(_STALL_WINDOW) <= tolerance
            and self._incumbent == self._history[-_STALL_WINDOW][0]
        )
        is_overdue = self._accelerate and len(self._history) >= _MAX_ITERATIONS_BEFORE_CUT
        should_cut = (
            is_stalled or is_overdue or self._gap <= tolerance
        ) and not self._has_tried_cut
        if should_cut and (proof := self._try_minimum_cut()):
            return proof
        if self._tol and self._gap <= tolerance:
            return Status.CONVERGED
        if self._tol and is_stalled:
            self._decode_labels()
            is_unchanged = self._incumbent == self._history[-1][0]
            return self._check_proof() or (Status.STALLED if is_unchanged else None)
        return None

    def _check_proof(self) -> Status | None:
        """Return ``OPTIMAL`` or ``INFEASIBLE`` if the bound proves it."""
        if self.energy < math.inf:
            is_integral = self._statistics.is_integral
            if not is_integral and self._gap > _MAX_PROVABLE_GAP * self._incumbent.excess:
                return None
            _, excess, tolerance = self._evaluate_incumbent()
            gap = excess - self._excess_bound + 2 * self._plan.merge_error
            return Status.OPTIMAL if gap <= tolerance else None
        # The margin covers the rounding of max_excess.
        if self._excess_bound > 1.01 * self._statistics.max_excess:
            self._excess_bound = math.inf
            return Status.INFEASIBLE
        return None

    def _get_bound_increase(self, n_iter: int) -> float:
        """Return the increase over the last ``n_iter`` iterations; inf if the engine is younger."""
        if len(self._history) - self._engine_start <= n_iter:
            return math.inf
        return self._excess_bound - self._history[-1 - n_iter][1]

    def _compute_convergence_tolerance(self) -> float:
        """Return ``tol`` times the energy, limited so that no offset or outlier inflates it."""
        if not self._tol:
            return 0.0
        if self.energy < math.inf:
            return self._tol * min(abs(self.energy), self._incumbent.excess, self._max_energy_scale)
        return self._tol * min(abs(self.lower_bound), self._excess_bound, self._max_energy_scale)

    @functools.cached_property
    def _max_energy_scale(self) -> float:
        """100 times the energy of a model with as many terms as this one, each of typical cost."""
        form = self._plan.form
        return 100 * (form.n_nodes + len(form.weights)) * estimate_typical_cost(form.unary)

    def _is_limited_by_format(self, tolerance: float) -> bool:
        """Return whether rounding is what keeps the gap above ``tolerance``."""
        quantization = self.engine.quantization
        error, unit = quantization.error, self._plan.form.n_nodes / quantization.scale
        quantization_gap = error + _QUANTIZATION_GAP * unit
        if quantization_gap <= tolerance or (quantization.is_exact and unit < 1):
            return False
        # If the format is already fine, a short pause is more likely caused by an overshoot.
        is_fine = quantization.is_exact and quantization_gap < 1
        increase = self._get_bound_increase(_STALL_WINDOW if is_fine else _REFINEMENT_WINDOW)
        return self._gap <= error or increase <= max(error + _MIN_BOUND_INCREASE * unit, tolerance)

    def _refine_format(self) -> bool:
        """Continue with an engine of a much finer format; return False if there is none."""
        current = self.engine.quantization
        if (refined := self._plan.refine_quantization(current, self._incumbent.excess)) is None:
            return False
        messages = self.engine.get_messages().to_array()
        del self.engine  # Free its buffers before the next engine allocates.
        self._start_engine(refined)
        self.engine.load_messages(messages, current.scale)
        return True

    def _try_minimum_cut(self) -> Status | None:
        """Solve a binary submodular model by a cut; return ``OPTIMAL``, ``INFEASIBLE`` or None."""
        self._has_tried_cut, plan = True, self._plan
        if not (isinstance(plan, GraphPlan) and is_binary_submodular(plan.form)):
            return None
        cut = solve_binary_cut(plan.form, get_grid(plan.model), self._deadline)
        self.update_incumbent(cut.labels)
        self._energy_bound = cut.lower_bound - plan.merge_error
        is_exact = (
            not plan.merge_error or 2 * plan.merge_error <= self._evaluate_incumbent().tolerance
        )
        if cut.status == Status.OPTIMAL and is_exact:
            return Status.OPTIMAL
        return Status.INFEASIBLE if cut.status == Status.INFEASIBLE else self._check_proof()
