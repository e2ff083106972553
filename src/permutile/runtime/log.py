"""The log that `tl.print` writes on either device, and how it reaches the user."""

from __future__ import annotations

import struct
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from permutile.ir.prover import Proof

CAPACITY = 4 << 20  # more than anyone reads, and quick to clear and copy for each launch
HEADER = struct.Struct("2q")  # bytes claimed, capacity
UNWRITTEN = 0xFF  # fills a new log: no print has the number -1, so that marks where the records end


def empty() -> np.ndarray[Any, Any]:
    log = np.full(HEADER.size + CAPACITY, UNWRITTEN, np.uint8)
    HEADER.pack_into(log.data, 0, 0, CAPACITY)
    return log


def show(proof: Proof, log: np.ndarray[Any, Any]) -> None:
    claimed, _ = HEADER.unpack_from(log.data)
    sys.stdout.write(proof.format_log(log[: HEADER.size + claimed].tobytes()))
    if claimed > CAPACITY:
        print(
            f"{proof.program.name}: tl.print overflowed its log of {CAPACITY >> 20} MiB, so lines are missing"
        )
