"""The attributes that say which value marks missing data, as netCDF and xarray read them.

A cast changes the missing elements like any others, so it has to change their mark too.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from permutile.arrays.host import NumpyArray
from permutile.cli.files.jobs import Conversion, Job
from permutile.dtypes import INT64, DType, kind, native

FILL_VALUE = "_FillValue"
MARKS = (FILL_VALUE, "missing_value")
_UNSIGNED = "_Unsigned"  # It says that the integers have the other signedness than their type.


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


def follow_casts(conversion: Conversion) -> None:
    for job in conversion.jobs:
        if native(job.dtype) != native(job.array.dtype):
            for thing in _rewrite_attributes(job):
                conversion.lose(thing.format(conversion.label(job.array)))


def _rewrite_attributes(job: Job) -> Iterator[str]:
    """Yields what the cast would lose, with `{}` for the array."""
    attributes, stored = job.array.attributes, job.array.dtype
    if _UNSIGNED in attributes:
        job.rewritten[_UNSIGNED] = None
        if job.from_dtype == stored:
            yield f"what {_UNSIGNED} says of {{}}, unless --from-dtype names its true type"
    is_time = native(stored) == INT64 and " since " in str(attributes.get("units"))
    if is_time and job.dtype.kind not in "mM" and not attributes.keys() & MARKS:
        yield "which times of {} are missing: xarray stores them as the lowest int64"
    for name in MARKS:
        if not is_numeric(mark := attributes.get(name)):
            continue
        elements = as_elements(mark, stored)
        job.rewritten[name] = None if elements is None else _after_cast(elements, job)
        if elements is not None and job.rewritten[name] is None:
            yield f"which elements of {{}} are missing: the new type has no value for its {name}, {mark}"


def _after_cast(elements: NumpyArray, job: Job) -> Any:
    """The new mark, or None if the cast would turn missing elements into ordinary values."""
    result, new = job.cast(elements), kind(job.dtype)
    if new in ("float", "complex"):
        wide = result.astype(complex)
        return (wide if elements.dtype.kind == "c" else wide.real).tolist()
    kept = new in ("int", "uint") and result.tolist() == elements.view(job.from_dtype).tolist()
    return result.tolist() if kept else None
