"""One differentiable run of mean field. ``fit`` and the torch layer both use it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.tensors import convert_like, get_namespace, to_host
from fieldwise.dense.backends.base import Backend, Stepper
from fieldwise.dense.backward import GradientRequest, run_backward_pass
from fieldwise.dense.inputs import Inputs, Problem
from fieldwise.dense.mean_field import create_terms, run_stepper
from fieldwise.dense.model.axes import move_axis_last
from fieldwise.dense.model.features import Features
from fieldwise.dense.model.guide import compute_image_gradient
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.terms import Appearance, Term, bind_terms
from fieldwise.dense.model.unary import PreparedUnary
from fieldwise.learn.initialization import read_feature_rows
from fieldwise.learn.parameterization import get_learnable_values


class Gradients(NamedTuple):
    scores: Any
    """The gradient of the logits, of shape ``(n_points, n_labels)``."""
    image: Any
    """Shape ``(n_points, n_channels)``, or None if it was not requested."""
    parameters: dict[str, Array]
    """Host arrays, keyed as by ``get_learnable_values``."""


class ForwardPass:
    """Runs undamped mean field on ``inputs``. Create and use it inside ``backend.enter_context()``.

    Relative ``parameters`` are estimated as in ``refine``. The estimates have no gradient.

    Parameters
    ----------
    record
        Whether to keep the iterations, which ``backward`` needs.
    feature_grad_terms
        The indices of the terms whose features need gradients.

    Attributes
    ----------
    log_marginals
        Shape ``(n_points, n_labels)``, on the back end's device.
    domain
        The points, which are the pixels that the mask includes.
    """

    def __init__(
        self,
        inputs: Inputs,
        parameters: Parameters,
        backend: Backend,
        *,
        record: bool = True,
        feature_grad_terms: Collection[int] = (),
        filter: str = "lattice",
    ) -> None:
        self._inputs, self._template, self._backend = inputs, parameters, backend
        self._feature_grad_terms = feature_grad_terms
        self._dtype = np.float64 if filter == "exact" else np.float32
        self._problem = problem = inputs.read(parameters, backend, self._dtype)
        self.domain, parameters = problem.domain, problem.parameters
        self._unary = self.prepare_unary(problem, backend, record)
        self._pairwise = bind_terms(parameters.terms, self.domain, problem.logits.shape[1])
        pairwise = self._pairwise if self.domain.n_points else ()
        update, n_iter = parameters.update, parameters.max_iter
        keep_axes = [update != "concave" or k in feature_grad_terms for k in range(len(pairwise))]
        self._terms = create_terms(pairwise, backend, filter=filter, keep_simplex_axes=keep_axes)
        arguments = self._select_rows(self._unary.logits), self.domain.n_points, self._terms, update
        stepper: Stepper
        if record:
            stepper = self._tape = backend.create_tape(*arguments, n_iter)
        else:
            stepper = backend.create_stepper(*arguments, damping=0, store_every_iteration=False)
        run_stepper(stepper, n_iter, start=self._select_rows(self._unary.start), log=True)
        self.log_marginals = stepper.marginals

    def prepare_unary(self, problem: Problem, backend: Backend, record: bool) -> PreparedUnary:
        """Return the preprocessed logits of ``problem``. A subclass for batches overrides this."""
        arguments = problem.logits, problem.domain, problem.parameters, backend.operations
        return PreparedUnary(*arguments, overwrite=not record)

    def backward(
        self, grad: Any, image_grad: bool = False, parameter_grads: bool = True
    ) -> Gradients:
        """Return the gradients of the inputs and parameters, given that of ``log_marginals``.

        Call it once. Without ``parameter_grads``, ``Gradients.parameters`` is empty.
        """
        parameters, n_points = self._problem.parameters, self.domain.n_points
        grad_rows = self._backend.allocate_rows(n_points, grad.shape[1], self._dtype)
        xp = get_namespace(grad_rows)
        # Normalized to magnitude 1, gradients stay in float32's range at any scale of the loss.
        grad_scale = max(float(xp.maximum(grad.max(), -grad.min())), 1e-30)
        xp.multiply(grad, 1 / grad_scale, out=grad_rows[:n_points])
        requests = [
            GradientRequest(
                affinity=parameter_grads,
                full_matrix=np.ndim(term.compatibility) == 2,
                features=index in self._feature_grad_terms,
            )
            for index, term in enumerate(parameters.terms)
        ]
        has_start = self._unary.start is not None
        grad_unary, grad_start, grad_terms = run_backward_pass(
            self._tape, self._terms, requests, parameters.update, grad_rows, has_start=has_start
        )
        grad_scores, gradients = self._backward_unary(grad_unary, grad_start, parameter_grads)
        grad_scores *= grad_scale
        grad_image = None
        if image_grad:
            grad_image = self.compute_image_gradient(
                [term.features for term in grad_terms], grad_rows
            )
            grad_image *= grad_scale
        if not parameter_grads:
            return Gradients(grad_scores, grad_image, {})
        for index, (grad_affinity, grad_features) in enumerate(grad_terms):
            # Potts weights are affinities, but a matrix holds costs, which are their negatives.
            fields = {"compatibility": -grad_affinity if grad_affinity.ndim == 2 else grad_affinity}
            if grad_features is not None:
                term, features = parameters.terms[index], self._pairwise[index].features
                fields |= _compute_kernel_gradients(self._backend, term, features, grad_features)
            gradients |= {f"term{index}_{name}": value for name, value in fields.items()}
        factors = _compute_estimated_factors(self._template, parameters)
        gradients = {
            name: value * (grad_scale * factors.get(name, 1)) for name, value in gradients.items()
        }
        return Gradients(grad_scores, grad_image, gradients)

    def compute_image_gradient(self, grad_features: Sequence[Any], like: Any) -> Any:
        """Return the gradient of the image's rows, given that of each term's features, or None.

        It has the dtype and the device of ``like``.
        """
        parameters, domain = self._problem.parameters, self.domain
        shape = domain.n_points, count_guide_channels(parameters, self._inputs.image_shape[-1])
        grad = get_namespace(like).zeros(shape, dtype=like.dtype, device=like.device)
        for term, bound, grad_term in zip(
            parameters.terms, self._pairwise, grad_features, strict=True
        ):
            if grad_term is not None and isinstance(term, Appearance):
                _add_image_gradient(
                    grad, term, bound.features, grad_term, parameters.intensity_range
                )
        if parameters.image_gain is None:
            return grad
        image = self._backend.as_array(self._inputs.image, "image")
        image = move_axis_last(image, self._inputs.find_layout().channel_axis)
        grad = self._scatter_rows(grad).reshape(*domain.grid, -1)
        return domain.select_rows(compute_image_gradient(grad, image, domain, parameters))

    def _backward_unary(
        self, grad_unary: Any, grad_start: Any, parameter_grads: bool
    ) -> tuple[Any, dict[str, Array]]:
        """Return the gradients of the scores and of the parameters that act on them."""
        parameters, backend, n_points = (
            self._problem.parameters,
            self._backend,
            self.domain.n_points,
        )
        gradients = {}
        if grad_start is not None or parameters.score_blur or parameters.score_gain != 1:
            grad_z, gradients["centering"] = self._unary.backward(
                self._scatter_rows(grad_unary), self._scatter_rows(grad_start)
            )
            grad_unary[:n_points] = self.domain.select_rows(grad_z)
        if parameter_grads or parameters.is_calibrated:
            logits = self._select_rows(self._problem.logits)
            if not parameters.is_calibrated:
                # Inference ignores a constant in each row, but the gradient of a scale does not.
                logits = backend.calibrate(logits, 1, 0)
            gradients["unary_scale"], gradients["unary_bias"] = (
                backend.compute_calibration_gradients(
                    logits, grad_unary, parameters.unary_scale, parameters.unary_bias
                )
            )
        if parameter_grads and self._inputs.kind == "features":
            gradients["unary_weights"] = self._compute_weight_gradient(grad_unary[:n_points])
        return grad_unary[:n_points], gradients

    def _select_rows(self, rows: Any) -> Any:
        """Return the back-end rows of the points, from ``rows`` for the whole grid, or None."""
        if rows is None or self.domain.pixels is None:
            return rows
        return self._backend.take_rows(rows, self.domain.pixels)

    def _scatter_rows(self, rows: Any) -> Any:
        """Return rows for the whole grid, zero where it is masked, from the points' ``rows``."""
        if rows is None or self.domain.pixels is None:
            return rows
        shape = math.prod(self.domain.grid), rows.shape[1]
        scattered = get_namespace(rows).zeros(shape, dtype=rows.dtype, device=rows.device)
        scattered[convert_like(self.domain.pixels, rows)] = rows[: self.domain.n_points]
        return scattered

    def _compute_weight_gradient(self, grad_scores: Any) -> Array:
        rows = self.domain.select_rows(read_feature_rows(self._inputs)).astype(
            self._dtype, copy=False
        )
        features = convert_like(rows, grad_scores)
        return to_host(get_namespace(features).einsum("il,if->lf", grad_scores, features))


