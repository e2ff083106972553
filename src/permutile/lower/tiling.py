"""Chooses a box that has a long contiguous run in every operand. A run may span many short axes."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from permutile.lower import orders
from permutile.lower import stages as s
from permutile.targets import Target
from permutile.view import Shape, View


class Costs(NamedTuple):
    """What a box costs beyond its own bytes, in bytes. Fitted to timings of random permutations."""

    source_run: float  # for each run that it reads
    target_run: float
    box: float
    roomy: int  # the bytes of its widest operand that fit the cache, or shared memory, with ease
    crowding: float  # the share of time lost each time it grows by that much more
    most: int


# Two blocks of source and two of scratch stay in L2.
CPU_COSTS = Costs(source_run=64, target_run=32, box=128, roomy=16 << 10, crowding=0.018, most=144 << 10)
# Four blocks of 512 threads share a multiprocessor, and together they hide the latency of DRAM.
# A source's runs may be short, since the order of blocks joins them.
CUDA_COSTS = Costs(source_run=16, target_run=28, box=500, roomy=14 << 10, crowding=0.25, most=30 << 10)
# A small array gives each multiprocessor only a few blocks, so it takes as long as one block does.
SMALL_CUDA_COSTS = CUDA_COSTS._replace(box=240, roomy=4 << 10, crowding=0.5, most=6 << 10)

# Past this many bytes, a launch's output will have left the CPU's caches before anyone reads it.
STREAMING_BYTES = 16 << 20
# A smaller array gains less from a tile that fits its extents than another variant costs to compile.
FITTED_BYTES = 8 << 20
# So many tiles along an axis make its ragged end negligible.
MANY_TILES = 8
# An axis up to this long may be taken whole, which compiles its extent in and lets a run go on past it.
MAX_WHOLE_EXTENT = 512
VECTOR_BYTES = 16  # a run that can be whole vectors stays so


class Side(NamedTuple):
    """An operand as tiling sees it."""

    order: Shape  # the axes along which it moves, fastest first
    itemsize: int


def outgrows_cache(views: Sequence[View]) -> bool:
    return (
        sum(min(high - low, view.nbytes) for view in views for low, high in [view.span()]) > STREAMING_BYTES
    )


def choose_tile(views: Sequence[View], target: Target) -> Shape:
    """For views of one shape, the output first. Extents come from a ladder, so that sizes share kernels."""
    shape = views[0].shape
    sides: list[Side] = []
    for view in views:
        moving = [axis for axis, stride in enumerate(view.strides) if stride and shape[axis] > 1]
        if not sides or math.prod(shape[axis] for axis in moving) * orders.MINOR > math.prod(shape):
            order = sorted(moving, key=lambda axis: (abs(view.strides[axis]), -axis))
            sides.append(Side(tuple(order), view.dtype.itemsize))
    small = max(view.nbytes for view in views) < FITTED_BYTES
    if small:
        # Choose for a far larger relative, whose kernel then serves every size.
        shape = tuple(extent if extent <= MAX_WHOLE_EXTENT // 8 else 1 << 40 for extent in shape)
    return _best_box(shape, tuple(sides), _costs(target, small=small))


def choose_block(stage: s.Stage, target: Target) -> Shape:
    """The part of a stage that is worked on at once: all of it, unless no tile that we choose is as large."""
    major = [x for x in stage.accesses if x is stage.sink or orders.is_major(x, stage.box)]
    costs = _costs(target)
    if stage.fold or stage.volume * max(x.itemsize for x in major) <= costs.most:
        return stage.box
    return _best_box(stage.box, tuple(Side(x.order, x.itemsize) for x in major), costs)


def _costs(target: Target, *, small: bool = False) -> Costs:
    if target.schedule == "cuda":
        return SMALL_CUDA_COSTS if small else CUDA_COSTS
    return CPU_COSTS


@functools.lru_cache(maxsize=256)
def _best_box(shape: Shape, sides: tuple[Side, ...], costs: Costs) -> Shape:
    return min(_boxes(shape, sides, costs), key=lambda box: _cost(shape, box, sides, costs))


def _boxes(shape: Shape, sides: Sequence[Side], costs: Costs) -> list[Shape]:
    """For each length of the target's run, each length of the sources' that fits. The target is first."""
    most = max(1, costs.most // max(side.itemsize for side in sides))
    target, *sources = (list(_runs(shape, side, most)) for side in sides)
    joint = [tuple(map(max, *boxes, boxes[0])) for boxes in zip(*sources, strict=True)] or target[:1]
    found: dict[Shape, None] = {}
    for own in dict.fromkeys(target):
        for theirs in dict.fromkeys(joint):
            box = tuple(map(max, own, theirs))
            if math.prod(box) > most:
                break
            found[box] = None
    return list(found)


def _runs(shape: Shape, side: Side, most: int) -> Iterator[Shape]:
    """The least boxes with a run of about 1, 2, 3, 4, 6, 8, 12... elements of this side."""
    for wanted in sorted({n for k in range(most.bit_length()) for n in (1 << k, 3 << k >> 1)}):
        box, run = [1] * len(shape), 1
        for axis in side.order:
            box[axis] = _extent(shape[axis], wanted / run, run * side.itemsize)
            if box[axis] < shape[axis]:
                break
            run *= shape[axis]
        yield tuple(box)


def _extent(extent: int, wanted: float, inner_bytes: int) -> int:
    """A step of the ladder near `wanted` that cuts the axis evenly, or the whole axis."""
    tiles = round(extent / wanted)
    if tiles <= 1 and (extent <= MAX_WHOLE_EXTENT or extent * inner_bytes <= wanted):
        return extent
    if tiles >= MANY_TILES or wanted < 1:
        return 1 << max(0, int(wanted).bit_length() - 1)
    even = -(-extent // max(tiles, 1))
    rung = 1 << max(0, even.bit_length() - 3)
    granule = VECTOR_BYTES // math.gcd(VECTOR_BYTES, inner_bytes)
    rung = max(rung, granule if extent % granule == 0 else 1)
    return min(extent, -(-even // rung) * rung)


def _cost(shape: Shape, box: Shape, sides: Sequence[Side], costs: Costs) -> float:
    """Time, as a share of what the bytes alone take."""
    filled = [extent / -(-extent // step) for extent, step in zip(shape, box, strict=True)]  # on average
    widest = max(side.itemsize for side in sides)
    cost = costs.box / (math.prod(filled) * widest) + costs.crowding * max(
        0, math.prod(box) * widest / costs.roomy - 1
    )
    for number, side in enumerate(sides):
        run = float(side.itemsize)
        for axis in side.order:
            run *= filled[axis]
            if box[axis] < shape[axis]:
                break
        cost += (costs.source_run if number else costs.target_run) / run
    return cost
