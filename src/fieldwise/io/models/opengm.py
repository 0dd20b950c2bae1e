"""OpenGM 2's HDF5 files.

A group holds flat arrays: ``header``, ``numbers-of-states``, ``factors`` and, for each type of
function, its ``indices`` (shapes) and ``values``. In a table, the first variable runs fastest.
"""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.errors import FieldwiseError, TooLargeError, import_extra
from fieldwise.core.memory import require_memory
from fieldwise.io.models.records import (
    check_size,
    find_records,
    index_reversed_items,
    multiply_items,
    pack_records,
    transpose_tables,
    unpack_records,
)
from fieldwise.sparse.model.assembly import (
    RawFactors,
    assemble_factors,
    find_first_out_of_range,
    validate_label_counts,
    validate_scopes,
)
from fieldwise.sparse.model.costs import MAX_COST, compute_row_starts, concatenate_ranges
from fieldwise.sparse.model.factors import (
    TABLE,
    Factors,
    group_by_keys,
    select_factors,
    tabulate_factors,
)
from fieldwise.sparse.model.graph import LINEAR, QUADRATIC

_EXPLICIT, _ABSOLUTE, _SQUARED, _POTTS, _POTTS_N = _SUPPORTED_TYPES = (
    16000,
    16003,
    16005,
    16006,
    16007,
)
_UNSUPPORTED_TYPE_NAMES = {
    15995: "LabelCostFunction",
    15996: "SumConstraintFunction",
    15997: "NumLabelsLimitationFunction",
    15998: "LabelOrderFunction",
    15999: "LinearConstraintFunction",
    16001: "SparseFunction",
    16002: "AbsoluteDifferenceFunction",
    16004: "SquaredDifferenceFunction",
    16008: "ConstantFunction",
    16009: "StaticSingleSiteFunction",
    16010: "DynamicSingleSiteFunction",
    16011: "PottsGFunction",
    16033: "FoEFunction",
    16100: "PythonFunction",
    16165: "LPotts",
    16166: "LUnary",
    16167: "LWeightedSumOfFunctions",
}
_VERSION = [2, 0]
_STORED_AS_DOUBLE = 1
_MAX_COMPRESSION_RATIO = 1100
"""Slightly above the maximum compression ratio of deflate."""
_MAX_POTTS_N_ENTRIES = 2**24
_HDF5_ERRORS = (OSError, RuntimeError, LookupError, TypeError, ValueError, OverflowError)


class _Functions(NamedTuple):
    """Function k is ``offsets[k] + weights[k] * term``. The last three are as in ``RawFactors``."""

    shapes: Array
    orders: Array
    offsets: Array
    weights: Array
    terms: Array
    values: Array
    sizes: Array
    kinds: Array


def read_factors(path: Path, name: str | None) -> Factors:
    h5py = import_extra("h5py", "formats")
    with path.open("rb") as stream, _wrap_hdf5_errors(), h5py.File(stream) as file:
        group = _get_member(file, name or _find_default_group(file), h5py.Group)
        header = _read_dataset(group, "header")
        if header[:2].tolist() != _VERSION or find_first_out_of_range(header, 0, 2**53) is not None:
            raise FieldwiseError("the header is not that of OpenGM's format 2.0.")
        n_nodes, n_factors, n_types = map(int, header[2:5])
        types = header[5 : 5 + 2 * n_types].astype(np.int64).reshape(n_types, 2)
        if len(np.unique(used := types[types[:, 1] > 0, 0])) < len(used):
            raise FieldwiseError("the header lists a function type twice.")
        counts = validate_label_counts(_read_dataset(group, "numbers-of-states", n_nodes))
        records = _read_dataset(group, "factors") if n_factors else np.empty(0)
        parts = [_read_functions(group, code, count) for code, count in types.tolist() if count]
    return _assemble_model(counts, records, n_factors, types[:, 1], parts)


@contextmanager
def _wrap_hdf5_errors() -> Iterator[None]:
    try:
        yield
    except FieldwiseError:
        raise
    except _HDF5_ERRORS as error:
        reason = " ".join(str(error).split())
        raise FieldwiseError(
            f"the file is truncated, damaged or not an HDF5 model: {reason}"
        ) from error


def _find_default_group(file: Any) -> str:
    if "gm" in (names := list(file)) or len(names) == 1:
        return "gm" if "gm" in names else names[0]
    raise FieldwiseError(
        f"the file has the groups {names!s:.200}. Select one with group=.", parameter="group"
    )


