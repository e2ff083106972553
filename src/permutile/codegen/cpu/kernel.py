"""A CPU kernel: a loop over items, each of which runs the program's statements."""

import math
from dataclasses import replace

from permutile.codegen.builder import Module
from permutile.codegen.cpu import blocking, loops, memory, shapes, traffic
from permutile.codegen.cpu.traffic import LINE
from permutile.codegen.emitter import Emitter
from permutile.codegen.folds import reduces
from permutile.codegen.network import Shuffler
from permutile.codegen.values import I32, I64, PTR, U64, Type, Val
from permutile.ir.nodes import Array
from permutile.lower import stages as s
from permutile.lower.launch import ENTRY, Schedule
from permutile.lower.variant import Variant

MAX_STREAM_SCRATCH = 1 << 20  # leaves room for buffers and queues within 2 MiB a thread
SOURCE_FIRST = True
TRAFFIC_STEP = 1024  # bytes queued between two advances: worth a call, yet within the core's miss buffers


def cpu_kernel(
    module: Module, variant: Variant, body: list[s.Statement], parts: int, buffer_bytes: int
) -> Schedule:
    emitter = _CpuEmitter(module, variant, body, parts, buffer_bytes)
    emitter.emit()
    stages = s.stages(body)
    shuffled = any(isinstance(node, s.Reorder) for stage in stages for node in s.varying(stage.value))
    strategy = "reduce" if any(map(reduces, stages)) else "shuffle" if shuffled else "copy"
    strategy += ", streamed" if emitter.drains else ""
    widths = (micro.lanes * stage.sink.itemsize for stage, micro in emitter.micros.items())
    return Schedule(
        parts, 1, emitter.scratch_bytes, min(max(widths, default=0), module.target.vector_bytes), strategy
    )


def _once_per_item(body: list[s.Statement]) -> list[s.Stage]:
    found = []
    for statement in body:
        if isinstance(statement, s.Stage):
            found.append(statement)
        elif isinstance(statement, s.Branch):
            found += _once_per_item(statement.if_true) + _once_per_item(statement.if_false)
    return found


