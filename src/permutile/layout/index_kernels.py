"""The kernels that join, shift, look up and reduce. Like `kernels`, they are programs of the language."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from permutile import language as tl
from permutile.dtypes import DType
from permutile.kernel.decorator import kernel
from permutile.schedule.regions import MAX_INTERLEAVED
from permutile.view import Shape

# For each reduction: what a lane past the edge reads, what joins two tiles, and what folds one.
REDUCTIONS: dict[str, tuple[Any, Any, Any]] = {
    "sum": (0, operator.add, tl.sum),
    "mean": (0, operator.add, tl.sum),
    "prod": (1, operator.mul, tl.prod),
    "max": (-math.inf, tl.maximum, tl.max),
    "min": (math.inf, tl.minimum, tl.min),
    "any": (0, operator.or_, tl.any),
    "all": (1, operator.and_, tl.all),
}
# A float total that has grown large rounds away much of each term. So long sums go by way of subtotals.
SUBTOTAL_TILES = 256


def _lanes(tile_shape: Shape, axis: int) -> Any:
    """The lanes' numbers along one axis, in a tile that broadcasts along the others."""
    return tl.iota(tuple([extent if k == axis else 1 for k, extent in enumerate(tile_shape)]), axis)


def _joined(tiles: Sequence[Any], axis: int) -> Any:
    """A few single lanes along the last axis interleave, which writes whole vectors."""
    if axis == tiles[0].ndim - 1 and sum(tile.shape[axis] for tile in tiles) <= MAX_INTERLEAVED:
        tiles = [tile[..., k : k + 1] for tile in tiles for k in range(tile.shape[axis])]
    return tl.concatenate(tiles, axis)


def _replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


@kernel
def interleave(dst: Any, *sources: Any, axis: int, extents: Shape) -> None:
    """The tile has the whole of the joined axis."""
    index = _replaced(tl.block_index(), axis, 0)
    tiles = [
        source.partition(_replaced(dst.tile_shape, axis, extent)).load(index).astype(dst.dtype)
        for source, extent in zip(sources, extents, strict=True)
    ]
    dst.store(_joined(tiles, axis))


@kernel
def by_turns(dst: Any, *sources: Any) -> None:
    """Each source is one item of the output's first axis, along which the tile has a single lane."""
    place = tl.block_index()[0]
    for number, source in enumerate(sources):
        if place == number:
            dst.store(source.load_like(dst))


@kernel
def collect(block: Any, dst: Any, memory: Any, table: Any, *, rank: int, width: int, dense: bool) -> None:
    """Copies many small boxes between two flat arrays. Each has a row of the table, and a row of blocks.

    That row has where the box starts in each array, and for each axis its extent and its two strides. With
    `dense`, both strides of the last axis are 1.
    """
    box, height = tl.block_index()[0], block.tile_shape[1]
    source, target, *axes = [table.gather((box, k)) for k in range(2 + 3 * rank)]
    rows = block.origin[1] + tl.iota((height, 1), 0)
    for k in reversed(range(rank - 1)):
        extent, source_step, target_step = axes[3 * k : 3 * k + 3]
        source, target = source + rows % extent * source_step, target + rows % extent * target_step
        rows = rows // extent
    length, source_step, target_step = (axes[-3], 1, 1) if dense else axes[-3:]
    for start in range(0, length, width):
        columns = start + tl.iota((1, width), 1)
        inside = (rows == 0) & (columns < length)
        values = memory.gather((source + columns * source_step,), where=inside)
        dst.scatter((target + columns * target_step,), values, where=inside)


@kernel
def window(dst: Any, src: Any, value: Any, *shifts: Any) -> None:
    origin = [start - shift for start, shift in zip(dst.origin, shifts, strict=True)]
    dst.store(src.load(origin, dst.tile_shape, pad=value))


@kernel
def respread(dst: Any, src: Any, *value: Any, runs: tuple[Any, ...]) -> None:
    """Pads or rolls short axes, which the tile holds whole.

    `runs` has None for an axis that stays as it is. For any other, it has the source's extent and then the
    pieces of the result in order. A piece is the bounds of a slice of the source, or a count of `value`.
    """
    shape = [n if axis is None else axis[0] for n, axis in zip(dst.tile_shape, runs, strict=True)]
    place = [k if axis is None else 0 for k, axis in zip(tl.block_index(), runs, strict=True)]
    tile = src.partition(shape).load(place).astype(dst.dtype)
    for k, axis in enumerate(runs):
        if axis is not None:
            parts = [
                tl.full(_replaced(tile.shape, k, run), value[0], dst.dtype)
                if isinstance(run, int)
                else tile[(*[slice(None)] * k, slice(*run))]
                for run in axis[1:]
            ]
            tile = _joined(parts, k)
    dst.store(tile)


