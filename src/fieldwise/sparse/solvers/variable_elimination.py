"""Exact inference by variable elimination."""

import math
from typing import Any

from fieldwise.core.checks import validate_integer, validate_non_negative
from fieldwise.core.errors import FieldwiseError, TooLargeError
from fieldwise.core.results import Status
from fieldwise.sparse.arguments import check_model
from fieldwise.sparse.exact.budget import WorkBudget, display_progress
from fieldwise.sparse.exact.elimination import MAX_ENTRIES
from fieldwise.sparse.exact.exact_model import ExactModel, InfeasibleError
from fieldwise.sparse.exact.incumbent import Incumbent
from fieldwise.sparse.exact.results import EliminationResult
from fieldwise.sparse.model.base import SparseModel


def variable_elimination(
    model: SparseModel,
    *,
    temperature: float = 1.0,
    max_entries: int = MAX_ENTRIES,
    progress: bool = False,
) -> EliminationResult:
    """Compute the minimum, the marginals and log Z of ``model`` exactly.

    Evidence and arc consistency first remove labels and variables. The rest are eliminated one at
    a time, in an order with few table entries. Time and memory are proportional to that count,
    which is exponential in the model's treewidth.

    Parameters
    ----------
    model : SparseModel
        A grid, graph or factor graph.
    temperature : float
        The distribution is p(y) ∝ exp(−E(y) / temperature). With 0, only the minimum is computed.
    max_entries : int
        The limit on the total size of the intermediate tables. Each takes at most 8 bytes.
    progress : bool
        Show progress on stderr.

    Returns
    -------
    EliminationResult
        ``labels`` is an int32 array of shape ``model.shape`` with the minimum energy. The status is
        ``"optimal"`` or ``"infeasible"``. It is ``"converged"``, and ``exact`` is False, only if
        the costs span too many digits for float64 and the model is too large for exact integers.

    Raises
    ------
    FieldwiseError
        If an argument is invalid.
    TooLargeError
        If no order within ``max_entries`` is found, or the tables do not fit in memory.

    See Also
    --------
    minimize, compute_marginals : Use elimination where it is affordable, and other methods beyond.

    References
    ----------
    Dechter (1999), doi:10.1016/S0004-3702(99)00059-4.

    Examples
    --------
    >>> model = fw.GridModel([[[0, 5], [3, 0]]], fw.Potts(1))
    >>> result = fw.variable_elimination(model)
    >>> result.labels, result.energy, round(result.log_z, 4)
    (array([[0, 1]], dtype=int32), 1.0, -0.8568)
    """
    incumbent = Incumbent(check_model(model, "variable_elimination"))
    max_entries = validate_integer(max_entries, "max_entries", 1)
    temperature = validate_non_negative(temperature, "temperature")
    if not (temperature == 0 or 1e-100 <= temperature <= 1e100):
        raise FieldwiseError(
            f"temperature must be 0, or from 1e-100 to 1e100, not {temperature}.",
            parameter="temperature",
        )
    log_z = -math.inf if temperature else math.nan
    fields: dict[str, Any] = {"log_z": log_z, "lower": log_z, "upper": log_z, "exact": True}
    with display_progress(progress, "variable elimination", budget := WorkBudget()):
        try:
            if (exact_model := ExactModel.create(model, max_entries, budget)) is None:
                raise TooLargeError(
                    f"Variable elimination needs more than max_entries={max_entries:,} table "
                    "entries for this model. Raise it, or use the automatic solvers."
                )
            incumbent.offer(*exact_model.minimize(incumbent.compute_tolerance))
            if temperature:
                fields = exact_model.compute_distribution(temperature)
        except InfeasibleError:
            incumbent.lower_bound = math.inf
    result = incumbent.build_result(Status.CONVERGED, "variable_elimination")
    fields["exact"] &= result.status != Status.CONVERGED
    return EliminationResult(**vars(result), **fields)
