# mypy: allow-untyped-calls
"""The layout functions under `jit`, `grad` and `vmap`."""

from collections.abc import Callable
from typing import Any, NoReturn

from permutile import layout
from permutile.arrays.jax_adapter import can_hold, check_dtype
from permutile.axes import normalise_axes
from permutile.dtypes import as_dtype
from permutile.errors import ArgumentError, UnsupportedError
from permutile.integrations.jax_primitive import permute_p


def permute(x: Any, axes: Any = None, *, out: Any = None, dtype: Any = None) -> Any:
    if out is not None:
        raise ArgumentError(
            "JAX arrays are immutable, so there is no out= for a traced one: use the returned array"
        )
    check_dtype(x.dtype)
    target = x.dtype if dtype is None else as_dtype(dtype)
    if not can_hold(target):
        raise UnsupportedError(f"a traced JAX array cannot hold {target}; 64-bit types need jax_enable_x64")
    layout.check_cast(x.dtype, target)
    return permute_p.bind(x, axes=normalise_axes(axes, x.shape), dtype=target)


def contiguous(x: Any, order: str = "C") -> Any:
    if order == "C":
        return x
    if order == "F":
        raise UnsupportedError("a traced JAX array has no Fortran order: XLA chooses its layout")
    raise ArgumentError(f'order is "C" or "F", not {order!r}')


def copy(x: Any, *, out: Any = None, dtype: Any = None, device: Any = None) -> Any:
    if device is not None:
        raise UnsupportedError("a traced JAX array cannot change device here: use jax.device_put")
    return permute(x, range(x.ndim), out=out, dtype=dtype)


def rearrange(x: Any, pattern: str, /, *, out: Any = None, dtype: Any = None, **sizes: Any) -> Any:
    split, axes, final = layout.recipe(pattern, x.shape, sizes)
    return permute(x.reshape(split), axes, out=out, dtype=dtype).reshape(final)


def elementwise(fn: Callable[..., Any], *operands: Any, out: Any = None, dtype: Any = None) -> NoReturn:
    raise UnsupportedError(
        "elementwise does not run under jit, grad or vmap, where XLA fuses jax.numpy itself"
    )
