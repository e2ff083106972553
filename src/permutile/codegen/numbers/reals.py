"""Exact float operations that are more than one instruction: extremes, and division with a remainder."""

import math

from permutile.codegen.numbers.control import frozen, outlined
from permutile.codegen.numbers.extended import two_product
from permutile.codegen.numbers.floats import (
    absolute,
    bits_of,
    builtin,
    copysign,
    decompose,
    floor,
    format_of,
    from_bits,
    isfinite,
    power_of_two,
    round_even,
    scale,
)
from permutile.codegen.values import Val

_FIRST_NAN_EXTREME_CAPABILITY = 80  # Ampere brought min.NaN.f32 and max.NaN.f32


def _has_extremes(x: Val) -> bool:
    target = x.b.target
    return "neon" in target.abilities or (
        target.capability >= _FIRST_NAN_EXTREME_CAPABILITY and x.type.bits == 32
    )


def minimum(x: Val, y: Val) -> Val:
    """IEEE 754's: a NaN wins and -0 is below +0, so the order of a reduction does not matter."""
    if _has_extremes(x):
        return builtin("minimum", x, y)
    # The two orders disagree only on zeros and NaNs. Then their union is the negative zero, or a NaN.
    return from_bits(bits_of(x.b.minimum(x, y)) | bits_of(x.b.minimum(y, x)))


def maximum(x: Val, y: Val) -> Val:
    if _has_extremes(x):
        return builtin("maximum", x, y)
    one, other = bits_of(x.b.maximum(x, y)), bits_of(x.b.maximum(y, x))
    # As in `minimum`, except that the sign is set only if both are.
    return from_bits((one & other) | ((one | other) & (format_of(x).sign - 1)))


def at_most(x: Val, bound: float) -> Val:
    """`minimum` with a constant, which settles at compile time what becomes of NaNs and zeros."""
    limit = x.b.constant(x.type, bound)
    if _has_extremes(x) or math.isnan(bound):
        return minimum(x, limit)
    wins_ties = bound == 0 and math.copysign(1, bound) < 0
    return x.b.select(limit <= x if wins_ties else limit < x, limit, x)


def at_least(x: Val, bound: float) -> Val:
    """`maximum` with a constant."""
    limit = x.b.constant(x.type, bound)
    if _has_extremes(x) or math.isnan(bound):
        return maximum(x, limit)
    wins_ties = bound == 0 and math.copysign(1, bound) > 0
    return x.b.select(limit >= x if wins_ties else limit > x, limit, x)


@outlined
def _truncated_rest(x: Val, y: Val) -> Val:
    """C's `fmod`, by long division of the significands with digits almost as wide as they are."""
    b, digit_bits = x.b, format_of(x).fraction - 2
    (dividend, x_exponent), (divisor, y_exponent) = decompose(absolute(x)), decompose(absolute(y))
    defined = isfinite(x) & (absolute(y) > 0)
    divides = defined & (absolute(x) >= absolute(y))
    rest, bits_left = b.variable(dividend), b.variable(frozen(b.select(divides, x_exponent - y_exponent, 0)))
    with b.repeat() as done:
        step = b.minimum(bits_left.get(), digit_bits)
        shifted = rest.get() * power_of_two(step)
        product, error = two_product(round_even(shifted / divisor), divisor)
        rest.set(shifted - product - error)
        bits_left.set(bits_left.get() - step)
        b.leave_if(~b.any(bits_left.get() > 0), done)
    signed = rest.get()
    size = scale(b.select(signed < 0, signed + divisor, signed), y_exponent)
    return b.select(divides, copysign(size, x), b.select(defined, x, math.nan))


def _has_wrong_sign(rest: Val, y: Val) -> Val:
    return rest.ne(0) & ((rest < 0) ^ (y < 0))


def remainder(x: Val, y: Val) -> Val:
    rest = _truncated_rest(x, y)
    return copysign(x.b.select(_has_wrong_sign(rest, y), rest + y, rest), y)


def floor_divide(x: Val, y: Val) -> Val:
    """NumPy's steps, and so its roundings."""
    b, rest = x.b, _truncated_rest(x, y)
    quotient = (x - rest) / y
    quotient = b.select(_has_wrong_sign(rest, y), quotient - 1, quotient)
    whole = floor(quotient)
    whole = b.select(quotient - whole > 0.5, whole + 1, whole)
    return b.select(y.eq(0), x / y, b.select(quotient.eq(0), copysign(0, x / y), whole))
