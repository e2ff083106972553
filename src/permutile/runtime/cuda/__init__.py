"""The CUDA driver. A device is "cuda:N"; a stream is its handle, with 0 for the legacy default stream."""

from permutile.runtime.cuda.driver import (
    check_device,
    current_device,
    device_count,
    device_of_pointer,
    driver_version,
    gpu,
)
from permutile.runtime.cuda.events import Event, is_capturing, keep_alive, order, record
from permutile.runtime.cuda.memory import Allocation, allocate
from permutile.runtime.cuda.streams import Stream, handle_of, override, stream, synchronize
from permutile.runtime.cuda.transfers import copy_to_device, copy_to_host

__all__ = [
    "Allocation",
    "Event",
    "Stream",
    "allocate",
    "check_device",
    "copy_to_device",
    "copy_to_host",
    "current_device",
    "device_count",
    "device_of_pointer",
    "driver_version",
    "gpu",
    "handle_of",
    "is_capturing",
    "keep_alive",
    "order",
    "override",
    "record",
    "stream",
    "synchronize",
]
