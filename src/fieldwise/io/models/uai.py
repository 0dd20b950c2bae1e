"""The text formats of the UAI competitions: models and evidence.

A table holds factors of a product, exp(−cost), or in an ``.LG`` file their natural logarithms.
"""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError, TooLargeError
from fieldwise.core.memory import require_memory
from fieldwise.io.models.float_parser import HUGE, TINY
from fieldwise.io.models.records import (
    MAX_NUMBER_COUNT,
    check_size,
    find_records,
    multiply_items,
    unpack_records,
)
from fieldwise.io.models.table_order import TableOrder, standardize_tables
from fieldwise.io.models.tokenizer import NumberReader, open_binary
from fieldwise.sparse.model.assembly import (
    RawFactors,
    assemble_factors,
    find_row,
    validate_label_counts,
    validate_scopes,
)
from fieldwise.sparse.model.costs import MAX_COST, compute_row_starts
from fieldwise.sparse.model.factors import TABLE, Factors, fill_tables

_MAX_PLAIN_COST = 600
"""Up to this magnitude of the cost, exp(−cost) is a normal float."""
_MAX_SHIFT = 1e6
_LOG_OF_ZERO = "-1e300"
"""Streams in C++ cannot read -inf."""
_BLOCK_SIZE = 2**18
_FORMATTING_BYTES_PER_ENTRY = 140


def read_factors(path: Path, table_order: TableOrder, *, is_logarithmic: bool) -> Factors:
    with closing(NumberReader(path, has_title=True)) as reader:
        reader.read_up_to(1)
        if reader.title.upper() not in ("MARKOV", "BAYES"):
            raise FieldwiseError(
                f"the file begins with {reader.title[:40]!r}, not MARKOV or BAYES. A model is "
                "ASCII text, and if it is compressed its name must say so."
            )
        n_nodes = reader.read_count(0, "the number of variables", MAX_NUMBER_COUNT)
        if not n_nodes:
            raise reader.build_error(0, "is the number of variables, but a model needs one")
        check_size(n_nodes, "the variables")
        counts = validate_label_counts(reader.read_range(1, n_nodes, "the numbers of labels"))
        n_factors = reader.read_count(1 + n_nodes, "the number of factors", MAX_NUMBER_COUNT)
        scopes, orders = _read_scopes(reader, 2 + n_nodes, n_factors, n_nodes)
        sizes = multiply_items(counts[scopes], orders)
        costs = _read_tables(reader, 2 + n_nodes + n_factors + len(scopes), sizes, is_logarithmic)
        costs = standardize_tables(costs, scopes, orders, counts, reader, table_order)
    terms, weights, kinds = np.arange(n_factors), np.ones(n_factors), np.full(n_factors, TABLE)
    raw_factors = RawFactors(scopes, orders, terms, weights, costs, sizes.astype(np.int64), kinds)
    return assemble_factors(counts, raw_factors, 0)


def _read_scopes(
    reader: NumberReader, first: int, n_factors: int, n_nodes: int
) -> tuple[Array, Array]:
    while len(starts := find_records(reader.values[first:], n_factors, 0, n_nodes)) <= n_factors:
        offset, subject = first + int(starts[-1]), f"the scope of factor {len(starts) - 1}"
        order = reader.read_count(offset, f"the size of {subject}", n_nodes)
        reader.read_range(offset + 1, order, subject)
        check_size(len(reader.values), "the scopes")
        reader.read_up_to(2 * len(reader.values))
    scopes, orders = unpack_records(reader.values[first:], starts, 0)
    return validate_scopes(scopes, orders, n_nodes), orders


