"""`PermutePlan`."""

import pickle
import random

import numpy as np
import pytest
from layout_cases import strided

import permutile as pt
from permutile.layout import explain
from support.canvas import Canvas
from support.memory import assert_same_bits, random_bits

SHAPE, AXES = (5, 40, 70), (2, 0, 1)


@pytest.fixture
def plan(device):
    return pt.PermutePlan(list(SHAPE), (-1, 0, 1), "float32", device=device.string)


def test_members(plan, device):
    assert (plan.shape, plan.axes, plan.dtype, plan.output_shape) == (SHAPE, AXES, np.float32, (70, 5, 40))
    assert plan.device.startswith(device.string)
    assert (plan.workspace_size, plan.guarantee.bit_exact, plan.guarantee.deterministic) == (0, True, True)
    assert plan.kernel.index_bits in (32, 64) and plan.kernel.vector_bytes >= 4
    for part in (SHAPE, (200, 70), plan.kernel.target, plan.kernel.strategy, plan.kernel.tile_shape):
        assert str(part) in str(plan)


def test_it_compiles_when_made_and_always_runs_compiled_code(plan, device, monkeypatch):
    monkeypatch.delenv("PERMUTILE_ALWAYS_COMPILE")
    x = random_bits(SHAPE, "f4")
    source, before = device.put(x), pt.cache_info()
    assert_same_bits(device.get(plan(source)), x.transpose(AXES))
    assert pt.cache_info().launches == before.launches + 1
    assert device.simulated or pt.cache_info().compiled == before.compiled


def test_any_strides(plan, device):
    rng = random.Random(0)
    x, out = strided(rng, SHAPE, "f4"), Canvas(device, strided(rng, plan.output_shape, "f4"))
    plan.check(device.put(x), out.array)
    out.check_untouched()
    assert plan(device.put(x), out.array) is out.array
    out.check(x.transpose(AXES))


def test_the_inverse_undoes_it(plan, device):
    x = random_bits(SHAPE, "f4")
    assert_same_bits(device.get(plan.inverse()(plan(device.put(x)))), x)
    assert plan.inverse().inverse() == plan != plan.inverse()


def test_it_pickles(plan, device):
    twin, x = pickle.loads(pickle.dumps(plan)), random_bits(SHAPE, "f4")
    assert len({plan, twin}) == len({plan.kernel, twin.kernel}) == 1
    assert_same_bits(device.get(twin(device.put(x))), x.transpose(AXES))


@pytest.mark.parametrize("hints", [{"threads": 64, "streaming": True}, {"block_order": (2, 0, 1)}], ids=str)
def test_hints_never_change_the_result(device, hints):
    plan = pt.PermutePlan((3, 150, 300), AXES, "f4", device=device.string, hints=hints)
    x = random_bits((3, 150, 300), "f4")
    for source in (x, x[:, ::-1]):
        assert_same_bits(device.get(plan(device.put(source))), source.transpose(AXES))
    assert pickle.loads(pickle.dumps(plan)) == plan


@pytest.mark.parametrize(
    ("x", "out", "cause"),
    [
        (np.empty((5, 70, 40), "f4"), None, "shape"),
        (np.empty(SHAPE, "i4"), None, "dtype"),
        (np.empty(SHAPE, "f4"), np.empty(SHAPE, "f4"), "shape"),
        (np.empty(SHAPE, "f4"), np.broadcast_to(np.float32(0), (70, 5, 40)), "read-only"),
    ],
)
def test_check_raises_what_running_would(x, out, cause):
    plan = pt.PermutePlan(SHAPE, AXES, "f4")
    for call in (plan, plan.check):
        with pytest.raises(pt.ArgumentError, match=cause):
            call(x, out)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": (3, -4)},
        {"shape": (2**40, 2**40)},
        {"axes": (0, 0)},
        {"dtype": None},
        {"device": "gpu"},
        {"hints": {"unroll": 2}},
        {"hints": {"block_order": (0,)}},
    ],
    ids=str,
)
def test_a_bad_problem(change):
    with pytest.raises(pt.ArgumentError):
        pt.PermutePlan(**{"shape": (3, 4), "axes": (1, 0), "dtype": "f4", **change})


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_the_smallest_problems(shape):
    plan, x = pt.PermutePlan(shape, None, "u2"), random_bits(shape, "u2")
    assert_same_bits(plan(x), x.T)
    assert plan.kernel.strategy in str(plan)


def test_a_cuda_choice_is_explained_with_or_without_a_gpu():
    assert "sm_" in explain(SHAPE, AXES, "f4", "cuda")
    assert explain(SHAPE, AXES, "f4", "cpu") == str(pt.PermutePlan(SHAPE, AXES, "f4"))
