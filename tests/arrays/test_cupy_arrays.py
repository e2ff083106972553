import numpy as np
import pytest

import permutile as pt
from permutile import arrays

cupy = pytest.importorskip("cupy")

pytestmark = pytest.mark.gpu

VALUES = np.arange(60, dtype=np.float32).reshape(3, 4, 5)


def test_any_strides_cold_and_warm():
    x = cupy.asarray(VALUES)[::-1, :, 1::2]
    for _ in range(2):
        result = pt.permute(x, (2, 0, 1))
        assert isinstance(result, cupy.ndarray) and result.flags.c_contiguous
        np.testing.assert_array_equal(result.get(), VALUES[::-1, :, 1::2].transpose(2, 0, 1))
    assert pt.contiguous(x, "F").flags.f_contiguous
    assert arrays.as_device(x.device) == f"cuda:{x.device.id}"


def test_results_that_cupy_cannot_hold():
    x = cupy.asarray(VALUES)
    on_host, swapped = pt.copy(x, device="cpu"), pt.copy(x, dtype=">f4")
    assert isinstance(on_host, np.ndarray) and isinstance(swapped, pt.DeviceArray)
    np.testing.assert_array_equal(on_host, VALUES)
    np.testing.assert_array_equal(swapped.to_numpy(), VALUES)


def test_a_graph_replays_with_fresh_values():
    x, out = cupy.zeros((3, 4, 5), np.float32), cupy.zeros((5, 4, 3), np.float32)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as side:
        side.begin_capture()
        pt.permute(x, out=out)
        graph = side.end_capture()
        for step in (1, 2):
            x.set(VALUES * step)
            graph.launch()
            np.testing.assert_array_equal(out.get(), VALUES.T * step)


def test_a_result_is_allocated_for_the_chosen_stream():
    x = cupy.asarray(VALUES)
    side = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with pt.stream(side):
        result = pt.permute(x)
    assert cupy.cuda.get_current_stream().ptr != side.ptr
    side.synchronize()
    np.testing.assert_array_equal(result.get(), VALUES.T)
