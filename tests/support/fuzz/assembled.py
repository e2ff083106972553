"""Families of calls that join, shift, look up, repeat and reduce. They are drawn as those of `library`."""

import contextlib
import string
from unittest import mock

import einops
import numpy as np

import permutile as pt
from permutile.layout import joining, shifting
from support.fuzz.layouts import Shapes, Strides
from support.fuzz.library import MOVED, assert_same_numbers

_WIDTHS = (0, 0, 0, 1, 1, 2, 3, 5, 17)


def _as_if_large(rng):
    """Half of the classes take the ways that only large arrays do."""
    thresholds = (joining, "FITTED_BYTES"), (shifting, "FITTED_BYTES"), (shifting, "FEW_ELEMENTS")
    thresholds += ((shifting, "WHOLE_AXES_BYTES"),)
    lowered = thresholds if rng.random() < 0.5 else ()

    @contextlib.contextmanager
    def patched():
        with contextlib.ExitStack() as stack:
            for module, name in lowered:
                stack.enter_context(mock.patch.object(module, name, 0))
            yield

    return patched()  # As a decorator, it starts anew with each call.


def _one_input(rng):
    """The shapes, their rank, and the strides of an input."""
    shapes = Shapes.for_library(rng)
    rank = len(shapes.choices)
    return shapes, rank, Strides(rng, rank, rng.choice(MOVED), may_repeat=True)


def _replaced(shape, axis, *extents):
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def join(rng):
    """`stack` and `concatenate`, of a few arrays or of many slices of one."""
    shapes, rank, first = _one_input(rng)
    stacks, is_sliced = rng.random() < 0.4, rng.random() < 0.25
    axis, count = rng.randrange(rank + stacks), rng.randint(32, 40) if is_sliced else rng.randint(1, 4)
    others = [Strides(rng, rank, first.dtype, may_repeat=True) for _ in range(0 if is_sliced else count - 1)]
    extents = [None if stacks else rng.choice((None, None, 1, 2, 3)) for _ in others]
    target, name = Strides(rng, rank + stacks, first.dtype), "stack" if stacks else "concatenate"

    @_as_if_large(rng)
    def case(scene):
        shape = shapes.draw(scene.rng)
        pairs = [scene.input(first, tuple(min(n, 9) for n in shape) if is_sliced else shape)]
        for strides, extent in zip(others, extents, strict=True):
            pairs.append(scene.input(strides, _replaced(shape, axis, extent) if extent else shape))
        if is_sliced:
            starts = [0 if stacks else scene.rng.randint(0, pairs[0][0].shape[axis]) for _ in range(count)]
            keys = [() if stacks else (*[slice(None)] * axis, slice(start, None)) for start in starts]
            pairs = [[x[key] for x in pairs[0]] for key in keys]
        arrays, on_device = zip(*pairs, strict=True)
        expected = getattr(np, name)(arrays, axis)
        canvas = scene.output(target, expected.shape)
        getattr(pt, name)(on_device, axis, out=canvas.array)
        canvas.check(expected)

    return case


def pad(rng):
    shapes, rank, source = _one_input(rng)
    mode, target = rng.choice(("constant", *shifting.MODES)), Strides(rng, rank, source.dtype)
    padded = rng.sample(range(rank), min(rank, rng.choice((1, 1, 2, 3))))
    widths = [tuple(rng.choices(_WIDTHS, k=2)) if axis in padded else (0, 0) for axis in range(rank)]

    @_as_if_large(rng)
    def case(scene):
        x, on_device = scene.input(source, shapes.draw(scene.rng))
        canvas = scene.output(target, tuple(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)))
        value = np.frombuffer(scene.rng.randbytes(x.itemsize), x.dtype)
        pt.pad(on_device, widths, mode, value[0] if mode == "constant" else 0, out=canvas.array)
        # NumPy pads the elements' numbers, which works for any dtype. The constant is number 0.
        numbers = np.pad(np.arange(1, x.size + 1).reshape(x.shape), widths, mode)
        canvas.check(np.concatenate([value, x.ravel()])[numbers])

    return case


