"""The layout functions on tensors that torch differentiates, batches or traces."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from permutile import layout
from permutile.arrays import as_device
from permutile.arrays.torch_adapter import check_strided, needs_gradient, torch_dtype
from permutile.axes import check_order, normalise_axes
from permutile.dtypes import after_cast, as_dtype
from permutile.errors import ArgumentError, UnsupportedError
from permutile.integrations.torch_operator import is_traced, move


def is_needed(x: torch.Tensor) -> bool:
    return needs_gradient(x) or is_traced()


def check(x: torch.Tensor, out: Any) -> None:
    check_strided(x)


def permute(x: torch.Tensor, axes: Any = None, *, out: Any = None, dtype: Any = None) -> Any:
    if _is_for_layout(x, out):
        return layout.permute(x, axes, out, dtype)
    check_strided(x)
    return _deliver(move(x, normalise_axes(axes, x.shape), _result_dtype(x, dtype), x.device), out)


def contiguous(x: torch.Tensor, order: str = "C") -> torch.Tensor:
    check_order(order)
    check_strided(x)
    axes = tuple(range(x.ndim))[:: 1 if order == "C" else -1]
    if x.permute(axes).is_contiguous():
        return x
    result = move(x, axes, x.dtype, x.device)
    return result if order == "C" else result.permute(axes)


def copy(x: torch.Tensor, *, out: Any = None, dtype: Any = None, device: Any = None) -> Any:
    if _is_for_layout(x, out):
        return layout.copy(x, out, dtype, device)
    check_strided(x)
    own_device = x.device if out is None else out.device
    target = own_device if device is None else torch.device(as_device(device))
    if out is not None:
        try:
            x = x.expand(out.shape)
        except RuntimeError:
            raise ArgumentError(f"shape {tuple(x.shape)} does not broadcast to {tuple(out.shape)}") from None
    return _deliver(move(x, tuple(range(x.ndim)), _result_dtype(x, dtype), target), out)


def rearrange(x: torch.Tensor, pattern: str, /, *, out: Any = None, dtype: Any = None, **sizes: Any) -> Any:
    if _is_for_layout(x, out):
        return layout.rearrange(x, pattern, out, dtype, sizes)
    check_strided(x)
    split, axes, final = _recipe(pattern, tuple(x.shape), sizes)
    result = move(_reshape(x, split), axes, _result_dtype(x, dtype), x.device)
    return _deliver(_reshape(result, final), out)


def elementwise(fn: Callable[..., Any], *operands: Any, out: Any = None, dtype: Any = None) -> Any:
    """It has no operator, so it runs on plain tensors and refuses the others."""
    return layout.elementwise(fn, operands, out, dtype)


def _is_for_layout(x: torch.Tensor, out: Any) -> bool:
    """A tracer can record a write to a tensor. Any other `out` is for `layout` to fill, or to refuse."""
    if out is None:
        return False
    return not isinstance(out, torch.Tensor) or needs_gradient(x) or needs_gradient(out) or not is_traced()


def _deliver(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    if out is None:
        return result
    for attribute in ("shape", "dtype", "device"):
        have, need = getattr(out, attribute), getattr(result, attribute)
        if have != need:
            raise ArgumentError(f"out has {attribute} {have}, and the result has {need}")
    return out.copy_(result)


def _result_dtype(x: torch.Tensor, spec: Any) -> torch.dtype:
    if spec is None:
        return x.dtype
    dtype = torch_dtype(after_cast(as_dtype(x.dtype), spec))
    if dtype is None:
        raise UnsupportedError(
            f"torch has no dtype {as_dtype(spec)}, so it cannot differentiate or trace this cast"
        )
    return dtype


def _reshape(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return x if tuple(x.shape) == tuple(shape) else x.view(shape)


def _recipe(pattern: str, shape: tuple[Any, ...], sizes: Mapping[str, Any]) -> tuple[Sequence[int], ...]:
    if not any(isinstance(extent, torch.SymInt) for extent in (*shape, *sizes.values())):
        return layout.recipe(pattern, shape, sizes)
    # Symbolic extents are not hashable, so they must go round the caches, as in einops' own torch support.
    from einops import einops

    steps = einops._prepare_transformation_recipe(pattern, "rearrange", tuple(sizes), len(shape))
    split, axes, _, _, final, _ = einops._reconstruct_from_shape_uncached(
        steps, list(shape), list(sizes.items())
    )
    split = list(shape) if split is None else split
    axes = list(range(len(split))) if axes is None else axes
    return split, axes, [split[axis] for axis in axes] if final is None else final
