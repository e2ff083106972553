"""Pi and log 2 to any precision that a kernel needs, as integers in units of 2**-POINT."""

import math

POINT = 1344  # reducing the largest float64 modulo pi looks at about 1,200 bits
ONE = 1 << POINT


def _odd_series(n: int, sign: int) -> int:
    """atan(1 / n) for the sign -1, and atanh(1 / n) for +1."""
    total, power, k, factor = 0, ONE // n, 1, 1
    while power:
        total += factor * (power // k)
        power, k, factor = power // (n * n), k + 2, factor * sign
    return total


PI = 16 * _odd_series(5, -1) - 4 * _odd_series(239, -1)  # Machin's formula
LOG_2 = 2 * _odd_series(3, 1)


def pieces(constant: int, *widths: int) -> list[float]:
    """Floats with that many significant bits each, whose sum is nearest to the constant."""
    result = []
    for width in widths:
        shift = constant.bit_length() - width
        significand = (constant + (1 << (shift - 1))) >> shift
        result.append(math.ldexp(significand, shift - POINT))
        constant -= significand << shift
    return result
