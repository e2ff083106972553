"""Lane-wise operations: each promotes its operands, then applies functions of the IR."""

from permutile.dtypes import BOOL, INT64, DType
from permutile.ir import nodes as ir
from permutile.ir.integers import OPERATIONS, range_of
from permutile.ir.verifier import COMPARISONS
from permutile.language.engine import refusal
from permutile.language.promotion import UINT64, common_dtype, promote, working_dtype
from permutile.language.values import (
    Operand,
    Typed,
    apply,
    broadcast,
    cast,
    constant,
    convert,
    fits,
    held,
    shape_of,
    type_of,
)


def operate(function: str, *operands: Operand) -> ir.Value:
    types = [type_of(operand) for operand in operands]
    dtype = working_dtype(function, *types)
    if function in COMPARISONS and all(operand.dtype.kind in "biu" for operand in types):
        return _compare_integers(function, dtype, *operands)
    if function == "power" and isinstance(exponent := operands[1], int | float):
        return _constant_power(operands[0], exponent, dtype)
    return apply(function, *[convert(operand, dtype) for operand in operands])


def _compare_integers(function: str, dtype: DType, left: Operand, right: Operand) -> ir.Value:
    """Exact whatever the two dtypes, as NumPy's comparisons are."""
    for number, other in ((left, right), (right, left)):
        if type(number) is int and not fits(number, dtype):  # every lane compares with it as 0 does
            outcome = OPERATIONS[function](*((number, 0) if number is left else (0, number)))
            return broadcast(constant(bool(outcome), BOOL), shape_of(other))
    if isinstance(left, Typed) and isinstance(right, Typed):
        dtype = promote(*[type_of(operand)._replace(weak=False) for operand in (left, right)])
    if dtype.kind != "f":
        return apply(function, convert(left, dtype), convert(right, dtype))
    # uint64 against a signed integer, which is the smaller wherever it is negative.
    left_is_signed = type_of(left).dtype.kind == "i"
    signed = convert(left if left_is_signed else right, INT64)
    unsigned = apply(function, convert(left, UINT64), convert(right, UINT64))
    if OPERATIONS[function](*((-1, 0) if left_is_signed else (0, -1))):
        return apply("bitwise_or", apply("less", signed, constant(0, INT64)), unsigned)
    return apply("bitwise_and", apply("greater_equal", signed, constant(0, INT64)), unsigned)


def _constant_power(base: Operand, exponent: float, dtype: DType) -> ir.Value:
    """The exponents that NumPy treats specially are exact here too."""
    if dtype.kind in "iu" and exponent < 0:
        if not type_of(base).weak:
            raise refusal("an integer has no negative power. Convert it with .astype first.")
        return operate("power", base, float(exponent))
    value = convert(base, dtype)
    if exponent == 1:
        return value
    if exponent == 2:
        return apply("multiply", value, value)
    if exponent == 0.5:
        return apply("sqrt", value)
    if exponent == -1:
        return apply("divide", constant(1, dtype), value)
    return apply("power", value, constant(exponent, dtype))


def truth(operand: Operand) -> ir.Value:
    """Whether each lane is not zero."""
    return held(operand) if type_of(operand).dtype == BOOL else operate("not_equal", operand, 0)


def select(condition: Operand, if_true: Operand, if_false: Operand) -> ir.Value:
    dtype = common_dtype(type_of(if_true), type_of(if_false))
    return apply("where", truth(condition), convert(if_true, dtype), convert(if_false, dtype))


def clamp(operand: Operand, low: Operand | None, high: Operand | None) -> ir.Value:
    """As in NumPy, a Python integer beyond the dtype's range is a bound that never bites."""
    bounds = [(name, bound) for name, bound in (("maximum", low), ("minimum", high)) if bound is not None]
    dtype = promote(type_of(operand), *[type_of(bound) for _, bound in bounds])
    value = convert(operand, dtype)
    for function, bound in bounds:
        value = apply(function, value, _saturated(bound, dtype))
    return value


def _saturated(bound: Operand, dtype: DType) -> ir.Value:
    if dtype.kind not in "iu" or type_of(bound) != (INT64, True):
        return convert(bound, dtype)
    least, greatest = range_of(dtype)
    if isinstance(bound, int):
        return constant(min(max(bound, least), greatest), dtype)
    value = held(bound)
    for function, end in (("maximum", least), ("minimum", greatest)):
        if dtype != INT64 and fits(end, INT64):
            value = apply(function, value, constant(end, INT64))
    return cast(value, dtype)
