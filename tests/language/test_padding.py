"""Lanes past an edge never change a reduction, unless their load named a pad."""

import contextlib
import math

import numpy as np
import pytest
from kernel_runs import assert_gives

import permutile as pt
from permutile import language as tl

X = np.array([-3.0, -2.0, -5.0, -1.5, -4.0])
ROWS = -np.random.default_rng(0).integers(1, 9, (5, 11)).astype("f8")


def tile_of(x, shape=(8,), **pad):
    return x.partition(shape, **pad).load((0,) * x.ndim)


def assert_refused(device, fn, *arguments, error=pt.ArgumentError):
    for engine in contextlib.nullcontext(), pt.interpret():
        out = device.put(np.zeros(()))
        with pytest.raises(error, match=r"past the edge of x on axis .*pad=(.|\n)*test_padding\.py"), engine:
            pt.kernel(fn)(pt.partition(out, ()), *map(device.put, arguments))
            device.get(out)
        assert error is not pt.ArgumentError or device.get(out) == 0


def ir_of(fn, *arguments):
    return pt.kernel(fn).compile(pt.partition(np.zeros(()), ()), *arguments).ir


# Each takes a module, tl or NumPy, and a tile or the array itself.
OF_A_VECTOR = {
    "max": lambda m, x: m.max(x),
    "min": lambda m, x: m.min(-x),
    "prod": lambda m, x: m.prod(x),
    "argmax": lambda m, x: m.argmax(x),
    "argmin": lambda m, x: m.argmin(m.abs(x)),
    "exp": lambda m, x: m.sum(m.exp(x)),
    "centred": lambda m, x: m.sum((x - m.sum(x) / 5) ** 2),
    "shifted": lambda m, x: m.sum(x + 1),
    "entropy": lambda m, x: m.sum(x * m.log(-x)),
    "reciprocal": lambda m, x: m.sum(1 / x),
    "count": lambda m, x: m.sum(x >= -2),
    "all": lambda m, x: m.min(x < 0),
    "integers": lambda m, x: m.max(x.astype("int8")),
    "half": lambda m, x: m.max(x.astype("float16")),
    "bits": lambda m, x: m.min(x.view("uint64") >> 52),
    "reversed": lambda m, x: m.max(x[::-1]),
    "stepped": lambda m, x: m.prod(x[1::2]),
    "outer": lambda m, x: m.sum(m.exp(x[:, None] - x[None, :])),
    "joined": lambda m, x: m.max(m.concatenate([x, 2 * x])),
    "stacked": lambda m, x: m.prod(m.stack([x, x + 1], axis=1)),
    "chosen": lambda m, x: m.sum(m.where(x > -2.5, 1, 10)),
    "clipped": lambda m, x: m.sum(m.maximum(x, 1)),
    "capped": lambda m, x: m.max(m.maximum(x, -2)),
    "infinite": lambda m, x: m.sum(x * math.inf),
}
OF_A_MATRIX = {
    "all": lambda m, x: m.max(x),
    "nested": lambda m, x: m.min(-m.max(x, axis=1)),
    "sums": lambda m, x: m.max(m.sum(x, axis=0)),
    "transposed": lambda m, x: m.sum(m.prod(x.T, axis=0)),
    "flat": lambda m, x: m.sum(m.exp(x.reshape(-1))),
    "centred": lambda m, x: m.sum(m.exp(x - m.max(x, axis=1, keepdims=True))),
    "both": lambda m, x: m.sum(x - m.max(x, axis=0) - m.min(x, axis=1)[:, None]),
    "product": lambda m, x: m.max(-m.sum(x[:, None, :] * x[None, :, :], axis=2)),
    "channels": lambda m, x: m.max(x[:, 0] + x[:, 1]),
}


@pytest.mark.parametrize("name", OF_A_VECTOR)
def test_a_ragged_vector_reduces_as_in_numpy(device, name):
    fn = OF_A_VECTOR[name]
    assert_gives(fn(np, X), device, lambda dst, x: dst.store(fn(tl, tile_of(x))), (), X, rtol=1e-14)


