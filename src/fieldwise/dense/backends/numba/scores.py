"""Conversion of a caller's scores to unary logits, with validation in the same pass."""

import itertools
import math

import numpy as np

from fieldwise.core.checks import Array, as_read_only
from fieldwise.core.jit import inline, kernel, static
from fieldwise.core.jit.vector import (
    Vector,
    any_lane,
    astype,
    full,
    get,
    local_array,
    log,
    maximum,
    prefetch,
    put,
    reduce_max,
    store,
    where,
)
from fieldwise.core.threads import parallel_map
from fieldwise.dense.backends.numba.blocks import (
    BLOCK_SIZE,
    GROUP_LANES,
    MAX_NARROW_WIDTH,
    allocate_point_rows,
    count_blocks,
    get_row_width,
    load_columns,
    prefetch_lanes,
    split_into_strips,
    store_block,
)
from fieldwise.dense.backends.numba.conversion import transpose_planes, widen_halves
from fieldwise.dense.model.domain import Domain
from fieldwise.dense.model.scores import (
    LOGITS,
    PROBABILITIES,
    PROBABILITY_FLOOR,
    PROBABILITY_SLACK,
    UNDERFLOW_GAP,
    check_rows,
    get_score_kind,
)

_VALUES_PER_CHUNK = 2**16


def compute_unary_logits(
    scores: Array,
    name: str,
    domain: Domain,
    threads: int,
    *,
    sigmoid: bool = False,
    dtype: type = np.float32,
    floor: float = PROBABILITY_FLOOR,
) -> Array:
    """Return point rows of logits for every pixel, from ``scores`` whose label axis is last.

    ``name`` is the caller's argument, which selects the kind of scores. Coarse scores are
    upsampled to the grid of ``domain``.
    """
    kind, n_pixels = get_score_kind(name), math.prod(domain.grid)
    n_labels = 2 if sigmoid else scores.shape[-1]
    out = allocate_point_rows(n_pixels, n_labels, np.dtype(dtype))
    if scores.shape[:-1] != domain.grid:
        upsampled = np.empty((n_pixels, 1), np.float32) if sigmoid else out[:n_pixels]
        strides = np.divide(domain.grid, scores.shape[:-1])
        upsample(scores, upsampled.reshape(*domain.grid, -1), strides, 0 * strides, threads)
        scores = upsampled
    source = scores.reshape(n_pixels, -1)
    check_rows(source, convert_scores(source, kind, floor, out, threads), name, domain)
    return out


