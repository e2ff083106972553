"""Follows the edges of arrays through a program: along which axes of a value may lanes be past one?

A load with no `pad` named has an edge on each axis. A lane that is computed from a lane past an edge is past
it too. All here is about one axis of one value at a time, so that a row's maximum, say, can heed the edge of
the columns and ignore that of the rows. The axis None stands for edges whose own axis has been indexed away
or broadcast over. `masks` and `padding` put these facts to use.
"""

import math
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from permutile.dtypes import BOOL, POWERS_OF_TWO, kind
from permutile.ir import nodes as ir
from permutile.ir.host import number_of

Axis: TypeAlias = int | None
Lanes: TypeAlias = tuple[ir.Value, Axis]  # a value, seen along one axis

# These give 0 where all their operands are 0.
_KEEPING_ZERO = frozenset(
    {"negative", "abs", "floor", "ceil", "round", "real", "imag", "conj", "sqrt", "tanh", "erf", "sin"}
    | {"add", "subtract", "multiply", "fma", "minimum", "maximum"}
    | {"bitwise_and", "bitwise_or", "bitwise_xor", "not_equal", "less", "greater", "log1p", "expm1"}
)
# With these, a kernel can make a lane's value irrelevant: by 0, by True or by an infinity.
ABSORBING = frozenset({"multiply", "bitwise_and", "bitwise_or", "add", "subtract"})


class Edge(NamedTuple):
    load: ir.Load
    axis: int  # of the tile

    @property
    def bound(self) -> tuple[ir.Array, int]:
        """The array whose extent sets it, and the axis of that extent."""
        axis = self.axis if self.load.like else self.load.axes[self.axis]
        assert axis is not None
        return self.load.like or self.load.array, axis


class Token(NamedTuple):
    """Stands for whatever an operation makes of its operands, and equals nothing else."""

    value: ir.Value
    axis: Axis


class Source(NamedTuple):
    bound: tuple[ir.Array, int]
    across: bool = False  # it runs along another axis, and bears on this one only since tiles were joined


class Provenance(NamedTuple):
    """Which part of an array's axis a value's lanes come from."""

    tile: Hashable
    start: int = 0
    step: int = 1
    reshaped: bool = False


class Holds(IntEnum):
    """Whether lanes hold loaded data of their own, unlike those of a constant, an iota or a broadcast."""

    NEVER = 0
    SOMETIMES = 1  # as a loop's total does, which starts as a constant
    ALWAYS = 2


@dataclass(frozen=True)
class Along:
    """What is known about a value along one axis."""

    edges: frozenset[Edge] = frozenset()  # those that lanes may be past
    mask: Hashable = None  # two values with an equal one have the same lanes past an edge
    within: Hashable = None  # the `mask` of a load whose lanes past the edge include all of these
    straight: bool = True  # whether a lane is past an edge depends on this axis alone
    zero: bool = True  # every lane past an edge is 0
    by_hand: bool = False  # the kernel has applied a mask of its own, which may cover those lanes
    places: Mapping[Source, Provenance] = field(default_factory=dict)
    holds: Holds = Holds.NEVER
    blank: Any = None  # the value of every lane while they hold no data, if it is known
    varies: bool = False
    is_mask: bool = False  # it comes from a bool that varies
    summed: bool = False  # it is a multiple of a sum whose terms may end at different lanes
    scanned: bool = False  # its lanes past an edge hold a scan's total, so one that is indexed out counts
    outlasted: bool = False  # one term of that sum holds data, and has no lane past an edge

    @property
    def starts_inside(self) -> bool:
        """Whether its mask is a load's own, whose first lane is never past the edge."""
        return not isinstance(self.mask, Token)


# For a load's edge: a key that is equal for edges with the same lanes past them, and whether any may be.
Describe: TypeAlias = Callable[[Edge], tuple[Hashable, bool]]


def axes_of(value: ir.Value) -> tuple[Axis, ...]:
    return (*range(len(value.shape)), None)


