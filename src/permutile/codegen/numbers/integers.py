"""Integer operations that LLVM lacks, or leaves undefined for some operands. All of them wrap."""

from permutile import philox
from permutile.codegen.numbers.control import frozen, outlined
from permutile.codegen.values import U32, U64, Type, Val

_EACH_BYTE = 0x01010101


def _unsigned(x: Val) -> Val:
    return x.view(Type("uint", x.type.bits))


def absolute(x: Val) -> Val:
    return x.b.select(x < 0, -x, x) if x.type.kind == "int" else x


def _shifts_by_words(x: Val, count: Val) -> bool:
    """A GPU holds four bytes in a register, and LLVM would take them apart to shift each."""
    return x.b.target.kind == "cuda" and x.type.bits == 8 and x.lanes % 4 == 0 and count.known in range(8)


def left_shift(x: Val, count: Val) -> Val:
    """A negative count is a very large one, as in NumPy."""
    if count.known and _shifts_by_words(x, count):
        return (x.view(U32) << count.known & (0xFF << count.known & 0xFF) * _EACH_BYTE).view(x.type)
    return x.b.select(_unsigned(count) < x.type.bits, x << (count & (x.type.bits - 1)), 0)


def right_shift(x: Val, count: Val) -> Val:
    last = x.type.bits - 1
    if x.type.kind == "int":
        return x >> x.b.minimum(_unsigned(count), last).view(x.type.times(1))
    if count.known and _shifts_by_words(x, count):
        return (x.view(U32) >> count.known & (0xFF >> count.known) * _EACH_BYTE).view(x.type)
    return x.b.select(count <= last, x >> (count & last), 0)


def _divide(x: Val, y: Val) -> tuple[Val, Val]:
    """The quotient rounded down and its remainder. Both are 0 where `y` is."""
    b, y = x.b, frozen(y)
    if x.type.kind == "uint":
        divisor = b.maximum(y, 1)
        quotient = x // divisor
        return b.select(y.eq(0), 0, quotient), x - quotient * divisor
    trivial = y.eq(0) | y.eq(-1)  # the instruction traps on 0, and on -1 under the lowest integer
    divisor = b.select(trivial, 1, y)
    quotient = x // divisor
    rest = x - quotient * divisor
    rounded_up = rest.ne(0) & ((rest ^ y) < 0)
    quotient = b.select(trivial, x * y, b.select(rounded_up, quotient - 1, quotient))
    return quotient, b.select(rounded_up, rest + y, rest)


def _exact_log2(y: Val) -> int | None:
    """The logarithm of a constant power of two."""
    return y.known.bit_length() - 1 if y.known and y.known > 0 and y.known.bit_count() == 1 else None


def floor_divide(x: Val, y: Val) -> Val:
    shift = _exact_log2(y)
    return _divide(x, y)[0] if shift is None else x >> shift


def remainder(x: Val, y: Val) -> Val:
    return _divide(x, y)[1] if _exact_log2(y) is None else x & (y - 1)


def power(x: Val, y: Val) -> Val:
    """A negative exponent, which NumPy refuses, gives the true power truncated, and 0 for a base of 0."""
    if y.known is None or y.known < 0:
        return _raise_by_squaring(x, y)
    result = x.b.constant(x.type, 1)
    for digit in f"{y.known:b}":
        result = result * result * x if digit == "1" else result * result
    return result


@outlined
def _raise_by_squaring(x: Val, y: Val) -> Val:
    b = x.b
    exponent = b.select(y < 0, y & 1, y)  # only the parity matters for the bases 1 and -1
    result, square, left = b.variable(b.constant(x.type, 1)), b.variable(x), b.variable(frozen(exponent))
    with b.repeat() as done:
        digits, factor = left.get(), square.get()
        b.leave_if(~b.any(digits.ne(0)), done)
        result.set(result.get() * b.select((digits & 1).ne(0), factor, 1))
        square.set(factor * factor)
        left.set(digits >> 1)
    return b.select((y < 0) & absolute(x).ne(1), 0, result.get())


def random_words(seed: Val, index: Val) -> Val:
    """On a CPU the words stay in 64-bit lanes, whose lower halves one instruction multiplies."""
    if "ptx" not in seed.b.target.abilities:
        result: Val = philox.first_words(seed, index)
        return result

    def halves(number: Val) -> tuple[Val, Val]:
        return (number >> 32).to(U32), number.to(U32)

    counter, zero = halves(index)[::-1], index.to(U32) & 0
    first, second, *_ = philox.philox(
        (*counter, zero, zero), halves(seed)[::-1], lambda word, factor: halves(word.to(U64) * factor)
    )
    words: Val = first.to(U64) | second.to(U64) << 32
    return words
