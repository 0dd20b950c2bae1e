"""Covers of a model by weighted trees."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fieldwise.core.checks import Array, as_read_only, as_real_array
from fieldwise.core.errors import FieldwiseError
from fieldwise.core.jit import kernel
from fieldwise.sparse.arguments import Order, check_model, resolve_node_order
from fieldwise.sparse.model.assembly import find_first_out_of_range
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.costs import compute_row_starts, concatenate_ranges
from fieldwise.sparse.model.factors import select_factors
from fieldwise.sparse.model.topology import compute_ranks, find_root


class TreeCover:
    """Trees that together contain every edge of a model, with positive weights ρ that sum to 1.

    Parameters
    ----------
    model : SparseModel
        The model to cover.
    trees : sequence of array_like of int
        For each tree, the indices of its edges in ``model.edges``, or of its factors in
        ``model.scopes``. A tree need not be connected. Isolated nodes join the first tree.
    weights : array_like, shape (n_trees,), optional
        The weight of each tree; by default all equal.

    Attributes
    ----------
    edge_copies, node_copies : ndarray
        The disjoint union of the trees is one forest. These give the model's edge or node for each
        edge or node of that forest, and ``edge_trees`` and ``node_trees`` give its tree.

    Raises
    ------
    FieldwiseError
        If a tree has a cycle, an edge is in no tree, or the weights are invalid.

    Examples
    --------
    >>> square = fw.GridModel(np.zeros((2, 2, 2)), fw.Potts(1))
    >>> fw.theory.TreeCover(square, [[0, 1, 2], [1, 2, 3]]).edge_weights
    array([0.5, 1. , 1. , 0.5])
    """

    def __init__(
        self, model: SparseModel, trees: Sequence[ArrayLike], weights: ArrayLike | None = None
    ) -> None:
        self.model = check_model(model, "TreeCover")
        factors, edge_lists = model.factors, _validate_trees(trees)
        self._starts = compute_row_starts(np.array([len(tree) for tree in edge_lists]))
        self.weights = as_read_only(_validate_weights(weights, len(edge_lists)))
        self.edge_trees = np.repeat(np.arange(len(edge_lists)), np.diff(self._starts))
        edges, n_edges = np.concatenate(edge_lists), len(factors.terms)
        if (offset := find_first_out_of_range(edges, 0, n_edges)) is not None:
            raise FieldwiseError(
                f"tree {self.edge_trees[offset]} lists edge {edges[offset]:g}, but edges run "
                f"from 0 to {n_edges - 1}."
            )
        self.edge_copies = as_read_only(edges.astype(np.int64))
        if not (counts := np.bincount(self.edge_copies, minlength=n_edges)).all():
            raise FieldwiseError(f"edge {counts.argmin()} is in no tree. Add it to one.")

        copies, n_nodes = select_factors(factors, self.edge_copies), factors.n_nodes
        isolated = np.flatnonzero(np.bincount(factors.scopes, minlength=n_nodes) == 0)
        keys = np.append(
            np.repeat(self.edge_trees, copies.orders) * n_nodes + copies.scopes, isolated
        )
        keys, nodes = np.unique(keys, return_inverse=True)
        self.node_trees, self.node_copies = np.divmod(keys, n_nodes)
        self.scopes = nodes[: len(copies.scopes)].astype(np.int32)
        """The forest's flat scopes, in its own node indices."""
        kept = _find_acyclic_factors(
            self.scopes, copies.scope_starts, np.arange(len(edges)), len(keys)
        )
        if not kept.all():
            offset = int(kept.argmin())
            raise FieldwiseError(
                f"tree {self.edge_trees[offset]} has a cycle: edge {self.edge_copies[offset]} "
                "closes a loop in it, or is listed twice. Move that edge to another."
            )

    @classmethod
    def monotonic_chains(cls, model: SparseModel, order: Order = None) -> Self:
        """Return the cover of ``trws``: the fewest edge-disjoint chains that follow a node
        ``order``.
        """
        factors = check_model(model, "TreeCover").factors
        ranks = compute_ranks(resolve_node_order(order, model))[factors.scopes]
        first_indices = np.minimum.reduceat(ranks, factors.scope_starts[:-1])
        last_indices = np.maximum.reduceat(ranks, factors.scope_starts[:-1])
        # At each node, the k-th edge to arrive goes on as the k-th to leave.
        n_in, n_out = (
            np.bincount(ends, minlength=factors.n_nodes) for ends in (last_indices, first_indices)
        )
        arriving, leaving = (
            np.argsort(ends, kind="stable") for ends in (last_indices, first_indices)
        )
        n_continuing, origins = np.minimum(n_in, n_out), np.arange(len(first_indices))
        continued = leaving[concatenate_ranges(compute_row_starts(n_out)[:-1], n_continuing)]
        origins[continued] = arriving[
            concatenate_ranges(compute_row_starts(n_in)[:-1], n_continuing)
        ]
        while not np.array_equal(ancestors := origins[origins], origins):
            origins = ancestors
        edges = leaving[np.argsort(origins[leaving], kind="stable")]
        return cls(model, np.split(edges, np.flatnonzero(np.diff(origins[edges])) + 1))

    @classmethod
    def spanning_trees(cls, model: SparseModel, seed: int | None = None) -> Self:
        """Return spanning trees, each of the least used edges. A ``seed`` breaks ties at random."""
        factors = check_model(model, "TreeCover").factors
        uses, trees = np.zeros(len(factors.terms)), list[Array]()
        ties = uses if seed is None else np.random.default_rng(seed).random(len(uses))
        while not (trees and uses.all()):
            order = np.lexsort((ties, uses))
            kept = _find_acyclic_factors(
                factors.scopes, factors.scope_starts, order, factors.n_nodes
            )
            trees.append(np.flatnonzero(kept))
            uses = uses + kept
        return cls(model, trees)

    @functools.cached_property
    def trees(self) -> list[Array]:
        """The edges of each tree."""
        return np.split(self.edge_copies, self._starts[1:-1])

    @property
    def node_weights(self) -> Array:
        """The sum ρ_i of the weights of the trees that contain each node."""
        return np.bincount(self.node_copies, self.weights[self.node_trees])

    @property
    def edge_weights(self) -> Array:
        """The sum ρ_e of the weights of the trees that contain each edge."""
        return np.bincount(self.edge_copies, self.weights[self.edge_trees])

    def __len__(self) -> int:
        return len(self.weights)

    def __repr__(self) -> str:
        return f"<TreeCover: {len(self)} trees of {self.model!r}>"


