"""Parts of a computed float's bits. NVIDIA's assembler has converted the float where it should cut it."""

import numpy as np
import pytest
from lanewise import alike, check, evaluate

import permutile as pt
from support.canvas import Canvas
from support.memory import aligned_like

COUNT = 1000


def samples(dtype):
    return np.random.default_rng(0).normal(0, 100, COUNT).astype(dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("offset", [1, 2, 4])
def test_results_are_stored_through_a_misaligned_output(device, dtype, offset):
    x = samples(dtype)
    out = Canvas(device, aligned_like(offset, x.nbytes).view(dtype))
    evaluate(pt.partition(out.array, (256,)), device.put(x), functions=(lambda x: x + 3,))
    out.check(x + 3)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_low_bits_of_a_result(device, dtype):
    x, cases = samples(dtype), {}
    for part in (f"{kind}{size}" for kind in "iu" for size in (1, 2, 4) if size < x.itemsize):
        for final in (part, f"i{x.itemsize}", "float32"):

            def low_bits(x, part=part, final=final):
                return (x * 3).view(f"u{x.dtype.itemsize}").astype(part).astype(final)

            cases |= alike(**{f"{part} to {final}": low_bits})
    check(device, cases, x, levels=False)
