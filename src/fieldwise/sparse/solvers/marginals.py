"""``compute_marginals`` and ``sample_labelings``: exact where that is affordable."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from fieldwise.core.checks import Array, validate_integer
from fieldwise.core.errors import FieldwiseError, TooLargeError
from fieldwise.core.iteration import compute_deadline, progress_bar
from fieldwise.core.memory import require_memory
from fieldwise.core.results import MapResult, Status
from fieldwise.core.threads import resolve_thread_count
from fieldwise.sparse.arguments import check_model
from fieldwise.sparse.exact.budget import BudgetExhaustedError, WorkBudget, display_progress
from fieldwise.sparse.exact.directed_bound import compute_directed_bound
from fieldwise.sparse.exact.elimination import EPSILON, MAX_ENTRIES
from fieldwise.sparse.exact.exact_model import MAX_LOG_ERROR, ExactModel, InfeasibleError
from fieldwise.sparse.exact.gibbs import generate_gibbs_samples
from fieldwise.sparse.exact.mini_buckets import MiniBuckets, SampledEstimate
from fieldwise.sparse.exact.results import InferenceResult, Marginals
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.cost_statistics import compute_cost_statistics
from fieldwise.sparse.model.tables import argmax_labels
from fieldwise.sparse.model.topology import is_forest
from fieldwise.sparse.solvers.automatic import run_minimize
from fieldwise.sparse.solvers.belief_propagation import PropagationResult, belief_propagation
from fieldwise.sparse.solvers.log_partition import log_partition

_MINI_BUCKET_FRACTION = 1 / 50
"""Mini-buckets are evaluated about 25 times, so they get this fraction of ``max_entries``."""
_SAMPLING_WORK = 6e8
_MIN_SAMPLES, _MAX_SAMPLES = 3000, 30_000
_MIN_EFFECTIVE_SAMPLES = 30
_MAP_WORK = 4e8
_BURN_IN_SAMPLES = 20
_MAX_ELIMINATED_FOREST_ENTRIES = 10**5
"""On a larger forest, belief propagation is faster, since it does not tabulate shared terms."""


def compute_marginals(
    model: SparseModel,
    *,
    max_entries: int = MAX_ENTRIES,
    time_limit: float | None = None,
    progress: bool = False,
    threads: int | None = None,
) -> InferenceResult:
    """Compute the marginals of p(y) = exp(−E(y)) / Z, and log Z, exactly if that is affordable.

    The result is exact for a forest, and if variable elimination needs at most ``max_entries``
    table entries. Otherwise log Z is bracketed by several bounds. The estimates then come from
    importance sampling on weighted mini-buckets if the effective sample size reaches 30, otherwise
    from belief propagation if it converges, and otherwise from the samples or the mini-buckets.

    Parameters
    ----------
    model : SparseModel
        A grid, graph or factor graph of any order.
    max_entries : int
        The limit on the total size of the elimination's tables. The default takes a few seconds and
        about 1.2 GB.
    time_limit : float, optional
        Seconds after which the best approximation so far is returned. Elimination may use half.
        The set-up and the first iteration of each approximation run regardless.
    progress : bool
        Show progress on stderr.
    threads : int, optional
        The threads of TRW-S, which starts the lower bound; by default every core.

    Returns
    -------
    InferenceResult
        ``lower <= log Z <= upper`` always holds. ``exact`` says whether ``marginals``,
        ``factor_marginals`` and ``log_z`` are proved, and ``method`` where they come from. If the
        model is proved to forbid every labeling, ``log_z`` is -inf and the marginals are None.

    Raises
    ------
    FieldwiseError
        If an argument is invalid.
    TooLargeError
        If the messages of belief propagation do not fit in the available memory.

    See Also
    --------
    variable_elimination, belief_propagation, log_partition : The individual algorithms.

    Examples
    --------
    >>> rain_and_grass = [((0,), -np.log([0.8, 0.2])), ((0, 1), -np.log([[0.9, 0.1], [0.2, 0.8]]))]
    >>> result = fw.compute_marginals(fw.FactorGraph([2, 2], rain_and_grass, evidence={1: 1}))
    >>> result.exact, result.marginals[0].round(3)
    (True, array([0.333, 0.667]))
    """
    check_model(model, "compute_marginals")
    max_entries = validate_integer(max_entries, "max_entries", 1)
    deadline, threads = compute_deadline(time_limit), resolve_thread_count(threads)
    budget = WorkBudget(deadline=deadline - (time_limit or 0) / 2)
    try:
        with display_progress(progress, "marginals", budget):
            if (result := _propagate_on_large_forest(model)) is not None:
                return result
            with suppress(BudgetExhaustedError, TooLargeError):
                if (exact_model := ExactModel.create(model, max_entries, budget)) is not None:
                    fields = exact_model.compute_distribution(1)
                    status = Status.OPTIMAL if fields["exact"] else Status.CONVERGED
                    return _build_result(
                        model, method="variable_elimination", status=status, **fields
                    )
            exact_model, budget.deadline = None, deadline
            return _approximate(model, max_entries * _MINI_BUCKET_FRACTION, budget, threads)
    except InfeasibleError:
        bounds: dict[str, Any] = dict.fromkeys(("log_z", "lower", "upper"), -math.inf)
        return InferenceResult(
            **bounds, exact=True, method="variable_elimination", status=Status.INFEASIBLE
        )


def _build_result(model: SparseModel, **fields: Any) -> InferenceResult:
    labels = argmax_labels(model.factors, _flatten_marginals(fields["marginals"]))
    return InferenceResult(labels=labels.reshape(model.shape), **fields)


def _flatten_marginals(marginals: Array | list[Array]) -> Array:
    return np.concatenate(marginals) if isinstance(marginals, list) else marginals.reshape(-1)


def _get_marginals(propagation: PropagationResult) -> Marginals:
    nodes = _flatten_marginals(propagation.marginals)
    return Marginals(nodes, lambda: propagation.factor_marginals)


def _build_exact_result(
    model: SparseModel, propagation: PropagationResult
) -> InferenceResult | None:
    """Return the result of belief propagation if it is exact despite rounding, or else None."""
    if not propagation.exact:
        return None
    if 16 * EPSILON * compute_cost_statistics(model.factors).max_excess > MAX_LOG_ERROR:
        return None
    fields = _get_marginals(propagation).get_result_fields(model)
    fields |= dict.fromkeys(("log_z", "lower", "upper"), propagation.log_z)
    return _build_result(
        model, exact=True, method="belief_propagation", status=Status.OPTIMAL, **fields
    )


def _propagate_on_large_forest(model: SparseModel) -> InferenceResult | None:
    """Return the exact result for a large forest, or None if another method must be used."""
    factors = model.factors
    if is_forest(factors) and factors.sizes.sum(dtype=float) > _MAX_ELIMINATED_FOREST_ENTRIES:
        # The other methods report an infeasible model, and may need less memory.
        with suppress(FieldwiseError):
            return _build_exact_result(model, belief_propagation(model))
    return None


def _approximate(
    model: SparseModel, max_entries: float, budget: WorkBudget, threads: int
) -> InferenceResult:
    """Return the best estimates and bounds. Each method gets a share of the remaining time."""

    def get_options(time_fraction: float) -> dict[str, Any]:
        seconds = budget.get_remaining_seconds()
        time_limit = None if seconds is None else time_fraction * seconds
        return {
            "time_limit": time_limit,
            "threads": threads,
            "callback": lambda _: budget.on_charge(),
        }

    solution = _find_initial_labels(model, get_options(0.2)["time_limit"], threads)
    bounds = log_partition(model, init=solution.labels, **get_options(0.25))
    if bounds.upper == -math.inf:
        raise InfeasibleError
    propagation = belief_propagation(model, **get_options(0.33))
    upper, log_z, method = bounds.upper, propagation.log_z, "belief_propagation"
    if (result := _build_exact_result(model, propagation)) is not None:
        return result
    marginals = _get_marginals(propagation)
    mini_buckets = None
    with suppress(BudgetExhaustedError, TooLargeError):
        budget.charge(0)
        upper = min(upper, compute_directed_bound(model.factors))
        mini_buckets = MiniBuckets.create(model.factors, max_entries, budget)
        if mini_buckets is not None:
            mini_buckets.tighten()
            estimate = _sample_mini_buckets(model, mini_buckets)
            is_converged = propagation.status == Status.CONVERGED
            if estimate and (
                estimate.effective_count >= _MIN_EFFECTIVE_SAMPLES or not is_converged
            ):
                log_z, marginals, method = estimate.log_z, estimate.marginals, "importance_sampling"
            elif not is_converged:
                marginals, method = mini_buckets.compute_marginals(), "mini_buckets"
    upper = min(upper, math.inf if mini_buckets is None else mini_buckets.upper)
    status = propagation.status if method == "belief_propagation" else Status.CONVERGED
    return _build_result(
        model,
        log_z=min(max(log_z, bounds.lower), upper),
        lower=min(bounds.lower, upper),
        upper=upper,
        exact=False,
        method=method,
        status=Status.TIME_LIMIT if budget.is_past_deadline() else status,
        n_iter=propagation.n_iter,
        **marginals.get_result_fields(model),
    )


def _sample_mini_buckets(model: SparseModel, mini_buckets: MiniBuckets) -> SampledEstimate | None:
    """Return the importance sampling estimate, if enough samples are affordable and allowed."""
    factors = model.factors
    sample_work = (factors.n_labels[factors.scopes] + 10).sum() + 50 * factors.n_nodes
    n_samples = min(int(_SAMPLING_WORK / sample_work), _MAX_SAMPLES)
    return mini_buckets.sample(n_samples) if n_samples >= _MIN_SAMPLES else None


def _find_initial_labels(model: SparseModel, time_limit: float | None, threads: int) -> MapResult:
    """Return the result of a short ``minimize``, or raise ``InfeasibleError``."""
    result = run_minimize(model, WorkBudget(_MAP_WORK, compute_deadline(time_limit)), threads)
    if result.status == Status.INFEASIBLE:
        raise InfeasibleError
    if result.status == Status.STOPPED:
        raise KeyboardInterrupt
    return result


def sample_labelings(
    model: SparseModel,
    n_samples: int = 1,
    *,
    seed: int | np.random.Generator | None = None,
    max_entries: int = MAX_ENTRIES,
    n_sweeps: int = 10,
    progress: bool = False,
) -> Array:
    """Draw labelings from p(y) ∝ exp(−E(y)).

    If variable elimination needs at most ``max_entries`` table entries, the samples are exact and
    independent. Otherwise they come from one Gibbs chain, which starts at a labeling of low energy
    and discards its first 20 samples. The chain's samples are correlated, and strong couplings can
    keep the chain in one mode.

    Parameters
    ----------
    model : SparseModel
        A grid, graph or factor graph of any order.
    n_samples : int
        The number of labelings.
    seed : int or numpy.random.Generator, optional
        The source of randomness. Equal seeds give equal samples.
    max_entries : int
        The limit on the total size of the elimination's tables.
    n_sweeps : int
        The Gibbs sweeps over all variables between two samples.
    progress : bool
        Show progress on stderr.

    Returns
    -------
    numpy.ndarray
        int32 labels of shape ``(n_samples, *model.shape)``. Every sample has a finite energy.

    Raises
    ------
    FieldwiseError
        If an argument is invalid, or no labeling of finite energy is found.
    TooLargeError
        If the samples do not fit in the available memory.

    Examples
    --------
    >>> model = fw.GridModel(np.zeros((4, 5, 3)), fw.Potts(1))
    >>> fw.sample_labelings(model, 100, seed=0).shape
    (100, 4, 5)
    """
    shape = check_model(model, "sample_labelings").shape
    n_samples = validate_integer(n_samples, "n_samples")
    max_entries = validate_integer(max_entries, "max_entries", 1)
    n_sweeps = validate_integer(n_sweeps, "n_sweeps", 1)
    is_generator = seed is None or isinstance(seed, np.random.Generator)
    rng = np.random.default_rng(seed if is_generator else validate_integer(seed, "seed"))
    require_memory(28.0 * n_samples * math.prod(shape), "Sampling", "Lower n_samples.")
    try:
        with (
            suppress(TooLargeError),
            display_progress(progress, "sampling", budget := WorkBudget()),
        ):
            if (exact_model := ExactModel.create(model, max_entries, budget)) is not None:
                return exact_model.sample_labels(n_samples, rng).reshape(n_samples, *shape)
        solution = _find_initial_labels(model, None, resolve_thread_count(None))
    except InfeasibleError:
        raise FieldwiseError(
            "The model forbids every labeling, so it has no samples. "
            "Check its infinite costs, and that its evidence is possible."
        ) from None
    if solution.energy == math.inf:
        raise FieldwiseError(
            "No labeling of finite energy was found to start Gibbs sampling from, though one may "
            "exist. Raise max_entries to sample exactly."
        )
    samples = np.empty((n_samples, math.prod(shape)), np.int32)
    chain = generate_gibbs_samples(model.factors, solution.labels.reshape(-1), n_sweeps, rng)
    with progress_bar(progress, _BURN_IN_SAMPLES + n_samples, "Gibbs sampling") as advance:
        for index, sample in zip(range(-_BURN_IN_SAMPLES, n_samples), chain, strict=False):
            if index >= 0:
                samples[index] = sample
            advance(1)
    return samples.reshape(n_samples, *shape)
