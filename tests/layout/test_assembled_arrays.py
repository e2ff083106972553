"""`concatenate`, `stack`, `pad`, `roll`, `take`, `repeat` and `reduce`, against NumPy and einops."""

import itertools

import einops
import numpy as np
import pytest

import permutile as pt
from permutile.layout import joining, shifting


def numbers(*shape, dtype="float32"):
    return np.random.default_rng(shape).integers(1, 100, shape).astype(dtype)


def same(device, result, expected):
    np.testing.assert_array_equal(device.get(result), expected, strict=True)


def launches(call):
    before = pt.cache_info().launches
    return call(), pt.cache_info().launches - before


def test_each_joined_array_has_its_own_layout_and_dtype(device):
    arrays = [numbers(70, 90).T, numbers(90, 0), numbers(90, 80, dtype="int16")[::-1]]
    given = list(map(device.put, arrays))
    for axis in 1, None:
        same(device, pt.concatenate(given, axis), np.concatenate(arrays, axis))
    out = device.put(np.zeros((2, 70, 90), "float32").T)
    assert pt.stack([given[0], given[0]], -1, out=out) is out
    same(device, out, np.stack([arrays[0]] * 2, -1))


def test_short_runs_are_interleaved_by_one_launch(device, monkeypatch):
    monkeypatch.setattr(joining, "FITTED_BYTES", 0)
    arrays = [numbers(33, 70, 3, dtype="uint8"), numbers(70, 33, 1).transpose(1, 0, 2)[::-1]]
    given = list(map(device.put, arrays))
    same(device, pt.concatenate(given, 2), np.concatenate(arrays, 2))
    planes = [numbers(31, 50) + k for k in range(3)]
    given = list(map(device.put, planes))
    result, count = launches(lambda: pt.rearrange(given, "c h w -> h (w c)"))
    same(device, result, np.stack(planes, -1).reshape(31, 150))
    assert count <= 1


@pytest.mark.parametrize("extents, dtype", [((1,) * 7, "float16"), ((5, 2, 6), "uint8"), ((9, 3), "float32")])
def test_rows_that_end_within_a_vector_are_joined(device, monkeypatch, extents, dtype):
    monkeypatch.setattr(joining, "FITTED_BYTES", 0)
    arrays = [numbers(700, extent, dtype=dtype) + k for k, extent in enumerate(extents)]
    same(device, pt.concatenate(list(map(device.put, arrays)), 1), np.concatenate(arrays, 1))


@pytest.mark.parametrize("mode", ["constant", "reflect", "wrap"])
@pytest.mark.parametrize("shape, widths", [((900, 3), (0, 1)), ((70, 6, 5), (1, 1))])
def test_short_axes_are_padded_by_one_launch(device, monkeypatch, mode, shape, widths):
    monkeypatch.setattr(shifting, "FITTED_BYTES", 0)
    monkeypatch.setattr(shifting, "FEW_ELEMENTS", 0)
    x, widths = numbers(*shape, dtype="int16")[::-1], [(0, 0)] + [widths] * (len(shape) - 1)
    given, value = device.put(x), {"constant_values": -3} if mode == "constant" else {}
    result, count = launches(lambda: pt.pad(given, widths, mode, **value))
    same(device, result, np.pad(x, widths, mode, **value))
    assert count <= 1


@pytest.mark.parametrize("mode", ["constant", "symmetric", "wrap"])
def test_planes_of_short_rows_are_padded_by_one_launch(monkeypatch, mode):
    monkeypatch.setattr(shifting, "WHOLE_AXES_BYTES", 0)
    x, widths = numbers(23, 29, 31, dtype="int16"), ((0, 0), (1, 1), (1, 1))
    result, count = launches(lambda: pt.pad(x, widths, mode))
    np.testing.assert_array_equal(result, np.pad(x, widths, mode), strict=True)
    assert count == 1


@pytest.mark.parametrize("mode", shifting.MODES[1:])
def test_borders_of_about_a_whole_extent(device, mode):
    """Narrower ones are found without a division."""
    for extent in 1, 2, 5:
        x = numbers(extent)
        for widths in itertools.product((0, extent - 1, extent, extent + 1), repeat=2):
            same(device, pt.pad(device.put(x), widths, mode), np.pad(x, widths, mode))


