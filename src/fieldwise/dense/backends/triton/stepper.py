"""The undamped concave update on hashed lattices, through the fused kernels of ``step``."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fieldwise.core.tensors import convert_like
from fieldwise.dense.backends.base import FeatureGradient
from fieldwise.dense.backends.torch.stepper import measure_change
from fieldwise.dense.backends.triton.lattice import MIN_BOUND, HashedLattice
from fieldwise.dense.backends.triton.layout import get_row_layout
from fieldwise.dense.backends.triton.splat_slice import Slice, Splat, splat_rows
from fieldwise.dense.backends.triton.step import backward_kernel, update_kernel
from fieldwise.dense.backends.triton.tables import blur_table, sum_row_products
from fieldwise.dense.model.compatibility import Compatibility

type HashedTerms = Sequence[tuple[HashedLattice, Compatibility]]


class FusedStepper:
    """Implements the ``Stepper`` protocol for at least one term.

    The kernels apply Potts weights. A compatibility matrix multiplies the blurred table instead.
    """

    def __init__(self, logits: Tensor, terms: HashedTerms) -> None:
        self._unary, self._lattices = logits.contiguous(), [lattice for lattice, _ in terms]
        self._n_points, self._n_labels = logits.shape
        self._layout = get_row_layout(self._n_labels)
        self._width = self._layout.width.value
        weights = np.zeros((len(terms), self._layout.block.value))
        self._matrices: dict[int, Tensor] = {}
        for term, (_, compatibility) in enumerate(terms):
            weights[term, : self._n_labels] = (
                compatibility.affinity if compatibility.is_potts else 1
            )
            if not compatibility.is_potts:
                matrix = np.pad(compatibility.matrix, (0, self._width - self._n_labels))
                self._matrices[term] = convert_like(matrix, logits)
        self._weights = convert_like(weights, logits)
        self._lane_points, self._grid = self._lattices[0].lane_points, (self._lattices[0].n_tiles,)
        self._splats: tuple[Splat, ...] = ()

    @property
    def marginals(self) -> Tensor:
        return self._rows[:, : self._n_labels].contiguous()

    @property
    def labels(self) -> Tensor:
        return self.marginals.argmax(1) if self._labels is None else self._labels

    def start(self, logits: Tensor | None, last: bool, log: bool = False) -> None:
        self._update(self._unary if logits is None else logits.contiguous(), (), last, log)

    def step(self, last: bool, measure: bool, log: bool = False) -> float:
        previous = self._rows[:, : self._n_labels] if measure else None
        tables = [
            blur_table(splat.sums, lattice.neighbors, units=lattice.get_units())
            for lattice, splat in zip(self._lattices, self._splats, strict=True)
        ]
        self._update(self._unary, tables, last, log)
        return (
            0.0 if previous is None else measure_change(self._rows[:, : self._n_labels], previous)
        )

    def _create_slices(self, tables: Sequence[Tensor], transpose: bool) -> tuple[Slice, ...]:
        slices = []
        for term, table in enumerate(tables):
            matrix = self._matrices.get(term)
            messages = table if matrix is None else table @ (matrix.T if transpose else matrix)
            slices.append(self._lattices[term].create_slice(messages, transpose))
        return tuple(slices)

    def _update(self, logits: Tensor, tables: Sequence[Tensor], last: bool, log: bool) -> None:
        self._rows = logits.new_empty(self._n_points, self._n_labels if last else self._width)
        self._labels = (
            logits.new_empty(len(logits), dtype=torch.int64) if last and not log else None
        )
        lattices = () if last else self._lattices
        self._splats = tuple(lattice.create_splat(self._width) for lattice in lattices)
        update_kernel[self._grid](
            logits,
            self._lane_points,
            self._create_slices(tables, transpose=False),
            self._weights,
            self._rows,
            self._labels,
            self._splats,
            self._layout,
            last and log,
            **self._layout.options,
        )


class FusedTape(FusedStepper):
    """Implements the ``Tape`` protocol: stores each iteration's marginals and blurred tables."""

    def __init__(self, logits: Tensor, terms: HashedTerms) -> None:
        super().__init__(logits, terms)
        self.history: list[Tensor] = []
        self._blurred: list[Sequence[Tensor]] = []

    def _update(self, logits: Tensor, tables: Sequence[Tensor], last: bool, log: bool) -> None:
        super()._update(logits, tables, last, log)
        self.history.append(self._rows[:, : self._n_labels])
        self._blurred.append(tables)

    def begin_backward(self, seed: Tensor) -> Tensor:
        self._seed, self._grad_unary = seed.contiguous(), seed.new_empty(seed.shape)
        self._grad_blurred: list[Tensor] = []
        return self._grad_unary

    def backward_step(self, step: int, keep: bool) -> Tensor:
        gradient = self._seed.new_empty(self._n_points, self._width)[:, : self._n_labels]
        self._bound = gradient.new_full((), MIN_BOUND)
        backward_kernel[self._grid](
            self.history[step],
            self._lane_points,
            self._seed if step == len(self.history) - 1 else None,
            self._create_slices(self._grad_blurred, transpose=True),
            self._weights,
            gradient,
            self._grad_unary,
            self._bound,
            self._layout,
            **self._layout.options,
        )
        if step:
            self._splats = tuple(
                lattice.create_splat(self._width, transpose=True) for lattice in self._lattices
            )
            splat_rows(self._splats, gradient, self._bound, *self._grid)
        return gradient

    def compute_affinity_gradient(self, term: int, step: int, full_matrix: bool) -> Tensor:
        lattice, labels = self._lattices[term], slice(self._n_labels)
        blurred, sums = self._blurred[step][term], self._splats[term].sums
        units = lattice.get_units(transpose=True)
        if full_matrix:
            products = lattice.sum_products(blurred, sums * units[:, None], full_matrix)
            return products[labels, labels] * self._bound
        return sum_row_products(blurred, sums, units, lattice.row_order)[labels] * self._bound

    def blur_transpose(self) -> None:
        gains = self._bound.expand(self._width).contiguous()
        self._grad_blurred = [
            blur_table(
                splat.sums,
                lattice.neighbors,
                units=lattice.get_units(transpose=True),
                gains=gains,
                transpose=True,
            )
            for lattice, splat in zip(self._lattices, self._splats, strict=True)
        ]

    def create_feature_gradient(self, term: int) -> FeatureGradient:
        return self._lattices[term].create_feature_gradient(partial(self._multiply_affinity, term))

    def get_tables(self, term: int, step: int) -> tuple[Tensor, Tensor]:
        messages = self._multiply_affinity(term, self._blurred[step][term])
        return messages, self._multiply_affinity(term, self._grad_blurred[term], transpose=True)

    def _multiply_affinity(self, term: int, table: Tensor, transpose: bool = False) -> Tensor:
        if (matrix := self._matrices.get(term)) is None:
            return table * self._weights[term, : self._width]
        return table @ (matrix.T if transpose else matrix)
