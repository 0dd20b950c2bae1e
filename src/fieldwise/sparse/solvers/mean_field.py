"""Naive mean field on a sparse model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.iteration import compute_deadline, run_iterations
from fieldwise.core.results import MarginalResult, Status
from fieldwise.sparse import arguments
from fieldwise.sparse.arguments import Order
from fieldwise.sparse.model import tables
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.factors import Factors, find_hard_factors
from fieldwise.sparse.propagation.coordinate_ascent import CoordinateAscent
from fieldwise.sparse.propagation.network_builder import require_network_memory
from fieldwise.sparse.propagation.rounding_error import RoundingErrorBound, prune_costs
from fieldwise.sparse.solvers.trws import trws

_SEED_ITERATIONS = 30


@dataclass(frozen=True, eq=False, kw_only=True)
class MeanFieldResult(MarginalResult):
    """The result of ``mean_field`` on a sparse model.

    ``marginals`` is a list of vectors if the nodes' label counts differ. ``objective`` always holds
    the free energy E_q[E] − H(q), at the start and after each sweep.
    """

    factors: Factors = field(repr=False)

    @property
    def bounds(self) -> Array:
        """The non-decreasing Gibbs lower bound on log Z, at the start and after each sweep."""
        assert self.objective is not None
        return -self.objective

    @property
    def lower_bound(self) -> float:
        """The final Gibbs bound, which equals log Z − KL(q ‖ p)."""
        return float(self.bounds[-1])

    @functools.cached_property
    def factor_marginals(self) -> Any:
        """For each edge, or factor on two or more variables, the product of their marginals."""
        factors = self.factors
        with np.errstate(divide="ignore", under="ignore"):
            logs = np.log(arguments.flatten_rows(self.marginals, "marginals")[0])
            sums = np.zeros(tables.compute_table_starts(factors)[-1])
            tables.add_vectors(factors, sums, logs[tables.index_scope_labels(factors)])
            return tables.split_by_factor(factors, np.exp(sums, out=sums))


def mean_field(
    model: SparseModel,
    *,
    max_iter: int = 200,
    tol: float = 1e-6,
    time_limit: float | None = None,
    init: Any = None,
    order: Order = None,
    objective: bool = True,
    callback: Callable[[MeanFieldResult], object] | None = None,
    progress: bool = False,
    threads: int | None = None,
) -> MeanFieldResult:
    """Run sequential mean field. ``fieldwise.mean_field`` documents the parameters.

    The objective is a by-product of a sweep, so it is recorded whatever ``objective`` says.
    """
    max_iter, tol = arguments.validate_limits(max_iter, tol, threads)
    deadline = compute_deadline(time_limit)
    require_network_memory(model.factors, "Mean field", network_count=0.7)
    error_bound = RoundingErrorBound(factors := prune_costs(model.factors))
    unary = tables.copy_unary_costs(factors)
    ascent = CoordinateAscent(factors, unary, arguments.resolve_node_order(order, model))
    if init is not None:
        start = arguments.build_initial_marginals(init, model)
    elif find_hard_factors(model.factors).any():
        start = compute_map_marginals(model, time_limit, threads)
    else:
        start = tables.softmax_rows(unary, factors.unary.starts, 1)
    free_energies: list[float] = []

    def record_objective(free_energy: float) -> None:
        free_energies.append(free_energy + error_bound.estimate_summation_error(free_energy))

    record_objective(ascent.start(start))

    def step() -> Status | None:
        free_energy, max_change = ascent.sweep()
        record_objective(free_energy)
        return Status.CONVERGED if tol and max_change <= tol else None

    def build_result(n_iter: int, status: Status) -> MeanFieldResult:
        marginals = ascent.get_marginals()
        return MeanFieldResult(
            tables.argmax_labels(factors, marginals).reshape(model.shape),
            tables.split_by_node(factors, model.shape, marginals),
            n_iter,
            status,
            np.array(free_energies),
            factors=factors,
        )

    return run_iterations(
        step,
        build_result,
        max_iter=max_iter,
        callback=callback,
        progress=progress,
        description="mean field",
        deadline=deadline,
    )


def compute_map_marginals(
    model: SparseModel, time_limit: float | None, threads: int | None
) -> Array:
    """Return the one-hot marginals of the labeling of ``trws``, which gets half of ``time_limit``.

    If its energy is finite, mean field started from it has a finite bound.
    """
    seconds = None if time_limit is None else time_limit / 2
    solution = trws(model, max_iter=_SEED_ITERATIONS, time_limit=seconds, threads=threads)
    return arguments.encode_one_hot(model.factors, solution.labels.reshape(-1))