def count_guide_channels(parameters: Parameters, n_channels: int) -> int:
    """Return how many channels ``Appearance`` compares, for an image of ``n_channels``."""
    gain = np.asarray(parameters.image_gain)
    return len(gain) if gain.ndim == 2 else n_channels


def _compute_estimated_factors(template: Parameters, absolute: Parameters) -> dict[str, float]:
    """Return the factor by which the estimates multiplied each learnable value of ``template``."""
    if absolute is template:
        return {}
    values = get_learnable_values(absolute)
    return {
        name: float(np.abs(values.get(name, 0)).sum() / np.abs(value).sum())
        for name, value in get_learnable_values(template).items()
        if value.any()
    }


def _compute_kernel_gradients(
    backend: Backend, term: Term, features: Features, grad_features: Any
) -> dict[str, Array]:
    """Return the gradients of the sigmas and the transform of ``term``, keyed by field name."""
    dtype = np.dtype(f"f{grad_features.itemsize}").type
    planes = backend.compute_features(replace(features, transform=None), dtype)
    by_image = planes.reshape(len(planes), len(np.atleast_2d(features.origin)), -1)
    # A Gaussian is invariant to a shift of its features. On a lattice that component is noise.
    by_image -= by_image.mean(2)[..., None]
    einsum = get_namespace(planes).einsum
    products = einsum("fi,ki->fk", grad_features, by_image.reshape(planes.shape))
    grad_transform, n_axes = to_host(products).astype(np.float64), len(features.grid)
    transform = np.eye(len(planes)) if features.transform is None else features.transform
    grad_log_sigmas = -(transform * grad_transform).sum(axis=0)
    grad_log_space, grad_log_color = grad_log_sigmas[:n_axes][::-1], grad_log_sigmas[n_axes:]
    grad_logs = {"sigma": grad_log_space}
    if isinstance(term, Appearance):
        grad_logs = {"sigma_space": grad_log_space, "sigma_color": grad_log_color}
    gradients = {"transform": features.flip_axes(grad_transform)}
    for name, grad_log in grad_logs.items():
        sigma = np.asarray(getattr(term, name))
        # A constant alpha channel has a sigma but no feature.
        gradients[name] = np.pad(grad_log, (0, max(sigma.size - len(grad_log), 0))) / sigma
    return gradients


