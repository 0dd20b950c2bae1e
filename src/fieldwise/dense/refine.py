"""Refinement of one image's segmentation on a back end."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_real_array
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.results import MarginalResult, Status
from fieldwise.core.tensors import get_namespace
from fieldwise.dense.backends.base import Backend
from fieldwise.dense.backends.filter_cache import FilterCache
from fieldwise.dense.inputs import Inputs, calibrate_logits, unstack
from fieldwise.dense.mean_field import read_init, run_mean_field
from fieldwise.dense.model.domain import Domain, TileContext
from fieldwise.dense.model.hard_labels import fill_unreached
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.terms import bind_terms
from fieldwise.dense.model.unary import PreparedUnary

type Init = ArrayLike | MarginalResult | None


@dataclass(frozen=True, eq=False, kw_only=True)
class RefineResult(MarginalResult):
    """The result of ``refine``: a ``MarginalResult``, and the model that produced it."""

    parameters: Any = field(repr=False)
    """The absolute ``Parameters`` that reproduce this result. For a batch, a tuple of them."""
    class_ids: Array | None = None
    """If sparse ids in ``labels=`` were renumbered, the id of each channel of ``marginals``."""


def refine_inputs(
    inputs: Inputs,
    parameters: Parameters | None,
    backend: Backend,
    tile: TileContext | None = None,
    *,
    init: Init = None,
    callback: Callable[[RefineResult], object] | None = None,
    progress: bool = False,
) -> RefineResult:
    """Refine one image, or one ``tile`` of it. The result holds the back end's own arrays."""
    parameters, channels = inputs.resolve_parameters(parameters), inputs.split_channels()
    results: list[RefineResult] = []
    with backend.enter_context():
        if inputs.multilabel and parameters.relative:
            parameters = inputs.estimate(parameters, backend).apply(parameters)
        domain, rows, parameters, axis, is_unknown = channels[0].read(
            parameters, backend, tile=tile
        )
        pairwise = bind_terms(parameters.terms, domain, rows.shape[1])
        filter_cache = FilterCache() if inputs.multilabel else None

        def convert(result: MarginalResult) -> RefineResult:
            result = result.map_marginals(
                lambda array: get_namespace(array).moveaxis(array, -1, axis)
            )
            return RefineResult(**vars(result), parameters=parameters)

        for channel, channel_init in zip(channels, _split_init(init, inputs), strict=True):
            if results:
                rows = channel.read_logits(parameters, backend, domain, tile=tile)[0]
                rows = calibrate_logits(rows, parameters, backend)
            unary = PreparedUnary(rows, domain, parameters, backend.operations, overwrite=True)
            start = unary.start
            if channel_init is not None:
                start = _read_init(channel_init, unary.logits, domain, axis, backend)
            result = run_mean_field(
                unary.logits,
                domain,
                pairwise,
                parameters,
                backend,
                start=start,
                filter_cache=filter_cache,
                callback=None if callback is None else lambda current: callback(convert(current)),
                progress=progress,
            )
            if is_unknown is not None:
                fill_unreached(result.labels, result.marginals, is_unknown, domain)
            results.append(convert(result))
    if not inputs.multilabel:
        return results[0]
    foregrounds = [replace(result, marginals=result.marginals[..., 1]) for result in results]
    axis = inputs.get_tile_layout(tile).marginals_axis
    return stack_results(foregrounds, axis, axis)


def stack_results(
    results: list[RefineResult], labels_axis: int, marginals_axis: int
) -> RefineResult:
    """Stack the arrays of independent ``results`` along new axes.

    ``n_iter`` is their maximum, and ``status`` is ``"converged"`` only if all of them converged.
    """
    namespace = get_namespace(results[0].labels)
    statuses = {result.status for result in results}
    return replace(
        results[0],
        labels=namespace.stack([result.labels for result in results], labels_axis),
        marginals=namespace.stack([result.marginals for result in results], marginals_axis),
        n_iter=max(result.n_iter for result in results),
        status=min(statuses, key=[Status.STOPPED, Status.MAX_ITER, Status.CONVERGED].index),
    )


def _split_init(init: Init, inputs: Inputs) -> list[Any]:
    """Return the ``init`` of each of ``inputs.split_channels()``."""
    if not inputs.multilabel:
        return [init]
    if init is None:
        return [None] * len(inputs.split_channels())
    layout = inputs.find_layout()
    values = as_real_array(init.marginals if isinstance(init, MarginalResult) else init, "init")
    axis = layout.marginals_axis
    if values.shape != (expected := (*layout.grid[:axis], layout.n_scores, *layout.grid[axis:])):
        raise FieldwiseError(
            f"init has shape {values.shape}, expected {expected}: a probability for each channel.",
            parameter="init",
        )
    foregrounds = unstack(values.astype(np.float32), axis, "init")
    return [np.stack([1 - foreground, foreground], -1) for foreground in foregrounds]


def _read_init(init: Any, logits: Any, domain: Domain, label_axis: int, backend: Backend) -> Any:
    """Return the back-end rows of logits of ``init``, which forbid what ``logits`` forbid."""
    values = as_real_array(init.marginals if isinstance(init, MarginalResult) else init, "init")
    if values.ndim > len(domain.grid):
        values = np.moveaxis(values, label_axis, -1)
    marginals = read_init(values, domain.grid, logits.shape[1])
    start = backend.compute_unary_logits(
        backend.as_array(marginals, "init"),
        "init",
        domain,
        sigmoid=False,
        dtype=np.float32,
        floor=float(np.finfo(np.float32).tiny),
    )
    start[logits == -np.inf] = -np.inf
    return start
