"""Entropy and divergence, in nats, with 0 · log 0 = 0."""

from typing import Any

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError
from fieldwise.sparse.arguments import flatten_rows


def _validate_probabilities(rows: Any, name: str) -> tuple[Array, Array]:
    values, lengths = flatten_rows(rows, name)
    if not ((values >= 0) & (values <= 1 + 1e-6)).all():
        raise FieldwiseError(f"{name} must hold probabilities, from 0 to 1.")
    return values, lengths


def entropy(q: Any) -> float:
    """Compute the entropy −Σ q log q over every entry of ``q``, in nats.

    Parameters
    ----------
    q : array_like or list of array_like
        One distribution of any shape, or the marginals of many variables, whose product
        distribution is then measured.

    Raises
    ------
    FieldwiseError
        If an entry is outside [0, 1].

    Examples
    --------
    >>> round(fw.entropy([0.5, 0.5]), 4)
    0.6931
    """
    values = _validate_probabilities(q, "q")[0]
    values = values[values > 0]
    return 0.0 - float((values * np.log(values)).sum())


def kl_divergence(q: Any, p: Any) -> float:
    """Compute the Kullback-Leibler divergence KL(q ‖ p) = Σ q log(q / p), in nats.

    Parameters
    ----------
    q, p : array_like or list of array_like
        Two distributions, or two sets of marginals, of the same shape.

    Raises
    ------
    FieldwiseError
        If the shapes differ, or an entry is outside [0, 1].

    Examples
    --------
    >>> round(fw.kl_divergence([1, 0], [0.5, 0.5]), 4)
    0.6931
    """
    (q_values, lengths), (p_values, p_lengths) = (
        _validate_probabilities(q, "q"),
        _validate_probabilities(p, "p"),
    )
    if not np.array_equal(lengths, p_lengths):
        raise FieldwiseError("q and p must have the same shape.")
    q_values, p_values = q_values[q_values > 0], p_values[q_values > 0]
    with np.errstate(divide="ignore"):
        return float((q_values * (np.log(q_values) - np.log(p_values))).sum())
