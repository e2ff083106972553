"""What this process has compiled, loaded and launched."""

from dataclasses import dataclass
from typing import NamedTuple


class CacheInfo(NamedTuple):
    compiled: int
    loaded: int
    launches: int


@dataclass(slots=True)
class _Counters:
    compiled: int = 0
    loaded: int = 0
    launches: int = 0


counters = _Counters()


def cache_info() -> CacheInfo:
    """How many kernels this process has compiled, how many it has loaded from disk, and their launches."""
    return CacheInfo(counters.compiled, counters.loaded, counters.launches)
