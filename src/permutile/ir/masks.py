"""Makes the mask of a value's lanes that are past an edge, from operations that the IR already has.

Where a lane mixes padding with data from another tile, no mask is right. Then this asks for a check that the
launch has no such lane.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping

from permutile.axes import pick
from permutile.dtypes import BOOL, INT32, INT64, kind, unsigned
from permutile.ir import build
from permutile.ir import nodes as ir
from permutile.ir.edges import ABSORBING, Along, Axis, Edge, Edges, Holds, sources
from permutile.ir.integers import range_of
from permutile.ir.mixing import Mixing, lanes_inside
from permutile.ir.queries import Answering, Group
from permutile.view import Shape

_PROBLEM = (
    "lanes past the edge of {array} on axis {axis} are mixed with data from another of its tiles, and then "
    "reduced, scanned, sorted or scattered. "
    "Say what they hold with pad=, mask them with tl.where, or use tiles that divide the extent."
)


class Masks(Mixing):
    """Makes masks, and the checks that they need. Neither is in any body yet.

    Attributes:
        checks: For an operation, what has to be checked before it for the new values to be right.
    """

    def __init__(
        self,
        edges: Edges,
        definition: Callable[[ir.Value], ir.Value],
        groups: Mapping[ir.Value, Group],
        loops: Mapping[ir.Node, ir.Variable],
        numbers: "itertools.count[int]",
    ) -> None:
        super().__init__(edges, definition, groups, loops)
        self.checks: dict[tuple[ir.Value, Axis], ir.CheckValue] = {}
        self._numbers = numbers

    def past(self, value: ir.Value, axes: Iterable[Axis]) -> ir.Value | None:
        """A bool tile that broadcasts to the value: the lanes past an edge on these axes. None if none is."""
        return any_of(self._answer((self._past, value, axis, False)) for axis in axes)

    def _past(self, value: ir.Value, axis: Axis, only_felt: bool) -> Answering:
        """The mask has the value's rank, and the extent 1 on axes along which it does not vary.

        `only_felt` spares the lanes whose value the kernel's own masks have made irrelevant.
        """
        along = self._edges.along(value, axis)
        if not along.edges:
            return None
        node = self._definition(value)
        if isinstance(node, ir.Variable):
            compact = along.straight and axis is not None and not only_felt
            shape = _only(value.shape, axis) if compact else value.shape
            query = self._past, value, axis, only_felt
            return (yield from self._shadow(query, shape, BOOL, lambda _: None, False))
        if isinstance(node, ir.Load):
            assert axis is not None
            count = build.apply("minimum", lanes_inside(Edge(node, axis)), node.shape[axis])
            # Any lane's position fits int32, which takes half the registers of int64.
            lanes = build.cast(ir.Iota(_only(node.shape, axis), INT64, axis), INT32)
            return build.apply("greater_equal", lanes, build.cast(count, INT32))
        if isinstance(node, ir.Apply) and (rivals := self._edges.rivals(node, axis)):
            yield from self._rule_out(node, axis, rivals, along)
            if along.by_hand:
                unmixed = yield from self._mixes_nothing(node, axis, rivals)
                mask = unmixed and (yield from self._inherited(node, axis, only_felt))
                return mask and build.both(mask, unmixed)
            if rivals == along.edges:
                return None
        return (yield from self._inherited(node, axis, only_felt))

    def _inherited(self, node: ir.Value, axis: Axis, only_felt: bool) -> Answering:
        """An operation's mask, from those of its operands."""
        masks, seen = [], set[Hashable]()
        for operand, own in sources(node, axis):
            key = self._edges.along(operand, own).mask
            is_repeated = (
                isinstance(node, ir.Apply) and node.function != "where" and not only_felt and key in seen
            )
            masks.append(None if is_repeated else (yield self._past, operand, own, only_felt))
            seen.add(key)
        if not any(masks):
            return None
        match node:
            case ir.Apply(function="where"):
                sides = [build.constant(False, BOOL) if mask is None else mask for mask in masks[1:]]
                return any_of(
                    [masks[0], build.apply("where", node.operands[0], *sides) if any(masks[1:]) else None]
                )
            case ir.Apply() if only_felt and node.function in ABSORBING:
                pairs = zip(masks, reversed(node.operands), reversed(masks), strict=True)
                return any_of(
                    build.both(mask, _lets_through(node.function, other)) if mask and not others else mask
                    for mask, other, others in pairs
                )
            case ir.Dot():
                rank = len(node.shape)
                inner = [rank - 1] * (axis != rank - 1) + [rank - 2] * (axis != rank - 2)
                return any_of(mask and _all_along(mask, k) for mask, k in zip(masks, inner, strict=True))
            case ir.Take():
                return any_of([masks[0] and _taken(node, masks[0]), masks[1]])
            case ir.Concatenate():
                return _joined(node, [part for part, _ in sources(node, axis)], masks)
        mask = any_of(masks)
        assert mask is not None
        return moved_mask(node, mask) if isinstance(node, ir.Unary) else mask

    def _rule_out(self, node: ir.Apply, axis: Axis, rivals: frozenset[Edge], along: Along) -> Answering:
        """Asks for checks that no lane mixes padding with data here."""
        edges = sorted(rivals, key=lambda edge: (edge.bound[0].number, edge.bound[1]))
        if along.by_hand:  # only the running kernel can tell whether its own mask covers the padding
            masks = []
            for operand in node.operands:
                masks.append((yield self._past, operand, axis, True))
            if (mask := any_of(masks)) is not None:
                found = ir.Reduce((), unsigned(1), build.cast(mask, unsigned(1)), "maximum", _all_axes(mask))
                self._check((node, axis), found if mask.shape else found.source, 0, edges[0])
            return
        for edge in edges:
            spare = build.apply("subtract", lanes_inside(edge), edge.load.shape[edge.axis])
            self._check(edge, spare, range_of(INT64)[1], edge)

    def _check(
        self, key: tuple[ir.Value, Axis], value: ir.Value, most: int, edge: Edge, problem: str = _PROBLEM
    ) -> None:
        problem = problem.format(array=edge.load.array.name, axis=edge.axis)
        self.checks[key] = ir.CheckValue(
            value,
            "within",
            (0, most),
            next(self._numbers),
            problem,
            kind="padding",
            location=edge.load.location,
        )

    def _holds(self, value: ir.Value, axis: Axis) -> Answering:
        """A bool scalar: whether the lanes hold loaded data by now."""
        holds = self._edges.along(value, axis).holds
        if holds is not Holds.SOMETIMES:
            return build.constant(holds is Holds.ALWAYS, BOOL)
        node = self._definition(value)
        if isinstance(node, ir.Variable):
            return (yield from self._shadow((self._holds, value, axis), (), BOOL, lambda _: None))
        flags = []
        for lanes in sources(node, axis):
            flags.append((yield self._holds, *lanes))
        if (
            isinstance(node, ir.Apply)
            and node.function == "where"
            and not self._edges.varies(node.operands[0])
        ):
            ones = (1,) * len(node.shape)
            first = ir.Slice(ones, BOOL, node.operands[0], (0,) * len(ones), ones)
            return build.apply("where", build.reshape(first, ()), *flags[1:])
        return any_of(flags)


