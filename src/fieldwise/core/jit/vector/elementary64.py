"""exp and log of float64 vectors as polynomials, several times faster than the C library's."""

import math

import numpy as np

from fieldwise.core.jit import inline
from fieldwise.core.jit import vector as v
from fieldwise.core.jit.vector import Vector

MIN_EXPONENT = -708.0
"""Below this, exp would be subnormal."""
MIN_FACTOR_EXPONENT = MIN_EXPONENT / 2
"""The minimum exponent of each of two factors. Subnormal products are very slow on many CPUs."""

_LOG2_E, _LN_2 = 1 / math.log(2), math.log(2)
_MANTISSA_BITS = 52
# Adding this rounds to an integer and leaves it, plus the exponent's bias, in the low bits.
_ROUNDER = 1.5 * 2**_MANTISSA_BITS + 1023
_ROUNDER_BITS = int(np.float64(_ROUNDER).view(np.int64))
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_EXP_SERIES = tuple(_LN_2**power / math.factorial(power) for power in range(12, -1, -1))
_ATANH_SERIES = tuple(2 / (2 * power + 1) for power in range(8, -1, -1))


@inline
def _evaluate_polynomial(x: Vector, series: tuple[float, ...]) -> Vector:
    """Horner's rule for the even and the odd powers side by side, from an even highest power."""
    square = x * x
    even, odd = v.fma(square, series[0], series[2]), v.fma(square, series[1], series[3])
    for index in range(4, len(series) - 1, 2):
        even, odd = v.fma(even, square, series[index]), v.fma(odd, square, series[index + 1])
    return v.fma(odd, x, v.fma(even, square, series[-1]))


@inline
def exp(x: Vector, min_exponent: float) -> Vector:
    """Return e**x for x <= 709. NaN and x below ``min_exponent`` give 0."""
    rounded = v.fma(x, _LOG2_E, _ROUNDER)
    power = _evaluate_polynomial(v.fma(x, _LOG2_E, _ROUNDER - rounded), _EXP_SERIES)
    scale = v.reinterpret(v.reinterpret(rounded, np.int64) << _MANTISSA_BITS, np.float64)
    return v.where(x > min_exponent, power * scale, 0.0)


@inline
def log(x: Vector) -> Vector:
    """Return the natural logarithm of positive, normal ``x``. The result is finite at 0."""
    bits = v.reinterpret(x, np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = v.reinterpret(bits - (exponent << _MANTISSA_BITS), np.float64)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    # Few CPUs can convert a vector of int64.
    float_exponent = v.reinterpret(exponent + _ROUNDER_BITS, np.float64) - _ROUNDER
    return v.fma(ratio, _evaluate_polynomial(ratio * ratio, _ATANH_SERIES), float_exponent * _LN_2)