def _get_member(group: Any, name: str, kind: type) -> Any:
    """Return the ``kind`` at ``name``, without following links, which could lead to any file."""
    h5py = import_extra("h5py", "formats")
    for step in str(name).strip("/").split("/"):
        if not isinstance(group.get(step, getlink=True), h5py.HardLink):
            raise FieldwiseError(f"the file has no {name!r}, so it is not a complete OpenGM model.")
        group = group[step]
    if not isinstance(group, kind):
        raise FieldwiseError(f"{name!r} is not a {kind.__name__.lower()}.")
    return group


def _read_dataset(group: Any, name: str, length: float | None = None) -> Array:
    data = _get_member(group, name, import_extra("h5py", "formats").Dataset)
    if data.ndim != 1 or data.dtype.kind not in "iuf" or data.external or data.is_virtual:
        raise FieldwiseError(f"dataset {name!r} is not a list of numbers within the file.")
    check_size(data.shape[0], f"dataset {name!r}")
    if length is not None and data.size != length:
        raise FieldwiseError(
            f"dataset {name!r} has {data.size:,} entries, but needs {length:,.0f}."
        )
    if data.nbytes > _MAX_COMPRESSION_RATIO * group.file.id.get_filesize():
        raise FieldwiseError(
            f"dataset {name!r} claims {data.size:,} entries, which it cannot hold."
        )
    with np.errstate(invalid="ignore", over="ignore"):
        return data[()].astype(np.float64, copy=False)


def _find_all_records(numbers: Array, n_records: int, n_fields: int, name: str) -> Array:
    starts = find_records(numbers, n_records, n_fields, len(numbers))
    if len(starts) <= n_records or starts[-1] != len(numbers):
        raise FieldwiseError(
            f"dataset {name!r} should hold {n_records:,} records, "
            f"but is invalid at entry {starts[-1]}."
        )
    return starts


def _read_functions(group: Any, code: int, count: int) -> _Functions:
    if code not in _SUPPORTED_TYPES:
        raise FieldwiseError(
            f"the model uses OpenGM's {_UNSUPPORTED_TYPE_NAMES.get(code, 'unknown function')} "
            f"(type {code}). Save it with explicit, Potts, Potts-N, truncated absolute or "
            "truncated squared functions."
        )
    indices, values = f"function-id-{code}/indices", f"function-id-{code}/values"
    if code in (_EXPLICIT, _POTTS_N):
        numbers = _read_dataset(group, indices)
        shapes, orders = unpack_records(numbers, _find_all_records(numbers, count, 0, indices), 0)
    else:
        shapes, orders = _read_dataset(group, indices, 2 * count), np.full(count, 2)
    if (index := find_first_out_of_range(shapes, 1, 2**30)) is not None:
        raise FieldwiseError(f"dataset {indices!r} gives a function {shapes[index]:g} labels.")
    shapes, sizes = shapes.astype(np.int64), multiply_items(shapes, orders)
    costs = _read_dataset(group, values, sizes.sum() if code == _EXPLICIT else 2 * count)
    costs[costs > MAX_COST] = math.inf
    if not costs.min() >= -MAX_COST:
        raise FieldwiseError(
            f"dataset {values!r} holds {costs.min()}. Costs must be at least -1e100, and not NaN."
        )
    if code in (_POTTS, _POTTS_N):
        return _convert_potts_functions(shapes, orders, sizes, costs[::2], costs[1::2])
    terms, zeros, ones = np.arange(count), np.zeros(count), np.ones(count, np.int64)
    if code == _EXPLICIT:
        # A table of the reversed shape, with its axes reversed.
        reversed_axes = index_reversed_items(orders)
        tables = transpose_tables(costs, shapes[reversed_axes], orders, reversed_axes)
        return _Functions(shapes, orders, zeros, ones, terms, tables, sizes, TABLE * ones)
    if (caps := costs[::2]).min() < 0:
        raise FieldwiseError(f"dataset {values!r} truncates a distance at {caps.min()}, below 0.")
    kinds = ones * (LINEAR if code == _ABSOLUTE else QUADRATIC)
    return _Functions(shapes, orders, zeros, costs[1::2], terms, caps, ones, kinds)


