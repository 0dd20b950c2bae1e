"""A lattice in plain torch operations, whose vertices are found by sorting the corners' keys."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from fieldwise.core.tensors import convert_like, to_device
from fieldwise.dense.backends.torch.features import DeviceFeatures
from fieldwise.dense.backends.torch.lattice import DeviceLattice, check_corner_count
from fieldwise.dense.backends.torch.simplices import Simplices, locate_simplices
from fieldwise.dense.model.permutohedral import compute_key_steps

# A GPU sums each bag serially, and one vertex may have most of an image's points.
_MAX_BAG_SIZE = 64


class SortedLattice(DeviceLattice):
    """An entry is one corner of one point. Entries are sorted by vertex and summed in bags."""

    def __init__(self, features: DeviceFeatures, normalization: str) -> None:
        super().__init__(features, normalization)
        check_corner_count(features.n_points * self.n_corners)
        simplices = locate_simplices(features.compute_planes(features.precision))
        self.weights, self.axes = simplices.weights.T.contiguous(), simplices.axes.to(torch.int8)
        self._index_vertices(features, simplices)
        taps = convert_like(np.array([0.5, 1, 0.5]), self.weights)
        self._taps = taps.repeat(self.neighbors.shape[1], 1)
        self.masses = self.blur(self.splat_unnormalized(torch.ones_like(self.weights[:, :1])))
        self.degree = _sum_weighted_rows(self.masses, self.corners, self.weights)

        gains = convert_like(np.sqrt(self._gains)[:, None], self.degree)
        degree = self.degree.view(len(gains), -1)
        factors = {power: (degree**-power * gains).view(-1, 1) for power in set(self.powers)}
        stencils = {power: self.weights * factor for power, factor in factors.items()}
        entry_weights = {power: stencil.take(self._entries) for power, stencil in stencils.items()}
        self.factors, self.stencils, self._entry_weights = (
            [by_power[power] for power in self.powers]
            for by_power in (factors, stencils, entry_weights)
        )

    def _index_vertices(self, features: DeviceFeatures, simplices: Simplices) -> None:
        """Set ``corners`` and ``neighbors``, and group the entries of each vertex into bags."""
        device, n_images = self.weights.device, features.n_images
        steps = to_device(compute_key_steps(features.bounds, n_images).T.view(np.int64), device)
        keys = torch.stack([_compute_corner_keys(word, simplices, n_images) for word in steps])
        # The first word of a key mixes in all the others, so sorting by it is enough.
        self._entries = keys[0].argsort(stable=True)
        keys = keys[:, self._entries]
        starts_vertex = pad((keys[:, 1:] != keys[:, :-1]).any(0), (1, 0), value=True)
        rows = starts_vertex.cumsum(0, dtype=torch.int32)
        self.corners = torch.empty_like(rows).scatter_(0, self._entries, rows).view_as(self.weights)
        self.neighbors = _find_neighbors(keys[:, starts_vertex], steps[:, :-1])

        self._entry_points = (self._entries // self.n_corners).int()
        starts_bag = starts_vertex.clone()
        starts_bag[::_MAX_BAG_SIZE] = True
        self._bag_starts = starts_bag.nonzero()[:, 0].int()
        self._bags = torch.arange(len(self._bag_starts), dtype=torch.int32, device=device)
        self._first_bags = pad(self._bags[starts_vertex[self._bag_starts]], (1, 0))

    def _sum_entries(self, rows: Tensor, weights: Tensor) -> Tensor:
        bags = embedding_bag(
            self._entry_points, rows, self._bag_starts, mode="sum", per_sample_weights=weights
        )
        return embedding_bag(self._bags, bags, self._first_bags, mode="sum")

    def splat_unnormalized(self, rows: Tensor) -> Tensor:
        return self._sum_entries(rows, self.weights.take(self._entries))

    def splat(self, rows: Tensor, transpose: bool = False) -> Tensor:
        return self._sum_entries(rows, self._entry_weights[not transpose])

    def blur(self, table: Tensor, transpose: bool = False) -> Tensor:
        for neighbors in self.neighbors.unbind()[:: -1 if transpose else 1]:
            table = _sum_weighted_rows(table, neighbors, self._taps)
        return table

    def slice(self, table: Tensor, transpose: bool = False) -> Tensor:
        return _sum_weighted_rows(table, self.corners, self.stencils[transpose])

    def add_corner_products(self, total: Tensor, rows: Tensor, table: Tensor) -> None:
        for column, corners in zip(total.T, self.corners.T, strict=True):
            column += table.index_select(0, corners).mul_(rows).sum(1)


def _sum_weighted_rows(table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Return the rows Σⱼ weights[i, j] × table[indices[i, j]], in one pass."""
    return embedding_bag(indices, table, mode="sum", per_sample_weights=weights)


def _compute_corner_keys(steps: Tensor, simplices: Simplices, n_images: int) -> Tensor:
    """Return one word of each entry's key. ``steps`` has the increment per axis, then per image."""
    images = torch.arange(n_images, device=steps.device)[:, None] * steps[-1]
    keys = [(simplices.base * steps[:-1, None]).sum(0).view(n_images, -1).add_(images).flatten()]
    for step in steps[simplices.axes[:-1]]:
        keys.append(keys[-1] - step)
    return torch.stack(keys, 1).flatten()


def _find_neighbors(keys: Tensor, steps: Tensor) -> Tensor:
    """Return (axes, rows, 3) from sorted ``keys`` (words, vertices) and ``steps`` (words, axes)."""
    rows = torch.arange(keys.shape[1], dtype=torch.int32, device=keys.device) + 1

    def find_rows(step: Tensor) -> Tensor:
        targets = keys + step[:, None]
        indices = torch.searchsorted(keys[0], targets[0], out_int32=True).clamp_(max=len(rows) - 1)
        return (indices + 1) * (keys[:, indices] == targets).all(0)

    neighbors = [torch.stack([find_rows(-step), rows, find_rows(step)], 1) for step in steps.T]
    return pad(torch.stack(neighbors), (0, 0, 1, 0))
