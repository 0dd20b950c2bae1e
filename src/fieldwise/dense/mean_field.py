"""Mean-field inference in a dense CRF, on any back end."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array, validate_choice
from fieldwise.core.deferred import evaluate
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.iteration import run_iterations
from fieldwise.core.results import MarginalResult, Status
from fieldwise.core.tensors import convert_like, to_host
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends import select_backend
from fieldwise.dense.backends.base import Backend, Stepper, Terms
from fieldwise.dense.backends.filter_cache import FilterCache
from fieldwise.dense.crf import DenseCRF
from fieldwise.dense.label_merging import MergeProblem, infer_with_merged_labels
from fieldwise.dense.model.domain import Domain
from fieldwise.dense.model.limits import check_term_count
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.permutohedral import FILTERS
from fieldwise.dense.model.terms import Pairwise

Callback = Callable[[MarginalResult], object]

DEFAULT_TOLERANCE = 1e-3


def mean_field(
    crf: DenseCRF,
    *,
    update: str = "concave",
    filter: str = "lattice",
    max_iter: int = 5,
    tol: float = 0.0,
    init: ArrayLike | MarginalResult | None = None,
    objective: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
    threads: int | None = None,
    backend: str | None = None,
    device: Any = None,
) -> MarginalResult:
    """Run mean field on a ``DenseCRF``. ``fieldwise.mean_field`` documents the arguments."""
    parameters = Parameters((), max_iter, tol=tol, update=update)
    dtype = np.float64 if validate_choice(filter, "filter", FILTERS) == "exact" else np.float32
    selection, domain = select_backend(crf._device, backend, device, threads), crf._domain
    selected = selection.backend

    def read_logits(scores: Array, name: str) -> Any:
        floor = float(np.finfo(dtype).tiny)
        scores = selected.as_array(scores, name)
        return selected.compute_unary_logits(
            scores, name, domain, sigmoid=False, dtype=dtype, floor=floor
        )

    with selected.enter_context():
        selected.require_memory(crf.shape, crf.n_labels, len(crf.terms), copies=1)
        logits, start = read_logits(crf.unary, "unary"), None
        if init is not None:
            start = read_logits(read_init(init, crf.shape, crf.n_labels), "init")
            start[logits == -np.inf] = -np.inf
        result = run_mean_field(
            logits,
            domain,
            crf._pairwise,
            parameters,
            selected,
            filter=filter,
            start=start,
            # An exact filter is a dense matrix, which is too large to keep.
            filter_cache=crf._filter_cache if filter == "lattice" else None,
            unary=domain.select_rows(crf.unary) if objective else None,
            callback=callback and (lambda current: callback(selection.convert_result(current))),
            progress=progress,
        )
    return selection.convert_result(result)


def run_mean_field(
    logits: Any,
    domain: Domain,
    pairwise: Sequence[Pairwise],
    parameters: Parameters,
    backend: Backend,
    *,
    filter: str = "lattice",
    start: Any = None,
    filter_cache: FilterCache | None = None,
    unary: Array | None = None,
    callback: Callback | None = None,
    progress: bool = False,
) -> MarginalResult:
    """Run mean field on validated rows of unary ``logits``, which it overwrites.

    Parameters
    ----------
    logits, start
        Rows of ``backend`` for every pixel of the grid. The initial marginals are the softmax of
        ``start``, by default of ``logits``.
    parameters
        Supplies ``update``, ``max_iter`` and ``tol``.
    filter_cache
        Keeps the filters for later calls with the same ``pairwise``.
    unary
        The points' unary energies. If given, the objective is recorded.
    callback
        Receives a copy of the result after each iteration. A true return value stops the run.

    Returns
    -------
    MarginalResult
        Arrays of ``backend`` in the shape of the grid, with the label axis last.
    """
    update, max_iter, tol = parameters.update, parameters.max_iter, parameters.tol
    if domain.pixels is not None:
        grid_logits, logits = logits, backend.take_rows(logits, domain.pixels)
        start = None if start is None else backend.take_rows(start, domain.pixels)
        # Masked-out pixels have no pairwise terms, so their marginals are softmax(logits).
        unary_stepper = backend.create_stepper(
            grid_logits, math.prod(domain.grid), (), update, 0, store_every_iteration=False
        )
        unary_stepper.start(None, last=True)
    terms = create_terms(
        pairwise if domain.n_points else (),
        backend,
        filter=filter,
        keep_simplex_axes=update != "concave",
        filter_cache=filter_cache,
    )
    objectives: list[float] = []

    def build_result(labels: Any, marginals: Any, n_iter: int, status: Status) -> MarginalResult:
        if domain.pixels is not None:
            indices = convert_like(domain.pixels, labels)
            unary_stepper.labels[indices] = labels
            unary_stepper.marginals[indices] = evaluate(marginals)
            labels, marginals = unary_stepper.labels, unary_stepper.marginals
        objective = np.array(objectives) if objectives else None
        result = MarginalResult(labels.reshape(domain.grid), marginals, n_iter, status, objective)
        return result.map_marginals(lambda rows: rows.reshape(*domain.grid, -1))

    damping = compute_damping(terms, update)
    is_observed = tol > 0 or callback is not None or unary is not None
    if update == "concave" and filter == "lattice" and not (damping or is_observed):
        rows = infer_marginals(
            logits, domain.n_points, terms, max_iter, backend, start=start, progress=progress
        )
        return build_result(*rows, max_iter, Status.MAX_ITER)

    # With damping, CCCP needs no inner solve: the parallel update then lowers the free energy.
    update_rule = "parallel" if damping and update == "cccp" else update
    stepper = backend.create_stepper(
        logits, domain.n_points, terms, update_rule, damping, store_every_iteration=is_observed
    )

    def observe_state(n_iter: int, status: Status) -> object:
        if unary is not None:
            objectives.append(
                compute_objective(stepper.marginals, unary, terms, update, backend.threads)
            )
        if callback is None or n_iter == 0:
            return False
        return callback(
            copy.deepcopy(build_result(stepper.labels, stepper.marginals, n_iter, status))
        )

    n_iter, status = run_stepper(
        stepper, max_iter, start=start, tol=tol, observer=observe_state, progress=progress
    )
    return build_result(stepper.labels, stepper.marginals, n_iter, status)


def infer_marginals(
    logits: Any,
    n_points: int,
    terms: Terms,
    max_iter: int,
    backend: Backend,
    *,
    start: Any = None,
    out: Any = None,
    tolerance: float = DEFAULT_TOLERANCE,
    progress: bool = False,
) -> tuple[Any, Any]:
    """Run ``max_iter`` undamped concave updates by the fastest path that suits the rows ``logits``.

    Returns the labels, and the marginals, which may be ``Deferred``. Only the rows ``out``, by
    default ``logits``, are overwritten. A shortcut may change a marginal by up to ``tolerance``.
    """

    def run_fast_stepper(logits: Any, terms: Terms, start: Any, out: Any) -> tuple[Any, Any]:
        stepper = backend.create_fast_stepper(logits, n_points, terms, out)
        run_stepper(stepper, max_iter, start=start, progress=progress)
        return stepper.labels, stepper.marginals

    out = logits if out is None else out
    problem = MergeProblem(logits, start, n_points, terms, max_iter, tolerance)
    merged_result = infer_with_merged_labels(problem, backend, run_fast_stepper, out)
    return merged_result or run_fast_stepper(logits, terms, start, out)


def run_stepper(
    stepper: Stepper,
    max_iter: int,
    *,
    start: Any = None,
    log: bool = False,
    tol: float = 0.0,
    observer: Callable[[int, Status], object] | None = None,
    progress: bool = False,
) -> tuple[int, Status]:
    """Iterate a stepper or a tape from the logits ``start``. Return ``n_iter`` and the status.

    ``observer(n_iter, status)`` is called at the start and after each iteration; a true return
    value after an iteration stops the run. With ``log``, the last step stores log-marginals.
    """
    remaining_counts = reversed(range(max_iter))

    def run_step() -> Status | None:
        change = stepper.step(last=next(remaining_counts) == 0, measure=tol > 0, log=log)
        return Status.CONVERGED if tol > 0 and change <= tol else None

    stepper.start(start, last=max_iter == 0, log=log)
    if observer is not None:
        observer(0, Status.MAX_ITER)
    return run_iterations(
        run_step,
        lambda n_iter, status: (n_iter, status),
        max_iter=max_iter,
        callback=observer and (lambda state: observer(*state)),
        progress=progress,
        description="mean field",
    )


def create_terms(
    pairwise: Sequence[Pairwise],
    backend: Backend,
    *,
    filter: str = "lattice",
    keep_simplex_axes: bool | Sequence[bool] = False,
    filter_cache: FilterCache | None = None,
) -> Terms:
    """Build the filter of each term, concurrently. ``keep_simplex_axes`` may vary by term."""
    check_term_count(len(pairwise))
    cache = filter_cache or FilterCache()
    keep_axes = np.broadcast_to(keep_simplex_axes, len(pairwise)).tolist()

    def create_term(index: int) -> Any:
        term = pairwise[index]
        arguments = filter, term.features, term.normalization, keep_axes[index]
        key = type(backend), backend.device, *arguments
        create = partial(backend.create_filter, *arguments)
        return cache.get_or_create(key, create), term.compatibility

    # The calling thread takes the largest lattice, and other threads join it when they finish.
    order = sorted(range(len(pairwise)), key=lambda index: -pairwise[index].features.dimensions)
    terms = dict(zip(order, parallel_map(create_term, order, backend.threads), strict=True))
    return [terms[index] for index in range(len(pairwise))]


def read_init(init: ArrayLike | MarginalResult, grid: tuple[int, ...], n_labels: int) -> Array:
    """Convert labels, marginals or a result to marginals of shape ``(*grid, n_labels)``."""
    values = as_real_array(init.marginals if isinstance(init, MarginalResult) else init, "init")
    if values.shape == grid and np.isin(values, range(n_labels)).all():
        return values[..., None] == np.arange(n_labels)
    if values.shape != (*grid, n_labels):
        raise FieldwiseError(
            f"init must hold marginals of shape {(*grid, n_labels)}, or labels from 0 to "
            f"{n_labels - 1} of shape {grid}. It has shape {values.shape}.",
            parameter="init",
        )
    return values


def compute_objective(
    marginals: Any, unary: Array, terms: Terms, update: str, threads: int
) -> float:
    """Return the objective of ``update``: the free energy KL(Q ‖ p) - log Z.

    For the concave update it is the relaxation, in which each point also interacts with itself.
    """
    q = to_host(marginals).astype(np.float64)
    q /= q.sum(axis=1, keepdims=True)
    is_positive = q > 0
    value = np.sum(q[is_positive] * (np.log(q[is_positive]) + unary[is_positive]))
    for gaussian_filter, mu in terms:
        filtered = to_host(gaussian_filter.apply(marginals, threads)).astype(np.float64)
        if update != "concave":
            filtered -= to_host(gaussian_filter.diagonal)[: len(q), None] * q
        affinities = q * mu.affinity if mu.is_potts else np.einsum("ia,ab->ib", q, mu.affinity)
        value += np.sum(filtered * (mu.offset - affinities)) / 2
    return float(value)


def compute_damping(terms: Terms, update: str) -> float:
    """Return the damping η under which ``update`` lowers its objective.

    It is 0 if the undamped update already does, and for "parallel", which has no guarantee.
    """
    if update == "parallel" or not any(mu.curvature[1] for _, mu in terms):
        return 0.0
    damping = 0.0
    for gaussian_filter, mu in terms:
        min_curvature, max_curvature = mu.curvature
        self_curvature = 0.0
        if update == "cccp":
            self_curvature = -min_curvature * float(gaussian_filter.diagonal.max())
        damping += max(gaussian_filter.norm * max_curvature, self_curvature) / 2
    return damping
