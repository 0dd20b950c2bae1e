"""The decorators that compile kernels with Numba.

Kernels are serial, release the GIL and never allocate: they fill buffers that the caller owns.
Arithmetic is strict IEEE, so results do not depend on what the optimizer chooses to reorder.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, cast

import numba
import numba.extending
from numba import extending

from fieldwise.core.errors import FieldwiseError
from fieldwise.core.jit.cache import KernelCache
from fieldwise.core.jit.interrupts import interruptible_between_passes

# Without Numba's runtime, arrays carry no reference counts, which would be atomic and in hot loops.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
INLINE_OPTIONS = {"forceinline": True, "no_cpython_wrapper": True, **_OPTIONS}


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls, on first use, and keep the result on disk."""
    if numba.config.DISABLE_JIT:
        return cast("Function", _reject_disabled_jit)
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = KernelCache(function)
    # Kernels use no Numba extension, and the search for them reads every installed package.
    dispatcher._compilation_chain_init_hook = lambda: None
    dispatcher.compile = interruptible_between_passes()(dispatcher.compile)
    return dispatcher


def _reject_disabled_jit(*arguments: object) -> NoReturn:
    raise FieldwiseError(
        "NUMBA_DISABLE_JIT is set, but fieldwise's kernels use vector instructions that run only "
        "when compiled. Unset the variable."
    )


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call, into its callers."""
    return numba.njit(**INLINE_OPTIONS)(function)


class _Static(int):
    _numba_type_: Any


numba.extending.typeof_impl.register(_Static)(lambda value, context: value._numba_type_)


@functools.cache
def static(value: int) -> int:
    """Mark a kernel argument as a compile-time constant: each value gets its own machine code."""
    constant = _Static(value)
    constant._numba_type_ = numba.types.literal(int(value))
    return constant


def unrolled(body: Callable[..., Any]) -> Callable[..., Any]:
    """Make ``body(item, carry, index, width)`` take a tuple of items, whose types may differ.

    Each item gets code of its own, and passes its result on as the next one's ``carry``.
    """
    body = inline(body)

    def apply_to_items(items, carry, index, width):  # type: ignore[no-untyped-def]
        if len(items) == 0:
            return lambda items, carry, index, width: carry
        return (
            lambda items, carry, index, width: apply_to_items(  # type: ignore[no-untyped-call]
                items[1:], body(items[0], carry, index, width), index, width
            )
        )

    numba.extending.overload(apply_to_items, jit_options=INLINE_OPTIONS, prefer_literal=True)(
        apply_to_items
    )
    return apply_to_items


def register_overload[Function: Callable[..., Any]](
    tuple_type: type, generic: Any
) -> Callable[[Function], Function]:
    """Make kernels run the decorated function when they call ``generic`` on a ``tuple_type``.

    ``tuple_type`` is a named tuple, and is matched against the first argument. Only the
    implementation that a kernel needs is compiled into it.
    """

    def register(implementation: Function) -> Function:
        def select_implementation(*types: Any) -> Function | None:
            return (
                implementation if getattr(types[0], "instance_class", None) is tuple_type else None
            )

        options = {"jit_options": INLINE_OPTIONS, "strict": False, "prefer_literal": True}
        extending.overload(generic, **options)(select_implementation)
        return implementation

    return register
