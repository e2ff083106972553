"""Keeps lanes past an edge out of a fold, such as a sum or a maximum, where no `pad` is named.

It looks through the fold's own operation, so that a loop's total of tiles loses the padding of the last tile
and keeps all the rest. The compiler and the interpreter share this.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from permutile.dtypes import BOOL, POWERS_OF_TWO, UNUSUAL_FLOAT8_NAMES, DType, kind, native
from permutile.ir import build
from permutile.ir import nodes as ir
from permutile.ir.edges import Along, Axis, Holds, axes_of, sources
from permutile.ir.integers import range_of
from permutile.ir.masks import Masks, any_of
from permutile.ir.queries import Answering

Axes: TypeAlias = frozenset[Axis]

_SAME_AS_FOLD = {"add": ("add", "subtract", "negative"), "multiply": ("multiply",)}
_ON_BOOLS = {"bitwise_or": ("add", "maximum"), "bitwise_and": ("multiply", "minimum")}


def identity(function: str, dtype: DType) -> complex:
    """What changes nothing in one of the folds of `Reduce`."""
    if function in ("add", "multiply"):
        return int(function == "multiply")
    if dtype.kind in "biu":
        return range_of(native(dtype))[function == "minimum"]
    far = math.inf if function == "minimum" else -math.inf
    return complex(far, far) if dtype.kind == "c" else far


def neutral(function: str, dtype: DType) -> bytes:
    """The element that leaves every other as it is, also a -0.0, in a fold or a bitwise operation."""
    if function.startswith("bitwise"):
        zero = np.zeros((), dtype)
        return (~zero if function == "bitwise_and" else zero).tobytes()
    number = np.array(identity(function, dtype)).astype(dtype)
    return bytes((-number if function == "add" and dtype.kind not in "biu" else number).tobytes())


class _Parts(NamedTuple):
    """An operation's operands without their padding, and the lanes of its result that are still to go."""

    operands: tuple[ir.Value, ...]
    mask: ir.Value | None


