"""The fused multiply-add, with its one rounding, also for targets that lack the instruction."""

from permutile.codegen.numbers.control import outlined
from permutile.codegen.numbers.extended import two_product, two_sum
from permutile.codegen.numbers.floats import (
    DOUBLE,
    SCALE_LIMIT,
    absolute,
    bits_of,
    builtin,
    clamp,
    copysign,
    decompose,
    from_bits,
    has_fma,
    isfinite,
    power_of_two,
    scale,
)
from permutile.codegen.values import F32, F64, Val

_ADDEND_DECIDES = 60  # an addend this many binades above the product is the result
_ADDEND_BREAKS_TIES = -120  # one this far below lies under the product's last bit, so only its sign matters


def _sum_to_odd(x: Val, y: Val) -> Val:
    """Of the two floats around an inexact sum, the odd one. Rounding it to fewer bits rounds the true sum."""
    total, error = two_sum(x, y)
    bits = bits_of(total)
    towards_zero = x.b.select((bits ^ bits_of(error)) < 0, bits - 1, bits)
    return x.b.select(absolute(error) > 0, from_bits(towards_zero | 1), total)


def fma_to_odd(x: Val, y: Val, z: Val) -> Val:
    """`x * y + z` of float32 operands as a float64 that is safe to round again. The product is exact."""
    return _sum_to_odd(x.to(F64) * y.to(F64), z.to(F64))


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
    result = _scale_sum(total, _sum_to_odd(total_error, product_error), ex + ey)
    result = b.select((gap > _ADDEND_DECIDES) | ~isfinite(z), z, result)
    result = b.select(z.eq(0), x * y, result)
    return b.select(isfinite(x) & isfinite(y) & x.ne(0) & y.ne(0), result, x * y + z)


def _scale_sum(x: Val, y: Val, n: Val) -> Val:
    """`(x + y) * 2**n`, rounded once even where it is subnormal."""
    total, error = two_sum(x, y)
    n = clamp(n, -SCALE_LIMIT, SCALE_LIMIT)
    lost = total - scale(scale(total, n), -n)
    # A second rounding goes wrong only from exactly half way between two subnormals.
    half_step = power_of_two(clamp(-n - (DOUBLE.bias + DOUBLE.fraction), 1 - DOUBLE.bias, DOUBLE.bias))
    wrong_way = absolute(lost).eq(half_step) & (lost * error > 0)
    return scale(x.b.select(wrong_way, total + lost, total), n)
