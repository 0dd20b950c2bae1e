"""The gradient of a filter's features, including the effect of its normalization."""

from typing import NamedTuple

import numpy as np

from fieldwise.core.arena import allocate_buffer
from fieldwise.core.checks import Array
from fieldwise.core.jit import kernel, static
from fieldwise.core.jit.vector import (
    fma,
    full,
    gather,
    get,
    load,
    local_array,
    put,
    reduce_sum,
    store,
    where,
)
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.base import FeatureGradient
from fieldwise.dense.backends.numba.blocks import (
    BLOCK_SIZE,
    load_row,
    prefetch_lanes,
    prefetch_row,
    split_into_strips,
)
from fieldwise.dense.backends.numba.filters import ExactFilter, Filter
from fieldwise.dense.backends.numba.lattice.lattice import Lattice
from fieldwise.dense.backends.numba.splat_slice import Stencil, prefetch_stencil
from fieldwise.dense.backends.numba.step import TermBuffers
from fieldwise.dense.model.compatibility import Compatibility
from fieldwise.dense.model.permutohedral import compute_elevation_scales


def create_feature_gradient(
    gaussian_filter: Filter, compatibility: Compatibility, threads: int
) -> FeatureGradient:
    """Return the accumulator of the feature gradient for a lattice or an exact filter."""
    if isinstance(gaussian_filter, Lattice):
        return _LatticeFeatureGradient(gaussian_filter, threads)
    assert isinstance(gaussian_filter, ExactFilter)
    return _ExactFeatureGradient(gaussian_filter, compatibility)


class _ExactFeatureGradient:
    """Accumulates the gradient of the dense kernel matrix, then differentiates the Gaussian."""

    def __init__(self, exact_filter: ExactFilter, compatibility: Compatibility) -> None:
        self._filter, self._affinity = exact_filter, compatibility.matrix
        self._grad_kernel = np.zeros_like(exact_filter.matrix)

    def add(self, grad_logits: Array, q: Array, messages: Array, grad_buffers: TermBuffers) -> None:
        n_points = self._filter.n_points
        self._grad_kernel += grad_logits[:n_points] @ (q[:n_points] @ self._affinity).T

    def finish(self, grad_diagonal: Array | None) -> Array:
        unnormalized, points, (after, before) = (
            self._filter.matrix,
            self._filter.points,
            self._filter.powers,
        )
        degree = unnormalized.sum(axis=1)
        grad_kernel = self._grad_kernel + (0 if grad_diagonal is None else np.diag(grad_diagonal))
        # Differentiate with respect to logarithms, in which the normalization is additive.
        grad_log = grad_kernel * unnormalized * degree[:, None] ** -after * degree**-before
        grad_log_degree = -after * grad_log.sum(axis=1) - before * grad_log.sum(axis=0)
        grad_log += unnormalized * (grad_log_degree / degree)[:, None]
        grad_pairs = grad_log + grad_log.T
        return (grad_pairs @ points - grad_pairs.sum(axis=1, keepdims=True) * points).T


