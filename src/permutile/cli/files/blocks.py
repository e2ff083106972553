"""Cuts a move between two dense files into boxes that have long runs in both."""

import itertools
import math
from collections.abc import Iterator, Sequence

from permutile.view import Shape, View

# Beyond this a longer run saves no time even on a spinning disk, and smaller blocks overlap better.
LONG_RUN_BYTES = 4 << 20
WRITE_COST = 4  # of starting a run, against a read's: a write also allocates pages and fills their ends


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


def choose_block(source: View, target: View, most_elements: int) -> Shape:
    """Lengthens whichever run costs the most, while there is room."""
    shape = source.shape
    block = [1] * len(shape)
    while True:
        read, written = _run(source, block), _run(target, block)
        run, axis = written if written[0] <= WRITE_COST * read[0] else read
        if axis is None or run >= LONG_RUN_BYTES:
            return tuple(block)
        room = most_elements // (math.prod(block) // block[axis])
        longer = min(shape[axis], 2 * block[axis], room)
        if longer == block[axis]:
            return tuple(block)
        block[axis] = longer


def blocks(views: Sequence[View], block: Shape) -> Iterator[list[View]]:
    """Each block of the views, in C order. Those at the far edges are smaller."""
    shape = views[0].shape
    for origin in itertools.product(*map(range, [0] * len(shape), shape, block)):
        extents = tuple(min(step, extent - at) for at, step, extent in zip(origin, block, shape, strict=True))
        yield [view._replace(pointer=_offset(view, origin), shape=extents) for view in views]


def _offset(view: View, index: Shape) -> int:
    return view.pointer + sum(at * stride for at, stride in zip(index, view.strides, strict=True))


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
