"""Kernels that a compiler gets wrong when it fuses or hoists too eagerly."""

import numpy as np
import pytest

import permutile as pt
from permutile import language as tl
from support.canvas import Canvas
from support.memory import random_bits


def each_tile(array, side, function, pad=0):
    """`function` of each square tile, padded past the edge."""
    padded = np.pad(array, [(0, -extent % side) for extent in array.shape], constant_values=pad)
    for row, column in np.ndindex(padded.shape[0] // side, padded.shape[1] // side):
        tile = padded[row * side :, column * side :][:side, :side]
        tile[...] = function(tile.copy())
    return padded[: array.shape[0], : array.shape[1]]


@pytest.mark.parametrize(("side", "dtype"), [(5, "int64"), (64, "int32"), (96, "uint8")])
def test_a_kernel_stores_its_own_tile_transposed(device, side, dtype):
    @pt.kernel
    def transpose_tiles(dst):
        dst.store(dst.load(pad=9).permute((1, 0)))

    x = random_bits((2 * side + 3, 3 * side - 1), dtype)
    canvas = Canvas(device, x, contents=x)
    transpose_tiles(pt.partition(canvas.array, (side, side)))
    canvas.check(each_tile(x, side, np.transpose, pad=9))


def test_a_loaded_tile_survives_a_store(device):
    @pt.kernel
    def exchange(first, second):
        old = first.load()
        first.store(second.load() + 1)
        new = first.load()
        second.store(old - 3 * new)

    x, y = (random_bits((70, 45), np.int32, seed) for seed in range(2))
    first, second = Canvas(device, x, contents=x), Canvas(device, y, contents=y)
    exchange(pt.partition(first.array, (32, 32)), pt.partition(second.array, (32, 32)))
    first.check(y + 1)
    second.check(x - 3 * (y + 1))


def test_a_tile_loaded_before_a_loop_survives_its_stores(device):
    @pt.kernel
    def accumulate(dst, turns):
        original = dst.load()
        for _ in range(turns):
            dst.store(dst.load() + original[::-1])

    x = random_bits((70, 45), np.int32)
    canvas = Canvas(device, x, contents=x)
    accumulate(pt.partition(canvas.array, (32, 32)), 3)
    canvas.check(each_tile(x, 32, lambda tile: tile + 3 * tile[::-1]))


@pt.kernel
def load_if(dst, x, index, wanted):
    tile = x.load_like(dst)
    if wanted > 0:
        tile = x.partition((16,)).load((index,))
    dst.store(tile)


@pt.kernel
def load_for(dst, x, index, wanted):
    tile = x.load_like(dst)
    for _ in range(wanted):
        tile = x.partition((16,)).load((index,))
    dst.store(tile)


@pt.kernel
def load_while(dst, x, index, wanted):
    tile = x.load_like(dst)
    while wanted > 0:
        tile = x.gather((index * 16 + tl.iota((16,), 0),))
        wanted = wanted - 1
    dst.store(tile)


@pytest.mark.parametrize("kernel", [load_if, load_for, load_while], ids=["if", "for", "while"])
def test_a_load_that_does_not_run_is_no_error(device, kernel):
    values = random_bits(48, np.float32)
    x = device.put(values)

    def run(index, wanted):
        canvas = Canvas(device, values)
        kernel(pt.partition(canvas.array, (16,)), x, index, wanted)
        return canvas

    for index in 3, -1, 2**40:
        run(index, 0).check(values)
        with pytest.raises(pt.BoundsError):
            run(index, 1).result()
    run(2, 1).check(np.tile(values[32:], 3))
