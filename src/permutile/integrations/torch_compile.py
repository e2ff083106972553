"""The layout functions as Dynamo meets them. This module is imported while it traces, and not before.

Dynamo puts a call of `torch_calls` in its graph unread. The next stage runs that call on fake tensors and
records our operator, so none of our validation has to be code that Dynamo can follow.
"""

from collections.abc import Callable
from typing import Any

import torch

from permutile import layout
from permutile.dtypes import as_dtype
from permutile.integrations import torch_calls


def permute(x: torch.Tensor, axes: Any = None, *, out: Any = None, dtype: Any = None) -> Any:
    return _in_graph("permute", x, (axes,), out, _dtype_name(dtype), {})


def contiguous(x: torch.Tensor, order: str = "C") -> Any:
    return _contiguous(x, order)


def copy(x: torch.Tensor, *, out: Any = None, dtype: Any = None, device: Any = None) -> Any:
    return _in_graph("copy", x, (), out, _dtype_name(dtype), {"device": device})


def rearrange(x: torch.Tensor, pattern: str, /, *, out: Any = None, dtype: Any = None, **sizes: Any) -> Any:
    return _in_graph("rearrange", x, (pattern,), out, _dtype_name(dtype), sizes)


@torch.compiler.disable(reason="pt.elementwise is not a torch operator")
def elementwise(fn: Callable[..., Any], *operands: Any, out: Any = None, dtype: Any = None) -> Any:
    return layout.elementwise(fn, operands, out, dtype)


@torch.compiler.allow_in_graph
def _in_graph(
    name: str, x: Any, arguments: tuple[Any, ...], out: Any, dtype: Any, options: dict[str, Any]
) -> Any:
    return getattr(torch_calls, name)(x, *arguments, out=out, dtype=dtype, **options)


_contiguous = torch.compiler.allow_in_graph(torch_calls.contiguous)


@torch.compiler.assume_constant_result
def _dtype_name(spec: Any) -> Any:
    """A graph can hold a name, but not NumPy's object."""
    return None if spec is None else str(as_dtype(spec))
