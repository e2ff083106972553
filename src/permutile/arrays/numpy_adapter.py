"""NumPy arrays. A result is a plain `ndarray`, whatever subclass came in."""

import sys
from typing import Any

import numpy as np

from permutile.arrays.adapter import Adapter, Allocator, Operand, Signature
from permutile.arrays.device_array import plain_empty
from permutile.arrays.host import NumpyArray, address_of
from permutile.dtypes import DType, as_dtype
from permutile.errors import ArgumentError, UnsupportedError
from permutile.view import Shape, View

# Asking for `flags.writeable` by name warns on the results of `np.broadcast_arrays`, even if we only read.
_WRITEABLE = 0x400


class NumpyAdapter(Adapter):
    def borrow(self, array: NumpyArray, write: bool) -> Operand:
        masked = sys.modules.get("numpy.ma")
        if masked is not None and isinstance(array, masked.MaskedArray):
            raise UnsupportedError(
                "a masked array would lose its mask: pass its .data and its .mask one by one"
            )
        plain = np.asarray(array)  # a subclass may misreport its own shape
        if write and not plain.flags.writeable:
            raise ArgumentError("the output array is read-only")
        view = View(address_of(plain), plain.shape, plain.strides, as_dtype(plain.dtype), "cpu")
        return Operand(view, array, self)

    def empty(self, shape: Shape, dtype: DType, device: str, order: str = "C") -> Any:
        return plain_empty(shape, dtype, device, order)

    def signature(self, array: NumpyArray) -> Signature | None:
        if type(array) is not np.ndarray:
            return None
        return (array.shape, array.strides, array.dtype, array.flags.num & _WRITEABLE), address_of(array)

    def allocator(self, shape: Shape, dtype: DType, device: str, order: str = "C") -> Allocator | None:
        if device != "cpu":
            return None

        def allocate() -> tuple[NumpyArray, int]:
            array = np.empty(shape, dtype, "F" if order == "F" else "C")
            return array, address_of(array)

        return allocate


ADAPTER = NumpyAdapter()
