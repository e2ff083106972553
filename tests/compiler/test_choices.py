"""A short axis along which a value chooses by position is held whole, so the choice costs nothing."""

import re

import numpy as np
import pytest

import permutile as pt
from permutile import language as tl
from support.memory import random_bits


@pt.kernel
def halves(dst, x, y):
    """The output's middle axis has the low halves of both inputs' bytes, and then the high ones."""
    a, b = x.load_like(dst), y.load_like(dst)
    dst.store(tl.where(tl.iota((1, 2, 1), 1) == 0, a & 15 | b << 4, a >> 4 | b & 240))


def transposed_pair(rows, columns):
    return [x.T[:, None] for x in random_bits((2, columns, rows), np.uint8)]


@pytest.mark.parametrize("rows, columns", [(128, 256), (131, 203), (5, 70)])
def test_each_choice_is_right(device, rows, columns):
    x, y = transposed_pair(rows, columns)
    out = device.put(np.zeros((rows, 2, columns), np.uint8))
    halves(pt.partition(out, (64, 2, 128)), device.put(x), device.put(y))
    np.testing.assert_array_equal(device.get(out), np.concatenate([x & 15 | y << 4, x >> 4 | y & 240], 1))


@pytest.mark.parametrize(
    "target, plan", [("x86-64-v3", r"micro-tile \(\d+, 2, "), ("sm_90", r"x \[register 2\] x")]
)
def test_one_thread_holds_both_choices(target, plan):
    out = np.zeros((128, 2, 256), np.uint8)
    compiled = halves.compile(pt.partition(out, (64, 2, 128)), *transposed_pair(128, 256), target=target)
    assert re.search(plan, compiled.stages)
