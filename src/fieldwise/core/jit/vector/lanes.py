"""Operations across lanes: making vectors, rearranging them and reducing them to scalars."""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types

from fieldwise.core.jit.vector.arithmetic import Emit, emit_extremum, emit_instruction
from fieldwise.core.jit.vector.type import (
    INDEX,
    Lowering,
    VectorType,
    build_lane_constant,
    get_dtype,
    intrinsic,
    join,
    split,
)

_WORD = ir.IntType(64)


@intrinsic
def full(typing: Any, lanes: Any, value: Any, like: Any) -> Lowering | None:
    """``value`` in each lane, with the dtype of ``like``: a dtype, an array or a vector."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector_type = VectorType(get_dtype(like), lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return join(builder, split(context, builder, values[1], value, vector_type))

    return vector_type(lanes, value, like), generate


@intrinsic
def lane_indices(typing: Any, lanes: Any) -> Lowering | None:
    """0, 1, 2, ... as int32."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    vector_type = VectorType(types.int32, lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        part_ranges = zip(vector_type.starts, vector_type.parts, strict=True)
        return join(
            builder,
            [build_lane_constant(range(start, start + size)) for start, size in part_ranges],
        )

    return vector_type(lanes), generate


@intrinsic
def shuffle(typing: Any, a: Any, b: Any, lane_selection: Any) -> Lowering | None:
    """Lanes of ``a`` followed by ``b``, picked by a vector of indices known at compile time."""
    if a != b or len(a.parts) > 1 or len(lane_selection.parts) > 1:
        return None
    vector_type = VectorType(a.dtype, lane_selection.lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first, second, indices = (builder.extract_value(value, 0) for value in values)
        both = builder.shuffle_vector(first, second, build_lane_constant(range(2 * a.lanes)))
        # Once the indices are constants, LLVM folds these moves into one shuffle.
        result = ir.VectorType(both.type.element, vector_type.lanes)(ir.Undefined)
        for lane in map(INDEX, range(vector_type.lanes)):
            element = builder.extract_element(both, builder.extract_element(indices, lane))
            result = builder.insert_element(result, element, lane)
        return join(builder, [result])

    return vector_type(a, b, lane_selection), generate


@intrinsic
def _extract(typing: Any, vector: Any, lane: Any) -> Lowering | None:
    if not isinstance(lane, types.IntegerLiteral):
        return None
    part = sum(start <= lane.literal_value for start in vector.starts) - 1

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        within = INDEX(lane.literal_value - vector.starts[part])
        return builder.extract_element(builder.extract_value(values[0], part), within)

    return vector.dtype(vector, lane), generate


def _getitem(vector, lane):  # type: ignore[no-untyped-def]
    if isinstance(vector, VectorType):
        return lambda vector, lane: _extract(vector, lane)
    return None


extending.overload(operator.getitem, prefer_literal=True)(_getitem)


def _lower_reduction(vector: Any, combine: Emit) -> Lowering:
    """Combine lanes by halving, in an order that is the same on every CPU."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def narrow(part: Any, size: int) -> Any:
            while (count := part.type.count) > size:
                halves = range(count // 2), range(count // 2, count)
                low, high = (
                    builder.shuffle_vector(part, part, build_lane_constant(h)) for h in halves
                )
                part = combine(builder, vector.dtype, low, high)
            return part

        result, *rest = split(context, builder, values[0], vector, vector)
        for part in rest:
            result = combine(builder, vector.dtype, narrow(result, part.type.count), part)
        return builder.extract_element(narrow(result, 1), INDEX(0))

    return vector.dtype(vector), generate


@intrinsic
def reduce_sum(typing: Any, vector: Any) -> Lowering:
    return _lower_reduction(vector, emit_instruction("fadd", "add"))


@intrinsic
def reduce_min(typing: Any, vector: Any) -> Lowering:
    return _lower_reduction(vector, emit_extremum("<"))


@intrinsic
def reduce_max(typing: Any, vector: Any) -> Lowering:
    return _lower_reduction(vector, emit_extremum(">"))


@intrinsic
def any_lane(typing: Any, condition: Any) -> Lowering:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = ir.IntType(1)(0)
        for part in split(context, builder, values[0], condition, condition):
            bits = builder.bitcast(part, ir.IntType(part.type.count))
            result = builder.or_(result, builder.icmp_unsigned("!=", bits, bits.type(0)))
        return result

    return types.boolean(condition), generate


@intrinsic
def find_first_lane(typing: Any, condition: Any) -> Lowering | None:
    """Return the index of the first true lane, or the lane count if no lane is true."""
    if len(condition.parts) > 1 or condition.lanes >= _WORD.width:
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(builder.extract_value(values[0], 0), ir.IntType(condition.lanes))
        terminated = builder.or_(builder.zext(bits, _WORD), _WORD(1 << condition.lanes))
        return builder.cttz(terminated, ir.IntType(1)(1))

    return types.int64(condition), generate