class _LatticeFeatureGradient:
    """Differentiates the barycentric weights, which are piecewise linear in the features.

    The set of vertices and the unnormalized diagonal are treated as constants.
    """

    def __init__(self, lattice: Lattice, threads: int) -> None:
        self._lattice, self._threads = lattice, threads
        self._strips = split_into_strips(lattice.n_points)
        self._grad_weights = allocate_buffer(lattice.slicing.weights.shape, np.float32)
        self._grad_weights[...] = 0
        self._grad_log_degree = np.zeros(len(self._grad_weights) * BLOCK_SIZE, np.float32)
        self._factors = NormalizationFactors(
            lattice.slicing.weights.sum(axis=1),
            lattice.splatting.weights.sum(axis=1),
            *map(float, lattice.powers),
        )

    def add(self, grad_logits: Array, q: Array, messages: Array, grad_buffers: TermBuffers) -> None:
        arguments = (
            self._lattice.slicing,
            self._factors,
            grad_logits,
            messages,
            q,
            grad_buffers.messages,
            grad_buffers.label_weights,
        )
        out, width = (self._grad_weights, self._grad_log_degree), static(messages.shape[1])
        parallel_map(
            lambda strip: add_weight_gradients(*arguments, *out, *strip, width),
            self._strips,
            self._threads,
        )

    def finish(self, grad_diagonal: Array | None) -> Array:
        lattice, stencil = self._lattice, self._lattice.slicing
        grad_masses = np.zeros_like(lattice.masses)
        if sum(lattice.powers):
            if grad_diagonal is not None:
                n_points = lattice.n_points
                self._grad_log_degree[:n_points] -= grad_diagonal * lattice.diagonal[:n_points]
            gradients = self._grad_log_degree, self._grad_weights, grad_masses
            parallel_map(
                lambda strip: degree_vjp(stencil, lattice.masses, *gradients, *strip),
                self._strips,
                self._threads,
            )
            lattice.blur(grad_masses, self._threads, transpose=True)
        scales = compute_elevation_scales(len(stencil.corner_tuple) - 1, np.dtype(np.float32))
        out = np.empty((len(scales), len(self._grad_log_degree)), np.float32)
        arguments = stencil, lattice.axes, scales, self._grad_weights, grad_masses, out
        parallel_map(lambda strip: simplex_vjp(*arguments, *strip), self._strips, self._threads)
        return out[:, : lattice.n_points]


class NormalizationFactors(NamedTuple):
    """The factors by which the normalization multiplies each point's barycentric weights."""

    slicing: Array
    splatting: Array
    after: float
    """The power of the degree by which ``slicing`` divides."""
    before: float
    """The power of the degree by which ``splatting`` divides."""


@kernel
def add_weight_gradients(
    stencil: Stencil,
    factors: NormalizationFactors,
    grad_logits: Array,
    messages: Array,
    q: Array,
    grad_splatted: Array,
    message_weights: Array,
    grad_weights: Array,
    grad_log_degree: Array,
    first: int,
    stop: int,
    width: int,
) -> None:
    """Add one step's gradients to ``grad_weights`` and ``grad_log_degree``.

    A barycentric weight is used twice: to slice ``messages``, whose output has the gradient
    ``grad_logits``, and to splat ``q``, whose output has the gradient ``grad_splatted``.
    """
    n_corners, label_weights = len(stencil.corner_tuple), load(message_weights, 0, width)
    after, before = np.float32(factors.after), np.float32(factors.before)
    for block in range(first, stop):
        prefetch_stencil(stencil, block)
        point_block, next_block = get(stencil.order, block), min(block + 1, stop - 1)
        prefetch_start = get(stencil.order, min(block + 4, stop - 1)) * BLOCK_SIZE
        for lane in range(BLOCK_SIZE):
            point, stencil_index = point_block * BLOCK_SIZE + lane, block * BLOCK_SIZE + lane
            row_start = (prefetch_start + lane) * grad_logits.shape[1]
            prefetch_lanes(grad_logits, row_start, width)
            prefetch_lanes(q, row_start, width)
            slice_factor = get(factors.slicing, stencil_index)
            scaled_grad = load_row(grad_logits, point, width, 0) * label_weights * slice_factor
            scaled_q = (
                load_row(q, point, width, 0) * label_weights * get(factors.splatting, stencil_index)
            )
            sliced = sliced_grad = full(width, 0, grad_logits)
            for corner in range(n_corners):
                if width > 4:
                    next_vertex = get(
                        stencil.corners, (next_block * n_corners + corner) * BLOCK_SIZE + lane
                    )
                    prefetch_row(messages, next_vertex, width)
                    prefetch_row(grad_splatted, next_vertex, width)
                offset = (block * n_corners + corner) * BLOCK_SIZE + lane
                row = get(stencil.corners, offset) * width
                message = load(messages, row, width)
                grad_vertex = load(grad_splatted, row, width)
                put(
                    grad_weights,
                    offset,
                    get(grad_weights, offset)
                    + reduce_sum(fma(scaled_grad, message, scaled_q * grad_vertex)),
                )
                sliced = fma(get(stencil.weights, offset), message, sliced)
                sliced_grad = fma(get(stencil.weights, offset), grad_vertex, sliced_grad)
            if slice_factor > 0:
                grad_factors = reduce_sum(
                    fma(scaled_grad * after, sliced, scaled_q * before * sliced_grad)
                )
                put(
                    grad_log_degree,
                    point,
                    get(grad_log_degree, point) - grad_factors / slice_factor,
                )


