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
    from permutile.layout.mapping import elementwise
    from permutile.layout.move import check_cast
    from permutile.layout.patterns import recipe
    from permutile.layout.result_type import result_dtype
else:
    __getattr__ = lazy.importer(
        globals(),
        {
            "choice": ["explain"],
            "copies": ["contiguous", "copy", "permute", "rearrange"],
            "creation": ["arange", "empty", "fill", "full", "ones", "zeros"],
            "mapping": ["elementwise"],
            "move": ["check_cast"],
            "patterns": ["recipe"],
            "result_type": ["result_dtype"],
        },
    )

__all__ = [
    "arange",
    "check_cast",
    "contiguous",
    "copy",
    "elementwise",
    "empty",
    "explain",
    "fill",
    "full",
    "ones",
    "permute",
    "rearrange",
    "recipe",
    "result_dtype",
    "zeros",
]
