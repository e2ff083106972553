"""Roots, logarithms and transcendental functions of complex128, with the branch cuts of C and NumPy."""

import math

from permutile.codegen.numbers import angles, complexes, exponentials, floats
from permutile.codegen.numbers.complexes import RESCALING_EXPONENT, by_range, is_infinite, rescaled
from permutile.codegen.numbers.exact import two_product, two_sum
from permutile.codegen.numbers.exponentials import LOG_2_PIECES, times_exp
from permutile.codegen.numbers.floats import absolute, at_most, bits_of, copysign, flip_sign, isfinite, isinf
from permutile.codegen.numbers.logarithms import extended_log
from permutile.codegen.numbers.pairs import Complex, choose
from permutile.codegen.values import I32, Val

_ONE_SIDED = 20.0  # from here on exp(-x) vanishes beside exp(x)
_MULTIPLIED_OUT = 100  # as in NumPy, whole exponents below this multiply, so that 1j ** 2 is exactly -1


def sqrt(z: Complex) -> Complex:
    b, w = z.real.b, rescaled(z)
    root = floats.sqrt((absolute(w.real) + complexes.plain_modulus(w)) * 0.5)
    large = root * by_range(z, 2.0 ** (RESCALING_EXPONENT // 2), 2.0 ** -(RESCALING_EXPONENT // 2), 1)
    large = b.select(is_infinite(z), math.inf, large)
    small = b.select(large.eq(0), 0, absolute(z.imag) / (2 * large))
    small = b.select(isinf(z.imag), math.inf, small)
    left = z.real < 0
    return Complex(b.select(left, small, large), copysign(b.select(left, large, small), z.imag))


def rsqrt(z: Complex) -> Complex:
    return complexes.divide(z.constant(1), sqrt(z))


def _log_modulus(z: Complex) -> tuple[Val, Val]:
    """As a sum of two floats. Squaring exactly keeps it accurate near the unit circle."""
    b, w = z.real.b, rescaled(z)
    (real, real_tail), (imag, imag_tail) = two_product(w.real, w.real), two_product(w.imag, w.imag)
    square, square_tail = two_sum(real, imag)
    head, tail = extended_log(square)
    k, (high, low) = by_range(z, RESCALING_EXPONENT, -RESCALING_EXPONENT, 0), LOG_2_PIECES[64]
    total, total_tail = two_sum(head * 0.5, k * high)
    tail = (tail + (square_tail + real_tail + imag_tail) / square) * 0.5 + total_tail + k * low
    return b.select(is_infinite(z), math.inf, total), b.select(isfinite(head), tail, 0)


def log(z: Complex) -> Complex:
    head, tail = _log_modulus(z)
    return Complex(head + tail, angles.angle(z.real, z.imag))


def exp(z: Complex) -> Complex:
    result = Complex(times_exp(angles.cos(z.imag), z.real), times_exp(angles.sin(z.imag), z.real))
    no_angle = ~isfinite(z.imag)
    result = choose(no_angle & z.real.eq(math.inf), z.constant(math.inf, math.nan), result)
    return choose(no_angle & z.real.eq(-math.inf), z.constant(0), result)


def _hyperbolic(x: Val) -> tuple[Val, Val, Val]:
    """`sinh(x)` and `cosh(x)`, both short of a factor `exp(excess)` that might overflow, and that excess."""
    size = at_most(absolute(x), _ONE_SIDED)
    grown = exponentials.expm1(size)
    sinh = (grown + grown / (grown + 1)) * 0.5
    return flip_sign(sinh, bits_of(x)), sinh + 1 / (grown + 1), absolute(x) - size


def _product(x: Val, y: Val) -> Val:
    """A factor that is exactly 0 wins over a NaN, so that the axes map to the axes."""
    return x.b.select((x.eq(0) | y.eq(0)) & floats.isnan(x * y), 0, x * y)


def _mix(for_cosh: Val, for_sinh: Val, x: Val) -> Complex:
    """`for_cosh * cosh(x) + 1j * for_sinh * sinh(x)`."""
    sinh, cosh, excess = _hyperbolic(x)
    return Complex(times_exp(_product(for_cosh, cosh), excess), times_exp(_product(for_sinh, sinh), excess))


def sin(z: Complex) -> Complex:
    return _mix(angles.sin(z.real), angles.cos(z.real), z.imag)


def cos(z: Complex) -> Complex:
    return _mix(angles.cos(z.real), -angles.sin(z.real), z.imag)


def tanh(z: Complex) -> Complex:
    b, (sinh, cosh, excess) = z.real.b, _hyperbolic(z.real)
    sine, cosine = angles.sin(z.imag), angles.cos(z.imag)
    divisor = sinh * sinh + cosine * cosine
    real = b.select(
        (excess > 0) & (isfinite(z.imag) | isinf(z.real)), copysign(1, sinh), sinh * cosh / divisor
    )
    imag = b.select(z.imag.eq(0), z.imag, times_exp(sine * cosine / divisor, -2 * excess))
    return Complex(real, b.select(isinf(z.real) & ~isfinite(z.imag), 0, imag))


def power(z: Complex, w: Complex) -> Complex:
    whole = w.imag.eq(0) & floats.round_even(w.real).eq(w.real) & (absolute(w.real) < _MULTIPLIED_OUT)
    product = _multiply_out(z, w.real.b.select(whole, absolute(w.real), 0).to(I32))
    product = choose(w.real < 0, complexes.divide(z.constant(1), product), product)
    result = choose(whole, product, exp(w * log(z)))
    of_zero = choose(w.real > 0, z.constant(0), z.constant(math.nan, math.nan))
    result = choose(complexes.equal(z, z.constant(0)), of_zero, result)
    return choose(complexes.equal(w, w.constant(0)), z.constant(1), result)


def _multiply_out(z: Complex, count: Val) -> Complex:
    """`z ** count` by repeated squaring."""
    result = z
    for place in range((_MULTIPLIED_OUT - 1).bit_length()):
        first = (count & ((1 << place) - 1)).eq(0)  # 1 * z would turn an infinite part into a NaN
        result = choose((count & 1 << place).ne(0), choose(first, z, result * z), result)
        z = z * z
    return result
