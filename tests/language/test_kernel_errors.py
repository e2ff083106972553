"""A mistake in a kernel is refused in the language's terms, at the user's line."""

import inspect
import itertools
import math
import sys
import traceback
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import permutile as pt
from permutile import language as tl

COUNTER = 0


def compile_with_examples(fn):
    out, x = np.zeros((8, 8), np.float32), np.ones((8, 8), np.float32)
    return pt.kernel(fn).compile(pt.partition(out, (4, 4)), x, 3)


def refusal_of(fn, error=pt.CompileError):
    with pytest.raises(error) as caught:
        compile_with_examples(fn)
    files = [frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert not [
        file
        for file in files
        if "/permutile/language/" in file and not file.endswith(("tracer.py", "diagnosis.py"))
    ]
    return str(caught.value)


def assert_shows_line(message, fn, marker):
    lines, first = inspect.getsourcelines(fn)
    (offset,) = [k for k, line in enumerate(lines) if marker in line]
    assert f'File "{__file__}", line {first + offset}\n    {lines[offset].strip()}' in message


EXPRESSIONS = {
    "do not broadcast": lambda dst, x, t, n: t + t[:3],
    "does not broadcast to (4, 4)": lambda dst, x, t, n: dst.store(t[:3]),
    "must keep its 16 lanes": lambda dst, x, t, n: t.reshape(5, -1),
    "not a permutation": lambda dst, x, t, n: x.permute((0, 0)),
    "axis 2 is out of range": lambda dst, x, t, n: tl.sum(t, axis=2),
    "names an axis twice": lambda dst, x, t, n: tl.sum(t, axis=(0, -2)),
    "index 4 is out of range": lambda dst, x, t, n: t[4],
    "too many indices": lambda dst, x, t, n: t[0, 0, 0],
    "cannot be empty": lambda dst, x, t, n: t[2:2],
    "indexed by compile-time constants": lambda dst, x, t, n: t[n],
    "must be a compile-time constant": lambda dst, x, t, n: tl.zeros(x.shape, "int8"),
    "must be positive": lambda dst, x, t, n: x.partition((0, 4)),
    "needs 2 items, not 1": lambda dst, x, t, n: x.partition((4, 4)).load((0,)),
    "must be an integer, not float64": lambda dst, x, t, n: x.partition((4, 4)).load((n / 2, 0)),
    "must be a scalar": lambda dst, x, t, n: x.partition((4, 4)).load((tl.iota(2, 0), 0)),
    "pad must be a scalar": lambda dst, x, t, n: x.load_like(dst, pad=t),
    "load_like takes an output": lambda dst, x, t, n: x.load_like(x),
    "is an output": lambda dst, x, t, n: x.store(t),
    "only this block's own tile": lambda dst, x, t, n: dst.gather((0, 0)),
    "as in tl.sum(tile)": lambda dst, x, t, n: t.sum(),
    "Read a tile from it first": lambda dst, x, t, n: dst.store(x),
    "Read a tile from the array first": lambda dst, x, t, n: x + 1,
    "cannot be indexed": lambda dst, x, t, n: x[0],
    "as an argument": lambda dst, x, t, n: t + np.ones(4),
    "NumPy's functions do not take tiles": lambda dst, x, t, n: np.exp(t),
    "instead of math's": lambda dst, x, t, n: math.exp(n),
    "unexpected keyword argument": lambda dst, x, t, n: tl.sum(t, dim=0),
    "is not a dtype": lambda dst, x, t, n: t.astype("float33"),
    "300 is out of range for uint8": lambda dst, x, t, n: t.astype("uint8") + 300,
    "too large for any dtype": lambda dst, x, t, n: t + 10**400,
    "no negative power": lambda dst, x, t, n: t.astype("int32") ** -1,
    "a condition must be a scalar": lambda dst, x, t, n: 1 if t > 0 else 2,
    "chooses between": lambda dst, x, t, n: t if n else t[0],
    "cannot become a Python integer": lambda dst, x, t, n: [1, 2][n],
    "whole iterable": lambda dst, x, t, n: [i for i in range(n)],  # noqa: C416
    "other axes must match": lambda dst, x, t, n: tl.concatenate([t, t[:, :2]]),
    "must have one shape": lambda dst, x, t, n: tl.stack([t, t[0]]),
    "fill the last axis": lambda dst, x, t, n: t[:, :3].view("int64"),
    "For block indices": lambda dst, x, t, n: tl.require(tl.block_index()[0] < 2),
    "integer expressions": lambda dst, x, t, n: tl.require(n / 2 < 2),
    "limit is 1,073,741,824": lambda dst, x, t, n: tl.iota((2**20, 1), 0) + tl.iota(2**20, 0),
    "limit is 64": lambda dst, x, t, n: t[(None,) * 63],
}

ELEMENT_TYPES = {
    "has no real value": lambda dst, x, t, n: dst.store(t * 1j),
    "has no arithmetic": lambda dst, x, t, n: t.astype(ml_dtypes.float8_e4m3fn) + 1,
    "are not numbers": lambda dst, x, t, n: t.view("S4") * 2,
    "only numbers convert": lambda dst, x, t, n: t.astype("S4"),
    "bitwise_and is not defined for float32": lambda dst, x, t, n: t & t,
    "subtract is not defined for bool": lambda dst, x, t, n: (t > 0) - (t > 1),
    "floor is not defined for complex64": lambda dst, x, t, n: tl.floor(t * 1j),
}


@pytest.mark.parametrize("words", [*EXPRESSIONS, *ELEMENT_TYPES])
def test_a_wrong_expression(words):
    expression = (EXPRESSIONS | ELEMENT_TYPES)[words]

    def mistaken(dst, x, n):
        expression(dst, x, x.load_like(dst), n)

    message = refusal_of(mistaken, pt.UnsupportedError if words in ELEMENT_TYPES else pt.CompileError)
    assert message.startswith("mistaken: ")
    assert words in message.splitlines()[0]
    assert_shows_line(message, expression, "lambda")


STATEMENTS = []


def refused(words):
    """Registers a kernel whose line marked `here` is refused with these words."""
    return lambda fn: STATEMENTS.append(pytest.param(fn, words, id=fn.__name__))


@refused("`total` is a tile of float32 with shape (4, 4) before the run-time loop")
def dtype_changes_in_a_loop(dst, x, n):
    total = x.load_like(dst)
    for _ in range(n):
        total = total.astype("float64")  # here


@refused("keeps its shape and dtype")
def shape_changes_in_a_loop(dst, x, n):
    total = 0
    while n > 0:
        total = total + x.load_like(dst)  # here


@refused("keeps its shape and dtype")
def an_argument_would_wrap(dst, x, n):
    for _ in range(3 * n):
        n = tl.max(x.load_like(dst)).astype("uint8")
    dst.store(n)  # here


@refused("chooses between a scalar of int64 and a scalar of uint8")
def a_counter_would_wrap(dst, x, n):
    count = 0
    for _ in range(n):
        dst.store(count if n > 2 else n.astype("uint8"))  # here
        count += 1000


@refused("keeps its shape and dtype")
def a_counter_would_wrap_in_another_variable(dst, x, n):
    count, narrow = 0, n.astype("int8")
    for _ in range(n):
        narrow = count
        count += 1000
    dst.store(narrow)  # here


@refused("chooses between")
def a_counter_would_wrap_after_its_loop(dst, x, n):
    count = 0
    for _ in range(n):
        count += 1000
    dst.store(count if n > 2 else n.astype("uint8"))  # here


@refused("may run no turn")
def first_assigned_in_a_loop(dst, x, n):
    for _ in range(n):
        last = x.load_like(dst)
    dst.store(last)  # here


@refused("Give it a value before the `if`")
def assigned_in_one_branch(dst, x, n):
    if n:
        value = 1
    dst.store(value)  # here


@refused("'a' when the run-time condition")
def text_depends_on_a_branch(dst, x, n):
    mode = "b"
    if n:
        mode = "a"
    dst.store(mode == "a")  # here


@refused("`tiles` is changed as a Python side effect")
def appends_in_a_loop(dst, x, n):
    tiles = []
    for _ in range(n):  # here
        tiles.append(x.load_like(dst))


@refused("`state` is changed as a Python side effect")
def sets_an_attribute_in_a_branch(dst, x, n):
    state = SimpleNamespace(scale=1)
    if n:  # here
        state.scale = 2


class Tally:
    def __init__(self):
        self.count = 0

    def add(self):
        self.count += 1


@refused("`tally` is changed as a Python side effect")
def calls_a_method_that_counts(dst, x, n):
    tally = Tally()
    while n > 0:  # here
        tally.add()


@refused("`counts` is changed as a Python side effect")
def writes_a_numpy_array(dst, x, n):
    counts = np.zeros(2)
    for _ in range(n):  # here
        counts[0] += 1


@refused("`numbers` is changed as a Python side effect")
def advances_an_iterator(dst, x, n):
    numbers = iter(range(5))
    for _ in range(n):  # here
        dst.store(next(numbers))


@refused("`COUNTER` is changed as a Python side effect")
def assigns_a_global(dst, x, n):
    global COUNTER
    if n:  # here
        COUNTER += 1


@refused("`return` cannot leave")
def returns_from_a_try(dst, x, n):
    try:
        if n == 2:
            return  # here
    finally:
        dst.store(1)


@refused("the returned value is a scalar of int64 when the run-time condition")
def returns_two_types(dst, x, n):
    def half():
        if n:  # here
            return n
        return x.load_like(dst)

    half()


@refused("`break` cannot leave")
def breaks_past_an_else(dst, x, n):
    for i in range(3):
        if i == n:
            break  # here
    else:
        dst.store(1)


@refused("`yield` cannot leave")
def yields_from_a_loop(dst, x, n):
    def turns():
        for i in range(n):  # noqa: UP028
            yield i  # here

    dst.store(sum(turns()))


@refused("raised under a run-time condition")
def raises_in_a_branch(dst, x, n):
    if n > 5:
        raise ValueError  # here


@refused("an exception was caught")
def catches_from_a_branch(dst, x, n):
    for _ in range(n):  # here
        try:
            if n:
                raise KeyError
        except KeyError:
            pass


@refused("Move it to the top")
def requires_in_a_branch(dst, x, n):
    if n:
        tl.require(x.shape[0] == 8)  # here


@refused("tl.require")
def asserts_at_run_time(dst, x, n):
    assert x.shape[0] == 8  # here


@refused("a tile never changes")
def assigns_a_lane(dst, x, n):
    x.load_like(dst)[0, 0] = 1  # here


@refused("limit of 20,000 operations")
def unrolls_without_end(dst, x, n):
    for _ in itertools.count():
        n = n + 1  # here


@refused("limit of 1,000,000 loop turns")
def spins_without_end(dst, x, n):
    while True:  # here
        pass


@refused("recursion limit")
def recurses_without_end(dst, x, n):
    def deeper():
        return deeper()  # here

    deeper()


@pytest.mark.parametrize(("fn", "words"), STATEMENTS)
def test_a_wrong_statement(fn, words):
    message = refusal_of(fn)
    assert words in message.splitlines()[0]
    assert_shows_line(message, fn, "# here")


def test_a_kernel_returns_nothing():
    def returning(dst, x, n):
        return x.load_like(dst)

    assert_shows_line(refusal_of(returning), returning, "def returning")


def test_a_tile_from_another_trace_is_refused():
    kept = []
    compile_with_examples(lambda dst, x, n: kept.append(x.load_like(dst)))
    assert "another call" in refusal_of(lambda dst, x, n: dst.store(kept[0]))


def test_the_authors_own_exception_passes_through():
    def picky(dst, x, n):
        if dst.ndim != 3:
            raise TypeError("three axes, please")

    with pytest.raises(TypeError, match=r"^three axes, please$"):
        compile_with_examples(picky)


def test_a_slip_in_plain_python_is_located_and_keeps_its_class():
    def unpacking(dst, x, n):
        _batch, _row, _column = tl.block_index()

    assert_shows_line(refusal_of(unpacking, ValueError), unpacking, "block_index")
    assert "not enough values to unpack" in refusal_of(unpacking)


def test_tl_outside_a_kernel():
    with pytest.raises(pt.CompileError, match=r"only inside a @pt\.kernel"):
        tl.exp(1.0)


def test_an_interrupt_as_a_trace_ends_leaves_no_kernel_running():
    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name == "__exit__":
            raise KeyboardInterrupt

    @pt.kernel
    def interrupted(dst):
        sys.setprofile(interrupt)

    with pytest.raises(KeyboardInterrupt):
        interrupted(pt.partition(np.zeros(1), (1,)))
    with pytest.raises(pt.CompileError, match="only inside"):
        tl.block_index()
