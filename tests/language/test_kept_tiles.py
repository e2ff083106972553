"""Natural kernels whose tiles fit the limit only if the compiler keeps no more of them than it must."""

import math

import numpy as np
import pytest
from kernel_runs import assert_gives, both_ways

import permutile as pt
from permutile import language as tl


def integers(*shape, dtype=np.int32):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


def test_nested_and_successive_loops_and_branches_share_one_total(device):
    def sum_tiles(dst, x):
        tiles = x.partition(dst.tile_shape)
        total = tl.zeros(dst.tile_shape, x.dtype)
        for i in range(tiles.counts[0]):
            for j in range(tiles.counts[1]):
                if i != j:
                    total = total + tiles.load((i, j))
        for i in range(tiles.counts[0]):
            total = total + tiles.load((i, i))
        dst.store(total)

    x = integers(256, 256)
    assert_gives(x.reshape(2, 128, 2, 128).sum((0, 2), np.int32), device, sum_tiles, (128, 128), x)


def test_a_total_that_is_still_wanted_is_not_overwritten(device):
    def totals(dst, x, n):
        a = b = x.load_like(dst)
        for i in range(n):
            before = a * 2
            for _ in range(n):
                a = a[::-1] + 1
            if i % 2 == 0:
                a, b = b.T + x.load_like(dst), a
            b = b - before
        c = a
        for _ in range(n):
            c = c + a
        dst.store(c * 3 + b)

    x = integers(6, 6)
    np.testing.assert_array_equal(*both_ways(device, totals, x, (6, 6), x, 3))


def test_a_scan_keeps_two_steps_at_a_time(device):
    def scan(dst, x):
        rows = x.load_like(dst)
        for shift in (1 << k for k in range(10)):
            rows = rows + tl.concatenate([tl.zeros((8, shift), x.dtype), rows[:, :-shift]], axis=1)
        dst.store(rows)

    x = integers(9, 1000)
    assert_gives(x.cumsum(1, np.int32), device, scan, (8, 1024), x)


def test_the_code_of_stacked_running_totals_grows_with_their_number():
    @pt.kernel
    def scan(dst, x):
        columns = list(x.load_like(dst).T)
        for k in range(1, len(columns)):
            columns[k] = columns[k - 1] + columns[k]
        dst.store(tl.stack(columns, axis=1))

    def code_size(n):
        x, out = integers(2, n), np.empty((2, n), np.int32)
        scan(pt.partition(out, (2, n)), x)
        np.testing.assert_array_equal(out, x.cumsum(1))
        return len(scan.compile(pt.partition(out, (2, n)), x).llvm)

    assert code_size(64) < 2.5 * code_size(32)


def test_a_short_reduction_needs_no_buffer(device):
    def pool(dst, x):
        h, w = dst.tile_shape
        window = x.partition((2 * h, 2 * w), pad=-math.inf).load(tl.block_index())
        dst.store(tl.max(window.reshape(h, 2, w, 2), axis=(1, 3)))

    x = integers(600, 90, dtype=np.float32)
    assert_gives(x.reshape(300, 2, 45, 2).max((1, 3)), device, pool, (256, 256), x)


@pytest.mark.parametrize("flag", [0, 1])
def test_a_light_branch_needs_no_buffer(device, flag):
    def choose(dst, x, flag):
        tile = x.load_like(dst)
        if flag:
            tile = tile * 2 + 1
        dst.store(tile)

    x = integers(300, 40)
    assert_gives(x * 2 + 1 if flag else x, device, choose, (256, 256), x, flag)
