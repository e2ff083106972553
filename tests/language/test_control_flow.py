"""Run-time control flow gives what Python gives on the same numbers."""

import functools
from collections import namedtuple

import numpy as np
import pytest
from kernel_runs import assert_gives, both_ways

import permutile as pt
from permutile import language as tl

PROGRAMS = []


def program(fn):
    """Registers a function of two integers."""
    PROGRAMS.append(fn)
    return fn


@program
def branches(a, b):
    if a > b:
        result = a - b
    elif a == b or not b:
        result = 100
    else:
        result, _only_here = -a, "text"
    return result


@program
def expressions(a, b):
    chained = 1 if -2 < a <= b < 5 else 0
    return (a and b) + 10 * (a or b) + 100 * chained + 1000 * ((a > 0) + (b > 0)) + min(a, b, 2) * max([a, 3])


@program
def ranges(a, b):
    total, i = 0, -9
    for i in range(a, b):
        for j in range(b, i, -2):
            total += i * j + 1
    for k in reversed(range(a, 7, 3)):
        total = total * 2 + k
    for k in range(a, b, a or 1):
        total += k
    return total * 100 + i


@program
def swapping(a, b):
    previous, current = 0, 1
    for _ in range(a):
        previous, current = current, previous + current + b
    return previous


@program
def while_loops(a, b):
    steps, n = 0, abs(a) + 1
    while n != 1 and steps < 12:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    done = False
    while not done:
        b += 2
        done = b > 3
    while (a := a - 1) > 0:
        steps += a
    else:
        steps += 1
    return steps * 100 + b


@program
def early_returns(a, b):
    if a < 0:
        return -1
    total = a + b
    if b:
        if total > 6:
            return 6
        return total
    return 50


def first_factor(n, limit):
    for k in range(2, limit):
        for multiple in range(0, n + 1, k):
            if multiple == n:
                return k, n // k
    return 0, n


def next_multiple(n):
    while True:
        if n % 4 == 0:
            return n
        n += 1


@program
def returns_from_loops(a, b):
    factor, rest = first_factor(a + 3, b)
    if a > 0:
        if b == 2:
            return next_multiple(a)
        rest += 1
    return 100 * factor + rest


@program
def breaks_and_continues(a, b):
    total = i = 0
    for i in range(a):
        if i == 1:
            continue
        if i > b:
            break
        total += 10
    for weight in (1, 2, 3):
        if total > 20 * weight:
            break
        total += weight
    while True:
        b += 3
        if b > a:
            break
    return total * 1000 + i * 100 + b


@program
def constant_jumps(a, b):
    for k in range(10):
        if k % 2:
            if k == 5:
                break
            continue
        a += k
    else:
        a = 0
    for k in (1, 2):
        for _ in range(b):
            if k == 1:
                continue
            a += 1
        if k == 2:
            return a
    return -1


@program
def nests(a, b):
    Pair = namedtuple("Pair", "low high")
    pair, items, table = Pair(a, b), [1, 2], {"sum": 0, "label": "fixed"}
    for i in range(a):
        pair = Pair(pair.high, pair.low + i)
        items = [item + pair.low for item in items]
        table = {**table, "sum": table["sum"] + items[0]}
    return pair.low + items[1] + table["sum"]


@program
def closures(a, b):
    count = 0

    def bump(amount=1):
        nonlocal count
        if amount > 0:
            count += amount

    for i in range(a):
        bump(b - i)
    return (lambda: count if count > 2 else -count)()


def triangle(n, *, start=0):
    total = start
    for i in range(n):
        total += i
    return total


class Scaled:
    def __init__(self, factor):
        self.__factor = factor

    def positive(self, n):
        return n * self.__factor if n > 0 else 0

    def __call__(self, n):
        return Scaled.positive(self, n) if n < 4 else 1


