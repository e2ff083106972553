"""Chooses the micro-tile: the box that is loaded, shuffled and stored as straight-line code."""

import math
from typing import NamedTuple

from permutile.codegen.network import Shuffler
from permutile.codegen.pieces import ceil_power, floor_power
from permutile.lower import orders
from permutile.lower import stages as s
from permutile.targets import Target
from permutile.view import Shape

MAX_VECTORS = 24  # a network must fit the registers, or nearly
MAX_SHUFFLES = 128  # compile time follows their number
UNROLL = 4  # vectors a turn when nothing is shuffled; enough to hide the loop and a reduction's latency
MAX_UNROLLED_NODES = 24  # a longer expression hides them by itself
TURN_COST = 8  # instructions that a micro-tile spends on loops and addresses


class Micro(NamedTuple):
    extents: Shape
    lanes: int


def shuffler(target: Target, itemsize: int) -> Shuffler:
    if itemsize & (itemsize - 1):
        return Shuffler(1)
    if "avx512" in target.abilities and (itemsize > 1 or "avx512vbmi" in target.abilities):
        return Shuffler(max(1, 64 // itemsize))
    return Shuffler(max(1, 16 // itemsize), target.vector_bytes // 16)


def vector_lanes(target: Target, itemsize: int) -> int:
    return 1 if itemsize & (itemsize - 1) else max(1, target.vector_bytes // itemsize)


def unroll(stage: s.Stage) -> int:
    return UNROLL if len(s.varying(stage.value)) <= MAX_UNROLLED_NODES else 1


def choose_micro(stage: s.Stage, target: Target) -> Micro:
    box, nodes = stage.box, s.varying(stage.value)
    moved = [node for node in nodes if isinstance(node, s.Reorder)]
    sizes = [node.dtype.itemsize for node in moved] or [max(x.itemsize for x in stage.accesses)]
    lanes = min(vector_lanes(target, size) for size in (min(sizes), *(n for n in sizes if n & (n - 1))))
    ones = (1,) * len(box)
    if not moved or lanes == 1:
        dense = all(
            _run(access, box) >= min(lanes, _run(stage.sink, box))
            for access in stage.accesses
            if orders.is_major(access, box)
        )
        turns = unroll(stage) if dense and not any(isinstance(node, s.Pick) for node in nodes) else 1
        return Micro(
            min(_candidates(box, [stage.sink], [lanes * turns]), key=lambda m: _cost(stage, m, lanes, [])),
            lanes,
        )
    guides = list({node.guide.order: node.guide for node in moved}.values())
    sides = [stage.sink, *guides]
    runs = [lanes >> k for k in range(lanes.bit_length())]
    candidates = {ones: None}
    for target_run in runs:
        for source_run in runs:
            candidates.update(
                dict.fromkeys(_candidates(box, sides, [target_run, *[source_run] * len(guides)]))
            )
    fitting = [extents for extents in candidates if math.prod(extents) <= MAX_VECTORS * lanes]
    groups = [(node.guide, shuffler(target, node.dtype.itemsize)) for node in moved]
    best = min(fitting, key=lambda extents: _cost(stage, extents, lanes, groups))
    return Micro(best, lanes)


def _candidates(box: Shape, sides: list[s.Access], runs: list[int]) -> list[Shape]:
    """Boxes with about these runs: the last axis of each rounded down, and rounded to fill whole vectors."""
    found = []
    for whole_vectors in (True, False):
        extents = [1] * len(box)
        for side, wanted in zip(sides, runs, strict=True):
            run = 1
            for axis in side.order:
                need = wanted // math.gcd(wanted, run) if whole_vectors and run < wanted else wanted // run
                extents[axis] = max(extents[axis], min(box[axis], need))
                run *= extents[axis]
                if extents[axis] < box[axis] or run >= wanted:
                    break
        found.append(tuple(extents))
    return found


def _run(access: s.Access, extents: Shape, fold_gaps: bool = False) -> int:
    """The elements of one contiguous run of the box, in either direction."""
    run = 1
    for axis in access.order:
        stride = access.strides[axis]
        if stride.word or abs(stride.scale) != run * access.itemsize:
            break
        run *= extents[axis]
    return run


def _piece_count(run: int, lanes: int) -> int:
    width = floor_power(min(run, lanes))
    return -(-run // width)


def _cost(stage: s.Stage, extents: Shape, lanes: int, groups: list[tuple[s.Access, Shuffler]]) -> float:
    """Instructions a point, roughly, counting the points that shifting back at the edges does twice."""
    volume = math.prod(extents)
    instructions: float = TURN_COST
    for access in (stage.sink, *(guide for guide, _ in groups)):
        run = _run(access, extents)
        instructions += 2 * volume / run * _piece_count(run, lanes)
    shuffles = 0.0
    for guide, (width, segments) in groups:
        shared = 1
        for axis, theirs in zip(guide.order, stage.sink.order, strict=False):
            if axis != theirs:
                break
            shared *= extents[axis]
        vectors = math.ceil(volume / width)
        levels = math.log2(ceil_power(min(vectors, math.ceil(width / shared))))
        regular = all(extent & (extent - 1) == 0 for extent in extents)
        shuffles += math.ceil(vectors / segments) * levels * (1 if regular or vectors <= 3 else 2)
    repeated = math.prod(-(-n // extent) * extent / n for n, extent in zip(stage.box, extents, strict=True))
    return (instructions + shuffles) * repeated / volume * (1 if shuffles <= MAX_SHUFFLES else shuffles)
