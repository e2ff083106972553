"""`pt.stream` and `pt.synchronize`."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from permutile.errors import ArgumentError
from permutile.runtime.cuda.driver import current_device, gpu, gpus_in_use
from permutile.runtime.cuda.events import release_finished
from permutile.runtime.cuda.faults import faults_of

# New streams are dealt from a ring and never destroyed, so a handle that a caller keeps never dangles.
STREAMS_PER_DEVICE = 32
# A handle is an address, but for 0, 1 and 2, which name the default streams. The driver would read any other.
_DEFAULT_HANDLES, _ADDRESSES = range(3), range(1 << 16, 1 << 57)

_override: ContextVar[int | None] = ContextVar("stream", default=None)
override = _override.get  # the handle of the innermost `stream`, or None


class Stream:
    """A stream of permutile's own. Its work is ordered with that of the default stream."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.handle = int(gpu(device).call("cuStreamCreate", 0))

    def __repr__(self) -> str:
        return f"<permutile stream {self.handle:#x} on {self.device}>"

    def __index__(self) -> int:
        return self.handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def synchronize(self) -> None:
        """Waits for this stream, and raises any pending error of its device."""
        gpu(self.device).call("cuStreamSynchronize", self.handle)
        faults_of(gpu(self.device)).raise_pending()


_ring: dict[tuple[str, int], Stream] = {}
_turns = itertools.count()


def _new_stream() -> Stream:
    place = current_device(), next(_turns) % STREAMS_PER_DEVICE
    return _ring.get(place) or _ring.setdefault(place, Stream(place[0]))


def handle_of(s: Any) -> int:
    if hasattr(s, "__cuda_stream__"):
        handle = s.__cuda_stream__()[1]
    else:
        handle = getattr(s, "cuda_stream", getattr(s, "ptr", s))  # torch's name, and CuPy's
    if isinstance(handle, bool) or not hasattr(handle, "__index__"):
        raise ArgumentError(f"a stream is torch's or CuPy's, or a raw handle, not {type(s).__name__}")
    number = int(handle)
    if number not in _DEFAULT_HANDLES and number not in _ADDRESSES:
        raise ArgumentError(f"{number} is not the handle of a CUDA stream")
    return number


@contextmanager
def stream(s: Any = None) -> Iterator[Any]:
    """Launches on this CUDA stream, which it yields: torch's, CuPy's, a raw handle, or a new one for None."""
    chosen = _new_stream() if s is None else s
    token = _override.set(handle_of(chosen))
    try:
        yield chosen
    finally:
        _override.reset(token)


def synchronize() -> None:
    """Waits for every GPU that permutile has used, and raises any pending error."""
    devices = list(gpus_in_use.values())
    for device in devices:
        device.wait()
    if devices:
        release_finished()
    for device in devices:
        faults_of(device).raise_pending()
