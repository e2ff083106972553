"""Traces the function of `elementwise` alone, to learn its dtype before there is an output."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from permutile.dtypes import BOOL, DType
from permutile.errors import ArgumentError, CompileError
from permutile.ir import nodes as ir
from permutile.ir.source import located
from permutile.kernel.arguments import Output, Parameters, describe
from permutile.language import values
from permutile.language.tracer import Signature, trace
from permutile.layout.kernels import Role, load_operands
from permutile.view import View

_TILE = (2,)  # more than one lane, so that nothing mistakes it for a scalar
_ACROSS_LANES = (ir.Reduce, ir.Iota, ir.Permute, ir.Slice, ir.Reshape, ir.Concatenate, ir.GridExtent)


def result_dtype(fn: Callable[..., Any], operands: Sequence[Any]) -> DType:
    """Each operand is the dtype of an array, or a scalar. Raises unless `fn` works element by element."""
    _check_callable(fn, len(operands))
    roles: list[Role] = ["input" if isinstance(operand, np.dtype) else "scalar" for operand in operands]
    found: list[DType] = []

    def elementwise(dst: Any, *arguments: Any) -> None:
        value = fn(*load_operands(dst, arguments, roles))
        if value is None or isinstance(value, tuple | list):
            raise CompileError(f"elementwise: its function must return one value, not {type(value).__name__}")
        result = values.held(values.as_operand(value))
        found.append(result.dtype)

    arguments = [_vector(operand) if isinstance(operand, np.dtype) else operand for operand in operands]
    described = describe(Parameters(elementwise), [Output(_vector(BOOL), _TILE), *arguments])
    _check_lanes_apart(trace(elementwise, Signature(described.arguments, ())))
    return found[0]


def _vector(dtype: DType) -> View:
    return View(0, _TILE, (dtype.itemsize,), dtype, "cpu")


def _check_callable(fn: Any, count: int) -> None:
    if not callable(fn):
        raise ArgumentError(f"elementwise takes a function first, not {type(fn).__name__}")
    if inspect.isfunction(fn):
        try:
            inspect.signature(fn).bind(*range(count))
        except TypeError as error:
            raise ArgumentError(
                f"elementwise: {fn.__name__}{inspect.signature(fn)} cannot take {count} operands: {error}"
            ) from None


def _check_lanes_apart(program: ir.Program) -> None:
    """The tile is the library's choice, so a result must not depend on it."""
    for node in ir.walk(program.body):
        uses_block = any(isinstance(operand, ir.BlockIndex) for operand in ir.operands(node))
        if isinstance(node, _ACROSS_LANES) or (uses_block and not isinstance(node, ir.Load)):
            message = (
                "elementwise: its function may not reduce, reshape, index or count lanes, since each element "
                "stands alone. Write a kernel with @pt.kernel for that."
            )
            raise CompileError(located(node.location, message))
