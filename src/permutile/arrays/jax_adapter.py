"""JAX arrays that are not traced. They are immutable, so a result is written first and wrapped after."""

import functools
import math
from typing import Any

import jax
import numpy as np

from permutile.arrays import dlpack
from permutile.arrays.adapter import Adapter, Operand
from permutile.arrays.device_array import plain_empty
from permutile.arrays.devices import ordinal
from permutile.arrays.dlpack_adapter import DLPackAdapter
from permutile.arrays.host import NumpyArray, address_of, view_of
from permutile.dtypes import DType
from permutile.errors import ArgumentError, UnsupportedError
from permutile.view import Shape, View, dense_strides

ALIGNMENT = 64  # XLA copies a host buffer that is aligned less well


def can_hold(dtype: DType) -> bool:
    """Unless `jax_enable_x64` is set, JAX would narrow a 64-bit type without a word."""
    return dlpack.can_export(dtype) and jax.dtypes.canonicalize_dtype(dtype) == dtype


def check_dtype(dtype: Any) -> None:
    if not isinstance(dtype, np.dtype) or not dlpack.can_export(dtype):
        raise UnsupportedError(f"JAX's {dtype} elements are packed or opaque: permutile cannot address them")


class _HostBuffer:
    """Offers a NumPy array through our DLPack, which has the 8- and 16-bit floats that NumPy's lacks."""

    def __init__(self, array: NumpyArray, device: Any) -> None:
        self.array, self._device = array, device

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CPU, self._device.local_hardware_id

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **_: object) -> object:
        return dlpack.export(view_of(self.array), self.array, max_version)


def _aligned_empty(shape: Shape, dtype: DType) -> NumpyArray:
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % ALIGNMENT)


def local_devices(platform: str) -> list[Any]:
    """Empty where JAX lacks that back end."""
    try:
        return list(jax.local_devices(backend=platform))
    except RuntimeError:
        return []


def _uncommitted(array: Any) -> Any:
    """The same buffer, which JAX may now move to the device of whatever it is used with.

    Only the private constructor can say that without a copy. JAX 0.8 to 0.11 have it in this form.
    """
    return type(array)(array.aval, array.sharding, [array], committed=False, _skip_checks=True)


def _default_cpu() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if getattr(chosen, "platform", None) == "cpu" else local_devices("cpu")[0]


def _is_on(device: Any, name: str) -> bool:
    if name == "cpu":
        return bool(device.platform == "cpu")
    return bool(device.platform == "gpu" and device.local_hardware_id == ordinal(name))


class JaxAdapter(DLPackAdapter):
    """A capsule, unlike a bare pointer, waits for the array's values and protects them from donation.

    An operand carries an adapter that knows where its array is placed, and places the result alike.
    """

    def __init__(self, device: Any = None, committed: bool = False) -> None:
        self._device, self._committed = device, committed

    def borrow(self, array: Any, write: bool) -> Operand:
        if write:
            raise ArgumentError(
                "a JAX array is immutable, so it cannot be an output or change in place: use a call that "
                "returns a new array, and give a kernel pt.result"
            )
        if isinstance(array, jax.core.Tracer):
            raise UnsupportedError(
                "under jit, grad and vmap a call must return its result, so out=, pt.view, like=, fill and "
                "pt.partition do not work there. Give a kernel pt.result"
            )
        if array.is_deleted():
            raise ArgumentError("this JAX array has been deleted or donated")
        if len(array.sharding.device_set) > 1:
            raise UnsupportedError(
                f"this JAX array is sharded over {len(array.sharding.device_set)} devices: "
                "call permutile inside jax.shard_map, or put the array on one device"
            )
        check_dtype(array.dtype)
        (device,) = array.sharding.device_set
        return super().borrow(array, write)._replace(adapter=_placed(device, array.committed))

    def check_device(self, array: Any, view: View) -> None:
        """JAX is taken at its word."""

    def stream_to_name(self, array: Any) -> None:
        """With none, JAX waits for the values on the host, as the call would after its launch anyway."""
        return None

    def beside(self, other: Adapter) -> Adapter:
        """As in JAX, a committed operand decides where the result goes."""
        return other if not self._committed and isinstance(other, JaxAdapter) and other._committed else self

    def empty(self, shape: Shape, dtype: DType, device: str, order: str = "C") -> Any:
        if device == "cpu" and order == "C":
            return _aligned_empty(shape, dtype)
        return plain_empty(shape, dtype, device, order)

    def finish(self, array: Any) -> Any:
        # JAX has no arrays in Fortran order.
        in_c_order = array.strides == dense_strides(array.shape, array.dtype.itemsize) or array.size <= 1
        if not (in_c_order and can_hold(array.dtype) and local_devices(array.device.partition(":")[0])):
            return array
        moved = self._device is not None and not _is_on(self._device, array.device)  # by `device=`
        lent = array
        if array.device == "cpu":
            lent = _HostBuffer(array, self._device if self._committed and not moved else _default_cpu())
        # Under `jit`, a call on arrays that are not traced still runs at once.
        with jax.ensure_compile_time_eval():
            result = jax.dlpack.from_dlpack(lent)
        return result if self._committed or moved else _uncommitted(result)


_placed = functools.cache(JaxAdapter)
ADAPTER = JaxAdapter()
