"""Picks the code for each of the IR's functions by the kind of its operands."""

import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from permutile import dtypes
from permutile.codegen.numbers import exact, floats, integers, narrow, reals
from permutile.codegen.numbers.casts import cast
from permutile.codegen.values import I1, U8, Val
from permutile.dtypes import DType

_Table: TypeAlias = dict[str, Callable[..., Val]]


def _same(x: Val) -> Val:
    return x


_REAL: _Table = {
    "negative": operator.neg,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "equal": Val.eq,
    "not_equal": Val.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "real": _same,
    "conj": _same,
    "imag": lambda x: x.b.constant(x.type, 0),
}

_INTEGER: _Table = {
    **_REAL,
    **dict.fromkeys(("floor", "ceil", "round"), _same),
    "abs": integers.absolute,
    "isnan": lambda x: x.b.constant(I1.times(x.lanes), 0),
    "minimum": lambda x, y: x.b.minimum(x, y),
    "maximum": lambda x, y: x.b.maximum(x, y),
    "floor_divide": integers.floor_divide,
    "remainder": integers.remainder,
    "power": integers.power,
    "fma": lambda x, y, z: x * y + z,
    "invert": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": integers.left_shift,
    "right_shift": integers.right_shift,
}

# On masks. Whatever is missing here is the integer function of 0 and 1.
_LOGICAL: _Table = {
    **dict.fromkeys(("bitwise_and", "multiply", "minimum"), operator.and_),
    **dict.fromkeys(("bitwise_or", "add", "maximum"), operator.or_),
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
}

_FLOAT: _Table = {
    **_REAL,
    "abs": floats.absolute,
    "floor": floats.floor,
    "ceil": floats.ceil,
    "round": floats.round_even,
    "isnan": floats.isnan,
    "minimum": reals.minimum,
    "maximum": reals.maximum,
    "divide": operator.truediv,
    "floor_divide": reals.floor_divide,
    "remainder": reals.remainder,
    "fma": exact.fma,
    "sqrt": floats.sqrt,
    "rsqrt": lambda x: 1 / floats.sqrt(x),
}


def apply(function: str, dtype: DType, operands: Sequence[Val]) -> Val:
    """One of `ir.nodes.FUNCTIONS`. `dtype` is that of the operands, or of the branches of a `where`."""
    if function == "where":
        condition, if_true, if_false = operands
        return condition.b.select(condition.ne(0), if_true, if_false)
    match dtypes.kind(dtype):
        case "bool":
            result = _on_bools(function, [operand.ne(0) for operand in operands])
        case "int" | "uint":
            result = _INTEGER[function](*operands)
        case "float" if dtype.name in narrow.FORMATS:
            result = _on_narrow_floats(function, dtype, operands)
        case _:
            result = _FLOAT[function](*operands)
    return result.to(U8) if _is_mask(result) else result


def _is_mask(value: Val) -> bool:
    return value.type.bits == 1


def _on_bools(function: str, masks: Sequence[Val]) -> Val:
    if function in _LOGICAL:
        return _LOGICAL[function](*masks)
    return _INTEGER[function](*(mask.to(U8) for mask in masks)).ne(0)


def _on_narrow_floats(function: str, dtype: DType, operands: Sequence[Val]) -> Val:
    """float32 has over twice their precision, so rounding twice changes nothing in `+ - * /` and `sqrt`."""
    form = narrow.FORMATS[dtype.name]
    if function == "negative":
        return operands[0] ^ form.sign
    if function == "abs":
        return operands[0] & (form.sign - 1)
    wide = [narrow.widen(operand, form) for operand in operands]
    if function == "fma":
        return cast(exact.fma_to_odd(*wide), dtypes.FLOAT64, dtype)
    result = _FLOAT[function](*wide)
    return result if _is_mask(result) else narrow.narrow(result, form)
