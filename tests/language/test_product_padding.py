"""Lanes past an edge never change a product, unless their load named a pad."""

import contextlib

import numpy as np
import pytest
from kernel_runs import assert_gives
from test_products import matmul, whole_numbers

import permutile as pt
from permutile import language as tl

A, B = whole_numbers((5, 6), "f8") - 4, whole_numbers((6, 7), "f8", 1) + 4


def tile_of(x, shape=(8, 8), **pad):
    return x.partition(shape, **pad).load((0,) * x.ndim)


# Each takes a module, tl or NumPy, and two tiles or the arrays themselves. All their axes are ragged.
EXPRESSIONS = {
    "exp": lambda m, a, b: m.sum(m.exp(a) @ (b + 1)),
    "reciprocal": lambda m, a, b: m.sum(a @ (1 / b)),
    "maximum": lambda m, a, b: m.max(a @ b),
    "twice": lambda m, a, b: m.max(m.exp(a @ b / 100) @ m.log(b).T - 1e4),
    "gram": lambda m, a, b: m.min((a - 1).T @ (a - 1)),
    "vector": lambda m, a, b: m.prod((a[0] - 1) @ (1 / b)),
    "chosen": lambda m, a, b: m.sum(m.where(a > -3, 1.0, 2.0) @ (b + 1)),
    "integers": lambda m, a, b: m.min((a.astype("int32") + 9) @ (b.astype("int32") + 1)),
    "flat": lambda m, a, b: (a[:, :6] - 1).reshape(-1) @ (a[:, :6] - 2).reshape(-1),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_a_product_of_ragged_tiles_is_that_of_the_arrays(device, name):
    def evaluate(dst, a, b):
        dst.store(EXPRESSIONS[name](tl, tile_of(a), tile_of(b)))

    assert_gives(EXPRESSIONS[name](np, A, B), device, evaluate, (), A, B, rtol=1e-12)


def test_padding_hides_an_infinity_of_the_other_factor(device):
    def multiply(dst, a, b):
        dst.store(tile_of(a) @ tile_of(b, pad=np.inf))

    assert_gives(A @ B, device, multiply, (8, 8), A, B)


def test_named_pads_count(device):
    def multiply(dst, a, b):
        dst.store(tile_of(a, pad=2) @ tile_of(b, pad=3))

    assert_gives(A @ B + 2 * 2 * 3, device, multiply, (8, 8), A, B)


def test_a_carried_total_keeps_its_edges(device):
    def largest(dst, a, b):
        rows, columns = a.partition((8, 4)), b.partition((4, 8))
        total = tl.zeros((8, 8), "float64")
        for k in range(rows.counts[1]):
            total = tl.dot(rows.load((0, k)) - 1, columns.load((k, 0)) + 1, total)
        dst.store(tl.max(total) + tl.sum(total @ (1 / tile_of(b)).T))

    total = (A - 1) @ (B + 1)
    assert_gives(total.max() + (total @ (1 / B).T).sum(), device, largest, (), A, B, rtol=1e-12)


def test_a_total_of_tiles_is_a_factor(device):
    def weighted(dst, x):
        tiles, total = x.partition((4,)), tl.zeros((4,), "float64")
        for k in range(tiles.counts[0]):
            total += tl.exp(tiles.load((k,)))
        dst.store(total @ (tl.iota((4,), 0) + 1))

    assert_gives(np.exp(A[0]) @ [1, 2, 3, 4, 1, 2], device, weighted, (), A[0], rtol=1e-12)


def test_a_sum_is_past_the_edge_where_all_its_terms_are(device):
    def weighted(dst, x, y, weights):
        tiles, total = x.partition((8,)), tl.zeros((8,), "float64")
        for k in range(tiles.counts[0]):
            total += tiles.load((k,))
        sums = total, tile_of(x, (8,)) - tile_of(y, (8,)), tile_of(x, (8,)) + tile_of(x, (8,), pad=1)
        pads = np.inf, np.inf, 2
        dst.store(
            tl.stack([each @ tile_of(weights, (8,), pad=pad) for each, pad in zip(sums, pads, strict=True)])
        )

    x, y, weights = A[0], A[1, :3], B[:, 0]
    expected = x @ weights, x @ weights - y @ weights[:3], 2 * x @ weights + 2 * 2
    assert_gives(expected, device, weighted, (3,), x, y, weights)


def test_a_term_that_only_some_rows_leave_out_must_be_finite(device):
    @pt.kernel
    def multiply(dst, a, b):
        dst.store(tl.where(tl.iota((8, 1), 0) < 2, tile_of(a), 1) @ tile_of(b, pad=np.inf))

    for engine in contextlib.nullcontext(), pt.interpret():
        out = device.put(np.zeros((5, 7)))
        with pytest.raises(pt.BoundsError, match="past the edge of a on axis 1 meet an infinity"), engine:
            multiply(pt.partition(out, (8, 8)), device.put(A), device.put(B))
            device.get(out)


def test_the_plain_kernel_needs_no_mask():
    text = pt.kernel(matmul).compile(pt.partition(np.zeros((5, 7)), (8, 8)), A, B, depth=4).ir
    assert "dot" in text
    assert "where" not in text and "add" not in text.partition("dot")[2]


def test_a_factor_keeps_its_own_mask_beside_a_sum_of_a_whole_tile_and_a_ragged_one(device):
    def fn(dst, x, y, last):
        ragged = x.partition((4, 4)).load((0, last))
        dst.store(tl.dot(tile_of(y, (4, 4)) - ragged, tl.where(ragged > 0, ragged, ragged + 100).T)[0, 0])

    x = -np.arange(1.0, 25).reshape(4, 6)
    assert_gives((x[0, :2] - x[0, 4:]) @ (x[0, 4:] + 100), device, fn, (), x, x.copy(), 1)
