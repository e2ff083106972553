"""Fuses the tile operations behind a value into one expression over a box."""

import itertools
import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeAlias

from permutile.dtypes import BOOL, INT64
from permutile.ir import nodes
from permutile.lower import affine
from permutile.lower import stages as s
from permutile.lower.affine import Affine, Index
from permutile.lower.variant import Variant, WordName
from permutile.view import Shape

BUFFER_ALIGNMENT = 64  # a cache line, and a multiple of every vector

# A value that one expression needs at more indices than this is computed once, into a buffer.
MAX_GROWTH = 16
# Every lane of an interleaving computes all of its parts.
MAX_INTERLEAVED = 4
# A reduction of so few lanes, such as a pixel's channels or a pooling window, can be written out in full.
MAX_UNROLLED_FOLD = 16

_Lane: TypeAlias = tuple[nodes.Value, Index]


@dataclass
class Keep(Exception):
    """This value cannot be fused, and needs a buffer."""

    value: nodes.Value


@dataclass
class Sprawl(Keep):
    """Fusing this value would multiply the code of the whole that it is part of."""

    whole: nodes.Value


@dataclass
class CutAt(Exception):
    """The box spans parts of this concatenation."""

    value: nodes.Concatenate
    cut: affine.Cut


def buffer_access(buffer: s.Buffer, itemsize: int, flat: Affine) -> s.Access:
    start = flat.start * itemsize
    strides = tuple(s.Stride(weight * itemsize) for weight in flat.weights)
    return s.Access(
        buffer, itemsize, s.integer(start), strides, (), BUFFER_ALIGNMENT, start % BUFFER_ALIGNMENT
    )


def _coordinate(lane: Affine) -> s.Expr:
    return (
        s.plus(s.Coordinate(INT64, lane.weights), lane.start) if any(lane.weights) else s.integer(lane.start)
    )


def _interleaves(value: nodes.Concatenate) -> bool:
    """A stage for each part would store single elements, so such lanes choose among the parts instead."""
    return value.axis == len(value.shape) - 1 and len(value.parts) == value.shape[-1] <= MAX_INTERLEAVED


def is_short(reduction: nodes.Reduce) -> bool:
    return math.prod(reduction.source.shape[axis] for axis in reduction.axes) <= MAX_UNROLLED_FOLD


