"""Weighted mini-buckets: an upper bound on log Z, and a proposal for importance sampling.

A bucket that is too large is split, and each part is eliminated at its own temperature. By
Hölder's inequality the result is an upper bound if the temperatures of a node sum to 1 (Liu and
Ihler 2011). The bound is convex in the costs that are shifted between the parts of a node.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import kernel
from fieldwise.sparse.exact.bucket_tree import BucketTree, build_bucket_tree, compute_banded_order
from fieldwise.sparse.exact.budget import WorkBudget
from fieldwise.sparse.exact.elimination import EPSILON, Elimination
from fieldwise.sparse.exact.exact_model import InfeasibleError, restrict_to_supported_labels
from fieldwise.sparse.exact.min_fill import compute_min_fill_order
from fieldwise.sparse.exact.restriction import Restriction
from fieldwise.sparse.exact.results import Marginals, expand_marginals
from fieldwise.sparse.model.costs import compute_row_starts, concatenate_ranges
from fieldwise.sparse.model.factors import Factors, get_scope_range
from fieldwise.sparse.model.graph import get_label_count

_MAX_EVALUATIONS = 25
_MAX_WEIGHT_LOGIT = 4


class SampledEstimate(NamedTuple):
    log_z: float
    marginals: Marginals
    effective_count: float
    """The effective sample size of the importance weights."""


def _find_tree(
    restriction: Restriction, max_entries: float, budget: WorkBudget
) -> BucketTree | None:
    """Return a tree of at most ``max_entries`` entries with few splits, if there is one."""
    if restriction.entry_count > max_entries:
        return None
    arrays = restriction.n_labels, restriction.scopes, restriction.scope_starts
    trees = []
    min_fill_order = compute_min_fill_order(*arrays, math.inf, budget)[0]
    for order in min_fill_order, compute_banded_order(restriction):
        bucket_size, tree = max_entries / 2, None
        while tree is None and bucket_size >= 2:
            tree = build_bucket_tree(restriction, order, max_entries, bucket_size)
            bucket_size /= 2
        trees += [] if tree is None else [tree]
    return min(trees, key=lambda tree: len(tree.nodes), default=None)


class MiniBuckets:
    """The weighted mini-bucket bound of ``restriction.parent`` on ``tree``.

    ``upper`` is a true bound at all times, also after the budget interrupts ``tighten``.
    """

    def __init__(self, restriction: Restriction, tree: BucketTree, budget: WorkBudget) -> None:
        self._restriction, self._nodes = restriction, tree.nodes
        factors, counts = restriction.factors, tree.n_labels[tree.nodes]
        self._label_indices = concatenate_ranges(factors.unary.starts[tree.nodes], counts)
        """For each label of each bucket, its index in the model's unary costs."""
        self._part_counts = np.bincount(self._label_indices)[self._label_indices]
        self._unary = factors.unary.values[self._label_indices] / self._part_counts
        self._elimination = Elimination(factors, tree, budget)
        self._elimination.buckets = self._elimination.buckets._replace(
            unary=self._unary.copy(), unary_starts=compute_row_starts(counts)[:-1]
        )
        self._parameters = np.zeros(len(self._unary) + len(tree.nodes))
        self.upper = math.inf

    @classmethod
    def create(cls, factors: Factors, max_entries: float, budget: WorkBudget) -> Self | None:
        """Return the bound, or None if even the smallest buckets exceed ``max_entries``."""
        restriction = restrict_to_supported_labels(factors)
        tree = _find_tree(restriction, max_entries, budget) if len(restriction.nodes) else None
        return None if tree is None else cls(restriction, tree, budget)

    def _center(self, values: Array) -> Array:
        """Subtract from each bucket's vector the mean over the buckets of its node."""
        sums = np.bincount(self._label_indices, values)[self._label_indices]
        return values - sums / self._part_counts

    def _send_messages(self, parameters: Array) -> float:
        """Evaluate the bound at cost shifts and temperature logits, and keep it if it is better."""
        shifts, logits = np.split(parameters, [len(self._unary)])
        elimination, weights = self._elimination, np.exp(logits)
        elimination.buckets.unary[:] = self._unary + self._center(shifts)
        value = -elimination.send_messages(weights / np.bincount(self._nodes, weights)[self._nodes])
        if (upper := value - self._restriction.offset) == -math.inf:
            raise InfeasibleError
        magnitude = float(np.abs(shifts).sum()) + abs(self._restriction.offset)
        upper += elimination.estimate_rounding_error() + 4 * EPSILON * magnitude
        if upper < self.upper:
            self.upper, self._parameters = upper, parameters.copy()
        return value

    def _compute_bound_and_gradient(self, parameters: Array) -> tuple[float, Array]:
        value, entropies = self._send_messages(parameters), np.empty(len(self._nodes))
        marginals = self._elimination.compute_marginals(entropies)[0]
        weights = self._elimination.buckets.temperatures
        entropies -= np.bincount(self._nodes, weights * entropies)[self._nodes]
        return value, np.append(-self._center(marginals), weights * entropies)

    def tighten(self) -> None:
        """Lower ``upper`` by a fixed number of quasi-Newton steps."""
        from scipy.optimize import Bounds, minimize

        limits = np.full(len(self._parameters), math.inf)
        limits[len(self._unary) :] = _MAX_WEIGHT_LOGIT
        minimize(
            self._compute_bound_and_gradient,
            self._parameters,
            method="L-BFGS-B",
            jac=True,
            bounds=Bounds(-limits, limits),
            options={"maxfun": _MAX_EVALUATIONS},
        )

    def compute_marginals(self) -> Marginals:
        """Return the mini-buckets' beliefs, averaged over the parts of each node."""
        self._send_messages(self._parameters)
        marginals, tables = self._elimination.compute_marginals()
        nodes = np.bincount(self._label_indices, marginals / self._part_counts)
        return expand_marginals(self._restriction, nodes, tables)

    def sample(self, n_samples: int) -> SampledEstimate | None:
        """Estimate log Z and the marginals by importance sampling; None if no sample is allowed."""
        factors, rng = self._restriction.factors, np.random.default_rng(0)
        self._send_messages(self._parameters)
        samples, log_probabilities = self._elimination.sample_labels(n_samples, rng)
        log_weights = -np.array([factors.energy(labels) for labels in samples]) - log_probabilities
        if (shift := log_weights.max()) == -math.inf:
            return None
        total = (weights := np.exp(log_weights - shift)).sum()
        nodes, tables = np.zeros(factors.unary.starts[-1]), np.zeros(factors.tables.starts[-1])
        _count_samples(factors, samples, weights / total, nodes, tables)
        return SampledEstimate(
            float(shift + math.log(total / n_samples) - self._restriction.offset),
            expand_marginals(self._restriction, nodes, tables),
            float(total**2 / (weights @ weights)),
        )


@kernel
def _count_samples(
    factors: Factors, samples: Array, weights: Array, nodes: Array, tables: Array
) -> None:
    """Add the weight of each sample to its label at each node and its entry in each table."""
    for sample in range(len(samples)):
        for node in range(samples.shape[1]):
            nodes[factors.unary.starts[node] + samples[sample, node]] += weights[sample]
        for factor in range(len(factors.terms)):
            (first, end), entry = get_scope_range(factors, factor), 0
            for position in range(first, end):
                node = factors.scopes[position]
                entry = entry * get_label_count(factors, node) + samples[sample, node]
            tables[factors.tables.starts[factor] + entry] += weights[sample]
