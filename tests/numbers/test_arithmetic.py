"""Integer, bool and real arithmetic equals NumPy's, bit for bit."""

import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from lanewise import FLOATS, INTEGERS, alike, check, combinations, edge_values, operands_of

from permutile import dtypes
from permutile import language as tl
from support.memory import random_bits

COMPARISONS = alike(**{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")})
OPERATORS = alike(**{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")})
BITWISE = alike(both=operator.and_, either=operator.or_, differ=operator.xor, invert=lambda x, y: ~x)
EXTREMES = {"minimum": (tl.minimum, np.minimum), "maximum": (tl.maximum, np.maximum)}
SIGNS = alike(negative=lambda x, y: -x, absolute=lambda x, y: abs(x))


def truncated_power(x, y):
    return np.where(y >= 0, x ** np.maximum(y, 0), np.where(abs(x) == 1, x ** (y & 1), 0))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_never_trap(device, dtype):
    shifts = alike(left=operator.lshift, right=operator.rshift)
    cases = OPERATORS | COMPARISONS | BITWISE | EXTREMES | SIGNS | shifts
    check(device, cases | {"power": (operator.pow, truncated_power)}, *operands_of(dtype, 2), levels=False)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "int64"])
def test_integers_with_constants(device, dtype):
    cases = {}
    for name in ("floordiv", "mod", "pow", "lshift", "rshift"):
        for constant in (0, 1, 7, 64, *([-1, -8] if dtype[0] == "i" and name != "pow" else [])):
            function = getattr(operator, name)
            cases |= alike(**{f"{name} {constant}": lambda x, f=function, c=constant: f(x, c)})
    check(device, cases, *operands_of(dtype, 1), levels=False)


def test_every_nonzero_byte_is_true(device):
    def on_truth(function):
        return lambda x, y: function(x.view(np.uint8) != 0, y.view(np.uint8) != 0)

    cases = COMPARISONS | BITWISE | EXTREMES | alike(add=operator.add, multiply=operator.mul)
    cases["where"] = lambda x, y: tl.where(x, 2.0, 3.0), lambda x, y: np.where(x, 2.0, 3.0)
    operands = combinations(np.array([0, 1, 2, 0x80, 0xFF], np.uint8).view(np.bool_), 2)
    check(device, {name: (ours, on_truth(theirs)) for name, (ours, theirs) in cases.items()}, *operands)


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
def test_where_copies_bits(device, dtype):
    def as_words(values):
        return values.view(f"u{values.dtype.itemsize}") if dtype != "complex128" else values

    x, y = random_bits((2, 5000), dtype)
    case = lambda c, x, y: as_words(tl.where(c, x, y)), lambda c, x, y: as_words(np.where(c, x, y))
    check(device, {"where": case}, random_bits(5000, np.int8) > 0, x, y)


def ordering_zeros(extreme, negative_wins):
    """NumPy's choice between -0 and +0 depends on the processor."""
    return lambda x, y: np.where(x == y, np.where(np.signbit(x) == negative_wins, x, y), extreme(x, y))


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_operators(device, dtype):
    cases = OPERATORS | COMPARISONS | SIGNS | alike(divide=operator.truediv)
    cases["minimum"] = tl.minimum, ordering_zeros(np.minimum, True)
    cases["maximum"] = tl.maximum, ordering_zeros(np.maximum, False)
    check(device, cases, *operands_of(dtype, 2))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", EXTREMES)
def test_extremes_with_a_constant(device, dtype, name):
    ours, theirs = EXTREMES[name][0], ordering_zeros(EXTREMES[name][1], name == "minimum")
    cases = {}
    for bound in (0.0, -0.0, 2.5, -1e-40, math.inf, -math.inf, math.nan):

        def reference(x, bound=bound):
            return theirs(x, np.full_like(x, bound))

        cases[f"x, {bound}"] = lambda x, bound=bound: ours(x, bound), reference
        cases[f"{bound}, x"] = lambda x, bound=bound: ours(bound, x), reference
    check(device, cases, *operands_of(dtype, 1))


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_and_roots(device, dtype):
    whole = 2.0 ** ml_dtypes.finfo(dtype).nmant
    ties = np.concatenate(
        [np.arange(-8, 8, 0.25), whole + np.arange(-4, 4, 0.5), np.arange(-4, 4, 0.5) - whole]
    )
    x = np.concatenate([*operands_of(dtype, 1), ties.astype(dtype)])
    cases = {name: (getattr(tl, name), getattr(np, name)) for name in ("floor", "ceil", "sqrt", "isnan")}
    check(device, cases | {"round": (tl.round, np.rint)}, x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_is_rounded_before_it_is_added(device, dtype):
    x, y = np.random.default_rng(0).normal(size=(2, 1000)).astype(dtype)
    check(device, alike(unfused=lambda x, y, z: x * y + z), x, y, -(x * y))


def exact_fma(x, y, z, limits):
    if not (math.isfinite(x) and math.isfinite(y) and x and y):
        return x * y + z
    if not math.isfinite(z):
        return z
    total = Fraction(x) * Fraction(y) + Fraction(z)
    binade = total.numerator.bit_length() - total.denominator.bit_length()  # the denominator is 2**k
    step = Fraction(2) ** (max(binade, limits.minexp) - limits.nmant)
    size = round(abs(total) / step) * step
    return math.copysign(math.inf if size > float(limits.max) else size, -1 if total < 0 else 1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_fma_rounds_once(device, dtype):
    dtype, limits, rng, count = dtypes.as_dtype(dtype), ml_dtypes.finfo(dtype), np.random.default_rng(0), 1000
    x, y, z = random_bits((3, count), dtype)
    # Products of these have a bit or two too many, so they are often ties, which a tiny addend must break.
    p, q = rng.integers(-(4 << limits.nmant // 2), 4 << limits.nmant // 2, (2, count)) / 2 ** (
        limits.nmant // 2
    )
    tiny = rng.integers(-3, 4, count) * float(limits.smallest_subnormal)
    near_subnormal = 2.0 ** (limits.minexp - rng.integers(0, 4, count))
    with np.errstate(all="ignore"):
        groups = [combinations(edge_values(dtype)[::2], 3), (x, y, z), (x, y, -(x * y)), (p, q, tiny)]
        groups.append(
            (p * near_subnormal * 1024, (q + rng.choice([0, float(limits.eps)], count)) / 1024, tiny)
        )
        operands = [
            np.concatenate([part.astype(dtype) for part in parts]) for parts in zip(*groups, strict=True)
        ]

    def reference(*arrays):
        lanes = zip(*(array.astype(np.float64).tolist() for array in arrays), strict=True)
        return np.array([exact_fma(*lane, limits) for lane in lanes]).astype(dtype)

    check(device, {"fma": (tl.fma, reference)}, *operands)
