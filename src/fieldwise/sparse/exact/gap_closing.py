"""Branch and bound on a user's model, which closes the gap that TRW-S leaves."""

import math

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.results import MapResult
from fieldwise.sparse.exact.branch_and_bound import BranchAndBound
from fieldwise.sparse.exact.budget import WorkBudget
from fieldwise.sparse.exact.dual import Dual, remove_offsets
from fieldwise.sparse.exact.elimination import EPSILON
from fieldwise.sparse.exact.exact_model import InfeasibleError
from fieldwise.sparse.exact.incumbent import Incumbent
from fieldwise.sparse.model.factors import Factors, find_hard_factors
from fieldwise.sparse.model.optimality import remove_unreachable_costs
from fieldwise.sparse.results import TrwsResult
from fieldwise.sparse.search.arc_consistency import forbid_unsupported
from fieldwise.sparse.trw.messages import export_messages

_TOLERANCE_FRACTION = 0.9
"""The rest of the tolerance is left for the rounding of the final comparison."""
_REPORT_WORK = 10**8


class GapCloser:
    """A resumable search that exchanges labelings and bounds with ``incumbent``.

    It starts from the messages of ``trws_result``, if that is given and ``factors`` is pairwise.
    """

    def __init__(
        self,
        factors: Factors,
        incumbent: Incumbent,
        trws_result: MapResult | None,
        budget: WorkBudget,
    ) -> None:
        self._incumbent, self._budget = incumbent, budget
        supported = forbid_unsupported(factors) if find_hard_factors(factors).any() else factors
        if supported is None or factors.constant == math.inf:
            raise InfeasibleError
        dual, order = Dual(remove_offsets(remove_unreachable_costs(supported)), budget), None
        if isinstance(trws_result, TrwsResult) and factors.is_pairwise:
            messages = dual.arrays.messages
            order = export_messages(trws_result, messages, dual.arrays.message_starts)
            np.negative(messages, out=messages)
        self._search = BranchAndBound(
            dual.start(order),
            incumbent.labels,
            self._compute_tolerance,
            is_converged=order is not None,
        )

    @property
    def is_finished(self) -> bool:
        return self._search.is_finished

    @property
    def is_reduced(self) -> bool:
        """Whether the search is under way and confined to the open components of the model."""
        return not (self._search.is_finished or self._search.has_branched)

    def _compute_tolerance(self, labels: Array) -> float:
        return _TOLERANCE_FRACTION * self._incumbent.compute_tolerance(labels)

    def run(self, max_work: float, *, may_branch: bool = True) -> None:
        """Search until a proof, or until ``max_work`` more is spent. The budget may interrupt.

        Without ``may_branch``, also stop when the model as a whole would have to be split.
        """
        search, budget = self._search, self._budget
        search.offer(self._incumbent.labels)
        end, next_report = budget.spent + max_work, budget.spent + _REPORT_WORK
        try:
            while not search.is_finished and budget.spent < end:
                if search.has_branched and not may_branch:
                    break
                search.advance()
                if budget.spent >= next_report:
                    next_report = budget.spent + _REPORT_WORK
                    self._report()
        finally:
            self._report()

    def _report(self) -> None:
        search = self._search
        if search.lower_bound == math.inf:
            self._incumbent.raise_bound(math.inf)
        elif search.energy < math.inf:
            rounding_error = 4 * EPSILON * abs(search.energy)
            self._incumbent.offer(
                search.labels, search.energy - search.lower_bound + rounding_error
            )
