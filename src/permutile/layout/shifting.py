"""`pad` and `roll`. Both shift an array within the result, and differ in what fills the rest.

Either one kernel computes the index of every element, or plain moves copy all but the borders.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from permutile.arrays import borrow, view
from permutile.arrays.lists import as_array
from permutile.axes import as_integers, split
from permutile.dispatch.operation import Result
from permutile.dtypes import DType, after_cast, kind
from permutile.errors import ArgumentError, UnsupportedError
from permutile.kernel.arguments import OutputView, ScatteredView
from permutile.layout import index_kernels
from permutile.layout.assembly import (
    Design,
    Step,
    as_axis,
    assemble,
    cut,
    flattenable,
    is_flat,
    kernel_step,
    move_step,
    normalise_axis,
)
from permutile.layout.canonical import WIDEST_WORD, as_bits, memory_order
from permutile.layout.copies import copy
from permutile.layout.creation import fill
from permutile.layout.elements import element_bytes
from permutile.layout.tiles import (
    blocks_over,
    is_on_gpu,
    machine_for,
    run_alike,
    tile_beside,
    with_whole_axes,
)
from permutile.runtime.launch import Prepared
from permutile.schedule.cpu_costs import WHOLE_AXES_BYTES
from permutile.schedule.tiling import FITTED_BYTES
from permutile.view import Shape, View

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
FEW_ELEMENTS = 1 << 14  # Up to here, one launch that computes each index is quicker than several moves.
SHORTEST_MOVED = {"cpu": 16, "cuda": 512}  # The same holds for rows of up to so many bytes.
# A tile may hold short shifted axes whole, and rearrange them in registers. Its code grows with the lanes of
# those axes, and with the number of pieces that they are cut into, so both are limited.
MOST_RESPREAD, MOST_RUNS = 128, 16
# A CPU has loops over such a tile, so it can take whole planes of short rows too.
SHORT_ROW_BYTES, PLANE_BYTES = 512, 64 << 10
MOST_ROLLED_AXES = 5  # Each doubles the number of moves.

Pairs: TypeAlias = tuple[tuple[Any, Any], ...]  # for each axis: before it, and after it


def pad(x: Any, pad_width: Any, mode: Any, constant_values: Any, out: Any, dtype: Any) -> Any:
    x = as_array(x)
    source = borrow(x).view
    target = after_cast(source.dtype, dtype)
    widths, values = pad_arguments(len(source.shape), target, pad_width, mode, constant_values)
    return pad_by_pairs(x, widths, mode, values, out, target)


def pad_by_pairs(x: Any, widths: Pairs, mode: str, values: Pairs, out: Any, dtype: DType) -> Any:
    return assemble(_pad_design, (widths, mode, values, dtype), (x,), out)


def pad_arguments(rank: int, dtype: DType, pad_width: Any, mode: Any, values: Any) -> tuple[Pairs, Pairs]:
    """The widths, and the bytes of the constants."""
    if not isinstance(mode, str) or mode not in MODES:
        raise ArgumentError(f"mode '{mode}' is not supported: the modes are {', '.join(MODES)}")
    if isinstance(pad_width, dict):
        named = {
            normalise_axis(as_axis(axis), rank): _pairs(each, 1, "pad_width")[0]
            for axis, each in pad_width.items()
        }
        pad_width = [named.get(axis, (0, 0)) for axis in range(rank)]
    widths: Any = tuple(map(as_integers, _pairs(pad_width, rank, "pad_width")))
    if None in widths:
        raise UnsupportedError(f"`pad_width` must be of integral type, not {pad_width!r}")
    if any(min(pair) < 0 for pair in widths):
        raise ArgumentError(f"pad_width is {pad_width!r}, but a border's index can't contain negative values")
    if type(values) is int and values == 0:  # In any dtype, that is zero bytes.
        return widths, ((bytes(dtype.itemsize),) * 2,) * rank
    if mode != "constant":
        raise ArgumentError(f"unsupported keyword arguments for mode '{mode}': constant_values")
    pairs = _pairs(values, rank, "constant_values")
    return widths, tuple([(element_bytes(a, dtype), element_bytes(b, dtype)) for a, b in pairs])


def _pairs(given: Any, rank: int, name: str) -> Pairs:
    """Broadcasts to a pair for each axis. Each item keeps its own type, which an array would not let it."""
    if not isinstance(given, list | tuple | np.ndarray):
        return ((given, given),) * rank
    if (
        type(given) is tuple
        and len(given) == rank
        and all(
            type(pair) is tuple and len(pair) == 2 and type(pair[0]) is type(pair[1]) is int for pair in given
        )
    ):
        return given  # The usual form is spared an array, which takes longer than a launch.
    try:
        items = given if isinstance(given, np.ndarray) else np.array(given, object)
        return tuple(map(tuple, np.broadcast_to(items, (rank, 2)))) if rank else ()
    except ValueError:
        raise ArgumentError(
            f"operands could not be broadcast together: {name} needs a pair for each of {rank} axes"
        ) from None


def padded_shape(shape: Shape, widths: Pairs, mode: str) -> Shape:
    if len(shape) != len(widths):
        raise ArgumentError(f"pad has widths for {len(widths)} axes, and the array has shape {shape}")
    for axis, (extent, pair) in enumerate(zip(shape, widths, strict=True)):
        if mode != "constant" and any(pair) and extent == 0:
            raise ArgumentError(f"can't extend empty axis {axis} using modes other than 'constant'")
    return tuple([before + extent + after for extent, (before, after) in zip(shape, widths, strict=True)])


def _pad_design(views: Sequence[View], widths: Pairs, mode: str, values: Pairs, dtype: DType) -> Design:
    (source,) = views
    result = Result(padded_shape(source.shape, widths, mode), dtype, source.device)
    return Design(result, functools.partial(_pad_steps, source, widths, mode, values))


def _pad_steps(source: View, widths: Pairs, mode: str, values: Pairs, output: View) -> list[Step]:
    shifts, dtype = [before for before, _ in widths], output.dtype
    moved = [axis for axis, pair in enumerate(widths) if any(pair)]
    used = {values[axis][side] for axis in moved for side in (0, 1) if widths[axis][side]}
    if moved and source.nbytes and (len(used) == 1 or mode != "constant"):
        is_word = dtype.isnative and dtype.itemsize <= WIDEST_WORD and kind(dtype) != "opaque"
        value = (
            [np.frombuffer(used.pop(), as_bits([output, source])[0].dtype)[0]] if mode == "constant" else []
        )
        if (is_word or not value) and (step := _respread_step(output, source, shifts, mode, value)):
            return [step]
        if not value and _suits_one_launch(output, source, moved, mode):
            return [_extend_step(output, source, shifts, mode)]
        if value and is_word and dtype == source.dtype and _suits_one_launch(output, source, moved, mode):
            target, source, shifts = _merged(output, source, shifts, mode)
            return [kernel_step(_prepare_window, target, {0: source}, (*value, *shifts))]
    steps: list[Step] = []
    for axis in reversed(moved):  # As in NumPy, a corner has the constant of its last axis.
        (before, after), extent = widths[axis], source.shape[axis]
        for start, width, value in (0, before, values[axis][0]), (before + extent, after, values[axis][1]):
            border, shifts[axis] = cut(output, axis, start, width), before - start
            if border.nbytes and mode == "constant":
                steps.append(functools.partial(_fill_part, border, np.ndarray((), dtype, value)))
            elif border.nbytes:
                steps.append(_extend_step(border, source, shifts, mode))
        output, shifts[axis] = cut(output, axis, before, extent), 0
    return [move_step(output, 0, source), *steps] if source.nbytes else steps


def _fill_part(part: View, value: Any, inputs: Sequence[Any], out: Any) -> None:
    whole = view(out)
    fill(whole._with_view(part._replace(pointer=whole._view.pointer + part.pointer)), value)


def _suits_one_launch(output: View, source: View, moved: Sequence[int], mode: str) -> bool:
    """Whether one kernel that computes every index beats a move and a launch for each border.

    On a GPU it does at any size, if it has enough bytes for each index. A constant needs only a window, which
    is cheaper than the other modes' gather and can also transpose.
    """
    run = min(output.shape[axis] * abs(output.strides[axis]) for axis in moved)
    if math.prod(output.shape) <= FEW_ELEMENTS or run <= SHORTEST_MOVED[machine_for(output).target.kind]:
        return True
    size = output.dtype.itemsize
    return is_on_gpu(output) and (
        size >= 2 if mode == "constant" else size >= 4 and run_alike(output, source)
    )


def _merged(target: View, source: View, shifts: Sequence[int], mode: str) -> tuple[View, View, list[int]]:
    """In the target's order. An axis that is not shifted joins the one before it, where the mode allows."""
    axes: list[tuple[int, int, int, int, int]] = []
    for axis in memory_order(target):
        extents, strides = (
            (target.shape[axis], source.shape[axis]),
            (target.strides[axis], source.strides[axis]),
        )
        stays, n = extents[0] == extents[1] and not shifts[axis], extents[0]
        if stays and n == 1:
            continue
        if axes and stays and axes[-1][2:4] == (strides[0] * n, strides[1] * n):
            to, start, _, _, shift = axes[-1]
            if mode in ("constant", "wrap") or (to == start and not shift):
                axes[-1] = (to * n, start * n, *strides, shift * n)
                continue
        axes.append((*extents, *strides, shifts[axis]))
    to_shape, shape, to_strides, from_strides, merged = zip(*axes, strict=True)
    target = target._replace(shape=to_shape, strides=to_strides)
    return target, source._replace(shape=shape, strides=from_strides), list(merged)


