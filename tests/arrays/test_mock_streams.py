"""Order and lifetimes against a mock driver, so that they are checked where there is no GPU."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import permutile as pt
from permutile import arrays
from permutile.arrays import dlpack
from permutile.runtime import cuda
from permutile.runtime.backends import CudaBackend, replace_backend
from permutile.runtime.cuda.faults import faults_of
from support import mock_cupy
from support.mock_driver import TOTAL_BYTES
from support.sample_kernels import copy, look_up

SHAPE = (32, 32)


def new(device="cuda:0"):
    return pt.empty(SHAPE, "float32", device=device)


def address(array):
    return arrays.borrow(array).view.pointer


class Interface:
    def __init__(self, driver, stream, shape=SHAPE):
        data = driver.allocate(4 * shape[0] * shape[1]), False
        self.__cuda_array_interface__ = {"shape": shape, "typestr": "<f4", "data": data, "stream": stream}


class Producer:
    def __init__(self):
        self.array, self.told = new(), []

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, *, stream, max_version):
        self.told.append(stream)
        return dlpack.export(arrays.borrow(self.array).view, self.array, max_version)


@pytest.fixture
def cupy(driver):
    with mock_cupy.installed(driver) as module:
        yield module


def test_a_gpu_reports_its_own_limits(driver):
    assert cuda.gpu("cuda:0").limits._asdict() == {
        "capability": 120,
        "multiprocessors": 170,
        "resident_threads": 1536,
        "resident_blocks": 24,
        "block_shared_bytes": 99 << 10,
        "multiprocessor_shared_bytes": 100 << 10,
        "l2_bytes": 96 << 20,
    }
    driver.attributes["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"] = 0
    assert cuda.gpu("cuda:1").limits.block_shared_bytes == 48 << 10


@pytest.mark.parametrize("handle", [0, 1])
def test_the_default_stream_is_the_legacy_one_on_every_thread(driver, handle):
    def work():
        with pt.stream(handle):
            x = pt.copy(np.ones(SHAPE, "f4"), device="cuda")
            for _ in range(2):
                x = pt.permute(x)
            x.__dlpack__(copy=True)
            x.to_numpy()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()
    work()
    assert {work.stream.handle for work in [*driver.launches, *driver.frees.values()]} == {1}


def test_a_new_stream_serves_every_device(driver):
    with pt.stream() as stream:
        for device in ("cuda:1", "cuda:0", "cuda:1"):
            assert pt.permute(new(device)).device == device
    second, first, again = driver.launches
    assert (first.stream.handle, first.stream.device) == (int(stream), 0)
    assert second.stream is again.stream and second.stream.device == 1 and second.stream.blocking
    stream.synchronize()
    assert first.done and again.done


def test_a_callers_stream_serves_its_own_device_only(driver):
    with pt.stream(handle := driver.new_stream(device=1)):
        pt.permute(new("cuda:1"))
        pt.permute(new("cuda:0"))
    assert [(work.stream.handle, work.stream.device) for work in driver.launches] == [(handle, 1), (1, 0)]


def test_the_usual_call_only_launches(driver, cupy):
    for make in (new, lambda: cupy.empty(SHAPE, "f4")):
        x, out = make(), make()
        pt.permute(x, out=out)
        with cuda.gpu("cuda:0").active():
            driver.calls.clear()
            pt.permute(x, out=out)
            assert driver.calls == ["cuCtxGetCurrent", "cuLaunchKernel"]


def test_each_use_of_a_device_array_waits_for_the_last_and_so_does_freeing(driver):
    x, out = new(), new()
    for handle in (driver.new_stream(), 0, driver.new_stream(), driver.new_stream()):
        with pt.stream(handle):
            pt.permute(x, out=out)
    assert all(a in b.after for a, b in zip(driver.launches, driver.launches[1:], strict=False))
    pointer = address(x)
    del x
    assert pointer in driver.live
    driver.finish()
    pt.permute(out, out=new())
    assert pointer in driver.frees


def test_launches_that_overlap_on_the_host_both_delay_freeing(driver):
    operand = arrays.borrow(new())

    def overtaken(outer):
        with pt.stream(driver.new_stream()):
            read = arrays.launching([operand], driver.queue)
        driver.queue(outer)
        return read

    with pt.stream(driver.new_stream()):
        read = arrays.launching([operand], overtaken)
    operand.owner.last_use.synchronize()
    assert read.done


def test_results_dropped_on_a_busy_stream_are_reused_at_once(driver):
    x = new()
    with pt.stream(driver.new_stream()):
        pointers = {address(pt.permute(pt.permute(x))) for _ in range(40)}
    assert len(pointers) <= 2 and len(driver.live) <= 3
    assert not any(work.done for work in driver.launches)


def test_an_operand_is_held_for_its_launch_and_let_go_by_a_later_call(driver):
    x, out, side = new(), new(), driver.new_stream()
    pt.permute(x, out=out)
    stalled, operand = Interface(driver, driver.new_stream()), Interface(driver, side)
    pt.permute(stalled), pt.permute(operand)
    alive = weakref.ref(operand)
    del operand
    pt.permute(x, out=out)
    assert alive() is not None
    cuda.wait_for("cuda:0", side)
    pt.permute(x, out=out)
    assert alive() is None


def test_a_full_collection_lets_go_too(driver):
    operand = Interface(driver, driver.new_stream())
    pt.permute(operand)
    alive = weakref.ref(operand)
    del operand
    driver.finish()
    gc.collect()
    assert alive() is None


def test_a_host_that_runs_ahead_holds_a_bounded_share_of_memory(driver):
    side, shape, alive = driver.new_stream(), (256, 256), weakref.WeakSet()
    for _ in range(20):
        alive.add(operand := Interface(driver, side, shape))
        pt.fill(operand, 0)
        assert len(alive) <= TOTAL_BYTES // 16 // (4 * 256 * 256) + 1
    assert not driver.launches[-1].done


@pytest.mark.parametrize("writes", [False, True])
def test_a_dlpack_producer_is_told_the_launchs_stream_and_may_go_on_at_once(driver, cupy, writes):
    producer, other = Producer(), cupy.empty(SHAPE, "f4")
    side = cupy.cuda.Stream(driver.new_stream())
    for block, handle in ((pt.stream(side), side.ptr), (side, side.ptr), (cupy.cuda.Stream(0), 1)):
        producer.told.clear()
        with block:
            pt.permute(other, out=producer) if writes else pt.permute(producer, out=other)
        assert set(producer.told) == {handle} == {driver.launches[-1].stream.handle}
        assert driver.launches[-1].done


def test_pt_stream_is_ordered_with_a_frameworks_current_stream(driver, cupy):
    with cupy.cuda.Stream(driver.new_stream()) as current, pt.stream(driver.new_stream()) as side:
        x = cupy.empty(SHAPE, "f4")
        before = driver.queue(current.ptr)
        pointers = {pt.permute(pt.permute(x)).data.ptr for _ in range(40)}
        after = driver.queue(current.ptr)
    assert all(work.stream.handle == side and before in work.after for work in driver.launches)
    assert set(driver.launches) <= after.after and len(pointers) <= 2


@pytest.mark.parametrize("lend", [lambda x: x, lambda x: x.view(), pt.view], ids=["whole", "view", "window"])
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("allocated_on_default", [False, True])
def test_cupy_does_not_reuse_what_another_stream_still_reads(driver, cupy, allocated_on_default, warm, lend):
    home, user = cupy.cuda.Stream(0), cupy.cuda.Stream(driver.new_stream())
    if not allocated_on_default:
        home, user = user, home
    with home:
        x, earlier, out = (cupy.empty(SHAPE, "f4") for _ in range(3))
    with user:
        if warm:
            pt.permute(lend(earlier), out=out)
        pt.permute(lend(x), out=out)
    pointer = x.data.ptr
    del x
    with home:
        other = cupy.empty(SHAPE, "f4")
        assert other.data.ptr != pointer
        driver.finish()
        pt.permute(other, out=out)
        assert cupy.empty(SHAPE, "f4").data.ptr == pointer


@pytest.mark.parametrize("on_default", [False, True])
def test_a_cupy_array_dropped_after_its_launch_is_free_at_once(driver, cupy, on_default):
    with cupy.cuda.Stream(0 if on_default else driver.new_stream()):
        x = cupy.empty(SHAPE, "f4")
        result, pointer = pt.permute(x), x.data.ptr
        driver.finish()
        del x
        assert cupy.empty(SHAPE, "f4").data.ptr == pointer != result.data.ptr


@pytest.mark.parametrize("blocking", [False, True])
def test_a_graph_keeps_its_arrays_and_code_for_as_long_as_it_lives(driver, cupy, blocking):
    x, producer, side = new(), Producer(), cupy.cuda.Stream(driver.new_stream(blocking=blocking))
    interface, theirs = Interface(driver, 1), cupy.empty(SHAPE, "f4")
    owners = [weakref.ref(owner) for owner in (x._memory, producer, interface, theirs.data.mem)]
    with replace_backend("cuda:0", CudaBackend("cuda:0")), driver.capturing(side.ptr) as graph, side:
        pt.permute(producer)
        pt.permute(theirs, out=x)
        pt.permute(interface, out=theirs)
    assert [work.graph for work in driver.launches] == [graph] * 3 and producer.told == [side.ptr]
    del x, producer, interface, theirs
    pt.synchronize()
    assert all(owner() is not None for owner in owners) and driver.modules
    graph.destroy()
    pt.synchronize()
    assert all(owner() is None for owner in owners) and not driver.modules


def test_a_stream_chosen_inside_a_frameworks_capture_joins_its_graph(driver, cupy):
    x, middle, out = cupy.empty(SHAPE, "f4"), new(), cupy.empty(SHAPE, "f4")
    with cupy.cuda.Stream(driver.new_stream()) as origin, driver.capturing(origin.ptr) as graph:
        with pt.stream(driver.new_stream()) as branch:
            pt.permute(x, out=middle)
            pt.fill(middle, 1)
        pt.permute(middle, out=out)
        with pytest.raises(pt.UnsupportedError, match="no graph can capture"), pt.stream(0):
            pt.permute(x, out=out)
    first, second, third = driver.launches
    assert first.graph is second.graph is graph and first.stream.handle == branch and second in third.after


@pytest.mark.parametrize("blocking", [False, True])
def test_freeing_unloading_and_faults_leave_another_streams_capture_alone(driver, blocking):
    side, device = driver.new_stream(), cuda.gpu("cuda:0")
    x, plain, indices = new()[0], new(), pt.empty(32, "int64", device="cuda")
    lent = pt.empty(TOTAL_BYTES // 8, "uint8", device="cuda")
    lent.__dlpack__()
    pointers = {address(lent), address(plain)}
    with replace_backend("cuda:0", CudaBackend("cuda:0")):
        pt.permute(plain)
    dead_modules = set(driver.modules)
    with pt.stream(side):
        out = pt.partition(new()[0], (32,))
        look_up(out, x, indices)
    borrowers_work = driver.queue(driver.new_stream())
    with driver.capturing(driver.new_stream(blocking=blocking)), pt.stream(side):
        del lent, plain
        copy(out, x)
        assert borrowers_work.done and not dead_modules & driver.modules
        faults_of(device).record[:] = 1, -5
        with pytest.raises(pt.BoundsError, match="-5"):
            copy(out, x)
        with pytest.raises(pt.DeviceError, match="out of memory"):
            pt.empty(TOTAL_BYTES, "uint8", device="cuda")
    copy(out, x), driver.finish(), copy(out, x)
    assert not pointers & set(driver.live)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", [("a", "bfloat16")]])
def test_the_interface_is_not_offered_for_a_type_that_it_cannot_name(driver, dtype):
    x = pt.empty(4, dtype, device="cuda")
    assert not hasattr(x, "__cuda_array_interface__")
    with pytest.raises(pt.UnsupportedError, match="from_dlpack"):
        _ = x.__cuda_array_interface__


@pytest.mark.parametrize(
    "dtype", ["f2", ">f4", "?", "V2", "V1", "S3", "M8[s]", np.dtype("u1,f4", align=True)]
)
def test_other_types_cross_the_interface_unchanged(driver, dtype):
    x = pt.empty(4, dtype, device="cuda")
    assert pt.view(SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)).dtype == dtype


def test_narrow_floats_that_arrive_through_the_interface(driver):
    producer = Interface(driver, None)
    producer.__cuda_array_interface__["typestr"] = "<V2"
    assert pt.permute(producer).dtype.name == "bfloat16"
    for typestr in ("<V1", "<f1"):
        producer.__cuda_array_interface__["typestr"] = typestr
        with pytest.raises(pt.UnsupportedError, match="which 8-bit type"):
            pt.permute(producer)


def test_no_python_runs_between_the_launches_of_a_permutation_in_place(driver):
    """A signal's handler could otherwise raise there, and leave the array half permuted."""
    x, seen = pt.empty((30, 50), "float32", device="cuda:0"), set()

    def note(frame, event, _):
        if "permutile" in frame.f_globals.get("__name__", ""):
            seen.add(len(driver.launches))

    sys.setprofile(note)
    try:
        pt.permute_in_place(x)
    finally:
        sys.setprofile(None)
    assert seen == {0, 2}


@pytest.mark.parametrize("way", ["warm", "long"])
def test_an_interrupt_after_a_launch_leaves_its_operands_protected(driver, cupy, monkeypatch, way):
    from permutile.arrays import cupy_adapter, cupy_memory

    x, earlier, out = (cupy.empty(SHAPE, "f4") for _ in range(3))
    interrupts = [KeyboardInterrupt]

    def note_use(array, device, stream):
        if array is x and interrupts:
            raise interrupts.pop()
        cupy_memory.note_use(array, device, stream)

    monkeypatch.setattr(cupy_adapter, "note_use", note_use)
    monkeypatch.setattr(cupy_adapter.CupyAdapter, "after_warm_launch", staticmethod(note_use))
    side = cupy.cuda.Stream(driver.new_stream())
    with side if way == "warm" else pt.stream(side):
        pt.permute(earlier, out=out)
        with pytest.raises(KeyboardInterrupt):
            pt.permute(x, out=out)
    pointer, x = x.data.ptr, None
    gc.collect()
    assert len(driver.launches) == 2 and cupy.empty(SHAPE, "f4").data.ptr != pointer
