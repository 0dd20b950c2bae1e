"""TRW-S on any cover: the averaging of Kolmogorov (2006), in float64 and without acceleration."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.iteration import run_iterations
from fieldwise.core.results import History, MapResult, Status
from fieldwise.sparse.arguments import resolve_node_order
from fieldwise.sparse.covers.cover import TreeCover
from fieldwise.sparse.covers.split import (
    Split,
    compute_default_tolerance,
    find_agreed_labels,
    is_step_list,
    validate_steps,
)
from fieldwise.sparse.model import factors as flat
from fieldwise.sparse.model import tables
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.cost_statistics import EPSILON
from fieldwise.sparse.model.costs import concatenate_ranges
from fieldwise.sparse.model.optimality import compute_gap_tolerance, evaluate_labels
from fieldwise.sparse.propagation.network import FLOAT64_LANES
from fieldwise.sparse.propagation.network_builder import NetworkBuilder
from fieldwise.sparse.propagation.rounding_error import prune_costs
from fieldwise.sparse.propagation.schedule import Schedule
from fieldwise.sparse.propagation.sweeps import MessagePasser
from fieldwise.sparse.results import TrwsResult, build_infeasible_result
from fieldwise.sparse.search.arc_consistency import compute_feasible_unary, compute_supported_unary

_STALL_WINDOW = 10
_MAX_RELATIVE_ERROR = 1e-6


class LabelDecoder:
    """Labels the nodes in order, using the sum of the trees' messages from later nodes."""

    def __init__(self, split: Split, order: Array | None) -> None:
        cover, forest = split.cover, split.passes.builder
        factors, self._trees = split.error_bound.factors, split.passes
        unary = compute_feasible_unary(factors)
        builder = NetworkBuilder(factors, unary, Schedule(factors, order), min_lanes=FLOAT64_LANES)
        positions = concatenate_ranges(
            factors.scope_starts[cover.edge_copies], forest.factors.orders
        )
        arcs = np.empty(2 * len(forest.network.edges), np.int64)
        forest_arcs, model_arcs = (
            forest.schedule.find_incoming_arcs(),
            builder.schedule.find_incoming_arcs()[positions],
        )
        arcs[forest_arcs], arcs[forest_arcs ^ 1] = model_arcs, model_arcs ^ 1
        self._targets = concatenate_ranges(
            builder.network.arc_starts[arcs], np.diff(forest.network.arc_starts)
        )
        self._passes = MessagePasser(builder)

    def __call__(self) -> Array:
        self._passes.resume(np.bincount(self._targets, self._trees.messages))
        return self._passes.decode()