class Padding(Masks):
    def without(self, value: ir.Value, function: str, axes: Iterable[int]) -> ir.Value:
        """What to fold along these axes in the value's place. It is the value, if that is as good."""
        result: ir.Value = self._answer((self._operand_of_fold, value, function, frozenset(axes)))
        return result

    def _operand_of_fold(self, value: ir.Value, function: str, axes: Axes) -> Answering:
        if not any(self._edges.along(value, axis).edges for axis in axes):
            return value
        node = self._definition(value)
        if isinstance(node, ir.Cast) and node.source.dtype == BOOL:  # bools are folded as integers
            source = yield self._without, node.source, function, axes
            return value if source is node.source else replace(node, source=source)
        if function == "maximum" and self._is_magnitude(value):  # some lane inside is at least 0
            facts = {axis: self._edges.along(value, axis) for axis in axes}
            axes = frozenset(
                axis for axis, along in facts.items() if not (along.zero and along.starts_inside)
            )
        return (yield self._without, value, function, axes)

    def _is_magnitude(self, value: ir.Value) -> bool:
        """Whether it is a float that is never below 0, as far as its last operations show."""
        while value.dtype.kind != "c" and kind(value.dtype) == "float":
            if not any(self._edges.along(value, axis).edges for axis in axes_of(value)):
                break
            node = self._definition(value)
            if not isinstance(node, ir.Cast | ir.Permute | ir.Reshape):
                return isinstance(node, ir.Apply) and node.function == "abs"
            value = node.source
        return False

    def _without(self, value: ir.Value, function: str, axes: Axes) -> Answering:
        facts = {axis: self._edges.along(value, axis) for axis in axes}
        ignores_zero = identity(function, value.dtype) == 0
        needed = frozenset(
            a for a, along in facts.items() if along.edges and not (along.zero and ignores_zero)
        )
        if needed != axes:
            return (yield self._without, value, function, needed)
        if not axes:
            return value
        node = self._definition(value)
        if isinstance(node, ir.Variable):
            query = self._without, value, function, axes
            return (yield from self._shadow(query, value.shape, value.dtype, lambda same: same))
        if isinstance(node, ir.Apply) and node.function == "fma" and function == "add":
            return (yield from self._fma_without(value, node, axes))
        if isinstance(node, ir.Reduce) and node.function == function:
            own = frozenset(node.axes)
            wider = own.union(a for axis in axes for _, a in sources(node, axis))
            before = yield self._operand_of_fold, node.source, function, own
            source = yield self._operand_of_fold, node.source, function, wider
            return value if source is before else replace(node, source=source)
        if isinstance(node, ir.Apply) and (total := self._updated_total(node, function, axes)):
            return (yield from self._update_without(value, node, total, function, axes))
        return (yield self._operation_without, value, function, axes, frozenset())

    def _operation_without(self, value: ir.Value, function: str, axes: Axes, unmixed: Axes) -> Answering:
        """`unmixed` are the axes along which the rivals of a `where` have proved to be none."""
        node = self._definition(value)
        if isinstance(node, ir.Apply) and node.function == "where":
            for axis in sorted(axes - unmixed, key=str):
                rivals = self._edges.along(value, axis).by_hand and self._edges.rivals(node, axis)
                if rivals and (condition := (yield from self._mixes_nothing(node, axis, rivals))):
                    yield self._past, value, axis, False  # This asks for the check of the kernel's own mask.
                    by_terms = yield self._operation_without, value, function, axes, unmixed | {axis}
                    as_data = yield self._operation_without, value, function, axes - {axis}, unmixed
                    return build.apply("where", condition, by_terms, as_data)
        operands, mask = yield from self._parts(value, node, function, axes, unmixed)
        if operands and operands != ir.operands(node):
            value = _with_operands(node, operands)
        return self._masked(value, mask, function)

    @staticmethod
    def _masked(value: ir.Value, mask: ir.Value | None, function: str) -> ir.Value:
        return value if mask is None else build.apply("where", mask, identity(function, value.dtype), value)

    def _parts(self, value: ir.Value, node: ir.Value, function: str, axes: Axes, unmixed: Axes) -> Answering:
        given = ir.operands(node)
        inner: list[set[Axis]] = [set() for _ in given]  # for each operand, the axes that are left to it
        masks = []
        for axis in sorted(axes, key=str):
            if isinstance(node, ir.Unary | ir.Concatenate) and _passes_identity(node, function):
                for place, part in enumerate(given):
                    inner[place].update(own for source, own in sources(node, axis) if source is part)
                continue
            places = self._terms(node, function, axis) if isinstance(node, ir.Apply) else ()
            places = (1, 2) if axis in unmixed else places
            if not places:
                masks.append((yield self._past, value, axis, False))
                continue
            assert isinstance(node, ir.Apply)
            for place, operand in enumerate(given):
                if place not in places:
                    masks.append((yield self._past, operand, axis, False))
                    continue
                inner[place].add(axis)
                if len(places) == 2 == len(given):
                    masks.append((yield from self._alone(operand, given[1 - place], function, axis)))
        operands = []
        for operand, left in zip(given, inner, strict=True):
            operands.append((yield self._without, operand, function, frozenset(left)) if left else operand)
        return _Parts(tuple(operands), any_of(masks))

    def _terms(self, node: ir.Apply, function: str, axis: Axis) -> tuple[int, ...]:
        """The operands whose lanes reach the fold as terms of their own. If none do, lanes go as a whole."""
        facts = [self._edges.along(operand, axis) for operand in node.operands]
        if node.function == "where":
            return () if self._edges.rivals(node, axis) else (1, 2)
        if node.function in _SAME_AS_FOLD.get(function, (function,)) or (
            node.dtype == BOOL and function in _ON_BOOLS.get(node.function, ())
        ):
            is_bare = any(
                each.holds is Holds.NEVER and not _is_a_term(each, function, node.dtype) for each in facts
            )
            return () if is_bare else tuple(range(len(facts)))
        if function == "add" and node.function in ("multiply", "divide"):
            scaled = tuple(place for place, each in enumerate(facts) if each.summed)
            return scaled if scaled == (0,) or (scaled == (1,) and node.function == "multiply") else ()
        return ()

    def _alone(self, term: ir.Value, other: ir.Value, function: str, axis: Axis) -> Answering:
        """The term's lanes past an edge, while the other term holds no data: as in `x - mean`, they go."""
        if _is_a_term(self._edges.along(other, axis), function, other.dtype):
            return None
        mask = yield self._past, term, axis, False
        return mask and build.both(mask, build.apply("invert", (yield self._holds, other, axis)))

    def _updated_total(self, node: ir.Apply, function: str, axes: Axes) -> ir.Value | None:
        """The `total` of `where(condition, total + term, total)`, if the operation has that form."""
        for total, update in itertools.permutations(node.operands[1:]) if node.function == "where" else ():
            step = self._definition(update)
            if (
                isinstance(step, ir.Apply)
                and total in step.operands
                and step.function in _SAME_AS_FOLD.get(function, (function,))
                and all(_is_a_term(self._edges.along(total, axis), function, total.dtype) for axis in axes)
            ):
                return total
        return None

    def _update_without(
        self, value: ir.Value, node: ir.Apply, total: ir.Value, function: str, axes: Axes
    ) -> Answering:
        """A lane whose condition is past an edge keeps the total that it had."""
        condition, sides, masks = node.operands[0], [], []
        for side in node.operands[1:]:
            sides.append((yield self._without, side, function, axes))
        for axis in axes:
            masks.append((yield self._past, condition, axis, False))
        if (condition, *sides) != node.operands:
            value = replace(node, operands=(condition, *sides))
        mask = any_of(masks)
        return (
            value
            if mask is None
            else build.apply("where", mask, sides[node.operands[1:].index(total)], value)
        )

    def _fma_without(self, value: ir.Value, node: ir.Apply, axes: Axes) -> Answering:
        """Treats it as a product and a sum, and keeps its one rounding."""
        product = ir.Apply(node.shape, node.dtype, "multiply", node.operands[:2])
        total = ir.Apply(node.shape, node.dtype, "add", (product, node.operands[2]))
        for virtual in product, total:
            self._edges.add(virtual, virtual)
        (term, addend), mask = yield from self._parts(total, total, "add", axes, frozenset())
        dropped = None
        if isinstance(term, ir.Apply) and term.function == "where":
            dropped, _, term = term.operands
        if (*term.operands, addend) != node.operands:
            value = replace(node, operands=(*term.operands, addend))
        if dropped is not None:
            value = build.apply("where", dropped, addend, value)
        return value if mask is None else build.apply("where", mask, 0, value)


