"""Bit patterns and values that other libraries change on the way."""

import ml_dtypes
import numpy as np
import pytest

import permutile as pt
from support.canvas import Canvas
from support.memory import assert_same_bits, random_bits

LENGTH = 131  # whole vectors of any width, and a ragged end

# A signalling NaN, a negative one, a quiet NaN with a payload, and -0.0.
FRAGILE = {
    np.float16: [0x7C01, 0xFD55, 0x7E5A, 0x8000],
    ml_dtypes.bfloat16: [0x7F81, 0xFFA5, 0x7FD5, 0x8000],
    np.float32: [0x7F800001, 0xFFA55555, 0x7FC12345, 0x80000000],
    np.float64: [0x7FF0000000000001, 0xFFF5555555555555, 0x7FF8000012345678, 1 << 63],
}


def fragile(dtype):
    return np.array(FRAGILE[dtype], f"u{np.dtype(dtype).itemsize}").view(dtype)


def converted(device, values, dtype):
    x = np.resize(values, LENGTH)
    canvas = Canvas(device, np.empty(LENGTH, dtype))
    pt.copy(device.put(x), out=canvas.array, dtype=dtype)
    return canvas.result()


@pytest.mark.parametrize("dtype", FRAGILE)
def test_a_move_keeps_nans_and_negative_zero(device, dtype):
    x = fragile(dtype)[random_bits((3, 21, 37), np.uint8) % 4]
    canvas = Canvas(device, np.empty((37, 3, 21), dtype))
    pt.permute(device.put(x), (2, 0, 1), out=canvas.array, dtype=dtype)
    canvas.check(x.transpose(2, 0, 1))


@pytest.mark.parametrize("dtype", FRAGILE)
def test_a_fill_keeps_nans_and_negative_zero(device, dtype):
    values = fragile(dtype)
    # Zero comes before -0.0, which equals it and must not be mistaken for it by a cache.
    given = [(value, values[k : k + 1]) for k, value in enumerate(values)]
    for value, element in [(0.0, np.zeros(1, dtype)), (-0.0, values[3:]), *given]:
        expected, canvas = np.repeat(element, LENGTH), Canvas(device, np.empty(LENGTH, dtype))
        pt.fill(canvas.array, value)
        canvas.check(expected)
        assert_same_bits(device.get(pt.full(LENGTH, value, dtype, device=device.string)), expected)


def test_big_endian_floats(device):
    values = np.random.default_rng(0).standard_normal((3, 21, 37), np.float32)
    swapped = values.astype(">f4")
    x = device.put(swapped)
    assert_same_bits(device.get(pt.permute(x, (2, 0, 1))), swapped.transpose(2, 0, 1))
    assert_same_bits(device.get(pt.copy(x, dtype="float32")), values)
    assert_same_bits(device.get(pt.copy(x, dtype="float64")), values.astype(np.float64))
    assert_same_bits(device.get(pt.copy(device.put(values), dtype=">f4")), swapped)
    assert_same_bits(device.get(pt.elementwise(lambda v: v * v + 1, x)), values * values + 1)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_any_nonzero_bool_is_one(device, dtype):
    flags = np.array([0xFF, 0, 1, 2, 0x80], np.uint8).view(np.bool_)
    assert_same_bits(converted(device, flags, dtype), np.resize(np.array([1, 0, 1, 1, 1], dtype), LENGTH))


def test_a_nan_with_only_low_bits_stays_a_nan_in_bfloat16(device):
    result = converted(
        device, np.array([0x7F800001, 0xFF800001, 0x7FFFFFFF], np.uint32).view("f4"), ml_dtypes.bfloat16
    )
    assert (result.view(np.uint16) & 0x7FFF > 0x7F80).all()


def test_float_to_integer_saturates(device):
    values = np.array([-2, 300, np.nan, np.inf, -np.inf, 254.9, 3e9], np.float32)
    expected = np.array([0, 255, 0, 255, 0, 254, 255], np.uint8)
    assert_same_bits(converted(device, values, "uint8"), np.resize(expected, LENGTH))


def test_division_by_a_scalar_is_a_division(device):
    values = np.arange(169, 169 + LENGTH, dtype=np.float32)
    x = device.put(values)
    for result in pt.elementwise(lambda v, by: v / by, x, 13), pt.elementwise(lambda v: v / 13, x):
        assert device.get(result)[0] == 13
        assert_same_bits(device.get(result), values / np.float32(13))


def test_arange_rounds_each_value_once(device):
    result = device.get(pt.arange(2049, -1, -1, dtype="float16", device=device.string))
    assert_same_bits(result, np.arange(2049, -1, -1).astype(np.float16))
    assert result[-1] == 0


def test_arange_with_a_fractional_step(device):
    assert_same_bits(device.get(pt.arange(-4, 4, 0.01, device=device.string)), -4 + np.arange(800) * 0.01)


@pytest.mark.parametrize("step", [0, 0.0])
def test_arange_refuses_a_step_of_zero(device, step):
    with pytest.raises(pt.ArgumentError, match="step"):
        pt.arange(0, 10, step, device=device.string)


def test_arange_over_many_tiles_with_a_ragged_end(device):
    result = pt.arange(-7, 900_002, 3, dtype="int32", device=device.string)
    assert_same_bits(device.get(result), np.arange(-7, 900_002, 3, dtype=np.int32))