def _add_image_gradient(
    grad_image: Any,
    term: Appearance,
    features: Features,
    grad_features: Any,
    intensity_range: float | None,
) -> None:
    """Add the contribution of ``term`` to ``grad_image``, of shape (n_points, n_channels)."""
    xp, n_axes = get_namespace(grad_image), len(features.grid)
    if features.transform is not None:
        transform = convert_like(features.transform, grad_image)
        grad_features = xp.einsum("fi,fk->ki", grad_features, transform)
    origins, sigmas = (np.atleast_2d(x)[:, n_axes:] for x in (features.origin, features.sigmas))
    n_images, n_channels = sigmas.shape
    grad_values = grad_features[n_axes:].T.reshape(n_images, -1, n_channels)
    grad_values = grad_values / convert_like(sigmas[:, None], grad_image)
    by_image = grad_image.reshape(n_images, -1, grad_image.shape[1])
    by_image[..., :n_channels] += grad_values
    if intensity_range is None:
        return
    # The two values that bound the robust range set the origin and the scale of all the others.
    low = convert_like(origins[:, :1], grad_image)
    span = convert_like(intensity_range * sigmas[:, :1] / np.ravel(term.sigma_color)[0], grad_image)
    fractions = (features.values.reshape(n_images, -1) - low) / span
    grad_values = grad_values.reshape(n_images, -1)
    image_indices = convert_like(np.arange(n_images), grad_image)
    grad_high = -(grad_values * fractions).sum(1)
    for fraction, grad_bound in ((0, -grad_values.sum(1) - grad_high), (1, grad_high)):
        indices = abs(fractions - fraction).argmin(1)
        by_image[image_indices, indices // n_channels, indices % n_channels] += grad_bound
