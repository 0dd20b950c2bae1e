"""The message that a point sends to itself, which the parallel and CCCP updates subtract."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fieldwise.core.tensors import convert_like
from fieldwise.dense.backends.torch.filters import DeviceFilter
from fieldwise.dense.model.compatibility import Compatibility

# Enough for float32's precision while the terms' weights sum to at most 5,000.
_MAX_INNER_STEPS = 2000


class Affinity:
    """Multiplies rows by the affinity matrix of ``compatibility``, on ``reference``'s device."""

    def __init__(self, compatibility: Compatibility, reference: Tensor) -> None:
        values = compatibility.affinity if compatibility.is_potts else compatibility.matrix
        self._values, self.norm = convert_like(values, reference), compatibility.norm

    def __call__(self, rows: Tensor, transpose: bool = False) -> Tensor:
        if self._values.ndim == 1:
            return rows * self._values
        return rows @ (self._values.T if transpose else self._values)


def compute_softmax_vjp(grad_q: Tensor, q: Tensor) -> Tensor:
    """Return the gradient of the logits, given that of their softmax ``q``."""
    products = q * grad_q
    return products.addcmul_(q, products.sum(1, keepdim=True), value=-1)


class SelfTerm:
    """Solves CCCP's inner problem in a fixed number of steps, so that nothing synchronizes."""

    def __init__(self, terms: Sequence[tuple[DeviceFilter, Affinity]]) -> None:
        self._terms = [(gaussian.diagonal[:, None], affinity) for gaussian, affinity in terms]
        # The softmax's slope is at most ½, which bounds the condition number at each point.
        norms = [diagonal * affinity.norm for diagonal, affinity in self._terms]
        condition = 1 + torch.stack(norms).sum(0) / 2
        self._rate, self._momentum = 1 / condition, 1 - 2 / (condition.sqrt() + 1)
        # The host knows this bound on the largest condition number without reading the device.
        bound = 1 + sum(gaussian.max_gain * affinity.norm for gaussian, affinity in terms) / 2
        log_precision = math.log(bound / torch.finfo(condition.dtype).eps)
        self._n_steps = min(math.ceil(log_precision * (math.sqrt(bound) - 0.5)), _MAX_INNER_STEPS)

    def compute_message(self, q: Tensor, transpose: bool = False) -> Tensor:
        """Return the sum over the terms of K[i, i] × q[i] × affinity, for each point i."""
        (diagonal, affinity), *other_terms = self._terms
        total = affinity(q, transpose).mul_(diagonal)
        for diagonal, affinity in other_terms:
            total.addcmul_(affinity(q, transpose), diagonal)
        return total

    def solve_message(self, logits: Tensor, previous_q: Tensor) -> Tensor:
        """Solve ``m = compute_message(softmax(logits - m))``, starting from ``previous_q``."""
        return self._find_fixed_point(
            lambda message: self.compute_message((logits - message).softmax(1)),
            self.compute_message(previous_q),
        )

    def solve_gradient(self, gradient: Tensor, q: Tensor) -> Tensor:
        """Carry the ``gradient`` of ``logits - solve_message(logits)`` back to ``logits``."""
        return self._find_fixed_point(
            lambda b: gradient - compute_softmax_vjp(self.compute_message(b, transpose=True), q),
            gradient,
        )

    def _find_fixed_point(self, function: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
        """Run Nesterov's method: x - function(x) is the gradient of a strongly convex function."""
        current = extrapolated = start
        for _ in range(self._n_steps):
            current, previous = extrapolated.lerp(function(extrapolated), self._rate), current
            extrapolated = current.addcmul(current - previous, self._momentum)
        return current
