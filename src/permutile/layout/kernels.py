"""The library's kernels. They are ordinary programs of the language: all their speed is the compiler's."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from permutile import language as tl
from permutile.kernel.decorator import kernel

# What an operand of `elementwise` is: an input, a run-time scalar, or the output itself.
OperandRole: TypeAlias = Literal["input", "scalar", "output"]


@kernel
def move(dst: Any, src: Any) -> None:
    dst.store(src.load_like(dst))


@kernel
def elementwise(dst: Any, *arguments: Any, fn: Callable[..., Any], roles: tuple[OperandRole, ...]) -> None:
    dst.store(fn(*load_operands(dst, arguments, roles)))


def roles_of(operands: Sequence[Any]) -> list[OperandRole]:
    """Each operand is the dtype of an array, or a scalar."""
    return ["input" if isinstance(operand, np.dtype) else "scalar" for operand in operands]


def load_operands(dst: Any, arguments: Sequence[Any], roles: Sequence[OperandRole]) -> list[Any]:
    """There is an argument for each role but "output"."""
    given = iter(arguments)
    load = {"input": lambda: next(given).load_like(dst), "scalar": lambda: next(given), "output": dst.load}
    return [load[role]() for role in roles]


@kernel
def fill(dst: Any, *words: Any) -> None:
    """Several words run along the last axis."""
    dst.store(tl.stack(words) if len(words) > 1 else words[0])


@kernel
def arange(dst: Any, start: Any, step: Any) -> None:
    dst.store(start + (dst.origin[0] + tl.iota(dst.tile_shape, 0)).astype(step.dtype) * step)


@kernel
def swap(upper: Any, lower: Any) -> None:
    """The outputs are square matrices and their transposes, so a block may write only one side's tiles."""
    _, row, column, _ = tl.block_index()
    if row < column:
        above, below = upper.load(), lower.load()
        upper.store(below)
        lower.store(above)
    elif row == column:
        upper.store(upper.load().permute((0, 2, 1, 3)))
