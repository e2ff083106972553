"""A stage's accesses as rows of memory, and the loops that put those rows in a queue."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from permutile.codegen.cpu import traffic
from permutile.codegen.cpu.loops import clipped, nest
from permutile.codegen.cpu.shapes import run_axes
from permutile.codegen.emitter import Emitter
from permutile.codegen.microtile import room, weighted
from permutile.codegen.values import I64, Val
from permutile.ir.nodes import Array
from permutile.lower import orders
from permutile.lower import stages as s
from permutile.lower.layouts import contiguous_axes
from permutile.targets import LINE
from permutile.view import Shape

MIN_DRAINED_RUN = 2 * LINE  # a shorter row may hold no whole line
MAX_ROWS = 4096  # bounds the queues


class Rows(NamedTuple):
    """An access as runs of memory."""

    access: s.Access
    box: Shape
    run_axes: Shape  # fastest first, as are the next
    row_axes: Shape
    run_bytes: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.box[axis] for axis in self.row_axes)

    @property
    def line_bytes(self) -> int:
        """Of all the lines that the rows may touch."""
        return self.count * (self.run_bytes + LINE)


def fetched_rows(access: s.Access, box: Shape, order: Shape) -> Rows | None:
    """For a load worth prefetching, and whose place in the next item is known ahead. Rows come in `order`."""
    if not isinstance(access.memory, Array) or not orders.is_major(access, box):
        return None
    if any(isinstance(node, s.Local | s.Read | s.Pick) for node in s.postorder(access.scalars)):
        return None
    axes, span = run_axes(access, box)
    rows = Rows(access, box, axes, tuple(a for a in order if a in access.order[len(axes) :]), span)
    return rows if rows.count <= MAX_ROWS else None


def drained_rows(stage: s.Stage) -> Rows | None:
    if not stage.final or len(stage.sink.order) < len(stage.box):
        return None
    axes, elements = contiguous_axes(stage.sink, stage.box)
    rows = Rows(stage.sink, stage.box, axes, stage.sink.order[len(axes) :], elements * stage.sink.itemsize)
    return rows if rows.run_bytes >= MIN_DRAINED_RUN and rows.count <= MAX_ROWS else None


def scratch_strides(rows: Rows) -> tuple[Shape, int]:
    """A block's strides in scratch, and its bytes. An odd number of lines a row avoids cache conflicts."""
    strides = [stride.scale for stride in rows.access.strides]
    size = (-(-rows.run_bytes // LINE) + 1 | 1) * LINE
    for axis in rows.row_axes:
        strides[axis], size = size, size * rows.box[axis]
    return tuple(strides), size + LINE


def _whole(emitter: Emitter, rows: Rows) -> tuple[list[Val], list[Val]]:
    return [emitter.b.i64(0)] * len(rows.box), clipped(emitter, rows.access, rows.box)


@contextmanager
def _each_row(
    emitter: Emitter, rows: Rows, starts: list[Val], stops: list[Val]
) -> Iterator[tuple[list[Val], Val]]:
    """Yields the first point and the address of each row between these corners."""
    access, base = rows.access, emitter.base(rows.access)
    with nest(starts, stops, (1,) * len(stops), rows.row_axes) as point:
        axes = (*rows.run_axes, *rows.row_axes)
        yield point, sum((point[axis] * emitter.stride(access.strides[axis], I64) for axis in axes), base)


@contextmanager
def each_written_row(
    emitter: Emitter, rows: Rows, starts: list[Val], stops: list[Val], nbytes: Val
) -> Iterator[tuple[list[Val], Val, Val]]:
    """Also yields how many of the row's `nbytes` are inside the limits, and skips it if none is."""
    b, access = emitter.b, rows.access
    with _each_row(emitter, rows, starts, stops) as (point, first):
        for limit in access.limits:
            left = room(emitter, limit, point)
            weight = limit.weights[rows.run_axes[-1]] if rows.run_axes else 0
            if weight:
                inside = b.minimum((left + (weight - 1)) // weight, rows.box[rows.run_axes[-1]])
                nbytes = b.minimum(nbytes, inside * access.strides[rows.run_axes[-1]].scale)
            else:
                nbytes = b.select(left > 0, nbytes, 0)
        with b.when(nbytes > 0):
            yield point, first, nbytes


def queue_fetch(emitter: Emitter, queue: traffic.Fetch, rows: Rows) -> None:
    starts, counts = _whole(emitter, rows)
    with _each_row(emitter, rows, starts, counts) as (_, first):
        nbytes = emitter.b.i64(rows.access.itemsize)
        for axis in rows.run_axes:
            scale = rows.access.strides[axis].scale
            reach = emitter.b.maximum(counts[axis] - 1, 0) * abs(scale)
            first, nbytes = first - reach if scale < 0 else first, nbytes + reach
        queue.add(first, nbytes)


def queue_drain(emitter: Emitter, queue: traffic.Drain, rows: Rows, block: Val) -> None:
    b, (starts, stops) = emitter.b, _whole(emitter, rows)
    with each_written_row(emitter, rows, starts, stops, b.i64(rows.run_bytes)) as (point, first, nbytes):
        queue.add(first, nbytes, block + weighted(point, scratch_strides(rows)[0], b.i64(0)))
