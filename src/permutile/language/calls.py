"""Gives a kernel, and every function that it calls, the rewritten form that can be traced."""

import dis
import functools
import inspect
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from permutile.language import flow
from permutile.language.engine import Signature
from permutile.language.origins import is_users
from permutile.language.rewrite import rewrite
from permutile.language.sources import RUNTIME, compile_like, find_definition
from permutile.language.stand_ins import STAND_INS

_FUNCTIONS_REMEMBERED = 1024  # more than a program has kernels and helpers; a rewrite takes milliseconds

# Instructions that branch, or that reach a function from anywhere but an argument.
_NEEDING_A_REWRITE = frozenset(dis.hasjrel) | {
    code
    for name, code in dis.opmap.items()
    if name.endswith(("_NOT", "_GLOBAL", "_DEREF", "MAKE_FUNCTION", "IMPORT_NAME"))
}


def kernel_callee(function: Any, signature: Signature) -> Any:
    """A straight kernel that touches only its arrays is spared the milliseconds of reading its source."""
    is_straight = (
        type(function) is FunctionType
        and not (signature.constants or function.__defaults__ or function.__kwdefaults__)
        and _NEEDING_A_REWRITE.isdisjoint(function.__code__.co_code[::2])
    )
    return function if is_straight else callee(function)


def callee(function: Any) -> Any:
    """What to call in its place. A function with no source runs as it is, until it needs more."""
    kind = type(function)
    if kind is FunctionType:
        return _rewritten(function)
    if kind is MethodType:
        inner = callee(function.__func__)
        return function if inner is function.__func__ else MethodType(inner, function.__self__)
    if kind is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    if kind is type or kind is BuiltinFunctionType:
        return STAND_INS.get(id(function), function)
    call = inspect.getattr_static(kind, "__call__", None)
    return callee(MethodType(call, function)) if type(call) is FunctionType else function


_RUNTIME_CELL = CellType(
    SimpleNamespace(callee=callee, **{name: getattr(flow, name) for name in flow.__all__})
)


def _rewritten(function: FunctionType) -> FunctionType:
    original = function.__code__
    if not is_users(function.__globals__) or RUNTIME in original.co_freevars:
        return function
    code = _rewritten_code(original, original.co_filename)
    if code is None:
        return function
    cells = dict(zip(original.co_freevars, function.__closure__ or (), strict=True))
    cells[RUNTIME] = _RUNTIME_CELL
    closure = tuple(cells[name] for name in code.co_freevars)
    rewritten = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    rewritten.__kwdefaults__ = function.__kwdefaults__
    return rewritten


@functools.lru_cache(maxsize=_FUNCTIONS_REMEMBERED)
def _rewritten_code(code: CodeType, _file: str) -> CodeType | None:
    """Code objects from different files can be equal, so the file is part of the key."""
    try:
        definition = find_definition(code)
        return None if definition is None else compile_like(rewrite(definition), code)
    except RecursionError:  # Python compiles deeper expressions than it can walk
        return None