@kernel
def degree_vjp(
    stencil: Stencil,
    masses: Array,
    grad_log_degree: Array,
    grad_weights: Array,
    grad_masses: Array,
    first: int,
    stop: int,
) -> None:
    """Propagate ``grad_log_degree`` through the degree, which is the slice of ``masses``."""
    n_corners = len(stencil.corner_tuple)
    grad_degrees = local_array(1, BLOCK_SIZE, masses)
    for block in range(first, stop):
        start, end = block * n_corners * BLOCK_SIZE, (block + 1) * n_corners * BLOCK_SIZE
        # The stencil's weights are the barycentric ones times a factor, which is their sum.
        scaled_degree = factor = full(BLOCK_SIZE, 0, masses)
        for offset in range(start, end, BLOCK_SIZE):
            weights = load(stencil.weights, offset, BLOCK_SIZE)
            scaled_degree = fma(
                weights, gather(masses, load(stencil.corners, offset, BLOCK_SIZE)), scaled_degree
            )
            factor += weights
        grad_log = load(grad_log_degree, get(stencil.order, block) * BLOCK_SIZE, BLOCK_SIZE)
        grad_degree = where(factor > 0, grad_log / scaled_degree, 0)
        store(grad_degrees, 0, grad_degree)
        for offset in range(start, end, BLOCK_SIZE):
            mass = gather(masses, load(stencil.corners, offset, BLOCK_SIZE))
            store(
                grad_weights,
                offset,
                fma(grad_degree * factor, mass, load(grad_weights, offset, BLOCK_SIZE)),
            )
        for lane in range(BLOCK_SIZE):
            for offset in range(start + lane, end, BLOCK_SIZE):
                row = get(stencil.corners, offset)
                put(
                    grad_masses,
                    row,
                    get(grad_masses, row) + get(grad_degrees, lane) * get(stencil.weights, offset),
                )


@kernel
def simplex_vjp(
    stencil: Stencil,
    axes: Array,
    scales: Array,
    grad_weights: Array,
    grad_masses: Array,
    out: Array,
    first: int,
    stop: int,
) -> None:
    """Write the feature gradient to ``out``, from the gradients of the weights and the masses.

    This transposes the splat of the masses, the barycentric weights and the elevation.
    """
    n_corners = len(stencil.corner_tuple)
    grad_corners = local_array(32, BLOCK_SIZE, out)
    for block in range(first, stop):
        for corner in range(n_corners):
            offset = (block, corner, 0)
            grad_mass = gather(grad_masses, load(stencil.corners, offset, BLOCK_SIZE))
            store(
                grad_corners,
                corner * BLOCK_SIZE,
                load(grad_weights, offset, BLOCK_SIZE) + grad_mass,
            )
        prefix_sum = full(BLOCK_SIZE, 0, out)
        for axis in range(n_corners):
            # Moving along an axis shifts weight between the two corners that it joins.
            grad_axis = full(BLOCK_SIZE, 0, out)
            for corner in range(n_corners):
                grad_next_corner = load(
                    grad_corners, (corner + 1) % n_corners * BLOCK_SIZE, BLOCK_SIZE
                )
                difference = load(grad_corners, corner * BLOCK_SIZE, BLOCK_SIZE) - grad_next_corner
                grad_axis = where(
                    load(axes, (block, corner, 0), BLOCK_SIZE) == axis, difference, grad_axis
                )
            if axis:
                grad_feature = (prefix_sum - grad_axis * axis) * (scales[axis - 1] / n_corners)
                store(out, (axis - 1, get(stencil.order, block) * BLOCK_SIZE), grad_feature)
            prefix_sum += grad_axis
