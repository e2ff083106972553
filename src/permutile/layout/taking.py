"""`take`, and its transpose."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from permutile.arrays import as_numpy, borrow
from permutile.arrays.lists import as_array
from permutile.axes import split, transpose
from permutile.dispatch.operation import Result
from permutile.dtypes import DType, after_cast, kind, unsigned
from permutile.errors import ArgumentError, BoundsError, UnsupportedError
from permutile.kernel.arguments import OutputView, ScatteredView
from permutile.layout import index_kernels
from permutile.layout.assembly import (
    Design,
    Step,
    as_axis,
    assemble,
    flattenable,
    kernel_step,
    normalise_axis,
    with_axis,
)
from permutile.layout.canonical import WIDEST_WORD, as_bits, simplify
from permutile.layout.copies import copy
from permutile.layout.creation import fill
from permutile.layout.tiles import blocks_over, is_on_gpu, tile_beside
from permutile.runtime.launch import Prepared
from permutile.schedule.tiling import VECTOR_BYTES
from permutile.view import Shape, View, alignment


def take(x: Any, indices: Any, axis: Any, out: Any, dtype: Any) -> Any:
    x, indices = as_array(x), as_indices(indices)
    x, axis = (flattenable(x), None) if axis is None else (x, as_axis(axis))
    lent = borrow(indices)
    is_checked = lent.view.device == "cpu" and not lent.adapter.defer
    if is_checked:
        source = borrow(x).view
        taken_shape(source.shape, lent.view.shape, lent.view.dtype, axis)
        _check_range(as_numpy(lent.view), source.shape, axis)
    return assemble(_design, (axis, dtype, not is_checked), (x, _beside(x, indices)), out)


def _beside(x: Any, indices: Any) -> Any:
    """Indices on the host are copied to the GPU that holds `x`."""
    table, lent = borrow(x), borrow(indices)
    if table.view.device == "cpu" or lent.view.device != "cpu" or lent.adapter.defer:
        return indices
    return copy(indices, table.adapter.empty(lent.view.shape, lent.view.dtype, table.view.device), None, None)


def as_indices(indices: Any) -> Any:
    array = as_array(indices)
    return array.astype(np.int64) if array is not indices and not array.size else array


def _check_range(indices: Any, shape: Shape, axis: int | None) -> None:
    """A check in the kernel would come after other rows have been written."""
    extent = math.prod(shape) if axis is None else (shape or (1,))[axis]
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -extent <= index < extent:
            raise BoundsError(f"index {index} is out of bounds for axis {axis or 0} with size {extent}")


def taken_shape(shape: Shape, indices: Shape, index_dtype: DType, axis: int | None) -> Shape:
    if kind(index_dtype) not in ("int", "uint", "bool"):
        raise UnsupportedError(f"the indices of take must be integers, not {index_dtype}")
    if axis is None:
        return tuple(indices)
    axis = normalise_axis(axis, len(shape) or 1)
    return (*shape[:axis], *indices, *shape[axis + 1 :])


def _with_table_axis(table: View, axis: int | None) -> tuple[View, int]:
    if axis is None or not table.shape:
        return split(table, (math.prod(table.shape),)), 0
    return table, axis % len(table.shape)


def _design(views: Sequence[View], axis: int | None, dtype: Any, checks: bool) -> Design:
    source, indices = views
    shape = taken_shape(source.shape, indices.shape, indices.dtype, axis)

    def steps(output: View) -> list[Step]:
        if not source.nbytes:
            raise BoundsError("cannot do a non-empty take from an empty axis")
        rows, table, chosen, indexed = _simplified(output, *_with_table_axis(source, axis), indices)
        return [kernel_step(_prepare_take, rows, {0: table, 1: chosen}, (), indexed, checks)]

    return Design(Result(shape, after_cast(source.dtype, dtype), source.device), steps)


def _simplified(rows: View, table: View, axis: int, indices: View) -> tuple[View, View, View, Any]:
    """The views as the kernels take them, and which axes of the rows are those of the indices."""
    before, after, count = table.strides[:axis], table.strides[axis + 1 :], len(indices.shape)

    def spread(view: View, strides: Shape) -> View:
        return view._replace(shape=rows.shape, strides=strides)

    # These strides merge as those of a dense array do, and only among the axes of the indices.
    marks = [math.prod(indices.shape[k + 1 :]) for k in range(count)]
    simple, base, chosen, marked = simplify(
        [
            rows,
            spread(table, (*before, *[0] * count, *after)),
            spread(indices, (*[0] * len(before), *indices.strides, *[0] * len(after))),
            spread(indices, (*[0] * len(before), *marks, *[0] * len(after))),
        ]
    )
    indexed = tuple(map(bool, marked.strides))
    others = transpose(base, [k for k, is_indexed in enumerate(indexed) if not is_indexed])
    shape = tuple([n if is_indexed else 1 for n, is_indexed in zip(simple.shape, indexed, strict=True)])
    table = with_axis(others, 0, table.shape[axis], table.strides[axis])
    return simple, table, chosen._replace(shape=shape), indexed


def _tile(rows: View, table: View, indexed: Sequence[bool]) -> Shape:
    others = iter(table.strides[1:])
    strides = tuple([table.strides[0] if is_indexed else next(others) for is_indexed in indexed])
    return tile_beside(rows, table._replace(shape=rows.shape, strides=strides))


def _prepare_take(target: View, sources: Sequence[View], _: Any, indexed: Any, checks: bool) -> Prepared:
    rows, table = as_bits([target, sources[0]])
    size = rows.dtype.itemsize
    if rows.dtype == table.dtype and not indexed[-1] and rows.strides[-1] == table.strides[-1] == size:
        rows, table = _in_words([rows, table])
    arguments = [OutputView(rows, _tile(rows, table, indexed)), table, sources[1]]
    return index_kernels.take.prepare(arguments, indexed=indexed, checks=checks)


def _in_words(views: Sequence[View]) -> list[View]:
    """Recuts the last axis. A GPU gathers element by element, so there a word is as wide as a vector."""
    run, places = views[0].shape[-1] * views[0].dtype.itemsize, [view.pointer for view in views]
    places += [stride for view in views for stride in view.strides[:-1]]
    word = alignment(VECTOR_BYTES, run, *places) if is_on_gpu(views[0]) else alignment(WIDEST_WORD, run)
    dtype = unsigned(word) if word <= WIDEST_WORD else np.dtype(f"V{word}")
    return [
        View(x.pointer, (*x.shape[:-1], run // word), (*x.strides[:-1], word), dtype, x.device) for x in views
    ]


def put_back(rows: Any, indices: Any, axis: int | None, shape: Shape, dtype: DType) -> Any:
    """Zeros of that shape, to which each row is added where `take` would have found it."""
    return assemble(_put_design, (axis, shape, dtype), (rows, _beside(rows, indices)), None)


def _put_design(views: Sequence[View], axis: int | None, shape: Shape, dtype: DType) -> Design:
    source, indices = views
    if source.shape != taken_shape(shape, indices.shape, indices.dtype, axis):
        raise ArgumentError(f"rows of shape {source.shape} were not taken from shape {shape}")

    def steps(output: View) -> list[Step]:
        found: list[Step] = [lambda _, out: fill(out, 0)]
        if source.nbytes:
            rows, table, chosen, indexed = _simplified(source, *_with_table_axis(output, axis), indices)
            found.append(kernel_step(_prepare_put, table, {0: rows, 1: chosen}, (), indexed))
        return found

    return Design(Result(shape, dtype, source.device), steps)


def _prepare_put(table: View, sources: Sequence[View], _: Any, indexed: Any) -> Prepared:
    blocks = blocks_over(sources[0], _tile(sources[0], table, indexed))
    return index_kernels.put_back.prepare([blocks, ScatteredView(table, "add"), *sources], indexed=indexed)
