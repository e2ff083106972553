import ml_dtypes
import numpy as np
import pytest

import permutile as pt
from permutile import arrays
from permutile.dtypes import as_dtype


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("float32", np.float32),
        (">i2", ">i2"),
        (float, np.float64),
        (np.uint8, np.uint8),
        ("bfloat16", ml_dtypes.bfloat16),
        ("float8_e4m3fn", ml_dtypes.float8_e4m3fn),
        (ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2),
        ([("a", "u1"), ("b", "f8")], [("a", "u1"), ("b", "f8")]),
    ],
)
def test_dtypes_by_name_and_by_object(spec, expected):
    assert as_dtype(spec) == np.dtype(expected)


@pytest.mark.parametrize("spec", ["float33", "float8_e9m9", "", "f4,(", None, 3, object()])
def test_what_is_not_a_dtype(spec):
    with pytest.raises(pt.ArgumentError, match="not a dtype"):
        as_dtype(spec)


@pytest.mark.parametrize("spec", [object, [("a", "O")], np.dtypes.StringDType(), "(2,3)f4"])
def test_dtypes_that_are_not_one_element_of_fixed_size(spec):
    with pytest.raises(pt.UnsupportedError):
        as_dtype(spec)


@pytest.mark.parametrize("spec", ["gpu", "cuda:", "cuda:-1", "cuda:x", "CPU", "cpu:1", 0, None, object()])
def test_what_is_not_a_device(spec):
    with pytest.raises(pt.ArgumentError, match="not a device"):
        arrays.as_device(spec)


def test_a_gpu_that_is_not_there():
    with pytest.raises(pt.DeviceError):
        arrays.as_device("cuda:4096")


def test_a_view_describes_the_array_and_gives_it_back():
    records = np.zeros((4, 5), [("tag", "u1"), ("value", ">f8")])
    records["value"] = np.arange(20).reshape(4, 5)
    array = records["value"][::-1, 1::2]
    view = arrays.borrow(array).view
    assert view == (array.ctypes.data, (4, 2), (-45, 18), np.dtype(">f8"), "cpu")
    again = arrays.as_numpy(view)
    np.testing.assert_array_equal(again, array)
    assert np.shares_memory(again, array)


def test_a_signature_tells_apart_all_but_addresses():
    a = np.zeros((4, 4), np.float32)
    read_only = a.view()
    read_only.flags.writeable = False
    signature = arrays.adapter_of(a).signature
    assert signature(a)[0] == signature(a.copy())[0]
    assert signature(a)[1] is a  # which stands for its address
    assert len({signature(x)[0] for x in (a, a.T, a[1:], a.view("i4"), a.view(">f4"), read_only)}) == 6


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_subclasses_give_plain_arrays(tmp_path):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    mapped = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (3, 4))
    mapped[:] = values
    for x in (np.matrix(values), mapped):
        result = pt.permute(x)
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, values.T)
    assert pt.copy(values[::-1], out=mapped) is mapped
    np.testing.assert_array_equal(mapped, values[::-1])


@pytest.mark.filterwarnings("error")
def test_reading_broadcast_arrays_does_not_warn():
    rows, columns = np.broadcast_arrays(np.arange(3)[:, None], np.arange(4))
    np.testing.assert_array_equal(pt.elementwise(lambda a, b: a * b, rows, columns), rows * columns)


def test_a_scalar_is_an_array_of_rank_zero_that_cannot_be_written():
    result = pt.permute(np.float32(2.5))
    assert (result.shape, result.dtype, result[()]) == ((), np.float32, 2.5)
    assert pt.copy(pt.view(np.float32(2.5))[None]).tolist() == [2.5]
    with pytest.raises(pt.ArgumentError, match="read-only"):
        pt.copy(result, out=np.float32(0))


@pytest.mark.parametrize(
    "call",
    [
        pt.permute,
        lambda x: pt.einsum("...->...", x),
        lambda x: pt.pad(x, 1),
        lambda x: pt.elementwise(abs, x),
    ],
)
def test_a_mask_inside_a_list_is_never_dropped(call):
    row = np.ma.masked_array([1.0, 2.0], [False, True])
    for rows in [row, row], ([[3.0, 4.0], row],):
        with pytest.raises(pt.UnsupportedError, match="mask"):
            call(rows)


def test_a_mask_is_never_dropped_even_after_a_warm_call():
    plain = np.ones((3, 4), np.float32)
    pt.permute(plain, out=np.empty((4, 3), np.float32))
    with pytest.raises(pt.UnsupportedError, match="mask"):
        pt.permute(np.ma.masked_array(plain, plain > 0))
    with pytest.raises(pt.UnsupportedError, match="mask"):
        pt.permute(plain, out=np.ma.zeros((4, 3), np.float32))


@pytest.mark.parametrize("dtype", [object, np.dtypes.StringDType()])
def test_references_are_never_copied_as_bytes(dtype):
    with pytest.raises(pt.UnsupportedError, match="fixed size"):
        pt.permute(np.array([["a", "b"], ["c", "d"]], dtype))


@pytest.mark.parametrize("x", [{1: 2}, "text", None, np.ndarray])
def test_what_is_not_an_array(x):
    with pytest.raises(pt.UnsupportedError, match="expected an array"):
        pt.permute(x)
