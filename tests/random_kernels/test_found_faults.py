"""Faults that random kernels found, each cut down to its cause."""

import numpy as np
import pytest

import permutile as pt
from support.canvas import Canvas


@pt.kernel
def narrowed(dst, x):
    dst.store(x.load_like(dst).astype("float32"))


@pytest.mark.parametrize("strides", [(0, 8, 200), (8, 8, 200)])
def test_a_cast_of_a_transposed_input_whose_elements_share_addresses(device, strides):
    x = np.lib.stride_tricks.as_strided(np.arange(200.0), (7, 25, 5), strides)
    out = Canvas(device, np.empty((25, 5, 7), np.float32).transpose(2, 0, 1))
    narrowed(pt.partition(out.array, (5, 7, 5)), device.put(x))
    out.check(x.astype(np.float32))
