"""Faults that random kernels found, each cut down to its cause."""

import re

import numpy as np
import pytest

import permutile as pt
from permutile import language as tl
from support.canvas import Canvas
from support.memory import random_bits


@pt.kernel
def narrowed(dst, x):
    dst.store(x.load_like(dst).astype("float32"))


@pytest.mark.parametrize("strides", [(0, 8, 200), (8, 8, 200)])
def test_a_cast_of_a_transposed_input_whose_elements_share_addresses(device, strides):
    x = np.lib.stride_tricks.as_strided(np.arange(200.0), (7, 25, 5), strides)
    out = Canvas(device, np.empty((25, 5, 7), np.float32).transpose(2, 0, 1))
    narrowed(pt.partition(out.array, (5, 7, 5)), device.put(x))
    out.check(x.astype(np.float32))


@pt.kernel
def window_totals(dst, x):
    total, turns, previous = tl.zeros((), "int64"), 0, tl.zeros((8,), "int64")
    for k in range(x.shape[0] - 7):
        total += x.partition((1,)).load((k,))[0] + previous[0]
        previous = x.partition((8,)).load((0,)) + k
        turns += 1
    dst.store(tl.stack([total, previous[0], turns]))


@pytest.mark.parametrize(("length", "expected"), [(7, [0, 0, 0]), (8, [5, 5, 1]), (9, [16, 6, 2])])
def test_scalars_carried_through_a_loop_whose_turns_may_be_known(device, length, expected):
    """An extent of exactly one tile is compiled in."""
    out = Canvas(device, np.empty(3, np.int64))
    window_totals(pt.partition(out.array, (3,)), device.put(np.arange(5, length + 5)))
    out.check(np.int64(expected))


@pt.kernel
def largest_or_first(dst, x, largest):
    layers = x.partition((16, 4, 128, 2)).load((0, 0, 0, 0)).permute((1, 3, 0, 2))
    if largest:
        result = tl.max(layers, axis=0)
    else:
        ties = tl.full((4, 2, 16, 128), 1, "int64")
        result = tl.argmin(ties, axis=0)
    dst.store(result)


def test_a_reductions_partial_totals_fit_beside_the_most_that_may_be_kept(device):
    x = random_bits((267, 12, 48, 6), "i8").transpose(2, 1, 0, 3)
    out = Canvas(device, np.empty((2, 16, 128), np.int64))
    largest_or_first(pt.partition(out.array, (2, 16, 128)), device.put(x), True)
    out.check(x[:16, :4, :128, :2].transpose(1, 3, 0, 2).max(axis=0))


@pt.kernel
def narrow_sums(dst, start):
    dst.store((tl.iota((2,), 0) * 6 + start).astype("int8"))


def test_16_bit_sums_of_which_one_half_is_used(device):
    out = Canvas(device, np.empty(2, "u4")[::-1])
    narrow_sums(pt.partition(out.array, (2,)), 9)
    out.check(np.uint32([9, 15]))


def test_ptx_has_no_paired_16_bit_integers():
    compiled = narrow_sums.compile(pt.partition(np.empty(2, "u4")[::-1], (2,)), 9, target="sm_90")
    assert "add.s16 %half0" in compiled.assembly and "16x2" not in compiled.assembly


@pt.kernel
def complex_flags(dst, flags):
    """The division makes ptxas look for 64-bit values that it can narrow."""
    tl.require(dst.shape[0] % 17 == 0)
    tiles = flags.partition((17, 1, 1), pad=True)
    chosen = tiles.load((0, tl.block_index()[1] % tiles.counts[1], 0))
    dst.store(chosen.astype("complex64").broadcast_to((17, 2, 4)))


def test_the_bits_of_a_truth_value_that_became_a_float(device):
    flags = np.arange(90).reshape(10, 3, 3) % 2 == 0
    out = Canvas(device, np.empty((34, 8, 4), "c8").transpose(0, 2, 1))
    complex_flags(pt.partition(out.array, (17, 2, 4)), device.put(flags))
    tile = np.pad(flags[:, [0, 0, 1, 1], :1], ((0, 7), (0, 0), (0, 0)), constant_values=True)
    out.check(np.tile(tile, (2, 1, 8)).astype("c8"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ptx_adds_zero_to_each_converted_integer(dtype):
    convert = pt.kernel(lambda dst, x: dst.store(x.load_like(dst).astype(dtype)))
    ptx = convert.compile(
        pt.partition(np.empty(64, dtype), (64,)), np.empty(64, "u1"), target="sm_90"
    ).assembly
    assert ptx.count("%zero; }") == len(re.findall(r"cvt\.rn\.f\d+\.u", ptx)) > 0


@pt.kernel
def joined_halves(dst, counts, x, y):
    first = counts.partition((1,)).load((0,)).astype("float16")
    dst.store(y.partition((2,)).load((0,))[::-1] + tl.concatenate([first, x.partition((1,)).load((0,))], 0))


def test_a_single_half_float_joins_another(device):
    arrays = np.uint16([3]), np.float16([5]), np.float16([10, 20])
    out = Canvas(device, np.empty(2, "f2"))
    joined_halves(pt.partition(out.array, (2,)), *map(device.put, arrays))
    out.check(np.float16([23, 15]))
    compiled = joined_halves.compile(pt.partition(np.empty(2, "f2"), (2,)), *arrays, target="sm_90")
    assert "<1 x" not in compiled.llvm and ".entry" in compiled.assembly
