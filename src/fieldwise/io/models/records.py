"""What the model formats share: length-prefixed records, table transposition and size limits."""

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import TooLargeError
from fieldwise.core.jit import kernel
from fieldwise.core.memory import require_memory
from fieldwise.sparse.model.costs import compute_row_starts, concatenate_ranges

MAX_NUMBER_COUNT = 2**30 - 1
_BYTES_PER_NUMBER = 40


def check_size(number_count: float, subject: str) -> None:
    """Raise ``TooLargeError`` if ``subject`` has too many numbers for the limit or the memory."""
    hint = "Check that the file is not damaged."
    if number_count > MAX_NUMBER_COUNT:
        raise TooLargeError(
            f"{subject} would be {number_count:.4g} numbers; the limit is 2^30. {hint}"
        )
    require_memory(_BYTES_PER_NUMBER * number_count, f"reading {subject}", hint)


@kernel
def _scan_records(numbers: Array, field_count: int, max_length: int, starts: Array) -> int:
    for record in range(len(starts) - 1):
        index = starts[record] + field_count
        length = numbers[index] if index < len(numbers) else -1.0
        if not (0 <= length <= min(max_length, len(numbers) - index - 1) and length == int(length)):
            return record
        starts[record + 1] = index + 1 + int(length)
    return len(starts) - 1


def find_records(numbers: Array, record_count: int, field_count: int, max_length: int) -> Array:
    """Return the start of each record and the end of the last, up to the first invalid record.

    A record is ``field_count`` numbers, a length of at most ``max_length``, and that many items.
    """
    starts = np.zeros(min(record_count, len(numbers)) + 1, np.int64)
    return starts[: _scan_records(numbers, field_count, max_length, starts) + 1]


def unpack_records(numbers: Array, starts: Array, field_count: int) -> tuple[Array, Array]:
    """Return the items of all records, concatenated, and the length of each record."""
    lengths = np.diff(starts) - field_count - 1
    return numbers[concatenate_ranges(starts[:-1] + field_count + 1, lengths)], lengths


def pack_records(items: Array, lengths: Array, *fields: Array) -> Array:
    """Insert each record's ``fields`` and length before its items; see ``unpack_records``."""
    headers = np.stack([*fields, lengths], axis=1)
    indices = np.repeat(np.cumsum(lengths) - lengths, headers.shape[1])
    return np.insert(items, indices, headers.ravel())


def multiply_items(items: Array, lengths: Array) -> Array:
    """Return the product of each record's items, as a float."""
    products, has_items = np.ones(len(lengths)), lengths > 0
    with np.errstate(over="ignore"):
        starts = (np.cumsum(lengths) - lengths)[has_items]
        products[has_items] = np.multiply.reduceat(items, starts, dtype=float)
    return products


def index_reversed_items(lengths: Array) -> Array:
    """Return the indices that reverse the items within each record."""
    starts = compute_row_starts(lengths)
    return np.repeat(starts[:-1] + starts[1:] - 1, lengths) - np.arange(starts[-1])


def transpose_tables(values: Array, shapes: Array, orders: Array, axes: Array) -> Array:
    """Apply ``np.transpose`` to each of the C-order tables that ``values`` concatenates.

    Table k has the next ``orders[k]`` entries of ``shapes``, and ``axes`` indexes ``shapes``.
    """
    out = np.empty(len(values))
    _transpose(values, shapes, compute_row_starts(orders), axes, np.empty_like(shapes), out)
    return out


@kernel
def _transpose(
    values: Array, shapes: Array, starts: Array, axes: Array, strides: Array, out: Array
) -> None:
    first = 0
    for table in range(len(starts) - 1):
        size = 1
        for axis in range(starts[table + 1] - 1, starts[table] - 1, -1):
            strides[axis] = size
            size *= shapes[axis]
        # The source indices are built up in ``out``, an axis at a time.
        out[first], filled = first, 1
        for index in range(starts[table + 1] - 1, starts[table] - 1, -1):
            axis = axes[index]
            for entry in range(first + filled, first + filled * shapes[axis]):
                out[entry] = out[entry - filled] + strides[axis]
            filled *= shapes[axis]
        for entry in range(first, first + size):
            out[entry] = values[int(out[entry])]
        first += size
