"""A micro-tile: the points of a stage's box that one thread holds in registers at once.

Its points are numbered. `LanePoints`, a tuple of those numbers, says what a vector's lanes hold.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from permutile.codegen import network
from permutile.codegen.builder import StackSlot
from permutile.codegen.emitter import Emitter, operate
from permutile.codegen.network import Vector
from permutile.codegen.values import I32, I64, Type, Val, storage
from permutile.ir.functions import COSTLY_FUNCTIONS
from permutile.schedule.fragments import CHUNK_BYTES, SWIZZLE_PERIOD
from permutile.stages import nodes as s
from permutile.stages.pieces import Keys, Piece, Points, group_pieces, odd_groups, pieces
from permutile.view import Shape

LanePoints: TypeAlias = tuple[int, ...]

# Bounds are clamped to this, which no tile reaches, so that masks are compared in 32 bits.
_FAR = 1 << 30


class Fence(NamedTuple):
    """Points with `sum(weights * point) < room` are inside, counting from the micro-tile's origin."""

    weights: Shape
    room: Val
    multiple: int = 1  # divides the room
    safe: float = -math.inf  # the room is at least this


class PieceCopy(NamedTuple):
    source: Val
    sink: Val
    nbytes: int
    is_in_box: Val
    is_in_limits: Val  # of the source


