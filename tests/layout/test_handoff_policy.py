"""When NumPy does a move, and when a kernel does. The clock is the tests' own."""

import itertools
import random

import numpy as np
import pytest
from layout_cases import MOVE_DTYPES, random_axes, random_shape, strided

import permutile as pt
from permutile.layout import handoff
from permutile.runtime.caches import Bounded, forget_launches
from support.memory import assert_same_bits, random_bits


@pytest.fixture
def numpy_takes(monkeypatch):
    """Allows handing over, with no history. Call it with the seconds that NumPy is to take for any move."""
    monkeypatch.delenv("PERMUTILE_ALWAYS_COMPILE")
    for ledger in ("_calls", "_families", "_worth_compiling"):
        monkeypatch.setattr(handoff, ledger, Bounded(handoff.TRIALS_KEPT))
    forget_launches()
    yield lambda seconds: monkeypatch.setattr(handoff, "perf_counter", itertools.count(0, seconds).__next__)
    forget_launches()


def launches(call, *arguments, **keywords):
    before = pt.cache_info().launches
    call(*arguments, **keywords)
    return pt.cache_info().launches - before


@pytest.mark.parametrize("wrap", [np.asarray, pt.view], ids=["array", "window"])
def test_numpy_moves_the_same_bits(numpy_takes, wrap):
    numpy_takes(0)
    rng, before = random.Random(0), pt.cache_info()
    padded = np.dtype([("flag", "u1"), ("x", "f8")], align=True)
    for dtype in (*MOVE_DTYPES, padded, bool, np.longdouble, pt.empty(0, "bfloat16").dtype) * 10:
        x = strided(rng, random_shape(rng), dtype)
        axes = random_axes(rng, x.ndim)
        for out in (None, strided(rng, x.transpose(axes).shape, dtype)):
            assert_same_bits(pt.permute(wrap(x), axes, out=out), x.transpose(axes))
    assert pt.cache_info() == before


def test_an_overlapping_move_by_numpy(numpy_takes):
    a = random_bits((30, 30), "f4")
    expected = a.T.copy()
    assert launches(pt.permute, a, out=a) == 0
    assert_same_bits(a, expected)


@pytest.mark.parametrize(("seconds", "compiles"), [(1e-4, True), (3e-6, False)])
def test_a_repeated_call_compiles_if_it_would_gain(numpy_takes, seconds, compiles):
    numpy_takes(seconds)
    x = random_bits((50, 60), "f4")
    assert [launches(pt.permute, x) for _ in range(10)] == [0] * handoff.REPEATS + [compiles] * 6
    assert_same_bits(pt.permute(x), x.T)


def test_a_stream_of_images_earns_a_few_kernels(numpy_takes):
    numpy_takes(5e-3)
    rng, before = random.Random(0), pt.cache_info()
    sizes = [(rng.randint(300, 800), rng.randint(300, 800)) for _ in range(200)]
    counts = [launches(pt.permute, np.empty((*size, 3), "u1"), (2, 0, 1)) for size in sizes]
    assert counts == sorted(counts) and counts[0] == 0 and counts[50] == 1
    assert pt.cache_info().compiled - before.compiled <= 4


def test_casts_and_large_moves_always_compile(numpy_takes):
    assert launches(pt.permute, np.ones((3, 4), "f4"), dtype="f8") == 1
    assert launches(pt.permute, np.ones((1000, 1000), "f4")) == 1


def test_the_environment_forbids_it(numpy_takes, monkeypatch):
    monkeypatch.setenv("PERMUTILE_ALWAYS_COMPILE", "1")
    assert launches(pt.permute, np.ones((3, 4), "f4")) == 1
