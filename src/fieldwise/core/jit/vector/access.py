"""Moving values between vectors and C-contiguous arrays.

A position is an offset in elements from the array's start, whatever its shape, or a tuple with an
index for each axis. Neither wraps around when negative.
"""

import math
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils

from fieldwise.core.jit.vector.type import (
    INDEX,
    Lowering,
    VectorType,
    get_dtype,
    intrinsic,
    join,
    split,
)
from fieldwise.core.memory import CACHE_LINE_BYTES


def _is_contiguous(array: Any) -> bool:
    return isinstance(array, types.Array) and array.layout == "C"


def _get_address(context: Any, builder: Any, argument_types: Any, values: Any, span: int) -> Any:
    """A pointer to ``span`` elements, given an array and a position as the first two arguments."""
    array = context.make_array(argument_types[0])(context, builder, values[0])
    if isinstance(argument_types[1], types.BaseTuple):
        sizes = cgutils.unpack_tuple(builder, array.shape)
        indices = cgutils.unpack_tuple(builder, values[1])
        offset = context.get_constant(types.intp, 0)
        for size, index, index_type in zip(sizes, indices, argument_types[1], strict=True):
            index = context.cast(builder, index, index_type, types.intp)
            offset = builder.add(builder.mul(offset, size), index)
    else:
        offset = context.cast(builder, values[1], argument_types[1], types.intp)
    if numba.config.BOUNDSCHECK and span:
        for accessed_offset in (offset, builder.add(offset, offset.type(span - 1))):
            cgutils.do_boundscheck(context, builder, accessed_offset, array.nitems)
    return builder.gep(array.data, [offset])


def _get_part_pointers(builder: Any, first: Any, vector_type: VectorType, lane: Any) -> list[Any]:
    return [
        builder.bitcast(builder.gep(first, [INDEX(start)]), ir.VectorType(lane, size).as_pointer())
        for start, size in zip(vector_type.starts, vector_type.parts, strict=True)
    ]


@intrinsic
def load(typing: Any, array: Any, position: Any, lanes: Any) -> Lowering | None:
    """``lanes`` consecutive elements."""
    if not (_is_contiguous(array) and isinstance(lanes, types.IntegerLiteral)):
        return None
    vector_type = VectorType(array.dtype, lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = _get_address(context, builder, signature.args, values, vector_type.lanes)
        pointers = _get_part_pointers(
            builder, first, vector_type, context.get_value_type(vector_type.dtype)
        )
        return join(builder, [builder.load(pointer, align=1) for pointer in pointers])

    return vector_type(array, position, lanes), generate


@intrinsic
def store(typing: Any, array: Any, position: Any, vector: Any) -> Lowering | None:
    """Write a vector of the array's own dtype to consecutive elements."""
    if not (_is_contiguous(array) and array.mutable and array.dtype == vector.dtype):
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first = _get_address(context, builder, signature.args, values, vector.lanes)
        pointers = _get_part_pointers(builder, first, vector, context.get_value_type(vector.dtype))
        parts = split(context, builder, values[2], vector, vector)
        for part, pointer in zip(parts, pointers, strict=True):
            builder.store(part, pointer, align=1)

    return types.none(array, position, vector), generate


@intrinsic
def get(typing: Any, array: Any, position: Any) -> Lowering | None:
    """One element, without the test for a negative index that ``array[position]`` makes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _get_address(context, builder, signature.args, values, 1)
        return context.unpack_value(builder, array.dtype, pointer)

    return (array.dtype(array, position), generate) if _is_contiguous(array) else None


@intrinsic
def put(typing: Any, array: Any, position: Any, value: Any) -> Lowering | None:
    """Write one element, converted to the array's dtype."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _get_address(context, builder, signature.args, values, 1)
        converted = context.cast(builder, values[2], value, array.dtype)
        context.pack_value(builder, array.dtype, converted, pointer)

    writable = _is_contiguous(array) and array.mutable
    return (types.none(array, position, value), generate) if writable else None


@intrinsic
def gather(typing: Any, array: Any, offsets: Any) -> Lowering | None:
    """The elements at a vector of offsets. Plain loads: most CPUs' gathers are no faster."""
    vector_type = VectorType(array.dtype, offsets.lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        parts = []
        for part in split(context, builder, values[1], offsets, offsets):
            result = ir.VectorType(context.get_value_type(vector_type.dtype), part.type.count)(
                ir.Undefined
            )
            for lane in map(INDEX, range(part.type.count)):
                array_and_offset = values[0], builder.extract_element(part, lane)
                pointer = _get_address(
                    context, builder, (array, offsets.dtype), array_and_offset, 1
                )
                result = builder.insert_element(result, builder.load(pointer), lane)
            parts.append(result)
        return join(builder, parts)

    return (vector_type(array, offsets), generate) if _is_contiguous(array) else None


def _prefetch(array: Any, position: Any, to_write: bool) -> Lowering | None:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _get_address(context, builder, signature.args, values, 0)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INDEX, INDEX, INDEX])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        purpose, into_all_levels, as_data = INDEX(int(to_write)), INDEX(3), INDEX(1)
        pointer = builder.bitcast(pointer, cgutils.voidptr_t)
        builder.call(function, [pointer, purpose, into_all_levels, as_data])

    return (types.none(array, position), generate) if _is_contiguous(array) else None


@intrinsic
def prefetch(typing: Any, array: Any, position: Any) -> Lowering | None:
    """Start fetching a cache line. The position may be out of bounds."""
    return _prefetch(array, position, to_write=False)


@intrinsic
def prefetch_to_write(typing: Any, array: Any, position: Any) -> Lowering | None:
    """Like ``prefetch``, but also take the line from any other core that holds it."""
    return _prefetch(array, position, to_write=True)


@intrinsic
def tail(typing: Any, array: Any, start: Any) -> Lowering | None:
    """``array[start:]`` of a flat array, without the tests that slicing makes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = context.make_array(array)(context, builder, values[0])
        skipped = context.cast(builder, values[1], start, types.intp)
        view = context.make_array(array)(context, builder)
        context.populate_array(
            view,
            data=builder.gep(source.data, [skipped]),
            shape=[builder.sub(source.nitems, skipped)],
            strides=source.strides,
            itemsize=source.itemsize,
            meminfo=None,
        )
        return view._getvalue()

    return (array(array, start), generate) if _is_contiguous(array) and array.ndim == 1 else None


@intrinsic
def local_array(typing: Any, rows: Any, columns: Any, like: Any) -> Lowering | None:
    """An unset, aligned array on the stack, of constant shape. It must not be returned."""
    if not all(isinstance(size, types.IntegerLiteral) for size in (rows, columns)):
        return None
    array_type = types.Array(get_dtype(like), 2, "C")
    shape = [rows.literal_value, columns.literal_value]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = context.get_data_type(array_type.dtype)
        with builder.goto_entry_block():
            block = builder.alloca(ir.ArrayType(element, math.prod(shape)))
        block.align = CACHE_LINE_BYTES
        itemsize = context.get_abi_sizeof(element)
        array = context.make_array(array_type)(context, builder)
        context.populate_array(
            array,
            data=builder.bitcast(block, element.as_pointer()),
            shape=[cgutils.intp_t(size) for size in shape],
            strides=[cgutils.intp_t(size) for size in (shape[1] * itemsize, itemsize)],
            itemsize=itemsize,
            meminfo=None,
        )
        return array._getvalue()

    return array_type(rows, columns, like), generate
