"""Alpha-expansion, with optional label costs."""

import math
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array, validate_integer
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.iteration import compute_deadline, run_iterations
from fieldwise.core.results import History, MapResult, Status
from fieldwise.core.threads import resolve_thread_count
from fieldwise.sparse.arguments import check_model
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.cost_statistics import EPSILON, compute_cost_statistics
from fieldwise.sparse.model.costs import MAX_COST
from fieldwise.sparse.model.graph import QUADRATIC, Graph
from fieldwise.sparse.model.optimality import compute_gap_tolerance
from fieldwise.sparse.search.expansion import Expansion
from fieldwise.sparse.search.flow_network import get_grid
from fieldwise.sparse.solvers.binary_cut import minimize_by_cut
from fieldwise.sparse.solvers.trws import trws

_INITIAL_TRWS_ITERATIONS = 20
_TABLE_ITERATION_BUDGET = 1000
"""Iterations times labels, for tables: an iteration is quadratic in the labels, a cycle linear."""


def alpha_expansion(
    model: SparseModel,
    *,
    label_costs: ArrayLike | None = None,
    init: MapResult | ArrayLike | None = None,
    max_iter: int = 100,
    time_limit: float | None = None,
    callback: Callable[[MapResult], object] | None = None,
    progress: bool = False,
    threads: int | None = None,
) -> MapResult:
    """Minimize a pairwise energy by graph cuts that each let any set of nodes take one label.

    If every pairwise term is a metric, such as ``Potts`` or ``TruncatedLinear`` with
    non-negative weights, each move is optimal [1]. Other terms are overestimated where necessary,
    so their moves are approximate. No move increases the energy.

    Parameters
    ----------
    model : GridModel, GraphModel or FactorGraph
        Its factors must have at most two variables.
    label_costs : float or array of shape (n_labels,), optional
        A non-negative cost for each label, which is added to the energy once if any node has that
        label [2]. The result then uses few labels.
    init : MapResult or integer array of shape ``model.shape``, optional
        The initial labeling. By default it comes from up to 20 iterations of ``trws``,
        which also give a lower bound. With ``label_costs``, it is label 0 everywhere.
    max_iter : int
        The maximum number of cycles. A cycle tries each label once.
    time_limit : float, optional
        Seconds after which no new move starts.
    callback : callable, optional
        Called with the current result after each cycle. If it returns a true value, stop.
    progress : bool
        Show a progress bar on stderr.
    threads : int, optional
        Threads for the default initial labeling; by default every core.

    Returns
    -------
    MapResult
        ``labels`` is an int32 array of shape ``model.shape``. ``energy`` and ``lower_bound``
        include the label costs. The status ``"converged"`` means that no move lowers the energy.

    Raises
    ------
    FieldwiseError
        If ``model`` is not pairwise, or ``label_costs`` or ``init`` is invalid.
    TooLargeError
        If the flow network or the messages do not fit in the available memory.

    See Also
    --------
    minimize : Selects a solver, and tries to prove the minimum.

    References
    ----------
    [1] Boykov, Veksler and Zabih (2001), doi:10.1109/34.969114.
    [2] Delong, Osokin, Isack and Boykov (2012), doi:10.1007/s11263-011-0437-z.

    Examples
    --------
    >>> model = fw.GridModel([[[0, 4, 9], [1, 0, 9], [9, 9, 0]]], fw.Potts(0.5))
    >>> fw.alpha_expansion(model).labels
    array([[0, 1, 2]], dtype=int32)
    >>> result = fw.alpha_expansion(model, label_costs=2)
    >>> result.labels, result.energy
    (array([[0, 0, 2]], dtype=int32), 5.5)
    """
    started, deadline = time.perf_counter(), compute_deadline(time_limit)
    if not check_model(model, "alpha_expansion").is_pairwise:
        raise FieldwiseError(
            "alpha_expansion needs a pairwise model, but model has factors on three or more "
            "variables. Use minimize.",
            parameter="model",
        )
    max_iter, threads = validate_integer(max_iter, "max_iter"), resolve_thread_count(threads)
    graph = model.graph
    costs = (
        None if label_costs is None else _validate_label_costs(label_costs, graph.n_labels.max())
    )
    initial = None
    if init is None and costs is None:
        initial = minimize_by_cut(model, deadline) or trws(
            model, max_iter=_count_initial_iterations(graph), time_limit=time_limit, threads=threads
        )
        init = initial
    if init is None:
        labels = np.zeros(graph.n_nodes, np.int32)
    else:
        labels = model.validate_labels(init.labels if isinstance(init, MapResult) else init, "init")
    lower_bound = (
        initial.lower_bound if initial else compute_cost_statistics(graph).to_lower_bound(0)
    )
    expansion = Expansion(graph, labels, get_grid(model), costs)
    rows: list[tuple[float, float, float]] = []

    def compute_energy() -> float:
        return model.energy(expansion.labels.reshape(model.shape)) + expansion.compute_label_cost(
            expansion.labels
        )

    def step() -> Status | None:
        is_solved = initial and initial.status in (Status.OPTIMAL, Status.INFEASIBLE)
        if not is_solved:
            expansion.run_cycle(lambda: time.perf_counter() >= deadline)
        energy = compute_energy()
        rows.append((energy, min(lower_bound, energy), time.perf_counter() - started))
        if initial and is_solved:
            return initial.status
        if not expansion.has_converged:
            return None
        gap = energy - lower_bound + 2 * EPSILON * abs(energy)
        is_optimal = (
            costs is None and gap < 1 and gap <= compute_gap_tolerance(graph, expansion.labels)
        )
        return Status.OPTIMAL if is_optimal else Status.CONVERGED

    def build_result(n_iter: int, status: Status) -> MapResult:
        energy = rows[-1][0] if rows else compute_energy()
        return MapResult(
            expansion.labels.reshape(model.shape).copy(),
            energy,
            min(lower_bound, energy),
            n_iter,
            status,
            History(*np.reshape(rows, (-1, 3)).T),
            method=f"{initial.method}+alpha_expansion" if initial else "alpha_expansion",
        )

    return run_iterations(
        step,
        build_result,
        max_iter=max_iter,
        callback=callback,
        progress=progress,
        description="Alpha-expansion",
        deadline=deadline,
    )


def _count_initial_iterations(graph: Graph) -> int:
    if graph.kind <= QUADRATIC:
        return _INITIAL_TRWS_ITERATIONS
    return int(
        np.clip(_TABLE_ITERATION_BUDGET // graph.n_labels.max(), 2, _INITIAL_TRWS_ITERATIONS)
    )


def _validate_label_costs(label_costs: ArrayLike, n_labels: int) -> Array:
    """Return ``label_costs`` as a float64 array of shape ``(n_labels,)``."""
    costs = as_real_array(label_costs, "label_costs").astype(np.float64)
    if costs.shape not in ((), (n_labels,)):
        raise FieldwiseError(
            f"label_costs has shape {costs.shape}, expected one number or shape ({n_labels},).",
            parameter="label_costs",
        )
    if not (is_valid := (costs >= 0) & (costs <= MAX_COST)).all():
        raise FieldwiseError(
            f"label_costs contains {costs[~is_valid][0]}, expected values from 0 to {MAX_COST:g}. "
            f"To forbid a label, give it a unary cost of {math.inf}.",
            parameter="label_costs",
        )
    return np.full(n_labels, costs)
