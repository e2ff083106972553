"""Plans keep their promises on arrays that go through a framework's machinery."""

import numpy as np
import pytest

import permutile as pt
from permutile.runtime.caches import forget_launches

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def plan():
    return pt.PermutePlan((3, 4), (1, 0), "float32")


def assert_check_raises_as_running(plan, x, out=None):
    with pytest.raises(pt.PermutileError) as running:
        plan(x, out)
    with pytest.raises(running.type) as checking:
        plan.check(x, out)
    assert str(checking.value) == str(running.value)


def test_check_on_tensors_that_need_a_gradient(plan):
    torch = pytest.importorskip("torch")
    x = torch.tensor(VALUES, requires_grad=True)
    assert plan.check(x) is None
    assert_check_raises_as_running(plan, torch.tensor(VALUES).to_sparse().requires_grad_())
    assert_check_raises_as_running(plan, x, torch.empty(4, 3))
    assert_check_raises_as_running(plan, x.T)


def test_check_on_traced_jax_arrays(plan):
    jax = pytest.importorskip("jax")
    jax.eval_shape(lambda x: assert_check_raises_as_running(plan, x, VALUES.T.copy()), VALUES)


def test_check_on_dask_arrays(plan):
    da = pytest.importorskip("dask.array")
    assert_check_raises_as_running(plan, da.from_array(VALUES), VALUES.T.copy())
    assert_check_raises_as_running(plan, da.from_array(np.ma.masked_less(VALUES, 3), asarray=False))


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_small_plan_runs_compiled_code(plan, monkeypatch, framework):
    module = pytest.importorskip(framework)
    monkeypatch.delenv("PERMUTILE_ALWAYS_COMPILE")
    forget_launches()
    before = pt.cache_info().launches
    if framework == "torch":
        result = plan(module.tensor(VALUES, requires_grad=True)).detach()
    else:
        result = module.jit(plan)(module.device_put(VALUES, module.devices("cpu")[0]))
    np.testing.assert_array_equal(result, VALUES.T)
    assert pt.cache_info().launches == before + 1
