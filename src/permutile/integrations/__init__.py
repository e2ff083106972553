"""Arrays that have no memory to lend yet, or that carry a history, go through their framework's machinery.

The modules that `route` gives have the layout functions of `api`, with the same signatures.
"""

import sys
from typing import Any

from numpy import ndarray

from permutile.arrays.dynamo import under_dynamo


def route(x: Any) -> Any:
    """The module that must serve a call on `x`, or None if `layout` can.

    Dynamo traces this. It follows import statements, and would stumble over a cache or over `importlib`.
    """
    if under_dynamo():
        import permutile.integrations.torch_compile as torch_compile

        return torch_compile
    if type(x) is ndarray:
        return None
    if isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
        import permutile.integrations.torch_calls as torch_calls

        return torch_calls if torch_calls.is_tracked(x) else None
    if isinstance(x, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        import permutile.integrations.jax_calls as jax_calls

        return jax_calls
    if isinstance(x, getattr(sys.modules.get("dask.array"), "Array", ())):
        import permutile.integrations.dask_calls as dask_calls

        return dask_calls
    return None
