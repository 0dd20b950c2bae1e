"""Sequential tree-reweighted message passing."""

import copy
import functools
import math
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import validate_integer, validate_non_negative
from fieldwise.core.iteration import compute_deadline, run_iterations
from fieldwise.core.results import History, MapResult, Status
from fieldwise.core.threads import resolve_thread_count
from fieldwise.sparse.arguments import Order, check_model
from fieldwise.sparse.covers.cover import TreeCover
from fieldwise.sparse.covers.driver import run_trws_on_cover
from fieldwise.sparse.covers.split import Split
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.results import TrwsResult, build_infeasible_result
from fieldwise.sparse.trw.driver import TrwsDriver
from fieldwise.sparse.trw.plan import build_plan


def trws(
    model: SparseModel,
    *,
    max_iter: int = 100,
    tol: float = 1e-6,
    accelerate: bool = True,
    init: MapResult | ArrayLike | None = None,
    order: Order = None,
    cover: TreeCover | None = None,
    time_limit: float | None = None,
    callback: Callable[[MapResult], object] | None = None,
    progress: bool = False,
    threads: int | None = None,
) -> MapResult:
    """Minimize the energy of ``model`` by sequential tree-reweighted message passing.

    The lower bound is never above the minimum, but may stall below the LP optimum. Forests and
    binary submodular models are solved exactly. Factors of higher order pass messages as in [2].

    Parameters
    ----------
    model : GridModel, GraphModel or FactorGraph
        The energy to minimize.
    max_iter : int
        The maximum number of iterations. An iteration is a forward and a backward pass.
    tol : float
        Stop when the gap, or the progress of ten iterations, is below ``tol`` times the energy.
        With 0, run until ``max_iter`` or a proof.
    accelerate : bool
        Add momentum and local search. ``False`` gives Kolmogorov's algorithm. In both cases, a
        labeling of infinite energy is repaired by backtracking before it is returned.
    init : MapResult or array_like, optional
        A labeling of shape ``model.shape`` to improve on, or an earlier result, whose messages
        are also resumed. Its model may have other costs on the same nodes and edges.
    order : {"natural", "breadth_first"} or array_like, optional
        The order of the nodes, or a permutation of their indices. By default a forest is visited
        breadth first, and any other model in its natural order.
    cover : TreeCover, optional
        Average over these trees instead of monotonic chains, in float64 and without acceleration.
        ``order`` may then also list steps, as for ``fieldwise.theory.Split.averaged``.
    time_limit : float, optional
        The number of seconds after which no new iteration starts.
    callback : callable, optional
        Called with the current result after each iteration. A true return value stops the run.
    progress : bool
        Show a progress bar on stderr.
    threads : int, optional
        The number of threads for large grids; by default one for each core. The result does not
        depend on it.

    Returns
    -------
    MapResult
        The best labeling and bound of the run. ``labels`` is an int32 array of shape
        ``model.shape``, and ``lower_bound <= minimum <= energy``.

    Raises
    ------
    FieldwiseError
        If an argument has an invalid type, shape or value.
    TooLargeError
        If the messages do not fit in the available memory.

    See Also
    --------
    minimize : Selects a solver and closes the remaining gap.

    References
    ----------
    [1] Kolmogorov (2006), doi:10.1109/TPAMI.2006.200.
    [2] Kolmogorov (2015), doi:10.1109/TPAMI.2014.2363465.

    Examples
    --------
    >>> import fieldwise as fw
    >>> result = fw.trws(fw.GridModel([[[0, 5], [3, 0]]], fw.Potts(1)))
    >>> result.labels
    array([[0, 1]], dtype=int32)
    >>> print(result.energy, result.status)
    1.0 optimal
    """
    start_time = time.perf_counter()
    check_model(model, "trws")
    max_iter, tol = validate_integer(max_iter, "max_iter"), validate_non_negative(tol, "tol")
    deadline = compute_deadline(None if time_limit == math.inf else time_limit)
    accelerate, threads = bool(accelerate), resolve_thread_count(threads)
    labels, messages = (init.labels, init.messages) if isinstance(init, MapResult) else (init, None)
    initial_labels = None if labels is None else model.validate_labels(labels, "init")
    if cover is not None:
        limits, fallback = (
            (max_iter, tol, deadline),
            functools.partial(trws, model, threads=threads),
        )
        return run_trws_on_cover(
            model, cover, *limits, initial_labels, messages, order, callback, progress, fallback
        )

    plan = build_plan(model, order, momentum=accelerate, threads=threads)
    if plan.is_infeasible:
        return build_infeasible_result(model)
    driver = TrwsDriver(plan, accelerate=accelerate, tol=tol, deadline=deadline)
    if initial_labels is not None:
        driver.update_incumbent(initial_labels)
    if messages is not None and not isinstance(messages, Split):
        driver.engine.load_messages(messages.to_array(), messages.scale)
    seconds: list[float] = []

    def run_step() -> Status | None:
        status = driver.iterate(is_last=len(seconds) + 1 == max_iter)
        seconds.append(time.perf_counter() - start_time)
        return status

    def build_result(status: Status, *, is_final: bool) -> MapResult:
        assert driver.labels is not None
        lower_bounds = np.minimum(driver.lower_bounds, driver.energy)
        return TrwsResult(
            labels=driver.labels.reshape(model.shape).copy(),
            energy=driver.energy,
            lower_bound=driver.lower_bound,
            n_iter=len(seconds),
            status=status,
            history=History(np.array(driver.energies), lower_bounds, np.array(seconds)),
            messages=driver.engine.get_messages() if is_final else None,
            method="trws",
            model=model,
            order=copy.copy(order),
        )

    def notify_caller(status: Status) -> object:
        return callback is not None and callback(build_result(status, is_final=False))

    status = run_iterations(
        run_step,
        lambda n_iter, status: status,
        max_iter=max_iter,
        callback=notify_caller,
        progress=progress,
        description="TRW-S",
        deadline=deadline,
    )
    return build_result(driver.finish(status), is_final=True)