class _CpuEmitter(Emitter):
    pointer, coordinate, offset, masks_lanes = PTR, I64, I64, True

    def __init__(
        self, module: Module, variant: Variant, body: list[s.Statement], parts: int, buffer_bytes: int
    ) -> None:
        super().__init__(module.function(ENTRY, [PTR, PTR, I64, I64], I32), variant)
        self.body, self.parts, self.scratch_bytes = body, parts, buffer_bytes
        self.micros = {
            stage: loops.fold_micro(self, stage)
            if reduces(stage)
            else shapes.choose_micro(stage, module.target)
            for stage in s.stages(body)
        }
        self.fetched: list[blocking.Rows] = []
        self.drains: dict[s.Stage, tuple[blocking.Rows, traffic.Drain, s.Buffer]] = {}
        if variant.streaming:
            self._plan_traffic()

    def word(self, number: int) -> Val:
        b = self.b
        return b.pure(I64, f"load i64, {b.arguments[0] + 8 * number}, align 8, !invariant.load !0")

    def buffer(self, buffer: s.Buffer) -> Val:
        return self.b.arguments[1] + buffer.offset

    def load(self, memory_: Array | s.Buffer, type_: Type, address: Val, align: int, mask: Val) -> Val:
        return memory.load(self.b, type_, address, mask)

    def store(self, value: Val, address: Val, align: int, mask: Val) -> None:
        memory.store(self.b, value, address, mask)

    def shuffler(self, itemsize: int) -> Shuffler:
        return shapes.shuffler(self.b.target, itemsize)

    def is_leader(self) -> Val:
        return self.b.every([])

    def synchronize(self) -> None:
        """One thread runs the whole block."""

    # Traffic

    def _reserve(self, nbytes: int) -> s.Buffer:
        buffer = s.Buffer(nbytes, offset=self.scratch_bytes)
        self.scratch_bytes += -(-nbytes // LINE) * LINE
        return buffer

    def _plan_traffic(self) -> None:
        distinct = {}
        for stage in _once_per_item(self.body):
            for read in stage.reads:
                if rows := blocking.fetched_rows(read.access, stage.box):
                    distinct[
                        rows.access.memory,
                        rows.access.limits and None,
                        rows.line_bytes,
                        _signature(rows.access),
                    ] = rows
        for rows in distinct.values():
            if sum(each.line_bytes for each in self.fetched) + rows.line_bytes <= blocking.MAX_FETCHED_BYTES:
                self.fetched.append(rows)
        queue = self._reserve(traffic.HEADER + traffic.FETCH_ROW * sum(rows.count for rows in self.fetched))
        self.fetch = traffic.Fetch(self.buffer(queue))
        for stage in self.micros:
            if rows := blocking.drained_rows(stage):
                sizes = traffic.HEADER + traffic.DRAIN_ROW * rows.count, 2 * blocking.scratch_strides(rows)[1]
                if self.scratch_bytes + sum(sizes) <= MAX_STREAM_SCRATCH:
                    queue, blocks = map(self._reserve, sizes)
                    self.drains[stage] = rows, traffic.Drain(self.buffer(queue), rows.count), blocks

    def _turns(self, stage: s.Stage) -> int:
        return math.prod(
            -(-n // extent) for n, extent in zip(stage.box, self.micros[stage].extents, strict=True)
        )

    def _advance_traffic(self, stage: s.Stage) -> None:
        """Spreads the queues' work evenly over an item's micro-tiles."""
        paced = _once_per_item(self.body)
        paced = paced if stage in paced else [stage]
        share = stage.volume / sum(each.volume for each in paced) / self._turns(stage)
        queues: list[tuple[traffic.Fetch | traffic.Drain, int]] = [
            (drain, rows.count * rows.run_bytes) for rows, drain, _ in self.drains.values()
        ]
        if self.fetched:
            queues.insert(0, (self.fetch, sum(rows.line_bytes for rows in self.fetched)))
        if not queues:
            return
        period = max(1, round(TRAFFIC_STEP / (share * max(nbytes for _, nbytes in queues))))
        due = self.b.every([])
        if period > 1:
            count = self.ticks.get() + 1
            due = count >= period
            self.ticks.set(self.b.select(due, 0, count))
        with self.b.when(due):
            for queue, nbytes in queues:
                queue.advance(math.ceil(nbytes * share * period / LINE) * LINE)

    # Items

    def emit(self) -> None:
        b = self.b
        first, stop = b.arguments[2:]
        self.ticks = b.variable(b.i64(0))
        self.halves = {stage: b.variable(b.i64(0)) for stage in self.drains}
        for _, drain, _ in self.drains.values():
            drain.start()
        counts: dict[int | None, Val] = {None: b.i64(self.parts)}
        for axis in self.variant.block_order:
            counts[axis] = self.layout_word("grid", 0, axis)
        digits, rest = {}, first.to(U64)
        for axis, count in counts.items():
            digits[axis], rest = b.variable((rest % count.to(U64)).to(I64)), rest // count.to(U64)
        with b.loop(first, stop) as item:
            here = {axis: digit.get() for axis, digit in digits.items()}
            ahead, carry = {}, b.every([])
            for axis, count in counts.items():
                stepped = here[axis] + carry.to(I64)
                carry = stepped.eq(count)
                ahead[axis] = b.select(carry, 0, stepped)
                digits[axis].set(ahead[axis])
            if self.fetched:
                self.item, self.places = item + 1, ahead
                with self.fetch.refill(), b.when(self.item < stop):
                    for rows in self.fetched:
                        blocking.queue_fetch(self, self.fetch, rows)
            self.item, self.places = item, here
            self.run(self.body)
        self._finish(0)
        b.label(self.failed)
        self._finish(1)

    def _finish(self, status: int) -> None:
        with self.b.scope():
            if not status:
                for _, drain, _ in self.drains.values():
                    drain.finish()
            if self.drains:
                self.b.do("fence seq_cst")  # streaming stores are not ordered with the ones that say "done"
            self.b.ret(self.b.i32(status))

    def stage(self, stage: s.Stage) -> None:
        micro = self.micros[stage]
        if reduces(stage):
            loops.fold_loops(self, stage, micro, lambda: self._advance_traffic(stage))
            return
        guides = [node.guide.order for node in s.varying(stage.value) if isinstance(node, s.Reorder)]
        order = tuple(
            dict.fromkeys(
                (*(guides[0] if guides and SOURCE_FIRST else ()), *stage.sink.order, *range(len(stage.box)))
            )
        )
        if stage not in self.drains:
            loops.map_loops(self, stage, micro, order, lambda: self._advance_traffic(stage))
            return
        rows, drain, blocks = self.drains[stage]
        strides, nbytes = blocking.scratch_strides(rows)
        half, start = self.halves[stage], s.Local(stage.sink.offset.dtype)
        half.set(nbytes - half.get())
        self.b.memo[self._key(start)] = half.get() + LINE
        sink = stage.sink._replace(memory=blocks, offset=start, strides=tuple(map(s.Stride, strides)))
        loops.map_loops(self, replace(stage, sink=sink), micro, order, lambda: self._advance_traffic(stage))
        drain.advance()
        with drain.refill():
            blocking.queue_drain(self, drain, rows, self.base(sink))


def _signature(access: s.Access) -> object:
    """Equal for two fusions of one load."""
    return tuple(
        (type(node), getattr(node, "data", getattr(node, "number", None)))
        for node in s.postorder([access.offset])
    )
