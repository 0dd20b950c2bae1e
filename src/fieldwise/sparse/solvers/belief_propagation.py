"""Belief propagation."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fieldwise.core.checks import Array, validate_non_negative
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.iteration import compute_deadline, run_iterations
from fieldwise.core.results import MarginalResult, Status
from fieldwise.sparse import arguments
from fieldwise.sparse.model import tables
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.duplicates import DeduplicatedFactors
from fieldwise.sparse.model.factors import Factors
from fieldwise.sparse.propagation.network_builder import (
    NetworkBuilder,
    index_messages,
    require_network_memory,
)
from fieldwise.sparse.propagation.rounding_error import RoundingErrorBound, prune_costs
from fieldwise.sparse.propagation.schedule import Schedule
from fieldwise.sparse.propagation.sweeps import MessagePasser
from fieldwise.sparse.search.arc_consistency import compute_feasible_unary

_MAX_INITIAL_COST = 30
"""The initial cost, in temperatures, of a label to which ``init`` gives no probability."""
_CHECK_INTERVAL = 10
"""Probabilities are compared every this many iterations, since that costs about one iteration."""
_EXTRAPOLATION_STEPS = 100


@dataclass(frozen=True, eq=False)
class PropagationState:
    """The messages of a run of belief propagation, from which its beliefs are derived."""

    model: DeduplicatedFactors
    unary: Array
    """The flat unary costs, after arc consistency."""
    temperature: float
    padded_messages: Array
    """The messages in the network's padded layout."""
    arc_starts: Array
    schedule: Schedule

    @functools.cached_property
    def messages(self) -> Array:
        """The flat messages from the merged factors, a vector per scope position."""
        return self.padded_messages[
            index_messages(self.model.factors, self.schedule, self.arc_starts)
        ]

    @functools.cached_property
    def nodes(self) -> Array:
        """The flat beliefs of the nodes: their unary costs plus their messages."""
        label_indices = tables.index_scope_labels(self.model.factors)
        return self.unary + np.bincount(label_indices, self.messages, len(self.unary))

    def compute_factor_beliefs(self) -> Array:
        """Return the flat belief table of each original factor, up to a constant."""
        factors = self.model.factors
        cavities = self.nodes[tables.index_scope_labels(factors)] - self.messages
        merged = tables.add_vectors(factors, tables.copy_weighted_tables(factors)[0], cavities)
        return merged[self.model.index_merged_entries()]


@dataclass(frozen=True, eq=False, kw_only=True)
class PropagationResult(MarginalResult):
    """The result of ``belief_propagation``.

    ``marginals`` is a list of vectors if the nodes' label counts differ.
    """

    free_energy: float
    """Bethe's estimate of −T log Σ exp(−E/T): of −log Z at temperature 1, and of min E at 0."""
    exact: bool
    """Whether the result is exact: the model is a forest, and no huge costs cancel."""
    state: PropagationState = field(repr=False)

    @property
    def log_z(self) -> float:
        """Bethe's estimate of log Σ exp(−E/T). It is exact on a forest, and otherwise no bound."""
        if not self.state.temperature:
            raise FieldwiseError("log_z needs a temperature above 0. At 0, see free_energy.")
        return -self.free_energy / self.state.temperature

    @functools.cached_property
    def factor_marginals(self) -> Any:
        """A table of probabilities for each edge, or each factor on two or more variables."""
        original, temperature = self.state.model.original, self.state.temperature
        starts = tables.compute_table_starts(original)
        marginals = tables.softmax_rows(self.state.compute_factor_beliefs(), starts, temperature)
        return tables.split_by_factor(original, marginals)

    @functools.cached_property
    def beliefs(self) -> Any:
        """Each node's costs plus its messages, less their minimum, shaped like ``marginals``."""
        model = self.state.model
        nodes = tables.subtract_row_minima(self.state.nodes, model.original.unary.starts)
        return tables.split_by_node(model.original, model.shape, nodes)

    @functools.cached_property
    def messages(self) -> Any:
        """``messages[f][k]`` is the vector that factor or edge f sends to its k-th variable."""
        model = self.state.model
        return tables.split_by_position(
            model.original, model.distribute_messages(self.state.messages)
        )


