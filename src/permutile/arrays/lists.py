"""Numbers and lists as arrays, for the calls that need an operand's shape before they borrow it."""

import sys
from typing import Any

import numpy as np

from permutile.arrays import gate
from permutile.arrays.numpy_adapter import refuse_masks
from permutile.arrays.registry import SEQUENCE_TYPES, adapters
from permutile.dtypes import SCALAR_TYPES
from permutile.errors import ArgumentError


def as_array(value: Any) -> Any:
    """Numbers and lists mean what they do to NumPy. Anything else comes back as it is."""
    if type(value) in adapters or not isinstance(value, (*SCALAR_TYPES, *SEQUENCE_TYPES)):
        return value
    if "torch" in sys.modules and gate.is_traced():  # A tracer would miss NumPy's reading of a tensor.
        gate.admit(value)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"this {type(value).__name__} is not an array: {error}") from None
    refuse_masks(value, array.ndim - 1)
    return array
