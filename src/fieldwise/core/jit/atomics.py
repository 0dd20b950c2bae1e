"""Counters that kernels on several threads share. Each is an element of an int64 array."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fieldwise.core.jit import inline
from fieldwise.core.jit.vector.type import Lowering, intrinsic

_YIELD_FUNCTION = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_ALIGNMENT_BYTES = 8


def _get_counter_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    counters = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(counters.data, [values[1]])


@intrinsic
def atomic_fetch_add(typing: Any, counters: Any, index: Any) -> Lowering:
    """Add one to a counter and return its previous value, with acquire and release ordering."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _get_counter_pointer(context, builder, signature, values)
        return builder.atomic_rmw("add", pointer, ir.IntType(64)(1), "acq_rel")

    return types.int64(counters, types.intp), generate


@intrinsic
def atomic_store_release(typing: Any, counters: Any, index: Any, value: Any) -> Lowering:
    """Set a counter. A thread that sees the value also sees this thread's earlier writes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _get_counter_pointer(context, builder, signature, values)
        builder.store_atomic(values[2], pointer, "release", _ALIGNMENT_BYTES)

    return types.none(counters, types.intp, types.int64), generate


@intrinsic
def atomic_load_acquire(typing: Any, counters: Any, index: Any) -> Lowering:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(
            _get_counter_pointer(context, builder, signature, values), "acquire", _ALIGNMENT_BYTES
        )

    return types.int64(counters, types.intp), generate


@intrinsic
def yield_cpu(typing: Any) -> Lowering:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function_type = ir.FunctionType(ir.IntType(32), [])
        builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, _YIELD_FUNCTION), []
        )

    return types.none(), generate


@inline
def wait_for_counter(counters: Any, index: int, value: int) -> int:
    """Yield the CPU until ``counters[index] >= value``, and return the counter."""
    while atomic_load_acquire(counters, index) < value:
        yield_cpu()
    return atomic_load_acquire(counters, index)
