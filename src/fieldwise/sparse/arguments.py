"""Validation of the arguments that the sparse solvers share."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import (
    Array,
    as_real_array,
    validate_choice,
    validate_integer,
    validate_non_negative,
)
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.results import MapResult, MarginalResult
from fieldwise.core.threads import resolve_thread_count
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.factors import Factors
from fieldwise.sparse.model.tables import broadcast_row_reduction
from fieldwise.sparse.model.topology import build_incidence, order_breadth_first


def check_model(model: Any, function: str) -> SparseModel:
    """Return ``model`` if it is a sparse model; the error names the calling ``function``."""
    if not isinstance(model, SparseModel):
        raise FieldwiseError(
            f"{function} needs a GridModel, GraphModel or FactorGraph, not {type(model).__name__}."
        )
    return model


def validate_limits(max_iter: int, tol: float, threads: int | None) -> tuple[int, float]:
    """Validate ``max_iter``, ``tol`` and ``threads``, and return the first two."""
    resolve_thread_count(threads)
    return validate_integer(max_iter, "max_iter"), validate_non_negative(tol, "tol")


def flatten_rows(rows: Any, name: str) -> tuple[Array, Array]:
    """Return the entries of an array or nested list as flat float64, and each vector's length."""
    if isinstance(rows, list | tuple) and rows and isinstance(rows[0], list | tuple | np.ndarray):
        parts, sizes = zip(*(flatten_rows(row, name) for row in rows), strict=True)
        return np.concatenate(parts), np.concatenate(sizes)
    array = np.atleast_1d(as_real_array(rows, name))
    lengths = np.full(array.size // max(array.shape[-1], 1), array.shape[-1])
    return array.astype(np.float64, order="C").reshape(-1), lengths


def encode_one_hot(factors: Factors, labels: Array) -> Array:
    """Return the flat marginals that put all probability on ``labels``."""
    marginals = np.zeros(factors.unary.starts[-1])
    marginals[factors.unary.starts[:-1] + labels] = 1
    return marginals


def build_initial_marginals(init: Any, model: SparseModel) -> Array:
    """Convert ``init`` (marginals, labels or a result) to flat, normalized marginals."""
    factors = model.factors
    if isinstance(init, MapResult | MarginalResult):
        init = init.marginals if isinstance(init, MarginalResult) else init.labels
    values, lengths = flatten_rows(init, "init")
    if not np.array_equal(lengths, factors.n_labels):
        if len(values) != factors.n_nodes:
            raise FieldwiseError(
                f"init must hold a label or a vector of probabilities for each of the model's "
                f"{factors.n_nodes} nodes, and each vector an entry for each of its labels."
            )
        return encode_one_hot(factors, model.validate_labels(init, "init"))
    if len(values) == factors.n_nodes:  # With one label everywhere, there is one answer.
        return np.ones(len(values))
    sums = broadcast_row_reduction(np.add, np.abs(values), factors.unary.starts)
    if not ((values >= 0) & (sums > 0) & (sums < np.inf)).all():
        raise FieldwiseError("init must hold finite probabilities, not all 0 at any node.")
    return values / sums


def resolve_node_order(order: Order, model: SparseModel) -> Array:
    """Return the variables of ``model`` in the requested ``order``, as int32."""
    validated = validate_order(order, model)
    if isinstance(validated, np.ndarray):
        return validated
    n_nodes = model.factors.n_nodes
    if validated != "breadth_first":
        return np.arange(n_nodes, dtype=np.int32)
    visit_order = order_breadth_first(build_incidence(model.factors))[0]
    return visit_order[visit_order < n_nodes]


type Order = str | ArrayLike | None


def validate_order(order: Order, model: SparseModel) -> Array | str | None:
    if order is None or isinstance(order, str):
        return (
            None if order is None else validate_choice(order, "order", ("natural", "breadth_first"))
        )
    nodes, n_nodes = as_real_array(order, "order"), math.prod(model.shape)
    if nodes.shape != (n_nodes,) or not np.array_equal(np.sort(nodes), np.arange(n_nodes)):
        raise FieldwiseError(f"order must list each node from 0 to {n_nodes - 1} exactly once.")
    return nodes.astype(np.int32)
