"""The order of a large GPU launch's blocks, and the loads that fetch ahead where it reads long runs."""

import re

import numpy as np
import pytest

import permutile as pt
from permutile import language as tl
from permutile.arrays.host import view_of
from permutile.kernel.arguments import Output
from permutile.lower import traversal
from support.canvas import Canvas
from support.memory import random_bits


def move(dst, src):
    dst.store(src.load_like(dst))


def compiled_move(x, tile, target="sm_90", **hints):
    """The tile is the one given: the library's way in does not retile."""
    out = np.empty(x.shape, x.dtype)
    kernel = pt.kernel(move, hints=hints)
    arguments = [Output(view_of(out), tile), view_of(x)]
    return kernel.inspect(arguments, {}, target, library=True)


REVERSED, REVERSED_TILE = np.empty((40, 20, 20, 20, 96), "f4").T, (48, 1, 1, 1, 40)


def test_a_reversal_continues_the_rows_of_its_source_early():
    variant = compiled_move(REVERSED, REVERSED_TILE).variant
    assert variant.block_order.index(0) < variant.block_order.index(2)
    assert variant.swept == (1,)


@pytest.mark.parametrize("options", [{"target": "x86-64-v3"}, {"streaming": False}], ids=str)
def test_a_cpu_and_a_small_launch_keep_the_order_of_the_output(options):
    variant = compiled_move(REVERSED, REVERSED_TILE, **options).variant
    assert (variant.block_order, variant.swept) == ((3, 2, 1, 0), ())


def test_a_hinted_order_is_kept_and_fetches_nothing_that_it_would_lose():
    variant = compiled_move(REVERSED, REVERSED_TILE, block_order=(0, 1, 2, 3, 4)).variant
    assert (variant.block_order, variant.swept) == ((3, 2, 1, 0), ())


def test_a_matrix_keeps_the_order_of_the_output():
    variant = compiled_move(np.empty((6000, 5000), "f4").T, (64, 64)).variant
    assert (variant.block_order, variant.swept) == ((1, 0), (1,))


def test_nothing_is_fetched_between_the_short_rows_of_a_slice():
    compiled = compiled_move(np.empty((200_000, 256), "f4")[:, :32].T, (32, 128))
    assert "L2::" not in compiled.assembly


@pytest.mark.parametrize(("target", "sizes"), [("sm_70", set()), ("sm_75", {"128B"}), ("sm_80", {"256B"})])
def test_a_gpu_is_asked_only_for_fetches_that_it_knows(target, sizes):
    compiled = compiled_move(np.empty((4099, 4101), "u1").T, (128, 128), target)
    assert set(re.findall(r"\.L2::(\w+)", compiled.assembly)) == sizes


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8", "c16"])
@pytest.mark.parametrize(("rows", "columns", "tile"), [(640, 48, (32, 48)), (641, 37, (32, 16))])
def test_loads_that_fetch_ahead_have_every_width(device, dtype, rows, columns, tile):
    x = random_bits((columns, rows), dtype).T
    assert "L2::256B" in compiled_move(x, tile, streaming=True).assembly
    for side in ("before", "after"):
        out = Canvas(device, np.empty(x.shape, dtype))
        streamed = pt.kernel(move, hints={"streaming": True})
        streamed(pt.partition(out.array, tile), device.beside_unmapped_page(x, side))
        out.check(x)


@pytest.mark.parametrize("seed", range(4))
def test_every_tile_is_visited_in_a_merged_order(device, seed, monkeypatch):
    monkeypatch.setattr(traversal, "WINDOW_BYTES", 8 << 10)
    rng = np.random.default_rng(seed)
    x = random_bits((8, *rng.integers(8, 12, 2), 21), "f4").T
    tile = (4, 1, 1, 8)
    assert compiled_move(x, tile, streaming=True).variant.block_order != (2, 1, 0)
    out = Canvas(device, np.empty(x.shape, "f4"))
    pt.kernel(move, hints={"streaming": True})(pt.partition(out.array, tile), device.put(x))
    out.check(x)


def test_a_row_that_is_used_twice_is_fetched_once():
    def centre(dst, x):
        row = x.load_like(dst)
        dst.store(row - tl.max(row, axis=1, keepdims=True))

    x = np.empty((16, 4096), "f4")
    swept, plain = (
        pt.kernel(centre, hints={"streaming": streaming})
        .compile(pt.partition(np.empty_like(x), (1, 4096)), x, target="sm_90")
        .assembly
        for streaming in (True, False)
    )
    assert swept.count("L2::256B") == plain.count("ld.global") > 0
