"""A CPU kernel: a loop over items, each of which runs the program's statements."""

from permutile.codegen.builder import Module
from permutile.codegen.cpu import masking, shapes
from permutile.codegen.cpu.streaming import Pipeline
from permutile.codegen.emitter import Emitter
from permutile.codegen.folds import reduces
from permutile.codegen.network import Shuffler
from permutile.codegen.values import I32, I64, PTR, U64, Type, Val
from permutile.ir.nodes import Array
from permutile.lower import stages as s
from permutile.lower.boxes import Parts
from permutile.lower.launch import ENTRY, Schedule
from permutile.lower.variant import Variant


def cpu_kernel(
    module: Module, variant: Variant, body: list[s.Statement], parts: Parts, buffer_bytes: int
) -> Schedule:
    stages, target = s.stages(body), module.target
    micros = {stage: shapes.choose_micro(stage, target, variant.streaming) for stage in stages}
    emitter = _CpuEmitter(module, variant, body, micros, buffer_bytes)
    emitter.emit(body, parts)
    shuffled = any(isinstance(node, s.Reorder) for stage in stages for node in s.varying(stage.value))
    strategy = "reduce" if any(map(reduces, stages)) else "shuffle" if shuffled else "copy"
    strategy += ", streamed" if emitter.pipeline.drains else ""
    widest = max((micro.lanes * stage.sink.itemsize for stage, micro in micros.items()), default=0)
    return Schedule(parts.number, 1, emitter.pipeline.end, min(widest, target.vector_bytes), strategy)


class _CpuEmitter(Emitter):
    pointer, coordinate, offset, masks_lanes = PTR, I64, I64, True

    def __init__(
        self,
        module: Module,
        variant: Variant,
        body: list[s.Statement],
        micros: dict[s.Stage, shapes.Micro],
        start: int,
    ) -> None:
        super().__init__(module.function(ENTRY, [PTR, PTR, I64, I64], I32), variant)
        self.pipeline = Pipeline(self, body if variant.streaming else [], micros, start)

    def word(self, number: int) -> Val:
        return self.b.pure(I64, f"load i64, {self.b.arguments[0] + 8 * number}, align 8, !invariant.load !0")

    def buffer(self, buffer: s.Buffer) -> Val:
        return self.b.arguments[1] + buffer.offset

    def load(self, memory: Array | s.Buffer, type_: Type, address: Val, align: int, mask: Val) -> Val:
        return masking.load(self.b, type_, address, mask)

    def store(self, value: Val, address: Val, align: int, mask: Val) -> None:
        masking.store(self.b, value, address, mask)

    def shuffler(self, itemsize: int) -> Shuffler:
        return shapes.shuffler(self.b.target, itemsize)

    def is_leader(self) -> Val:
        return self.b.every([])

    def synchronize(self) -> None:
        """One thread runs the whole block."""

    def emit(self, body: list[s.Statement], parts: Parts) -> None:
        """An item's place is an odometer, which spares a division an axis."""
        b = self.b
        first, stop = b.arguments[2:]
        grid = [(axis, self.layout_word("grid", 0, axis)) for axis in self.variant.block_order]
        own = [(None, b.i64(parts.number))] if parts.number > 1 else []
        counts: dict[int | None, Val] = dict(
            [*own, *grid] if parts.continue_rows else [*grid[:1], *own, *grid[1:]]
        )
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
            self.item, self.places = item + 1, ahead
            self.pipeline.queue_fetches(self.item < stop)
            self.item, self.places = item, here
            self.run(body)
        with b.scope():
            self.pipeline.finish()
        self.pipeline.fence()
        b.ret(b.i32(0))
        b.label(self.failed)
        self.pipeline.fence()
        b.ret(b.i32(1))

    def stage(self, stage: s.Stage) -> None:
        self.pipeline.run(stage)