def _modes(target: View, source: View, shifts: Sequence[int], mode: str) -> tuple[str | None, ...]:
    axes = zip(target.shape, source.shape, shifts, strict=True)
    return tuple([mode if shift or to != start else None for to, start, shift in axes])


def _extend_step(target: View, source: View, shifts: Sequence[int], mode: str) -> Step:
    target, source, shifts = _merged(target, source, shifts, mode)
    axes = zip(target.shape, source.shape, shifts, strict=True)
    is_near = all(shift < extent and to - shift < 2 * extent for to, extent, shift in axes)
    modes = _modes(target, source, shifts, mode)
    return kernel_step(_prepare_extend, target, {0: source}, shifts, modes, is_near)


def _respread_step(
    target: View, source: View, shifts: Sequence[int], mode: str, value: Sequence[Any]
) -> Step | None:
    """Where the shifted axes are short, a tile holds them whole, and its lanes change places in registers.

    That compiles their extents and shifts in, which only a large array repays.
    """
    target, source, shifts = _merged(target, source, shifts, mode)
    modes = _modes(target, source, shifts, mode)
    lanes = math.prod(n for n, own in zip(target.shape, modes, strict=True) if own)
    inner = 1 if modes[-1] else target.shape[-1]
    is_small = max(lanes, inner) <= MOST_RESPREAD and target.nbytes >= FITTED_BYTES
    if not (any(modes[-2:]) and (is_small or _has_short_rows(target, lanes, bool(modes[-1])))):
        return None
    axes = zip(target.shape, source.shape, shifts, modes, strict=True)
    runs = tuple([own and (extent, *_runs(to, extent, shift, own)) for to, extent, shift, own in axes])
    if math.prod(len(axis) - 1 for axis in runs if axis) > MOST_RUNS:
        return None
    return kernel_step(_prepare_respread, target, {0: source}, value, runs)


