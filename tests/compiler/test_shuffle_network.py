"""The network, run as machine code on lanes that hold their own keys."""

import ctypes
import random

import numpy as np
import pytest

from permutile.codegen.builder import Module
from permutile.codegen.network import Shuffler, Vector, rearrange
from permutile.codegen.values import PTR, U16
from permutile.runtime import llvm
from permutile.runtime.host import host_target


def run(sources, goals, shuffler):
    """What each goal's lanes hold, and the number of shuffles."""
    module = Module(host_target())
    b = module.function("network", [PTR, PTR])
    held, place = [], 0
    for keys in sources:
        held.append(Vector(b.load(U16.times(len(keys)), b.arguments[0] + 2 * place), keys))
        place += len(keys)
    place = 0
    for value in rearrange(b, held, goals, shuffler):
        b.store(value, b.arguments[1] + 2 * place)
        place += value.lanes
    b.ret()
    data = np.array([key or 0 for keys in sources for key in keys], np.uint16)
    result = np.zeros(place, np.uint16)
    library = llvm.Library(llvm.machine_code(str(module), module.target), ["network"])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library["network"])(
        data.ctypes.data, result.ctypes.data
    )
    return result.tolist(), str(module).count("shufflevector")


def cut(rng, keys, longest):
    pieces = []
    while keys:
        count = rng.randint(1, longest)
        pieces, keys = [*pieces, tuple(keys[:count])], keys[count:]
    return pieces


@pytest.mark.parametrize("seed", range(30))
def test_any_arrangement_with_gaps_and_repeats_is_reached(seed):
    rng = random.Random(seed)
    lanes = rng.choice([1, 2, 4, 8, 16])
    keys = list(range(1, rng.randint(2, 90)))
    sources = cut(rng, rng.sample([*keys, None, None, 1], len(keys) + 3), 2 * lanes)
    goals = cut(rng, rng.choices(keys, k=len(keys)), 2 * lanes)
    assert run(sources, goals, Shuffler(lanes, rng.choice([1, 2])))[0] == [
        key for goal in goals for key in goal
    ]


@pytest.mark.parametrize("size", [4, 8, 16])
def test_a_square_transpose_takes_log2_shuffles_a_vector(size):
    matrix = np.arange(size * size).reshape(size, size) + 1
    rows, columns = ([tuple(line) for line in side.tolist()] for side in (matrix, matrix.T))
    assert run(rows, columns, Shuffler(size)) == (matrix.T.ravel().tolist(), size * (size.bit_length() - 1))
