"""log and power, from `log(m) = 2 * atanh((m - 1) / (m + 1))` for a significand `m` around 1."""

import math

from permutile.codegen.numbers import coefficients
from permutile.codegen.numbers.constants import ONE, pieces
from permutile.codegen.numbers.control import outlined
from permutile.codegen.numbers.exact import two_product, two_sum
from permutile.codegen.numbers.exponentials import LOG_2_PIECES, exp, exp_of_sum
from permutile.codegen.numbers.floats import (
    absolute,
    bits_of,
    clamp,
    decompose,
    isfinite,
    multiply_add,
    polynomial,
    round_even,
    small_integer_as_float,
)
from permutile.codegen.values import F32, F64, Val

_HUGE_EXPONENT = 2.0**70  # takes every base but 1 to 0 or infinity, yet keeps exact products finite


def _split(x: Val) -> tuple[Val, Val]:
    significand, exponent = decompose(x, math.sqrt(0.5))
    return significand, small_integer_as_float(exponent)


def _or_special(logarithm: Val, x: Val) -> Val:
    """Replaces the lanes in which `x` is not positive and finite."""
    b = x.b
    special = b.select(x.eq(0), -math.inf, b.select(x < 0, math.nan, x))
    return b.select((x > 0) & (x < math.inf), logarithm, special)


def log(x: Val) -> Val:
    (m, k), (high, low) = _split(x), LOG_2_PIECES[x.type.bits]
    f = m - 1
    s = f / (m + 1)
    series = s * s * polynomial(s * s, (2 / 3, *coefficients.LOG[x.type.bits]))
    # 2 * s equals f - s * f, which leaves the rounding of s to a small term.
    return _or_special(multiply_add(k, high, f + multiply_add(s, series - f, k * low)), x)


def extended_log(x: Val) -> tuple[Val, Val]:
    """The logarithm of a float64 as a sum of two, good to about 64 bits."""
    (m, k), (high, low) = _split(x), LOG_2_PIECES[64]
    divisor, divisor_tail = two_sum(m, x.b.constant(x.type, 1))
    s = (m - 1) / divisor
    product, product_tail = two_product(s, divisor)
    s_tail = (m - 1 - product - product_tail - s * divisor_tail) / divisor

    square, square_tail = two_product(s, s)
    cube, cube_tail = two_product(square, s)
    two_thirds, two_thirds_tail = pieces(2 * ONE // 3, 53, 53)
    further = multiply_add(square, polynomial(square, coefficients.LOG[64]), two_thirds_tail)
    factor, factor_tail = two_sum(x.b.constant(x.type, two_thirds), further)
    series, series_tail = two_product(cube, factor)
    series_tail = series_tail + (cube_tail + square_tail * s) * factor + cube * factor_tail

    log_m, log_m_tail = two_sum(2 * s, series)
    total, total_tail = two_sum(k * high, log_m)
    slope = polynomial(square, (2, 2, 2))  # of 2 * atanh(s), which is 2 / (1 - s**2)
    head, tail = two_sum(total, s_tail * slope + series_tail + log_m_tail + total_tail + k * low)
    return _or_special(head, x), tail


def _positive_power(x: Val, y: Val) -> Val:
    """exp magnifies the error of `y * log(x)` up to 745 times, so that needs more bits than the result."""
    y = clamp(y, -_HUGE_EXPONENT, _HUGE_EXPONENT)
    if x.type.bits == 32:
        return exp(y.to(F64) * log(x.to(F64))).to(F32)
    head, tail = extended_log(x)
    product, error = two_product(y, head)
    return exp_of_sum(product, multiply_add(y, tail, error))


@outlined
def raise_to(x: Val, y: Val) -> Val:
    """`x ** y`, with the special cases of C's `pow`."""
    b, size = x.b, _positive_power(absolute(x), y)
    whole = round_even(y).eq(y)
    odd = whole & round_even(y * 0.5).ne(y * 0.5)
    result = b.select(odd & (bits_of(x) < 0), -size, size)
    result = b.select((x < 0) & isfinite(x) & ~whole, math.nan, result)
    return b.select(y.eq(0) | x.eq(1), 1, result)
