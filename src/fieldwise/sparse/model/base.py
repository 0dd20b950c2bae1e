"""The interface that every sparse model implements."""

import functools
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_read_only, as_real_array, find_first_index
from fieldwise.core.errors import FieldwiseError
from fieldwise.sparse.model import factors as flat
from fieldwise.sparse.model import graph as graphs
from fieldwise.sparse.model.factors import Factors
from fieldwise.sparse.model.graph import Graph


class SparseModel(ABC):
    """The base class of ``GridModel``, ``GraphModel`` and ``FactorGraph``.

    Every sparse solver takes one. A model is immutable, and its energy is minimized.
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of a labeling."""

    @property
    @abstractmethod
    def factors(self) -> Factors:
        """The flat arrays that kernels read, for a model of any order."""

    @property
    @abstractmethod
    def graph(self) -> Graph:
        """The flat arrays of a pairwise model, with the edges in the caller's order."""

    @property
    def is_pairwise(self) -> bool:
        """Whether no factor has more than two variables."""
        return True

    @functools.cached_property
    def simple_graph(self) -> Graph:
        """The pairwise ``graph`` with repeated edges summed."""
        return graphs.merge_repeated_edges(self.graph)

    @property
    def grid_shape(self) -> tuple[int, ...] | None:
        """The grid, if any, whose edges along the axes are those of ``simple_graph``, in order."""
        return None

    @property
    def n_labels(self) -> Array:
        """The label count of each node. A grid's nodes are numbered in row-major order."""
        return self.factors.n_labels

    @property
    def edges(self) -> Array:
        """The node indices of each edge of a pairwise model, shaped (n_edges, 2)."""
        return as_read_only(self.graph.edges)

    @property
    def scopes(self) -> list[Array]:
        """The nodes of each factor that has two or more variables."""
        factors = self.factors
        return np.split(as_read_only(factors.scopes), factors.scope_starts[1:])[:-1]

    @property
    def constant(self) -> float:
        """The part of the energy that depends on no label."""
        return self.factors.constant

    def energy(self, labels: ArrayLike) -> float:
        """Compute the energy of a labeling, by compensated summation.

        Parameters
        ----------
        labels : array_like of int
            A label per node, of shape ``shape``.

        Raises
        ------
        FieldwiseError
            If ``labels`` has another shape, or a label is out of range.
        """
        return flat.compute_energy(self.factors, self.validate_labels(labels, "labels"))

    def validate_labels(self, labels: ArrayLike, name: str) -> Array:
        """Validate the labeling argument ``name``, and return a flat int32 copy."""
        array = as_real_array(labels, name)
        if array.shape != self.shape:
            raise FieldwiseError(
                f"{name} has shape {array.shape}, but the model has shape {self.shape}."
            )
        counts = self.n_labels.reshape(self.shape)
        valid = (array >= 0) & (array < counts) & (array == np.floor(array))
        if not valid.all():
            node = find_first_index(~valid)
            raise FieldwiseError(
                f"{name} holds {array[node]} at {node}, where labels run from 0 to "
                f"{counts[node] - 1}."
            )
        return array.astype(np.int32, order="C").reshape(-1)
