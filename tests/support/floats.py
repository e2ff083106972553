"""Distances between numbers, for comparisons that allow rounding and ignore NaN payloads."""

import numpy as np

from permutile import dtypes
from support.memory import bits


def ulps_apart(actual, expected):
    """The steps between each pair. -0 is one from +0; all NaNs are alike, and far from any number."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    kind = dtypes.kind(actual.dtype)
    if kind == "complex":
        return np.maximum(ulps_apart(actual.real, expected.real), ulps_apart(actual.imag, expected.imag))
    if kind != "float":
        return np.where(bits(actual) == bits(expected), 0, np.inf)
    x, y = (values.astype(dtypes.native(values.dtype)).reshape(-1) for values in (actual, expected))
    steps = np.maximum(_rank(x), _rank(y)) - np.minimum(_rank(x), _rank(y))
    with np.errstate(invalid="ignore"):
        x_nan, y_nan = np.isnan(x), np.isnan(y)
    return np.where(x_nan | y_nan, np.where(x_nan & y_nan, 0, np.inf), steps).reshape(actual.shape)


def _rank(values):
    """Unsigned integers in the order of the floats."""
    codes, sign = bits(values), 1 << (8 * values.itemsize - 1)
    return np.where(codes & sign, ~codes, codes | sign)


def assert_within(ulps, actual, expected, what, operands=()):
    wrong = ulps_apart(actual, expected) > ulps
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        given = "".join(f", from {operand[first]!r}" for operand in operands)
        raise AssertionError(
            f"{what}: {wrong.sum()} of {wrong.size} elements are over {ulps} ulp off; "
            f"{first} is {actual[first]!r}, not {expected[first]!r}{given}"
        )
