"""Edits LLVM's PTX: adds what LLVM cannot express, and avoids what NVIDIA's assembler gets wrong."""

import re

from permutile.targets import FETCH_NOTE

_FETCH = re.compile(rf"^{FETCH_NOTE}(\d+)$", re.MULTILINE)
_LOAD = re.compile(r"\bld\.global(?:\.nc)?")
_STORE = re.compile(r"^\t(st(?:\.\w+)*\.[bus](8|16|32)\s+\[[^\]]+\], )(.+);$", re.MULTILINE)
_REGISTER = re.compile(r"%(rs|r|rd)\d+")
_PAIRED = re.compile(r"^\t(\w+\.[su]16)x2\s+(%r\d+), (\S+), (\S+);$", re.MULTILINE)
_TO_FLOAT = re.compile(r"^\tcvt\.\w+\.(b?f(16|32|64))\.[su]\d+\s+(%\w+), \S+;$", re.MULTILINE)
_REGISTER_BITS = {"rs": 16, "r": 32, "rd": 64}


def for_the_driver(ptx: str) -> str:
    """LLVM has no option for any of these edits, and would undo their like in its own IR."""
    return with_plain_floats(with_single_halves(with_explicit_truncation(with_wide_fetches(ptx))))


def with_wide_fetches(ptx: str) -> str:
    """Inline assembly could ask for them too, but LLVM 20 hoists that out of the test that guards a load."""
    note = _FETCH.search(ptx)
    return _LOAD.sub(rf"\g<0>.L2::{note[1]}B", ptx) if note else ptx


def with_single_halves(ptx: str) -> str:
    """From sm_90 on, one instruction can add or compare two 16-bit integers at once.

    If only one half of the result is used, ptxas 13.0 and its driver can turn a constant operand into 0. So
    each half gets an instruction of its own.
    """
    return _PAIRED.sub(
        r"\t{ .reg .b32 %left, %right; .reg .b16 %half<4>; mov.b32 %left, \3; mov.b32 %right, \4; "
        r"mov.b32 {%half0, %half1}, %left; mov.b32 {%half2, %half3}, %right; "
        r"\1 %half0, %half0, %half2; \1 %half1, %half1, %half3; mov.b32 \2, {%half0, %half1}; }",
        ptx,
    )


def with_plain_floats(ptx: str) -> str:
    """Where ptxas sees that a converted integer is 0 or 1, it keeps the float as a truth value.

    Integer instructions on its bits may then get 1 in place of those of 1.0, in ptxas 12.9 to 13.5. Adding
    zero changes no converted integer, and makes it an ordinary float.
    """
    return _TO_FLOAT.sub(r"\g<0> { .reg .b\2 %zero; mov.b\2 %zero, 0; add.rn.\1 \3, \3, %zero; }", ptx)


def with_explicit_truncation(ptx: str) -> str:
    """A store narrower than its register should keep the low bits.

    If a float instruction wrote that register, ptxas 13.0 and its driver convert the float to an integer
    instead. An integer `cvt` in between costs nothing.
    """
    return _STORE.sub(_mended_store, ptx)


def _mended_store(store: re.Match[str]) -> str:
    head, stored_bits, conversions = store[1], int(store[2]), list[str]()

    def operand(register: re.Match[str]) -> str:
        bits = _REGISTER_BITS[register[1]]
        if bits <= stored_bits:
            return register[0]
        name, new_bits = f"%low{len(conversions)}", 32 if bits == 16 else max(16, stored_bits)
        conversions.append(f".reg .b{new_bits} {name}; cvt.u{new_bits}.u{bits} {name}, {register[0]}; ")
        return name

    operands = _REGISTER.sub(operand, store[3])
    return f"\t{{ {''.join(conversions)}{head}{operands}; }}" if conversions else store[0]
