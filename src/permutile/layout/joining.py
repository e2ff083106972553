"""`concatenate` and `stack`: each array moves into its own part of the result."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from permutile.arrays.lists import as_array
from permutile.axes import index, split
from permutile.dispatch.operation import Result
from permutile.dtypes import DType, as_dtype, check_cast
from permutile.errors import ArgumentError, UnsupportedError
from permutile.kernel.arguments import OutputView
from permutile.layout import index_kernels
from permutile.layout.assembly import (
    Design,
    Step,
    as_axis,
    assemble,
    cut,
    kernel_step,
    normalise_axis,
    with_axis,
)
from permutile.layout.canonical import as_bits, simplify, simplify_move
from permutile.layout.parcels import Parcel, copy_steps
from permutile.layout.tiles import SHORT_RUN, is_on_gpu, machine_for, run_alike, with_whole_axes
from permutile.runtime.launch import Prepared
from permutile.schedule.tiling import FITTED_BYTES, choose_tile
from permutile.symbols import example_view
from permutile.view import Shape, View

# Each array is an argument of these kernels, and adds to the time that they compile.
MOST_INTERLEAVED, MOST_BY_TURNS = 16, 8


def join(arrays: Any, axis: Any, stacks: bool, out: Any, dtype: Any) -> Any:
    axis = None if axis is None and not stacks else as_axis(axis)
    return assemble(_design, (axis, stacks, dtype), list(map(as_array, arrays)), out)


def joined_shape(shapes: Sequence[Shape], axis: int | None, stacks: bool) -> Shape:
    if not shapes:
        raise ArgumentError(f"need at least one array to {'stack' if stacks else 'concatenate'}")
    if axis is None:
        return (sum(map(math.prod, shapes)),)
    first = shapes[0]
    if not (first or stacks):
        raise ArgumentError("arrays of rank 0 cannot be concatenated: use stack")
    axis = normalise_axis(axis, len(first) + stacks)
    after = axis + (not stacks)
    for place, shape in enumerate(shapes):
        if len(shape) != len(first) or shape[:axis] != first[:axis] or shape[after:] != first[after:]:
            rule = "have the same shape" if stacks else f"agree on every axis but axis {axis}"
            raise ArgumentError(
                f"the arrays must {rule}, but array 0 has {first} and array {place} has {shape}"
            )
    return (*first[:axis], len(shapes) if stacks else sum(shape[axis] for shape in shapes), *first[after:])


def joined_dtype(dtypes: Sequence[DType], spec: Any) -> DType:
    distinct = list(dict.fromkeys(dtypes))
    try:
        common = spec if spec is not None else np.result_type(*distinct) if distinct[1:] else distinct[0]
    except TypeError:
        raise UnsupportedError(f"{' and '.join(map(str, distinct))} have no common dtype") from None
    target = as_dtype(common)
    for dtype in distinct:
        check_cast(dtype, target)
    return target


def _design(views: Sequence[View], axis: int | None, stacks: bool, dtype: Any) -> Design:
    shape = joined_shape([view.shape for view in views], axis, stacks)
    result = Result(shape, joined_dtype([view.dtype for view in views], dtype), views[0].device)
    if axis is None:
        return Design(result, functools.partial(_flat_steps, views))
    axis %= len(shape)
    sources = [with_axis(view, axis) for view in views] if stacks else views
    return Design(result, functools.partial(joining_steps, sources, axis))


def _flat_steps(sources: Sequence[View], output: View) -> Sequence[Step]:
    starts = itertools.accumulate([math.prod(source.shape) for source in sources], initial=0)
    return copy_steps(
        [
            Parcel(split(cut(output, 0, start, math.prod(source.shape)), source.shape), place, source)
            for place, (source, start) in enumerate(zip(sources, starts, strict=False))
        ]
    )


def joining_steps(sources: Sequence[View], axis: int, output: View) -> Sequence[Step]:
    filled = {place: source for place, source in enumerate(sources) if source.shape[axis]}
    # With a launch for each array, short runs would have each line of the output written several times.
    is_woven = output.shape[axis] * abs(output.strides[axis]) <= SHORT_RUN * len(filled)
    if is_woven and 1 < len(filled) <= MOST_INTERLEAVED and output.nbytes >= FITTED_BYTES:
        return [kernel_step(_prepare_interleave, output, filled, (), axis)]
    if _suits_turns(list(filled.values()), output):
        count, (first, *_) = len(filled), filled.values()
        step = first.shape[axis] * output.strides[axis]
        slices = with_axis(cut(output, axis, 0, first.shape[axis]), 0, count, step)
        return [kernel_step(_prepare_turns, slices, filled)]
    starts = itertools.accumulate([source.shape[axis] for source in filled.values()], initial=0)
    return copy_steps(
        [
            Parcel(cut(output, axis, start, source.shape[axis]), place, source)
            for (place, source), start in zip(filled.items(), starts, strict=False)
        ]
    )


def _suits_turns(sources: Sequence[View], output: View) -> bool:
    """A GPU idles for some microseconds between launches, so a few large arrays that lie alike share one.

    Transpositions do not, since only a kernel with a single store gets halos.
    """
    return (
        is_on_gpu(output)
        and 1 < len(sources) <= MOST_BY_TURNS
        and output.nbytes >= FITTED_BYTES
        and len({source._replace(pointer=0) for source in sources}) == 1
        and run_alike(sources[0], output._replace(shape=sources[0].shape))
    )


def _prepare_turns(target: View, sources: Sequence[View], _: Any) -> Prepared:
    """The target's first axis leads from one source's part to the next."""
    views, step = [index(target, 0), *sources], target.strides[0]
    # The next part stands beside the first, so that a word is aligned in every part.
    views.append(views[0]._replace(pointer=target.pointer + step))
    is_move = target.dtype == sources[0].dtype
    first, *inputs, _ = simplify_move(views, machine_for(target)) if is_move else simplify(views)
    tile = choose_tile([example_view(first), example_view(inputs[0])], machine_for(first))
    output = OutputView(with_axis(first, 0, len(inputs), step), (1, *tile))
    return index_kernels.by_turns.prepare([output, *inputs])


def _prepare_interleave(target: View, sources: Sequence[View], _: Any, axis: int) -> Prepared:
    views = as_bits([target, *sources])
    others = simplify([cut(view, axis, 0, 1) for view in views])
    place = sum(stride > abs(target.strides[axis]) for stride in others[0].strides)
    output, *inputs = [
        with_axis(rest, place, int(view.shape[axis]), view.strides[axis])
        for rest, view in zip(others, views, strict=True)
    ]
    # To the choice of a tile, the arrays are like the slices of one that lie far apart.
    rest = example_view(others[1])
    stacked = with_axis(rest, place, output.shape[place], 1 << 40)
    tile = choose_tile([example_view(output), stacked], machine_for(output))
    extents = tuple([view.shape[place] for view in inputs])
    arguments = [OutputView(output, with_whole_axes(tile, {place: output.shape[place]})), *inputs]
    return index_kernels.interleave.prepare(arguments, axis=place, extents=extents)