def _has_short_rows(target: View, lanes: int, shifts_last: bool) -> bool:
    """Whether a CPU's very large result has small planes. Each border would fetch most of its lines again."""
    size = target.dtype.itemsize
    is_short = shifts_last and target.shape[-1] * size <= SHORT_ROW_BYTES and lanes * size <= PLANE_BYTES
    return is_short and target.nbytes >= WHOLE_AXES_BYTES and not is_on_gpu(target)


def _runs(padded: int, extent: int, shift: int, mode: Any) -> list[Any]:
    """An axis of the result, as the bounds of slices of the source's, and as counts of the constant."""
    if mode == "constant":
        return [run for run in (shift, (0, extent), padded - extent - shift) if run]
    indices = np.pad(np.arange(extent), (shift, padded), mode)[:padded]
    return [(int(x[0]), int(x[-1]) + 1) for x in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)]


def _prepare_respread(target: View, sources: Sequence[View], value: Sequence[Any], runs: Any) -> Prepared:
    target, source = as_bits([target, *sources])
    whole = {k: int(target.shape[k]) for k, axis in enumerate(runs) if axis}
    source = source._replace(shape=tuple([int(n) if k in whole else n for k, n in enumerate(source.shape)]))
    output = OutputView(target, with_whole_axes(tile_beside(target, source), whole))
    return index_kernels.respread.prepare([output, source, *value], runs=runs)


def _prepare_window(target: View, sources: Sequence[View], scalars: Sequence[Any]) -> Prepared:
    target, source = as_bits([target, *sources])
    return index_kernels.window.prepare([OutputView(target, tile_beside(target, source)), source, *scalars])


def _prepare_extend(
    target: View, sources: Sequence[View], shifts: Sequence[int], modes: Any, is_near: bool
) -> Prepared:
    target, source = as_bits([target, *sources])
    arguments = [OutputView(target, tile_beside(target, source)), source, *shifts]
    return index_kernels.extend.prepare(arguments, modes=modes, is_near=is_near)


def unpad(x: Any, widths: Pairs, mode: str, dtype: DType) -> Any:
    """The transpose of `pad`: each element of a border is added to the one that it was a copy of."""
    return assemble(_unpad_design, (widths, mode, dtype), (x,), None)