def roll(rng):
    shapes, rank, source = _one_input(rng)
    axes = None if rng.random() < 0.15 else tuple(rng.choices(range(rank), k=rng.choice((1, 1, 2))))
    target, shifts = Strides(rng, rank, source.dtype), [rng.randint(-300, 300) for _ in axes or (0,)]

    @_as_if_large(rng)
    def case(scene):
        x, on_device = scene.input(source, shapes.draw(scene.rng))
        canvas = scene.output(target, x.shape)
        pt.roll(on_device, shifts, axes, out=canvas.array)
        canvas.check(np.roll(x, shifts, axes))

    return case


def take(rng):
    shapes, rank, source = _one_input(rng)
    axis, dtype = rng.randrange(rank), np.dtype(rng.choice(("i8", "i8", "i4", "u4", "i2", "u8")))
    counts = Shapes(rng.choice(([], [range(5, 70)], [range(5, 70)], [[3], range(5, 20)])))
    chosen = Strides(rng, len(counts.choices) or 1, dtype)
    target = Strides(rng, max(1, rank - 1 + len(counts.choices)), source.dtype)

    def case(scene):
        x, on_device = scene.input(source, shapes.draw(scene.rng))
        extent = min(x.shape[axis], np.iinfo(dtype).max)
        shape = tuple(map(scene.rng.choice, counts.choices)) or (1,)
        indices, given = scene.numbers(chosen, shape, -extent * (dtype.kind == "i"), extent)
        if not counts.choices and rank > 1:
            indices = given = int(indices[0])
        canvas = scene.output(target, (*x.shape[:axis], *np.shape(indices), *x.shape[axis + 1 :]))
        pt.take(on_device, given, axis, out=canvas.array)
        # `np.take` would first copy all of a broadcast input, which can be gigabytes.
        canvas.check(x[(*[slice(None)] * axis, np.int64(indices))])

    return case


def repeat(rng):
    shapes, rank, source = _one_input(rng)
    names, copies = string.ascii_lowercase[:rank], rng.choice((2, 2, 3, 4, 7))
    after, place = rng.sample(names, rank), rng.randrange(rank)
    after[place] = rng.choice(("({} copies)", "(copies {})")).format(after[place])
    pattern, target = f"{' '.join(names)} -> {' '.join(after)}", Strides(rng, rank, source.dtype)

    def case(scene):
        x, on_device = scene.input(source, shapes.draw(scene.rng))
        expected = einops.repeat(x, pattern, copies=copies)
        canvas = scene.output(target, expected.shape)
        pt.repeat(on_device, pattern, copies=copies, out=canvas.array)
        canvas.check(expected)

    return case


def reduce(rng):
    """Of small whole numbers, whose sums are exact in any order."""
    shapes, reduction = Shapes.for_library(rng), rng.choice(("sum", "sum", "max", "min", "any", "all"))
    rank = len(shapes.choices)
    names, source = string.ascii_lowercase[:rank], Strides(rng, rank, rng.choice(("i1", "i4", "f4", "f8")))
    kept = rng.sample(names, rng.randrange(rank)) or ["()"]
    pattern = f"{' '.join(names)} -> {' '.join(kept)}"
    target = Strides(
        rng, len(kept), einops.reduce(np.ones([1] * rank, source.dtype), pattern, reduction).dtype
    )

    def case(scene):
        x, on_device = scene.numbers(source, shapes.draw(scene.rng), -20, 21)
        expected = einops.reduce(x, pattern, reduction)
        canvas = scene.output(target, expected.shape)
        pt.reduce(on_device, pattern, reduction, out=canvas.array)
        assert_same_numbers(canvas.result(), expected)

    return case