def _lets_through(function: str, operand: ir.Value) -> ir.Value:
    """The lanes in which one of ABSORBING still depends on its other operand."""
    if function == "bitwise_or" or (function == "add" and operand.dtype == BOOL):
        return build.apply("not_equal", build.apply("invert", operand), 0)
    if function in ("multiply", "bitwise_and"):
        return build.apply("not_equal", operand, 0)
    if kind(operand.dtype) == "float":
        return build.apply("less", build.apply("abs", operand), math.inf)
    return build.constant(True, BOOL)


def any_of(masks: Iterable[ir.Value | None]) -> ir.Value | None:
    result = None
    for mask in dict.fromkeys(filter(None, masks)):
        result = mask if result is None else build.apply("bitwise_or", result, mask)
    return result


def _only(shape: Shape, axis: Axis) -> Shape:
    return tuple(extent if own == axis else 1 for own, extent in enumerate(shape))


def _all_axes(value: ir.Value) -> Shape:
    return tuple(range(len(value.shape)))


def _all_along(mask: ir.Value, axis: int) -> ir.Value:
    """The axis stays, with the extent 1."""
    before, after = mask.shape[:axis], mask.shape[axis + 1 :]
    return build.reshape(
        moved_mask(ir.Reduce(before + after, BOOL, mask, "minimum", (axis,)), mask), (*before, 1, *after)
    )


def _taken(node: ir.Take, mask: ir.Value) -> ir.Value:
    if mask.shape[node.axis] == 1:
        return mask
    return ir.Take(node.shape, BOOL, build.broadcast(mask, node.source.shape), node.index, node.axis)


def _joined(node: ir.Concatenate, owners: list[ir.Value], masks: list[ir.Value | None]) -> ir.Value:
    parts = []
    for part in node.parts:
        mask = any_of(mask for owner, mask in zip(owners, masks, strict=True) if owner is part)
        parts.append(build.broadcast(mask or build.constant(False, BOOL), part.shape))
    return ir.Concatenate(node.shape, BOOL, tuple(parts), node.axis)


def moved_mask(node: ir.Unary, mask: ir.Value) -> ir.Value:
    """The mask of an operation's result, from that of its operand."""
    match node:
        case ir.Permute():
            return ir.Permute(pick(mask.shape, node.axes), BOOL, mask, node.axes)
        case ir.Broadcast():
            return build.reshape(mask, (1,) * (len(node.shape) - len(mask.shape)) + mask.shape)
        case ir.Slice():
            long = [extent > 1 for extent in mask.shape]
            shape = tuple(extent if varies else 1 for extent, varies in zip(node.shape, long, strict=True))
            starts = tuple(start * varies for start, varies in zip(node.starts, long, strict=True))
            return ir.Slice(shape, BOOL, mask, starts, node.steps)
        case ir.Reshape():
            varies = [any(mask.shape[own or 0] > 1 for _, own in sources(node, a)) for a in _all_axes(node)]
            shape = tuple(extent if flag else 1 for extent, flag in zip(node.shape, varies, strict=True))
            if math.prod(shape) == math.prod(mask.shape):
                return build.reshape(mask, shape)
            return build.reshape(build.broadcast(mask, node.source.shape), node.shape)
        case ir.Reduce():  # a result is past the edge if all that it folds is
            shape = tuple(extent for axis, extent in enumerate(mask.shape) if axis not in node.axes)
            if math.prod(shape) == math.prod(mask.shape):
                return build.reshape(mask, shape)
            return build.cast(
                ir.Reduce(shape, unsigned(1), build.cast(mask, unsigned(1)), "minimum", node.axes), BOOL
            )
    return mask
