"""A reduction on the GPU: in each thread, then across a warp by shuffles, then across warps."""

import math

from permutile.codegen.cuda.intrinsics import WARP, Intrinsics
from permutile.codegen.cuda.threads import ThreadPlan
from permutile.codegen.emitter import Emitter
from permutile.codegen.folds import Fold
from permutile.codegen.microtile import MicroTile
from permutile.codegen.pieces import Points
from permutile.codegen.values import I32, U8, U32, Val
from permutile.lower import stages as s


def reduced_bits(plan: ThreadPlan, reduced: tuple[int, ...]) -> list[int]:
    """The bits of a thread's number that run along reduced axes."""
    owners = [axis for axis in plan.order for _ in range(plan.threads[axis].bit_length() - 1)]
    return [1 << bit for bit, axis in enumerate(owners) if axis in reduced]


def partial_bytes(stage: s.Stage, plan: ThreadPlan, reduced: tuple[int, ...]) -> int:
    """The shared memory through which warps combine their totals."""
    bits = reduced_bits(plan, reduced)
    if max(bits, default=0) < WARP:
        return 0
    lanes = math.prod(extent for axis, extent in enumerate(plan.micro) if axis not in reduced)
    return plan.used // _slot_threads(bits) * lanes * stage.value.dtype.itemsize


def _slot_threads(bits: list[int]) -> int:
    """How many neighbouring threads hold the same total after the shuffles."""
    return next(1 << k for k in range(WARP) if 1 << k not in bits or 1 << k == WARP)


def emit_fold(
    emitter: Emitter, gpu: Intrinsics, stage: s.Stage, plan: ThreadPlan, partials: s.Buffer
) -> None:
    b, fold, thread = emitter.b, Fold(emitter.b, stage), gpu.thread_index()
    lanes, bits, points = math.prod(plan.micro), reduced_bits(plan, fold.reduced), plan.points()
    along = plan.order[0]
    rows: dict[object, list[int]] = {}
    for number in range(len(points)):
        point = list(points[number])
        point[along] //= lanes
        rows.setdefault(tuple(point), []).append(number)
    held = [tuple(row) for row in rows.values()]

    with plan.loops(
        b, plan.origin(thread), [axis for axis in plan.order if axis not in fold.reduced]
    ) as kept:
        running = b.variable(fold.identity(lanes))
        with plan.loops(b, kept, [axis for axis in plan.order if axis in fold.reduced]) as origin:
            tile = MicroTile(emitter, points, origin, lanes, limited=True, fences=plan.fences(origin))
            values = [
                b.select(tile.inside(tile.fences, vector), b.splat(value, lanes), fold.identity(lanes))
                for vector, value in zip(held, tile.evaluate(stage.value, held), strict=True)
            ]
            running.set(fold.combine(running.get(), fold.together(values)))
        total = fold.across(running.get()) if along in fold.reduced else running.get()
        for bit in bits:
            if bit < WARP:
                total = fold.combine(total, _shuffled(gpu, total, bit))

        def write(value: Val) -> None:
            extents = tuple(value.lanes if axis == along else 1 for axis in range(len(plan.box)))
            tile = MicroTile(
                emitter, Points.box(extents), kept, value.lanes, limited=False, fences=plan.fences(kept)
            )
            tile.write(stage.sink, [tuple(range(value.lanes))], [value])

        def leads(mask: int) -> Val:
            return (thread & mask).eq(0) & (thread < plan.used)

        across = [bit for bit in bits if bit >= WARP]
        if not across:
            with b.when(leads(sum(bits))):
                write(total)
            return
        size, sharing = total.type.nbytes, _slot_threads(bits)
        slot = emitter.buffer(partials) + (thread // sharing * size).to(I32)
        with b.when(leads(sum(bits) % WARP)):
            gpu.store(total, slot, size)
        gpu.barrier()
        with b.when(leads(sum(bits))):
            others = [0]
            for bit in across:
                others += [other + bit for other in others]
            write(
                fold.together(
                    [gpu.load(total.type, slot + other // sharing * size, size) for other in others]
                )
            )
        if any(plan.stride(axis) < plan.box[axis] for axis in plan.order if axis not in fold.reduced):
            gpu.barrier()


def _shuffled(gpu: Intrinsics, value: Val, distance: int) -> Val:
    b, size = value.b, value.type.nbytes
    words = (value if size >= 4 else b.shuffle(value.view(U8), None, [k % size for k in range(4)])).view(U32)
    moved = b.join([gpu.shuffle_xor(b.lane(words, k), distance) for k in range(words.lanes)])
    return (moved if size >= 4 else b.resize(moved.view(U8), size)).view(value.type.times(1))
