from types import SimpleNamespace

import numpy as np
import pytest

import permutile as pt

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


def producer(array=None, **changes):
    """Offers `array` by the interface alone. With none, it describes memory that must never be reached."""
    usual = {"version": 3, "shape": (4, 6), "typestr": "<f4", "data": (VALUES.ctypes.data, False)}
    interface = usual if array is None else array.__cuda_array_interface__
    return SimpleNamespace(array=array, __cuda_array_interface__={**interface, **changes})


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"mask": producer()}, pt.UnsupportedError, "mask"),
        ({"version": 4}, pt.UnsupportedError, "version 4"),
        ({"typestr": "|O"}, pt.UnsupportedError, "fixed size"),
        ({"stream": 0}, pt.ArgumentError, "forbids stream 0"),
        ({"stream": 77}, pt.ArgumentError, "not the handle of a CUDA stream"),
        ({"strides": (4,)}, pt.ArgumentError, "do not fit"),
        ({"shape": (4, -6)}, pt.ArgumentError, "negative"),
        ({"data": (0, False)}, pt.ArgumentError, "no memory"),
        ({"data": None}, pt.ArgumentError, "malformed"),
        ({"typestr": "|V8", "descr": [("a", "<f4")]}, pt.ArgumentError, "does not fit"),
    ],
)
def test_an_interface_that_cannot_be_used(changes, error, cause):
    with pytest.raises(error, match=cause):
        pt.view(producer(**changes))


def test_a_read_only_output():
    with pytest.raises(pt.ArgumentError, match="read-only"):
        pt.fill(producer(data=(VALUES.ctypes.data, True)), 0)


def test_host_memory_is_not_taken_for_a_gpus():
    with pytest.raises((pt.ArgumentError, pt.DeviceError)):
        pt.permute(producer())


@pytest.mark.gpu
@pytest.mark.parametrize("version", [2, 3])
def test_any_strides_in_and_out(version):
    x, target = pt.copy(VALUES, device="cuda")[::-1, 1::2], pt.zeros((3, 8), "float32", device="cuda")
    source = producer(x, version=version)
    if version == 2:
        del source.__cuda_array_interface__["stream"]
    result = pt.permute(source)
    assert isinstance(result, pt.DeviceArray)
    np.testing.assert_array_equal(result.to_numpy(), VALUES[::-1, 1::2].T)
    pt.permute(source, out=producer(target[:, ::2]))
    np.testing.assert_array_equal(target.to_numpy()[:, ::2], VALUES[::-1, 1::2].T)
    assert not target.to_numpy()[:, 1::2].any()


@pytest.mark.gpu
def test_records_and_empty_arrays():
    records = VALUES.view([("x", "<f4"), ("y", "<i4")])
    result = pt.permute(producer(pt.copy(records, device="cuda")))
    np.testing.assert_array_equal(result.to_numpy(), records.T, strict=True)
    assert pt.permute(producer(shape=(0, 3), data=(0, False))).shape == (3, 0)
