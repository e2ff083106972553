"""The tile as a kernel's author sees it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from permutile.dtypes import INT64, DType, unsigned
from permutile.ir import nodes as ir
from permutile.language.author import arithmetic, products, python_numbers, shapes, values
from permutile.language.author.values import TileOrNumber, Typed, as_operand, type_of
from permutile.language.engine import (
    RUNNING,
    Evaluated,
    refusal,
    require_open_tiles,
    tiles_are_hidden,
    user_frame,
)
from permutile.language.sources import why_not_rewritten
from permutile.view import Shape


def result(value: ir.Value, *operands: TileOrNumber) -> Tile:
    """What is computed from Python numbers alone promotes as one of them."""
    return Tile(value, all(type_of(operand).weak for operand in operands))


def operate(function: str, *things: Any) -> Tile:
    operands = [as_operand(thing) for thing in things]
    return result(arithmetic.operate(function, *operands), *operands)


def _binary(function: str, left: Any, right: Any) -> Any:
    if RUNNING.get() is None:  # a tile that was kept from an interpreted kernel is an array to look at
        return getattr(np, function)(*[np.asarray(x) if isinstance(x, Tile) else x for x in (left, right)])
    return operate(function, left, right)


def _matmul(left: Any, right: Any) -> Tile:
    if RUNNING.get() is None:
        return cast(Tile, _binary("matmul", left, right))
    return Tile(products.product(left, right, None, "exact"))


def _operator(function: str) -> Callable[[Tile, Any], Tile]:
    return lambda self, other: _binary(function, self, other)


def _operators(function: str) -> tuple[Callable[[Tile, Any], Tile], Callable[[Tile, Any], Tile]]:
    return _operator(function), lambda self, other: _binary(function, other, self)


class Tile(Typed):
    """An immutable box of elements with a static shape and dtype. One of shape () is a run-time scalar."""

    __slots__ = ()
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the tile

    @property
    def shape(self) -> Shape:
        shape = self._value.shape
        return cast(Shape, shapes.HiddenShape(shape)) if shape and tiles_are_hidden() else shape

    @property
    def dtype(self) -> DType:
        return type_of(self).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Tile:
        return self.permute()

    def astype(self, dtype: Any) -> Tile:
        """Floats round to nearest even. To an integer they truncate and saturate, and NaN gives 0."""
        return Tile(values.cast(self._value, shapes.static_dtype(dtype)))

    def view(self, dtype: Any) -> Tile:
        """Reinterprets the bits. With another element size, the last axis grows or shrinks."""
        return Tile(shapes.reinterpret(values.held(self), shapes.static_dtype(dtype)))

    def reshape(self, shape: Any, *more: Any) -> Tile:
        """The same lanes in C order. One extent may be -1."""
        require_open_tiles()
        return Tile(shapes.reshape_as_asked(values.held(self), shapes.as_tuple(shape) + more))

    def permute(self, axes: Any = None, *more: Any) -> Tile:
        """Axis `d` of the result is axis `axes[d]` of this tile."""
        return Tile(shapes.permute(values.held(self), shapes.static_order(axes, more, self.ndim)))

    def broadcast_to(self, shape: Any) -> Tile:
        return Tile(values.broadcast(values.held(self), shapes.static_shape(shape)))

    def __getitem__(self, key: Any) -> Tile:
        require_open_tiles()
        return Tile(shapes.subscript(values.held(self), key))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise refusal("a tile never changes. Make a new one with tl.where or tl.concatenate.")

    def __len__(self) -> int:
        if not self.shape:
            raise refusal("a scalar has no lanes to count or iterate over. To repeat, use range(...).")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tile]:
        return (self[lane] for lane in range(len(self)))

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("power")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("left_shift")
    __rshift__, __rrshift__ = _operators("right_shift")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    def __matmul__(self, other: Any) -> Tile:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tile:
        return _matmul(other, self)

    def __divmod__(self, other: Any) -> tuple[Tile, Tile]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tile, Tile]:
        return other // self, other % self

    def __pos__(self) -> Tile:
        return self

    def __neg__(self) -> Tile:
        return operate("negative", self)

    def __abs__(self) -> Tile:
        return operate("abs", self)

    def __round__(self, ndigits: Any = None) -> Tile:
        """As in Python, a scalar becomes an integer. A tile or an `elementwise` value keeps its dtype."""
        if ndigits is not None and (isinstance(ndigits, Tile) or ndigits != 0):
            raise refusal("round takes no digits here. Write tl.round(x * 10**digits) / 10**digits.")
        rounded = operate("round", self)
        if self._value.shape or ndigits is not None or (tiles_are_hidden() and not self._weak):
            return rounded
        python_numbers.check_truncation(rounded._value)
        return Tile(values.cast(rounded._value, INT64), True)

    def __invert__(self) -> Tile:
        return operate("invert", self)

    # In the interpreter a tile has elements, which Python may look at. In a trace these say why it cannot.

    def __bool__(self) -> bool:
        advice = (
            "A kernel's own `if`, `while`, `and`, `or` and `not` can test it; `assert`, `in`, sorting and "
            "comparing plain tuples cannot. Spell the test out, or use tl.where or tl.require."
        )
        return bool((Tile(as_condition(self)) if RUNNING.get() else self)._elements("a Python bool", advice))

    def __hash__(self) -> int:
        return hash(self._elements("a key of a dict or a set", "Keys must be constants.").item())

    def __index__(self) -> int:
        advice = "Only `for ... in range(...)` takes a run-time count; list indices and shapes are constants."
        return self._elements("a Python integer", advice).__index__()

    def __int__(self) -> int:
        return int(self._elements("a Python integer", 'Use .astype("int64").'))

    def __float__(self) -> float:
        return float(self._elements("a Python float", "Use .astype, and tl's functions instead of math's."))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._elements("a NumPy array", "Use tl's functions instead of NumPy's."), dtype)

    def _elements(self, wanted: str, advice: str) -> NDArray[Any]:
        if isinstance(self._value, Evaluated):
            return self._value.data
        if frame := user_frame():
            advice = why_not_rewritten(frame.f_code) or advice
        raise refusal(f"a run-time value cannot become {wanted} while compiling. {advice}")

    def __repr__(self) -> str:
        if isinstance(self._value, Evaluated):
            return str(self._value.data[()])
        return f"Tile(shape={self.shape}, dtype={self.dtype})"

    def __format__(self, specification: str) -> str:
        return (
            format(self._elements("text", "Use tl.print.")[()], specification)
            if specification
            else repr(self)
        )


def as_condition(tile: Tile) -> ir.Value:
    """The bool scalar that decides a branch. As in NumPy, a tile of one lane will do."""
    if math.prod(shape := tile._value.shape) > 1:
        advice = "Choose lane by lane with tl.where, tl.maximum, tl.minimum and & | ~"
        if tiles_are_hidden():
            raise refusal(f"a condition must be a scalar, and this one differs between elements. {advice}.")
        raise refusal(
            f"a condition must be a scalar, and this tile has shape {shape}. "
            f"{advice}, or reduce it with tl.any or tl.all."
        )
    return values.reshape(arithmetic.truth(tile), ())


def as_index(thing: Any, role: str) -> ir.Value:
    """An integer tile or number, as int64. A larger uint64 stays beyond every extent, and is not negative."""
    operand = as_operand(thing)
    dtype = type_of(operand).dtype
    if dtype.kind not in "iu":
        raise refusal(f"{role} must be an integer, not {dtype}. Use // or .astype.")
    if isinstance(operand, Typed) and dtype.kind == "u" and dtype.itemsize == INT64.itemsize:
        index = values.convert(operand, unsigned(INT64.itemsize))
        highest = values.constant(np.iinfo(INT64).max, index.dtype)
        return values.cast(values.apply("minimum", index, highest), INT64)
    return values.convert(operand, INT64)


def as_scalar_index(thing: Any, role: str) -> ir.Value:
    index = as_index(thing, role)
    if index.shape:
        raise refusal(
            f"{role} must be a scalar, and this tile has shape {index.shape}. Index it or reduce it."
        )
    return index


class Extents(tuple[Tile, ...]):
    """A tuple of run-time scalars. Two of them compare as a whole, as in `tl.require(a.shape == b.shape)`."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        return Extents(item) if isinstance(key, slice) else item

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, tuple) or len(other) != len(self):
            return False
        matches = [mine == theirs for mine, theirs in zip(self, other, strict=True)]
        return functools.reduce(operator.and_, matches) if matches else True

    def __ne__(self, other: object) -> Any:
        same = self == other
        return ~same if isinstance(same, Tile) else not same


def counts(scalars: Iterable[ir.Value]) -> Extents:
    """Extents and indices, which promote as Python's integers do."""
    return Extents([Tile(value, True) for value in scalars])
