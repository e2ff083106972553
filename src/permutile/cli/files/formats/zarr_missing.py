"""The value that marks missing data in an array with named dimensions, as xarray keeps it.

In HDF5 it is the attribute `_FillValue`, and `Contents` has it so too. In Zarr 2 it is the fill value. In
Zarr 3 it is that attribute, but each float is written as its eight bytes in base 64.
"""

import base64
import struct
from contextlib import suppress
from typing import Any

from permutile.arrays.host import NumpyArray
from permutile.cli.files.contents import Attributes
from permutile.cli.files.missing import FILL_VALUE, as_elements, is_numeric
from permutile.dtypes import DType

_KINDS = "biufcSU"  # These are the kinds of dtype for which xarray writes a mark.
_DOUBLE = struct.Struct("<d")


def decode(attributes: Attributes, dtype: DType, fill: NumpyArray | None, version: int) -> None:
    if version == 2 and fill is not None and dtype.kind in _KINDS:
        attributes.setdefault(FILL_VALUE, fill.item())
    elif version == 3 and FILL_VALUE in attributes:
        with suppress(TypeError, ValueError, struct.error):  # Another program may have written it plainly.
            attributes[FILL_VALUE] = _decoded(attributes[FILL_VALUE], dtype.kind)


def encode(attributes: Attributes, dtype: DType, fill: NumpyArray | None, version: int) -> NumpyArray | None:
    """Rewrites the attribute, and returns the fill value that goes with it."""
    if dtype.kind not in _KINDS:
        return fill
    mark = as_elements(attributes.get(FILL_VALUE), dtype)
    if mark is None and is_numeric(attributes.get(FILL_VALUE)):
        del attributes[FILL_VALUE]  # It marks no element, and xarray would fail on it.
    if mark is None or mark.size != 1:
        return None if version == 2 else fill
    if version == 2 or dtype.kind in "SU":  # xarray cannot open a store in which text has the attribute.
        del attributes[FILL_VALUE]
        return mark.reshape(())
    attributes[FILL_VALUE] = _encoded(mark.item())
    return fill


def _decoded(written: Any, kind: str) -> Any:
    if kind == "c":
        real, imag = (_decoded(part, "f") for part in written)
        return complex(real, imag)
    return _DOUBLE.unpack(base64.b64decode(written, validate=True))[0] if kind == "f" else written


def _encoded(value: Any) -> Any:
    if isinstance(value, complex):
        return [_encoded(value.real), _encoded(value.imag)]
    return base64.b64encode(_DOUBLE.pack(value)).decode() if isinstance(value, float) else value
