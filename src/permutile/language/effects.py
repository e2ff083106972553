"""Notices Python side effects in run-time control flow, whose body is traced once however often it runs."""

import array
import collections
import dis
import functools
import gc
import itertools
import operator
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any
from zlib import crc32

import numpy as np

from permutile.language.engine import refusal
from permutile.language.origins import is_users
from permutile.language.sources import RUNTIME

WATCHED_BYTES = 2**20  # of an array's elements; reading a larger one would cost more than the whole trace

_CODES_REMEMBERED = 1024  # reading a function's instructions costs more than watching what it reaches
_ATOMS = (int, float, complex, str, bytes, bool, type(None))
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)


class Snapshot:
    """The state of every object that some functions can reach, apart from the variables that are carried."""

    def __init__(self, roots: Iterable[object], carried: Collection[CellType] = ()) -> None:
        self._states: list[tuple[object, str, list[object], object]] = []
        ignored = {id(cell) for cell in carried}
        seen: set[int] = set()
        pending = [("", root) for root in roots]
        while pending:
            name, thing = pending.pop()
            if type(thing) in _ATOMS or id(thing) in seen:
                continue
            seen.add(id(thing))
            parts = list(_parts(thing))
            if id(thing) not in ignored:
                self._states.append((thing, name, [part for _, part in parts], _measure(thing)))
            pending += [(name or label, part) for label, part in parts]

    def require_unchanged(self) -> None:
        for thing, name, before, measure in self._states:
            after = list(_parts(thing))
            changed = [label for (label, new), old in zip(after, before, strict=False) if new is not old]
            if changed or len(after) != len(before) or _measure(thing) != measure:
                culprit = name or next(filter(None, changed), "a global variable")
                raise refusal(
                    f"`{culprit}` is changed as a Python side effect inside a run-time `if` or loop, whose "
                    "body is traced once however often it runs. Assign a new value to a plain local variable "
                    "instead; tuples, lists and dicts of tiles can be carried that way."
                )


@functools.lru_cache(maxsize=_CODES_REMEMBERED)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that a function mentions, and those with its attributes."""
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    own = tuple(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return sum((names for names, _ in inner), own), sum((names for _, names in inner), code.co_names)


def _is_watched(namespace: Mapping[str, Any]) -> bool:
    """Our own caches change at any time, and never what a kernel means."""
    return is_users(namespace) and str(namespace.get("__name__")).partition(".")[0] != "permutile"


def _is_users_class(kind: type) -> bool:
    return _is_watched(getattr(sys.modules.get(kind.__module__), "__dict__", {}))


def _parts(thing: Any) -> Iterator[tuple[str, object]]:
    """The objects that one holds, with their names if they are variables."""
    kind = type(thing)
    if kind is FunctionType:
        if _is_watched(thing.__globals__):
            yield from _function_parts(thing)
        return
    parts: Iterable[object] = ()
    if issubclass(kind, _COLLECTIONS):
        parts = thing
    elif issubclass(kind, dict):
        parts = itertools.chain.from_iterable(thing.items())
    elif kind is CellType:
        parts = gc.get_referents(thing)
    elif kind is MethodType or kind is BuiltinMethodType:
        parts = thing.__self__, getattr(thing, "__func__", None)
    elif kind is functools.partial:
        parts = thing.func, thing.args, thing.keywords
    elif issubclass(kind, type):
        parts = (*vars(thing).values(), *thing.__bases__) if _is_users_class(thing) else ()
    elif kind is SimpleNamespace or _is_users_class(kind):
        getattr(thing, "__dict__", None)  # made on first use, which is no change
        parts = gc.get_referents(thing)
    elif issubclass(kind, Iterator) and not hasattr(kind, "fileno"):
        parts = [part for part in gc.get_referents(thing) if not isinstance(part, CodeType | FrameType)]
    yield from zip(itertools.repeat(""), parts)


def _function_parts(function: FunctionType) -> Iterator[tuple[str, object]]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    yield from ((name, cell) for name, cell in cells if name != RUNTIME)
    for part in (function.__defaults__, function.__kwdefaults__, vars(function)):
        yield "", part
    global_names, all_names = _names_in(function.__code__)
    held = [function.__globals__.get(name) for name in global_names]
    yield from zip(global_names, held, strict=True)
    held += [value for cell in function.__closure__ or () for value in gc.get_referents(cell)]
    modules: list[ModuleType] = []
    for module in held:  # grows by the attributes of the user's modules
        if type(module) is ModuleType and module not in modules and _is_watched(vars(module)):
            modules.append(module)
            attributes = [vars(module).get(name) for name in all_names]
            yield from zip(all_names, attributes, strict=True)
            held += attributes


def _measure(thing: Any) -> object:
    """State that is not in other objects."""
    kind = type(thing)
    if issubclass(kind, np.ndarray | bytearray | array.array):
        return crc32(np.asarray(thing).tobytes()) if np.asarray(thing).nbytes <= WATCHED_BYTES else None
    if kind is GeneratorType:
        return thing.gi_frame and thing.gi_frame.f_lasti
    if kind is itertools.count:
        return repr(thing)
    if issubclass(kind, Iterator) and kind.__module__ == "builtins":
        return operator.length_hint(thing)
    return None
