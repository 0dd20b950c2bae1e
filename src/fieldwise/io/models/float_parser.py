"""A kernel that reads decimal numbers, even those too small or large for a float."""

import functools
import math
from fractions import Fraction

import numpy as np

from fieldwise.core.checks import Array
from fieldwise.core.jit import inline, kernel
from fieldwise.core.jit import vector as v

TINY, HUGE = 1e-305, 1e305
"""Placeholders for magnitudes beyond about 1e±280, whose logarithms can still be parsed."""

_MAX_POWER = 280
_MAX_DIGITS_PREFIX = 10**17
_LN_10 = math.log(10)
_PLUS, _MINUS, _POINT, _ZERO, _E = b"+-.0e"
_LOWER_CASE_BIT = 32
_INFINITY = tuple(b"infinity")


def parse_floats(text: bytes, *, as_logarithms: bool = False) -> tuple[Array, bool]:
    """Return the numbers in ``text`` up to the first other token, and whether there is none.

    ``text`` must end in whitespace. With ``as_logarithms``, each is the logarithm of a magnitude.
    """
    out = np.empty(len(text) // 2)
    characters, powers = np.frombuffer(text, np.uint8), _compute_powers_of_ten()
    count, is_complete = _parse_floats(characters, powers, as_logarithms, out)
    return out[:count].copy(), is_complete


@functools.cache
def _compute_powers_of_ten() -> Array:
    """Return each power of ten in the supported range as the sum of two floats."""
    exact = [Fraction(10) ** power for power in range(-_MAX_POWER, _MAX_POWER + 1)]
    return np.array([(float(power), float(power - Fraction(float(power)))) for power in exact])


@inline
def _is_space(byte: int) -> bool:
    return byte == 32 or 9 <= byte <= 13


@inline
def _split_float(value: float) -> tuple[float, float]:
    """Return two floats of at most 26 significant bits whose sum is ``value`` (Veltkamp)."""
    scaled = value * (2.0**27 + 1)
    upper = scaled - (scaled - value)
    return upper, value - upper


@inline
def _scale_digits(digits: int, power: int, powers: Array) -> float:
    """Return digits · 10 ** power, from a product of about 100 bits that is rounded once."""
    ten, ten_residual = powers[_MAX_POWER + power, 0], powers[_MAX_POWER + power, 1]
    head = float(digits)
    (a, b), (c, d), product = _split_float(head), _split_float(ten), head * ten
    error = ((a * c - product) + a * d + b * c) + b * d
    return product + (error + (head * ten_residual + (digits - int(head)) * ten))


@inline
def _parse_sign(text: Array, offset: int) -> tuple[float, int]:
    byte = v.get(text, offset)
    return -1.0 if byte == _MINUS else 1.0, offset + (byte == _MINUS) + (byte == _PLUS)


@inline
def _parse_mantissa(text: Array, offset: int) -> tuple[int, int, int]:
    """Return the first 18 digits as an integer, its decimal exponent, and the end offset."""
    digits, power, first, in_fraction = 0, 0, offset, False
    while True:
        digit = v.get(text, offset) - _ZERO
        if 0 <= digit <= 9:
            if digits < _MAX_DIGITS_PREFIX:
                digits = 10 * digits + digit
            else:
                power += 1
            power -= in_fraction
        elif digit == _POINT - _ZERO and not in_fraction:
            in_fraction = True
        else:
            return digits, power, offset if offset > first + in_fraction else first
        offset += 1


@inline
def _parse_exponent(text: Array, offset: int) -> tuple[float, int]:
    if v.get(text, offset) | _LOWER_CASE_BIT != _E:
        return 0.0, offset
    sign, first = _parse_sign(text, offset + 1)
    value, end = 0.0, first
    while _ZERO <= v.get(text, end) <= _ZERO + 9:
        value, end = 10 * value + (v.get(text, end) - _ZERO), end + 1
    return sign * value, end if end > first else offset


@kernel
def _parse_floats(text: Array, powers: Array, as_logarithms: bool, out: Array) -> tuple[int, bool]:
    count = offset = 0
    while offset < len(text):
        if _is_space(v.get(text, offset)):
            offset += 1
            continue
        sign, first = _parse_sign(text, offset)
        digits, shift, offset = _parse_mantissa(text, first)
        if offset == first:
            while (
                offset - first < 8 and text[offset] | _LOWER_CASE_BIT == _INFINITY[offset - first]
            ):
                offset += 1
            if offset - first != 3 and offset - first != 8:
                return count, False
            value = np.inf
        else:
            power, offset = _parse_exponent(text, offset)
            power += shift
            if as_logarithms:
                value = np.log(digits) + power * _LN_10
            elif power == 0 or digits == 0:
                value = float(digits)
            elif abs(power) <= _MAX_POWER:
                value = _scale_digits(digits, int(power), powers)
            else:
                value = TINY if power < 0 else HUGE
        if not _is_space(v.get(text, offset)):
            return count, False
        v.put(out, count, value if as_logarithms else sign * value)
        count += 1
    return count, True
