"""Operations that treat each lane alone."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types

from fieldwise.core.jit.vector.type import (
    Lowering,
    VectorType,
    call_llvm,
    find_common_vector_type,
    get_dtype,
    intrinsic,
    join,
    split,
)

type Emit = Callable[..., Any]
"""Takes a builder, a dtype and one part of each operand; gives that part of the result."""


def _lanewise(emit: Emit, vector_type: VectorType | None = None) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operand = vector_type or find_common_vector_type(*signature.args)
        assert operand is not None
        operands = [
            split(context, builder, value, value_type, operand)
            for value, value_type in zip(values, signature.args, strict=True)
        ]
        by_part = zip(*operands, strict=True)
        return join(builder, [emit(builder, operand.dtype, *parts) for parts in by_part])

    return generate


def _apply(emit: Emit, *operands: Any) -> Lowering | None:
    vector_type = find_common_vector_type(*operands)
    return vector_type and (vector_type(*operands), _lanewise(emit))


def emit_instruction(floating: str | None, signed: str, unsigned: str | None = None) -> Emit:
    def emit(builder: Any, dtype: Any, *parts: Any) -> Any:
        if isinstance(dtype, types.Float):
            return getattr(builder, str(floating))(*parts)
        is_signed = getattr(dtype, "signed", False)
        return getattr(builder, signed if is_signed else unsigned or signed)(*parts)

    return emit


def _emit_comparison(symbol: str) -> Emit:
    # As in Python, != is the one comparison that a NaN passes.
    floating = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    compare = emit_instruction(floating, "icmp_signed", "icmp_unsigned")
    return lambda builder, dtype, a, b: compare(builder, dtype, symbol, a, b)


def emit_extremum(symbol: str) -> Emit:
    compare = _emit_comparison(symbol)
    return lambda builder, dtype, a, b: builder.select(compare(builder, dtype, a, b), a, b)


def _emit_intrinsic(name: str) -> Emit:
    return lambda builder, dtype, *parts: call_llvm(builder, name, *parts)


_negate = emit_instruction("fneg", "neg")


def _emit_absolute(builder: Any, dtype: Any, part: Any) -> Any:
    if isinstance(dtype, types.Float):
        return call_llvm(builder, "fabs", part)
    return emit_extremum(">")(builder, dtype, part, _negate(builder, dtype, part))


def _define_unary(operation: Any, emit: Emit) -> None:
    extending.type_callable(operation)(lambda context: lambda a: find_common_vector_type(a))
    extending.lower_builtin(operation, VectorType)(_lanewise(emit))


def _define_binary(operation: Any, emit: Emit, dtype: Any = None) -> None:
    def result(a: Any, b: Any) -> VectorType | None:
        vector_type = find_common_vector_type(a, b)
        return vector_type and VectorType(dtype or vector_type.dtype, vector_type.lanes)

    extending.type_callable(operation)(lambda context: result)
    for other in (types.Number, types.Boolean):
        extending.lower_builtin(operation, VectorType, other)(_lanewise(emit))
        extending.lower_builtin(operation, other, VectorType)(_lanewise(emit))
    extending.lower_builtin(operation, VectorType, VectorType)(_lanewise(emit))


_ARITHMETIC = {
    "add": emit_instruction("fadd", "add"),
    "sub": emit_instruction("fsub", "sub"),
    "mul": emit_instruction("fmul", "mul"),
    "truediv": lambda builder, dtype, a, b: builder.fdiv(a, b),
    # For integers only. Unlike Python's //, it truncates toward zero.
    "floordiv": emit_instruction(None, "sdiv", "udiv"),
    "and": emit_instruction(None, "and_"),
    "or": emit_instruction(None, "or_"),
    "xor": emit_instruction(None, "xor"),
    "lshift": emit_instruction(None, "shl"),
    "rshift": emit_instruction(None, "ashr", "lshr"),
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

for _name, _emit in _ARITHMETIC.items():
    _define_binary(getattr(operator, f"__{_name}__"), _emit)
    _define_binary(getattr(operator, f"__i{_name}__"), _emit)
for _name, _symbol in _COMPARISONS.items():
    _define_binary(getattr(operator, _name), _emit_comparison(_symbol), types.boolean)
_define_unary(operator.neg, _negate)
_define_unary(operator.invert, emit_instruction(None, "not_"))
_define_unary(abs, _emit_absolute)


@intrinsic
def minimum(typing: Any, a: Any, b: Any) -> Lowering | None:
    """The smaller of each pair; ``b`` if either is NaN."""
    return _apply(emit_extremum("<"), a, b)


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Lowering | None:
    """The larger of each pair; ``b`` if either is NaN."""
    return _apply(emit_extremum(">"), a, b)


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Lowering | None:
    """``a * b + c`` on floats, as one instruction where the CPU has it."""
    return _apply(_emit_intrinsic("fmuladd"), a, b, c)


@intrinsic
def sqrt(typing: Any, x: Any) -> Lowering | None:
    return _apply(_emit_intrinsic("sqrt"), x)


@intrinsic
def floor(typing: Any, x: Any) -> Lowering | None:
    return _apply(_emit_intrinsic("floor"), x)


@intrinsic
def rint(typing: Any, x: Any) -> Lowering | None:
    """The nearest integer, ties to even."""
    return _apply(_emit_intrinsic("rint"), x)


@intrinsic
def library_exp(typing: Any, x: Any) -> Lowering | None:
    return _apply(_emit_intrinsic("exp"), x)


@intrinsic
def library_log(typing: Any, x: Any) -> Lowering | None:
    return _apply(_emit_intrinsic("log"), x)


@intrinsic
def where(typing: Any, condition: Any, if_true: Any, if_false: Any) -> Lowering | None:
    """Choose lane by lane. At least one of the choices is a vector."""
    vector_type = find_common_vector_type(if_true, if_false)
    if vector_type is None or condition != VectorType(types.boolean, vector_type.lanes):
        return None
    generate = _lanewise(lambda builder, dtype, *parts: builder.select(*parts), vector_type)
    return vector_type(condition, if_true, if_false), generate


def _get_cast_name(source: Any, target: Any) -> str:
    widens = getattr(source, "bitwidth", 1) < target.bitwidth
    signed = getattr(source, "signed", False)
    if isinstance(source, types.Float):
        if isinstance(target, types.Float):
            return "fpext" if widens else "fptrunc"
        return "fptosi" if target.signed else "fptoui"
    if isinstance(target, types.Float):
        return "sitofp" if signed else "uitofp"
    return ("sext" if signed else "zext") if widens else "trunc"


def _convert(vector: Any, like: Any, name: str) -> Lowering:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lane = context.get_value_type(get_dtype(like))
        parts = split(context, builder, values[0], vector, vector)
        convert = getattr(builder, name)
        return join(builder, [convert(p, ir.VectorType(lane, p.type.count)) for p in parts])

    return VectorType(get_dtype(like), vector.lanes)(vector, like), generate


@intrinsic
def astype(typing: Any, vector: Any, like: Any) -> Lowering:
    """Convert to a dtype, or to that of an array or vector. Floats must fit, and are truncated."""
    return _convert(vector, like, _get_cast_name(vector.dtype, get_dtype(like)))


@intrinsic
def reinterpret(typing: Any, vector: Any, like: Any) -> Lowering:
    """The same bits as another dtype of the same size."""
    return _convert(vector, like, "bitcast")
