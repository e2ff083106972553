"""`einsum` means what NumPy's does."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from contraction_cases import random_call, scrambled, shaped, small_integers

import permutile as pt

DTYPES = ["float32", "float64", "int8", "uint8", "int16", "int64", "bool", "complex64"]


def same(result, expected):
    np.testing.assert_array_equal(result, np.asarray(expected), strict=True)


def on(device, subscripts, *operands, **options):
    return device.get(pt.einsum(subscripts, *map(device.put, operands), **options))


@pytest.mark.parametrize("seed", range(16))
def test_random_calls(device, seed):
    random = np.random.default_rng([seed, device.simulated])
    subscripts, operands = random_call(random, [DTYPES[seed % len(DTYPES)]], most_work=20_000)
    result = on(device, subscripts, *operands)
    same(result, np.einsum(subscripts, *operands))
    assert result.flags.c_contiguous


@pytest.mark.parametrize(
    ("subscripts", "extents"),
    [
        ("hik,hkj->hji", {"h": 2, "i": 70, "j": 37, "k": 45}),
        ("aged,cbg->edcba", {"a": 9, "b": 5, "c": 6, "d": 7, "e": 3, "g": 10}),
        ("dca,cbd->ba", {"a": 12, "b": 10, "c": 50, "d": 70}),  # few outputs, so blocks share each sum
        ("ij,ji->", {"i": 500, "j": 310}),
    ],
)
def test_several_tiles_along_several_axes(device, subscripts, extents):
    operands = shaped(subscripts, **extents)
    same(on(device, subscripts, *operands), np.einsum(subscripts, *operands))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("a", [96, 101])
def test_a_large_contraction_whose_tiles_divide_its_axes_or_not(device, a):
    operands = shaped("dac,bcd", a=a, b=64, c=24 + a, d=48)
    same(on(device, "dac,bcd->ba", *operands), np.einsum("dac,bcd->ba", *operands, optimize=True))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk->ik", [(2, 1), (3, 2)]),
        ("ab,cd->ac", [(2, 3), (4, 5)]),
        ("ab,cd->ac", [(20, 30), (40, 50)]),
        ("ii", [(5, 5)]),
        ("iji->ij", [(5, 6, 5)]),
        ("bA", [(5, 6)]),
        ("...i, i... -> ...", [(6, 1, 5), (5, 7)]),
        ("i...j", [(5, 6, 7)]),
        (",i", [(), (5,)]),
        ("", [()]),
        ("ij,jk", [(2, 0), (0, 3)]),
        ("ij,jk", [(0, 2), (2, 3)]),
        ("ij,j,k->ik", [(2, 0), (1,), (3,)]),
        ("ab,bc,cd,de->ae", [(9, 10), (10, 11), (11, 12), (12, 9)]),
        (",".join("a" * 9), [(5,)] * 9),
    ],
)
def test_the_forms_of_subscripts(subscripts, shapes):
    operands = [small_integers(np.random.default_rng(k), shape, "float64") for k, shape in enumerate(shapes)]
    same(pt.einsum(subscripts, *operands), np.einsum(subscripts, *operands))


def test_lists_of_integers_and_operands_that_are_not_arrays():
    a, b = shaped("ij,jk", "float64", i=5, j=6, k=7)
    same(pt.einsum(a, [30, 1], b, (1, 2)), (a @ b).T)
    same(pt.einsum(a, [..., 100], b, [100, 0], [0, ...]), (a @ b).T)
    same(pt.einsum(b"ij,,j", a.tolist(), 2, [1] * 6), 2 * a.sum(axis=1))
    same(pt.einsum("ij->ji", np.array([["a", "bc"]])), [["a"], ["bc"]])


def test_a_number_goes_to_the_device_of_the_arrays(device):
    same(device.get(pt.einsum(",i", np.float32(2), device.put(np.ones(5, "f4")))), np.full(5, 2, "f4"))


def test_a_result_of_rank_0_serves_as_a_factor():
    x = np.arange(3.0)
    same(pt.einsum("i->i", x, alpha=pt.einsum("i,i", range(3), x), beta=np.array(0)), 5 * x)


def test_dtype_widens_the_operands_or_narrows_the_sum():
    row = np.full((8, 1043), 127, np.int8)
    same(pt.einsum("ik,jk", row, row, dtype="int32"), np.full((8, 8), 16_822_547, np.int32))
    same(pt.einsum("i,i", row[0], row[0]), np.einsum("i,i", row[0], row[0]))
    same(pt.einsum("i->", np.ones(256, bool), dtype="int64"), 256)
    same(pt.einsum("i->", np.full(6, 0.5), dtype="int64"), 3)
    same(pt.einsum("i,i", np.arange(5, dtype=">i2"), np.ones(5, "f4")), np.float32(10))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_width_floats_are_rounded_once(device, dtype):
    a = np.ones((8, 4097), dtype)
    a[:, 0] = 4096  # which no 1 could be added to
    same(on(device, "ik,jk", a, np.ones_like(a)), np.full((8, 8), 8192, dtype))


def test_rounding_stays_within_the_bound_and_ignores_the_number_of_threads():
    a, b = np.random.default_rng(0).standard_normal((2, 9, 40_000), np.float32)
    result, threads = pt.einsum("ik,jk", a, b), pt.get_num_threads()
    exact, bound = a.astype("f8") @ b.T, np.abs(a).astype("f8") @ np.abs(b).T * 200 * np.finfo("f4").eps
    assert (np.abs(result - exact) <= bound).all()
    try:
        pt.set_num_threads(1)
        same(pt.einsum("ik,jk", a, b), result)
    finally:
        pt.set_num_threads(threads)


def test_an_infinity_does_not_meet_the_padding(device):
    a, b = np.full((9, 1), np.inf, "f4"), np.ones((5, 10), "f4")
    same(on(device, "ij,jk", a, b), np.full((9, 10), np.inf, "f4"))


@pytest.mark.parametrize("subscripts", ["ij,jk->ik", "ij,ik->ij", "ij,ji->ij"])
def test_alpha_and_beta(device, subscripts):
    a, b, old = shaped("ii,ii,ii", i=9)
    expected = np.einsum(subscripts, a, b)
    out = device.put(scrambled(np.random.default_rng(1), old))
    assert pt.einsum(subscripts, device.put(a), device.put(b), out=out, alpha=2, beta=-0.5) is out
    same(device.get(out), 2 * expected - old / 2)
    compiled = pt.cache_info().compiled
    pt.einsum(subscripts, device.put(a), device.put(b), out=out, alpha=0, beta=np.float32(2))
    same(device.get(out), 4 * expected - old)
    assert pt.cache_info().compiled == compiled


def test_out_is_not_read_without_beta():
    a, b = shaped("ij,jk", i=9, j=9, k=9)
    same(pt.einsum("ij,jk", a, b, out=np.full((9, 9), np.nan, "f4"), alpha=3), 3 * a @ b)


@pytest.mark.parametrize("beta", [0, 2])
def test_out_may_overlap_an_operand(device, beta):
    a, b = shaped("ij,jk", i=40, j=40, k=40)
    out = device.put(a)
    pt.einsum("ji,jk->ik", out, device.put(b), out=out, beta=beta)
    same(device.get(out), a.T @ b + beta * a)


@pytest.mark.parametrize(
    ("subscripts", "extents"),
    [
        ("dca,cbd->ba", {"a": 12, "b": 10, "c": 150, "d": 130}),
        ("adb,cd->cba", {"a": 60, "b": 70, "c": 4, "d": 80}),
    ],
)
def test_a_pair_needs_no_temporary_of_an_operands_size(subscripts, extents):
    operands = shaped(subscripts, **extents)
    out = pt.einsum(subscripts, *operands, out=np.einsum(subscripts, *operands))
    tracemalloc.start()
    pt.einsum(subscripts, *operands, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < operands[0].nbytes / 6


def test_other_letters_and_nearby_sizes_compile_nothing():
    pt.einsum("ij,jk->ik", *shaped("ij,jk", i=9, j=10, k=11))
    compiled = pt.cache_info().compiled
    for n in range(12, 30):
        a, b = shaped("ij,jk", i=n, j=n + 1, k=41 - n)
        same(pt.einsum("xy,yz", a, b), a @ b)
    assert pt.cache_info().compiled == compiled


@pytest.mark.parametrize(
    ("subscripts", "options", "cause"),
    [
        (
            "ij,ij->ij",
            {},
            "and axis 0 of operand 1 have the same subscript, 'i', but the extents 2 and 3",
        ),
        ("ii,jk->jk", {}, "axis 0 of operand 0 and axis 1 of operand 0"),
        ("ij->i", {}, "for 1 operands, but there are 2"),
        ("i,jk->ik", {}, "operand 0 has 2 axes, but its subscripts name 1"),
        ("ij,jk->iz", {}, "'z'"),
        ("...j,jk->a...", {}, "'a' is in no operand"),
        ("ij,jk->ii", {}, "more than once"),
        ("...j,jk->k", {}, "the output needs one too"),
        ("i..j,jk->ik", {}, "'i..j' is not a run of letters"),
        ("ij,jk->i->k", {}, "is not a run of letters"),
        ("ij,jk->ki", {}, "out has shape (2, 4), but the result has shape (4, 2)"),
        ("ij,jk->ik", {"dtype": "float32"}, "out has dtype int64"),
        ("ij,jk->ik", {"alpha": 0.5}, "alpha is not a value of int64"),
        ("ij,jk->ik", {"beta": 1j}, "beta is not a value of int64"),
        ("ij,jk->ik", {"alpha": 1 << 70}, "alpha is not a value"),
        ("ij,jk->ik", {"alpha": np.ones(2)}, "alpha must be a number"),
        ("ij,jk->ik", {"beta": 1, "out": None}, "needs an out="),
    ],
)
def test_an_error_restates_the_call_and_writes_nothing(subscripts, options, cause):
    out = np.full((2, 4), 7)
    with pytest.raises(pt.ArgumentError) as caught:
        pt.einsum(subscripts, np.ones((2, 3), int), np.ones((3, 4), int), **{"out": out} | options)
    assert str(caught.value).startswith(f"einsum({subscripts!r}) of operands with shapes (2, 3), (3, 4): ")
    assert cause in str(caught.value) and (out == 7).all()


def test_other_refusals():
    x = np.ones((2, 3))
    for arguments in [
        (x,),
        (x, [0, -1]),
        (x, [0, 1], [2]),
        (x, [0, 1], [0, 0]),
        ("i", [[1], [1, 2]]),
    ]:
        with pytest.raises(pt.ArgumentError, match="einsum"):
            pt.einsum(*arguments)
    with pytest.raises(pt.ArgumentError, match="and then the operands"):
        pt.einsum(x, x, "a b, a c -> b c")
    with pytest.raises(pt.ArgumentError, match=r"einsum\('7 7'\)"):
        pt.einsum(x, [7, 7])
    with pytest.raises(pt.UnsupportedError, match="list of integers"):
        pt.einsum(x, "ij", [0])
    with pytest.raises(pt.UnsupportedError, match="not multiplied"):
        pt.einsum("i->", np.array(["a"]))
    with pytest.raises(pt.UnsupportedError, match="imaginary"):
        pt.einsum("ij->i", x * 1j, dtype="float64")
