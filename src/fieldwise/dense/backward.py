"""The backward pass through the iterations of mean field, on any back end.

Iteration t computes the logits ``z_t = unary + Σ K q_(t-1) A`` and the marginals ``q_t =
softmax(z_t)``, where K is a term's Gaussian filter and A its affinity matrix.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.tensors import convert_like, get_namespace, to_host
from fieldwise.dense.backends.base import GaussianFilter, Tape, Terms
from fieldwise.dense.model.compatibility import Compatibility


class GradientRequest(NamedTuple):
    """The gradients to compute for one term."""

    affinity: bool
    """If false, the gradient of the affinity is left at 0."""
    full_matrix: bool
    """If false, compute only the diagonal of the gradient of the affinity matrix."""
    features: bool


class TermGradients(NamedTuple):
    affinity: Array
    """Float64 on the host, of shape ``(n_labels,)`` or ``(n_labels, n_labels)``."""
    features: Any
    """Shape ``(dimensions, n_points)``, or None if it was not requested."""


class MeanFieldGradients(NamedTuple):
    unary: Any
    """Back-end rows: the gradient of the unary logits."""
    start: Any
    """Back-end rows: the gradient of the separate initial logits, or None if there are none."""
    terms: list[TermGradients]


def run_backward_pass(
    tape: Tape,
    terms: Terms,
    requests: Sequence[GradientRequest],
    update: str,
    grad_log_marginals: Any,
    *,
    has_start: bool = False,
) -> MeanFieldGradients:
    """Propagate ``grad_log_marginals`` back through the iterations that ``tape`` recorded.

    ``grad_log_marginals`` is back-end rows of magnitude about 1, and is overwritten. ``has_start``
    says that the tape started from logits other than the unary's.
    """
    grad_unary = tape.begin_backward(grad_log_marginals)
    n_iter, n_points = len(tape.history) - 1, len(tape.marginals)
    accumulators = [
        _TermAccumulator(tape, index, *term, requests[index]) for index, term in enumerate(terms)
    ]
    keep_grad_logits = update != "concave" or any(request.features for request in requests)
    for step in range(n_iter, 0, -1):
        grad_logits = tape.backward_step(step, keep_grad_logits)
        for index, accumulator in enumerate(accumulators):
            if (request := requests[index]).affinity:
                grad_affinity = tape.compute_affinity_gradient(index, step, request.full_matrix)
                accumulator.grad_affinity += grad_affinity
        if update != "concave":
            # The marginals whose self-message this step subtracted. The last are stored as logs.
            q = tape.history[step - (update == "parallel")][:n_points]
            q = get_namespace(q).exp(q) if update == "cccp" and step == n_iter else q
            products = q * grad_logits[:n_points]
            for accumulator in accumulators:
                accumulator.subtract_self_term(q, grad_logits[:n_points], products)
        tape.blur_transpose()
        for index, accumulator in enumerate(accumulators):
            if accumulator.feature_gradient:
                tables = tape.get_tables(index, step)
                accumulator.feature_gradient.add(grad_logits, tape.history[step - 1], *tables)
    grad_start = tape.backward_step(0, has_start)
    if has_start:
        # The tape adds the gradient of every step's logits to that of the unary, step 0 included.
        grad_unary[:n_points] -= grad_start[:n_points]
    grad_terms = [accumulator.finish() for accumulator in accumulators]
    return MeanFieldGradients(grad_unary, grad_start if has_start else None, grad_terms)


class _TermAccumulator:
    """The running sums of one term's gradients. They stay on the device until ``finish``."""

    def __init__(
        self,
        tape: Tape,
        index: int,
        gaussian_filter: GaussianFilter,
        compatibility: Compatibility,
        request: GradientRequest,
    ) -> None:
        self._filter, self._full_matrix = gaussian_filter, request.full_matrix
        affinity = compatibility.affinity if compatibility.is_potts else compatibility.matrix
        self._affinity = convert_like(affinity, tape.marginals)
        self._grad_diagonal: Any = None
        shape = (tape.marginals.shape[1],) * (1 + request.full_matrix)
        self.grad_affinity = convert_like(np.zeros(shape), tape.marginals)
        self.feature_gradient = tape.create_feature_gradient(index) if request.features else None

    def subtract_self_term(self, q: Any, grad_logits: Any, products: Any) -> None:
        """Subtract the gradients of Σᵢ K[i, i] qᵢᵀ A gᵢ, with g = ``grad_logits``.

        ``products`` is the elementwise product of q and g.
        """
        einsum, diagonal = get_namespace(q).einsum, self._filter.diagonal[: len(q)]
        if self._full_matrix:
            self.grad_affinity -= (q * diagonal[:, None]).T @ grad_logits
        else:
            self.grad_affinity -= einsum("i,ia->a", diagonal, products)
        if self.feature_gradient:
            if self._affinity.ndim == 1:
                grad = -einsum("ia,a->i", products, self._affinity)
            else:
                grad = -einsum("ia,ia->i", q @ self._affinity, grad_logits)
            self._grad_diagonal = (
                grad if self._grad_diagonal is None else self._grad_diagonal + grad
            )

    def finish(self) -> TermGradients:
        grad_features = self.feature_gradient and self.feature_gradient.finish(self._grad_diagonal)
        return TermGradients(to_host(self.grad_affinity).astype(np.float64), grad_features)
