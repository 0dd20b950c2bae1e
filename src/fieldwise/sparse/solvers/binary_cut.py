"""The graph cut as a solver of whole models."""

import math
import time

import numpy as np

from fieldwise.core.results import History, MapResult
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.search.binary_cut import is_binary_submodular, solve_binary_cut
from fieldwise.sparse.search.flow_network import get_grid


def minimize_by_cut(model: SparseModel, deadline: float = math.inf) -> MapResult | None:
    """Return the minimum of a pairwise binary submodular ``model``, or None for any other model.

    ``deadline`` is a value of ``time.perf_counter()``.
    """
    started = time.perf_counter()
    if not (model.is_pairwise and is_binary_submodular(model.graph)):
        return None
    labels, energy, lower_bound, status = solve_binary_cut(model.graph, get_grid(model), deadline)
    history = History(*np.array([[energy], [lower_bound], [time.perf_counter() - started]]))
    return MapResult(
        labels.reshape(model.shape), energy, lower_bound, 1, status, history, method="graph_cut"
    )