@pytest.mark.parametrize("name", OF_A_MATRIX)
def test_a_ragged_matrix_reduces_as_in_numpy(device, name):
    fn = OF_A_MATRIX[name]
    assert_gives(
        fn(np, ROWS), device, lambda dst, x: dst.store(fn(tl, tile_of(x, (8, 12)))), (), ROWS, rtol=1e-14
    )


@pytest.mark.parametrize("shape", [(3, 4), (4, 3), (2, 2, 3)])
def test_padding_is_followed_through_a_reshape(device, shape):
    def fn(dst, x):
        dst.store(tl.sum(tl.max(tile_of(x, (2, 6)).reshape(shape), axis=-1)))

    padded = np.pad(ROWS[:2, :4], [(0, 0), (0, 2)], constant_values=-np.inf).reshape(shape).max(axis=-1)
    assert_gives(padded[padded > -np.inf].sum(), device, fn, (), ROWS[:2, :4])


def test_a_softmax_needs_no_pad(device):
    def softmax(dst, x):
        rows = x.load_like(dst)
        e = tl.exp(rows - tl.max(rows, axis=1, keepdims=True))
        dst.store(e / tl.sum(e, axis=1, keepdims=True))

    e = np.exp(ROWS)
    assert_gives(e / e.sum(axis=1, keepdims=True), device, softmax, (2, 16), ROWS, rtol=1e-14)


def test_an_outputs_own_padding_is_left_out(device):
    assert_gives(np.ones(3), device, lambda dst: dst.store(tl.min(dst.load())), (4,))


def test_a_named_pad_is_taken_at_its_word(device):
    assert_gives(0.0, device, lambda dst, x: dst.store(tl.max(tile_of(x, pad=0))), (), X)
    assert_gives(X.sum() + 21, device, lambda dst, x: dst.store(tl.sum(tile_of(x, pad=7))), (), X)


def test_outside_reductions_the_padding_is_zero(device):
    assert_gives([*X + 1, 1, 1, 1], device, lambda dst, x: dst.store(tile_of(x) + 1), (8,), X)


def test_rows_gathered_by_padding_are_left_out(device):
    def bag(dst, table, tokens):
        dst.store(tl.sum(table.gather((tile_of(tokens)[:, None], tl.iota(11, 0))), axis=0))

    tokens = np.array([4, 1, 1])
    assert_gives(ROWS[tokens].sum(axis=0), device, bag, (11,), ROWS, tokens)


def test_arrays_of_different_lengths(device):
    y = np.array([1, 2, 3, 4, 5, np.nan, np.inf])
    for fn, expected in (tl.sum, X @ y[:5]), (tl.max, -3.0):
        assert_gives(
            expected, device, lambda dst, x, y, *, f: dst.store(f(tile_of(x) * tile_of(y))), (), X, y, f=fn
        )
    add = lambda dst, x, y: dst.store(tl.sum(tile_of(x) + tile_of(y)))  # noqa: E731
    assert_gives(X.sum() + 7, device, add, (), X, np.ones(7))
    stack = lambda dst, x, y: dst.store(tl.max(tl.stack([tile_of(x), tile_of(y)]), axis=0))  # noqa: E731
    assert_gives([*X, -9, -9], device, stack, (8,), X, np.full(7, -9.0))


def accumulate(dst, x, *, start, step, finish):
    tiles, total = x.partition((4,)), tl.full((4,), start, "float64")
    for k in range(tiles.counts[0]):
        total = step(total, tiles.load((k,)), 4 * k + tl.iota(4, 0) < x.shape[0])
    dst.store(finish(total))


def every_other(total, tile, _):
    if tl.sum(tile) < 0:
        total = total + tl.exp(tile) + tl.zeros(4)
    return total


