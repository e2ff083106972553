"""The GPU's mover: values cross shared memory to change order or alignment, in tiles padded for its banks."""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from permutile.codegen.cuda.intrinsics import WARP
from permutile.codegen.cuda.skew import Halo, plan_vectors, reads_skewed, with_halo, writes_skewed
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
    plan: ThreadPlan
    skewed: bool = False  # a copy of rows by RowCopy, whose plan is over vectors
    halo: Halo | None = None

    @property
    def vector_bytes(self) -> int:
        held = math.prod(self.plan.micro) * self.stage.sink.itemsize
        return VECTOR_BYTES if self.skewed else floor_power(min(held, VECTOR_BYTES))

    @property
    def is_copy(self) -> bool:
        return isinstance(self.stage.value, s.Read)

    @property
    def is_light(self) -> bool:
        """Whether it is a plain copy of so few turns that it fits the fewest registers."""
        return self.is_copy and math.prod(self.plan.turns) <= (2 if self.skewed else 4)


class Staging:
    """One stage as groups of steps, with a barrier due between the groups."""

    def __init__(
        self, stage: s.Stage, start: int, threads: int, free: frozenset[int], *, may_grow: bool
    ) -> None:
        """`free` names the grid axes along which the stage may compute past its tile."""
        self.end = start  # of the shared memory in use
        self.threads = threads
        stage, rows_out = self._through_rows(stage, free, may_grow)
        start = self.end
        for read_rows in (True, False):
            self._rows_in: list[Step] = []
            self._fills: list[Step] = []
            self.end = start
            main = self._main_step(stage, read_rows)
            # Rows in shared memory repay their room only if they can leave it a word at a time.
            if not self._rows_in or _moves_words(main):
                break
        self.groups = [group for group in (self._rows_in, self._fills, [main], rows_out) if group]

    def _through_rows(
        self, stage: s.Stage, free: frozenset[int], may_grow: bool
    ) -> tuple[s.Stage, list[Step]]:
        """Where the stage's stores would split sectors, it writes rows to shared memory for a last step."""
        skewed = writes_skewed(stage.sink, stage.box)
        wider, halo = with_halo(stage, free) if skewed else (stage, None)
        rows = (
            self._row_buffer(stage.sink, wider.box, skewed)
            if skewed or _splits_sectors(stage, self.threads)
            else None
        )
        if rows is None:
            return stage, []
        if may_grow:
            self.threads = -(-self.threads * wider.volume // (stage.volume * WARP)) * WARP
        copy = s.Stage(wider.box, s.Read(stage.value.dtype, rows), stage.sink)
        return replace(wider, sink=rows), [self._row_step(copy, halo) if skewed else self._step(copy)]

    def _main_step(self, stage: s.Stage, read_rows: bool) -> Step:
        if read_rows:
            stage = replace(
                stage, value=s.rewrite(stage.value, lambda _, node: self._unskewed(node, stage.box))
            )
        return self._step(
            replace(stage, value=s.rewrite(stage.value, lambda _, node: self._reordered(node, stage)))
        )

    def _row_step(self, copy: s.Stage, halo: Halo | None = None) -> Step:
        copy = boxes.merged(copy)
        return Step(copy, plan_vectors(copy, halo, self.threads), True, halo)

    def _step(self, stage: s.Stage) -> Step:
        stage = boxes.merged(stage)
        return Step(stage, plan_map(stage, self.threads))

    def _claim(self, access: s.Access) -> bool:
        assert isinstance(access.memory, s.Buffer)
        end = self.end + -(-access.memory.nbytes // VECTOR_BYTES) * VECTOR_BYTES
        if end <= MAX_SHARED_BYTES:
            access.memory.offset, self.end = self.end, end
        return end <= MAX_SHARED_BYTES

    def _row_buffer(self, access: s.Access, box: Shape, padded: bool = True) -> s.Access | None:
        """Rows of whole vectors and, if padded, a word more: an odd number of banks."""
        if set(access.order) != access.axes:
            return None
        run, elements = contiguous_axes(access, box)
        nbytes = -(-elements * access.itemsize // VECTOR_BYTES) * VECTOR_BYTES + padded * max(
            BANK_BYTES, access.itemsize
        )
        strides = list(access.strides)
        for axis in access.order[len(run) :]:
            strides[axis], nbytes = s.Stride(nbytes), nbytes * box[axis]
        rows = _shared_access(nbytes, access.itemsize, strides)
        return rows if self._claim(rows) else None

    def _unskewed(self, node: s.Expr, box: Shape) -> s.Expr:
        if not isinstance(node, s.Read) or node.operands or not orders.is_major(node.access, box):
            return node
        if not (reads_skewed(node.access, box) and (rows := self._row_buffer(node.access, box))):
            return node
        self._rows_in.append(self._row_step(_fill(box, node, rows)))
        return s.Read(node.dtype, rows)

    def _reordered(self, node: s.Expr, stage: s.Stage) -> s.Expr:
        if not isinstance(node, s.Reorder):
            return node
        (value,) = node.operands
        # Shared memory can be walked in any order, so only arrays in different orders need a tile.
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


def _moves_words(step: Step) -> bool:
    shared = [read.access for read in step.stage.reads if isinstance(read.access.memory, s.Buffer)]
    return all(step.plan.micro[access.order[0]] * access.itemsize >= BANK_BYTES for access in shared)


def _splits_sectors(stage: s.Stage, threads: int) -> bool:
    """Whether each thread would store several vectors in a row, so that every store fills half a sector."""
    micro = plan_map(stage, threads).micro
    run = math.prod(micro[axis] for axis in contiguous_axes(stage.sink, stage.box)[0])
    return not isinstance(stage.sink.memory, s.Buffer) and run * stage.sink.itemsize > VECTOR_BYTES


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
    stage, plan = step.stage, step.plan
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
