"""Traces the function of `elementwise` alone, to learn its types before there is an output."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from permutile.dtypes import BOOL, DType
from permutile.errors import ArgumentError, CompileError
from permutile.kernel.arguments import OutputView, Parameters, describe
from permutile.language.author import values
from permutile.language.engine import engine
from permutile.language.tracing.repeatable import traced_per_element
from permutile.language.tracing.tracer import Signature, trace
from permutile.layout.kernels import load_operands, roles_of
from permutile.runtime.launch import check_integers
from permutile.view import View

_TILE = (2,)  # more than one lane, so that nothing mistakes it for a scalar


class Inferred(NamedTuple):
    dtype: DType


def infer(fn: Callable[..., Any], operands: Sequence[Any]) -> Inferred:
    """Each operand is the dtype of an array, or a scalar. Raises unless `fn` works element by element."""
    _check_callable(fn, len(operands))
    roles = roles_of(operands)
    found: list[DType] = []

    def elementwise(dst: Any, *arguments: Any) -> None:
        engine().hides_tiles = True
        value = fn(*load_operands(dst, arguments, roles))
        if value is None or isinstance(value, tuple | list | str):
            raise CompileError(f"elementwise: its function must return one value, not {type(value).__name__}")
        result = values.held(values.as_operand(value))
        found.append(result.dtype)

    arguments = [_vector(operand) if isinstance(operand, np.dtype) else operand for operand in operands]
    described = describe(Parameters(elementwise), [OutputView(_vector(BOOL), _TILE), *arguments])
    traced_per_element(fn, lambda: trace(elementwise, Signature(described.arguments, ())))
    check_integers("elementwise", described.scalars)
    return Inferred(found[-1])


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
