"""A minimal GPU array, for callers with no framework and for results that their framework cannot hold."""

import functools
import math
from typing import Any, NoReturn, Self

import numpy as np

from permutile import axes
from permutile.abi import ALIGNMENT
from permutile.arrays import dlpack
from permutile.arrays.adapter import (
    DEFAULT_STREAM,
    Adapter,
    ArrayAllocator,
    ArrayOutline,
    ArraySignature,
    Operand,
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


class _NoInterface(UnsupportedError, AttributeError):
    """Also an AttributeError, so that a consumer that probes with `hasattr` goes on to DLPack."""


class DeviceArray(Strided):
    """An array in GPU memory. Make one with `pt.copy(x, device="cuda")`, `pt.empty`, `pt.zeros` and the like.

    Slices, `transpose` and `reshape` share its memory, and so do torch, CuPy and JAX through `from_dlpack`.

    Examples:
        >>> x = pt.copy(np.arange(6).reshape(2, 3), device="cuda")
        >>> x
        DeviceArray(shape=(2, 3), dtype=int64, device='cuda:0')
        >>> x.T[1:].to_numpy()
        array([[1, 4],
               [2, 5]])
    """

    __slots__ = ("_memory",)

    def __init__(self, view: View, memory: cuda.Allocation) -> None:
        if not isinstance(memory, cuda.Allocation):
            raise UnsupportedError('make a DeviceArray with pt.empty(shape, dtype, device="cuda") or pt.copy')
        self._view, self._memory = view, memory

    @classmethod
    def allocate(cls, shape: Shape, dtype: DType, device: str, order: str = "C") -> Self:
        memory = cuda.allocate(math.prod(shape) * dtype.itemsize, device)
        strides = dense_strides(shape, dtype.itemsize, order)
        return cls(View(memory.pointer, shape, strides, dtype, device), memory)

    def _with_view(self, view: View) -> Self:
        return type(self)(view, self._memory)

    def reshape(self, *shape: Any) -> Self:
        """The same memory under another shape, in which one extent may be -1. It never copies.

        Examples:
            >>> pt.zeros((2, 6), "uint8", device="cuda").reshape(-1, 4).shape
            (3, 4)
        """
        view = axes.reshape(self._view, _resolve_shape(shape[0] if len(shape) == 1 else shape, self.shape))
        if view is None:
            raise ArgumentError(
                f"shape {self.shape} with strides {self.strides} cannot be reshaped without a copy: "
                "reshape pt.contiguous(array) instead"
            )
        return self._with_view(view)

    @outside_graphs
    def to_numpy(self) -> NumpyArray:
        """A C-contiguous copy on the host. It waits for the work that is queued on this array.

        Examples:
            >>> pt.copy(np.arange(3), device="cuda").to_numpy()
            array([0, 1, 2])
        """
        low, high = self._view.span()
        if low == high:
            return np.empty(self.shape, self.dtype)
        stream = cuda.override(self.device) or DEFAULT_STREAM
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
            lent._memory.order_before(DEFAULT_STREAM if stream is None else cuda.handle_of(stream))
        lent._memory.share()
        return dlpack.export(lent._view, lent._memory, max_version, copied=bool(copy))

    def _duplicate(self) -> Self:
        """The same strides, over a copy of all the bytes that they span."""
        low, high = self._view.span()
        memory = cuda.allocate(high - low, self.device)
        start = memory.pointer
        twin = type(self)(self._view._replace(pointer=start + self._view.pointer - low), memory)
        if low != high:
            operands = ADAPTER.borrow(twin, True), ADAPTER.borrow(self, False)
            launching(operands, functools.partial(cuda.copy_on_device, start, low, high - low, self.device))
        return twin

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not _interface_can_name(self.dtype):
            raise _NoInterface(
                f"the CUDA array interface has no name for {self.dtype}: share the array with from_dlpack"
            )
        self._memory.order_before(DEFAULT_STREAM)
        self._memory.share()
        return {
            "version": 3,
            "shape": self.shape,
            "strides": None if axes.is_contiguous(self._view) else self.strides,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "data": (self._view.pointer if self.size else 0, False),
            "stream": cuda.LEGACY_STREAM,
        }

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise UnsupportedError(
            f"a DeviceArray of {self.dtype} is on the GPU: copy it to the host with .to_numpy(), or share it "
            "with a GPU library through from_dlpack"
        )

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a DeviceArray cannot be pickled: pickle its .to_numpy(), or copy it with pt.copy"
        )


def _interface_can_name(dtype: DType) -> bool:
    """It has only NumPy's own types. A consumer would take bfloat16 or float8 for raw bytes, or fail."""
    try:
        description: Any = dtype.descr if dtype.names else dtype.str
        return bool(np.lib.format.descr_to_dtype(description) == dtype)
    except (TypeError, ValueError):
        return False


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

    def laid_over(self, array: DeviceArray, shape: Shape) -> DeviceArray:
        view = array._view
        return array._with_view(view._replace(shape=shape, strides=dense_strides(shape, view.dtype.itemsize)))

    def signature(self, array: DeviceArray) -> ArraySignature | None:
        if array._memory.last_use is not None:
            return None
        pointer, shape, strides, dtype, device = array._view
        return (DeviceArray, shape, strides, dtype, device, pointer % ALIGNMENT), pointer

    def outline(self, array: DeviceArray, layout: Any) -> ArrayOutline:
        of_type, shape, strides, dtype, device, low_bits = layout
        return (of_type, len(shape), dtype, device, low_bits), shape + strides

    def allocator(self, rank: int, dtype: DType, device: str, order: str = "C") -> ArrayAllocator | None:
        itemsize = dtype.itemsize

        def allocate(shape: Shape, strides: Shape) -> tuple[DeviceArray, int]:
            memory = cuda.allocate(math.prod(shape) * itemsize, device)
            view = View(
                memory.pointer, shape, tuple([stride * itemsize for stride in strides]), dtype, device
            )
            return DeviceArray(view, memory), memory.pointer

        return None if device == "cpu" else allocate

    def warm_stream(self, device: str) -> int | None:
        return DEFAULT_STREAM if cuda.override(device) is None else None

    def before_launch(self, operand: Operand, stream: int) -> None:
        operand.owner.order_before(stream)

    def after_launch(self, operand: Operand, stream: int) -> None:
        operand.owner.used_on(stream)


ADAPTER = DeviceArrayAdapter()
