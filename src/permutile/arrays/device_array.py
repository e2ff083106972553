"""A minimal GPU array, for callers with no framework and for results that their framework cannot hold."""

import math
from typing import Any, NoReturn, Self

import numpy as np

from permutile import axes
from permutile.arrays import dlpack
from permutile.arrays.adapter import (
    DEFAULT_STREAM,
    LEGACY_STREAM,
    Adapter,
    Allocator,
    Operand,
    Signature,
    protocol_stream,
)
from permutile.arrays.devices import ordinal
from permutile.arrays.dynamo import outside_graphs
from permutile.arrays.host import NumpyArray, address_of, view_of
from permutile.arrays.streams import launching
from permutile.arrays.strided import Strided
from permutile.dtypes import DType
from permutile.errors import ArgumentError, UnsupportedError
from permutile.runtime import cuda
from permutile.view import Shape, View, dense_strides


class _Memory:
    """An allocation, and where it was last used. Each use waits for the one before, on whatever stream."""

    def __init__(self, nbytes: int, device: str) -> None:
        self.device = device
        self.allocation = cuda.allocate(nbytes, device)
        # None for the default stream. Any other may be gone by the next use, so it leaves an event.
        self.last_use: cuda.Event | None = None
        self.used_on(cuda.override() or DEFAULT_STREAM)  # an allocation is queued like any other work

    def order_before(self, stream: int) -> None:
        if cuda.is_capturing(self.device, stream):
            return
        if self.last_use is not None:
            self.last_use.wait_on(stream)
        elif stream != DEFAULT_STREAM:
            cuda.order(self.device, DEFAULT_STREAM, stream)

    def used_on(self, stream: int) -> None:
        if not cuda.is_capturing(self.device, stream):
            self.last_use = None if stream == DEFAULT_STREAM else cuda.record(self.device, stream)


class DeviceArray(Strided):
    """An array in GPU memory. Make one with `pt.copy(x, device="cuda")`, `pt.empty`, `pt.zeros` and the like.

    Slices, `transpose` and `reshape` share its memory, and so do torch, CuPy and JAX through `from_dlpack`.
    """

    __slots__ = ("_memory",)

    def __init__(self, view: View, memory: _Memory) -> None:
        if not isinstance(memory, _Memory):
            raise UnsupportedError('make a DeviceArray with pt.empty(shape, dtype, device="cuda") or pt.copy')
        self._view, self._memory = view, memory

    @classmethod
    def allocate(cls, shape: Shape, dtype: DType, device: str, order: str = "C") -> Self:
        memory = _Memory(math.prod(shape) * dtype.itemsize, device)
        strides = dense_strides(shape, dtype.itemsize, order)
        return cls(View(memory.allocation.pointer, shape, strides, dtype, device), memory)

    def _with_view(self, view: View) -> Self:
        return type(self)(view, self._memory)

    def reshape(self, *shape: Any) -> Self:
        """The same memory under another shape, in which one extent may be -1. It never copies."""
        view = axes.reshape(self._view, _resolve_shape(shape[0] if len(shape) == 1 else shape, self.shape))
        if view is None:
            raise ArgumentError(
                f"shape {self.shape} with strides {self.strides} cannot be reshaped without a copy: "
                "reshape pt.contiguous(array) instead"
            )
        return self._with_view(view)

    @outside_graphs
    def to_numpy(self) -> NumpyArray:
        """A C-contiguous copy on the host. It waits for the work that is queued on this array."""
        low, high = self._view.span()
        if low == high:
            return np.empty(self.shape, self.dtype)
        stream = cuda.override() or DEFAULT_STREAM
        self._memory.order_before(stream)
        if axes.is_contiguous(self._view):
            result = np.empty(self.shape, self.dtype)
            cuda.copy_to_host(address_of(result), low, high - low, self.device, stream)
            return result
        span = np.empty(high - low, np.uint8)
        cuda.copy_to_host(address_of(span), low, high - low, self.device, stream)
        return np.ndarray(self.shape, self.dtype, span, self._view.pointer - low, self.strides).copy()

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, ordinal(self.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if dl_device is not None and tuple(dl_device) == (dlpack.CPU, 0) and copy is not False:
            host = self.to_numpy()
            return dlpack.export(view_of(host), host, max_version, copied=True)
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError("a DeviceArray lends memory only on its own device: move it with pt.copy")
        lent = self._duplicate() if copy else self
        if stream != dlpack.NO_ORDERING:
            lent._memory.order_before(DEFAULT_STREAM if stream is None else protocol_stream(stream))
        lent._memory.allocation.share()
        return dlpack.export(lent._view, lent._memory, max_version, copied=bool(copy))

    def _duplicate(self) -> Self:
        """The same strides, over a copy of all the bytes that they span."""
        low, high = self._view.span()
        memory = _Memory(high - low, self.device)
        start = memory.allocation.pointer
        twin = type(self)(self._view._replace(pointer=start + self._view.pointer - low), memory)
        if low != high:
            with launching([ADAPTER.borrow(twin, True), ADAPTER.borrow(self, False)]) as stream:
                cuda.gpu(self.device).call("cuMemcpyDtoDAsync", start, low, high - low, stream)
        return twin

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._memory.order_before(DEFAULT_STREAM)
        self._memory.allocation.share()
        return {
            "version": 3,
            "shape": self.shape,
            "strides": None if axes.is_contiguous(self._view) else self.strides,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "data": (self._view.pointer if self.size else 0, False),
            "stream": LEGACY_STREAM,
        }

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise UnsupportedError("a DeviceArray is on the GPU: copy it to the host with .to_numpy()")

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a DeviceArray cannot be pickled: pickle its .to_numpy(), or copy it with pt.copy"
        )


