"""`reduce`. A block owns some elements of the result, and goes through all that reduces to them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from permutile.arrays import borrow
from permutile.arrays.lists import as_array
from permutile.axes import pick, split, transpose
from permutile.dispatch.operation import Result
from permutile.dtypes import BOOL, FLOAT32, INT64, DType, after_cast, kind, native, unsigned
from permutile.errors import ArgumentError, UnsupportedError
from permutile.kernel.arguments import OutputView
from permutile.layout import index_kernels
from permutile.layout.assembly import Design, Step, assemble, kernel_step, move_step
from permutile.layout.canonical import memory_order, simplify
from permutile.layout.creation import fill
from permutile.layout.einops_steps import PatternError, Steps, steps_of
from permutile.layout.index_kernels import REDUCTIONS
from permutile.layout.joining import join
from permutile.layout.repeating import lengths_of
from permutile.runtime.launch import Prepared
from permutile.symbols import example_view
from permutile.view import Shape, View

TILE_LANES = 2048  # Their totals fit a GPU block's registers, and a CPU's first cache.
RUN_LANES = 256  # of a tile along one axis, where another axis can supply the rest


def reduce(x: Any, pattern: str, reduction: Any, out: Any, dtype: Any, sizes: Mapping[str, Any]) -> Any:
    x = join(x, 0, True, None, None) if isinstance(x, list | tuple) else x
    arguments = pattern, tuple(sizes), lengths_of(sizes), reduction, dtype
    if not callable(reduction):
        check_reduction(reduction)
        return assemble(_design, arguments, (x,), out)
    found = steps_of(pattern, "sum", borrow(x).view.shape, sizes)
    x = assemble(_reordered, (found.split, found.axes), (x,), None)
    if found.reduced:
        x = as_array(reduction(x, tuple(range(len(found.kept), len(found.axes)))))
    return assemble(_joined, (found.unjoined, found.final, dtype), (x,), out)


def check_reduction(reduction: Any) -> None:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise PatternError(f"unknown reduction {reduction!r}: it is one of {', '.join(REDUCTIONS)}")


def check_reduced_shape(given: Shape, needed: Shape) -> None:
    if given != needed:
        raise ArgumentError(f"the reduction has given shape {given}, and the pattern needs {needed}")


def reduced_dtype(source: DType, reduction: str, found: Steps) -> DType:
    """As in einops, a pattern that reduces no axis only moves."""
    if not found.reduced:
        return source
    refused = {"mean": ("bool", "int", "uint"), "min": ("complex",), "max": ("complex",)}.get(reduction, ())
    if kind(source) in ("opaque", *refused):
        remedies = {"opaque": "view the array as numbers", "complex": "take the real part or the modulus"}
        remedy = remedies.get(kind(source), "cast the array to floats")
        raise UnsupportedError(f"there is no {reduction} of {source}: {remedy} first")
    if reduction in ("any", "all"):
        return BOOL
    if reduction in ("sum", "prod") and kind(source) in ("bool", "int", "uint"):
        return unsigned(8) if kind(source) == "uint" else INT64
    return native(source)


def _design(
    views: Sequence[View], pattern: str, names: Sequence[str], lengths: Shape, reduction: str, dtype: Any
) -> Design:
    (whole,) = views
    found = steps_of(pattern, reduction, whole.shape, dict(zip(names, lengths, strict=True)))
    own, count = reduced_dtype(whole.dtype, reduction, found), len(found.kept)
    if reduction in ("min", "max") and 0 in pick(found.split, found.axes[count:]):
        raise ArgumentError(f'pattern "{pattern}" for shape {whole.shape}: an empty axis has no {reduction}')

    def steps(output: View) -> list[Step]:
        if not whole.nbytes:
            value = np.float64(math.nan if reduction == "mean" else REDUCTIONS[reduction][0])
            return [lambda _, out: fill(out, value)]
        target, source = split(output, found.unjoined), transpose(split(whole, found.split), found.axes)
        if not found.reduced:
            return [move_step(target, 0, source)]
        target, kept = simplify([target, transpose(source, range(count))])
        (inner,) = simplify([transpose(kept._replace(shape=source.shape, strides=source.strides), rest)])
        source = inner._replace(shape=kept.shape + inner.shape, strides=kept.strides + inner.strides)
        return [kernel_step(_prepare, target, {0: source}, (), reduction, _total(own, output.dtype))]

    rest = range(count, len(found.axes))
    return Design(Result(found.final, after_cast(own, dtype), whole.device), steps)


def _total(own: DType, result: DType) -> DType:
    """The dtype to compute in. Floats get at least 32 bits, and as many as the result has."""
    if kind(own) not in ("float", "complex"):
        return own
    least = np.dtype("float64") if result.name in ("float64", "complex128") else FLOAT32
    return least if own.itemsize < FLOAT32.itemsize else np.promote_types(own, least)


def _prepare(target: View, sources: Sequence[View], _: Any, reduction: str, total: DType) -> Prepared:
    (source,), rank = sources, len(target.shape)
    tile = _tile(example_view(source))
    loops = any(extent > step for extent, step in zip(source.shape[rank:], tile[rank:], strict=True))
    arguments = [OutputView(target, tile[:rank]), source]
    return index_kernels.reduce.prepare(
        arguments, reduction=reduction, inner=tile[rank:], loops=loops, dtype=total
    )


def _tile(source: View) -> Shape:
    """Powers of two along the source's fastest axes, and what is left over along the very fastest."""
    tile, order = [1] * len(source.shape), memory_order(source)[::-1]
    for most in RUN_LANES, TILE_LANES:
        for axis in order:
            room = TILE_LANES * tile[axis] // math.prod(tile)
            tile[axis] = min(most, room, 1 << (source.shape[axis] - 1).bit_length())
    return tuple(tile)


def _reordered(views: Sequence[View], shape: Shape, axes: Shape) -> Design:
    source = transpose(split(views[0], shape), axes)
    return Design(Result(source.shape, *source[3:]), lambda output: [move_step(output, 0, source)])


def _joined(views: Sequence[View], unjoined: Shape, shape: Shape, dtype: Any) -> Design:
    (source,) = views
    check_reduced_shape(source.shape, unjoined)
    result = Result(shape, after_cast(source.dtype, dtype), source.device)
    return Design(result, lambda output: [move_step(split(output, unjoined), 0, source)])
