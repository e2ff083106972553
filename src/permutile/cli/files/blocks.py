"""Cuts a move between two files into boxes that have long runs in both."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from permutile.arrays.host import NumpyArray
from permutile.view import Shape, View

# Beyond this a longer run saves no time even on a spinning disk, and smaller blocks overlap better.
LONG_RUN_BYTES = 4 << 20
WRITE_COST = 4  # of starting a run, against a read's: a write also allocates pages and fills their ends
CHUNK_BYTES = 8 << 20  # the most in a chunk whose shape nobody has chosen
LEAST_CHUNKS_IN_MEMORY = 16

Box = tuple[slice, ...]  # Each slice has a start and a stop.


def fastest_first(view: View) -> list[int]:
    return sorted(range(len(view.shape)), key=view.strides.__getitem__)


def _run(view: View, block: Sequence[int]) -> tuple[int, int | None]:
    """The bytes of a block that lie together in the file, and the axis that would make them more."""
    run = view.dtype.itemsize
    for axis in fastest_first(view):
        run *= block[axis]
        if block[axis] < view.shape[axis]:
            return run, axis
    return run, None


def shortest_run(views: Sequence[View | None], block: Shape) -> int:
    """In bytes. A whole file counts as a long run, and so does a side that is stored in chunks."""
    found = [_run(view, block) for view in views if view]
    return min([run for run, axis in found if axis is not None], default=LONG_RUN_BYTES)


def choose_block(
    source: View | None, target: View | None, most_elements: int, grain: Shape | None = None
) -> Shape:
    """Lengthens whichever run costs the most, while there is room, in whole multiples of `grain`.

    A side that is stored in chunks is None: it has no runs, and gains nothing from a larger block.
    """
    costs = [(view, cost) for view, cost in ((target, 1), (source, WRITE_COST)) if view]
    if not costs:
        assert grain is not None
        return grain
    shape = costs[0][0].shape
    grain = grain or (1,) * len(shape)
    block = list(grain)
    while True:
        (run, axis), _ = min(
            ((_run(view, block), cost) for view, cost in costs), key=lambda r: r[0][0] * r[1]
        )
        if axis is None or run >= LONG_RUN_BYTES:
            return tuple(block)
        room = most_elements // (math.prod(block) // block[axis])
        longer = min(shape[axis], 2 * block[axis], room)
        if longer < shape[axis]:
            longer -= longer % grain[axis]
        if longer == block[axis]:
            return tuple(block)
        block[axis] = longer


def default_chunks(shape: Shape, itemsize: int, memory: int) -> Shape:
    """Halves the longest axis until a chunk is small enough, which favours no way of reading it."""
    chunks = [max(extent, 1) for extent in shape]
    while math.prod(chunks) > max(1, min(CHUNK_BYTES, memory // LEAST_CHUNKS_IN_MEMORY) // max(itemsize, 1)):
        longest = chunks.index(max(chunks))
        chunks[longest] = -(-chunks[longest] // 2)
    return tuple(chunks)


def whole(shape: Shape) -> Box:
    return tuple(slice(0, extent) for extent in shape)


def extents(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)


def boxes(outer: Box, block: Shape) -> Iterator[Box]:
    """The blocks that make up a box, in C order. Those at the far edges are smaller."""
    if not outer:
        yield ()
        return
    for start in range(outer[0].start, outer[0].stop, block[0]):
        for rest in boxes(outer[1:], block[1:]):
            yield (slice(start, min(start + block[0], outer[0].stop)), *rest)


def part_of(array: NumpyArray, outer: Box, inner: Box) -> NumpyArray:
    """The view of `inner` in an array that holds `outer`."""
    sides = (slice(i.start - o.start, i.stop - o.start) for o, i in zip(outer, inner, strict=True))
    key: Any = (*sides, ...)  # The ellipsis keeps an array of no axes a view.
    part: NumpyArray = array[key]
    return part


def runs(block: View) -> tuple[int, list[int]]:
    """The length of a block's contiguous runs, and their offsets in rising order."""
    length, offsets = block.dtype.itemsize, [block.pointer]
    for axis in fastest_first(block):
        extent, stride = block.shape[axis], block.strides[axis]
        if stride == length:
            length *= extent
        else:
            offsets = [start + offset for start in range(0, extent * stride, stride) for offset in offsets]
    return length, offsets
