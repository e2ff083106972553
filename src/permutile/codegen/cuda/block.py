"""Plans a block: its threads, its shared memory, and the steps of each stage."""

from typing import NamedTuple

from permutile.codegen.cuda import reduce
from permutile.codegen.cuda.intrinsics import WARP
from permutile.codegen.cuda.staging import Staging, Step
from permutile.codegen.cuda.threads import BANK_BYTES, plan_fold
from permutile.codegen.folds import Fold, reduces
from permutile.codegen.pieces import floor_power
from permutile.lower import stages as s
from permutile.lower.retile import free_axes
from permutile.lower.variant import Variant

MAX_THREADS = 512  # with more, too few blocks share a multiprocessor to hide each other's barriers
THREAD_BYTES = 32  # in flight per thread; a full multiprocessor of those just covers the latency of DRAM
MAX_THREAD_POINTS = 16  # narrow elements get more threads sooner, in case they cannot be vectorised
UNEVEN_SHARE = 0.75  # as when two rows of threads share three planes
BLOCK_SHARED_BYTES = 99 << 10  # what every GPU since sm_80 gives a block

# What a multiprocessor of a data-centre GPU holds at once.
RESIDENT_THREADS, RESIDENT_SHARED_BYTES, RESIDENT_BLOCKS = 2048, 220 << 10, 16
# By compute capability. The assembler ignores a request for more, with a warning.
FEWER_RESIDENT_THREADS = {75: 1024, 86: 1536, 87: 1536, 89: 1536}


class Block(NamedTuple):
    threads: int
    shared_bytes: int
    groups: dict[s.Stage, list[list[Step]]]  # a barrier is due between two groups of steps

    @property
    def steps(self) -> list[Step]:
        return [step for groups in self.groups.values() for group in groups for step in group]

    @property
    def suits_fewer_threads(self) -> bool:
        """If its registers would leave room for few blocks, or many threads idle while others compute."""
        steps = self.steps
        narrow_rows = any(step.skewed and step.stage.sink.itemsize < BANK_BYTES for step in steps)
        uneven = any(not step.is_copy and step.plan.busy_share <= UNEVEN_SHARE for step in steps)
        return uneven or (narrow_rows and not all(step.is_light for step in steps))

    def resident(self, capability: int) -> int | None:
        """How many blocks to leave registers for, where the assembler would spend them on addresses."""
        if not any(step.skewed for step in self.steps) or not all(step.is_light for step in self.steps):
            return None
        threads = FEWER_RESIDENT_THREADS.get(capability, RESIDENT_THREADS)
        return min(threads // self.threads, RESIDENT_SHARED_BYTES // self.shared_bytes, RESIDENT_BLOCKS)


def plan_block(variant: Variant, stages: list[s.Stage], parts: int, buffer_bytes: int) -> Block:
    threads = variant.threads or max(map(_threads_wanted, stages), default=WARP)
    block = _plan_with(threads, variant, stages, parts, buffer_bytes)
    if variant.threads or any(map(reduces, stages)) or threads == WARP or not block.suits_fewer_threads:
        return block
    return _plan_with(threads // 2, variant, stages, parts, buffer_bytes)


def _plan_with(threads: int, variant: Variant, stages: list[s.Stage], parts: int, buffer_bytes: int) -> Block:
    free = free_axes(variant.program) if parts == len(stages) == 1 else frozenset()
    groups, ends = {}, [buffer_bytes]
    for stage in stages:
        if reduces(stage):
            step, partial_bytes = _plan_reduction(stage, threads, BLOCK_SHARED_BYTES - buffer_bytes)
            groups[stage] = [[step]]
            ends.append(buffer_bytes + partial_bytes)
        else:
            staging = Staging(stage, buffer_bytes, threads, free, may_grow=not variant.threads)
            groups[stage], threads = staging.groups, staging.threads
            ends.append(staging.end)
    block = Block(threads, max(ends), groups)
    used = max((step.plan.used for step in block.steps), default=1)
    return block._replace(threads=variant.threads or -(-used // WARP) * WARP)


def _plan_reduction(stage: s.Stage, threads: int, room: int) -> tuple[Step, int]:
    """With as many threads as have room for their partial totals. One warp needs none."""
    order, reduced = Fold.axes(stage)
    plan = plan_fold(stage, threads, order, reduced)
    nbytes = reduce.partial_bytes(stage, plan, reduced)
    return (Step(stage, plan), nbytes) if nbytes <= room else _plan_reduction(stage, threads // 2, room)


def _threads_wanted(stage: s.Stage) -> int:
    widest = max(access.itemsize for access in stage.accesses)
    points = max(1, min(MAX_THREAD_POINTS, THREAD_BYTES // widest))
    return min(MAX_THREADS, max(WARP, floor_power(stage.volume * 3 // 2 // points)))