def _read_tables(reader: NumberReader, first: int, sizes: Array, is_logarithmic: bool) -> Array:
    if len(sizes):
        check_size(sizes.max(), f"the table of factor {sizes.argmax()}")
    check_size(first + len(sizes) + sizes.sum(), "the tables")
    starts = first + compute_row_starts(sizes.astype(np.int64) + 1)
    end = int(starts[-1])
    reader.read_up_to(end + 1)
    headers = starts[:-1][starts[:-1] < len(reader.values)]
    if (is_invalid := reader.values[headers] != sizes[: len(headers)]).any():
        factor = is_invalid.argmax()
        problem = f"should be {sizes[factor]:.0f}, the size of the table of factor {factor}"
        raise reader.build_error(headers[factor], problem)
    if not reader.has_numbers(end):
        raise reader.build_truncation_error(
            f"the table of factor {find_row(starts, len(reader.values))}"
        )
    if reader.has_numbers(end + 1):
        raise reader.build_error(end, "follows the last table. Check the number of factors")

    is_entry = np.ones(end, np.bool_)
    is_entry[:first] = is_entry[headers] = False
    entries = reader.values[is_entry]
    minimum, maximum = entries.min(initial=1), entries.max(initial=0)
    if maximum > (limit := MAX_COST if is_logarithmic else HUGE):
        raise reader.build_error(
            np.argmax(is_entry & (reader.values > limit)), "is too large an entry"
        )
    if is_logarithmic:
        entries[entries < -MAX_COST] = -math.inf
        return np.subtract(0, entries, out=entries)
    if minimum < 0:
        problem = "is negative. If the tables hold logarithms, end the file's name in .LG"
        raise reader.build_error(np.argmax(is_entry & (reader.values < 0)), problem)
    with np.errstate(divide="ignore"):
        costs = 0 - np.log(entries)
    if (is_out_of_range := (entries == TINY) | (entries == HUGE)).any():
        costs[is_out_of_range] = -reader.read_logarithms()[is_entry][is_out_of_range]
    return _round_near_integers(costs)


def _round_near_integers(costs: Array) -> Array:
    """Round ``costs`` if all are integers up to the error of exp and log. Those solve faster."""
    for part in costs[:256], costs:
        if not np.allclose(rounded := np.rint(part), part, rtol=2.0**-50, atol=0):
            return costs
    return rounded