def belief_propagation(
    model: SparseModel,
    *,
    temperature: float = 1.0,
    damping: float = 0.25,
    max_iter: int = 200,
    tol: float = 1e-6,
    time_limit: float | None = None,
    init: Any = None,
    callback: Callable[[PropagationResult], object] | None = None,
    progress: bool = False,
    threads: int | None = None,
) -> PropagationResult:
    """Estimate the marginals of p(y) ∝ exp(−E(y) / temperature) by loopy belief propagation.

    On a forest one iteration gives the exact answer. With loops the result is an approximation, and
    the messages may not converge.

    Parameters
    ----------
    model : SparseModel
        A grid, graph or factor graph.
    temperature : float
        1 is sum-product. 0 is min-sum, where ``beliefs`` are min-marginals up to a constant.
    damping : float
        The weight of a message's previous value in its update, in [0, 1). Ignored on forests.
    max_iter : int
        The iteration limit. An iteration updates each message once, in a backward and a forward
        pass.
    tol : float
        Stop when no probability changes by more than ``tol`` in an undamped iteration, or when
        ``abs(new - old) <= tol * (old + temperature)`` for every message. With 0, run until
        ``max_iter``.
    time_limit : float, optional
        Stop after the iteration in which this many seconds have passed.
    init : PropagationResult or array_like, optional
        A result whose messages are resumed, or marginals or labels to bias the messages toward.
    callback : callable, optional
        Called with the current result after each iteration. A true return value stops the solver.
    progress : bool
        Show a progress bar on stderr.
    threads : int, optional
        Accepted for uniformity with other solvers. The passes are sequential.

    Returns
    -------
    PropagationResult
        ``marginals`` has shape ``(*model.shape, n_labels)``, and ``labels`` holds each node's most
        probable label. At temperature 0 ties are broken jointly, so that on a forest ``labels`` has
        the minimum energy.

    Raises
    ------
    FieldwiseError
        If an argument is invalid, or arc consistency proves that every labeling is forbidden.
    TooLargeError
        If the messages do not fit in the available memory.

    See Also
    --------
    compute_marginals : Computes exact marginals where that is affordable.

    References
    ----------
    Kschischang, Frey and Loeliger (2001), doi:10.1109/18.910572.

    Examples
    --------
    >>> model = fw.GraphModel([[0, 2], [0, 0]], [[0, 1]], fw.Potts(1))
    >>> fw.belief_propagation(model).marginals.round(2)
    array([[0.88, 0.12],
           [0.68, 0.32]])
    """
    arguments.check_model(model, "belief_propagation")
    require_network_memory(model.factors, "Belief propagation")
    merged = DeduplicatedFactors(model)
    max_iter, tol = arguments.validate_limits(max_iter, tol, threads)
    deadline = compute_deadline(time_limit)
    temperature = validate_non_negative(temperature, "temperature")
    if not (temperature == 0 or 1e-100 <= temperature <= 1e100):
        raise FieldwiseError(f"temperature must be 0, or from 1e-100 to 1e100, not {temperature}.")
    if (damping := validate_non_negative(damping, "damping")) >= 1:
        raise FieldwiseError(f"damping must be below 1, not {damping}.")
    factors, unary = merged.factors, compute_feasible_unary(merged.factors)
    schedule = Schedule(factors)
    passes = MessagePasser(builder := NetworkBuilder(factors, unary, schedule, temperature))
    unit, total = temperature or _compute_cost_unit(factors), 0.0
    if init is not None:
        messages = _build_initial_messages(init, model, builder, unit)
        if not schedule.is_forest:
            passes.resume(messages)

    iteration_counter, previous_beliefs = itertools.count(1), None

    def step() -> Status | None:
        nonlocal total, previous_beliefs
        total, max_change = passes.iterate(0 if schedule.is_forest else damping, tol)
        if schedule.is_forest or (tol and max_change <= tol * unit):
            return Status.CONVERGED
        # Around zeros, messages can diverge while the probabilities converge.
        if previous_beliefs is not None:
            change = _estimate_change(previous_beliefs, passes.get_beliefs(), builder, damping)
            if change <= tol:
                return Status.CONVERGED
        is_due = tol and temperature and next(iteration_counter) % _CHECK_INTERVAL == 0
        previous_beliefs = passes.get_beliefs() if is_due else None
        return None

    def build_result(n_iter: int, status: Status) -> PropagationResult:
        free_energy, marginals = passes.summarize(total)
        labels = tables.argmax_labels(factors, marginals) if temperature else passes.decode()
        padded_messages = passes.messages if callback is None else passes.messages.copy()
        return PropagationResult(
            labels.reshape(model.shape),
            tables.split_by_node(factors, model.shape, marginals),
            n_iter,
            status,
            free_energy=free_energy,
            exact=schedule.is_forest
            and n_iter > 0
            and RoundingErrorBound(prune_costs(model.factors)).is_accurate(free_energy),
            state=PropagationState(
                merged, unary, temperature, padded_messages, builder.network.arc_starts, schedule
            ),
        )

    return run_iterations(
        step,
        build_result,
        max_iter=max_iter,
        callback=callback,
        progress=progress,
        description="belief propagation",
        deadline=deadline,
    )


def _estimate_change(
    previous: Array, beliefs: Array, builder: NetworkBuilder, damping: float
) -> float:
    """Return the maximum change of a probability per undamped iteration.

    The last change of the flat ``beliefs`` is extrapolated, so that a label whose probability is
    still negligible, but rising quickly, does not count as converged.
    """
    step = np.subtract(beliefs, previous, out=np.zeros_like(beliefs), where=beliefs < np.inf)
    current, extrapolated = (
        tables.softmax_rows(costs, builder.factors.unary.starts, builder.temperature)
        for costs in (beliefs, beliefs + step * (_EXTRAPOLATION_STEPS / (1 - damping)))
    )
    change = float(np.abs(extrapolated - current).max())
    # A large change has saturated, so it cannot be scaled back to one iteration.
    return change if change > 0.1 else change / _EXTRAPOLATION_STEPS


def _compute_cost_unit(factors: Factors) -> float:
    """Return the scale of ``tol`` at temperature 0: 1, or the maximum cost range if less."""
    max_weight = np.abs(factors.weights[factors.weights < np.inf]).max(initial=0)
    return (
        min(max(factors.unary.cost_range, float(max_weight) * factors.tables.cost_range), 1.0)
        or 1.0
    )


def _build_initial_messages(
    init: Any, model: SparseModel, builder: NetworkBuilder, unit: float
) -> Array:
    """Return the padded messages of the result ``init``, or ones that encode its marginals."""
    messages, factors = np.zeros(builder.network.arc_starts[-1]), builder.factors
    if isinstance(init, PropagationResult):
        previous = init.state.model.factors
        if np.array_equal(previous.scopes, factors.scopes) and len(
            init.state.padded_messages
        ) == len(messages):
            return init.state.padded_messages
    marginals = arguments.build_initial_marginals(init, model)
    costs = -np.log(np.maximum(marginals, np.exp(-_MAX_INITIAL_COST))) * unit
    label_indices = tables.index_scope_labels(factors)
    messages[builder.index_messages()] = (
        costs[label_indices] / np.bincount(label_indices)[label_indices]
    )
    return messages
