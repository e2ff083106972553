"""NumPy arrays. A result is a plain `ndarray`, whatever subclass came in."""

import sys

import numpy as np

from permutile.arrays.adapter import Allocator, Operand, Signature
from permutile.arrays.device_array import PlainAdapter
from permutile.arrays.host import NumpyArray, address_of, view_of
from permutile.dtypes import DType
from permutile.errors import ArgumentError, UnsupportedError
from permutile.view import Shape

# Asking for `flags.writeable` by name warns on the results of `np.broadcast_arrays`, even if we only read.
_WRITEABLE = 0x400


class NumpyAdapter(PlainAdapter):
    def borrow(self, array: NumpyArray, write: bool) -> Operand:
        masked = sys.modules.get("numpy.ma")
        if masked is not None and isinstance(array, masked.MaskedArray):
            raise UnsupportedError(
                "a masked array would lose its mask: pass its .data and its .mask one by one"
            )
        plain = np.asarray(array)  # a subclass may misreport its own shape
        if write and not plain.flags.writeable:
            raise ArgumentError("the output array is read-only")
        return Operand(view_of(plain), array, self)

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