def _validate_trees(trees: Any) -> list[Array]:
    edge_lists = [as_real_array(tree, "a tree") for tree in trees] if np.iterable(trees) else []
    if not edge_lists or any(tree.ndim != 1 or tree.dtype == bool for tree in edge_lists):
        raise FieldwiseError("trees must hold a list of edge indices for each tree, as [[0, 1]].")
    return edge_lists


def _validate_weights(weights: ArrayLike | None, n_trees: int) -> Array:
    if weights is None:
        return np.full(n_trees, 1 / n_trees)
    array = as_real_array(weights, "weights").astype(np.float64)
    if array.shape != (n_trees,):
        raise FieldwiseError(f"weights must hold one number for each of the {n_trees} trees.")
    if not (array > 0).all():
        tree = (array > 0).argmin()
        raise FieldwiseError(f"weights must be positive, but tree {tree} has {array[tree]}.")
    if abs(array.sum() - 1) > 1e-6:
        raise FieldwiseError(f"weights must sum to 1, not {array.sum():g}. Divide them by that.")
    return array / array.sum()


def _find_acyclic_factors(scopes: Array, starts: Array, order: Array, n_nodes: int) -> Array:
    """Return whether each factor, taken in ``order``, closes no cycle with those kept before it."""
    kept = np.zeros(len(order), np.bool_)
    _union_scopes(scopes, starts, order, np.arange(n_nodes), np.full(n_nodes, -1), kept)
    return kept


@kernel
def _union_scopes(
    scopes: Array, starts: Array, order: Array, parents: Array, marks: Array, kept: Array
) -> None:
    for factor in order:
        scope, is_acyclic = scopes[starts[factor] : starts[factor + 1]], True
        for node in scope:
            root = find_root(parents, node)
            is_acyclic &= marks[root] != factor
            marks[root] = factor
        if is_acyclic:
            kept[factor] = True
            for node in scope:
                parents[find_root(parents, node)] = find_root(parents, scope[0])