def halvings(n, depth):
    if depth == 0:
        return 0
    return 1 + halvings(n // 2, depth - 1) if n > 0 else 0


@program
def helpers(a, b):
    return triangle(a) + functools.partial(triangle, start=5)(b) + Scaled(7)(a) + halvings(b, 3)


@program
def numbers_that_widen(a, b):
    mean = 0
    for i in range(a):
        mean = (mean + i * b) / 2
    assert isinstance(8, int), "pytest rewrites this line, which must not hide the source"
    return int(mean * 64)


@pytest.mark.parametrize("fn", PROGRAMS, ids=lambda fn: fn.__name__)
def test_program_equals_python(device, fn):
    def tabulate(dst):
        a, b = tl.block_index()
        dst.store(fn(a - 2, b - 2))

    expected = [[fn(a, b) for b in range(-2, 7)] for a in range(-2, 7)]
    assert_gives(expected, device, tabulate, (1, 1))


@pytest.mark.parametrize("dtype", ["float32", ">i4"])
def test_tiles_are_carried_and_merged(device, dtype):
    def alternate(dst, x):
        tiles = x.partition((2, 3))
        total, largest = tl.zeros((2, 3), x.dtype), 0
        for i in range(tiles.counts[0]):
            tile = tiles.load((i, 0))
            largest = tl.maximum(largest, tl.max(tile))
            if i % 2:
                total = total - tile
            else:
                total += tile
        dst.store(total * largest)

    x = np.arange(18).reshape(6, 3).astype(dtype)
    assert_gives((x[:2] - x[2:4] + x[4:]) * 17, device, alternate, (2, 3), x)


def test_a_python_integer_takes_the_dtype_that_nested_loops_give_it(device):
    def wrapping_total(dst, x):
        total = 0
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                if i != j:
                    total += x.gather((i, j))
        dst.store(total)

    assert_gives([600 % 256], device, wrapping_total, (1,), np.full((3, 3), 100, np.uint8))


def test_a_kernel_may_return_early(device):
    def upper(dst):
        row, column = tl.block_index()
        if row > column:
            return
        dst.store(5)

    assert_gives(np.where(np.tri(3, k=-1), 1, 5), device, upper, (1, 1))


def test_loads_behind_a_condition_happen_only_if_it_holds(device):
    def guarded(dst, x, n):
        (i,) = tl.block_index()
        tiles = x.partition((1,))
        dst.store(tiles.load((i,)) if i < n and tiles.load((i,))[0] > 0 else tl.zeros(1, x.dtype))
        for _ in range(n - 3):
            dst.store(tiles.load((99,)))

    assert_gives([4, 0, 6, 0, 0], device, guarded, (1,), np.array([4, -5, 6]), 3)


def test_a_temporary_may_change_type_in_a_loop(device):
    def reuse(dst, n):
        scratch = tl.zeros((7,), "int8")
        shape = (2,)
        for i in range(n):
            scratch, shape = tl.full((2,), i, "float32"), (2,)
            dst.store(scratch)
        dst.store(dst.load() + tl.full(shape, 1))

    assert_gives([3.0, 3.0], device, reuse, (2,), 3)


def test_a_run_time_step_of_zero_runs_no_turn(device):
    def count(dst, step):
        for _ in range(0, 5, step):
            dst.store(9)

    for result in both_ways(device, count, np.zeros(1), (1,), 0):
        assert result == 0


def test_python_on_constants_is_untouched():
    seen = []

    def pairs():
        for k in range(3):
            if k:
                yield k, k * k

    @pt.kernel
    def observe(dst):
        try:
            for k, square in pairs():
                seen.append(
                    [k and square, seen[9:] or "empty", 1 < k < 3, min(["bb", "c"], key=len), int("7")]
                )
        finally:
            seen.append(sorted({n for n in range(5) if not n % 2}))

    observe.compile(pt.partition(np.zeros(1), (1,)))
    assert seen == [[1, "empty", False, "c", 7], [4, "empty", True, "c", 7], [0, 2, 4]]


def test_all_and_any_take_run_time_scalars(device):
    def flags(dst, x):
        tl.require(all(a == b for a, b in zip(x.shape, dst.shape, strict=True)))
        lanes = x.load_like(dst)
        dst.store(all(lane > 0 for lane in lanes) + 2 * any(lanes) + 4 * any([lanes[0], 1]) + 8 * all([]))

    assert_gives([15, 15, 14, 14, 12, 12], device, flags, (2,), np.array([1, 2, 0, 3, 0, 0]))
    with pytest.raises(pt.PreconditionError, match=r"x.shape\[0\] == dst.shape\[0\] failed"):
        pt.kernel(flags)(pt.partition(np.zeros(4), (2,)), np.zeros(1))


def test_a_tile_of_one_lane_is_a_condition(device):
    def rectify(dst, x):
        tile = x.load_like(dst)
        dst.store(tile if tile > 0 else 0 * tile)

    assert_gives([0, 2], device, rectify, (1,), np.array([-1, 2]))


def test_a_tile_formatted_into_printed_text_is_refused():
    @pt.kernel
    def report(dst):
        tl.print(f"block {tl.block_index()[0]}")

    with pytest.raises(pt.CompileError, match="an item of its own"):
        report(pt.partition(np.zeros(1), (1,)))
