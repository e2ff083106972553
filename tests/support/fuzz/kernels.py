"""Families of users' kernels, on ragged tiles. Each draws a class, and returns what runs one case of it."""

import contextlib

import numpy as np

import permutile as pt
from permutile import language as tl
from support.fuzz.layouts import Shapes, Strides, draw_tile
from support.fuzz.library import draw_hints

INTEGERS = ("u1", "i2", "i4", "i8")  # whose arithmetic is exact in any order
PAD = 7


def _padded(array, tile):
    """In whole tiles."""
    whole = np.full(
        [-(-n // step) * step for n, step in zip(array.shape, tile, strict=True)], PAD, array.dtype
    )
    whole[tuple(map(slice, array.shape))] = array
    return whole


def _cropped(array, shape):
    return array[tuple(map(slice, shape))]


@contextlib.contextmanager
def _bounds_error_if(expected, canvas):
    """Whatever a failed kernel leaves in its output, it writes nothing beside it."""
    try:
        yield
    except pt.BoundsError:
        assert expected, "an index within bounds was refused"
        canvas.result()
    else:
        assert not expected, "an index out of bounds was let through"


def _draw_class(rng, ranks=(1, 2, 2, 2, 3, 3)):
    tile, dtype = draw_tile(rng, rng.choice(ranks)), rng.choice(INTEGERS)
    source, target = Strides(rng, len(tile), dtype, may_repeat=True), Strides(rng, len(tile), dtype)
    return tile, Shapes.for_tile(rng, tile), source, target


def flip_tiles(rng):
    """Reversing a tile brings its padding into view."""
    tile, shapes, source, target = _draw_class(rng)
    steps, adds = [rng.choice((1, 1, -1)) for _ in tile], rng.random() < 0.3

    @pt.kernel(hints=draw_hints(rng))
    def kernel(dst, x):
        flipped = x.load_like(dst, pad=PAD)[tuple(slice(None, None, step) for step in steps)]
        dst.store(flipped + dst.load() if adds else flipped)

    def case(scene):
        x, on_device = scene.input(source, shapes.draw(scene.rng))
        canvas = scene.output(target, x.shape)
        kernel(pt.partition(canvas.array, tile), on_device)
        whole = _padded(x, tile)
        tiles = whole.reshape(
            [n for extent, step in zip(whole.shape, tile, strict=True) for n in (extent // step, step)]
        )
        flipped = tiles[tuple(slice(None, None, s) for step in steps for s in (1, step))].reshape(whole.shape)
        canvas.check(_cropped(flipped, x.shape) + (canvas.original if adds else 0))

    return case


def shift_tiles(rng):
    """Loads another block's tile of a permuted input, which has another shape and may lack that tile."""
    tile, shapes, source, target = _draw_class(rng)
    axes, in_registers = tuple(rng.sample(range(len(tile)), len(tile))), rng.random() < 0.5
    inverse = tuple(np.argsort(axes).tolist())

    @pt.kernel(hints=draw_hints(rng))
    def kernel(dst, x, shift):
        first, *rest = tl.block_index()
        index = (first + shift, *rest)
        if in_registers:
            tiles = x.partition(tuple(tile[k] for k in inverse), pad=PAD)
            dst.store(tiles.load(tuple(index[k] for k in inverse)).permute(axes))
        else:
            dst.store(x.permute(axes).partition(tile, pad=PAD).load(index))

    def case(scene):
        shape, other = shapes.draw(scene.rng), shapes.draw(scene.rng)
        if scene.rng.random() < 0.9:  # as many tiles or more, with another ragged end
            other = [
                n if n > -(-own // step) * step - step else own
                for n, own, step in zip(other, shape, tile, strict=True)
            ]
        x, on_device = scene.input(source, tuple(other[k] for k in inverse))
        canvas, shift = scene.output(target, shape), scene.rng.choice((0, 0, 0, 0, 0, 1, 1, -1, 2**40))
        expected = _cropped(_padded(x.transpose(axes), tile)[shift * tile[0] :], shape)
        with _bounds_error_if(shift < 0 or expected.shape != shape, canvas):
            kernel(pt.partition(canvas.array, tile), on_device, shift)
            result = canvas.result()
            assert np.array_equal(result, expected)

    return case


def merge_heads(rng):
    """Tiles of up to 256 KiB, with a reshape, and with edges proved away along some axes."""
    tile, dtype = draw_tile(rng, 3, rng.choice((2**9, 2**12, 2**15))), rng.choice(INTEGERS)
    source, target = Strides(rng, 4, dtype, may_repeat=True), Strides(rng, 3, dtype)
    axes, exact = (0, *rng.sample((1, 2, 3), 3)), (True, rng.random() < 0.5, rng.random() < 0.5)

    @pt.kernel(hints=draw_hints(rng))
    def kernel(dst, x):
        x = x.permute(axes)
        for axis in np.flatnonzero(exact).tolist():
            tl.require(x.shape[axis + 1] % tile[axis] == 0)
            tl.require(dst.shape[axis] % tile[axis] == 0)
        row, *rest = tl.block_index()
        groups = x.shape[1] // tile[0]
        dst.store(x.partition((1, *tile)).load((row // groups, row % groups, *rest)).reshape(tile))

    def case(scene):
        counts = [scene.rng.randint(2, 3 if extent > 4 else 6) for extent in tile]
        short = [
            0 if whole else scene.rng.randrange(extent) for extent, whole in zip(tile, exact, strict=True)
        ]
        shape = (2, *(np.multiply(counts, tile) - short).tolist())
        x, on_device = scene.input(source, tuple(shape[axes.index(axis)] for axis in range(4)))
        expected = x.transpose(axes).reshape(-1, *shape[2:])
        canvas = scene.output(target, expected.shape)
        kernel(pt.partition(canvas.array, tile), on_device)
        canvas.check(expected)

    return case


def reduce_axis(rng):
    """Over as many tiles as the axis has."""
    tile, shapes, source, target = _draw_class(rng)
    axis, sums = rng.randrange(len(tile)), rng.random() < 0.5

    def without_axis(extents, filler):
        return (*extents[:axis], filler, *extents[axis + 1 :])

    @pt.kernel(hints=draw_hints(rng))
    def kernel(dst, x):
        tiles, total = x.partition(tile, pad=PAD), dst.load()
        for k in range(tiles.counts[axis]):
            part = tiles.load(without_axis(tl.block_index(), k))
            if sums:
                total = total + tl.sum(part, axis=axis, keepdims=True).astype(total.dtype)
            else:
                total = tl.maximum(total, tl.max(part, axis=axis, keepdims=True))
        dst.store(total)

    def case(scene):
        x, on_device = scene.input(source, shapes.draw(scene.rng))
        canvas = scene.output(target, without_axis(x.shape, 1))
        kernel(pt.partition(canvas.array, without_axis(tile, 1)), on_device)
        fold = np.add if sums else np.maximum
        folded = fold.reduce(_padded(x, tile), axis, x.dtype, keepdims=True)
        canvas.check(fold(_cropped(folded, canvas.original.shape), canvas.original))

    return case


def gather(rng):
    """From a table of rows, by indices that reach a little past both ends, or far past them."""
    tile, shapes, source, target = _draw_class(rng, ranks=(2,))
    picks, pad = Strides(rng, 2, rng.choice(("i2", "i4", "i8")), may_repeat=True), rng.choice((PAD, None))
    whole_rows = rng.random() < 0.5

    @pt.kernel(hints=draw_hints(rng))
    def kernel(dst, table, picks, count, first):
        rows = picks.load_like(dst).astype("int64") % count + first
        columns = (dst.origin[1] + tl.iota((1, tile[1]), 1)) % table.shape[1]
        dst.store(table.gather((rows, columns), pad=pad))

    def case(scene):
        shape = shapes.draw(scene.rng)
        table, table_on_device = scene.input(
            source, (scene.rng.randint(5, 40), scene.rng.choice(shapes.choices[1]))
        )
        numbers, on_device = scene.input(picks, (shape[0], 1) if whole_rows else shape)
        canvas = scene.output(target, shape)
        extra, first = scene.rng.choice(((0, 0), (0, 0), (0, 0), (1, 0), (3, -2), (2**62, 0), (0, -(2**32))))
        rows = numbers.astype(np.int64) % (len(table) + extra) + first
        inside = (rows >= 0) & (rows < len(table))
        # A lane past the edge picks row `first`, and is checked like any other.
        ragged = shape[0] % tile[0] or shape[1] % tile[1]
        with _bounds_error_if(pad is None and (not inside.all() or (ragged and first < 0)), canvas):
            kernel(pt.partition(canvas.array, tile), table_on_device, on_device, len(table) + extra, first)
            found = table[np.where(inside, rows, 0), np.arange(shape[1]) % table.shape[1]]
            canvas.check(np.where(inside, found, PAD))

    return case