def _convert_potts_functions(
    shapes: Array, orders: Array, sizes: Array, equal: Array, unequal: Array
) -> _Functions:
    """Convert Potts functions: pairwise ones share the Potts term, others a table per shape."""
    with np.errstate(invalid="ignore"):
        # Otherwise an offset and a weight would lose the smaller cost, or make a table of 0 · ∞.
        is_splittable = np.isclose(equal + (unequal - equal), unequal, rtol=2.0**-46, atol=0)
        is_splittable &= np.isfinite(equal) & ((orders == 2) | np.isfinite(unequal))
        offsets, weights = (
            np.where(is_splittable, equal, 0),
            np.where(is_splittable, unequal - equal, 1),
        )
    terms, starts = np.zeros(len(orders), np.int64), compute_row_starts(orders)
    rows: dict[Any, int] = {}
    tables, n_entries = [np.ones(1)], 0
    for index in np.flatnonzero(~is_splittable | (orders != 2)).tolist():
        shape = tuple(shapes[starts[index] : starts[index + 1]].tolist())
        costs = (0, 1) if is_splittable[index] else (equal[index], unequal[index])
        terms[index] = rows.setdefault((shape, costs), len(tables))
        if terms[index] == len(tables):
            if (n_entries := n_entries + sizes[index]) > _MAX_POTTS_N_ENTRIES:
                raise TooLargeError(
                    f"with a Potts-N function on {len(shape)} variables, their tables pass the "
                    "limit of 2^24 entries. Use smaller factors."
                )
            table, step = np.full(math.prod(shape), costs[1], float), 0
            for length in shape:
                step = step * length + 1
            table[[label * step for label in range(min(shape, default=1))]] = costs[0]
            tables.append(table)
    lengths, kinds = np.array(list(map(len, tables))), np.full(len(tables), TABLE)
    kinds[0] = LINEAR
    values = np.concatenate(tables)
    return _Functions(shapes, orders, offsets, weights, terms, values, lengths, kinds)


def _assemble_model(
    counts: Array, records: Array, n_factors: int, n_functions: Array, parts: list[_Functions]
) -> Factors:
    """Assemble the model from the factor records and the functions that they refer to."""
    starts = _find_all_records(records, n_factors, 2, "factors")
    scopes, orders = unpack_records(records, starts, 2)
    scopes = validate_scopes(scopes, orders, len(counts))
    indices, types = records[starts[:-1]], records[starts[:-1] + 1]
    if (factor := find_first_out_of_range(types, 0, len(n_functions))) is None:
        factor = find_first_out_of_range(indices, 0, n_functions[types.astype(np.int64)])
    if factor is not None:
        raise FieldwiseError(f"factor {factor} refers to a function that does not exist.")
    function_indices = compute_row_starts(n_functions)[types.astype(np.int64)] + indices.astype(
        np.int64
    )

    firsts = compute_row_starts(np.array([len(part.sizes) for part in parts], int))
    parts = [part._replace(terms=part.terms + firsts[k]) for k, part in enumerate(parts)]
    empty = _Functions(*[np.empty(0, np.int64)] * len(_Functions._fields))
    functions = _Functions(*map(np.concatenate, zip(empty, *parts, strict=True)))
    mismatches = np.flatnonzero(functions.orders[function_indices] != orders)
    if not len(mismatches):
        shapes = functions.shapes[
            concatenate_ranges(compute_row_starts(functions.orders)[function_indices], orders)
        ]
        mismatches = np.repeat(np.arange(n_factors), orders)[shapes != counts[scopes]]
    if len(mismatches):
        raise FieldwiseError(f"the function of factor {mismatches[0]} does not fit its variables.")
    terms, weights, sizes = (
        functions.terms[function_indices],
        functions.weights[function_indices],
        functions.sizes.astype(np.int64),
    )
    raw_factors = RawFactors(
        scopes, orders, terms, weights, functions.values, sizes, functions.kinds
    )
    return assemble_factors(
        counts, raw_factors, math.fsum(functions.offsets[function_indices].tolist())
    )


def write_factors(factors: Factors, path: Path, name: str, existing_path: Path) -> None:
    """Write to ``path`` a copy of the HDF5 file ``existing_path``, if any, with group ``name``."""
    h5py, arrays = import_extra("h5py", "formats"), _build_datasets(factors)
    if not (isinstance(name, str) and set(name.split("/")) - {"", "."}):
        raise FieldwiseError(
            f"group must name a group below the root, not {name!r}.", parameter="group"
        )
    is_update = existing_path.is_file() and h5py.is_hdf5(existing_path)
    # HDF5 does not recover from a failed write, so the file is built in memory.
    if is_update:
        require_memory(2 * existing_path.stat().st_size, "Updating the file", "Write a new file.")
    image = io.BytesIO(existing_path.read_bytes() if is_update else b"")
    with _wrap_hdf5_errors(), h5py.File(image, "r+" if is_update else "w") as file:
        if file.get(name, getlink=True) is not None:
            if f"{name}/numbers-of-states" not in file:
                raise FieldwiseError(
                    f"the file's {name!r} is not a model, and would be lost. Change group=.",
                    parameter="group",
                )
            del file[name]
        for key, array in arrays.items():
            dtype = np.float64 if key.endswith("values") else np.uint64
            dataset = file.create_dataset(f"{name}/{key}", data=array.astype(dtype, copy=False))
            dataset.attrs["reverse-shape"] = np.ones(1, np.uint8)
    path.write_bytes(image.getbuffer())


