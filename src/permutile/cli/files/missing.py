"""The attributes that say which value marks missing data, as netCDF and xarray read them.

A cast changes the missing elements like any others, so it has to change their mark too.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from permutile.arrays.host import NumpyArray
from permutile.dtypes import DType, kind

FILL_VALUE = "_FillValue"
MARKS = (FILL_VALUE, "missing_value")


def is_numeric(mark: Any) -> bool:
    """A mark may be a list: netCDF has no attribute without an axis, and `missing_value` can name several."""
    return all(
        isinstance(each, int | float | complex) for each in (mark if isinstance(mark, list) else [mark])
    )


def as_elements(mark: Any, dtype: DType) -> NumpyArray | None:
    """None if no element can have this value. A float is rounded, as the elements were."""
    if not is_numeric(mark):
        return np.array(mark, dtype) if isinstance(mark, str | bytes) and dtype.kind in "SU" else None
    try:
        with np.errstate(all="ignore"):
            elements = np.array(mark, dtype)
    except (OverflowError, TypeError, ValueError):
        return None
    return elements if dtype.kind in "fc" or elements.tolist() == mark else None


def after_cast(elements: NumpyArray, cast: Callable[[NumpyArray], NumpyArray]) -> Any:
    """The new mark, or None if the cast would turn missing elements into ordinary values."""
    result = cast(elements)
    if kind(result.dtype) in ("float", "complex"):
        wide = result.astype(complex)
        return (wide if elements.dtype.kind == "c" else wide.real).tolist()
    kept = kind(result.dtype) != "bool" and result.tolist() == elements.tolist()
    return result.tolist() if kept else None
