"""Element types. A dtype is NumPy's object everywhere; `ml_dtypes` loads only when one of its types is met."""

from typing import Any, Literal, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Kind: TypeAlias = Literal["bool", "int", "uint", "float", "complex", "opaque"]

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

FLOAT8_NAMES = ("float8_e4m3fn", "float8_e5m2")

_KINDS: dict[str, Kind] = {
    "bool": "bool",
    **{f"int{bits}": "int" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": "uint" for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("float16", "bfloat16", "float32", "float64", *FLOAT8_NAMES), "float"),
    **dict.fromkeys(("complex64", "complex128"), "complex"),
}


def kind(dtype: DType) -> Kind:
    """What arithmetic sees in an element. An opaque one can only be moved."""
    return _KINDS.get(dtype.name, "opaque")


def native(dtype: DType) -> DType:
    """The same numbers in this machine's byte order."""
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def unsigned(itemsize: int) -> DType:
    """The unsigned integer of that many bytes."""
    return np.dtype(f"u{itemsize}")
