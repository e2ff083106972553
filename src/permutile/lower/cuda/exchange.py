"""Plans an exchange: a stage that finds its inputs' rows in shared memory, and leaves its output's there.

No array is touched, so there are no edges to heed and the threads may take the points in any order. The
pattern is chosen by counting the cycles of shared memory.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from permutile.lower import boxes, orders
from permutile.lower.cuda import banks, rows
from permutile.lower.cuda.halos import Halo
from permutile.lower.cuda.threads import MAX_UNROLLED_WORK, spread_evenly
from permutile.machines import Threads
from permutile.schedule.gpu_tiles import MAX_MICRO_POINTS
from permutile.stages import nodes as s
from permutile.stages.distribution import Distribution
from permutile.stages.pieces import floor_power
from permutile.targets import BANK_BYTES, VECTOR_BYTES, WARP
from permutile.view import Shape

UNROLLED_POINTS = 48  # Shared memory answers soon, so more would only lengthen the code.


class Exchange(NamedTuple):
    stage: s.Stage
    threads: Distribution
    rows: s.Access  # of the output, over the box that was asked for


def exchanging_threads(stage: s.Stage, tuning: Threads) -> int:
    nbytes = stage.volume * max(access.itemsize for access in stage.accesses)
    return max(WARP, min(tuning.most // 2, floor_power(nbytes * 3 // 2 // tuning.exchanged_bytes_each)))


def plan_exchange(stage: s.Stage, halo: Halo | None, count: int, tuning: Threads) -> Exchange:
    """For a stage whose sink is still the array, and at most `count` threads."""
    return min(
        _exchanges(stage, halo, count, tuning), key=lambda x: banks.exchange_cycles(x.stage, x.threads)
    )


def _exchanges(stage: s.Stage, halo: Halo | None, count: int, tuning: Threads) -> Iterator[Exchange]:
    size, source = stage.sink.itemsize, _source(stage).order
    run = s.contiguous_axes(stage.sink, stage.box)[0]
    for width in dict.fromkeys(max(size, x) for x in (VECTOR_BYTES, 8, BANK_BYTES, 2, 1)):
        # A sliver lies right after each row, where padding would overwrite it.
        box = stage.box if halo and halo.sliver else _padded(stage, run, width // size)
        sink = rows.output_rows(stage.sink, box, max(width, BANK_BYTES), halo, source)
        own = boxes.merged(replace(stage, box=box, sink=sink, final=False))
        for micro in dict.fromkeys(_micro_tiles(own, width)):
            needed = tuple(extent // lanes for extent, lanes in zip(own.box, micro, strict=True))
            for order, counts in dict.fromkeys(_arrangements(own, needed, count)):
                turns = _unrolled_turns(own, needed, counts, math.prod(micro), tuning)
                yield Exchange(own, Distribution.blocked(own.box, order, micro, counts, turns), sink)


def _micro_tiles(stage: s.Stage, width: int) -> Iterator[Shape]:
    """The least that is stored so many bytes at a time, and the least that are also loaded by words."""
    stored = _whole_pieces(stage.sink, stage.box, width)
    if stored is None:
        return
    source, found = _source(stage), [stored]
    for nbytes in (BANK_BYTES, VECTOR_BYTES) if source.modulus >= BANK_BYTES else ():
        if loaded := _whole_pieces(source, stage.box, nbytes):
            found.append(tuple(map(math.lcm, stored, loaded)))
    found = [orders.with_choices(stage, micro) for micro in found]
    yield from (micro for micro in found if math.prod(micro) <= MAX_MICRO_POINTS)


def _unrolled_turns(stage: s.Stage, needed: Shape, counts: Shape, points: int, tuning: Threads) -> Shape:
    """Turns along the source's rows come first, since they share their addresses."""
    most = min(tuning.held_bytes // stage.sink.itemsize, MAX_UNROLLED_WORK // len(s.varying(stage.value)))
    turns, left = [1] * len(needed), max(1, min(tuning.turns, min(most, UNROLLED_POINTS) // points))
    for axis in dict.fromkeys((*_source(stage).order, *stage.sink.order)):
        wanted = -(-needed[axis] // counts[axis])
        turns[axis] = max(n for n in range(1, left + 1) if wanted % n == 0)
        left //= turns[axis]
    return tuple(turns)


def _source(stage: s.Stage) -> s.Access:
    return next((x.access for x in stage.reads if orders.is_major(x.access, stage.box)), stage.sink)


def _padded(stage: s.Stage, run: Shape, lanes: int) -> Shape:
    """The box with output rows of whole stores, if the points that this adds read only shared memory."""
    last, inner = run[-1], math.prod(stage.box[axis] for axis in run[:-1])
    for node in s.varying(stage.value):
        if isinstance(node, s.Read) and last in node.axes and not rows.is_fetched(node):
            return stage.box
    step = lanes // math.gcd(lanes, inner)
    return tuple(extent + -extent % step * (axis == last) for axis, extent in enumerate(stage.box))


def _whole_pieces(access: s.Access, box: Shape, nbytes: int) -> Shape | None:
    """The least box that divides this one, and whose run in the access is a multiple of so many bytes."""
    micro, run = [1] * len(box), access.itemsize
    for axis in s.contiguous_axes(access, box)[0]:
        step = nbytes // math.gcd(nbytes, run)
        if box[axis] % step == 0:
            micro[axis] = step
            return tuple(micro)
        micro[axis], run = box[axis], run * box[axis]
    return None


def _arrangements(stage: s.Stage, needed: Shape, count: int) -> Iterator[tuple[Shape, Shape]]:
    """Orders of the axes and the threads along each: a warp follows the source, the sink, or some of both."""
    source, sink = (
        tuple(dict.fromkeys((*(axis for axis in order if needed[axis] > 1), *range(len(needed)))))
        for order in (_source(stage).order, stage.sink.order)
    )
    for order in (source, sink):
        yield order, spread_evenly(needed, order, count, WARP)
    both = tuple(dict.fromkeys((source[0], *sink)))
    yield both, spread_evenly(needed, both, count, WARP)
    for lanes in (WARP, WARP // 2, WARP // 4):
        if needed[both[0]] > lanes:
            rest = spread_evenly(needed, both[1:], count // lanes, WARP // lanes)
            yield both, tuple(lanes if axis == both[0] else n for axis, n in enumerate(rest))
