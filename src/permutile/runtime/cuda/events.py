"""Order between streams, and the lifetime of what queued work uses."""

from collections import deque
from typing import Any

from permutile.runtime.cuda.driver import Gpu, api, call, gpu

_DEFAULT_STREAMS = (0, 1)  # two spellings of the legacy default stream, which cannot be captured
_spare_events: dict[int, list[Any]] = {}  # by device. Reusing them spares a finaliser any driver call


class Event:
    """The point that a stream's queue had reached."""

    _handle: Any = None

    def __init__(self, device: Gpu, stream: int) -> None:
        self._gpu, self._spare = device, _spare_events.setdefault(device.ordinal, [])
        with device.active():
            try:
                self._handle = self._spare.pop()
            except IndexError:
                self._handle = call("cuEventCreate", int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING))
            call("cuEventRecord", self._handle, stream)

    def wait_on(self, stream: int) -> None:
        """What `stream` is given from now on runs after this point."""
        self._gpu.call("cuStreamWaitEvent", stream, self._handle, 0)

    def has_passed(self) -> bool:
        with self._gpu.active():
            return bool(api().cuEventQuery(self._handle)[0] != api().CUresult.CUDA_ERROR_NOT_READY)

    def __del__(self) -> None:
        if self._handle is not None:
            self._spare.append(self._handle)


def record(device: str, stream: int) -> Event:
    return Event(gpu(device), stream)


def order(device: str, first: int, then: int) -> None:
    """Work given to `then` from now on runs after what `first` has been given so far."""
    if first != then:
        record(device, first).wait_on(then)


def is_capturing(device: str, stream: int) -> bool:
    return stream not in _DEFAULT_STREAMS and bool(gpu(device).call("cuStreamIsCapturing", stream))


_in_flight: deque[tuple[Event, object]] = deque()
_in_graphs: dict[int, object] = {}


def keep_alive(owner: object, device: str, stream: int) -> None:
    """Holds `owner` until the work queued so far is done. A captured graph may be replayed at any time."""
    if is_capturing(device, stream):
        _in_graphs[id(owner)] = owner
    else:
        release_finished()
        _in_flight.append((record(device, stream), owner))


def release_finished() -> None:
    while True:
        try:
            oldest = _in_flight.popleft()
        except IndexError:
            return
        if not oldest[0].has_passed():
            _in_flight.appendleft(oldest)
            return


def tidy(device: Gpu, stream: int) -> None:
    """Once enough garbage has gathered, waits for the device so as to release it."""
    if device.clutter >= 1 and not is_capturing(device.name, stream):
        device.wait()
