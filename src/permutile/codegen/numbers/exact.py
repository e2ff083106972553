"""Sums and products without rounding error, and the fused multiply-add that they make on any target."""

from permutile.codegen.numbers.control import outlined
from permutile.codegen.numbers.floats import (
    DOUBLE,
    absolute,
    bits_of,
    builtin,
    clamp,
    copysign,
    decompose,
    format_of,
    from_bits,
    has_fma,
    isfinite,
    power_of_two,
    scale,
)
from permutile.codegen.values import F32, F64, Val

_ADDEND_DECIDES = 60  # an addend this many binades above the product is the result
_ADDEND_BREAKS_TIES = -120  # one this far below lies under the product's last bit, so only its sign matters
_SCALE_LIMIT = 1800  # past this every result is 0 or infinite; within it, half a scaling is exact


def two_sum(x: Val, y: Val) -> tuple[Val, Val]:
    """The rounded sum and its error (Knuth)."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def _halves(x: Val) -> tuple[Val, Val]:
    """Two floats of half the precision that add up to `x` (Veltkamp)."""
    spread = x * (2.0 ** (format_of(x).fraction // 2 + 1) + 1)
    high = spread - (spread - x)
    return high, x - high


def two_product(x: Val, y: Val) -> tuple[Val, Val]:
    """The rounded product and its error (Dekker), for operands far from overflow and underflow."""
    product = x * y
    if has_fma(x):
        return product, builtin("fma", x, y, -product)
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    return product, x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low


def sum_to_odd(x: Val, y: Val) -> Val:
    """Of the two floats around an inexact sum, the odd one. Rounding it to fewer bits rounds the true sum."""
    total, error = two_sum(x, y)
    bits = bits_of(total)
    towards_zero = x.b.select((bits ^ bits_of(error)) < 0, bits - 1, bits)
    return x.b.select(absolute(error) > 0, from_bits(towards_zero | 1), total)


def fma_to_odd(x: Val, y: Val, z: Val) -> Val:
    """`x * y + z` of float32 operands as a float64 that is safe to round again. The product is exact."""
    return sum_to_odd(x.to(F64) * y.to(F64), z.to(F64))


def fma(x: Val, y: Val, z: Val) -> Val:
    if has_fma(x):
        return builtin("fma", x, y, z)
    return fma_to_odd(x, y, z).to(F32) if x.type.bits == 32 else _fuse_in_software(x, y, z)


@outlined
def _fuse_in_software(x: Val, y: Val, z: Val) -> Val:
    """Boldo and Melquiond's emulation, on significands, so that no step overflows or underflows."""
    b = x.b
    (mx, ex), (my, ey), (mz, ez) = (decompose(absolute(operand)) for operand in (x, y, z))
    gap = ez - (ex + ey)
    addend = copysign(mz, z) * power_of_two(clamp(gap, _ADDEND_BREAKS_TIES, _ADDEND_DECIDES))
    product, product_error = two_product(copysign(mx, x), copysign(my, y))
    total, total_error = two_sum(addend, product)
    result = _scale_sum(total, sum_to_odd(total_error, product_error), ex + ey)
    result = b.select((gap > _ADDEND_DECIDES) | ~isfinite(z), z, result)
    result = b.select(z.eq(0), x * y, result)
    return b.select(isfinite(x) & isfinite(y) & x.ne(0) & y.ne(0), result, x * y + z)


def _scale_sum(x: Val, y: Val, n: Val) -> Val:
    """`(x + y) * 2**n`, rounded once even where it is subnormal."""
    total, error = two_sum(x, y)
    n = clamp(n, -_SCALE_LIMIT, _SCALE_LIMIT)
    lost = total - scale(scale(total, n), -n)
    # A second rounding goes wrong only from exactly half way between two subnormals.
    half_step = power_of_two(clamp(-n - (DOUBLE.bias + DOUBLE.fraction), 1 - DOUBLE.bias, DOUBLE.bias))
    wrong_way = absolute(lost).eq(half_step) & (lost * error > 0)
    return scale(x.b.select(wrong_way, total + lost, total), n)