def _build_datasets(factors: Factors) -> dict[str, Array]:
    counts, orders = factors.n_labels, factors.orders
    # OpenGM needs each scope in ascending order.
    factor_indices = np.repeat(np.arange(len(orders)), orders)
    ascending = np.argsort(factor_indices * len(counts) + factors.scopes, kind="stable")
    codes = _select_function_types(factors)
    unary = factors.unary.values[: factors.unary.starts[-1]]
    n_constants = int(factors.constant != 0)
    small_orders = np.append(np.ones_like(counts), np.zeros(n_constants, int))
    small = (
        pack_records(counts, small_orders),
        np.append(unary, np.full(n_constants, factors.constant)),
    )

    indices, types = np.zeros((2, len(orders)), np.int64)
    header = [*_VERSION, len(counts), len(small_orders) + len(orders), 0]
    arrays: dict[str, Array] = {"numbers-of-states": counts}
    for code in np.union1d(codes, [_EXPLICIT]).tolist():
        members = np.flatnonzero(codes == code)
        representatives, indices[members] = _deduplicate_functions(factors, members, ascending)
        types[members], count = header[4], len(representatives)
        if code == _EXPLICIT:
            shapes, values = map(
                np.append,
                small,
                _encode_explicit_functions(select_factors(factors, representatives)),
                strict=True,
            )
            indices[members] += len(small_orders)
            count += len(small_orders)
        else:
            shapes, values = _encode_structured_functions(
                select_factors(factors, representatives), code
            )
        arrays |= {f"function-id-{code}/indices": shapes, f"function-id-{code}/values": values}
        header[4] += 1
        header += [code, count]
    arrays["header"] = np.array([*header, _STORED_AS_DOUBLE])
    arrays["factors"] = pack_records(
        np.append(np.arange(len(counts)), factors.scopes[ascending]),
        np.append(small_orders, orders),
        np.append(np.arange(len(small_orders)), indices),
        np.append(np.zeros_like(small_orders), types),
    )
    return arrays


def _get_caps(factors: Factors) -> Array:
    return factors.tables.values[factors.tables.starts[factors.terms]]


def _select_function_types(factors: Factors) -> Array:
    kinds = factors.kinds[factors.terms]
    is_potts = (_get_caps(factors) == 1) | np.isinf(factors.weights)
    return np.select(
        [kinds == TABLE, is_potts, kinds == LINEAR], [_EXPLICIT, _POTTS, _ABSOLUTE], _SQUARED
    )


def _deduplicate_functions(
    factors: Factors, members: Array, ascending: Array
) -> tuple[Array, Array]:
    """Return one factor for each distinct function among ``members``, and each one's function."""
    firsts, counts = factors.scope_starts[members], factors.n_labels
    keys = [factors.terms[members], factors.weights[members]]
    keys += [counts[factors.scopes[ascending[firsts + side]]] for side in (0, 1)]
    # Sorting a scope transposes its table: pairwise tables alike, and each other table separately.
    is_permuted = np.logical_or.reduceat(
        ascending != np.arange(len(ascending)), factors.scope_starts[:-1]
    )
    is_permuted = is_permuted[members] & (factors.kinds[keys[0]] == TABLE)
    keys.append(np.where(factors.orders[members] == 2, is_permuted, is_permuted * (2 + members)))
    representatives, functions = group_by_keys(*keys)
    return members[representatives], functions


def _encode_explicit_functions(factors: Factors) -> tuple[Array, Array]:
    """Return the indices and values of explicit functions, with each scope in ascending order."""
    tables, orders, shapes = (
        tabulate_factors(factors).tables,
        factors.orders,
        factors.n_labels[factors.scopes],
    )
    descending = np.lexsort([-factors.scopes, np.repeat(np.arange(len(orders)), orders)])
    values = tables.values[: tables.starts[-1]].astype(np.float64)
    ascending = descending[index_reversed_items(orders)]
    return pack_records(shapes[ascending], orders), transpose_tables(
        values, shapes, orders, descending
    )


def _encode_structured_functions(factors: Factors, code: int) -> tuple[Array, Array]:
    """Return the indices and values of the Potts or truncated functions of type ``code``."""
    shapes = factors.n_labels[np.sort(factors.scopes.reshape(-1, 2))]
    firsts = np.zeros(len(shapes)) if code == _POTTS else _get_caps(factors)
    return shapes.reshape(-1), np.stack([firsts, factors.weights], axis=1).reshape(-1)
