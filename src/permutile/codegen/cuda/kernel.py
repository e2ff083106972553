"""A CUDA kernel: one block an item, whose threads run the program's statements together."""

import math

from permutile.codegen.builder import Module
from permutile.codegen.cuda import reduce
from permutile.codegen.cuda.intrinsics import GLOBAL, WARP, Intrinsics
from permutile.codegen.cuda.skew import RowCopy
from permutile.codegen.cuda.staging import Staging, Step
from permutile.codegen.cuda.threads import BANK_BYTES, VECTOR_BYTES, ThreadPlan, array_accesses, plan_fold
from permutile.codegen.emitter import Emitter, WordMap, is_input
from permutile.codegen.folds import Fold, reduces
from permutile.codegen.microtile import MicroTile, room
from permutile.codegen.network import Shuffler
from permutile.codegen.pieces import ceil_power, floor_power
from permutile.codegen.values import I32, I64, U32, U64, Type, Val
from permutile.ir.nodes import Array
from permutile.lower import stages as s
from permutile.lower.launch import Schedule
from permutile.lower.retile import free_axes
from permutile.lower.variant import Variant

MAX_THREADS = 512
# What a multiprocessor of a data-centre GPU holds at once.
RESIDENT_THREADS, RESIDENT_SHARED_BYTES, RESIDENT_BLOCKS = 2048, 220 << 10, 16
# By compute capability. The assembler ignores a request for more, with a warning.
FEWER_RESIDENT_THREADS = {75: 1024, 86: 1536, 87: 1536, 89: 1536}
THREAD_BYTES = 32  # in flight per thread; a full multiprocessor of those just covers the latency of DRAM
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
    reducing = any(map(reduces, stages))
    threads = variant.threads or max((_threads_wanted(stage, reducing) for stage in stages), default=WARP)
    steps: dict[s.Stage, list[list[Step]]] = {}
    shared_bytes = buffer_bytes
    free = free_axes(variant.program) if parts == len(stages) == 1 else frozenset()
    for stage in stages:
        if reduces(stage):
            order, reduced = Fold.axes(stage)
            plan = plan_fold(stage, threads, order, reduced)
            steps[stage], end = (
                [[Step(stage, plan)]],
                buffer_bytes + reduce.partial_bytes(stage, plan, reduced),
            )
        else:
            staging = Staging(stage, buffer_bytes, threads, free, may_grow=not (variant.threads or reducing))
            steps[stage], end, threads = staging.groups, staging.end, staging.threads
        shared_bytes = max(shared_bytes, end)
    planned = [step for groups in steps.values() for group in groups for step in group]
    threads = variant.threads or -(-max((step.plan.used for step in planned), default=1) // WARP) * WARP

    gpu = intrinsics(module, WordMap(variant).count, threads)
    if any(step.skewed for step in planned) and all(map(_is_light, planned)):
        # Left alone, the assembler spends registers on addresses, and halves the loads in flight.
        resident = FEWER_RESIDENT_THREADS.get(variant.target.capability, RESIDENT_THREADS)
        gpu.keep_resident(min(resident // threads, RESIDENT_SHARED_BYTES // shared_bytes, RESIDENT_BLOCKS))
    _CudaEmitter(gpu, variant, steps, s.Buffer(0, offset=buffer_bytes), body).emit(parts)
    strategy = "reduce" if reducing else "shared tile" if len(planned) > len(stages) else "copy"
    widths = [VECTOR_BYTES if x.skewed else math.prod(x.plan.micro) * x.stage.sink.itemsize for x in planned]
    return Schedule(
        parts, threads, shared_bytes, floor_power(min(max(widths, default=0), VECTOR_BYTES)), strategy
    )


def _is_light(step: Step) -> bool:
    """Whether it is a plain copy of so few turns that it fits the fewest registers."""
    return isinstance(step.stage.value, s.Read) and math.prod(step.plan.turns) <= (2 if step.skewed else 4)


def _threads_wanted(stage: s.Stage, reducing: bool) -> int:
    widest = max(access.itemsize for access in stage.accesses)
    # A reduction spends more on barriers and shuffles, the more threads it has.
    points = max(1, min(MAX_THREAD_POINTS, THREAD_BYTES * (2 if reducing else 1) // widest))
    return min(MAX_THREADS, max(WARP, floor_power(stage.volume * 3 // 2 // points)))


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