def sources(node: ir.Value, axis: Axis) -> list[Lanes]:
    """The axes of its operands that run along an axis of an operation's result."""
    match node:
        case ir.Apply():
            return [(operand, axis) for operand in node.operands]
        case ir.Gather():
            return [(lanes, axis) for lanes in ir.operands(node)[:-1]]
        case ir.Take():
            return [(node.source, axis), (node.index, axis)]
        case ir.Marked():
            return [(node.model, axis)]
        case ir.Concatenate():
            return [
                (part, a) for part in node.parts for a in (axes_of(part) if axis == node.axis else [axis])
            ]
        case ir.Dot():
            rows, columns = len(node.shape) - 2, len(node.shape) - 1
            return [(node.left, axis)] * (axis != columns) + [(node.right, axis)] * (axis != rows)
        case ir.Broadcast(is_branch=True):
            return []
        case ir.Unary():
            return [(node.source, own) for own in _source_axes(node, axis)]
    return []


def _source_axes(node: ir.Unary, axis: Axis) -> list[Axis]:
    old, new = node.source.shape, node.shape
    match node:
        case ir.Broadcast():
            skipped = len(new) - len(old)
            if axis is None:
                return [None, *(own for own, extent in enumerate(old) if extent != new[own + skipped])]
            return [axis - skipped] if axis >= skipped and old[axis - skipped] == new[axis] else []
        case ir.Reshape():
            if axis is None:
                return [None, *(own for own, extent in enumerate(old) if extent == 1)]
            low, high = math.prod(new[axis + 1 :]), math.prod(new[axis:])
            spans = [(math.prod(old[own + 1 :]), math.prod(old[own:])) for own in range(len(old))]
            return [
                own
                for own, (own_low, own_high) in enumerate(spans)
                if low < high and own_low < own_high and low % own_high and own_low % high
            ]
        case ir.Permute() if axis is not None:
            return [node.axes[axis]]
        case ir.Reduce() if axis is not None:
            return [[own for own in range(len(old)) if own not in node.axes][axis]]
    return [axis]


def keeps_axis(node: ir.Reshape, axis: int) -> bool:
    """Whether an axis of the result is neither split from one of the source's nor merged from several."""
    old, new = node.source.shape, node.shape
    related = [own for own in _source_axes(node, axis) if own is not None]
    return all(old[own] == new[axis] and math.prod(old[own:]) == math.prod(new[axis:]) for own in related)


