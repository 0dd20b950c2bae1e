"""One mean-field iteration in plain torch operations, and its backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fieldwise.dense.backends.base import FeatureGradient
from fieldwise.dense.backends.torch.filters import DeviceFilter
from fieldwise.dense.backends.torch.self_term import Affinity, SelfTerm, compute_softmax_vjp
from fieldwise.dense.model.compatibility import Compatibility

type DeviceTerms = Sequence[tuple[DeviceFilter, Compatibility]]


class TorchStepper:
    """Implements the ``Stepper`` protocol for every update, filter and damping."""

    def __init__(self, logits: Tensor, terms: DeviceTerms, update: str, damping: float) -> None:
        self._unary, self._damping_factor = logits, damping / (1 + damping)
        self._terms = [(gaussian, Affinity(mu, logits)) for gaussian, mu in terms]
        self._self_term = SelfTerm(self._terms) if terms and update != "concave" else None
        self._is_cccp = update == "cccp"
        self._labels: Tensor | None = None

    @property
    def labels(self) -> Tensor:
        if self._labels is None:
            self._labels = self.marginals.argmax(1)
        return self._labels

    def start(self, logits: Tensor | None, last: bool, log: bool = False) -> None:
        self._set_marginals(self._unary if logits is None else logits, last and log)

    def step(self, last: bool, measure: bool, log: bool = False) -> float:
        previous, logits = self.marginals, self._unary
        for term, (gaussian, affinity) in enumerate(self._terms):
            logits = gaussian.slice(affinity(self._splat_and_blur(term, previous))).add_(logits)
        if self._self_term and self._is_cccp:
            logits -= self._self_term.solve_message(logits, previous)
        elif self._self_term:
            logits -= self._self_term.compute_message(previous)
        if factor := self._damping_factor:
            logits = (logits * (1 - factor)).add_(self._previous_logits, alpha=factor)
        self._set_marginals(logits, last and log)
        return measure_change(self.marginals, previous) if measure else 0.0

    def _splat_and_blur(self, term: int, q: Tensor) -> Tensor:
        gaussian = self._terms[term][0]
        return gaussian.blur(gaussian.splat(q))

    def _set_marginals(self, logits: Tensor, log: bool) -> None:
        self.marginals, self._labels = logits.log_softmax(1) if log else logits.softmax(1), None
        if self._damping_factor:
            self._previous_logits = logits


def measure_change(marginals: Tensor, previous: Tensor) -> float:
    """Return the largest absolute difference, or 0 if there are no points."""
    return float((marginals - previous).abs_().max()) if len(previous) else 0.0


class TorchTape(TorchStepper):
    """Implements the ``Tape`` protocol: stores each iteration's marginals and blurred tables."""

    def __init__(self, logits: Tensor, terms: DeviceTerms, update: str) -> None:
        super().__init__(logits, terms, update, 0)
        self.history: list[Tensor] = []
        self._blurred: list[list[Tensor]] = [[] for _ in terms]

    def _splat_and_blur(self, term: int, q: Tensor) -> Tensor:
        self._blurred[term].append(super()._splat_and_blur(term, q))
        return self._blurred[term][-1]

    def _set_marginals(self, logits: Tensor, log: bool) -> None:
        super()._set_marginals(logits, log)
        self.history.append(self.marginals)

    def begin_backward(self, seed: Tensor) -> Tensor:
        self._grad_logits, self._grad_unary = seed, torch.zeros_like(seed)
        return self._grad_unary

    def backward_step(self, step: int, keep: bool) -> Tensor:
        q, grad_next = self.history[step], self._grad_logits
        if step == len(self.history) - 1:
            q = q.exp()
            gradient = grad_next.addcmul(q, grad_next.sum(1, keepdim=True), value=-1)
        else:
            grad_q = torch.zeros_like(q)
            for (gaussian, _), table in zip(self._terms, self._grad_messages, strict=True):
                grad_q += gaussian.slice(table, transpose=True)
            if self._self_term and not self._is_cccp:
                grad_q -= self._self_term.compute_message(grad_next, transpose=True)
            gradient = compute_softmax_vjp(grad_q, q)
        if step:
            if self._self_term and self._is_cccp:
                gradient = self._self_term.solve_gradient(gradient, q)
            self._splatted = [term[0].splat(gradient, transpose=True) for term in self._terms]
        self._grad_unary += gradient
        self._grad_logits = gradient
        return gradient

    def compute_affinity_gradient(self, term: int, step: int, full_matrix: bool) -> Tensor:
        blurred, splatted = self._blurred[term][step - 1], self._splatted[term]
        return self._terms[term][0].sum_products(blurred, splatted, full_matrix)

    def blur_transpose(self) -> None:
        self._grad_messages: list[Tensor] = [
            affinity(gaussian.blur(table, transpose=True), transpose=True)
            for (gaussian, affinity), table in zip(self._terms, self._splatted, strict=True)
        ]

    def create_feature_gradient(self, term: int) -> FeatureGradient:
        gaussian, affinity = self._terms[term]
        return gaussian.create_feature_gradient(affinity)

    def get_tables(self, term: int, step: int) -> tuple[Tensor, Tensor]:
        return self._terms[term][1](self._blurred[term][step - 1]), self._grad_messages[term]
