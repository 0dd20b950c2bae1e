"""Exact moves on blocks of nodes, with all other labels fixed: local search and blocked Gibbs."""

import math

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.sparse.exact.bucket_tree import find_bucket_tree
from fieldwise.sparse.exact.budget import WorkBudget
from fieldwise.sparse.exact.elimination import Elimination
from fieldwise.sparse.exact.restriction import Restriction, wrap_costs
from fieldwise.sparse.model.costs import TAIL_PADDING, compute_row_starts, concatenate_ranges
from fieldwise.sparse.model.factors import Factors
from fieldwise.sparse.model.topology import build_incidence

_INITIAL_BLOCK_SIZE = 64


class BlockMoves:
    """Relabels breadth-first blocks whose elimination takes at most ``max_entries`` entries.

    The blocks depend on ``rng`` and the model's structure, but not on the labels, so sampling them
    leaves the model's distribution invariant.
    """

    def __init__(
        self, factors: Factors, max_entries: float, rng: np.random.Generator, budget: WorkBudget
    ) -> None:
        self._factors, self._rng, self._budget = factors, rng, budget
        self._n_labels, self._orders = factors.n_labels, factors.orders
        self._max_entries = max(max_entries, 2 * int(self._n_labels.max()))
        incidence = build_incidence(factors)
        self._node_starts = incidence.starts[: 2 * factors.n_nodes + 1 : 2]
        self._node_factors = incidence.edges[incidence.arcs >> 1, 1] - factors.n_nodes
        self._is_in_block = np.zeros(factors.n_nodes, np.bool_)
        self._block_size = float(_INITIAL_BLOCK_SIZE)

    def _list_factors(self, nodes: Array) -> Array:
        firsts, ends = self._node_starts[nodes], self._node_starts[nodes + 1]
        return np.unique(self._node_factors[concatenate_ranges(firsts, ends - firsts)])

    def _list_scopes(self, factor_indices: Array) -> Array:
        firsts = self._factors.scope_starts[factor_indices]
        return self._factors.scopes[concatenate_ranges(firsts, self._orders[factor_indices])]

    def _grow_block(self, seed: int) -> Array:
        block = frontier = np.array([seed])
        while len(frontier):
            self._is_in_block[frontier] = True
            neighbors = np.unique(self._list_scopes(self._list_factors(frontier)))
            frontier = self._rng.permutation(neighbors[~self._is_in_block[neighbors]])
            frontier = frontier[: int(self._block_size) - len(block)]
            block = np.append(block, frontier)
            self._budget.spent += 30_000
        self._is_in_block[block] = False
        return block

    def _restrict_to_block(self, block: Array, labels: Array) -> tuple[Array, Restriction]:
        """Return the block and its neighbors, and their model with the neighbors fixed."""
        factors, factor_indices = self._factors, self._list_factors(block)
        scopes = self._list_scopes(factor_indices)
        nodes = np.union1d(block, scopes)
        counts = self._n_labels[nodes]
        starts = compute_row_starts(counts)
        unary = factors.unary.values[concatenate_ranges(factors.unary.starts[nodes], counts)]
        local = factors._replace(
            unary=wrap_costs(np.append(unary, np.zeros(TAIL_PADDING)), starts),
            scopes=np.searchsorted(nodes, scopes).astype(np.int32),
            scope_starts=compute_row_starts(self._orders[factor_indices]),
            terms=factors.terms[factor_indices],
            weights=factors.weights[factor_indices],
            constant=0.0,
        )
        allowed = np.isin(nodes, block).repeat(counts) & (unary < math.inf)
        allowed[starts[:-1] + labels[nodes]] = True
        return nodes, Restriction(local, allowed)

    def run_pass(self, labels: Array, temperature: float = 0) -> bool:
        """Update blocks of ``labels`` in place until each node was in one.

        At temperature 0 a block takes its best labels, and otherwise a sample from its conditional
        distribution. Return whether some move lowered the energy.
        """
        is_covered, is_improved = np.zeros(len(labels), np.bool_), False
        for seed in self._rng.permutation(len(labels)).tolist():
            while not is_covered[seed]:
                block = self._grow_block(seed)
                nodes, restriction = self._restrict_to_block(block, labels)
                tree = find_bucket_tree(restriction, self._max_entries, self._budget, effort=0)
                if tree is None:
                    self._block_size = max(0.8 * len(block), 1)
                    continue
                self._block_size = min(1.05 * self._block_size, len(labels))
                is_covered[block] = True
                self._budget.charge(200_000 + 5 * restriction.entry_count)
                elimination = Elimination(restriction.factors, tree, self._budget)
                if (
                    restriction.offset == math.inf
                    or elimination.send_messages(temperature) == math.inf
                ):
                    continue
                if temperature:
                    solution = elimination.sample_labels(1, self._rng)[0][0]
                else:
                    solution = elimination.decode_labels()
                proposal, local = restriction.expand_labels(solution), restriction.parent
                previous, energy = local.energy(labels[nodes]), local.energy(proposal)
                if temperature or energy <= previous:
                    labels[nodes] = proposal
                    is_improved |= energy < previous
        return is_improved