class Edges:
    """The facts about each value that has been added. Operands are added before the values that use them."""

    def __init__(self, describe: Describe) -> None:
        self._describe = describe
        self._known: weakref.WeakKeyDictionary[ir.Value, dict[Axis, Along]] = weakref.WeakKeyDictionary()

    def along(self, value: ir.Value, axis: Axis) -> Along:
        return self._known[value][axis]

    def add(self, value: ir.Value, node: ir.Value) -> None:
        """`node` is the operation that gives the value. In a program, they are one and the same."""
        self._known[value] = {axis: self._infer(node, Token(value, axis)) for axis in axes_of(value)}

    def add_body(self, body: ir.Body) -> None:
        for node in body:
            if isinstance(node, ir.Value):
                self.add(node, node)
            elif isinstance(node, ir.If):
                self.add_body(node.if_true + node.if_false)
                for variable, *sides in node.merges:
                    self._known[variable] = {
                        axis: _either(Token(variable, axis), [self.along(side, axis) for side in sides])
                        for axis in axes_of(variable)
                    }
            elif isinstance(node, ir.For | ir.While):
                self._add_loop(node)

    def _add_loop(self, loop: ir.For | ir.While) -> None:
        """Goes through the body until what is known of the carries holds for every turn."""
        inner: set[ir.Node] = {carry.variable for carry in loop.carries}
        for node in ir.walk([loop]):
            inner.add(node.counter if isinstance(node, ir.For) else node)
            inner.update(group.variable for group in getattr(node, "carries", getattr(node, "merges", ())))
        if isinstance(loop, ir.For):
            self._known[loop.counter] = {None: Along()}
        known: dict[ir.Value, dict[Axis, Along]]
        known = {carry.variable: self._known[carry.initial] for carry in loop.carries}
        while True:
            self._known.update(known)
            self.add_body([node for body in ir.bodies(loop) for node in body])
            before, known = known, {}
            for variable, _, following in loop.carries:
                known[variable] = {}
                for axis, old in before[variable].items():
                    token, new = Token(variable, axis), self.along(following, axis)
                    # In the next turn, the same counter names another tile.
                    moved = {
                        s: Provenance(token) if _mentions(p, inner) else p for s, p in new.places.items()
                    }
                    known[variable][axis] = _either(token, [old, replace(new, places=moved)])
            if known == before:
                return

    def literal(self, value: ir.Value) -> Any:
        """The value of every lane, if it is one constant."""
        whole = self.along(value, None)
        return whole.blank if whole.holds is Holds.NEVER else None

    def varies(self, value: ir.Value) -> bool:
        return any(self.along(value, axis).varies for axis in range(len(value.shape)))

    def rivals(self, node: ir.Apply, axis: Axis) -> frozenset[Edge]:
        """Edges at which an operation mixes padding with data from elsewhere on the same axis of an array.

        Such a lane, as in a loop's total of tiles, can be neither left out nor counted as it is.
        """
        contested = {source.bound for source, _, _ in self.contests(node, axis)}
        facts = [self.along(operand, axis) for operand in node.operands]
        return frozenset(edge for along in facts for edge in along.edges if edge.bound in contested)

    def contests(self, node: ir.Apply, axis: Axis) -> list[tuple[Source, ir.Value, ir.Value]]:
        """The pairs of operands that are not known to come from the same part of an array's axis."""
        pairs = {"where": [(0, 1), (0, 2)], "fma": [(0, 2), (1, 2)], "multiply": []}.get(
            node.function, [(0, len(node.operands) - 1)]
        )
        return [
            (source, first, second)
            for first, second in ([node.operands[place] for place in pair] for pair in pairs)
            for source, place in self.along(first, axis).places.items()
            if self.along(second, axis).places.get(source, place) != place
        ]

    def _infer(self, node: ir.Value, token: Token) -> Along:
        axis = token.axis
        given = [self.along(*lanes) for lanes in sources(node, axis)]
        match node:
            case ir.Constant():
                return Along(blank=None if kind(node.dtype) == "opaque" else number_of(node))
            case ir.Iota():
                return Along(varies=axis == node.axis)
            case ir.Load() if axis is not None:
                return self._loaded(Edge(node, axis))
            case ir.Window() | ir.Ranking() | ir.PastEdge() if axis is not None:
                return Along(holds=Holds.ALWAYS, varies=True)
            case ir.Apply():
                along = (self._chosen if node.function == "where" else self._computed)(node, token, given)
                if along.by_hand and self.rivals(node, axis):  # Its padding may have come to count as data.
                    return replace(along, mask=token)
                return along
            case ir.Gather():
                along = _together(token, given)
                return replace(
                    along, zero=not along.edges, holds=Holds.ALWAYS if along.varies else along.holds
                )
            case ir.Dot() | ir.Take() | ir.Marked():
                if isinstance(node, ir.Take) and axis == node.axis:  # Its lanes may come from anywhere.
                    given[0] = replace(given[0], straight=False, within=None, places={})
                along = _together(token, given)
                scanned = isinstance(node, ir.Marked) and axis == node.scanned is not None
                along = replace(along, scanned=scanned and along.starts_inside, is_mask=False, summed=False)
                mask = along.mask if along.straight or not along.edges else token
                return replace(along, mask=mask, zero=not along.edges, outlasted=False)
            case ir.Concatenate():
                return self._joined(node, token)
            case ir.Unary():
                return self._moved(node, token, given)
        return Along()

    def _loaded(self, edge: Edge) -> Along:
        key, ragged = self._describe(edge)
        along = Along(places={Source(edge.bound): Provenance(key)}, holds=Holds.ALWAYS, varies=True)
        return (
            replace(along, edges=frozenset([edge]), mask=key, within=key)
            if ragged and not edge.load.pad_named
            else along
        )

    def _computed(self, node: ir.Apply, token: Token, given: list[Along]) -> Along:
        along, function = _together(token, given), node.function
        terms = [each for each in given if each.holds]
        summed = function in ("add", "subtract", "fma") and len(terms) > 1
        if function in ("add", "subtract", "fma", "negative", "multiply", "divide"):
            summed |= any(each.summed for each in given)
        masked = function in ABSORBING and any(each.is_mask and not each.edges for each in given)
        return replace(
            along,
            zero=not along.edges or self._keeps_zero(node, given),
            by_hand=along.by_hand or masked,
            is_mask=along.is_mask or (along.varies and node.dtype == BOOL),
            summed=summed,
            outlasted=summed
            and (along.outlasted or any(x.holds is Holds.ALWAYS and not x.edges for x in given)),
        )

    def _keeps_zero(self, node: ir.Apply, given: list[Along]) -> bool:
        padded = [each for each in given if each.edges]
        if not all(each.zero for each in padded):
            return False
        if node.function in ("multiply", "bitwise_and") and node.dtype.kind in "biu":
            return True
        # A float that is not known may be infinite, and then its product with 0 is NaN.
        others = [
            self.literal(value) for value, each in zip(node.operands, given, strict=True) if not each.edges
        ]
        if None in others or any(each.mask != padded[0].mask for each in padded):
            return False
        if node.function == "multiply" or (node.function == "divide" and not given[1].edges):
            return all(0 < abs(number) < math.inf for number in others)
        if node.function == "power":
            return not given[1].edges and not others[0].imag and others[0].real > 0
        return node.function in _KEEPING_ZERO and not any(others)

    def _chosen(self, node: ir.Apply, token: Token, given: list[Along]) -> Along:
        condition, *sides = given
        along = _either(token, sides)
        if self.varies(node.operands[0]):
            along = replace(along, holds=max(each.holds for each in given), blank=None)
        padded = [each for each in given if each.edges]
        zero = not padded or all(
            self.literal(value) == 0
            or (each.zero and (not condition.edges or each.mask == condition.mask is not None))
            for value, each in zip(node.operands[1:], sides, strict=True)
        )
        return replace(
            along,
            edges=along.edges | condition.edges,
            mask=token if padded else None,
            within=_together(token, given).within,
            straight=False,
            zero=zero,
            scanned=_together(token, given).scanned,
            by_hand=along.by_hand or condition.by_hand or (condition.varies and not condition.edges),
            places={**condition.places, **along.places},
            varies=along.varies or condition.varies,
            is_mask=along.is_mask or condition.is_mask,
        )

    def _joined(self, node: ir.Concatenate, token: Token) -> Along:
        given = []
        for part, own in sources(node, token.axis):
            along = self.along(part, own)
            if own != token.axis:
                places = {Source(source.bound, True): place for source, place in along.places.items()}
                along = replace(along, places=places)
            elif own == node.axis:
                along = replace(along, places=dict.fromkeys(along.places, Provenance(token)))
            given.append(along)
        along = _either(token, given)
        varies = along.varies or token.axis == node.axis
        return replace(
            along, straight=False, holds=max(each.holds for each in given), blank=None, varies=varies
        )

    def _moved(self, node: ir.Unary, token: Token, given: list[Along]) -> Along:
        axis, number = token.axis, None if isinstance(node, ir.Reduce) else self.literal(node.source)
        along = given[0] if len(given) == 1 else _together(token, given)
        if isinstance(node, ir.Slice) and axis is not None and along.scanned and node.shape[axis] == 1:
            return Along(holds=along.holds)
        moves_mask = not along.straight or axis is None
        if (
            axis is None
            or (isinstance(node, ir.Slice) and shifts(node, axis))
            or (isinstance(node, ir.Reshape) and not keeps_axis(node, axis))
        ):
            along = replace(along, within=None)
        if isinstance(node, ir.Cast | ir.Bitcast):
            survives = isinstance(node, ir.Cast) and along.blank in (0, 1)
            survives = survives and (along.blank == 1 or node.dtype.name != POWERS_OF_TWO)
            return along if survives else replace(along, blank=None)
        if isinstance(node, ir.Reduce):
            zero = not along.edges or (along.zero and along.straight)
            along = replace(along, zero=zero, blank=None, summed=along.summed and node.function == "add")
        elif isinstance(node, ir.Slice) and axis is not None:
            places = {source: _sliced(node, token, source, place) for source, place in along.places.items()}
            along, moves_mask = replace(along, places=places), moves_mask or shifts(node, axis)
        elif isinstance(node, ir.Reshape) and axis is not None and not keeps_axis(node, axis):
            places = {source: place._replace(reshaped=True) for source, place in along.places.items()}
            along, moves_mask = replace(along, places=places, straight=False), True
        return replace(
            along,
            mask=token if moves_mask and along.edges else along.mask,
            straight=along.straight and axis is not None,
            blank=along.blank if number is None else number,
        )


