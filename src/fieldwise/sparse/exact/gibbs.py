"""Gibbs sampling, for models that are too wide to sample exactly."""

from collections.abc import Iterator

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import kernel
from fieldwise.sparse.exact.block_moves import BlockMoves
from fieldwise.sparse.exact.budget import WorkBudget
from fieldwise.sparse.model.factors import Factors, find_hard_factors
from fieldwise.sparse.model.graph import get_label_count
from fieldwise.sparse.model.topology import Adjacency, build_incidence
from fieldwise.sparse.search.local_search import compute_local_cost

_BLOCK_ENTRIES = 20_000


def generate_gibbs_samples(
    factors: Factors, labels: Array, n_sweeps: int, rng: np.random.Generator
) -> Iterator[Array]:
    """Update ``labels``, which must be allowed, in place; yield it after every ``n_sweeps`` sweeps.

    Single-node updates cannot cross a hard constraint, so a model that has one also gets a pass of
    block updates before each sample.
    """
    incidence, masses = build_incidence(factors), np.empty(factors.n_labels.max())
    is_hard = find_hard_factors(factors).any()
    blocks = BlockMoves(factors, _BLOCK_ENTRIES, rng, WorkBudget()) if is_hard else None
    while True:
        if blocks is not None:
            blocks.run_pass(labels, temperature=1)
        for _ in range(n_sweeps):
            _sweep(factors, incidence, rng.random(len(labels)), masses, labels)
        yield labels


@kernel
def _sweep(
    factors: Factors, incidence: Adjacency, uniforms: Array, masses: Array, labels: Array
) -> None:
    """Sample each node in turn from its distribution given all other labels."""
    for node in range(len(labels)):
        count, minimum, total = get_label_count(factors, node), np.inf, 0.0
        for label in range(count):
            masses[label] = compute_local_cost(factors, incidence, labels, node, label)
            minimum = min(minimum, masses[label])
        for label in range(count):
            masses[label] = np.exp(minimum - masses[label])
            total += masses[label]
        remaining = uniforms[node] * total
        for label in range(count):
            if masses[label] > 0 and remaining >= 0:
                labels[node], remaining = label, remaining - masses[label]
