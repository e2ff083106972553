"""What the host can compute before a launch: preconditions, and the exact range of simple indices."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from permutile.errors import ArgumentError, PreconditionError
from permutile.ir import nodes as ir
from permutile.ir.integers import OPERATIONS, constant_of, is_integer, range_of, wrap
from permutile.ir.source import located
from permutile.view import Shape

EXPRESSION_LIMIT = 256  # operations in one expression, written out as a tree; it bounds time and recursion

_ARGUMENTS = (ir.Scalar, ir.Extent, ir.GridExtent)
_KEEPING_EVERY_LANE = (ir.Broadcast, ir.Reshape, ir.Permute)

# Each operator's text and how tightly it binds.
_INFIX = {
    "bitwise_or": ("|", 2),
    "bitwise_xor": ("^", 3),
    "bitwise_and": ("&", 4),
    **{name: (text, 1) for name, text in (("equal", "=="), ("less", "<"), ("greater", ">"))},
    **{
        name: (text, 1) for name, text in (("not_equal", "!="), ("less_equal", "<="), ("greater_equal", ">="))
    },
    **{name: (text, 5) for name, text in (("left_shift", "<<"), ("right_shift", ">>"))},
    **{name: (text, 6) for name, text in (("add", "+"), ("subtract", "-"))},
    **{name: (text, 7) for name, text in (("multiply", "*"), ("floor_divide", "//"), ("remainder", "%"))},
}


def _tree(value: ir.Value) -> Iterator[ir.Value]:
    """An expression's values, from left to right and once per use."""
    pending = [value]
    while pending:
        value = pending.pop()
        yield value
        pending += reversed(ir.operands(value))


def _is_small(value: ir.Value) -> bool:
    return next(itertools.islice(_tree(value), EXPRESSION_LIMIT, None), None) is None


def is_host_operation(value: ir.Value) -> bool:
    """Whether the host can compute this value once it has its operands."""
    if isinstance(value, ir.Apply):
        return value.function in OPERATIONS and is_integer(value.dtype)
    return isinstance(value, (ir.Constant, ir.Cast, *_ARGUMENTS, *_KEEPING_EVERY_LANE)) and is_integer(
        value.dtype
    )


def is_uniform(value: ir.Value) -> bool:
    """Whether an integer follows from extents, scalar arguments and constants alone."""
    return _is_small(value) and all(is_host_operation(part) for part in _tree(value))


def reads_scalars(value: ir.Value) -> bool:
    return any(isinstance(part, ir.Scalar) for part in _tree(value))


def _positions(value: ir.Value) -> list[ir.BlockIndex | ir.Iota]:
    return [part for part in _tree(value) if isinstance(part, ir.BlockIndex | ir.Iota)]


def has_exact_range(index: ir.Value) -> bool:
    """Whether `Host.extremes` knows the least and greatest value that an index takes in a launch.

    That needs independent positions, each used once, under operations that keep or reverse their order.
    """
    if not _is_small(index) or not _is_monotonic(index):
        return False
    sources = [part.axis if isinstance(part, ir.BlockIndex) else "lane" for part in _positions(index)]
    return len(set(sources)) == len(sources)


def _is_monotonic(value: ir.Value, *, gapless: bool = False) -> bool:
    """With `gapless`, the value must also take every integer between its extremes."""
    if isinstance(value, ir.BlockIndex | ir.Iota) or is_uniform(value):
        return True
    match value:
        case ir.Unary() if isinstance(value, _KEEPING_EVERY_LANE):
            return _is_monotonic(value.source, gapless=gapless)
        case ir.Apply(function="add" | "subtract" | "negative" | "minimum" | "maximum"):
            return all(_is_monotonic(operand, gapless=gapless) for operand in value.operands)
        case ir.Apply(function="multiply") if not gapless:
            return all(_is_monotonic(operand) for operand in value.operands)
        case ir.Apply(function="floor_divide" | "remainder", operands=(dividend, divisor)):
            if value.function == "remainder":  # a run of integers wraps round once, which leaves a gap
                return not gapless and is_uniform(divisor) and _is_monotonic(dividend, gapless=True)
            return is_uniform(divisor) and _is_monotonic(dividend, gapless=gapless)
    return False


def describe(value: ir.Value, context: int = 0) -> str:
    """A uniform value as the user would write it."""
    match value:
        case ir.Constant():
            return str(constant_of(value))
        case ir.Scalar():
            return value.name
        case ir.Extent():
            return f"{value.array.name}.shape[{value.axis}]"
        case ir.GridExtent():
            return f"tl.grid()[{value.axis}]"
        case ir.Unary():
            return describe(value.source, context)
        case ir.Apply(operands=(left, right)) if value.function in _INFIX:
            symbol, binding = _INFIX[value.function]
            text = f"{describe(left, binding)} {symbol} {describe(right, binding + 1)}"
            return f"({text})" if binding < context else text
    assert isinstance(value, ir.Apply)
    name = {"negative": "-", "invert": "~"}.get(value.function, value.function)
    return f"{name}({', '.join(describe(operand) for operand in value.operands)})"


