"""The GPU's mover: values in a foreign order cross a tile of shared memory, padded against bank conflicts."""

import math
from collections import Counter
from dataclasses import replace

from permutile.codegen.cuda.intrinsics import WARP
from permutile.codegen.cuda.threads import BANK_BYTES, VECTOR_BYTES, ThreadPlan, plan_map
from permutile.codegen.pieces import floor_power, pieces
from permutile.lower import boxes
from permutile.lower import stages as s
from permutile.view import Shape

BANKS = 32
PADS = (4, 8, 16)  # bytes

# With this much a block, kept buffers included, several still share a multiprocessor.
MAX_SHARED_BYTES = 64 * 1024


def staged(stage: s.Stage, start: int, threads: int) -> tuple[list[list[s.Stage]], int]:
    """Groups of stages, with a barrier due between them, and the end of the shared memory that they use."""
    fills: list[s.Stage] = []

    def change(old: s.Expr, new: s.Expr) -> s.Expr:
        nonlocal start
        if not isinstance(old, s.Reorder):
            return new
        (value,) = old.operands
        fill, read = min(
            (_through(stage, value, access) for access in _layouts(stage, old, start)),
            key=lambda pair: (
                _cost(pair[0], threads) + _cost(boxes.merged(replace(stage, value=pair[1])), threads)
            ),
        )
        assert isinstance(read.access.memory, s.Buffer)
        end = start + -(-read.access.memory.nbytes // VECTOR_BYTES) * VECTOR_BYTES
        if end > MAX_SHARED_BYTES:
            return value
        start = end
        fills.append(fill)
        return read

    value = s.rewrite(stage.value, change)
    last = [boxes.merged(replace(stage, value=value))]
    return [fills, last] if fills else [last], start


def _through(stage: s.Stage, value: s.Expr, access: s.Access) -> tuple[s.Stage, s.Read]:
    box = tuple(extent if axis in value.axes else 1 for axis, extent in enumerate(stage.box))
    return boxes.merged(s.Stage(box, value, access)), s.Read(value.dtype, access)


def _layouts(stage: s.Stage, reorder: s.Reorder, start: int) -> list[s.Access]:
    """The source's order or the target's, plain or with one axis padded."""
    size, axes = reorder.dtype.itemsize, reorder.axes
    found = []
    for own, other in ((reorder.guide, stage.sink), (stage.sink, reorder.guide)):
        order = tuple(axis for axis in dict.fromkeys((*own.order, *sorted(axes))) if axis in axes)
        crossing = [axis for axis in other.order if axis in order[1:]][:2]
        for padded, pad in [
            (None, 0),
            *((axis, pad) for axis in crossing for pad in PADS if pad % size == 0),
        ]:
            strides, nbytes = [s.Stride(0)] * len(stage.box), size
            for axis in order:
                if axis == padded:
                    nbytes = (-(-nbytes // pad) | 1) * pad
                strides[axis], nbytes = s.Stride(nbytes), nbytes * stage.box[axis]
            buffer = s.Buffer(nbytes, offset=start)
            found.append(s.Access(buffer, size, s.integer(0), tuple(strides), (), VECTOR_BYTES, 0))
    return found


def _cost(stage: s.Stage, threads: int) -> float:
    """Cycles of the load-store unit for the whole stage, judged by its first warp's first turn."""
    plan = plan_map(stage, threads)
    once = plan._replace(turns=(1,) * len(plan.box))
    points = once.points()
    cycles = 0.0
    for access in stage.accesses:
        lanes = floor_power(VECTOR_BYTES // access.itemsize)
        found = pieces(access, points, range(len(points)), lanes, (), loading=False, ragged=False)[1]
        width = len(found[0].keys) * access.itemsize
        cycles += len(found) * (
            _wavefronts(access, plan, width) if isinstance(access.memory, s.Buffer) else 4
        )
    warp_turns = stage.volume / math.prod(plan.micro) / min(WARP, plan.used)
    return cycles * warp_turns


def _wavefronts(access: s.Access, plan: ThreadPlan, width: int) -> int:
    strides: Shape = tuple(stride.scale for stride in access.strides)
    starts = [
        sum(map(int.__mul__, plan.coordinates(thread), strides)) for thread in range(min(WARP, plan.used))
    ]
    together = max(
        1, min(WARP, BANKS * BANK_BYTES // width)
    )  # wide accesses go half or a quarter of a warp at a time
    total = 0
    for first in range(0, len(starts), together):
        words = {start // BANK_BYTES for start in starts[first : first + together]}
        total += max(Counter(word % BANKS for word in words).values())
    return total
