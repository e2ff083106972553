"""Roots, logarithms and transcendental functions of complex128, with the branch cuts of C and NumPy."""

import math

from permutile.codegen.numbers import angles, complexes, exponentials, floats
from permutile.codegen.numbers.complexes import RESCALING_EXPONENT, by_range, is_infinite, rescaled
from permutile.codegen.numbers.constants import LOG_2
from permutile.codegen.numbers.exponentials import times_exp
from permutile.codegen.numbers.extended import Extended
from permutile.codegen.numbers.floats import absolute, at_most, copysign, isfinite, isinf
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


def _extended_log(z: Complex) -> tuple[Extended, Extended]:
    """The real and imaginary part. Squaring exactly keeps the first accurate near the unit circle."""
    w = rescaled(z)
    square = Extended.product(w.real, w.real) + Extended.product(w.imag, w.imag)
    correction = square.tail / square.head
    twice = extended_log(square.head) + correction.b.select(isfinite(correction), correction, 0)
    doublings = by_range(z, RESCALING_EXPONENT, -RESCALING_EXPONENT, 0)
    real = twice.scaled(0.5) + Extended.constant(LOG_2, doublings) * doublings
    real = Extended(z.real.b.select(is_infinite(z), math.inf, real.head), real.tail)
    return real, angles.angle(w.real, w.imag)


def log(z: Complex) -> Complex:
    return Complex(*(part.rounded() for part in _extended_log(z)))


def exp(z: Complex) -> Complex:
    result = Complex(times_exp(angles.cos(z.imag), z.real), times_exp(angles.sin(z.imag), z.real))
    no_angle = ~isfinite(z.imag)
    result = choose(no_angle & z.real.eq(math.inf), z.constant(math.inf, math.nan), result)
    return choose(no_angle & z.real.eq(-math.inf), z.constant(0), result)


def _within_reach(x: Val) -> tuple[Val, Val]:
    """Splits `abs(x)` into what hyperbolic functions need, and an excess that only scales them."""
    size = at_most(absolute(x), _ONE_SIDED)
    return size, absolute(x) - size


def _product(x: Val, y: Val) -> Val:
    """A factor that is exactly 0 wins over a NaN, so that the axes map to the axes."""
    return x.b.select((x.eq(0) | y.eq(0)) & floats.isnan(x * y), 0, x * y)


def _mix(for_cosh: Val, for_sinh: Val, x: Val) -> Complex:
    """`for_cosh * cosh(x) + 1j * for_sinh * sinh(x)`."""
    size, excess = _within_reach(x)
    grown = exponentials.expm1(size)
    sinh = (grown + grown / (grown + 1)) * 0.5
    sinh, cosh = copysign(sinh, x), sinh + 1 / (grown + 1)
    return Complex(times_exp(_product(for_cosh, cosh), excess), times_exp(_product(for_sinh, sinh), excess))


def sin(z: Complex) -> Complex:
    return _mix(angles.sin(z.real), angles.cos(z.real), z.imag)


def cos(z: Complex) -> Complex:
    return _mix(angles.cos(z.real), -angles.sin(z.real), z.imag)


def tanh(z: Complex) -> Complex:
    """`(sinh x * cosh x + 1j * sin y * cos y) / (sinh(x)**2 + cos(y)**2)`, expanded by `4 * exp(2 * x)`."""
    b, (size, excess) = z.real.b, _within_reach(z.real)
    grown, sine, cosine = exponentials.expm1(2 * size), angles.sin(z.imag), angles.cos(z.imag)
    weighted = Extended.sum(1, grown).scaled(4) * cosine
    divisor = weighted * cosine + Extended.product(grown, grown)
    real = (Extended.sum(2, grown) * grown / divisor).rounded()
    imag = times_exp((weighted * sine / divisor).rounded(), -2 * excess)
    real = b.select(isinf(z.real), 1, b.select(z.real.eq(0), 0, real))
    imag = b.select(z.imag.eq(0) | (isinf(z.real) & ~isfinite(z.imag)), copysign(0, z.imag), imag)
    return Complex(copysign(real, z.real), imag)


def power(z: Complex, w: Complex) -> Complex:
    whole = w.imag.eq(0) & floats.round_even(w.real).eq(w.real) & (absolute(w.real) < _MULTIPLIED_OUT)
    product = _multiply_out(z, w.real.b.select(whole, absolute(w.real), 0).to(I32))
    product = choose(w.real < 0, complexes.divide(z.constant(1), product), product)
    result = choose(whole, product, _exp_of_product(z, w))
    of_zero = choose(w.real > 0, z.constant(0), z.constant(math.nan, math.nan))
    result = choose(complexes.equal(z, z.constant(0)), of_zero, result)
    return choose(complexes.equal(w, w.constant(0)), z.constant(1), result)


def _exp_of_product(z: Complex, w: Complex) -> Complex:
    """`exp(w * log(z))`. exp magnifies the product's rounding, so a first-order term takes that back."""
    size, angle = _extended_log(z)
    real, imag = size * w.real - angle * w.imag, angle * w.real + size * w.imag
    head = Complex(real.rounded(), imag.rounded())
    rough = exp(head)
    correction = rough * Complex((real - head.real).rounded(), (imag - head.imag).rounded())
    return choose(isfinite(correction.real) & isfinite(correction.imag), rough + correction, rough)


def _multiply_out(z: Complex, count: Val) -> Complex:
    """`z ** count` by repeated squaring."""
    result = z
    for place in range((_MULTIPLIED_OUT - 1).bit_length()):
        first = (count & ((1 << place) - 1)).eq(0)  # 1 * z would turn an infinite part into a NaN
        result = choose((count & 1 << place).ne(0), choose(first, z, result * z), result)
        z = z * z
    return result
