"""Any producer of DLPack. A result is a NumPy array or a DeviceArray."""

from typing import Any

from permutile.arrays import dlpack
from permutile.arrays.adapter import DEFAULT_STREAM, LEGACY_STREAM, Operand
from permutile.arrays.device_array import PlainAdapter
from permutile.errors import ArgumentError, UnsupportedError
from permutile.runtime import cuda


class DLPackAdapter(PlainAdapter):
    def borrow(self, array: Any, write: bool) -> Operand:
        try:
            on_gpu = (
                hasattr(array, "__dlpack_device__")
                and dlpack.device_name(*array.__dlpack_device__()) != "cpu"
            )
            # The producer orders its work before the stream that we name. If other operands bring
            # another stream, `before_launch` ties the two.
            stream = (cuda.override() or DEFAULT_STREAM) if on_gpu else None
            capsule = _capsule(array, stream)
        except (BufferError, RuntimeError) as error:
            raise UnsupportedError(f"this {type(array).__name__} cannot lend its memory: {error}") from error
        view, owner, writable = dlpack.consume(capsule, array)
        if write and not writable:
            raise ArgumentError(f"the output, a {type(array).__name__}, is read-only through DLPack")
        return Operand(view, owner, self, stream)


def _capsule(array: Any, stream: int | None) -> object:
    options = {} if stream is None else {"stream": stream or LEGACY_STREAM}
    try:
        return array.__dlpack__(**options, max_version=dlpack.VERSION)
    except TypeError:  # a producer from before DLPack 1
        return array.__dlpack__(**options)


ADAPTER = DLPackAdapter()
