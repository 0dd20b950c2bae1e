"""The interface of a Gaussian filter on a torch device, and the exact filter."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fieldwise.core.tensors import convert_like
from fieldwise.dense.backends.base import FeatureGradient
from fieldwise.dense.backends.torch.features import DeviceFeatures
from fieldwise.dense.model.permutohedral import NORMALIZATIONS


class DeviceFilter(ABC):
    """A Gaussian filter K in three stages. With ``transpose``, each is that stage of Kᵀ."""

    diagonal: Any
    norm: float
    max_gain: float
    """The largest factor on any image's filter, which bounds the diagonal."""

    @abstractmethod
    def splat(self, rows: Tensor, transpose: bool = False) -> Tensor:
        """Sum ``rows``, one for each point, into a table with a row for each vertex."""

    @abstractmethod
    def blur(self, table: Tensor, transpose: bool = False) -> Tensor:
        """Return ``table`` filtered over the vertices."""

    @abstractmethod
    def slice(self, table: Tensor, transpose: bool = False) -> Tensor:
        """Interpolate ``table`` at each point."""

    @abstractmethod
    def create_feature_gradient(self, affinity: Callable[[Tensor], Tensor]) -> FeatureGradient:
        """Return an accumulator for a term whose ``affinity`` multiplies rows by its matrix."""

    def sum_products(self, left: Tensor, right: Tensor, full_matrix: bool) -> Tensor:
        """Return ``left.T @ right`` for two tables; only its diagonal unless ``full_matrix``."""
        return left.T @ right if full_matrix else (left * right).sum(0)

    def apply(self, values: Any, threads: int, transpose: bool = False) -> Any:
        return self.slice(self.blur(self.splat(values, transpose), transpose), transpose)


class ExactFilter(DeviceFilter):
    """The float64 kernel matrix of each image. Every point is a vertex, so only the blur works."""

    def __init__(self, features: DeviceFeatures, normalization: str) -> None:
        self.planes, self.n_images = features.compute_planes(), features.n_images
        self.powers = after, before = NORMALIZATIONS[normalization]
        kernels, gains = self.compute_kernels(), convert_like(features.gains, self.planes)
        degree = kernels.sum(2, keepdim=True)
        self.matrices = kernels * (degree**-after * gains[:, None, None]) * degree.mT**-before
        self.diagonal = self.matrices.diagonal(0, 1, 2).flatten()
        self.max_gain = float(features.gains.max())

    def compute_kernels(self) -> Tensor:
        """Return the kernels before normalization, of shape (images, points, points)."""
        distances = self.planes.new_zeros(())
        for plane in self.planes.view(len(self.planes), self.n_images, -1, 1):
            distances = distances + (plane - plane.mT).square()
        return torch.exp(distances / -2)

    @cached_property
    def norm(self) -> float:  # type: ignore[override]
        return self.max_gain if any(self.powers) else float(self.matrices.sum(2).max())

    def splat(self, rows: Tensor, transpose: bool = False) -> Tensor:
        return rows

    def blur(self, table: Tensor, transpose: bool = False) -> Tensor:
        matrices = self.matrices.mT if transpose else self.matrices
        return (matrices @ self.split_images(table)).flatten(0, 1)

    def slice(self, table: Tensor, transpose: bool = False) -> Tensor:
        return table

    def create_feature_gradient(self, affinity: Callable[[Tensor], Tensor]) -> FeatureGradient:
        return _ExactGradient(self, affinity)

    def split_images(self, rows: Tensor) -> Tensor:
        """Return a view of ``rows`` whose first axis is split into images and points."""
        return rows.view(self.n_images, -1, *rows.shape[1:])


class _ExactGradient:
    """Accumulates the gradient of the kernel matrices, and carries it to the features."""

    def __init__(self, exact: ExactFilter, affinity: Callable[[Tensor], Tensor]) -> None:
        self._filter, self._affinity = exact, affinity
        self._grad_matrices = torch.zeros_like(exact.matrices)

    def add(self, grad_logits: Tensor, q: Tensor, messages: Tensor, grad_messages: Tensor) -> None:
        split = self._filter.split_images
        self._grad_matrices.baddbmm_(split(grad_logits), split(self._affinity(q)).mT)

    def finish(self, grad_diagonal: Tensor | None) -> Tensor:
        if grad_diagonal is not None:
            self._grad_matrices.diagonal(0, 1, 2).add_(self._filter.split_images(grad_diagonal))
        # Autograd is unavailable inside a custom operator, so the chain rule is written out.
        exact, (after, before) = self._filter, self._filter.powers
        grad_logs = self._grad_matrices * exact.matrices
        kernels = exact.compute_kernels()
        grad_log_degree = -after * grad_logs.sum(2) - before * grad_logs.sum(1)
        grad_logs += kernels * (grad_log_degree / kernels.sum(2))[..., None]
        grad_logs = grad_logs + grad_logs.mT
        features = exact.split_images(exact.planes.T)
        return (grad_logs @ features - grad_logs.sum(2, keepdim=True) * features).flatten(0, 1).T
