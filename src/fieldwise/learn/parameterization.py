"""Parameters as unconstrained offsets from initial values, so that every step keeps them valid."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.dense.model.compatibility import Compatibility
from fieldwise.dense.model.parameters import Parameters
from fieldwise.dense.model.terms import Appearance, Smoothness

KERNEL_FIELDS = ("sigma", "sigma_space", "sigma_color", "transform")
_UNARY_FIELDS = ("unary_scale", "unary_bias", "unary_weights")
_ADDITIVE_FIELDS = ("unary_bias", "unary_weights", "transform")


def get_learnable_values(parameters: Parameters) -> dict[str, Array]:
    """Return the learnable values as float64 arrays, keyed as ``unary_bias`` or ``term0_sigma``."""
    values: dict[str, Any] = {name: getattr(parameters, name) for name in _UNARY_FIELDS}
    if np.any(parameters.centering):
        values["centering"] = parameters.centering
    for index, term in enumerate(parameters.terms):
        if not isinstance(term, Smoothness | Appearance):
            raise FieldwiseError(
                f"a {type(term).__name__} term holds the features of one image, so it cannot be "
                "learned. Use Smoothness or Appearance."
            )
        names = [f.name for f in fields(term) if f.name in (*KERNEL_FIELDS, "compatibility")]
        values |= {f"term{index}_{name}": getattr(term, name) for name in names}
    return {
        name: np.array(value, np.float64) for name, value in values.items() if value is not None
    }


def replace_values(parameters: Parameters, values: Mapping[str, Array]) -> Parameters:
    """Return a copy of ``parameters`` with new ``values``, keyed as by get_learnable_values."""
    changes: dict[str, Any] = {}
    term_changes: list[dict[str, Any]] = [{} for _ in parameters.terms]
    for name, value in values.items():
        if name.startswith("term"):
            term_changes[_parse_term_index(name)][name.partition("_")[2]] = value
        else:
            changes[name] = value
    pairs = zip(parameters.terms, term_changes, strict=True)
    terms = [replace(term, **changed) for term, changed in pairs]  # type: ignore[type-var]
    return replace(parameters, terms=terms, **changes)


def find_feature_grad_terms(names: Iterable[str]) -> set[int]:
    """Return the indices of the terms whose features depend on a value in ``names``."""
    return {_parse_term_index(name) for name in names if name.endswith(KERNEL_FIELDS)}


def _parse_term_index(name: str) -> int:
    return int(name.removeprefix("term").partition("_")[0])


def check_learnable(parameters: Parameters, n_labels: int) -> None:
    """Raise unless ``parameters`` suit ``n_labels`` labels and mean field needs no damping."""
    if parameters.n_labels not in (None, n_labels):
        raise FieldwiseError(
            f"the parameters are for {parameters.n_labels} labels, not {n_labels}."
        )
    for term in parameters.terms:
        if Compatibility.from_values(term.compatibility, n_labels).curvature[1]:
            raise FieldwiseError(
                "learning must start from compatibilities that need no damping, such as Potts "
                f"weights of 0 or more; got {term.compatibility}."
            )


@dataclass(frozen=True, eq=False)
class Parameterization:
    """The map from an unconstrained offset to the value ``name``. Offset 0 gives ``start`` exactly.

    Sigmas, scales, centering and Potts weights are multiplied by exp(offset) and keep their sign.
    Biases, regression weights and transforms have the offset added. A cost matrix is a constant
    minus CCᵀ, and the offset is added to C, so that mean field never needs damping.
    """

    name: str
    start: Array

    @property
    def is_multiplicative(self) -> bool:
        return self.start.ndim < 2 and not self.name.endswith(_ADDITIVE_FIELDS)

    def compute_value(self, offset: Array) -> Array:
        """Return the value at ``offset``. Both have the shape of ``start``."""
        if self.name.endswith(_ADDITIVE_FIELDS):
            return self.start + offset
        if self.is_multiplicative:
            return self.start * np.exp(offset, dtype=np.float64)
        change = (self._compute_matrix_root() + offset / 2) @ offset.T
        return self.start - change - change.T

    def compute_min_offset(self, min_sigma: float) -> Array:
        """Return the offset that narrows a spatial sigma to ``min_sigma``; -inf for other values.

        A kernel narrower than a pixel is slow, and only reinforces each point's own marginal.
        """
        if not self.name.endswith(("sigma", "sigma_space")):
            return np.array(-np.inf)
        return np.log(min_sigma / np.maximum(self.start, min_sigma))

    def compute_offset_gradient(self, offset: Array, grad_value: Array) -> Array:
        """Return the gradient of ``offset``, given the gradient of the value.

        If the value is a scalar, ``grad_value`` may have an entry for each label, axis or channel.
        """
        if self.start.ndim == 0:
            grad_value = grad_value.sum()
        if self.name.endswith(_ADDITIVE_FIELDS):
            return grad_value
        if self.is_multiplicative:
            return grad_value * self.compute_value(offset)
        return -(grad_value + grad_value.T) @ (self._compute_matrix_root() + offset)

    def _compute_matrix_root(self) -> Array:
        """Return C at offset 0: the square root of -P start P, where P centers a vector."""
        centered = self.start - self.start.mean(axis=0)
        eigenvalues, vectors = np.linalg.eigh(centered.mean(axis=1, keepdims=True) - centered)
        return vectors * np.sqrt(eigenvalues.clip(0)) @ vectors.T
