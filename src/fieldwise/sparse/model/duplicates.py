"""Merging of factors on the same pair of variables, which message passing would treat as a loop."""

from typing import Any

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.sparse.model import factors as flat
from fieldwise.sparse.model.base import SparseModel
from fieldwise.sparse.model.costs import concatenate_ranges
from fieldwise.sparse.model.factors import Factors, select_factors
from fieldwise.sparse.model.pairwise_models import GridModel
from fieldwise.sparse.model.tables import (
    compute_table_starts,
    copy_unary_costs,
    copy_weighted_tables,
    replace_costs,
)


class DeduplicatedFactors:
    """A model's ``original`` factors, and equivalent ``factors`` in which no node pair repeats."""

    def __init__(self, model: SparseModel) -> None:
        self.shape, self.original = model.shape, model.factors
        self.factors = original = self.original
        self._targets: Array | None = None
        if isinstance(model, GridModel):
            return
        keys = _compute_pair_keys(original)
        if np.diff(np.sort(keys)).all():
            return
        _, first_indices, self._targets = np.unique(keys, return_index=True, return_inverse=True)
        if model.is_pairwise:
            self.factors = flat.convert_to_factors(model.simple_graph)
        else:
            self.factors = select_factors(original, first_indices)
            tables = np.bincount(self.index_merged_entries(), copy_weighted_tables(original)[0])
            self.factors = replace_costs(self.factors, copy_unary_costs(original), tables)

    def _find_reversed(self, targets: Array) -> Array:
        """Return whether each original factor lists its pair in the reverse of its merged order."""
        original, merged = self.original, self.factors
        return (
            original.scopes[original.scope_starts[:-1]]
            != merged.scopes[merged.scope_starts[targets]]
        )

    def index_merged_entries(self) -> Any:
        """Return the index into the merged tables of each entry of the original tables."""
        if (targets := self._targets) is None:
            return slice(None)
        original, sizes = self.original, self.original.sizes
        rows = original.n_labels[original.scopes[original.scope_starts[:-1]]]
        rows = np.where(self._find_reversed(targets), rows, 1)
        a, b = np.divmod(
            concatenate_ranges(np.zeros_like(sizes), sizes), np.repeat(sizes // rows, sizes)
        )
        first_indices = compute_table_starts(self.factors)[targets]
        return np.repeat(first_indices, sizes) + b * np.repeat(rows, sizes) + a

    def distribute_messages(self, messages: Array) -> Array:
        """Divide each merged factor's ``messages`` equally among its original factors."""
        if (targets := self._targets) is None:
            return messages
        merged, orders = self.factors, self.original.orders
        axes = concatenate_ranges(np.zeros_like(orders), orders) ^ np.repeat(
            self._find_reversed(targets), orders
        )
        positions = np.repeat(merged.scope_starts[targets], orders) + axes
        counts = merged.n_labels[merged.scopes]
        duplicate_counts = np.repeat(np.bincount(positions)[positions], counts[positions])
        return (
            messages[concatenate_ranges((np.cumsum(counts) - counts)[positions], counts[positions])]
            / duplicate_counts
        )


def _compute_pair_keys(factors: Factors) -> Array:
    """Return a key per factor that is equal only for pairwise factors on the same two nodes."""
    i, j = (factors.scopes[factors.scope_starts[:-1] + axis].astype(np.int64) for axis in range(2))
    keys = np.minimum(i, j) << 32 | np.maximum(i, j)
    return np.where(factors.orders == 2, keys, np.arange(-len(keys), 0))
