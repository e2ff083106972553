"""Chooses a box that has a long contiguous run in every operand. A run may span many short axes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from permutile.lower import orders
from permutile.lower import stages as s
from permutile.targets import Target
from permutile.view import Shape, View


class Budget(NamedTuple):
    """Bytes of the widest operand in one tile."""

    reordered: int  # when operands lie in different orders
    straight: int
    source_bias: int  # a source's run is made this many times the target's


# CPU: two blocks of source and two of scratch stay in L2. DRAM rewards long reads more than long writes.
CPU_BUDGET = Budget(reordered=128 * 1024, straight=32 * 1024, source_bias=2)
# GPU: eight blocks of 256 threads fit a multiprocessor, each thread with 64 bytes in flight.
CUDA_BUDGET = Budget(reordered=16 * 1024, straight=16 * 1024, source_bias=1)

# A run up to this long is taken whole, which compiles its extent in and lets it go on along the next axis.
WHOLE_RUN_BYTES = 1024

# Past this many bytes a launch's output will have left the CPU's caches before anyone reads it.
STREAMING_BYTES = 16 << 20


class Side(NamedTuple):
    """An operand as tiling sees it."""

    order: Shape  # the axes along which it moves, fastest first
    itemsize: int


def outgrows_cache(views: Sequence[View]) -> bool:
    return (
        sum(min(high - low, view.nbytes) for view in views for low, high in [view.span()]) > STREAMING_BYTES
    )


def choose_tile(views: Sequence[View], target: Target) -> Shape:
    """For views of one shape, the output first. Cut axes get extents from a ladder, so sizes share kernels."""
    shape = views[0].shape
    sides = []
    for view in views:
        moving = [axis for axis, stride in enumerate(view.strides) if stride and shape[axis] > 1]
        if not sides or math.prod(shape[axis] for axis in moving) * orders.MINOR > math.prod(shape):
            order = sorted(moving, key=lambda axis: (abs(view.strides[axis]), -axis))
            sides.append(Side(tuple(order), view.dtype.itemsize))
    return choose_box(shape, sides, target, open_ended=True)


def choose_block(stage: s.Stage, target: Target) -> Shape:
    """The part of a stage that is worked on at once: all of it, unless it is far over the budget."""
    sides = [
        Side(x.order, x.itemsize) for x in stage.accesses if x is stage.sink or orders.is_major(x, stage.box)
    ]
    if stage.fold or stage.volume * max(side.itemsize for side in sides) <= 2 * _budget(target).reordered:
        return stage.box
    return tuple(map(min, choose_box(stage.box, sides, target, open_ended=False), stage.box))


def _budget(target: Target) -> Budget:
    return CUDA_BUDGET if target.schedule == "cuda" else CPU_BUDGET


def choose_box(shape: Shape, sides: Sequence[Side], target: Target, *, open_ended: bool) -> Shape:
    """Doubles the shortest run until the budget is spent. The first side is the target."""
    budget = _budget(target)
    straight = all(_shared_run(shape, side, sides[0]) >= WHOLE_RUN_BYTES for side in sides)
    widest = max(side.itemsize for side in sides)
    volume = max(1, (budget.straight if straight else budget.reordered) // widest)
    tile = [1] * len(shape)
    wanted = dict.fromkeys(range(len(sides)), 1)
    while wanted:
        k = min(wanted, key=lambda k: wanted[k] * sides[k].itemsize / (budget.source_bias if k else 1))
        wanted[k] *= 2
        trial = _grown(shape, tile, sides[k], wanted[k])
        if math.prod(map(min, trial, shape)) <= volume * 5 // 4 and wanted[k] <= volume:
            tile = trial
        else:
            del wanted[k]
    long = [axis for axis, extent in enumerate(tile) if extent > shape[axis]]
    if open_ended and len(long) == 1 and all(map(int.__ge__, tile, shape)):
        # The array is smaller than a tile, and gets the kernel of its larger relatives.
        tile[long[0]] = max(tile[long[0]], _floor_power(volume * 5 // 4 * tile[long[0]] // math.prod(tile)))
    return tuple(tile)


def _shared_run(shape: Shape, side: Side, other: Side) -> float:
    run = side.itemsize
    for axis, theirs in zip(side.order, other.order, strict=False):
        if axis != theirs:
            return run
        run *= shape[axis]
    return math.inf


def _grown(shape: Shape, tile: list[int], side: Side, wanted: int) -> list[int]:
    """The tile, enlarged until it holds about `wanted` consecutive elements of this side."""
    tile, run = list(tile), 1
    for axis in side.order:
        extent, need = shape[axis], -(-wanted // run)
        if need <= 1:
            break
        step = _floor_power(need * 3 // 2)
        if extent * run * side.itemsize <= WHOLE_RUN_BYTES and 2 * extent <= 3 * step or tile[axis] == extent:
            step = extent
        tile[axis] = max(tile[axis], min(step, 2 * _floor_power(extent)))
        if tile[axis] < extent:
            break
        run *= extent
    return tile


def _floor_power(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)