class Fuser:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        self.buffers: dict[nodes.Value, s.Buffer] = {}
        self.scalars: dict[nodes.Value, s.Expr] = {}
        self.output_reads: list[_Lane] = []  # fused since the list was last cleared
        self._words: dict[WordName, s.Word] = {}
        self._bounds: dict[tuple[s.Expr, s.Expr, int, int], s.Expr] = {}

    def scalar(self, value: nodes.Value) -> s.Expr:
        return self.scalars.get(value) or self.express(value, (), ())

    def express(self, value: nodes.Value, index: Index, box: Shape) -> s.Expr:
        """Runs `_step` as a recursion that keeps its own stack."""
        done: dict[_Lane, s.Expr] = {}
        uses: dict[nodes.Value, int] = {}
        stack = [((value, index), self._step(value, index, box))]
        answer: s.Expr | None = None
        while stack:
            lane, steps = stack[-1]
            try:
                wanted = steps.send(answer)  # type: ignore[arg-type]
            except StopIteration as finished:
                answer = done[lane] = finished.value
                stack.pop()
                continue
            answer = done.get(wanted)
            if answer is None:
                source = wanted[0]
                uses[source] = uses.get(source, 0) + 1
                if (
                    uses[source] > MAX_GROWTH
                    and isinstance(source, nodes.Apply | nodes.Reduce)
                    and source not in self.buffers
                ):
                    raise Sprawl(source, value)
                stack.append((wanted, self._step(*wanted, box)))
        return done[value, index]

    def _step(self, value: nodes.Value, index: Index, box: Shape) -> Generator[_Lane, s.Expr, s.Expr]:
        if value in self.scalars:
            return self.scalars[value]
        if value in self.buffers:
            return self._read(value, affine.flatten(index, value.shape, box))
        match value:
            case nodes.Apply():
                operands = []
                for operand in value.operands:
                    operands.append((yield operand, index))
                return s.Compute(value.dtype, value.function, operands=tuple(operands))
            case nodes.Cast():
                return s.Convert(value.dtype, operands=((yield value.source, index),))
            case nodes.Bitcast():
                return s.Reinterpret(value.dtype, operands=((yield value.source, index),))
            case nodes.Permute():
                return (yield value.source, tuple(index[value.axes.index(k)] for k in range(len(index))))
            case nodes.Slice():
                lanes = zip(index, value.steps, value.starts, strict=True)
                return (yield value.source, tuple(lane.scaled(step, start) for lane, step, start in lanes))
            case nodes.Broadcast():
                matched = zip(index[len(index) - len(value.source.shape) :], value.source.shape, strict=True)
                return (yield value.source, tuple(lane if n > 1 else affine.zero(box) for lane, n in matched))
            case nodes.Reshape():
                flat = affine.flatten(index, value.shape, box)
                if value.source in self.buffers:
                    return self._read(value.source, flat)
                digits = affine.unflatten(flat, value.source.shape, box)
                if digits is None:
                    raise Keep(value.source)
                return (yield value.source, digits)
            case nodes.Concatenate() if _interleaves(value) and any(index[-1].weights):
                position, parts = _coordinate(index[-1]), []
                for part in value.parts:
                    parts.append((yield part, (*index[:-1], affine.zero(box))))
                chosen = parts.pop()
                for number, other in enumerate(parts):
                    here = s.Compute(BOOL, "equal", operands=(position, s.integer(number)))
                    chosen = s.Compute(value.dtype, "where", operands=(here, other, chosen))
                return chosen
            case nodes.Concatenate():
                axis = value.axis
                try:
                    number, lane = affine.locate(index[axis], [part.shape[axis] for part in value.parts], box)
                except affine.Cut as cut:
                    raise CutAt(value, cut) from None
                return (yield value.parts[number], (*index[:axis], lane, *index[axis + 1 :]))
            case nodes.Reduce():
                return (yield from self._unrolled(value, index, box))
            case nodes.Iota():
                return _coordinate(index[value.axis])
            case nodes.Load():
                if value.array.tile_shape is not None:
                    self.output_reads.append((value, index))
                access = self.access(value, index, box)
                pad = ((yield value.pad, ()),) if access.limits else ()
                return s.Read(value.dtype, access, operands=pad)
            case nodes.Gather():
                indices = []
                for tile in value.indices:
                    indices.append((yield tile, index))
                return self._pick(value, (*indices, (yield value.pad, ())))
        return self._leaf(value)

    def _unrolled(self, value: nodes.Reduce, index: Index, box: Shape) -> Generator[_Lane, s.Expr, s.Expr]:
        kept = iter(index)
        choices = [
            [affine.zero(box).scaled(1, k) for k in range(extent)] if axis in value.axes else [next(kept)]
            for axis, extent in enumerate(value.source.shape)
        ]
        first, *others = itertools.product(*choices)
        total = yield value.source, first
        for lane in others:
            total = s.Compute(value.dtype, value.function, operands=(total, (yield value.source, lane)))
        return total

    def _leaf(self, value: nodes.Value) -> s.Expr:
        match value:
            case nodes.Constant():
                return s.Literal(value.dtype, value.data)
            case nodes.Scalar():
                return s.Argument(value.dtype, value.number)
            case nodes.Extent():
                return self._extent(value.array, value.axis)
            case nodes.BlockIndex():
                return s.Place(INT64, value.axis) if value.axis in self.variant.block_order else s.integer(0)
            case nodes.GridExtent():
                return (
                    self._word("grid", 0, value.axis)
                    if value.axis in self.variant.block_order
                    else s.integer(1)
                )
        raise AssertionError(f"{type(value).__name__} has neither a buffer nor a local")

    def _read(self, value: nodes.Value, flat: Affine) -> s.Read:
        return s.Read(value.dtype, buffer_access(self.buffers[value], value.dtype.itemsize, flat))

    def _word(self, kind: str, array: int, axis: int) -> s.Word:
        name = (kind, array, axis)
        rank = self.variant.layouts[array].ranks[axis] if kind == "stride" else 0
        return self._words.setdefault(name, s.Word(INT64, self.variant.words[name], rank))

    def _extent(self, array: nodes.Array, axis: int) -> s.Expr:
        extent = self.variant.layout(array).extents[axis]
        return self._word("extent", array.number, axis) if extent is None else s.integer(extent)

    def _stride(self, array: nodes.Array, axis: int | None) -> s.Stride:
        if axis is None:
            return s.Stride(0)
        stride = self.variant.layout(array).strides[axis]
        return s.Stride(1, self._word("stride", array.number, axis)) if stride is None else s.Stride(stride)

    def _pick(self, gather: nodes.Gather, operands: tuple[s.Expr, ...]) -> s.Pick:
        array, layout = gather.array, self.variant.layout(gather.array)
        strides = tuple(self._stride(array, axis) for axis in range(array.ndim))
        extents = tuple(self._extent(array, axis) for axis in range(array.ndim))
        align = math.gcd(layout.modulus, layout.phase, *(stride for stride in layout.strides if stride))
        return s.Pick(gather.dtype, array, strides, extents, gather.masked, align, operands=operands)

    def access(self, node: nodes.Load | nodes.Store, index: Index, box: Shape) -> s.Access:
        array, layout = node.array, self.variant.layout(node.array)
        if isinstance(node, nodes.Load):
            axes, tile, like = node.axes, node.shape, node.like
        else:
            axes, tile, like = tuple(range(array.ndim)), node.value.shape, array
        offset: s.Expr = s.integer(0)
        strides, limits = [s.Stride(0)] * len(box), []
        modulus, phase = layout.modulus, layout.phase
        for k, (axis, lane) in enumerate(zip(axes, index, strict=True)):
            # The edge that counts is that of the output which the array is broadcast to, if there is one.
            edge_array, edge_axis = (like, k) if like or axis is None else (array, axis)
            assert edge_array is not None
            edge = self.variant.layout(edge_array)
            fixed, stride = edge.extents[edge_axis], self._stride(array, axis)
            single = fixed is not None and fixed <= tile[k]
            block = s.integer(0) if single else self.scalar(node.index[k])
            offset = s.plus(offset, s.times(s.plus(s.times(block, tile[k]), lane.start), stride))
            if stride.word is None:
                phase += lane.start * stride.scale
                modulus = math.gcd(modulus, 0 if single else tile[k] * stride.scale)
            for box_axis in s.nonzero(lane.weights):
                strides[box_axis] = stride.times(lane.weights[box_axis])
            if fixed is not None and single:
                if lane.range(box)[1] >= fixed:
                    limits.append(s.Limit(lane.weights, s.integer(fixed - lane.start)))
            elif node.masked[k] and lane.range(box)[1] > 0:
                bound = self._bound(self._extent(edge_array, edge_axis), block, tile[k], lane.start)
                # An array not broadcast along the axis has the edge's extent, and may know more of it.
                multiple = max(edge.multiples[edge_axis], 1 if axis is None else layout.multiples[axis])
                limits.append(s.Limit(lane.weights, bound, math.gcd(multiple, tile[k], lane.start)))
        itemsize = array.dtype.itemsize
        return s.Access(array, itemsize, offset, tuple(strides), tuple(limits), modulus, phase % modulus)

    def _bound(self, extent: s.Expr, block: s.Expr, tile: int, start: int) -> s.Expr:
        """Equal bounds are one object, so that a load's limit can be seen to be its store's."""
        return self._bounds.setdefault(
            (extent, block, tile, start), s.plus(extent, s.plus(s.times(block, -tile), -start))
        )