def shifts(node: ir.Slice, axis: int) -> bool:
    return (node.starts[axis], node.steps[axis]) != (0, 1)


def _sliced(node: ir.Slice, token: Token, source: Source, place: Provenance) -> Provenance:
    assert token.axis is not None
    if source.across and not isinstance(place.tile, Token):  # all the parts are from one place
        return place
    if place.reshaped and any(shifts(node, axis) for axis in range(len(node.shape))):
        return Provenance(token, reshaped=True)
    start, step = node.starts[token.axis], node.steps[token.axis]
    return place._replace(start=place.start + start * place.step, step=place.step * step)


def _together(token: Token, given: Iterable[Along]) -> Along:
    """Of a lane that is made from a lane of each of these."""
    given = list(given)
    masks = {each.mask for each in given if each.edges}
    covers = {each.within for each in given if each.edges}
    places: dict[Source, Provenance] = {}
    for each in given:
        for source, place in each.places.items():
            places[source] = place if places.get(source, place) == place else Provenance(token)
    return Along(
        edges=frozenset().union(*[each.edges for each in given]),
        mask=token if len(masks) > 1 else next(iter(masks), None),
        within=covers.pop() if len(covers) == 1 else None,
        straight=all(each.straight for each in given),
        zero=all(each.zero for each in given),
        by_hand=any(each.by_hand for each in given),
        places=places,
        holds=max([each.holds for each in given], default=Holds.NEVER),
        varies=any(each.varies for each in given),
        is_mask=any(each.is_mask for each in given),
        summed=any(each.summed for each in given),
        scanned=bool(masks) and all(each.scanned for each in given if each.edges),
        outlasted=any(each.outlasted for each in given),
    )


def _either(token: Token, given: list[Along]) -> Along:
    """Of a lane that is a lane of any one of these."""
    along, holds = _together(token, given), {each.holds for each in given}
    blanks = {each.blank for each in given if each.holds is not Holds.ALWAYS}
    return replace(
        along,
        mask=token if along.edges else None,
        within=None,
        holds=holds.pop() if len(holds) == 1 else Holds.SOMETIMES,
        blank=blanks.pop() if len(blanks) == 1 else None,
    )


def _mentions(key: object, nodes: Container[ir.Node]) -> bool:
    if isinstance(key, tuple):
        return any(_mentions(part, nodes) for part in key)
    return isinstance(key, ir.Node) and key in nodes
