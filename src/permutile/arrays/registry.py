"""Finds the adapter of an object. A framework's adapter is imported when one of its arrays is first met."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from permutile import lazy
from permutile.arrays import cuda_interface, device_array, dlpack_adapter, numpy_adapter
from permutile.arrays.adapter import Adapter, Operand
from permutile.arrays.dynamo import outside_graphs
from permutile.arrays.versions import check_supported
from permutile.dtypes import SCALAR_TYPES
from permutile.errors import ArgumentError, UnsupportedError
from permutile.view import Shape

# A module that the caller may have imported, its class of arrays, and our module for that class.
_FRAMEWORKS = (
    ("numpy", "ndarray", "numpy_adapter"),
    ("torch", "Tensor", "torch_adapter"),
    ("cupy", "ndarray", "cupy_adapter"),
    ("jax", "Array", "jax_adapter"),
)

SEQUENCE_TYPES = (list, tuple, range)  # These are inputs by way of `np.asarray`.

# By the exact types that have been met so far.
adapters: dict[type, Adapter] = {
    np.ndarray: numpy_adapter.ADAPTER,
    device_array.DeviceArray: device_array.ADAPTER,
}


def register(array_type: type, adapter: Adapter) -> None:
    adapters[array_type] = adapter


def adapter_of(obj: Any) -> Adapter | None:
    """None for what is not an array, NumPy's scalars included."""
    return adapters.get(type(obj)) or _find_adapter(obj)


def _find_adapter(obj: Any) -> Adapter | None:
    if isinstance(obj, SCALAR_TYPES):
        return None
    for framework, class_name, module in _FRAMEWORKS:
        if isinstance(obj, getattr(sys.modules.get(framework), class_name, ())):
            return _load_adapter(type(obj), framework, module)
    if isinstance(obj, getattr(sys.modules.get("torch.fx"), "Proxy", ())):  # it claims every attribute
        raise UnsupportedError(
            "torch.fx.symbolic_trace cannot follow a permutile call: make the call in a function that is "
            "marked with torch.fx.wrap"
        )
    # These may be attributes of the instance, so its type says nothing.
    if hasattr(obj, "__dlpack__") and not isinstance(obj, type):
        return dlpack_adapter.ADAPTER
    if hasattr(obj, "__cuda_array_interface__"):
        return cuda_interface.ADAPTER
    return None


@outside_graphs
def _load_adapter(array_type: type, framework: str, module: str) -> Adapter:
    check_supported(framework)
    adapter: Adapter = lazy.module(f"{__package__}.{module}").ADAPTER
    register(array_type, adapter)
    return adapter


def borrow(obj: Any, *, write: bool = False) -> Operand:
    """The memory of any array, or the error that says why it cannot be read, or written."""
    adapter = adapters.get(type(obj)) or _find_adapter(obj)
    if adapter is not None:
        return adapter.borrow(obj, write)
    if isinstance(obj, np.generic):
        if write:
            raise ArgumentError("a NumPy scalar is read-only: the output must be an array")
        return numpy_adapter.ADAPTER.borrow(np.asarray(obj), write)
    if (array := _converted(obj)) is None:
        raise UnsupportedError(_not_an_array(obj))
    if write:
        raise UnsupportedError(f"this {type(obj).__name__} can only be an input: the output must be an array")
    return numpy_adapter.ADAPTER.borrow(array, write)


def _converted(obj: Any) -> Any:
    """A read-only NumPy array of a list, a tuple, a buffer or the array interface. None for anything else.

    `__array__` alone is not enough, since it would compute a lazy array or drop an array's labels.
    """
    if isinstance(obj, type):
        return None
    if not (isinstance(obj, SEQUENCE_TYPES) or hasattr(type(obj), "__array_interface__")):
        try:
            obj = obj if hasattr(obj, "__array_interface__") else memoryview(obj)
        except TypeError:
            return None
    try:
        array = np.asarray(obj).view()
    except (ValueError, TypeError, RuntimeError) as error:
        raise ArgumentError(f"NumPy cannot make an array of this {type(obj).__name__}: {error}") from None
    numpy_adapter.refuse_masks(obj, array.ndim - 1)
    array.flags.writeable = False  # It may be a copy, so a write would be lost.
    return array


def shape_of(obj: Any) -> Shape:
    """As `borrow` would find it, but quicker where the array can tell."""
    if type(obj) is np.ndarray or (type(obj) in adapters and not isinstance(obj, np.ndarray)):
        try:
            return tuple(obj.shape)
        except RuntimeError:  # A nested tensor has none, and is about to be refused.
            pass
    return borrow(obj).view.shape


def _not_an_array(obj: Any) -> str:
    package = type(obj).__module__.partition(".")[0]
    if package == "dask":
        return (
            "only permute, rearrange, elementwise and einsum take a Dask array, and not as `out`: "
            "compute it first"
        )
    if package == "permutile" and type(obj).__name__ == "PackedArray":
        return (
            "only permute, copy, rearrange and elementwise take a packed array, and not in a list: "
            "unpack it with pt.copy"
        )
    if package == "xarray":
        return f"an xarray {type(obj).__name__} is not an array itself: pass its .data"
    return (
        "expected an array (NumPy, torch, CuPy, JAX, DLPack or the CUDA array interface), "
        f"not {type(obj).__name__}"
    )


def result_adapter(operands: Iterable[Operand]) -> Adapter:
    """A result has the type of the first operand that is not NumPy's."""
    plain = numpy_adapter.ADAPTER
    chosen: Adapter = plain
    for operand in operands:
        chosen = operand.adapter if chosen is plain else chosen.beside(operand.adapter)
    return chosen
