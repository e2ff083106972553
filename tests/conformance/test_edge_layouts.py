"""Shapes, strides and addresses that break other libraries' moves."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import permutile as pt
from support.canvas import Canvas
from support.memory import aligned_like, assert_same_bits, random_bits


def check_permute(device, x, axes, template=None):
    """Into a guarded output, which is C-contiguous unless `template` gives its layout."""
    expected = x.transpose(axes)
    canvas = Canvas(device, np.empty(expected.shape, x.dtype) if template is None else template)
    launches = pt.cache_info().launches
    assert pt.permute(device.put(x), axes, out=canvas.array) is canvas.array
    assert pt.cache_info().launches > launches
    canvas.check(expected)


def at_offset(shape, dtype, offset):
    """Random bits that start `offset` bytes into a cache line."""
    array = random_bits(shape, dtype)
    shifted = aligned_like(offset, array.nbytes)
    shifted[...] = array.ravel().view(np.uint8)
    return shifted.view(dtype).reshape(shape)


def test_an_empty_array_launches_nothing(device):
    x, canvas = device.put(np.empty((0, 5, 3), np.float32)), Canvas(device, np.empty((3, 0, 5), np.float32))
    before = pt.cache_info()
    result = pt.permute(x, (2, 0, 1))
    pt.permute(x, (2, 0, 1), out=canvas.array)
    pt.elementwise(lambda v: v + 1, canvas.array, out=canvas.array)
    pt.fill(canvas.array, 1)
    assert pt.cache_info().launches == before.launches
    assert (device.get(result).shape, result.dtype) == ((3, 0, 5), np.float32)
    canvas.check_untouched()


@pytest.mark.parametrize("shape", [(), (1, 1), (1,) * 64], ids=["rank 0", "rank 2", "rank 64"])
def test_one_element_keeps_its_shape(device, shape):
    x = random_bits(shape, np.float64)
    assert_same_bits(device.get(pt.permute(device.put(x))), x)
    check_permute(device, x, tuple(range(x.ndim))[::-1])


@pytest.mark.parametrize("stride", [0, 3, -12345, 2**40 + 1])
def test_the_stride_of_an_axis_of_one_is_ignored(device, stride):
    x = as_strided(random_bits((37, 45), np.float32), (37, 1, 45), (180, stride, 4))
    result = pt.permute(device.put(x), (1, 2, 0))
    assert result.strides == np.empty((1, 45, 37), np.float32).strides
    assert_same_bits(device.get(result), x.transpose(1, 2, 0))
    check_permute(
        device, x, (1, 2, 0), as_strided(np.empty((45, 37), np.float32), (1, 45, 37), (stride, 148, 4))
    )


@pytest.mark.parametrize(
    "key", [np.s_[::-1, ::-1, ::-1], np.s_[1::2, :, ::-3], np.s_[:, ::-5, 1::2]], ids=str
)
def test_reversed_axes_and_steps(device, key):
    check_permute(device, random_bits((7, 43, 70), np.uint16)[key], (2, 0, 1))


@pytest.mark.parametrize("source", [(), (3,), (1000, 1)], ids=["one value", "a row", "a column"])
@pytest.mark.parametrize("axes", [(0, 1), (1, 0)], ids=str)
def test_a_zero_stride_is_not_merged_with_a_dense_one(device, source, axes):
    check_permute(device, np.broadcast_to(random_bits(source, np.float32), (1000, 3)), axes)


@pytest.mark.parametrize("axes", [(0, 1), (1, 0)], ids=str)
def test_sliding_windows(device, axes):
    line = random_bits(12, np.int32)
    windows = as_strided(line, (9, 4), (4, 4))
    assert_same_bits(windows[5], line[5:9])
    check_permute(device, windows, axes)


@pytest.mark.parametrize(("dtype", "offset"), [("float16", 2), ("complex128", 6), ("float32", 1)])
def test_alignment_comes_from_the_pointer(device, dtype, offset):
    """The aligned call is first, so that it is cached when the others come."""
    for source, target in (0, 0), (offset, 0), (0, offset):
        check_permute(
            device, at_offset((4, 24, 40), dtype, source), (2, 0, 1), at_offset((40, 4, 24), dtype, target)
        )


def test_a_field_of_a_packed_record(device):
    record = np.dtype([("flag", "u1"), ("value", "f8")])
    x = random_bits((5, 19, 33), record)["value"]
    assert x.strides[-1] == 9
    check_permute(device, x, (2, 0, 1))
    check_permute(device, x, (2, 0, 1), np.empty((33, 5, 19), record)["value"])


@pytest.mark.parametrize(
    ("shape", "axes", "dtype", "key"),
    [
        ((37, 53, 3), (2, 0, 1), "u1", np.s_[...]),
        ((3, 37, 53), (1, 2, 0), "u1", np.s_[...]),
        ((3, 67, 129), (2, 0, 1), "f4", np.s_[::-1, ::-1, ::-1]),
        ((33, 141), (1, 0), "V3", np.s_[...]),
        ((1001,), (0,), "u2", np.s_[::2]),
    ],
    ids=["to planes", "to pixels", "reversed", "three bytes", "gaps"],
)
def test_an_array_beside_an_unmapped_page(device, shape, axes, dtype, key):
    x = random_bits(shape, dtype)[key]
    expected = x.transpose(axes)
    for side in ("before", "after"):
        out = device.beside_unmapped_page(random_bits(expected.shape, dtype, seed=1), side)
        pt.permute(device.beside_unmapped_page(x, side), axes, out=out)
        assert_same_bits(device.get(out), expected)


@pytest.mark.parametrize(("shape", "axes"), [((80000, 5, 5), (0, 2, 1)), ((31, 31, 31), (1, 2, 0))], ids=str)
def test_permute_in_place(device, shape, axes):
    x = random_bits(shape, np.float32)
    canvas = Canvas(device, x, contents=x)
    pt.permute(canvas.array, axes, out=canvas.array)
    canvas.check(x.transpose(axes))


@pytest.mark.parametrize("shift", [1, -1])
def test_copy_onto_a_shifted_self(device, shift):
    x = random_bits(100_003, np.uint16)
    canvas, expected = Canvas(device, x, contents=x), x.copy()
    source, target = (np.s_[:-1], np.s_[1:])[::shift]
    expected[target] = x[source]
    pt.copy(canvas.array[source], out=canvas.array[target])
    canvas.check(expected)


@pytest.mark.parametrize(
    "key",
    [np.s_[:, :, :37], np.s_[:, ::-1, 1:38], np.s_[:, :, ::2]],
    ids=["rows", "shifted rows", "elements"],
)
def test_gaps_in_the_output_are_untouched(device, key):
    template = np.empty((29, 3, 74), np.uint16)[key]
    check_permute(device, random_bits((3, 37, 29), np.uint16), (2, 0, 1), template)
    canvas = Canvas(device, template)
    pt.fill(canvas.array, 0xBEEF)
    canvas.check(np.full(template.shape, 0xBEEF, np.uint16))
