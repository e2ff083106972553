"""Rearrange any tensor at the speed of a memory copy, on CPUs and NVIDIA GPUs.

The names in `__all__`, and those of `permutile.language.__all__`, are public. Everything else is private.
The examples assume `import numpy as np`, `import permutile as pt` and
`from permutile import language as tl`.
"""

import sys
from typing import TYPE_CHECKING

if sys.platform == "win32":
    raise ImportError("permutile does not support Windows. Run it on Linux, for example under WSL 2")

from permutile import lazy, other_names
from permutile.api import (
    arange,
    concatenate,
    contiguous,
    copy,
    einsum,
    elementwise,
    empty,
    fill,
    full,
    ones,
    pad,
    permute,
    permute_in_place,
    rearrange,
    reduce,
    repeat,
    roll,
    stack,
    take,
    zeros,
)
from permutile.arrays import DeviceArray, view
from permutile.arrays.packed import packed
from permutile.errors import (
    ArgumentError,
    BoundsError,
    CompileError,
    DeviceError,
    PermutileError,
    PreconditionError,
    UnsupportedError,
)
from permutile.integrations import torch_loading
from permutile.runtime.counters import cache_info
from permutile.runtime.cuda import stream, synchronize
from permutile.runtime.threads import get_num_threads, set_num_threads

if TYPE_CHECKING:
    from permutile.kernel.decorator import kernel
    from permutile.kernel.partitions import blocks, partition, result, scattered
    from permutile.language.interpreting.interpreter import interpret
    from permutile.plan import PermutePlan
else:
    # A subpackage takes its name here when it is first imported. Get that over with, and free the name.
    from permutile import kernel

    del kernel
    __getattr__ = lazy.importer(
        globals(),
        {
            "kernel.decorator": ["kernel"],
            "kernel.partitions": ["blocks", "partition", "result", "scattered"],
            "language": [],
            "language.interpreting.interpreter": ["interpret"],
            "plan": ["PermutePlan"],
        },
        other_names.ON_THE_HOST,
    )

torch_loading.watch()

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "BoundsError",
    "CompileError",
    "DeviceArray",
    "DeviceError",
    "PermutePlan",
    "PermutileError",
    "PreconditionError",
    "UnsupportedError",
    "arange",
    "blocks",
    "cache_info",
    "concatenate",
    "contiguous",
    "copy",
    "einsum",
    "elementwise",
    "empty",
    "fill",
    "full",
    "get_num_threads",
    "interpret",
    "kernel",
    "ones",
    "packed",
    "pad",
    "partition",
    "permute",
    "permute_in_place",
    "rearrange",
    "reduce",
    "repeat",
    "result",
    "roll",
    "scattered",
    "set_num_threads",
    "stack",
    "stream",
    "synchronize",
    "take",
    "view",
    "zeros",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "language"})
