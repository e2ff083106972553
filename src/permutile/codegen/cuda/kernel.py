"""A CUDA kernel: one block an item, whose threads run the program's statements together."""

import math

from permutile.codegen.builder import Module
from permutile.codegen.cuda import reduce
from permutile.codegen.cuda.intrinsics import GLOBAL, WARP, Intrinsics
from permutile.codegen.cuda.skew import RowCopy
from permutile.codegen.cuda.staging import Staging, Step
from permutile.codegen.cuda.threads import BANK_BYTES, VECTOR_BYTES, ThreadPlan, plan_fold
from permutile.codegen.emitter import Emitter, WordMap, is_input
from permutile.codegen.folds import Fold, reduces
from permutile.codegen.microtile import MicroTile, room
from permutile.codegen.network import Shuffler
from permutile.codegen.pieces import ceil_power, floor_power
from permutile.codegen.values import I32, I64, U32, U64, Type, Val
from permutile.ir.nodes import Array
from permutile.lower import stages as s
from permutile.lower.launch import Schedule
from permutile.lower.variant import Variant

MAX_THREADS = 256
THREAD_BYTES = 64  # in flight per thread; with a full multiprocessor that covers the latency of DRAM
MAX_THREAD_POINTS = 16  # narrow elements get more threads sooner, in case they cannot be vectorised


def cuda_kernel(
    module: Module,
    variant: Variant,
    body: list[s.Statement],
    parts: int,
    buffer_bytes: int,
    intrinsics: type[Intrinsics],
) -> Schedule:
    stages = s.stages(body)
    threads = variant.threads or max(map(_threads_wanted, stages), default=WARP)
    steps: dict[s.Stage, list[list[Step]]] = {}
    shared_bytes = buffer_bytes
    for stage in stages:
        if reduces(stage):
            order, reduced = Fold.axes(stage)
            plan = plan_fold(stage, threads, order, reduced)
            steps[stage], end = (
                [[Step(stage, plan)]],
                buffer_bytes + reduce.partial_bytes(stage, plan, reduced),
            )
        else:
            staging = Staging(stage, buffer_bytes, threads)
            steps[stage], end = staging.groups, staging.end
        shared_bytes = max(shared_bytes, end)
    planned = [step for groups in steps.values() for group in groups for step in group]
    used = max((plan.used if plan else threads for _, plan in planned), default=1)
    threads = variant.threads or -(-used // WARP) * WARP

    gpu = intrinsics(module, WordMap(variant).count, threads)
    _CudaEmitter(gpu, variant, steps, s.Buffer(0, offset=buffer_bytes), body).emit(parts)
    moved = len(planned) > len(stages)
    strategy = "reduce" if any(map(reduces, stages)) else "shared tile" if moved else "copy"
    widths = (
        math.prod(plan.micro) * stage.sink.itemsize if plan else VECTOR_BYTES for stage, plan in planned
    )
    return Schedule(
        parts, threads, shared_bytes, floor_power(min(max(widths, default=0), VECTOR_BYTES)), strategy
    )


def _threads_wanted(stage: s.Stage) -> int:
    widest = max(access.itemsize for access in stage.accesses)
    points = max(1, min(MAX_THREAD_POINTS, THREAD_BYTES // widest))
    return min(MAX_THREADS, max(WARP, ceil_power(stage.volume // points)))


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
        for group in groups:
            for step, plan in group:
                self.hoist(s.expressions(step))
                if plan is None:
                    RowCopy(self, self.gpu, step).emit()
                elif reduces(step):
                    reduce.emit_fold(self, self.gpu, step, plan, self.partials)
                else:
                    self._map(step, plan)
            if group is not groups[-1] or stage is not self.body[-1]:
                self.synchronize()

    def _map(self, stage: s.Stage, plan: ThreadPlan) -> None:
        b, thread = self.b, self.gpu.thread_index()
        lanes = floor_power(VECTOR_BYTES // min(access.itemsize for access in stage.accesses))
        lanes = min(lanes, ceil_power(math.prod(plan.micro)))

        def body(limited: bool) -> None:
            with plan.loops(b, plan.origin(thread), plan.order) as origin:
                MicroTile(
                    self, plan.points(), origin, lanes, limited=limited, fences=plan.fences(origin)
                ).run(stage)

        corner = [b.i32(0)] * len(stage.box)
        whole = [
            room(self, limit, corner)
            > sum(max(w, 0) * (n - 1) for w, n in zip(limit.weights, stage.box, strict=True))
            for access in stage.accesses
            for limit in access.limits
        ]
        with b.when(thread < plan.used if plan.used < self.gpu.threads else b.every([])):
            b.either(b.every(whole), lambda: body(False), lambda: body(True))


def _carrier(type_: Type) -> Type:
    """Narrow lanes travel as words, or LLVM would give each its own register."""
    if type_.bits >= 32 or type_.lanes == 1:
        return type_
    return U32.times(type_.nbytes // 4) if type_.nbytes >= 4 else Type("uint", 8 * type_.nbytes)


def _fitting(align: int, type_: Type) -> int:
    return math.gcd(align, type_.nbytes, VECTOR_BYTES)
