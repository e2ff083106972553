"""Moves an array from one file to another through two buffers: one is read while the other is written."""

import functools
import math
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import permutile as pt
from permutile import axes
from permutile.arrays.host import NumpyArray
from permutile.cli.files.blocks import Box, boxes, choose_block, fastest_first, runs, shortest_run, whole
from permutile.cli.files.chunks import ChunkedSide
from permutile.cli.files.contents import ChunkedStorage, FlatStorage, Storage, dense_view, failing_to
from permutile.cli.files.digits import digits_of, unchanged
from permutile.cli.files.jobs import Job
from permutile.cli.files.output import CALL_BYTES, write_at
from permutile.cli.files.progress import Workspace
from permutile.dtypes import DType
from permutile.errors import ArgumentError
from permutile.layout.patterns import Recipe
from permutile.view import Shape, View

SETTLE_BYTES = 16 << 20  # A flat output is told of what is final in ranges of at least this size.
# A system call for each run this short costs more than a second pass over the data does.
SHORT_RUN_BYTES = 512
SCRATCH_GAIN = 4  # A second pass has to make the runs this many times as long.


def flat_output(descriptor: int, offset: int, job: Job, workspace: Workspace) -> FlatStorage:
    flush = functools.partial(workspace.flusher.start, descriptor)
    return FlatStorage(descriptor, dense_view(offset, job.shape, job.dtype), flush)


def transfer(path: Path, job: Job, target: Storage, workspace: Workspace) -> None:
    """Does a job, whose array is in the file at `path`. A flat target is in C order."""
    with job.array.open(workspace) as source:
        if job.nbytes:
            _Move(path, job.array.shape, job.recipe, job.from_dtype, job.dtype, workspace).run(source, target)


class _FlatSide:
    overhead = 0

    def __init__(self, descriptor: int, view: View, path: Path, workspace: Workspace) -> None:
        self._descriptor, self._view, self._path, self._workspace = descriptor, view, path, workspace
        self.grain = (1,) * len(view.shape)

    def read(self, block: Box, out: NumpyArray) -> None:
        for offset, run in self._runs(block, out):
            while run:
                count = os.preadv(self._descriptor, [run[:CALL_BYTES]], offset)
                if not count:
                    raise ArgumentError(f"{self._path} was truncated while it was being read")
                run, offset = run[count:], offset + count

    def write(self, block: Box, values: NumpyArray) -> None:
        for offset, run in self._runs(block, values):
            write_at(self._descriptor, run, offset)
        self._workspace.advance(values.nbytes)

    def _runs(self, block: Box, values: NumpyArray) -> Iterator[tuple[int, memoryview]]:
        """Each run's offset in the file, and its place in `values`, which holds the runs back to back."""
        length, offsets = runs(axes.index(self._view, block))
        memory = values.ravel("K").view(np.uint8).data
        for number, offset in enumerate(offsets):
            yield offset, memory[number * length : (number + 1) * length]


_Side = _FlatSide | ChunkedSide


class _Route(NamedTuple):
    reader: _Side
    writer: _Side
    views: list[View]
    block: Shape
    run_bytes: int  # of the shortest run in a flat file


