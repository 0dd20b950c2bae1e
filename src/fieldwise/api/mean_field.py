"""``mean_field``: the choice between the dense and the sparse algorithm."""

from collections.abc import Callable
from typing import Any, overload

from numpy.typing import ArrayLike

from fieldwise.core.errors import FieldwiseError
from fieldwise.core.results import MarginalResult
from fieldwise.dense import mean_field as dense
from fieldwise.dense.crf import DenseCRF
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.solvers import mean_field as sparse


@overload
def mean_field(
    model: DenseCRF,
    *,
    max_iter: int | None = None,
    tol: float | None = None,
    init: ArrayLike | MarginalResult | None = None,
    objective: bool | None = None,
    callback: Callable[[Any], object] | None = None,
    progress: bool = False,
    threads: int | None = None,
    update: str | None = None,
    filter: str | None = None,
    backend: str | None = None,
    device: Any = None,
) -> MarginalResult: ...
@overload
def mean_field(
    model: SparseModel,
    *,
    max_iter: int | None = None,
    tol: float | None = None,
    time_limit: float | None = None,
    init: ArrayLike | MarginalResult | None = None,
    objective: bool | None = None,
    callback: Callable[[Any], object] | None = None,
    progress: bool = False,
    threads: int | None = None,
    order: Any = None,
) -> sparse.MeanFieldResult: ...
def mean_field(
    model: DenseCRF | SparseModel,
    *,
    max_iter: int | None = None,
    tol: float | None = None,
    time_limit: float | None = None,
    init: ArrayLike | MarginalResult | None = None,
    objective: bool | None = None,
    callback: Callable[[Any], object] | None = None,
    progress: bool = False,
    threads: int | None = None,
    update: str | None = None,
    filter: str | None = None,
    backend: str | None = None,
    device: Any = None,
    order: Any = None,
) -> MarginalResult:
    """Approximate the marginals of ``model`` by a product of independent distributions.

    A dense CRF updates all its variables at once. A grid, graph or factor graph updates one at a
    time [3], which never lowers the Gibbs bound on log Z but may end at a local optimum.

    Parameters
    ----------
    model : DenseCRF, GridModel, GraphModel or FactorGraph
    max_iter, tol : optional
        Stop after ``max_iter`` iterations or, if ``tol`` > 0, once no marginal changes by more. By
        default 5 and 0 for a dense CRF, and 200 and 1e-6 for a sparse model.
    time_limit : float, optional
        Sparse only: stop after this many seconds.
    init : array or MarginalResult, optional
        Marginals, labels or an earlier result to start from. By default softmax(-unary), but a
        sparse model with infinite costs in its factors starts from the labeling of ``trws``.
    objective : bool, optional
        Record the objective at each iteration: the relaxed one for ``"concave"``, otherwise the
        free energy, KL(Q ‖ p) - log Z. A sparse model always records it.
    callback : callable, optional
        Called with the current result after each iteration. If it returns a true value, stop.
    progress : bool
        Show a progress bar on stderr.
    threads : int, optional
        By default every core; a sparse model's sweeps use one. The result does not depend on it.
    update : {"concave", "cccp", "parallel"}, optional
        Dense only. ``"concave"``, the default, never raises the relaxed objective [2], and is what
        pydensecrf runs. ``"cccp"`` never raises the free energy. ``"parallel"`` is the update of
        [1], which can oscillate. The guarantees need a symmetric kernel, which the lattice only
        approximates. A compatibility that would break them is damped.
    filter : {"lattice", "exact"}, optional
        Dense only. ``"lattice"``, the default, takes linear time, in float32. ``"exact"`` takes
        quadratic time, in float64.
    backend, device : optional
        Dense only, as for ``refine``.
    order : array of shape (n_nodes,), optional
        Sparse only: the nodes in the order in which a sweep visits them.

    Returns
    -------
    MarginalResult or MeanFieldResult
        ``labels`` has the model's shape, and ``marginals`` has a label axis after it. A sparse
        model's result also has ``lower_bound``, ``bounds`` and ``factor_marginals``.

    Raises
    ------
    FieldwiseError
        If an argument is invalid, or applies only to the other kind of model.

    References
    ----------
    [1] Krähenbühl and Koltun (2011), arXiv:1210.5644.
    [2] Krähenbühl and Koltun (2013), Parameter learning and convergent inference for dense
       random fields, ICML.
    [3] Wainwright and Jordan (2008), doi:10.1561/2200000001, section 5.

    Examples
    --------
    >>> crf = fw.DenseCRF([[0, 3], [0.5, 0], [0, 3]], [fw.Smoothness(2, 4)])
    >>> mean_field(crf, max_iter=10).labels
    array([0, 0, 0], dtype=int32)
    """
    if not isinstance(model, DenseCRF | SparseModel):
        raise FieldwiseError(
            "model must be a DenseCRF, GridModel, GraphModel or FactorGraph, "
            f"not {type(model).__name__}.",
            parameter="model",
        )
    common = _drop_unset(max_iter=max_iter, tol=tol, init=init, objective=objective)
    common |= {"callback": callback, "progress": progress, "threads": threads}
    dense_options = _drop_unset(update=update, filter=filter, backend=backend, device=device)
    sparse_options = _drop_unset(order=order, time_limit=time_limit)
    for name in sparse_options if isinstance(model, DenseCRF) else dense_options:
        raise FieldwiseError(
            f"{name} does not apply to a {type(model).__name__}. Omit it.", parameter=name
        )
    if isinstance(model, DenseCRF):
        return dense.mean_field(model, **common, **dense_options)
    return sparse.mean_field(model, **common, **sparse_options)


def _drop_unset(**options: Any) -> dict[str, Any]:
    """Return the ``options`` that are not None, so that each algorithm applies its own defaults."""
    return {name: value for name, value in options.items() if value is not None}
