"""Bounds on log Z: mean field from below, and tree-reweighted sum-product from above."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.iteration import compute_deadline, run_iterations
from fieldwise.core.results import Status
from fieldwise.sparse import arguments
from fieldwise.sparse.model import tables
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.conditioning import absorb_fixed_variables
from fieldwise.sparse.model.duplicates import DeduplicatedFactors
from fieldwise.sparse.model.factor_graph import FactorGraph
from fieldwise.sparse.propagation.coordinate_ascent import CoordinateAscent
from fieldwise.sparse.propagation.network_builder import NetworkBuilder, require_network_memory
from fieldwise.sparse.propagation.rounding_error import RoundingErrorBound, prune_costs
from fieldwise.sparse.propagation.schedule import Schedule
from fieldwise.sparse.propagation.sweeps import MessagePasser
from fieldwise.sparse.results import PartitionResult
from fieldwise.sparse.search.arc_consistency import compute_supported_unary
from fieldwise.sparse.solvers.mean_field import compute_map_marginals

# Iterations before the tree-reweighted marginals start the last run of mean field.
_WARM_UP_ITERATIONS = 5
# The labelings whose costs are clipped have a probability of at most exp(-this).
_NEGLIGIBLE_LOG_MASS = 40


class _MeanFieldRuns:
    """Runs of mean field from several initial marginals, each until it converges."""

    def __init__(
        self, ascent: CoordinateAscent, error_bound: RoundingErrorBound, tol: float
    ) -> None:
        self._ascent, self._error_bound, self._tol = ascent, error_bound, tol
        self.active: list[CoordinateAscent] = []

    def add(self, marginals: Array) -> float:
        """Start a run at ``marginals``, and return its lower bound on log Z."""
        self.active.append(self._ascent.fork())
        return self._to_bound(self.active[-1].start(marginals))

    def sweep(self) -> float:
        """Sweep each active run once, and return the best of their lower bounds."""
        sweeps = [(run, *run.sweep()) for run in self.active]
        self.active = [run for run, _, max_change in sweeps if max_change > self._tol]
        return self._to_bound(min((energy for _, energy, _ in sweeps), default=math.inf))

    def _to_bound(self, free_energy: float) -> float:
        return -free_energy - self._error_bound.estimate_summation_error(free_energy)


def log_partition(
    model: SparseModel,
    *,
    max_iter: int = 200,
    tol: float = 1e-6,
    time_limit: float | None = None,
    init: Any = None,
    callback: Callable[[PartitionResult], object] | None = None,
    progress: bool = False,
    threads: int | None = None,
) -> PartitionResult:
    """Compute a lower and an upper bound on log Z = log Σ exp(−E(y)).

    Both bounds hold after every iteration. They meet after one if the model is a forest once its
    observed variables are removed. The lower bound is the best of three runs of mean field: from
    the labeling of ``trws``, from the unary costs, and from the tree-reweighted marginals.

    Parameters
    ----------
    model : SparseModel
        A grid, graph or factor graph.
    max_iter : int
        The iteration limit. An iteration is two passes for the upper bound, and one sweep of each
        run for the lower bound.
    tol : float
        Stop when no mean-field marginal changes by more than ``tol``, and the upper bound by no
        more than ``tol`` times the gap. With 0, run until ``max_iter``.
    time_limit : float, optional
        Stop after the iteration in which this many seconds have passed.
    init : array_like or result, optional
        Labels or marginals to start from, instead of the labeling of ``trws``.
    callback : callable, optional
        Called with the current result after each iteration. A true return value stops the solver.
    progress : bool
        Show a progress bar on stderr.
    threads : int, optional
        The threads of ``trws``. The passes and sweeps are sequential.

    Returns
    -------
    PartitionResult
        ``lower`` is -inf only if no run reaches a finite energy.

    Raises
    ------
    FieldwiseError
        If an argument is invalid.
    TooLargeError
        If the messages do not fit in the available memory.

    See Also
    --------
    compute_marginals : Computes log Z exactly where that is affordable.

    References
    ----------
    Wainwright, Jaakkola and Willsky (2005), doi:10.1109/TIT.2005.850091. Meltzer, Globerson and
    Weiss (2009), arXiv:1205.2625.

    Examples
    --------
    >>> result = fw.log_partition(fw.GridModel(np.zeros((2, 2, 2)), fw.Potts(1)))
    >>> result.lower <= 1.2977 <= result.upper
    True
    """
    arguments.check_model(model, "log_partition")
    max_iter, tol = arguments.validate_limits(max_iter, tol, threads)
    deadline = compute_deadline(time_limit)
    require_network_memory(model.factors, "Bounding log Z", network_count=1.5)
    init = init.marginals if isinstance(init, PartitionResult) else init
    start = None if init is None else arguments.build_initial_marginals(init, model)
    if compute_supported_unary(model.factors) is None:
        return _build_infeasible_result()
    original = RoundingErrorBound(prune_costs(model.factors))
    conditioned = absorb_fixed_variables(
        original.factors, tables.copy_unary_costs(original.factors)
    )
    simplified = model if conditioned is model.factors else FactorGraph.from_factors(conditioned)
    factors = DeduplicatedFactors(simplified).factors
    if (unary := compute_supported_unary(factors)) is None:
        return _build_infeasible_result()
    schedule = Schedule(factors, factors_late=True)
    marginals, history = tables.softmax_rows(unary, factors.unary.starts, 1), list[Any]()
    lower, upper, latest, fractions, rounding = -math.inf, math.inf, math.inf, None, 0.0
    if not schedule.is_forest:
        runs = _MeanFieldRuns(
            CoordinateAscent(factors, unary, arguments.resolve_node_order(None, model)),
            original,
            tol,
        )
        lower = max(
            runs.add(compute_map_marginals(model, time_limit, threads) if start is None else start),
            runs.add(marginals),
        )
        clip_energy = float(np.log(factors.n_labels).sum()) + _NEGLIGIBLE_LOG_MASS - lower
        error_bound = RoundingErrorBound(factors).clip_costs(clip_energy)
        factors, fractions, rounding = (
            error_bound.factors,
            _compute_entropy_weights(schedule),
            error_bound.message_error,
        )
        unary = np.where(unary < np.inf, tables.copy_unary_costs(factors), np.inf)
    passes = MessagePasser(NetworkBuilder(factors, unary, schedule, 1, fractions))

    def step() -> Status | None:
        nonlocal lower, upper, latest, marginals
        free_energy, marginals = passes.summarize(passes.iterate()[0])
        decrease, latest = abs(latest + free_energy), -free_energy
        error = original.estimate_summation_error(free_energy)
        if schedule.is_forest:
            error = 0 if original.is_accurate(free_energy) else error
            history.append((lower := latest - error, upper := latest + error))
            return Status.STALLED if error else Status.OPTIMAL
        upper = min(upper, latest + rounding + error)
        if len(history) == min(_WARM_UP_ITERATIONS, max_iter // 2):
            runs.add(marginals)
        # Where the bounds meet, rounding may cross them.
        lower = min(max(lower, runs.sweep()), upper)
        history.append((lower, upper))
        width = upper - lower if lower > -math.inf else abs(upper)
        has_converged = (
            len(history) > _WARM_UP_ITERATIONS
            and not runs.active
            and decrease <= tol * width + rounding
        )
        return Status.CONVERGED if tol and has_converged else None

    def build_result(n_iter: int, status: Status) -> PartitionResult:
        node_marginals = tables.split_by_node(factors, model.shape, marginals)
        return PartitionResult(
            lower, upper, n_iter, status, node_marginals, np.reshape(history, (-1, 2))
        )

    return run_iterations(
        step,
        build_result,
        max_iter=max_iter,
        callback=callback,
        progress=progress,
        description="log Z",
        deadline=deadline,
    )


def _build_infeasible_result() -> PartitionResult:
    return PartitionResult(-math.inf, -math.inf, 0, Status.INFEASIBLE, None, np.empty((0, 2)))


def _compute_entropy_weights(schedule: Schedule) -> Array:
    """Weights γ for H(y) ≤ Σ r_i H(y_i) + Σ γ_F H(y_F | its last variable), with every r_i ≥ 0.

    The consistency edges of a factor share its one γ. To weight its node as a variable would
    count the entropy of every factor in full.
    """
    earlier, later = schedule.edges.T
    n_variables = schedule.n_nodes - len(schedule.higher)
    counts = np.maximum(
        np.where(earlier < n_variables, schedule.n_later[earlier], 1),
        np.where(later < n_variables, schedule.n_earlier[later], 1),
    )
    max_counts = np.ones(schedule.owners.max() + 1, np.int64)
    np.maximum.at(max_counts, schedule.owners, counts)
    return 1 / max_counts[schedule.owners]
