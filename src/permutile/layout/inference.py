"""Traces the function of `elementwise` alone, to learn its types before there is an output."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from permutile.dtypes import BOOL, INT64, DType
from permutile.errors import ArgumentError, CompileError
from permutile.ir import nodes as ir
from permutile.ir.integers import range_of
from permutile.ir.source import located
from permutile.kernel.arguments import Output, Parameters, describe
from permutile.language import values
from permutile.language.tracer import ScalarArgument, Signature, trace
from permutile.layout.kernels import Role, load_operands
from permutile.runtime.launch import check_integers
from permutile.view import View

_TILE = (2,)  # more than one lane, so that nothing mistakes it for a scalar
_ACROSS_LANES = (ir.Reduce, ir.Iota, ir.Permute, ir.Slice, ir.Reshape, ir.Concatenate, ir.GridExtent)


class Narrowing(NamedTuple):
    """A Python integer that the function converts to a narrower integer dtype."""

    scalar: int  # its place among the scalar operands
    dtype: DType
    low: int
    high: int


class Inferred(NamedTuple):
    dtype: DType
    narrowings: tuple[Narrowing, ...]

    def check(self, scalars: Sequence[Any]) -> None:
        """As in NumPy 2, a Python integer does not wrap on its way into an operation."""
        for scalar, dtype, low, high in self.narrowings:
            if not low <= scalars[scalar] <= high:
                raise ArgumentError(
                    f"elementwise: the Python integer {scalars[scalar]} is out of range for {dtype}. "
                    "Widen the other operand with .astype, or pass a NumPy scalar such as np.int64"
                )


def infer(fn: Callable[..., Any], operands: Sequence[Any]) -> Inferred:
    """Each operand is the dtype of an array, or a scalar. Raises unless `fn` works element by element."""
    _check_callable(fn, len(operands))
    roles: list[Role] = ["input" if isinstance(operand, np.dtype) else "scalar" for operand in operands]
    found: list[DType] = []

    def elementwise(dst: Any, *arguments: Any) -> None:
        value = fn(*load_operands(dst, arguments, roles))
        if value is None or isinstance(value, tuple | list | str):
            raise CompileError(f"elementwise: its function must return one value, not {type(value).__name__}")
        result = values.held(values.as_operand(value))
        found.append(result.dtype)

    arguments = [_vector(operand) if isinstance(operand, np.dtype) else operand for operand in operands]
    described = describe(Parameters(elementwise), [Output(_vector(BOOL), _TILE), *arguments])
    program = trace(elementwise, Signature(described.arguments, ()))
    _check_lanes_apart(program)
    check_integers("elementwise", described.scalars)
    weak = {each.number for each in described.arguments if isinstance(each, ScalarArgument) and each.weak}
    inferred = Inferred(found[0], _narrowings(program, weak))
    inferred.check(described.scalars)
    return inferred


def _narrowings(program: ir.Program, weak: set[int]) -> tuple[Narrowing, ...]:
    """Those outside run-time control flow, which may rule out the values that do not fit."""
    return tuple(
        Narrowing(node.source.number, node.dtype, *range_of(node.dtype))
        for node in program.body
        if isinstance(node, ir.Cast)
        and isinstance(node.source, ir.Scalar)
        and node.source.number in weak
        and node.source.dtype == INT64
        and node.dtype.kind in "iu"
        and node.dtype.itemsize < INT64.itemsize  # an exact comparison with uint64 converts negative ones too
    )


def _vector(dtype: DType) -> View:
    return View(0, _TILE, (dtype.itemsize,), dtype, "cpu")


def _check_callable(fn: Any, count: int) -> None:
    if not callable(fn):
        raise ArgumentError(f"elementwise takes a function first, not {type(fn).__name__}")
    if isinstance(fn, np.ufunc):
        raise CompileError(f"elementwise cannot trace NumPy's {fn.__name__}: write it with operators and tl")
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
