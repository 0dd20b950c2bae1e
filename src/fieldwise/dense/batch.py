"""A batch of images as one problem, for the torch and Triton back ends."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends import BackendSelection
from fieldwise.dense.backends.base import Backend
from fieldwise.dense.backends.torch.domain import MixedChannelsError
from fieldwise.dense.backends.torch.estimation import estimate_batch
from fieldwise.dense.backends.torch.preprocessing import BatchUnary, prepare_images
from fieldwise.dense.inputs import Inputs, Problem, calibrate_logits
from fieldwise.dense.mean_field import run_mean_field
from fieldwise.dense.model.axes import AxisLayout
from fieldwise.dense.model.compatibility import Compatibility
from fieldwise.dense.model.domain import TileContext, validate_spacing
from fieldwise.dense.model.estimation import Estimates
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.terms import Appearance, Smoothness, bind_terms
from fieldwise.dense.model.unary import PreparedUnary
from fieldwise.dense.refine import RefineResult

# The scores in one part of a batch. Parts from the host are smaller, so that several are in flight.
_MAX_DEVICE_SCORES, _MAX_HOST_SCORES = 2**28, 2**24
_N_TRANSFER_THREADS = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchInputs(Inputs):
    """Arrays of shape (images, *grid, channels or labels), read into one ``DeviceDomain``.

    For relative parameters, the problem has the multipliers, and its domain has the estimates.
    """

    stacked: ClassVar[bool] = True
    estimates: list[Estimates] = field(default_factory=list)
    """Filled by ``read``, if the parameters are relative."""

    def find_layout(self) -> AxisLayout:
        *score_grid, n_scores = np.shape(getattr(self, self.kind))
        grid, axis = tuple(np.shape(self.image)[:-1]), len(score_grid)
        return AxisLayout(grid, axis, False, axis, tuple(score_grid), n_scores, axis)

    @property
    def image_spacing(self) -> Array:
        return validate_spacing(self.spacing, len(np.shape(self.image)) - 2)

    def read(
        self,
        parameters: Parameters | None,
        backend: Backend,
        dtype: type = np.float32,
        tile: TileContext | None = None,
    ) -> Problem:
        parameters = self.resolve_parameters(parameters)
        if not parameters.relative:
            return super().read(parameters, backend, dtype)
        image, domain = self._read_image(parameters, backend, None)
        rows, _ = self.read_logits(parameters, backend, domain, dtype)
        self.estimates[:] = estimate_batch(rows.view(*domain.grid, -1), image, self.image_spacing)
        guides = prepare_images(image, self.estimates, rows.dtype)
        batch: Any = self._create_domain(domain.grid, guides, parameters, backend, None)
        batch.spatial_scales, batch.appearance_gains = np.array(
            [(estimates.stride, estimates.appearance_weight) for estimates in self.estimates]
        ).T
        rows = calibrate_logits(rows, parameters, backend)
        return Problem(batch, rows, parameters, len(domain.grid), None)

    def prepare_unary(self, problem: Problem, backend: Backend) -> Any:
        """Return the ``PreparedUnary`` or the ``BatchUnary`` of the result of ``read``."""
        rows, domain, parameters = problem.logits, problem.domain, problem.parameters
        if not parameters.relative:
            return PreparedUnary(rows, domain, parameters, backend.operations, overwrite=False)
        scores = rows.view(*domain.grid, -1)
        return BatchUnary(
            scores, self.estimates, self.image_spacing, parameters, backend.operations
        )


def can_batch(parameters: Parameters) -> bool:
    """Return whether ``BatchInputs`` supports ``parameters``."""
    has_preprocessing = (
        parameters.image_gain is not None
        or np.any(parameters.centering)
        or (parameters.score_gain, parameters.score_blur) != (1, 0)
    )
    are_standard = all(type(term) in (Smoothness, Appearance) for term in parameters.terms)
    return are_standard and (parameters.relative or not has_preprocessing)


def refine_batch(
    inputs: Inputs, parameters: Any, selection: BackendSelection
) -> RefineResult | None:
    """Refine the images along ``inputs.batch_axis`` together, and return the converted result.

    Returns None if they must be refined one at a time. That includes invalid inputs and a full
    device, so that an error describes one image, and is raised only if one image causes it.
    """
    if not isinstance(parameters, Parameters | None):
        return None
    parameters = inputs.resolve_parameters(parameters)
    if (
        not (can_batch(parameters) and _is_independent(parameters))
        or (batch := _stack_inputs(inputs)) is None
    ):
        return None
    layout, is_on_host = batch.find_layout(), selection.output_device is None
    max_scores = _MAX_HOST_SCORES if is_on_host else _MAX_DEVICE_SCORES
    size = max(max_scores // (math.prod(layout.grid[1:]) * max(layout.n_scores, 8)), 1)

    def refine_part(first: int) -> RefineResult:
        arrays = {
            name: getattr(batch, name)[first : first + size] for name in ("image", batch.kind)
        }
        part = replace(batch, **arrays, estimates=[])
        return selection.convert_result(_refine_together(part, parameters, selection.backend))

    # Each thread has its own CUDA stream, so one part's transfers overlap another's kernels.
    is_concurrent = is_on_host and selection.backend.device.type == "cuda"
    try:
        parts = parallel_map(
            refine_part, range(0, layout.grid[0], size), _N_TRANSFER_THREADS if is_concurrent else 1
        )
    except FieldwiseError, MixedChannelsError:
        return None
    return _join_parts(parts, inputs)


def _is_independent(parameters: Parameters) -> bool:
    """Return whether no image affects another, through a shared stopping test or damping."""
    n_labels = parameters.n_labels or 2
    compatibilities = (
        Compatibility.from_values(term.compatibility, n_labels) for term in parameters.terms
    )
    return not parameters.tol and not any(mu.curvature[1] for mu in compatibilities)


def _stack_inputs(inputs: Inputs) -> BatchInputs | None:
    """Return views of ``inputs`` with the batch axis first, or None if an option prevents that."""
    kind, layout = inputs.kind, inputs.find_layout()
    image, scores = inputs.image, getattr(inputs, kind)
    if (
        kind == "labels"
        or inputs.mask is not None
        or inputs.multilabel
        or layout.resize == "pad"
        or layout.batched
        or not all(type(array) is np.ndarray or torch.is_tensor(array) for array in (image, scores))
    ):
        return None
    image = _move_axes(image, inputs.batch_axis, layout.channel_axis)
    scores = _move_axes(scores, inputs.batch_axis, layout.label_axis)
    if len(image) != len(scores) or not len(image) or (kind == "energies" and layout.n_scores == 1):
        return None
    options = {
        name: getattr(inputs, name) for name in ("n_labels", "ignore", "spacing", "background")
    }
    return BatchInputs(image, **{kind: scores}, **options)


def _move_axes(array: Any, batch_axis: Any, last_axis: int | None) -> Any:
    """Move ``batch_axis`` first, then each image's ``last_axis`` last; None adds an axis."""
    moveaxis = torch.moveaxis if torch.is_tensor(array) else np.moveaxis
    array = moveaxis(array, batch_axis, 0)
    return (
        array[..., None]
        if last_axis is None
        else moveaxis(array, last_axis % (array.ndim - 1) + 1, -1)
    )


