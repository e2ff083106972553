"""A key for all that tracing a function can depend on: its code and, by value, whatever it can reach.

Equal fingerprints promise equal traces. Where that cannot be promised cheaply (a large array, an object with
hidden state, a call of `random` or `open`), the fingerprint is `Volatile`, and only a new trace can tell.
"""

import builtins
import enum
import functools
import struct
import sys
import types
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from permutile.kernel.references import Path, references

# Past these, a new trace is about as quick as a fingerprint, and keeps no copy.
MOST_VALUES = 2000
MOST_DEPTH = 40
MOST_ARRAY_BYTES = 64 << 10

# What these packages offer depends on its arguments alone, and is not rebound.
_PURE_PACKAGES = frozenset(
    {"permutile", "numpy", "ml_dtypes", "builtins", "math", "cmath", "operator", "_operator", "itertools"}
    | {
        "functools",
        "_functools",
        "collections",
        "dataclasses",
        "enum",
        "typing",
        "abc",
        "fractions",
        "struct",
    }
)
_IMPURE_IN_NUMPY = frozenset({"random", "load", "loadtxt", "fromfile", "genfromtxt", "memmap"})
_IMPURE_BUILTINS = frozenset({"open", "input", "eval", "exec", "globals", "__import__"})
_PLAIN_TYPES = frozenset({int, bool, str, bytes, type(None), type(...), range})
_ARRAY_FACTS = frozenset({"shape", "ndim", "dtype", "size", "itemsize"})
_FIELD_DESCRIPTORS = frozenset({"member_descriptor", "getset_descriptor", "_tuplegetter", "_abc_data"})
_UNTRACED_METHODS = frozenset({"__repr__", "__setattr__", "__delattr__"})  # dataclasses generate them
_MADE_AT_RUN_TIME = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_UNBOUND = object()
_float_bits = struct.Struct("d").pack


class Volatile:
    """The fingerprint that equals no other. There is no point in caching under it."""


class _OpaqueError(Exception):
    pass


def fingerprint(value: object) -> Hashable:
    """Of a function, or any other value. It tells 1, 1.0 and True apart, and 0.0 from -0.0."""
    try:
        return _Walk().key(value)
    except _OpaqueError:
        return Volatile()


@functools.lru_cache(maxsize=1024)
def _is_pure(module: str | None) -> bool:
    return (
        module is not None
        and module.partition(".")[0] in _PURE_PACKAGES
        and not module.startswith("numpy.random")
    )


def _is_torchs(kind: type, name: str) -> bool:
    return kind.__name__ == name and kind.__module__ == "torch"


