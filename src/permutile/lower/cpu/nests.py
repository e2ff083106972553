"""Plans a stage's loops around its micro-tile, the box that is loaded, shuffled and stored in one go."""

import math
from typing import NamedTuple

from permutile.ir.functions import COSTLY_FUNCTIONS
from permutile.ir.nodes import Array
from permutile.lower import orders
from permutile.machines import Loops
from permutile.schedule.borders import LEAST_BYTES
from permutile.schedule.layouts import SMALL_STRIDE
from permutile.stages import nodes as s
from permutile.stages.indices import is_run
from permutile.stages.pieces import DIRECT_SOURCES, Shuffler, ceil_power, floor_power
from permutile.targets import LINE, Target
from permutile.view import Shape

MAX_SHUFFLES = 128  # Compile time follows their number.
MAX_PIECES = 64  # loads or stores of one operand; a quarter as many if they are single elements
MAX_WORK = 512  # operations on vectors, which bounds the code of a long expression
MAX_UNROLLED_NODES = 24  # A longer expression hides the loop's own cost without unrolling.
LEAD_COST = 4  # of an access to the leading operand, whose lines may come from L2 each time they are touched
MAX_REPEATED = 1.05  # A larger turn may make the edges cost this much more.
COSTLY_WORK = 20  # instructions in a polynomial and the reduction of its argument, or the time of a division
LEAST_ALIGNED_TURNS = 8  # With fewer along an axis, one more costs what aligning them would gain.
TURN_COST = 8  # instructions that a micro-tile spends on loops and addresses


class Nest(NamedTuple):
    extents: Shape  # of the micro-tile
    lanes: int
    turn: Shape  # The micro-tiles of this box are unrolled, as one turn of the innermost loop.
    strip: Shape  # The turns of this box come one after another, which finishes the lines that they start.
    order: Shape  # of the loops, innermost first
    # Along each of these axes, the turns are shifted to where the lines of this access start.
    aligned: tuple[tuple[int, s.Access], ...] = ()

    def __str__(self) -> str:
        micro = f"micro-tile {self.extents} of {self.lanes} lanes"
        return f"{micro}, turn {self.turn}, strip {self.strip}, loop order {self.order}"