@pytest.mark.parametrize("dtype, result", [("uint8", None), ("S6", None), ("int16", "float32")])
@pytest.mark.parametrize("shape, axis", [((37, 131), 0), ((9, 301), 1), ((3, 64, 8), 1)])
def test_arrays_that_lie_alike_share_a_launch_on_a_gpu(device, monkeypatch, shape, axis, dtype, result):
    monkeypatch.setattr(joining, "FITTED_BYTES", 0)
    arrays = [(numbers(*shape) + k).astype(dtype)[::-1] for k in range(3)]
    given, expected = list(map(device.put, arrays)), np.concatenate(arrays, axis, dtype=result)
    joined, count = launches(lambda: pt.concatenate(given, axis, dtype=result))
    same(device, joined, expected)
    assert count == 1 or device.name != "cuda"
    out = device.put(np.zeros_like(expected)[::-1, ::-1])
    same(device, pt.concatenate(given, axis, out=out, dtype=result), expected)


def test_a_short_axis_is_rolled_with_a_cast(device, monkeypatch):
    monkeypatch.setattr(shifting, "FITTED_BYTES", 0)
    x = numbers(300, 11, 3, dtype="uint8")
    same(device, pt.roll(device.put(x), 4, 1, dtype="float32"), np.roll(x, 4, 1).astype("float32"))


@pytest.mark.parametrize("axis, dtype", [(0, None), (1, "float64")])
def test_many_small_arrays_share_a_launch(device, axis, dtype):
    count = 1000 if device.name in ("cpu", "cuda") else 40
    arrays = [numbers(k % 7, 5) + k for k in range(count)]
    arrays = [x.T[::-1] for x in arrays] if axis else arrays
    given = list(map(device.put, arrays))
    result, count = launches(lambda: pt.concatenate(given, axis, dtype=dtype))
    same(device, result, np.concatenate(arrays, axis, dtype=dtype))
    assert count <= 1


@pytest.mark.parametrize("mode", shifting.MODES)
@pytest.mark.parametrize(
    "shape, widths", [((4, 1, 3), ((9, 2), (2, 3), (0, 0))), ((110, 150), ((2, 1), (3, 0)))]
)
def test_pad(device, mode, shape, widths):
    x = numbers(*shape[::-1]).T
    same(device, pt.pad(device.put(x), widths, mode), np.pad(x, widths, mode))


def test_constants_are_of_the_results_dtype(device):
    x, values = numbers(3, 4, dtype="uint8"), ((-1.5, 2), (3, 4))
    expected = np.pad(x.astype("float32"), 2, constant_values=values)
    same(device, pt.pad(device.put(x), 2, constant_values=values, dtype="float32"), expected)
    same(device, pt.pad(device.put(x[:0]), {0: 1}, constant_values=7), np.full((2, 4), 7, "uint8"))


@pytest.mark.parametrize(
    "shape, shift, axis", [((5, 7), 9, None), ((5, 7), (1, -9, 2), (0, 1, 0)), ((110, 150), -33, (0, 1))]
)
def test_roll(device, shape, shift, axis):
    x = numbers(*shape[::-1]).T
    given = device.put(x)
    same(device, pt.roll(given, shift, axis), np.roll(x, shift, axis))
    same(device, pt.roll(given, shift, axis, out=given), np.roll(x, shift, axis))


@pytest.mark.parametrize("indices, axis", [([[4, -1], [0, -5]], 1), (np.uint8([2, 2, 0]), -1), (-7, None)])
def test_take(device, indices, axis):
    x = numbers(3, 5, 70)[:, ::-1]
    same(device, pt.take(device.put(x), indices, axis), np.take(x, indices, axis))


@pytest.mark.parametrize("index", [5, -6])
def test_an_index_out_of_range(device, index):
    x, out = device.put(numbers(5, 70)), device.put(np.zeros((2, 70), "float32"))
    with pytest.raises(pt.BoundsError, match=f"index {index} is out of bounds"):
        pt.take(x, [0, index], 0, out=out)
    assert not device.get(out).any()
    with pytest.raises(pt.BoundsError):
        device.get(pt.take(x, device.put(np.array([0, index])), 0))


def test_repeat_and_lists(device):
    x = numbers(4, 6, 5)
    for pattern in "b (h 2) w -> (w 3) b c h", "(a b) h w -> (a h c) (b w)":
        sizes = {"c": 2, "a": 2} if "(a" in pattern else {"c": 2}
        pattern = pattern.replace("(h 2)", "(h c)")
        expected = einops.repeat(x, pattern, **sizes)
        same(device, pt.repeat(device.put(x), pattern, **sizes), expected)
        same(device, pt.repeat(list(map(device.put, x)), pattern, **sizes), expected)