class Host:
    """The arguments of one launch."""

    def __init__(
        self, name: str, arrays: Sequence[ir.Array], shapes: Sequence[Shape], scalars: Sequence[Any]
    ):
        self.name, self.shapes, self.scalars = name, shapes, scalars
        self.grid: Shape = ()
        for array in arrays:
            if array.tile_shape is not None:
                pairs = zip(shapes[array.number], array.tile_shape, strict=True)
                self.grid = tuple([-(-extent // tile) for extent, tile in pairs])
                break

    def evaluate(self, value: ir.Value, positions: dict[ir.Value, int] | None = None) -> int:
        match value:
            case ir.Apply():
                operands = [self.evaluate(operand, positions) for operand in value.operands]
                return wrap(OPERATIONS[value.function](*operands), value.dtype)
            case ir.Constant():
                return constant_of(value)
            case ir.Extent():
                return self.shapes[value.array.number][value.axis]
            case ir.Scalar():
                return int(self.scalars[value.number])
            case ir.GridExtent():
                return self.grid[value.axis]
            case ir.Unary():
                source = self.evaluate(value.source, positions)
                return int(source != 0) if value.dtype.kind == "b" else wrap(source, value.dtype)
        assert positions is not None
        return positions[value]

    def require(self, fact: ir.Value, location: ir.Location | None) -> None:
        if self.evaluate(fact):
            return
        if isinstance(fact, ir.Apply) and fact.function == "bitwise_and":
            for part in fact.operands:
                self.require(part, location)
        values = {describe(part): self.evaluate(part) for part in _tree(fact) if isinstance(part, _ARGUMENTS)}
        found = ", ".join(f"{text} is {number}" for text, number in values.items())
        raise PreconditionError(
            located(location, f"{self.name}: {describe(fact)} failed: {found or 'always'}")
        )

    def require_broadcast(self, load: ir.Load) -> None:
        """Refuses a `load_like` whose input does not broadcast to the output."""
        assert load.like is not None
        own, wanted = self.shapes[load.array.number], self.shapes[load.like.number]
        pairs = zip(load.axes, wanted, strict=True)
        if any(axis is not None and own[axis] not in (1, extent) for axis, extent in pairs):
            shape = tuple(own[axis] for axis in load.axes if axis is not None)
            message = (
                f"{self.name}: {load.array.name} of shape {shape} does not broadcast to "
                f"{load.like.name} of shape {tuple(wanted)}"
            )
            raise ArgumentError(located(load.location, message))

    def stray_index(self, index: ir.Value, limit: int) -> int | None:
        """A value outside `range(limit)` that an index with an exact range takes in this launch."""
        try:
            candidates: Iterator[int] = iter(self._extremes(index))
        except OverflowError:  # wrapping scrambles the order, and nearly always strays at once
            candidates = self._every_value(index, _positions(index), {})
        return next((number for number in candidates if not 0 <= number < limit), None)

    def _count(self, position: ir.BlockIndex | ir.Iota) -> int:
        return (position.shape or self.grid)[position.axis]

    def _every_value(
        self, index: ir.Value, free: list[ir.BlockIndex | ir.Iota], fixed: dict[ir.Value, int]
    ) -> Iterator[int]:
        if not free:
            yield self.evaluate(index, fixed)
            return
        for number in range(self._count(free[0])):
            yield from self._every_value(index, free[1:], fixed | {free[0]: number})

    def _extremes(self, value: ir.Value) -> tuple[int, int]:
        if isinstance(value, ir.BlockIndex | ir.Iota):
            return 0, self._count(value) - 1
        if not _positions(value):
            return (self.evaluate(value),) * 2
        ranges = [self._extremes(operand) for operand in ir.operands(value)]
        if not isinstance(value, ir.Apply):
            return ranges[0]
        if value.function == "remainder":
            (low, high), (divisor, _) = ranges
            if divisor and low // divisor != high // divisor:
                return (0, divisor - 1) if divisor > 0 else (divisor + 1, 0)
        corners = [OPERATIONS[value.function](*corner) for corner in itertools.product(*ranges)]
        if min(corners) < range_of(value.dtype)[0] or max(corners) > range_of(value.dtype)[1]:
            raise OverflowError
        return min(corners), max(corners)
