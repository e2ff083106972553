"""The pipeline of a launch that outgrows the caches: fetch ahead, compute, and stream the output out."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from permutile.codegen.builder import Variable
from permutile.codegen.cpu import rows as row_plans
from permutile.codegen.cpu.cell_drain import CellDrain, cell_rows
from permutile.codegen.cpu.loops import fold_loops, map_loops
from permutile.codegen.cpu.rows import Rows
from permutile.codegen.cpu.shapes import Micro
from permutile.codegen.cpu.traffic import Drain, Fetch
from permutile.codegen.emitter import Emitter
from permutile.codegen.folds import reduces
from permutile.codegen.values import Val
from permutile.dtypes import INT64
from permutile.lower import stages as s
from permutile.targets import LINE, Target

MAX_FETCHED_BYTES = 512 * 1024  # more would leave L2 before it is used
MAX_DRAINED_SCRATCH = 1 << 20  # leaves room for buffers and queues within 2 MiB a thread
LEAD_BYTES = 16 * 1024  # fetched beyond the strip of rows in use, at the least; covers the latency of DRAM
HARDWARE_STREAMS = range(3, 33)  # Intel's L2 follows 32 at once; fewer than 3 keep too little in flight


class _Source(NamedTuple):
    rows: Rows
    queue: Fetch
    lead: int  # rows between the one being fetched and the one being used


class _Sink(NamedTuple):
    rows: Rows
    queue: Drain
    blocks: s.Buffer  # two: one fills while the other drains
    filling: Variable  # its offset


def _traffic_step(target: Target) -> int:
    """Bytes between two advances of a queue: worth a call, yet within the miss buffers that they take."""
    if target.has_scarce_miss_buffers:
        return 8 * LINE
    return 16 * LINE if target.has_deep_miss_queue else 32 * LINE  # into L1; into L2


def _once_per_item(body: list[s.Statement]) -> list[s.Stage]:
    found = []
    for statement in body:
        if isinstance(statement, s.Stage):
            found.append(statement)
        elif isinstance(statement, s.Branch):
            found += _once_per_item(statement.if_true) + _once_per_item(statement.if_false)
    return found


class Pipeline:
    """With no statements it does nothing."""

    def __init__(
        self, emitter: Emitter, body: list[s.Statement], micros: dict[s.Stage, Micro], start: int
    ) -> None:
        self.emitter, self.b, self.micros = emitter, emitter.b, dict(micros)
        self.end = start  # of the scratch in use
        self.paced, self.ticks = _once_per_item(body), self.b.variable(self.b.i64(0))
        self.sources: dict[object, _Source] = {}
        self.sinks: dict[s.Stage, _Sink] = {}
        self.cell_drains: dict[s.Stage, CellDrain] = {}
        # Before the fetches, which lead its cells. Several stages do better to share a block's drain.
        if self.b.target.has_scarce_miss_buffers and len(self.paced) == 1:
            self._plan_cell_drain(self.paced[0])
        for stage in self.paced:
            for read in stage.reads:
                self._plan_fetch(stage, read.access)
        for stage in s.stages(body):
            self._plan_drain(stage)
        for source in self.sources.values():
            source.queue.start()
        for drain in self.drains:
            drain.start()

    def _reserve(self, nbytes: int) -> s.Buffer:
        buffer = s.Buffer(nbytes, offset=self.end)
        self.end += -(-nbytes // LINE) * LINE
        return buffer

    def _plan_fetch(self, stage: s.Stage, access: s.Access) -> None:
        micro = self.micros[stage]
        rows = row_plans.fetched_rows(access, stage.box, micro.order)
        fetched = sum(source.rows.line_bytes for source in self.sources.values())
        if rows is None or fetched + rows.line_bytes > MAX_FETCHED_BYTES:
            return
        if self._hardware_fetches(stage, rows):
            return
        # Several stages may fuse the same load.
        key = access.memory, rows.line_bytes, tuple(s.known(node) for node in s.postorder([access.offset]))
        if key in self.sources:
            return
        # A whole block ahead is too far where a pitch of a power of two maps its rows to few cache sets.
        lead = rows.count
        if len(self.paced) == 1 and set(micro.order[: len(rows.run_axes)]) == set(rows.run_axes):
            strip = 1
            for k, axis in enumerate(rows.row_axes):
                if micro.cell[axis] > 1:
                    strip = micro.cell[axis] * math.prod(rows.box[inner] for inner in rows.row_axes[:k])
            lead = min(lead, max(2 * strip, strip + LEAD_BYTES // rows.run_bytes))
        queue = Fetch(self.emitter.buffer(self._reserve(Fetch.nbytes(2 * rows.count))))
        self.sources[key] = _Source(rows, queue, lead)

    def _hardware_fetches(self, stage: s.Stage, rows: Rows) -> bool:
        """A few planes that become one run of records go on from tile to tile. They need no prefetch."""
        sink = self.cell_drains[stage].rows if stage in self.cell_drains else None
        interleaved = sink is not None and sink.count == 1 and rows.run_axes == sink.run_axes[-1:]
        return interleaved and rows.count in HARDWARE_STREAMS

    def _plan_drain(self, stage: s.Stage) -> None:
        if stage not in self.cell_drains and (rows := row_plans.drained_rows(stage)):
            sizes = Drain.nbytes(rows.count), 2 * row_plans.scratch_strides(rows)[1]
            if self.end + sum(sizes) <= MAX_DRAINED_SCRATCH:
                queue, blocks = map(self._reserve, sizes)
                drain = Drain(self.emitter.buffer(queue), rows.count)
                self.sinks[stage] = _Sink(rows, drain, blocks, self.b.variable(self.b.i64(0)))

    def _plan_cell_drain(self, stage: s.Stage) -> None:
        rows, micro = row_plans.drained_rows(stage), self.micros[stage]
        if rows and rows.run_axes and not reduces(stage) and (cell := cell_rows(rows, micro)):
            queue, scratch = map(
                self._reserve, (Drain.nbytes(rows.count), row_plans.scratch_strides(cell)[1])
            )
            drain = Drain(self.emitter.buffer(queue), rows.count)
            self.cell_drains[stage] = CellDrain(self.emitter, rows, cell, drain, scratch)
            # With no `streamed` source to watch, the cell keeps its size at run time.
            self.micros[stage] = micro._replace(cell=cell.box, streamed=None)

    @property
    def drains(self) -> list[Drain]:
        return [x.queue for x in self.sinks.values()] + [x.drain for x in self.cell_drains.values()]

    def queue_fetches(self, exists: Val) -> None:
        """For the item that the emitter's places name, if it exists."""
        for rows, queue, lead in self.sources.values():
            with queue.refill(lead), self.b.when(exists):
                row_plans.queue_fetch(self.emitter, queue, rows)

    def advance(self, stage: s.Stage) -> None:
        """After a micro-tile. Spreads the queues' work evenly over all those of an item."""
        queues: list[tuple[Fetch | Drain, int]] = [
            (x.queue, x.rows.line_bytes) for x in self.sources.values()
        ]
        queues += [(x.queue, x.rows.count * x.rows.run_bytes) for x in self.sinks.values()]
        if not queues:
            return
        turns = math.prod(
            -(-n // extent) for n, extent in zip(stage.box, self.micros[stage].extents, strict=True)
        )
        share = (stage.volume / sum(each.volume for each in self.paced) if stage in self.paced else 1) / turns
        period = max(1, round(_traffic_step(self.b.target) / (share * max(nbytes for _, nbytes in queues))))
        due = self.b.every([])
        if period > 1:
            count = self.ticks.get() + 1
            due = count >= period
            self.ticks.set(self.b.select(due, 0, count))
        with self.b.when(due):
            for queue, nbytes in queues:
                queue.advance(math.ceil(nbytes * share * period / LINE) * LINE)

    def run(self, stage: s.Stage) -> None:
        """Emits the stage's loops, writing to scratch if its rows are to be drained."""
        emitter, micro, each_turn = self.emitter, self.micros[stage], partial(self.advance, stage)
        if cells := self.cell_drains.get(stage):
            map_loops(emitter, cells.into_scratch(stage), micro, each_turn, cells.each_cell)
            return
        loops = fold_loops if reduces(stage) else map_loops
        if stage not in self.sinks:
            loops(emitter, stage, micro, each_turn)
            return
        rows, queue, blocks, filling = self.sinks[stage]
        strides, nbytes = row_plans.scratch_strides(rows)
        filling.set(nbytes - filling.get())
        offset = s.Local(INT64)
        self.emitter.define(offset, filling.get() + LINE)
        sink = stage.sink._replace(memory=blocks, offset=offset, strides=tuple(map(s.Stride, strides)))
        loops(emitter, replace(stage, sink=sink), micro, each_turn)
        with queue.refill():
            row_plans.queue_drain(self.emitter, queue, rows, self.emitter.base(sink))

    def finish(self) -> None:
        for drain in self.drains:
            drain.finish()

    def fence(self) -> None:
        """Streaming stores are not ordered with the ones that say "done"."""
        if self.drains:
            self.b.do("fence seq_cst")
