"""Lets a running kernel tell whether an operation really mixes padding with another part of its array.

The compiler has to suspect that of a loop's total, and of tiles whose indices are written differently, where
the interpreter sees the tiles themselves. So compiled code follows each value's part of the array in scalars.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from permutile.dtypes import BOOL, INT64, DType
from permutile.ir import build
from permutile.ir import nodes as ir
from permutile.ir.edges import Axis, Edge, Edges, Source, keeps_axis, shifts, sources
from permutile.ir.queries import Answering, Group, Queries

_Scalar: TypeAlias = ir.Value | int  # It is a Python number or bool wherever the compiler knows it.

# An inner loop counts its turns from this times the outer one's. It is odd, so the product may wrap safely.
_TURNS_APART = 2**40 + 15


class _Position(NamedTuple):
    """A run-time `Provenance`: which lanes of which tile.

    Lanes that were mixed or joined count as a new tile, which only its own copies agree with. Its extent is
    a negative number for the operation that made it, and its index is the turn in which that ran.
    """

    tile_index: _Scalar = 0
    tile_extent: _Scalar = 0
    start: _Scalar = 0
    step: _Scalar = 1
    reshaped: _Scalar = False


class _Part(NamedTuple):
    """The part of an array's axis that a value's lanes come from. A loop's total starts with none."""

    exists: _Scalar = False
    ragged: _Scalar = False  # One of its tiles hangs over the edge, and has no pad named.
    position: _Position = _Position()

    @property
    def scalars(self) -> list[_Scalar]:
        return [self.exists, self.ragged, *self.position]

    @classmethod
    def of_scalars(cls, scalars: Sequence[_Scalar]) -> "_Part":
        exists, ragged, *position = scalars
        return cls(exists, ragged, _Position(*position))


def lanes_inside(edge: Edge) -> ir.Value:
    """How many of the tile's lanes are before the edge; more than it has, if none is past it."""
    start = build.apply("multiply", edge.load.index[edge.axis], edge.load.shape[edge.axis])
    return build.apply("subtract", ir.Extent((), INT64, *edge.bound), start)


class Mixing(Queries):
    """`loops` gives, for each value in a loop that carries something, a variable which that loop carries."""

    def __init__(
        self,
        edges: Edges,
        definition: Callable[[ir.Value], ir.Value],
        groups: Mapping[ir.Value, Group],
        loops: Mapping[ir.Node, ir.Variable],
    ) -> None:
        super().__init__(edges, definition, groups)
        self._loops, self._new_tiles = loops, dict[ir.Value, int]()

    def _mixes_nothing(self, node: ir.Apply, axis: Axis, rivals: frozenset[Edge]) -> Answering:
        """A bool scalar: whether the rivals prove to be no rivals. None if they are sure to be."""
        result: _Scalar = True
        bounds = {edge.bound for edge in self._edges.along(node, axis).edges}
        for source, first, second in self._edges.contests(node, axis):
            if not any(edge.bound == source.bound for edge in rivals):
                continue
            parts = {}
            for operand in node.operands:
                parts[operand] = yield self._part, operand, axis, source
            is_harmless = _agree(parts[first], parts[second])
            if len(bounds) > 1:  # A mix of whole tiles leaves the padding of other arrays as it is.
                is_harmless = _or(is_harmless, _not(_or(*(part.ragged for part in parts.values()))))
            result = _and(result, is_harmless)
        return None if result is False else _as_value(result)

    def _part(self, value: ir.Value, axis: Axis, source: Source) -> Answering:
        node = self._definition(value)
        if source not in self._edges.along(value, axis).places:
            return _Part()
        if isinstance(node, ir.Load):
            assert axis is not None
            ragged = not node.pad_named and build.apply(
                "less", lanes_inside(Edge(node, axis)), node.shape[axis]
            )
            return _Part(True, ragged, _Position(node.index[axis], node.shape[axis]))
        if isinstance(node, ir.Variable):
            return (yield from self._part_of_variable(node, axis, source))
        new = _Position(
            (yield self._turn, self._loops.get(node)), self._new_tiles.setdefault(node, ~len(self._new_tiles))
        )
        if isinstance(node, ir.Apply) and node.function == "where":
            return (yield from self._part_of_choice(node, axis, source, new))
        given = []
        for operand, own in sources(node, axis):
            for theirs in self._edges.along(operand, own).places:
                if theirs.bound == source.bound:
                    given.append((yield self._part, operand, own, theirs))
        part = functools.reduce(functools.partial(_combined, new), given)
        if isinstance(node, ir.Take) and axis == node.axis:  # Its lanes lie as those of its index do.
            return given[-1]._replace(ragged=part.ragged)
        if axis is None:
            return part
        # As in `edges`, a slice across parts that are all from one place leaves that place as it is.
        moves = not source.across or _is_negative(part.position.tile_extent)
        return _one_of(moves, part._replace(position=_position_after(node, axis, part.position, new)), part)

    def _turn(self, carried: ir.Variable | None) -> Answering:
        """A number for the turn of the loop that carries this variable, and of the loops around it."""
        if carried is None:
            return 0
        first = _multiply_add((yield self._turn, self._loops.get(carried)), _TURNS_APART, 0)
        turn = ir.Variable((), INT64, location=carried.location)
        self.shadows[self._turn, carried] = ir.Carry(turn, _as_value(first), build.apply("add", turn, 1))
        return turn

    def _part_of_variable(self, variable: ir.Variable, axis: Axis, source: Source) -> Answering:
        """Gives a loop's or a branch's variable a shadow for each scalar."""
        query, group = (self._part, variable, axis, source), self._groups[variable]
        shadows: list[_Scalar] = [
            ir.Variable((), _dtype_of(scalar), location=variable.location) for scalar in _Part().scalars
        ]
        self._answers[query] = _Part.of_scalars(shadows)
        columns = [shadows]
        for value in group[1:]:
            columns.append((yield self._part, value, axis, source).scalars)
        for number, scalars in enumerate(zip(*columns, strict=True)):
            self.shadows[*query, number] = type(group)._make(map(_as_value, scalars))
        return _Part.of_scalars(shadows)

    def _part_of_choice(self, node: ir.Apply, axis: Axis, source: Source, new: _Position) -> Answering:
        parts = []
        for operand in node.operands:
            parts.append((yield self._part, operand, axis, source))
        of_condition, *sides = parts
        condition = self._definition(node.operands[0])
        if isinstance(condition, ir.Broadcast) and condition.is_branch:
            return _one_of(condition.source, *sides)
        part = _combined(new, *sides)
        return _one_of(part.exists, part, of_condition)._replace(ragged=_or(part.ragged, of_condition.ragged))


