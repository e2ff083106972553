"""`permutile::permute`, the one operator behind every layout function that torch differentiates or traces.

It permutes, casts and changes device. The other functions are views before and after it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _has_storage, _is_tracing, _len_torch_dispatch_stack

from permutile import layout
from permutile.arrays.torch_adapter import has_tangent, needs_gradient
from permutile.axes import batched_axes, inverse_axes, normalise_axes

NAME = "permutile::permute"


def is_traced() -> bool:
    """Whether something records or transforms operators, and so has to see ours."""
    return _len_torch_dispatch_stack() > 0 or _are_functorch_transforms_active() or _is_tracing()


def move(x: torch.Tensor, axes: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A C-contiguous `x.permute(axes).to(device, dtype)`, with every rule of differentiation."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return _run(x.detach(), axes, dtype, device)
    if _are_functorch_transforms_active() and not torch._is_functional_tensor(x):
        function: Any = _UnderTransforms
    elif has_tangent(x) if is_traced() else needs_gradient(x):  # a trace keeps only the operator's own rule
        function = _UnderAutograd
    else:
        return _run(x, axes, dtype, device)
    result: torch.Tensor = function.apply(x, axes, dtype, device)
    return result


def _run(x: torch.Tensor, axes: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The dispatcher costs more than a small move, so a tensor with memory of its own goes round it."""
    has_memory = _has_storage(x) and not x._is_zerotensor()
    run = _compute if has_memory and not is_traced() else torch.ops.permutile.permute.default
    result: torch.Tensor = run(x, axes, dtype, None if device == x.device else device)
    return result


def _compute(
    x: torch.Tensor, axes: Sequence[int], dtype: torch.dtype | None = None, device: torch.device | None = None
) -> Any:
    if device is None or device == x.device:
        return layout.permute(x, tuple(axes), None, None if dtype == x.dtype else dtype, compiled=True)
    return layout.copy(x.permute(normalise_axes(axes, x.shape)), None, dtype, device)


def _result_like(
    x: torch.Tensor, axes: Sequence[int], dtype: torch.dtype | None = None, device: torch.device | None = None
) -> torch.Tensor:
    shape = [x.shape[axis] for axis in normalise_axes(axes, x.shape)]
    return x.new_empty(shape, dtype=dtype, device=device)


def _batched(
    info: object,
    dims: tuple[Any, ...],
    x: torch.Tensor,
    axes: Sequence[int],
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> tuple[torch.Tensor, int]:
    inner = normalise_axes(axes, x.shape[: dims[0]] + x.shape[dims[0] + 1 :])
    return move(x, batched_axes(inner, dims[0]), dtype or x.dtype, device or x.device), 0


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, axes = inputs[:2]
    ctx.axes = normalise_axes(axes, x.shape)
    ctx.source, ctx.target = (x.dtype, x.device), (output.dtype, output.device)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """The inverse move. It is differentiable itself, which gives every higher order."""
    dtype, device = ctx.source
    if gradient.is_complex() and not dtype.is_complex:
        gradient = gradient.real
    return move(gradient, inverse_axes(ctx.axes), dtype, device), None, None, None


class _Move(torch.autograd.Function):
    """An operator takes a backward rule only. Forward mode and torch.func need a Function around it."""

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: None) -> torch.Tensor:
        return move(tangent, ctx.axes, *ctx.target)


class _UnderTransforms(_Move):
    forward = staticmethod(_run)
    setup_context = staticmethod(_remember)
    vmap = staticmethod(_batched)


class _UnderAutograd(_Move):
    """With a `setup_context`, torch would inspect the signature of `forward` at every call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        result = _run(*inputs)
        _remember(ctx, inputs, result)
        return result


torch.library.define(
    NAME,
    "(Tensor x, int[] axes, ScalarType? dtype=None, Device? device=None) -> Tensor",
    # Any strides will do, so Inductor need not copy an input to give it those that it had in eager mode.
    tags=(torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag),
)
torch.library.impl(NAME, "default", _compute)
torch.library.register_fake(NAME, _result_like)
torch.library.register_vmap(NAME, _batched)
torch.library.register_autograd(NAME, _backward, setup_context=_remember)