def read_evidence(path: Path) -> dict[int, int]:
    """Read a count and that many (variable, label) pairs. A sample count of 1 may precede them."""
    with closing(NumberReader(path)) as reader:
        if not reader.has_numbers(1):
            raise FieldwiseError("the file is empty. For no evidence, it should hold 0.")
        n_pairs, first = reader.read_count(0, "a count", MAX_NUMBER_COUNT // 2), 1
        if n_pairs == 1 and (reader.has_numbers(4) or not reader.has_numbers(3)):
            n_pairs, first = (
                reader.read_count(1, "the number of observations", MAX_NUMBER_COUNT // 2),
                2,
            )
        check_size(2 * n_pairs, "the observations")
        pairs = reader.read_range(first, 2 * n_pairs, f"the {n_pairs} observations")
        if reader.has_numbers(first + len(pairs) + 1):
            problem = f"follows the {n_pairs} observations. Keep one sample in a file"
            raise reader.build_error(first + len(pairs), problem)
        if (
            is_invalid := (pairs < 0) | (pairs > MAX_NUMBER_COUNT) | (pairs != np.floor(pairs))
        ).any():
            raise reader.build_error(first + int(is_invalid.argmax()), "is no variable or label")
        evidence: dict[int, int] = {}
        for index, (node, label) in enumerate(pairs.astype(int).reshape(-1, 2).tolist()):
            if evidence.setdefault(node, label) != label:
                raise reader.build_error(
                    first + 2 * index, "is a variable with two different labels"
                )
        return evidence


def write_factors(factors: Factors, path: Path, *, is_logarithmic: bool) -> None:
    counts, sizes = factors.n_labels, factors.sizes
    number_count = counts.sum() + sizes.sum(dtype=float) + len(factors.scopes) + 2 * len(sizes)
    if number_count + 4 * len(counts) > MAX_NUMBER_COUNT:
        raise TooLargeError(
            f"the tables would be {number_count:.4g} numbers; the limit is 2^30. "
            "Write .h5, which keeps Potts, truncated and shared terms small."
        )
    max_size = float(max(counts.max(), sizes.max(initial=0)))
    job = f"formatting a table of {max_size:,.0f} entries"
    require_memory(_FORMATTING_BYTES_PER_ENTRY * max_size, job, "Write .h5 instead.")
    # Moving each table's minimum into the constant lets programs that read floats read the file.
    shifts = [
        _compute_shifts(costs, starts, is_logarithmic)
        for costs, starts in _generate_table_blocks(factors)
    ]
    constant = math.fsum([factors.constant, *(shift.sum() for shift in shifts)])
    constants = _split_constant(
        constant, 1 if is_logarithmic else 2 * (len(counts) + len(sizes)) + 2048
    )
    orders = np.concatenate([np.ones_like(counts), factors.orders, np.zeros(len(constants), int)])
    scopes = np.append(np.arange(len(counts)), factors.scopes)
    with open_binary(path, "wb") as file:
        labels = " ".join(map(str, counts.tolist()))
        file.write(f"MARKOV\n{len(counts)}\n{labels}\n{len(orders)}\n".encode())
        file.write(_format_records(scopes.astype(str).astype(object), orders, " "))
        for (costs, starts), shift in zip(_generate_table_blocks(factors), shifts, strict=True):
            lengths = np.diff(starts)
            file.write(
                _format_records(
                    _format_costs(costs - shift.repeat(lengths), is_logarithmic), lengths, "\n"
                )
            )
        file.write(
            _format_records(
                _format_costs(constants, is_logarithmic), np.ones(len(constants), int), "\n"
            )
        )


def _generate_table_blocks(factors: Factors) -> Iterator[tuple[Array, Array]]:
    """Yield blocks of complete tables, unary ones first, with the offset of each table."""
    for is_unary, starts in (
        (True, factors.unary.starts),
        (False, compute_row_starts(factors.sizes)),
    ):
        first = 0
        while first < len(starts) - 1:
            end = max(find_row(starts, starts[first] + _BLOCK_SIZE), first + 1)
            costs = np.empty(starts[end] - starts[first])
            if is_unary:
                costs[:] = factors.unary.values[starts[first] : starts[end]]
            else:
                fill_tables(factors, first, starts[first : end + 1], costs)
            yield costs, starts[first : end + 1] - starts[first]
            first = end


def _compute_shifts(costs: Array, starts: Array, is_logarithmic: bool) -> Array:
    """Return the offset to move from each table into the constant."""
    minima = np.floor(np.minimum.reduceat(costs, starts[:-1]))
    is_large = (np.abs(minima) > _MAX_PLAIN_COST / 2) & (np.abs(minima) <= _MAX_SHIFT)
    return np.where(is_large & (not is_logarithmic), minima, 0)


def _split_constant(constant: float, max_count: int) -> Array:
    """Split ``constant`` into summands with normal exponentials, if ``max_count`` suffice."""
    full_count = (
        int(abs(constant) // _MAX_PLAIN_COST) if abs(constant) < max_count * _MAX_PLAIN_COST else 0
    )
    parts = np.full(full_count, math.copysign(_MAX_PLAIN_COST, constant))
    return np.append(parts, remainder) if (remainder := constant - parts.sum()) else parts


def _format_costs(costs: Array, is_logarithmic: bool) -> Array:
    distinct, indices = np.unique(costs, return_inverse=True)
    with np.errstate(over="ignore", under="ignore"):
        entries = 0 - distinct if is_logarithmic else np.exp(-distinct)
    tokens = np.array([repr(entry).removesuffix(".0") for entry in entries.tolist()], object)
    if is_logarithmic:
        tokens[np.isinf(distinct)] = _LOG_OF_ZERO
    else:
        is_out_of_range = (np.abs(distinct) > _MAX_PLAIN_COST) & np.isfinite(distinct)
        tokens[is_out_of_range] = list(map(_format_exponential, distinct[is_out_of_range].tolist()))
    return tokens[indices]


def _format_exponential(cost: float) -> str:
    """Return exp(−cost) as a decimal token, whose exponent may have any length."""
    power = -cost / math.log(10)
    return f"{10 ** (power % 1)!r}e{math.floor(power)}"


def _format_records(tokens: Array, lengths: Array, separator: str) -> bytes:
    """Return one line for each record: its length, ``separator`` and its tokens."""
    headers = lengths.astype(str).astype(object)
    records = np.empty((len(tokens) + len(lengths), 2), object)
    records[:, 0], records[:, 1] = np.insert(tokens, compute_row_starts(lengths)[:-1], headers), " "
    starts = compute_row_starts(lengths + 1)
    records[starts[:-1], 1], records[starts[1:] - 1, 1] = separator, "\n"
    return "".join(records.ravel().tolist()).encode()
