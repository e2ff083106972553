"""Compile only when it pays: NumPy does small moves, on trial, while we count the time that it wastes.

A call that keeps coming back is likely to go on, so a few repeats decide it. A family of calls that differ
only in their long extents must first waste what compiling would cost.
"""

import os
from collections.abc import Hashable
from time import perf_counter
from typing import Any, Literal

from permutile.arrays.host import NumpyArray
from permutile.runtime.caches import Bounded

LARGEST_BYTES = 2 << 20  # beyond this NumPy takes milliseconds, and a kernel soon repays itself
TRIALS_KEPT = 4096  # a call that comes back more seldom than this is as good as new

# What a warm kernel would take: a launch, then a copy within the caches.
LAUNCH_SECONDS = 2e-6
BYTES_PER_SECOND = 30e9

REPEATS = 4  # of one call; the quickest is free of page faults and interruptions
LEAST_GAIN_SECONDS = 4e-6  # less than this is within the error of the estimate above

FAMILY_SECONDS = 0.15  # twice a compilation, so that at worst half as much again is lost
PLANNING_SECONDS = 250e-6  # what each new shape costs even then, and so does not count as waste
LONGEST_SECONDS = 10e-3  # a move that took longer was interrupted
FAMILY_BYTES = 256 << 10  # a smaller member of any family takes NumPy less time than planning
LONG_EXTENT = 16  # extents from here on are seldom compiled in

_calls: Bounded[Hashable, tuple[int, float]] = Bounded(TRIALS_KEPT)  # repeats, and the least waste
_families: Bounded[Hashable, float] = Bounded(TRIALS_KEPT)  # total waste
_worth_compiling: Bounded[Hashable, bool] = Bounded(TRIALS_KEPT)  # families


def is_allowed(nbytes: int) -> bool:
    return nbytes <= LARGEST_BYTES and os.environ.get("PERMUTILE_ALWAYS_COMPILE", "0") in ("", "0")


def assign(out: NumpyArray, source: NumpyArray) -> None:
    if out.dtype.kind == "V":  # NumPy would copy a record field by field, and skip its padding
        bits = f"u{out.itemsize}" if out.itemsize in (1, 2, 4, 8) else f"V{out.itemsize}"
        out, source = out.view(bits), source.view(bits)
    out[...] = source


def try_numpy(out: NumpyArray, source: NumpyArray, call: Hashable) -> Literal["done", "numpy", "kernel"]:
    """Copies between arrays of one shape and dtype; or, once the trial is over, only names the winner."""
    repeats, least = _calls.get(call, (0, LONGEST_SECONDS))
    if repeats == REPEATS:
        return "kernel" if least > LEAST_GAIN_SECONDS else "numpy"
    if _worth_compiling and out.nbytes >= FAMILY_BYTES and _family(out, source) in _worth_compiling:
        return "kernel"

    start = perf_counter()
    assign(out, source)
    waste = perf_counter() - start - LAUNCH_SECONDS - out.nbytes / BYTES_PER_SECOND
    _record(_calls, call, (repeats + 1, min(least, waste)))
    if PLANNING_SECONDS < waste < LONGEST_SECONDS:
        family = _family(out, source)
        total = _families.get(family, 0.0) + waste - PLANNING_SECONDS
        _record(_families, family, total)
        if total > FAMILY_SECONDS:
            _worth_compiling.put(family, True)
    return "done"


def _record(ledger: Bounded[Hashable, Any], key: Hashable, entry: object) -> None:
    if ledger.put(key, entry) is not entry:
        ledger[key] = entry


def _family(out: NumpyArray, source: NumpyArray) -> Hashable:
    """Roughly what decides a kernel, at a hundredth of the cost of planning."""
    extents = tuple([min(extent, LONG_EXTENT) for extent in source.shape])
    order = sorted(range(source.ndim), key=source.strides.__getitem__)
    return extents, *order, out.itemsize, out.flags.c_contiguous
