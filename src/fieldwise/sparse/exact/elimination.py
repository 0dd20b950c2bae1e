"""Bucket elimination in float64 on one tabulated model: minimum, log Z, marginals and samples."""

import math
from collections.abc import Iterator

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.memory import require_memory
from fieldwise.sparse.exact import bucket_kernels as kernels
from fieldwise.sparse.exact.bucket_kernels import BLOCK_CAPACITY, LANES, Buckets
from fieldwise.sparse.exact.bucket_tree import BucketTree
from fieldwise.sparse.exact.budget import WorkBudget
from fieldwise.sparse.model.factors import Factors

EPSILON = float(np.finfo(np.float64).eps)
MAX_ENTRIES = 300_000_000
"""The default limit on the total size of the buckets: a few seconds, and at most 1.2 GB."""
WORK_PER_ENTRY = 2
"""At temperature 0. A pass with exponentials takes about twice as long."""
_ENTRIES_PER_CALL = 2**24
"""Kernels return this often, so that time limits and Ctrl-C take effect."""
_SAMPLES_PER_CALL = 2**20
_MAX_SQUARE_BLOCK = 2**23


def _compute_block_capacity(max_labels: int, max_inputs: int) -> int:
    """Return the size of a block, which has a row for each label or input of a bucket.

    If possible, a row holds all labels of one more node. With a single column, all lanes of a
    vector but one would be unused.
    """
    square_size = min(max_labels * (max_labels + LANES), _MAX_SQUARE_BLOCK)
    return max(BLOCK_CAPACITY, square_size, LANES * max(max_inputs, max_labels))


class Elimination:
    """The messages of ``tree`` on ``factors``, which is the model of a ``Restriction``.

    ``send_messages`` must run first. ``compute_marginals`` overwrites the messages.
    """

    def __init__(self, factors: Factors, tree: BucketTree, budget: WorkBudget) -> None:
        self._factors, self._tree, self._budget = factors, tree, budget
        self._cumulative_sizes = np.cumsum(tree.bucket_sizes)
        self._input_counts = tree.input_starts[1:] - tree.input_starts[:-1]
        max_inputs = int(self._input_counts.max(initial=0))
        capacity = _compute_block_capacity(int(tree.n_labels.max(initial=0)), max_inputs)
        hint = "Lower max_entries, or use minimize or compute_marginals."
        require_memory(8.0 * tree.table_starts[-1], "Variable elimination", hint)
        self.buckets = Buckets(
            values=np.empty(tree.table_starts[-1] + LANES),
            minima=np.zeros(len(tree.table_starts) - 1),
            unary=factors.unary.values,
            unary_starts=factors.unary.starts[tree.nodes],
            temperatures=np.zeros(len(tree.nodes)),
            labels=np.zeros(len(tree.n_labels), np.int32),
            input_layouts=np.empty((max_inputs, 4), np.int64),
            offsets=np.empty(capacity, np.int64),
            inner_sums=np.empty(capacity),
            block=np.empty(capacity),
        )

    def _split_buckets(self, work_per_entry: float, reverse: bool) -> Iterator[tuple[int, int]]:
        """Yield ranges of buckets for one kernel call each, and charge them to the budget."""
        sizes = self._cumulative_sizes
        if not len(sizes):
            return
        chunks = sizes // _ENTRIES_PER_CALL
        bounds = [0, *(np.flatnonzero(chunks[1:] != chunks[:-1]) + 1).tolist(), len(sizes)]
        for index in range(len(bounds) - 1)[:: -1 if reverse else 1]:
            first, end = bounds[index : index + 2]
            entry_count = sizes[end - 1] - (sizes[first - 1] if first else 0)
            self._budget.charge(work_per_entry * entry_count + 300 * (end - first) + 30_000)
            yield first, end

    def send_messages(self, temperature: float | Array) -> float:
        """Return -temperature · log Σ exp(-E / temperature), which at 0 is the minimum of E.

        ``temperature`` may have an entry for each bucket, for weighted mini-buckets.
        """
        buckets, tables = self.buckets, self._factors.tables
        buckets.temperatures[:] = temperature
        buckets.values[: tables.starts[-1]] = tables.values[: tables.starts[-1]]
        work = WORK_PER_ENTRY * (2 if buckets.temperatures.any() else 1)
        for first, end in self._split_buckets(work, reverse=False):
            if not kernels.send_messages(self._tree, buckets, first, end):
                return math.inf
        return math.fsum(buckets.minima[self._tree.factor_count :].tolist())

    def estimate_rounding_error(self) -> float:
        """Return an upper estimate of the absolute error in a finite result of ``send_messages``.

        All costs are non-negative, so the sums that matter are at most the bucket minima.
        """
        magnitudes = np.abs(self.buckets.minima[self._tree.factor_count :])
        magnitudes += self.buckets.temperatures
        return 4 * EPSILON * float(magnitudes @ (self._input_counts + 8.0))

    def decode_labels(self) -> Array:
        """Return a labeling of minimum energy, after ``send_messages(0)``."""
        labels = np.zeros((1, self._factors.n_nodes), np.int32)
        kernels.decode_labels(self._tree, self.buckets, np.empty((0, 0)), labels, np.empty(0))
        return labels[0]

    def sample_labels(self, n_samples: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """Return independent samples of shape (n_samples, n_nodes) and their log probabilities."""
        labels = np.zeros((n_samples, self._factors.n_nodes), np.int32)
        log_probabilities = np.zeros(n_samples)
        step = max(_SAMPLES_PER_CALL // max(self._factors.n_nodes, 1), 1)
        for first in range(0, n_samples, step):
            outputs = labels[first : first + step], log_probabilities[first : first + step]
            kernels.decode_labels(self._tree, self.buckets, rng.random(outputs[0].shape), *outputs)
        return labels, log_probabilities

    def compute_marginals(self, entropies: Array | None = None) -> tuple[Array, Array]:
        """Return flat node and factor marginals, laid out like the unary costs and the tables.

        ``entropies``, if given, receives the conditional entropy of each bucket's node.
        """
        tree, buckets = self._tree, self.buckets
        inputs = tree.inputs[: tree.input_starts[-1]]
        sizes = np.append(0, np.cumsum(np.diff(tree.table_starts)[inputs]))
        gradients = np.empty(np.diff(sizes[tree.input_starts]).max(initial=0))
        marginals = np.zeros((buckets.unary_starts + tree.n_labels[tree.nodes]).max(initial=0))
        outputs = marginals, np.empty(0) if entropies is None else entropies
        scratch = gradients, np.empty_like(buckets.block)
        for first, end in self._split_buckets(3 * WORK_PER_ENTRY, reverse=True):
            kernels.propagate_marginals(tree, buckets, first, end, *scratch, *outputs)
        return marginals, buckets.values[: self._factors.tables.starts[-1]].copy()
