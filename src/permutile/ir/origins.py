"""Lets a running kernel tell whether an operation really mixes padding with another part of its array.

The compiler has to suspect that of a loop's total, and of tiles whose indices are written differently.
The interpreter sees the tiles themselves. With these scalars, compiled code leaves out the same lanes.
"""

import functools
from typing import NamedTuple

from permutile.dtypes import BOOL, INT64
from permutile.ir import build
from permutile.ir import nodes as ir
from permutile.ir.edges import Axis, Edge, Source, keeps_axis, shifts, sources
from permutile.ir.queries import Answering, Queries

# These stand in for a tile's index. The first is that of a loop's total before its first turn.
_NO_TILE, _SEVERAL_TILES = -2, -1


class _Origin(NamedTuple):
    """Scalars that say which part of an array's axis a value's lanes come from, as `Provenance` does."""

    tile: ir.Value  # its index
    extent: ir.Value
    start: ir.Value
    step: ir.Value
    reshaped: ir.Value
    ragged: ir.Value  # one of its tiles hangs over the edge, and has no pad named

    @classmethod
    def of_tile(cls, tile: int, extent: int = 0) -> "_Origin":
        integers = (build.constant(number, INT64) for number in (tile, extent, 0, 1))
        return cls._make([*integers, build.constant(False, BOOL), build.constant(False, BOOL)])

    @property
    def is_empty(self) -> ir.Value:
        return build.apply("equal", self.tile, _NO_TILE)

    def scrambled(self, condition: ir.Value | None = None) -> "_Origin":
        """After its lanes have been moved in a way that the other scalars cannot describe."""
        lost = build.both(condition, build.apply("invert", self.is_empty))
        return self._replace(tile=build.apply("where", lost, _SEVERAL_TILES, self.tile))


def lanes_inside(edge: Edge) -> ir.Value:
    """How many of the tile's lanes are before the edge; more than it has, if none is past it."""
    start = build.apply("multiply", edge.load.index[edge.axis], edge.load.shape[edge.axis])
    return build.apply("subtract", ir.Extent((), INT64, *edge.bound), start)


class Origins(Queries):
    def _mixes_nothing(self, node: ir.Apply, axis: Axis, rivals: frozenset[Edge]) -> Answering:
        """A bool scalar: whether each pair of rivals proves to agree, or to have no padding."""
        result = None
        for source, first, second in self._edges.contests(node, axis):
            if not any(edge.bound == source.bound for edge in rivals):
                continue
            origins = {}
            for operand in node.operands:
                origins[operand] = yield self._origin, operand, axis, source
            is_whole = build.apply("invert", _either(*(origin.ragged for origin in origins.values())))
            result = build.both(result, _either(is_whole, _agree(origins[first], origins[second])))
        return result

    def _origin(self, value: ir.Value, axis: Axis, source: Source) -> Answering:
        node = self._definition(value)
        if source not in self._edges.along(value, axis).places:
            return _Origin.of_tile(_NO_TILE)
        if isinstance(node, ir.Load):
            assert axis is not None
            return _loaded(Edge(node, axis))
        if isinstance(node, ir.Variable):
            return (yield from self._carried(node, axis, source))
        if isinstance(node, ir.Apply) and node.function == "where":
            return (yield from self._chosen(node, axis, source))
        given = []
        for operand, own in sources(node, axis):
            for theirs in self._edges.along(operand, own).places:
                if theirs.bound == source.bound:
                    given.append((yield self._origin, operand, own, theirs))
        if not given:  # The interpreter forgets how it made a value that has no padding.
            return _Origin.of_tile(_SEVERAL_TILES)
        origin = functools.reduce(_together, given)
        return origin if axis is None or source.across else _moved(node, axis, origin)

    def _carried(self, variable: ir.Variable, axis: Axis, source: Source) -> Answering:
        """Gives a loop's or a branch's variable a shadow for each scalar."""
        query, group = (self._origin, variable, axis, source), self._groups[variable]
        shadows = self._answers[query] = _Origin._make(
            ir.Variable((), scalar.dtype, location=variable.location) for scalar in _Origin.of_tile(_NO_TILE)
        )
        taken = []
        for value in group[1:]:
            taken.append((yield self._origin, value, axis, source))
        for name, *values in zip(_Origin._fields, shadows, *taken, strict=True):
            self.shadows[*query, name] = type(group)(*values)
        return shadows

    def _chosen(self, node: ir.Apply, axis: Axis, source: Source) -> Answering:
        origins = []
        for operand in node.operands:
            origins.append((yield self._origin, operand, axis, source))
        of_condition, *sides = origins
        condition = self._definition(node.operands[0])
        if isinstance(condition, ir.Broadcast) and condition.is_branch:
            return _select(condition.source, *sides)
        origin = _together(*sides)
        ragged = _either(origin.ragged, of_condition.ragged)
        return _select(origin.is_empty, of_condition, origin)._replace(ragged=ragged)


def _loaded(edge: Edge) -> _Origin:
    load, axis = edge
    origin = _Origin.of_tile(_NO_TILE, load.shape[axis])._replace(tile=load.index[axis])
    if load.pad_named:
        return origin
    return origin._replace(ragged=build.apply("less", lanes_inside(edge), load.shape[axis]))


def _moved(node: ir.Value, axis: int, origin: _Origin) -> _Origin:
    match node:
        case ir.Concatenate() if axis == node.axis:
            return origin.scrambled()
        case ir.Reshape() if not keeps_axis(node, axis):
            return origin._replace(reshaped=build.constant(True, BOOL))
        case ir.Slice() if any(shifts(node, own) for own in range(len(node.shape))):
            skipped = build.apply("multiply", origin.step, node.starts[axis])
            return origin.scrambled(origin.reshaped)._replace(
                start=build.apply("add", origin.start, skipped),
                step=build.apply("multiply", origin.step, node.steps[axis]),
            )
    return origin


def _agree(first: _Origin, second: _Origin) -> ir.Value:
    """Whether both are the same part of one tile, or either has no tile so far."""
    same = build.apply("not_equal", first.tile, _SEVERAL_TILES)
    for mine, theirs in zip(first[:-1], second[:-1], strict=True):
        same = build.both(same, build.apply("equal", mine, theirs))
    return _either(same, first.is_empty, second.is_empty)


def _together(first: _Origin, second: _Origin) -> _Origin:
    if first is second:
        return first
    origin = _select(first.is_empty, second, first).scrambled(build.apply("invert", _agree(first, second)))
    return origin._replace(ragged=_either(first.ragged, second.ragged))


def _select(condition: ir.Value, if_true: _Origin, if_false: _Origin) -> _Origin:
    return _Origin._make(
        build.apply("where", condition, *pair) for pair in zip(if_true, if_false, strict=True)
    )


def _either(*truths: ir.Value) -> ir.Value:
    return functools.reduce(functools.partial(build.apply, "bitwise_or"), truths)