def unpadded_shape(padded: Shape, widths: Pairs, mode: str) -> Shape:
    shape = tuple([extent - sum(pair) for extent, pair in zip(padded, widths, strict=True)])
    if mode not in MODES[1:] or any(n < 0 for n in (*shape, *itertools.chain(*widths))):
        raise ArgumentError(f"shape {padded} is no result of a pad by {widths} in mode {mode!r}")
    padded_shape(shape, widths, mode)
    return shape


def _unpad_design(views: Sequence[View], widths: Pairs, mode: str, dtype: DType) -> Design:
    (padded,) = views
    shape = unpadded_shape(padded.shape, widths, mode)

    def steps(output: View) -> list[Step]:
        rest, shifts, folds = padded, [before for before, _ in widths], []
        for axis, (before, after) in enumerate(widths):
            for start, width in (0, before), (before + shape[axis], after):
                if width:
                    shifts[axis] = before - start
                    border, target, moves = _merged(cut(rest, axis, start, width), output, shifts, mode)
                    modes = _modes(border, target, moves, mode)
                    folds.append(kernel_step(_prepare_fold, target, {0: border}, moves, modes))
            rest, shifts[axis] = cut(rest, axis, before, shape[axis]), 0
        return [move_step(output, 0, rest), *folds]

    return Design(Result(shape, dtype, padded.device), steps)


def _prepare_fold(target: View, sources: Sequence[View], shifts: Sequence[int], modes: Any) -> Prepared:
    (source,) = sources
    arguments = [
        blocks_over(source, tile_beside(source, target)),
        ScatteredView(target, "add"),
        source,
        *shifts,
    ]
    return index_kernels.fold_back.prepare(arguments, modes=modes)


def roll(x: Any, shift: Any, axis: Any, out: Any, dtype: Any) -> Any:
    shifts, axes = roll_arguments(shift, axis)
    x = as_array(x)
    if axes is None:
        x = flattenable(x)
        if out is not None and not is_flat(out):
            rolled = borrow(result := roll(x, shifts, None, None, dtype)).view
            Result(rolled.shape, rolled.dtype, rolled.device).check(borrow(out, write=True).view)
            return copy(result, out, None, None)
    return assemble(_roll_design, (shifts, axes, dtype), (x,), out)


def roll_arguments(shift: Any, axis: Any) -> tuple[Shape, Shape | None]:
    """As many shifts as axes. With no axis there is one shift."""
    shifts, axes = as_integers(shift), None if axis is None else as_integers(axis)
    if shifts is None or (axes is None and axis is not None):
        raise ArgumentError(f"shift and axis are integers or sequences of them, not {shift!r} and {axis!r}")
    if axes is None:
        return (sum(shifts),), None
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ArgumentError(f"shift {shifts} and axis {axes} differ in length")
    return shifts * len(axes) if len(shifts) == 1 else shifts, axes * len(shifts) if len(axes) == 1 else axes


def _roll_design(views: Sequence[View], shifts: Shape, axes: Shape | None, dtype: Any) -> Design:
    (source,) = views
    totals = [0] * (1 if axes is None else len(source.shape))
    for shift, axis in zip(shifts, (0,) if axes is None else axes, strict=True):
        totals[normalise_axis(axis, len(totals))] += shift

    def steps(output: View) -> list[Step]:
        pair = [split(view, (math.prod(view.shape),)) if axes is None else view for view in (output, source)]
        return _roll_steps(
            pair[0], pair[1], [total % n for total, n in zip(totals, pair[0].shape, strict=True)]
        )

    return Design(Result(source.shape, after_cast(source.dtype, dtype), source.device), steps)


def _roll_steps(output: View, source: View, shifts: Sequence[int]) -> list[Step]:
    moved = [axis for axis, shift in enumerate(shifts) if shift]
    if moved and (step := _respread_step(output, source, shifts, "wrap", ())):
        return [step]
    if moved and (_suits_one_launch(output, source, moved, "wrap") or len(moved) > MOST_ROLLED_AXES):
        return [_extend_step(output, source, shifts, "wrap")]
    boxes = [(output, source)]
    for axis in moved:
        shift, rest = shifts[axis], output.shape[axis] - shifts[axis]
        boxes = [
            (cut(target, axis, to, extent), cut(part, axis, start, extent))
            for target, part in boxes
            for to, start, extent in ((0, rest, shift), (shift, 0, rest))
        ]
    return [move_step(target, 0, part) for target, part in boxes]