def _resolve_shape(asked: Any, old: Shape) -> Shape:
    extents = list(asked) if isinstance(asked, tuple | list) else [asked]
    if extents.count(-1) == 1:
        place = extents.index(-1)
        others = math.prod(axes.normalise_shape(extents[:place] + extents[place + 1 :]))
        if others == 0 or math.prod(old) % others:
            raise ArgumentError(f"cannot reshape {old} to {tuple(extents)}: no extent fits in place of -1")
        extents[place] = math.prod(old) // others
    return axes.normalise_shape(extents)


def plain_empty(shape: Shape, dtype: DType, device: str, order: str = "C") -> NumpyArray | DeviceArray:
    """An array that can hold any result: NumPy's on the CPU, a DeviceArray on a GPU."""
    if device == "cpu":
        return np.empty(shape, dtype, "F" if order == "F" else "C")
    return DeviceArray.allocate(shape, dtype, device, order)


class PlainAdapter(Adapter):
    """For a type whose results are `plain_empty`'s."""

    def empty(self, shape: Shape, dtype: DType, device: str, order: str = "C") -> Any:
        return plain_empty(shape, dtype, device, order)


class DeviceArrayAdapter(PlainAdapter):
    def borrow(self, array: DeviceArray, write: bool) -> Operand:
        return Operand(array._view, array._memory, self)

    def signature(self, array: DeviceArray) -> Signature | None:
        if array._memory.last_use is not None:
            return None
        return (DeviceArray, array._view[1:]), array._view.pointer

    def allocator(self, shape: Shape, dtype: DType, device: str, order: str = "C") -> Allocator | None:
        def allocate() -> tuple[DeviceArray, int]:
            array = DeviceArray.allocate(shape, dtype, device, order)
            return array, array._view.pointer

        return None if device == "cpu" else allocate

    def warm_stream(self, device: str) -> int | None:
        return DEFAULT_STREAM if cuda.override() is None else None

    def before_launch(self, operand: Operand, stream: int) -> None:
        operand.owner.order_before(stream)

    def after_launch(self, operand: Operand, stream: int) -> None:
        operand.owner.used_on(stream)
        if stream != DEFAULT_STREAM:  # in whose order it will be freed
            cuda.keep_alive(operand.owner, operand.view.device, stream)


ADAPTER = DeviceArrayAdapter()
