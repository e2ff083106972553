"""Every operation of the language, compiled and interpreted, against NumPy."""

import math

import ml_dtypes
import numpy as np
import pytest
from kernel_runs import assert_gives, assert_tile_gives, both_ways

import permutile as pt
from permutile import language as tl
from support.memory import assert_same_bits, random_bits

RNG = np.random.default_rng(3)
A = RNG.standard_normal((3, 5, 4)).astype(np.float32)
B = RNG.uniform(0.5, 3, (5, 1)).astype(np.float32)
N = RNG.integers(-100, 100, (3, 5, 4)).astype(np.int16)
M = np.array([0, 1, -7, 3], np.int16)
Z = (A + 1j * A[::-1]).astype(np.complex64)

# Each is run with `xp` as tl and as NumPy.
EXACT = {
    "float arithmetic": (
        lambda xp, a, b: xp.stack([a + b, a - b, a * b, a / b, a // b, a % b, -a, +a]),
        A,
        B,
    ),
    "reflected": (lambda xp, a: xp.stack([1 + a, 2 - a, 3 * a, np.float32(4) / a, 5 // a, 6 % a]), A),
    "integer arithmetic": (
        lambda xp, n, m: xp.stack([n + m, n - m, n * m * 999, *divmod(n, m), abs(n)]),
        N,
        M,
    ),
    "bits": (lambda xp, n, m: xp.stack([n & m, n | m, n ^ m, ~n, n << m, n >> m, 1 << m + 0 * n]), N, M),
    "comparisons": (lambda xp, n, m: xp.stack([n < m, n <= m, n == m, n != m, n > 3, n >= 0.5]), N, M),
    "logic": (lambda xp, n: xp.stack([(n > 0) & (n < 9), (n > 0) + (n > 9), ~(n > 0), (n > 0) * True]), N),
    "rounding": (lambda xp, a: xp.stack([xp.floor(a * 3), xp.ceil(a * 3), xp.round(a * 3), xp.abs(a)]), A),
    "choice": (lambda xp, a, b: xp.stack([xp.where(a > 0, a, b), xp.minimum(a, b), xp.maximum(a, 0)]), A, B),
    "clip": (lambda xp, n: xp.stack([xp.clip(n, -5, 9), xp.clip(n, None, 0), xp.clip(n, -5, None)]), N),
    "exact powers": (lambda xp, b: xp.stack([b**2, b**0.5, b**-1, b**1, b**0, xp.sqrt(b)]), B),
    "integer powers": (lambda xp, n: xp.stack([n**3, 2 ** (n & 7)]), N),
    "complex parts": (lambda xp, z: xp.stack([xp.real(z), xp.imag(xp.conj(z)), xp.real(z + 1j)]), Z),
    "isnan": (lambda xp, a: xp.isnan(xp.sqrt(a)), A),
    "indexing": (lambda xp, a: a[::-1, None, 1:4, -1] + a[0, ..., 2][::2], A),
    "one lane": (lambda xp, a: a[2, 4, 3], A),
    "unpacking": (lambda xp, a: sum(part * k for k, part in enumerate(a)), A),
    "reshape": (lambda xp, a: a.T.reshape(-1, 6) + a.reshape((10, 6)), A),
    "concatenate": (lambda xp, a, n: xp.concatenate([a, n[:, :2], a[:, ::-2]], axis=-2), A, N),
    "stack": (lambda xp, a, n: xp.stack([a, n], axis=2), A, N),
    "view": (lambda xp, a: a.view("uint32") >> 23, A),
    "narrower view": (lambda xp, a: a.view("uint8"), A),
    "wider view": (lambda xp, n: n.view("int64"), N),
    "complex128 view": (lambda xp, z: z.view("uint32"), Z.astype(np.complex128)),
    "integer sums": (lambda xp, n: xp.sum(n, axis=(0, 2)) + xp.sum(n > 0) + xp.prod(n, axis=0)[:, 0], N),
    "extremes": (lambda xp, a: xp.max(a, axis=1, keepdims=True) - xp.min(a, axis=-1)[..., None], A),
    "bool extremes": (lambda xp, n: xp.max(n > 60, axis=2) ^ xp.min(n > -60, axis=2), N),
    "first extremes": (lambda xp, n: xp.argmax(n // 50, axis=1) * 10 + xp.argmin(n // 50, axis=1), N),
    "first NaN": (lambda xp, a: xp.argmax(xp.sqrt(a + 1), axis=2) * 99 + xp.argmin(xp.sqrt(a + 1)), A),
    "reduction of one lane": (lambda xp, b: xp.sum(b, axis=1) + xp.argmax(b, keepdims=True), B),
    "byte-swapped": (lambda xp, a, n: a * 2 + n, A.astype(">f4"), N.astype(">i2")),
    "any true byte": (lambda xp, t: t.astype("float32"), np.array([0, 1, 255], np.uint8).view(bool)),
    "mixed signs": (
        lambda xp, u, i: xp.stack([u < i, u == i, i <= u, u != i, u > -1, i < 2**63, u >= 2**64]),
        np.array([0, 2**63, 2**64 - 1, 2**53 + 1], np.uint64),
        np.array([-1, -(2**63), -1, 2**53], np.int64),
    ),
}

CLOSE = {
    "exponentials": (lambda xp, b: xp.stack([xp.exp(b), xp.log(b), xp.tanh(b), b**1.5, 2**b]), B),
    "angles": (lambda xp, n: xp.sin(n) + xp.cos(n), N),
    "float sums": (lambda xp, a: xp.sum(a, axis=0) + xp.prod(a, axis=(0, 1), keepdims=True), A),
    "complex": (lambda xp, z: z * z / (z + 3) + xp.abs(z) + xp.sum(z, axis=0), Z),
}


@pytest.mark.parametrize("name", [*EXACT, *CLOSE])
def test_operation_equals_numpy(device, name):
    expression, *arrays = (EXACT | CLOSE)[name]
    with np.errstate(all="ignore"):
        expected = expression(np, *arrays)
    assert_tile_gives(expected, device, lambda *x: expression(tl, *x), *arrays, rtol=1e-5 * (name in CLOSE))


def test_functions_that_numpy_lacks(device):
    expected = np.stack([1 / np.sqrt(B), np.vectorize(math.erf)(B).astype(np.float32)])
    assert_tile_gives(expected, device, lambda b: tl.stack([tl.rsqrt(b), tl.erf(b)]), B, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_only_fma_rounds_once(device, dtype):
    epsilon = np.finfo(dtype).eps * dtype(4)
    x = np.array([1 + epsilon], dtype)
    expected = np.array([[-epsilon * epsilon], [0]], dtype)
    assert_tile_gives(expected, device, lambda x: tl.stack([tl.fma(x, 2 - x, -1), x * (2 - x) - 1]), x)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_floats_accumulate_in_float32(device, dtype):
    assert_tile_gives(np.array(4096, dtype), device, tl.sum, np.ones(4096, dtype))


def test_construction(device):
    def build():
        ramp = tl.iota((2, 3, 4), -2).permute(2, 0, 1)
        return ramp + tl.full((2, 1), 2.9, "int8").broadcast_to((4, 2, 3)) + tl.zeros(3, "uint8")

    assert_tile_gives(np.broadcast_to(np.arange(3) + 2, (4, 2, 3)), device, build)


def test_origin_block_index_and_grid_over_ragged_tiles(device):
    def number(dst):
        rows, columns = (tl.iota(dst.tile_shape, axis) + dst.origin[axis] for axis in range(2))
        dst.store(rows * dst.shape[1] + columns + 1000 * tl.block_index()[1] + 10000 * tl.grid()[0])

    expected = np.arange(70).reshape(7, 10) + 1000 * (np.arange(10) // 4) + 30000
    assert_gives(expected, device, number, (3, 4))


def test_partition_of_a_permuted_input_pads(device):
    def corner(dst, x, pad):
        tiles = x.permute((2, 0, 1)).partition((3, 2, 3), pad=pad)
        dst.store(tiles.load([count - 1 for count in tiles.counts]))

    expected = np.pad(A.transpose(2, 0, 1), [(0, 2), (0, 1), (0, 1)], constant_values=-2)[3:, 2:, 3:]
    assert_gives(expected, device, corner, (3, 2, 3), A, -2.0)


def test_load_like_broadcasts(device):
    def add(dst, a, b, m):
        dst.store(dst.load() + a.load_like(dst) * b.load_like(dst) + m.load_like(dst))

    assert_gives(1 + A * B + M, device, add, (2, 2, 3), A, B, M)


def test_gather_with_and_without_pad(device):
    def pick(dst, x, rows):
        lanes, wanted = tl.iota((6,), 0), rows.partition((4,)).load((0,))[:, None]
        dst.store(x.permute(1, 0).gather((lanes - 1, wanted), pad=9) + x.gather((4, lanes % 4)))

    padded = np.pad(A[0], [(7, 0), (1, 1)], constant_values=9)
    assert_gives(padded[M + 7] + A[0][4, np.arange(6) % 4], device, pick, (4, 6), A[0], M)


def test_python_numbers_adapt_and_numpy_scalars_do_not(device):
    def scale(dst, x, weak, strong):
        tile = x.load_like(dst)
        assert (tile * weak / x.shape[0] * tl.rsqrt(x.shape[1]) + tl.block_index()[0]).dtype == np.float32
        assert (tile * strong).dtype == np.float64
        dst.store(tile * weak + tile * strong)

    assert_gives(A * 0.1 + A * np.float64(0.1), device, scale, A.shape, A, 0.1, np.float64(0.1))


def test_a_narrow_tile_compares_and_clips_exactly_with_a_wide_argument(device):
    def bound(dst, x, limit):
        tile = x.load_like(dst)
        dst.store(tl.where(tile < limit, tl.clip(tile, -limit, limit), 7))

    x = np.arange(0, 250, 10, dtype=np.uint8)
    assert_gives(x, device, bound, (16,), x, 256 + 20)


@pytest.mark.parametrize("dtype", ["S3", "U2", "datetime64[s]", [("a", "u1"), ("b", "<f4")], ">f8"])
def test_any_dtype_is_moved_selected_and_padded_with_zero_bytes(device, dtype):
    def mirror(dst, x):
        tile = x.partition((8,)).load((0,))
        dst.store(tl.where(tl.iota((8,), 0) == 7, tile[1], tile[::-1]))

    x = random_bits((6,), np.dtype(dtype), 1)
    raw = np.concatenate([x.view(f"V{x.itemsize}"), np.zeros(2, f"V{x.itemsize}")])
    expected = raw[[7, 6, 5, 4, 3, 2, 1, 1]].view(x.dtype)
    for result in both_ways(device, mirror, np.zeros(8, x.dtype), (8,), x):
        assert_same_bits(result, expected)


def test_constants_keep_their_bits(device):
    values = np.array([0x7F800001, 0x80000000], np.uint32).view(np.float32)

    def fill(dst):
        dst.store(tl.stack([tl.full((), values[0], dst.dtype), -0.0]))

    for result in both_ways(device, fill, np.ones(2, np.float32), (2,)):
        assert_same_bits(result, values)


def test_several_outputs_defaults_and_starred_arguments(device):
    @pt.kernel
    def totals(total, row_sums, first, *others, weight=2):
        tile = weight * first.load_like(total) + sum(other.load_like(total) for other in others)
        total.store(tile)
        row_sums.store(tl.sum(tile, axis=1))

    x = N[0].astype(np.int64)
    total, row_sums = device.put(np.zeros_like(x)), device.put(np.zeros(5, np.int64))
    totals(pt.partition(total, (2, 4)), pt.partition(row_sums, (2,)), *[device.put(x) for _ in range(3)])
    np.testing.assert_array_equal(device.get(total), 4 * x)
    np.testing.assert_array_equal(device.get(row_sums), 4 * x.sum(axis=1))


def test_rank_zero_and_rank_64(device):
    def double(dst, x):
        dst.store(2 * x.load_like(dst))

    assert_gives(np.float32(3), device, double, (), np.array(1.5, np.float32))
    shape = (2,) + (1,) * 62 + (3,)
    assert_gives(2 * np.arange(6).reshape(shape), device, double, shape, np.arange(6).reshape(shape))


def test_print_gives_one_line_per_block_in_order(device, capsys):
    def report(dst, x):
        tl.print("block", tl.block_index(), x.load_like(dst), 2.5)

    both_ways(device, report, np.zeros(3), (2,), np.array([1, 2, 3], np.uint8))
    assert capsys.readouterr().out == "block 0 [1 2] 2.5\nblock 1 [3 0] 2.5\n" * 2
