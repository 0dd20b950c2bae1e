"""exp and log of a vector: polynomials for float32, the C library for float64."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import extending, types

from fieldwise.core.jit import INLINE_OPTIONS
from fieldwise.core.jit.vector.arithmetic import (
    astype,
    fma,
    library_exp,
    library_log,
    reinterpret,
    where,
)
from fieldwise.core.jit.vector.type import Vector

_LOG2_E = 1.4426950408889634
_LN_2 = 0.6931471805599453
_MANTISSA_BITS = 23
# Adding this rounds to an integer and leaves it, plus the exponent's bias, in the low bits.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS + 127
_SQRT_HALF_BITS = 0x3F3504F3
# Results stay far above the subnormal numbers, on which many CPUs are a hundred times slower.
_MIN_EXPONENT = -64.0


def _with_float64_fallback(library: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    def register(polynomial: Any) -> Any:
        def select_implementation(x):  # type: ignore[no-untyped-def]
            return polynomial if x.dtype == types.float32 else lambda x: library(x)

        extending.overload(polynomial, jit_options=INLINE_OPTIONS, strict=False)(
            select_implementation
        )
        return polynomial

    return register


@_with_float64_fallback(library_exp)
def exp(x: Vector) -> Vector:
    """Return e**x for x <= 88. In float32 the relative error is 3e-7, and x < -64 gives 0."""
    rounded = fma(x, _LOG2_E, _ROUNDER)
    fraction = fma(x, _LOG2_E, _ROUNDER - rounded)
    # A minimax fit to 2^fraction on [-1/2, 1/2] that is exact at 0.
    power = fma(fraction, 1.326472e-3, 9.671513e-3)
    power = fma(fraction, power, 5.5507336e-2)
    power = fma(fraction, power, 0.24022242)
    power = fma(fraction, power, 0.69314698)
    power = fma(fraction, power, 1.0)
    scale = reinterpret(reinterpret(rounded, np.int32) << _MANTISSA_BITS, np.float32)
    return where(x > _MIN_EXPONENT, power * scale, 0.0)


@_with_float64_fallback(library_log)
def log(x: Vector) -> Vector:
    """Return the natural logarithm of positive, finite, normal ``x``."""
    bits = reinterpret(x, np.int32)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = reinterpret(bits - (exponent << _MANTISSA_BITS), np.float32)
    # log m = 2 atanh((m - 1) / (m + 1)), whose series is short for m between √½ and √2.
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = fma(square, fma(square, fma(square, 2 / 7, 2 / 5), 2 / 3), 2.0)
    return fma(astype(exponent, x), _LN_2, ratio * series)
