"""What only the machine code shows: that it needs no library, and rounds and vectorises as promised."""

import re
import shutil
import subprocess

import pytest
from lanewise import COMPLEXES, FLOATS

from permutile import dtypes
from permutile.codegen import numbers
from permutile.codegen.builder import Module
from permutile.codegen.values import PTR, U16, U32, storage
from permutile.ir.functions import FUNCTIONS
from permutile.runtime import llvm
from permutile.runtime.host import named_target

HALF, COMPLEX64, COMPLEX128 = map(dtypes.as_dtype, ["float16", "complex64", "complex128"])
ON_BITS = {"invert", "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"}
ON_FRACTIONS = {"divide", "sqrt", "rsqrt", "exp", "log", "tanh", "erf", "sin", "cos"}
ON_REAL_FRACTIONS = {"exp2", "log2", "log1p", "expm1", "arctan2"}
ON_FRACTIONS |= ON_REAL_FRACTIONS
ON_REALS = {"floor", "ceil", "erf", "floor_divide", "remainder"} | ON_REAL_FRACTIONS
LACKING = {"int8": ON_FRACTIONS, "uint64": ON_FRACTIONS, "complex64": ON_BITS | ON_REALS} | dict.fromkeys(
    FLOATS, ON_BITS
)
CAST = ["bool", "int8", "uint32", "int64", "uint64", *FLOATS, *dtypes.FLOAT8_NAMES, *COMPLEXES]


def add_function(module, lanes, operands, emit):
    """A function that loads the operands and stores what `emit` makes of them."""
    prefix = "ptx_kernel" if module.target.capability else ""
    b = module.function(f"case{len(module.functions)}", [PTR] * (1 + len(operands)), prefix=prefix)
    result, *addresses = b.arguments
    values = [
        b.load(storage(dtype).times(lanes), at, 16) for dtype, at in zip(operands, addresses, strict=True)
    ]
    b.store(emit(values), result, 16)
    b.ret()


def add_apply(module, lanes, function, dtype):
    operands = [dtypes.BOOL, dtype, dtype] if function == "where" else [dtype] * FUNCTIONS[function]
    add_function(module, lanes, operands, lambda values: numbers.apply(function, dtype, values))


def add_cast(module, lanes, source, target):
    add_function(module, lanes, [source], lambda values: numbers.cast(*values, source, target))


def rounded_twice(values):
    """LLVM has joined the conversions on both sides of this into one from float64, which x86 lacks."""
    return numbers.apply("erf", HALF, [numbers.cast(*values, dtypes.FLOAT64, HALF)])


def half_from_bytes(values):
    """LLVM has aborted on this for AArch64."""
    return numbers.cast(values[0].b.join(values).view(U16), HALF, dtypes.FLOAT32)


def assembly_of_everything(target, lanes):
    module = Module(named_target(target))
    for name, lacking in LACKING.items():
        for function in sorted(FUNCTIONS.keys() - lacking - ({"philox"} if name != "uint64" else set())):
            add_apply(module, lanes, function, dtypes.as_dtype(name))
    for source in map(dtypes.as_dtype, CAST):
        for result in map(dtypes.as_dtype, CAST):
            if source.kind != "c" or result.kind in "cb":
                add_cast(module, lanes, source, result)
    add_function(module, lanes, [dtypes.FLOAT64], rounded_twice)
    add_function(module, 1, [dtypes.unsigned(1)] * 2, half_from_bytes)
    return llvm.assembly(str(module), module.target)


# LLVM has aborted on three lanes for AArch64.
@pytest.mark.parametrize(
    ("target", "lanes"), [("x86-64", 1), ("x86-64-v2", 2), ("x86-64-v3", 1), ("x86-64-v4", 7), ("aarch64", 3)]
)
def test_no_library_is_called(target, lanes):
    text = assembly_of_everything(target, lanes)
    used = set(re.findall(r"(?:\$|:abs_g0_nc:|\t(?:callq|bl|jmp)\t)([A-Za-z_]\w*)", text))
    assert used
    assert used <= set(re.findall(r"^(\w+):", text, re.MULTILINE))


def real_part_of_a_sum(values):
    total = numbers.apply("add", COMPLEX64, values)
    return numbers.apply("real", COMPLEX128, [numbers.cast(total, COMPLEX64, COMPLEX128)])


def spread_twice(values):
    """Floats travel as integers here. Only the first four places of the result are used."""
    b = values[0].b
    x, y = (values[0] + values[1]).view(U32), b.constant(U32.times(16), 0)
    for _ in range(2):
        x, y = (
            b.shuffle(x, y, [lane + half for lane in range(first, first + 8) for half in (0, 16)])
            for first in (0, 8)
        )
    return b.resize(b.shuffle(x, y, [0, 2, 4, 6, *[-1] * 12]), 4)


@pytest.mark.parametrize(
    ("emit", "dtype", "lanes"), [(real_part_of_a_sum, COMPLEX64, 12), (spread_twice, dtypes.FLOAT32, 16)]
)
def test_interleaved_lanes_that_go_unused_compile_for_avx512(emit, dtype, lanes):
    """LLVM has aborted on these."""
    module = Module(named_target("znver4"))
    add_function(module, lanes, [dtype, dtype], emit)
    assert "vaddps" in llvm.assembly(str(module), module.target)


def test_a_chain_of_complex_operations_shuffles_only_at_its_ends():
    def shuffles(steps):
        def chain(values):
            z, w = values
            for _ in range(steps):
                z = numbers.apply("multiply", COMPLEX64, [z, w])
            return z

        module = Module(named_target("x86-64-v4"))
        add_function(module, 16, [COMPLEX64] * 2, chain)
        return len(re.findall(r"\bv(?:perm|shuf|unpck)", llvm.assembly(str(module), module.target)))

    assert shuffles(4) == shuffles(1) > 0


@pytest.mark.parametrize(("target", "lanes"), [("sm_75", 1), ("sm_90", 2)])
def test_ptx_rounds_every_operation_and_assembles(target, lanes, tmp_path):
    text = assembly_of_everything(target, lanes)
    assert ".extern" not in text
    # Without a rounding mode, the driver may fuse or approximate an instruction.
    modes = set(re.findall(r"^\s*(?:add|sub|mul|fma|div|rcp|sqrt)(\S*)\.b?f(?:16|32|64)", text, re.MULTILINE))
    assert modes == {".rn"}
    if shutil.which("ptxas"):
        (tmp_path / "all.ptx").write_text(text)
        subprocess.run(["ptxas", "-O0", f"-arch={target}", "all.ptx"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "function", ["exp", "log", "tanh", "erf", "sin", "cos", "rsqrt", "power", "remainder"]
)
def test_math_has_no_scalar_arithmetic(function):
    module = Module(named_target("x86-64-v4"))
    add_apply(module, 16, function, dtypes.FLOAT32)
    widths = set(
        re.findall(
            r"\bv(?:add|sub|mul|div|sqrt|fn?m\w+)([ps])[sd]\b", llvm.assembly(str(module), module.target)
        )
    )
    assert widths == {"p"}
