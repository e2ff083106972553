"""From a program and the arrays of one launch to the variant that serves them, and its run-time words."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from permutile.errors import ArgumentError
from permutile.ir import nodes
from permutile.lower.launch import Hints
from permutile.lower.layouts import classify, tile_extents
from permutile.lower.retile import retiled
from permutile.lower.tiling import outgrows_cache
from permutile.lower.traversal import Traversal, gpu_traversal, output_order
from permutile.lower.variant import Variant, WordName
from permutile.targets import Target
from permutile.view import Shape, View

# CUDA's limit on a grid. It also keeps the division of a block's index by `divisor` exact.
MAX_CUDA_BLOCKS = 2**31 - 1


class Specialised(NamedTuple):
    variant: Variant
    tiles: int
    words: tuple[int, ...]


def specialise(
    program: nodes.Program, views: Sequence[View], target: Target, hints: Hints, *, retile: bool = True
) -> Specialised:
    if retile:
        program = retiled(program, views, target)
    first = program.outputs[0]
    output, tile = views[first.number], first.tile_shape or ()
    grid = tuple(-(-extent // step) for extent, step in zip(output.shape, tile, strict=True))
    on_gpu = target.schedule == "cuda"
    if on_gpu and math.prod(grid) > MAX_CUDA_BLOCKS:
        raise ArgumentError(
            f"{program.name}: a grid of {grid} is over the limit of 2**31 - 1 tiles; use larger ones"
        )
    extents = _tile_extents(program)
    layouts = tuple(classify(view, tiles, target) for view, tiles in zip(views, extents, strict=True))
    streaming = outgrows_cache(views) if hints.streaming is None else hints.streaming
    asked = hints.block_order[::-1] if hints.block_order else None
    order, sweeps = (
        gpu_traversal(program, views, grid, asked)
        if on_gpu and streaming
        else Traversal(asked or output_order(output))
    )
    narrow = on_gpu and all(high - low < 2**31 for low, high in (view.span() for view in views))
    variant = Variant(
        program,
        layouts,
        target,
        block_order=tuple(
            axis for axis in order if layouts[first.number].extents[axis] not in (1, tile[axis])
        ),
        threads=hints.threads if on_gpu else None,
        streaming=streaming and not on_gpu,
        sweeps=sweeps,
        index_bits=32 if narrow else 64,
    )
    return Specialised(variant, math.prod(grid), tuple(_word(name, views, grid) for name in variant.words))


_tile_extents = functools.lru_cache(maxsize=64)(tile_extents)


def _word(name: WordName, views: Sequence[View], grid: Shape) -> int:
    kind, array, axis = name
    if kind == "extent":
        return views[array].shape[axis]
    if kind == "stride":
        return views[array].strides[axis]
    if kind == "span":
        return views[array].span()[axis] - views[array].pointer
    return grid[axis] if kind == "grid" else _divisor(grid[axis])


def _divisor(extent: int) -> int:
    """For `n < 2**31`, `n // extent == (2 * n * multiplier) >> 32 >> shift`. The shift is the upper half."""
    shift = (extent - 1).bit_length()
    multiplier = -(-(1 << (31 + shift)) // extent)
    return shift << 32 | multiplier