class _Walk:
    __slots__ = ("_budget", "_depth", "_seen")

    def __init__(self) -> None:
        self._budget, self._depth = MOST_VALUES, 0
        self._seen: dict[int, tuple[int, object]] = {}  # holds each object, so that no id is reused

    def key(self, value: Any) -> Hashable:
        kind: type = type(value)
        if kind in _PLAIN_TYPES:
            return kind, value
        if kind is float:
            return _float_bits(value)
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        if self._depth == MOST_DEPTH:
            raise _OpaqueError
        if kind is not tuple:
            self._seen[id(value)] = len(self._seen), value
        self._depth += 1
        key = self._function(value) if kind is types.FunctionType else self._compound(kind, value)
        self._depth -= 1
        return key

    def _all(self, values: Iterable[Any]) -> tuple[Hashable, ...]:
        keys = []
        for value in values:
            self._budget -= 1
            if self._budget < 0:
                raise _OpaqueError
            keys.append(self.key(value))
        return tuple(keys)

    def _function(self, fn: types.FunctionType) -> Hashable:
        scope, closure = fn.__globals__, fn.__closure__
        pure = _is_pure(scope.get("__name__"))
        if pure and closure is None:
            return fn.__code__, fn.__defaults__ and self.key(fn.__defaults__)
        used = references(fn.__code__)
        keys: list[Hashable] = [fn.__code__]
        if closure:
            for place, path in used.cells:
                try:
                    keys.append(self._reached(closure[place].cell_contents, path))
                except ValueError:  # not assigned yet
                    keys.append(None)
        if not pure:
            for path in used.globals:
                value = scope.get(path[0], _UNBOUND)
                if value is _UNBOUND and path[0] in _IMPURE_BUILTINS:
                    raise _OpaqueError
                keys.append(None if value is _UNBOUND else self._reached(value, path))
            if used.imports and ("random" in fn.__code__.co_names or not all(map(_is_pure, used.imports))):
                raise _OpaqueError
        if fn.__defaults__ or fn.__kwdefaults__ or fn.__dict__:
            keys.append(self._all((fn.__defaults__, fn.__kwdefaults__, fn.__dict__)))
        return tuple(keys)

    def _reached(self, value: Any, path: Path) -> Hashable:
        """Follows plain attributes, so that `self.eps` depends on one number and not on all of `self`."""
        for depth, name in enumerate(path[1:]):
            kind: Any = type(value)
            if kind is types.ModuleType and _is_pure(value.__name__):
                if name in _IMPURE_IN_NUMPY and value is np:
                    raise _OpaqueError
                return depth, value
            if (
                name in _ARRAY_FACTS
                and kind.__module__ in ("numpy", "torch", "cupy")
                and hasattr(value, "shape")
            ):
                return depth, name, self.key(getattr(value, name, None))
            plain = kind is types.ModuleType or kind.__getattribute__ is object.__getattribute__
            if not plain or hasattr(kind, name) or name not in getattr(value, "__dict__", ()):
                return depth, self.key(value)
            value = value.__dict__[name]
        return self.key(value)

    def _compound(self, kind: type, value: Any) -> Hashable:
        if kind in (tuple, list, set, frozenset) or _is_torchs(kind, "Size"):
            return kind, self._all(value)
        if kind in (dict, types.MappingProxyType):
            return kind, self._all(value), self._all(value.values())
        if kind is np.ndarray or isinstance(value, np.generic):
            if value.nbytes > MOST_ARRAY_BYTES or value.dtype.hasobject:
                raise _OpaqueError
            return kind, value.dtype, value.shape, value.tobytes()
        if isinstance(value, np.dtype) or _is_torchs(kind, "dtype"):
            return kind, value
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, enum.Enum):
            return self.key(kind), value.name, self.key(value.value)
        if kind is types.ModuleType or kind is np.ufunc or kind is types.BuiltinFunctionType:
            return self._native(kind, value)
        if kind.__name__ in _FIELD_DESCRIPTORS:
            return None
        return self.key(kind), self._all(_parts(kind, value))

    def _native(self, kind: type, value: Any) -> Hashable:
        if kind is np.ufunc:
            if any("O" in signature for signature in value.types) and value.ntypes == 1:
                raise _OpaqueError  # np.frompyfunc wraps Python code
            return kind, value
        owner = value if kind is types.ModuleType else value.__self__
        if not isinstance(owner, types.ModuleType):
            return self._all((owner, value.__name__))  # a bound method, such as a dict's `get`
        if not _is_pure(owner.__name__) or (owner is builtins and value.__name__ in _IMPURE_BUILTINS):
            raise _OpaqueError
        return kind, value

    def _class(self, cls: type) -> Hashable:
        home = cls.__module__
        # A class that `exec` or `types.new_class` made also claims to come from one of these.
        genuine = (
            not cls.__flags__ & _MADE_AT_RUN_TIME or getattr(sys.modules.get(home), cls.__name__, None) is cls
        )
        if genuine and (_is_pure(home) or home in ("types", "jax.numpy")):
            return cls
        if home.partition(".")[0] in sys.stdlib_module_names:
            raise _OpaqueError
        members = {
            name: member
            for name, member in vars(cls).items()
            if not name.startswith("__")
            or (isinstance(member, types.FunctionType) and name not in _UNTRACED_METHODS)
        }
        return cls.__qualname__, self.key(members), self._all(cls.__bases__)


def _parts(kind: type, value: Any) -> Iterable[Any]:
    """All the state of an object."""
    if kind is complex:
        return value.real, value.imag
    if kind is slice:
        return value.start, value.stop, value.step
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind is staticmethod or kind is classmethod:
        return (value.__func__,)
    if kind is property:
        return (value.fget,)
    if kind is types.SimpleNamespace:
        return (vars(value),)
    if any(
        getattr(kind, name) is not getattr(object, name)
        for name in ("__reduce__", "__reduce_ex__", "__getstate__")
    ):
        raise _OpaqueError
    try:
        # The default pickling lists an object's state, and fails where C code holds some of it.
        _, arguments, state, items, pairs = value.__reduce_ex__(2)
    except TypeError:
        raise _OpaqueError from None
    return arguments, state, list(items or ()), list(pairs or ())