@pytest.mark.parametrize(
    "reduction, pattern, dtype",
    [
        ("max", "b (h 2) (w 3) -> w b h", "int8"),
        ("min", "b h w -> () w", "float16"),
        ("sum", "b h w ->", "uint8"),
        ("mean", "b (h 4) w -> h", "float64"),
        ("prod", "b h (w 3) -> b h w", "int16"),
        ("all", "b h w -> b h", "float32"),
    ],
)
def test_reduce(device, reduction, pattern, dtype):
    x = (numbers(3, 12, 300) - 99).astype(dtype)[:, ::-1]
    result, expected = pt.reduce(device.put(x), pattern, reduction), einops.reduce(x, pattern, reduction)
    np.testing.assert_allclose(device.get(result), np.asarray(expected), rtol=1e-14, strict=True)


@pytest.mark.parametrize("value", [np.float32(0.1), np.complex64(0.1 - 0.3j)])
def test_a_long_sum_does_not_drift(device, value):
    """With one running total for each lane, this mean is off by 4e-5."""
    x = device.put(np.full((32000, 256), value))
    np.testing.assert_allclose(device.get(pt.reduce(x, "a b -> b", "mean")), value, rtol=1e-5)


@pytest.mark.parametrize("dtype, wide", [("f4", "f8"), ("f4", ">f8"), ("c8", "c16"), ("f4", "c16")])
def test_a_sum_is_as_precise_as_its_result(device, dtype, wide):
    x = device.put(np.array([[1e8, 1]], dtype))
    assert device.get(pt.reduce(x, "a b -> a", "sum", dtype=wide)).tolist() == [100_000_001]


def test_values_from_other_libraries_bug_reports():
    assert pt.pad([0, 1, 2], (7, 1), "wrap").tolist() == [2, 0, 1, 2, 0, 1, 2, 0, 1, 2, 0]
    assert pt.take([10, 20, 30], [-1, -3]).tolist() == [30, 10]


@pytest.mark.huge
def test_a_join_past_32_bits():
    joined = pt.concatenate([np.broadcast_to(np.int8(0), 2**31), np.int8([7])])
    assert joined[-1] == 7 and not joined[:-1].any()


def test_the_default_route(monkeypatch):
    monkeypatch.delenv("PERMUTILE_ALWAYS_COMPILE")
    x = np.array([[b"ab", b"c", b"def"], [b"g", b"", b"hi"]])
    np.testing.assert_array_equal(pt.stack([x.T, x.T[::-1]], 1), np.stack([x.T, x.T[::-1]], 1))
    np.testing.assert_array_equal(pt.pad(x, 1, constant_values=b"z"), np.pad(x, 1, constant_values=b"z"))
    np.testing.assert_array_equal(pt.take(x, [2, 0], 1), x[:, [2, 0]])
    assert pt.reduce(np.ones((2, 0)), "a b -> a", reduction="prod").tolist() == [1, 1]
    np.testing.assert_array_equal(pt.reduce(x, "a b -> b a", "rearrange"), x.T)
    assert pt.reduce(np.eye(3), "a b -> () a", np.ptp).tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda x: pt.concatenate([]), pt.ArgumentError, "at least one"),
        (lambda x: pt.concatenate([x, x.T]), pt.ArgumentError, "array 1 has"),
        (lambda x: pt.stack([x], 3), np.exceptions.AxisError, "out of bounds"),
        (lambda x: pt.stack([x], out=x), pt.ArgumentError, "out has shape"),
        (lambda x: pt.stack(iter([x])), pt.UnsupportedError, "sequence"),
        (lambda x: pt.pad(x, -1), pt.ArgumentError, "negative"),
        (lambda x: pt.pad(x, 1.0), pt.UnsupportedError, "integral"),
        (lambda x: pt.pad(x, {0.5: 1}), pt.ArgumentError, "axis is an integer"),
        (lambda x: pt.pad(x, 2**62), pt.ArgumentError, "too large"),
        (lambda x: pt.pad(x, 1, "mean"), pt.ArgumentError, "modes are"),
        (lambda x: pt.pad(x[:0], 1, "edge"), pt.ArgumentError, "empty axis"),
        (lambda x: pt.roll(x, (1, 2, 3), (0, 1)), pt.ArgumentError, "differ in length"),
        (lambda x: pt.take(x, [0.5]), pt.UnsupportedError, "integers"),
        (lambda x: pt.repeat(x, "a b -> a b c"), einops.EinopsError, "Specify sizes"),
        (lambda x: pt.rearrange(x, "a -> a"), einops.EinopsError, "Wrong shape"),
        (lambda x: pt.reduce(x, "a b -> a", "median"), pt.ArgumentError, "unknown reduction"),
        (lambda x: pt.reduce(x[:0], "a b -> b", "max"), pt.ArgumentError, "empty axis"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call(np.zeros((2, 3)))
