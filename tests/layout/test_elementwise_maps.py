"""`elementwise` against NumPy."""

import random

import numpy as np
import pytest
from layout_cases import numbers, random_shape, strided

import permutile as pt
from permutile import language as tl
from support.canvas import Canvas
from support.memory import assert_same_bits, random_bits

OFFSET = 1.0


@pytest.mark.parametrize("seed", range(8))
def test_operands_in_different_layouts_broadcast(device, seed):
    rng = random.Random(seed)
    shape = random_shape(rng)
    shapes = [shape] + [[rng.choice([n, n, 1]) for n in shape[rng.randint(0, 1) :]] for _ in range(2)]
    arrays = [numbers(rng, tuple(own), rng.choice(["u1", "i4", "f4", ">f8"])) for own in shapes]
    expected = arrays[0] * arrays[1] - arrays[2]
    out = Canvas(device, strided(rng, shape, expected.dtype))
    assert pt.elementwise(lambda a, b, c: a * b - c, *map(device.put, arrays), out=out.array) is out.array
    out.check(expected)


def test_frames_are_flipped_cast_and_normalised(device):
    frames = random_bits((2, 9, 50, 3), "u1")
    mean, std = np.float32([[120, 110, 100], [58, 57, 56]])[:, :, None, None]
    batch = pt.elementwise(
        lambda v, mean, std: (v.astype("float32") - mean) / std,
        pt.view(device.put(frames))[..., ::-1].transpose(0, 3, 1, 2),
        device.put(mean),
        device.put(std),
    )
    assert_same_bits(device.get(batch), (frames[..., ::-1].transpose(0, 3, 1, 2) - mean) / std)


def test_out_may_be_an_operand_and_may_overlap_another(device):
    expected = np.random.default_rng(0).random((37, 37))
    b = device.put(expected)
    for other, place in [(device.put(expected.T.copy()), expected.T.copy()), (b.transpose(), expected.T)]:
        pt.elementwise(lambda a, alpha, b, beta: alpha * a + beta * b, other, 2.0, b, 0.5, out=b)
        expected[...] = 2.0 * place + 0.5 * expected
        assert_same_bits(device.get(b), expected)


@pytest.mark.parametrize(
    "scalar", [3, 2.5, True, 2j, np.float64(2.5), np.int8(3), np.array(3, "i8")], ids=repr
)
def test_scalars_promote_as_in_numpy(device, scalar):
    x = np.arange(40, dtype="f4")
    assert_same_bits(device.get(pt.elementwise(lambda v, s: v + s, device.put(x), scalar)), x + scalar)


def test_only_scalars():
    assert_same_bits(pt.elementwise(lambda a, b: a * b, 3, np.float32(2)), np.array(6, "f4"))
    assert_same_bits(pt.elementwise(lambda: 1.5, out=np.empty(5)), np.full(5, 1.5))


def test_a_lambda_in_a_loop_compiles_once_for_all_scalars(device):
    x, compiled = np.arange(50, dtype="i4"), []
    for scale in range(5):
        result = pt.elementwise(lambda v, s: v * s - 7, device.put(x), scale)
        assert_same_bits(device.get(result), x * scale - 7)
        compiled.append(pt.cache_info().compiled)
    assert len(set(compiled)) == 1


def test_captured_and_global_values_are_never_stale(monkeypatch):
    x, table = np.arange(20, dtype="f4"), np.zeros(100_000, "f4")  # too large for a fingerprint
    for value in (1.0, 2.0, np.float64(2.0)):
        monkeypatch.setitem(globals(), "OFFSET", value)
        table[5] = value
        assert_same_bits(pt.elementwise(lambda v: v + value, x), x + value)  # noqa: B023
        assert_same_bits(pt.elementwise(lambda v: v + OFFSET, x), x + value)
        assert_same_bits(pt.elementwise(lambda v: v + table[5], x), x + table[5])


def test_a_branch_on_a_scalar(device):
    def signed(v, sign):
        if sign < 0:
            v = -v
        return v

    x = np.arange(30, dtype="i2")
    for sign in (1, -1):
        assert_same_bits(device.get(pt.elementwise(signed, device.put(x), sign)), x * sign)


def test_dtype_casts_the_result(device):
    x = np.float32([-1, 0.3, 0.999, 2, np.nan])
    result = pt.elementwise(lambda v: tl.round(v * 255), device.put(x), dtype="uint8")
    assert device.get(result).tolist() == [0, 76, 255, 255, 0]


