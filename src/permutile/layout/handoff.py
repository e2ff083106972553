"""Compile only when it pays: NumPy does small moves until the time that it wastes would buy a kernel.

Waste is counted twice over. A call that keeps coming back is likely to go on, so a little of it is enough. A
family of calls that differ only in their long extents must first lose what compiling would cost.
"""

import os
from collections.abc import Hashable
from time import perf_counter

from permutile.arrays.host import NumpyArray
from permutile.layout.tasks import CALLS_KEPT
from permutile.runtime.caches import Bounded

LARGEST_BYTES = 2 << 20  # beyond this NumPy takes milliseconds, and a kernel soon repays itself
TINY_SIZE = 1024  # NumPy moves this many elements, in any order, in about the time of a launch

# What a warm kernel would take: a launch, then a copy within the caches.
LAUNCH_SECONDS = 2e-6
BYTES_PER_SECOND = 30e9

# One call earns a kernel by wasting this much, over at least this many repeats.
CALL_SECONDS = 300e-6
REPEATS = 3

# A family earns one by wasting this much: twice a compilation, so that at worst half as much again is lost.
FAMILY_SECONDS = 0.15
PLANNING_SECONDS = 250e-6  # what each new shape still costs after that, and so does not count as waste
LONGEST_SECONDS = 10e-3  # a move that took longer was interrupted
FAMILY_BYTES = 128 << 10  # NumPy moves less than this in less time than planning takes
LONG_EXTENT = 16  # extents from here on are seldom compiled in

_calls: Bounded[Hashable, float] = Bounded(CALLS_KEPT)
_families: Bounded[Hashable, float] = Bounded(CALLS_KEPT)


def is_allowed(nbytes: int) -> bool:
    return nbytes <= LARGEST_BYTES and os.environ.get("PERMUTILE_ALWAYS_COMPILE", "0") in ("", "0")


def copy(out: NumpyArray, source: NumpyArray, call: Hashable, overhead: float = 0.0) -> bool:
    """Copies the bits with NumPy and returns True, unless it is time to compile.

    The arrays have one shape and dtype. `overhead` is the time that a warm call would save around this one.
    """
    if out.dtype.kind == "V":  # NumPy would copy a record field by field, and skip its padding
        bits = f"u{out.itemsize}" if out.itemsize in (1, 2, 4, 8) else f"V{out.itemsize}"
        out, source = out.view(bits), source.view(bits)
    if out.size <= TINY_SIZE and not overhead:
        out[...] = source
        return True
    nbytes = out.nbytes
    family = _family(out, source) if nbytes >= FAMILY_BYTES else None
    wasted = _calls.get(call, 0.0)
    if wasted >= CALL_SECONDS or _families.get(family, 0.0) >= FAMILY_SECONDS:
        return False

    start = perf_counter()
    out[...] = source
    waste = perf_counter() - start + overhead - LAUNCH_SECONDS - nbytes / BYTES_PER_SECOND
    if waste > 0:
        _add(_calls, call, min(waste, CALL_SECONDS / REPEATS))
    if waste > PLANNING_SECONDS and family is not None:
        _add(_families, family, min(waste, LONGEST_SECONDS) - PLANNING_SECONDS)
    return True


def _family(out: NumpyArray, source: NumpyArray) -> Hashable:
    """Roughly what decides a kernel, at a hundredth of the cost of finding out."""
    extents = tuple([min(extent, LONG_EXTENT) for extent in source.shape])
    order = sorted(range(source.ndim), key=source.strides.__getitem__)
    return extents, *order, out.itemsize, out.flags.c_contiguous


def _add(ledger: Bounded[Hashable, float], key: Hashable, seconds: float) -> None:
    ledger[key] = ledger.put(key, 0.0) + seconds