def convert_scores(source: Array, kind: int, floor: float, out: Array, threads: int) -> Array:
    """Write the logits of each row of ``source`` to ``out``. Return which rows are invalid."""
    n_points, n_labels = len(source), out.shape[1]
    is_invalid = np.empty(count_blocks(n_points) * BLOCK_SIZE, np.bool_)
    chunk_size = count_blocks(max(_VALUES_PER_CHUNK // n_labels, 1)) * BLOCK_SIZE
    width = get_row_width(n_labels)
    is_direct = source.dtype == _get_working_dtype(source) and source.flags.c_contiguous
    is_direct = is_direct and source.flags.aligned and source.shape[1] == n_labels

    def convert_rows(rows: Array, start: int, stop: int) -> None:
        arguments = as_read_only(rows), kind, floor, out[start:], is_invalid[start:stop]
        if width > MAX_NARROW_WIDTH:
            _convert_wide_rows(*arguments)
        else:
            _convert_rows(*arguments, static(width))

    def convert_strip(strip: tuple[int, int]) -> None:
        first, stop = strip[0] * BLOCK_SIZE, strip[1] * BLOCK_SIZE
        if is_direct:
            # A vector of the last block would extend past the source, so that block is staged.
            direct_stop = stop if stop < n_points else stop - BLOCK_SIZE
            convert_rows(source[first:], first, direct_stop)
            first = direct_stop
        staging = allocate_point_rows(
            min(chunk_size, stop - first), n_labels, _get_working_dtype(source)
        )
        staging[max(n_points - first, 0) :] = 0
        for start in range(first, stop, chunk_size):
            chunk_stop = min(start + chunk_size, stop)
            _stage_rows(source, start, chunk_stop, staging, kind)
            convert_rows(staging, start, chunk_stop)

    parallel_map(convert_strip, split_into_strips(n_points), threads)
    return is_invalid[:n_points]


def _get_working_dtype(scores: Array) -> np.dtype:
    return np.dtype(np.float32 if np.can_cast(scores.dtype, np.float32) else np.float64)


def _stage_rows(source: Array, start: int, stop: int, staging: Array, kind: int) -> None:
    """Copy ``source[start:stop]``, of any dtype and layout, to the start of ``staging``."""
    chunk = source[start:stop]
    if chunk.shape[1] < staging.shape[1]:
        # One sigmoid channel scores label 1 against label 0.
        staging[: len(chunk), 1] = chunk[:, 0]
        staging[: len(chunk), 0] = 1 - staging[: len(chunk), 1] if kind == PROBABILITIES else 0
    elif source.flags.aligned and source.dtype == staging.dtype and source.flags.f_contiguous:
        transpose_planes(as_read_only(source.T), start, start + len(chunk), staging)
    elif source.dtype == np.float16 and chunk.size % BLOCK_SIZE == 0:
        widen_halves(as_read_only(_read_half_bits(source, start, stop)), staging)
    else:
        staging[: len(chunk)] = chunk


def _read_half_bits(source: Array, start: int, stop: int) -> Array:
    """Return the float16 rows ``source[start:stop]`` as contiguous int16."""
    bits = source.view(np.int16)
    if not (bits.flags.f_contiguous and bits.flags.aligned):
        return np.require(bits[start:stop], requirements=["C", "A"])
    rows = np.empty(bits[start:stop].shape, np.int16)
    transpose_planes(as_read_only(bits.T), start, start + len(rows), rows)
    return rows


def upsample(coarse: Array, out: Array, strides: Array, offsets: Array, threads: int) -> None:
    """Interpolate scores that lie ``strides`` pixels apart, into pixels that begin at ``offsets``.

    One axis at a time, the first one last: most of the work is then on long, contiguous rows.
    """
    values = np.array(coarse, np.float32, order="C")
    for axis in reversed(range(out.ndim - 1)):
        outer, size, new_size = math.prod(values.shape[:axis]), values.shape[axis], out.shape[axis]
        shape = (*values.shape[:axis], *out.shape[axis:])
        resized = np.empty(shape, np.float32) if axis else out
        arrays = values.reshape(outer, size, -1), resized.reshape(outer, new_size, -1)
        bounds = [outer * new_size * k // threads for k in range(threads + 1)]
        mapping = float(strides[axis]), float(offsets[axis])
        tasks = [(*arrays, *mapping, *span) for span in itertools.pairwise(bounds)]
        parallel_map(lambda task: _interpolate_axis(*task), tasks, threads)
        values = resized


@inline
def _load_scores(scores: Array, kind: int, point: int, column: int, lanes: int) -> Vector:
    """Load ``lanes`` scores of one point. Energies are negated, and padding is the lowest score."""
    if kind == PROBABILITIES:
        return load_columns(scores, point, column, lanes, 0)
    sign = np.float32(1 if kind == LOGITS else -1)
    return load_columns(scores, point, column, lanes, -sign * np.inf) * sign


@inline
def _is_invalid(values: Vector, kind: int, peak: float) -> bool:
    """Return whether ``values``, from a row whose maximum is ``peak``, make that row invalid."""
    if kind == PROBABILITIES:
        return any_lane(~(abs(values - 0.5) <= 0.5 + PROBABILITY_SLACK))
    return any_lane(values != values) or peak == -np.inf or (peak == np.inf and kind != LOGITS)


@inline
def _compute_logits(values: Vector, kind: int, peak: float, floor: float, like: Array) -> Vector:
    """Convert ``values``, from a row whose maximum is ``peak``, to logits in ``like``'s dtype."""
    if kind == PROBABILITIES:
        return log(maximum(astype(values, like), floor))
    # Subtracting before narrowing keeps small differences between large scores.
    z = astype(where(values == peak, 0, values - peak), like)
    return where(z == -np.inf, -UNDERFLOW_GAP, z) if kind == LOGITS else z


@kernel
def _convert_rows(
    scores: Array, kind: int, floor: float, out: Array, is_invalid: Array, width: int
) -> None:
    """Fill whole blocks of ``out``, which may be ``scores``. Flag invalid rows, and zero them."""
    logits = local_array(BLOCK_SIZE, width, out)
    for block in range(len(is_invalid) // BLOCK_SIZE):
        for lane in range(BLOCK_SIZE):
            point = block * BLOCK_SIZE + lane
            prefetch_lanes(scores, (point + 4 * BLOCK_SIZE) * scores.shape[1], width)
            values = _load_scores(scores, kind, point, 0, width)
            peak = reduce_max(values)
            store(logits, lane * width, _compute_logits(values, kind, peak, floor, out))
            put(is_invalid, point, _is_invalid(values, kind, peak))
            if get(is_invalid, point):
                store(logits, lane * width, full(width, 0, out))
        store_block(out, block, logits, width)


@kernel
def _convert_wide_rows(
    scores: Array, kind: int, floor: float, out: Array, is_invalid: Array
) -> None:
    """Do as ``_convert_rows`` does, for any number of labels above ``MAX_NARROW_WIDTH``."""
    n_labels = scores.shape[1]
    last_column = n_labels - GROUP_LANES
    for point in range(len(is_invalid)):
        # The last group overlaps the one before it, so it is loaded before anything is stored.
        peaks = last = _load_scores(scores, kind, point, last_column, GROUP_LANES)
        for column in range(0, last_column, GROUP_LANES):
            prefetch(scores, (point + 4) * n_labels + column)
            peaks = maximum(peaks, _load_scores(scores, kind, point, column, GROUP_LANES))
        peak = reduce_max(peaks)
        is_row_invalid = False
        for column in range(0, n_labels, GROUP_LANES):
            prefetch(out, (point + 4) * n_labels + column)
            is_last = column >= last_column
            values = last if is_last else _load_scores(scores, kind, point, column, GROUP_LANES)
            is_row_invalid |= _is_invalid(values, kind, peak)
            logits = _compute_logits(values, kind, peak, floor, out)
            store(out, point * n_labels + min(column, last_column), logits)
        put(is_invalid, point, is_row_invalid)
        if is_row_invalid:
            out[point] = 0


@kernel
def _interpolate_axis(
    source: Array, out: Array, stride: float, offset: float, first: int, stop: int
) -> None:
    """Resize the middle of three axes linearly, for a range of the output's rows of the last axis.

    Pixels are squares that tile the same extent, as in Pillow and torch's ``align_corners=False``.
    """
    size, new_size = source.shape[1], out.shape[1]
    for row in range(first, stop):
        outer, index = divmod(row, new_size)
        position = min(max((index + offset + 0.5) / stride - 0.5, 0), size - 1)
        low, high = int(np.floor(position)), int(np.ceil(position))
        # Neither weight is ever zero, since zero times an infinite energy is NaN.
        weight = np.float32(min(position - low, 1 - 1e-7) if high > low else 0.5)
        before, after, target = source[outer, low], source[outer, high], out[outer, index]
        for inner in range(len(target)):
            target[inner] = (np.float32(1) - weight) * before[inner] + weight * after[inner]
