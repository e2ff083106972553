"""Lays a block's threads over a stage's box."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from permutile.codegen.builder import Builder
from permutile.codegen.emitter import alignment
from permutile.codegen.microtile import Fence
from permutile.codegen.pieces import Points, ceil_power, floor_power
from permutile.codegen.values import I32, Val
from permutile.ir.nodes import Array
from permutile.lower import orders
from permutile.lower import stages as s
from permutile.view import Shape

VECTOR_BYTES = 16
BANK_BYTES = 4
MAX_MICRO_BYTES = 64  # of a thread's own run, when vectors of wide elements need several short axes
MAX_TURNS = 16  # unrolled, so that their loads are all in flight together
MAX_HELD_BYTES = 128  # bounds the registers that they take
MAX_UNROLLED_WORK = 512  # points times operations: bounds the code


class ThreadPlan(NamedTuple):
    """Along each axis a point is `((loop * turns + turn) * threads + thread) * micro + lane`."""

    box: Shape
    order: Shape  # in which thread numbers run through the axes, fastest first
    micro: Shape
    threads: Shape
    turns: Shape

    @property
    def used(self) -> int:
        return math.prod(self.threads)

    def stride(self, axis: int) -> int:
        """Of the loop along an axis."""
        return self.micro[axis] * self.threads[axis] * self.turns[axis]

    @property
    def busy_share(self) -> float:
        """Of all the threads' turns, those that fall inside the box."""
        return math.prod(
            extent / (extent + -extent % self.stride(axis)) for axis, extent in enumerate(self.box)
        )

    def points(self) -> Points:
        coordinates, steps = [], []
        for extent, micro, threads, turns in zip(self.box, self.micro, self.threads, self.turns, strict=True):
            coordinates.append(
                [turn * threads * micro + lane for turn in range(turns) for lane in range(micro)]
            )
            steps.append(micro if threads > 1 else micro * turns if micro * turns < extent else 0)
        return Points(coordinates, tuple(steps))

    def coordinates(self, thread: int) -> list[int]:
        point = [0] * len(self.box)
        for axis in self.order:
            thread, place = divmod(thread, self.threads[axis])
            point[axis] = place * self.micro[axis]
        return point

    def origin(self, thread: Val) -> list[Val]:
        point = [thread.b.i32(0)] * len(self.box)
        for axis in self.order:
            if self.threads[axis] > 1:
                point[axis] = (thread % self.threads[axis]).to(I32) * self.micro[axis]
                thread = thread // self.threads[axis]
        return point

    @contextmanager
    def loops(self, b: Builder, origin: Sequence[Val], axes: Sequence[int]) -> Iterator[list[Val]]:
        """Every thread takes the same turns, so barriers may stand inside."""
        point = list(origin)
        with ExitStack() as stack:
            for axis in reversed(axes):
                point[axis] = point[axis] + stack.enter_context(
                    b.loop(b.i32(0), self.box[axis], self.stride(axis))
                )
            yield point

    def fences(self, origin: Sequence[Val]) -> list[Fence]:
        """For the axes on which threads overshoot the box."""
        found = []
        for axis, extent in enumerate(self.box):
            stride, micro = self.stride(axis), self.micro[axis]
            if extent % stride:
                furthest = (extent - 1) // stride * stride + (self.threads[axis] - 1) * micro
                weights = s.unit(axis, len(self.box))
                found.append(
                    Fence(weights, extent - origin[axis], math.gcd(extent, micro), extent - furthest)
                )
        return found


def array_accesses(stage: s.Stage) -> list[s.Access]:
    return [x for x in stage.accesses if isinstance(x.memory, Array) and orders.is_major(x, stage.box)]


def plan_map(stage: s.Stage, threads: int) -> ThreadPlan:
    box = stage.box
    lead = (*array_accesses(stage), stage.sink)[0]
    order = tuple(dict.fromkeys((*lead.order, *range(len(box)))))
    micro = _vector_box(stage, lead)
    for access in stage.accesses if math.prod(micro) > 1 else ():
        size, across = access.itemsize, access.order[0] if access.order else None
        if across is None or isinstance(access.memory, Array) or access.strides[across] != (size, None):
            continue
        if size < BANK_BYTES and micro[across] == 1:  # narrow elements cross shared memory a word at a time
            micro[across] = (
                box[across] if box[across] < BANK_BYTES else math.gcd(box[across], BANK_BYTES // size)
            )
    counts = _spread([-(-extent // lanes) for extent, lanes in zip(box, micro, strict=True)], order, threads)
    return _unrolled(stage, order, tuple(micro), counts, order)


def plan_slots(box: Shape, order: Shape, threads: int, turns: int) -> ThreadPlan:
    """One point at a time."""
    counts = _spread(box, order, threads)
    left = [-(-extent // count) for extent, count in zip(box, counts, strict=True)]
    return ThreadPlan(box, order, (1,) * len(box), counts, _spread(left, order, turns))


def _spread(needed: Sequence[int], axes: Sequence[int], budget: int) -> Shape:
    """Gives each axis in turn as much of the budget as it can use, in equal shares of what it needs."""
    counts = [1] * len(needed)
    for axis in axes:
        counts[axis] = -(-needed[axis] // -(-needed[axis] // budget))
        budget //= counts[axis]
    return tuple(counts)


def plan_fold(stage: s.Stage, threads: int, order: Shape, reduced: Shape) -> ThreadPlan:
    """Powers of two of threads, so that each bit of a thread's number belongs to one axis."""
    box, along = stage.box, order[0]
    micro = [1] * len(box)
    lanes = min(_vector_lanes(stage, along), floor_power(VECTOR_BYTES // stage.value.dtype.itemsize))
    micro[along] = math.gcd(lanes, box[along])
    kept = math.prod(extent for axis, extent in enumerate(box) if axis not in reduced)
    counts, left = [1] * len(box), floor_power(threads)
    for axis in order:
        # Rows that can have a warp each need no barrier.
        most = max(32, left // ceil_power(kept)) if axis == along and axis in reduced else left
        counts[axis] = min(left, most, ceil_power(-(-box[axis] // micro[axis])))
        left //= counts[axis]
    return _unrolled(stage, order, tuple(micro), tuple(counts), [axis for axis in order if axis in reduced])


def _unrolled(stage: s.Stage, order: Shape, micro: Shape, threads: Shape, axes: Sequence[int]) -> ThreadPlan:
    points, widest = math.prod(micro), max(access.itemsize for access in stage.accesses)
    work = MAX_UNROLLED_WORK // max(1, len(s.varying(stage.value)))
    left = max(1, min(MAX_TURNS, MAX_HELD_BYTES // widest // points, work // points))
    needed = [-(-n // (lanes * count)) for n, lanes, count in zip(stage.box, micro, threads, strict=True)]
    return ThreadPlan(stage.box, order, micro, threads, _spread(needed, axes, left))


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
            lanes = min(lanes, floor_power(alignment(access, 0, others) // access.itemsize))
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
            if math.lcm(run, lanes) * widest > (MAX_HELD_BYTES if widest < BANK_BYTES else MAX_MICRO_BYTES):
                break
    along = lead.order[0]
    return [
        math.gcd(_vector_lanes(stage, along), box[axis]) if axis == along else 1 for axis in range(len(box))
    ]
