"""``minimize``: the choice and the schedule of the solvers of the minimum energy."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, validate_non_negative
from fieldwise.core.errors import TooLargeError
from fieldwise.core.iteration import compute_deadline
from fieldwise.core.memory import require_memory
from fieldwise.core.results import MapResult, Status
from fieldwise.core.threads import resolve_thread_count
from fieldwise.sparse.arguments import check_model
from fieldwise.sparse.exact.block_moves import BlockMoves
from fieldwise.sparse.exact.budget import BudgetExhaustedError, WorkBudget, display_progress
from fieldwise.sparse.exact.elimination import MAX_ENTRIES
from fieldwise.sparse.exact.exact_model import ExactModel, InfeasibleError
from fieldwise.sparse.exact.gap_closing import GapCloser
from fieldwise.sparse.exact.incumbent import Incumbent
from fieldwise.sparse.model.assembly import SMALLER_MODEL_HINT
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.tables import argmax_labels, copy_unary_costs
from fieldwise.sparse.model.topology import is_forest
from fieldwise.sparse.search.expansion import improve_by_expansion
from fieldwise.sparse.search.flow_network import get_grid
from fieldwise.sparse.solvers.alpha_expansion import alpha_expansion
from fieldwise.sparse.solvers.binary_cut import minimize_by_cut
from fieldwise.sparse.solvers.trws import trws

_DEFAULT_WORK = 4e9
"""The budget at ``effort=1``: several seconds."""
_FIRST_SEARCH_WORK = 6e8
_BLOCK_MOVE_WORK = 1e9
_SMALL_NODE_COUNT = 1000
"""Up to this size, the setup of ``trws`` takes longer than most proofs.

