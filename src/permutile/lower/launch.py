"""What compiled code and the runtime agree on.

A kernel receives one list of 8-byte words: a pointer per array; each scalar's bytes, padded with zeros to
whole words; the REPORT_WORDS; and the layout words of `specialise`. Its work is `tiles * parts` items.

- CPU: `i32 ENTRY(ptr words, ptr scratch, i64 first, i64 stop)` does items `first` to `stop`, and returns 1 as
  soon as an index check fails. `scratch` is the thread's own, aligned to 64 bytes, with any contents.
- CUDA: `ENTRY([n x i64] words)` on a 1-D grid, a block an item, with `scratch_bytes` of shared memory.

A failed check stores two int64 at the fault address, which is aligned to 16: `tag + check number`, then the
index. The log starts with two int64: the bytes claimed (0 at launch; it may pass the capacity), and the
capacity. A print claims a record after them: int64 print number, int64 item, then each tile's bytes padded
to 8. A record that does not fit is not written.
"""

from dataclasses import dataclass
from typing import NamedTuple

ENTRY = "tile_kernel"
REPORT_WORDS = ("fault address", "tag", "log address")


@dataclass(frozen=True)
class Hints:
    """They tune speed, never meaning."""

    threads: int | None = None  # per CUDA block: a multiple of 32, up to 1024
    block_order: tuple[int, ...] | None = None  # every grid axis, slowest first
    streaming: bool | None = None


class Schedule(NamedTuple):
    """What code generation decided. Plain numbers and text, so that a cache can keep it beside the code."""

    parts: int  # items per tile
    threads: int  # per CUDA block; 1 on the CPU
    scratch_bytes: int
    vector_bytes: int
    strategy: str
