"""The library's kernels and their planner, for arrays that have memory to lend.

A function here checks its arguments and describes a task (`move`, `mapping`, `creation`). `execute` runs the
task, which simplifies its views (`canonical`) and prepares one of the `kernels`. `warm` repeats all that with
one look-up. `numpy_moves` is a shorter way for plain NumPy arrays; all the rest loads on first use.
"""

from typing import TYPE_CHECKING

from permutile import lazy

if TYPE_CHECKING:
    from permutile.layout.choice import explain
    from permutile.layout.copies import contiguous, copy, permute, rearrange
    from permutile.layout.creation import arange, empty, fill, full, ones, zeros
    from permutile.layout.inference import infer
    from permutile.layout.mapping import elementwise
    from permutile.layout.patterns import recipe
else:
    __getattr__ = lazy.importer(
        globals(),
        {
            "choice": ["explain"],
            "copies": ["contiguous", "copy", "permute", "rearrange"],
            "creation": ["arange", "empty", "fill", "full", "ones", "zeros"],
            "inference": ["infer"],
            "mapping": ["elementwise"],
            "patterns": ["recipe"],
        },
    )

__all__ = [
    "arange",
    "contiguous",
    "copy",
    "elementwise",
    "empty",
    "explain",
    "fill",
    "full",
    "infer",
    "ones",
    "permute",
    "rearrange",
    "recipe",
    "zeros",
]