For higher orders the limit is larger, as the search cannot start from the messages of ``trws``.
"""
_BYTES_PER_FACTOR = 64
"""The temporary arrays that summarize the costs and evaluate a labeling."""
_CHEAP_ENTRIES = 200_000
_BLOCK_ENTRIES = 500_000
_MAX_FAILED_PASSES = 3
_MAX_EXPANSION_CYCLES = 10
_FIRST_ITERATIONS, _LATER_ITERATIONS = 100, 400
_WORK_PER_MESSAGE = 20
"""The least work that a search spends on each label of each scope position."""


def minimize(
    model: SparseModel,
    *,
    time_limit: float | None = None,
    effort: float = 1.0,
    init: MapResult | ArrayLike | None = None,
    progress: bool = False,
    threads: int | None = None,
) -> MapResult:
    """Find a labeling of minimum energy, with a proof where one is within reach.

    A binary submodular model is solved by a minimum cut, and one of small treewidth by variable
    elimination. Any other gets TRW-S, and then elimination or branch and bound on the regions that
    TRW-S leaves undecided. Expansion moves and exact block moves improve the labeling.

    When the budget or ``time_limit`` runs out, or on Ctrl-C, the result has the best labeling so
    far and a true lower bound.

    Parameters
    ----------
    model : SparseModel
        A grid, graph or factor graph of any order.
    time_limit : float, optional
        Search for this many seconds, in place of the budget. The step that is running finishes
        first, as does the compilation of kernels on first use.
    effort : float
        Scales the default budget for the search that follows TRW-S, which is several seconds. The
        budget is counted in operations, so results repeat on any machine.
    init : array_like or MapResult, optional
        A labeling of shape ``model.shape``. The result is at least as good.
    progress : bool
        Show the method, the energy and the lower bound on stderr.
    threads : int, optional
        The threads of TRW-S; by default every core. The result does not depend on it.

    Returns
    -------
    MapResult
        ``labels`` is an int32 array of shape ``model.shape``, and ``lower_bound <= minimum <=
        energy``. ``method`` lists the algorithms that ran, joined by ``+``. ``status`` is
        ``"optimal"`` or ``"infeasible"`` if that is proved. Otherwise it is ``"max_iter"`` if the
        budget ran out, ``"time_limit"``, ``"stopped"`` after Ctrl-C, or ``"stalled"`` if no method
        can make progress. ``history`` has an entry for each improvement.

    Raises
    ------
    FieldwiseError
        If an argument is invalid.
    TooLargeError
        If the messages of TRW-S do not fit in the available memory.

    See Also
    --------
    trws, variable_elimination, alpha_expansion : The individual algorithms.

    Examples
    --------
    >>> model = fw.GridModel([[[0, 5, 2], [3, 0, 2]]], fw.Potts(2))
    >>> result = fw.minimize(model)
    >>> result.labels, result.energy, result.status.value
    (array([[0, 1]], dtype=int32), 2.0, 'optimal')
    """
    check_model(model, "minimize")
    deadline, threads = compute_deadline(time_limit), resolve_thread_count(threads)
    work = _DEFAULT_WORK * validate_non_negative(effort, "effort")
    labels = init.labels if isinstance(init, MapResult) else init
    initial = None if labels is None else model.validate_labels(labels, "init")
    budget = WorkBudget(work if time_limit is None else math.inf, deadline)
    return run_minimize(model, budget, threads, initial, progress)


def run_minimize(
    model: SparseModel,
    budget: WorkBudget,
    threads: int,
    initial: Array | None = None,
    progress: bool = False,
) -> MapResult:
    """Run ``minimize`` on validated arguments; ``initial`` is a flat labeling."""
    schedule = _Schedule(model, budget, threads)
    try:
        if (cut := minimize_by_cut(model, budget.deadline)) is not None:
            if cut.status in (Status.OPTIMAL, Status.INFEASIBLE):
                return cut
            schedule.incumbent.offer_result(cut)
        factor_count = len(model.factors.terms)
        job = f"Minimizing a model of {factor_count:,} factors"
        require_memory(_BYTES_PER_FACTOR * factor_count, job, SMALLER_MODEL_HINT)
        if initial is not None:
            schedule.incumbent.offer(initial)
        with display_progress(progress, "minimize", budget, schedule.describe_state):
            status = schedule.run()
    except KeyboardInterrupt:
        status = Status.STOPPED
    except InfeasibleError:
        status, schedule.incumbent.lower_bound = Status.INFEASIBLE, math.inf
    return schedule.build_result(status)


class _Schedule:
    """Runs solvers on one model until one proves its result. Each starts from ``incumbent``."""

    def __init__(self, model: SparseModel, budget: WorkBudget, threads: int) -> None:
        self._model, self._budget, self._threads = model, budget, threads
        self.incumbent, self._methods = Incumbent(model), list[str]()
        self._trws_result: MapResult | None = None
        self._gap_closer: GapCloser | None = None

    def describe_state(self) -> str:
        energy, bound = self.incumbent.evaluation.energy, self.incumbent.lower_bound
        return ", ".join([*self._methods[-1:], f"energy {energy:.10g}", f"bound {bound:.10g}"])

    def build_result(self, status: Status) -> MapResult:
        incumbent = self.incumbent
        if not incumbent.is_proved and incumbent.lower_bound == -math.inf:
            factors = self._model.factors
            incumbent.offer(argmax_labels(factors, -copy_unary_costs(factors)))
            incumbent.raise_bound(incumbent.statistics.to_lower_bound(0))
        return incumbent.build_result(status, "+".join(dict.fromkeys(self._methods)))

    def run(self) -> Status:
        """Return the status that applies if nothing is proved."""
        try:
            for step in self._generate_steps():
                step()
                if self.incumbent.is_proved:
                    break
        except BudgetExhaustedError as error:
            if self._trws_result is None and not self.incumbent.is_proved:
                self._run_trws(_FIRST_ITERATIONS)
            return error.status
        return Status.TIME_LIMIT if self._budget.is_past_deadline() else Status.STALLED

    def _generate_steps(self) -> Iterator[Callable[[], None]]:
        node_count = math.prod(self._model.shape)
        is_small = node_count <= _SMALL_NODE_COUNT * (1 if self._model.is_pairwise else 10)
        if is_small:
            yield partial(self._eliminate, _CHEAP_ENTRIES)
            # One pass of TRW-S solves a forest, without a table for each factor.
            if not is_forest(self._model.factors):
                yield partial(self._close_gap, _FIRST_SEARCH_WORK, may_branch=True)
        yield partial(self._run_trws, _FIRST_ITERATIONS)
        if not is_small:
            yield partial(self._expand, max_cycles=1)
            yield partial(self._close_gap, _FIRST_SEARCH_WORK, may_branch=False)
        yield partial(self._expand, max_cycles=_MAX_EXPANSION_CYCLES)
        yield self._restart_expansion
        yield partial(self._eliminate, MAX_ENTRIES)
        if self._gap_closer is None or not self._gap_closer.is_reduced:
            yield self._move_blocks
            if not is_small:
                yield self._resume_trws
        # A large model that does not decompose is rarely proved, so it takes a time limit to try.
        may_branch = node_count <= 3 * _SMALL_NODE_COUNT or self._budget.deadline < math.inf
        yield partial(self._close_gap, math.inf, may_branch=may_branch)

    def _eliminate(self, max_entries: int) -> None:
        self._methods.append("variable_elimination")
        with suppress(TooLargeError):
            if (
                exact_model := ExactModel.create(self._model, max_entries, self._budget)
            ) is not None:
                self.incumbent.offer(*exact_model.minimize(self.incumbent.compute_tolerance))
                return
        self._methods.pop()

    def _run_trws(self, max_iter: int) -> None:
        latest: list[MapResult] = []

        def observe(result: MapResult) -> None:
            latest[:] = [result]
            self._budget.on_charge()

        self._methods.append("trws")
        try:
            latest[:] = [
                trws(
                    self._model,
                    max_iter=max_iter,
                    init=self._trws_result,
                    time_limit=self._budget.get_remaining_seconds(),
                    callback=observe,
                    threads=self._threads,
                )
            ]
        finally:
            if latest:
                self._trws_result = latest[0]
                self.incumbent.offer_result(latest[0])

    def _resume_trws(self) -> None:
        """Improve the messages, if they were still moving, and start the search again from them."""
        if self._trws_result is not None and self._trws_result.status == Status.MAX_ITER:
            self._budget.charge(0)
            self._gap_closer = None
            self._run_trws(_LATER_ITERATIONS)

    def _expand(self, max_cycles: int) -> None:
        model, incumbent = self._model, self.incumbent
        if model.is_pairwise and incumbent.evaluation.energy < math.inf:
            self._methods.append("alpha_expansion")

            def should_stop() -> bool:
                self._budget.on_charge()
                return self._budget.is_past_deadline()

            incumbent.offer(
                improve_by_expansion(
                    model.graph, incumbent.labels, get_grid(model), max_cycles, should_stop
                )
            )

    def _restart_expansion(self) -> None:
        """Run ``alpha_expansion`` from its own start, which can end in a better local minimum."""
        if self._model.is_pairwise:
            self._budget.charge(0)
            result = alpha_expansion(
                self._model,
                time_limit=self._budget.get_remaining_seconds(),
                callback=lambda _: self._budget.on_charge(),
                threads=self._threads,
            )
            self.incumbent.offer(result.labels.reshape(-1))

    def _move_blocks(self) -> None:
        self._methods.append("block_moves")
        budget, labels, failure_count = self._budget, self.incumbent.labels.copy(), 0
        moves = BlockMoves(self._model.factors, _BLOCK_ENTRIES, np.random.default_rng(0), budget)
        try:
            with budget.limit_work(_BLOCK_MOVE_WORK):
                while failure_count < _MAX_FAILED_PASSES:
                    failure_count = 0 if moves.run_pass(labels) else failure_count + 1
        finally:
            self.incumbent.offer(labels)

    def _close_gap(self, max_work: float, *, may_branch: bool) -> None:
        factors, budget = self._model.factors, self._budget
        budget.charge(0)
        if self._gap_closer is None:
            if _WORK_PER_MESSAGE * factors.n_labels[factors.scopes].sum() > budget.limit:
                return
            with suppress(TooLargeError):
                self._gap_closer = GapCloser(factors, self.incumbent, self._trws_result, budget)
        if self._gap_closer is not None:
            self._methods.append("branch_and_bound")
            self._gap_closer.run(max_work, may_branch=may_branch)