THROUGH_A_LOOP = {
    "sum": (0, lambda total, x, _: total + x, tl.sum, np.sum),
    "mean": (0, lambda total, x, _: total - x, lambda total: tl.sum(total / 2), lambda x: -x.sum() / 2),
    "exp": (0, lambda total, x, _: total + tl.exp(x), tl.sum, lambda x: np.exp(x).sum()),
    "fma": (0, lambda total, x, _: tl.fma(x + 1, x - 1, total), tl.sum, lambda x: (x * x - 1).sum()),
    "ones": (1, lambda total, x, _: total + x, tl.sum, lambda x: x.sum() + min(len(x), 4)),
    "max": (-math.inf, lambda best, x, _: tl.maximum(best, x), tl.max, np.max),
    "prod": (1, lambda total, x, _: total * x, tl.prod, np.prod),
    "last": (0, lambda _, x, __: x, lambda x: tl.max(2 * x), lambda x: 2 * x[(len(x) - 1) // 4 * 4 :].max()),
    "some": (
        0,
        lambda total, x, _: tl.where(x > -5, total + (x + 9), total),
        tl.sum,
        lambda x: (x + 9)[x > -5].sum(),
    ),
    "branch": (0, every_other, tl.sum, lambda x: np.exp(x).sum()),
    "where": (
        0,
        lambda total, x, inside: total + tl.where(inside, x + 1, 0),
        tl.sum,
        lambda x: (x + 1).sum(),
    ),
    "masked": (
        -99,
        lambda best, x, inside: tl.maximum(best, tl.where(inside, x, -99)),
        lambda x: tl.max(2 * x) / 2,
        np.max,
    ),
    "and": (-99, lambda best, x, inside: tl.where(inside & (x < 0), -1.0, best), tl.max, lambda _: -1.0),
    "times": (
        0,
        lambda total, x, inside: total + tl.exp(x) * inside,
        lambda x: tl.sum(abs(x)),
        lambda x: np.exp(x).sum(),
    ),
}


@pytest.mark.parametrize("name", THROUGH_A_LOOP)
def test_padding_is_left_out_of_a_loops_total(device, name):
    start, step, finish, expected = THROUGH_A_LOOP[name]
    for length in 3, 8, 11:
        x = ROWS[0, :length]
        assert_gives(
            expected(x), device, accumulate, (), x, rtol=1e-14, start=start, step=step, finish=finish
        )


def test_an_argmax_that_is_masked_by_hand_keeps_working(device):
    def fn(dst, x):
        tiles, best, place = x.partition((4,)), tl.full(4, -math.inf), tl.zeros(4, "int64")
        for k in range(tiles.counts[0]):
            tile, lanes = tiles.load((k,)), 4 * k + tl.iota(4, 0)
            tile = tl.where(lanes < x.shape[0], tile, -math.inf)
            best, place = tl.maximum(best, tile), tl.where(tile > best, lanes, place)
        dst.store(tl.min(tl.where(best == tl.max(best), place, x.shape[0])))

    assert_gives(X.argmax(), device, fn, (), X)


@pytest.mark.parametrize("in_a_branch", [False, True])
@pytest.mark.parametrize("other, expected", [(1, 2 * X[4]), (0, X[3])])
def test_a_tile_that_is_masked_by_hand_may_meet_itself_under_another_index(
    device, other, expected, in_a_branch
):
    """Beside itself its padding is left out. Beside another tile, the zeros that the mask gives it count."""

    def fn(dst, x, last, other):
        masked = x.partition((4,)).load((last,)) * (4 * last + tl.iota(4, 0) < x.shape[0])
        if in_a_branch and last > 0:
            for _ in range(4):  # A short branch would become a `where`.
                masked = -masked
        dst.store(tl.max(masked + x.partition((4,), pad=0).load((other,))))

    assert_gives(expected, device, fn, (), X, 1, other)


def masked_tile(x, index):
    return x.partition((4,)).load((index,)) * (4 * index + tl.iota(4, 0) < x.shape[0])


def padded_tile(x, index):
    return x.partition((4,), pad=0).load((index,))


def in_a_loops_total(x, y, first, last):
    total = tl.zeros(4, "float64")
    for k in range(first, last + 1):
        total += masked_tile(x, k)
    return total


def with_a_third_load(x, y, first, last):
    return masked_tile(x, last) + padded_tile(x, 2 * last - 1) + padded_tile(x, first)


def flipped_in_a_branch(x, y, first, last):
    tile = masked_tile(x, last)
    if first < last:
        tile = tile[::-1]
    return tile + padded_tile(x, last)


def flipped_in_a_loop(x, y, first, last):
    tile = masked_tile(x, last)
    for _ in range(first + last):
        tile = tile[::-1]
    return tile + padded_tile(x, last)


def beside_another_arrays_padding(x, y, first, last):
    return (masked_tile(x, last) + padded_tile(x, first)) + masked_tile(y, last)


def among_whole_tiles_of_another_array(x, y, first, last):
    return masked_tile(x, last) + padded_tile(y, last) + masked_tile(y, first)


def taken_by_another_tile(x, y, first, last):
    lanes = (0 * masked_tile(x, last)).astype("int64") + tl.iota(4, 0)
    return tl.take_along_axis(padded_tile(x, 0), lanes) + masked_tile(x, first)


def joined_in_a_loop(x, y, first, last):
    one = other = tl.zeros(4, "float64")
    for _ in range(first, last + 1):
        one, other = tl.concatenate([masked_tile(x, 0)[:2], masked_tile(x, last)[:2]]), one
    return one + (one if first == last else other)


# Each has the maximum where the last tile meets only itself, and where it meets another part of its array.
MASKED_BY_HAND = {
    in_a_loops_total: (-4, -1.5),
    with_a_third_load: (-12, -1.5),
    flipped_in_a_branch: (-8, 0),
    flipped_in_a_loop: (-8, 0),
    beside_another_arrays_padding: (-12, -11),
    among_whole_tiles_of_another_array: (-12, -11),
    taken_by_another_tile: (-7, -3),
    joined_in_a_loop: (-4, 0),
}


@pytest.mark.parametrize("form", MASKED_BY_HAND, ids=lambda form: form.__name__)
def test_lanes_that_are_masked_by_hand_count_only_once_they_meet_other_data(device, form):
    def fn(dst, x, y, first, last):
        dst.store(tl.max(form(x, y, first, last)))

    for first, expected in zip((1, 0), MASKED_BY_HAND[form], strict=True):
        assert_gives(float(expected), device, fn, (), X, X.copy(), first, 1)


def test_a_choice_by_its_own_tile_under_another_index_loses_only_the_terms_past_the_edge(device):
    def fn(dst, x, y, last, other):
        dst.store(tl.sum(tl.where(padded_tile(x, other) < 1, masked_tile(x, last) + padded_tile(y, 0), 0.0)))

    assert_gives(X.sum(), device, fn, (), X, X.copy(), 1, 1)


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_branch_takes_a_lane_past_the_edge_for_a_zero(device, shape):
    def fn(dst, x):
        value = tl.full(shape, 2.0)
        if tile_of(x)[6] == 0:
            value = value * 5
        dst.store(tl.sum(tl.stack([value, value])))

    assert_gives(20.0 * math.prod(shape), device, fn, (), X)


@pytest.mark.parametrize("lanes", [1, 4])
def test_padding_is_followed_through_a_branch(device, lanes):
    def fn(dst, x, flag):
        tile = tile_of(x)
        if flag:
            for _ in range(lanes):  # a short branch becomes a `where`, and a long one stays
                tile = 2 * tile - tile
        else:
            tile = tl.full(8, -1.0)
        dst.store(tl.sum(tl.exp(tile)) + tl.sum(tile + tile_of(x)))

    assert_gives(np.exp(X).sum() + 2 * X.sum(), device, fn, (), X, True, rtol=1e-14)
    assert_gives(8 / math.e + (X - 1).sum(), device, fn, (), X, False, rtol=1e-14)


def test_a_product_of_ragged_matrices_through_a_loop(device):
    def fn(dst, a, b):
        rows, columns, total = a.partition((8, 4)), b.partition((4, 8)), tl.zeros((8, 8))
        for k in range(rows.counts[1]):
            total += tl.sum(rows.load((0, k))[:, :, None] * columns.load((k, 0))[None], axis=1)
        dst.store(tl.min(total, axis=1))

    assert_gives((ROWS @ ROWS.T).min(axis=1), device, fn, (8,), ROWS, ROWS.T)


def largest_total(dst, x):
    accumulate(dst, x, start=0, step=lambda total, tile, _: total + tl.exp(tile), finish=tl.max)


def largest_step(dst, x):
    tile = tile_of(x)
    dst.store(tl.max(tile[1:] - tile[:-1]))


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (largest_total, lambda x: np.exp(x).reshape(2, 4).sum(axis=0).max()),
        (largest_step, lambda x: np.diff(x).max()),
    ],
)
def test_only_a_launch_that_mixes_padding_with_data_is_refused(device, fn, expected):
    assert_gives(expected(ROWS[0, :8]), device, fn, (), ROWS[0, :8], rtol=1e-14)
    assert_refused(device, fn, ROWS[0, :7])
    assert "check" not in ir_of(fn, X)