@pytest.mark.parametrize(
    ("fn", "shapes", "error", "cause"),
    [
        (lambda a, b: a + b, [(3, 4), (3,)], pt.ArgumentError, "broadcast"),
        (lambda a: a, [(2, 3, 4)], pt.ArgumentError, "shape"),
        (lambda a: a > 0, [(3, 4)], pt.ArgumentError, "dtype"),
        (lambda a: a, [(3, 4), (3, 4)], pt.ArgumentError, "2 operands"),
        ("add", [(3, 4)], pt.ArgumentError, "function"),
        (lambda a: None, [(3, 4)], pt.CompileError, "one value"),
        (lambda a: a - tl.max(a), [(3, 4)], pt.CompileError, r"(?s)stands alone.*tl\.max"),
        (lambda a: a[::-1], [(3, 4)], pt.CompileError, "stands alone"),
        (lambda a: a + tl.block_index()[0], [(3, 4)], pt.CompileError, "stands alone"),
    ],
)
def test_an_error_writes_nothing(device, fn, shapes, error, cause):
    out = Canvas(device, np.empty((3, 4)))
    with pytest.raises(error, match=cause):
        pt.elementwise(fn, *(device.put(np.ones(shape)) for shape in shapes), out=out.array)
    out.check_untouched()


LOOKS_AT_THE_TILE = {
    "extent": lambda v: v / v.shape[-1],
    "size": lambda v: v / v.size,
    "ndim": lambda v: v * v.ndim,
    "len": lambda v: v / len(v),
    "unpacked": lambda v: v * sum((v * 2).shape),
    "compared": lambda v: v if v.shape == (5, 3000) else -v,
    "numpy": lambda v: v / np.prod(v.shape),
    "transposed": lambda v: v.T,
    "reshaped": lambda v: v.reshape(-1),
    "sliced": lambda v: v[:2],
    "summed": lambda v: sum(v),
    "full": lambda v: v + tl.full((2,), 1.0),
    "broadcast": lambda v: v.broadcast_to((3, 2)),
    "iota": lambda v: tl.iota(v.shape, 0),
    "stack": lambda v: tl.stack([v, v]),
    "view": lambda v: v.view("uint8"),
    "block": lambda v: tl.block_index()[0],
    "grid": lambda v: v * len(tl.grid()),
}


@pytest.mark.parametrize("name", LOOKS_AT_THE_TILE)
def test_the_tile_stays_hidden(device, name):
    with pytest.raises(pt.CompileError, match="stands alone"):
        pt.elementwise(LOOKS_AT_THE_TILE[name], device.put(np.ones((5, 3000))))


def test_a_hidden_shape_still_makes_a_tile_like_its_own(device):
    def series(v, terms):
        total, power = tl.zeros(v.shape, v.dtype), tl.full((), 1, v.dtype).broadcast_to(v.shape)
        for _ in range(terms):
            total, power = total + power, power * v
        return total

    x = np.arange(60, dtype="i4").reshape(3, 20)
    assert_same_bits(device.get(pt.elementwise(series, device.put(x), 3)), 1 + x + x * x)


@pytest.mark.parametrize("fn", [lambda v, s: v // s, tl.minimum], ids=["divide", "minimum"])
def test_a_python_integer_must_fit_the_dtype_it_meets(device, fn):
    x, out = device.put(np.uint8([250, 7])), device.put(np.uint8([9, 9]))
    pt.elementwise(fn, x, 255, out=out)
    before = device.get(out).tolist()
    for value in (256, -1):
        for target in (out, None):  # warm, and cold
            with pytest.raises(pt.ArgumentError, match=f"{value} is out of range for uint8"):
                pt.elementwise(fn, x, value, out=target)
    assert device.get(out).tolist() == before


@pytest.mark.parametrize(
    ("fn", "dtype", "value"),
    [
        (lambda v, s: v < s, "uint8", 256),
        (lambda v, s: v > s, "uint64", -1),
        (lambda v, s: v / s, "uint8", 300),
        (lambda v, s: v + s, "uint8", np.int64(300)),
    ],
)
def test_an_integer_that_numpy_takes_need_not_fit(fn, dtype, value):
    x = np.array([250, 7], dtype)
    assert_same_bits(pt.elementwise(fn, x, value), fn(x, value))


def test_pythons_max_and_torchs_functions_get_advice_that_works():
    with pytest.raises(pt.CompileError, match=r"tl\.maximum") as caught:
        pt.elementwise(lambda v: max(v, 0), np.ones(3))
    assert "reduce" not in str(caught.value)
    torch = pytest.importorskip("torch")
    with pytest.raises(pt.CompileError, match="the same name in tl"):
        pt.elementwise(torch.sigmoid, np.ones(3))


@pytest.mark.parametrize("fn", [np.negative, lambda v: "text"], ids=["ufunc", "text"])
def test_a_function_that_cannot_be_traced_shows_no_line_of_ours(fn):
    with pytest.raises(pt.CompileError) as caught:
        pt.elementwise(fn, np.ones(3))
    assert "File" not in str(caught.value)


def test_a_function_that_differs_only_on_its_first_call_is_refused():
    calls = []

    def doubles_once(v):
        calls.append(None)
        return v * 2 if len(calls) == 1 else v

    with pytest.raises(pt.CompileError, match="every element would get the same value"):
        pt.elementwise(doubles_once, np.ones(3))
