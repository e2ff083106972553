"""Arguments that must be refused by name, with nothing written."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import permutile as pt
from support.canvas import Canvas
from support.memory import random_bits

X = random_bits((4, 5, 6), np.float32)
GOOD = np.empty((6, 4, 5), np.float32)

CALLS = {
    "permute": lambda x, out: pt.permute(x, (2, 0, 1), out=out),
    "copy": lambda x, out: pt.copy(x.transpose(2, 0, 1), out=out),
    "rearrange": lambda x, out: pt.rearrange(x, "a b c -> c a b", out=out),
    "elementwise": lambda x, out: pt.elementwise(lambda v: v + 1, x.transpose(2, 0, 1), out=out),
    "plan": lambda x, out: pt.PermutePlan(X.shape, (2, 0, 1), X.dtype, device=x.device)(x, out),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@each_call
@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (np.empty((6, 5, 4), np.float32), r"\(6, 5, 4\)"),
        (np.empty((6, 4, 5), np.int32), "int32"),
        (np.empty((6, 4, 5), ">f4"), ">f4"),
        (as_strided(GOOD, strides=(0, 20, 4)), "overlaps itself"),
        (as_strided(GOOD, strides=(80, 16, 4)), "overlaps itself"),
        (as_strided(GOOD, strides=(80, 20, 3)), "overlaps itself"),
    ],
    ids=["shape", "dtype", "byte order", "zero stride", "rows overlap", "elements overlap"],
)
def test_a_wrong_output(device, call, template, cause):
    x, canvas = device.put(X), Canvas(device, template)
    with pytest.raises(pt.ArgumentError, match=cause):
        call(x, canvas.array)
    canvas.check_untouched()


@each_call
def test_an_output_that_has_become_read_only(call):
    out = GOOD.copy()
    call(X, out)
    out[...] = 7
    out.flags.writeable = False
    with pytest.raises(pt.ArgumentError, match="read-only"):
        call(X, out)
    assert (out == 7).all()


@each_call
def test_a_jax_array_is_no_output(call):
    jax = pytest.importorskip("jax")
    out = jax.device_put(np.full_like(GOOD, 7), jax.devices("cpu")[0])
    with pytest.raises(pt.PermutileError, match="JAX"):
        call(X, out)
    assert (np.asarray(out) == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", [name for name in CALLS if name != "copy"])  # which may cross devices
def test_an_output_on_another_device(device, name):
    canvas, on_host = Canvas(device, GOOD), np.full_like(GOOD, 7)
    for x, out in (X, canvas.array), (device.put(X), on_host):
        with pytest.raises(pt.ArgumentError, match="cuda"):
            CALLS[name](x, out)
    canvas.check_untouched()
    assert (on_host == 7).all()


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3, 3), (0, 0)),
        ((3, 3), (0, 2)),
        ((3, 3), (0, -3)),
        ((3, 3, 3), (1, 0)),
        ((3, 3), (0.5, 1)),
        ((3, 3), (1.0, 0)),
    ],
    ids=str,
)
def test_bad_axes_are_named_with_the_shape(device, shape, axes):
    x, canvas = device.put(random_bits(shape, np.float32)), Canvas(device, np.empty(shape, np.float32))
    if len(shape) == 2:
        pt.permute(
            x, (1, 0), out=device.put(np.empty(shape, np.float32))
        )  # (1.0, 0) equals these, now cached
    for call in (
        lambda: pt.permute(x, axes, out=canvas.array),
        lambda: pt.PermutePlan(shape, axes, "float32", device=device.string),
    ):
        with pytest.raises(pt.ArgumentError) as error:
            call()
        assert str(axes) in str(error.value) and str(shape) in str(error.value)
    canvas.check_untouched()


def test_a_negative_extent_is_named(device):
    with pytest.raises(pt.ArgumentError, match=r"\(3, -2\)"):
        pt.PermutePlan((3, -2), (1, 0), "float32", device=device.string)
    with pytest.raises(pt.ArgumentError, match=r"\(3, -2\)"):
        pt.zeros((3, -2), device=device.string)


@pytest.mark.parametrize(
    "x",
    [
        np.array([[1, "two", None], [4.0, (5,), "six"]], object),
        np.array([["a" * 40, "b", ""], ["c" * 300, "d", "e"]], np.dtypes.StringDType()),
        np.array([[(1, "a"), (2, "b")]], [("number", "i4"), ("thing", "O")]),
        np.ma.masked_greater(np.arange(6.0).reshape(2, 3), 3),
    ],
    ids=["objects", "strings", "a field of objects", "masked"],
)
def test_elements_that_are_more_than_their_bytes(x):
    plain = np.zeros(x.shape, np.float64)
    pt.permute(plain)  # of the masked array's layout, and now cached
    for call in pt.permute, pt.copy, lambda x: pt.contiguous(x.T), lambda x: pt.rearrange(x, "a b -> b a"):
        with pytest.raises(pt.UnsupportedError):
            call(x)
    with pytest.raises(pt.UnsupportedError):
        pt.fill(x, 0)