def test_a_mask_that_misses_the_padding_is_noticed(device):
    def fn(dst, x):
        step = lambda total, tile, _: total + tl.where(tl.iota(4, 0) > 0, tl.exp(tile), 0)  # noqa: E731
        accumulate(dst, x, start=0, step=step, finish=tl.max)

    assert_refused(device, fn, X, error=pt.BoundsError)


def test_whole_tiles_of_a_ragged_array_are_not_refused(device):
    def fn(dst, x):
        tiles = x.partition((2,))
        dst.store(tl.max(tiles.load((0,)) + tiles.load((1,))))

    assert_gives(-3.5, device, fn, (), X)


def test_an_index_from_a_ragged_reduction_is_still_proved(device):
    @pt.kernel(checks="static")
    def fn(dst, table, ids):
        tl.require(table.shape[0] >= 8)
        rows = tile_of(ids) % table.shape[0]
        total = (
            table.gather((tl.max(rows),)) + table.gather((tl.min(rows),)) + table.gather((tl.argmin(rows),))
        )
        for row in range(tl.max(tl.minimum(tile_of(ids), table.shape[0]))):
            total += table.gather((row,))
        dst.store(total)

    out = device.put(np.zeros(()))
    fn(pt.partition(out, ()), device.put(ROWS[0]), device.put(np.array([5, 3, 2])))
    assert device.get(out) == ROWS[0, 5] + 2 * ROWS[0, 2] + ROWS[0, :5].sum()


