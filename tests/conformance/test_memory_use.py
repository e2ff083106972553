"""A call needs no memory but its output, and a long run no more than a short one."""

import sys

import numpy as np
import pytest

import permutile as pt
from permutile import language as tl
from permutile.runtime.cuda import Allocation
from support.memory import random_bits
from support.process import peak_growth, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PER_THREAD = 2 << 20
# Each array is past 32 MiB, where the C library stops reusing freed memory and a temporary is sure to show.
SHAPE = (36, 512, 512)


@pt.kernel
def center(dst, x):
    rows = x.load_like(dst)
    dst.store(rows - tl.max(rows, axis=2, keepdims=True))


CALLS = {
    "permute": lambda x, out: pt.permute(x, (0, 2, 1), out=out),
    "cast": lambda x, out: pt.copy(x[::-1], out=out, dtype="int32"),
    "rearrange": lambda x, out: pt.rearrange(
        x.transpose(0, 2, 1), "n (h p) (w q) -> n (p q) (h w)", p=16, q=32, out=out
    ),
    "elementwise in place": lambda x, out: pt.elementwise(
        lambda a, b: 2 * a + b, x.transpose(0, 2, 1), out, out=out
    ),
    "fill": lambda x, out: pt.fill(out, 3),
    "kernel": lambda x, out: center(pt.partition(out, (1, 4, 512)), x),
}


def arrays_for(name):
    return random_bits(SHAPE, np.float32), np.ones(SHAPE, np.int32 if name == "cast" else np.float32)


@pytest.fixture
def allowance():
    before = pt.get_num_threads()
    pt.set_num_threads(2)
    yield 2 * PER_THREAD
    pt.set_num_threads(before)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_into_an_output_needs_no_memory(name, allowance):
    x, out = arrays_for(name)
    CALLS[name](x[:19], out[:19])  # compiles, but leaves nothing of the full size in any cache
    assert peak_growth(lambda: CALLS[name](x, out)) <= allowance


def test_a_new_result_is_all_the_memory(allowance):
    x = random_bits(SHAPE, np.float32)
    for call in (
        lambda x: pt.permute(x, (0, 2, 1)),
        lambda x: pt.rearrange(x[:, ::-1], "n h w -> (n w) h"),
        lambda x: pt.arange(x.size, dtype="float32"),
    ):
        call(x[:19])
        assert abs(peak_growth(lambda call=call: call(x)) - x.nbytes) <= allowance


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_gpu_call_allocates_only_its_result(device, monkeypatch):
    shape, sizes, original = (2, *SHAPE[1:]), [], Allocation.__init__

    def counting(self, gpu, nbytes, *rest, **options):
        sizes.append(nbytes)
        original(self, gpu, nbytes, *rest, **options)

    x, floats, integers = (device.put(np.ones(shape, dtype)) for dtype in ("f4", "f4", "i4"))
    monkeypatch.setattr(Allocation, "__init__", counting)
    for name, call in CALLS.items():
        call(x, integers if name == "cast" else floats)
    pt.permute(x)
    assert [size for size in sizes if size > 4096] == [4 * np.prod(shape)]


@pytest.mark.parametrize(("cache_limit", "bounded"), [(8, True), (10**6, False)], ids=["bounded", "control"])
def test_ever_new_shapes_and_kernels(cache_limit, bounded):
    """With small caches, which a short run fills. The control shows that such a run would notice a leak."""
    calls = 3000 if bounded else 400
    options = {
        "calls": calls,
        "calls-per-kernel": 20,
        "cache-limit": cache_limit,
        "allowed-bytes": 3 << 20,
        "allowed-objects": 500,
    }
    process = run_python("-m", "support.endurance", *(f"--{name}={value}" for name, value in options.items()))
    assert process.returncode == (not bounded), process.stdout
    assert ("memory is not bounded" in process.stdout) != bounded