@dataclass
class _Move:
    path: Path
    shape: Shape
    recipe: Recipe
    from_dtype: DType
    dtype: DType
    workspace: Workspace

    def run(self, source: Storage, target: Storage) -> None:
        route = self._route(source, target)
        if route is None or self._gains_by_scratch(route, source, target):
            return self._run_through_scratch(source, target)
        self._pump(route, target)

    def _route(self, source: Storage, target: Storage) -> _Route | None:
        """None if no block of whole chunks fits in memory."""
        views = self._views(source, target)
        reader, writer = self._sides(source, target, views)
        grain = tuple(map(min, map(math.lcm, reader.grain, writer.grain), views[0].shape))
        room = self.workspace.memory - reader.overhead - writer.overhead
        most_elements = room // (self.from_dtype.itemsize + self.dtype.itemsize)
        if math.prod(grain) > most_elements:
            return None
        flat = [
            view if isinstance(side, _FlatSide) else None
            for view, side in zip(views, (reader, writer), strict=True)
        ]
        block = choose_block(flat[0], flat[1], most_elements, grain)
        return _Route(reader, writer, views, block, shortest_run(flat, block))

    def _gains_by_scratch(self, route: _Route, source: Storage, target: Storage) -> bool:
        """Whole chunks can cut the other file into tiny runs, as when time series become one chunk a day."""
        if route.run_bytes >= SHORT_RUN_BYTES or type(source) is type(target):
            return False
        first, between, second = self._passes(source, descriptor=-1)  # Nothing is read or written yet.
        detour = first._route(source, between), second._route(between, target)
        return all(leg and leg.run_bytes >= SCRATCH_GAIN * route.run_bytes for leg in detour)

    def _views(self, source: Storage, target: Storage) -> list[View]:
        """Both sides under one shape. A chunked one is described as if it lay in C order."""
        stored = (
            source.view if isinstance(source, FlatStorage) else dense_view(0, self.shape, self.from_dtype)
        )
        moved = axes.transpose(axes.split(stored, self.recipe.split), self.recipe.axes)
        moved = axes.transpose(moved, [axis for axis, extent in enumerate(moved.shape) if extent > 1])
        result = dense_view(
            target.view.pointer if isinstance(target, FlatStorage) else 0, moved.shape, self.dtype
        )
        views = [moved._replace(dtype=self.from_dtype), result]
        if self.from_dtype == self.dtype:  # As raw bytes, a record keeps its padding.
            views = [view._replace(dtype=np.dtype(f"V{view.dtype.itemsize}")) for view in views]
        return (
            axes.merge(views)
            if isinstance(source, FlatStorage) and isinstance(target, FlatStorage)
            else views
        )

    def _sides(self, source: Storage, target: Storage, views: list[View]) -> list[_Side]:
        digits = digits_of(self.shape, self.recipe)
        return [
            _FlatSide(storage.descriptor, view, self.path, self.workspace)
            if isinstance(storage, FlatStorage)
            else ChunkedSide(storage, digits.shape, groups, self.workspace)
            for storage, view, groups in zip(
                (source, target), views, (digits.source, digits.target), strict=True
            )
        ]

    def _passes(self, source: Storage, descriptor: int) -> tuple["_Move", FlatStorage, "_Move"]:
        """Two moves and the flat file between them. The one that unpacks or packs chunks reorders nothing."""
        unpacking = isinstance(source, ChunkedStorage)
        shape, dtype = (self.shape, self.from_dtype) if unpacking else (self.recipe.final, self.dtype)
        plain = _Move(self.path, shape, unchanged(shape), dtype, dtype, self.workspace)
        between = FlatStorage(descriptor, dense_view(0, shape, dtype))
        return (plain, between, self) if unpacking else (self, between, plain)

    def _run_through_scratch(self, source: Storage, target: Storage) -> None:
        """Each chunk is still read once and written once, however the two sides' chunks cross."""
        with self.workspace.scratch() as descriptor:
            first, between, second = self._passes(source, descriptor)
            assert first != second or type(source) is type(target) is ChunkedStorage, "--memory was checked"
            self.workspace.expect(between.view.nbytes)
            first.run(source, between)
            second.run(between, target)

    def _pump(self, route: _Route, target: Storage) -> None:
        reader, writer, views, block, _ = route
        incoming, outgoing = (np.empty(math.prod(block) * view.dtype.itemsize, np.uint8) for view in views)
        cast = None if self.from_dtype == self.dtype else self.dtype
        settle = target.settle if isinstance(target, FlatStorage) else None
        settled = views[1].pointer
        with ThreadPoolExecutor(1) as writing_thread, ThreadPoolExecutor(1) as settling_thread:
            writing: Future[None] | None = None
            settling: Future[None] | None = None
            for box in boxes(whole(views[0].shape), block):
                source_part, target_part = (axes.index(view, box) for view in views)
                values, moved = _packed(incoming, source_part), _packed(outgoing, target_part)
                with failing_to("read", self.path):
                    reader.read(box, values)
                _finish(writing)
                pt.copy(values, out=moved, dtype=cast)
                writing = writing_thread.submit(writer.write, box, moved)
                # Blocks go in C order, so all that lies before this one is final.
                if settle and target_part.pointer - settled >= SETTLE_BYTES:
                    _finish(settling)
                    settling = settling_thread.submit(settle, settled, target_part.pointer)
                    settled = target_part.pointer
            _finish(writing)
            _finish(settling)
        if settle:
            settle(settled, views[1].pointer + views[1].nbytes)


def _finish(work: Future[None] | None) -> None:
    if work:
        work.result()


def _packed(buffer: NumpyArray, part: View) -> NumpyArray:
    """A block whose runs lie back to back in the buffer, with the axes of `part`."""
    order = tuple(reversed(fastest_first(part)))
    packed = buffer[: part.nbytes].view(part.dtype).reshape(axes.pick(part.shape, order))
    return packed.transpose(axes.inverse_axes(order))