def shuffler(target: Target, itemsize: int) -> Shuffler:
    if itemsize & (itemsize - 1):
        return Shuffler(1)
    if "avx512" in target.abilities and (itemsize > 1 or "avx512vbmi" in target.abilities):
        return Shuffler(max(1, 64 // itemsize))
    return Shuffler(max(1, 16 // itemsize), target.vector_bytes // 16)


def vector_lanes(target: Target, itemsize: int) -> int:
    return 1 if itemsize & (itemsize - 1) else max(1, target.vector_bytes // itemsize)


def _work(stage: s.Stage) -> int:
    """Instructions for one vector of the stage's value, roughly."""
    nodes = s.varying(stage.value)
    return sum(
        COSTLY_WORK if isinstance(x, s.Compute) and x.function in COSTLY_FUNCTIONS else 1 for x in nodes
    )


def _unroll(stage: s.Stage, loops: Loops) -> int:
    return loops.unroll if len(s.varying(stage.value)) <= MAX_UNROLLED_NODES else 1


def plan_nest(stage: s.Stage, target: Target, loops: Loops, *, follows_source: bool) -> Nest:
    return (
        _fold_nest(stage, target, loops)
        if stage.reduces
        else _map_nest(stage, target, loops, follows_source=follows_source)
    )


def _fold_nest(stage: s.Stage, target: Target, loops: Loops) -> Nest:
    """A few vectors along one axis: the fastest that is long enough to fill them."""
    box, order = stage.box, orders.fold_axes(stage)[0]
    lanes = vector_lanes(target, stage.value.dtype.itemsize)
    along = next((axis for axis in order if 2 * box[axis] >= lanes), box.index(max(box)))
    extent = min(
        lanes * _unroll(stage, loops),
        ceil_power(box[along]) if box[along] < lanes else floor_power(box[along]),
    )
    extents = tuple(extent if axis == along else 1 for axis in range(len(box)))
    return Nest(extents, min(lanes, extent), extents, extents, order)


def _map_nest(stage: s.Stage, target: Target, loops: Loops, *, follows_source: bool) -> Nest:
    """One operand leads: the loops follow its rows, and take its lines whole.

    In a pipeline that is a source, whose rows are fetched in order while the sink's wait in scratch.
    Otherwise it is the sink, since a store that misses L1 holds up every later one.
    """
    box, nodes = stage.box, s.varying(stage.value)
    work = _work(stage)
    moved = [node for node in nodes if isinstance(node, s.Reorder)]
    accesses = [access for access in stage.accesses if access is stage.sink or orders.is_major(access, box)]
    sizes = [node.dtype.itemsize for node in moved] or [max(x.itemsize for x in accesses)]
    lanes = min(vector_lanes(target, size) for size in (min(sizes), *(n for n in sizes if n & (n - 1))))
    guides = list({node.guide.order: node.guide for node in moved}.values())
    runs = [lanes >> k for k in range(lanes.bit_length())]
    picks = any(  # that load lane by lane
        not is_run(node.operands, node.strides, node.dtype.itemsize, axis)
        for node in nodes
        if isinstance(node, s.Pick)
        for axis in stage.sink.order[:1]
    )
    longest = lanes if picks else lanes * _unroll(stage, loops)
    widest = max(access.itemsize for access in stage.accesses)
    most = min(loops.vectors * vector_lanes(target, widest), MAX_WORK * lanes // max(1, len(nodes)))
    choices = orders.with_choices(stage, (1,) * len(box))
    candidates = dict.fromkeys(
        extents
        for target_run in (longest, *runs)
        for source_run in (runs if guides else runs[:1])
        for least in _candidates(box, [stage.sink, *guides], [target_run, *[source_run] * len(guides)])
        if math.prod(extents := tuple(map(max, least, choices))) <= most
    )
    sides = [*guides, *accesses[1:], stage.sink]
    lead, other = (sides[0], stage.sink) if follows_source else (stage.sink, sides[0])

    def repeated(extents: Shape) -> float:
        """Shifting back at the edges does some points twice."""
        return math.prod(-(-n // extent) * extent / n for n, extent in zip(box, extents, strict=True))

    def instructions(extents: Shape) -> float:
        pieces = sum(_piece_count(x, extents, lanes, loading=x is not stage.sink) for x in accesses)
        shuffles = sum(_shuffle_count(node, stage.sink, extents, target) for node in moved)
        return pieces + shuffles + (work - 2 * len(moved)) * math.ceil(math.prod(extents) / lanes)

    def cost(extents: Shape) -> float:
        """Instructions a point, roughly."""
        volume = math.prod(extents)
        stores, *loads = (_piece_count(x, extents, lanes, loading=x is not stage.sink) for x in accesses)
        shuffles = sum(_shuffle_count(node, stage.sink, extents, target) for node in moved)
        memory = stores * LEAD_COST + sum(loads) if lead is stage.sink else stores + sum(loads) * LEAD_COST
        if shuffles and any(extent & (extent - 1) for extent in extents):
            # An irregular network keeps its masks in registers too, so it soon spills its vectors.
            memory += 2 * max(0, volume / vector_lanes(target, widest) - loops.vectors // 3)
        total = TURN_COST + memory + shuffles + len(nodes) * math.ceil(volume / lanes)
        most_pieces = MAX_PIECES if stores < volume else MAX_PIECES // 4
        too_long = max([stores, *loads]) > most_pieces or shuffles > MAX_SHUFFLES
        return total * repeated(extents) / (1 if too_long else volume)

    best = min(candidates, key=cost, default=(1,) * len(box))
    order = tuple(dict.fromkeys((*run_axes(lead, box)[0], *other.order, *stage.sink.order, *range(len(box)))))
    strip, turn = _strip(other, box, best), best
    # A turn grows first towards whole lines of the other operand, and then along the leading one's rows.
    for axis in (*(axis for axis in other.order if strip[axis] > best[axis]), *order[:1]):
        most = strip[axis] if strip[axis] > best[axis] else min(box[axis], LEAST_BYTES // widest)
        while (
            2 * turn[axis] <= most
            and instructions(best) * math.prod(turn) / math.prod(best) * 2 <= loops.turn_instructions
        ):
            larger = (*turn[:axis], 2 * turn[axis], *turn[axis + 1 :])
            if repeated(larger) > MAX_REPEATED * repeated(best):
                break
            turn = larger
    return Nest(best, lanes, turn, _strip(other, box, turn), order)


def with_aligned_turns(nest: Nest, stage: s.Stage, target: Target) -> Nest:
    """For a stage that goes straight to arrays. A store that spans two lines may take thrice as long."""
    found: dict[int, s.Access] = {}
    for access in () if stage.reduces or not stage.may_repeat_points else (stage.sink, *stage.accesses):
        if isinstance(access.memory, Array) and access.order and orders.is_major(access, stage.box):
            axis = access.order[0]
            is_dense = access.strides[axis] == s.Stride(access.itemsize) and access.itemsize.bit_count() == 1
            is_long = stage.box[axis] >= LEAST_ALIGNED_TURNS * nest.turn[axis]
            if is_dense and is_long and nest.turn[axis] * access.itemsize % target.vector_bytes == 0:
                found.setdefault(axis, access)
    return nest._replace(aligned=tuple(found.items()))


def _strip(access: s.Access, box: Shape, extents: Shape) -> Shape:
    """Enough micro-tiles to finish each line of this access while it is in L1."""
    strip, run = list(extents), access.itemsize
    for axis in access.order:
        strip[axis] = min(box[axis], extents[axis] * -(-LINE // (run * extents[axis])))
        run *= strip[axis]
        if run >= LINE:
            break
    return tuple(strip)


def run_axes(access: s.Access, box: Shape) -> tuple[Shape, int]:
    """The fastest axes, for as long as they skip no whole line, and the bytes that they span."""
    axes, span = [], access.itemsize
    for axis in access.order:
        scale, word = access.strides[axis]
        if word or abs(scale) > span + LINE:
            break
        axes.append(axis)
        span += abs(scale) * (box[axis] - 1)
    return tuple(axes), span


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


def _piece_count(access: s.Access, extents: Shape, lanes: int, *, loading: bool) -> float:
    """The loads or stores of one micro-tile."""
    points, span = _run_of(access, extents, loading=loading)
    runs = math.prod(extents[axis] for axis in access.order) / points
    return runs * -(-span // floor_power(min(span, lanes)))


def _run_of(access: s.Access, extents: Shape, *, loading: bool) -> tuple[int, int]:
    """The points of one run, and the elements that it spans. A load may span small gaps and run backwards."""
    points, span = 1, 1
    for axis in access.order:
        scale, word = access.strides[axis]
        step = abs(scale) // access.itemsize
        if word or scale % access.itemsize or not span <= step < span + (SMALL_STRIDE if loading else 1):
            break
        points, span = points * extents[axis], span + step * (extents[axis] - 1)
    return points, span


def _shuffle_count(node: s.Reorder, sink: s.Access, extents: Shape, target: Target) -> float:
    """An estimate of the network: a level for each halving, twice as dear where the extents are irregular."""
    width, segments = shuffler(target, node.dtype.itemsize)
    shared = 1
    for axis, theirs in zip(node.guide.order, sink.order, strict=False):
        if axis != theirs:
            break
        shared *= extents[axis]
    points, span = _run_of(node.guide, extents, loading=True)
    vectors = math.ceil(math.prod(extents) * span / points / width)  # Gaps are loaded too, and sifted out.
    levels = math.log2(ceil_power(min(vectors, math.ceil(width / shared))))
    regular = vectors <= DIRECT_SOURCES or all(extent & (extent - 1) == 0 for extent in extents)
    return math.ceil(vectors / segments) * levels * (1 if regular else 2)