def _position_after(node: ir.Value, axis: int, old: _Position, new: _Position) -> _Position:
    """Where an operation moves its operands' lanes. `new` is for those that no position can describe."""
    match node:
        case ir.Concatenate() if axis == node.axis:
            return new
        case ir.Reshape() if not keeps_axis(node, axis):
            return old._replace(reshaped=True)
        case ir.Slice() if any(shifts(node, own) for own in range(len(node.shape))):
            start = _multiply_add(old.step, node.starts[axis], old.start)
            sliced = old._replace(start=start, step=_multiply_add(old.step, node.steps[axis], 0))
            return _Position(*_chosen(old.reshaped, new._replace(reshaped=True), sliced))
    return old


def _agree(first: _Part, second: _Part) -> _Scalar:
    """Whether both are the same lanes of one tile, or either is nothing so far."""
    return _or(_and(*map(_equal, first.position, second.position)), _not(first.exists), _not(second.exists))


def _combined(new: _Position, first: _Part, second: _Part) -> _Part:
    if first is second:
        return first
    part = _one_of(_agree(first, second), _one_of(first.exists, first, second), _Part(True, position=new))
    return part._replace(ragged=_or(first.ragged, second.ragged))


def _one_of(condition: _Scalar, if_true: _Part, if_false: _Part) -> _Part:
    return _Part.of_scalars(_chosen(condition, if_true.scalars, if_false.scalars))


def _chosen(condition: _Scalar, if_true: Sequence[_Scalar], if_false: Sequence[_Scalar]) -> Sequence[_Scalar]:
    if not isinstance(condition, ir.Value):
        return if_true if condition else if_false
    return [
        first if first == second else build.apply("where", condition, _as_value(first), _as_value(second))
        for first, second in zip(if_true, if_false, strict=True)
    ]


def _dtype_of(number: _Scalar) -> DType:
    return BOOL if isinstance(number, bool) else INT64


def _as_value(scalar: _Scalar) -> ir.Value:
    return scalar if isinstance(scalar, ir.Value) else build.constant(scalar, _dtype_of(scalar))


def _multiply_add(scalar: _Scalar, factor: int, addend: _Scalar) -> _Scalar:
    if isinstance(scalar, int) and isinstance(addend, int):
        return scalar * factor + addend
    return build.apply("add", build.apply("multiply", _as_value(scalar), factor), addend)


def _equal(first: _Scalar, second: _Scalar) -> _Scalar:
    if first is second or (isinstance(first, int) and isinstance(second, int)):
        return first == second
    return build.apply("equal", first, second)


def _is_negative(scalar: _Scalar) -> _Scalar:
    return build.apply("less", scalar, 0) if isinstance(scalar, ir.Value) else scalar < 0


def _not(truth: _Scalar) -> _Scalar:
    return build.apply("invert", truth) if isinstance(truth, ir.Value) else not truth


def _and(*truths: _Scalar) -> _Scalar:
    return _logical("bitwise_and", False, truths)


def _or(*truths: _Scalar) -> _Scalar:
    return _logical("bitwise_or", True, truths)


def _logical(function: str, decisive: bool, truths: tuple[_Scalar, ...]) -> _Scalar:
    if any(truth is decisive for truth in truths):
        return decisive
    unknown = dict.fromkeys(truth for truth in truths if isinstance(truth, ir.Value))
    return functools.reduce(functools.partial(build.apply, function), unknown) if unknown else not decisive
