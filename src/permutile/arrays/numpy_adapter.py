"""NumPy arrays. A result is a plain `ndarray`, whatever subclass came in."""

import functools
import sys
from typing import Any

import numpy as np

from permutile.arrays.adapter import ArrayAllocator, ArrayOutline, ArraySignature, Operand
from permutile.arrays.device_array import PlainAdapter
from permutile.arrays.host import NumpyArray, view_of
from permutile.dtypes import DType
from permutile.errors import ArgumentError, UnsupportedError
from permutile.view import Shape

# Asking for `flags.writeable` by name warns on the results of `np.broadcast_arrays`, even if we only read.
_WRITEABLE = 0x400


class NumpyAdapter(PlainAdapter):
    def borrow(self, array: NumpyArray, write: bool) -> Operand:
        plain = array if type(array) is np.ndarray else _as_plain(array)
        if write and not plain.flags.writeable:
            raise ArgumentError("the output array is read-only")
        return tuple.__new__(Operand, (view_of(plain), array, self, None))  # as in `view_of`

    def laid_over(self, array: NumpyArray, shape: Shape) -> NumpyArray:
        return np.asarray(array).ravel("K").reshape(shape)

    def signature(self, array: NumpyArray) -> ArraySignature | None:
        if type(array) is not np.ndarray:
            return None
        dtype = array.dtype
        # Dtypes that differ only in their metadata are equal. That has no hash, so they are never kept.
        return (dtype, dtype.metadata, array.shape, array.strides, array.flags.num & _WRITEABLE), array

    def outline(self, array: NumpyArray, layout: Any) -> ArrayOutline:
        dtype, metadata, shape, strides, writeable = layout
        return (dtype, metadata, len(shape), writeable), shape + strides

    def allocator(self, rank: int, dtype: DType, device: str, order: str = "C") -> ArrayAllocator | None:
        if device != "cpu":
            return None
        empty: Any = np.empty if order == "C" else functools.partial(np.empty, order="F")

        def allocate(shape: Shape, strides: Shape) -> tuple[NumpyArray, NumpyArray]:
            array = empty(shape, dtype)
            return array, array

        return allocate


def _as_plain(array: NumpyArray) -> NumpyArray:
    """A subclass may misreport its own shape."""
    refuse_masks(array, 0)
    return np.asarray(array)


def refuse_masks(given: Any, depth: int) -> None:
    """Also looks into this many levels of lists and tuples, whose masks `np.asarray` drops in silence."""
    if (masked := sys.modules.get("numpy.ma")) is None:
        return
    if isinstance(given, masked.MaskedArray):
        raise UnsupportedError("a masked array would lose its mask: pass its .data and its .mask one by one")
    if depth > 0 and isinstance(given, list | tuple):
        for item in given:
            refuse_masks(item, depth - 1)


ADAPTER = NumpyAdapter()