def dot(dst, x, y):
    tl.require(x.shape == y.shape)
    dst.store(tl.sum(tile_of(x) * tile_of(y)))


def whole_tiles(dst, x, _):
    tl.require(x.shape[0] % 8 == 0)
    dst.store(tl.max(x.partition((8,)).load((x.shape[0] // 8 - 1,))))


@pytest.mark.parametrize(
    "fn",
    [
        lambda dst, x, _: dst.store(tl.sum(tile_of(x))),
        lambda dst, x, _: dst.store(tl.sum(tile_of(x).astype("float32") ** 2 / 3)),
        lambda dst, x, y: dst.store(tl.sum(tile_of(x) - tile_of(y))),
        lambda dst, x, _: dst.store(tl.max(tl.abs(tile_of(x)))),
        lambda dst, x, _: dst.store(tl.max(tile_of(x).astype("uint8"))),
        lambda dst, x, _: dst.store(tl.max(tile_of(x, pad=-math.inf))),
        lambda dst, x, _: accumulate(
            dst, x, start=0, step=lambda total, tile, _: total + tile, finish=tl.sum
        ),
        dot,
        whole_tiles,
    ],
)
def test_harmless_padding_costs_nothing(fn):
    text = ir_of(fn, X, X)
    assert "where" not in text and "iota" not in text and text.count("float64[4] = %") <= 1
    assert "where" in ir_of(lambda dst, x: dst.store(tl.max(tile_of(x))), X)


def test_a_long_chain_of_operations_needs_no_deep_recursion(device):
    def fn(dst, x):
        tile = tile_of(x)
        for _ in range(600):
            tile = -tile
        dst.store(tl.max(tile))

    assert_gives(X.max(), device, fn, (), X)
