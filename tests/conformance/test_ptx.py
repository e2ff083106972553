"""A spread of our PTX passes NVIDIA's assembler, where that is installed."""

import numpy as np
import pytest

import permutile as pt
from permutile import language as tl
from support.assembler import assemble
from support.fuzz.cases import CASES_PER_CLASS, FAMILIES, run_case

pytestmark = pytest.mark.parametrize("device", ["ptxas"], indirect=True)


@pytest.mark.parametrize("number", range(len(FAMILIES)), ids=lambda number: FAMILIES[number].__name__)
def test_a_class_of_the_fuzzer(device, number):
    before = device.backend.assembled
    run_case(device, (number + 100 * len(FAMILIES)) * CASES_PER_CLASS)
    assert device.backend.assembled > before


@pt.kernel
def much_of_the_language(dst, narrow, x, turns):
    rows = x.load_like(dst, pad=1)
    for _ in range(turns):
        e = tl.exp(rows - tl.max(rows, axis=1, keepdims=True))
        rows = tl.sin(e / tl.sum(e, axis=1, keepdims=True)) + tl.sqrt(tl.abs(rows)) % 3
    best = tl.argmax(rows, axis=1, keepdims=True)
    tl.print("best", best)
    dst.store(rows + x.gather((best, best * turns)))
    narrow.store(rows.astype("float8_e4m3fn").astype("bfloat16"))


@pytest.mark.parametrize(("capability", "dtype"), [(75, "float16"), (80, "float64"), (90, "float32")])
def test_functions_reductions_checks_and_prints(device, capability, dtype):
    x = np.empty((10, 100), dtype)
    outputs = [pt.partition(np.empty_like(x, dtype), (4, 128)) for dtype in (dtype, "float16")]
    assemble(much_of_the_language.compile(*outputs, x, 2, target=f"sm_{capability}").assembly, capability)


@pytest.mark.parametrize("capability", [75, 86])
def test_no_more_resident_threads_are_asked_for_than_fit(device, capability):
    @pt.kernel
    def transpose(dst, x):
        dst.store(x.permute((1, 0)).load_like(dst))

    out, x = pt.partition(np.empty((301, 303)), (64, 64)), np.empty((303, 301))
    ptx = transpose.compile(out, x, target=f"sm_{capability}").assembly
    assert ".minnctapersm" in ptx
    assemble(ptx, capability)


def test_the_assembler_can_refuse(device):
    with pytest.raises(AssertionError, match="ptxas refuses"):
        assemble(".version 8.0\n.target sm_90\n.address_size 64\n.entry k() { mov.u32 %r0, 1; }", 90)
