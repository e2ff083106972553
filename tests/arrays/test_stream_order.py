"""Each test holds one stream up, so that work on the wrong one would run too early and see stale values."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import permutile as pt

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.gpu

SHAPE = (96, 160)
DELAY_CYCLES = 60_000_000  # tens of milliseconds: far longer than the host needs to queue a warm call


def hold_up(stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY_CYCLES)


def fill_late(tensor, stream):
    hold_up(stream)
    with torch.cuda.stream(stream):
        tensor.fill_(7)


def is_sevens(array):
    return bool((pt.copy(array, device="cpu") == 7).all())


@pytest.fixture
def x():
    """Zeros. The kernels that the tests use are loaded first, as loading one may wait for the whole GPU."""
    x = torch.zeros(SHAPE, device="cuda")
    pt.permute(x).fill_(0)
    pt.permute(pt.permute(x))
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    return x


@pytest.fixture
def side():
    return torch.cuda.Stream()


def test_the_current_stream_of_a_new_thread(x, side):
    def call():
        with torch.cuda.stream(side):
            return pt.permute(x)

    fill_late(x, side)
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(call).result()
    side.synchronize()
    assert is_sevens(result)


def test_pt_stream_keeps_inputs_from_the_caching_allocator(x, side):
    source = torch.full(SHAPE, 7.0, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    hold_up(side)
    with pt.stream(side):
        result = pt.permute(source)
    alive = weakref.ref(source)
    del source
    torch.zeros(SHAPE, device="cuda")
    side.synchronize()
    assert is_sevens(result)
    pt.synchronize()
    assert alive() is None


def test_pt_stream_takes_no_memory_that_the_current_stream_still_uses(x, side):
    sevens = torch.full(SHAPE, 7.0, device="cuda")
    torch.cuda.synchronize()
    hold_up(torch.cuda.current_stream())
    torch.zeros(SHAPE, device="cuda")  # freed at once, and written late
    with pt.stream(side):
        result = pt.permute(sevens)
    torch.cuda.synchronize()
    assert is_sevens(result)


def test_a_dlpack_producer_orders_its_work_before_ours(x, side):
    producer = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    fill_late(x, side)
    with torch.cuda.stream(side):
        result = pt.permute(producer)
    assert isinstance(result, pt.DeviceArray) and is_sevens(result)


def test_the_stream_of_the_cuda_array_interface_is_ordered_both_ways(x, side):
    interface = {**x.__cuda_array_interface__, "version": 3, "stream": side.cuda_stream}
    producer = SimpleNamespace(__cuda_array_interface__=interface)
    out, other = torch.zeros(SHAPE[::-1], device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    fill_late(x, side)
    for _ in range(2):
        hold_up(other)
    with torch.cuda.stream(other):
        pt.permute(producer, out=out)
    with torch.cuda.stream(side):
        x.fill_(0)
    torch.cuda.synchronize()
    assert is_sevens(out)


def test_two_frameworks_in_one_call(x, side):
    cupy = pytest.importorskip("cupy")
    out = cupy.zeros(SHAPE[::-1], np.float32)
    torch.cuda.synchronize()
    fill_late(x, side)
    with torch.cuda.stream(side), cupy.cuda.Stream(non_blocking=True):
        pt.permute(x, out=out)
        assert (out.get() == 7).all()


@pytest.mark.parametrize("read", [pt.DeviceArray.to_numpy, pt.permute, torch.from_dlpack])
def test_a_device_array_remembers_the_stream_that_wrote_it(x, side, read):
    out = pt.zeros(SHAPE[::-1], "float32", device="cuda")
    fill_late(x, side)
    with torch.cuda.stream(side):
        pt.permute(x, out=out)
    assert is_sevens(read(out))


def test_a_device_array_outlives_the_work_of_its_borrower(x, side):
    tensor = torch.from_dlpack(pt.full(SHAPE, 7, "float32", device="cuda"))
    pt.zeros(SHAPE, "float32", device="cuda")
    torch.cuda.synchronize()
    hold_up(side)
    with torch.cuda.stream(side):
        x.copy_(tensor)
    del tensor
    gc.collect(1)
    pt.zeros(SHAPE, "float32", device="cuda")
    torch.cuda.synchronize()
    assert is_sevens(x)


def test_a_first_call_inside_graph_capture(x):
    source = torch.zeros((7, 33, 5), dtype=torch.int16, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = pt.elementwise(lambda v: v * 3 + 1, pt.view(source)[::-1].T)
        pt.permute(x[:, : SHAPE[0]], out=x[:, : SHAPE[0]])  # this one needs a temporary
    for _ in range(2):
        source.random_(100)
        expected = x.normal_()[:, : SHAPE[0]].T.clone()
        graph.replay()
        assert torch.equal(result, source.flip(0).permute(2, 1, 0) * 3 + 1)
        assert torch.equal(x[:, : SHAPE[0]], expected)
