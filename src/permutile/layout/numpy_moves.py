"""Moves between plain NumPy arrays, where a whole call may take two microseconds.

NumPy itself applies the axes, so that no argument has to be read here, and all that remains is to copy one
array to another of the same shape. Whatever is unusual or wrong gets None, and takes the general way.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from numpy import empty, may_share_memory, ndarray

from permutile.arrays import borrow
from permutile.arrays.host import NumpyArray, address_of
from permutile.axes import MAX_RANK
from permutile.dtypes import DType
from permutile.kernel import Launch
from permutile.layout import handoff
from permutile.layout.move import Move
from permutile.layout.tasks import CALLS_KEPT
from permutile.overlap import overlaps_itself
from permutile.runtime.backends import backend_for
from permutile.runtime.caches import launch_cache
from permutile.view import Shape, View

_SMALL_AXES = frozenset(range(-MAX_RANK, MAX_RANK))
_runs = launch_cache(CALLS_KEPT)


def permute(x: NumpyArray, axes: Any, out: Any, task: Move) -> NumpyArray | None:
    try:
        source = x.transpose(axes)
        # NumPy reads only an axis's low 32 bits.
        if axes is not None and not _SMALL_AXES.issuperset(axes):
            return None
    except (TypeError, ValueError, OverflowError):
        return None
    return copy(source, out, task)


def copy(source: NumpyArray, out: Any, task: Move) -> NumpyArray | None:
    shape, dtype = source.shape, source.dtype
    key: Hashable
    if out is None:
        key = (shape, source.strides, dtype, task.hints)
        out = empty(shape, dtype)
    elif type(out) is ndarray and out.flags.writeable and not may_share_memory(out, source):
        key = (shape, source.strides, dtype, task.hints, out.shape, out.strides, out.dtype)
    else:
        return None
    result: NumpyArray = out

    run = _runs.get(key)
    if run is None:
        if not _is_plain(out, shape, dtype):
            return None
        if task.may_delegate and handoff.is_allowed(out.nbytes) and handoff.copy(out, source, key):
            return result
        # The key leaves out alignment, which matters only to the CUDA schedule.
        if not out.nbytes or backend_for("cpu").target.schedule != "cpu":
            return None
        run = _runs.put(key, _prepare(out, source, task))
    run(out, source)
    return result


def _is_plain(out: NumpyArray, shape: Shape, dtype: DType) -> bool:
    if out.shape != shape or out.dtype != dtype or dtype.hasobject:
        return False
    return out.flags.forc or not _overlaps_itself(shape, out.strides, dtype)


@functools.lru_cache(CALLS_KEPT)
def _overlaps_itself(shape: Shape, strides: Shape, dtype: DType) -> bool:
    return overlaps_itself(View(0, shape, strides, dtype, "cpu"))


def _prepare(out: NumpyArray, source: NumpyArray, task: Move) -> Callable[[NumpyArray, NumpyArray], None]:
    step = task.step([borrow(out).view, borrow(source).view])
    if isinstance(step, Launch) and step.between_numpy is not None:
        return step.between_numpy
    return lambda out, source: step((address_of(out), address_of(source)), (), 0)
