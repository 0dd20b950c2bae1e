"""The self message: a point's message to itself, which a filter includes and the energy does not.

With S = Σ K[i, i] μ over the terms, the self message of marginals q is -S q.
"""

from typing import NamedTuple

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline
from fieldwise.core.jit.vector import (
    Vector,
    fma,
    full,
    get,
    load,
    local_array,
    maximum,
    reduce_max,
    reduce_sum,
    store,
)
from fieldwise.dense.backends.numba.row_math import multiply_row, softmax, softmax_vjp

_MAX_NEWTON_STEPS = 200
_MAX_DAMPED_STEPS = 20_000


class SelfTerm(NamedTuple):
    diagonals: tuple[Array, ...]
    """K[i, i] of each term."""
    potts_weights: Array
    """Shape (n_terms, width). It is used if every term has Potts weights."""
    matrices: Array | None
    """Otherwise -μ of each term with its rows centered, shape (n_terms, n_labels, width)."""
    norms: Array
    """The spectral norm of each matrix."""
    epsilon: float
    """The machine epsilon of the rows' dtype."""


@inline
def _sum_potts_weights(term: SelfTerm, point: int, width: int) -> Vector:
    weights = full(width, 0, term.potts_weights)
    for index, diagonal in enumerate(term.diagonals):
        weights = fma(get(diagonal, point), load(term.potts_weights, index * width, width), weights)
    return weights


@inline
def _sum_matrix_norms(term: SelfTerm, point: int) -> float:
    norm = 0.0
    for index, diagonal in enumerate(term.diagonals):
        norm += get(diagonal, point) * term.norms[index]
    return norm


@inline
def _compute_message(
    term: SelfTerm, matrices: Array | None, point: int, q: Vector, width: int
) -> Vector:
    if matrices is None:
        return _sum_potts_weights(term, point, width) * q
    message, entries = full(width, 0, q), local_array(1, width, q)
    store(entries, 0, q)
    for index, diagonal in enumerate(term.diagonals):
        message = fma(
            get(diagonal, point), multiply_row(entries, 0, matrices[index], 0, width), message
        )
    return message


@inline
def compute_self_message(term: SelfTerm, point: int, q: Vector, width: int) -> Vector:
    return _compute_message(term, term.matrices, point, q, width)


@inline
def _solve_by_newton(v: Vector, z: Vector, q: Vector, previous: Vector, epsilon: float) -> Vector:
    """Solve ``solve_row``'s equation for S = -diag(v), where a Newton step takes linear time."""
    current_message = v * previous
    residual = v * q - current_message
    magnitude = reduce_sum(residual * residual)
    for _ in range(_MAX_NEWTON_STEPS):
        h = q / fma(v, q, 1)
        q_step = h * (reduce_sum(h * residual) / reduce_sum(h) - residual)
        # The error of the linearized step is the square of this one.
        if magnitude <= 4 * epsilon:
            return maximum(q + q_step, 0)
        step, length = fma(v, q_step, residual), 1.0
        while True:
            trial = softmax(z - step)
            trial_residual = v * trial - (current_message + step)
            if reduce_sum(trial_residual * trial_residual) <= (1 - length / 4) ** 2 * magnitude:
                break
            step, length = step * 0.5, length / 2
            if length < epsilon:
                return q
        z, q, current_message, residual = z - step, trial, current_message + step, trial_residual
        magnitude = reduce_sum(residual * residual)
    return q


@inline
def _solve(
    term: SelfTerm,
    matrices: Array | None,
    point: int,
    z: Vector,
    q: Vector,
    previous: Vector,
    width: int,
) -> Vector:
    if matrices is None:
        return _solve_by_newton(
            _sum_potts_weights(term, point, width), z, q, previous, term.epsilon
        )
    # A damped iteration, under which the free energy falls however early it stops.
    norm = _sum_matrix_norms(term, point)
    current_message = compute_self_message(term, point, previous, width)
    for _ in range(_MAX_DAMPED_STEPS):
        residual = compute_self_message(term, point, q, width) - current_message
        if reduce_max(abs(residual)) <= 16 * term.epsilon * (1 + norm):
            break
        step = residual * (1 / (1 + norm / 2))
        z, current_message = z - step, current_message + step
        q = softmax(z)
    return q


@inline
def solve_row(
    term: SelfTerm, point: int, z: Vector, q: Vector, previous: Vector, width: int
) -> Vector:
    """Solve CCCP's equation for one point: q = softmax(logits - self message of q).

    The search starts at ``q`` = softmax(``z``), where ``z`` is the logits minus the self message of
    the ``previous`` marginals.
    """
    return _solve(term, term.matrices, point, z, q, previous, width)


@inline
def _solve_vjp(
    term: SelfTerm, matrices: Array | None, point: int, gradient: Vector, q: Vector, width: int
) -> Vector:
    if matrices is None:
        v = _sum_potts_weights(term, point, width)
        inverse_diagonal = 1 / fma(v, q, 1)
        return inverse_diagonal * fma(
            q,
            reduce_sum(v * q * inverse_diagonal * gradient) / reduce_sum(q * inverse_diagonal),
            gradient,
        )
    norm, magnitude, b = _sum_matrix_norms(term, point), reduce_max(abs(gradient)), gradient
    for _ in range(_MAX_DAMPED_STEPS):
        residual = gradient - b - softmax_vjp(compute_self_message(term, point, b, width), q)
        b = fma(residual, 1 / (1 + norm / 2), b)
        # A scaled loss can overflow, and its NaN must end the loop too.
        if not reduce_max(abs(residual)) > 16 * term.epsilon * (1 + norm) * magnitude:
            break
    return b


@inline
def solve_row_vjp(term: SelfTerm, point: int, gradient: Vector, q: Vector, width: int) -> Vector:
    """Map the gradient of the logits that ``solve_row`` finds to that of its input logits.

    ``term`` holds the transposed matrices.
    """
    return _solve_vjp(term, term.matrices, point, gradient, q, width)
