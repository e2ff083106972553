"""A CUDA kernel: one block an item, whose threads run the program's statements together."""

import math

from permutile.codegen.builder import Module
from permutile.codegen.cuda import reduce
from permutile.codegen.cuda.block import plan_block
from permutile.codegen.cuda.intrinsics import GLOBAL, LINE_BYTES, Intrinsics
from permutile.codegen.cuda.skew import RowCopy
from permutile.codegen.cuda.staging import Step
from permutile.codegen.cuda.threads import BANK_BYTES, VECTOR_BYTES, ThreadPlan, array_accesses
from permutile.codegen.emitter import Emitter, WordMap, is_input
from permutile.codegen.folds import reduces
from permutile.codegen.microtile import MicroTile, within_limits
from permutile.codegen.network import Shuffler
from permutile.codegen.pieces import ceil_power, floor_power
from permutile.codegen.values import I32, I64, U32, U64, Type, Val
from permutile.ir.nodes import Array
from permutile.lower import stages as s
from permutile.lower.launch import Schedule
from permutile.lower.variant import Variant


def cuda_kernel(
    module: Module,
    variant: Variant,
    body: list[s.Statement],
    parts: int,
    buffer_bytes: int,
    intrinsics: type[Intrinsics],
) -> Schedule:
    stages = s.stages(body)
    block = plan_block(variant, stages, parts, buffer_bytes)
    gpu = intrinsics(module, WordMap(variant).count, block.threads)
    if resident := block.resident(variant.target.capability):
        gpu.keep_resident(resident)
    if variant.sweeps:
        gpu.widen_fetches(2 * LINE_BYTES)
    elif any(step.skewed and isinstance(step.stage.sink.memory, s.Buffer) for step in block.steps):
        gpu.widen_fetches(LINE_BYTES)  # the rest of a row's first and last line is the neighbours'
    _CudaEmitter(gpu, variant, block.groups, s.Buffer(0, offset=buffer_bytes), body).emit(parts)
    staged = len(block.steps) > len(stages)
    strategy = "reduce" if any(map(reduces, stages)) else "shared tile" if staged else "copy"
    widest = max((step.vector_bytes for step in block.steps), default=1)
    return Schedule(parts, block.threads, block.shared_bytes, widest, strategy)


class _CudaEmitter(Emitter):
    pointer, coordinate, masks_lanes = GLOBAL, I32, False

    def __init__(
        self,
        gpu: Intrinsics,
        variant: Variant,
        steps: dict[s.Stage, list[list[Step]]],
        partials: s.Buffer,
        body: list[s.Statement],
    ) -> None:
        super().__init__(gpu.b, variant)
        self.gpu, self.steps, self.partials, self.body = gpu, steps, partials, body
        self.offset = I32 if variant.index_bits == 32 else I64

    def word(self, number: int) -> Val:
        return self.gpu.word(number)

    def buffer(self, buffer: s.Buffer) -> Val:
        return self.gpu.shared_memory() + buffer.offset

    def load(self, memory: Array | s.Buffer, type_: Type, address: Val, align: int, mask: Val) -> Val:
        carrier = _carrier(type_)
        result = self.b.variable(self.b.constant(carrier, 0))
        with self.b.when(mask):
            result.set(self.gpu.load(carrier, address, _fitting(align, type_), invariant=is_input(memory)))
        return result.get().view(type_.times(1))

    def store(self, value: Val, address: Val, align: int, mask: Val) -> None:
        words = value.view(_carrier(value.type).times(1))
        with self.b.when(mask):
            self.gpu.store(words, address, _fitting(align, value.type))

    def shuffler(self, itemsize: int) -> Shuffler:
        return Shuffler(BANK_BYTES // itemsize if itemsize <= 2 else 1)

    def is_leader(self) -> Val:
        return self.gpu.thread_index().eq(0)

    def synchronize(self) -> None:
        self.gpu.barrier()

    def emit(self, parts: int) -> None:
        b, variant = self.b, self.variant
        rest = self.gpu.block_index()
        self.item, self.places[None], rest = rest.to(I64), (rest % parts).to(I64), rest // parts
        for axis in variant.block_order:
            if ("divisor", 0, axis) in variant.words:
                count, divisor = (self.layout_word(kind, 0, axis) for kind in ("grid", "divisor"))
                high = ((rest << 1).to(U64) * divisor.to(U32).to(U64) >> 32).to(U32)
                quotient = high >> (divisor >> 32).to(U32)
                self.places[axis], rest = (rest - quotient * count.to(U32)).to(I64), quotient
            else:
                self.places[axis] = rest.to(I64)
        with b.scope():
            self.run(self.body)
        b.jump(self.failed)
        b.label(self.failed)
        self.gpu.finish()

    def stage(self, stage: s.Stage) -> None:
        groups = self.steps[stage]
        for later in [step for group in groups for step in group][1:]:
            if not later.skewed:
                self._prefetch(later.stage, later.plan)
        for group in groups:
            for step, plan, skewed, halo in group:
                self.hoist(s.expressions(step))
                if skewed:
                    RowCopy(self, self.gpu, step, halo).emit(plan)
                elif reduces(step):
                    reduce.emit_fold(self, self.gpu, step, plan, self.partials)
                else:
                    self._map(step, plan)
            if group is not groups[-1] or stage is not self.body[-1]:
                self.synchronize()

    def _prefetch(self, stage: s.Stage, plan: ThreadPlan) -> None:
        """So that a later step's loads do not wait for DRAM all over again."""
        b, thread = self.b, self.gpu.thread_index()
        for access in array_accesses(stage):
            if access is not stage.sink:
                self.hoist(access.scalars)
                with b.when(thread < plan.used), plan.loops(b, plan.origin(thread), plan.order) as origin:
                    tile = MicroTile(
                        self, plan.points(), origin, VECTOR_BYTES, limited=True, fences=plan.fences(origin)
                    )
                    for address, inside in tile.addresses(access):
                        with b.when(inside):
                            self.gpu.prefetch(address)

    def _map(self, stage: s.Stage, plan: ThreadPlan) -> None:
        b, thread = self.b, self.gpu.thread_index()
        lanes = floor_power(VECTOR_BYTES // min(access.itemsize for access in stage.accesses))
        lanes = min(lanes, ceil_power(math.prod(plan.micro)))

        def body(limited: bool) -> None:
            with plan.loops(b, plan.origin(thread), plan.order) as origin:
                MicroTile(
                    self, plan.points(), origin, lanes, limited=limited, fences=plan.fences(origin)
                ).run(stage)

        whole = within_limits(self, stage, [b.i32(0)] * len(stage.box), stage.box)
        with b.when(thread < plan.used if plan.used < self.gpu.threads else b.every([])):
            b.either(whole, lambda: body(False), lambda: body(True))


def _carrier(type_: Type) -> Type:
    """Narrow lanes travel as words, or LLVM would give each its own register."""
    if type_.bits >= 32 or type_.lanes == 1:
        return type_
    return U32.times(type_.nbytes // 4) if type_.nbytes >= 4 else Type("uint", 8 * type_.nbytes)


def _fitting(align: int, type_: Type) -> int:
    return math.gcd(align, type_.nbytes, VECTOR_BYTES)
