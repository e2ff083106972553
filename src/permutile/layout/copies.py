"""`permute`, `contiguous`, `copy` and `rearrange`. Each only says which view goes where."""

from collections.abc import Hashable, Mapping
from typing import Any

from numpy import empty, ndarray

from permutile.arrays import Operand, as_device, borrow
from permutile.axes import MAX_RANK, as_integers, is_contiguous, normalise_axes, reshape, transpose
from permutile.dtypes import as_dtype
from permutile.errors import ArgumentError
from permutile.layout import numpy_moves
from permutile.layout.execute import execute
from permutile.layout.move import MOVE, check_cast
from permutile.layout.patterns import Recipe, recipe
from permutile.layout.results import Result, destination
from permutile.layout.transfer import transfer
from permutile.layout.warm import Call, replay
from permutile.view import Shape, View


def permute(x: Any, axes: Any, out: Any, dtype: Any) -> Any:
    if type(x) is ndarray and dtype is None and (done := numpy_moves.permute(x, axes, out, MOVE)) is not None:
        return done
    request = ("reverse", dtype) if axes is None else ("permute", as_integers(axes), dtype)
    if (done := replay(request, (x,), out)) is not None:
        return done
    source = borrow(x)
    source = source._replace(view=transpose(source.view, normalise_axes(axes, source.view.shape)))
    return execute(MOVE, destination(_result_of(source, dtype), out), [source], Call(request, (x,)))


def contiguous(x: Any, order: Any) -> Any:
    if not isinstance(order, str) or order not in ("C", "F"):
        raise ArgumentError(f'order must be "C" or "F", not {order!r}')
    if type(x) is ndarray and not x.dtype.hasobject:
        if x.flags.c_contiguous if order == "C" else x.flags.f_contiguous:
            return x
        done = numpy_moves.copy(x, None if order == "C" else empty(x.shape, x.dtype, "F"), MOVE)
        if done is not None:
            return done
    request = ("contiguous", order)
    if (done := replay(request, (x,), None)) is not None:
        return done
    source = borrow(x)
    if is_contiguous(source.view, order):
        return x
    result = _result_of(source, None)._replace(order=order)
    return execute(MOVE, destination(result, None), [source], Call(request, (x,)))


def copy(x: Any, out: Any, dtype: Any, device: Any) -> Any:
    if device is not None:
        device = as_device(device)
    plain = type(x) is ndarray and dtype is None and device in (None, "cpu")
    if plain and (done := numpy_moves.copy(x, out, MOVE)) is not None:
        return done
    request = ("copy", dtype, device)
    if (done := replay(request, (x,), out)) is not None:
        return done
    source = borrow(x)
    if device is None:
        device = (source if out is None else borrow(out, write=True)).view.device
    target = destination(_result_of(source, dtype)._replace(device=device), out, broadcasts=True)
    if device == source.view.device:
        return execute(MOVE, target, [source], Call(request, (x,)))
    transfer(target.operand, source)
    return target.deliver()


def rearrange(x: Any, pattern: str, out: Any, dtype: Any, sizes: Mapping[str, Any]) -> Any:
    if type(x) is ndarray and dtype is None:
        done = _rearrange_numpy(x, recipe(pattern, x.shape, sizes), out)
        if done is not None:
            return done
    request: Hashable = ("rearrange", pattern, dtype, *sizes, as_integers(tuple(sizes.values())))
    if (done := replay(request, (x,), out)) is not None:
        return done
    source = borrow(x)
    split, axes, final = recipe(pattern, source.view.shape, sizes)
    target = destination(_result_of(source, dtype)._replace(shape=final), out)
    source = source._replace(view=transpose(_split(source.view, split), axes))
    output = target.operand._replace(view=_split(target.operand.view, source.view.shape))
    return execute(MOVE, target._replace(operand=output), [source], Call(request, (x,)))


def _rearrange_numpy(x: Any, steps: Recipe, out: Any) -> Any:
    split, axes, final = steps
    if len(split) > MAX_RANK or not (out is None or (type(out) is ndarray and out.shape == final)):
        return None
    source = x.reshape(split).transpose(axes)
    if out is None:
        done = numpy_moves.copy(source, None, MOVE)
        return None if done is None else done.reshape(final)
    return None if numpy_moves.copy(source, out.reshape(source.shape), MOVE) is None else out


def _split(view: View, shape: Shape) -> View:
    parts = reshape(view, shape)
    assert parts is not None, "splitting an axis never needs a copy"
    return parts


def _result_of(source: Operand, dtype: Any) -> Result:
    view = source.view
    wanted = view.dtype if dtype is None else as_dtype(dtype)
    check_cast(view.dtype, wanted)
    return Result(source.adapter, view.shape, wanted, view.device)