class MicroTile:
    def __init__(
        self,
        emitter: Emitter,
        points: Points,
        origin: Sequence[Val],
        lanes: int,
        *,
        limited: bool,
        fences: Sequence[Fence] = (),
    ) -> None:
        """`limited` heeds each access's own limits; `fences` hold for every access."""
        self.emitter, self.b, self.points, self.origin, self.lanes = emitter, emitter.b, points, origin, lanes
        self.limited, self.fences = limited, tuple(fences)

    # Masks

    def _fences(self, access: s.Access) -> list[Fence]:
        own = [self._fence(limit) for limit in access.limits] if self.limited else []
        return [*own, *(fence for fence in self.fences if access.axes.intersection(s.nonzero(fence.weights)))]

    def _fence(self, limit: s.Limit) -> Fence:
        steps = (weight * step for weight, step in zip(limit.weights, self.points.steps, strict=True))
        return Fence(limit.weights, room(self.emitter, limit, self.origin), math.gcd(limit.multiple, *steps))

    def inside(self, fences: Sequence[Fence], lanes: LanePoints) -> Val:
        """A mask of these lanes; a scalar where they all agree."""
        b, masks = self.b, []
        for fence in fences:
            sums = self.points.sums(fence.weights)
            levels = [sums[point] // fence.multiple * fence.multiple for point in lanes]
            if max(levels) >= fence.safe:
                masks.append(
                    b.vector(I32, levels[:1] if len(set(levels)) == 1 else levels) < narrow(fence.room)
                )
        return b.every(masks)

    # Memory

    def _registers(self, access: s.Access, lanes: LanePoints, element: Type) -> list[StackSlot]:
        """Every stage that touches these registers has the same origin, so the points alone say which."""
        assert isinstance(access.memory, s.Buffer)
        axes = [axis for axis, stride in enumerate(access.strides) if stride.scale]
        places = (tuple([self.points[point][axis] for axis in axes]) for point in lanes)
        return [self.emitter.register(access.memory, place, element) for place in places]

    def _pieces(
        self, access: s.Access, wanted: Sequence[LanePoints], *, loading: bool, lanes: int | None = None
    ) -> tuple[list[int], list[Piece]]:
        fences = [(fence.weights, fence.multiple) for fence in self._fences(access)]
        points, ragged = [point for vector in wanted for point in vector], self.emitter.masks_lanes
        return pieces(
            access, self.points, points, lanes or self.lanes, fences, loading=loading, ragged=ragged
        )

    def _address(self, access: s.Access, piece: Piece) -> Val:
        emitter = self.emitter
        type_ = emitter.coordinate if isinstance(access.memory, s.Buffer) else emitter.offset
        start = moving = self.b.constant(type_, 0)
        for origin, coordinate, stride in zip(
            self.origin, self.points[piece.anchor], access.strides, strict=True
        ):
            start = start + origin.to(type_) * emitter.stride(stride, type_)
            if stride.word:
                moving = moving + emitter.stride(stride.times(coordinate), type_)
        if isinstance(access.memory, s.Buffer) and access.memory.swizzle:
            periods, rest = divmod(piece.offset, SWIZZLE_PERIOD)
            start += emitter.scalar(access.offset).to(type_) + rest
            start ^= (start >> 3) & (access.memory.swizzle - CHUNK_BYTES)
            return emitter.memory(access.memory) + start + periods * SWIZZLE_PERIOD
        return emitter.base(access) + start + moving + piece.offset

    def _align(self, access: s.Access, piece: Piece) -> int:
        return s.alignment(access, piece.offset, self.points.modulus(access))

    def arrangement(self, access: s.Access) -> list[LanePoints]:
        """Vectors in the order of an access."""
        found = self._pieces(access, [tuple(range(len(self.points)))], loading=False)[1]
        groups = network.pack([len(piece.points) for piece in found], self.lanes)
        return [tuple(point for k in group for point in found[k].points) for group in groups]

    def addresses(self, access: s.Access) -> list[tuple[Val, Val]]:
        """Where each piece that a load would touch starts, and whether it is inside."""
        fences, found = (
            self._fences(access),
            self._pieces(access, [tuple(range(len(self.points)))], loading=True)[1],
        )
        return [(self._address(access, piece), self.inside(fences, piece.points)) for piece in found]

    def copies(self, source: s.Access, sink: s.Access, least: int) -> list[PieceCopy]:
        """Pieces of at least so many bytes that lie alike in both and cover all points, if there are such."""
        everything, lanes = [tuple(range(len(self.points)))], self.lanes
        while lanes * sink.itemsize >= max(least, sink.itemsize):
            sources, sinks = (
                {piece.points: piece for piece in self._pieces(x, everything, loading=False, lanes=lanes)[1]}
                for x in (source, sink)
            )
            if sources.keys() == sinks.keys() and min(map(len, sinks)) * sink.itemsize >= least:
                return [
                    PieceCopy(
                        self._address(source, piece),
                        self._address(sink, sinks[points]),
                        len(points) * sink.itemsize,
                        self.inside(self.fences, points),
                        self.inside(self._fences(source)[: len(source.limits) * self.limited], points),
                    )
                    for points, piece in sources.items()
                ]
            lanes //= 2
        return []

    def _read(self, read: s.Read, wanted: Sequence[LanePoints]) -> list[Val]:
        access, element = read.access, storage(read.dtype)
        if _in_registers(access):
            return [
                self.b.join([x.get() for x in self._registers(access, lanes, element)]) for lanes in wanted
            ]
        fences = self._fences(access)
        keys, found = self._pieces(access, wanted, loading=True)
        goals = [tuple([keys[point] for point in lanes]) for lanes in wanted]
        shuffler, groups = self.emitter.shuffler(access.itemsize), list[Keys]()
        if shuffler.segments > 1 and not fences and not {piece.keys for piece in found}.issuperset(goals):
            # Loading each segment into its place saves a shuffle. LLVM joins the loads that are neighbours.
            found = self._pieces(access, wanted, loading=True, lanes=min(self.lanes, shuffler.lanes))[1]
            groups = odd_groups(keys, access.itemsize, shuffler.lanes)
            recut = groups and group_pieces(found, keys, len(groups[0]), access.itemsize, shuffler.lanes)
            found, groups = (recut, groups) if recut else (found, [])
        loaded = []
        for piece in found:
            address, mask = self._address(access, piece), self.inside(fences, piece.points)
            type_ = element.times(len(piece.keys))
            loaded.append(
                Vector(
                    self.emitter.load(access.memory, type_, address, self._align(access, piece), mask),
                    piece.keys,
                )
            )
        values = network.rearrange(self.b, loaded, goals, shuffler, groups)
        if not (read.operands and self.limited):
            return values
        pad, own = self.emitter.scalar(read.operands[0]), fences[: len(access.limits)]
        return [
            self.b.select(self.inside(own, lanes), value, pad)
            for lanes, value in zip(wanted, values, strict=True)
        ]

    def write(self, access: s.Access, held: Sequence[LanePoints], values: Sequence[Val]) -> None:
        b = self.b
        if _in_registers(access):
            for lanes, value in zip(held, values, strict=True):
                for lane, register in enumerate(self._registers(access, lanes, value.type.times(1))):
                    register.set(b.lane(value, lane % value.lanes))
            return
        fences = self._fences(access)
        found = self._pieces(access, held, loading=False)[1]
        groups = network.pack([len(piece.points) for piece in found], self.lanes)
        goals = [tuple(point for k in group for point in found[k].points) for group in groups]
        for group, vector in zip(groups, self._moved(held, values, goals, access.itemsize), strict=True):
            for slot, piece in enumerate(found[k] for k in group):
                width = len(piece.points)
                value = b.shuffle(vector, None, range(slot * width, (slot + 1) * width))
                mask = self.inside(fences, piece.points)
                self.emitter.store(value, self._address(access, piece), self._align(access, piece), mask)

    def _moved(
        self, held: Sequence[LanePoints], values: Sequence[Val], goals: Sequence[LanePoints], itemsize: int
    ) -> list[Val]:
        sources = [
            Vector(self.b.splat(value, len(lanes)), lanes) for value, lanes in zip(values, held, strict=True)
        ]
        return network.rearrange(self.b, sources, goals, self.emitter.shuffler(itemsize))

    def _pick(self, pick: s.Pick, lanes: LanePoints, operands: Sequence[Val]) -> Val:
        b, emitter, element = self.b, self.emitter, storage(pick.dtype)
        guarded = self.limited or bool(self.fences)
        if emitter.masks_lanes and self._is_run(pick, lanes):
            return self._pick_run(pick, lanes, operands, guarded)
        picked = []
        for lane in range(len(lanes)):
            scalars = [b.lane(operand, lane % operand.lanes) for operand in operands]
            address, inside = emitter.locate(pick, scalars, guarded=guarded)
            picked.append(
                b.select(inside, emitter.load(pick.array, element, address, pick.align, inside), scalars[-1])
            )
        return b.join(picked)

    def _pick_run(self, pick: s.Pick, lanes: LanePoints, operands: Sequence[Val], guarded: bool) -> Val:
        b, emitter, type_ = self.b, self.emitter, storage(pick.dtype).times(len(lanes))

        def masked() -> Val:
            address, inside = emitter.locate(pick, operands, guarded=guarded)
            return b.select(inside, emitter.load(pick.array, type_, address, 1, inside), operands[-1])

        moving = [k for k, operand in enumerate(operands[:-1]) if operand.lanes > 1]
        if len(moving) != 1 or moving[0] >= len(pick.strides) or not (guarded or any(pick.masked)):
            return masked()
        # One index counts up, so the run is inside if its ends are. That test is far cheaper than a mask.
        (address, first), (_, last) = (
            emitter.locate(pick, [b.lane(x, lane % x.lanes) for x in operands], guarded=guarded)
            for lane in (0, len(lanes) - 1)
        )
        is_whole, found = b.every([first, last]), b.variable(b.splat(operands[-1], len(lanes)))
        with b.when(is_whole):
            found.set(emitter.load(pick.array, type_, address, 1, b.every([])))
        with b.when(~is_whole):
            found.set(masked())
        return found.get()

    def _is_run(self, pick: s.Pick, lanes: LanePoints) -> bool:
        """Whether these lanes pick neighbours in memory, as a look-up of rows does."""
        axes = {axis for axis in pick.axes if len({self.points[point][axis] for point in lanes}) > 1}
        offsets = [0] * len(lanes)
        for index, stride in zip(pick.operands, pick.strides, strict=False):
            while isinstance(index, s.Compute) and index.function == "add" and index.axes & axes:
                moving = [operand for operand in index.operands if operand.axes & axes]
                if len(moving) > 1:
                    return False
                (index,) = moving
            if index.axes & axes:
                if stride.word or not isinstance(index, s.Coordinate):
                    return False
                sums = self.points.sums(index.weights)
                offsets = [
                    offset + sums[point] * stride.scale for offset, point in zip(offsets, lanes, strict=True)
                ]
        return all(offset - offsets[0] == lane * pick.dtype.itemsize for lane, offset in enumerate(offsets))

    # Values

    def evaluate(self, root: s.Expr, wanted: Sequence[LanePoints]) -> list[Val]:
        """One value for each wanted vector; a scalar where all its lanes are the same."""
        values: dict[s.Expr, list[Val]] = {}
        nodes = s.postorder([root], lambda node: node.operands if node.axes and not _reorders(node) else ())
        for node in sorted(
            nodes, key=lambda node: not isinstance(node, s.Read)
        ):  # Loads go first, since they take longest.
            if not node.axes:
                values[node] = [self.emitter.scalar(node)] * len(wanted)
                continue
            projected = [self.points.project(lanes, node.axes) for lanes in wanted]
            distinct = {lanes: k for k, lanes in enumerate(projected)}
            results = dict(zip(distinct, self._node(node, distinct, values), strict=True))
            values[node] = [results[lanes] for lanes in projected]
        return values[root]

    def _node(
        self, node: s.Expr, wanted: dict[LanePoints, int], values: dict[s.Expr, list[Val]]
    ) -> list[Val]:
        b = self.b
        if isinstance(node, s.Read):
            return self._read(node, list(wanted))
        if isinstance(node, s.Reorder) and _reorders(node):
            held = self._guided(node)
            covered = set().union(*held)  # Of points that share an address, the guide holds only one.
            held += [lanes for lanes in wanted if not covered.issuperset(lanes)]
            return self._moved(held, self.evaluate(node.operands[0], held), list(wanted), node.dtype.itemsize)
        results = []
        if self.emitter.chains > 1 and _is_long_chain(node):
            each = [[values[operand][k] for operand in node.operands] for k in wanted.values()]
            return _side_by_side(node, each, self.emitter.chains)
        for lanes, k in wanted.items():
            operands = [values[operand][k] for operand in node.operands]
            if isinstance(node, s.Coordinate):
                start = weighted(self.origin, node.weights, self.b.constant(self.emitter.coordinate, 0)).to(
                    I64
                )
                results.append(
                    start + b.vector(I64, [self.points.sums(node.weights)[point] for point in lanes])
                )
            elif isinstance(node, s.Pick):
                results.append(self._pick(node, lanes, operands))
            elif isinstance(node, s.Reorder):
                results.append(operands[0])
            else:
                count = max(operand.lanes for operand in operands)
                results.append(operate(node, [b.splat(operand, count) for operand in operands]))
        return results

    def _guided(self, node: s.Reorder) -> list[LanePoints]:
        """Vectors in the guide's order, for each place along the axes that only the value has."""
        project, own = self.points.project, node.guide.axes
        vectors = dict.fromkeys(project(lanes, own) for lanes in self.arrangement(node.guide))
        places = dict.fromkeys(project(tuple(range(len(self.points))), node.axes - own))
        return [tuple([point + place for point in lanes]) for place in places for lanes in vectors]

    def run(self, stage: s.Stage) -> None:
        held = self.arrangement(stage.sink)
        self.write(stage.sink, held, self.evaluate(stage.value, held))


def _is_long_chain(node: s.Expr) -> bool:
    return isinstance(node, s.Compute) and node.function in COSTLY_FUNCTIONS and node.dtype.kind == "f"


def _side_by_side(node: s.Expr, operands_of_each: list[list[Val]], most: int) -> list[Val]:
    """Computes several vectors as one, which interleaves their instructions.

    A polynomial is one long chain, and a core's scheduler cannot see past it to the next vector's.
    """
    b, results = operands_of_each[0][0].b, []
    for lanes, alike in itertools.groupby(operands_of_each, lambda each: max(x.lanes for x in each)):
        while group := list(itertools.islice(alike, most if lanes > 1 else 1)):
            joined = [b.join([b.splat(x, lanes) for x in column]) for column in zip(*group, strict=True)]
            whole = operate(node, joined)
            results += [b.shuffle(whole, None, range(k * lanes, (k + 1) * lanes)) for k in range(len(group))]
    return results


def _in_registers(access: s.Access) -> bool:
    return isinstance(access.memory, s.Buffer) and access.memory.in_registers


def _reorders(node: s.Expr) -> bool:
    """A Read does its own shuffling, straight from the pieces that it loads."""
    return isinstance(node, s.Reorder) and not isinstance(node.operands[0], s.Read)


def weighted(point: Sequence[Val], weights: Shape, start: Val) -> Val:
    return sum((coordinate * weight for coordinate, weight in zip(point, weights, strict=True)), start)


def narrow(bound: Val) -> Val:
    b = bound.b
    return bound if bound.type == I32 else b.maximum(b.minimum(bound, _FAR), -_FAR).to(I32)


def room(emitter: Emitter, limit: s.Limit, origin: Sequence[Val]) -> Val:
    """What is left of a limit's bound at this origin."""
    bound = emitter.scalar(limit.bound)
    return weighted(
        origin,
        tuple(-weight for weight in limit.weights),
        narrow(bound) if emitter.coordinate == I32 else bound,
    )


def within_limits(emitter: Emitter, stage: s.Stage, origin: Sequence[Val], extents: Shape) -> Val:
    """Whether every access is inside its limits, all over these extents from this origin."""
    inside = []
    for limit in dict.fromkeys(limit for access in stage.accesses for limit in access.limits):
        reach = sum(max(weight, 0) * (n - 1) for weight, n in zip(limit.weights, extents, strict=True))
        inside.append(room(emitter, limit, origin) > reach)
    return emitter.b.every(inside)