def _folded(position: Any, extent: Any, mode: str, is_near: bool) -> Any:
    """The index that a position outside an axis stands for, in one of the modes of `np.pad`.

    A position that is near, less than one extent outside, needs no division.
    """
    if mode == "edge":
        return tl.clip(position, 0, extent - 1)
    period = extent if mode == "wrap" else max(2 * extent - 2, 1) if mode == "reflect" else 2 * extent
    phase = tl.where(position < 0, position + period, position) if is_near else position % period
    if mode == "wrap":
        return tl.where(phase < extent, phase, phase - extent) if is_near else phase
    return tl.where(phase < extent, phase, period - phase - (mode == "symmetric"))


def _shifted(
    block: Any, array: Any, shifts: Sequence[Any], modes: Sequence[str | None], is_near: bool = False
) -> list[Any]:
    positions = [start + _lanes(block.tile_shape, axis) for axis, start in enumerate(block.origin)]
    return [
        position if mode is None else _folded(position - shift, extent, mode, is_near)
        for position, extent, shift, mode in zip(positions, array.shape, shifts, modes, strict=True)
    ]


@kernel
def extend(dst: Any, src: Any, *shifts: Any, modes: tuple[str | None, ...], is_near: bool) -> None:
    dst.store(src.gather(_shifted(dst, src, shifts, modes, is_near), pad=0))


@kernel
def fold_back(block: Any, dst: Any, src: Any, *shifts: Any, modes: tuple[str | None, ...]) -> None:
    """The transpose of `extend`."""
    dst.scatter(_shifted(block, dst, shifts, modes), src.load_like(block), where=block.inside)


def _chosen(block: Any, indices: Any, extent: Any, indexed: Sequence[bool]) -> list[Any]:
    """The indices into a table: along its first axis those given, and along the others the block's own."""
    shape = tuple([n if is_indexed else 1 for n, is_indexed in zip(block.tile_shape, indexed, strict=True)])
    place = [k if is_indexed else 0 for k, is_indexed in zip(tl.block_index(), indexed, strict=True)]
    rows = indices.partition(shape, pad=0).load(place)
    if rows.dtype.kind != "u":
        rows = rows.astype("int64")
        rows = tl.where((rows < 0) & (rows >= -extent), rows + extent, rows)
    others = [axis for axis, is_indexed in enumerate(indexed) if not is_indexed]
    return [rows, *[block.origin[axis] + _lanes(block.tile_shape, axis) for axis in others]]


@kernel
def take(dst: Any, x: Any, indices: Any, *, indexed: tuple[bool, ...], checks: bool) -> None:
    rows, *others = _chosen(dst, indices, x.shape[0], indexed)
    dst.store(x.gather((rows, *others), pad=0))
    if checks:  # Once for each index and not for each lane, and last, so that no load waits for it.
        x.gather((rows, *[0] * len(others)))


@kernel
def put_back(block: Any, dst: Any, src: Any, indices: Any, *, indexed: tuple[bool, ...]) -> None:
    """The transpose of `take`."""
    dst.scatter(_chosen(block, indices, dst.shape[0], indexed), src.load_like(block), where=block.inside)


@kernel
def reduce(dst: Any, src: Any, *, reduction: str, inner: Shape, loops: bool, dtype: DType) -> None:
    """The source has the output's axes, and then those to reduce. `dtype` is that of the totals."""
    neutral, join, fold = REDUCTIONS[reduction]
    tiles = src.partition((*dst.tile_shape, *inner), pad=neutral)
    counts = tiles.counts[dst.ndim :]
    turns = math.prod(counts)

    def joined(total: Any, first: Any, stop: Any) -> Any:
        for turn in range(first, stop):
            place = [turn // math.prod(counts[k + 1 :]) % count for k, count in enumerate(counts)]
            total = join(total, tiles.load((*tl.block_index(), *place)).astype(dtype))
        return total

    total = tiles.load((*tl.block_index(), *[0] * len(inner))).astype(dtype)
    if loops and join is operator.add and dtype.kind in "fc":
        for first in range(1, turns, SUBTOTAL_TILES):
            total += joined(tl.zeros(total.shape, dtype), first, min(first + SUBTOTAL_TILES, turns))
    elif loops:
        total = joined(total, 1, turns)
    total = fold(total, tuple(range(dst.ndim, src.ndim)))
    dst.store(total / math.prod(src.shape[dst.ndim :]) if reduction == "mean" else total)
