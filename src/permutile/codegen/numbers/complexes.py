"""Complex arithmetic and order, by NumPy's formulas."""

import math

from permutile.codegen.numbers import floats
from permutile.codegen.numbers.floats import absolute, isinf, sqrt
from permutile.codegen.numbers.pairs import Complex, choose
from permutile.codegen.values import F32, F64, Val

_FAR_EXPONENT = 500  # beyond 2 to the power of plus or minus this, squares may overflow or lose bits
RESCALING_EXPONENT = 600  # brings any such float64 well within; even, so that a square root can undo it


def isnan(z: Complex) -> Val:
    return floats.isnan(z.real) | floats.isnan(z.imag)


def is_infinite(z: Complex) -> Val:
    return isinf(z.real) | isinf(z.imag)


def equal(z: Complex, w: Complex) -> Val:
    return z.real.eq(w.real) & z.imag.eq(w.imag)


def _before(z: Complex, w: Complex, on_a_tie: Val) -> Val:
    ordered = ~(floats.isnan(z.imag) | floats.isnan(w.imag))
    return ((z.real < w.real) & ordered) | (z.real.eq(w.real) & on_a_tie)


def less(z: Complex, w: Complex) -> Val:
    """By real part, then by imaginary part."""
    return _before(z, w, z.imag < w.imag)


def less_equal(z: Complex, w: Complex) -> Val:
    return _before(z, w, z.imag <= w.imag)


def minimum(z: Complex, w: Complex) -> Complex:
    return choose(isnan(z) | less_equal(z, w), z, w)


def maximum(z: Complex, w: Complex) -> Complex:
    return choose(isnan(z) | less_equal(w, z), z, w)


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, which divides by the larger part of `w` and so squares nothing."""
    flat = absolute(w.real) >= absolute(w.imag)
    b = flat.b
    large, small = b.select(flat, w.real, w.imag), b.select(flat, w.imag, w.real)
    ratio = small / large
    factor = 1 / (large + small * ratio)
    real = b.select(flat, z.real + z.imag * ratio, z.real * ratio + z.imag)
    imag = b.select(flat, z.imag - z.real * ratio, z.imag * ratio - z.real)
    by_zero = Complex(z.real * math.inf, z.imag * math.inf)
    return choose(equal(w, w.constant(0)), by_zero, Complex(real * factor, imag * factor))


def by_range(z: Complex, if_huge: float, if_tiny: float, otherwise: float) -> Val:
    """One of three constants, by whether the squares of a complex128's parts would leave the normal range."""
    b = z.real.b
    size = b.maximum(absolute(z.real), absolute(z.imag))
    usual = b.select(size < 2.0**-_FAR_EXPONENT, if_tiny, b.constant(size.type, otherwise))
    return b.select(size > 2.0**_FAR_EXPONENT, if_huge, usual)


def rescaled(z: Complex) -> Complex:
    """A complex128 times the power of two that makes its parts safe to square."""
    factor = by_range(z, 2.0**-RESCALING_EXPONENT, 2.0**RESCALING_EXPONENT, 1)
    return Complex(z.real * factor, z.imag * factor)


def plain_modulus(z: Complex) -> Val:
    return sqrt(z.real * z.real + z.imag * z.imag)


def modulus(z: Complex) -> Val:
    if z.real.type.bits == 32:
        size = plain_modulus(z.to(F64)).to(F32)
    else:
        size = plain_modulus(rescaled(z)) * by_range(z, 2.0**RESCALING_EXPONENT, 2.0**-RESCALING_EXPONENT, 1)
    return size.b.select(is_infinite(z), math.inf, size)