def _is_a_term(along: Along, function: str, dtype: DType) -> bool:
    """Whether an operand's lanes count in a fold, or may as well, beside another's that are past an edge."""
    if along.holds is Holds.ALWAYS or along.blank == identity(function, dtype):
        return True
    return function in ("minimum", "maximum") and (not along.varies or along.blank is not None)


def _passes_identity(node: ir.Unary | ir.Concatenate, function: str) -> bool:
    """Whether lanes that hold the fold's identity still do after this operation."""
    if not isinstance(node, ir.Cast):
        return not isinstance(node, ir.Bitcast | ir.Reduce)
    ends = node.source.dtype, node.dtype
    names = {dtype.name for dtype in ends}
    lacking = {"add": [POWERS_OF_TWO], "multiply": []}.get(function, ["float8_e4m3fn", *UNUSUAL_FLOAT8_NAMES])
    has_identity = names.isdisjoint(lacking)
    return has_identity and identity(function, ends[0]) == identity(function, ends[1])


def _with_operands(node: ir.Value, operands: tuple[ir.Value, ...]) -> ir.Value:
    if isinstance(node, ir.Unary):
        return replace(node, source=operands[0])
    if isinstance(node, ir.Concatenate):
        return replace(node, parts=operands)
    assert isinstance(node, ir.Apply)
    return replace(node, operands=operands)
