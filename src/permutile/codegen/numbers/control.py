"""How a lane-wise operation is laid out: branches, calls and vector lengths."""

from collections.abc import Callable
from functools import partial

from permutile.codegen.values import Val


def frozen(x: Val) -> Val:
    """Gives undefined lanes some fixed value, so that it is safe to divide by them or branch on them."""
    return x if x.known is not None else x.b.pure(x.type, f"freeze {x}")


def call_outlined(name: str, emit: Callable[..., Val], *operands: Val) -> Val:
    """Makes a long operation a function of the module, so that an unrolled loop compiles it only once.

    Its result has the type of its first operand.
    """
    b, types = operands[0].b, [operand.type for operand in operands]
    name = f"{name}_{types[0].kind}{types[0].bits}x{types[0].lanes}"
    if name not in b.module.functions:
        body = b.module.function(name, types, types[0], prefix="internal", attributes="noinline")
        body.ret(emit(*body.arguments))
    return b.intrinsic(name, types[0], *operands)


def outlined(emit: Callable[..., Val]) -> Callable[..., Val]:
    return partial(call_outlined, emit.__name__.lstrip("_"), emit)


def patched(usual: Val, unusual: Val, compute: Callable[[], Val]) -> Val:
    """`usual`, but `compute()` in the `unusual` lanes. It runs only if there is one."""
    b = usual.b
    result = b.variable(usual)
    needed = b.any(frozen(unusual))
    with b.when(b.intrinsic("llvm.expect.i1", needed.type, needed, b.constant(needed.type, 0))):
        result.set(b.select(unusual, compute(), usual))
    return result.get()


def _pick(x: Val, picks: list[int]) -> Val:
    return x.b.shuffle(x, None, picks) if x.known is None else x.b.constant(x.type.times(len(picks)), x.known)


def in_pieces(lanes: int, operation: Callable[..., Val], *operands: Val) -> Val:
    """Applies an instruction that exists for one number of lanes only."""
    b, total = operands[0].b, operands[0].lanes
    pieces = []
    for first in range(0, total, lanes):
        picks = [lane if lane < total else -1 for lane in range(first, first + lanes)]
        pieces.append(operation(*(_pick(operand, picks) for operand in operands)))
    return b.resize(b.join(pieces), total)


def in_whole_vectors(operation: Callable[..., Val], *operands: Val) -> Val:
    """Pads to a power of two. LLVM takes other lengths apart, and for AArch64 aborts on some."""
    return in_pieces(1 << (operands[0].lanes - 1).bit_length(), operation, *operands)
