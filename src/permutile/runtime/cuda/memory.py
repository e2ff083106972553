"""Device memory, allocated and freed in stream order so that neither waits for the device."""

import functools
import os
import sys
from typing import Any

from permutile.errors import DeviceError
from permutile.runtime.cuda.driver import Gpu, api, call, failure, gpu
from permutile.runtime.cuda.events import is_capturing, keep_alive, release_finished, tidy
from permutile.runtime.cuda.streams import override

# The share of a device's memory that may lie idle: once in the pool, since getting it back from the driver
# takes milliseconds, and once as garbage that only a wait for the device can free.
IDLE_SHARE = 1 / 16


@functools.cache
def _pool(device: Gpu) -> Any:
    """Our own, so that its settings touch nobody else. None where the device has no pools."""
    if not device.attribute("MEMORY_POOLS_SUPPORTED"):
        return None
    driver = api()
    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device.ordinal
    pool = device.call("cuMemPoolCreate", properties)
    threshold = driver.cuuint64_t(int(device.total_bytes * IDLE_SHARE))
    device.call(
        "cuMemPoolSetAttribute", pool, driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, threshold
    )
    return pool


class Allocation:
    """Freed when dropped, in the order of the default stream. Work on another stream must keep it alive."""

    pointer = 0

    def __init__(self, device: Gpu, nbytes: int, stream: int, capturing: bool) -> None:
        self._gpu, self.nbytes = device, nbytes
        # Captured, an allocation from a pool would exist only while the graph runs.
        self._pool = None if capturing else _pool(device)
        self._shared = False
        if nbytes:
            pointer = self._try_allocating(stream)
            if not pointer and not capturing:
                device.wait()
                release_finished()
                device.wait()  # for what those have freed
                pointer = self._try_allocating(stream)
            if not pointer:
                raise DeviceError(f"{device.name} is out of memory: cannot allocate {nbytes} bytes")
            self.pointer = pointer

    def _try_allocating(self, stream: int) -> int:
        driver = api()
        if self.nbytes > self._gpu.total_bytes:
            return 0
        with self._gpu.active():
            if self._pool is None:
                status, pointer = driver.cuMemAlloc(self.nbytes)
            else:
                status, pointer = driver.cuMemAllocFromPoolAsync(self.nbytes, self._pool, stream)
        if status and status != driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise failure("allocation", status)
        return 0 if status else int(pointer)

    def share(self) -> None:
        """Another library may use it from now on, on streams that we cannot see."""
        self._shared = True

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not self.pointer or is_finalizing() or self._gpu.process != os.getpid():
            return
        if self._pool is None or self._shared or not self._free_in_order():
            self._gpu.release_when_idle(
                "cuMemFree", self.pointer, self.nbytes / self._gpu.total_bytes / IDLE_SHARE
            )

    def _free_in_order(self) -> bool:
        try:
            with self._gpu.active():
                # This fails, harmlessly, where using the default stream would end somebody's capture.
                call("cuStreamIsCapturing", 0)
                call("cuMemFreeAsync", self.pointer, 0)
        except DeviceError:
            return False
        return True


def allocate(nbytes: int, device: str, stream: int | None = None) -> Allocation:
    """Memory aligned to 256 bytes, ready in the order of `stream`: by default that of `pt.stream`, else 0."""
    if stream is None:
        stream = override() or 0
    release_finished()
    tidy(gpu(device), stream)
    allocation = Allocation(gpu(device), nbytes, stream, is_capturing(device, stream))
    if stream:
        keep_alive(allocation, device, stream)
    return allocation