def _refine_together(batch: BatchInputs, parameters: Parameters, backend: Backend) -> RefineResult:
    with backend.enter_context():
        problem = batch.read(parameters, backend)
        unary, domain = batch.prepare_unary(problem, backend), problem.domain
        pairwise = bind_terms(parameters.terms, domain, unary.logits.shape[1])
        result = run_mean_field(
            unary.logits, domain, pairwise, parameters, backend, start=unary.start
        )
        absolute = tuple(estimates.apply(parameters) for estimates in batch.estimates)
    return RefineResult(**vars(result), parameters=absolute or (parameters,) * domain.grid[0])


def _join_parts(parts: list[RefineResult], inputs: Inputs) -> RefineResult:
    """Concatenate ``parts``, and put their axes where ``inputs`` has them."""
    namespace: Any = torch if torch.is_tensor(parts[0].labels) else np
    labels, marginals = (
        arrays[0] if len(arrays) == 1 else namespace.concatenate(arrays)
        for arrays in ([part.labels for part in parts], [part.marginals for part in parts])
    )
    batch_axis, n_axes = inputs.batch_axis or 0, labels.ndim - 1
    marginals = namespace.moveaxis(
        marginals, -1, inputs.find_layout().marginals_axis % (n_axes + 1) + 1
    )
    return replace(
        parts[0],
        labels=namespace.moveaxis(labels, 0, min(max(batch_axis, -n_axes - 1), n_axes)),
        marginals=namespace.moveaxis(marginals, 0, batch_axis),
        parameters=tuple(parameters for part in parts for parameters in part.parameters),
    )