class CoverDriver:
    """The state of TRW-S on a cover: the split, the incumbent labeling and the best bound."""

    def __init__(
        self,
        split: Split,
        order: Any,
        tol: float,
        start_time: float,
        fallback: Callable[[], MapResult],
    ) -> None:
        self._fallback, self._pruned_factors = fallback, prune_costs(split.cover.model.factors)
        self._model, self._tol, self._start_time = split.cover.model, tol, start_time
        steps = validate_steps(order, self._model)
        self._steps = np.append(steps, steps[::-1])
        unordered = order is None or is_step_list(order)
        self._nodes = None if unordered else resolve_node_order(order, self._model)
        self._history: list[tuple[float, float, float]] = []
        self._start_from(split)
        self._labels, self._bound = self._decode_labels(), split.bound
        self._energy = flat.compute_energy(self._model.factors, self._labels)

    def _start_from(self, split: Split) -> None:
        self.split, self._decode_labels = split, LabelDecoder(split, self._nodes)
        self._restart_iteration = len(self._history)

    def update_incumbent(self, labels: Array) -> None:
        if (energy := flat.compute_energy(self._model.factors, labels)) < self._energy:
            self._labels, self._energy = labels, energy

    def step(self, last: bool) -> Status | None:
        if self.split.error_bound.needs_clipping(self._energy):
            self._start_from(
                Split(self.split.cover, self.split.error_bound.clip_costs(self._energy))
            )
        self.split.average_in_place(self._steps)
        self._bound = max(self._bound, self.split.bound)
        self.update_incumbent(self._decode_labels())
        if not self._history and self._needs_fallback():
            self.update_incumbent(self._fallback().labels.reshape(-1))
        if (status := self._check_termination()) != Status.OPTIMAL and (last or status):
            self._try_agreed_labels()
            status = self._check_termination()
        self._history.append((self._energy, self._bound, time.perf_counter() - self._start_time))
        return status

    def _needs_fallback(self) -> bool:
        """Return whether no feasible labeling is known, or rounding dominates the bound."""
        error_bound = self.split.error_bound
        is_imprecise = error_bound.message_error > _MAX_RELATIVE_ERROR * (
            self._bound - error_bound.min_energy
        )
        return self._energy == math.inf or (
            is_imprecise and self._check_termination() != Status.OPTIMAL
        )

    def _try_agreed_labels(self) -> None:
        """Try the smallest agreed labels, which solve binary submodular models despite ties."""
        if (factors := self._model.factors).n_labels.max() > 2:
            return
        if (
            agreed := find_agreed_labels(self.split, compute_default_tolerance(factors))
        ) is not None:
            self.update_incumbent(tables.argmax_labels(factors, agreed.astype(np.float64)))

    def _check_termination(self) -> Status | None:
        gap, error_bound = self._energy - self._bound, self.split.error_bound
        if error_bound.needs_clipping(self._energy):
            return None
        size = min(abs(self._bound), self._bound - error_bound.min_energy)
        if gap <= 2 * error_bound.message_error:
            factors = self._pruned_factors
            is_proved = gap + 2 * EPSILON * abs(self._energy) <= compute_gap_tolerance(
                factors, self._labels
            )
            if is_proved or evaluate_labels(factors, self._labels).excess == 0:
                return Status.OPTIMAL
            return Status.STALLED
        if self._tol and gap <= self._tol * size:
            return Status.CONVERGED
        if self._tol and len(self._history) >= self._restart_iteration + _STALL_WINDOW:
            energy, bound, _ = self._history[-_STALL_WINDOW]
            if self._bound - bound <= self._tol * size and energy == self._energy:
                return Status.STALLED
        return None

    def result(self, n_iter: int, status: Status, split: Split) -> MapResult:
        energies, bounds, seconds = np.reshape(self._history, (-1, 3)).T
        history = History(energies, np.minimum(bounds, self._energy), seconds)
        labels, bound = (
            self._labels.reshape(self._model.shape).copy(),
            min(self._bound, self._energy),
        )
        return TrwsResult(
            labels, self._energy, bound, n_iter, status, history, split, model=self._model
        )


def run_trws_on_cover(
    model: SparseModel,
    cover: TreeCover,
    max_iter: int,
    tol: float,
    deadline: float,
    start: Array | None,
    earlier: Any,
    order: Any,
    callback: Callable[[MapResult], object] | None,
    progress: bool,
    fallback: Callable[[], MapResult],
) -> MapResult:
    """Run ``trws`` on ``cover``, with validated arguments.

    The result's ``messages`` is a ``Split``. ``fallback`` solves the model without a cover, for
    when decoding needs an initial labeling.
    """
    start_time = time.perf_counter()
    if not (isinstance(cover, TreeCover) and cover.model is model):
        raise FieldwiseError("cover must be a TreeCover built from the same model object.")
    if compute_supported_unary(model.factors) is None:
        return build_infeasible_result(model)
    resumed = isinstance(earlier, Split) and earlier.cover is cover
    split = earlier.copy() if resumed else Split(cover)
    run, remaining = (
        CoverDriver(split, order, tol, start_time, fallback),
        iter(range(max_iter - 1, -1, -1)),
    )
    if start is not None:
        run.update_incumbent(start)

    def step() -> Status | None:
        return run.step(last=next(remaining) == 0)

    def result(n_iter: int, status: Status) -> MapResult:
        return run.result(n_iter, status, run.split if callback is None else run.split.copy())

    return run_iterations(
        step,
        result,
        max_iter=max_iter,
        callback=callback,
        progress=progress,
        description="TRW-S",
        deadline=deadline,
    )
