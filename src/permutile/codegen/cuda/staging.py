"""The GPU's mover: values cross shared memory to change order or alignment, in tiles padded for its banks."""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from permutile.codegen.cuda.intrinsics import WARP
from permutile.codegen.cuda.skew import is_skewed
from permutile.codegen.cuda.threads import BANK_BYTES, VECTOR_BYTES, ThreadPlan, array_accesses, plan_map
from permutile.codegen.pieces import floor_power, pieces
from permutile.lower import boxes, orders
from permutile.lower import stages as s
from permutile.lower.layouts import contiguous_axes
from permutile.view import Shape

BANKS = 32
PADS = (4, 8, 16)  # bytes

# With this much a block, kept buffers included, several still share a multiprocessor.
MAX_SHARED_BYTES = 72 * 1024


class Step(NamedTuple):
    stage: s.Stage
    plan: ThreadPlan | None  # None for a copy of skewed rows


class Staging:
    """One stage as groups of steps, with a barrier due between the groups."""

    def __init__(self, stage: s.Stage, start: int, threads: int) -> None:
        self.end, self._threads = start, threads  # of the shared memory in use
        self._rows_in: list[Step] = []
        self._fills: list[Step] = []
        rows_out = []
        if is_skewed(stage.sink, stage.box) and (rows := self._row_buffer(stage.sink, stage.box)):
            copy = s.Stage(stage.box, s.Read(stage.value.dtype, rows), stage.sink)
            rows_out.append(Step(boxes.merged(copy), None))
            stage = replace(stage, sink=rows)
        stage = replace(stage, value=s.rewrite(stage.value, lambda _, node: self._unskewed(node, stage.box)))
        stage = replace(stage, value=s.rewrite(stage.value, lambda _, node: self._reordered(node, stage)))
        groups = self._rows_in, self._fills, [self._step(stage)], rows_out
        self.groups = [group for group in groups if group]

    def _step(self, stage: s.Stage) -> Step:
        stage = boxes.merged(stage)
        return Step(stage, plan_map(stage, self._threads))

    def _claim(self, access: s.Access) -> bool:
        assert isinstance(access.memory, s.Buffer)
        end = self.end + -(-access.memory.nbytes // VECTOR_BYTES) * VECTOR_BYTES
        if end <= MAX_SHARED_BYTES:
            access.memory.offset, self.end = self.end, end
        return end <= MAX_SHARED_BYTES

    def _row_buffer(self, access: s.Access, box: Shape) -> s.Access | None:
        """Rows of whole vectors and a word more, so an odd number of banks."""
        if set(access.order) != access.axes:
            return None
        run, elements = contiguous_axes(access, box)
        nbytes = -(-elements * access.itemsize // VECTOR_BYTES) * VECTOR_BYTES + BANK_BYTES
        strides = list(access.strides)
        for axis in access.order[len(run) :]:
            strides[axis], nbytes = s.Stride(nbytes), nbytes * box[axis]
        rows = _shared_access(nbytes, access.itemsize, strides)
        return rows if self._claim(rows) else None

    def _unskewed(self, node: s.Expr, box: Shape) -> s.Expr:
        if not isinstance(node, s.Read) or node.operands or not orders.is_major(node.access, box):
            return node
        if not (is_skewed(node.access, box) and (rows := self._row_buffer(node.access, box))):
            return node
        self._rows_in.append(Step(boxes.merged(_fill(box, node, rows)), None))
        return s.Read(node.dtype, rows)

    def _reordered(self, node: s.Expr, stage: s.Stage) -> s.Expr:
        if not isinstance(node, s.Reorder):
            return node
        (value,) = node.operands
        # Shared memory can be walked in any order, so only arrays in different orders need a tile between them.
        below = array_accesses(s.Stage(stage.box, value, stage.sink))
        if all(x is stage.sink for x in below) or all(
            orders.agree(x, node.guide, stage.box) for x in array_accesses(stage)
        ):
            return value

        def steps(access: s.Access) -> tuple[Step, Step]:
            return self._step(_fill(stage.box, value, access)), self._step(
                replace(stage, value=s.Read(node.dtype, access))
            )

        best = min(_layouts(stage, node), key=lambda access: sum(map(_cost, steps(access))))
        if not self._claim(best):
            return value
        self._fills.append(steps(best)[0])
        return s.Read(node.dtype, best)


def _fill(box: Shape, value: s.Expr, sink: s.Access) -> s.Stage:
    return s.Stage(tuple(extent if axis in value.axes else 1 for axis, extent in enumerate(box)), value, sink)


def _shared_access(nbytes: int, itemsize: int, strides: list[s.Stride]) -> s.Access:
    return s.Access(s.Buffer(nbytes), itemsize, s.integer(0), tuple(strides), (), VECTOR_BYTES, 0)


def _layouts(stage: s.Stage, reorder: s.Reorder) -> list[s.Access]:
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
            found.append(_shared_access(nbytes, size, strides))
    return found


def _cost(step: Step) -> float:
    """Cycles of the load-store unit for the whole step, judged by its first warp's first turn."""
    stage, plan = step
    assert plan is not None
    points = plan._replace(turns=(1,) * len(plan.box)).points()
    cycles = 0.0
    for access in stage.accesses:
        lanes = floor_power(VECTOR_BYTES // access.itemsize)
        found = pieces(access, points, range(len(points)), lanes, (), loading=False, ragged=False)[1]
        width = len(found[0].keys) * access.itemsize
        cycles += len(found) * (
            _wavefronts(access, plan, width) if isinstance(access.memory, s.Buffer) else 4
        )
    return cycles * stage.volume / math.prod(plan.micro) / min(WARP, plan.used)


def _wavefronts(access: s.Access, plan: ThreadPlan, width: int) -> int:
    strides: Shape = tuple(stride.scale for stride in access.strides)
    starts = [
        sum(map(int.__mul__, plan.coordinates(thread), strides)) for thread in range(min(WARP, plan.used))
    ]
    # Wide accesses go half or a quarter of a warp at a time.
    together = max(1, min(WARP, BANKS * BANK_BYTES // width))
    total = 0
    for first in range(0, len(starts), together):
        words = {start // BANK_BYTES for start in starts[first : first + together]}
        total += max(Counter(word % BANKS for word in words).values())
    return total
