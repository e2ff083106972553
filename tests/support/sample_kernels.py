"""Kernels that the tests of calling and running share, and a way to count what a block of code costs."""

import contextlib
import types

import permutile as pt
from permutile import language as tl


@pt.kernel
def copy(dst, x):
    dst.store(x.load_like(dst))


@pt.kernel
def scale(dst, x, alpha=2.0, *, offset=0):
    """Multiplies, then adds."""
    dst.store(x.load_like(dst) * alpha + offset)


@pt.kernel
def look_up(dst, table, indices):
    dst.store(table.gather((indices.load_like(dst),)))


@pt.kernel
def announce(dst, x):
    tl.print("block", tl.block_index()[0], x.load_like(dst))
    dst.store(1)


@pt.kernel
def count_up(dst, turns):
    """Takes as long as the caller likes. Its result is no closed form that a compiler could find."""
    state = tl.zeros(dst.tile_shape, "uint32")
    for _ in range(turns):
        state = state * state + 12345
    dst.store(state | 1)


@contextlib.contextmanager
def counted():
    """Yields an object that afterwards has the growth of each figure of `cache_info`."""
    growth, before = types.SimpleNamespace(), pt.cache_info()
    yield growth
    vars(growth).update(
        {name: now - getattr(before, name) for name, now in pt.cache_info()._asdict().items()}
    )
    growth.built = growth.compiled + growth.loaded
