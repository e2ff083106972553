"""Deals the points of a stage out to a block's threads."""

import functools
import math
from collections.abc import Sequence

from permutile.ir.nodes import Array
from permutile.lower import orders
from permutile.machines import Threads
from permutile.stages import nodes as s
from permutile.stages.distribution import Distribution
from permutile.stages.pieces import ceil_power, floor_power
from permutile.targets import BANK_BYTES, VECTOR_BYTES, WARP
from permutile.view import Shape

# Vectors may need several short axes of a box. A thread then holds a run of at most this many bytes.
MAX_MICRO_BYTES = 64
MAX_NARROW_MICRO_BYTES = 128
MAX_UNROLLED_WORK = 512  # points times operations, which bounds the code


def array_accesses(stage: s.Stage) -> list[s.Access]:
    return [x for x in stage.accesses if isinstance(x.memory, Array) and orders.is_major(x, stage.box)]


def threads_wanted(stage: s.Stage, tuning: Threads) -> int:
    widest = max(access.itemsize for access in stage.accesses)
    points = max(1, min(tuning.points_each, tuning.bytes_each // widest))
    return min(tuning.most, max(WARP, floor_power(stage.volume * 3 // 2 // points)))


def for_map(stage: s.Stage, threads: int, tuning: Threads) -> Distribution:
    box = stage.box
    lead = (*array_accesses(stage), stage.sink)[0]
    order = tuple(dict.fromkeys((*lead.order, *range(len(box)))))
    micro = _vector_box(stage, lead)
    for access in stage.accesses if math.prod(micro) > 1 else ():
        size, across = access.itemsize, access.order[0] if access.order else None
        if across is None or isinstance(access.memory, Array) or access.strides[across] != (size, None):
            continue
        # Narrow elements cross shared memory a word at a time.
        if size < BANK_BYTES and micro[across] == 1 and not access.memory.in_registers:
            per_word = BANK_BYTES // size
            micro[across] = box[across] if box[across] < BANK_BYTES else math.gcd(box[across], per_word)
    held = orders.with_choices(stage, tuple(micro))
    needed = tuple(-(-extent // lanes) for extent, lanes in zip(box, held, strict=True))
    counts = spread_evenly(needed, order, threads, WARP)
    return unrolled(stage, order, held, counts, order, tuning)


def for_slots(box: Shape, order: Shape, threads: int, turns: int, together: int = 1) -> Distribution:
    """One point at a time. A warp never parts `together` neighbours along the first axis."""
    groups = tuple(extent // together if axis == order[0] else extent for axis, extent in enumerate(box))
    spread = spread_evenly(groups, order, threads // together, WARP // together)
    counts = tuple(count * together if axis == order[0] else count for axis, count in enumerate(spread))
    left = [-(-extent // count) for extent, count in zip(box, counts, strict=True)]
    return Distribution.blocked(box, order, (1,) * len(box), counts, _spread(left, order, turns))


def for_fold(stage: s.Stage, threads: int, tuning: Threads, reduced: Shape) -> Distribution:
    """Powers of two of threads, so that each bit of a thread's number belongs to one axis."""
    box, order = stage.box, orders.fold_axes(stage)[0]
    along, micro = order[0], [1] * len(box)
    lanes = min(_vector_lanes(stage, along), floor_power(VECTOR_BYTES // stage.value.dtype.itemsize))
    micro[along] = math.gcd(lanes, box[along])

    kept = math.prod(extent for axis, extent in enumerate(box) if axis not in reduced)
    counts, left = [1] * len(box), floor_power(threads)
    for axis in order:
        # Rows that can have a warp each need no barrier.
        most = max(WARP, left // ceil_power(kept)) if axis == along and axis in reduced else left
        counts[axis] = min(left, most, ceil_power(-(-box[axis] // micro[axis])))
        left //= counts[axis]
    # Short lines are taken several at a time, or a thread would have only one load in flight.
    axes = sorted(order, key=lambda axis: axis not in reduced)
    return unrolled(stage, order, tuple(micro), tuple(counts), axes, tuning)


def for_frame(whole: Sequence[s.Stage], reduced: Shape | None, threads: int, tuning: Threads) -> Distribution:
    """For the stages that cover all of a frame. The first that loads, or else stores, sets the pattern.

    `reduced` is None if no stage of the frame reduces. There is no loop, since an index into registers must
    be a constant.
    """

    def rank(stage: s.Stage) -> tuple[bool, bool]:
        arrays = array_accesses(stage)
        return any(access is not stage.sink for access in arrays), bool(arrays)

    lead = max(whole, key=rank)
    looped = for_map(lead, threads, tuning) if reduced is None else for_fold(lead, threads, tuning, reduced)
    return looped.unrolled()


def _spread(needed: Sequence[int], axes: Sequence[int], budget: int) -> Shape:
    """Gives each axis in turn as much of the budget as it can use, in equal shares of what it needs."""
    counts = [1] * len(needed)
    for axis in axes:
        counts[axis] = -(-needed[axis] // -(-needed[axis] // budget))
        budget //= counts[axis]
    return tuple(counts)


def spread_evenly(needed: Shape, axes: Shape, threads: int, lanes: int) -> Shape:
    """Threads for each axis, so that they take the fewest turns. The first `lanes` fill the axes in order."""
    counts = dict(zip(axes, _fewest_turns(tuple(needed[x] for x in axes), threads, lanes)[1], strict=True))
    return tuple(counts.get(axis, 1) for axis in range(len(needed)))


@functools.lru_cache(maxsize=4096)
def _fewest_turns(needed: Shape, threads: int, lanes: int) -> tuple[int, Shape]:
    if not needed:
        return 1, ()
    extent, options = needed[0], []
    least = min(extent, lanes, threads)
    turns = -(-extent // threads)
    while True:
        count = max(least, -(-extent // turns))
        later, counts = _fewest_turns(needed[1:], threads // count, -(-lanes // count))
        options.append((turns * later, (count, *counts)))
        if count == least:
            return min(options, key=lambda option: option[0])
        turns = -(-extent // (count - 1))


def unrolled(
    stage: s.Stage, order: Shape, micro: Shape, threads: Shape, axes: Sequence[int], tuning: Threads
) -> Distribution:
    points, widest = math.prod(micro), max(access.itemsize for access in stage.accesses)
    work = MAX_UNROLLED_WORK // max(1, len(s.varying(stage.value)))
    left = max(1, min(tuning.turns, tuning.held_bytes // widest // points, work // points))
    needed = [-(-n // (lanes * count)) for n, lanes, count in zip(stage.box, micro, threads, strict=True)]
    return Distribution.blocked(stage.box, order, micro, threads, _spread(needed, axes, left))


def _vector_lanes(stage: s.Stage, along: int) -> int:
    """The most lanes along an axis that every array can load or store as one aligned vector."""
    accesses = array_accesses(stage) or stage.accesses
    lanes = floor_power(VECTOR_BYTES // max(access.itemsize for access in accesses))
    for access in accesses:
        if access.itemsize & (access.itemsize - 1):
            return 1
        if access.strides[along] == (access.itemsize, None):
            others = math.gcd(
                *(x.scale for axis, x in enumerate(access.strides) if axis != along and not x.word)
            )
            lanes = min(lanes, floor_power(s.alignment(access, 0, others) // access.itemsize))
    return lanes


def _vector_box(stage: s.Stage, lead: s.Access) -> list[int]:
    """The least box whose run in the leading access is whole vectors, or else one axis's widest vector."""
    box, micro = stage.box, [1] * len(stage.box)
    if not lead.order or any(isinstance(node, s.Pick) for node in s.varying(stage.value)):
        return micro
    accesses = array_accesses(stage) or [lead]
    widest = max(access.itemsize for access in accesses)
    lanes, run = floor_power(VECTOR_BYTES // widest), 1
    if all(access.modulus >= lanes * access.itemsize for access in accesses) and not widest & (widest - 1):
        for axis in lead.order:
            step = lanes // math.gcd(lanes, run)
            if lead.strides[axis].word or abs(lead.strides[axis].scale) != run * lead.itemsize:
                break
            if box[axis] % step == 0:
                micro[axis] = step
                return micro
            micro[axis], run = box[axis], run * box[axis]
            if math.lcm(run, lanes) * widest > (
                MAX_NARROW_MICRO_BYTES if widest < BANK_BYTES else MAX_MICRO_BYTES
            ):
                break
    along = lead.order[0]
    return [
        math.gcd(_vector_lanes(stage, along), box[axis]) if axis == along else 1 for axis in range(len(box))
    ]
